"""FLOPs, peaks, digests, and the lines that apply a winner."""

import copy
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from support import tiny
from sweeps import LLAMA, blocks, squares
from torch.utils.flop_counter import FlopCounterMode

from thinbit.compat.compiler import passed_recompile_limit
from thinbit.models.presets import find_config, instantiate
from thinbit.train.sharding import stacks
from thinbit.train.sweep import gemms, survey
from thinbit.train.sweep.device import rated_tflops
from thinbit.train.sweep.fingerprint import fingerprint
from thinbit.train.sweep.prepare import code, prepare
from thinbit.train.sweep.results import Point, Trial
from thinbit.train.sweep.subject import Subject, has_loss_function

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_flops_are_those_of_a_whole_counted_step(kind):
    model, tokens = tiny(kind).train(), torch.randint(320, (2, 48))
    counts = survey.count(Subject(), model, 2, 48, CPU)
    assert counts["attention_flops"] == pytest.approx(12 * 2 * 64 * 48, rel=1e-3)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert (counts["weight_flops"] + counts["attention_flops"]) * 96 == pytest.approx(
        counter.get_total_flops(), rel=1e-4
    )


def test_only_the_chosen_experts_count():
    config = transformers.MixtralConfig(**LLAMA | {"model_type": "mixtral"}, num_local_experts=8, num_experts_per_tok=2)
    counts = survey.count(Subject(), Subject(config=config).build(CPU), 1, 16, CPU)
    assert counts["weight_flops"] == 6 * (2 * (96 * 32 + 8 * 32 + 2 * 3 * 32 * 96) + 128 * 32)


def test_layers_that_read_one_input_are_one_fused_gemm():
    counts = survey.count(Subject(), tiny("llama").train(), 1, 8, CPU)
    shapes = {(layer["inputs"], layer["outputs"]): layer["calls"] for layer in counts["fused_layers"]}
    assert shapes == {(64, 128): 2, (64, 64): 2, (64, 192): 2, (96, 64): 2, (64, 320): 1}


def test_operands_lie_as_a_linear_layers_do():
    x, weight, gradient = torch.empty(5, 3), torch.empty(7, 3), torch.empty(5, 7)
    for gemm, (a, b) in zip(gemms.GEMMS, [(x, weight.T), (gradient, weight), (gradient.T, x)], strict=True):
        made = gemms.operands(gemm, *a.shape, b.shape[1], device=CPU)
        assert [(t.shape, t.stride()) for t in made] == [(t.shape, t.stride()) for t in (a, b)]


def test_the_built_in_llama_has_501m_parameters():
    model = instantiate(find_config("llama-500m"), torch.float32, torch.device("meta"))
    block = 1280 * (2 * 1280 + 2 * 256 + 3 * 3584 + 2)
    assert sum(p.numel() for p in model.parameters()) == 26 * block + 32001 * 1280 and list(stacks(model)) == [
        "model.layers"
    ]


def test_cards_with_similar_names_get_their_own_peaks():
    names = ["H100 80GB HBM3", "H100 PCIe", "A100-SXM4-80GB", "A10", "L40S", "L4", "A10G", "A100-SXM4-40GB MIG 1g.5gb"]
    assert [rated_tflops(f"NVIDIA {name}") for name in names] == [989, 756, 312, 125, 362, 121, None, None]


@pytest.mark.parametrize("name", ["NVIDIA A10-4Q", "GRID A100-4C", "NVIDIA H100-1-10C", "NVIDIA L40S-2B"])
def test_a_virtual_gpu_does_not_get_the_whole_cards_peak(name):
    assert rated_tflops(name) is None


def test_a_steps_digest_follows_its_code_and_constants_and_not_its_place():
    def digest(source):
        exec(source, scope := {})
        return fingerprint(Subject(step=scope["step"]), blocks())["step's values"]

    source = "WIDTH = 8\ndef helper(): return WIDTH\ndef step(*_): return helper() + 1"
    assert digest(source) == digest("\n\n" + source)
    assert len({digest(source), digest(source.replace("8", "9")), digest(source.replace("+ 1", "+ 2"))}) == 3


@pytest.mark.parametrize(
    "source",
    [
        "model = nn.Conv1d(2, 2, 3, stride=N)",
        "model = nn.Sequential(nn.Linear(2, 2), nn.GELU(['none', 'tanh'][N - 1]))",
        "args = argparse.Namespace(loops=N, log=logging.getLogger(), draw=random.Random()); step = lambda: args",
        "args = dataclasses.make_dataclass('Args', ['loops'], slots=True)(N); step = lambda: [args for _ in 'a']",
        "class Args: loops = N\nstep = lambda: Args.loops",
        "class Trainer:\n def step(self): pass\nt = Trainer(); t.me, t.kinds = t, {'a', str(N)}; step = t.step",
        "teacher = nn.Linear(2, N); step = torch.no_grad()(lambda: teacher)",
    ],
)
def test_digests_follow_settings_wherever_they_are_kept(source):
    def digests(number):
        imports = "import argparse, dataclasses, logging, random, torch; from torch import nn\n"
        exec(imports + source, scope := {"N": number, "__name__": "script"})
        return fingerprint(Subject(step=scope.get("step")), scope.get("model", blocks()))

    assert digests(1) == digests(1) != digests(2)


def test_the_digests_of_a_step_are_those_that_stored_files_hold():
    stored = json.loads((Path(__file__).parents[2] / "data/version_1/tune_results.json").read_text())["key"]
    found = fingerprint(Subject(config=object()), blocks())
    assert all(found[name] == stored[name] for name in ("model's settings", "step's values", "optimizer's values"))


def test_a_models_digest_leaves_out_its_path_and_the_librarys_own_hashes():
    model = tiny("llama")
    before = fingerprint(Subject(), model)
    model.name_or_path, model.generation_config._original_object_hash = "elsewhere", 1
    assert fingerprint(Subject(), model) == before


@pytest.mark.parametrize(
    ("kind", "point"),
    [
        ("llama", Point("bf16", 8, 2, checkpointing=True, max_autotune=True)),
        ("llama", Point("mxfp8", 8, 2, checkpointing=True)),
        ("blocks", Point("mxfp4", 8, 2)),
        ("linear", Point("bf16", 8, 2)),
    ],
)
def test_the_printed_lines_train_as_the_trial_did(kind, point, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, dynamic, mode=None: compiled.append((dynamic, mode)) or call)
    model = {"llama": lambda: tiny("llama"), "blocks": blocks, "linear": lambda: torch.nn.Linear(8, 8)}[kind]().train()
    subject, users = Subject(step=None if kind == "llama" else squares), copy.deepcopy(model)
    users.eval()
    about = {"stacks": stacks(model), "has_loss_function": has_loss_function(model), "own_optimizer": False}
    about |= {"own_step": kind != "llama", "from_config": kind == "llama"}
    if about["from_config"]:
        users.double()

    trial = Trial(**point._asdict(), status="ok", **prepare(model, point, compile=True, shard=False))
    optimizer, in_trial = subject.make_optimizer(model), compiled.copy()
    torch.manual_seed(1)
    subject.loss(model, 2, 8, CPU).backward()
    optimizer.step()

    compiled.clear()
    exec(code(trial, about, "cpu", 1), scope := {"model": users, "step": squares})
    torch.manual_seed(1)
    scope["train_step"](torch.randint(320, (2, 8)) if kind == "llama" else CPU)
    assert users.training and compiled == in_trial and bool(compiled) != trial.fused
    torch.testing.assert_close(users.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_checkpointing_saves_fewer_activations():
    def saved(checkpointing):
        model, sizes = tiny("llama").train(), []
        prepare(model, Point("bf16", 64, 2, checkpointing), compile=False, shard=False)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
            Subject().loss(model, 2, 64, CPU)
        return sum(sizes)

    assert saved(True) < saved(False) / 2


def test_code_past_the_recompile_limit_is_noticed(monkeypatch):
    for kind in ("unimplemented", "graph_break"):
        monkeypatch.setitem(torch._dynamo.utils.counters, kind, Counter())
    repeat = torch.compile(lambda x, name: x * len(name), backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        repeat(torch.ones(1), "a")
        assert not passed_recompile_limit()
        repeat(torch.ones(1), "bb")
    assert passed_recompile_limit()


@pytest.mark.parametrize(
    ("kind", "precision", "has_fp8", "fused", "emulated"),
    [
        ("llama", "mxfp8", True, True, True),
        ("llama", "bf16", False, False, False),
        ("llama", "fp8", False, False, False),  # all its layers are too small
        ("linear", "fp8", False, False, True),
        ("linear", "fp8", True, False, False),
    ],
)
def test_fused_and_emulated_do_not_depend_on_the_notes(kind, precision, has_fp8, fused, emulated, monkeypatch):
    monkeypatch.setattr("thinbit.train.conversion._block_notes", lambda *_: [])
    monkeypatch.setattr("thinbit.train.conversion._recipe_notes", lambda *_: ["Fused or emulated, who knows."])
    monkeypatch.setattr("thinbit.train.conversion.why_emulated", lambda _: None if has_fp8 else "needs a GPU")
    model = tiny("llama") if kind == "llama" else torch.nn.Linear(512, 512)
    fields = prepare(model, Point(precision, 8, 2), compile=False, shard=False)
    assert (fields["fused"], fields["emulated"]) == (fused, emulated)
