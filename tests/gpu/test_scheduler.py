import copy

import pytest
import torch
from families import build, random_prompts, without_reader
from scheduled import Oracle, drive, logprob_errors, poisoned, tokens_of

import thinbit
from thinbit.llm import scheduling
from thinbit.models.reading import read_decoder

pytest.importorskip("cuda.bindings")
import paged_cases

from thinbit.llm import cuda_backend
from thinbit.llm.cuda_paged import CudaRunner

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("family", "block", "options"),
    [
        ("llama3", 0, LLAMA),
        ("qwen3_5", 0, {}),
        ("qwen3", 0, {"num_attention_heads": 14, "head_dim": 128, "fp8": True}),
        ("gpt_oss", 0, {"sliding_window": 600}),
        ("olmo2", 0, {"dtype": torch.float16}),
        ("gemma4_unified", 1, {"global_head_dim": 512}),
    ],
)
def test_a_mixer_over_the_paged_cache_matches_torch(family, block, options):
    errors = paged_cases.errors(family, block, "cuda", **options)
    assert max(map(max, errors.values())) < (0.1 if options.get("fp8") else 0.03), errors


def run(model, prompts, drafter=None, count=12):
    sizes = scheduling.Sizes(running=48, tokens=4096)
    scheduler = poisoned(scheduling.paged_scheduler(model, read_decoder(model), sizes, drafter, fp8=False))
    assert type(scheduler.runner) is CudaRunner, scheduler.notes
    generator = thinbit.Generator(model)
    return drive(scheduler, [generator.request(prompt, count, logprobs=2) for prompt in prompts], every=1)


def assert_close(model, outputs, limit):
    """A router's near tie may give a few tokens another expert."""
    exact = copy.deepcopy(model).float()
    errors = torch.cat([logprob_errors(exact, each) for each in outputs]).abs()
    assert errors.quantile(0.9) < limit


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_small"])
def test_requests_that_join_between_steps_get_transformers_logits(family, monkeypatch):
    monkeypatch.setattr(cuda_backend, "CHUNK_TOKENS", 256)
    model, (shared, *prompts) = build(family).to("cuda", torch.float16), random_prompts(70, 1, 40, 600)
    assert_close(model, run(model, [shared, *prompts, shared + prompts[1]]), 0.02)


@pytest.mark.parametrize(("family", "scheme"), [("llama3", "int4:g64"), ("qwen3_moe", "fp8+fp8")])
def test_many_sequences_with_drafts_on_quantized_weights(family, scheme):
    model, prompts = build(family).to("cuda", torch.bfloat16), random_prompts(*range(3, 40))
    thinbit.quantize(model, scheme)
    plain, limit = run(model, prompts, count=40), 0.3 if "+" in scheme else 0.1
    assert_close(model, plain, limit)
    answers = {tuple(prompt): prompt + tokens_of(each) for prompt, each in zip(prompts, plain, strict=True)}
    for oracle in (Oracle(answers), Oracle(answers, ahead=True)):
        assert_close(model, run(model, prompts[:3], oracle, 40), limit)
        assert 0 < oracle.accepted < oracle.drafted


@pytest.mark.parametrize("family", ["llama3", "qwen3_5"])
def test_steps_behind_unverified_drafts_get_transformers_logits_over_split_keys(family):
    model, prompts = build(family).to("cuda", torch.float16), random_prompts(600, 20)
    plain = run(model, prompts, count=50)
    answers = {tuple(prompt): prompt + tokens_of(each) for prompt, each in zip(prompts, plain, strict=True)}
    assert_close(model, run(model, prompts, oracle := Oracle(answers, most=3, ahead=True), 50), 0.02)
    assert 0 < oracle.accepted < oracle.drafted


def test_warming_up_leaves_no_graph_to_capture():
    generator = thinbit.Generator(build("gemma4_small").to("cuda", torch.float16))
    scheduler = generator.scheduler(max_running=24, cache_tokens=8192)
    scheduler.warm_up()
    graphs = dict(scheduler.runner.graphs)
    drive(scheduler, [generator.request(prompt, 30) for prompt in random_prompts(*range(1, 400, 9))], every=1)
    assert scheduler.runner.graphs == graphs


@pytest.mark.filterwarnings("ignore::thinbit.llm.generator.SlowLoopWarning")
def test_a_model_without_a_reader_is_served_by_its_captured_step(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)  # test_generator.py compiles it
    model = without_reader("cohere2").cuda()
    generator = thinbit.Generator(model)
    scheduler = generator.scheduler()
    assert scheduler.notes == (scheduling.ONE_AT_A_TIME,)
    requests = [generator.request(prompt, 9, logprobs=2, stop_tokens=()) for prompt in random_prompts(12, 2)]
    assert_close(model, drive(scheduler, requests), 0.01)
