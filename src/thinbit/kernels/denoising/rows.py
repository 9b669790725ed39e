"""Launching the kernels that take a row at a time. plain.py says what those on tokens compute.

Every tensor has dense rows that start on 16 bytes.
"""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.formats.schemes import Spec
from thinbit.kernels.denoising import sources
from thinbit.kernels.denoising.plain import Change, Norm, Operand
from thinbit.kernels.jit.launch import address, aligned, load

MODULATE, ACTIVATE, ROTATE = struct.Struct("18QIf"), struct.Struct("8Q2I"), struct.Struct("22QIf")
REACH = struct.Struct("4Q4i")
_modulate, _activate = functools.cache(sources.modulate), functools.cache(sources.activate)
_rotate, _measure_reach = functools.cache(sources.rotate_heads), functools.cache(sources.measure_reach)


def modulate(
    x: Tensor, change: Change | None, norm: Norm | None, cast: Spec | None, lengths: Tensor | None = None
) -> Operand:
    """`lengths`, a float32 zero for each image, gets the length of that image's longest result."""
    (batch, tokens, width), (added, gate) = x.shape, change or (None, None)
    shift, scale, epsilon = norm or (None, None, 0.0)
    if not (change or norm or cast):
        return Operand(x)
    out = _operand(x, width, cast) if norm or cast else Operand(x)
    parts = {"adds": bool(change), "gated": gate is not None, "normed": bool(norm), "measures": lengths is not None}
    function = load(_modulate(width, x.dtype, cast, **parts), x.device, MODULATE)
    fields = tokens_fields(x, added, gate, shift, scale)
    function(batch * tokens, *fields, *map(address, (*out[:2], lengths)), tokens, epsilon)
    return out


def activate(plain: Tensor | None, gated: Tensor | None, cast: Spec | None) -> Operand:
    x = plain if gated is None else gated
    assert x is not None
    if gated is None and cast is None:
        return Operand(x)
    widths = [0 if part is None else part.shape[2] for part in (plain, gated)]
    out, (batch, tokens, _) = _operand(x, sum(widths), cast), x.shape
    function = load(_activate(*widths, x.dtype, cast), x.device, ACTIVATE)
    function(batch * tokens, *tokens_fields(plain, gated), *map(address, out[:2]), tokens, 0)
    return out


def rotate_heads(
    qkv: Sequence[Tensor],
    out: Sequence[Tensor] | None,
    gains: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    epsilon: float,
) -> None:
    (batch, tokens, width), tables = qkv[0].shape, [aligned(each) for each in (*gains, cos, sin)]
    function = load(_rotate(width, len(gains[0]), qkv[0].dtype, moves=bool(out)), cos.device, ROTATE)
    function(batch * tokens, *tokens_fields(*qkv, *(out or qkv)), *map(address, tables), tokens, epsilon)


def measure_reach(parts: Sequence[Tensor], bias: Tensor | None, spec: Spec, dtype: torch.dtype, reach: Tensor) -> None:
    """Raises the `reach` of a `Bound` to cover this 8-bit weight, which has a scale for each row or one in all."""
    codes, scales = aligned(parts[0]), parts[1]
    load(_measure_reach(dtype, spec), codes.device, REACH)(
        -(-len(codes) // sources.REACH_ROWS),
        *map(address, (codes, scales, bias, reach)),
        *(len(codes), codes.shape[1] // 8, scales.numel() > 1, 0),
    )


def tokens_fields(*tensors: Tensor | None) -> list[int]:
    """`Tokens` in tokens.cuh, for each."""
    fields: list[int] = []
    for x in tensors:
        assert x is None or (x.stride(-1) == 1 and x.element_size() == 2 and x.data_ptr() % 16 == 0)
        assert x is None or all(stride % 8 == 0 for stride in x.stride()[:-1])
        fields += (0, 0, 0) if x is None else (x.data_ptr(), x.stride(0), x.stride(1) if x.dim() == 3 else 0)
    return fields


def _operand(like: Tensor, width: int, cast: Spec | None) -> Operand:
    size = like.shape[:2]
    if cast is None:
        return Operand(like.new_empty((*size, width)))
    return Operand(like.new_empty((*size, width), dtype=torch.uint8), like.new_empty(size, dtype=torch.float32))
