import math

import pytest
import torch
import transformers
from support import batch_for, save_with_tokenizer, tiny

import thinbit
from thinbit.llm import corpus
from thinbit.llm.score import score


def test_windows_are_spread_over_the_text_and_do_not_overlap(tmp_path):
    model = tiny("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path))
    rows = corpus.windows(model, tokenizer, ["".join(letter * 100 for letter in "abcdefgh")], 4, 100)
    assert [set(tokenizer.decode(row)) for row in rows] == [{"a"}, {"c"}, {"e"}, {"g"}]


def test_much_own_text_is_written_in_batches_that_differ(tmp_path, monkeypatch):
    model, sizes = tiny("gpt2"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_with_tokenizer(model, tmp_path))
    monkeypatch.setattr(corpus, "WRITTEN_BATCH_TOKENS", 32)
    monkeypatch.setattr(corpus, "sample_texts", lambda: ["The same opening"])
    model.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    rows = corpus.self_written(model, tokenizer, 5, 16, seed=0)
    assert rows.shape == (5, 16) and max(sizes) == 2 and len(rows.unique(dim=0)) == 5


def test_perplexity_matches_transformers_loss():
    model, batch = tiny("gpt2"), batch_for("gpt2")
    expected = math.exp(model(**batch, labels=batch["input_ids"]).loss.item())
    scores = score(model, model, [batch], causal=True)
    assert scores["perplexity"] == pytest.approx(expected, rel=1e-4) and (scores["kl"], scores["top1_agreement"]) == (
        0,
        1,
    )


@pytest.mark.parametrize("scheme", ["int8", "int8+int8"])
def test_smollm2_in_float16_has_finite_logits(scheme):
    """Real weights: its activations reach tens of thousands, close to the end of float16."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    thinbit.quantize(model, scheme)
    with torch.no_grad():
        logits = model(**tokenizer("The capital of France is", return_tensors="pt")).logits
    assert logits.isfinite().all() and tokenizer.convert_tokens_to_ids("ĠParis") in logits[0, -1].topk(3).indices
