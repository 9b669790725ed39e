"""Stage 3: what each option would cost in error at the model's output.

To first order, a layer whose output changes by d moves the error by (g . d) ** 2, where g is the gradient of a
random projection of the model's output. So one backward pass per batch covers every layer and every option.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.autotune.expert_calls import in_order
from thinbit.autotune.options import Option
from thinbit.autotune.subject import KEEP_BYTES, Subject
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Spec
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Probe
from thinbit.measure.gradients import Taps, differentiating
from thinbit.nn import ops
from thinbit.nn.convert import trial
from thinbit.nn.pointwise import features_last
from thinbit.nn.sites import Site, is_linear
from thinbit.progress import bar
from thinbit.quantization.blocks import first_input

TIME_SHARE = 0.65
"""Of the time limit."""
PROBE_BATCHES = 2


@dataclass(frozen=True)
class Estimates:
    errors: dict[Option, float]
    """Of every option that there was time for, in the power of the metric in which errors add up."""
    unseen: set[Site]
    """No compared output depends on these. They seem free, but may feed an output that is not compared."""


def estimate(subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch]) -> Estimates:
    called: set[Site] = set()
    try:
        found = _by_gradient(subject, options, batches, called) if any(options.values()) else {}
    except torch.AcceleratorError:  # the device is lost, and probing would only hide where
        raise
    except (RuntimeError, ThinbitError):  # an operator has no backward, the output has no tensor, or memory ran out
        found = {}
    probed = {site: options[site] for site in options if site in called and site not in found}
    errors = {option: error for own in found.values() for option, error in own.items()}
    errors |= _by_probing(subject, probed, batches)
    unseen = {site for site in probed if all(errors.get(option) == 0 for option in probed[site])}
    return Estimates(errors, set() if subject.compares_whole_output else unseen)


def _by_gradient(
    subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch], called: set[Site]
) -> dict[Site, dict[Option, float]]:
    """Adds the sites that the batches call to `called`, even if it fails later."""
    totals: dict[Option, Tensor | float] = defaultdict(float)
    reached: set[Site] = set()
    packed = _Packed(subject)
    taps = Taps(subject.device)

    def accumulate(site: Site, module: nn.Module, x: Tensor, y: Tensor, grad: Tensor) -> None:
        reached.add(site)
        x, y, grad = (features_last(module, each) for each in (x, y, grad))
        folds = subject.calibration.folds
        columns, rows = folds.columns(site), folds.rows(site)
        bias = getattr(module, "bias", None)
        x = x if columns is None else (x / columns).to(y.dtype)
        exact, slope = y.float(), grad.float()
        bias = bias if rows is None or bias is None else bias / rows
        for option in options[site]:
            parts, key = packed.get(site, option)
            if is_linear(module) or site.kernel_size:
                changed = ops.linear(x.to(y.dtype), parts, bias, key)
            else:
                changed = ops.dequantize(parts, x, key, y.dtype)
            changed = changed.float() if rows is None else changed * rows
            totals[option] += _squared_effect(changed.sub_(exact).mul_(slope).sum(-1))

    def accumulate_experts(site: Site, routing: Sequence[Tensor], x: Tensor, y: Tensor, grad: Tensor) -> None:
        reached.add(site)
        for option in options[site]:
            with trial({site: subject.store(site, option.worst_choice)}):
                changed = site.owner.forward(x, *routing).float()
            totals[option] += _squared_effect((changed - y).mul_(grad).sum(-1))

    def tap(site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor:
        called.add(site)
        if not torch.is_grad_enabled() or not y.numel():
            return y
        # The model may go on to change its input in place, as a residual stream does.
        given = in_order(module, args, kwargs) if site.stacks else [first_input(args, kwargs)]
        x, *routing = (each.detach().clone() if isinstance(each, Tensor) else each for each in given)
        receive = partial(accumulate_experts, site, routing) if site.stacks else partial(accumulate, site, module)
        return taps.tap(y, receive, x, y.detach())

    def probe(batch: Batch) -> Probe:
        return subject.metric.probe(subject.run(batch), batch.mask, taps.generator)

    weight = 0.0
    with ExitStack() as stack, bar("Measuring sensitivity", len(batches)) as advance:
        stack.enter_context(subject.differentiating())
        stack.enter_context(differentiating(subject.model))
        for site in options:
            for module in site.modules:
                stack.enter_context(module.register_forward_hook(partial(tap, site), with_kwargs=True, prepend=True))
        for batch in batches:
            if weight and subject.clock.left(TIME_SHARE) <= 0:
                break
            weight += taps.backward(partial(probe, batch))
            advance()
    found = {}
    for site in reached:
        errors = {option: float(totals[option]) / weight if weight else 0.0 for option in options[site]}
        if torch.tensor(list(errors.values())).isfinite().all():  # float16 gradients can overflow
            found[site] = errors
    return found


def _squared_effect(effects: Tensor) -> Tensor:
    """Averages two estimates from each row's first-order effect.

    Squaring each sample's sum has no bias, but much noise when samples are few. Squaring each row has little
    noise, but misses that the errors of a sample's tokens push the same way.
    """
    by_sample = effects.flatten(1).sum(1) if effects.dim() > 1 else effects
    return (by_sample.square().sum() + effects.square().sum()) / 2


def _by_probing(
    subject: Subject, options: Mapping[Site, Sequence[Option]], batches: Sequence[Batch]
) -> dict[Option, float]:
    """Where no gradient arrives: quantizes one layer at a time and runs the model."""
    errors: dict[Option, float] = {}
    if not options:
        return errors
    with bar("Probing layers without gradients", len(options)) as advance:
        for site in sorted(options, key=lambda site: -site.nbytes):
            if subject.clock.left(TIME_SHARE) <= 0:
                break
            for option in options[site]:
                error = subject.error({site: option.worst_choice}, batches[:PROBE_BATCHES]).value
                errors[option] = error**subject.metric.power
            advance()
    return errors


class _Packed:
    """The options' weights in their kernels' layouts. As many as fit are kept for the next batch."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._bytes = subject, 0
        self._options: dict[tuple[Site, Option], tuple[list[Tensor], str]] = {}
        self._parts: dict[tuple[Site, Spec, str], list[Tensor]] = {}
        """Options that differ only in their activations or kernels share these."""

    def get(self, site: Site, option: Option) -> tuple[list[Tensor], str]:
        if found := self._options.get((site, option)):
            return found
        (stored,) = self._subject.store(site, option.worst_choice)
        key, header = stored.shared.key, ops.header_of(stored.shared.key)
        parts: list[Tensor] = list(stored.parameters.values())
        name, size = (site, header.scheme.weights, header.layout), sum(part.nbytes for part in parts)
        if name not in self._parts and self._bytes + size <= KEEP_BYTES:
            self._parts[name], self._bytes = parts, self._bytes + size
        if name in self._parts:
            self._options[site, option] = self._parts[name], key
        return parts, key
