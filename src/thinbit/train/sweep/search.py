"""The sweep itself: which point to try next, which to skip, and what follows once there is a winner."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from thinbit.progress import bar
from thinbit.train.recipes import PLAIN
from thinbit.train.sweep import memory
from thinbit.train.sweep.records import Point, Status, Trial, fastest
from thinbit.train.sweep.results import Results, beats, with_tuples
from thinbit.train.sweep.runner import Runner, rehearsal_slots

OUT_OF_TIME = "the time limit ran out"
AUTOTUNE_PATIENCE = 3
"""Tasks that autotune get this many times a trial's timeout."""
CONTEXT_BYTES = 1e9
"""What a process takes on a GPU before it holds a tensor."""


class Search:
    """Fills in `results`, and calls `save` after every step. `stored` holds an earlier run's trials.

    `hang` says where the step had to be stopped before the first trial, which takes from the time limit.
    """

    def __init__(
        self,
        runner: Runner,
        results: Results,
        stored: Sequence[Trial],
        deadline: float,
        save: Callable[[], None],
        hang: str | None,
    ) -> None:
        self.runner, self.results, self.deadline, self.save = runner, results, deadline, save
        self.settings, self.room = results.settings, results.survey["available_bytes"]
        self.stored = {trial.point: trial for trial in stored}
        self.rehearsed: set[str] = set()
        self.hang = f" ({hang})" if hang else ""

    def sweep(self) -> None:
        settings = self.settings
        pending = [Point(*at) for at in product(settings.precisions, settings.contexts, settings.micro_batches)]
        with bar("Trying each configuration", len(pending)) as advance:
            while pending:
                point = min(pending, key=self._priority)
                trial = self.stored.get(point) or self._try(point, pending)
                self.results.resumed += point in self.stored
                self.results.add(trial)
                self.save()
                pending.remove(point)
                if not point.checkpointing and self.results.survey["model"]["stacks"] and self._lacks_memory(trial):
                    pending.append(point._replace(checkpointing=True))
                else:
                    advance()

    def try_max_autotune(self) -> None:
        """Only a win is worth running the winner again, which shows how much two runs of it differ."""
        results, winner = self.results, fastest(self.results.trials)
        if winner is None:
            return
        point = winner.point._replace(max_autotune=True)
        if not (results.retries and results.retries[0].point == point and all(t.ok for t in results.retries)):
            with bar("Trying max-autotune on the winner"):
                results.retries = [self._run(point, AUTOTUNE_PATIENCE)]
            self.save()
        if len(results.retries) == 1 and beats(results.retries[0], [winner]):
            with bar("Running the winner again"):
                results.retries.append(self._run(winner.point))
            self.save()

    def time_products(self) -> None:
        results, winner = self.results, self.results.best
        arithmetic = results.arithmetic(winner.context) if winner else None
        if winner is None or arithmetic is None:
            return
        wanted = {"layers": arithmetic["fused_layers" if winner.fused else "layers"], "tokens": winner.point.tokens}
        if results.products.get("of") == wanted and not results.products["unfinished"]:
            return
        results.products = {"of": wanted, "rows": [], "unfinished": OUT_OF_TIME}
        if self._left() > 0:
            with bar("Timing each product"):
                seconds = min(self._left(), AUTOTUNE_PATIENCE * self.settings.trial_timeout)
                outcome = self.runner.alone("thinbit.train.sweep.products:time_products", seconds, **wanted)
            unfinished = None if outcome.status == Status.OK else outcome.reason or outcome.status
            results.products |= {"rows": outcome.values.get("rows", []), "unfinished": unfinished}
        self.save()

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _priority(self, point: Point) -> tuple[float, ...]:
        """The likely best first: after one trial of each precision, short contexts, the fastest precision so far, and
        micro-batches from the middle up and then down. Going up lets each peak predict the next."""
        speeds = [trial.speed for trial in self.results.trials if trial.precision == point.precision]
        batches = self.settings.micro_batches
        above = batches.index(point.micro_batch) - len(batches) // 2
        return (
            point not in self.stored,
            point.checkpointing,
            bool(speeds),
            point.context,
            -max(speeds, default=0),
            (point.precision == PLAIN) == (self.settings.device_type == "cuda"),
            above if above >= 0 else len(batches) - above,
        )

    def _lacks_memory(self, trial: Trial) -> bool:
        return trial.status == Status.OUT_OF_MEMORY or (trial.status == Status.SKIPPED and trial.converted_layers != 0)

    def _try(self, point: Point, pending: Sequence[Point]) -> Trial:
        trials = self.results.trials
        idle = any(trial.precision == point.precision and trial.converted_layers == 0 for trial in trials)
        if idle and PLAIN in self.settings.precisions:
            return Trial(**point._asdict(), status=Status.SKIPPED, converted_layers=0)
        if reason := memory.why_hopeless(point, trials, self.room):
            return Trial(**point._asdict(), status=Status.SKIPPED, reason=reason)
        self._rehearse([other for other in pending if other.precision == point.precision and other not in self.stored])
        return self._run(point)

    def _run(self, point: Point, patience: int = 1) -> Trial:
        timeout, left = patience * self.settings.trial_timeout, self._left()
        outcome = self.runner.trial(point, min(timeout, left)) if left > 0 else None
        if outcome is None or (outcome.status == Status.TIMED_OUT and left < timeout):
            reason = OUT_OF_TIME + (f" {left:.0f} s into this trial" if outcome else "") + self.hang
            return Trial(**point._asdict(), status=Status.NOT_RUN, reason=reason)
        values = with_tuples(outcome.values)
        trial = Trial(**point._asdict(), **values, status=outcome.status, reason=outcome.reason, detail=outcome.detail)
        if trial.ok:
            step = statistics.median(trial.steps)
            trial = replace(trial, step_seconds=step, tokens_per_second=self.settings.world_size * point.tokens / step)
        return self.results.rated(replace(trial, available_bytes=self.room))

    def _rehearse(self, points: Sequence[Point]) -> None:
        """Each shape compiles on one core for much longer than it is timed, so all compile first, side by side.

        Whether a converted model is compiled shows in its first trial. A user's own model may not survive being cut
        down to one block, and compiles in its trials.
        """
        precision, model = points[0].precision, self.results.survey["model"]
        compiles = precision == PLAIN or any(t.compiled for t in self.results.trials if t.precision == precision)
        possible = self.settings.compile and model["from_config"] and model["stacks"] and rehearsal_slots() > 1
        if precision in self.rehearsed or not (possible and compiles and len(points) > 1 and self._left() > 0):
            return
        self.rehearsed.add(precision)
        needs = [(point, self._rehearsal_bytes(point)) for point in sorted(points, key=self._priority)]
        start = time.monotonic()
        with bar(f"Compiling for {precision}"):
            self.runner.rehearse(needs, 0.9 * self.room, min(self._left() / 2, self.settings.trial_timeout))
        took = time.monotonic() - start
        self.results.notes.append(f"{precision}: compiling ahead took {took:.0f} s, which the warm-up times leave out.")

    def _rehearsal_bytes(self, point: Point) -> float:
        """Each output of the head and of one block, in bf16 with its gradient, and their weights."""
        arithmetic = self.results.arithmetic(point.context)
        if arithmetic is None:
            return math.inf
        depth = max(self.results.survey["model"]["stacks"].values())
        return CONTEXT_BYTES + sum(
            math.ceil(layer["calls"] / depth) * layer["outputs"] * (4.25 * point.tokens + 10 * layer["inputs"])
            for layer in arithmetic["layers"]
        )
