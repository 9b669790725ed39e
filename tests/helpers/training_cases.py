"""The Triton training kernels beside their references, for the interpreter and for a GPU."""

import copy

import torch
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.elementwise import training_reference as elementwise_reference
from thinbit.kernels.elementwise.training_reference import AdamWStep, HeadNorms, Moments, Quantizing
from thinbit.kernels.gemm.lora.training_reference import Dropout
from thinbit.kernels.quantize import training_reference as reference
from thinbit.kernels.quantize.training_operands import AmaxHistory, Operand, Operands, allocate, format_of

FORMATS = ("fp8:tensor", "fp8_e5m2:tensor", "fp8", "mxfp8:ceil", "mxfp6:ceil", "mxfp4:ceil")
PROLOGUES = ("none", "stack", "norm_weight", "swiglu", "swiglu_backward", "geglu", "geglu_backward")


def poisoned(tensor):
    if tensor.element_size() == 1:
        tensor.view(torch.uint8).fill_(0xFF)
    else:
        tensor.fill_(torch.nan)
    return tensor


def quantize_with(module, prologue, inputs, name, seed=None, amax=None, rowwise=True, columnwise=True):
    save = prologue.endswith("glu") and "mx" not in name
    result = allocate(prologue, inputs, format_of(name), rowwise=rowwise, columnwise=columnwise, save=save)
    for tensor in result.flat():
        poisoned(tensor)
    module.quantize(prologue, inputs, format_of(name), result, seed, amax or AmaxHistory())
    return result


def quantize_inputs(prologue, name, rows, width, dtype, device):
    def random(columns):
        return (torch.randn(rows, columns) * torch.logspace(-2, 1, rows)[:, None]).to(device, dtype)

    if prologue == "stack":
        return list(random(width).split([rows // 2, 1, rows - rows // 2 - 1] if rows > 2 else rows))
    if prologue.endswith("backward"):
        gate_up = random(2 * width)
        return [
            random(width),
            *([gate_up] if "mx" in name else quantize_with(reference, "swiglu", [gate_up], name).saved),
        ]
    norm_weight = [torch.randn(width, device=device)] if prologue == "norm_weight" else []
    return [random(2 * width if prologue.endswith("glu") else width), *norm_weight]


def assert_same_operands(found, expected, exact, one_in=1000):
    """The sigmoids differ in their last bits, which now and then moves a value to the next element."""
    for ours, theirs in zip(found.flat(), expected.flat(), strict=True):
        ours, theirs = ours.float(), theirs.float()
        differ = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        assert not ours[differ].isnan().any()
        assert differ.sum() <= (0 if exact else differ.numel() / one_in)


def check_quantize(prologue, name, rows, width, dtype, device, stochastic=False, **wanted):
    from thinbit.kernels.quantize import training as quantizer

    inputs = quantize_inputs(prologue, name, rows, width, dtype, device)
    seed = torch.tensor([2**31 - 5], device=device) if stochastic else None
    found, expected = (
        quantize_with(module, prologue, inputs, name, seed, **wanted) for module in (quantizer, reference)
    )
    assert_same_operands(found, expected, "glu" not in prologue)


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
    compare(lambda module, total: module.add(hidden, [branch], total), hidden)
    compare(lambda module, total: module.add(hidden, [branch, norm_weight], total), hidden)
    compare(lambda module, *to: module.rms_norm(hidden, [branch], to, 1e-2, None, None), hidden, branch, by_row)
    compare(lambda module, *to: module.rms_norm(branch, [], (None, *to), 1e-5, None, None), branch, by_row)
    inputs = (grad, branch, by_row, norm_weight)
    compare(lambda module, *to: module.rms_norm_backward(inputs, hidden, to, None), hidden, hidden[0])
    compare(lambda module, to: module.rms_norm_backward(inputs, None, (to, hidden[0, :0]), None), branch)

    cos, sin = random(2, rows, 48, dtype=torch.float32)
    qkv, parts = random(2 * rows, 12 * 48), [random(2 * rows, heads * 48) for heads in (6, 3, 3)]
    compare(lambda module, *to: module.rope(qkv, to, cos, sin, backward=False), *parts)
    compare(lambda module, to: module.rope(to, parts, cos, sin, backward=True), qkv)
    weights = list(random(2, 48, dtype=torch.float32))
    compare(lambda module, *to: module.rope(qkv, to, cos, sin, HeadNorms(weights, 0.1), backward=False), *parts)
    compare(
        lambda module, to, of_weights: module.rope(
            to, parts, cos, sin, HeadNorms(weights, 0.1, qkv, of_weights), backward=True
        ),
        qkv,
        torch.stack(weights),
    )

    logits, targets = random(5, 9001) * 4, torch.tensor([0, 9000, -100, 9001, 77], device=device)
    for cap in (0.0, 5.0):
        compare(
            lambda module, to, losses, cap=cap: module.cross_entropy(
                to.copy_(logits), targets, losses, to, -100, cap, 8.0
            ),
            logits,
            targets.float(),
        )


def check_transpose(module, heights, width, device):
    """Each value comes out as the nearest code under the one scale, but for a tie that float16 made."""
    codes = (torch.randn(sum(heights), width, device=device) * 99).clamp(-448, 448).to(torch.float8_e4m3fn)
    stack, scales = [each.clone() for each in codes.split(heights)], torch.rand(len(codes), device=device) + 0.01
    found = poisoned(codes.new_empty(width, len(codes)))
    module.transpose(stack, None, found)
    assert torch.equal(found.float(), codes.float().t())
    module.transpose(stack, (scales, scales.amax(0, keepdim=True)), found)
    exact = (codes.double() * scales[:, None] / scales.max()).t()
    assert ((found.double() - exact).abs() <= exact.abs() / 15.5 + 2**-9).all()


def check_adamw(device):
    """Tensors of several blocks and of less than one. Both draw the same bits, so moments differ only at a tie."""
    from thinbit.kernels.elementwise import training_adamw as kernel

    def random(size, dtype=torch.float32):
        return torch.rand(size, device=device).to(dtype)

    sizes, narrow = (16, 9008, 4096, 48), torch.bfloat16
    found = [Moments(random(n), random(n) - 0.5, random(n, narrow), random(n, narrow), 7 * n) for n in sizes]
    found[1].grad[5] = torch.nan
    expected, step = copy.deepcopy(found), AdamWStep(0.1, 0.01, 1.3, 1e-3, 0.2, 0.9)
    kernel.adamw(found, step)
    elementwise_reference.adamw(expected, step)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:4], theirs[:4], equal_nan=True)
        assert sum(int((a != b).sum()) for a, b in zip(ours[2:4], theirs[2:4], strict=True)) <= 4


def check_loss_codes(device):
    from thinbit.kernels.elementwise import training as kernels

    logits, targets = torch.randn(4, 9001, device=device) * 4, torch.tensor([0, 9000, -100, 9001], device=device)
    results = []
    for module in (kernels, elementwise_reference):
        codes = poisoned(torch.empty(4, 9008, dtype=torch.float8_e5m2, device=device))
        module.cross_entropy(logits, targets, torch.empty(4, device=device), codes, -100, 0.0, 2.0**15)
        results.append(codes.float()[:, :9001])
        assert not codes.float()[:3, 9001:].any() and results[-1][3].isnan().all()
    assert (results[0][:3] != results[1][:3]).float().mean() < 1e-3


def check_gated_gemm(activation, rows, inputs, width, device):
    """Small integers, whose sums are exact. The second call's scale is predicted, and the others' are not."""
    from thinbit.kernels.gemm.triton.training_gated import gated_product

    amax, format = AmaxHistory(), format_of("fp8:tensor")
    for factor in (1, 1, 16):
        x, weight = (torch.randint(-2, 3, (count, inputs), device=device).float() for count in (rows, 2 * width))
        x, weight = x * factor / 8, weight / 4
        operands = [quantize_with(reference, "none", [each], "fp8:tensor").rowwise for each in (x, weight)]
        expected = quantize_with(reference, activation, [x @ weight.t()], "fp8:tensor")
        found = Operands.of([poisoned(torch.empty_like(each)) for each in expected.flat()])
        gated_product(*operands, rows, activation, format, found, amax)
        assert_same_operands(found, expected, False, 200)


def check_norms_that_quantize(name, rows, width, device):
    """Their codes are those of the quantize kernel on their plain results, whether the predicted scale holds or not."""
    from thinbit.kernels.elementwise import training as kernels

    format, histories = format_of(name), (AmaxHistory(), AmaxHistory())
    weight, rstd = torch.randn(width, device=device), torch.rand(rows, device=device)
    for factor, columnwise in ((1, True), (1, True), (300, True), (300, False)):
        hidden, normed = torch.randn(rows, width, device=device), torch.randn(rows, width, device=device).bfloat16()
        out = [allocate("none", [hidden], format, rowwise=True, columnwise=columnwise, save=False) for _ in histories]
        into = [Quantizing(format, each, None, amax) for each, amax in zip(out, histories, strict=True)]
        kernels.rms_norm(hidden, [], (None, normed, rstd), 1e-5, weight * factor, into[0])
        expected = quantize_with(reference, "norm_weight", [normed, weight * factor], name, columnwise=columnwise)
        assert_same_operands(out[0], expected, True)
        kernels.rms_norm_backward(
            (normed * factor, normed, rstd, weight), hidden * factor, (hidden, weight[:0]), into[1]
        )
        assert_same_operands(out[1], quantize_with(reference, "none", [hidden], name, columnwise=columnwise), True)


def check_lora(module, name, rows, width, rank, device, dropout=0.0):
    """Against float64, on some columns of an operand. The mask is read off the product with an identity matrix."""
    x = quantize_with(reference, "none", quantize_inputs("none", name, rows, width + 32, torch.float32, device), name)
    x = Operand(x.rowwise.values[:rows, 32 : 32 + width], x.rowwise.scales[:rows])
    drop = Dropout(dropout, torch.tensor([12345], device=device) if dropout else None)
    mask, ones = torch.zeros(rows, width, device=device), torch.ones(max(rows, width), 1, device=device)
    module.expand(ones[:rows], ones[:width], drop, mask, mask)
    assert set(mask.unique().tolist()) <= {0, 1} and abs(float(mask.mean()) - (1 - dropout)) < 0.03
    exact = reference.unscaled(x).double() * (x.scales[:, None] if len(x.scales) else 1) * mask

    def assert_product(found, expected):
        assert (found - expected).norm() < 0.005 * expected.norm()

    for over_rows, transposed in ((False, False), (True, False), (True, True)):
        matrix = exact.t() if over_rows else exact
        small = torch.randn(rank, matrix.shape[1], device=device).t()
        out = poisoned(torch.empty(rank, len(matrix), device=device)).t()
        out = out if transposed else out.contiguous()
        module.shrink(x, small.contiguous() if over_rows else small, 0.7, drop, out, over_rows=over_rows)
        assert_product(out, 0.7 * matrix @ small.double())
    low_rank, source = torch.randn(rows, rank, device=device), torch.randn(rows, width, device=device).bfloat16()
    for small in (torch.randn(width, rank, device=device), torch.randn(rank, width, device=device).bfloat16().t()):
        whole = source.new_zeros(rows, width + 32)
        module.expand(low_rank, small, drop, source, whole[:, 16:-16])
        assert_product(whole[:, 16:-16], source + low_rank.double() @ small.double().t() * mask)
        assert not whole[:, :16].any() and not whole[:, -16:].any()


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
