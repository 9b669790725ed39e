"""A decoding step's products on a GPU: fused with what surrounds them where they can be, and else one by one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from thinbit.formats.schemes import FLOAT, Scheme
from thinbit.kernels.decoding.run import add_norm, swiglu
from thinbit.kernels.gemm.sm90 import fused
from thinbit.kernels.gemm.sm90.fused import HalfNormed as HalfNormed
from thinbit.kernels.gemm.sm90.fused import Weight
from thinbit.kernels.gemm.sm90.fused_tilings import ROWS
from thinbit.kernels.gemm.sm90.units import TILED
from thinbit.kernels.jit.launch import aligned
from thinbit.nn.layers import QuantEmbedding, QuantLinear

FUSING_KERNELS = ("hopper_weight_only", "hopper_widen", "hopper_8bit", "hopper_int4_fp8")
"""The routes whose layout and arithmetic the fused products share."""

Layers = Sequence[nn.Linear]


def notes(groups: Sequence[tuple[Layers, bool]], rows: int) -> tuple[str, ...]:
    """`groups` are the layers of each GEMM in a step, and whether SwiGLU follows them."""
    reasons = [_obstacle(layers, rows, gated=gated) for layers, gated in groups]
    return tuple(
        f"{reasons.count(reason)} of {len(groups)} products run apart from their norm, SwiGLU or residual: {reason}."
        for reason in dict.fromkeys(reasons)
        if reason
    )


def embed(table: nn.Module, ids: Tensor, like: Tensor) -> Tensor:
    on_hopper = torch.cuda.get_device_capability(like.device) == (9, 0)
    if not (on_hopper and isinstance(table, QuantEmbedding) and table.header.layout == TILED.name):
        values: Tensor = table(ids)
        return values.contiguous()
    out = like.new_empty((len(ids), len(like)))
    fused.pick_rows(table.header.scheme, [aligned(part) for part in table.stored_parts()], ids.long(), out)
    return out


def project(layers: Layers, x: HalfNormed, out: Tensor | None = None) -> Tensor:
    """The layers' results, side by side."""
    if _obstacle(layers, len(x.x)):
        return side_by_side(layers, x.x) if out is None else out.copy_(side_by_side(layers, x.x))
    out = x.x.new_empty((len(x.x), sum(layer.out_features for layer in layers))) if out is None else out
    fused.normed(_scheme(layers[0]), [_weight(layer) for layer in layers], x, out)
    return out


def gate(layers: Layers, x: HalfNormed) -> Tensor:
    if _obstacle(layers, len(x.x), gated=True):
        return gate_apart(layers, x.x)
    return fused.gated(_scheme(layers[0]), [_weight(layer) for layer in layers], x)


def add(
    layer: nn.Linear, x: Tensor, hidden: Tensor, gains: Tensor, epsilon: float, *, then: Layers, gated: bool = False
) -> HalfNormed:
    """Adds the layer's result to `hidden`, and returns the input of the layers that come `then`."""
    if _obstacle((layer,), len(x)):
        return HalfNormed(add_norm(hidden, layer(x).contiguous(), gains, epsilon))
    if hidden.dtype == torch.bfloat16 and not _obstacle(then, len(x), gated=gated):
        return fused.add_and_half_norm(_scheme(layer), _weight(layer), x, hidden, gains, epsilon)
    fused.add(_scheme(layer), _weight(layer), x, hidden)
    return HalfNormed(add_norm(hidden, None, gains, epsilon))


def side_by_side(layers: Layers, x: Tensor) -> Tensor:
    results: list[Tensor] = [layer(x) for layer in layers]
    return results[0].contiguous() if len(layers) == 1 else torch.cat(results, 1)


def gate_apart(layers: Layers, x: Tensor) -> Tensor:
    results = [layer(x).contiguous() for layer in layers]
    return swiglu(*(results[0].chunk(2, 1) if len(layers) == 1 else results))


def _obstacle(layers: Layers, rows: int, *, gated: bool = False) -> str | None:
    weights = [_weight(layer) for layer in layers]
    if torch.cuda.get_device_capability(weights[0].parts[0].device) != (9, 0):
        return "fusing them needs compute capability 9.0, as in an H100 or H200"
    if rows > ROWS[-1]:
        return f"the batch has more than {ROWS[-1]} rows"
    if len({_scheme(layer) for layer in layers}) > 1:
        return "q/k/v or gate/up differ in their schemes"
    for layer in layers:
        if isinstance(layer, QuantLinear) and not layer.header.route[0][1].startswith(FUSING_KERNELS):
            return f"they are on {layer.header.route[0][1]}"
    tensors = [tensor for weight in weights for tensor in (*weight.parts, weight.bias) if tensor is not None]
    if not all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors):
        return "their weights are not contiguous, or do not start on 16 bytes"
    if gated and len(layers) == 1 and weights[0].outputs % 128:
        return "gate and up are one layer, whose halves are not multiples of 64"
    return None


def _scheme(layer: nn.Linear) -> Scheme:
    return layer.header.scheme if isinstance(layer, QuantLinear) else Scheme(FLOAT)


def _weight(layer: nn.Linear) -> Weight:
    return Weight(
        layer.out_features, layer.stored_parts() if isinstance(layer, QuantLinear) else [layer.weight], layer.bias
    )
