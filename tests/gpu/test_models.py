import copy
import json
import math

import pytest
import torch
from hopper_cases import card
from support import batch_for, mlp, relative, save_with_tokenizer, snapshot, tiny

import thinbit
from thinbit.cli.main import run
from thinbit.measure import cache
from thinbit.nn import quantize


@pytest.mark.parametrize("scheme", ["int8", "int4:g32", "fp8+fp8"])
def test_moving_between_devices_changes_kernels_and_keeps_the_weight(scheme):
    model, ids = tiny("llama"), batch_for("llama")["input_ids"]
    thinbit.quantize(model, scheme)
    expected, weight = model(ids).logits, model.lm_head.weight.clone()
    model.cuda()
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert not thinbit.Plan.of(model)["lm_head"].kernels[0][1].startswith("cpu")
    assert torch.equal(model.lm_head.weight.clone().cpu(), weight)
    assert relative(model(ids.cuda()).logits.cpu(), expected) < 0.1
    assert torch.equal(model.cpu()(ids).logits, expected)


def test_input_on_another_device_is_refused():
    model = mlp(64, 64).cuda()
    thinbit.quantize(model, "int8")
    with pytest.raises(thinbit.ThinbitError, match="on cpu"):
        model(torch.randn(1, 64))


@pytest.mark.parametrize("scheme", ["int8", "fp8+fp8"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiles_whole(scheme, mode):
    model = mlp(256, 512, 64, dtype=torch.bfloat16).cuda()
    thinbit.quantize(model, scheme)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    with torch.no_grad():
        for rows in (1, 1, 1, 40, 40, 40):
            x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("scheme", ["int8", "int8+int8", "fp8+fp8"])
def test_autocast_and_input_gradient(scheme):
    plain = mlp(256, 64).cuda()
    model = copy.deepcopy(plain)
    thinbit.quantize(model, scheme)
    x = torch.randn(5, 256, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        y, expected = model(x), plain(x)
    assert y.dtype == expected.dtype == torch.float16
    assert relative(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0]) < 0.06


def test_failure_brings_large_weights_back_from_the_host(monkeypatch):
    model = mlp(2048, 2048, 2048, 2048, 8).cuda()
    before, store = snapshot(model), quantize.store

    def failing(site, *arguments):
        if site.name == "6":
            raise torch.OutOfMemoryError("no room")
        return store(site, *arguments)

    monkeypatch.setattr("thinbit.nn.quantize.store", failing)
    with pytest.raises(thinbit.ThinbitError, match="6: out of memory"):
        thinbit.quantize(model, "fp8")
    assert snapshot(model) == before and model[2].weight.is_cuda


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_graph_loop_gives_the_tokens_of_transformers(kind):
    model, prompt = tiny(kind, initializer_range=0.3).cuda(), batch_for(kind, 1)["input_ids"].cuda()
    thinbit.quantize(model, "int8")
    expected = model.generate(prompt, max_new_tokens=20, min_new_tokens=0, do_sample=False, eos_token_id=319)[0, 12:]
    assert len(set(expected.tolist())) > 5
    generator = thinbit.Generator(model)
    assert torch.equal(generator.generate(prompt, 20, stop_tokens=319)[0, 12:], expected)
    assert generator.loop == {"llama": "Llama", "gpt2": "CUDA graph"}[kind]
    assert torch.equal(generator.generate(prompt, 1)[0, 12:], expected[:1])


def test_model_that_cannot_be_captured_says_so_and_still_samples():
    for rope, loop in (("dynamic", "transformers"), ("linear", "CUDA graph")):
        model = tiny("gemma", rope_parameters={"rope_type": rope, "factor": 2.0, "rope_theta": 1e4}).cuda()
        with pytest.warns(UserWarning, match="through transformers"):
            generator = thinbit.Generator(model)
        assert len(generator.generate([3, 4], 8, temperature=1.0, stop_tokens=())) == 10 and generator.loop == loop


def test_autoquant_times_every_gpu_kernel_and_holds_its_budget():
    plain = mlp(1024, 2048, 1024, dtype=torch.bfloat16).cuda()
    model, batches = copy.deepcopy(plain), torch.randn(7, 4, 1024, device="cuda", dtype=torch.bfloat16)
    state = torch.cuda.get_rng_state()
    plan = thinbit.autoquant(model, batches[:6].unbind(), budget=0.03, max_bytes=5_000_000)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert plan.result.bytes <= 5_000_000 and 0 < relative(model(batches[6]), plain(batches[6])) <= 0.03
    timings = [timing for entry in cache.entries() for timing in entry.timings]
    assert [timing for timing in timings if timing.retry] == []
    expected = {"triton_dynamic", "scaled_mm"}
    if card() == (9, 0):
        expected |= {"hopper_weight_only", "hopper_weight_only_3", "hopper_8bit", "hopper_8bit_2"}
    else:
        expected |= {"portable_weight_only", "portable_widen", "portable_8bit"}
    expected -= {"scaled_mm"} if card() < (8, 9) else set()
    assert expected <= {timing.kernel for timing in timings if timing.microseconds}


def test_command_line_from_tune_to_generate(tmp_path, capsys):
    model = tiny("llama", hidden_size=128, intermediate_size=128).bfloat16()  # no padding in the tiled layout
    source, out = save_with_tokenizer(model, tmp_path / "float"), str(tmp_path / "out")
    assert run(["tune", source, "--out", out, "--max-size", "300kB", "--scheme", "int8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] <= 300_000
    assert run(["generate", out, "--prompt", "Hello", "--max-new-tokens", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loop"] == "fused"
    assert run(["eval", out, "--tokens", "256", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert 0 < scores["kl"] < 0.02 and math.isfinite(scores["perplexity"])
