"""The keys and values of a batch, allocated once."""

import os

import torch
from torch import Tensor

from thinbit.llm.llama import Llama

FP8 = torch.float8_e4m3fn


def cache_bytes(llama: Llama, batch: int, length: int, *, fp8: bool) -> int:
    per_head = llama.head_size + 4 if fp8 else llama.head_size * llama.norm.element_size()
    return len(llama.blocks) * 2 * batch * llama.kv_heads * length * per_head


class Cache:
    """In fp8, each head of each token has a float32 scale. Nothing is initialized."""

    def __init__(self, llama: Llama, batch: int, length: int, *, fp8: bool) -> None:
        like, size = llama.norm, (len(llama.blocks), 2, batch, llama.kv_heads, length)
        # The system may grant more than it has, and end the process once that is used.
        if like.is_cpu and cache_bytes(llama, batch, length, fp8=fp8) > _host_bytes():
            raise MemoryError
        self.dtype = like.dtype
        self.items = like.new_empty((*size, llama.head_size), dtype=torch.uint8 if fp8 else like.dtype)
        """[layer, keys or values, row, head, token, head_size]"""
        self.scales = like.new_empty((*size, 1), dtype=torch.float32) if fp8 else None

    def clear(self, tokens: int) -> None:
        """A masked token still gets multiplied by zero, so it must not be NaN."""
        for tensor in (self.items, self.scales):
            if tensor is not None:
                tensor[..., :tokens, :] = 0

    def write(self, layer: int, rows: slice, tokens: slice | Tensor, both: Tensor) -> None:
        """`both` is [keys or values, row, head, token, head_size]."""
        if self.scales is not None:
            peaks = both.abs().amax(-1, keepdim=True).float()
            scales = (peaks / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
            self.scales[layer][:, rows, :, tokens] = scales
            both = (both / scales).to(FP8).view(torch.uint8)
        self.items[layer][:, rows, :, tokens] = both

    def read(self, layer: int, rows: slice, tokens: slice) -> Tensor:
        items = self.items[layer, :, rows, :, tokens]
        if self.scales is None:
            return items
        return items.view(FP8).to(self.dtype).mul_(self.scales[layer, :, rows, :, tokens])


def _host_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
