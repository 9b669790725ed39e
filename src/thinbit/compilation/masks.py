"""A padding mask that a block spells out for every query and key, as one for the keys and one for the queries.

No kernel then reads a mask of tokens x tokens, and those that take only a mask of keys can run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn.functional import scaled_dot_product_attention

from thinbit.compat.inductor import is_same_size
from thinbit.compilation.rotary_patterns import example, is_tensor, name_of, writes_in_place

QUERIES, KEYS = 2, 3
"""A mask's axes."""
CONJUNCTIONS = ("and_", "mul", "logical_and")


def split_padding_masks(graph: fx.Graph, attention: Callable[..., Tensor]) -> None:
    """In one of Dynamo's graphs, `attention` takes each call whose mask is `visible keys & visible queries`."""

    def attend(of_keys: Tensor, of_queries: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        attended = attention(*args, attn_mask=of_keys[:, :, :1], **kwargs)
        return attended.where(of_queries[..., :1], 0)  # as torch does for a query that sees no key

    for node in graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        factors = _factors(node.kwargs.get("attn_mask"))
        if factors and not node.kwargs.get("is_causal") and not _is_written_before(node, factors):
            node.target, node.args = attend, (*factors, *node.args)
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "attn_mask"}


def _is_mask(node: object) -> bool:
    return is_tensor(node) and example(node).dtype == torch.bool and example(node).dim() == 4


def _factors(mask: Any) -> tuple[Node, Node] | None:
    """The mask of the keys, and that of the queries."""
    while name_of(mask) == "bool" and _is_mask(mask.args[0]):
        mask = mask.args[0]
    if name_of(mask) not in CONJUNCTIONS or len(mask.args) != 2 or mask.kwargs or not all(map(_is_mask, mask.args)):
        return None
    for of_keys, of_queries in (mask.args, mask.args[::-1]):
        if _is_constant(of_keys, QUERIES) and _is_constant(of_queries, KEYS):
            return of_keys, of_queries
    return None


def _is_constant(mask: Node, axis: int) -> bool:
    if is_same_size(example(mask).shape[axis], 1) or is_same_size(example(mask).stride(axis), 0):
        return True
    source: Any = mask.args[0] if mask.args else None
    if not _is_mask(source):
        return False
    if name_of(mask) == "transpose" and {*mask.args[1:]} in ({QUERIES, KEYS}, {-2, -1}):
        return _is_constant(source, QUERIES + KEYS - axis)
    return name_of(mask) == "repeat" and _is_constant(source, axis)


def _is_written_before(end: Node, factors: tuple[Node, Node]) -> bool:
    start = min(map(_source, factors))
    return any(writes_in_place(node) for node in end.graph.nodes if start < node < end)


def _source(mask: Any) -> Node:
    while name_of(mask) in ("transpose", "repeat") and mask.args:
        mask = mask.args[0]
    source: Node = mask
    return source
