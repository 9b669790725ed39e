import copy

import pytest
import torch
import training_cases as cases
from families import build
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_reference import RECIPES, assert_near, emulate, gradients, products

import thinbit
from thinbit.kernels.training_backend import why_emulated
from thinbit.train.attention import NOTE

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or why_emulated(torch.device("cuda", 0)) is not None, reason="needs FP8 tensor cores"
)


@pytest.mark.parametrize("name", cases.FORMATS)
@pytest.mark.parametrize("prologue", cases.PROLOGUES)
def test_quantize_kernels_match_their_references(prologue, name):
    for rows in (1, 70, 4100):
        cases.check_quantize(prologue, name, rows, 1184 if "swiglu" in prologue else 1181, torch.bfloat16, "cuda")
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
    from thinbit.kernels.attention import training as attention

    cases.check_attention(attention, batch, length, count, kv_count, dtype, "cuda", angles_by_row)


@pytest.mark.parametrize("compiled", [False, True])
def test_own_attention_keeps_the_step(monkeypatch, compiled):
    model, ids = build("smollm2", use_cache=False).cuda().train(), torch.randint(320, (3, 145), device="cuda")
    if NOTE not in thinbit.train.convert(model, "mxfp8").notes:
        pytest.skip("needs an H100")
    expected = gradients(model, ids, torch.bfloat16)
    monkeypatch.setattr("thinbit.train.attention.MIN_KEYS", 0)
    monkeypatch.delattr("thinbit.train.attention.RoPE")
    for block in model.model.layers if compiled else ():
        block.compile(fullgraph=True)
    assert_near(gradients(model, ids, torch.bfloat16), expected, 0.15)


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


@pytest.mark.parametrize("family", ["smollm2", "qwen2", "qwen3"])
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
