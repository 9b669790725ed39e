"""Reading Dynamo's graph: the ways in which models spell an RMS norm, and RoPE on neighbouring values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from thinbit.compat.inductor import is_same_size
from thinbit.compilation.patterns import same_shape

CASTS = ("float", "to", "type_as", "contiguous")
RESHAPES = ("reshape", "view", "unflatten", "flatten")
IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior", "ixor")
EVEN, ODD = slice(0, None, 2), slice(1, None, 2)


class Norm(NamedTuple):
    x: Node
    weight: Node
    epsilon: float


class Rope(NamedTuple):
    x: Node
    tables: tuple[Node, ...]
    """Complex numbers, or cosines and sines."""
    by_pair: bool
    """Whether they have an entry for each pair, or for each value."""
    writes: tuple[Node, ...] = ()
    """Its own operations in place."""


def example(node: Any) -> Tensor:
    fake: Tensor = node.meta["example_value"]
    return fake


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("example_value"), Tensor)


def name_of(node: object) -> str:
    """Of a method, or of one of torch's or Python's functions."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    home = (getattr(node.target, "__module__", None) or "").lstrip("_").partition(".")[0]
    return getattr(node.target, "__name__", "") if home in ("torch", "operator") else ""


def uncast(node: Any) -> Any:
    """The node before any conversions among floats of 16 bits or more."""
    while name_of(node) in CASTS and is_tensor(node) and is_tensor(node.args[0]):
        sides = example(node), example(node.args[0])
        if not all(x.is_floating_point() and x.element_size() > 1 and x.device == sides[0].device for x in sides):
            break
        node = node.args[0]
    return node


def arguments(node: object, name: str, *later: str) -> Sequence[Any]:
    """The first argument of a call of `name`, and the `later` ones. All are None for any other node."""
    node = uncast(node)
    if name_of(node) != name or not node.args or len(node.args) > 1 + len(later) or node.kwargs.keys() - {*later}:
        return [None] * (1 + len(later))
    return [*node.args, *(node.kwargs.get(each) for each in later[len(node.args) - 1 :])]


def unshaped(node: Any) -> Any:
    """The node before a reshape that keeps the batch and the tokens."""
    node = uncast(node)
    if name_of(node) in RESHAPES and is_tensor(node) and is_tensor(node.args[0]):
        after, before = example(node), example(node.args[0])
        if after.dtype == before.dtype and min(after.dim(), before.dim()) > 2:
            return uncast(node.args[0]) if same_shape(after.shape[:2], before.shape[:2]) else node
    return node


def norm_at(node: Node) -> Norm | None:
    x, shape, weight, epsilon = arguments(node, "rms_norm", "normalized_shape", "weight", "eps")
    if x is None:  # x * rsqrt(mean(x^2) + epsilon) * weight
        scaled, weight = arguments(node, "mul", "other")
        x, factor = arguments(scaled, "mul", "other")
        variance, epsilon = arguments(arguments(factor, "rsqrt")[0], "add", "other")
        squares, axis, keeps = arguments(variance, "mean", "dim", "keepdim")
        base, power = arguments(squares, "pow", "exponent")
        if (axis, keeps, power) != (-1, True, 2) or uncast(base) is not uncast(x):
            return None
    elif not isinstance(shape, tuple | list) or len(shape) != 1:
        return None
    if not (is_tensor(x) and is_tensor(weight) and isinstance(epsilon, float)):
        return None
    return Norm(uncast(x), weight, epsilon) if same_shape(example(weight).shape, example(x).shape[-1:]) else None


def rope_at(node: Node) -> Rope | None:
    found = _complex(node) or _rotated(node) or _written(node)
    if not found or not all(map(is_tensor, (found.x, *found.tables))):
        return None
    return found if same_shape(example(node).shape, example(found.x).shape) else None


def _complex(node: Node) -> Rope | None:
    """view_as_real(view_as_complex(pairs) * turns)"""
    viewed, turns = arguments(arguments(unshaped(node), "view_as_real")[0], "mul", "other")
    x = _paired(arguments(viewed, "view_as_complex")[0])
    return Rope(x, (turns,), by_pair=True) if x and is_tensor(turns) and example(turns).is_complex() else None


def _rotated(node: Node) -> Rope | None:
    """x * cos + stack([-odd, even], -1).flatten() * sin"""
    (x, cos), (rotated, sin) = (arguments(each, "mul", "other") for each in arguments(node, "add", "other"))
    halves, axis = arguments(unshaped(rotated), "stack", "dim")
    if axis != -1 or not isinstance(halves, list | tuple) or len(halves) != 2 or not is_tensor(x):
        return None
    if not _half(arguments(halves[0], "neg")[0], 1) is _half(halves[1], 0) is uncast(x):
        return None
    return Rope(uncast(x), (cos, sin), by_pair=False) if same_shape(example(rotated).shape, example(x).shape) else None


def _written(node: Node) -> Rope | None:
    """out[..., 0::2] = even * cos - odd * sin, and out[..., 1::2] = even * sin + odd * cos"""
    out = uncast(node)
    writes = [user for user in out.users if name_of(user) == "setitem" and user.args[0] is out]
    if name_of(out) != "empty_like" or node is out or {*out.users} != {*writes, node}:
        return None
    if [each.args[1] for each in writes] != [(..., EVEN), (..., ODD)] or node < writes[1]:
        return None
    terms = [*arguments(writes[0].args[2], "sub", "other"), *arguments(writes[1].args[2], "add", "other")]
    halves, (cos, sin, *again) = zip(*(arguments(term, "mul", "other") for term in terms), strict=True)
    sources = {_half(half, index % 2) for index, half in enumerate(halves)}
    if again != [sin, cos] or len(sources) != 1:
        return None
    return Rope(sources.pop(), (cos, sin), by_pair=True, writes=tuple(writes))


def _half(node: object, index: int) -> Any:
    """The tensor whose even or odd values these are."""
    both, place = arguments(node, "getitem", "index")
    pairs, axis = arguments(both, "unbind", "dim")
    return _paired(pairs) if (place, axis) == (index, -1) else None


def _paired(pairs: object) -> Any:
    """The tensor whose last dimension this splits into pairs."""
    x = unshaped(pairs)
    if not (is_tensor(pairs) and is_tensor(x)):
        return None
    shape = example(pairs).shape
    return x if same_shape(shape[:-2], example(x).shape[:-1]) and is_same_size(shape[-1], 2) else None


def writes_in_place(node: Node) -> bool:
    name = name_of(node)
    operator = name in IN_PLACE or (name.endswith("_") and name not in ("and_", "or_"))
    registered = getattr(node.target, "namespace", "thinbit") != "thinbit" or node.op == "call_module"
    flagged = node.kwargs.get("out") is not None or node.kwargs.get("inplace") is True
    return operator or registered or flagged or (node.target is torch.nn.functional.silu and True in node.args[1:])
