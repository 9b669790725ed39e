"""`thinbit.train.tune`."""

import math
import time
from collections.abc import Iterable
from typing import Any

import torch

from thinbit.errors import ThinbitError
from thinbit.files import StrPath, json_bytes
from thinbit.progress import bar
from thinbit.train.sweep import hub, summary, team
from thinbit.train.sweep import settings as checks
from thinbit.train.sweep.plot import plot
from thinbit.train.sweep.records import Status, Trial
from thinbit.train.sweep.results import Results
from thinbit.train.sweep.runner import Runner, running
from thinbit.train.sweep.search import Search
from thinbit.train.sweep.settings import Settings
from thinbit.train.sweep.store import PLOT, RESULTS, Store, document, opened
from thinbit.train.sweep.subject import Model, Optimizer, Step, Subject, subject_of

SURVEY_SECONDS = 300.0


class Sweep:
    """What `tune` returns. It prints as the command's report."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @property
    def trials(self) -> tuple[Trial, ...]:
        return tuple(self._results.trials)

    @property
    def best(self) -> Trial | None:
        """None if no trial ran to its end."""
        return self._results.best

    @property
    def code(self) -> str | None:
        """The lines that apply `best` to a variable called `model`."""
        return self._results.code

    def to_dict(self) -> dict[str, Any]:
        return document(self._results, [])

    def push_to_hub(self, repo: str) -> str:
        """Uploads the results and the plot, and returns the commit's address. A new repository is private."""
        return hub.upload(repo, {RESULTS: json_bytes(self.to_dict()), PLOT: plot(self._results)})

    def __repr__(self) -> str:
        return "\n".join(summary.lines(self._results))


def tune(
    model: Model,
    step: Step | None = None,
    *,
    micro_batches: int | Iterable[int | str] | None = None,
    contexts: int | Iterable[int | str] | None = None,
    precisions: str | Iterable[str] = ("bf16", "fp8"),
    optimizer: Optimizer | None = None,
    device: str | torch.device | None = None,
    compile: bool | None = None,
    max_autotune: bool = True,
    products: bool = True,
    max_memory: float | None = None,
    peak_tflops: float | None = None,
    time_limit: float | None = None,
    trial_timeout: float = 300,
    tokens: float | str | Iterable[float | str] | None = None,
    price: float | None = None,
    out: StrPath | None = None,
    fresh: bool = False,
) -> Sweep:
    """Finds the fastest micro-batch, context and precision to train `model` with. Each trial runs in a child process.

    `model` is an `nn.Module`, which is left as it is, or a function that builds one. A hub name, a config.json or
    "llama-500m" gives a causal language model with random weights. `step(model, micro_batch, context, device)` makes
    a batch and returns its loss; a causal language model of transformers needs none. It runs under bf16 autocast, and
    is followed by the backward pass and by `optimizer(parameters)`'s step, fused AdamW's by default.

    `compile` defaults to true on a GPU. `max_memory` is in bytes, and times are in seconds. `price` is for one device
    and one hour. `out` is a folder for tune_results.json and the plot, from which a later call resumes unless it is
    `fresh`. Under torchrun, call it on every rank: the model is sharded, and all ranks get the same results.
    """
    start, target = time.monotonic(), checks.device_of(device)
    batches = checks.sizes(
        "micro_batches", checks.MICRO_BATCHES[target.type] if micro_batches is None else micro_batches
    )
    options: dict[str, Any] = {
        "micro_batches": batches,
        "precisions": checks.precisions_of(precisions),
        "device_type": target.type,
        "world_size": team.place()[1],
        "compile": target.type == "cuda" if compile is None else bool(compile),
        "max_autotune": bool(max_autotune),
        "products": bool(products),
        "max_memory": checks.positive("max_memory", max_memory),
        "peak_tflops": checks.positive("peak_tflops", peak_tflops),
        "time_limit": checks.positive("time_limit", time_limit),
        "trial_timeout": checks.positive("trial_timeout", trial_timeout or 0),
        "tokens": checks.token_counts(tokens),
        "price": checks.positive("price", price),
    }
    subject = subject_of(model, step, optimizer)
    config = subject.config or getattr(model, "config", None)
    settings = Settings(contexts=checks.contexts_for(config, contexts, target.type), **options)
    machine = {"device": str(target), "threads": torch.get_num_threads()}
    with running(subject, machine | {"compile": settings.compile, "max_memory": settings.max_memory}) as runner:
        if team.place()[0]:
            return Sweep(Results.from_dict(runner.follow()))
        try:
            with opened(out, fresh=fresh) as store:
                results = _lead(runner, subject, settings, store, start)
        except BaseException as error:
            runner.dismiss(error=str(error) or "rank 0 was interrupted.")
            raise
        runner.dismiss(results=results.to_dict())
    return Sweep(results)


def _lead(runner: Runner, subject: Subject, settings: Settings, store: Store, start: float) -> Results:
    deadline = start + (settings.time_limit or math.inf)
    results, hang = _survey(runner, subject, settings, deadline)

    def clock() -> None:
        """The time since the last call goes to the latest stage."""
        seconds = time.monotonic() - start
        results.stage_seconds[next(reversed(results.stage_seconds))] += seconds - results.seconds
        results.seconds = seconds

    def save() -> None:
        clock()
        store.save(results)

    search = Search(runner, results, store.resume(results), deadline, save, hang)
    results.stage_seconds["start"] = 0.0
    for stage, wanted, run in (
        ("trials", True, search.sweep),
        ("max_autotune", settings.max_autotune and settings.compile, search.try_max_autotune),
        ("products", settings.products, search.time_products),
    ):
        if wanted:
            clock()
            results.stage_seconds[stage] = 0.0
            run()
    clock()
    store.save(results, plot(results) if store.folder else None)
    return results


def _survey(runner: Runner, subject: Subject, settings: Settings, deadline: float) -> tuple[Results, str | None]:
    """A model that cannot be built ends the sweep. A step that fails here only leaves its rows without FLOPs.

    If the step had to be stopped, the second result says where.
    """
    with bar("Building the model"):
        runner.launcher.ready(min(SURVEY_SECONDS, deadline - time.monotonic()))
        outcome = runner.alone(
            "thinbit.train.sweep.survey:survey",
            min(settings.trial_timeout, deadline - time.monotonic()),
            micro_batch=settings.micro_batches[0] if subject.step else 1,
            contexts=settings.contexts,
            peak_tflops=settings.peak_tflops,
        )
    cause = ": ".join(filter(None, [outcome.status, outcome.reason]))
    if not outcome.values:
        if time.monotonic() >= deadline:
            raise ThinbitError("time_limit: ran out before the first trial. Give more seconds.")
        if outcome.status == Status.FAILED:
            raise ThinbitError(outcome.reason)
        advice = "Its weights must fit one device, and it must build within trial_timeout."
        raise ThinbitError(f"{subject.name or 'model'}: cannot be built ({cause}). {advice}")
    survey = outcome.values
    survey["key"] |= {"compile": settings.compile, "world size": settings.world_size, "memory cap": settings.max_memory}
    notes, hang = runner.launcher.notes(), None
    uncounted = [context for context in settings.contexts if str(context) not in survey.get("arithmetic", {})]
    if outcome.status == Status.TIMED_OUT and uncounted:
        hang = f"the step hung or was slow in one forward pass at context {min(uncounted)}, {outcome.reason}"
        cause = hang
    if outcome.status != Status.OK:
        notes.append(f"Some rows have no FLOPs, since counting them did not finish ({cause}).")
    return Results(settings=settings, survey=survey, notes=notes), hang
