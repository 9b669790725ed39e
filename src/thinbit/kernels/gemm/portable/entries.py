"""The portable kernels' entries in the registry: what each supports. An H100 has its own, and is offered none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from thinbit.formats.elements import FP8_ELEMENTS
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel, Problem
from thinbit.kernels.gemm.portable import launch
from thinbit.kernels.gemm.sm90.bind import bind_dequantized
from thinbit.kernels.gemm.sm90.entries import experts_refusal, is_tiled, is_weight_only, operands_refusal
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.kernels.gemm.sm90.mainloops import is_eight_bit
from thinbit.kernels.jit.launch import missing_tool
from thinbit.measure import cards

MOST_ROWS = 512
"""With more, dequantizing a weight once for cuBLAS is faster. Where that happens differs between cards."""


def _rounded(scheme: Scheme) -> bool:
    return is_tiled(scheme) and scheme.dynamic and not is_eight_bit(scheme)


def _fp8_activations(scheme: Scheme) -> bool:
    return scheme.activations.format.element in FP8_ELEMENTS


def _suits(problem: Problem) -> bool:
    """Whether the kernels are meant for the card. Without FP8, their twins take FP8 activations."""
    card = cards.capability(problem.device)
    return card != cards.HOPPER and (card >= cards.FIRST_WITH_FP8 or not _fp8_activations(problem.scheme))


def _lacks_fp8(problem: Problem) -> bool:
    return cards.capability(problem.device) < cards.FIRST_WITH_FP8


def _widened_above(problem: Problem) -> int:
    """A B200 runs an FP8 `mma.sync` as conversions and float16 MMAs, which is far slower than cuBLAS in 16 bits."""
    return 256 if cards.capability(problem.device)[0] == 10 and _fp8_activations(problem.scheme) else 0


def _without_activations(scheme: Scheme) -> Scheme:
    return Scheme(scheme.weights)


def _refusal(problem: Problem) -> str | None:
    if missing := missing_tool():
        return missing
    if cards.capability(problem.device) < cards.OLDEST:
        return "needs compute capability 8.0"
    return operands_refusal(problem, reads_codes=is_eight_bit(problem.scheme))


def _kernel(name: str, multiplied: launch.Multiplied, **own: Any) -> Kernel:
    binds = {each: partial(getattr(launch, each), multiplied) for each in ("bind", "bind_fused", "source")}
    return Kernel(name=name, device="cuda", **{"suits": _suits, "refusal": _refusal, "layout": TILED, **binds, **own})


def _with_float_activations(kernel: Kernel) -> Kernel:
    """The twin of a weight-only kernel, for FP8 activations on a card that has no FP8."""

    def adapted(function: Callable[..., Any] | None) -> Any:
        if function is None:
            return None
        return lambda problem, *rest: function(replace(problem, scheme=_without_activations(problem.scheme)), *rest)

    functions = ("bind", "bind_fused", "bind_grouped", "refusal", "source")
    return replace(
        kernel,
        name=f"{kernel.name}_no_fp8",
        serves=lambda scheme: is_tiled(scheme) and _fp8_activations(scheme),
        suits=_lacks_fp8,
        float_activations=True,
        **{name: adapted(getattr(kernel, name)) for name in functions},
    )


_WEIGHT_ONLY = _kernel("portable_weight_only", _without_activations, serves=is_weight_only, default_rows=MOST_ROWS)
_WIDEN = _kernel(
    "portable_widen", _without_activations, serves=is_weight_only, bind=bind_dequantized, bind_fused=None, source=None
)
_GROUPED = _kernel(
    "portable_grouped",
    _without_activations,
    serves=is_tiled,
    refusal=lambda problem: experts_refusal(problem, _refusal),
    bind_grouped=launch.bind_grouped,
    bind_fused=None,
    source=None,
)
# Plans store these names.
GROUPED = (_GROUPED, _with_float_activations(_GROUPED))
KERNELS = (
    _WEIGHT_ONLY,
    _WIDEN,
    _kernel("portable_8bit", lambda scheme: scheme, serves=is_eight_bit, layout=CANONICAL),
    _kernel("portable_rounded", _without_activations, serves=_rounded),
    *map(_with_float_activations, (_WEIGHT_ONLY, _WIDEN)),
)
WIDEN_8BIT = Kernel(
    name="portable_8bit_widen",
    device="cuda",
    serves=lambda scheme: is_eight_bit(scheme) and not scheme.weights.sparse,
    suits=_suits,
    refusal=_refusal,
    bind=launch.bind_widened,
    default_above_of=_widened_above,
)
FLOAT = _kernel("portable_float", lambda scheme: scheme, serves=lambda scheme: scheme.is_float, layout=CANONICAL)
"""Only for decoding's epilogues. Otherwise a float layer is left to cuBLAS."""
