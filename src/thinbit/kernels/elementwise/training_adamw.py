"""AdamW on many float32 tensors in one Triton kernel, with both moments in bfloat16. Bound by memory."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.elementwise.training_reference import AdamWStep, Moments
from thinbit.kernels.gemm.triton.common import block_for, launch
from thinbit.kernels.quantize.training_tiles import random_bits

BLOCK, MOST_TENSORS = 4096, 512


@triton.jit
def _tensor(table: tl.tensor, at: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table).to(tl.pointer_type(DTYPE)), 16) + at


@triton.jit
def _round_stochastically(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    rounded = ((x.to(tl.uint32, bitcast=True) + noise) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return tl.where(x == x, rounded, x.to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows"])
def adamw_blocks(
    table: tl.tensor, numbers: tl.tensor, rows: tl.tensor, TENSORS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`table` has a column for each tensor: its first program, its size, its seed, and the addresses of `Moments`."""
    all_tensors = tl.arange(0, TENSORS)
    firsts = tl.load(table + all_tensors, all_tensors < rows, 1 << 40)
    table += tl.sum((firsts <= tl.program_id(0)).to(tl.int32)) - 1
    at = (tl.program_id(0) - tl.load(table)) * BLOCK + tl.arange(0, BLOCK)
    mask = at < tl.multiple_of(tl.load(table + rows), 16)
    weights, grad = _tensor(table + 3 * rows, at, tl.float32), tl.load(_tensor(table + 4 * rows, at, tl.float32), mask)
    means, squares = _tensor(table + 5 * rows, at, tl.bfloat16), _tensor(table + 6 * rows, at, tl.bfloat16)
    mean, square = tl.load(means, mask).to(tl.float32), tl.load(squares, mask).to(tl.float32)
    mean += (grad - mean) * tl.load(numbers)
    square += (grad * grad - square) * tl.load(numbers + 1)
    change = mean / (tl.sqrt(square) * tl.load(numbers + 2) + tl.load(numbers + 3)) * tl.load(numbers + 4)
    tl.store(weights, tl.load(weights, mask) * tl.load(numbers + 5) - change, mask)
    noise = random_bits(at, table + 2 * rows)
    tl.store(means, _round_stochastically(mean, noise & 0xFFFF), mask)
    tl.store(squares, _round_stochastically(square, noise >> 16), mask)


def takes(each: Moments) -> bool:
    aligned = all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in each[:4])
    dtypes = [tensor.dtype for tensor in each[:4]]
    return aligned and dtypes == 2 * [torch.float32] + 2 * [torch.bfloat16] and each.weight.numel() % 16 == 0


def adamw(tensors: Sequence[Moments], step: AdamWStep) -> None:
    """For those that it `takes`."""
    device = tensors[0].weight.device
    numbers = torch.tensor(step, dtype=torch.float32).to(device, non_blocking=True)
    for start in range(0, len(tensors), MOST_TENSORS):
        some = tensors[start : start + MOST_TENSORS]
        sizes = [each.weight.numel() for each in some]
        *firsts, programs = accumulate((cdiv(size, BLOCK) for size in sizes), initial=0)
        addresses = zip(*([tensor.data_ptr() for tensor in each[:4]] for each in some), strict=True)
        table: Tensor = torch.tensor([firsts, sizes, [each.seed for each in some], *addresses])
        constants = {"TENSORS": block_for(len(some), 16, MOST_TENSORS), "BLOCK": BLOCK, "num_warps": 8}
        launch(adamw_blocks, (programs, 1), table.to(device, non_blocking=True), numbers, len(some), **constants)
