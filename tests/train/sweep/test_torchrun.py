import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import sweeps

SCRIPT = """
import json, os, pathlib, time, torch
import thinbit.train
from sweeps import blocks, squares
from thinbit.cli import train_tune

def step(model, micro_batch, context, device):
    checkpointing = "forward" in vars(model[0])
    if micro_batch == 2 and os.environ["RANK"] == "1":
        os._exit(3)
    if micro_batch == 3 and not checkpointing:
        time.sleep(600) if os.environ["RANK"] == "0" else torch.empty(1 << 60, dtype=torch.uint8)
    assert not torch.distributed.is_initialized() or hasattr(model, "reshard")
    return squares(model, micro_batch, context, device)

def tune(model, tune=thinbit.train.tune, **options):
    sweep = tune(blocks, step, **options)
    pathlib.Path(f"{os.environ['RANK']}.txt").write_text(str(sweep))
    return sweep

thinbit.train.sweep.api.tune = tune
options = {"micro_batches": ["1,2,3"], "contexts": ["4"], "precisions": ["bf16"], "products": False, "device": "cpu"}
train_tune.train_tune("blocks", **options, price=2, out=pathlib.Path("out"), json=True)
"""


def test_two_ranks_share_a_sweep_and_survive_each_others_failures(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = os.pathsep.join([str(Path(sweeps.__file__).parent), *filter(None, sys.path)])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} script.py"
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout)
    assert [(row["micro_batch"], row["status"], row["reason"]) for row in results["trials"]] == [
        (1, "ok", None),
        (2, "crashed", "rank 1: exit code 3"),
        (3, "out of memory", "rank 1"),
        (3, "ok", None),
    ]
    best, (cost,) = results["best"], results["costs"]
    assert best["tokens_per_second"] == pytest.approx(2 * best["micro_batch"] * 4 / best["step_seconds"])
    assert cost["dollars"] == pytest.approx(cost["hours"] * 2 * 2) and "shard(model)" in results["code"]
    assert (tmp_path / "0.txt").read_text() == (tmp_path / "1.txt").read_text()
    assert json.loads((tmp_path / "out/tune_results.json").read_text()) == results
