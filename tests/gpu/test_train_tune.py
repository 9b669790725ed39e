import pytest
import torch
from sweeps import blocks, squares, write_config

import thinbit.train


def small_config(folder):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
    return write_config(folder, vocab_size=512, **sizes)


def test_a_compiled_sweep(tmp_path):
    options = {"precisions": "bf16", "max_autotune": False, "products": False}
    sweep = thinbit.train.tune(small_config(tmp_path), micro_batches=[4, 8], contexts=256, **options)
    assert [(trial.status, trial.compiled, trial.fused) for trial in sweep.trials] == [("ok", True, False)] * 2, sweep


def test_a_fused_sweep_with_its_retry_and_its_gemms(tmp_path):
    sweep = thinbit.train.tune(small_config(tmp_path), micro_batches=4, contexts=256, precisions="fp8", out=tmp_path)
    results = sweep.to_dict()
    assert all(trial.ok and 0 < trial.mfu_without_attention < trial.mfu < 2 for trial in sweep.trials), sweep
    assert [(trial.compiled, trial.fused) for trial in sweep.trials] == [(False, True)]
    assert results["arithmetic"]["256"]["attention_flops"] == pytest.approx(12 * 2 * 512 * 256, rel=1e-3)
    assert results["retries"][0]["status"] == "ok" and results["products"]["unfinished"] is None, sweep
    backends = {"cuBLAS bf16", "Triton bf16"}
    if torch.cuda.get_device_capability() >= (9, 0):
        backends |= {"fp8 by tensor", "fp8 by row"}
    assert all(backends <= row["microseconds"].keys() for row in results["products"]["rows"]), sweep


def test_a_sweep_of_lora_with_bf16_state(tmp_path):
    options = {"methods": "lora", "optimizer_states": "bf16", "compile": False, "products": False}
    sweep = thinbit.train.tune(small_config(tmp_path), micro_batches=4, contexts=256, precisions="fp8", **options)
    assert [(trial.status, trial.fused, trial.lora) for trial in sweep.trials] == [("ok", True, True)], sweep


def test_running_out_of_gpu_memory_is_a_row():
    options = {"contexts": 4096, "precisions": "bf16", "compile": False, "products": False}
    sweep = thinbit.train.tune(blocks, squares, micro_batches=[1, 1 << 14], max_memory=1e9, **options)
    assert [trial.status for trial in sweep.trials] == ["ok", "out of memory", "out of memory"]
