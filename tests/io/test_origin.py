"""A saved folder is its source with the weights replaced."""

import json
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import save_with_tokenizer, tiny

import thinbit
from thinbit.cli.main import run
from thinbit.io.hub import companions, huggingface

EXPORT = ("--format", "compressed-tensors")
CALIBRATED = ("--text", "text.txt")
WAYS = pytest.mark.parametrize("options", [(), CALIBRATED, EXPORT, (*EXPORT, *CALIBRATED)], ids=" ".join)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(f"Line {index} of some text.\n" for index in range(16)))


def quantize(source, out, *options):
    assert run(["quantize", str(source), "--scheme", "int8", "--out", str(out), "--device", "cpu", *options]) == 0


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    save_file({key: each.clone() for key, each in load_file(file).items()} | tensors, file, {"format": "pt"})


def add_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)


@WAYS
def test_other_files_come_along_unchanged_and_those_that_do_not_are_named(tmp_path, capsys, monkeypatch, options):
    source, out = tmp_path / "source", tmp_path / "source/out"
    save_with_tokenizer(tiny("bert"), source)
    monkeypatch.setattr(companions, "MAX_BYTES", 100_000)
    kept = {"modules.json": '[{"path": ""}, {"path": "2_Dense"}]', "preprocessor_config.json": "{}", "LICENSE": "L"}
    kept |= {"2_Dense/config.json": "{}", "2_Dense/model.safetensors": "W" * 200_000, "sparse_linear.pt": "S"}
    left = {"onnx/model.onnx": "", "draft/config.json": "{}", "optimizer.pt": "", "data.bin": "D" * 200_000}
    add_files(source, kept | left | {"pytorch_model.bin": "", ".env": "KEY=1"})
    for _ in range(2):
        quantize(source, out, *options)
    for name in (*kept, "tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not any((out / name).exists() for name in (*left, "pytorch_model.bin", ".env", "out"))
    assert f"Not carried over from {source}: data.bin, draft, onnx, optimizer.pt." in capsys.readouterr().out
    (out / "LICENSE").unlink()
    assert run(["eval", str(out), "--tokens", "64", "--device", "cpu"]) == 0


def test_a_given_tokenizer_replaces_all_files_of_the_old_one(tmp_path):
    source = save_with_tokenizer(tiny("llama"), tmp_path / "source")
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(source), hf.AutoTokenizer.from_pretrained(source)
    add_files(tmp_path / "source", {"vocab.txt": "stale", "README.md": "card"})
    thinbit.save(model, "out", tokenizer=tokenizer)
    assert (tmp_path / "out/README.md").exists() and not (tmp_path / "out/vocab.txt").exists()


@WAYS
@pytest.mark.parametrize("prefix", ["mtp.layers.0", "model.layers.2"])
def test_an_mtp_head_is_kept_and_exported_as_unquantized(tmp_path, options, prefix):
    save_with_tokenizer(tiny("llama", num_nextn_predict_layers=1), tmp_path / "source")
    head = {f"{prefix}.mlp.up_proj.weight": torch.randn(96, 64), "value_head.weight": torch.randn(1, 64)}
    add_tensors(tmp_path / "source", head)
    quantize("source", "first", *options)
    with warnings.catch_warnings(action="ignore"):
        thinbit.save(thinbit.load("first"), "second", format="compressed-tensors")
    for folder in ("first", "second") if EXPORT[0] in options else ("second",):
        stored = load_file(tmp_path / folder / "model.safetensors")
        ignored = json.loads((tmp_path / folder / "config.json").read_text())["quantization_config"]["ignore"]
        assert all(torch.equal(stored[key], head[key]) and key.removesuffix(".weight") in ignored for key in head)


def test_tensors_that_another_class_does_not_use_are_named(tmp_path):
    save_with_tokenizer(tiny("llama"), tmp_path / "source")
    add_tensors(tmp_path / "source", {"mtp.fc.weight": torch.randn(4, 4)})
    with pytest.warns(UserWarning, match=r"1 unused tensors, such as mtp\.fc\.weight"):
        thinbit.save(hf.AutoModel.from_pretrained("source"), "out")


@pytest.mark.parametrize("options", [EXPORT, (*EXPORT, *CALIBRATED)], ids=" ".join)
def test_an_export_on_a_cpu_keeps_each_stored_dtype(tmp_path, options):
    save_with_tokenizer(tiny("llama").half(), tmp_path / "source")
    add_tensors(tmp_path / "source", {"model.norm.weight": torch.rand(64)})
    quantize("source", "out", "--no-fold", *options)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "out"))
    for key in (key for key in before if "norm" in key or "embed" in key):
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=0 if "norm" in key else 0.02)
    assert hf.AutoConfig.from_pretrained("out").dtype == torch.float16


def test_a_float16_checkpoint_stays_so_and_runs_in_float32_on_a_cpu(tmp_path, capsys):
    save_with_tokenizer(tiny("llama").half(), tmp_path / "source")
    for options, ran in (((), "in float32"), (("--dtype", "float16"), "in float16")):
        quantize("source", "out", *options)
        assert load_file("out/model.safetensors")["model.norm.weight"].dtype == torch.float16
        assert run(["eval", "out", "--text", "text.txt", "--device", "cpu"]) == 0 and ran in capsys.readouterr().out


def test_what_a_model_keeps_in_float32_stays_so_in_another_dtype(tmp_path):
    model = tiny("t5")
    model.save_pretrained("t5")
    expected = hf.T5ForConditionalGeneration.from_pretrained("t5", dtype=torch.float16).state_dict()
    huggingface.change_dtype(model, torch.float16)
    assert {each.dtype for each in expected.values()} == {torch.float16, torch.float32}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
