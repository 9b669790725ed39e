"""What the attention kernels of a language model share: the shape of its heads, and a layer's KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.jit.launch import address

THREADS = 256
MAX_HEAD_SIZE = 128
LAYER_CACHE = "6Q2ifi"
"""`LayerCache` in kv_heads.cuh."""
NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Everything about a model's attention that its kernels are compiled for."""

    count: int
    kv_count: int
    size: int
    qk_norm: bool
    dtype: torch.dtype
    fp8_cache: bool

    @property
    def group(self) -> int:
        """How many query heads share their keys."""
        return self.count // self.kv_count

    def constants(self) -> dict[str, bool | int | float]:
        return {
            "FLOAT16": self.dtype == torch.float16,
            "FP8": self.fp8_cache,
            "HEAD_SIZE": self.size,
            "KV_HEADS": self.kv_count,
            "GROUP": self.group,
            "QK_NORM": self.qk_norm,
        }


class LayerCache(NamedTuple):
    cache: Tensor
    """[keys or values, slot, head, position, head size]"""
    scales: Tensor | None
    qk_norms: Sequence[Tensor]
    cos: Tensor
    """float32, [position, head size / 2]"""
    sin: Tensor
    epsilon: float
    window: int | None

    def fields(self) -> tuple[float, ...]:
        tensors = (self.cache, self.scales, *(self.qk_norms or (None, None)), self.cos, self.sin)
        _, slots, _, length, _ = self.cache.shape
        return (*map(address, tensors), slots, length, self.epsilon, min(self.window or NO_WINDOW, NO_WINDOW))
