"""How much memory a device has, how much a trial took, and how much another would take."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from thinbit.train.sweep.records import Point, Status, Trial
from thinbit.train.sweep.team import local_place

GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available(device: torch.device) -> int:
    """What one trial may use."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    return host_available() // local_place()[1]


def host_available() -> int:
    limits = [_field("/proc/meminfo", "MemAvailable") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in GROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def peak(device: torch.device) -> int:
    """On a GPU, what torch allocated. On a CPU, the resident size of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return _field("/proc/self/status", "VmRSS") or peak(device)


def why_hopeless(point: Point, trials: Sequence[Trial], room: int) -> str | None:
    """Only what surely does not fit is hopeless, since a wrong guess could hide the best point."""
    alike = [
        trial
        for trial in trials
        if (trial.precision, trial.checkpointing) == (point.precision, point.checkpointing)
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


def _field(file: str, name: str) -> int | None:
    with suppress(OSError):
        for line in Path(file).read_text().splitlines():
            if line.startswith(f"{name}:"):
                return int(line.split()[1]) * 1024
    return None
