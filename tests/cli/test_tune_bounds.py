"""`thinbit tune`: its log, its time limit, what a second run reuses, and the order of saving and reporting."""

import itertools
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import save_with_tokenizer, tiny

from thinbit.autotune import curve
from thinbit.measure import cache
from thinbit.quantization import reuse
from thinbit.recipes import data, tune, workload

COMMAND = shlex.split("tune float --text text.txt --scheme int4:g32 --budget inf --out")


@pytest.fixture(autouse=True)
def folder(scripted, tmp_path):
    save_with_tokenizer(tiny("llama"), tmp_path / "float")
    (tmp_path / "text.txt").write_text(" ".join(str(number**2) for number in range(400)))
    return tmp_path


def test_each_stage_logs_one_line_and_the_summary_names_kernels_in_words(thinbit):
    out = thinbit(*COMMAND, "out")
    stages = [re.fullmatch(r"\[ *\d+ s\] (.*)", line)[1] for line in thinbit.err.splitlines()]
    assert stages[-4:] == ["Calibrating", "Verifying error", "Timing the whole model", "Saving"]
    assert "Timing kernels" in stages and not re.search(r"simd_|cpu_int", out)


def test_a_second_run_reuses_the_calibration_unless_the_text_or_the_file_changed(thinbit, folder):
    assert tune.REUSED not in thinbit(*COMMAND, "one")
    assert tune.REUSED in thinbit(*COMMAND, "two") and "Calibrating" not in thinbit.err
    one, two = (load_file(folder / name / "model.safetensors") for name in ("one", "two"))
    assert one.keys() == two.keys() and all(torch.equal(one[name], two[name]) for name in one)

    (file,) = cache.folder().glob(cache.CALIBRATIONS)
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert tune.REUSED not in thinbit(*COMMAND, "three")
    (folder / "text.txt").write_text(" ".join(str(number**3) for number in range(400)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reuse, "MAX_BYTES", file.stat().st_size * 3 // 2)
        assert tune.REUSED not in thinbit(*COMMAND, "four")
    assert len([*cache.folder().glob(cache.CALIBRATIONS)]) == 1 and not file.exists()
    thinbit("cache", "--clear")
    assert not [*cache.folder().glob(cache.CALIBRATIONS)]


def test_an_impossible_size_is_refused_before_any_stage(refusal, scripted):
    assert "--bits: 2 allows" in refusal(*shlex.split("tune float --out out --bits 2")) and not scripted.timed


def test_a_slow_machine_gets_less_text_within_a_time_limit(thinbit, monkeypatch):
    monkeypatch.setattr(data.timing, "seconds", lambda *_: 100.0)
    assert "allowed only 512 tokens" in thinbit(*COMMAND, "out", "--time-limit", "1000")


@pytest.mark.parametrize(("steps", "on_samples"), [(3, True), (40, False)])
def test_a_model_that_writes_slowly_is_stopped(thinbit, monkeypatch, steps, on_samples):
    clock = itertools.chain([0.0] * steps, itertools.repeat(1e9))
    monkeypatch.setattr(data.corpus, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    out = thinbit(*shlex.split("tune float --scheme int4:g32 --budget inf --time-limit 1000 --out out"))
    assert "allowed only" in out and (tune.ON_SAMPLES in out) == on_samples


@pytest.mark.parametrize(("given", "tokens"), [([], 9), (["--new-tokens", "20"], 20)])
def test_a_model_that_decodes_slowly_is_timed_on_fewer_tokens(thinbit, monkeypatch, given, tokens):
    monkeypatch.setattr(workload, "time", SimpleNamespace(monotonic=itertools.count(0, 2100).__next__))
    assert f"and {tokens} new tokens" in thinbit(*COMMAND, "out", "--time-limit", "1000000", *given)


def test_the_model_is_saved_before_the_report_measures_anything(thinbit, folder, monkeypatch):
    seen, time_plans = [], curve.time_plans
    monkeypatch.setattr(curve, "time_plans", lambda *a: seen.append((folder / "out").exists()) or time_plans(*a))
    thinbit(*shlex.split("tune float --text text.txt --out out --budget 0.0005 --report r.html"))
    page = (folder / "r.html").read_text()
    assert seen and all(seen) and "model.layers.*.mlp.down_proj" in page
    mixed = re.findall(r"<td>mixed</td>.*<code>(.*)</code>", page)
    assert mixed and all(re.fullmatch(r"--budget [\d.e-]+", each) for each in mixed)
