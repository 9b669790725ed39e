import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import SCHEMES, batch_for, mlp, python, save_with_tokenizer, snapshot, tiny
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import thinbit
from thinbit import ThinbitError


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def saved(tmp_path):
    model = tiny("llama")
    thinbit.quantize(model, "int4:g32")
    thinbit.save(model, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("scheme", [*SCHEMES, "float"])
def test_any_model_is_filled_with_identical_outputs(tmp_path, scheme):
    def build():
        return nn.Sequential(nn.Linear(100, 70), nn.BatchNorm1d(70), nn.Linear(70, 3, bias=False)).eval()

    model, x = build(), torch.randn(4, 100)
    model[1].running_mean.normal_()
    plan = thinbit.quantize(model, scheme)
    thinbit.save(model, tmp_path / "out")
    with torch.device("meta"):
        empty = build()
    quantized = build()
    thinbit.quantize(quantized, scheme)
    for target in (build(), empty, quantized):
        assert thinbit.load(tmp_path / "out", target) is target
        assert torch.equal(target(x), model(x)) and thinbit.Plan.of(target) == plan


def test_three_ways_of_saving_give_identical_logits_in_a_fresh_process(tmp_path):
    cases = {"llama": "int4:g32", "gpt2": "int8", "t5": "mxfp6+mxfp8", "bert": "fp8+fp8", "vit": "int8+int8"}
    for kind, scheme in cases.items():
        model, batch = tiny(kind), batch_for(kind)
        thinbit.quantize(model, scheme)
        thinbit.save(model, tmp_path / f"{kind}-ours")
        model.save_pretrained(tmp_path / f"{kind}-theirs", max_shard_size="60kB")
        save_file(model.state_dict(), tmp_path / f"{kind}.safetensors")
        save_file(batch | {"expected": model(**batch)[0].detach()}, tmp_path / f"{kind}-case.safetensors")
    code = """
import torch, thinbit
from safetensors.torch import load_file
from support import tiny
torch.set_num_threads(int(sys.argv[2]))
for kind in sys.argv[3:]:
    base = f"{sys.argv[1]}/{kind}"
    batch = {name: tensor.clone() for name, tensor in load_file(f"{base}-case.safetensors").items()}
    expected = batch.pop("expected")
    models = thinbit.load(f"{base}-ours"), thinbit.load(f"{base}-theirs")
    models += (thinbit.load(f"{base}.safetensors", tiny(kind)),)
    print(*(torch.equal(model(**batch)[0], expected) for model in models))
"""
    assert python(code, tmp_path, torch.get_num_threads(), *cases).split() == ["True"] * 15


@pytest.mark.parametrize("skip", [[], ["lm_head"]])
def test_rounded_buffers_settings_and_ties_come_back(tmp_path, skip):
    model, batch = tiny("llama", attn_implementation="eager").bfloat16(), {"input_ids": torch.randint(0, 320, (1, 200))}
    model.generation_config.eos_token_id = [3, 4]
    thinbit.quantize(model, "int8", skip=skip)
    thinbit.save(model, tmp_path / "out")
    loaded = thinbit.load(tmp_path / "out")
    assert torch.equal(loaded(**batch).logits, model(**batch).logits) and not loaded.training
    assert len(list(loaded.parameters())) == len(
        list(model.parameters())
    ) and loaded.generation_config.eos_token_id == [3, 4]
    assert all(parameter.requires_grad == parameter.is_floating_point() for parameter in loaded.parameters())


def test_state_dict_loads_only_into_the_same_scheme():
    source, same, other, x = mlp(64, 64), mlp(64, 64), mlp(64, 64), torch.randn(2, 64)
    for model, scheme in ((source, "int8"), (same, "int8"), (other, "fp8")):
        thinbit.quantize(model, scheme)
    same.load_state_dict(source.state_dict())
    assert torch.equal(same(x), source(x))
    for target, state in ((other, source), (mlp(64, 64), source), (same, mlp(64, 64))):
        with pytest.raises(RuntimeError, match=r"0\.weight"):
            target.load_state_dict(state.state_dict(), strict=False)


def test_loading_makes_no_float_weight(saved):
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                self.largest = max(self.largest, result.numel())
            return result

    thinbit.load(saved)  # the kernel checks itself once, on a small float matrix
    with Watch() as watch:
        thinbit.load(saved)
    assert 0 < watch.largest < 32 * 64  # the smallest weight


def test_folder_holds_config_and_tokenizer_and_no_pickle(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_with_tokenizer(tiny("llama"), tmp_path / "float"))
    thinbit.quantize(model, "int8")
    thinbit.save(model, tmp_path / "out")
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".json", ".md", ".safetensors"}
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("abc").input_ids) == 3


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut(f / "model.safetensors"), "truncated"),
        (lambda f: cut(f / "thinbit.json"), "not valid JSON"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: edit_json(f / "thinbit.json", version=2), "Upgrade thinbit"),
        (lambda f: edit_json(f / "thinbit.json", aliases=7), "damaged"),
        (lambda f: edit_tensors(f, lambda t: t.pop("lm_head.scales")), "lm_head.scales"),
        (lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")), "model.norm.weight"),
        (lambda f: edit_tensors(f, lambda t: t.update(stray=torch.ones(1))), "stray"),
        (lambda f: edit_tensors(f, lambda t: t.update({"lm_head.codes": t["lm_head.codes"][:5]})), "lm_head.codes"),
        (lambda f: edit_tensors(f, lambda t: t.update({"lm_head.weight": t["lm_head.weight"][:30]})), "damaged"),
        (lambda f: edit_tensors(f, lambda t: t.update({"model.norm.weight": torch.ones(3)})), "model.norm.weight"),
    ],
)
def test_damage_is_named_and_the_model_is_untouched(saved, damage, message):
    damage(saved)
    model = tiny("llama")
    before = snapshot(model)
    for target in (None, model):
        with pytest.raises(ThinbitError, match=re.escape(message)) as caught:
            thinbit.load(saved, target)
        assert "\n" not in str(caught.value) and str(saved) in str(caught.value)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "overrides",
    [{"intermediate_size": 128}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"tie_word_embeddings": False}],
)
def test_another_architecture_is_refused(saved, overrides):
    model = tiny("llama", **overrides)
    before = snapshot(model)
    with pytest.raises(ThinbitError):
        thinbit.load(saved, model)
    assert snapshot(model) == before


def test_foreign_and_missing_checkpoints_are_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    torch.save({}, tmp_path / "pickled.pt")
    thinbit.save(mlp(4, 4), tmp_path / "custom")
    expected = {
        "float": "not a thinbit checkpoint",
        "pickled.pt": "not a safetensors",
        "none": "does not exist",
        "custom": "path, model",
    }
    for name, message in expected.items():
        with pytest.raises(ThinbitError, match=message):
            thinbit.load(tmp_path / name)


def test_only_an_earlier_checkpoint_is_replaced(saved):
    thinbit.save(mlp(4, 4), saved)
    assert sorted(contents(saved)) == ["README.md", "model.safetensors", "plan.json", "thinbit.json"]
    (saved / "notes.txt").write_text("mine")
    before = contents(saved.parent)
    for target, message in (
        (saved, "notes.txt"),
        (saved.parent, "'out'"),
        (saved / "notes.txt", "is a file"),
        (saved / "notes.txt" / "x", "is a file"),
    ):
        with pytest.raises(ThinbitError, match=message):
            thinbit.save(mlp(4, 4), target)
    assert contents(saved.parent) == before


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("after", [False, True])
def test_ctrl_c_at_any_rename_keeps_the_earlier_checkpoint(saved, monkeypatch, inside, after):
    if inside:  # the working directory is replaced file by file
        monkeypatch.chdir(saved)
    before, rename = contents(saved.parent), Path.rename
    for fail_at in range(1, 20):
        calls = []

        def interrupted(source, target, calls=calls, fail_at=fail_at):
            calls.append(None)
            if len(calls) != fail_at or after:
                rename(source, target)
            if len(calls) == fail_at:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupted)
        try:
            thinbit.save(mlp(4, 4), saved)
            break
        except KeyboardInterrupt:
            assert contents(saved.parent) == before
    assert fail_at > 2 and sorted(contents(saved)) == ["README.md", "model.safetensors", "plan.json", "thinbit.json"]


def test_full_disk_is_one_line_and_keeps_the_earlier_checkpoint(saved):
    code = """
import resource, thinbit
from support import mlp
save = thinbit.save
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path in sys.argv[1:]:
    try:
        save(mlp(512, 512), path)
    except thinbit.ThinbitError as error:
        print(error)
"""
    before = contents(saved.parent)
    lines = python(code, saved, saved.parent / "new", saved.parent / "deep" / "er").splitlines()
    assert len(lines) == 3 and all("cannot be written" in line for line in lines)
    assert contents(saved.parent) == before


def untied(kind):
    model = tiny(kind)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight) / 10)
    return model


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("skip", [[], ["lm_head"]])
def test_weights_that_only_the_config_ties_stay_apart(tmp_path, kind, skip):
    model, batch, tied = untied(kind), batch_for(kind), tiny(kind)
    thinbit.quantize(model, "int8", skip=skip)
    thinbit.save(model, tmp_path / "out")
    loaded, before = thinbit.load(tmp_path / "out"), snapshot(tied)
    assert torch.equal(loaded(**batch).logits, model(**batch).logits)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    with pytest.raises(ThinbitError, match="in the model, but not in the checkpoint"):
        thinbit.load(tmp_path / "out", tied)
    assert snapshot(tied) == before


def test_backbone_takes_its_tied_embedding_along(tmp_path):
    model, other, batch = tiny("llama"), tiny("llama"), batch_for("llama")
    for each in (model, other):
        thinbit.quantize(each, "int4:g32")
    thinbit.save(model.model, tmp_path / "out")
    for target in (None, tiny("llama").model, other.model):
        assert torch.equal(thinbit.load(tmp_path / "out", target)(**batch)[0], model.model(**batch)[0])


def test_stretched_rope_is_not_saved(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, batch = tiny("llama", max_position_embeddings=16, rope_parameters=rope), batch_for("llama")
    expected = model(**batch).logits
    model(torch.ones(1, 100, dtype=torch.long))
    thinbit.save(model, tmp_path / "out")
    assert torch.equal(thinbit.load(tmp_path / "out")(**batch).logits, expected)


def test_index_of_earlier_shards_is_ignored(tmp_path):
    model, batch = tiny("llama"), batch_for("llama")
    thinbit.quantize(model, "int8")
    model.save_pretrained(tmp_path, max_shard_size="60kB")
    model.save_pretrained(tmp_path)
    assert torch.equal(thinbit.load(tmp_path)(**batch).logits, model(**batch).logits)


def test_model_from_inference_mode_is_filled_and_a_quantized_one_on_meta_refused(tmp_path):
    model, x = mlp(32, 32, 4), torch.randn(2, 32)
    thinbit.quantize(model, "int8")
    thinbit.save(model, tmp_path / "out")
    with torch.inference_mode():
        target = mlp(32, 32, 4)
    thinbit.load(tmp_path / "out", target)
    with torch.inference_mode():
        assert torch.equal(target(x), model(x))
    empty = thinbit.load(tmp_path / "out", mlp(32, 32, 4)).to("meta")
    with pytest.raises(ThinbitError, match="meta device"):
        thinbit.load(tmp_path / "out", empty)
    with pytest.raises(RuntimeError, match="meta device"):
        empty.load_state_dict(model.state_dict(), assign=True)


def test_private_folder_stays_private(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    thinbit.save(mlp(4, 4), tmp_path / "out")
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "out", tmp_path / "out/model.safetensors")] == [
        0o700,
        0o600,
    ]


def test_complex_buffers_keep_their_values_or_are_refused(tmp_path):
    model, target = mlp(4, 4), mlp(4, 4)
    model.register_buffer("phase", torch.tensor([1 + 2j]).conj())
    target.register_buffer("phase", torch.tensor([0j]))
    thinbit.save(model, tmp_path / "out")
    assert thinbit.load(tmp_path / "out", target).phase.tolist() == [1 - 2j]
    model.phase = torch.ones(1, dtype=torch.complex128)
    with pytest.raises(ThinbitError, match="complex128"):
        thinbit.save(model, tmp_path / "out")
