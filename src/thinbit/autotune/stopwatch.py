"""The time of one kernel at one shape, through a real layer, measured once and kept on disk."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor, nn

from thinbit.autotune.capture import FusedStep, dtype_of, problem_of, rows_of_kernel
from thinbit.autotune.experts_bench import ExpertsBench
from thinbit.autotune.subject import Clock
from thinbit.compat.modules import with_cloned_parameters
from thinbit.errors import first_line
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme, Spec
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.cpu.panels import PANELS
from thinbit.kernels.gemm.kernel import CANONICAL, Kernel, Problem
from thinbit.kernels.gemm.reference import REFERENCE
from thinbit.kernels.jit import host
from thinbit.kernels.jit.targets import architecture_of
from thinbit.measure import device as devices
from thinbit.measure.cache import Cache, Entry, Shape, Timing
from thinbit.measure.timing import Call, Yardstick, copies_for_cold_cache, microseconds
from thinbit.nn.convert import convert
from thinbit.nn.layers import Stored
from thinbit.nn.sites import Site, model_bytes

FLOAT_KERNEL = "torch"
TIME_SHARE = 0.35
COMPILING_SHARE = 0.25
"""Both are shares of the time limit."""
CHECKED_ROWS = 64
TOLERANCE = 0.03
"""Of the outputs' mean size, plus as much of each output. Several times what bfloat16 rounding can explain."""


def environment(device: torch.device) -> dict[str, str]:
    """What must be the same for a cached timing to apply."""
    result = devices.facts(device) | {"kernels": registry.source_digest()}
    if device.type == "cpu":
        result["own instructions"] = isa.name if (isa := host.isa()) and not host.missing_tool() else "none"
    return result


class Stopwatch:
    def __init__(self, device: torch.device, clock: Clock, fused_step: FusedStep | None = None) -> None:
        self.device, self.clock, self.fused_step = device, clock, fused_step
        self.cache = Cache(environment(device))
        self.timed = 0
        self.ran_out = False
        self.failures: dict[str, str] = {}
        """The first exception of each kernel that raised one."""
        self._known: dict[tuple[Shape, str, str], Timing] = {}
        self._bench: LinearBench | ExpertsBench | None = None

    def compile_ahead(self, shapes: Iterable[Shape], schemes: Sequence[Scheme]) -> None:
        """One by one, compiling the candidates would take longer than timing them."""
        sources, binds = [], {}
        for shape, scheme in itertools.product(shapes, schemes):
            problem = problem_of(shape, scheme, self.device)
            epilogue = self.fused_step.epilogue_of(shape) if self.fused_step else None
            epilogue = epilogue if epilogue and epilogue.by_fragment else None  # otherwise it is the plain GEMM
            for kernel in registry.meant_for(problem):
                compiles = kernel.source or kernel.layout == PANELS
                if not compiles or kernel.refusal(problem) or self.cache.find(shape, str(scheme), kernel.name):
                    continue
                if not kernel.source:
                    binds[scheme, kernel.name] = functools.partial(kernel.bind, problem)
                    continue
                rows = rows_of_kernel(shape, grouped=kernel.grouped)
                with contextlib.suppress(Exception):  # timing it will report that
                    sources += [kernel.source(problem, rows, each) for each in {None, epilogue}]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for bind in binds.values() if self.clock.left(COMPILING_SHARE) > 0 else ():
                pool.submit(bind)
        if texts := [source.text for source in sources if source]:
            from thinbit.kernels.jit.compiler import compile_ahead

            compile_ahead(texts, architecture_of(self.device), lambda: self.clock.left(COMPILING_SHARE) > 0)

    def time_layers(
        self, layers: Sequence[Site], shape: Shape, scheme: Scheme, kernel: Kernel | None, share: float = TIME_SHARE
    ) -> float | None:
        """Microseconds for one call at `shape`, which all of `layers` have. Every layer timing goes through here.

        Float has no `kernel`. The result is None if the kernel cannot run this, or this `share` of the time is up.
        """
        key = (shape, str(scheme), kernel.name if kernel else FLOAT_KERNEL)
        if key not in self._known:
            found = self.cache.find(*key)
            left = self.clock.left(share)
            if found is None and left > 0:
                found = self.cache.fill(*key, lambda: self._measure(layers, shape, scheme, kernel), left)
            if found is None:
                self.ran_out = True
                return None
            self._known[key] = found
        return self._known[key].microseconds

    def entries(self) -> list[Entry]:
        """Every candidate that this run asked about, measured now or earlier."""
        shapes = sorted({shape for shape, _, _ in self._known})
        return [Entry(self.cache.environment, s, [t for key, t in self._known.items() if key[0] == s]) for s in shapes]

    def notes(self) -> list[str]:
        notes = [f"The kernel {name} failed and was left out ({failure})." for name, failure in self.failures.items()]
        if self.cache.write_error:
            notes.append(f"Timings could not be kept in {self.cache.folder} ({self.cache.write_error}).")
        return notes

    def _measure(self, layers: Sequence[Site], shape: Shape, scheme: Scheme, kernel: Kernel | None) -> Timing:
        if self._bench is None or not self._bench.fits(shape):
            step = self.fused_step
            self._bench = ExpertsBench(shape, layers[0]) if shape.experts else LinearBench(shape, self.device, step)
        timing = Timing(str(scheme), kernel.name if kernel else FLOAT_KERNEL)
        problem = problem_of(shape, scheme, self.device)
        try:
            if kernel and (refusal := _refusal(kernel, layers[0], shape, problem)):
                return replace(timing, refusal=refusal)
            bench = self._bench
            if kernel:
                time = bench.time_kernel(shape, problem, kernel, self._yardstick(bench, shape))
            else:
                time = bench.time_float(shape)
        except Exception as error:  # one broken kernel must not end the search
            failure = f"{type(error).__name__}: {first_line(error)}"
            self.failures.setdefault(timing.kernel, failure)
            return replace(timing, refusal=failure, retry=True)
        self.timed += 1
        return replace(timing, microseconds=time)

    def _yardstick(self, bench: "LinearBench | ExpertsBench", shape: Shape) -> Yardstick | None:
        """On a CPU, kernels are timed in turns with the float layer, and relative to its time."""
        known = self._known.get((shape, "float", FLOAT_KERNEL))
        if self.device.type != "cpu" or not known or not known.microseconds:
            return None
        return Yardstick(bench.float_calls(shape), known.microseconds)


def _refusal(kernel: Kernel, layer: Site, shape: Shape, problem: Problem) -> str | None:
    if kernel.timed_rows is not None and shape.rows > kernel.timed_rows:
        return f"not meant for more than {kernel.timed_rows} rows"
    refusal = kernel.refusal(problem)
    if not refusal and shape.experts:
        outputs, inputs = layer.stacks[-1].shape[1:]
        return kernel.refusal(replace(problem, shape=(outputs, inputs)))
    if not refusal and shape.implementation:
        fusing = registry.fusing_kernel(problem, ((None, kernel.name),), shape.rows)
        if fusing and (fusing.name != kernel.name or kernel.default_rows == 0):
            return "the fused step does not run it"
    return refusal


class LinearBench:
    """Random data of one weight shape. Timing does not depend on the user's values, so the cache serves any model."""

    def __init__(self, shape: Shape, device: torch.device, fused_step: FusedStep | None) -> None:
        self.shape, self.device, self.fused_step = shape, device, fused_step
        self.generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
        self._encoded: dict[Spec, Encoded] = {}
        self._floats: dict[Shape, list[Call]] = {}

    def fits(self, shape: Shape) -> bool:
        return all(
            getattr(shape, name) == getattr(self.shape, name)
            for name in ("in_features", "out_features", "dtype", "experts")
        )

    @functools.cached_property
    def weight(self) -> Tensor:
        return self._random(self.shape.out_features, self.shape.in_features).mul_(self.shape.in_features**-0.5)

    def time_float(self, shape: Shape) -> float:
        return microseconds(self.float_calls(shape), self.device)

    def time_kernel(self, shape: Shape, problem: Problem, kernel: Kernel, beside: Yardstick | None) -> float:
        spec = problem.scheme.weights
        if spec not in self._encoded:
            self._encoded[spec] = encode_weight(self.weight, spec)
        encoded = self._encoded[spec]
        layer = self._layer(shape, self.weight)
        convert(layer, Stored.of(encoded, problem.scheme, problem.dtype, ((None, kernel.name),)), problem.dtype)
        x = self._random(shape.rows, shape.in_features)

        # The last rows of the weight are enough to catch a broken operator, and its edge tiles are among them.
        last = slice(-CHECKED_ROWS, None)
        tail = encoded.take(last)
        scheme = Scheme(tail.spec) if kernel.float_activations else Scheme(tail.spec, problem.scheme.activations)
        reference = REFERENCE.bind(Problem(scheme, (tail.shape[0], tail.shape[1]), problem.dtype, problem.device))
        expected = reference(x, CANONICAL.pack(tail), layer.bias[last] if shape.bias else None).float()
        allowed = TOLERANCE * (expected.abs() + max(float(expected.abs().mean()), 1.0))
        if not ((layer(x)[:, last].float() - expected).abs() <= allowed).all():
            raise ArithmeticError("its result differs from the reference kernel's")
        return microseconds(self._calls(shape, layer, x), self.device, beside=beside)

    def float_calls(self, shape: Shape) -> list[Call]:
        if shape not in self._floats:
            self._floats.clear()
            layer = self._layer(shape, self.weight.t().contiguous().t() if shape.transposed else self.weight)
            self._floats[shape] = self._calls(shape, layer, self._random(shape.rows, shape.in_features))
        return self._floats[shape]

    def _layer(self, shape: Shape, weight: Tensor) -> nn.Linear:
        return float_layer(weight, self._random(shape.out_features) if shape.bias else None)

    def _calls(self, shape: Shape, layer: nn.Linear, x: Tensor) -> list[Call]:
        layers = cold_copies(layer, self.device)
        if self.fused_step and (epilogue := self.fused_step.epilogue_of(shape)):
            return [self.fused_step.bind(epilogue, each, x) for each in layers]
        x = x[None]  # most models pass (batch, tokens, features), and reshaping has its cost
        return [functools.partial(each, x) for each in layers]

    def _random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self.generator, device=self.generator.device, dtype=dtype_of(self.shape))
        return values.to(self.device)


def float_layer(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer


def cold_copies(layer: nn.Linear, device: torch.device) -> list[nn.Linear]:
    count = copies_for_cold_cache(model_bytes(layer), device)
    return [layer, *(with_cloned_parameters(layer) for _ in range(count - 1))]
