"""The keys and values of a batch. Each sequence has a slot: one contiguous range, where a paged cache has blocks."""

import torch
from torch import Tensor

from thinbit.measure.device import total_memory
from thinbit.models.decoder import Decoder

FP8 = torch.float8_e4m3fn


def cache_bytes(decoder: Decoder, slots: int, length: int, *, fp8: bool) -> int:
    attention = decoder.attention
    per_head = attention.head_size + 4 if fp8 else attention.head_size * decoder.like.element_size()
    return len(decoder.blocks) * 2 * slots * attention.kv_heads * length * per_head


class KVCache:
    """In fp8, each head of each token has a float32 scale. Nothing is initialized."""

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8: bool) -> None:
        like, attention = decoder.like, decoder.attention
        # The system may grant more than it has, and end the process once that is used.
        if like.is_cpu and cache_bytes(decoder, slots, length, fp8=fp8) > total_memory(like.device):
            raise MemoryError
        shape = (len(decoder.blocks), 2, slots, attention.kv_heads, length)
        self.dtype, self.length = like.dtype, length
        self.items = like.new_empty((*shape, attention.head_size), dtype=torch.uint8 if fp8 else like.dtype)
        """[layer, keys or values, slot, head, position, head size]"""
        self.scales = like.new_empty((*shape, 1), dtype=torch.float32) if fp8 else None
        self._zeroed = 0

    def zero_up_to(self, end: int) -> None:
        """Call it before positions are first written. A masked token is multiplied by zero, so must not be NaN."""
        for tensor in (self.items, self.scales):
            if tensor is not None and end > self._zeroed:
                tensor[..., self._zeroed : end, :] = 0
        self._zeroed = max(self._zeroed, end)

    def write(self, layer: int, slots: Tensor, positions: Tensor, kv: Tensor) -> None:
        """`kv` is [token, keys or values, head, head size]."""
        if self.scales is not None:
            amax = kv.abs().amax(-1, keepdim=True).float()
            scales = (amax / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
            self.scales[layer][:, slots, :, positions] = scales
            kv = (kv / scales).to(FP8).view(torch.uint8)
        self.items[layer][:, slots, :, positions] = kv

    def read(self, layer: int, end: int, slot: int | None = None) -> Tensor:
        """The positions before `end` of one slot, or of all: [keys or values, slot, head, position, head size]."""
        slots = slice(None) if slot is None else slice(slot, slot + 1)
        items = self.items[layer, :, slots, :, :end]
        if self.scales is None:
            return items
        return items.view(FP8).to(self.dtype).mul_(self.scales[layer, :, slots, :, :end])
