"""A gated DeltaNet's prefill in Triton, by chunks, as in delta_rule_reference.py.

A chunk's updates are linear in the state S before it: updates = u - w @ S. `_prepare` finds u and w for all chunks at
once, which leaves `_scan` four GEMMs a chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.kernels.attention.delta_rule import Layer, Sizes
from thinbit.kernels.gemm.triton.common import launch, store_narrow
from thinbit.measure.device import has_large_shared_memory

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(6)
"""2 ** LEVELS is CHUNK."""


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    projected: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    convolution: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With its SiLU. An earlier token comes from this pass if it has the same slot, and otherwise from the cache."""
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channels = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    own, inside = tl.minimum(tokens, rows - 1), channels < CHANNELS
    slot, position = tl.load(slots + own), tl.load(positions + own)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for back in tl.static_range(TAPS):
        in_pass = tl.load(slots + own - back, mask=own >= back, other=-2) == slot
        values = tl.load(projected + (own - back) * WIDTH + channels, mask=in_pass & inside, other=0)
        if back > 0:
            cached = inputs + (slot * TAPS + (position - back) % TAPS) * CHANNELS + channels
            values += tl.load(cached, mask=~in_pass & (position >= back) & inside, other=0)
        total += values.to(tl.float32) * tl.load(convolution + channels * TAPS + TAPS - 1 - back, mask=inside).to(
            tl.float32
        )
    store_narrow(out + own * CHANNELS + channels, total * tl.sigmoid(total), (tokens < rows) & inside)


@triton.jit
def _unit_rows(pointers: tl.tensor, exists: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """Each row is scaled until its squares sum to 1 / SQUARE."""
    x = tl.load(pointers, mask=exists[:, None], other=0).to(tl.float32)
    return (x * tl.rsqrt((tl.sum(x * x, 1) + 1e-6) * SQUARE)[:, None]).to(pointers.dtype.element_ty)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of identity + `lower`, which is strictly lower triangular. Each level joins the diagonal blocks in twos."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = lower.to(tl.float16)  # as precise as tf32, and no entry here is far above 1
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(tl.float16)
    for level in range(1, LEVELS):
        corners = tl.dot(inverse, tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)).to(tl.float16)
        inverse -= tl.dot(corners, inverse).to(tl.float16)
    return inverse


@triton.jit
def _prepare(
    projected: tl.tensor,
    convolved: tl.tensor,
    bounds: tl.tensor,
    log_rate: tl.tensor,
    rate_bias: tl.tensor,
    keyed: tl.tensor,
    u: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one chunk of one value head. `keyed` gets w, and the queries and keys with their decays."""
    span, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    start = tl.load(bounds + span)
    count, first = tl.load(bounds + span + 1) - start, tl.program_id(1) * CHUNK
    if first < count:
        i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        own, across_keys, across_values = first + tl.arange(0, CHUNK), tl.arange(0, KEY_SIZE), tl.arange(0, VALUE_SIZE)
        exists, rows = own < count, ((start + own) * VALUE_HEADS + head)[:, None]
        narrow: tl.constexpr = u.dtype.element_ty
        given, qkv = projected + start * WIDTH, convolved + (start + own[:, None]) * CHANNELS

        gates = given + own * WIDTH + WIDTH - 2 * VALUE_HEADS + head
        beta = tl.sigmoid(tl.load(gates, mask=exists, other=0).to(tl.float32))[:, None]
        a = tl.load(gates + VALUE_HEADS, mask=exists, other=0).to(tl.float32) + tl.load(rate_bias + head).to(tl.float32)
        softplus = tl.where(a > 20, a, tl.where(a < -9, tl.exp(a), tl.log(1 + tl.exp(a))))
        log_decay = tl.where(exists, -tl.exp(tl.load(log_rate + head).to(tl.float32)) * softplus, 0.0)
        since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
        tl.store(decays + (start + first) * VALUE_HEADS + head, tl.exp(whole))

        channels = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + across_keys
        to = keyed + rows * (3 * KEY_SIZE) + across_keys[None, :]
        k = _unit_rows(qkv + KEY_HEADS * KEY_SIZE + channels[None, :], exists, 1)
        until_end = tl.exp(tl.minimum(whole - since_start, 0.0))[:, None]
        tl.store(to + 2 * KEY_SIZE, (k * until_end).to(narrow), mask=exists[:, None])
        q = _unit_rows(qkv + channels[None, :], exists, KEY_SIZE)
        tl.store(to + KEY_SIZE, (q * tl.exp(since_start)[:, None]).to(narrow), mask=exists[:, None])
        between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))  # from a token to a later one
        visible = tl.where(i >= j, tl.dot(q, tl.trans(k)) * between, 0.0)
        tl.store(scores + rows * CHUNK + j, visible.to(narrow), mask=exists[:, None])

        solved = _inverse(tl.where(i > j, beta * tl.dot(k, tl.trans(k)) * between, 0.0)) * tl.trans(beta)
        tl.store(to, tl.dot((solved * tl.exp(since_start)[None, :]).to(narrow), k).to(narrow), mask=exists[:, None])
        channels_of_v = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + across_values
        v = tl.load(qkv + channels_of_v[None, :], mask=exists[:, None], other=0)
        store_narrow(u + rows * VALUE_SIZE + across_values[None, :], tl.dot(solved.to(narrow), v), exists[:, None])


@triton.jit
def _scan(
    keyed: tl.tensor,
    u: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    bounds: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    states: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program carries BLOCK columns of one head's state through a span. The results take the place of `u`."""
    span, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    start, end = tl.load(bounds + span), tl.load(bounds + span + 1)
    if start < end:
        across_keys, columns = tl.arange(0, KEY_SIZE), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
        slot = tl.load(slots + start)
        narrow: tl.constexpr = u.dtype.element_ty
        own_state = (
            states
            + ((tl.maximum(slot, 0).to(tl.int64) * VALUE_HEADS + head) * KEY_SIZE + across_keys[:, None]) * VALUE_SIZE
            + columns
        )
        state = tl.load(own_state, mask=tl.load(positions + start) > 0, other=0)
        for first in range(start, end, CHUNK):
            tokens = first + tl.arange(0, CHUNK)[:, None]
            rows, exists, before = tokens * VALUE_HEADS + head, tokens < end, state.to(narrow)
            w, own = keyed + rows * (3 * KEY_SIZE) + across_keys[None, :], u + rows * VALUE_SIZE + columns
            updates = (tl.load(own, mask=exists, other=0) - tl.dot(tl.load(w, mask=exists, other=0), before)).to(narrow)
            y = tl.dot(tl.load(w + KEY_SIZE, mask=exists, other=0), before)
            visible = tl.load(scores + rows * CHUNK + tl.arange(0, CHUNK)[None, :], mask=exists, other=0)
            store_narrow(own, tl.dot(visible, updates, y), exists)
            k = tl.load(w + 2 * KEY_SIZE, mask=exists, other=0)
            state = tl.dot(tl.trans(k), updates, state * tl.load(decays + first * VALUE_HEADS + head))
        tl.store(own_state, state, mask=slot >= 0)


@triton.jit(do_not_specialize=["rows"])
def _finish(
    y: tl.tensor,
    projected: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    norm_weight: tl.tensor,
    rows: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one token: its gated norm, in place. A span's last tokens also cache their inputs."""
    token, heads, across = tl.program_id(0), tl.arange(0, BLOCK)[:, None], tl.arange(0, VALUE_SIZE)[None, :]
    offsets, exists, given = heads * VALUE_SIZE + across, heads < VALUE_HEADS, projected + token * WIDTH
    own = y + token * VALUE_HEADS * VALUE_SIZE + offsets
    values = tl.load(own, mask=exists, other=0).to(tl.float32)
    z = tl.load(given + CHANNELS + offsets, mask=exists, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / VALUE_SIZE + EPSILON)[:, None]
    store_narrow(own, values * tl.load(norm_weight + across).to(tl.float32) * z * tl.sigmoid(z), exists)
    slot = tl.load(slots + token)
    if (slot >= 0) & (tl.load(slots + token + TAPS, mask=token + TAPS < rows, other=-1) != slot):
        ring = inputs + (slot * TAPS + tl.load(positions + token) % TAPS) * CHANNELS
        for first in range(0, CHANNELS, BLOCK * VALUE_SIZE):
            inside = first + offsets < CHANNELS
            tl.store(ring + first + offsets, tl.load(given + first + offsets, mask=inside), mask=inside)


def prefill(sizes: Sizes, layer: Layer, projected: Tensor, bounds: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    """For spans of tokens that lie end to end, within `bounds`. Those whose slot is -1 change no cache."""
    (tokens, width), heads = projected.shape, sizes.value_heads
    keyed, u, scores = (
        projected.new_empty((tokens, heads, n)) for n in (3 * sizes.key_size, sizes.value_size, CHUNK.value)
    )
    decays = projected.new_empty((tokens, heads), dtype=torch.float32)
    prepared, places, programs = (keyed, u, scores, decays), (bounds, slots, positions), (len(bounds) - 1) * heads
    of_heads = {"VALUE_HEADS": heads, "VALUE_SIZE": sizes.value_size}
    of_rows = {"TAPS": sizes.taps, "CHANNELS": len(layer.convolution), "WIDTH": width}
    convolved = projected.new_empty((tokens, len(layer.convolution)))
    tensors = (projected, slots, positions, layer.inputs, layer.convolution, convolved)
    grid = (cdiv(convolved.shape[1], 256), cdiv(tokens, 16))
    launch(_convolve, grid, *tensors, tokens, **of_rows, BLOCK_M=16, BLOCK_N=256)
    given = (projected, convolved, bounds, layer.log_rate, layer.rate_bias)
    grid = (programs, cdiv(tokens, CHUNK.value))
    warps = 4 if sizes.key_size == sizes.value_size == 128 else 8  # Triton 3.6 miscompiles narrower heads with four
    launch(_prepare, grid, *given, *prepared, **sizes.constants() | of_rows, num_warps=warps)
    block = min(32, sizes.value_size)
    grid = (programs, sizes.value_size // block)
    launch(
        _scan,
        grid,
        *prepared,
        *places,
        layer.states,
        **of_heads,
        KEY_SIZE=sizes.key_size,
        BLOCK=block,
        num_stages=2 + has_large_shared_memory(u.device),
    )
    tensors = (u, projected, slots, positions, layer.inputs, layer.norm_weight)
    launch(
        _finish,
        (tokens, 1),
        *tensors,
        tokens,
        **of_heads,
        **of_rows,
        EPSILON=layer.epsilon,
        BLOCK=triton.next_power_of_2(heads),
    )
    return u.view(tokens, -1)
