"""Embedding models in `tune` and `eval`, against sentence-transformers itself."""

import json
from pathlib import Path

import pytest
import torch
from manual import follow
from model_folders import embedding_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize
from support import tiny
from transformers import AutoModel

from thinbit import autoquant, quantize, save

TEXTS = [f"Text {n}" + ", is longer" * n for n in range(8)]


def cosines(one, other):
    vectors = [SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True) for name in (one, other)]
    return torch.cosine_similarity(*(each.double() for each in vectors))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in TEXTS))
    return ("--text", "t.jsonl", "--json")


@pytest.mark.parametrize(
    ("pooling", "heads"),
    [
        ("cls", list),
        ("lasttoken", list),
        (("max", "mean_sqrt_len_tokens", "weightedmean", "mean"), list),
        ("mean", lambda: [Dense(64, 16), LayerNorm(16), Normalize()]),
    ],
)
def test_eval_gives_the_cosine_that_sentence_transformers_does(thinbit, text, tmp_path, pooling, heads):
    source = embedding_model(tmp_path / "float", pooling, *heads())
    thinbit("quantize", source, "--scheme", "int4:g32", "--out", "out")
    scores, expected = thinbit("eval", "out", *text), cosines(source, "out")
    assert 1 - scores["cosine"] == pytest.approx(1 - float(expected.mean()), rel=0.01)
    assert 1 - scores["min_cosine"] == pytest.approx(1 - float(expected.min()), rel=0.01)


def test_tune_holds_an_embedding_model_to_a_cosine_also_after_its_own_save(thinbit, text, scripted, tmp_path):
    source = embedding_model(tmp_path / "float", "cls")
    result = thinbit("tune", source, "--out", "out", *text)
    assert (result["metric"], result["budget"]) == ("cosine distance", 0.002) and 0 < result["error"] <= 0.002
    SentenceTransformer("out", device="cpu").save("again", create_model_card=False)
    assert 0.99 < cosines(source, "out").min() < 1 and torch.equal(cosines(source, "again"), cosines(source, "out"))
    assert thinbit("tune", source, "--out", "out", "--metric", "relative", *text)["metric"] == "relative error"


def test_an_older_folder_whose_config_names_a_head_is_an_embedding_model(thinbit, refusal, text, scripted, tmp_path):
    """As Qwen3-Embedding's and all-mpnet-base-v2's do."""
    source = Path(embedding_model(tmp_path / "float", body=tiny("llama").model))
    config = json.loads((source / "config.json").read_text()) | {"architectures": ["LlamaForCausalLM"]}
    (source / "config.json").write_text(json.dumps(config))
    flags = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (source / "1_Pooling/config.json").write_text(json.dumps(flags))
    result = thinbit("tune", "float", "--out", "out", *text)
    assert result["unit"] == "texts/s" and "SentenceTransformer('out'" in result["run"]
    expected = 1 - float(cosines("float", "out").mean())
    assert 1 - thinbit("eval", "out", *text)["cosine"] == pytest.approx(expected, rel=0.01)

    (source / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "median"}))
    assert "'median'. Tune it with --metric relative" in refusal("tune", "float", "--out", "other", *text)


@pytest.mark.parametrize("body", ["bert", "llama"])
def test_sentence_transformers_opens_a_model_whose_table_is_quantized(thinbit, tmp_path, body):
    source = embedding_model(tmp_path / "float", "mean", Dense(64, 16), body=tiny(body).base_model)
    model = AutoModel.from_pretrained(source)
    quantize(model, "int8", embeddings=True)
    save(model, "out")
    SentenceTransformer("out", device="cpu").save("again", create_model_card=False)
    assert 0.99 < cosines(source, "again").min() < 1


def test_autoquant_holds_a_sentence_transformer_to_a_cosine(scripted, tmp_path):
    model = SentenceTransformer(embedding_model(tmp_path / "float"), device="cpu")
    before = model.encode(TEXTS, convert_to_tensor=True)
    result = autoquant(model, lambda model: model.encode(TEXTS, batch_size=2)).result
    assert (result.metric, result.budget) == ("cosine distance", 0.002)
    assert 0.99 < torch.cosine_similarity(before, model.encode(TEXTS, convert_to_tensor=True)).min() < 1


def test_the_guide_runs(thinbit, scripted, tmp_path):
    source = embedding_model(tmp_path / "float")
    for name in ("passages.txt", "queries.txt"):
        Path(name).write_text("\n".join(f"{text} in {name}" for text in TEXTS))
    commands, names = follow("docs/guides/embeddings.md", {"sentence-transformers/all-MiniLM-L6-v2": source})
    assert len(commands) == 2 and len(names["vectors"]) == 2 and 0.99 < cosines(source, "minilm-copy").min() < 1
