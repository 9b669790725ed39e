"""The README's commands and code, and the examples, run as they are written, on a small model in the hub's place."""

import re
import runpy
from pathlib import Path

import pipelines
import pytest
from manual import ROOT, follow
from support import save_with_tokenizer, tiny

import thinbit

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def model(tmp_path, monkeypatch, scripted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return save_with_tokenizer(tiny("llama", num_hidden_layers=1, intermediate_size=128), tmp_path / "small")


@pytest.fixture
def example(monkeypatch):
    def call(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))

    return call


def test_the_readme_runs(model):
    commands, names = follow("README.md", {HUB_NAME: model})
    assert len(commands) >= 3 and any(layer.scheme != "float" for layer in thinbit.Plan.of(names["model"]))


def test_every_link_between_pages_leads_to_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                page.name,
                anchor,
            )


def test_language_model_example(model, example):
    assert example("language_model", model)["answer"].shape[1] > len("The sky is blue because")


def test_export_example(model, example):
    example("export_for_vllm", model)
    assert thinbit.Plan.of(thinbit.load("out/served"))["model.layers.0.mlp.up_proj"].scheme == "fp8+fp8"


def test_diffusion_example(model, example):
    pipelines.flux().save_pretrained("flux")
    example("diffusion_pipeline", "flux", 16)
    assert Path("fox.png").read_bytes().startswith(b"\x89PNG")


def test_training_example(model, example, capsys):
    example("fp8_training", 3)
    out = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)\n", out)]
    assert "fp8" in out and losses[-1] < losses[0]
