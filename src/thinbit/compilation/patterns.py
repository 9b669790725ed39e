"""Reading an ATen graph: what comes before and after a quantized layer. Nothing here changes the graph."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from thinbit.compat.inductor import is_same_size, without_tracing
from thinbit.kernels.gemm.sm90.epilogues import ACTIVATIONS

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
VIEWS = {aten.reshape, aten.view, aten.permute, aten.expand, aten.squeeze, aten.unsqueeze, aten.alias, aten.slice}
VIEWS |= {aten.select, aten.split, aten.split_with_sizes, aten.unbind}
ELEMENTWISE = {aten.mul, aten.add, aten.sub, aten.div, aten.neg, aten.pow, aten.reciprocal, aten.erf, aten.tanh}
ELEMENTWISE |= {aten.exp, aten.sigmoid, aten.relu, aten.gelu, aten.silu, aten.clone, CONVERT.overloadpacket}
"""What activations are written with, after torch's decompositions."""
OPAQUE = ("attention", "mm", "convolution")
"""How the names of ATen's operators end that Inductor calls, and does not generate code for."""
SAME_FUNCTION = 2e-6
"""Relative to x. GELU's two forms differ by a hundred times as much."""


def value(node: Any) -> Tensor:
    """The fake tensor that stands for the node's result."""
    fake: Tensor = node.meta["val"]
    return fake


def kind(node: Node) -> Any:
    """Its operator, whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target) if node.op == "call_function" else None


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def same_shape(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(is_same_size, one, other))


def identity(node: Any) -> Hashable:
    """Equal for nodes that hold the same values. Under autocast, each layer converts its input for itself."""
    if node.target is CONVERT:
        return identity(node.args[0]), node.args[1]
    return identity(node.args[0]) if kind(node) in (aten.clone, aten.alias) else node


def is_in_memory(node: Any) -> bool:
    """Whether it is an input, or a kernel's result, as opposed to one that Inductor's own code is yet to compute."""
    while kind(node) in VIEWS or kind(node) is operator.getitem:
        node = node.args[0]
    if node.op != "call_function":
        return True
    name = getattr(kind(node), "__name__", "")
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims") or name.endswith(OPAQUE)


class Activated(NamedTuple):
    name: str
    end: Node


def activation_after(start: Node) -> Activated | None:
    """An activation that is the only use of `start`.

    It is recognised by its values, since models spell one function in many ways.
    """
    members = [start]
    for node in members:
        for user in node.users:
            scalar_rest = all(each in members for each in user.all_input_nodes)
            if kind(user) in ELEMENTWISE and scalar_rest and user not in members:
                members.append(user)
    ends = [node for node in members if any(user not in members for user in node.users)]
    if len(ends) != 1 or ends[0] is start or value(ends[0]).dtype != value(start).dtype:
        return None
    with without_tracing():
        x = torch.logspace(-3, 4, 99, dtype=torch.float64, device="cpu")
        x = torch.cat([-x, x])
        results: dict[Node, Any] = {start: x}
        for node in members[1:]:
            arguments, options = fx.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.target is CONVERT and value(node).element_size() < 2:
                return None
            results[node] = arguments[0] if node.target is CONVERT else node.target(*arguments, **options)  # type: ignore[operator]
        for name, activation in ACTIVATIONS.items():
            if ((results[ends[0]] - activation.function(x)).abs() <= SAME_FUNCTION * x.abs()).all():
                return Activated(name, ends[0])
    return None


def past_rearrangements(node: Node) -> Node:
    """The last of the reshapes and permutations that are its only use, as after a pointwise convolution's GEMM."""
    while (step := _only_user(node)) and kind(step) in (aten.reshape, aten.permute):
        node = step
    return node


class Added(NamedTuple):
    residual: Node
    gate: Node | None
    end: Node


def addition_after(start: Node) -> Added | None:
    """residual + gate * `start`, as the only use of `start`. The gate is one row, or one for each entry of a batch."""
    like, gate = value(start), None
    node = _past_copies(start)
    if (step := _only_user(node)) and kind(step) is aten.mul and (gate := _other(step, node)):
        if not _is_gate(value(gate), like):
            return None
        node = _past_copies(step)
        step = _only_user(node)
    if not step or kind(step) is not aten.add or step.kwargs or not (residual := _other(step, node)):
        return None
    if value(residual).dtype != like.dtype and residual.target is CONVERT:
        residual = residual.args[0]
    end = step if value(step).dtype == like.dtype else _only_user(step)
    if not end or (end is not step and end.target is not CONVERT) or value(end).dtype != like.dtype:
        return None
    old = value(residual)
    if old.dtype != like.dtype or old.device != like.device or not same_shape(old.shape, like.shape):
        return None
    # Otherwise it would be stored only for the epilogue to read it.
    stored = is_in_memory(residual) or len(residual.users) > 1
    return Added(residual, gate, end) if stored and old.is_contiguous() else None


def _is_gate(gate: Tensor, like: Tensor) -> bool:
    if not 0 < gate.dim() <= like.dim() or gate.device != like.device or not gate.is_floating_point():
        return False
    sizes = [*gate.shape]
    if len(sizes) == like.dim() > 2 and is_same_size(sizes[0], like.shape[0]):
        sizes = sizes[1:]
    return is_same_size(sizes[-1], like.shape[-1]) and all(is_same_size(size, 1) for size in sizes[:-1])


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _other(step: Node, own: Node) -> Any:
    others = [each for each in step.args if each is not own]
    return others[0] if len(others) == 1 and is_tensor(others[0]) else None


def _past_copies(node: Node) -> Node:
    """Dropout in evaluation mode, a conversion to float32, or a factor of one."""
    while step := _only_user(node):
        by_one = kind(step) in (aten.mul, aten.div) and step.args == (node, 1) and not step.kwargs
        widens = step.target is CONVERT and step.args[1] == torch.float32
        if not (by_one or widens or kind(step) in (aten.clone, aten.alias)):
            break
        node = step
    return node
