import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import mlp, python

import thinbit
from thinbit.kernels.gemm import registry
from thinbit.measure import cache


def tune(layers=2, **options):
    return thinbit.autoquant(mlp(*[32] * (layers + 1)), list(torch.randn(2, 4, 32)), budget=1, **options)


def test_each_shape_is_timed_once(scripted):
    first, count = tune(32), len(scripted.timed)
    assert first.result.kernels_timed == count == len(set(scripted.timed)) > 0
    assert tune().result.kernels_timed == 0 and len(scripted.timed) == count


def test_two_processes_at_once_share_the_work_and_a_third_times_nothing():
    code = """
import torch, thinbit
from support import mlp
print(thinbit.autoquant(mlp(32, 32, 48), list(torch.randn(2, 4, 32)), schemes=["int8"]).result.kernels_timed)
"""
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda _: int(python(code)), range(2)))
    assert sum(counts) == sum(t.microseconds is not None for entry in cache.entries() for t in entry.timings) > 0
    assert int(python(code)) == 0


def test_interrupted_run_resumes(scripted, monkeypatch):
    def interrupted(calls, device, beside=None):
        if len(scripted.timed) == 3:
            raise KeyboardInterrupt
        return scripted.microseconds(calls, device)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("thinbit.autotune.stopwatch.microseconds", interrupted)
        tune()
    assert tune().result.kernels_timed == len(scripted.timed) - 3 and len(set(scripted.timed)) == len(scripted.timed)


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d[:-9],
        lambda d: b"",
        lambda d: b"[]",
        lambda d: b"\xff\x00\x81",
        lambda d: d.replace(b"1024.0", b"1.0"),
    ],
)
def test_corrupt_entry_is_measured_again(scripted, damage):
    count = tune().result.kernels_timed
    (path,) = cache.folder().glob("*.json")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.entries() == [] and tune().result.kernels_timed == count


def test_other_threads_or_kernel_source_are_timed_anew(scripted, monkeypatch):
    count = tune().result.kernels_timed
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert tune().result.kernels_timed == count
    monkeypatch.setattr(registry, "source_digest", lambda: "changed")
    assert tune().result.kernels_timed == count


def test_unwritable_cache_is_reported_and_tuning_goes_on(scripted, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("THINBIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    plan = tune()
    assert "could not be kept" in str(plan) and plan["0"].scheme != "float"


@pytest.mark.parametrize(
    ("run", "refusal"),
    [(lambda x, parts, bias: x * 0, "differs from the reference"), (lambda x, parts, bias: 1 / 0, "ZeroDivisionError")],
)
def test_broken_kernel_is_left_out_with_its_reason(scripted, monkeypatch, run, refusal):
    broken = dataclasses.replace(registry.KERNELS["cpu_int8"], name=refusal, bind=lambda _: run)
    monkeypatch.setattr(registry, "KERNELS", {refusal: broken} | registry.KERNELS)
    plan = tune(schemes=["int8"])
    assert plan["0"].scheme == "int8" and refusal not in [name for _, name in plan["0"].kernels]
    assert any(timing.kernel == refusal and refusal in timing.refusal for timing in cache.entries()[0].timings)


def test_stuck_process_is_announced_and_waited_for_only_so_long(monkeypatch, caplog):
    monkeypatch.setattr(cache, "QUIET_SECONDS", 0.01)
    shape, timing = cache.Shape(8, 8, 1, "float32", False), cache.Timing("int8", "decoded", 1.0)
    first, second = (cache.Cache({"device": "one"}) for _ in range(2))

    def stuck():
        assert second.fill(shape, "int8", "decoded", pytest.fail, 0.1) is None
        return timing

    assert first.fill(shape, "int8", "decoded", stuck) == timing and "Waiting for another process" in caplog.text
    assert second.fill(shape, "int8", "decoded", pytest.fail, 0.1) == timing
