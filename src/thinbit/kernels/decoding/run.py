"""Launching the decoding kernels. Every matrix has rows that start on 16 bytes."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.decoding import sources
from thinbit.kernels.decoding.sources import HISTORY, MOST_SPLITS, THREADS, Heads
from thinbit.kernels.jit.launch import Function, address, load
from thinbit.kernels.jit.source import Source

LAYER = "6Q2ifi"
"""`Layer` in heads.cuh."""
SETTINGS = struct.Struct("Q2fI4x")
NO_WINDOW = 2**31 - 1


class Layer(NamedTuple):
    cache: Tensor
    """[keys or values, row, head, token, head size]"""
    scales: Tensor | None
    head_norms: Sequence[Tensor]
    window: int | None


class Attention:
    """For one batch size. `cos` and `sin` are float32, [position, head size / 2]."""

    def __init__(self, heads: Heads, batch: int, cos: Tensor, sin: Tensor) -> None:
        self.heads, self.cos, self.sin, self.units = heads, cos, sin, batch * heads.bundles
        processors = torch.cuda.get_device_properties(cos.device).multi_processor_count
        self.splits = max(1, min(MOST_SPLITS, processors // self.units))
        self.shares = cos.new_empty((self.units, self.splits, 8, heads.size + 2))
        self.finished = cos.new_zeros(self.units, dtype=torch.int32)

    def attend(self, layer: Layer, qkv: Tensor, positions: Tensor, epsilon: float) -> Tensor:
        """For one token a row. It reads the cache and `positions` early: no recent kernel may have written them."""
        out = qkv.new_empty((len(qkv), self.heads.count * self.heads.size))
        pointers = map(address, (qkv, positions, out, self.shares, self.finished))
        function = _loaded(qkv.device, f"{LAYER}5Qi4x", Heads.source, self.heads, "attend")
        function(self.units * self.splits, *self._fields(layer, epsilon), *pointers, self.splits)
        return out

    def rotate(self, layer: Layer, qkv: Tensor, rows: Tensor, positions: Tensor, epsilon: float) -> None:
        """For any tokens: turns their queries and keys in place, and caches those whose row is not -1."""
        function = _loaded(qkv.device, f"{LAYER}4Q", Heads.source, self.heads, "rotate")
        blocks = -(-qkv.numel() // self.heads.size // (THREADS // 32))
        function(blocks, *self._fields(layer, epsilon), *map(address, (qkv, rows, positions)), len(qkv))

    def _fields(self, layer: Layer, epsilon: float) -> tuple[float, ...]:
        tensors = (layer.cache, layer.scales, *(layer.head_norms or (None, None)), self.cos, self.sin)
        _, batch, _, length, _ = layer.cache.shape
        return (*map(address, tensors), batch, length, epsilon, min(layer.window or NO_WINDOW, NO_WINDOW))


class Sampler:
    """Holds a batch's logits and, after each call, its next tokens. The host reads those without a copy."""

    def __init__(self, batch: int, vocabulary: int, like: Tensor) -> None:
        self.logits = like.new_full((batch, -(-vocabulary // 8) * 8), -torch.inf)[:, :vocabulary]
        self.tokens, self.positions = like.new_zeros(batch, dtype=torch.long), like.new_zeros(batch, dtype=torch.int32)
        self._settings = like.new_empty(SETTINGS.size, dtype=torch.uint8)
        self._history = torch.zeros((HISTORY, batch), dtype=torch.int32, device="cpu", pin_memory=True)

    def start(self, positions: Sequence[int], *, temperature: float, top_k: int, top_p: float, seed: int) -> None:
        """`positions` are those of the tokens that the first logits follow."""
        settings = SETTINGS.pack(seed, temperature, top_p, top_k if top_k < self.logits.shape[1] else 0)
        self._settings.copy_(torch.frombuffer(bytearray(settings), dtype=torch.uint8))
        self.positions.copy_(torch.tensor(positions, dtype=torch.int32, device="cpu"))

    def __call__(self) -> None:
        logits = self.logits
        pointers = map(address, (logits, self._settings, self.tokens, self.positions, self._history))
        _loaded(logits.device, "6Q", sources.sample, logits.dtype)(len(logits), *pointers, -(-logits.shape[1] // 8))

    def tokens_at(self, positions: Sequence[int]) -> list[int]:
        """Once the call that drew them has ended. -1 marks logits that are not finite."""
        history = self._history.tolist()
        return [history[position % HISTORY][row] for row, position in enumerate(positions)]


def add_norm(hidden: Tensor, y: Tensor | None, gains: Tensor, epsilon: float) -> Tensor:
    """Adds `y` to `hidden`, and returns the norm of that."""
    x = torch.empty_like(hidden)
    function = _loaded(x.device, "4Qf4x", sources.add_norm, x.shape[1], x.dtype)
    function(len(x), *map(address, (hidden, y, gains, x)), epsilon)
    return x


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both have the same strides."""
    out = gate.new_empty(gate.shape)
    sizes = (out.numel() // 8, out.shape[1] // 8, gate.stride(0) // 8)
    function = _loaded(out.device, "3Q3I4x", sources.swiglu, out.dtype)
    function(-(-sizes[0] // THREADS), *map(address, (gate, up, out)), *sizes)
    return out


@functools.cache
def _loaded(device: torch.device, fields: str, source: Callable[..., Source], *arguments: object) -> Function:
    return load(source(*arguments), device, struct.Struct(fields))
