import pytest
from support import save_with_tokenizer, tiny

from thinbit import Generator


@pytest.fixture
def tune(thinbit, scripted, tmp_path):
    def call(model, line):
        source = save_with_tokenizer(model, tmp_path / "float")
        (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
        return thinbit("tune", source, "--out", "out", "--scheme", "int8", "--text", "text.txt", *line.split())

    return call


def test_one_generator_runs_the_workload_with_prompts_longer_than_the_text(tune, monkeypatch):
    calls, generate = [], Generator.generate

    def spy(self, ids, count, **options):
        calls.append((self, tuple(ids.shape), count))
        return generate(self, ids, count, **options)

    monkeypatch.setattr(Generator, "generate", spy)
    result = tune(tiny("llama"), "--batch 3 --prompt-tokens 300 --new-tokens 2 --json")
    assert len(calls) > 2 and set(calls) == {(calls[0][0], (3, 300), 2)}
    assert result["workload"] == {"batch": 3, "prompt_tokens": 300, "new_tokens": 2, "kv_cache": "float"}
    assert result["speed"] * result["seconds"] == pytest.approx(6)
    assert (result["loop"], result["float_loop"], result["notes"]) == ("fused", "fused", [])


@pytest.mark.parametrize(
    ("context", "line", "prompt", "new"),
    [(256, "", 16, 32), (20, "", 10, 10), (20, "--prompt-tokens 17", 17, 3), (20, "--new-tokens 18", 2, 18)],
)
def test_defaults_shrink_to_the_context(tune, context, line, prompt, new):
    report = tune(tiny("gpt2", n_positions=context), line)
    assert f"batch 1, {prompt} prompt and {new} new tokens, in the transformers loop.\nGenerating through" in report


@pytest.mark.parametrize(
    ("kind", "settings", "line", "words"),
    [
        ("gpt2", {}, "--prompt-tokens 256", "context of 256. Lower --prompt-tokens."),
        ("gpt2", {}, "--prompt-tokens 200 --new-tokens 57", "Lower --prompt-tokens or --new-tokens."),
        ("llama", {"max_position_embeddings": 1 << 24}, "--batch 4096 --new-tokens 9999999", "the KV cache takes"),
        ("llama", {}, "--batch 0", "--batch"),
        ("bert", {}, "--new-tokens 1", "--new-tokens: float is an encoder"),
        ("bert", {}, "--prompt-tokens 9999", "Lower --prompt-tokens."),
    ],
)
def test_workload_is_refused_before_calibration(refusal, tmp_path, monkeypatch, kind, settings, line, words):
    monkeypatch.delattr("thinbit.recipes.tune.gather")
    save_with_tokenizer(tiny(kind, **settings), tmp_path / "float")
    assert words in refusal("tune", "float", "--out", "out", *line.split())


def test_an_encoder_is_timed_on_the_batch_that_was_asked_for(tune, monkeypatch):
    model, shapes = tiny("bert"), set()
    forward = type(model).forward

    def spy(self, input_ids=None, **options):
        shapes.add(tuple(input_ids.shape))
        return forward(self, input_ids, **options)

    monkeypatch.setattr(type(model), "forward", spy)
    assert "a batch of 3 texts of 21 tokens" in tune(model, "--batch 3 --prompt-tokens 21 --effort fast")
    assert (3, 21) in shapes
