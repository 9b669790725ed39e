import contextlib
import itertools
import threading
from functools import partial
from unittest import mock

import pytest
import torch

from thinbit.measure import graphs, timing

CPU = torch.device("cpu")


@pytest.fixture
def fake_cuda(monkeypatch):
    """Streams and graphs that do nothing, so that a capture's locking runs without a GPU."""
    for name in ("CUDAGraph", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1))
    monkeypatch.setattr(graphs, "_capture_stream", mock.MagicMock())
    monkeypatch.setattr(timing, "HOST_SECONDS", 0)


def capture(call):
    graphs.run_and_capture(call, torch.device("cuda"))


def time_kernel(call):
    timing.microseconds([call], CPU)


@pytest.mark.parametrize(("first", "second"), list(itertools.product([capture, time_kernel], repeat=2)))
def test_timing_and_capture_in_two_threads_never_overlap(fake_cuda, first, second):
    second_ran = threading.Event()
    thread = threading.Thread(target=second, args=[second_ran.set])
    overlapped = []

    def call():
        if not overlapped:
            thread.start()
            overlapped.append(second_ran.wait(0.3))

    first(call)
    thread.join(30)
    assert overlapped == [False] and second_ran.is_set()


def test_the_run_before_a_capture_may_time_its_own_kernels(fake_cuda):
    thread = threading.Thread(target=capture, args=[partial(time_kernel, lambda: None)], daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def test_a_timed_workload_may_wait_for_a_thread_that_captures(fake_cuda):
    thread = threading.Thread(target=capture, args=[lambda: None], daemon=True)
    alive = []
    timing.seconds(lambda: (thread.start(), thread.join(10), alive.append(thread.is_alive())), CPU)
    assert alive == [False]


def test_a_machine_that_slows_steadily_favours_no_timer():
    ticks = itertools.count()
    samples = timing.interleave(dict.fromkeys("abc", lambda: next(ticks)), rounds=6)
    assert [sum(times) for times in samples.values()] == [sum(range(18)) / 3] * 3


def test_a_benchmark_leaves_out_the_graph_capture_that_follows_each_swap_of_weights(monkeypatch):
    state = {"now": 0.0, "installed": None, "captured": None}
    monkeypatch.setattr(timing, "synchronize", lambda _: None)
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: state["now"], monotonic=lambda: state["now"]))

    @contextlib.contextmanager
    def install(seconds):
        state["installed"] = seconds
        yield

    def generate():
        state["now"] += state["installed"] + (0.25 if state["captured"] != state["installed"] else 0)
        state["captured"] = state["installed"]

    setups = {"float": partial(install, 0.5), "int8": partial(install, 0.125)}
    samples = timing.benchmark(generate, setups, torch.device("cuda"), allowed=10)
    assert {name: set(times) for name, times in samples.items()} == {"float": {0.5}, "int8": {0.125}}


@pytest.mark.parametrize("known", [None, 300.0])
def test_a_process_that_interrupts_every_turn_does_not_change_a_cpus_timing(monkeypatch, known):
    now, calls = [0.0], itertools.count(1)
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: now[0]))

    def call(seconds):
        now[0] += seconds + (0.004 if next(calls) % 10 == 0 else 0)

    beside = known and timing.Yardstick([partial(call, 150e-6)], known)
    assert timing.microseconds([partial(call, 50e-6)], CPU, beside=beside) == pytest.approx(100 if known else 50)


def test_a_gpus_calls_that_cannot_be_captured_share_one_wait(monkeypatch):
    now = [0.0]

    def spend(seconds, *_):
        now[0] += seconds

    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing, "synchronize", partial(spend, 20e-6))
    time = timing.microseconds([partial(spend, 50e-6)], torch.device("cuda"), graph=False)
    assert time == pytest.approx(50, rel=0.01)


def test_a_benchmark_out_of_time_still_samples_each_setup_three_times():
    samples = timing.benchmark(lambda: None, dict.fromkeys("ab", contextlib.nullcontext), CPU, allowed=0)
    assert [len(times) for times in samples.values()] == [3, 3]
