"""What a trial has to work with and what it took: memory, cores, and the dense bf16 TFLOP/s that MFU is a share of."""

import functools
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from thinbit.measure.device import name_of
from thinbit.measure.timing import microseconds
from thinbit.train.sweep.ranks import local_rank_and_size

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
PRECOMPILE_CORES = 2
PRECOMPILE_HOST_BYTES = 4e9
# The makers' figures without sparsity, accumulating in fp32. The first pattern that matches a device's name counts.
RATED = {
    r"H[128]00 NVL": 835.0,
    r"H[18]00 PCIe": 756.0,
    r"G?H[128]00": 989.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"A[18]00": 312.0,
    r"A40": 149.7,
    r"A10": 125.0,
    r"L40S": 362.0,
    r"L40": 181.0,
    r"L4": 121.0,
    r"RTX 4090$": 165.2,
    r"RTX 3090$": 71.0,
    r"MI3(00|25)X": 1307.0,
}
SLICE = r"MIG|GRID|-\d+(A|B|C|CME|Q)\b"
"""In the name of a part of a card: a MIG instance, or a vGPU profile such as A10-4Q."""
GEMM_SIZES = {"cuda": (4096, 8192), "cpu": (256, 512, 1024, 2048)}
LONG_MICROSECONDS = 5000


def rated_tflops(name: str) -> float | None:
    if re.search(SLICE, name):
        return None
    return next((tflops for pattern, tflops in RATED.items() if re.search(rf"\b{pattern}\b", name)), None)


def peak_tflops_of(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda" and (tflops := rated_tflops(name_of(device))):
        return {"tflops": tflops, "source": "rated"}
    best = 0.0
    # A CPU without bf16 instructions is fastest in float32, which emulated recipes compute in.
    for dtype in [torch.bfloat16] if device.type == "cuda" else [torch.bfloat16, torch.float32]:
        for side in GEMM_SIZES[device.type]:
            x = torch.randn(side, side, device=device, dtype=dtype)
            time = microseconds([functools.partial(torch.mm, x, x.T)], device)
            best = max(best, 2 * side**3 / time / 1e6)
            if time > LONG_MICROSECONDS:
                break
    return {"tflops": best, "source": "measured"}


def precompile_slots() -> int:
    """How many children of this rank may compile at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slots = min(cores // PRECOMPILE_CORES, int(_host_available() // PRECOMPILE_HOST_BYTES))
    return max(1, slots // local_rank_and_size()[1])


def available_bytes(device: torch.device) -> int:
    """What one trial may use."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    return _host_available() // local_rank_and_size()[1]


def _host_available() -> int:
    limits = [psutil.virtual_memory().available]
    for file in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def peak_bytes(device: torch.device) -> int:
    """On a GPU, what torch allocated. On a CPU, the resident size of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
