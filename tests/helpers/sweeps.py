"""Small subjects for the training tuner, which its children can import, and ways to run it cheaply."""

import json
import os
import signal
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from thinbit.train.sweep.processes import Launcher, Outcome

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    return str(folder / "config.json")


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(2)))


def squares(model, micro_batch, context, device):
    return model(torch.randn(micro_batch, context, 8, device=device)).float().square().mean()


def is_gone(pid, seconds=30):
    """A process whose parent is gone may stay a zombie, where nothing reaps."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


class SharedLauncher(Launcher):
    """Serves many sweeps, since its imports take longer than their trials."""

    def __init__(self):
        super().__init__(["thinbit.train.sweep.survey", "torch._dynamo", "transformers.models.llama.modeling_llama"])

    def close(self):
        pass

    def _ask(self, request):
        """The tests' interrupt waits for the answer, which the next sweep would otherwise read."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        try:
            return super()._ask(request)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


@contextmanager
def shared_launcher():
    launcher = SharedLauncher()
    try:
        yield launcher
    finally:
        Launcher.close(launcher)


class ScriptedDevice:
    """Stands in for the children. An 80 GB device, on which a step takes 0.1 s and 1 s for 100,000 tokens."""

    def __init__(self, monkeypatch):
        self.tried, self.precompiled, self.tasks = [], [], []
        self.clock, self.room = 0.0, 80e9
        self.key = {"device": "scripted", "thinbit": "0.1.0", "training code": "a", "model": "a"}
        self.peak = {"tflops": 1000, "source": "rated"}
        self.flops = {"weight_flops": 3e9, "attention_flops": 1e9}
        self.extras, self.killed, self.hangs = {}, set(), False
        self.before = lambda point: None
        self.slowdown = lambda point: 1.0
        self.launcher = self
        monkeypatch.setattr("thinbit.train.sweep.api.running", lambda *_: nullcontext(self))
        for module in ("api", "search"):
            monkeypatch.setattr(f"thinbit.train.sweep.{module}.time", self)
        monkeypatch.setattr("thinbit.train.sweep.search.precompile_slots", lambda: 8)
        for module in ("api", "store"):
            monkeypatch.setattr(f"thinbit.train.sweep.{module}.plot", lambda results: b"plot")

    def monotonic(self):
        return self.clock

    def ready(self, seconds):
        return True

    def notes(self):
        return []

    def dismiss(self, **ending):
        pass

    def need(self, point):
        per_token = {"bf16": 1.2e6, "fp8": 0.7e6}[point.precision] / (8 if point.checkpointing else 1)
        return int(8e9 + per_token * point.tokens)

    def alone(self, task, seconds, **arguments):
        self.tasks.append(task.partition(":")[2])
        if self.tasks[-1] == "time_gemms":
            self.clock += 3
            return Outcome("ok", {"rows": []})
        layers = [{"name": "head", "inputs": 8, "outputs": 8, "rows": 1, "calls": 1}]
        counts = self.flops | {"layers": layers, "fused_layers": layers}
        model = {"name": "scripted", "parameters": 5e8, "frozen_parameters": 0, "stacks": {"": 2}, "from_config": True}
        model |= {"has_loss_function": False, "own_step": True, "own_optimizer": False}
        found = {"key": dict(self.key), "model": model, "available_bytes": self.room}
        found |= {"peak": self.peak}
        if self.hangs:
            self.clock += seconds
            return Outcome("timed out", found, f"stopped after {seconds:.0f} s")
        return Outcome("ok", found | {"arithmetic": dict.fromkeys(map(str, arguments["contexts"]), counts)})

    def precompile(self, needs, room, seconds):
        self.precompiled.append([point for point, _ in needs])

    def trial(self, point, seconds):
        self.before(point)
        self.tried.append(point)
        self.clock += min(seconds, 10)
        if seconds < 10:
            return Outcome("timed out")
        if point in self.killed:
            return Outcome("out of memory", reason="killed", killed=True)
        if self.need(point) > self.room:
            return Outcome("out of memory")
        step = 0.1 + point.tokens / 1e5 * (1.3 if point.checkpointing else 1) / (1.5 if point.precision == "fp8" else 1)
        steps = [step * self.slowdown(point) * wobble for wobble in (0.999, 1, 1.001)]
        values = {"steps": steps, "peak_bytes": self.need(point), "fixed_bytes": int(8e9), "warmup_seconds": 1.0}
        return Outcome("ok", values | {"compiled": point.precision == "bf16" or point.max_autotune} | self.extras)


def hang_with_a_child(folder):
    """Writes the pids of this process's parent, itself and a child of its own, and never returns."""
    if not (child := os.fork()):
        time.sleep(600)
        os._exit(0)
    (folder / "partial").write_text(f"{os.getppid()} {os.getpid()} {child}")
    (folder / "partial").rename(folder / "pids")
    time.sleep(600)
