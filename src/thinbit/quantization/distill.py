"""Distillation, as in mlx-lm's DWQ: the codes stay, and the rest is trained on the error from the float model.

That rest is norms' weights, biases, and each group's scale where the format stores it finely enough.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.compat.tensors import tree_map_only
from thinbit.formats import scales
from thinbit.formats.encoded import Encoded
from thinbit.formats.packing import pad_to
from thinbit.formats.schemes import BLOCK, FLOAT_SCALES, Spec
from thinbit.formats.stacked import Stacked
from thinbit.measure.batches import Batch, hold_out, same_random_numbers
from thinbit.measure.divergence import Metric
from thinbit.measure.gradients import differentiating
from thinbit.measure.modes import layer_by_layer, measuring
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.progress import bar
from thinbit.quantization.calibrate import Calibration, Distilled
from thinbit.quantization.fisher import NoGradient, backward_passes

SCALE_RATE, FLOAT_RATE = 1e-3, 1.5e-3
"""Adam's peak learning rates at four bits, as shares of each value. Each further bit halves them."""
BETAS = (0.9, 0.99)
WARMUP = 0.05
HELD_OUT = 16
"""One batch in this many is not trained on, and decides whether the result is kept."""
ONE_BATCH = "Nothing was distilled: that takes two calibration batches or more."
NO_TIME = "Nothing was distilled, since time ran out."


class _Weight:
    """A dequantized weight, times a trainable factor for each of its scales."""

    def __init__(self, site: Site, encoded: Encoded, *, trained: bool) -> None:
        self.site, self.encoded = site, encoded
        self.values = encoded.decode(site.weight.dtype)
        self.change: Tensor | None = None
        if trained and encoded.spec.format.scale in FLOAT_SCALES:
            self.change = torch.zeros_like(encoded.parts["scales"], dtype=torch.float32, requires_grad=True)

    def current(self) -> Tensor:
        """As its module stores it."""
        values, spec = self.values, self.encoded.spec
        if self.change is not None:
            (rows, columns), factors = values.shape[-2:], 1 + self.change
            if spec.cover == "block":
                factors = factors.repeat_interleave(BLOCK, -2)[..., :rows, :]
            group = spec.group or columns
            groups = pad_to(values.flatten(0, -2), group).view(*values.shape[:-1], -1, group)
            values = (groups * factors[..., None]).to(values.dtype).flatten(-2)[..., :columns].contiguous()
        return self.site.as_stored(values)

    def settle(self) -> None:
        """Stores the trained scales."""
        if self.change is None:
            return
        factors = 1 + self.change.detach()
        if isinstance(stack := self.encoded, Stacked):
            self.encoded = Stacked.of(len(factors), (_rescaled(stack[i], each) for i, each in enumerate(factors)))
        else:
            self.encoded = _rescaled(self.encoded, factors)
        self.values, self.change = self.encoded.decode(self.values.dtype), None


class _Vector:
    """A norm's weight or a bias, plus a trainable change in units of its own size."""

    def __init__(self, values: Tensor, *, is_bias: bool) -> None:
        self.values = values.detach()
        self.unit = self.values.float().square().mean().sqrt() if is_bias else self.values.float().abs()
        self.change = torch.zeros_like(values, dtype=torch.float32, requires_grad=True)

    def current(self) -> Tensor:
        return (self.values + self.change * self.unit).to(self.values.dtype)


@dataclass
class _Student:
    """The quantized model, run by the float one's own modules."""

    model: nn.Module
    weights: list[_Weight]
    folded: dict[nn.Parameter, Tensor]
    vectors: dict[nn.Parameter, _Vector]

    def floats(self) -> dict[nn.Parameter, Tensor]:
        return self.folded | {parameter: vector.current() for parameter, vector in self.vectors.items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """A weight is computed just before its layer runs, so that its gradient is freed just after the layer's."""
        floats = self.floats()
        with ExitStack() as stack:
            for own in map(own_parameters, self.model.modules()):
                if changed := {name: floats[old] for name, old in own.items() if old is not None and old in floats}:
                    stack.callback(own.update, dict(own))
                    own.update(cast(Any, changed))
            for weight in self.weights:
                for module in weight.site.modules:
                    stack.callback(own_parameters(module).update, dict(own_parameters(module)))
                    stack.enter_context(module.register_forward_pre_hook(partial(_substitute, weight)))
            yield


def distill(
    model: nn.Module,
    calibration: Calibration,
    choices: Mapping[Site, Choice],
    batches: Sequence[Batch],
    metric: Metric,
    changeable: Container[nn.Module],
    seconds: Callable[[], float] = lambda: math.inf,
) -> Calibration:
    """The calibration for these choices, with a note on what was done. The model is only read.

    Float parameters are trained in the `changeable` modules. `seconds` tells how many are left.
    """
    specs = {each: scheme.weights for site, (scheme, _) in choices.items() for each in site.weights}
    if not calibration.reached(choices) or not any(spec.format.element for spec in specs.values()):
        return calibration
    device = next(iter(choices)).weight.device

    def noted(note: str, distilled: Distilled | None = None) -> Calibration:
        return replace(calibration, notes=[*calibration.notes, note], distilled=distilled)

    def run(batch: Batch) -> Any:
        with same_random_numbers(device):
            return batch.run(model)

    with measuring(model, device), layer_by_layer(), differentiating(model):
        fit, held_out = _split(batches, model)
        if not held_out or seconds() <= 0:
            return noted(NO_TIME if held_out else ONE_BATCH)
        student = _student(model, calibration, choices, changeable)
        if not (optimizer := _optimizer(student)):
            return noted("Nothing was distilled: the scales are too coarse to train, and no norm or bias may change.")
        try:
            with backward_passes():
                before = _error(student, run, held_out, metric)
                _train(student, optimizer, run, fit, metric, seconds)
                del optimizer
                for weight in student.weights:
                    weight.settle()
                after = _error(student, run, held_out, metric)
        except NoGradient as why:
            return noted(f"Nothing was distilled, since the backward pass failed: {why}")
        change = f"the {metric.name} on batches that it did not train on from {before:.3g} to {after:.3g}"
        if not after < before:
            return noted(f"Distillation was dropped, since it took {change}.")
        weights = {weight.site: weight.encoded for weight in student.weights}
        return noted(f"Distillation took {change}.", Distilled(weights, student.floats()))


def _split(batches: Sequence[Batch], model: nn.Module) -> tuple[list[Batch], list[Batch]]:
    if len(batches) == 1:
        return hold_out(batches, model)
    held_out = list(batches[1::HELD_OUT])
    return [batch for batch in batches if batch not in held_out], held_out


def _student(
    model: nn.Module, calibration: Calibration, choices: Mapping[Site, Choice], changeable: Container[nn.Module]
) -> _Student:
    weights = [
        _Weight(each, calibration.weight(each, scheme.weights), trained=calibration.reached([site]))
        for site, (scheme, _) in choices.items()
        for each in site.weights
    ]
    folded = dict(calibration.folds.float_changes(choices))
    vectors = {
        parameter: _Vector(folded.get(parameter, parameter), is_bias=name == "bias")
        for module in model.modules()
        for name, parameter in own_parameters(module).items()
        if module in changeable and name in ("weight", "bias") and parameter is not None and parameter.dim() == 1
    }
    return _Student(model, weights, folded, vectors)


def _optimizer(student: _Student) -> torch.optim.Optimizer | None:
    """The learning rates follow the size of the error that there is to correct."""
    by_step: dict[float, list[Tensor]] = {}
    for weight in student.weights:
        if weight.change is not None:
            by_step.setdefault(_step_of(weight.encoded.spec), []).append(weight.change)
    groups = [{"params": changes, "peak": SCALE_RATE * step} for step, changes in by_step.items()]
    if student.vectors:
        step = _rms(_step_of(weight.encoded.spec) for weight in student.weights)
        groups.append({"params": [vector.change for vector in student.vectors.values()], "peak": FLOAT_RATE * step})
    return torch.optim.Adam(groups, betas=BETAS, eps=1e-12) if groups else None


def _train(
    student: _Student,
    optimizer: torch.optim.Optimizer,
    run: Callable[[Batch], Any],
    batches: Sequence[Batch],
    metric: Metric,
    seconds: Callable[[], float],
) -> None:
    """One epoch. The rate rises and then falls to zero, by the steps or by the clock, whichever is further along."""
    shuffling, allowed = torch.Generator().manual_seed(0), seconds()
    order = torch.randperm(len(batches), generator=shuffling, device="cpu").tolist()
    changes = [change for group in optimizer.param_groups for change in group["params"]]
    with bar("Distilling", len(order)) as advance:
        for step, index in enumerate(order):
            progress = max((step + 0.5) / len(order), 1 - seconds() / allowed if 0 < allowed < math.inf else 0.0)
            if progress >= 1 or seconds() <= 0:
                break
            batch = batches[index]
            reference = _reference(run, batch, metric)
            with torch.enable_grad(), student.in_place():
                outputs, slopes = metric.gradient(reference, run(batch), batch.mask)
                del reference
                if live := [i for i, output in enumerate(outputs) if output.requires_grad]:
                    torch.autograd.backward([outputs[i] for i in live], [slopes[i] for i in live], inputs=changes)
                del outputs, slopes
            gradients = [change.grad for change in changes if change.grad is not None]
            if nn.utils.get_total_norm(gradients).isfinite():  # float16 gradients can overflow
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * min(progress / WARMUP, (1 - progress) / (1 - WARMUP))
                optimizer.step()
            optimizer.zero_grad()
            advance()


def _error(student: _Student, run: Callable[[Batch], Any], batches: Sequence[Batch], metric: Metric) -> float:
    samples = []
    for batch in batches:
        reference = _reference(run, batch, metric)
        with student.in_place():
            samples.append(metric.samples(reference, metric.select(run(batch)), batch.mask))
    return metric.estimate(samples).value


def _reference(run: Callable[[Batch], Any], batch: Batch, metric: Metric) -> Any:
    """Copied, since a model may return a buffer that its next call overwrites."""
    return tree_map_only(Tensor, Tensor.clone, metric.select(run(batch)))


def _substitute(weight: _Weight, module: nn.Module, args: object) -> None:
    own_parameters(module)[weight.site.attribute] = cast(Any, weight.current())


def _rescaled(weight: Encoded, factors: Tensor) -> Encoded:
    spec, parts = weight.spec, weight.parts
    scale = scales.storable(scales.read(parts, spec)[0] * factors, parts, spec)
    return replace(weight, parts=scales.write(scale, None, parts, spec))


def _step_of(spec: Spec) -> float:
    """About how coarse the format is, beside four bits."""
    element = spec.format.element
    if element is None or spec.sparse:
        return 1.0
    return 2.0 ** (4 - (element.bits if element.is_integer else element.mantissa_bits + 3))


def _rms(values: Iterable[float]) -> float:
    squares = [value**2 for value in values]
    return math.sqrt(sum(squares) / len(squares))
