"""The sweep's decisions, on a scripted device."""

import errno
import json

import pytest
import torch
from sweeps import blocks, squares

import thinbit.train
from thinbit import ThinbitError
from thinbit.train.sweep.plot import plot
from thinbit.train.sweep.prepare import PARTLY_EAGER
from thinbit.train.sweep.results import Point, Trial, cost
from thinbit.train.sweep.search import why_hopeless
from thinbit.train.sweep.store import opened

GRID = {"micro_batches": [8, 16, 24, 32, 48, 64], "contexts": [1024, 2048], "device": "cpu"}


def tune(**options):
    return thinbit.train.tune(blocks, squares, **GRID | options)


def test_no_trial_is_spent_on_what_cannot_fit_and_none_that_fits_is_skipped(device):
    sweep = tune()
    assert all(device.need(point) <= 80e9 for point in device.tried)
    assert all(trial.ok == (device.need(trial.point) <= 80e9) for trial in sweep.trials)
    skipped = {trial.point for trial in sweep.trials if trial.status == "skipped"}
    assert {point[:3] for point in device.tried if point.checkpointing} == {point[:3] for point in skipped}
    assert len(skipped) == 5 and len(sweep.trials) == 24 + 5
    assert "would need about 86.64 GB of 80.00" in str(sweep)
    assert sweep.best.point == Point("fp8", 2048, 48)
    assert plot(sweep._results).startswith(b"\x89PNG")


def test_a_row_has_its_rates_and_the_report_says_how_they_were_made(device):
    sweep = tune(micro_batches=10, contexts=1000, precisions="bf16")
    (row,) = sweep.trials
    assert (row.step_seconds, row.tokens_per_second) == pytest.approx((0.2, 50_000))
    assert (row.tflops, row.mfu, row.mfu_without_attention) == pytest.approx((200, 0.2, 0.15))
    assert "3B + 1B at context 1000" in str(sweep) and "1000 TFLOP/s, the card's rated" in str(sweep)


def test_an_out_of_memory_rules_out_larger_points_only():
    trials = [Trial(precision="bf16", context=2048, micro_batch=16, status="out of memory")]
    assert why_hopeless(Point("bf16", 2048, 24), trials, 1) and why_hopeless(Point("bf16", 4096, 8), trials, 1)
    for point in [("bf16", 2048, 8), ("bf16", 1024, 32), ("fp8", 2048, 24), ("bf16", 2048, 24, True)]:
        assert why_hopeless(Point(*point), trials, 1) is None


def test_one_peak_predicts_nothing():
    row = {"precision": "bf16", "context": 4, "status": "ok", "fixed_bytes": 100}
    trials = [Trial(**row, micro_batch=1, peak_bytes=200), Trial(**row, micro_batch=2, peak_bytes=210)]
    assert why_hopeless(Point("bf16", 4, 32), trials[1:], 300) is None
    assert why_hopeless(Point("bf16", 4, 32), trials, 509) and not why_hopeless(Point("bf16", 4, 32), trials, 510)


def test_a_step_whose_operations_are_not_counted_has_no_rates(device):
    device.flops = {"weight_flops": 0, "attention_flops": 0}
    sweep = tune(micro_batches=8)
    assert sweep.best.ok and (sweep.best.tflops, sweep.best.mfu, sweep.best.mfu_without_attention) == (None,) * 3
    assert "0.0%" not in str(sweep) and "knows none of the step's operations" in str(sweep)


def test_a_row_says_when_it_was_not_all_compiled_or_converted_no_layer(device):
    device.extras = {"notes": [PARTLY_EAGER], "converted_layers": 0}
    report = str(tune(micro_batches=8, contexts=1024, precisions="fp8"))
    assert "so it computes in bf16; partly uncompiled" in report and "recompile_limit" in report


def test_a_time_limit_goes_to_the_likely_best_and_a_later_run_does_the_rest(device, tmp_path):
    sweep = tune(time_limit=45, out=tmp_path)
    assert device.clock == 45 and sweep.best.point == Point("fp8", 1024, 64)
    assert sum(trial.ok for trial in sweep.trials) == 4 and {t.precision for t in sweep.trials if t.ok} == {
        "bf16",
        "fp8",
    }
    assert "timed out" not in str(sweep) and "Not all GEMMs were timed" in str(sweep)
    done, device.tried = {trial.point for trial in sweep.trials if trial.ok}, []
    assert tune(out=tmp_path).best.point == Point("fp8", 2048, 48) and done.isdisjoint(device.tried)


def test_it_resumes_after_an_interrupt_and_keeps_trials_outside_a_narrower_grid(device, tmp_path):
    def interrupt(point):
        if len(device.tried) == 7:
            raise KeyboardInterrupt

    device.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(out=tmp_path)
    device.before = lambda point: None
    whole = tune(out=tmp_path)
    assert len(device.tried) == len(set(device.tried)) == 24 and "7 of the rows come from" in str(whole)
    assert tune(out=tmp_path, precisions="bf16", micro_batches=8).best.point == Point("bf16", 2048, 8)
    assert tune(out=tmp_path).trials == whole.trials and len(device.tried) == 24
    assert json.loads((tmp_path / "tune_results.json").read_text())["best"]["micro_batch"] == 48


def test_a_resumed_row_keeps_the_peak_that_was_measured_with_it(device, tmp_path):
    device.peak = {"tflops": 500, "source": "measured"}
    first = tune(out=tmp_path, micro_batches=8).best
    device.peak = {"tflops": 400, "source": "measured"}
    assert tune(out=tmp_path, micro_batches=8).best.mfu == first.mfu
    device.peak = {"tflops": 250, "source": "given"}
    assert tune(out=tmp_path, micro_batches=8).best.mfu == pytest.approx(2 * first.mfu)


def test_an_out_of_memory_is_tried_again_only_with_more_memory(device, tmp_path):
    options = {"micro_batches": 64, "contexts": 1024, "precisions": "bf16", "out": tmp_path}
    assert tune(**options).best.checkpointing and tune(**options).best.checkpointing and len(device.tried) == 2
    device.room = 140e9
    assert not tune(**options).best.checkpointing


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "cannot be read"),
        (lambda text: "[1]", "not written by train-tune"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: text.replace('"status": "ok"', '"status": 3'), "damaged"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_replaced_only_when_asked(device, tmp_path, spoil, message):
    tune(out=tmp_path, micro_batches=8)
    file = tmp_path / "tune_results.json"
    file.write_text(spoiled := spoil(file.read_text()))
    with pytest.raises(ThinbitError, match=message):
        tune(out=tmp_path, micro_batches=8)
    assert file.read_text() == spoiled
    assert tune(out=tmp_path, micro_batches=8, fresh=True).best.ok and len(device.tried) == 8


def test_a_killed_trial_and_those_skipped_for_it_are_tried_again(device, tmp_path):
    options = {"micro_batches": [8, 16, 24], "contexts": 1024, "precisions": "bf16", "out": tmp_path}
    device.killed = {Point("bf16", 1024, 16)}
    assert [t.status for t in tune(**options).trials if not t.checkpointing] == ["ok", "out of memory", "skipped"]
    device.killed = set()
    assert [t.status for t in tune(**options).trials] == ["ok"] * 3


def test_a_second_run_is_kept_out_of_the_folder(device, tmp_path):
    def second(point):
        with pytest.raises(ThinbitError, match="another train-tune is using it"):
            tune(out=tmp_path, fresh=True)

    device.before = second
    assert tune(out=tmp_path, micro_batches=8).best.ok
    assert sorted(file.name for file in tmp_path.iterdir()) == ["tune_results.json", "tune_results.png"]


def test_a_run_that_writes_nothing_leaves_no_folder(tmp_path):
    with opened(tmp_path / "new" / "out", fresh=False):
        pass
    assert not any(tmp_path.iterdir())


def test_a_foreign_plot_is_replaced_only_when_asked_and_no_stale_plot_stays(device, tmp_path):
    def interrupt(point):
        if device.tried:
            raise KeyboardInterrupt

    (picture := tmp_path / "tune_results.png").write_text("mine")
    with pytest.raises(ThinbitError, match="fresh=True"):
        tune(out=tmp_path)
    assert picture.read_text() == "mine"
    device.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(out=tmp_path, fresh=True)
    assert [file.name for file in tmp_path.iterdir()] == ["tune_results.json"]


def test_rows_name_the_hang_that_used_up_the_time_limit(device):
    device.hangs = True
    rows = tune(time_limit=10).trials
    assert all("hung or was slow in one forward pass at context 1024, stopped after 10 s" in t.reason for t in rows)


def test_the_results_say_where_the_time_went(device):
    sweep = tune(micro_batches=8, compile=True)
    assert sweep.to_dict()["stage_seconds"] == {"start": 0, "trials": 40, "max_autotune": 10, "products": 3}
    assert "40 s for the trials, 10 s for max-autotune, 3 s for the GEMMs." in str(sweep)
    assert list(tune(micro_batches=8, products=False).to_dict()["stage_seconds"]) == ["start", "trials"]


def test_a_file_of_the_first_layout_resumes_and_says_that_another_version_timed_it(device, tmp_path):
    device.key = {"device": "scripted", "thinbit": "0.1.0+9247b276", "model": "a", "step": "dropped since"}
    options = {"micro_batches": 64, "contexts": 1024, "precisions": "bf16", "out": tmp_path}
    device.killed = {Point("bf16", 1024, 64)}
    tune(**options)
    device.key = {"device": "scripted", "thinbit": "0.1.0", "model": "a", "training code": "a"}
    upgraded = tune(**options)
    assert upgraded.to_dict()["resumed"] == 1 and "Another version of thinbit" in str(upgraded)
    assert "Another version" not in str(tune(**options))
    device.key["model"] = "b"
    with pytest.raises(ThinbitError, match="differ in model"):
        tune(**options)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks_takes_a_run(device, tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    assert tune(out=tmp_path, micro_batches=8).best.ok


def test_trials_with_other_flops_are_not_reused(device, tmp_path):
    tune(out=tmp_path, micro_batches=8)
    device.flops["weight_flops"] *= 2
    with pytest.raises(ThinbitError, match="differ in FLOPs at context 2048"):
        tune(out=tmp_path, micro_batches=8, contexts=[512, 2048])


def test_trials_of_another_model_or_setting_are_not_reused(device, tmp_path):
    tune(out=tmp_path, micro_batches=8)
    device.key["model"] = "b"
    with pytest.raises(ThinbitError, match="differ in model, compile"):
        tune(out=tmp_path, micro_batches=8, compile=True)


@pytest.mark.parametrize(
    ("tuned", "again", "runs", "kept"),
    [(1.1, 1, 2, False), (0.995, 1, 2, False), (0.95, 0.96, 3, False), (0.95, 1, 3, True)],
)
def test_max_autotune_is_kept_only_beyond_noise(device, tmp_path, tuned, again, runs, kept):
    device.slowdown = lambda point: tuned if point.max_autotune else again if len(device.tried) > 1 else 1
    options = {"micro_batches": 8, "contexts": 1024, "precisions": "fp8", "compile": True, "out": tmp_path}
    sweep = tune(**options)
    assert sweep.best.max_autotune == ("max-autotune" in sweep.code) == ("max-autotune is kept" in str(sweep)) == kept
    assert tune(**options).best == sweep.best
    assert len(device.tried) == runs and device.tasks.count("time_gemms") == 1


def test_only_what_compiles_is_compiled_ahead_and_only_once(device):
    tune(compile=True)
    (points,) = device.precompiled
    assert len(points) == 12 and {point.precision for point in points} == {"bf16"}


def test_prices(device):
    costs = [cost(tokens, 130_584, 2.99, 1) for tokens in (20e9, 50e9)]
    assert [(round(each["hours"], 1), round(each["dollars"])) for each in costs] == [(42.5, 127), (106.4, 318)]
    assert cost(20e9, 8 * 130_584, 2.99, 8)["dollars"] == pytest.approx(costs[0]["dollars"])
    device.slowdown = lambda point: 50_000 / 130_584
    sweep = tune(micro_batches=10, contexts=1000, precisions="bf16", tokens="20B, 5e10", price=2.99)
    rows = [line.split() for line in str(sweep).splitlines()]
    assert ["20B", "42.5", "$127"] in rows and ["50B", "106.4", "$318"] in rows


def test_each_method_and_optimizer_state_has_its_own_rows_and_they_resume(device, tmp_path):
    device.slowdown = lambda point: 0.5 if point.lora else 0.9 if point.bf16_state else 1
    options = {"micro_batches": 8, "contexts": 1024, "max_autotune": False, "out": tmp_path}
    thinbit.train.tune(blocks, squares, **options)
    sweep = thinbit.train.tune(blocks, squares, **options, methods="full,lora", optimizer_states=["float32", "BF16"])
    assert len(device.tried) == len({trial.setup for trial in sweep.trials}) == 8
    assert sweep.best.setup == "fp8, LoRA" and "Training all weights: fp8, bf16 state, context 1024" in str(sweep)
    assert sweep.best.tflops == pytest.approx(sweep.best.speed * (2e9 + 1e9) / 1e12)
    for wrong in ({"methods": "qlora"}, {"optimizer_states": "bf16", "optimizer": torch.optim.SGD}):
        with pytest.raises(ThinbitError, match=next(iter(wrong))):
            thinbit.train.tune(blocks, squares, **wrong)


def test_the_plot_names_a_failed_trial_and_draws_only_speeds(device, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: figures.append(self))
    sweep = thinbit.train.tune(blocks, squares, micro_batches=[8, 4096], contexts=1024, precisions="fp8")
    plot(sweep._results)
    speed, memory = figures[0].axes
    assert {x for line in speed.lines for x in line.get_xdata()} == {8}
    assert memory.get_xlabel().endswith("fp8: no result at 4096")
