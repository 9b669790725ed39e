import csv
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pipelines
import pytest
import torch
from PIL import Image

from thinbit.bench import diffusion_models
from thinbit.diffusion import optimize

COLUMNS = ["ckpt_id", "batch_size", "fuse", "compile", "quantization", "sparsify", "memory", "time", "error"]


@pytest.fixture
def tiny(monkeypatch):
    for name, pipeline in (("pixart-sigma", pipelines.pixart()), ("flux-dev", pipelines.flux())):
        config = {key: value for key, value in pipeline.transformer.config.items() if not key.startswith("_")}
        monkeypatch.setitem(diffusion_models.BUILT_IN, name, replace(diffusion_models.BUILT_IN[name], config=config))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("thinbit.diffusion.trials.REPEATS", 1)
    monkeypatch.setattr("thinbit.bench.common.gc.collect", lambda: 0)


def read_csv():
    with Path("bench/diffusion.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("name", "billions", "tokens"),
    [
        ("flux2-klein", 3.9, 4096),
        ("qwen-image", 20.4, 4096),
        ("z-image", 6.2, 4096),
        ("sd3.5-large", 8.1, 4096),
        ("wan", 1.4, 32760),
        ("hunyuan-video", 12.8, 32640),
        ("ltx-video", 1.9, 6930),
    ],
)
def test_further_presets_have_their_published_size_and_run(name, billions, tokens):
    model = diffusion_models.build(name, "meta", torch.bfloat16)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 1) == billions
    step = diffusion_models.image_steps(model, 1, steps=1)[0]
    latents = step["x"][0][None] if name == "z-image" else step["hidden_states"]
    assert tokens == (latents.shape[1] if latents.dim() == 3 else latents[0, 0].numel() // 4)
    model = pipelines.preset(name)
    step = diffusion_models.image_steps(model, 2, size=32, steps=1)[0]
    assert model(**step)[0][1].isfinite().all()


@pytest.mark.parametrize(("name", "millions", "tokens"), [("pixart-sigma", 611, 300), ("flux-dev", 11901, 512)])
def test_built_in_models_have_their_published_size_and_inputs(name, millions, tokens):
    model = diffusion_models.build(name, "meta", torch.bfloat16)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions
    assert torch.get_default_dtype() == torch.float32
    inputs = diffusion_models.image_steps(model, 1)[0]
    assert inputs["encoder_hidden_states"].shape[1] == tokens
    assert inputs["hidden_states"].shape == {"pixart-sigma": (2, 4, 128, 128), "flux-dev": (1, 4096, 64)}[name]
    first, *_, last = diffusion_models.image_steps(model, 1)
    assert first["encoder_hidden_states"] is last["encoder_hidden_states"]


def test_the_sweep_gives_a_table_a_csv_and_the_candidates(thinbit, tiny, scripted):
    output = thinbit("bench", "diffusion", "pixart-sigma", "--size", "64", "--dtype", "float32")
    rows = read_csv()
    assert list(rows[0])[:9] == COLUMNS == output.splitlines()[2].split()[:9]
    assert [(row["quantization"], row["fuse"]) for row in rows] == [
        ("float", "False"),
        ("float", "True"),
        ("int8+int8", "False"),
        ("int8+int8", "True"),
        ("auto", "True"),
    ]
    assert all(row["ckpt_id"] == "pixart-sigma" and float(row["time"]) > 0 for row in rows)
    errors = [float(row["error"]) for row in rows]
    assert max(errors[:2]) < 1e-5 < min(errors[2:4]) and max(errors) < 0.05
    model = pipelines.pixart().transformer
    assert float(rows[0]["memory"]) * 1e9 == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=0.05)
    assert float(rows[2]["memory"]) < float(rows[0]["memory"])
    assert "time: seconds for one call of the transformer" in output and "random weights" in output
    assert "32 x 48 -> 192, float32, bias" in output and "winner" in output


def test_json_has_a_row_for_each_batch_size_and_only_what_can_be_sparse_is(thinbit, tiny):
    arguments = "--size 64 --scheme BF16 --scheme fp8+fp8 --sparsify --fuse --batch 1 --batch 2 --json"
    data = thinbit("bench", "diffusion", "flux-dev", *arguments.split())
    found = [(row["batch_size"], row["quantization"], row["sparsify"]) for row in data["results"]]
    assert found == [(1, "float", False), (1, "fp8+fp8", True), (2, "float", False), (2, "fp8+fp8", True)]
    assert data["weights"] == "random" and all(row["psnr"] is None for row in data["results"])
    assert data["results"][1]["error"] > 2 * data["results"][0]["error"]


def test_real_weights_get_a_psnr_and_images(thinbit):
    pipeline = pipelines.pixart()
    pipeline.save_pretrained("tiny")
    latents, image = pipelines.draw(pipeline, "cat"), pipelines.draw(pipeline, "cat", output_type="pil")[0]
    optimize(pipeline, "int4:g32")
    noise = (pipelines.draw(pipeline, "cat") - latents).square().mean().sqrt()
    arguments = "--scheme int4:g32 --fuse --size 32 --steps 4 --prompt cat --images --dtype float32 --json"
    options = "--call-option max_sequence_length=32 --call-option clean_caption=False"
    (row,) = thinbit("bench", "diffusion", "tiny", *arguments.split(), *options.split())["results"]
    assert row["psnr"] == pytest.approx(20 * math.log10((latents.max() - latents.min()) / noise), abs=0.01)
    left, right = np.split(np.array(Image.open("bench/diffusion-int4_g32-fuse-batch1.png"), int), 2, axis=1)
    assert np.abs(left - np.array(image)).max() <= 1 < np.abs(left - right).max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./pixart-sigm", "Did you mean 'pixart-sigma'"),
        ("flux-dev --scheme fp9", "Did you mean 'fp8'"),
        ("flux-dev --scheme int4 --sparsify", "no kernel multiplies 2:4"),
        ("flux-dev --scheme int8 --budget 0.1", "--budget: is for --scheme auto"),
        ("flux-dev --images", "--images: flux-dev gets random weights"),
        ("flux-dev --size 100", "--size: must be a multiple of 16"),
        ("flux-dev --attention 8bit --no-fuse", "part of the fused step"),
        ("flux-dev --attention 8bit --fuse --scheme float --size 32", "'8bit' cannot run here"),
    ],
)
def test_a_mistake_is_one_line(refusal, tiny, arguments, message):
    assert message in refusal("bench", "diffusion", *arguments.split())


def test_the_batch_size_cannot_be_changed_behind_its_column(refusal):
    pipelines.pixart().save_pretrained("tiny")
    arguments = "tiny --scheme float --size 32 --steps 1 --call-option num_images_per_prompt=3"
    assert "Give it as --batch" in refusal("bench", "diffusion", *arguments.split())
