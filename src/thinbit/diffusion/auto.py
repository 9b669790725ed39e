"""The scheme "auto": autoquant's search over recorded denoising steps, verified with the fast step attached."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from thinbit.autotune import arguments, explain, sensitivity
from thinbit.autotune.capture import Usage, capture, dtype_of
from thinbit.autotune.options import Menu, time_options
from thinbit.autotune.search import MIN_GAIN, Space
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.autotune.subject import Clock
from thinbit.autotune.verify import Verified, Verifier
from thinbit.diffusion.attach import Switches, attention_refusal, is_tuned
from thinbit.diffusion.drawing import STEPS, spread
from thinbit.diffusion.target import joined_sites
from thinbit.diffusion.trials import Denoiser, Entrant, Finish
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme
from thinbit.kernels.quantize.dispatch import encode
from thinbit.measure.batches import Batch, same_random_numbers
from thinbit.measure.cache import Shape
from thinbit.measure.device import name_of
from thinbit.measure.divergence import Relative
from thinbit.measure.modes import evaluating, uncompiled
from thinbit.measure.timing import microseconds
from thinbit.nn.plan import Plan, Result
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site, model_bytes
from thinbit.quantization.calibrate import Calibration

BUDGET = 0.05
SCHEMES = {"cpu": ("int8", "int8+int8"), "cuda": ("int8", "int8+int8", "fp8+fp8", "fp8+fp8:fast")}
"""Steps have thousands of rows, where only 8-bit products gain. int8 weights serve FLUX's modulation, with one row."""
FIT_STEPS, HELD_OUT_STEPS = 6, 16
PROMPT_ONLY = (".attn2.to_k", ".attn2.to_v")
OWN_CAST = (".to_out.0", ".to_add_out", ".linear")
"""Even in the fused step, what follows attention, and FLUX's modulation, needs a kernel to cast its input."""


@dataclass(frozen=True)
class Steps:
    fit: list[Batch]
    held_out: list[Batch]
    timed: list[Batch]
    """Of one image, in their order."""

    @classmethod
    def of(cls, images: Sequence[Sequence[Batch]]) -> "Steps":
        """Whole images are held out, the last among them. Of a single image, every other step is."""
        if len(images) == 1:
            fit, held_out = list(images[0][::2]), list(images[0][1::2])
        else:
            fit = [step for image in images[-2::-2] for step in image]
            held_out = [step for image in images[::-2] for step in image]
        return cls(spread(fit, FIT_STEPS), spread(held_out, HELD_OUT_STEPS), spread(images[0], STEPS))


class Search:
    """Chooses on construction, and leaves the transformer as it found it: float, and with its own forward."""

    def __init__(
        self,
        transformer: torch.nn.Module,
        sites: Sequence[Site],
        steps: Steps,
        switches: Switches,
        schemes: Sequence[Scheme],
        budget: float,
        clock: Clock,
    ) -> None:
        self.sites, self.steps, self.budget = sites, steps, budget
        self.fused = switches.fuse and is_tuned(transformer)
        for site in sites:
            if self.fused and site.reason is None and site.name.endswith(PROMPT_ONLY):
                site.reason = "runs once for each image, not at every step"
        tunable, device = arguments.open_sites(transformer, sites)
        self.subject = Denoiser(transformer, device, Relative(), clock)
        self.stopwatch, self.float_bytes = Stopwatch(device, clock), model_bytes(transformer)
        self.notes: list[str] = []
        self.bias = 1.0

        with evaluating(transformer), same_random_numbers(device):
            with uncompiled():
                space = self._price(tunable, schemes)
                entrants = self._entrants(space, switches)
            finishes = self.subject.race(entrants, steps.held_out or steps.fit, steps.timed)
        self.subject.rounding = Calibration()  # lets the weights go
        self.finishes = dict(zip(entrants, finishes, strict=True))
        self.baseline, self.winner = entrants[0], self._winner(entrants[0])

    @property
    def choices(self) -> dict[Site, Choice]:
        return self.winner.choices

    def plan(self) -> Plan:
        """Once `choices` are applied."""
        finish, metric = self.finishes[self.winner], self.subject.metric
        chosen = Verified(self.winner.assignment, finish.error)
        lost = not chosen.assignment and any(entrant.assignment for entrant in self.finishes)
        scale, rows = self.bias if math.isfinite(self.budget) else None, []
        for site in self.sites:
            options = self.offered.get(site)
            reason = explain.why_layer_is_float(site, self.usage, self.menus, self.menus, options, lost=lost)
            rows.append(explain.plan_row(site, self.menus.get(site), chosen, reason, scale, metric.power))
        result = Result(
            device=name_of(self.subject.device),
            metric=metric.name,
            budget=float(self.budget) if math.isfinite(self.budget) else None,
            error=finish.error if math.isfinite(finish.error) else None,
            seconds=finish.seconds,
            float_seconds=self.finishes[self.baseline].seconds,
            bytes=model_bytes(self.subject.model),
            float_bytes=self.float_bytes,
            kernels_timed=self.stopwatch.timed,
        )
        return Plan(tuple(rows), result, tuple(self.notes))

    def _price(self, sites: Sequence[Site], schemes: Sequence[Scheme]) -> Space:
        subject, steps = self.subject, self.steps
        arguments.check_batches(subject, steps.fit + steps.held_out, ())
        self.usage = capture(functools.partial(subject.run, steps.timed[0]), sites)
        self.menus = time_options(self.usage, schemes, self.stopwatch)
        if self.fused and subject.device.type == "cuda":
            _discount_casts(self.menus, self.usage, subject.device)
        siblings = joined_sites(sites) if self.fused else []
        self.offered = Space(self.menus, siblings, math.inf).options()
        if math.isinf(self.budget):
            for option in (option for options in self.offered.values() for option in options):
                option.error = 0.0
        elif self.offered:
            with _checkpointing(subject.model):
                sensitivity.price(subject, self.offered, steps.fit)
        cut_short = self.stopwatch.ran_out or subject.clock.left(sensitivity.TIME_SHARE) <= 0
        self.notes += explain.search_notes(self.stopwatch, cut_short=cut_short, unverified=not steps.held_out)
        return Space(self.menus, siblings, math.inf)

    def _entrants(self, space: Space, switches: Switches) -> list[Entrant]:
        """Float comes first. Each attention gets its own search, since 8 bits there use up part of the budget."""
        subject, held_out = self.subject, self.steps.held_out or self.steps.fit
        variants, eight_bit = [switches], replace(switches, attention="8bit")
        if switches.attention == "auto" and attention_refusal(subject.model, eight_bit) is None:
            variants.append(eight_bit)
        entrants, limit = [], self.budget
        for variant in variants:
            subject.switches = variant
            floor = subject.error({}, held_out)
            if variant is switches or floor.upper <= limit:
                entrants.append(Entrant({}, variant))
            if floor.upper > limit:
                self._too_tight(variant, floor.upper, asked=variant is switches)
                continue
            verifier = Verifier(subject, space, limit, held_out, own_workload=False)
            mixed = verifier.mixed()
            found = filter(None, (mixed, verifier.uniform(mixed)))
            entrants += [Entrant(plan.assignment, variant) for plan in found if space.worthwhile(plan.assignment)]
            if variant is switches:
                self.bias = verifier.bias
        return entrants

    def _too_tight(self, switches: Switches, error: float, *, asked: bool) -> None:
        if switches.attention != "8bit":
            self.notes.append(f"Rounding in the float step alone gives an error of up to {error:.3g}, over the budget.")
        elif asked:
            raise ThinbitError(
                f"attention: '8bit' alone gives an error of up to {error:.3g}, over the budget of {self.budget:g}. "
                "Raise the budget, or leave attention at 'auto'."
            )
        else:
            self.notes.append(f"8-bit attention was left out: alone it gives an error of up to {error:.3g}.")

    def _winner(self, baseline: Entrant) -> Entrant:
        finishes: Mapping[Entrant, Finish] = self.finishes
        inside = [entrant for entrant in finishes if entrant is not baseline and finishes[entrant].error <= self.budget]
        best = min(inside, key=lambda entrant: finishes[entrant].seconds, default=None)
        if best is None:
            self.notes.append("Kept float: no faster plan was found inside the budget.")
            return baseline
        speed = finishes[baseline].seconds / finishes[best].seconds
        if speed * (1 - MIN_GAIN) < 1:
            self.notes.append(
                f"Kept float: the best plan inside the budget is not faster ({speed:.2f}x float's speed)."
            )
            return baseline
        if best.switches.attention != "8bit" and any(entrant.switches.attention == "8bit" for entrant in inside):
            self.notes.append("8-bit attention was left out: inside the budget, the step is faster without it.")
        return best


def _discount_casts(menus: Mapping[Site, Menu], usage: Mapping[Site, Usage], device: torch.device) -> None:
    """A layer's own time includes casting its input, which the fused step does in the kernel that makes the input."""

    @functools.cache
    def cast_time(shape: Shape, format: str) -> float:
        x = torch.ones(shape.rows, shape.in_features, dtype=dtype_of(shape), device=device)
        return microseconds([functools.partial(encode, x, format)], device)

    for site, menu in menus.items():
        for kind, option in menu.options.items():
            if str(kind.scheme.activations) in ("fp8", "int8") and not site.name.endswith(OWN_CAST):
                casts = sum(n * cast_time(shape, str(kind.scheme.activations)) for shape, n in usage[site].items())
                option.microseconds -= min(casts, option.microseconds / 2)


@contextmanager
def _checkpointing(transformer: Any) -> Iterator[None]:
    """The backward pass then holds one block's activations at a time. All of FLUX's would not fit on a GPU."""
    if not transformer._supports_gradient_checkpointing or transformer.is_gradient_checkpointing:
        yield
        return
    transformer.enable_gradient_checkpointing()
    try:
        yield
    finally:
        transformer.disable_gradient_checkpointing()
