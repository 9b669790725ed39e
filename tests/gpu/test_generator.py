import copy
import gc

import pytest
import torch
import transformers
from families import FAMILIES, build, own_logits, random_prompts, vision_language, with_lora, without_reader
from hopper_cases import on_hopper, on_this_card
from support import relative

import thinbit
from thinbit import Generator, ThinbitError
from thinbit.llm.rows import OnStep

pytest.importorskip("cuda.bindings")
from thinbit.llm import cuda_backend

STEPS = 10


def stepped(model, prompts, monkeypatch, *, kv_cache="float", notes=()):
    """The generated sequences, and their logits as [row, step, vocabulary]."""
    generator, seen = Generator(model, kv_cache=kv_cache), []
    sequences = generator.generate(prompts, STEPS)
    assert generator.loop == "fused" and len(generator.notes) == len(notes), generator.notes
    assert all(any(word in note for note in generator.notes) for word in notes), generator.notes
    with monkeypatch.context() as patch:
        patch.setattr(generator._fused, "steps_ahead", 0)
        record = OnStep(lambda _: seen.append(generator._fused.logits.float()))
        assert generator.generate(prompts, STEPS, streamer=record) == sequences
    logits = torch.stack(seen, 1)
    assert logits.argmax(-1).tolist() == [ids[-STEPS:] for ids in sequences]
    return sequences, logits


def in_transformers(model, sequences):
    return torch.stack([own_logits(model, ids[:-1], STEPS) for ids in sequences])


def worst_error(model, batches, monkeypatch, **options):
    """The largest relative error of a step's logits, against transformers in float32 on each row alone.

    `batches` has the lengths of each one's prompts. Where two of a router's logits lie within rounding, a token may get
    another expert. So with experts, a fifth of the steps may be worse.
    """
    errors, exact = [], copy.deepcopy(model).float()
    for lengths in batches:
        sequences, logits = stepped(model, random_prompts(*lengths), monkeypatch, **options)
        expected = in_transformers(exact, sequences)
        errors.append(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten())
    routes = any(name.endswith(".experts") for name, _ in model.named_modules())
    return float(torch.cat(errors).quantile(0.8 if routes else 1))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_of_every_row_gives_transformers_logits(family, dtype, limit, monkeypatch):
    monkeypatch.setattr(cuda_backend, "CHUNK_TOKENS", 256)
    model = build(family).to("cuda", dtype)
    assert worst_error(model, [(32,), (1, 40, 17), (700, 30, 100, 200, 256)], monkeypatch) < limit


@pytest.mark.parametrize(
    ("family", "scheme", "kv_cache", "dtype"),
    [
        ("qwen3_moe", "int4:g64", "float", torch.bfloat16),
        ("qwen3_5_moe", "fp8", "float", torch.float16),
        ("mixtral", "nvfp4", "float", torch.float16),
        ("granite_moe", "int8", "float", torch.float16),
        ("gpt_oss", "mxfp4", "float", torch.bfloat16),
        ("gemma4_moe", "mxfp6", "float", torch.bfloat16),
        ("gemma4_small", "int8", "fp8", torch.bfloat16),
        ("gemma3", "int4:g32", "fp8", torch.bfloat16),
    ],
)
def test_quantized_families_give_transformers_logits(family, scheme, kv_cache, dtype, monkeypatch):
    model = build(family).to("cuda", dtype)
    thinbit.fuse(model)
    thinbit.quantize(model, scheme)
    error = worst_error(model, [(32,), (1, 40, 17, 300), (5, 6, 7, 8, 9)], monkeypatch, kv_cache=kv_cache)
    assert error < (0.2 if kv_cache == "fp8" else 0.06 if dtype == torch.bfloat16 else 0.01)


def test_experts_without_a_grouped_kernel_run_outside_a_graph_and_say_so(monkeypatch):
    model = build("mixtral", intermediate_size=72).to("cuda", torch.float16)
    thinbit.quantize(model, "int8")
    assert worst_error(model, [(9, 4)], monkeypatch, notes=("no CUDA graph",)) < 0.01


@pytest.mark.parametrize(("family", "scheme"), [("biases", "float"), ("qwen3_5", "int4:g64"), ("gemma3", "fp8")])
def test_an_unmerged_lora_stays_in_the_loop(family, scheme, monkeypatch):
    model = build(family).to("cuda", torch.float16)
    thinbit.quantize(model, scheme)
    model, prompts = with_lora(model), random_prompts(9, 40)
    assert worst_error(model, [(9, 40)], monkeypatch) < 0.01
    generator = Generator(model)
    adapted = generator.generate(prompts, 20)
    with model.disable_adapter():
        assert generator.generate(prompts, 20) == Generator(model).generate(prompts, 20) != adapted


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_an_image_prompt_decodes_in_the_loop(family):
    model, inputs = vision_language(family)
    expected = model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    generator = Generator(model.to("cuda", torch.float16))
    assert torch.equal(generator.generate(**inputs, max_new_tokens=6), expected.sequences) and generator.loop == "fused"
    assert relative(generator._fused.logits.float().cpu(), expected.logits[-1]) < 0.01


@pytest.mark.parametrize("kind", ["cohere2", "mamba2", "lfm2", "granitemoehybrid"])
def test_a_model_without_a_reader_gets_a_compiled_step_in_a_graph(kind):
    model, batches = without_reader(kind), [random_prompts(12, 2, 7), random_prompts(3, 9, 30)]
    with pytest.warns(UserWarning, match="through transformers"):
        expected, generator = [Generator(model).generate(prompts, 12) for prompts in batches], Generator(model.cuda())
    assert [generator.generate(prompts, 12) for prompts in batches] == expected
    assert generator.loop == "CUDA graph" and len(generator.notes) == 1, generator.notes


def quantized(scheme, fused):
    torch.manual_seed(0)
    model = build("smollm2" if fused else "qwen2").to("cuda", torch.bfloat16)
    if fused:
        thinbit.fuse(model)
    thinbit.quantize(model, scheme)
    return model


@pytest.mark.parametrize(("fused", "lengths"), [(False, (11,)), (True, range(3, 23))])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "int4:g64"])
def test_every_weight_only_scheme_gives_transformers_logits(scheme, fused, lengths, monkeypatch):
    assert worst_error(quantized(scheme, fused), [lengths], monkeypatch) < 0.06


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scheme", ["int8+int8", "fp8+fp8", "fp8:tensor+fp8:tensor"])
def test_quantized_activations_cost_no_more_than_in_transformers(scheme, fused, monkeypatch):
    """A last bit can change a code, so both are judged against the same weights with float inputs."""
    model, unrounded = quantized(scheme, fused), quantized(scheme.split("+")[0], fused)
    sequences, logits = stepped(model, random_prompts(*range(3, 19)), monkeypatch)
    expected = in_transformers(unrounded.float(), sequences)
    assert relative(logits, expected) < 1.15 * relative(in_transformers(model, sequences), expected) < 0.3


def test_a_mixed_plan_says_what_it_could_not_fuse(monkeypatch):
    from thinbit.nn.plan import Layer

    model, at = build("llama3").to("cuda", torch.bfloat16), "model.layers."
    layers = (
        Layer(name=at + "0.self_attn.q_proj", scheme="int4"),
        Layer(name=at + "0.mlp.down_proj", scheme="int8", kernels=((None, "triton_few_rows"),)),
        Layer(name=at + "1.self_attn.o_proj", scheme="mxfp6"),
        Layer(name=at + "1.mlp.up_proj", scheme="fp8"),
        Layer(name="lm_head", scheme="int8", kernels=((None, "decoded"),)),
    )
    thinbit.quantize(model, thinbit.Plan(layers))
    assert worst_error(model, [(9, 4)], monkeypatch, notes=("differ", "triton_few_rows", "decoded")) < 0.06


def test_more_than_32_rows_run_and_say_so(monkeypatch):
    model = build("qwen3").to("cuda", torch.float16)
    assert worst_error(model, [range(1, 36)], monkeypatch, notes=("32 rows",) * on_hopper()) < 0.01


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_fp8_cache_holds_each_position_and_attention_reads_just_that(family, monkeypatch):
    monkeypatch.setattr(cuda_backend, "CHUNK_TOKENS", 256)
    model = build(family).to("cuda", torch.float16)
    generator, exact = Generator(model, kv_cache="fp8"), copy.deepcopy(model).float()
    for slot, ids in enumerate(generator.generate(random_prompts(600, 20), STEPS)):
        ids, backend = torch.tensor([ids[:-1]], device="cuda"), generator._fused
        stored = [
            layer.read(ids.shape[1], model.dtype, slice(slot, slot + 1)).float()
            for layer in backend.cache.attention.values()
        ]
        with torch.no_grad():
            first = exact(ids).past_key_values.layers[0]
        for found, expected in zip(stored[0], (first.keys, first.values), strict=True):
            half_step = expected.abs() / 16  # e4m3 has three bits of mantissa
            assert ((found - expected).abs() <= half_step + 0.01 * expected.abs().amax(-1, keepdim=True)).all()

        def update(keys, values, layer, *_, stored=stored, **__):
            """A step attends to its own token before that is rounded for the cache."""
            return tuple(torch.cat([stored[layer][..., :-1, :], torch.stack([keys, values])], -2))

        cache = transformers.DynamicCache()
        cache.update = update
        errors = []
        for position in (ids.shape[1] - 1, ids.shape[1]):
            given = {"position_ids": ids.new_tensor([[position]]), "past_key_values": cache}
            with torch.no_grad():
                errors.append(relative(backend.logits[slot].float(), exact(ids[:, -1:], **given).logits[0, 0]))
        assert errors[0] < 0.01 < errors[1]


@pytest.mark.parametrize("kv_cache", ["float", "fp8"])
def test_float32_takes_the_torch_loop_and_says_so(kv_cache):
    model, prompts = build("qwen2"), random_prompts(5, 30, 12)
    expected = Generator(model, kv_cache=kv_cache).generate(prompts, 8)
    with pytest.warns(UserWarning, match="needs bfloat16 or float16"):
        assert Generator(model.cuda(), kv_cache=kv_cache).generate(prompts, 8) == expected


def test_it_follows_the_model_and_keeps_no_weights():
    model, (prompt,) = build("llama2", intermediate_size=1 << 14).to("cuda", torch.bfloat16), random_prompts(9)
    generator = Generator(model)
    with torch.inference_mode():
        before = generator.generate(prompt, 30)
    gc.collect()
    memory = torch.cuda.memory_allocated()
    thinbit.quantize(model, "int4")
    assert torch.cuda.memory_allocated() < memory - 15e6
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        assert generator.generate(prompt, 30) == Generator(model).generate(prompt, 30) != before


def swap_norm(model):
    norm = model.model.norm
    norm.weight = torch.nn.Parameter(norm.weight.roll(1).neg())


def add_tokens(model):
    model.resize_token_embeddings(model.config.vocab_size + 4096, mean_resizing=False)


def add_hook(model):
    model.model.norm.register_forward_hook(lambda _, __, output: -output)


@pytest.mark.parametrize("change", [swap_norm, add_tokens, add_hook, torch.nn.Module.cpu])
@pytest.mark.parametrize("length", [9, 70])
def test_no_token_of_the_old_graphs_gets_out_while_the_old_weights_are_alive(change, length):
    model, streamed = build("llama2").to("cuda", torch.bfloat16), []
    generator, old_weights = Generator(model), [each.data for each in model.parameters()]
    generator.generate(random_prompts(9), 12, stop_tokens=())
    change(model)
    prompt = [*random_prompts(length - 1)[0], model.config.vocab_size - 1]
    found = generator.generate(prompt, 12, stop_tokens=(), streamer=OnStep(streamed.append))
    assert found == Generator(model).generate(prompt, 12, stop_tokens=())
    assert len(streamed) == 12 and old_weights


def test_padding_of_a_short_prompt_reads_nothing_stale():
    model = quantized("fp8:tensor+fp8:tensor", False)
    expected = Generator(model).generate([1, 2, 3], 4)
    poison = [torch.full((1 << size,), torch.nan, device="cuda") for size in range(10, 19) for _ in range(8)]
    del poison
    assert Generator(model).generate([1, 2, 3], 4) == expected


def test_graphs_share_their_memory():
    generator = Generator(build("qwen3", intermediate_size=1 << 16).to("cuda", torch.bfloat16))
    reserved = []
    for length in range(240, 0, -32):
        generator.generate([1] * length, 2)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] < reserved[0] + 50e6


def test_ever_longer_prompts_share_their_memory_too():
    generator = Generator(build("qwen3", intermediate_size=1 << 14).to("cuda", torch.bfloat16))
    generator.generate([1], 2100, stop_tokens=range(320))  # sizes the cache
    reserved = []
    for length in range(300, 2048, 256):
        generator.generate([1] * length, 2)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] < reserved[0] + 50e6


def test_sampling_stopping_and_seeds():
    model, prompts = build("llama3").to("cuda", torch.bfloat16), random_prompts(6) * 2
    generator, state = Generator(model), torch.cuda.get_rng_state()
    runs = [generator.generate(prompts, 40, temperature=1.5, top_k=50, top_p=0.9, seed=seed) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]
    stop = runs[0][0][20]
    stopped = generator.generate(prompts, 40, temperature=1.5, top_k=50, top_p=0.9, seed=1, stop_tokens=stop)
    assert stopped == [row[: row.index(stop, 6) + 1] if stop in row[6:] else row for row in runs[0]]
    assert generator.generate(prompts, 1) == [row[:7] for row in generator.generate(prompts, 2)]
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_the_generator_still_works_after_each_error():
    model = build("qwen3", max_position_embeddings=2**31).to("cuda", torch.bfloat16)
    generator = Generator(model)
    expected = generator.generate([1, 2], 9)
    for ids, count, message in (([], 1, "empty"), ([320], 1, "range"), ([1], 2**31, "context"), ([1], 2**30, "memory")):
        with pytest.raises(ThinbitError, match=message):
            generator.generate(ids, count)
        assert generator.generate([1, 2], 9) == expected
    with pytest.raises(ZeroDivisionError):
        generator.generate([1, 2], 9, streamer=OnStep(lambda _: 1 / 0))
    norm_weight = model.model.norm.weight.data
    kept, norm_weight[0] = norm_weight[0].clone(), torch.nan
    with pytest.raises(ThinbitError, match="NaN"):
        generator.generate([1, 2], 9)
    norm_weight[0] = kept
    assert generator.generate([1, 2], 9) == expected


def test_the_autotuner_times_the_gemms_of_a_step_with_their_epilogues():
    from dataclasses import replace

    from thinbit.autotune.arguments import make_job
    from thinbit.autotune.pipeline import analyze
    from thinbit.recipes.workload import Decoding, Workload

    model, ids = build("smollm2").to("cuda", torch.bfloat16), torch.randint(320, (2, 16), device="cuda")
    decoding = Decoding(model, Workload(prompt_tokens=4, new_tokens=4), ids)
    job = make_job(model, [{"input_ids": row[None]} for row in ids], workload=decoding, schemes="int8")
    stopwatch = analyze(replace(job, fused_step=decoding.fused_step), estimate_errors=False).stopwatch
    steps = [entry for entry in stopwatch.entries() if entry.shape.rows == 1]
    found = {(entry.shape.implementation, entry.shape.out_features) for entry in steps}
    assert found == {("norm", 320), ("residual", 192), ("swiglu", 384)} and not stopwatch.failures
    for entry in steps:
        timed = {timing.kernel for timing in entry.timings if timing.microseconds}
        assert {"torch", on_this_card("hopper_weight_only")} <= timed
        assert not {"hopper_weight_only_2", on_this_card("hopper_widen")} & timed


@pytest.mark.parametrize(("family", "epilogues"), [("gemma3", {"geglu"}), ("qwen3_5_moe", {"swiglu", "residual"})])
def test_the_autotuner_takes_other_families_in_the_fused_loop(family, epilogues):
    from dataclasses import replace

    from thinbit.autotune.arguments import make_job
    from thinbit.autotune.pipeline import analyze
    from thinbit.recipes.workload import Decoding, Workload

    model, ids = build(family).to("cuda", torch.bfloat16), torch.randint(320, (2, 16), device="cuda")
    decoding = Decoding(model, Workload(prompt_tokens=4, new_tokens=4), ids)
    job = make_job(model, [{"input_ids": row[None]} for row in ids], workload=decoding, schemes="int8")
    stopwatch = analyze(replace(job, fused_step=decoding.fused_step), estimate_errors=False).stopwatch
    assert {"norm", *epilogues} <= {entry.shape.implementation for entry in stopwatch.entries()}
    assert decoding.loops().loop == "fused" and not stopwatch.failures
