"""The sweep itself: which point to try next, which to skip, and what follows once there is a winner."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from thinbit.errors import ThinbitError
from thinbit.progress import bar
from thinbit.train.recipes import PLAIN
from thinbit.train.sweep.device import precompile_slots
from thinbit.train.sweep.prepare import code
from thinbit.train.sweep.results import Point, Results, Status, Trial, beats, fastest, with_tuples
from thinbit.train.sweep.runner import Runner
from thinbit.train.sweep.settings import Settings
from thinbit.train.sweep.store import Store
from thinbit.train.sweep.subject import Subject

OUT_OF_TIME = "the time limit ran out"
AUTOTUNE_TIMEOUTS = 3
"""Tasks that autotune get this many times a trial's timeout."""
PRELOAD_SECONDS = 300.0
CUDA_CONTEXT_BYTES = 1e9
"""What a process takes on a GPU before it holds a tensor."""


class Search:
    """What rank 0 does. The results are saved after every trial."""

    def __init__(self, runner: Runner, subject: Subject, settings: Settings, store: Store, start: float) -> None:
        self.runner = runner
        self.subject = subject
        self.settings = settings
        self.store = store
        self.start = start
        self.results = Results(settings=settings, survey={}, stage_seconds={"start": 0.0})
        self.stored: dict[Point, Trial] = {}
        self.precompiled: set[str] = set()
        self.hang = ""
        """Where the step had to be stopped before the first trial, which takes from the time limit."""

    def run(self) -> Results:
        self.survey()
        self.stored = {trial.point: trial for trial in self.store.resume(self.results)}
        for stage, wanted, run in (
            ("trials", True, self.sweep),
            ("max_autotune", self.settings.max_autotune and self.settings.compile, self.try_max_autotune),
            ("products", self.settings.products, self.time_gemms),
        ):
            if wanted:
                self._update_seconds()
                self.results.stage_seconds[stage] = 0.0
                run()
        self.save(with_plot=True)
        return self.results

    def survey(self) -> None:
        """A model that cannot be built ends the sweep. A step that fails here only leaves its rows without FLOPs."""
        settings, results = self.settings, self.results
        with bar("Building the model"):
            self.runner.launcher.ready(min(PRELOAD_SECONDS, self._left()))
            outcome = self.runner.alone(
                "thinbit.train.sweep.survey:survey",
                min(settings.trial_timeout, self._left()),
                micro_batch=settings.micro_batches[0] if self.subject.step else 1,
                contexts=settings.contexts,
                peak_tflops=settings.peak_tflops,
            )
        cause = ": ".join(filter(None, [outcome.status, outcome.reason]))
        if not outcome.values:
            if self._left() <= 0:
                raise ThinbitError("time_limit: ran out before the first trial. Give more seconds.")
            if outcome.status == Status.FAILED:
                raise ThinbitError(outcome.reason)
            advice = "Its weights must fit one device, and it must build within trial_timeout."
            raise ThinbitError(f"{self.subject.name or 'model'}: cannot be built ({cause}). {advice}")
        results.survey = outcome.values
        options = {"compile": settings.compile, "world size": settings.world_size, "memory cap": settings.max_memory}
        results.survey["key"] |= options
        results.notes = self.runner.launcher.notes()
        uncounted = [context for context in settings.contexts if results.arithmetic(context) is None]
        if outcome.status == Status.TIMED_OUT and uncounted:
            cause = f"the step hung or was slow in one forward pass at context {min(uncounted)}, {outcome.reason}"
            self.hang = f" ({cause})"
        if outcome.status != Status.OK:
            results.notes.append(f"Some rows have no FLOPs, since counting them did not finish ({cause}).")

    def sweep(self) -> None:
        settings = self.settings
        grid = product(settings.precisions, settings.contexts, settings.micro_batches)
        pending = [
            Point(*at, lora=method == "lora", bf16_state=state == "bf16")
            for at, method, state in product(grid, settings.methods, settings.optimizer_states)
        ]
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
                results.retries = [self._run(point, AUTOTUNE_TIMEOUTS)]
            self.save()
        if len(results.retries) == 1 and beats(results.retries[0], [winner]):
            with bar("Running the winner again"):
                results.retries.append(self._run(winner.point))
            self.save()

    def time_gemms(self) -> None:
        results, winner = self.results, self.results.best
        arithmetic = results.arithmetic(winner.context) if winner else None
        if winner is None or arithmetic is None:
            return
        wanted = {"layers": arithmetic["fused_layers" if winner.fused else "layers"], "tokens": winner.point.tokens}
        if results.products.get("of") == wanted and not results.products["unfinished"]:
            return
        results.products = {"of": wanted, "rows": [], "unfinished": OUT_OF_TIME}
        if self._left() > 0:
            with bar("Timing each GEMM"):
                seconds = min(self._left(), AUTOTUNE_TIMEOUTS * self.settings.trial_timeout)
                outcome = self.runner.alone("thinbit.train.sweep.gemms:time_gemms", seconds, **wanted)
            unfinished = None if outcome.status == Status.OK else outcome.reason or outcome.status
            results.products |= {"rows": outcome.values.get("rows", []), "unfinished": unfinished}
        self.save()

    def save(self, *, with_plot: bool = False) -> None:
        results, settings = self.results, self.settings
        self._update_seconds()
        if results.best:
            results.code = code(results.best, results.survey["model"], settings.device_type, settings.world_size)
        self.store.save(results, with_plot=with_plot)

    def _update_seconds(self) -> None:
        """The time since the last call goes to the latest stage."""
        results, seconds = self.results, time.monotonic() - self.start
        results.stage_seconds[next(reversed(results.stage_seconds))] += seconds - results.seconds
        results.seconds = seconds

    def _left(self) -> float:
        return self.start + (self.settings.time_limit or math.inf) - time.monotonic()

    def _priority(self, point: Point) -> tuple[float, ...]:
        """The likely best first: after one trial of each setup, short contexts, the fastest setup so far, and
        micro-batches from the middle up and then down. Going up lets each peak predict the next."""
        speeds = [trial.speed for trial in self.results.trials if trial.setup == point.setup]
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
        converts_nothing = any(trial.setup == point.setup and trial.converted_layers == 0 for trial in trials)
        if converts_nothing and PLAIN in self.settings.precisions:
            return Trial(**point._asdict(), status=Status.SKIPPED, converted_layers=0)
        if reason := why_hopeless(point, trials, self.results.survey["available_bytes"]):
            return Trial(**point._asdict(), status=Status.SKIPPED, reason=reason)
        self._precompile([each for each in pending if each.setup == point.setup and each not in self.stored])
        return self._run(point)

    def _run(self, point: Point, timeouts: int = 1) -> Trial:
        timeout, left = timeouts * self.settings.trial_timeout, self._left()
        outcome = self.runner.trial(point, min(timeout, left)) if left > 0 else None
        if outcome is None or (outcome.status == Status.TIMED_OUT and left < timeout):
            reason = OUT_OF_TIME + (f" {left:.0f} s into this trial" if outcome else "") + self.hang
            return Trial(**point._asdict(), status=Status.NOT_RUN, reason=reason)
        values = with_tuples(outcome.values)
        trial = Trial(**point._asdict(), **values, status=outcome.status, reason=outcome.reason, detail=outcome.detail)
        if trial.ok:
            step = statistics.median(trial.steps)
            trial = replace(trial, step_seconds=step, tokens_per_second=self.settings.world_size * point.tokens / step)
        room = None if outcome.killed else self.results.survey["available_bytes"]
        return self.results.rated(replace(trial, available_bytes=room))

    def _precompile(self, points: Sequence[Point]) -> None:
        """Each shape compiles on one core for much longer than it is timed, so all compile first, side by side.

        Whether a converted model is compiled shows in its first trial. A user's own model may not survive being cut
        down to one block, and compiles in its trials.
        """
        setup, model = points[0].setup, self.results.survey["model"]
        compiles = points[0].precision == PLAIN or any(t.compiled for t in self.results.trials if t.setup == setup)
        possible = self.settings.compile and model["from_config"] and model["stacks"] and precompile_slots() > 1
        if setup in self.precompiled or not (possible and compiles and len(points) > 1 and self._left() > 0):
            return
        self.precompiled.add(setup)
        needs = [(point, self._precompile_bytes(point)) for point in sorted(points, key=self._priority)]
        start, room = time.monotonic(), 0.9 * self.results.survey["available_bytes"]
        with bar(f"Compiling for {setup}"):
            self.runner.precompile(needs, room, min(self._left() / 2, self.settings.trial_timeout))
        took = time.monotonic() - start
        self.results.notes.append(f"{setup}: compiling ahead took {took:.0f} s, which the warm-up times leave out.")

    def _precompile_bytes(self, point: Point) -> float:
        """Each output of the head and of one block, in bf16 with its gradient, and their weights."""
        arithmetic = self.results.arithmetic(point.context)
        if arithmetic is None:
            return math.inf
        depth = max(self.results.survey["model"]["stacks"].values())
        return CUDA_CONTEXT_BYTES + sum(
            math.ceil(layer["calls"] / depth) * layer["outputs"] * (4.25 * point.tokens + 10 * layer["inputs"])
            for layer in arithmetic["layers"]
        )


def why_hopeless(point: Point, trials: Sequence[Trial], room: int) -> str | None:
    """Only what surely does not fit is hopeless, since a wrong guess could hide the best point."""
    alike = [
        trial
        for trial in trials
        if (trial.setup, trial.checkpointing) == (point.setup, point.checkpointing)
        and trial.context <= point.context
        and trial.point.tokens <= point.tokens
    ]
    need = max((_extrapolate(point, [t for t in alike if t.context == other.context]) for other in alike), default=0)
    if need > room:
        return f"would need about {need / 1e9:.2f} GB of {room / 1e9:.2f}"
    for trial in alike:
        if trial.status == Status.OUT_OF_MEMORY:
            return f"micro-batch {trial.micro_batch} ran out of memory at context {trial.context}"
    return None


def _extrapolate(point: Point, trials: Sequence[Trial]) -> float:
    """A peak is the largest of several lines in the token count, so the line through two peaks stays below it.

    One peak gives no slope: what it holds beyond the fixed bytes, such as an optimizer's scratch, may not grow at all.
    """
    known = sorted((trial.point.tokens, trial.peak_bytes) for trial in trials if trial.peak_bytes)
    if len(known) < 2:
        return 0
    (earlier_tokens, earlier), (tokens, top) = known[-2:]
    return top + max(0, top - earlier) * (point.tokens - tokens) / (tokens - earlier_tokens)
