"""Launches paged_attention.cu, and decides how many blocks share a sequence's keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.decoder import MAX_SPLITS, Heads, LayerCache, block_queries, projected, softmax_source
from thinbit.kernels.attention.paging import MAX_DECODED, NO_WINDOW, PAGE, Parts
from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source
from thinbit.measure.device import has_large_shared_memory

MANY_KB, MANY_WARPS = 64, 4
"""With more blocks than SMs, they are this small, so that one's start and end overlap with others' reads."""
FEWEST_KEYS = 128
"""Of a split."""
BLOCKS_PER_SM = 8
"""Those blocks' keys are split until there are this many."""


def _queries(heads: Heads, depth: int) -> int:
    """Of a block: pairs of a token and a head."""
    return block_queries(heads, MAX_DECODED if depth > 1 else 1)


def _units(heads: Heads, depth: int) -> int:
    """The blocks that take one part."""
    return heads.kv_count * cdiv(depth * heads.group, _queries(heads, depth))


@functools.cache
def _sm_count(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _is_many(heads: Heads, device: torch.device, rows: int) -> bool:
    return rows * _units(heads, 1) > _sm_count(device)


def _wanted_parts(heads: Heads, device: torch.device, rows: int, depth: int) -> int:
    return _sm_count(device) * (BLOCKS_PER_SM if _is_many(heads, device, rows) else 1) // _units(heads, depth)


def extra_parts(heads: Heads, device: torch.device, rows: int, depth: int = 1) -> int:
    """The most that splitting adds. A block that has no work still needs its turn on an SM, so it is no more."""
    parts = _wanted_parts(heads, device, rows, depth)
    return parts if _is_many(heads, device, rows) else max(parts - 1, 0)


def splitter(heads: Heads, device: torch.device, rows: int, depth: int) -> Callable[[Sequence[int]], list[int]]:
    """From sequences' counts of keys, the most first, to their splits. It leaves out those that stay whole."""
    parts, many = _wanted_parts(heads, device, rows, depth), _is_many(heads, device, rows)

    def counts(keys: Sequence[int]) -> list[int]:
        total, found = sum(keys) or 1, []
        rounding = total - 1 if many else 0  # large blocks have an SM each, and must not need a second wave
        for own in keys:
            if (count := min((own * parts + rounding) // total, MAX_SPLITS, own // FEWEST_KEYS + 1)) < 2:
                break
            found.append(count)
        return found

    return counts


@functools.cache
def source(heads: Heads, tile_kb: int, warps: int, *, several: bool) -> Source:
    """With `several`, a sequence has up to MAX_DECODED tokens."""
    tokens = MAX_DECODED if several else 1
    constants = {"PAGE": PAGE, "TOKENS": tokens, "WHOLE_LINES": True}
    new_bytes = 2 * tokens * (2 * heads.size + 4) + 16  # the new keys and values
    queries = _queries(heads, tokens)
    return softmax_source("paged_attention.cu", heads, tile_kb, queries, constants, warps=warps, extra_bytes=new_bytes)


class PagedAttention:
    """Only the first `split_parts` parts of a pass may be splits."""

    def __init__(self, heads: Heads, split_parts: int, device: torch.device) -> None:
        self.heads, self._split_parts = heads, split_parts
        self._finished = torch.zeros(split_parts * _units(heads, MAX_DECODED), dtype=torch.int32, device=device)

    def __call__(
        self,
        layer: LayerCache,
        qkv: Sequence[Any],
        parts: Parts,
        depth: int,
        out: Tensor,
        *,
        window: int | None,
        sinks: Tensor | None,
    ) -> None:
        """Fills the parts' rows of `out`, and caches their tokens, of which each has at most `depth`.

        It reads the parts and the earlier keys early: no recent kernel may have written them.
        """
        heads, device, count = self.heads, out.device, len(parts.fields)
        units = _units(heads, depth)
        shape = (min(count, self._split_parts), units, _queries(heads, depth), heads.size + 2)
        tensors = {"partials": out.new_empty(shape, dtype=torch.float32), "finished": self._finished, "out": out}
        tensors |= {"parts": parts.fields, "tables": parts.tables}
        sizes = {"query_tiles": units // heads.kv_count, "window": min(window or NO_WINDOW, NO_WINDOW)}
        kernel = load(source(heads, *self._tiling(len(out), depth, device), several=depth > 1), device)
        kernel(count * units, layer=layer, projected=projected(qkv), sinks=sinks, **tensors, **sizes)

    def _tiling(self, rows: int, depth: int, device: torch.device) -> tuple[int, int]:
        """The KB of keys and values that are on their way to a block, and its most warps."""
        if not has_large_shared_memory(device):
            return 32 if depth > 1 and self.heads.size > 256 else 64, 8
        return (MANY_KB, MANY_WARPS) if _is_many(self.heads, device, rows) else (128, 8)
