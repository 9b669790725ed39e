"""Sweeps with real child processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import snapshot, tiny
from sweeps import blocks, hang_with_a_child, is_gone, squares, write_config
from torch import nn

import thinbit.train
from thinbit import ThinbitError
from thinbit.train.sweep import runner
from thinbit.train.sweep.processes import Launcher
from thinbit.train.sweep.results import Point
from thinbit.train.sweep.subject import subject_of

SMALL = {"device": "cpu", "contexts": 4, "precisions": "bf16", "products": False, "peak_tflops": 1}
pytestmark = pytest.mark.usefixtures("children")


def test_every_way_to_fail_is_a_row():
    def step(model, micro_batch, context, device):
        checkpointing = "forward" in vars(model[0])
        if micro_batch == 2:
            raise ValueError("no such batch")
        if micro_batch == 3:
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGTERM)
        if micro_batch == 4:
            os._exit(0)
        if micro_batch == 6 and not checkpointing:
            torch.empty(1 << 60, dtype=torch.uint8)
        if micro_batch == 7 and checkpointing:
            os.kill(os.getpid(), signal.SIGKILL)
        return squares(model, micro_batch, context, device) * (torch.nan if micro_batch == 5 else 1)

    sweep = thinbit.train.tune(blocks, step, micro_batches=range(1, 8), **SMALL)
    rows = {(t.micro_batch, t.checkpointing): f"{t.status}: {t.reason}" for t in sweep.trials}
    assert rows == {
        (1, False): "ok: None",
        (2, False): "failed: ValueError: no such batch",
        (3, False): "crashed: Terminated: last words",
        (4, False): "crashed: exit code 0",
        (5, False): "failed: the loss is not finite",
        (6, False): "out of memory: None",
        (6, True): "ok: None",
        (7, False): "skipped: micro-batch 6 ran out of memory at context 4",
        (7, True): "out of memory: killed, as the system does when it has no memory left",
    }
    assert "Traceback" in sweep.trials[1].detail and "in step" in sweep.trials[5].detail


def test_a_hang_is_stopped_with_all_that_it_started(tmp_path, monkeypatch):
    subject = subject_of(blocks, lambda *_: hang_with_a_child(tmp_path), None)
    with runner.running(subject, {"device": "cpu", "threads": 1, "compile": False, "max_memory": None}) as running:
        # The time runs out once the step hangs.
        clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: 9.0 * (tmp_path / "pids").exists())
        monkeypatch.setattr("thinbit.train.sweep.processes.time", clock)
        running.launcher.ready(300)
        assert running.trial(Point("bf16", 4, 1), 5).status == "timed out"
    assert all(map(is_gone, (tmp_path / "pids").read_text().split()[1:]))


def test_an_interrupt_leaves_no_process_and_keeps_the_rows(tmp_path):
    def step(model, micro_batch, *rest):
        return hang_with_a_child(tmp_path) if micro_batch == 3 else squares(model, micro_batch, *rest)

    def interrupt():
        while not (tmp_path / "pids").exists():
            time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        thinbit.train.tune(blocks, step, micro_batches=[1, 2, 3], out=tmp_path, **SMALL)
    signal.signal(signal.SIGUSR1, earlier)
    assert all(map(is_gone, (tmp_path / "pids").read_text().split()[1:]))
    assert thinbit.train.tune(blocks, step, micro_batches=2, out=tmp_path, **SMALL).to_dict()["resumed"] == 1
    with pytest.raises(ThinbitError, match="differ in step"):
        thinbit.train.tune(blocks, squares, micro_batches=2, out=tmp_path, **SMALL)


def test_a_caller_that_is_killed_leaves_no_process(tmp_path):
    code = """
import os, pathlib, sys, time
from thinbit.train.sweep.processes import Launcher

def hang(caller=os.getpid(), file=sys.argv[1]):
    pathlib.Path(file).write_text(f"{os.getppid()} {os.getpid()}")
    os.kill(caller, 9)
    time.sleep(600)

launcher = Launcher([])
launcher.set_subject(hang)
launcher.run("operator:call", {}, 300)
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "pids"], check=False).returncode == -signal.SIGKILL
    assert all(map(is_gone, (tmp_path / "pids").read_text().split()))


@pytest.mark.parametrize(("count_answer", "init_answer", "kept"), [(3, 0, 3), (0, 3, 1), (3, 3, 0)])
def test_an_import_that_starts_cuda_is_left_to_the_children(tmp_path, monkeypatch, count_answer, init_answer, kept):
    driver = f"types.SimpleNamespace(cuDeviceGetCount=lambda _: {count_answer}, cuInit=lambda _: {init_answer})"
    (tmp_path / "eager.py").write_text(f"import ctypes, types\nctypes.CDLL = lambda *_: {driver}")
    monkeypatch.syspath_prepend(tmp_path)
    launcher = Launcher(["csv", "eager", "wave"])
    assert launcher.ready(300) and launcher.preloaded == kept and bool(launcher.notes()) == (kept < 3)
    launcher.close()


def test_the_users_module_and_optimizer_are_used_and_left_as_they_were(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self):
            with Path(tmp_path / "steps").open("a") as file:
                file.write(".")
            super().step()

    model = nn.Linear(8, 24).eval()
    thinbit.train.convert(model, "mxfp8")
    before, random = snapshot(model), torch.get_rng_state()
    options = SMALL | {"products": True, "micro_batches": 3, "optimizer": lambda parameters: Counting(parameters, 0.1)}
    sweep = thinbit.train.tune(model, squares, **options)
    assert snapshot(model) == before and torch.equal(random, torch.get_rng_state())
    assert len((tmp_path / "steps").read_text()) == 2 + len(sweep.best.steps)
    assert sweep.best.tflops * 1e12 == pytest.approx(6 * 8 * 24 * sweep.best.tokens_per_second)
    rows = sweep.to_dict()["products"]["rows"]
    assert [row["shape"] for row in rows] == [[12, 8, 24], [12, 24, 8], [24, 12, 8]]
    assert all(row["microseconds"]["bf16"] > 0 and row["microseconds"]["float32"] > 0 for row in rows)


def test_a_recipe_that_converts_nothing_does_not_win():
    sweep = thinbit.train.tune(tiny("llama"), micro_batches=[1, 2], **SMALL | {"precisions": "fp8,bf16"})
    assert [(t.precision, t.status) for t in sweep.trials[:2]] == [("fp8", "skipped"), ("fp8", "ok")]
    assert sweep.best.precision == "bf16" and str(sweep).count("converts no layer") == 2


def test_a_memory_cap_counts_as_out_of_memory():
    sweep = thinbit.train.tune(blocks, squares, micro_batches=1, max_memory=1e6, **SMALL)
    assert [t.status for t in sweep.trials] == ["out of memory"] * 2 and sweep.best is None and sweep.code is None


def test_compiling_ahead_runs_the_step_on_one_block(tmp_path):
    def step(model, micro_batch, context, device):
        (tmp_path / f"{micro_batch} {len(model.model.layers)} {'forward' in vars(model.model.layers[0])}").touch()
        return model.lm_head.weight.sum()

    subject = subject_of(write_config(tmp_path), step, None)
    with runner.running(subject, {"device": "cpu", "threads": 1, "compile": True, "max_memory": None}) as running:
        running.precompile([(Point("bf16", 4, size), 2) for size in (1, 2)], room=1, seconds=300)
    assert sorted(file.name for file in tmp_path.glob("* *")) == ["1 1 True", "2 1 True"]


@pytest.mark.parametrize(
    ("model", "step", "message"),
    [
        (None, None, "model: .* Give a function"),
        (blocks, None, "step: is needed for a Sequential"),
        (blocks, lambda model: 0, "step: too many positional"),
        (lambda: 1 / 0, squares, "its function fails .ZeroDivisionError"),
        (lambda: "net", squares, "returned str"),
        (lambda: os._exit(3), squares, "cannot be built .crashed: exit code 3"),
        (blocks, lambda *_, lock=threading.Lock(): lock, "cannot be sent to a child"),  # noqa: B008
    ],
)
def test_a_model_that_cannot_be_tried_is_refused(model, step, message):
    with pytest.raises(ThinbitError, match=message):
        thinbit.train.tune(model, step, **SMALL)


def test_lora_with_bf16_state_runs_and_so_does_its_code(tmp_path):
    options = SMALL | {"precisions": "mxfp8", "methods": "lora", "optimizer_states": "bf16"}
    sweep = thinbit.train.tune(write_config(tmp_path), micro_batches=1, **options)
    assert [(trial.status, trial.fused) for trial in sweep.trials] == [("ok", True)], sweep
    exec(sweep.code, scope := {"model": tiny("llama")})
    assert scope["train_step"](torch.arange(8)[None]).isfinite()
    states = scope["optimizer"].state
    assert {states[each]["exp_avg"].dtype for each in states} == {torch.bfloat16}
    assert all(("lora_" in name) == (each in states) for name, each in scope["model"].named_parameters())
