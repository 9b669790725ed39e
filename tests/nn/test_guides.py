"""The guides on QLoRA and on llm-compressor run as they are written, on a small model in the hub's place."""

import re

import peft
import pytest
import transformers
from manual import ROOT, follow
from support import relative, save_with_tokenizer, tiny

import thinbit
from thinbit.formats.schemes import parse

LLM_COMPRESSOR = "docs/guides/from-llm-compressor.md"


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    model = tiny("llama", num_hidden_layers=1, intermediate_size=128)
    return {"HuggingFaceTB/SmolLM2-135M-Instruct": save_with_tokenizer(model, tmp_path / "small")}


def test_qlora_ships_what_was_trained(small):
    commands, names = follow("docs/guides/qlora.md", small)
    batch, base = names["batch"], thinbit.load("base-int4")
    untrained = base(**batch).logits
    trained = peft.PeftModel.from_pretrained(base, "adapter")(**batch).logits
    assert len(commands) == 3 and relative(untrained, trained) > 0.2
    assert relative(transformers.AutoModelForCausalLM.from_pretrained("merged")(**batch).logits, trained) < 0.02
    assert relative(thinbit.load("shipped")(**batch).logits, trained) < 0.05


def test_coming_from_llm_compressor(small):
    follow(LLM_COMPRESSOR, small)
    for folder, scheme in (("smol-fp8", "fp8+fp8"), ("smol-w8a8", "int8+int8")):
        assert thinbit.Plan.of(thinbit.load(folder))["model.layers.0.mlp.up_proj"].scheme == scheme
    rows = re.findall(
        r"^\| `(\w+)`, `(\w+)` \| `(\S+)`, `(\S+)` \|$", (ROOT / LLM_COMPRESSOR).read_text(), re.MULTILINE
    )
    assert len(rows) == 5 and all([*map(parse, row[:2])] == [*map(parse, row[2:])] for row in rows)
