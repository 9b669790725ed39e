"""Each recipe's arithmetic in float64 and ml_dtypes, from its description alone."""

import ml_dtypes
import numpy as np
import torch
from torch import nn
from torch.nn.functional import silu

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


def products(recipe, x, weight, grad):
    """y, and the gradients of x and of the weight."""
    values, gradients = RECIPES[recipe]
    y = rounded(x, *values) @ rounded(weight, *values).t()
    if grad is None:
        return y
    grad_x = rounded(grad, *gradients) @ rounded(weight.t(), *values).t()
    return y, grad_x, rounded(grad.t(), *gradients) @ rounded(x.t(), *values).t()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.operands = (recipe, x.flatten(0, -2), weight)
        return products(*ctx.operands, None).to(x.dtype).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx, grad):
        _, grad_x, grad_weight = products(*ctx.operands, grad.flatten(0, -2))
        return grad_x.to(grad.dtype).view(*grad.shape[:-1], -1), grad_weight.to(grad.dtype), None


class _SwigluFromEightBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.kept = [rounded(each.flatten(0, -2), E4M3, 32, 1).to(each.dtype).view_as(each) for each in (gate, up)]
        return silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        return torch.autograd.functional.vjp(lambda gate, up: silu(gate) * up, tuple(ctx.kept), grad)[1]


def emulate(model, recipe, fused=True):
    """transformers' own blocks, with each of their linear layers rounded on its own."""
    for layer in (each for each in model.model.layers.modules() if isinstance(each, nn.Linear)):
        bias = 0 if layer.bias is None else layer.bias
        layer.forward = lambda x, layer=layer, bias=bias: _Product.apply(x, layer.weight, recipe) + bias
    for mlp in (block.mlp for block in model.model.layers if fused and recipe.startswith("fp8")):
        mlp.forward = lambda x, mlp=mlp: mlp.down_proj(_SwigluFromEightBits.apply(mlp.gate_proj(x), mlp.up_proj(x)))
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
