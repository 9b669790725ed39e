"""Timing one layer with its weight out of cache, and timing whole workloads against each other."""

import functools
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from thinbit.measure.device import synchronize

Call = Callable[[], object]

COLD_BYTES = {"cuda": 200_000_000, "cpu": 96_000_000}
"""Weights to rotate through: several times the H100's L2, or a CPU's share of its L3."""
MAX_COPIES = 256
IDLE_BYTES = 2 << 30
HOST_SECONDS = 0.15
SAMPLE_SECONDS = 0.005


def copies_for_cold_cache(nbytes: int, device: torch.device) -> int:
    """In a model, the other layers push a weight out of cache between two calls. This many copies do the same."""
    return min(MAX_COPIES, math.ceil(COLD_BYTES.get(device.type, COLD_BYTES["cpu"]) / max(nbytes, 1)))


def microseconds(calls: Sequence[Call], device: torch.device, *, seconds_each: float = 0.01, replays: int = 7) -> float:
    """The median time of one of `calls`, which run in turn.

    On CUDA it is the GPU's time, without the host's, over `replays` of a graph that lasts at most `seconds_each`.
    """
    if device.type != "cuda":
        return _host_microseconds(calls, device)
    with torch.cuda.device(device):
        return _graph_microseconds(calls, device, seconds_each, replays)


def in_turns(
    calls: Mapping[str, Sequence[Call]], device: torch.device, *, rounds: int = 5, by_clock: Container[str] = ()
) -> dict[str, float]:
    """`microseconds` of each entry, as the median of rounds. Each is shuffled: a GPU slows after heavy work.

    Entries that wait for the GPU cannot be captured in a graph. `by_clock` names those.
    """
    names, samples, order = list(calls), defaultdict(list), random.Random(0)
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            timer = _host_microseconds if name in by_clock else functools.partial(microseconds, replays=3)
            samples[name].append(timer(calls[name], device))
    return {name: statistics.median(samples[name]) for name in names}


def seconds(call: Call, device: torch.device) -> float:
    """Wall-clock time, until the device is done."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def race(
    call: Call,
    setups: Mapping[str, Callable[[], AbstractContextManager[object]]],
    device: torch.device,
    *,
    allowed: float,
) -> dict[str, list[float]]:
    """Seconds per `call` under each setup, over several rounds that take about `allowed` seconds, or 3 rounds.

    The setups take turns, in an order that rotates, so that a machine that changes speed affects them alike.
    """
    start = time.perf_counter()
    repeats = {}
    for name, setup in setups.items():
        with setup():
            if (elapsed := seconds(call, device)) < 1:  # the first call compiles kernels and warms allocators
                elapsed = seconds(call, device)
            repeats[name] = math.ceil(4 * SAMPLE_SECONDS / max(elapsed, 1e-6))
    names = list(setups)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(15):
        if turn >= 3 and time.perf_counter() - start > allowed:
            break
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with setups[name]():
                samples[name].append(_mean_seconds([call] * repeats[name], device))
    return samples


def _mean_seconds(calls: Sequence[Call], device: torch.device) -> float:
    def run() -> None:
        for call in calls:
            call()

    return seconds(run, device) / len(calls)


def _host_microseconds(calls: Sequence[Call], device: torch.device) -> float:
    turn = itertools.cycle(calls)
    next(turn)()
    per_sample = math.ceil(SAMPLE_SECONDS / max(seconds(next(turn), device), 1e-6))
    start, samples = time.perf_counter(), list[float]()
    while len(samples) < 3 or time.perf_counter() - start < HOST_SECONDS:
        samples.append(_mean_seconds(list(itertools.islice(turn, per_sample)), device))
    return statistics.median(samples) * 1e6


def _graph_microseconds(calls: Sequence[Call], device: torch.device, seconds_each: float, replays: int) -> float:
    stream, graph = capture_stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        # Long products need no repeats to hide the graph's launch, nor a cold cache.
        count = max(2, min(max(len(calls), 16), int(seconds_each / seconds(calls[0], device))))
        make_room_for_capture()
        graph.capture_begin()
        try:
            for call in itertools.islice(itertools.cycle(calls), count):
                call()
        finally:
            graph.capture_end()
    samples = []
    for _ in range(1 + replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return float(statistics.median(samples[1:])) * 1e3 / count


def make_room_for_capture() -> None:
    """Each earlier graph left its memory behind, and during a capture the allocator cannot take that back."""
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if idle > min(IDLE_BYTES, torch.cuda.mem_get_info()[0]):
        torch.cuda.empty_cache()


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
