"""The grouped GEMM of float experts, for rows that sort_rows.cu has put in groups. It never waits for the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.sm90.grouped.run import sorted_rows
from thinbit.kernels.gemm.triton.common import launch, store_narrow


@triton.jit
def _grouped(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    REPEATS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    group = groups + 4 * tl.program_id(1)
    count = tl.load(group + 2)
    if count > 0:
        m, n = tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        rows = tl.load(order + tl.load(group + 1) + m, mask=m < count, other=0).to(tl.int64)[:, None]
        own = w + tl.load(group).to(tl.int64) * (N * K) + n[None, :] * N_STRIDE
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            left = tl.load(x + rows // REPEATS * K + k[None, :], mask=(m[:, None] < count) & (k[None, :] < K), other=0)
            right = tl.load(own + k[:, None] * K_STRIDE, mask=(k[:, None] < K) & (n[None, :] < N), other=0)
            sums = tl.dot(left, right, sums)
        store_narrow(y + rows * N + n[None, :], sums, (m[:, None] < count) & (n[None, :] < N))


def gemm(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """A row for each id, of which each row of x has equally many. `weights` is [expert, out, in], either way round."""
    experts, outputs, inputs = weights.shape
    y = x.new_empty((len(ids), outputs))
    block_m, block_n, block_k = (16, 64, 128) if len(ids) <= 16 * experts else (64, 128, 64)
    order, groups = sorted_rows(ids, experts, block_m)
    sizes = {"N": outputs, "K": inputs, "N_STRIDE": weights.stride(1), "K_STRIDE": weights.stride(2)}
    sizes |= {"REPEATS": len(ids) // len(x), "BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}
    launch(_grouped, (cdiv(outputs, block_n), len(groups)), x, weights, y, order, groups, **sizes, num_stages=4)
    return y
