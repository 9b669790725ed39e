"""Continuous batching over the paged cache, on the torch backend and the CPU's own, against transformers."""

import pytest
import torch
import transformers
from cpu_cases import needs_compiler
from families import (
    FAMILIES,
    LONG_ROPE,
    build,
    own_logits,
    random_prompts,
    vision_language,
    with_lora,
    without_reader,
)
from scheduled import Oracle, drive, logprob_errors, poisoned, tokens_of

import thinbit
from thinbit.kernels.jit import host
from thinbit.llm import scheduling
from thinbit.llm.cpu_paged import CpuRunner
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.torch_paged import TorchRunner
from thinbit.models.reading import read_decoder

pytestmark = pytest.mark.filterwarnings("ignore::thinbit.llm.generator.SlowLoopWarning")
NATIVE = ["qwen3_5_moe", "gemma4_small", "gpt_oss"]


@pytest.fixture
def in_torch(monkeypatch):
    """With short chunks, and a step queued ahead as on a GPU."""
    monkeypatch.setattr(host, "missing_tool", lambda: "needs a C compiler")
    monkeypatch.setattr(PagedRunner, "max_tokens", 48)
    monkeypatch.setattr(PagedRunner, "runs_ahead", True)


def scheduler_of(model, drafter=None, *, fp8=False, **sizes):
    sizes = scheduling.Sizes(**{"running": 4, "tokens": 512} | sizes)
    return poisoned(scheduling.paged_scheduler(model, read_decoder(model), sizes, drafter, fp8=fp8))


def requests_of(model, prompts, count=6, **options):
    generator = thinbit.Generator(model)
    return [generator.request(prompt, count, logprobs=2, **options) for prompt in prompts]


def assert_right(model, outputs):
    assert max(logprob_errors(model, each).abs().max() for each in outputs) < 2e-4


def assert_all_free(scheduler):
    assert scheduler.free_tokens == scheduler.cache_tokens and not scheduler.running + scheduler.waiting
    assert scheduler.residents.slots.free == scheduler.runner.capacity.slots


def check_family(family, kind):
    model, prompts = build(family), random_prompts(1, 29, 100)
    scheduler = scheduler_of(model)
    assert type(scheduler.runner) is kind
    outputs = drive(scheduler, requests_of(model, prompts), every=2)
    assert_right(model, outputs)
    assert_all_free(scheduler)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_join_between_steps_get_transformers_logits(family, in_torch):
    check_family(family, TorchRunner)


@needs_compiler
@pytest.mark.parametrize("family", NATIVE)
def test_the_cpu_kernels_give_them_too(family, monkeypatch):
    monkeypatch.setattr(CpuRunner, "max_tokens", 80)
    check_family(family, CpuRunner)


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=needs_compiler)])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_small"])
def test_rejected_drafts_leave_no_trace(family, native, request):
    if not native:
        request.getfixturevalue("in_torch")
    model, prompts = build(family), random_prompts(2, 25, 50)
    plain = drive(scheduler_of(model), requests_of(model, prompts, 20))
    oracle = Oracle({tuple(prompt): prompt + tokens_of(each) for prompt, each in zip(prompts, plain, strict=True)})
    scheduler = scheduler_of(model, oracle)
    outputs = drive(scheduler, requests_of(model, prompts, 20), every=2)
    assert_right(model, outputs)
    assert 5 < oracle.accepted < oracle.drafted
    assert_all_free(scheduler)


@pytest.mark.parametrize(("family", "reused"), [("qwen2", [0, 64, 64, 96]), ("qwen3_5_moe", [0, 0, 64, 96])])
def test_a_shared_prefix_is_not_computed_again(family, reused, in_torch):
    """DeltaNet's states are kept where a second prompt parts from the first, and near each prompt's end."""
    model, (shared, *own) = build(family), random_prompts(70, 30, 30, 30)
    prompts = [*(shared + each for each in own), shared + own[0] + own[1]]
    outputs = drive(scheduler_of(model), requests_of(model, prompts, 3), every=5)
    assert [each[0].cached_tokens for each in outputs] == reused
    assert_right(model, outputs)


@pytest.mark.parametrize("family", ["llama2", "qwen3_5_moe"])
def test_preemption_changes_no_seeded_token(family, in_torch, monkeypatch):
    monkeypatch.setattr("thinbit.llm.residents.HORIZON", 0)
    model, prompts = build(family), random_prompts(30, 20, 28, 5)
    options = {"temperature": 1.0, "seed": 3, "stop_tokens": 0, "logit_bias": {0: -100}, "presence_penalty": 1.0}
    scheduler = scheduler_of(model, tokens=160)
    outputs = drive(scheduler, requests_of(model, prompts, 40, **options))
    assert scheduler.residents.preemptions
    assert_right(model, outputs)
    assert_all_free(scheduler)
    (alone,) = drive(scheduler_of(model), requests_of(model, prompts[2:3], 40, **options))
    assert tokens_of(alone) == tokens_of(outputs[2])


def test_requests_of_known_length_are_admitted_so_that_none_is_preempted(in_torch):
    model = build("llama2")
    scheduler = scheduler_of(model, tokens=160)
    drive(scheduler, requests_of(model, random_prompts(30, 20, 28, 5), 40))
    assert not scheduler.residents.preemptions


def test_longrope_starts_again_at_its_switch(in_torch):
    model = build("phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=40)
    (prompt,) = random_prompts(37)
    (outputs,) = drive(scheduler_of(model), requests_of(model, [prompt], 8))
    new = tokens_of(outputs)
    for index, output in enumerate(outputs):
        expected = own_logits(model, prompt + new[:index], 1).log_softmax(-1)[0, new[index]].item()
        assert output.logprobs[0].logprob == pytest.approx(expected, abs=2e-4)


@needs_compiler
@pytest.mark.parametrize("length", range(27, 33))
def test_drafts_that_are_queued_ahead_stop_at_longropes_switch(length, monkeypatch):
    model = build("phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=40)
    (prompt,) = random_prompts(length)
    (plain,) = drive(scheduler_of(model), requests_of(model, [prompt], 20))
    monkeypatch.setattr(CpuRunner, "runs_ahead", True)
    oracle = Oracle({tuple(prompt): prompt + tokens_of(plain)}, ahead=True)
    (drafted,) = drive(scheduler_of(model, oracle), requests_of(model, [prompt], 20))
    found, expected = ([each.logprob for output in own for each in output.logprobs] for own in (drafted, plain))
    assert oracle.accepted and found == pytest.approx(expected, abs=2e-4)


def test_lora_and_an_fp8_cache(in_torch):
    model = with_lora(build("llama3"))
    requests = requests_of(model, random_prompts(40, 3))
    assert_right(model, drive(scheduler_of(model), requests))
    errors = [logprob_errors(model, each).abs().mean() for each in drive(scheduler_of(model, fp8=True), requests)]
    assert 1e-3 < max(errors) < 0.3


def test_a_cancelled_request_frees_its_pages_and_gets_nothing_more(in_torch):
    model = build("llama2")
    scheduler, (first, second, third) = scheduler_of(model, running=2), requests_of(model, random_prompts(9, 9, 9))
    for request in (first, second, third):
        scheduler.add(request)
    outputs = scheduler.step() + scheduler.step()
    scheduler.cancel(first), scheduler.cancel(third)
    seen = len(outputs)
    while scheduler.busy:
        outputs += scheduler.step()
    assert {output.request for output in outputs[seen:]} == {second}
    assert_right(model, [[output for output in outputs if output.request is second]])
    assert_all_free(scheduler)


@pytest.mark.parametrize("family", ["llama2", "qwen3_5_moe"])
@pytest.mark.parametrize("fault", ["nan", "raises", "memory", "processor"])
def test_one_requests_failure_harms_no_other(family, fault, in_torch, monkeypatch):
    model, prompts = build(family), [[token % 300 for token in prompt] for prompt in random_prompts(20, 9, 40)]
    requests, run = requests_of(model, prompts), PagedRunner._pass

    def failing(runner, shape):
        run(runner, shape)
        if any(piece.start == 0 and piece.tokens[0] == 310 for piece in runner.pieces):
            raise MemoryError if fault == "memory" else IndexError("a fault")

    if fault == "nan":
        model.model.embed_tokens.weight.data[310] = torch.nan
        model.lm_head.weight.data[310] = 0
    elif fault != "processor":
        monkeypatch.setattr(PagedRunner, "_pass", failing)
    processor = (lambda *_: 1 / 0) if fault == "processor" else None
    (bad,) = requests_of(model, [[310, 4, 5]], logits_processor=processor)
    scheduler = scheduler_of(model)
    first, failed, *others = drive(scheduler, [requests[0], bad, *requests[1:]], every=1)
    words = {"nan": "NaN", "raises": "a fault", "memory": "out of memory", "processor": "ZeroDivisionError"}
    assert [output.finish for output in failed] == ["error"] and words[fault] in str(failed[0].error)
    assert_right(model, [first, *others])
    assert_all_free(scheduler)


def test_a_request_that_can_never_fit_is_refused():
    generator = thinbit.Generator(build("llama2"))
    with pytest.raises(thinbit.ThinbitError, match="exceed the 64"):
        generator.scheduler(cache_tokens=64).add(generator.request([1] * 60, 5))


@pytest.mark.parametrize("kind", ["gpt2", "mamba", "lfm2"])
def test_a_model_without_a_reader_is_served_too(kind):
    model = without_reader(kind)
    scheduler, lengths = thinbit.Generator(model).scheduler(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: lengths.append(given[0].numel()))
    outputs = drive(scheduler, requests_of(model, random_prompts(9, 1), 4, prompt_logprobs=0, stop_tokens=()))
    assert lengths == [9, 9, 1, 1, 1, 1, 1, 1, 1]  # the prompt is scored apart, and then the model's cache is used
    assert_right(model, outputs)
    prompt = outputs[0][0].request.prompt
    expected = own_logits(model, prompt[:-1], 8).log_softmax(-1)[range(8), prompt[1:]]
    assert [each.logprob for each in outputs[0][0].prompt_logprobs] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("count", [0, 2])
def test_generate_gives_the_prompts_logprobs_across_chunks(count, in_torch):
    model, prompts = build("qwen2"), random_prompts(70, 1, 49)
    result = thinbit.Generator(model).generate(prompts, count, prompt_logprobs=1)
    assert [len(row) - count for row in result.output] == [70, 1, 49] and result.logprobs is None
    for prompt, given in zip(prompts, result.prompt_logprobs, strict=True):
        expected = own_logits(model, prompt, len(prompt)).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert [each.logprob for each in given] == pytest.approx(expected.tolist(), abs=2e-4)


def test_many_prompts_run_within_a_small_memory_and_stream_as_a_batch(in_torch, monkeypatch):
    model, prompts, steps = build("llama2"), random_prompts(*range(1, 71)), []
    generator = thinbit.Generator(model)
    expected = generator.generate(prompts[:35], 3) + generator.generate(prompts[35:], 3)
    monkeypatch.setattr("thinbit.llm.paged_backends.cache_memory", lambda _: 12 * 32 * 2048)
    assert generator.generate(prompts, 3, streamer=thinbit.llm.rows.OnStep(steps.append)) == expected
    assert generator._kept.scheduler.cache_tokens < 400
    assert torch.stack(steps, 1).tolist() == [row[-3:] for row in expected]


@needs_compiler
def test_a_new_batch_size_drops_no_program_and_new_weights_reuse_no_prefix():
    model, prompts = build("gpt_oss"), random_prompts(40, 5, 6)
    generator = thinbit.Generator(model)
    generator.generate(prompts, 3, logprobs=0)
    programs = dict(generator._kept.scheduler.runner.graphs)
    model.model.embed_tokens.weight.data.normal_()
    result = generator.generate(prompts[0], 3, logprobs=0)
    assert programs.items() < generator._kept.scheduler.runner.graphs.items()
    expected = own_logits(model, result.output[:-1], 3).log_softmax(-1).amax(1)
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)


def test_a_model_without_a_reader_takes_a_long_list_in_groups(monkeypatch):
    monkeypatch.setattr("thinbit.llm.transformers_loop.MOST_ROWS", 4)
    monkeypatch.setattr("thinbit.llm.transformers_loop.GROUP_TOKENS", 30)
    model, prompts, shapes = without_reader("gpt2"), random_prompts(3, 20, 7, 1, 9, 7), []
    generator = thinbit.Generator(model)
    expected = [generator.generate(prompt, 3) for prompt in prompts]
    model.transformer.wte.register_forward_pre_hook(lambda _, given: shapes.append(given[0].numel()))
    assert generator.generate(prompts, 3) == expected and max(shapes) <= 30


def test_an_image_takes_the_options_that_need_the_scheduler():
    model, inputs = vision_language("qwen3_5")
    generator = thinbit.Generator(model)
    expected = generator.generate(**inputs, max_new_tokens=5)
    assert generator.generate(**inputs, max_new_tokens=5, logprobs=0).output.equal(expected)


def test_a_sequence_goes_on_past_the_captured_steps_cache(monkeypatch):
    monkeypatch.setattr("thinbit.llm.own_runner.CAPTURED_TOKENS", 8)
    model = without_reader("lfm2")
    scheduler = scheduling.own_scheduler(model, {}, captures=True)
    assert scheduler.notes == (scheduling.ONE_AT_A_TIME,)
    assert_right(model, drive(scheduler, requests_of(model, random_prompts(5, 12, 2), stop_tokens=())))


def test_a_request_that_could_fill_the_cache_lets_others_in(in_torch):
    model = build("llama2")
    scheduler, generator = scheduler_of(model), thinbit.Generator(model)
    scheduler.add(generator.request([1, 2], scheduler.max_length - 2))
    scheduler.add(generator.request([3], 5))
    scheduler.step()
    assert scheduler.running == 2


def test_misuse_is_refused_by_name():
    generator = thinbit.Generator(build("llama2"))
    by_row = transformers.PrefixConstrainedLogitsProcessor(lambda row, _: [10 + row], 1)
    for call, words in (
        (lambda: generator.request([1], stop="x"), "only ids"),
        (lambda: generator.request([1], temprature=1), "Did you mean 'temperature'"),
        (lambda: generator.scheduler(cache_tokens=64).add([1, 2]), "generator.request"),
        (lambda: generator.generate([[1], [2]], 1, logits_processor=by_row), "every row for the first"),
    ):
        with pytest.raises(thinbit.ThinbitError, match=words):
            call()
