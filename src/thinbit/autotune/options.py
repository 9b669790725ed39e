"""Stage 2: what each layer could run. For every scheme, that is its fastest kernels at the layer's own row counts."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from thinbit.autotune.capture import Usage, problem_of, rows_of_kernel
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.formats.schemes import Scheme, parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.cpu.panels import PANELS
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel
from thinbit.kernels.gemm.reference import REFERENCE
from thinbit.measure.cache import Shape
from thinbit.measure.timing import noise_of
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.progress import bar

DEFAULT_SCHEMES = {
    "cpu": ("int8", "int8+int8", "int4:g32", "int4:g128"),
    "cuda": ("int8", "fp8", "mxfp6", "int4:g32", "int4:g128", "int8+int8", "fp8+fp8", "fp8+fp8:fast"),
}
SMALL_SCHEMES = ("int8", "int4:g32", "int4:g128")
"""Added under a memory cap, with or without a fast kernel."""
BETWEEN_SCHEMES = {"cpu": ("int5:g128",)}
"""Added under a cap too, where they have one, and not for an export. Between four bits and eight, a GPU has mxfp6."""
FIRST_PLAN_SHARE = 0.7
"""Of the time limit."""
FEW_ROWS = 16
"""Up to here, no kernel on torch's operators is worth timing beside the CPU's own."""


@dataclass(frozen=True)
class Kind:
    """What decides an option's error: the scheme, and the one kernel among its own that rounds further, if any."""

    scheme: Scheme
    rounding_kernel: str | None = None


@dataclass(frozen=True, eq=False)
class Option:
    kind: Kind
    route: registry.Route
    microseconds: float
    nbytes: int
    exact_route: registry.Route = ()
    """The fastest route without a kernel that rounds further."""
    error: float | None = None
    """Estimated, in the power of the metric in which errors add up."""

    @property
    def choice(self) -> Choice:
        return self.kind.scheme, self.route

    @property
    def worst_choice(self) -> Choice:
        """For measuring error: the kernel that rounds further runs at every row count, or no such kernel at any."""
        kernel = self.kind.rounding_kernel
        return self.kind.scheme, ((None, kernel),) if kernel else self.exact_route

    def error_at_output(self, bias: float | None, power: int) -> float | None:
        """In the metric's own unit, if only this layer were quantized. `bias` is measured error over predicted."""
        return None if bias is None or self.error is None else float((self.error * bias) ** (1 / power))


@dataclass(frozen=True)
class Menu:
    """A layer's time in float, and its options. Times are for one run of the workload."""

    float_microseconds: float
    options: dict[Kind, Option]

    def revised(self, revise: Callable[[Option], Option | None]) -> "Menu":
        options = filter(None, map(revise, self.options.values()))
        return Menu(self.float_microseconds, {option.kind: option for option in options})


def stored_bytes(site: Site, scheme: Scheme) -> int:
    problems = site.problems(scheme, site.weight.device)
    return sum(registry.bytes_in_memory(problem, CANONICAL.name) for problem in problems)


def time_options(
    usage: Mapping[Site, Usage], schemes: Sequence[Scheme], stopwatch: Stopwatch, *, as_stored: bool, must_shrink: bool
) -> dict[Site, Menu]:
    """Leaves out the sites whose float time is unknown. Sizes are those in memory, or `as_stored` in a checkpoint."""
    layers: dict[Shape, list[Site]] = defaultdict(list)
    work: dict[tuple[int, int], float] = defaultdict(float)
    for site, calls in usage.items():
        for shape, count in calls.items():
            layers[shape].append(site)
            size = (shape.in_features, shape.out_features)
            work[size] += count * math.prod(size) * max(shape.chosen, 1)
    # The heaviest weight shapes come first, in case time runs out. Row counts of one weight shape stay together.
    shapes = sorted(layers, key=lambda shape: (-work[shape.in_features, shape.out_features], shape))

    floats: dict[Shape, float] = {}
    times: dict[Scheme, dict[Shape, dict[str, float]]] = defaultdict(dict)
    with bar("Timing kernels", len(shapes) * len(schemes)) as advance:
        if schemes and stopwatch.clock.left() < math.inf:  # so that time suffices for one plan that covers all layers
            smallest = min(schemes, key=lambda scheme: sum(stored_bytes(site, scheme) for site in usage))
            for scheme, shape in itertools.product([smallest, schemes[0]] if must_shrink else schemes[:1], shapes):
                _time_default_kernel(layers[shape], shape, scheme, stopwatch)
        stopwatch.compile_ahead(shapes, schemes)
        for shape in shapes:
            if (time := stopwatch.time_layers(layers[shape], shape, parse("float"), None)) is not None:
                floats[shape] = time
            for scheme in schemes:
                times[scheme][shape] = _time_kernels(layers[shape], shape, scheme, stopwatch)
                advance()

    menus = {}
    for site, calls in usage.items():
        if site.is_table:
            menus[site] = _table_menu(site, schemes, as_stored=as_stored)
        elif calls.keys() <= floats.keys():
            options: dict[Kind, Option] = {}
            for scheme in schemes:
                options |= _options(site, calls, scheme, times[scheme], stopwatch.failures, as_stored=as_stored)
            menus[site] = Menu(sum(count * floats[shape] for shape, count in calls.items()), options)
    return menus


def size_options(
    sites: Iterable[Site], schemes: Sequence[Scheme], file_bytes: Callable[[Site, Scheme], int | None]
) -> dict[Site, Menu]:
    """Decoding is bound by reading the weights, so without kernels to time, bytes stand for microseconds."""
    menus = {}
    for site in sites:
        sizes = {Kind(scheme): file_bytes(site, scheme) for scheme in schemes}
        menus[site] = Menu(site.nbytes, {kind: Option(kind, (), size, size) for kind, size in sizes.items() if size})
    return menus


def _table_menu(site: Site, schemes: Sequence[Scheme], *, as_stored: bool) -> Menu:
    """An embedding table's lookups count as free, so only a size cap makes a plan quantize it."""
    options = {}
    for scheme in (scheme for scheme in schemes if not scheme.weights.is_float):
        (problem,) = site.problems(scheme, site.weight.device)
        route = registry.choose_route(problem)
        layout = CANONICAL if as_stored else registry.layout_of(route)
        options[Kind(scheme)] = Option(Kind(scheme), route, 0.0, registry.bytes_in_memory(problem, layout.name), route)
    return Menu(0.0, options)


def _time_default_kernel(layers: Sequence[Site], shape: Shape, scheme: Scheme, stopwatch: Stopwatch) -> None:
    stopwatch.time_layers(layers, shape, parse("float"), None, FIRST_PLAN_SHARE)
    route = registry.choose_route(problem_of(shape, scheme, stopwatch.device))
    rows = rows_of_kernel(shape, grouped=registry.KERNELS[route[0][1]].grouped)
    stopwatch.time_layers(layers, shape, scheme, registry.KERNELS[registry.kernel_at(route, rows)], FIRST_PLAN_SHARE)


def _time_kernels(layers: Sequence[Site], shape: Shape, scheme: Scheme, stopwatch: Stopwatch) -> dict[str, float]:
    times: dict[str, float] = {}
    problem = problem_of(shape, scheme, stopwatch.device)
    # Under autocast a float32 layer is timed in 16 bits, but it can get only the kernels that take float32.
    own_dtype = all(layer.weight.dtype == problem.dtype for layer in layers)
    for kernel in registry.meant_for(problem):
        beaten = shape.rows <= FEW_ROWS and any(
            registry.KERNELS[name].layout == PANELS != kernel.layout for name in times
        )
        beaten |= own_dtype and any(name in times for name in kernel.beaten_by)
        if beaten or (kernel is REFERENCE and times):
            continue
        if (time := stopwatch.time_layers(layers, shape, scheme, kernel)) is not None:
            times[kernel.name] = time
    return times


def _options(
    site: Site,
    calls: Usage,
    scheme: Scheme,
    times: Mapping[Shape, Mapping[str, float]],
    failed: Container[str],
    *,
    as_stored: bool,
) -> dict[Kind, Option]:
    problems = site.problems(scheme, site.weight.device)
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
            if extra and extra.name not in winners.values():
                continue
            plainer = [each.microseconds for other, each in options.items() if other != kind]
            optional = extra and (extra.default_rows == 0 or extra.default_above)
            if optional and total > min(plainer, default=math.inf) * (1 - noise_of(site.weight.device)):
                continue  # its rounding buys nothing that can be measured
            if total < (options[kind].microseconds if kind in options else math.inf):
                counted = CANONICAL if as_stored else layout
                nbytes = sum(registry.bytes_in_memory(problem, counted.name) for problem in problems)
                exact_route = () if extra else registry.measured_route(exact, winners)
                charged = [kernel for kernel in able if kernel is extra or not kernel.default_above]
                options[kind] = Option(kind, registry.measured_route(charged, winners), total, nbytes, exact_route)
    return options


def _fastest(
    kernels: Sequence[Kernel], calls: Usage, times: Mapping[Shape, Mapping[str, float]]
) -> tuple[dict[int, str], float]:
    """Each row count's winner, and their time over all calls. It is infinite if a row count has none."""
    winners, total = {}, 0.0
    for shape, count in calls.items():
        timed = {kernel.name: times[shape][kernel.name] for kernel in kernels if kernel.name in times[shape]}
        if not timed:
            return {}, math.inf
        winner = min(timed, key=timed.__getitem__)
        winners[rows_of_kernel(shape, grouped=kernels[0].grouped)] = winner
        total += count * timed[winner]
    return winners, total
