import json
import shlex
import shutil
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from pipelines import PROMPT, draw, flux, pixart
from safetensors.torch import load_file, save_file
from support import python, save_with_tokenizer, tiny

import thinbit as library

SMALL = shlex.split("--steps 2 --height 32 --width 48 --call-option max_sequence_length=16")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    pixart().save_pretrained(folder / "pixart")
    flux().save_pretrained(folder / "flux")
    library.save(pixart(), folder / "saved")
    save_with_tokenizer(tiny("gpt2"), folder / "gpt2")
    return {path.name: str(path) for path in folder.iterdir()}


@pytest.fixture
def quantized_is_faster(scripted, monkeypatch):
    def seconds(transformer, image):
        return 1 / (1 + sum(layer.scheme != "float" for layer in library.Plan.of(transformer)))

    monkeypatch.setattr("thinbit.diffusion.trials.step_seconds", seconds)


def run_its_command(command):
    names = {"thinbit": library}
    exec(command, names)
    return names["pipeline"]


def schemes_of(model):
    return {layer.scheme for layer in library.Plan.of(model)}


def edit_index(folder, **changes):
    path = Path(folder, "model_index.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_tune_reports_the_psnr_of_what_it_saved(thinbit, models, quantized_is_faster):
    options = ["--prompt", PROMPT, "--scheme", "int8", "--text-encoder", "int8", "--images", "both.png", *SMALL]
    result = thinbit("tune", models["pixart"], "--out", "out", "--json", *options)
    assert 0 < result["error"] <= result["budget"] == 0.05 and result["speed"] > result["float_speed"]
    assert result["pipeline_bytes"] < result["float_pipeline_bytes"] and Image.open("both.png").size == (96, 32)

    pipeline = run_its_command(result["run"])
    assert schemes_of(pipeline.transformer) == schemes_of(pipeline.text_encoder) == {"int8", "float"}
    assert library.Plan.of(pipeline.transformer).result.error == result["error"]
    expected, latents = (draw(each, **result["call_options"]).double() for each in (pixart(), pipeline))
    psnr = 20 * torch.log10((expected.max() - expected.min()) / (latents - expected).square().mean().sqrt())
    assert result["psnr"] == pytest.approx(float(psnr), abs=0.06)


def test_tune_prints_the_plan_and_a_command_that_works(thinbit, models, quantized_is_faster):
    options = ["--prompt", "a", "--prompt", "b", "--scheme", "int8", "--budget", "inf", "--skip", "*.ff", *SMALL]
    report = thinbit("tune", models["flux"], "--out", "my pipeline", *options)
    assert all(word in report for word in ("int8", "skipped", "PSNR", "dB", "steps/s", "budget lifted"))
    pipeline = run_its_command(report.splitlines()[-1].removeprefix("Run it: "))
    assert schemes_of(pipeline.transformer) == {"int8", "float"} and schemes_of(pipeline.text_encoder_2) == {"float"}
    torch.testing.assert_close(draw(pipeline), draw(flux()), atol=0.05, rtol=0.05)


def test_quantize_with_a_scheme_then_with_its_plan(thinbit, models, tmp_path):
    thinbit("quantize", models["pixart"], "--scheme", "int8", "--text-encoder", "fp8", "--out", "a")
    thinbit("quantize", models["saved"], "--plan", "a/transformer/plan.json", "--out", "b")
    first, second = ((tmp_path / name / "transformer/model.safetensors").read_bytes() for name in "ab")
    assert first == second and schemes_of(library.load("a").text_encoder) == {"fp8", "float"}
    for source in ("pixart", "saved"):
        result = thinbit("quantize", models[source], "--scheme", "float", "--dtype", "bfloat16", "--out", "b", "--json")
        pipeline = run_its_command(result["run"])
        assert {model.dtype for model in (pipeline.transformer, pipeline.text_encoder, pipeline.vae)} == {
            torch.bfloat16
        }


def test_hub_name_with_an_index_from_an_older_diffusers(thinbit, refusal, models, tmp_path, monkeypatch):
    """PixArt-Sigma's own index calls its transformer by a name that diffusers has since split."""
    snapshot = shutil.copytree(models["pixart"], tmp_path / "snapshot")
    edit_index(snapshot, transformer=["diffusers", "Transformer2DModel"], dropped_setting=True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: str(snapshot / file))
    monkeypatch.setattr(diffusers.DiffusionPipeline, "download", lambda name, **_: snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    thinbit("quantize", "some/pipeline", "--scheme", "float", "--out", "out")
    assert torch.equal(draw(library.load("out")), draw(pixart()))
    assert json.loads(Path("out/thinbit.json").read_text())["source"] == "some/pipeline"
    assert "is a diffusers pipeline" in refusal("eval", "some/pipeline")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune {pixart} --out out --batch 2", "--batch: is for text models"),
        ("tune {pixart} --out out --max-size 1GB", "--max-size: is for text models"),
        ("tune {saved} --out out --text prompts.txt", "Give --prompt instead"),
        ("tune {gpt2} --out out --steps 2", "--steps: is for diffusers pipelines"),
        ("quantize {gpt2} --out out --scheme int8 --text-encoder int8", "--text-encoder: is for diffusers pipelines"),
        ("tune {pixart} --out out --text-encoder itn8", "--text-encoder: "),
        ("tune {pixart} --out out --images both.txt", "--images: 'both.txt'"),
        ("tune {pixart} --out out --images out/both.png", "--images: is inside --out"),
        ("tune {pixart} --out out --call-option guidance_scale", "is not NAME=VALUE"),
        ("tune {pixart} --out out --call-option guidance_scale=NaN", "not a finite number"),
        ("tune {pixart} --out out --call-option guidance=2", "--call-option: PixArtSigmaPipeline has no argument"),
        ("tune {pixart} --out out --width 32 --call-option width=32", "width is given twice"),
        ("tune {pixart} --out out --height 33", "divisible by 8"),
        ("tune {pixart} --out out --height 32 --call-option use_resolution_binning=True", "--call-option NAME=VALUE"),
        ("tune {pixart} --out {pixart}", "not part of a thinbit checkpoint"),
        ("quantize {saved} --scheme int8 --out {saved}", "the model itself"),
        ("quantize {saved} --scheme int8 --out {saved}/vae", "inside the checkpoint"),
        ("generate {pixart} --prompt Hi", "is a diffusers pipeline"),
        ("eval {saved}", "is a diffusers pipeline"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(refusal, models, arguments, message):
    assert message in refusal(*shlex.split(arguments.format(**models)))


def in_weights(change):
    def edit(folder):
        path = folder / "transformer/diffusion_pytorch_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return edit


DAMAGE = {
    "lacks the tensor proj_out.bias": in_weights(lambda tensors: tensors.pop("proj_out.bias")),
    "proj_out.bias has another shape": in_weights(lambda tensors: tensors.update({"proj_out.bias": torch.ones(3)})),
    "proj_out.bias holds NaN": in_weights(lambda tensors: tensors["proj_out.bias"].fill_(torch.nan)),
    "vae: its weights cannot be loaded": lambda f: (f / "vae/diffusion_pytorch_model.safetensors").write_text("cut"),
    "its component 'vae'": lambda folder: shutil.rmtree(folder / "vae"),
    "tokenizer: has no vocabulary": lambda folder: (folder / "tokenizer/tokenizer.json").unlink(),
    "names 'unet'": lambda folder: edit_index(folder, unet=["diffusers", "UNet2DModel"]),
    "'vae' is ['own_vae', 'Vae']": lambda folder: edit_index(folder, vae=["own_vae", "Vae"]),
    "no other code is run": lambda folder: edit_index(folder, _class_name=["own_pipeline", "Pipeline"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_to_the_float_pipeline_is_named(refusal, models, tmp_path, message):
    DAMAGE[message](shutil.copytree(models["pixart"], tmp_path / "float"))
    assert message in refusal("quantize", "float", "--scheme", "int8", "--out", "out")


def test_a_sentencepiece_tokenizer_names_the_packages_that_read_it(refusal, models, tmp_path, monkeypatch):
    folder = shutil.copytree(models["pixart"], tmp_path / "float")
    (folder / "tokenizer/tokenizer.json").rename(folder / "tokenizer/spiece.model")
    monkeypatch.setattr("transformers.utils.import_utils.is_sentencepiece_available", lambda: False)
    assert "pip install sentencepiece protobuf" in refusal("quantize", "float", "--scheme", "int8", "--out", "out")


def test_without_diffusers_the_message_gives_the_install_command(refusal, models, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert "pip install 'thinbit[diffusion]'" in refusal("tune", models["pixart"], "--out", "out")


def test_help_does_not_import_diffusers():
    code = "from thinbit.cli.main import run\nrun(['tune', '--help'])\nprint('diffusers' in sys.modules)"
    *text, imported = python(code).split()
    assert "--images" in text and imported == "False"
