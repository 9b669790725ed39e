"""`thinbit.train.tune`."""

import importlib.util
import time
from collections.abc import Iterable
from typing import Any

import torch
from huggingface_hub import CommitOperationAdd, HfApi

from thinbit.errors import ThinbitError, explained
from thinbit.files import StrPath, json_bytes
from thinbit.train.sweep import settings as checks
from thinbit.train.sweep import summary
from thinbit.train.sweep.plot import plot
from thinbit.train.sweep.ranks import rank_and_size
from thinbit.train.sweep.results import Results, Trial
from thinbit.train.sweep.runner import running
from thinbit.train.sweep.search import Search
from thinbit.train.sweep.store import PLOT, RESULTS, document, opened
from thinbit.train.sweep.subject import Model, Optimizer, Step, subject_of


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
        repo_id, kind = checks.repository(repo)
        files = [CommitOperationAdd(RESULTS, json_bytes(self.to_dict())), CommitOperationAdd(PLOT, plot(self._results))]
        advice = "Nothing is lost. Check the name, the network and your login (hf auth login), and try again."
        with explained(f"{repo}: the upload failed", advice):
            hub = HfApi()
            repo_id = hub.create_repo(repo_id, repo_type=kind, private=True, exist_ok=True).repo_id
            return str(hub.create_commit(repo_id, files, repo_type=kind, commit_message="Add train-tune results"))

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
    methods: str | Iterable[str] = "full",
    optimizer_states: str | Iterable[str] = "float32",
) -> Sweep:
    """Finds the fastest micro-batch, context and precision to train `model` with. Each trial runs in a child process.

    `model` is an `nn.Module`, which is left as it is, or a function that builds one. A hub name, a config.json or
    "llama-500m" gives a causal language model with random weights. `step(model, micro_batch, context, device)` makes
    a batch and returns its loss; a causal language model of transformers needs none. It runs under bf16 autocast, and
    is followed by the backward pass and by `optimizer(parameters)`'s step, fused AdamW's by default.

    `methods` may add "lora", which needs peft, and `optimizer_states` "bf16", which is `thinbit.train.AdamW`.

    `compile` defaults to true on a GPU. `max_memory` is in bytes, and times are in seconds. `price` is for one device
    and one hour. `out` is a folder for tune_results.json and the plot, from which a later call resumes unless it is
    `fresh`. Under torchrun, call it on every rank: the model is sharded, and all ranks get the same results.
    """
    start = time.monotonic()
    rank, world_size = rank_and_size()
    target = checks.device_of(device)
    subject = subject_of(model, step, optimizer)
    micro_batches = checks.MICRO_BATCHES[target.type] if micro_batches is None else micro_batches
    settings = checks.Settings(
        micro_batches=checks.sizes("micro_batches", micro_batches),
        contexts=checks.contexts_for(subject.config or getattr(model, "config", None), contexts, target.type),
        precisions=checks.precisions_of(precisions),
        device_type=target.type,
        world_size=world_size,
        compile=target.type == "cuda" if compile is None else bool(compile),
        max_autotune=bool(max_autotune),
        products=bool(products),
        max_memory=checks.positive("max_memory", max_memory),
        peak_tflops=checks.positive("peak_tflops", peak_tflops),
        time_limit=checks.positive("time_limit", time_limit),
        trial_timeout=checks.positive("trial_timeout", trial_timeout or 0) or 0,
        tokens=checks.token_counts(tokens),
        price=checks.positive("price", price),
        methods=checks.choices("methods", methods, checks.METHODS),
        optimizer_states=checks.choices("optimizer_states", optimizer_states, checks.OPTIMIZER_STATES),
    )
    if optimizer is not None and "bf16" in settings.optimizer_states:
        raise ThinbitError("optimizer_states: bf16 takes the place of your optimizer. Leave one of the two out.")
    if "lora" in settings.methods and not importlib.util.find_spec("peft"):
        raise ThinbitError("methods: lora needs peft. Install it with: pip install peft")
    machine = {"device": str(target), "threads": torch.get_num_threads()}
    with running(subject, machine | {"compile": settings.compile, "max_memory": settings.max_memory}) as runner:
        if rank:
            return Sweep(Results.from_dict(runner.follow()))
        try:
            with opened(out, fresh=fresh) as store:
                results = Search(runner, subject, settings, store, start).run()
        except BaseException as error:
            runner.dismiss(error=str(error) or "rank 0 was interrupted.")
            raise
        runner.dismiss(results=results.to_dict())
    return Sweep(results)
