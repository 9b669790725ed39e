"""What a diffusion transformer does between its GEMMs, a token to a block. diffusion_reference.py says what that is."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.formats.schemes import Spec
from thinbit.kernels.elementwise.diffusion_reference import Change, Norm
from thinbit.kernels.gemm.kernel import Operand
from thinbit.kernels.gemm.sm90.epilogues import ACTIVATIONS
from thinbit.kernels.jit.launch import aligned, load, missing_tool
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize.run import element_constants
from thinbit.measure import cards

MAX_WIDTH = 1 << 15
ROW_DEPTH = 5
"""How many loads of a row a thread has in flight, at most."""


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or cards.capability(device) != cards.HOPPER:
        return "need an H100 or H200"
    return "need bfloat16 or float16" if dtype not in (torch.bfloat16, torch.float16) else missing_tool()


@functools.cache
def source(name: str, width: int, dtype: torch.dtype, spec: Spec | None, threads: int = 0, **constants: int) -> Source:
    """By default a block has as many threads as it takes to hold a row in registers."""
    values = element_constants(dtype, spec) | {"COLUMNS": width, "CODES": spec is not None, **constants}
    own_threads = threads or 32 * cdiv(width, 8 * 32 * ROW_DEPTH)
    return Source.of(f"elementwise/{name}.cu", values, threads=own_threads, beside_gemms=not threads)


def modulate(
    x: Tensor, change: Change | None, norm: Norm | None, spec: Spec | None, max_norms: Tensor | None = None
) -> Operand:
    """`max_norms`, a float32 zero for each image, gets the largest L2 norm of that image's results."""
    if not (change or norm or spec):
        return Operand(x)
    batch, tokens, width = x.shape
    added, gate = change or (None, None)
    shift, scale, epsilon = norm or (None, None, 0.0)
    out = _allocate(x, width, spec) if norm or spec else Operand(x)
    parts = {"ADDS": bool(change), "GATED": gate is not None, "NORMED": bool(norm), "MEASURES": max_norms is not None}
    tensors = {"x": x, "change": added, "gate": gate, "shift": shift, "scale": scale}
    load(source("modulate", width, x.dtype, spec, **parts), x.device)(
        batch * tokens,
        **{name: tokens_of(tensor) for name, tensor in tensors.items()},
        out={"values": out.values, "scales": out.scales},
        max_norms=max_norms,
        tokens=tokens,
        epsilon=epsilon,
    )
    return out


def activate(plain: Tensor | None, gated: Tensor | None, spec: Spec | None) -> Operand:
    x = plain if gated is None else gated
    assert x is not None
    if gated is None and spec is None:
        return Operand(x)
    batch, tokens, _ = x.shape
    widths = [0 if part is None else part.shape[2] for part in (plain, gated)]
    out = _allocate(x, sum(widths), spec)
    kernel = load(source("activate", sum(widths), x.dtype, spec, PLAIN=widths[0]), x.device)
    result = {"values": out.values, "scales": out.scales}
    kernel(batch * tokens, plain=tokens_of(plain), gated=tokens_of(gated), out=result, tokens=tokens)
    return out


def qk_norm_rope(
    qkv: Sequence[Tensor], out: Sequence[Tensor] | None, norms: Sequence[Tensor], cos: Tensor, sin: Tensor, eps: float
) -> None:
    batch, tokens, width = qkv[0].shape
    code = source("qk_norm_rope", width, qkv[0].dtype, None, threads=128, HEAD=len(norms[0]), MOVES=bool(out))
    views = {"qkv": map(tokens_of, qkv), "out": map(tokens_of, out or qkv), "norms": [*map(aligned, norms)]}
    load(code, cos.device)(batch * tokens, **views, cos=aligned(cos), sin=aligned(sin), tokens=tokens, epsilon=eps)


def gate(plain: Tensor | None, gates: Tensor, up: Tensor | None, activation: str, spec: Spec) -> Operand:
    """Of matrices. `activation` is a key of `ACTIVATIONS`."""
    left = 0 if plain is None else plain.shape[1]
    width = left + gates.shape[1]
    out = _allocate(gates[None], width, spec)
    parts = {"plain": plain, "gate": gates, "up": up}
    views = {name: None if x is None else in_aligned_rows(x[None]) for name, x in parts.items()}
    load(source("gate", width, gates.dtype, spec, PLAIN=left, UP=up is not None), gates.device)(
        len(gates),
        **{name: tokens_of(x) for name, x in views.items()},
        out={"values": out.values, "scales": out.scales},
        activation=ACTIVATIONS[activation].fields,
    )
    return out


def can_norm(size: int, width: int) -> bool:
    """Whether `norm_rope` takes norms of this size in rows of this width."""
    return size == width or (size.bit_count() == 1 and 8 <= size <= 256)


def norm_rope(x: Tensor, out: Tensor, weight: Tensor | None, epsilon: float, tables: Sequence[Tensor]) -> None:
    batch, tokens, width = x.shape
    x, tables = in_aligned_rows(x), [*map(aligned, tables)]
    sizes = {"NORM": 0 if weight is None else len(weight), "TABLE": tables[0].shape[2] if tables else 0}
    load(source("norm_rope", width, x.dtype, None, threads=128, COMPLEX=len(tables) == 1, **sizes), x.device)(
        batch * tokens,
        x=tokens_of(x),
        out=tokens_of(out),
        weight=None if weight is None else aligned(weight),
        cos=tables[0] if tables else None,
        sin=tables[-1] if tables else None,
        table_batch_rows=tokens if tables and len(tables[0]) > 1 else 0,
        tokens=tokens,
        epsilon=epsilon,
    )


def in_aligned_rows(x: Tensor) -> Tensor:
    """Dense rows that start on 16 bytes. A dimension of size 1 may have any stride, and gets a usual one."""
    batch, tokens, width = x.shape
    token_stride = x.stride(1) if tokens > 1 else width
    batch_stride = x.stride(0) if batch > 1 else tokens * token_stride
    if x.stride(2) != 1 or x.data_ptr() % 16 or any(each % 8 or each == 0 for each in (batch_stride, token_stride)):
        return x.new_empty(x.shape).copy_(x)
    return x.as_strided(x.shape, (batch_stride, token_stride, 1))


def weight_bound(parts: Sequence[Tensor], bias: Tensor | None, spec: Spec, dtype: torch.dtype, bound: Tensor) -> None:
    """Raises a `Bound.weight_bound` to cover this 8-bit weight, which has a scale for each row or one in all."""
    codes, scales = aligned(parts[0]), parts[1]
    sizes = {"outputs": len(codes), "eights": codes.shape[1] // 8, "scale_stride": scales.numel() > 1}
    kernel = load(source("weight_bound", 0, dtype, spec, threads=16 * 32), codes.device)
    kernel(cdiv(len(codes), 16), codes=codes, scales=scales, bias=bias, bound=bound, **sizes)


def tokens_of(x: Tensor | None) -> dict[str, Any]:
    """`Tokens` in tokens.cuh."""
    if x is None:
        return {"start": None, "batch_stride": 0, "token_stride": 0}
    assert x.stride(-1) == 1 and x.element_size() == 2 and x.data_ptr() % 16 == 0
    assert all(stride % 8 == 0 for stride in x.stride()[:-1])
    return {"start": x, "batch_stride": x.stride(0), "token_stride": x.stride(1) if x.dim() == 3 else 0}


def _allocate(like: Tensor, width: int, spec: Spec | None) -> Operand:
    size = like.shape[:2]
    if spec is None:
        return Operand(like.new_empty((*size, width)))
    return Operand(like.new_empty((*size, width), dtype=torch.uint8), like.new_empty(size, dtype=torch.float32))
