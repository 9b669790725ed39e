"""Attention over few tokens in Triton, as in an encoder at a small batch. Bound by latency.

A program takes QUERIES queries of one head. From Hopper on it uses programmatic dependent launch, which torch's
kernels do not.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2
from thinbit.kernels.gemm.triton.common import store_narrow
from thinbit.measure import cards

QUERIES = 64
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _attend_short(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    bias_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The strides of `bias` are in the order of the others': batch, queries, heads, and then keys."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    head, batch = tl.program_id(1), tl.program_id(2)
    own, d = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    exists = (own < queries) & (d < SIZE)
    k += batch * k_strides[0] + head * k_strides[2] + d
    v += batch * v_strides[0] + head * v_strides[2] + d
    if EARLY:
        tl.extra.cuda.gdc_wait()
    own_q = tl.load(q + batch * q_strides[0] + own * q_strides[1] + head * q_strides[2] + d, mask=exists, other=0)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for first in range(0, keys, BLOCK_N):
        key = first + tl.arange(0, BLOCK_N)
        inside = (key[:, None] < keys) & (d < SIZE)
        own_k = tl.load(k + key[:, None] * k_strides[1], mask=inside, other=0)
        own_v = tl.load(v + key[:, None] * v_strides[1], mask=inside, other=0)
        scores = tl.dot(own_q, tl.trans(own_k)) * scale
        if bias is not None:
            places = (
                batch * bias_strides[0]
                + own * bias_strides[1]
                + head * bias_strides[2]
                + key[None, :] * bias_strides[3]
            )
            scores += tl.load(bias + places, mask=(own < queries) & (key[None, :] < keys), other=0).to(tl.float32)
        scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        # While all of a query's keys are masked, this keeps its weights at zero instead of inf - inf.
        shift = tl.where(new_max == -float("inf"), 0.0, new_max)
        weights, rescale = tl.exp2((scores - shift[:, None]) * LOG2_E), tl.exp2((row_max - shift) * LOG2_E)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(own_v.dtype), own_v, acc * rescale[:, None])
    acc /= tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    store_narrow(out + ((batch * queries + own) * tl.num_programs(1) + head) * SIZE + d, acc, exists)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Of [batch, tokens, heads, head size]. `bias` broadcasts to [batch, heads, queries, keys], and is added to the
    scores. The last dimension of q, k and v is dense. A query whose keys are all masked gets zeros."""
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    out, width = q.new_empty(q.shape), max(16, next_power_of_2(size))
    if bias is not None:
        bias = bias.expand(batch, heads, queries, keys).transpose(1, 2)
    early = q.is_cuda and cards.capability(q.device) >= cards.HOPPER
    with torch.cuda.device_of(q):
        _attend_short[cdiv(queries, QUERIES), heads, batch](
            *(q, k, v, bias, out),
            *((0,) if x is None else x.stride() for x in (q, k, v, bias)),
            *(queries, keys, scale),
            SIZE=size,
            BLOCK_M=QUERIES,
            BLOCK_N=128 if width <= 64 else 64,
            BLOCK_D=width,
            EARLY=early,
            num_warps=4,
            num_stages=2,
            launch_pdl=early,
        )
    return out
