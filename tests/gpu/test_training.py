import copy

import pytest
import replay_cases
import torch
import training_cases as cases
from families import build
from support import mlp
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_reference import BATCHES, RECIPES, assert_near, emulate, gradients, products, with_lora

import thinbit
from thinbit.kernels.training_backend import why_emulated
from thinbit.nn.frozen import FrozenLinear
from thinbit.train import attention

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or why_emulated(torch.device("cuda", 0)) is not None, reason="needs FP8 tensor cores"
)


@pytest.mark.parametrize("name", cases.FORMATS)
@pytest.mark.parametrize("prologue", cases.PROLOGUES)
def test_quantize_kernels_match_their_references(prologue, name):
    for rows in (1, 70, 4100):
        cases.check_quantize(prologue, name, rows, 1184 if "glu" in prologue else 1181, torch.bfloat16, "cuda")
    cases.check_quantize(
        prologue, name, 130, 256, torch.float32, "cuda", stochastic="mx" in name, rowwise=prologue != "none"
    )


@pytest.mark.parametrize("name", cases.FORMATS)
def test_quantizing_at_the_ends_of_the_range_and_after_a_wrong_amax(name):
    cases.check_extremes(name, "cuda")
    if "tensor" in name:
        cases.check_amax_history(name, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_row_kernels_match_their_references(dtype):
    for rows, width in ((3, 200), (2500, 1280)):
        cases.check_rows(rows, width, dtype, "cuda")


@pytest.mark.parametrize(
    ("batch", "length", "count", "kv_count", "dtype", "angles_by_row"),
    [(5, 1024, 20, 4, torch.bfloat16, False), (3, 333, 9, 3, torch.float16, True), (7, 1, 2, 2, torch.bfloat16, False)],
)
def test_attention_matches_float64(batch, length, count, kv_count, dtype, angles_by_row):
    from thinbit.kernels.attention import training

    cases.check_attention(training, batch, length, count, kv_count, dtype, "cuda", angles_by_row)


@pytest.mark.parametrize("compiled", [False, True])
def test_own_attention_keeps_the_step(monkeypatch, compiled):
    model, ids = build("smollm2", use_cache=False).cuda().train(), torch.randint(320, (3, 145), device="cuda")
    if not attention.is_hopper(ids.device):
        pytest.skip("needs an H100")
    thinbit.train.convert(model, "mxfp8", cuda_graphs=False)
    expected = gradients(model, ids, torch.bfloat16)
    monkeypatch.setattr(attention, "MIN_KEYS", 0)
    monkeypatch.delattr("thinbit.train.ops.rope")
    for block in model.model.layers if compiled else ():
        block.compile(fullgraph=True)
    assert_near(gradients(model, ids, torch.bfloat16), expected, 0.15)


@pytest.mark.parametrize(
    ("size", "bounds", "window"),
    [(64, None, None), (128, None, None), (128, [0, 1, 200, 200, 384, 384], None), (256, [0, 130, 384], 50)],
)
def test_the_vendors_attention_matches_float32(size, bounds, window):
    from thinbit.kernels.attention import training_reference as reference
    from thinbit.kernels.attention import training_vendor as vendor

    *qkv, grad = (torch.randn(384, heads * size, device="cuda", dtype=torch.bfloat16) for heads in (6, 2, 2, 6))
    heads = reference.Heads(6, 2, 512 if bounds else 192, 0.2, window)
    bounds, results = bounds and torch.tensor(bounds, dtype=torch.int32, device="cuda"), []
    for module in (vendor, reference):
        out, lse = module.vendor_attention(qkv, bounds, heads)
        results.append(dict(enumerate([out, *module.vendor_attention_backward(qkv, bounds, heads, out, lse, grad)])))
    assert_near(*results, 0.015)


@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_the_gemm_with_a_gated_epilogue_gives_the_codes_of_the_reference(activation):
    if not attention.is_hopper(torch.device("cuda", 0)):
        pytest.skip("needs an H100")
    for rows, inputs, width in ((2437, 400, 1088), (1, 128, 64)):
        cases.check_gated_gemm(activation, rows, inputs, width, "cuda")


def test_stored_codes_are_transposed_under_one_scale():
    from thinbit.kernels.quantize import training as quantizer

    for heights in ([4112], [1024, 16, 272]):
        cases.check_transpose(quantizer, heights, 1168, "cuda")


def test_adamw_matches_its_reference_and_follows_torchs():
    cases.check_adamw("cuda")
    model, x = mlp(64, 96, 7).cuda(), torch.randn(32, 64, device="cuda")
    results = []
    for kind in (thinbit.train.AdamW, torch.optim.AdamW):
        optimizer = kind((each := copy.deepcopy(model)).parameters())
        for _ in range(9):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
        results.append({name: p - model.get_parameter(name) for name, p in each.named_parameters()})
    assert_near(*results, 0.03)


def test_the_loss_gives_the_codes_of_its_reference():
    cases.check_loss_codes("cuda")


@pytest.mark.parametrize("name", cases.FORMATS[:4])
def test_norms_that_quantize_give_the_codes_of_the_quantize_kernel(name):
    for rows, width in ((4112, 1280), (5, 200)):
        cases.check_norms_that_quantize(name, rows, width, "cuda")


@pytest.mark.parametrize(
    ("name", "rank", "dropout"),
    [("fp8:tensor", 16, 0.1), ("fp8_e5m2:tensor", 8, 0), ("fp8", 100, 0), ("mxfp8:ceil", 32, 0.5)],
)
def test_lora_kernels_match_float64(name, rank, dropout):
    from thinbit.kernels.gemm.lora import training as lora

    cases.check_lora(lora, name, 1037, 1120, rank, "cuda", dropout)


@pytest.mark.parametrize("base", [None, "int4:g32", "fp8"])
def test_lora_is_nearer_to_peft_with_rounded_products_than_to_float(base):
    model, ids = build("qwen3", num_hidden_layers=1).cuda().bfloat16(), torch.randint(320, (3, 48), device="cuda")
    if base:
        thinbit.quantize(model, base, skip="lm_head")
    in_float = gradients(thinbit.dequantize(copy.deepcopy(model := with_lora(model))).float(), ids)
    thinbit.train.convert(model, "fp8:row", min_features=0)
    plain = copy.deepcopy(model)
    for layer in (each for each in plain.modules() if isinstance(each, FrozenLinear)):
        layer.float_weight = layer.encoded().decode()
    thinbit.train.convert(plain, "bf16")
    expected = gradients(emulate(thinbit.dequantize(plain).float(), "fp8:row", stored=base is None), ids)
    found = gradients(model, ids)
    to_rounded, to_float = (sum((found[name] - each[name]).norm() for name in found) for each in (expected, in_float))
    assert_near(found, expected, 0.25)
    assert to_rounded < to_float


@pytest.mark.parametrize("length", [128, 37])
@pytest.mark.parametrize("kind", replay_cases.KINDS)
def test_a_replayed_step_gives_the_gradients_of_a_plain_one(kind, length):
    """Padding changes cuBLAS's tiles, and with a bias, scales. FlashAttention's backward pass has atomics."""
    replay_cases.one_shape(replay_cases.Twins(kind, "cuda", 0.2 if (kind, length) == ("qwen2", 37) else 0.05), length)


@pytest.mark.parametrize("recipe", ["fp8", "fp8:row", "mxfp4"])
def test_with_thinbits_attention_a_replayed_step_changes_no_bit(monkeypatch, recipe):
    monkeypatch.setattr(attention, "MIN_KEYS", 0)
    replay_cases.one_shape(replay_cases.Twins("smollm2", "cuda", 0, recipe))


@pytest.mark.parametrize("run", replay_cases.RUNS)
def test_graphs_survive_what_real_runs_do(run):
    run(replay_cases.Twins("qwen3", "cuda", 0.05))


@pytest.mark.parametrize("reentrant", [False, True])
def test_graphs_survive_checkpointing(reentrant):
    replay_cases.checkpointing(replay_cases.Twins("lora", "cuda", 0.05), reentrant)


@pytest.mark.parametrize("batch", BATCHES)
def test_flash_attention_gives_the_step_of_the_mask(batch):
    model, ids = build("mistral").cuda().train(), torch.randint(320, (3, 45), device="cuda")
    thinbit.train.convert(model, "mxfp8")
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(model, ids, torch.bfloat16, **BATCHES[batch](ids))
    assert_near(gradients(model, ids, torch.bfloat16, **BATCHES[batch](ids)), expected, 0.25)


def test_the_host_does_not_wait_for_a_replayed_step():
    twins = replay_cases.Twins("qwen3", "cuda", 0)
    model, ids = twins.models[0], twins.ids(2, 128)
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            model.zero_grad()
            twins.loss(model, ids).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_the_user_can_capture_blocks_that_have_replayed():
    body = build("qwen3").cuda().train().model
    thinbit.train.convert(body, "fp8", min_features=0)
    x = torch.randn(2, 128, 128, device="cuda")
    angles, found = body.rotary_emb(x, torch.arange(128, device="cuda")[None]), []

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = body.layers[0](x, position_embeddings=angles).float().square().mean()
        found[:] = torch.autograd.grad(loss, body.layers[0].parameters())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    captured = dict(enumerate(found))
    x.normal_(std=3)
    graph.replay()
    step()
    assert_near(captured, dict(enumerate(found)), 0.05)


def test_inductors_cuda_graphs_take_converted_layers():
    model, x = mlp(64, 96, 32).cuda(), torch.randn(5, 48, 64, device="cuda")
    thinbit.train.convert(model, "fp8", min_features=0)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for batch in x * torch.logspace(-2, 2, 5, device="cuda")[:, None, None]:
        found = [each.clone() for each in torch.autograd.grad(compiled(batch).sum(), model.parameters())]
        expected = torch.autograd.grad(model(batch).sum(), model.parameters())
        assert_near(dict(enumerate(found)), dict(enumerate(expected)), 0.02)


def test_quantizing_more_than_2_to_the_31_values():
    from thinbit.kernels.quantize import training as quantizer

    x = torch.randn(2**21 + 64, 1024, device="cuda", dtype=torch.bfloat16)
    x[-1, -1] = 9
    whole, end = (cases.quantize_with(quantizer, "none", [each], "fp8:tensor") for each in (x, x[-64:]))
    assert torch.equal(whole.rowwise.values[-64:].float(), end.rowwise.values.float())
    assert torch.equal(whole.columnwise.values[:, -64:].float(), end.columnwise.values.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_three_gemms_match_the_reference_and_pass_on_infinity(recipe, dtype):
    for tokens, inputs, outputs in ((7, 100, 37), (1031, 1280, 512)):
        layer, grad = nn.Linear(inputs, outputs, device="cuda"), torch.randn(tokens, outputs, device="cuda").to(dtype)
        x = torch.randn(inputs, tokens, device="cuda").t().requires_grad_()
        thinbit.train.convert(layer, recipe, min_features=0)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            y = layer(x)
        found = (y, *torch.autograd.grad(y, (x, layer.weight), grad, retain_graph=True))
        expected = products(recipe, x, layer.weight, grad)
        for ours, theirs in zip(found, (expected[0] + layer.bias, *expected[1:]), strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=0.01, atol=0.005 * float(theirs.abs().max()))
        grad[3, 5] = torch.inf
        assert not any(each.isfinite().all() for each in torch.autograd.grad(y, (x, layer.weight), grad))


@pytest.mark.parametrize("family", ["smollm2", "qwen2", "qwen3", "gemma3"])
@pytest.mark.parametrize("recipe", ["fp8", "fp8:row", "mxfp8"])
def test_step_is_nearer_to_the_reference_than_to_float(recipe, family):
    """The tensor cores' 14-bit sums move some values to the next element, so the two cannot agree closely."""
    model, ids = build(family, num_hidden_layers=1).cuda().train(), torch.randint(320, (3, 45), device="cuda")
    in_float, expected = gradients(copy.deepcopy(model), ids), gradients(emulate(copy.deepcopy(model), recipe), ids)
    thinbit.train.convert(model, recipe, min_features=0)
    found = gradients(model, ids)
    for name in expected.keys() - {"loss"}:
        assert (found[name] - expected[name]).norm() < 0.9 * (found[name] - in_float[name]).norm(), name


@pytest.mark.parametrize("mode", ["checkpointed", "compiled"])
@sdpa_kernel(SDPBackend.FLASH_ATTENTION)
def test_checkpointing_and_compiling_keep_the_step(mode):
    model, ids = build("smollm2", use_cache=False).cuda().train(), torch.randint(320, (3, 45), device="cuda")
    thinbit.train.convert(model, "fp8", min_features=0)
    expected = gradients(model, ids, torch.bfloat16)
    if mode == "checkpointed":
        model.gradient_checkpointing_enable()
    for block in model.model.layers if mode == "compiled" else ():
        block.compile(fullgraph=True)
    assert_near(gradients(model, ids, torch.bfloat16), expected, 0.05)
