"""FlashAttention for training: causal, with RoPE, from [q | k | v]. Bound by tensor cores and exponentials.

The backward pass computes the scores twice, once for dQ and once for dK and dV. That is seven GEMMs for five, but it
needs no atomics and no float32 copy of a gradient, and is deterministic. RoPE is applied as queries are loaded, and
its backward pass as gradients are stored.

`rows` is the length of one sequence, and `lse` a softmax's log-sum-exp in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.attention.training_vendor import vendor_attention as vendor_attention
from thinbit.kernels.attention.training_vendor import vendor_attention_backward as vendor_attention_backward
from thinbit.kernels.elementwise.training import rope
from thinbit.kernels.gemm.triton.common import launch

TILES = {
    "attend": (64, 64, 4, 2, 128),
    "query_gradient": (64, 64, 4, 2, 168),
    "key_gradient": (64, 64, 4, 4, 255),
}
"""Queries, keys, warps, stages and the most registers, by benchmarks/tune_training.py on an H100. A program's own
side is a multiple of the other."""
LOG2_E = tl.constexpr(1 / math.log(2))
BAND = tl.constexpr(16)
"""Key heads whose programs run side by side, so that they share their queries through L2."""


@triton.jit
def _load(
    matrix: tl.tensor, r: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """One head of the rows `r`. With EVEN, the tiles divide the sequence."""
    pointers = matrix + r[:, None] * STRIDE + tl.arange(0, SIZE)[None, :]
    return tl.load(pointers) if EVEN else tl.load(pointers, (r < rows)[:, None], 0)


@triton.jit
def _store(matrix: tl.tensor, values: tl.tensor, r: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr) -> None:
    pointers = matrix + r[:, None] * STRIDE + tl.arange(0, values.shape[1])[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), (r < rows)[:, None])


@triton.jit
def _load_rope(
    matrix: tl.tensor, cos: tl.tensor, sin: tl.tensor, r: tl.tensor, rows: tl.tensor,
    STRIDE: tl.constexpr, SIZE: tl.constexpr, EVEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    c, x = tl.arange(0, SIZE)[None, :], _load(matrix, r, rows, STRIDE, SIZE, EVEN)
    partners = tl.load(matrix + r[:, None] * STRIDE + (c + SIZE // 2) % SIZE, (r < rows)[:, None], 0).to(tl.float32)
    sines = _load(sin, r, rows, SIZE, SIZE, EVEN).to(tl.float32) * tl.where(c < SIZE // 2, -1.0, 1.0)
    return (x.to(tl.float32) * _load(cos, r, rows, SIZE, SIZE, EVEN).to(tl.float32) + partners * sines).to(x.dtype)


@triton.jit
def _rope_backward(grad: tl.tensor, cos: tl.tensor, sin: tl.tensor, r: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Its loads differ from `_load_rope`'s, or the compiler would hold those in registers through the loop."""
    SIZE: tl.constexpr = grad.shape[1]
    r = tl.minimum(r, rows - 1)
    cosines, sines = _load(cos, r, rows, SIZE, SIZE, True), _load(sin, r, rows, SIZE, SIZE, True)
    halves = tl.reshape(grad * sines.to(tl.float32), (grad.shape[0], 2, SIZE // 2))
    low, high = tl.split(tl.permute(halves, (0, 2, 1)))
    return grad * cosines.to(tl.float32) + tl.reshape(tl.permute(tl.join(high, -low), (0, 2, 1)), grad.shape)


@triton.jit
def _load_kv(
    keys: tl.tensor, values: tl.tensor, start: tl.tensor, rows: tl.tensor,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, EVEN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    c = start + tl.arange(0, KEYS)
    return _load(keys, c, rows, KEY_STRIDE, SIZE, EVEN), _load(values, c, rows, VALUE_STRIDE, SIZE, EVEN)


@triton.jit
def _causal(scores: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The first key is OFFSET positions after the first query."""
    seen = OFFSET + tl.arange(0, scores.shape[1])[None, :] <= tl.arange(0, scores.shape[0])[:, None]
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _online_softmax(scores: tl.tensor, v: tl.tensor, state: tl.tuple, FACTOR: tl.constexpr) -> tl.tuple:
    acc, total, row_max = state
    new_max = tl.maximum(row_max, tl.max(scores, 1) * FACTOR)
    p, rescale = tl.exp2(scores * FACTOR - new_max[:, None]), tl.exp2(row_max - new_max)
    return tl.dot(p.to(v.dtype), v, acc * rescale[:, None]), total * rescale + tl.sum(p, 1), new_max


@triton.jit
def _add_query_gradient(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, row_lse: tl.tensor, delta: tl.tensor, acc: tl.tensor,
    FACTOR: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scores, grad_p = tl.dot(q, tl.trans(k)), tl.dot(grad, tl.trans(v))
    if OFFSET is not None:
        scores = _causal(scores, OFFSET)
    p = tl.exp2(scores * FACTOR - row_lse[:, None])
    return tl.dot((p * (grad_p - delta[:, None])).to(k.dtype), k, acc)


@triton.jit(do_not_specialize=["rows"])
def attend(
    qkv: tl.tensor, keys: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, lse: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of one head's queries. Those with the most keys go first."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    head = tl.program_id(0) % HEADS
    first = (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // HEADS) * QUERIES
    token = tl.program_id(1).to(tl.int64) * rows
    kv_offset = head // (HEADS // KV_HEADS) * SIZE
    qkv, keys = qkv + token * WIDTH, keys + token * (KV_HEADS * SIZE) + kv_offset
    r = first + tl.arange(0, QUERIES)
    cos, sin = cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE
    q = _load_rope(qkv + head * SIZE, cos, sin, r, rows, WIDTH, SIZE, EVEN)

    values = qkv + (HEADS + KV_HEADS) * SIZE + kv_offset
    state = (
        tl.zeros([QUERIES, SIZE], tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.full([QUERIES], -3e38, tl.float32),
    )
    for offset in tl.static_range(0, QUERIES, KEYS):
        k, v = _load_kv(keys, values, first + offset, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, EVEN)
        state = _online_softmax(_causal(tl.dot(q, tl.trans(k)), offset), v, state, SCALE * LOG2_E)
    for start in range(0, first, KEYS):
        k, v = _load_kv(keys, values, start, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, True)
        state = _online_softmax(tl.dot(q, tl.trans(k)), v, state, SCALE * LOG2_E)
    acc, total, row_max = state
    _store(out + (token * HEADS + head) * SIZE, acc * (1 / total)[:, None], r, rows, HEADS * SIZE)
    tl.store(lse + token * HEADS + head * rows + r, row_max + tl.log2(total), r < rows)


@triton.jit(do_not_specialize=["rows"])
def query_gradient(
    qkv: tl.tensor, keys: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, lse: tl.tensor, grad: tl.tensor,
    queries: tl.tensor, deltas: tl.tensor, grad_qkv: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """Split as `attend` is. For `key_gradient`, it also stores the rotated `queries` and `deltas` = out . grad."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    head = tl.program_id(0) % HEADS
    first = (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // HEADS) * QUERIES
    token = tl.program_id(1).to(tl.int64) * rows
    kv_offset = head // (HEADS // KV_HEADS) * SIZE
    qkv, keys = qkv + token * WIDTH, keys + token * (KV_HEADS * SIZE) + kv_offset
    r = first + tl.arange(0, QUERIES)
    cos, sin = cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE
    own, offsets = (token * HEADS + head) * SIZE, token * HEADS + head * rows + r
    q = _load_rope(qkv + head * SIZE, cos, sin, r, rows, WIDTH, SIZE, EVEN)
    g = _load(grad + own, r, rows, HEADS * SIZE, SIZE, EVEN)
    delta = tl.sum(g.to(tl.float32) * _load(out + own, r, rows, HEADS * SIZE, SIZE, EVEN).to(tl.float32), 1)
    _store(queries + own, q, r, rows, HEADS * SIZE)
    tl.store(deltas + offsets, delta, r < rows)

    row_lse, acc = tl.load(lse + offsets, r < rows, 0), tl.zeros([QUERIES, SIZE], tl.float32)
    values = qkv + (HEADS + KV_HEADS) * SIZE + kv_offset
    for offset in tl.static_range(0, QUERIES, KEYS):
        k, v = _load_kv(keys, values, first + offset, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, EVEN)
        acc = _add_query_gradient(q, k, v, g, row_lse, delta, acc, SCALE * LOG2_E, offset)
    for start in range(0, first, KEYS):
        k, v = _load_kv(keys, values, start, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, True)
        acc = _add_query_gradient(q, k, v, g, row_lse, delta, acc, SCALE * LOG2_E, None)
    _store(grad_qkv + token * WIDTH + head * SIZE, _rope_backward(acc * SCALE, cos, sin, r, rows), r, rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def key_gradient(
    qkv: tl.tensor, keys: tl.tensor, cos: tl.tensor, sin: tl.tensor, lse: tl.tensor, grad: tl.tensor,
    queries: tl.tensor, deltas: tl.tensor, grad_qkv: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of one head's keys and values, against all the queries that share them."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if EVEN:  # tells the compiler how `lse` is aligned
        rows = rows // QUERIES * QUERIES
    tiles = tl.cdiv(rows, KEYS)
    lowest = tl.program_id(0) // (BAND * tiles) * BAND
    place, height = tl.program_id(0) - lowest * tiles, tl.minimum(BAND, tl.num_programs(0) // tiles - lowest)
    first, unit = place // height * KEYS, lowest + place % height
    token, head, c = (unit // KV_HEADS).to(tl.int64) * rows, unit % KV_HEADS, first + tl.arange(0, KEYS)
    k = _load(keys + (token * KV_HEADS + head) * SIZE, c, rows, KV_HEADS * SIZE, SIZE, EVEN)
    v = _load(qkv + token * WIDTH + (HEADS + KV_HEADS + head) * SIZE, c, rows, WIDTH, SIZE, EVEN)
    own, offsets = (token * HEADS + head * GROUP) * SIZE, token * HEADS + head * GROUP * rows
    queries, grad, lse, deltas = queries + own, grad + own, lse + offsets, deltas + offsets

    grad_k, grad_v = tl.zeros([KEYS, SIZE], tl.float32), tl.zeros([KEYS, SIZE], tl.float32)
    bounds = (tl.cdiv(rows, QUERIES), (first + KEYS) // QUERIES, first // QUERIES)
    for diagonal in tl.static_range(2):
        for step in range(bounds[diagonal + 1] * GROUP, bounds[diagonal] * GROUP):
            start, member = step // GROUP * QUERIES, step % GROUP
            r = start + tl.arange(0, QUERIES)
            q = _load(queries + member * SIZE, r, rows, HEADS * SIZE, SIZE, EVEN)
            g = _load(grad + member * SIZE, r, rows, HEADS * SIZE, SIZE, EVEN)
            inside = None if EVEN else r < rows
            row_lse = tl.load(lse + member * rows + r, inside, None if EVEN else 0)
            delta = tl.load(deltas + member * rows + r, inside, None if EVEN else 0)
            scores, grad_p = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(g))
            if diagonal:
                scores = tl.where(c[:, None] <= r[None, :], scores, float("-inf"))
            p = tl.exp2(scores * (SCALE * LOG2_E) - row_lse[None, :])
            grad_v = tl.dot(p.to(g.dtype), g, grad_v)
            grad_k = tl.dot((p * (grad_p - delta[None, :])).to(q.dtype), q, grad_k)
    grad_qkv += token * WIDTH + (HEADS + head) * SIZE
    _store(grad_qkv + KV_HEADS * SIZE, grad_v, c, rows, WIDTH)
    grad_k = _rope_backward(grad_k * SCALE, cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE, c, rows)
    _store(grad_qkv, grad_k, c, rows, WIDTH)


def attention(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, out: Tensor, lse: Tensor) -> None:
    _launch(attend, heads, qkv, _rotated_keys(qkv, cos, sin, heads), cos, sin, out, lse)


def attention_backward(
    qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads, out: Tensor, lse: Tensor, grad: Tensor
) -> Tensor:
    inputs = (qkv, _rotated_keys(qkv, cos, sin, heads), cos, sin)
    grad_qkv, queries, deltas = torch.empty_like(qkv), torch.empty_like(out), torch.empty_like(lse)
    rest = (lse, grad, queries, deltas, grad_qkv)
    _launch(query_gradient, heads, *inputs, out, *rest)
    _launch(key_gradient, heads, *inputs, *rest)
    return grad_qkv


def _rotated_keys(qkv: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """Every program reads them, so they are rotated once."""
    width = heads.kv_count * cos.shape[1]
    shapes = [(0, heads.q_count * cos.shape[1]), (len(qkv), width), (0, width)]
    parts = [qkv.new_empty(shape) for shape in shapes]
    rope(qkv, parts, cos, sin, backward=False)
    return parts[1]


def _launch(kernel: triton.JITFunction, heads: Heads, qkv: Tensor, keys: Tensor, cos: Tensor, *rest: Tensor) -> None:
    queries, tile_keys, warps, stages, registers = TILES[kernel.__name__]
    length, size, batch = heads.length, cos.shape[1], len(qkv) // heads.length
    by_keys = (batch * heads.kv_count * cdiv(length, tile_keys), 1)
    grid = by_keys if kernel is key_gradient else (heads.q_count * cdiv(length, queries), batch)
    constants = {"HEADS": heads.q_count, "KV_HEADS": heads.kv_count, "SIZE": size, "SCALE": heads.scale}
    constants |= {"ANGLE_STRIDE": size * (len(cos) > length), "QUERIES": queries, "KEYS": tile_keys}
    constants |= {"EVEN": length % max(queries, tile_keys) == 0}
    constants |= {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    launch(kernel, grid, qkv, keys, cos, *rest, length, **constants)
