"""Damaged files, killed saves, and output folders that hold something else."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import mlp, tiny

import thinbit
from thinbit.io import staging


def saved(path, format="thinbit"):
    model = tiny("llama")
    thinbit.quantize(model, "int8", skip=["lm_head"])
    thinbit.save(model, path, format=format)
    return path / "model.safetensors"


@pytest.mark.parametrize(("format", "suffix"), [("thinbit", "scales"), ("compressed-tensors", "weight_scale")])
def test_one_flipped_bit_is_refused_by_the_tensors_name(tmp_path, format, suffix):
    file, name = saved(tmp_path / "out", format), f"model.layers.1.mlp.up_proj.{suffix}"
    content = bytearray(file.read_bytes())
    length = int.from_bytes(content[:8], "little")
    content[8 + length + json.loads(content[8 : 8 + length])[name]["data_offsets"][0]] ^= 1
    file.write_bytes(content)
    for load in (thinbit.load, *[transformers.AutoModelForCausalLM.from_pretrained] * (format == "thinbit")):
        with pytest.raises(thinbit.ThinbitError, match=f"{name} fails its checksum"):
            load(tmp_path / "out")


def test_a_file_without_checksums_opens_and_the_same_model_gives_the_same_bytes(tmp_path):
    file = saved(tmp_path / "out")
    model, content = thinbit.load(tmp_path / "out"), file.read_bytes()
    for _ in range(6):
        thinbit.save(model, tmp_path / "again")
        assert (tmp_path / "again/model.safetensors").read_bytes() == content
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file)
    assert torch.equal(thinbit.load(tmp_path / "out").lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("other", ["lost+found/", ".DS_Store", ".git/HEAD"])
def test_what_the_system_keeps_in_the_output_stays(tmp_path, other):
    entry = tmp_path / "out" / other
    entry.parent.mkdir(parents=True)
    entry.mkdir() if other.endswith("/") else entry.write_text("mine")
    for size in (8, 16):
        thinbit.save(mlp(size, size), tmp_path / "out")
        thinbit.load(tmp_path / "out", mlp(size, size))
    assert entry.is_dir() if other.endswith("/") else entry.read_text() == "mine"


@pytest.mark.parametrize("then", ["load", "save"])
@pytest.mark.parametrize("by_entry", [False, True])
def test_a_save_that_is_killed_at_any_rename_leaves_one_whole_checkpoint(tmp_path, monkeypatch, by_entry, then):
    """A copy of the disk after each rename is what a kill at that moment leaves."""
    out, models, rename, count = tmp_path / "live/out", [mlp(8, 8), mlp(8, 8)], Path.rename, itertools.count()
    thinbit.save(models[0], out)
    if by_entry:
        (out / ".DS_Store").touch()
    names = sorted(entry.name for entry in out.iterdir())

    def rename_and_copy(source, target):
        rename(source, target)
        shutil.copytree(out.parent, tmp_path / f"killed{next(count)}")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        thinbit.save(models[1], out)
    found = set()
    for killed in tmp_path.glob("killed*"):
        if then == "save":
            thinbit.save(models[1], killed / "out")
        weight = thinbit.load(killed / "out", mlp(8, 8))[0].weight
        found.add(next(index for index, model in enumerate(models) if torch.equal(model[0].weight, weight)))
        assert sorted(entry.name for entry in (*killed.iterdir(), *(killed / "out").iterdir())) == sorted(
            [*names, "out"]
        )
    assert found == ({0, 1} if then == "load" else {1})


def test_a_save_that_still_runs_is_left_alone(tmp_path):
    with staging.replacing_folder(tmp_path / "out") as new:
        (new / "file").write_text("whole")
        staging.recover(tmp_path / "out")
    assert (tmp_path / "out/file").read_text() == "whole"
