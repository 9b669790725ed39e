"""The list of kernels, and routes: which kernel a layer uses for which row counts."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from thinbit.formats.schemes import FLOAT, Scheme
from thinbit.formats.stacked import on_meta
from thinbit.kernels.gemm.cpu import entries as simd
from thinbit.kernels.gemm.cpu import int4, int8, int8_columns
from thinbit.kernels.gemm.kernel import FusedRun, Fusion, Kernel, Layout, Problem
from thinbit.kernels.gemm.portable import entries as portable
from thinbit.kernels.gemm.reference import DEQUANTIZED, REFERENCE
from thinbit.kernels.gemm.sm90 import entries as hopper
from thinbit.kernels.gemm.triton import entries as cuda
from thinbit.kernels.jit import targets
from thinbit.measure import cache

# Without a measurement, the first kernel that can run a problem gets it.
KERNELS = {
    kernel.name: kernel
    for kernel in (
        *simd.KERNELS,
        int8.KERNEL,
        int8.DYNAMIC,
        int4.KERNEL,
        hopper.GROUPED,
        *hopper.KERNELS,
        *portable.GROUPED,
        *portable.KERNELS,
        cuda.GEMV,
        cuda.FEW_ROWS,
        cuda.SCALED_MM,
        cuda.DYNAMIC,
        portable.WIDEN_8BIT,
        DEQUANTIZED,
        REFERENCE,
    )
}
_STORED: tuple[Layout, ...] = (*int4.LAYOUTS, int8_columns.LAYOUT)
"""Pickled models may be in these, whichever kernels this machine has."""
LAYOUTS: dict[str, Layout] = {each.name: each for each in (*_STORED, *(k.layout for k in KERNELS.values()))}

Route = tuple[tuple[int | None, str], ...]
"""(most rows, kernel) in rising order. The last has no limit, and all are of one family."""


def meant_for(problem: Problem) -> list[Kernel]:
    """The kernels for this device and scheme. Some may still refuse the problem."""
    kernels = [k for k in KERNELS.values() if k.device in (None, problem.device.type) and k.serves(problem.scheme)]
    kernels = [kernel for kernel in kernels if (problem.experts or not kernel.grouped) and kernel.suits(problem)]
    return [_with_defaults(kernel, problem) for kernel in kernels]


def _with_defaults(kernel: Kernel, problem: Problem) -> Kernel:
    if kernel.default_rows_of:
        kernel = replace(kernel, default_rows=kernel.default_rows_of(problem.scheme))
    return replace(kernel, default_above=kernel.default_above_of(problem)) if kernel.default_above_of else kernel


def able(problem: Problem) -> list[Kernel]:
    return [kernel for kernel in meant_for(problem) if kernel.refusal(problem) is None]


def family_of(kernel: Kernel) -> tuple[Layout, bool]:
    """The kernels of a route have one family. A grouped one counts all experts' rows, and any other those of one."""
    return kernel.layout, kernel.grouped


@functools.lru_cache(4096)
def fusing_kernel(problem: Problem, route: Route, rows: int) -> Kernel | None:
    """The kernel that runs a layer with an epilogue: the route's own, or else one that reads the same layout.

    A float layer has an empty route.
    """
    if not route:
        kernel = _float_kernel(problem)
        return kernel if kernel and not kernel.refusal(problem) else None
    own = KERNELS[kernel_at(route, rows)]
    able_here = [kernel for kernel in able(problem) if kernel.bind_fused and kernel.layout == own.layout]
    if not own.device or not able_here:
        return None
    return next((kernel for kernel in able_here if kernel.name == own.name), able_here[0])


def _float_kernel(problem: Problem) -> Kernel | None:
    if problem.device.type != "cuda":
        return None
    return hopper.FLOAT if hopper.FLOAT.suits(problem) else portable.FLOAT


def why_unfused(problem: Problem, route: Route, rows: int) -> str:
    """For a layer that has no `fusing_kernel`."""
    if not (kernel := _float_kernel(problem)):
        return "fusing them needs a GPU"
    if refusal := kernel.refusal(replace(problem, scheme=Scheme(FLOAT))):
        return f"fusing them {refusal}"
    return f"they are on {kernel_at(route, rows)}, which takes no epilogue"


@functools.lru_cache(4096)
def bind_fused(problem: Problem, route: Route, fusion: Fusion) -> FusedRun | None:
    kernel = fusing_kernel(problem, route, fusion.batch * fusion.rows)
    return kernel.bind_fused(problem, fusion) if kernel and kernel.bind_fused else None


def kernel_at(route: Route, rows: int) -> str:
    return next(name for limit, name in route if limit is None or rows <= limit)


def layout_of(route: Route) -> Layout:
    return KERNELS[route[0][1]].layout


@functools.cache
def bytes_in_memory(problem: Problem, layout: str) -> int:
    """Padding and the like make a layout somewhat larger than the stored form."""
    weight = on_meta(problem.scheme.weights, problem.shape, problem.dtype)
    return sum(part.nbytes for part in LAYOUTS[layout].pack(weight)) * max(problem.experts, 1)


def choose_route(problem: Problem, preferred: Route = ()) -> Route:
    """`preferred` if its kernels can run the problem here, and the default otherwise."""
    kernels = {kernel.name: kernel for kernel in able(problem)}
    usable = all(name in kernels for _, name in preferred)
    if preferred and usable and len({family_of(kernels[name]) for _, name in preferred}) == 1:
        return preferred
    return measured_route(list(kernels.values()), {})


def measured_route(kernels: Sequence[Kernel], winners: Mapping[int, str]) -> Route:
    """Each row count's winner, used from half to twice that count. The defaults among `kernels` fill the rest."""
    family = family_of(KERNELS[next(iter(winners.values()))] if winners else kernels[0])
    defaults = [kernel for kernel in kernels if family_of(kernel) == family]

    def choice(rows: int) -> str:
        near = [tuned for tuned in winners if tuned // 2 < rows <= tuned * 2]
        if near:
            return winners[min(near, key=lambda tuned: max(tuned / rows, rows / tuned))]
        fit = (k for k in defaults if k.default_above < rows and (k.default_rows is None or rows <= k.default_rows))
        return max(fit, key=lambda kernel: kernel.default_above).name

    limits = {limit for kernel in defaults for limit in (kernel.default_rows or 0, kernel.default_above)}
    limits |= {bound for tuned in winners for bound in (tuned // 2, tuned * 2)}
    limits |= {math.isqrt(one * other) for one in winners for other in winners}
    route: list[tuple[int | None, str]] = []
    for limit in (*sorted(limits - {0}), None):
        name = choice(max(limits) + 1 if limit is None else limit)
        if route and route[-1][1] == name:
            route.pop()
        route.append((limit, name))
    return tuple(route)


def parse_route(content: object) -> Route:
    """From JSON: a list of [most rows, kernel]. Raises ValueError."""
    if not isinstance(content, list) or not all(isinstance(step, list) and len(step) == 2 for step in content):
        raise ValueError("kernels must be a list of [most rows, name]")
    limits, names = [step[0] for step in content], [step[1] for step in content]
    rising = all(type(limit) is int for limit in limits[:-1]) and limits[:-1] == sorted(set(limits[:-1]))
    if not rising or any(limit is not None for limit in limits[-1:]) or not all(isinstance(n, str) for n in names):
        raise ValueError("the row limits of kernels must rise and end with null")
    return tuple(zip(limits, names, strict=True))


def describe(route: Route) -> str:
    return ", ".join(name if limit is None else f"{name} <={limit}" for limit, name in route)


def source_digest() -> str:
    """Changes with the source of any kernel or format, so that older timings are not trusted."""
    return cache.source_digest(
        "kernels/**/*.py", "kernels/**/*.cu*", "kernels/**/*.[ch]", "kernels/**/*.json", "formats/*.py"
    )


def why_slow(problem: Problem, route: Route) -> str | None:
    """Why a route lacks the device's first choice of kernel, or the card gets less from it than others do."""
    if any(name not in KERNELS for _, name in route):  # in a model that an earlier version pickled
        route = choose_route(problem)
    if any(KERNELS[name].device for _, name in route):
        if problem.experts and problem.device.type == "cuda":
            return _card_note(problem, route) if KERNELS[route[0][1]].grouped else _why_expert_by_expert(problem)
        first = meant_for(problem)[0]
        refusal = first.refusal(problem)
        return f"not on {first.name}: {refusal}" if refusal else _card_note(problem, route)
    for kernel in meant_for(problem):
        if kernel.device and kernel.default_rows != 0 and (refusal := kernel.refusal(problem)):
            return f"dequantizes on every call; {kernel.name}: {refusal}"
    if any(kernel.device and kernel.default_rows != 0 for kernel in able(problem)):
        return "dequantizes on every call, as the plan asks"
    return f"dequantizes on every call; {problem.device.type} has no fast kernel for this scheme"


def _card_note(problem: Problem, route: Route) -> str | None:
    if problem.device.type != "cuda" or hopper.FLOAT.suits(problem):
        return None
    if any(KERNELS[name].float_activations for _, name in route):
        return "runs as weight-only: this card has no FP8 instructions"
    for kernel in meant_for(problem):
        if kernel.default_above and (refusal := kernel.refusal(problem)):
            return f"not on {kernel.name} above {kernel.default_above} rows: {refusal}"
    return targets.substitution(problem.device)


def _why_expert_by_expert(problem: Problem) -> str:
    grouped = next((kernel for kernel in meant_for(problem) if kernel.grouped), hopper.GROUPED)
    refusal = grouped.refusal(problem) if grouped.serves(problem.scheme) else "takes no 2:4 weights"
    why = f"; {grouped.name}: {refusal}" if refusal else f", as the plan asks; {grouped.name} would not"
    return f"runs expert by expert, and waits for the GPU{why}"
