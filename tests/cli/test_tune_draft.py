import pytest
from support import save_with_tokenizer, tiny


@pytest.fixture
def arguments(scripted, tmp_path):
    source = save_with_tokenizer(tiny("llama", max_position_embeddings=1024), tmp_path / "float")
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    return ["tune", source, "--out", "out", "--scheme", "int8", "--text", "text.txt", "--new-tokens", "6"]


def test_tune_reports_what_a_draft_gains(thinbit, arguments):
    gains = thinbit(*arguments, "--draft", arguments[1], "--json")["draft"]
    assert [gain["task"] for gain in gains] == ["chat", "rewriting"]
    assert all(gain["speed"] > 0 < gain["plain_speed"] and gain["tokens_per_step"] >= 1 for gain in gains)


def test_a_draft_that_cannot_work_is_refused_before_tuning(refusal, arguments):
    assert "draft: 'mtp' takes the head of Qwen3.5" in refusal(*arguments, "--draft", "mtp")
