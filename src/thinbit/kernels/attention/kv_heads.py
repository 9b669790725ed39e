"""What the attention kernels of a language model share: the shape of its heads, and a layer's KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

THREADS = 256
MAX_HEAD_SIZE = 128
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


LayerCache = dict[str, Any]
"""The struct in kv_heads.cuh."""


def layer_cache(
    cache: Tensor, scales: Tensor | None, qk_norms: Sequence[Tensor], rope: Tensor, epsilon: float, window: int | None
) -> LayerCache:
    """`cache` is [keys or values, slot, head, position, head size]. `rope` is [cos or sin, position, head size / 2]."""
    query_norm, key_norm = qk_norms or (None, None)
    fields: LayerCache = {"cache": cache, "scales": scales, "slots": cache.shape[1], "length": cache.shape[3]}
    fields |= {"query_norm": query_norm, "key_norm": key_norm, "epsilon": epsilon, "cos": rope[0], "sin": rope[1]}
    return fields | {"window": min(window or NO_WINDOW, NO_WINDOW)}
