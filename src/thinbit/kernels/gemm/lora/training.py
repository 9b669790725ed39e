"""LoRA's three kinds of GEMM in a training step, in Triton. They read fp8 operands as they are. Bound by memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.allocation import empty
from thinbit.kernels.gemm.lora.training_reference import Dropout
from thinbit.kernels.gemm.triton.common import block_for, launch
from thinbit.kernels.quantize.training_operands import Operand
from thinbit.kernels.quantize.training_tiles import ELEMENTS, inside, random_bits, tile_at

TILES = {"shrink": (64, 128, 4), "shrink_rows": (64, 128, 4), "expand": (32, 128, 4)}
"""Rows, columns and warps."""
SUM_BLOCK, MAX_PARTS = 256, 16
PROGRAMS = 528
"""A reduction is split until it has about this many."""


@triton.jit
def _drop(
    values: tl.tensor, seed: tl.tensor, r: tl.tensor, c: tl.tensor, WIDTH: tl.constexpr, THRESHOLD: tl.constexpr
) -> tl.tensor:
    if seed is not None:
        values = tl.where(random_bits(r[:, None] * WIDTH + c[None, :], seed) >> 8 >= THRESHOLD, values, 0.0)
    return values


@triton.jit(do_not_specialize=["rows"])
def shrink_tiles(
    x: tl.tensor, scales: tl.tensor, small: tl.tensor, seed: tl.tensor, partials: tl.tensor, factor: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ELEMENT: tl.constexpr, SCALE_STRIDE: tl.constexpr, RANK: tl.constexpr,
    LONG_STRIDE: tl.constexpr, RANK_STRIDE: tl.constexpr, OVER_ROWS: tl.constexpr, RANK_FIRST: tl.constexpr,
    THRESHOLD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """x @ small, or x.T @ small if OVER_ROWS. The grid's height splits the reduction, and each part has its result."""
    RANK_TILES: tl.constexpr = (RANK + RANKS - 1) // RANKS
    KEPT: tl.constexpr = COLUMNS if OVER_ROWS else ROWS
    STEP: tl.constexpr = ROWS if OVER_ROWS else COLUMNS
    kept = tl.program_id(0) // RANK_TILES * KEPT + tl.arange(0, KEPT)
    ranks = tl.program_id(0) % RANK_TILES * RANKS + tl.arange(0, RANKS)
    kept_size, reduced_size = (WIDTH, rows) if OVER_ROWS else (rows, WIDTH)
    acc = tl.zeros([RANKS, KEPT] if OVER_ROWS else [KEPT, RANKS], tl.float32)
    for step in range(tl.program_id(1), tl.cdiv(reduced_size, STEP), tl.num_programs(1)):
        reduced = step * STEP + tl.arange(0, STEP)
        r, c = (reduced.to(tl.int64), kept) if OVER_ROWS else (kept.to(tl.int64), reduced)
        tile = tl.load(x + r[:, None] * STRIDE + c[None, :], inside(r, c, rows, WIDTH), 0)
        if ELEMENT is not None:
            tile = tile.to(ELEMENT, bitcast=True)
            if tile.dtype.is_fp8e4nv():  # its direct conversion takes a slow instruction
                tile = tile.to(tl.float32)
        tile = _drop(tile.to(tl.bfloat16), seed, r, c, WIDTH, THRESHOLD)
        pointers = small + reduced[:, None] * LONG_STRIDE + ranks[None, :] * RANK_STRIDE
        other = tl.load(pointers, inside(reduced, ranks, reduced_size, RANK), 0)
        if OVER_ROWS:
            if scales is not None:
                other *= tl.load(scales + r * SCALE_STRIDE, r < rows, 0)[:, None]
            acc = tl.dot(tl.trans(other.to(tl.bfloat16)), tile, acc)
        else:
            acc = tl.dot(tile, other.to(tl.bfloat16), acc)
    if OVER_ROWS:
        acc = tl.trans(acc)
    elif scales is not None:
        acc *= tl.load(scales + kept * SCALE_STRIDE, kept < rows, 0)[:, None]
    at = ranks[None, :] * kept_size + kept[:, None] if RANK_FIRST else kept[:, None] * RANK + ranks[None, :]
    tl.store(partials + tl.program_id(1) * kept_size * RANK + at, acc * factor, inside(kept, ranks, kept_size, RANK))


@triton.jit(do_not_specialize=["rows"])
def sum_partials(
    partials: tl.tensor, out: tl.tensor, rows: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(partials + part * rows + at, at < rows)
    tl.store(out + at, total, at < rows)


@triton.jit(do_not_specialize=["rows"])
def expand_tiles(
    low_rank: tl.tensor, small: tl.tensor, seed: tl.tensor, source: tl.tensor, target: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, SOURCE_STRIDE: tl.constexpr, TARGET_STRIDE: tl.constexpr, RANK: tl.constexpr,
    LONG_STRIDE: tl.constexpr, RANK_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    r, c = tile_at(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    mask = inside(r, c, rows, WIDTH)
    base = tl.load(source + r[:, None] * SOURCE_STRIDE + c[None, :], mask)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, RANK, RANKS):
        ranks = start + tl.arange(0, RANKS)
        left = tl.load(low_rank + r[:, None] * RANK + ranks[None, :], inside(r, ranks, rows, RANK), 0)
        pointers = small + ranks[:, None] * RANK_STRIDE + c[None, :] * LONG_STRIDE
        acc = tl.dot(left.to(tl.bfloat16), tl.load(pointers, inside(ranks, c, RANK, WIDTH), 0).to(tl.bfloat16), acc)
    total = base.to(tl.float32) + _drop(acc, seed, r, c, WIDTH, THRESHOLD)
    tl.store(target + r[:, None] * TARGET_STRIDE + c[None, :], total.to(target.dtype.element_ty), mask)


def shrink(x: Operand, small: Tensor, factor: float, dropout: Dropout, out: Tensor, *, over_rows: bool) -> None:
    (rows, width), rank = x.values.shape, small.shape[1]
    height, columns, warps = TILES["shrink_rows" if over_rows else "shrink"]
    ranks, counts = block_for(rank, 16, 64), (cdiv(rows, height), cdiv(width, columns))
    kept, reduced = counts[::-1] if over_rows else counts
    tiles, rank_first = kept * cdiv(rank, ranks), not out.is_contiguous()
    result = out.t() if rank_first else out
    partials = empty(out, (block_for(min(PROGRAMS // tiles, reduced // 2), 1, MAX_PARTS), *result.shape), torch.float32)
    constants = {"STRIDE": x.values.stride(0), "ELEMENT": ELEMENTS.get(x.values.dtype)}
    constants |= {"SCALE_STRIDE": int(len(x.scales) > 1), "OVER_ROWS": over_rows, "RANK_FIRST": rank_first}
    constants |= {"WIDTH": width, "ROWS": height, "COLUMNS": columns, "RANKS": ranks, "num_warps": warps}
    tensors = (*x, small, dropout.seed, partials, float(factor))
    launch(shrink_tiles, (tiles, len(partials)), *tensors, rows, **_of(small, dropout), **constants)
    launch(
        sum_partials,
        (cdiv(out.numel(), SUM_BLOCK), 1),
        partials,
        result,
        out.numel(),
        PARTS=len(partials),
        BLOCK=SUM_BLOCK,
    )


def expand(low_rank: Tensor, small: Tensor, dropout: Dropout, source: Tensor, target: Tensor) -> None:
    (rows, width), (height, columns, warps) = target.shape, TILES["expand"]
    constants = {"WIDTH": width, "SOURCE_STRIDE": source.stride(0), "TARGET_STRIDE": target.stride(0)}
    constants |= {"ROWS": height, "COLUMNS": columns, "RANKS": block_for(small.shape[1], 16, 32), "num_warps": warps}
    grid = (cdiv(rows, height) * cdiv(width, columns), 1)
    launch(expand_tiles, grid, low_rank, small, dropout.seed, source, target, rows, **_of(small, dropout), **constants)


def _of(small: Tensor, dropout: Dropout) -> dict[str, int]:
    strides = {"LONG_STRIDE": small.stride(0), "RANK_STRIDE": small.stride(1)}
    return {"RANK": small.shape[1], "THRESHOLD": dropout.threshold, **strides}
