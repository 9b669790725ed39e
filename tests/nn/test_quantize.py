import json
import os
import re
import sys

import pytest
import torch
from support import batch_for, mlp, python, relative, snapshot, tiny
from torch import nn

import thinbit
import thinbit.nn.quantize
from thinbit import Plan, ThinbitError
from thinbit.nn.plan import Layer


def size(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "bert", "vit"])
@pytest.mark.parametrize("scheme", ["int8", "int4:g32", "fp8:block"])
def test_model_computes_what_its_decoded_weights_would(kind, scheme):
    model, twin, batch = tiny(kind), tiny(kind), batch_for(kind)
    twin.load_state_dict(model.state_dict())
    plan = thinbit.quantize(model, scheme, search=False)
    linears = {name: m for name, m in twin.named_modules() if isinstance(m, nn.Linear) or hasattr(m, "nf")}
    assert {layer.name for layer in plan if layer.scheme == scheme} == set(linears)
    for layer in linears.values():
        weight = layer.weight.data.T if hasattr(layer, "nf") else layer.weight.data
        weight.copy_(thinbit.encode(weight, scheme).decode())
    assert relative(model(**batch)[0], twin(**batch)[0]) < (1e-4 if scheme == "fp8:block" else 0.03)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("scheme", ["int8", "int4:g32", "nvfp4"])
def test_tied_weights_stay_one_storage_and_shrink(kind, scheme):
    model = tiny(kind)
    before, plan = size(model), thinbit.quantize(model, scheme)
    assert model.get_input_embeddings().codes is model.lm_head.codes and plan["lm_head"].tied
    assert size(model) < before / 2


def test_skipping_one_tied_layer_leaves_both():
    plan = thinbit.quantize(tiny("llama"), "int8", skip=["model.embed_tokens"])
    assert (plan["lm_head"].scheme, plan["lm_head"].reason) == ("float", "tied to model.embed_tokens, which is skipped")


def test_layer_used_twice_is_converted_once():
    layer = nn.Linear(16, 16)
    model, x = nn.Sequential(layer, layer), torch.randn(2, 16)
    expected, plan = model(x), thinbit.quantize(model, "int8")
    assert len(plan) == 1 and model[0] is model[1] is layer and 0 < relative(model(x), expected) < 0.02


def test_no_weight_is_passed_over_in_silence():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Harmless(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    model = nn.ModuleDict(
        {
            "attention": nn.MultiheadAttention(16, 2),
            "conv": nn.Conv2d(2, 2, 3),
            "pointwise": nn.Conv2d(2, 2, 1),
            "table": nn.Embedding(4, 4),
            "own": Doubling(4, 4),
            "harmless": Harmless(4, 4),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "shared": nn.Linear(4, 4),
            "lazy": nn.LazyLinear(4),
        }
    )
    model.register_parameter("alias", model["shared"].weight)
    plan = thinbit.quantize(model, "int8")
    reasons = {
        "attention": "not a linear",
        "attention.out_proj": "never calls",
        "conv": "Conv2d",
        "pointwise": "pointwise convolution",
        "table": "lookup",
        "own": "behaviour of its own",
        "normed": "computed on each call",
        "shared": "tied to",
        "lazy": "not been initialized",
    }
    for name, reason in reasons.items():
        assert plan[name].scheme == "float" and reason in plan[name].reason and reason in str(plan)
    assert plan["harmless"].scheme == "int8"


def test_slow_kernel_is_explained():
    assert "no fast kernel" in thinbit.quantize(nn.Linear(128, 8), "fp8:2of4")[""].reason
    assert thinbit.quantize(nn.Linear(100, 8), "mxfp4")[""].reason is None


@pytest.mark.parametrize(
    ("skip", "count"), [(["lm_head"], 1), ("*.q_proj", 2), (["model.layers.0"], 7), (["*.mlp.*", "lm_head"], 7)]
)
def test_skip_takes_names_globs_and_parents(skip, count):
    plan = thinbit.quantize(tiny("llama"), "int8", skip=skip)
    assert [layer.reason for layer in plan if layer.scheme == "float"] == ["skipped"] * count


@pytest.mark.parametrize(
    ("skip", "message"),
    [
        ("lm_haed", "Did you mean 'lm_head'"),
        ("q_proj", "Did you mean '*.q_proj'"),
        ("*.nothing", "matches no layer"),
        (3, "got int"),
    ],
)
def test_skip_that_matches_nothing_is_an_error(skip, message):
    with pytest.raises(ThinbitError, match=re.escape(message)):
        thinbit.quantize(tiny("llama"), "int8", skip=[skip])


def test_non_finite_weight_names_the_layer_and_changes_nothing():
    model = mlp(16, 16, 16, 16)
    model[4].weight.data[1, 1] = torch.nan
    before = snapshot(model)
    with pytest.raises(ThinbitError, match=r"^4: the weight holds 1 NaN value\."):
        thinbit.quantize(model, "int8")
    assert snapshot(model) == before
    assert thinbit.quantize(model, "int8", skip=["4"])["0"].scheme == "int8"


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("spill", ["memory", "disk", "full disk"])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_failure_at_the_last_layer_leaves_the_model_as_it_was(monkeypatch, failure, spill, kind):
    model, batch = tiny(kind).bfloat16(), batch_for(kind)
    held, store, calls = model.lm_head.weight, thinbit.nn.quantize.store, []
    before, logits = snapshot(model), model(**batch).logits.detach()
    count = sum(isinstance(module, nn.Linear) or hasattr(module, "nf") for module in model.modules())

    def failing(*arguments):
        calls.append(None)
        if len(calls) == count:
            raise failure
        return store(*arguments)

    monkeypatch.setattr("thinbit.nn.quantize.store", failing)
    if spill != "memory":
        monkeypatch.setattr("thinbit.nn.convert.KEEP_BYTES", 0)
    if spill == "full disk" and sys.platform == "linux":
        monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(ThinbitError if failure is MemoryError else failure):
        thinbit.quantize(model, "int4")
    assert snapshot(model) == before and model.lm_head.weight is held
    assert torch.equal(model(**batch).logits, logits)


def test_twice():
    model = mlp(32, 32, 32)
    first, before = thinbit.quantize(model, "int8"), snapshot(model)
    assert thinbit.quantize(model, "INT8wo") == first and snapshot(model) == before
    for other in ("int4", "float"):
        with pytest.raises(ThinbitError, match="0: is already int8"):
            thinbit.quantize(model, other)
    assert snapshot(model) == before


def test_hooks_survive_and_global_state_is_untouched():
    model, seen = mlp(16, 16), []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    state = torch.get_rng_state()
    with torch.inference_mode():
        thinbit.quantize(torch.compile(model, backend="eager"), "int4:g32")
    model(torch.ones(1, 16, requires_grad=True)).sum().backward()
    assert seen == [True] and torch.equal(torch.get_rng_state(), state) and Plan.of(model)["0"].scheme == "int4:g32"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_model_and_about_one_layer():
    code = """
import re, torch, thinbit
from pathlib import Path
from support import mlp
def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
thinbit.quantize(mlp(512, 512), "int8")
model = mlp(*[3072] * 17)
before = memory("VmRSS")
thinbit.quantize(model, "int8")
print((memory("VmHWM") - before) / (3072 * 3072 * 4), (before - memory("VmRSS")) / (3072 * 3072 * 4))
"""
    steady = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}  # or glibc keeps a varying part of what was freed
    extra_layers, freed_layers = map(float, python(code, env=os.environ | steady).split())
    assert extra_layers < 1.5 and freed_layers > 9  # keeping the floats would take 4 extra layers


def test_plan_saves_edits_and_applies(tmp_path):
    path = tmp_path / "plan.json"
    plan = thinbit.quantize(mlp(32, 32, 32, 32), "int8", skip=["4"])
    plan.save(path)
    assert Plan.load(path) == plan
    content = json.loads(path.read_text())
    content["layers"][0]["scheme"] = "MXFP6"
    content["layers"][1] = {"name": "2", "scheme": "fp8"}
    path.write_text(json.dumps(content, indent=2).replace("\n", "\r\n"), encoding="utf-16")
    applied = thinbit.quantize(mlp(32, 32, 32, 32), Plan.load(path))
    assert [layer.scheme for layer in applied] == ["mxfp6", "fp8", "float"]
    assert applied["0"].kernels == ((None, "simd_float32"),) and "cannot run it here" in applied["0"].reason


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"name": "0", "shceme": "int8"}], "Did you mean 'scheme'"),
        ([{"name": "0", "scheme": "int9"}], "layer '0'"),
        ([{"name": "0", "scheme": "int8", "kernels": [[4, "decoded"]]}], "end with null"),
        ([{"name": "0", "scheme": "int8", "bytes": "many"}], "plan.json"),
        ([{"name": "9", "scheme": "int8"}], "not in the model"),
        ([{"name": "0", "scheme": "int8", "shape": [8, 8]}], "has shape"),
        ([{"name": "0", "scheme": "int8"}, {"name": "0", "scheme": "fp8"}], "both int8 and fp8"),
        ("all", "must be a list"),
    ],
)
def test_bad_plan_is_refused(tmp_path, layers, message):
    (tmp_path / "plan.json").write_text(json.dumps({"format": "thinbit-plan", "version": 1, "layers": layers}))
    with pytest.raises(ThinbitError, match=message):
        thinbit.quantize(mlp(32, 32), Plan.load(tmp_path / "plan.json"))


@pytest.mark.parametrize("kind", ["gemma", "bart", "falcon"])
def test_subclasses_of_transformers_keep_their_behaviour(kind, tmp_path):
    model, batch = tiny(kind), batch_for(kind)
    rows, logits = model.get_input_embeddings()(batch["input_ids"]), model(**batch).logits
    plan = thinbit.quantize(model, "int8")
    assert plan["lm_head"].tied and all(layer.scheme == "int8" for layer in plan if "positions" not in layer.name)
    assert relative(model.get_input_embeddings()(batch["input_ids"]), rows) < 0.01
    assert relative(model(**batch).logits, logits) < 0.05
    thinbit.save(model, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out")(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"calibrated": "true"}, "'calibrated' must be true or false"),
        ({"calibrate": True}, "'calibrate' is unknown. Did you mean 'calibrated'"),
        ({"notes": "one"}, "'notes' must be a list"),
    ],
)
def test_a_plans_wrong_key_is_named(tmp_path, extra, message):
    (tmp_path / "p.json").write_text(json.dumps({"format": "thinbit-plan", "version": 1, "layers": []} | extra))
    with pytest.raises(ThinbitError, match=message):
        Plan.load(tmp_path / "p.json")


def test_plan_for_a_quantized_model_says_that_kernels_stay(tmp_path):
    model = mlp(32, 32)
    plan = thinbit.quantize(model, "int8")
    assert "0" in plan and "1" not in plan and thinbit.quantize(model, plan) == plan
    edited = thinbit.Plan((Layer(name="0", scheme="int8", kernels=((None, "reference"),)),))
    assert "keeps its kernels" in thinbit.quantize(model, edited).notes[0]


@pytest.mark.parametrize(
    ("version", "field", "message"),
    [('"1"', '"error": 0', "must be the number 1"), (1, '"error": NaN', "Correct"), (1, '"shape": [1e999]', "Correct")],
)
def test_plan_with_odd_numbers_is_refused(tmp_path, version, field, message):
    layer = f'{{"name": "0", "scheme": "int8", {field}}}'
    (tmp_path / "p.json").write_text(f'{{"format": "thinbit-plan", "version": {version}, "layers": [{layer}]}}')
    with pytest.raises(ThinbitError, match=message):
        thinbit.Plan.load(tmp_path / "p.json")
