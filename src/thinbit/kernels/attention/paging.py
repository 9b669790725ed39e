"""How the kernels find their work in a paged KV cache, whose shape is [keys or values, page, head, PAGE, head size]."""

from typing import NamedTuple

from torch import Tensor

PAGE = 32
"""Tokens in a page."""
MAX_DECODED = 16
"""The most tokens of one sequence that the decoding kernels take."""
PROMPT_TILE = 64
"""The most tokens in one part of a prompt."""
NO_WINDOW = 1 << 30
PART_FIELDS = ("row", "count", "start", "table", "rope_start", "split", "splits", "unused")
"""The struct in paging.cuh and cache.h."""


class Parts(NamedTuple):
    """A list of work, as int32 tensors. Its length is fixed, so that a graph serves any sequences."""

    fields: Tensor
    """[part, PART_FIELDS]"""
    tables: Tensor
    """The page tables of all sequences, end to end."""
