"""The norm of queries or keys, their RoPE and the joining of text and image tokens, as one kernel for each part.

Inductor's code loads each value's neighbour by itself, and takes three times as long.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from thinbit.compat.inductor import is_same_size
from thinbit.compilation.patterns import same_shape
from thinbit.compilation.rotary_patterns import (
    Norm,
    Rope,
    arguments,
    example,
    is_tensor,
    norm_at,
    rope_at,
    uncast,
    unshaped,
    writes_in_place,
)
from thinbit.kernels.elementwise import diffusion as kernels
from thinbit.nn.ops import register_operator

MAX_WIDTH = 8192


class Part(NamedTuple):
    """Consecutive tokens of the result."""

    x: Node
    norm: Norm | None
    rope: Rope | None = None
    before: tuple[Node, ...] = ()
    """The parts whose tokens come before its own in RoPE's tables."""


def fuse_norms_and_rope(graph: fx.Graph) -> None:
    """In one of Dynamo's graphs. What nothing reads any more is dropped by the next stage."""
    nodes = [*graph.nodes]
    fused: dict[Node, list[Part]] = {}
    for node in filter(_is_wanted, nodes):
        parts = None if uncast(node) in fused else _rotated_parts(node) or _joined_parts(node, fused)
        if parts and _suits_kernel(parts, example(node)) and not _is_changed_meanwhile(parts, nodes, node):
            fused[_replace(graph, node, parts)] = parts


def _is_wanted(node: Node) -> bool:
    if not is_tensor(node) or (x := example(node)).dim() not in (3, 4) or x.requires_grad or not x.is_contiguous():
        return False
    return all(isinstance(size, int) for size in x.shape[2:]) and kernels.refusal(x.device, x.dtype) is None


def _pieces(node: Node) -> list[Node] | None:
    """What it joins along the tokens."""
    pieces, axis = arguments(node, "cat", "dim")
    usual = axis == 1 and isinstance(pieces, list | tuple) and all(map(is_tensor, pieces))
    return list(pieces) if usual and all(example(each).dim() == example(node).dim() for each in pieces) else None


def _normed(node: Node) -> Part:
    norm = norm_at(unshaped(node))
    return Part(norm.x if norm else uncast(node), norm)


def _rotated_parts(node: Node) -> list[Part] | None:
    rope = rope_at(node)
    if rope is None or not all(_is_table(example(each), example(node), rope) for each in rope.tables):
        return None
    pieces = _pieces(rope.x) or [rope.x]
    return [_normed(piece)._replace(rope=rope, before=tuple(pieces[:index])) for index, piece in enumerate(pieces)]


def _joined_parts(node: Node, fused: dict[Node, list[Part]]) -> list[Part] | None:
    pieces = _pieces(node) or []
    if not any(uncast(piece) in fused for piece in pieces):
        return None
    return [part for piece in pieces for part in fused.get(uncast(piece)) or [_normed(piece)]]


def _is_table(table: Tensor, x: Tensor, rope: Rope) -> bool:
    """A row for each token, which all heads share."""
    batch, *rest = (1,) * (x.dim() - table.dim()) + tuple(table.shape)
    expected = (x.shape[1], *[1] * (x.dim() - 3), x.shape[-1] // (2 if rope.by_pair else 1))
    if not same_shape(rest, expected) or not same_shape(table.shape, example(rope.tables[0]).shape):
        return False
    usual = table.device == x.device and not table.requires_grad and table.is_complex() == (len(rope.tables) == 1)
    return usual and (is_same_size(batch, 1) or is_same_size(batch, x.shape[0]))


def _suits_kernel(parts: Sequence[Part], like: Tensor) -> bool:
    width = like.shape[2:].numel()
    weights = [example(part.norm.weight) for part in parts if part.norm]
    if any(x.dtype != like.dtype or x.device != like.device for x in (*weights, *(example(p.x) for p in parts))):
        return False
    sizes = [like.shape[-1], *(weight.shape[0] for weight in weights)]
    if not all(isinstance(size, int) and size and size % 8 == 0 for size in sizes):
        return False
    return 0 < width <= MAX_WIDTH and all(kernels.can_norm(size, width) for size in sizes[1:])


def _is_changed_meanwhile(parts: Sequence[Part], nodes: Sequence[Node], end: Node) -> bool:
    """The kernel reads its inputs later than the model did."""
    own = {write for part in parts if part.rope for write in part.rope.writes}
    start = min(user for part in parts for user in part.x.users)
    later = (node for node in nodes if not node < start and node < end and node not in own)
    return any(writes_in_place(node) and not _fills_new_tensor(node, start) for node in later)


def _fills_new_tensor(write: Node, start: Node) -> bool:
    """As the RoPE of the queries does, between the norm of the keys and their own."""
    target = write.args[0] if write.args else None
    return isinstance(target, Node) and target.target is torch.empty_like and start < target


def _replace(graph: fx.Graph, node: Node, parts: Sequence[Part]) -> Node:
    described = [
        (part.x, part.norm and part.norm[1:], part.rope and (part.rope.tables, part.rope.by_pair), part.before)
        for part in parts
    ]
    with graph.inserting_after(node):
        new = graph.call_function(_traced, (described, tuple(example(node).shape[2:])))
    new.meta["example_value"] = example(node)
    node.replace_all_uses_with(new)
    return new


def _traced(parts: Sequence[Any], sizes: Sequence[int]) -> Tensor:
    tensors, layout = [], []
    for x, norm, rope, before in parts:
        start = sum(each.shape[1] for each in before)
        tables = _tables(rope[0], rope[1], x.shape[1], start, len(sizes) + 2) if rope else []
        tensors += [x.flatten(2), *(norm[:1] if norm else ()), *tables]
        layout.append([norm and norm[1], len(tables)])
    return torch.unflatten(_OPERATOR(tensors, json.dumps(layout)), 2, sizes)


def _tables(tables: Sequence[Tensor], by_pair: bool, tokens: int, start: int, dimensions: int) -> list[Tensor]:
    """As the kernel takes them."""
    if len(tables) == 1:
        tables = [torch.view_as_real(tables[0].resolve_conj()).flatten(-2)]
    elif by_pair:
        tables = [torch.stack(tuple(tables), -1).flatten(-2)]
    whole = (table[(None,) * (dimensions - table.dim())] for table in tables)
    return [table.narrow(1, start, tokens).flatten(2).float() for table in whole]


def _parts_of(tensors: Sequence[Tensor], layout: str) -> Iterator[tuple[Tensor, Tensor | None, float, list[Tensor]]]:
    """`layout` has each part's epsilon, if it has a norm, and its count of tables."""
    rest = iter(tensors)
    for epsilon, tables in json.loads(layout):
        yield next(rest), None if epsilon is None else next(rest), epsilon or 0.0, [next(rest) for _ in range(tables)]


def _norm_rope(tensors: Sequence[Tensor], layout: str) -> Tensor:
    out, start = _fake_norm_rope(tensors, layout), 0
    with torch.cuda.device(out.device if out.is_cuda else -1):
        for x, *rest in _parts_of(tensors, layout):
            if x.numel():
                kernels.norm_rope(x, out[:, start : start + x.shape[1]], *rest)  # type: ignore[arg-type]
            start += x.shape[1]
    return out


def _fake_norm_rope(tensors: Sequence[Tensor], layout: str) -> Tensor:
    batch, _, width = tensors[0].shape
    return tensors[0].new_empty((batch, sum(x.shape[1] for x, *_ in _parts_of(tensors, layout)), width))


_OPERATOR = register_operator(
    "norm_rope", "(Tensor[] tensors, str layout) -> Tensor", _norm_rope, _fake_norm_rope, (torch.Tag.flexible_layout,)
)
