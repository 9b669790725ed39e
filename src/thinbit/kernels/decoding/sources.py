"""The source of each decoding kernel."""

import math
from dataclasses import dataclass

import torch

from thinbit.kernels.jit.source import Source

THREADS = 256
MOST_SPLITS = 16
HISTORY = 8
"""How many steps' tokens the host can fall behind by."""
MOST_COLUMNS = 1 << 15


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Everything about a model's attention that its kernels are compiled for."""

    count: int
    kv_count: int
    size: int
    normed: bool
    dtype: torch.dtype
    fp8_cache: bool
    depth: int = 2
    """How many batches of keys a warp of attention has on their way. Cards with 100 KB an SM have room for one."""

    @property
    def bundles(self) -> int:
        """A block takes up to 8 of the query heads that share their keys."""
        return self.kv_count * -(-self.count // self.kv_count // 8)

    def refusal(self) -> str | None:
        step = 32 if self.fp8_cache else 16
        fits = self.size % step == 0 and self.size <= 128
        return None if fits else f"needs a head size that is a multiple of {step}, up to 128"

    def source(self, name: str) -> Source:
        """`attend` or `rotate`."""
        constants = {
            "FLOAT16": self.dtype == torch.float16,
            "FP8": self.fp8_cache,
            "HEAD_SIZE": self.size,
            "KV_HEADS": self.kv_count,
            "GROUP": self.count // self.kv_count,
            "HEAD_NORMS": self.normed,
            "SCALING": math.log2(math.e) / math.sqrt(self.size),
            "MOST_SPLITS": MOST_SPLITS,
            "DEPTH": self.depth,
        }
        shared_bytes = self._attention_bytes() if name == "attend" else 0
        return Source.of(f"decoding/{name}.cu", constants, threads=THREADS, shared_bytes=shared_bytes)

    def _attention_bytes(self) -> int:
        """`Shared` in attend.cu."""
        queries = min(8, self.count // self.kv_count)
        batch = 32 * self.size + 1024 if self.fp8_cache else 64 * self.size + 16
        partial = -(-queries * (4 * self.size + 8) // 16) * 16
        return THREADS // 32 * max(self.depth * batch, partial) + partial + queries * (2 * self.size + 16) + 16


def add_norm(columns: int, dtype: torch.dtype) -> Source:
    threads = 32 * min(32, -(-columns // 512))
    constants = {"FLOAT16": dtype == torch.float16, "COLUMNS": columns}
    return Source.of("decoding/add_norm.cu", constants, threads=threads, beside_products=True)


def swiglu(dtype: torch.dtype) -> Source:
    return Source.of("decoding/swiglu.cu", {"FLOAT16": dtype == torch.float16}, threads=THREADS, beside_products=True)


def sample(dtype: torch.dtype) -> Source:
    return Source.of("decoding/sample.cu", {"FLOAT16": dtype == torch.float16, "HISTORY": HISTORY}, threads=1024)
