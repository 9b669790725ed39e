"""The Triton training kernels beside their references, for the interpreter and for a GPU."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.elementwise import training_reference as elementwise_reference
from thinbit.kernels.quantize import training_reference as reference
from thinbit.kernels.quantize.training_operands import AmaxHistory, allocate, format_of

FORMATS = ("fp8:tensor", "fp8_e5m2:tensor", "fp8", "mxfp8:ceil", "mxfp6:ceil", "mxfp4:ceil")
PROLOGUES = ("none", "norm_weight", "swiglu", "swiglu_backward")


def poisoned(tensor):
    if tensor.element_size() == 1:
        tensor.view(torch.uint8).fill_(0xFF)
    else:
        tensor.fill_(torch.nan)
    return tensor


def quantize_with(module, prologue, inputs, name, seed=None, amax=None, rowwise=True, columnwise=True):
    save = prologue == "swiglu" and "mx" not in name
    result = allocate(prologue, inputs, format_of(name), rowwise=rowwise, columnwise=columnwise, save=save)
    for tensor in result.flat():
        poisoned(tensor)
    module.quantize(prologue, inputs, format_of(name), result, seed, amax or AmaxHistory())
    return result


def quantize_inputs(prologue, name, rows, width, dtype, device):
    def random(columns):
        return (torch.randn(rows, columns) * torch.logspace(-2, 1, rows)[:, None]).to(device, dtype)

    if prologue == "swiglu_backward":
        gate_up = random(2 * width)
        return [
            random(width),
            *([gate_up] if "mx" in name else quantize_with(reference, "swiglu", [gate_up], name).saved),
        ]
    norm_weight = [torch.randn(width, device=device)] if prologue == "norm_weight" else []
    return [random(2 * width if prologue == "swiglu" else width), *norm_weight]


def assert_same_operands(found, expected, exact):
    """The sigmoids differ in their last bits, which now and then moves a value to the next element."""
    for ours, theirs in zip(found.flat(), expected.flat(), strict=True):
        ours, theirs = ours.float(), theirs.float()
        differ = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        assert not ours[differ].isnan().any()
        assert differ.sum() <= (0 if exact else differ.numel() / 1000)


def check_quantize(prologue, name, rows, width, dtype, device, stochastic=False, **wanted):
    from thinbit.kernels.quantize import training as quantizer

    inputs = quantize_inputs(prologue, name, rows, width, dtype, device)
    seed = torch.tensor([2**31 - 5], device=device) if stochastic else None
    found, expected = (
        quantize_with(module, prologue, inputs, name, seed, **wanted) for module in (quantizer, reference)
    )
    assert_same_operands(found, expected, "swiglu" not in prologue)


def check_amax_history(name, device):
    """Right, too small, too large, and after values that are not finite."""
    from thinbit.kernels.quantize import training as quantizer

    amax, x = AmaxHistory(), torch.randn(70, 80, device=device)
    for factor in (1, 1, 1e4, 1e-30, torch.inf, 0, 1):
        found, expected = quantize_with(quantizer, "none", [x * factor], name, amax=amax), None
        if factor == torch.inf:
            assert found.rowwise.scales.isnan().all() and found.columnwise.scales.isnan().all()
        else:
            expected = quantize_with(reference, "none", [x * factor], name)
            assert_same_operands(found, expected, True)


def check_extremes(name, device):
    from thinbit.kernels.quantize import training as quantizer

    x = torch.randn(64, 64) * torch.tensor([0, 1e-38, 1e-30, 1e37]).repeat(16)[:, None]
    x[5, 7], x[40, 50] = torch.nan, -torch.inf
    found, expected = (quantize_with(module, "none", [x.to(device)], name) for module in (quantizer, reference))
    for ours, theirs in zip(found[:2], expected[:2], strict=True):
        ours, theirs = (reference.unscaled(o) * (o.scales[:, None] if len(o.scales) else 1) for o in (ours, theirs))
        assert theirs.isnan().any()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def check_rows(rows, width, dtype, device):
    from thinbit.kernels.elementwise import training as kernels

    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    def compare(call, *like):
        results = []
        for module in (kernels, elementwise_reference):
            outputs = [poisoned(torch.empty_like(each)) for each in like]
            returned = call(module, *outputs)
            results.append([*outputs, *([] if returned is None else [returned])])
        for found, expected in zip(*results, strict=True):
            tolerance = max(torch.finfo(found.dtype).eps, 1e-4)
            floor = 1e-5 * float(expected.nan_to_num().abs().max())
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=floor, equal_nan=True)

    hidden, branch, norm_weight = random(rows, width, dtype=torch.float32), random(rows, width), random(width)
    by_row, grad = hidden[:, 0].abs(), random(rows, width)
    compare(lambda module, total: module.add(hidden, branch, total), hidden)
    compare(lambda module, *to: module.rms_norm(hidden, branch, *to, 1e-2), hidden, branch, by_row)
    compare(lambda module, *to: module.rms_norm(branch, None, None, *to, 1e-5), branch, by_row)
    compare(lambda module, to: module.rms_norm_backward(grad, branch, by_row, norm_weight, hidden, to), hidden)

    cos, sin = random(2, rows, 48, dtype=torch.float32)
    qkv, parts = random(2 * rows, 12 * 48), [random(2 * rows, heads * 48) for heads in (6, 3, 3)]
    compare(lambda module, *to: module.rope(qkv, to, cos, sin, backward=False), *parts)
    compare(lambda module, to: module.rope(to, parts, cos, sin, backward=True), qkv)

    logits, targets = random(5, 9001) * 4, torch.tensor([0, 9000, -100, 9001, 77], device=device)
    compare(
        lambda module, to, losses: module.cross_entropy(to.copy_(logits), targets, losses, -100, 8.0),
        logits,
        targets.float(),
    )


def check_attention(module, batch, length, count, kv_count, dtype, device, angles_by_row=False, size=64):
    """Against float64. The scores are sharp, and the halves of the angles differ, so that a wrong place shows."""
    heads, rows = Heads(count, kv_count, length, 0.3), batch * length
    qkv = torch.randn(rows, (count + 2 * kv_count) * size, device=device).to(dtype)
    angles = torch.rand(batch if angles_by_row else 1, length, 1, size, device=device) * 6
    cos, sin, grad = angles.cos(), angles.sin(), torch.randn(rows, count * size, device=device).to(dtype)

    exact = qkv.double().requires_grad_()
    q, k, v = exact.view(batch, length, -1, size).split([count, kv_count, kv_count], 2)
    q, k = (x * cos + torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1) * sin for x in (q, k))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    expected = expected.transpose(1, 2).reshape(rows, -1)

    inputs = (qkv, cos.view(-1, size), sin.view(-1, size), heads)
    results = (poisoned(torch.empty_like(grad)), poisoned(cos.new_empty(rows * count)))
    module.attention(*inputs, *results)
    grad_qkv = module.attention_backward(*inputs, *results, grad)
    for ours, theirs in ((results[0], expected), (grad_qkv, *torch.autograd.grad(expected, exact, grad.double()))):
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(
            ours.double(), theirs, rtol=0, atol=3 * tolerance * float(theirs.detach().abs().max())
        )
        assert (ours - theirs).norm() < 1.5 * tolerance * theirs.norm()
    assert torch.equal(module.attention_backward(*inputs, *results, grad), grad_qkv)
    grad[-1, 0] = torch.inf
    assert not module.attention_backward(*inputs, *results, grad).isfinite().all()
