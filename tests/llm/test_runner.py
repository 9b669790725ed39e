"""The forward pass and the runner, on the torch backend and the CPU's own, against transformers."""

import itertools

import pytest
import torch
import transformers
from cpu_cases import needs_compiler
from families import FAMILIES, build, own_logits, random_prompts
from hypothesis import given
from hypothesis import strategies as st
from support import relative

import thinbit
from thinbit.llm.batch import PADDING, Span, chunks, pack
from thinbit.llm.cpu_backend import CpuBackend
from thinbit.llm.kv_cache import KVCache, cache_bytes
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import Request, Sampling
from thinbit.llm.torch_backend import TorchBackend
from thinbit.models.reading import read_decoder

CPU = torch.device("cpu")


def runner_for(model, prompts, new_tokens, emit=None, *, fp8_cache=False, kind=TorchBackend):
    decoder = read_decoder(model)
    request = Request(prompts=prompts, new_tokens=new_tokens, sampling=Sampling(), emit=emit)
    backend = kind(decoder, len(prompts), request.length, fp8_cache=fp8_cache)
    for tensor in itertools.chain(*backend.cache.attention.values(), *backend.cache.delta.values()):
        if tensor is not None:
            tensor.view(torch.uint8).fill_(255)  # NaN, as uninitialized memory may be
    return Runner(lambda: decoder, backend, request)


@torch.inference_mode()
def stepped(model, sequences, steps, **options):
    """[row, step, vocabulary]: the logits after each prompt, and after each of the last `steps` tokens."""
    logits, columns = [], list(torch.tensor([ids[-steps:] for ids in sequences]).T)

    def force_next_tokens(_):
        logits.append(runner.backend.logits.clone())
        if columns:
            runner.backend.tokens.copy_(columns.pop(0))
        return True

    runner = runner_for(model, [ids[:-steps] for ids in sequences], steps + 1, force_next_tokens, **options)
    runner.generate()
    return torch.stack(logits, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scheme", "fused", "lengths"), [("float", False, (20,)), ("mxfp6", True, (13, 21, 40))])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [TorchBackend, pytest.param(CpuBackend, marks=needs_compiler)])
def test_every_step_of_every_row_gives_transformers_logits(kind, family, scheme, fused, lengths, monkeypatch):
    """Six layers, since some families change their attention in every fourth or sixth."""
    monkeypatch.setattr(kind, "chunk_tokens", 16)
    monkeypatch.setattr(CpuBackend, "ring_slack", 16)
    model, sequences = build(family, **{} if fused else {"num_hidden_layers": 6}), random_prompts(*lengths)
    if fused:
        thinbit.fuse(model)
    thinbit.quantize(model, scheme)
    expected = torch.stack([own_logits(model, ids, 13) for ids in sequences])
    torch.testing.assert_close(stepped(model, sequences, 12, kind=kind), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen3_5_moe", "gemma4_small"])
@torch.inference_mode()
def test_forward_takes_any_number_of_tokens_from_any_slots(family):
    model, sequences = build(family), random_prompts(20, 20, 20)
    runner = runner_for(model, sequences, 1)
    expected = [own_logits(model, ids, 20) for ids in sequences]
    for batch in ([(2, 0, 5), (0, 0, 11)], [(0, 11, 12), (1, 0, 9), (2, 5, 20)], [(1, 9, 10)], [(0, 12, 16)]):
        spans = [Span(slot, start, sequences[slot][start:end]) for slot, start, end in batch]
        logits = runner.backend.logits = model.lm_head(runner.forward(*pack(spans, CPU)))
        runner.backend.finish_logits(runner.decoder.logit_divisor, runner.decoder.logit_cap)
        wanted = torch.cat([expected[slot][start:end] for slot, start, end in batch])
        torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("stop_after", "passes"), [(1, 1), (2, 4), (8, 9), (9, 9)])
@torch.inference_mode()
def test_steps_queued_ahead_change_no_token_and_stay_inside_the_request(stop_after, passes, monkeypatch):
    model, ids, steps, calls = build("qwen2"), torch.randint(320, (2, 6)), [], []
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=stop_after, do_sample=False)
    runner = runner_for(model, ids.tolist(), 9, lambda tokens: steps.append(tokens) or len(steps) < stop_after)
    monkeypatch.setattr(TorchBackend, "steps_ahead", 2)
    model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(None))
    runner.generate()
    assert steps == expected[:, 6:].T.tolist() and len(calls) == passes


@torch.inference_mode()
def test_short_prompts_are_padded_into_the_graphs_buffer(monkeypatch):
    monkeypatch.setattr(TorchBackend, "graphed_tokens", 64)
    runner, batches = runner_for(build("llama2"), [[7, 8, 9], [5, 6]], 1, lambda _: False), []
    runner.forward = lambda *batch: batches.append(batch) or torch.arange(32.0)[:, None].expand(32, 128)
    runner.generate()
    ((tokens, positions, slots),) = batches
    assert tokens.data_ptr() == runner.backend.graph_inputs.data_ptr()
    assert tokens.tolist() == [7, 8, 9, 5, 6] + [6] * 27 and positions.tolist() == [0, 1, 2, 0, 1, *range(27)]
    assert slots.of_tokens.tolist() == [0, 0, 0, 1, 1] + [PADDING] * 27 and slots.bounds.tolist() == [0, 3, 5, 32]
    assert runner.backend.prompt_ends[:, 0].tolist() == [2, 4]


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_chunks_hold_every_token_once_and_in_order(lengths):
    prompts, seen = [[100 * slot + i for i in range(length)] for slot, length in enumerate(lengths)], []
    for spans in chunks(prompts, 12):
        assert sum(len(span.tokens) for span in spans) <= 12
        assert len(spans) == 1 or all(span.tokens == prompts[span.slot] for span in spans)
        assert all(span.tokens[0] == 100 * span.slot + span.start for span in spans)
        seen += [token for span in spans for token in span.tokens]
    assert seen == [token for prompt in prompts for token in prompt]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_show_a_wrong_position(family):
    model, ids = build(family), torch.randint(320, (1, 20))
    shifted = torch.arange(20)[None] + (torch.arange(20) == 19)
    mask = torch.ones_like(ids)
    assert relative(model(ids, mask, position_ids=shifted).logits[0, -1], model(ids).logits[0, -1]) > 0.07


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
def test_fp8_cache_errs_a_little_whatever_the_size_of_the_values(size):
    model, sequences = build("llama3").requires_grad_(False), random_prompts(30, 9)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.mul_(size)
        layer.self_attn.o_proj.weight.div_(size)
    expected = torch.stack([own_logits(model, ids, 7) for ids in sequences])
    assert 0.005 < relative(stepped(model, sequences, 6, fp8_cache=True), expected) < 0.15


def test_smollm2_with_its_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is Paris, and that of Italy is", "One, two, three, four"]
    sequences = tokenizer(texts).input_ids
    expected = torch.stack([own_logits(model, ids, 6) for ids in sequences])
    torch.testing.assert_close(stepped(model, sequences, 5), expected, rtol=1e-3, atol=1e-3)
    assert "Paris" in thinbit.Generator(model, tokenizer).chat("What is the capital of France?", 12)


def test_a_sliding_layer_keeps_only_its_window():
    decoder = read_decoder(build("gemma4_small"))
    lengths = {index: layer.length for index, layer in KVCache(decoder, 3, 500, fp8=False).attention.items()}
    assert lengths == {0: 7, 1: 500} and cache_bytes(decoder, 3, 500, fp8=False) == 2 * 3 * 2 * (7 * 32 + 500 * 64) * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "mixtral", "granite_moe", "gemma4_moe", "gpt_oss"])
def test_the_models_route_unevenly(family):
    model, chosen = build(family), []
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    experts.register_forward_pre_hook(lambda _, given: chosen.append(given[1]))
    model(torch.randint(320, (1, 40)))
    counts = chosen[0].flatten().bincount()
    assert len(chosen[0].unique(dim=0)) > 5 and counts.max() > 1.3 * counts.float().mean()
