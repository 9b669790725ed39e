"""Causal attention with RoPE, from [q | k | v] to its result and back. Bound by tensor cores and exponentials.

The backward pass computes the scores twice, once for the queries' gradient and once for the keys' and values'. That is
seven products for five, but it needs no atomics and no float32 copy of a gradient, and its bits repeat. Queries are
turned as they are loaded, and gradients are turned back as they are stored. `plain` defines the results.

`rows` is the length of one sequence. A normalizer is the base-2 logarithm of a softmax's denominator.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.kernels.training.launch import launch
from thinbit.kernels.training.operands import Heads
from thinbit.kernels.training.rows import rotate
from thinbit.kernels.training.tilings import ATTENTION

LOG2_E = tl.constexpr(1 / math.log(2))
BAND = tl.constexpr(16)
"""Key heads whose programs run side by side, so that they share their queries through L2."""


@triton.jit
def _load(
    matrix: tl.tensor, r: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """One head of the rows `r`. With WHOLE, the tiles divide the sequence."""
    pointers = matrix + r[:, None] * STRIDE + tl.arange(0, SIZE)[None, :]
    return tl.load(pointers) if WHOLE else tl.load(pointers, (r < rows)[:, None], 0)


@triton.jit
def _store(matrix: tl.tensor, values: tl.tensor, r: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr) -> None:
    pointers = matrix + r[:, None] * STRIDE + tl.arange(0, values.shape[1])[None, :]
    tl.store(pointers, values.to(matrix.dtype.element_ty), (r < rows)[:, None])


@triton.jit
def _load_turned(
    matrix: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    r: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    c, x = tl.arange(0, SIZE)[None, :], _load(matrix, r, rows, STRIDE, SIZE, WHOLE)
    partners = tl.load(matrix + r[:, None] * STRIDE + (c + SIZE // 2) % SIZE, (r < rows)[:, None], 0).to(tl.float32)
    sines = _load(sin, r, rows, SIZE, SIZE, WHOLE).to(tl.float32) * tl.where(c < SIZE // 2, -1.0, 1.0)
    return (x.to(tl.float32) * _load(cos, r, rows, SIZE, SIZE, WHOLE).to(tl.float32) + partners * sines).to(x.dtype)


@triton.jit
def _turned_back(grad: tl.tensor, cos: tl.tensor, sin: tl.tensor, r: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Its loads differ from `_load_turned`'s, or the compiler would hold those in registers through the loop."""
    SIZE: tl.constexpr = grad.shape[1]
    r = tl.minimum(r, rows - 1)
    cosines, sines = _load(cos, r, rows, SIZE, SIZE, True), _load(sin, r, rows, SIZE, SIZE, True)
    halves = tl.reshape(grad * sines.to(tl.float32), (grad.shape[0], 2, SIZE // 2))
    low, high = tl.split(tl.permute(halves, (0, 2, 1)))
    return grad * cosines.to(tl.float32) + tl.reshape(tl.permute(tl.join(high, -low), (0, 2, 1)), grad.shape)


@triton.jit
def _pair(
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    c = start + tl.arange(0, KEYS)
    return _load(keys, c, rows, KEY_STRIDE, SIZE, WHOLE), _load(values, c, rows, VALUE_STRIDE, SIZE, WHOLE)


@triton.jit
def _causal(scores: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The first key is OFFSET places after the first query."""
    seen = OFFSET + tl.arange(0, scores.shape[1])[None, :] <= tl.arange(0, scores.shape[0])[:, None]
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _attend_to(scores: tl.tensor, v: tl.tensor, state: tl.tuple, FACTOR: tl.constexpr) -> tl.tuple:
    sums, total, peak = state
    higher = tl.maximum(peak, tl.max(scores, 1) * FACTOR)
    p, shrink = tl.exp2(scores * FACTOR - higher[:, None]), tl.exp2(peak - higher)
    return tl.dot(p.to(v.dtype), v, sums * shrink[:, None]), total * shrink + tl.sum(p, 1), higher


@triton.jit
def _add_query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    normalizer: tl.tensor,
    mean: tl.tensor,
    sums: tl.tensor,
    FACTOR: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    scores, grad_p = tl.dot(q, tl.trans(k)), tl.dot(grad, tl.trans(v))
    if OFFSET is not None:
        scores = _causal(scores, OFFSET)
    p = tl.exp2(scores * FACTOR - normalizer[:, None])
    return tl.dot((p * (grad_p - mean[:, None])).to(k.dtype), k, sums)


@triton.jit(do_not_specialize=["rows"])
def attend(
    joined: tl.tensor,
    keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    normalizers: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """A program takes a tile of one head's queries. Those with the most keys go first."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    head, first = tl.program_id(0) % HEADS, (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // HEADS) * QUERIES
    token, shared = tl.program_id(1).to(tl.int64) * rows, head // (HEADS // KV_HEADS) * SIZE
    joined, keys, r = joined + token * WIDTH, keys + token * (KV_HEADS * SIZE) + shared, first + tl.arange(0, QUERIES)
    cos, sin = cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE
    q = _load_turned(joined + head * SIZE, cos, sin, r, rows, WIDTH, SIZE, WHOLE)

    values = joined + (HEADS + KV_HEADS) * SIZE + shared
    state = (
        tl.zeros([QUERIES, SIZE], tl.float32),
        tl.zeros([QUERIES], tl.float32),
        tl.full([QUERIES], -3e38, tl.float32),
    )
    for offset in tl.static_range(0, QUERIES, KEYS):
        k, v = _pair(keys, values, first + offset, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, WHOLE)
        state = _attend_to(_causal(tl.dot(q, tl.trans(k)), offset), v, state, SCALE * LOG2_E)
    for start in range(0, first, KEYS):
        k, v = _pair(keys, values, start, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, True)
        state = _attend_to(tl.dot(q, tl.trans(k)), v, state, SCALE * LOG2_E)
    sums, total, peak = state
    _store(result + (token * HEADS + head) * SIZE, sums * (1 / total)[:, None], r, rows, HEADS * SIZE)
    tl.store(normalizers + token * HEADS + head * rows + r, peak + tl.log2(total), r < rows)


@triton.jit(do_not_specialize=["rows"])
def query_gradient(
    joined: tl.tensor,
    keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    result: tl.tensor,
    normalizers: tl.tensor,
    grad: tl.tensor,
    queries: tl.tensor,
    means: tl.tensor,
    grad_joined: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Split as `attend` is. For `key_gradient`, it also stores the turned `queries` and `means`, result . grad."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    head, first = tl.program_id(0) % HEADS, (tl.cdiv(rows, QUERIES) - 1 - tl.program_id(0) // HEADS) * QUERIES
    token, shared = tl.program_id(1).to(tl.int64) * rows, head // (HEADS // KV_HEADS) * SIZE
    joined, keys, r = joined + token * WIDTH, keys + token * (KV_HEADS * SIZE) + shared, first + tl.arange(0, QUERIES)
    cos, sin = cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE
    own, places = (token * HEADS + head) * SIZE, token * HEADS + head * rows + r
    q = _load_turned(joined + head * SIZE, cos, sin, r, rows, WIDTH, SIZE, WHOLE)
    g = _load(grad + own, r, rows, HEADS * SIZE, SIZE, WHOLE)
    mean = tl.sum(g.to(tl.float32) * _load(result + own, r, rows, HEADS * SIZE, SIZE, WHOLE).to(tl.float32), 1)
    _store(queries + own, q, r, rows, HEADS * SIZE)
    tl.store(means + places, mean, r < rows)

    normalizer, sums = tl.load(normalizers + places, r < rows, 0), tl.zeros([QUERIES, SIZE], tl.float32)
    values = joined + (HEADS + KV_HEADS) * SIZE + shared
    for offset in tl.static_range(0, QUERIES, KEYS):
        k, v = _pair(keys, values, first + offset, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, WHOLE)
        sums = _add_query_gradient(q, k, v, g, normalizer, mean, sums, SCALE * LOG2_E, offset)
    for start in range(0, first, KEYS):
        k, v = _pair(keys, values, start, rows, KV_HEADS * SIZE, WIDTH, KEYS, SIZE, True)
        sums = _add_query_gradient(q, k, v, g, normalizer, mean, sums, SCALE * LOG2_E, None)
    _store(grad_joined + token * WIDTH + head * SIZE, _turned_back(sums * SCALE, cos, sin, r, rows), r, rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def key_gradient(
    joined: tl.tensor,
    keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    normalizers: tl.tensor,
    grad: tl.tensor,
    queries: tl.tensor,
    means: tl.tensor,
    grad_joined: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """A program takes a tile of one head's keys and values, against all the queries that share them."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if WHOLE:  # tells the compiler how the normalizers are aligned
        rows = rows // QUERIES * QUERIES
    tiles = tl.cdiv(rows, KEYS)
    lowest = tl.program_id(0) // (BAND * tiles) * BAND
    place, height = tl.program_id(0) - lowest * tiles, tl.minimum(BAND, tl.num_programs(0) // tiles - lowest)
    first, unit = place // height * KEYS, lowest + place % height
    token, head, c = (unit // KV_HEADS).to(tl.int64) * rows, unit % KV_HEADS, first + tl.arange(0, KEYS)
    k = _load(keys + (token * KV_HEADS + head) * SIZE, c, rows, KV_HEADS * SIZE, SIZE, WHOLE)
    v = _load(joined + token * WIDTH + (HEADS + KV_HEADS + head) * SIZE, c, rows, WIDTH, SIZE, WHOLE)
    own, places = (token * HEADS + head * GROUP) * SIZE, token * HEADS + head * GROUP * rows
    queries, grad, normalizers, means = queries + own, grad + own, normalizers + places, means + places

    grad_k, grad_v = tl.zeros([KEYS, SIZE], tl.float32), tl.zeros([KEYS, SIZE], tl.float32)
    bounds = (tl.cdiv(rows, QUERIES), (first + KEYS) // QUERIES, first // QUERIES)
    for diagonal in tl.static_range(2):
        for step in range(bounds[diagonal + 1] * GROUP, bounds[diagonal] * GROUP):
            start, member = step // GROUP * QUERIES, step % GROUP
            r = start + tl.arange(0, QUERIES)
            q = _load(queries + member * SIZE, r, rows, HEADS * SIZE, SIZE, WHOLE)
            g = _load(grad + member * SIZE, r, rows, HEADS * SIZE, SIZE, WHOLE)
            inside = None if WHOLE else r < rows
            normalizer = tl.load(normalizers + member * rows + r, inside, None if WHOLE else 0)
            mean = tl.load(means + member * rows + r, inside, None if WHOLE else 0)
            scores, grad_p = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(g))
            if diagonal:
                scores = tl.where(c[:, None] <= r[None, :], scores, float("-inf"))
            p = tl.exp2(scores * (SCALE * LOG2_E) - normalizer[None, :])
            grad_v = tl.dot(p.to(g.dtype), g, grad_v)
            grad_k = tl.dot((p * (grad_p - mean[None, :])).to(q.dtype), q, grad_k)
    grad_joined += token * WIDTH + (HEADS + head) * SIZE
    _store(grad_joined + KV_HEADS * SIZE, grad_v, c, rows, WIDTH)
    grad_k = _turned_back(grad_k * SCALE, cos + token * ANGLE_STRIDE, sin + token * ANGLE_STRIDE, c, rows)
    _store(grad_joined, grad_k, c, rows, WIDTH)


def attention(joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads, result: Tensor, normalizers: Tensor) -> None:
    _launch(attend, heads, joined, _keys(joined, cos, sin, heads), cos, sin, result, normalizers)


def attention_gradient(
    joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads, result: Tensor, normalizers: Tensor, grad: Tensor
) -> Tensor:
    inputs, grad_joined = (joined, _keys(joined, cos, sin, heads), cos, sin), torch.empty_like(joined)
    rest = (normalizers, grad, torch.empty_like(result), torch.empty_like(normalizers), grad_joined)
    _launch(query_gradient, heads, *inputs, result, *rest)
    _launch(key_gradient, heads, *inputs, *rest)
    return grad_joined


def _keys(joined: Tensor, cos: Tensor, sin: Tensor, heads: Heads) -> Tensor:
    """Every program reads them, so they are turned once."""
    width = heads.kv_count * cos.shape[1]
    shapes = [(0, heads.q_count * cos.shape[1]), (len(joined), width), (0, width)]
    parts = [joined.new_empty(shape) for shape in shapes]
    rotate(joined, parts, cos, sin, backward=False)
    return parts[1]


def _launch(kernel: triton.JITFunction, heads: Heads, joined: Tensor, keys: Tensor, cos: Tensor, *rest: Tensor) -> None:
    queries, tile_keys, warps, stages, registers = ATTENTION[kernel.__name__]
    length, size, batch = heads.length, cos.shape[1], len(joined) // heads.length
    by_keys = (batch * heads.kv_count * -(-length // tile_keys), 1)
    grid = by_keys if kernel is key_gradient else (heads.q_count * -(-length // queries), batch)
    constants = {"HEADS": heads.q_count, "KV_HEADS": heads.kv_count, "SIZE": size, "SCALE": heads.scale}
    constants |= {"ANGLE_STRIDE": size * (len(cos) > length), "QUERIES": queries, "KEYS": tile_keys}
    constants |= {"WHOLE": length % max(queries, tile_keys) == 0}
    constants |= {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    launch(kernel, grid, joined, keys, cos, *rest, length, **constants)
