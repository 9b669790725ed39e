"""The library's timers, for kernels and for whole workloads, and the one way to compare several of them."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from thinbit.measure.device import DEVICE_LOCK, synchronize
from thinbit.measure.graphs import capture_graph, on_capture_stream

Call = Callable[[], object]
Setup = Callable[[], AbstractContextManager[object]]
Key = TypeVar("Key")

COLD_BYTES = {"cuda": 200_000_000, "cpu": 96_000_000}
"""Weights to rotate through: several times the H100's L2, or a CPU's share of its L3."""
MAX_COPIES = 256
MIN_GAIN = 0.03
"""Less than this share of a time is within what timing cannot tell apart, on any device."""
HOST_SECONDS = 0.12
SAMPLE_SECONDS = 0.005
MIN_ROUNDS, MAX_ROUNDS = 3, 15


class Yardstick(NamedTuple):
    """Calls whose time is known."""

    calls: Sequence[Call]
    microseconds: float


def noise_of(device: torch.device) -> float:
    """How far the ratio of two times moves from one run to the next. A CPU's memory and caches are shared."""
    return 0.08 if device.type == "cpu" else MIN_GAIN


def copies_for_cold_cache(nbytes: int, device: torch.device) -> int:
    """In a model, the other layers push a weight out of cache between two calls. This many copies do the same."""
    return min(MAX_COPIES, math.ceil(COLD_BYTES.get(device.type, COLD_BYTES["cpu"]) / max(nbytes, 1)))


def seconds(call: Call, device: torch.device) -> float:
    """Wall-clock time, until the device is done.

    `call` runs without the device lock, since a workload may wait for a thread of its own that captures a graph.
    """
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def microseconds(
    calls: Sequence[Call],
    device: torch.device,
    *,
    seconds_each: float = 0.01,
    replays: int = 7,
    graph: bool = True,
    beside: Yardstick | None = None,
) -> float:
    """The median time of one of `calls`, which run in turn.

    On CUDA it is the GPU's time, without the host's, over `replays` of a graph that lasts at most `seconds_each`.
    Calls that sync with the GPU cannot be captured: `graph=False` times those by the wall clock.
    By the wall clock they take turns with what is `beside` them, which cancels a shared machine's drift.
    """
    with DEVICE_LOCK:
        if device.type != "cuda" or not graph:
            return _host_microseconds(calls, device, beside)
        with torch.cuda.device(device):
            return _graph_microseconds(calls, device, seconds_each, replays)


def interleave(
    timers: Mapping[Key, Callable[[], float]], *, rounds: int, deadline: float = math.inf, least: int = MIN_ROUNDS
) -> dict[Key, list[float]]:
    """One sample from each timer in each round. Past `deadline`, by `time.monotonic`, it stops after `least` rounds.

    Every second round reverses the one before, so that a machine that drifts favours no timer. Later pairs of rounds
    are shuffled, since a GPU is slower right after heavy work.
    """
    order, shuffler = list(timers), random.Random(0)
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for index in range(rounds):
        if index >= least and time.monotonic() > deadline:
            break
        for key in order:
            samples[key].append(timers[key]())
        order = shuffler.sample(order, len(order)) if index % 2 else order[::-1]
    return samples


def in_turns(
    calls: Mapping[str, Sequence[Call]], device: torch.device, *, rounds: int = 5, by_clock: Container[str] = ()
) -> dict[str, float]:
    """Compares kernels: the median `microseconds` of each entry. Those in `by_clock` run without a graph."""
    timers = {name: partial(microseconds, calls[name], device, replays=3, graph=name not in by_clock) for name in calls}
    return {name: statistics.median(samples) for name, samples in interleave(timers, rounds=rounds).items()}


def benchmark(
    call: Call, setups: Mapping[str, Setup], device: torch.device, *, allowed: float, limit: float = math.inf
) -> dict[str, list[float]]:
    """End to end: a workload's seconds under each setup in each round, for about `allowed` seconds in all.

    It takes fewer than `MIN_ROUNDS` only to stay within `limit` seconds.
    """

    def sample(setup: Setup, repeats: int, *, warms: bool) -> float:
        with setup():
            if warms:  # a setup swaps weights, so the next call captures its CUDA graphs or programs again
                call()
            return seconds(partial(_call_all, [call] * repeats), device) / repeats

    start = time.monotonic()
    timers = {}
    for name, setup in setups.items():
        with setup():
            elapsed = seconds(call, device)
            if elapsed < 1:  # the first call compiles kernels and warms allocators
                elapsed = seconds(call, device)
        repeats = math.ceil(4 * SAMPLE_SECONDS / max(elapsed, 1e-6))
        timers[name] = partial(sample, setup, repeats, warms=device.type == "cuda" or elapsed < 1)
    one_round = max(time.monotonic() - start, 1e-6)
    least = int(max(1, min(MIN_ROUNDS, limit / one_round - 1)))
    return interleave(timers, rounds=MAX_ROUNDS, deadline=start + min(allowed, limit - one_round), least=least)


def _call_all(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def _host_microseconds(calls: Sequence[Call], device: torch.device, beside: Yardstick | None) -> float:
    sides = [calls, beside.calls] if beside else [calls]
    turns = [_host_turn(each, device) for each in sides]
    samples: list[list[float]] = [[] for _ in sides]
    start = time.perf_counter()
    for index in itertools.count():
        if index >= MIN_ROUNDS and time.perf_counter() - start >= HOST_SECONDS:
            break
        for own, turn in zip(samples, turns, strict=True):
            own += turn()
    medians = [statistics.median(each) for each in samples]
    return medians[0] * (beside.microseconds / medians[1] if beside else 1e6)


def _host_turn(calls: Sequence[Call], device: torch.device) -> Callable[[], list[float]]:
    """Runs calls for about `SAMPLE_SECONDS`, and gives samples of one call's seconds.

    A CPU's calls are timed singly, so that another process spoils only those that it interrupts. A GPU's overlap.
    """
    cycle = itertools.cycle(calls)
    next(cycle)()
    count = math.ceil(SAMPLE_SECONDS / max(seconds(next(cycle), device), 1e-6))
    if device.type == "cpu":
        return lambda: [seconds(call, device) for call in itertools.islice(cycle, count)]
    return lambda: [seconds(partial(_call_all, itertools.islice(cycle, count)), device) / count]


def _graph_microseconds(calls: Sequence[Call], device: torch.device, seconds_each: float, replays: int) -> float:
    with on_capture_stream(device):
        calls[0]()
        # Long GEMMs need no repeats to hide the graph's launch, nor a cold cache.
        count = max(2, min(max(len(calls), 16), int(seconds_each / seconds(calls[0], device))))
        graph = capture_graph(partial(_call_all, itertools.islice(itertools.cycle(calls), count)))
    samples = []
    for _ in range(1 + replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return float(statistics.median(samples[1:])) * 1e3 / count
