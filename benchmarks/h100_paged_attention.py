"""GB/s of a decoding step's attention over a paged cache, beside the FlashAttention 3 inside vLLM.

Usage: python benchmarks/h100_paged_attention.py

Sequences have 100 to 3,300 tokens, in scattered pages. thinbit's kernel also applies RoPE and writes the cache.
"""

import functools
import itertools
import random
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from thinbit.kernels.attention import paged
from thinbit.kernels.attention.decoder import Heads, layer_cache
from thinbit.kernels.attention.paging import PAGE, Parts
from thinbit.llm import layout
from thinbit.llm.cuda_paged import split_parts
from thinbit.llm.pages import Piece
from thinbit.measure.timing import microseconds

CUDA = torch.device("cuda", 0)
HEADS, SIZE, LONGEST, VLLM_PAGE = 32, 128, 3300, 16
CASES = ((144, 8), (288, 4), (48, 8))
"""Sequences and KV heads."""


def scattered(lengths: list[int], page: int, pages: int) -> list[list[int]]:
    free = iter(random.sample(range(pages), pages))
    return [list(itertools.islice(free, length // page + 1)) for length in lengths]


def in_thinbit(cache: Tensor, kv_heads: int, lengths: list[int]) -> Callable[[], object]:
    heads = Heads(count=HEADS, kv_count=kv_heads, size=SIZE, rotary_size=SIZE, scale=SIZE**-0.5, dtype=cache.dtype)
    items, rows = cache.view(2, -1, kv_heads, PAGE, SIZE), len(lengths)
    tables = scattered(lengths, PAGE, items.shape[1])
    pieces = [Piece([0], length, array("i", table)) for length, table in zip(lengths, tables, strict=True)]
    extra = paged.extra_parts(heads, cache.device, rows)
    shape = layout.Shape(rows, 1, rows + extra, 0)
    divide = functools.partial(split_parts, paged.splitter(heads, cache.device, rows, 1), None)
    packed = torch.frombuffer(layout.pack(pieces, rows, shape, divide), dtype=torch.int32)
    inputs = layout.sections(shape, packed.to(cache.device))
    layer = layer_cache(items, None, [], torch.rand(2, LONGEST + 1, SIZE // 2, device=cache.device).unbind(), 0.0)
    qkv = cache.new_empty((rows, HEADS + 2 * kv_heads, SIZE)).normal_().split([HEADS, kv_heads, kv_heads], 1)
    operands = (layer, qkv, Parts(inputs.decoded, inputs.tables), 1, cache.new_empty((rows, HEADS * SIZE)))
    return functools.partial(paged.PagedAttention(heads, 2 * extra, cache.device), *operands, window=None, sinks=None)


def in_flash_attention(cache: Tensor, kv_heads: int, lengths: list[int]) -> Callable[[], object]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    integers = functools.partial(torch.tensor, dtype=torch.int32, device=cache.device)
    keys, values = cache.view(2, -1, VLLM_PAGE, kv_heads, SIZE)
    tables = [own + [0] * (256 - len(own)) for own in scattered(lengths, VLLM_PAGE, len(keys))]
    return functools.partial(
        flash_attn_varlen_func,
        q=cache.new_empty((len(lengths), HEADS, SIZE)).normal_(),
        k=keys,
        v=values,
        max_seqlen_q=1,
        cu_seqlens_q=integers(range(len(lengths) + 1)),
        max_seqlen_k=max(lengths),
        seqused_k=integers(lengths),
        causal=True,
        block_table=integers(tables),
        fa_version=3,
    )


if __name__ == "__main__":
    random.seed(0)
    memory = torch.randn(2 * 10_000 * 8 * PAGE * SIZE, dtype=torch.bfloat16, device=CUDA)
    for sequences, kv_count in CASES:
        drawn = [random.randint(100, 2000) + random.randint(0, LONGEST - 2000) for _ in range(sequences)]
        read = sum(drawn) * 2 * kv_count * SIZE * memory.itemsize
        for name, bind in (("thinbit", in_thinbit), ("FlashAttention 3", in_flash_attention)):
            (call := bind(memory, kv_count, drawn))()
            speed = read / microseconds([call], CUDA) / 1e3
            print(f"{sequences} sequences, {kv_count} KV heads, {name}: {speed:,.0f} GB/s", flush=True)
