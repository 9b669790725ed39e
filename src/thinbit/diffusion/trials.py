"""Whole plans on trial with the fast step attached: their error, and the time of a step."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from thinbit.autotune.search import Assignment
from thinbit.autotune.subject import Subject
from thinbit.diffusion.attach import Switches, attach, detach, is_tuned
from thinbit.measure.batches import Batch
from thinbit.measure.divergence import Estimate
from thinbit.measure.timing import seconds
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.progress import bar

ROUNDS = 2
REPEATS = 3


@dataclass(frozen=True, eq=False)
class Entrant:
    assignment: Assignment
    switches: Switches

    @property
    def choices(self) -> dict[Site, Choice]:
        return {site: option.choice for site, option in self.assignment.items()}


@dataclass(frozen=True)
class Finish:
    error: float
    seconds: float
    """Of one step."""


class Denoiser(Subject):
    """Its references come from the model's own forward, so an error includes what the fast step itself rounds."""

    switches: Switches | None = None
    """What `error` attaches. None keeps the model's own forward."""

    def error(self, choices: Mapping[Site, Choice], batches: Sequence[Batch]) -> Estimate:
        if self.switches is None:
            return super().error(choices, batches)
        references = [self.reference(batch) for batch in batches]
        # Compiling changes the time and not the arithmetic, and the search tries many plans.
        with self._running(choices, replace(self.switches, compile=False)):
            return self._against(references, batches)

    def race(self, entrants: Sequence[Entrant], batches: Sequence[Batch], image: Sequence[Batch]) -> list[Finish]:
        """Each as the user would get it: its error on `batches`, and its time over the steps of `image`.

        Every other round runs backwards, so that a GPU that slows as it warms favours nobody.
        """
        references = [self.reference(batch) for batch in batches]
        errors: dict[Entrant, float] = {}
        times: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
        with bar("Timing whole steps", ROUNDS * len(entrants)) as advance:
            for turn in range(ROUNDS):
                for entrant in reversed(entrants) if turn % 2 else entrants:
                    with self._running(entrant.choices, entrant.switches):
                        if entrant not in errors:
                            errors[entrant] = self._against(references, batches).value
                        times[entrant].append(step_seconds(self.model, image))
                    advance()
        return [Finish(errors[entrant], statistics.mean(times[entrant])) for entrant in entrants]

    @contextmanager
    def _running(self, choices: Mapping[Site, Choice], switches: Switches) -> Iterator[None]:
        # Other models are fused before the search: `detach` could not give their layers back.
        fuse = switches.fuse and is_tuned(self.model)
        with self.trial(choices)():
            try:
                attach(self.model, replace(switches, fuse=fuse))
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
    device, run = next(transformer.parameters()).device, partial(_denoise, transformer, image)
    run()
    return statistics.median(seconds(run, device) for _ in range(REPEATS)) / len(image)


def _denoise(transformer: nn.Module, image: Sequence[Batch]) -> None:
    for step in image:  # not `Batch.run`, whose copies would make every step's prompt a new one
        transformer(*step.args, **step.kwargs)
