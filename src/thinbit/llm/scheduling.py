"""A `Generator`'s use of the scheduler: making one for a model, and running a call's prompts through it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch

from thinbit.arithmetic import next_power_of_2, round_up
from thinbit.errors import ThinbitError, is_out_of_memory
from thinbit.kernels.jit.threads import is_forked, safe_after_fork
from thinbit.llm.backend import is_plain, plain_torch
from thinbit.llm.layout import PADDING
from thinbit.llm.own_runner import OwnRunner
from thinbit.llm.paged_backends import NoRoomError, cache_memory, capacity_for, open_runner
from thinbit.llm.paged_runner import PagedRunner
from thinbit.llm.pages import PAGE
from thinbit.llm.prompts import context_length
from thinbit.llm.request import Drafter, Request
from thinbit.llm.rows import Rows
from thinbit.llm.sampling import Request as Batch
from thinbit.llm.scheduler import Scheduler
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.reading import rope_limit

GPU_RUNNING, CPU_RUNNING = 512, 64
"""The most sequences that run at once, unless the user says otherwise."""
CPU_TOKENS = 1 << 15
"""A CPU's cache holds this many tokens, or the context if that is longer. Others need its memory too."""
UNKNOWN_CONTEXT = 1 << 17
SMALLEST = 4096
"""A cache for one call has at least this many tokens, so that later calls can keep it and its graphs."""
FEWEST_RUNNING = 32
STATIC_ROWS, RAGGED_ROWS = 256, 64
"""The most prompts that stay a static batch: if all end together, and if they may not."""
ONE_AT_A_TIME = "Requests run one at a time, through the model's own forward."


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What a scheduler is asked to hold. It gets less if memory is short, and None is the default for the device."""

    running: int | None = None
    tokens: int | None = None
    length: int | None = None

    @classmethod
    def of(cls, requests: Sequence[Request], device: torch.device) -> "Sizes":
        lengths = sorted(round_up(request.length, PAGE) for request in requests)[-most_running(device) :]
        tokens, length = (max(SMALLEST, next_power_of_2(each)) for each in (sum(lengths), lengths[-1]))
        return cls(running=max(FEWEST_RUNNING, next_power_of_2(len(lengths))), tokens=tokens, length=length)

    def cover(self, other: "Sizes") -> bool:
        return all(own >= vars(other)[name] for name, own in vars(self).items())


@dataclass
class Kept:
    """A scheduler between two calls, with the marks of the model that it was made for."""

    scheduler: Scheduler
    sizes: Sizes
    marks: list[object] = field(repr=False)

    @property
    def is_small(self) -> bool:
        """Whether its cache leaves more memory to others than it takes."""
        runner = cast(PagedRunner, self.scheduler.runner)
        return runner.cache.nbytes < cache_memory(runner.like.device)

    @contextlib.contextmanager
    def using(self, decoder: Decoder) -> Iterator[Scheduler]:
        """Between calls it keeps no weight alive, and no prefix: the weights' values may change."""
        runner = cast(PagedRunner, self.scheduler.runner)
        runner.hold(decoder)
        yield self.scheduler
        self.scheduler.residents.forget()
        runner.hold(None)


def is_faster(batch: Batch, *, repeatable: bool) -> bool:
    """Than a static batch, where every row has the room of the longest and runs until the last has stopped.

    A call that is `repeatable` by its seed stays there longer, since its tokens also depend on the loop's rounding.
    """
    ragged = bool(batch.stop) or len({*map(len, batch.prompts)}) > 1
    return len(batch.prompts) > (RAGGED_ROWS if ragged and not repeatable else STATIC_ROWS)


def most_running(device: torch.device) -> int:
    return GPU_RUNNING if device.type == "cuda" else CPU_RUNNING


def paged_scheduler(model: Any, decoder: Decoder, sizes: Sizes, drafter: Drafter | None, *, fp8: bool) -> Scheduler:
    device, running = decoder.like.device, sizes.running or most_running(decoder.like.device)
    limits = (context_length(model), rope_limit(model.config.get_text_config()), sizes.length)
    length = min(filter(None, limits), default=UNKNOWN_CONTEXT)
    tokens = sizes.tokens or running * round_up(length, PAGE)
    if not sizes.tokens and device.type != "cuda":
        tokens = min(tokens, max(length, CPU_TOKENS))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    draft_bytes = drafter.page_bytes if drafter else 0
    capacity = capacity_for(decoder, tokens=tokens, running=running, length=length, fp8=fp8, draft_bytes=draft_bytes)
    try:
        with _running_on(device):
            runner = open_runner(decoder, capacity, fp8_cache=fp8, keeps_hidden=bool(drafter and drafter.needs_hidden))
            if drafter:
                drafter.attach(capacity)
                _capture_drafts(runner, drafter.graphed_counts)
        return Scheduler(runner, running, partial(_running_on, device), drafter)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    raise NoRoomError(
        f"out of memory on {device} for a KV cache of {capacity.pages * PAGE} tokens and {running} running sequences. "
        "Lower cache_tokens or max_running, or free some memory."
    )


def _capture_drafts(runner: PagedRunner, counts: Sequence[int]) -> None:
    """While no sequence has a slot. Otherwise the first use of each count would stall an answer."""
    capacity = runner.capacity
    for rows in (count + 1 for count in counts):
        if rows <= capacity.length and (rows <= capacity.slots or not runner.has_states):
            slots = range(1, rows + 1) if runner.has_states else (0,)
            runner.run([PADDING._replace(tokens=[0] * rows, slots=slots, logits=rows)])


def own_scheduler(model: Any, inputs: Mapping[str, Any], *, captures: bool) -> Scheduler:
    """`inputs` go to the model with the prompt. Capturing its step takes too long for a single call."""
    runner = OwnRunner(model, context_length(model) or UNKNOWN_CONTEXT, inputs)
    runner.notes = (ONE_AT_A_TIME,)
    if captures:
        try:
            with plain_torch(model.device):
                runner.capture()
        except UnsupportedError as reason:
            runner.notes += (f"Its step is not in a CUDA graph, which is slower still: {reason}.",)
    return Scheduler(runner, 1, partial(plain_torch, model.device))


def run(scheduler: Scheduler, requests: Sequence[Request], rows: Rows) -> None:
    """Request i fills row i. An error of one is that of the call."""
    with scheduler.context(), contextlib.closing(scheduler):
        for request in requests:
            scheduler.add(request)
        while scheduler.busy:
            for output in scheduler.step():
                row = output.request.row
                if isinstance(output.error, ThinbitError) and len(requests) > 1:
                    raise ThinbitError(f"prompt {row}: {output.error}") from output.error
                if output.error is not None:
                    raise output.error
                if not rows.add(row, output.tokens, output.logprobs, output.prompt_logprobs):
                    scheduler.cancel(output.request)
            rows.stream()


def _running_on(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """It costs little inside itself."""
    return contextlib.nullcontext() if is_plain(device) and not is_forked() else _entering(device)


@contextlib.contextmanager
def _entering(device: torch.device) -> Iterator[None]:
    with plain_torch(device), safe_after_fork():
        yield
