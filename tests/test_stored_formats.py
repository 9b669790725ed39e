"""Files in the first version of each stored format open whole. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import mlp

import thinbit
from thinbit.measure import cache
from thinbit.train.sweep.store import Store

STORED = Path(__file__).parent / "data/version_1"


@pytest.mark.parametrize("name", ["checkpoint", "experts"])
def test_a_checkpoint_gives_the_logits_that_it_did(name):
    model, then = thinbit.load(STORED / name), load_file(STORED / f"{name}.safetensors")
    torch.testing.assert_close(model(then["ids"]).logits, then["logits"], atol=1e-4, rtol=1e-4)
    stored = json.loads((STORED / name / "plan.json").read_text())["layers"]
    assert [(layer.name, layer.scheme) for layer in thinbit.Plan.of(model)] == [
        (e["name"], e["scheme"]) for e in stored
    ]


def test_a_plan_keeps_every_field_and_applies():
    plan = thinbit.Plan.load(STORED / "plan.json")
    assert json.loads(json.dumps(plan.to_dict())) == json.loads((STORED / "plan.json").read_text())
    model = torch.nn.Sequential(mlp(64, 32)[0], mlp(32, 8)[0])
    assert (
        [layer.scheme for layer in thinbit.quantize(model, plan)] == [layer.scheme for layer in plan] != ["float"] * 2
    )


def test_a_cache_keeps_every_timing(monkeypatch):
    monkeypatch.setenv("THINBIT_CACHE_DIR", str(STORED / "cache"))
    stored = [json.loads(file.read_text())["timings"] for file in (STORED / "cache").iterdir()]
    found = [[vars(timing) for timing in entry.timings] for entry in cache.entries()]
    assert len(stored) == 2 and sorted(found, key=str) == sorted(stored, key=str)


def test_the_results_of_train_tune_keep_their_trials(tmp_path):
    file = Path(shutil.copy(STORED / "tune_results.json", tmp_path))
    (trial,) = Store(tmp_path, fresh=False).earlier["trials"]
    assert [trial] == json.loads(file.read_text())["trials"]
