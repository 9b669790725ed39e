"""Adds the CPU's mixers to a program: rope.c, attention.c and delta_rule.c."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.paging import NO_WINDOW, PAGE, PROMPT_TILE, Parts
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import TYPES, Program, array

MAX_HEAD_SIZE, MAX_GROUP_VALUES = 512, 1 << 15
"""A task keeps a head's tiles, and a KV head's queries, on its stack."""
SPLITS = 8
"""Of a decoding step's positions. The result depends on their count, so that does not follow the threads'."""
CHANNELS = 512


def heads(x: Tensor | None) -> dict[str, Any]:
    """cache.h's `Heads`."""
    token_stride, head_stride = (0, 0) if x is None else x.stride()[:2]
    return {"data": x, "token_stride": token_stride, "head_stride": head_stride}


class Cache(NamedTuple):
    """[keys or values, slot, head, position, head size], and for fp8 the scales."""

    items: Tensor
    scales: Tensor | None

    def fields(self) -> dict[str, Any]:
        sizes = dict(zip(("slots", "kv_heads", "length", "size"), self.items.shape[1:], strict=True))
        return {"items": array(self.items), "scales": self.scales, **sizes}


def rope_and_cache(
    program: Program, cache: Cache, queries: Tensor, kv: Sequence[Tensor | None], **fields: Any
) -> Tensor:
    """Returns the queries, rotated and scaled. `fields` are the rest of rope.c's `Rotation`."""
    rotated = program.empty(*queries.shape)
    fields |= {"queries": heads(queries), "keys": heads(kv[0]), "values": heads(kv[1]), "rotated": heads(rotated)}
    function = host.library("attention/rope.c")["rope_and_cache"]
    program.add(function, len(queries), cache=cache.fields(), heads=queries.shape[1], **fields)
    return rotated


class Attention:
    """Of one block in one pass. Queries, gates and results are [token, head, head size]."""

    def __init__(
        self,
        cache: Cache,
        heads: int,
        window: int | None,
        cap: float | None,
        sinks: Tensor | None,
        *,
        paged: bool = False,
    ) -> None:
        isa, (self._kv_heads, length, size) = host.isa(), cache.items.shape[2:]
        assert isa is not None
        self._group = heads // self._kv_heads
        self._tile = isa.lanes * (3 if isa.lanes == 8 else 4)  # AVX2 has half as many registers
        shape = {"SIZE": size, "GROUP": self._group, "TYPE": TYPES[cache.items.dtype]}
        shape |= {"PAGE": PAGE if paged else 0, "TILE": PROMPT_TILE}
        if paged:
            length = NO_WINDOW
        self._library = host.library("attention/attention.c", **shape, SPLITS=SPLITS, QUERIES=self._tile)
        self._fields: dict[str, Any] = {
            "cache": cache.fields(),
            "sinks": array(sinks),
            "window": min(window or length, length),
        }
        self._fields |= {"cap": cap or 0.0, "partials": None, "slot": 0}

    def step(
        self, program: Program, queries: Tensor, gates: Tensor | None, positions: Tensor | Parts, y: Tensor
    ) -> None:
        """Row i belongs to slot i. In a paged cache, each part is one token."""
        tasks = len(queries) * self._kv_heads * SPLITS
        fields = self._of(queries, gates, positions, y)
        fields["partials"] = program.empty(tasks, self._group, queries.shape[2] + 2)
        program.add(self._library["attend_split"], tasks, **fields)
        program.add(self._library["merge_splits"], len(queries), **fields)

    def prompt(
        self,
        program: Program,
        queries: Tensor,
        gates: Tensor | None,
        positions: Tensor,
        y: Tensor,
        slot: int,
        *,
        joins: bool,
    ) -> None:
        """Consecutive tokens of one slot."""
        tasks = self._kv_heads * cdiv(len(queries) * self._group, self._tile)
        fields: dict[str, Any] = self._of(queries, gates, positions, y) | {"slot": slot}
        program.add(self._library["attend_prompt"], tasks, joins=joins, **fields)

    def tiles(self, program: Program, queries: Tensor, gates: Tensor | None, parts: Parts, y: Tensor) -> None:
        """The prompts in a pass over a paged cache."""
        tasks = len(parts.fields) * self._kv_heads * cdiv(PROMPT_TILE * self._group, self._tile)
        program.add(self._library["attend_prompt"], tasks, **self._of(queries, gates, parts, y))

    def _of(self, queries: Tensor, gates: Tensor | None, work: Tensor | Parts, y: Tensor) -> dict[str, Any]:
        operands = {"queries": heads(queries), "gates": heads(gates), "y": heads(y)}
        positions, parts, tables = (None, *work) if isinstance(work, Parts) else (work, None, None)
        return (
            self._fields | operands | {"positions": positions, "parts": parts, "tables": tables, "tokens": len(queries)}
        )


def delta_rule(program: Program, sequences: int, convolution: Tensor, **fields: Any) -> None:
    """`fields` are the rest of delta_rule.c's `DeltaRule`."""
    library = host.library("attention/delta_rule.c", CHANNELS=CHANNELS)
    fields |= {"convolution": array(convolution), "taps": convolution.shape[2]}
    program.add(library["convolve"], cdiv(len(convolution), CHANNELS), **fields)
    program.add(library["update_state"], sequences * fields["value_heads"], **fields)
