"""int8 weights in the canonical layout, times bfloat16 activations or, on integer dot products, int8 ones."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.compat import aten
from thinbit.formats.elements import INT8
from thinbit.formats.encoded import row_chunks
from thinbit.formats.scales import SMALLEST_SCALE
from thinbit.kernels.gemm.cpu import BFLOAT16_ROUNDING, aligned_bfloat16, finish, is_int8_weight_only
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run, narrow


def _bind_weight_only(problem: Problem) -> Run:
    """Bound by reading the weight at one row, and by arithmetic past a few."""
    outputs = problem.shape[0]
    per_tensor = problem.scheme.weights.cover == "tensor"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales = parts
        if codes.data_ptr() % 16:  # a view into a mapped file
            codes = codes.clone()
        scales = scales.view(torch.float32).bfloat16().view(-1)
        if per_tensor:
            scales = scales.repeat(outputs)
        return finish(aten.int8_weight_mm(aligned_bfloat16(x), codes.view(torch.int8), scales), bias, x.dtype)

    return run


KERNEL = Kernel(
    name="cpu_int8",
    device="cpu",
    serves=is_int8_weight_only,
    # The operator does not check this: it reads past the end of each row.
    refusal=lambda problem: "in_features must be a multiple of 16" if problem.shape[1] % 16 else None,
    bind=_bind_weight_only,
    default_rows=64,
    timed_rows=512,
    rounding=BFLOAT16_ROUNDING,
)


MAX_FEATURES = (2**31 - 1) // (255 * 127)
"""The operator shifts one side to 0..255, and accumulates in int32."""

_has_vnni = functools.cache(aten.has_vnni)


def _scale(x: Tensor, *, by_row: bool) -> Tensor:
    amax = x.abs().amax(1 if by_row else (0, 1), keepdim=True)
    return amax.float().div_(INT8.largest).clamp_(min=SMALLEST_SCALE)


def _gemm(activations: Tensor, codes: Tensor) -> Tensor:
    weight = codes.view(torch.int8)
    if _has_vnni():
        return aten.int8_mm(activations, weight.t()).float()
    # The operator is then a plain loop, dozens of times slower than float32, which holds these products exactly.
    x32 = activations.float()
    chunks = row_chunks(len(weight), weight.shape[1], weight.device)
    return torch.cat([x32 @ weight[rows].float().t() for rows in chunks], 1)


def _epilogue(y: Tensor, x_scale: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    y = y.mul_(scales.view(torch.float32).view(-1)).mul_(x_scale)
    return y if bias is None else y.add_(bias.float())


def _bind_dynamic(problem: Problem) -> Run:
    by_row = problem.scheme.activations.cover == "row"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x32 = x.float()
        scale = _scale(x32, by_row=by_row)
        y = _gemm((x32 / scale).round_().to(torch.int8), parts[0])
        return narrow(_epilogue(y, scale, parts[1], bias), x.dtype)

    return run


@functools.cache
def _exact() -> bool:
    """Where it is told not to use VNNI, oneDNN adds pairs of products in saturating int16."""
    extreme = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return all(bool((aten.int8_mm(extreme[:rows], extreme.t()) == 64 * 127 * 127).all()) for rows in (1, 32))


def _refusal(problem: Problem) -> str | None:
    if _has_vnni() and not _exact():
        return "PyTorch's int8 GEMM is not exact on this CPU"
    if not 1 < problem.shape[1] <= MAX_FEATURES:  # the operator misreads the strides of a single column
        return f"in_features must be from 2 to {MAX_FEATURES}"
    return None


DYNAMIC = Kernel(
    name="cpu_int8_dynamic",
    device="cpu",
    serves=lambda scheme: scheme.weights.is_rowwise(INT8) and scheme.activations.is_rowwise(INT8),
    refusal=_refusal,
    bind=_bind_dynamic,
)
