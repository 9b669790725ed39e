"""A gated activation and the quantization after it, in one kernel. Inductor's code reads such wide rows twice."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from thinbit.compilation.ops import CODE_DTYPES
from thinbit.compilation.patterns import ELEMENTWISE, activation_after, aten, is_tensor, kind, same_shape, value
from thinbit.formats.schemes import for_activations
from thinbit.kernels.elementwise import diffusion as kernels
from thinbit.nn import ops


class Gated(NamedTuple):
    """[plain, activation(gate) * up], side by side."""

    plain: Node | None
    gate: Node
    up: Node | None
    activation: str


def parts_of(x: Node) -> Gated | None:
    """In an ATen graph. FLUX's single blocks have attention's result as `plain`."""
    like, plain = value(x), None
    x = _before_copies(x)
    if kind(x) is aten.cat:
        pieces, axis = (*x.args, 0)[:2]
        if not (isinstance(pieces, list) and len(pieces) == 2 and axis in (-1, like.dim() - 1)):
            return None
        plain, x = pieces[0], _before_copies(pieces[1])
    products = [x.args, x.args[::-1]] if kind(x) is aten.mul and all(map(is_tensor, x.args)) else []
    for activated, up in [*products, (x, None)]:
        if found := _activation_before(activated):
            parts = Gated(plain, found[0], up, found[1])  # type: ignore[arg-type]
            return parts if _suits_kernel(parts, like) else None
    return None


def _before_copies(node: Any) -> Node:
    found: Node = _before_copies(node.args[0]) if kind(node) in (aten.clone, aten.alias) else node
    return found


def _activation_before(end: Any) -> tuple[Node, str] | None:
    """Its input, and its name."""
    start = end
    while kind(start) in ELEMENTWISE and start.all_input_nodes:
        start = start.all_input_nodes[0]
    found = activation_after(start) if start is not end and is_tensor(start) else None
    return (start, found.name) if found and _before_copies(found.end) is _before_copies(end) else None


def _suits_kernel(parts: Gated, like: Tensor) -> bool:
    tensors = [value(each) for each in parts[:3] if each is not None]
    widths = [each.shape[-1] for each in (like, *tensors) if each.dim() == like.dim() and each.dtype == like.dtype]
    if len(widths) <= len(tensors) or not all(isinstance(width, int) and width and width % 8 == 0 for width in widths):
        return False
    if parts.up is not None and not same_shape(value(parts.up).shape, value(parts.gate).shape):
        return False
    return widths[0] <= kernels.MAX_WIDTH and kernels.refusal(like.device, like.dtype) is None


def _quantize_gated(
    plain: Tensor | None, gate: Tensor, up: Tensor | None, activation: str, key: str
) -> tuple[Tensor, Tensor]:
    """Codes and scales, for the layer with this key."""
    if not gate.numel():
        return _fake(plain, gate, up, activation, key)
    spec = for_activations(ops.header_of(key).scheme.activations)
    plain_rows, up_rows = (None if x is None else x.reshape(-1, x.shape[-1]) for x in (plain, up))
    with torch.cuda.device(gate.device if gate.is_cuda else -1):
        out = kernels.gate(plain_rows, gate.reshape(-1, gate.shape[-1]), up_rows, activation, spec)
    assert out.scales is not None
    return out.values.view(CODE_DTYPES[spec.element]).view(*gate.shape[:-1], -1), out.scales.view(*gate.shape[:-1], 1)


def _fake(plain: Tensor | None, gate: Tensor, up: Tensor | None, activation: str, key: str) -> tuple[Tensor, Tensor]:
    header = ops.header_of(key)
    codes = gate.new_empty((*gate.shape[:-1], header.shape[1]), dtype=CODE_DTYPES[header.scheme.activations.element])
    return codes, gate.new_empty((*gate.shape[:-1], 1), dtype=torch.float32)


quantize_gated = ops.register_operator(
    "quantize_gated",
    "(Tensor? plain, Tensor gate, Tensor? up, str activation, str key) -> (Tensor, Tensor)",
    _quantize_gated,
    _fake,
    tags=(torch.Tag.flexible_layout,),
)
