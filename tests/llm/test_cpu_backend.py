"""The fused loop on a CPU: each instruction set, 16-bit models, long contexts, and layers that it cannot read."""

import copy
import itertools

import pytest
import torch
from cpu_cases import needs_compiler, on_every_isa, threads
from families import build, own_logits, random_prompts, with_lora
from support import quantize_with

import thinbit
from thinbit.llm.rows import OnStep

pytestmark = needs_compiler
STEPS = 6


def stepped(generator, prompts):
    """The sequences, and their logits as [row, step, vocabulary]."""
    seen = []
    record = OnStep(lambda _: seen.append(generator._fused.logits.clone()))
    sequences = generator.generate(prompts, STEPS, stop_tokens=(), streamer=record)
    assert generator.loop == "fused"
    return sequences, torch.stack(seen, 1)


def errors(model, prompts, **options):
    """Of each step, against transformers on the dequantized weights in float32."""
    generator, exact = thinbit.Generator(model, **options), copy.deepcopy(model).float()
    sequences, logits = stepped(generator, prompts)
    thinbit.dequantize(exact)
    expected = torch.stack([own_logits(exact, ids[:-1], STEPS) for ids in sequences])
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma2", "gpt_oss"])
@on_every_isa
def test_every_instruction_set_gives_transformers_logits_past_a_chunk_and_a_window(family):
    thinbit.quantize(model := build(family, max_position_embeddings=1024), "fp8", embeddings=True)
    assert errors(model, random_prompts(3, 600, 70)).max() < 1e-4


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)], ids=str)
@on_every_isa
def test_a_head_size_that_fills_no_vector_in_16_bits(dtype, limit):
    model = build("qwen3", head_dim=22, max_position_embeddings=1024).to(dtype)
    assert errors(model, random_prompts(1, 301)).max() < limit


@on_every_isa
def test_an_fp8_cache_costs_its_rounding():
    assert 1e-3 < errors(build("llama3"), random_prompts(5, 90), kv_cache="fp8").max() < 0.15


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_small"])
def test_no_thread_count_and_no_earlier_request_changes_a_bit(family):
    thinbit.quantize(model := build(family, max_position_embeddings=1024), "int4:g32")
    prompts, generator = random_prompts(2, 290), thinbit.Generator(model)
    expected = stepped(thinbit.Generator(model), prompts)[1]
    for count, lengths in zip((1, 3, 16), itertools.cycle([(2, 290), (600, 9)])):
        generator.generate(random_prompts(*lengths), 3, temperature=1.0)
        with threads(count):
            assert torch.equal(stepped(generator, prompts)[1], expected)


def test_a_step_is_one_native_call_with_lora_experts_and_a_quantized_table():
    thinbit.quantize(model := build("qwen3_moe"), "int8", embeddings=True)
    generator = thinbit.Generator(with_lora(model, targets=["q_proj", "o_proj"]))
    stepped(generator, random_prompts(40))
    assert len(generator._fused.graphs["step"][0]._calls) == 1 and not generator.notes


def test_layers_on_other_kernels_run_between_native_calls_and_the_notes_say_so():
    model = build("llama3")
    quantize_with(model.model.layers[0].self_attn.k_proj, "int8", "decoded")
    thinbit.quantize(model.model.layers[1].mlp.down_proj, "fp8:2of4")
    assert errors(model, random_prompts(7, 50)).max() < 1e-4
    stepped(generator := thinbit.Generator(model), [[1]])
    assert generator.notes == (
        "2 of 15 layers run outside the step's native call, which is slower: they are on decoded.",
    )


def test_it_follows_changed_values_and_replaced_weights():
    model, prompts = build("llama3"), random_prompts(9)
    generator = thinbit.Generator(model)
    for change in (
        lambda: model.model.norm.weight.data.neg_(),
        lambda: thinbit.quantize(model, "int4:g32"),
        lambda: model.bfloat16(),
    ):
        before = stepped(generator, prompts)[1]
        change()
        after = stepped(generator, prompts)[1]
        assert torch.equal(after, stepped(thinbit.Generator(model), prompts)[1]) and not torch.equal(after, before)


def test_float64_takes_torchs_operators_and_says_so():
    with pytest.warns(UserWarning, match="needs float32, bfloat16 or float16"):
        assert thinbit.Generator(build("llama3").double()).loop == "Llama"


@pytest.mark.filterwarnings("ignore::thinbit.llm.generator.SlowLoopWarning")
def test_what_the_kernels_would_read_out_of_bounds_stays_out_of_the_fused_loop():
    wide, broadcast = build("qwen3"), build("qwen3")
    wide.lm_head = torch.nn.Linear(wide.config.hidden_size, wide.config.vocab_size + 1)
    assert "an embedding for every token" in thinbit.Generator(wide).notes[0]
    broadcast.lm_head.bias = torch.nn.Parameter(torch.full((1,), 5.0))
    assert "a value for every output" in thinbit.Generator(broadcast).notes[0]
    thinbit.quantize(broadcast, "int8")
    assert (broadcast.lm_head(torch.zeros(2, broadcast.config.hidden_size)) == 5).all()


def test_a_weight_that_is_transposed_in_place_is_seen():
    generator = thinbit.Generator(model := build("qwen3"))
    before, weight = generator.generate([1, 2, 3], 6), model.model.layers[0].self_attn.k_proj.weight
    weight.data = weight.data.t()
    assert before != generator.generate([1, 2, 3], 6) == thinbit.Generator(model).generate([1, 2, 3], 6)
