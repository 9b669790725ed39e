"""int8 weights times int8 activations, on the CPU's integer dot-product instructions."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from thinbit.formats.elements import INT8
from thinbit.formats.encoded import row_chunks
from thinbit.formats.scales import SMALLEST_SCALE
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run, is_plain, narrow

MAX_FEATURES = (2**31 - 1) // (255 * 127)
"""The operator shifts one side to 0..255, and sums in int32."""
REMAINDER_STEPS = 254


def _scale(x: Tensor, *, by_row: bool) -> Tensor:
    peak = x.abs().amax(1 if by_row else (0, 1), keepdim=True)
    return peak.float().div_(INT8.largest).clamp_(min=SMALLEST_SCALE)


def _product(activations: Tensor, codes: Tensor) -> Tensor:
    weight = codes.view(torch.int8)
    if _has_vnni():
        return torch._int_mm(activations, weight.t()).float()
    # The operator is then a plain loop, dozens of times slower than float32, which holds these products exactly.
    wide = activations.float()
    return torch.cat(
        [wide @ weight[rows].float().t() for rows in row_chunks(len(weight), weight.shape[1], weight.device)], 1
    )


@functools.cache
def _has_vnni() -> bool:
    return bool(torch.cpu._is_vnni_supported())


def _rescale(y: Tensor, x_scale: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    y = y.mul_(scales.view(torch.float32).view(-1)).mul_(x_scale)
    return y if bias is None else y.add_(bias.float())


def _bind_dynamic(problem: Problem) -> Run:
    by_row = problem.scheme.activations.cover == "row"

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        wide = x.float()
        scale = _scale(wide, by_row=by_row)
        y = _product((wide / scale).round_().to(torch.int8), parts[0])
        return narrow(_rescale(y, scale, parts[1], bias), x.dtype)

    return run


def _run_split(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """Weight-only, as two integer products: the activations' int8 codes, and what rounding to them left over."""
    wide, rows = x.float(), len(x)
    scale = _scale(wide, by_row=True)
    scaled = wide / scale
    coarse = scaled.round()
    fine = scaled.sub_(coarse).mul_(REMAINDER_STEPS).round_()
    both = _product(torch.cat((coarse.to(torch.int8), fine.to(torch.int8))), parts[0])
    y = torch.add(both[:rows], both[rows:], alpha=1 / REMAINDER_STEPS)
    return narrow(_rescale(y, scale, parts[1], bias), x.dtype)


@functools.cache
def _exact() -> bool:
    """Where it is told not to use VNNI, oneDNN adds pairs of products in saturating int16."""
    extreme = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return all(bool((torch._int_mm(extreme[:rows], extreme.t()) == 64 * 127 * 127).all()) for rows in (1, 32))


def _refusal(problem: Problem) -> str | None:
    if _has_vnni() and not _exact():
        return "torch._int_mm is not exact on this CPU"
    if not 1 < problem.shape[1] <= MAX_FEATURES:  # the operator misreads the strides of a single column
        return f"in_features must be from 2 to {MAX_FEATURES}"
    return None


DYNAMIC = Kernel(
    name="cpu_int8_dynamic",
    device="cpu",
    serves=lambda scheme: is_plain(scheme.weights, "int8") and is_plain(scheme.activations, "int8"),
    refusal=_refusal,
    bind=_bind_dynamic,
)
SPLIT = Kernel(
    name="cpu_int8_split",
    device="cpu",
    serves=lambda scheme: is_plain(scheme.weights, "int8") and not scheme.dynamic,
    refusal=_refusal,
    bind=lambda _: _run_split,
    default_rows=0,  # a row with extreme outliers loses precision, so only a verified plan uses it
    rounding="rounds activations to 16-bit integers, by row",
)
