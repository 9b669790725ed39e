"""A gated DeltaNet between its projections, which models/decoder.py describes. This launches a decoding step."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.jit.launch import load
from thinbit.kernels.jit.source import Source

HEAD_SIZES = (16, 32, 64, 128)


class Sizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


class Layer(NamedTuple):
    """Its cache, as llm/kv_cache.py lays that out, and its weights."""

    inputs: Tensor
    states: Tensor
    convolution: Tensor
    log_rate: Tensor
    rate_bias: Tensor
    norm_weight: Tensor
    epsilon: float


@functools.cache
def step_source(sizes: Sizes, dtype: torch.dtype, *, paged: bool = False, several: bool = False) -> Source:
    constants = {**sizes.constants(), "FLOAT16": dtype == torch.float16, "PAGED": paged, "SEVERAL": several}
    threads = min(256, sizes.key_size * sizes.value_size // 4)
    return Source.of("attention/delta_rule_step.cu", constants, threads=threads, beside_gemms=True)


def step(sizes: Sizes, layer: Layer, projected: Tensor, positions: Tensor) -> Tensor:
    """For one token a slot. It reads the cache and `positions` early: no recent kernel may have written them."""
    out = projected.new_empty((len(projected), sizes.value_heads * sizes.value_size))
    kernel = load(step_source(sizes, out.dtype), out.device)
    places = {"positions": positions, "parts": None, "slots": None}
    kernel(len(out) * sizes.value_heads, projected=projected, out=out, **places, **layer._asdict())
    return out


def paged_step(
    sizes: Sizes, layer: Layer, projected: Tensor, parts: Tensor, slots: Tensor, depth: int, out: Tensor | None
) -> Tensor:
    """Fills the rows of `parts`, of which each has at most `depth`. Every row has a slot of its own."""
    if out is None:
        out = projected.new_empty((len(projected), sizes.value_heads * sizes.value_size))
    kernel = load(step_source(sizes, out.dtype, paged=True, several=depth > 1), out.device)
    places = {"positions": None, "parts": parts, "slots": slots}
    kernel(len(parts) * sizes.value_heads, projected=projected, out=out, **places, **layer._asdict())
    return out
