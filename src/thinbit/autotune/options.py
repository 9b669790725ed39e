"""What each layer could run: for every scheme, its fastest kernels at the layer's own row counts."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from thinbit.autotune.capture import Usage, problem_of, rows_of_kernel
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.formats.schemes import Scheme
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel, Problem
from thinbit.kernels.gemm.reference import REFERENCE
from thinbit.measure.cache import Shape
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.progress import bar

DEFAULT_SCHEMES = {
    "cpu": ("int8", "int8+int8", "int4:g32", "int4:g128"),
    "cuda": ("int8", "fp8", "mxfp6", "int4:g32", "int4:g128", "int8+int8", "fp8+fp8", "fp8+fp8:fast"),
}
SMALL_SCHEMES = ("int8", "int4:g32", "int4:g128")
"""Added under a memory cap, with or without a fast kernel."""


@dataclass(frozen=True)
class Kind:
    """What decides an option's error: the scheme, and the one kernel among its own that rounds further, if any."""

    scheme: Scheme
    rounding_kernel: str | None = None


@dataclass(eq=False)
class Option:
    kind: Kind
    route: registry.Route
    microseconds: float
    nbytes: int
    exact_route: registry.Route = ()
    error: float | None = None
    """Estimated, in the power of the metric in which errors add up."""

    @property
    def choice(self) -> Choice:
        return self.kind.scheme, self.route

    @property
    def worst_choice(self) -> Choice:
        """For judging error: the kernel that rounds further runs at every row count, or no such kernel at any."""
        kernel = self.kind.rounding_kernel
        return self.kind.scheme, ((None, kernel),) if kernel else self.exact_route


@dataclass
class Menu:
    float_microseconds: float
    options: dict[Kind, Option]


def time_options(
    usage: Mapping[Site, Usage], schemes: Sequence[Scheme], stopwatch: Stopwatch, *, as_stored: bool = False
) -> dict[Site, Menu]:
    """Leaves out the sites whose float time is unknown. Sizes are those in memory, or `as_stored` in a checkpoint."""
    work: dict[Shape, int] = {}
    for site, calls in usage.items():
        for shape, count in calls.items():
            if site.stacks:
                stopwatch.experts.setdefault(shape, site)
            size = (shape.in_features, shape.out_features)
            work[shape] = work.get(shape, 0) + count * size[0] * size[1] * max(shape.chosen, 1)
    # The heaviest weight shapes come first, in case time runs out. Row counts of one weight shape stay together.
    weight_work: dict[tuple[int, int], int] = {}
    for shape, amount in work.items():
        size = (shape.in_features, shape.out_features)
        weight_work[size] = weight_work.get(size, 0) + amount
    shapes = sorted(work, key=lambda shape: (-weight_work[shape.in_features, shape.out_features], shape))

    floats: dict[Shape, float | None] = {}
    times: dict[tuple[Shape, Scheme], dict[str, float]] = {}
    with bar("Timing kernels", len(shapes) * len(schemes)) as advance:
        stopwatch.compile_ahead(shapes, schemes)
        for shape in shapes:
            floats[shape] = stopwatch.float_time(shape)
            for scheme in schemes:
                times[shape, scheme] = _time_kernels(shape, scheme, stopwatch)
                advance()
    stopwatch.release()

    menus = {}
    for site, calls in usage.items():
        if all(floats[shape] is not None for shape in calls):
            options = [
                option
                for scheme in schemes
                for option in _options(
                    site, calls, scheme, {shape: times[shape, scheme] for shape in calls}, stopwatch.failures, as_stored
                )
            ]
            total = sum(count * (floats[shape] or 0.0) for shape, count in calls.items())
            menus[site] = Menu(total, {option.kind: option for option in options})
    return menus


def _time_kernels(shape: Shape, scheme: Scheme, stopwatch: Stopwatch) -> dict[str, float]:
    times: dict[str, float] = {}
    for kernel in registry.meant_for(problem_of(shape, scheme, stopwatch.device)):
        if kernel is REFERENCE and times:
            continue
        if (time := stopwatch.kernel_time(shape, scheme, kernel)) is not None:
            times[kernel.name] = time
    return times


def _options(
    site: Site,
    calls: Usage,
    scheme: Scheme,
    times: Mapping[Shape, Mapping[str, float]],
    failed: Container[str],
    as_stored: bool,
) -> list[Option]:
    weight = site.weight
    problems = [
        Problem(scheme, (each.shape[-2], each.shape[-1]), weight.dtype, weight.device, *each.shape[:-2])
        for each in site.weights
    ]
    kernels = [k for k in registry.able(problems[0]) if k is REFERENCE or k.name not in failed]
    kernels = [kernel for kernel in kernels if kernel.refusal(problems[-1]) is None]
    options: dict[Kind, Option] = {}
    for layout, grouped in dict.fromkeys(map(registry.family_of, kernels)):  # a weight lives in one layout
        able = [kernel for kernel in kernels if registry.family_of(kernel) == (layout, grouped)]
        if all(kernel.default_rows is not None for kernel in able):
            continue
        exact = [kernel for kernel in able if kernel.rounding is None]
        for extra in (None, *(kernel for kernel in able if kernel.rounding)):
            winners, total = _fastest(exact if extra is None else [extra, *exact], calls, times)
            kind = Kind(scheme, extra.name if extra else None)
            if (extra is None or extra.name in winners.values()) and total < _time_of(options.get(kind)):
                nbytes = sum(
                    registry.bytes_in_memory(each, (CANONICAL if as_stored else layout).name) for each in problems
                )
                exact_route = () if extra else registry.measured_route(exact, winners)
                options[kind] = Option(kind, registry.measured_route(able, winners), total, nbytes, exact_route)
    return list(options.values())


def _fastest(
    kernels: Sequence[Kernel], calls: Usage, times: Mapping[Shape, Mapping[str, float]]
) -> tuple[dict[int, str], float]:
    """Each row count's winner, and their time over all calls. It is infinite if a row count has none."""
    winners, total = {}, 0.0
    for shape, count in calls.items():
        timed = {kernel.name: times[shape][kernel.name] for kernel in kernels if kernel.name in times[shape]}
        if not timed:
            return {}, math.inf
        winner = winners[rows_of_kernel(shape, kernels[0].grouped)] = min(timed, key=timed.__getitem__)
        total += count * timed[winner]
    return winners, total


def _time_of(option: Option | None) -> float:
    return math.inf if option is None else option.microseconds
