"""The online softmax of the Triton prefill kernels, in base 2.

For each query, `top` is the largest score so far, `total` the sum of the weights, and `sums` the weighted values.
"""

import triton
import triton.language as tl


@triton.jit
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sink is a score without a value."""
    top = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        top = total + tl.load(sinks + head).to(tl.float32) * 1.4426950408889634
        total += 1
    return top, total, tl.zeros((BLOCK_M, BLOCK_D), tl.float32)


@triton.jit
def scores_of(queries: tl.tensor, keys: tl.tensor, SCALE: tl.constexpr, SOFT_CAP: tl.constexpr) -> tl.tensor:
    scores = tl.dot(queries, tl.trans(keys)) * SCALE
    if SOFT_CAP > 0:
        scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
    return scores


@triton.jit
def masked(scores: tl.tensor, distances: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """`distances` say how far each key lies before its query."""
    return tl.where((distances >= 0) & (distances < WINDOW), scores, -float("inf"))


@triton.jit
def update_softmax(
    top: tl.tensor, total: tl.tensor, sums: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    total = total * rescale + tl.sum(weights, 1)
    return new_top, total, tl.dot(weights.to(values.dtype), values, sums * rescale[:, None])
