"""Wan 2.2 denoises with one transformer, and then with another."""

import pipelines
import pytest
import torch
from support import relative, scheme_of

import thinbit
from thinbit.cli.main import run
from thinbit.diffusion import optimize

OPTIONS = {"num_inference_steps": 4, "height": 16, "width": 16, "num_frames": 1, "max_sequence_length": 16}


def latents(pipeline):
    return pipeline("a fox", generator=torch.Generator().manual_seed(0), output_type="latent", **OPTIONS).frames


def schemes(transformer):
    return {layer.scheme for layer in thinbit.Plan.of(transformer) if layer.name.startswith("blocks.0.ffn")}


def test_the_command_quantizes_and_saves_both(tmp_path, capsys):
    pipeline = pipelines.wan()
    pipeline.save_pretrained(tmp_path / "wan")
    assert run(["quantize", f"{tmp_path}/wan", "--scheme", "int8", "--out", f"{tmp_path}/out", "--device", "cpu"]) == 0
    loaded = thinbit.load(tmp_path / "out")
    assert schemes(loaded.transformer) == schemes(loaded.transformer_2) == {"int8"}
    assert "transformer_2: its layers are" in capsys.readouterr().out
    assert 0 < relative(latents(loaded), latents(pipeline)) < 0.02


def test_auto_measures_each_on_its_own_steps_and_a_failure_leaves_both_in_float(scripted, monkeypatch):
    def step_seconds(transformer, image):
        layers = [layer for layer in transformer.blocks.modules() if isinstance(layer, torch.nn.Linear)]
        return scripted.whole_model(map(scheme_of, layers))

    monkeypatch.setattr("thinbit.diffusion.trials.step_seconds", step_seconds)
    pipeline = pipelines.wan()
    before, settings = latents(pipeline), {"schemes": ["int8"], "prompts": ["a fox", "a hen"]}
    with pytest.raises(thinbit.ThinbitError, match="transformer_2: the pipeline never calls"):
        optimize(pipeline, "auto", call_options=OPTIONS | {"num_inference_steps": 1}, **settings)
    assert schemes(pipeline.transformer) == {"float"} and torch.equal(latents(pipeline), before)

    optimize(pipeline, "auto", call_options=OPTIONS, **settings)
    errors = {thinbit.Plan.of(each).result.error for each in (pipeline.transformer, pipeline.transformer_2)}
    assert len(errors) == 2 and all(0 < error <= 0.05 for error in errors)
