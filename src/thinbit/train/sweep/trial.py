"""The tasks that train, in a child: timing one point, and compiling for it ahead of time."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from thinbit.compat.compiler import passed_recompile_limit, set_compile_threads
from thinbit.errors import ThinbitError
from thinbit.measure.device import checked_device, total_memory
from thinbit.measure.timing import seconds
from thinbit.train.sharding import stacks
from thinbit.train.sweep import ranks
from thinbit.train.sweep.device import PRECOMPILE_CORES, held_bytes, peak_bytes
from thinbit.train.sweep.prepare import PARTLY_EAGER, prepare
from thinbit.train.sweep.results import Point
from thinbit.train.sweep.subject import Subject

TIMED_SECONDS = {"cuda": 1.5, "cpu": 0.5}
MIN_STEPS, MAX_STEPS = 3, 20
Findings = Iterator[dict[str, Any]]


def set_up(machine: dict[str, Any]) -> torch.device:
    """Makes this child's settings those of the sweep."""
    torch.set_num_threads(machine["threads"])
    device = checked_device(machine["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if machine["max_memory"]:
            torch.cuda.set_per_process_memory_fraction(min(1.0, machine["max_memory"] / total_memory(device)), device)
    torch.manual_seed(0)
    return device


def measure(subject: Subject, machine: dict[str, Any], point: list[Any], group: str | None) -> Findings:
    device, at = set_up(machine), Point(*point)
    with ranks.process_group(group, device):
        model = subject.build(device, lora=at.lora)
        prepared = prepare(model, at, compile=machine["compile"], shard=group is not None)
        yield prepared
        optimizer = subject.make_optimizer(model, bf16_state=at.bf16_state)
        losses: list[Tensor] = []
        torch.manual_seed(1 + ranks.rank_and_size()[0])

        def step() -> None:
            loss = subject.loss(model, at.micro_batch, at.context, device)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        # The first step compiles. The second is the first to run beside the optimizer's state.
        first, second = seconds(step, device), seconds(step, device)
        count = torch.tensor(min(max(MIN_STEPS, math.ceil(TIMED_SECONDS[device.type] / second)), MAX_STEPS))
        if group is not None:
            count = count.to(device)
            dist.all_reduce(count, dist.ReduceOp.MAX)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        steps = _times(step, int(count), device)
        if prepared["compiled"] and passed_recompile_limit():
            yield {"notes": [*prepared["notes"], PARTLY_EAGER]}

        # Between steps, the gradients are the one fixed part that is not there.
        gradients = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
        peak = peak_bytes(device)
        yield {"peak_bytes": peak, "fixed_bytes": min(peak, held_bytes(device) + gradients)}
        if machine["max_memory"] and peak > machine["max_memory"]:
            raise MemoryError
        if not all(loss.isfinite() for loss in losses):
            raise ThinbitError("the loss is not finite")
        yield {"steps": steps, "warmup_seconds": first + second}


def precompile(subject: Subject, machine: dict[str, Any], point: list[Any]) -> Findings:
    """Fills the compiler's cache on disk. All blocks share one graph, so one block without real weights will do."""
    set_compile_threads(PRECOMPILE_CORES)
    device, at = set_up(machine), Point(*point)
    model = subject.build(torch.device("meta"), lora=at.lora)
    for stack in stacks(model).values():
        del stack[1:]
    model.to_empty(device=device)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.detach().zero_()
    yield prepare(model, at, compile=True, shard=False)
    seconds(lambda: subject.loss(model, at.micro_batch, at.context, device).backward(), device)


def _times(step: Callable[[], None], count: int, device: torch.device) -> list[float]:
    """As in real training, the host does not wait for the GPU between steps."""
    if device.type != "cuda":
        return [seconds(step, device) for _ in range(count)]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    marks[0].record()
    for mark in marks[1:]:
        step()
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]
