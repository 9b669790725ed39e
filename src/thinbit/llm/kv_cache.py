"""What a batch remembers of earlier tokens. Each sequence has a slot, or in a paged cache some pages."""

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.attention.paging import PAGE
from thinbit.measure.device import total_memory
from thinbit.models.decoder import Decoder, DeltaNet

FP8 = torch.float8_e4m3fn
Allocation = tuple[tuple[int, ...], torch.dtype]


class KeysAndValues(NamedTuple):
    """A ring buffer: position p lies at p % length. Only that of a sliding window is short enough to wrap."""

    items: Tensor
    """[keys or values, slot, head, position, head size]"""
    scales: Tensor | None = None
    """In fp8, each head of each token has a float32 scale."""

    @property
    def length(self) -> int:
        return self.items.shape[3]

    def write(self, slots: Tensor | int, positions: Tensor, kv: Tensor) -> None:
        """`kv` is [token, keys or values, head, head size]. No two of its tokens may share a place."""
        places = positions % self.length
        slots = torch.full_like(places, slots) if isinstance(slots, int) else slots
        if self.scales is not None:
            amax = kv.abs().amax(-1, keepdim=True).float()
            scales = (amax / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
            self.scales[:, slots, :, places] = scales
            kv = (kv / scales).to(FP8).view(torch.uint8)
        self.items[:, slots, :, places] = kv

    def read(self, end: int, dtype: torch.dtype, slots: slice | Tensor = slice(None)) -> Tensor:
        """The places before `end`, as they lie in the ring."""
        items = self.items[:, slots, :, :end]
        return items if self.scales is None else items.view(FP8).to(dtype).mul_(self.scales[:, slots, :, :end])

    def before(self, position: int, dtype: torch.dtype, slot: int, end: int = 0) -> Tensor:
        """What it has of one sequence's earlier tokens, in order: [token, keys or values, head, head size].

        Writing the tokens up to `end` leaves the result as it is.
        """
        ring = self.read(position, dtype, slice(slot, slot + 1))[:, 0].permute(2, 0, 1, 3)
        return ring if max(position, end) <= self.length else ring.roll(-position % max(len(ring), 1), 0)


class DeltaState(NamedTuple):
    """A sequence's first token reads neither, so they need no clearing."""

    inputs: Tensor
    """Of the convolution, as a ring buffer: [slot, position % taps, channel]."""
    state: Tensor
    """[slot, value head, key size, value size], in float32."""


def allocations(
    decoder: Decoder, slots: int, length: int, *, fp8: bool, slack: int = 0, pages: int | None = None
) -> dict[int, tuple[Allocation, ...]]:
    """The tensors of each block that has a cache of its own. Attention may have `pages` of `length` tokens."""
    found: dict[int, tuple[Allocation, ...]] = {}
    dtype = decoder.like.dtype
    for index, mixer in enumerate(block.mixer for block in decoder.blocks):
        if isinstance(mixer, DeltaNet):
            channels, _, taps = mixer.convolution.shape
            state = (slots, mixer.value_heads, mixer.key_size, mixer.value_size)
            found[index] = ((slots, taps, channels), dtype), (state, torch.float32)
        elif mixer.kv_source is None:
            heads = (2, slots, mixer.kv_heads, min(length, (mixer.window or length) + slack))
            if pages is not None:
                heads = (2, pages, mixer.kv_heads, length)
            items = ((*heads, mixer.head_size), torch.uint8 if fp8 else dtype)
            found[index] = (items, ((*heads, 1), torch.float32)) if fp8 else (items,)
    return found


def cache_bytes(decoder: Decoder, slots: int, length: int, *, fp8: bool, pages: int | None = None) -> int:
    tensors = [each for layer in allocations(decoder, slots, length, fp8=fp8, pages=pages).values() for each in layer]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)


def page_bytes(decoder: Decoder, *, fp8: bool = False) -> int:
    return cache_bytes(decoder, 0, PAGE, fp8=fp8, pages=1)


class KVCache:
    """By the index of the block. Nothing is initialized."""

    def __init__(
        self, decoder: Decoder, slots: int, length: int, *, fp8: bool, slack: int = 0, pages: int | None = None
    ) -> None:
        like = decoder.like
        self.nbytes = cache_bytes(decoder, slots, length, fp8=fp8, pages=pages)
        # The system may grant more than it has, and end the process once that is used.
        if like.is_cpu and self.nbytes > total_memory(like.device):
            raise MemoryError
        self.length, self.fp8 = length, fp8
        self.allocations = allocations(decoder, slots, length, fp8=fp8, slack=slack, pages=pages)
        self.attention: dict[int, KeysAndValues] = {}
        self.delta: dict[int, DeltaState] = {}
        for index, layer in self.allocations.items():
            tensors = [like.new_empty(shape, dtype=dtype) for shape, dtype in layer]
            if isinstance(decoder.blocks[index].mixer, DeltaNet):
                self.delta[index] = DeltaState(*tensors)
            else:
                self.attention[index] = KeysAndValues(*tensors)
        self.shared = {each.kv_source for each in decoder.attentions} - {None}
        """The blocks whose keys and values later ones take."""
        self._zeroed = 0 if pages is None else sys.maxsize  # nothing reads a page past its last token

    def zero_up_to(self, end: int) -> None:
        """Call it before positions are first written. A masked token is multiplied by zero, so must not be NaN."""
        if end > self._zeroed:
            start, self._zeroed = self._zeroed, 2 * end  # ahead, so that few steps pay for it
            for tensor in (tensor for layer in self.attention.values() for tensor in layer if tensor is not None):
                tensor[..., start : self._zeroed, :] = 0
