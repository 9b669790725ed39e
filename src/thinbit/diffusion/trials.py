"""Whole plans on trial with the fused step attached: their error, and the time of a step."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from thinbit.autotune.search import Assignment, choices_of
from thinbit.autotune.subject import Subject
from thinbit.compat.diffusers import supports_checkpointing
from thinbit.diffusion.attach import Switches, attach, attention_timings, detach
from thinbit.measure.batches import Batch, same_random_numbers
from thinbit.measure.divergence import Estimate
from thinbit.measure.modes import evaluating
from thinbit.measure.timing import interleave, seconds
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.progress import bar

ROUNDS = 2
REPEATS = 3


@dataclass(frozen=True, eq=False)
class Trial:
    assignment: Assignment
    switches: Switches


@dataclass(frozen=True)
class Outcome:
    error: float
    seconds: float
    """Of one step."""


class Denoiser(Subject):
    """Its references come from the model's own forward, so an error includes what the fused step itself rounds."""

    switches: Switches | None = None
    """What `error` attaches. None keeps the model's own forward."""
    attention_backends: frozenset[str] = frozenset()
    """Those that the last `error` with switches ran on."""

    @property
    def compares_whole_output(self) -> bool:
        return True

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """With gradient checkpointing, since all of FLUX's activations would not fit on a GPU."""
        model: Any = self.model
        with ExitStack() as undo:
            if supports_checkpointing(model) and not model.is_gradient_checkpointing:
                model.enable_gradient_checkpointing()
                undo.callback(model.disable_gradient_checkpointing)
            yield

    def error(self, choices: Mapping[Site, Choice], batches: Sequence[Batch]) -> Estimate:
        if self.switches is None:
            return super().error(choices, batches)
        references = [self.reference(batch) for batch in batches]
        # Compiling changes the time and not the arithmetic, and the search tries many plans.
        with self._running(choices, replace(self.switches, compile=False)):
            estimate = self._against(references, batches)
            self.attention_backends = frozenset(each["backend"] for each in attention_timings(self.model))
        return estimate

    def benchmark(
        self, trials: Sequence[Trial], batches: Sequence[Batch], image: Sequence[Batch]
    ) -> dict[Trial, Outcome]:
        """Each as the user would get it: its error on `batches`, and its time over the steps of `image`."""
        errors: dict[Trial, float] = {}

        def sample(trial: Trial) -> float:
            with self._running(choices_of(trial.assignment), trial.switches):
                if trial not in errors:
                    errors[trial] = self._against(references, batches).value
                time = step_seconds(self.model, image)
            advance()
            return time

        with evaluating(self.model), same_random_numbers(self.device):
            references = [self.reference(batch) for batch in batches]
            with bar("Timing whole steps", ROUNDS * len(trials)) as advance:
                times = interleave({trial: partial(sample, trial) for trial in trials}, rounds=ROUNDS)
        return {trial: Outcome(errors[trial], statistics.mean(times[trial])) for trial in trials}

    @contextmanager
    def _running(self, choices: Mapping[Site, Choice], switches: Switches) -> Iterator[None]:
        with self.trial(choices)():
            try:
                attach(self.model, switches)
                yield
            finally:
                detach(self.model)

    def _against(self, references: Sequence[object], batches: Sequence[Batch]) -> Estimate:
        samples = [
            self.metric.samples(reference, self.metric.select(self.run(batch)), None)
            for reference, batch in zip(references, batches, strict=True)
        ]
        return self.metric.estimate(samples)


def step_seconds(transformer: nn.Module, image: Sequence[Batch]) -> float:
    """The mean over an image's steps, by the wall clock: the median of `REPEATS` images, after one that warms up."""

    def run() -> None:
        for step in image:  # not `Batch.run`, whose copies would make every step's prompt a new one
            transformer(*step.args, **step.kwargs)

    device = next(transformer.parameters()).device
    run()
    return statistics.median(seconds(run, device) for _ in range(REPEATS)) / len(image)
