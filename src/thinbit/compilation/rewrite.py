"""Inductor's pass over a graph with quantized layers. It runs under any torch.compile, and knows no model.

Layers that share an input become one GEMM. That input is quantized once, in plain operators, which Inductor fuses
into the norm or activation before them. An activation or a residual addition goes into the GEMM's epilogue.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from thinbit.compat import inductor
from thinbit.compilation import attention, gated, ops
from thinbit.compilation.ops import CODE_DTYPES, Layers, code_spec
from thinbit.compilation.patterns import (
    CONVERT,
    Added,
    activation_after,
    addition_after,
    aten,
    identity,
    is_in_memory,
    kind,
    past_rearrangements,
    value,
)
from thinbit.formats.elements import E4M3
from thinbit.formats.scales import SMALLEST_SCALE
from thinbit.formats.schemes import Spec
from thinbit.kernels.gemm.kernel import JOINED_MULTIPLE, Epilogue
from thinbit.kernels.gemm.sm90.epilogues import ACTIVATE, ACTIVATE_FP8, ADD, STORE
from thinbit.nn.ops import Header, header_of
from thinbit.nn.record import dtype_name

LINEAR = torch.ops.thinbit.linear.default
MOST_JOINED = 4
BOUNDED_ROWS = 1024
"""From here on, an activation is stored as fp8 codes at once. Below, its amax bound costs more than that saves."""
GATED_ROWS = 2048
"""A batch with a gate for each entry takes a launch for each. That needs this many rows to fill the GPU."""
BOUND_MARGIN = 1.07
"""The bound takes the norm of the floats, and the GEMM reads their codes, which may be 1/16 larger."""
DONE = "thinbit_rewritten"


class Codes(NamedTuple):
    values: Node
    scales: Node | None


class Linear:
    """A call of a quantized layer."""

    def __init__(self, node: Any) -> None:
        self.node: Node = node
        _, self.parts, self.bias, self.key = node.args[:4]
        self.header: Header = header_of(self.key)
        self.spec = code_spec(self.header)
        self.tensors: list[Node] = [*self.parts, *([] if self.bias is None else [self.bias])]

    @property
    def x(self) -> Any:
        return self.node.args[0]

    @property
    def rows(self) -> int | None:
        sizes = [inductor.size_hint(size) for size in value(self.x).shape[:-1]]
        return None if None in sizes else math.prod(filter(None, sizes)) * (0 not in sizes)

    def is_plain(self) -> bool:
        """Otherwise the layer's own operator converts what it gets, or refuses it."""
        x, (outputs, inputs) = value(self.x), self.header.shape
        fits = x.dim() > 1 and inductor.is_same_size(x.shape[-1], inputs) and bool(self.rows)
        if not fits or any(value(each).device != x.device for each in self.tensors):
            return False
        return self.bias is None or (value(self.bias).dtype == x.dtype and value(self.bias).shape == (outputs,))


def layers_of(linears: Sequence[Linear]) -> Layers:
    keys, biased = tuple(each.key for each in linears), tuple(each.bias is not None for each in linears)
    return Layers(keys, biased, dtype_name(value(linears[0].x).dtype))


def can_run(linears: Sequence[Linear], epilogue: Epilogue) -> bool:
    first = linears[0]
    return ops.kernel_for(layers_of(linears), epilogue, first.rows, value(first.x).device) is not None


def rewrite(graph: fx.Graph) -> None:
    nodes = [node for node in graph.nodes if node.target is LINEAR and not node.meta.get(DONE)]
    for node in nodes:
        node.meta[DONE] = True
    linears = [each for each in map(Linear, nodes) if each.is_plain() and can_run([each], STORE)]
    rewriter = Rewriter(graph, linears)
    for group in _groups(linears):
        if len(group) > 1:
            rewriter.join(group)
        else:
            rewriter.fuse(group[0])
    rewriter.erase_replaced()


def _groups(linears: Sequence[Linear]) -> list[list[Linear]]:
    """In the graph's order. A joined GEMM runs where its first layer did, so all its weights must be inputs."""
    groups: list[list[Linear]] = []
    by_input: dict[Hashable, list[Linear]] = defaultdict(list)
    for linear in linears:
        header = linear.header
        joins = header.shape[0] % JOINED_MULTIPLE == 0 and all(each.op == "placeholder" for each in linear.tensors)
        key = (identity(linear.x), header.scheme, header.layout) if joins else linear.node
        if len(by_input[key]) == MOST_JOINED or (by_input[key] and not can_run([*by_input[key], linear], STORE)):
            del by_input[key]
        if not by_input[key]:
            groups.append(by_input[key])
        by_input[key].append(linear)
    return groups


class Builder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._replaced: list[Node] = []

    def call(self, target: Any, *arguments: Any) -> Node:
        node = self.graph.call_function(target, arguments)
        node.meta["val"] = inductor.fake_result(target, fx.map_arg(arguments, value))
        return node

    def substitute(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self._replaced.append(old)

    def erase_replaced(self) -> None:
        """And whatever only they used."""
        for node in self._replaced:
            if not inductor.is_erased(node) and not node.users and node.op == "call_function":
                self._replaced += node.all_input_nodes
                self.graph.erase_node(node)


class Rewriter(Builder):
    def __init__(self, graph: fx.Graph, linears: Sequence[Linear]) -> None:
        super().__init__(graph)
        self._linears = {each.node: each for each in linears}
        self._codes: dict[tuple[Hashable, Spec | None], Codes] = {}
        self._never_stored: set[Node] = set()
        """Activations that exist only as codes."""

    def join(self, group: Sequence[Linear]) -> None:
        with self.graph.inserting_before(group[0].node):
            y, start = self._gemm(group, self._operand(group[0])), 0
            for linear in group:
                end = start + linear.header.shape[0]
                self.substitute(linear.node, self.call(aten.slice.Tensor, y, -1, start, end))
                start = end

    def fuse(self, linear: Linear) -> None:
        if self._activates_rearranged(linear):
            return
        activated, added = activation_after(linear.node), addition_after(linear.node)
        readers = [self._linears.get(user) for user in activated.end.users] if activated else []
        # Inductor fuses an activation for free into any code of its own that follows.
        if activated and (all(readers) or not any(kind(user) in FUSIBLE for user in activated.end.users)):
            self._activate(linear, activated.name, activated.end, readers)
            return
        with self.graph.inserting_before(linear.node):
            x = self._operand(linear)
        if added and self._adds(linear, added):
            with self.graph.inserting_before(added.end):
                gate = added.gate and self._as_float(added.gate)
                self.substitute(added.end, self._gemm([linear], x, residual=added.residual, gate=gate))
        elif x.scales is not None:
            with self.graph.inserting_before(linear.node):
                self.substitute(linear.node, self._gemm([linear], x))

    def _activates_rearranged(self, linear: Linear) -> bool:
        """An activation that a convolution reads goes before the views between it and the GEMM, into the epilogue."""
        view = past_rearrangements(linear.node)
        activated = None if view is linear.node else activation_after(view)
        if not activated or {*map(kind, activated.end.users)} != {aten.convolution} or not can_run([linear], ACTIVATE):
            return False
        with self.graph.inserting_before(linear.node):
            self.substitute(linear.node, self._gemm([linear], self._operand(linear), activation=activated.name))
        self.substitute(activated.end, view)
        return True

    def _adds(self, linear: Linear, added: Added) -> bool:
        gates = inductor.size_hint(value(added.gate).numel() // linear.header.shape[0]) if added.gate else 1
        whole = gates == 1 or (bool(gates) and (linear.rows or 0) >= GATED_ROWS * (gates or 0))
        # One scale for the whole input would change if the batch were cut up.
        by_row = not added.gate or linear.spec is not None or not linear.header.scheme.dynamic
        return whole and by_row and linear.header.shape[0] % 8 == 0 and can_run([linear], ADD)

    def _activate(self, linear: Linear, name: str, end: Node, readers: Sequence[Linear | None]) -> None:
        specs = {reader.spec if reader and reader.x is end else None for reader in readers}
        spec = specs.pop() if len(specs) == 1 else None
        to_codes = spec is not None and spec.element == E4M3 and linear.spec is not None
        to_codes = to_codes and linear.x not in self._never_stored
        to_codes = to_codes and (linear.rows or 0) >= BOUNDED_ROWS and can_run([linear], ACTIVATE_FP8)
        with self.graph.inserting_before(linear.node):
            x = self._operand(linear, fusing=to_codes)
            if to_codes:
                scales = self._bounded_scales(linear)
                inverse = self.call(aten.reciprocal.default, scales)
                codes = self._gemm([linear], x, activation=name, inverse_scales=inverse)
                self._never_stored.add(end)
                self._codes[identity(end), spec] = Codes(codes, scales)
            elif can_run([linear], ACTIVATE):
                self.substitute(end, self._gemm([linear], x, activation=name))
            else:
                self.substitute(linear.node, self._gemm([linear], x))

    def _bounded_scales(self, linear: Linear) -> Node:
        """By Cauchy-Schwarz, no output exceeds its row's norm times the largest of the weight's, plus a bias."""
        call, floats = self.call, self._as_float(linear.x)
        bound = call(ops.weight_bound, linear.tensors, layers_of([linear]).key)
        norms = call(aten.sqrt.default, call(aten.sum.dim_IntList, call(aten.mul.Tensor, floats, floats), [-1], True))
        largest = call(aten.mul.Tensor, norms, call(aten.slice.Tensor, bound, 0, 0, 1))
        largest = call(aten.add.Tensor, largest, call(aten.slice.Tensor, bound, 0, 1, 2))
        return call(aten.clamp_min.default, call(aten.mul.Tensor, largest, BOUND_MARGIN / E4M3.largest), 1e-30)

    def _operand(self, linear: Linear, *, fusing: bool = False) -> Codes:
        """With `fusing`, Inductor's code reads the input anyway."""
        if linear.spec is None:
            return Codes(linear.x, None)
        key = (identity(linear.x), linear.spec)
        if key not in self._codes:
            if is_in_memory(linear.x) and value(linear.x).is_contiguous() and not fusing:
                pair = self.call(ops.quantize_rows, linear.x, linear.key)
                self._codes[key] = Codes(*(self.call(operator.getitem, pair, index) for index in range(2)))
            elif not fusing and (parts := gated.parts_of(linear.x)):
                pair = self.call(gated.quantize_gated, *parts, linear.key)
                self._codes[key] = Codes(*(self.call(operator.getitem, pair, index) for index in range(2)))
            else:
                self._codes[key] = self._quantized(linear.x, linear.spec)
        return self._codes[key]

    def _quantized(self, x: Node, spec: Spec) -> Codes:
        """What `formats.encoding.encode_activations` computes."""
        # Each use converts for itself. If Inductor stores what they share, that then has 16 bits.
        call, dtype = self.call, CODE_DTYPES[spec.element]
        amax = call(aten.amax.default, call(aten.abs.default, self._as_float(x)), [-1], True)
        scales = call(aten.clamp_min.default, call(aten.mul.Tensor, amax, 1 / spec.element.largest), SMALLEST_SCALE)
        scaled = call(aten.mul.Tensor, self._as_float(x), call(aten.reciprocal.default, scales))
        return Codes(
            call(CONVERT, scaled if dtype.is_floating_point else call(aten.round.default, scaled), dtype), scales
        )

    def _as_float(self, x: Node) -> Node:
        return x if value(x).dtype == torch.float32 else self.call(CONVERT, x, torch.float32)

    def _gemm(self, group: Sequence[Linear], x: Codes, *, activation: str | None = None, **operands: Any) -> Node:
        key = replace(layers_of(group), activation=activation).key
        tensors = [tensor for linear in group for tensor in linear.tensors]
        extras = [operands.get(name) for name in ("residual", "gate", "inverse_scales")]
        return self.call(ops.fused_linear, *x, tensors, key, *extras)


FUSIBLE = {aten.mul, aten.add, aten.cat, CONVERT.overloadpacket}
REARRANGEMENTS = {aten.permute, aten.reshape}


def read_in_place(graph: fx.Graph) -> None:
    """Attention takes any strides and any scale. So q, k and v need no copy, and q and k no pass to scale them."""
    builder = Builder(graph)

    def source(node: Any, *, scalable: bool) -> tuple[Node, float]:
        inner = node.args[0] if node.args else None
        if kind(node) is aten.clone:
            return source(inner, scalable=scalable)
        if scalable and kind(node) is aten.mul and type(node.args[1]) in (int, float) and node.args[1] > 0:
            found, factor = source(inner, scalable=True)
            return (found, factor * node.args[1]) if value(inner).dtype == value(node).dtype else (node, 1.0)
        if kind(node) in REARRANGEMENTS:
            found, factor = source(inner, scalable=scalable)
            return (node if found is inner else builder.call(node.target, found, *node.args[1:])), factor
        return node, 1.0

    def by_tokens(node: Any) -> Node:
        """The kernels give their result in q's order, and RoPE would store q and k with their heads outermost."""
        by_heads = kind(node) is aten.permute and kind(node.args[0]) is not aten.permute and not is_in_memory(node)
        return builder.call(aten.clone.default, node) if by_heads else node

    for node in [node for node in graph.nodes if node.target is attention.OPERATOR and not node.meta.get(DONE)]:
        *qkv, mask, causal, scale, grouped = node.args
        with graph.inserting_before(node):
            found, factors = zip(*(source(each, scalable=index < 2) for index, each in enumerate(qkv)), strict=True)
            new = builder.call(
                node.target, *map(by_tokens, found[:2]), found[2], mask, causal, scale * math.prod(factors), grouped
            )
        new.meta[DONE] = True
        builder.substitute(node, new)
    builder.erase_replaced()


def install() -> None:
    inductor.on_graphs_with(LINEAR, rewrite)
    inductor.on_graphs_with(attention.OPERATOR, read_in_place)
