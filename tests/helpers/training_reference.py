"""Each recipe's arithmetic in float64 and ml_dtypes, from its description alone."""

import families
import ml_dtypes
import numpy as np
import torch
from torch import nn

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
# Of values and of gradients: the element, what a scale covers, and what its exponent is a multiple of.
RECIPES = {
    "fp8": ((E4M3, "tensor", 2), (E5M2, "tensor", 4)),
    "fp8:row": ((E4M3, "row", 1),) * 2,
    "mxfp8": ((E4M3, 32, 1),) * 2,
    "mxfp6": ((ml_dtypes.float6_e2m3fn, 32, 1),) * 2,
    "mxfp4": ((ml_dtypes.float4_e2m1fn, 32, 1),) * 2,
}


def rounded(matrix, element, cover, step):
    """Along the last dimension."""
    x = matrix.detach().cpu().double().numpy()
    if not x.size:
        return matrix.double()
    size = cover if isinstance(cover, int) else x.shape[1]
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)
    peaks = np.abs(groups).max(None if cover == "tensor" else 2, keepdims=True)
    exponents = np.ceil(np.log2(np.maximum(peaks, 1e-300) / float(ml_dtypes.finfo(element).max)) / step) * step
    scales = np.exp2(np.maximum(exponents, -127))
    result = (groups / scales).astype(element).astype(np.float64) * scales
    return torch.from_numpy(result.reshape(len(x), -1)[:, : x.shape[1]]).to(matrix.device)


def products(recipe, x, weight, grad, stored=False):
    """y, and the gradients of x and of the weight. The forward reads a weight that is `stored` in FP8 as it is."""
    values, gradients = RECIPES[recipe]
    y = rounded(x, *values) @ (weight.double() if stored else rounded(weight, *values)).t()
    if grad is None:
        return y
    grad_x = rounded(grad, *gradients) @ rounded(weight.t(), *values).t()
    return y, grad_x, rounded(grad.t(), *gradients) @ rounded(x.t(), *values).t()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe, stored):
        ctx.operands = (recipe, x.flatten(0, -2), weight)
        return products(*ctx.operands, None, stored).to(x.dtype).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx, grad):
        _, grad_x, grad_weight = products(*ctx.operands, grad.flatten(0, -2))
        return grad_x.to(grad.dtype).view(*grad.shape[:-1], -1), grad_weight.to(grad.dtype), None, None


class _GatedFromEightBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, activation):
        ctx.kept = [rounded(each.flatten(0, -2), E4M3, 32, 1).to(each.dtype).view_as(each) for each in (gate, up)]
        ctx.gated = lambda gate, up: activation(gate) * up
        return ctx.gated(gate, up)

    @staticmethod
    def backward(ctx, grad):
        return *torch.autograd.functional.vjp(ctx.gated, tuple(ctx.kept), grad)[1], None


class _Head(torch.autograd.Function):
    """The gradient of a mean loss is rounded as that of the sum, times 2 ** 15."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = (x.flatten(0, -2), weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = (rounded(each, E4M3, "tensor", 2).to(grad.dtype) for each in ctx.operands)
        factor = 2**15 * int(grad.any(-1).sum())
        codes = torch.from_numpy((grad * factor).cpu().numpy().astype(E5M2).astype(np.float32)).to(grad) / factor
        return codes @ weight, codes.flatten(0, -2).t() @ x


def _round_around(wrapper, recipe):
    """An adapter reads the rounded input and the rounded gradient of the layer that it is on."""

    def like(x, format):
        return rounded(x.flatten(0, -2), *format).to(x.dtype).view_as(x)

    def round_gradient(_, __, y):
        y.register_hook(lambda grad: like(grad, RECIPES[recipe][1]))

    wrapper.register_forward_pre_hook(lambda _, x: x[0] + (like(x[0], RECIPES[recipe][0]) - x[0]).detach())
    wrapper.register_forward_hook(round_gradient)


def emulate(model, recipe, fused=True, stored=False):
    """transformers' own blocks, and peft's adapters, with each of the linear layers rounded on its own."""
    blocks = model.get_decoder().layers
    for name, layer in blocks.named_modules():
        if hasattr(layer, "lora_A"):
            _round_around(layer, recipe)
        elif isinstance(layer, nn.Linear) and "lora_" not in name:
            bias = 0 if layer.bias is None else layer.bias
            layer.forward = lambda x, layer=layer, bias=bias: _Product.apply(x, layer.weight, recipe, stored) + bias
    for mlp in (block.mlp for block in blocks if fused and recipe.startswith("fp8")):
        mlp.forward = lambda x, mlp=mlp: mlp.down_proj(
            _GatedFromEightBits.apply(mlp.gate_proj(x), mlp.up_proj(x), mlp.act_fn)
        )
    if fused and recipe == "fp8" and (head := model.lm_head).weight.requires_grad:
        head.forward = lambda x: _Head.apply(x, head.weight)
    return model


def gradients(model, ids, dtype=None, **arguments):
    """Of one step, by name, with the loss."""
    model.zero_grad()
    with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
        loss = model(input_ids=ids, **{"labels": ids} | arguments).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    errors = {name: float((found[name] - value).norm() / value.norm()) for name, value in expected.items()}
    assert all(error <= tolerance for error in errors.values()), errors


def _padded(ids, left):
    """Row i loses 3 + 4 i tokens. No padding is a label, and none predicts one."""
    place, gap = torch.arange(ids.shape[1]).to(ids), 3 + 4 * torch.arange(len(ids)).to(ids)[:, None]
    mask = place >= gap if left else place < ids.shape[1] - gap
    return {"attention_mask": mask.long(), "labels": ids.masked_fill(place <= gap if left else ~mask, -100)}


BATCHES = {
    "plain": lambda ids: {},
    "right padding": lambda ids: _padded(ids, left=False),
    "left padding": lambda ids: _padded(ids, left=True),
    "packed": lambda ids: {"position_ids": torch.arange(ids.numel()).to(ids).view_as(ids) % 13, "use_cache": False},
}
"""Further arguments for a batch of each kind."""


def with_lora(model, dropout=0.0, targets="all-linear"):
    """In training mode, with adapters that already change the result."""
    return families.with_lora(model, targets, lora_dropout=dropout).train()
