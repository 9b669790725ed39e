import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from families import build, own_logits, random_prompts, without_reader
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sampling_cases import assert_follows, transformers_probabilities
from speculation_cases import (
    ReferenceHead,
    assert_continues,
    assert_likeliest,
    noisy_copy,
    record_drafts,
    record_moves,
    with_depth,
)

import thinbit
from thinbit.errors import ThinbitError
from thinbit.llm.cpu_paged import CpuRunner
from thinbit.llm.request import Request, Sequence
from thinbit.llm.speculation.costs import Prices, StepCosts
from thinbit.llm.speculation.model import ModelSource
from thinbit.llm.speculation.ngram import MATCH_LENGTHS, NgramSource, longest_match
from thinbit.llm.speculation.speculator import Counts, Speculator


def new_tokens(generator, prompts, count, **options):
    return [
        row[len(prompt) :] for prompt, row in zip(prompts, generator.generate(prompts, count, **options), strict=True)
    ]


@pytest.mark.parametrize("family", ["smollm2", "mistral", "qwen3_5"])
def test_a_draft_model_proposes_its_own_greedy_tokens_and_changes_none(family, monkeypatch):
    model, prompts, proposals = build(family), random_prompts(70, 1, 30), record_drafts(monkeypatch)
    generator = with_depth(model, draft := noisy_copy(model, 0.2), 4)
    for _ in range(2):  # the second finds its prompts in the draft's cache
        for prompt, tokens in zip(prompts, new_tokens(generator, prompts, 12), strict=True):
            assert len(tokens) == 12
            assert_continues(model, prompt, tokens, 1e-3)
    for tokens, drafts in proposals[::2]:
        assert_continues(draft, tokens, drafts, 1e-3)
    assert 0 < generator._draft.counts.accepted < generator._draft.counts.drafted


@pytest.mark.parametrize(("family", "split"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)])
def test_mtp_drafts_are_those_of_the_head_in_transformers_modules(family, split, tmp_path, monkeypatch):
    head, prompts, proposals = ReferenceHead(family), random_prompts(40, 2), record_drafts(monkeypatch)
    generator = with_depth(head.save(tmp_path, split_experts=split), "mtp", 3)
    for prompt, tokens in zip(prompts, new_tokens(generator, prompts, 6), strict=True):
        assert_continues(head.model, prompt, tokens, 1e-3)
    assert len(proposals) >= 6
    for tokens, drafts in proposals:
        assert_likeliest(head.logits(tokens, drafts), drafts, 1e-3)


def test_the_mtp_head_survives_quantizing_and_saving(tmp_path):
    model = ReferenceHead("qwen3_5").save(tmp_path / "float")
    thinbit.quantize(model, "int8")
    with pytest.warns(UserWarning, match="no tokenizer"):
        thinbit.save(model, tmp_path / "int8")
    loaded, prompts = thinbit.load(tmp_path / "int8"), random_prompts(9)
    generator = with_depth(loaded, "mtp", 2)
    assert generator.generate(prompts, 6) == thinbit.Generator(loaded).generate(prompts, 6)
    assert generator._draft.counts.drafted


def test_a_damaged_mtp_head_is_refused_by_name(tmp_path):
    model = ReferenceHead("qwen3_5").save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.norm.weight"]
    tensors["mtp.fc.weight"] = tensors["mtp.fc.weight"].to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ThinbitError, match=r"mtp.norm.weight \(missing.*mtp.fc.weight \(quantized"):
        thinbit.Generator(model, draft="mtp")


@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_sampling_with_drafts_keeps_the_distribution(draft):
    model = build("smollm2", vocab_size=4, tie_word_embeddings=False, num_hidden_layers=1)
    prompt, settings = [0, 1, 2, 3, 1, 0, 2, 1, 3, 3], {"temperature": 1.2, "top_k": 3}
    generator = with_depth(model, noisy_copy(model, 0.7) if draft == "model" else draft, 2)
    tokens = torch.tensor(new_tokens(generator, [prompt] * 1500, 4, seed=0, **settings))
    counts = generator._draft.counts
    assert 0.1 * counts.drafted < counts.accepted < 0.9 * counts.drafted

    def joint(ids, left):
        own = transformers_probabilities(own_logits(model, ids, 1)[0], **settings)
        return own if left == 1 else torch.cat([own[token] * joint([*ids, token], left - 1) for token in range(4)])

    assert_follows(tokens[:, :3] @ torch.tensor([16, 4, 1]), joint(prompt, 3))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 3, "repetition_penalty": 1.1}], ids=str)
def test_drafts_leave_stop_tokens_and_seeded_tokens_as_they_are(options):
    model, prompts = build("llama2"), random_prompts(5, 12)
    plain = thinbit.Generator(model)
    options = options | {"stop_tokens": new_tokens(plain, prompts, 20, **options)[0][9]}
    generator = with_depth(model, noisy_copy(model, 0.01), 6)
    assert generator.generate(prompts, 20, **options) == plain.generate(prompts, 20, **options)


def test_a_draft_model_may_change_between_calls_and_be_pickled(monkeypatch):
    model, prompts, proposals = build("llama2"), random_prompts(5), record_drafts(monkeypatch)
    generator = with_depth(model, draft := copy.deepcopy(model), 3)
    expected = generator.generate(prompts, 8)
    draft.lm_head = build("llama2").lm_head
    proposals.clear()
    assert generator.generate(prompts, 8) == expected
    assert_continues(draft, *proposals[0], 1e-3)
    assert pickle.loads(pickle.dumps(generator)).generate(prompts, 8) == expected


def test_a_draft_model_that_is_wrong_is_dropped_and_tried_again(monkeypatch):
    monkeypatch.setattr(StepCosts, "prices", lambda *_: Prices(of_further_row=0.15, margin=0.1))
    model, prompts, proposals = build("smollm2", tie_word_embeddings=False), random_prompts(9), []
    guess = ModelSource.guess
    monkeypatch.setattr(ModelSource, "guess", lambda *given: proposals.append(len(given[1][0].tokens)) or guess(*given))
    wrong, right = (thinbit.Generator(model, draft=each) for each in (build("llama2"), model))
    tokens = wrong.generate(prompts, 120)
    assert len(proposals) < 25 and proposals[-1] > 90 and wrong._draft.counts.drafted < 20
    assert right.generate(prompts, 120) == tokens and right._draft.counts.steps < 30


@pytest.mark.parametrize("family", ["llama2", "qwen3_5"])
def test_steps_that_are_captured_ahead_change_no_token(family, monkeypatch):
    monkeypatch.setattr("thinbit.llm.speculation.draft.NgramSource", lambda graphed: NgramSource(graphed=True))
    model, prompts = build(family), [[4, 5, 6] * 4]
    assert with_depth(model, "ngram", 3).generate(prompts, 9) == thinbit.Generator(model).generate(prompts, 9)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 3}, {"presence_penalty": 0.01}], ids=str)
@pytest.mark.parametrize("family", ["llama2", "mistral", "qwen3_5"])
def test_steps_that_are_queued_behind_unverified_drafts_change_no_token(family, options, monkeypatch):
    """The CPU's runner takes the place of a GPU's. Few tokens are allowed, so that many drafts are right."""
    model, prompts, moves = build(family), [[4, 5] * 13, [5, 4, 4], [4]], record_moves(monkeypatch)
    options = options | {"logit_bias": dict.fromkeys(set(range(320)) - {4, 5}, -torch.inf)}
    expected = thinbit.Generator(model).generate(prompts, 70, **options)
    monkeypatch.setattr(CpuRunner, "runs_ahead", True)
    assert with_depth(model, "ngram", 4).generate(prompts, 70, **options) == expected
    assert not moves if "presence_penalty" in options else {0, 1, 4} <= set(moves)


def test_a_request_with_a_processor_gets_no_drafts_and_a_warning():
    model, lengths = build("llama2"), []
    generator = with_depth(model, model, 3)
    with pytest.warns(UserWarning, match="Nothing is drafted"):
        generator.generate([1, 2], 5, logits_processor=lambda ids, scores: lengths.append(ids.shape[1]) or scores)
    assert lengths == [2, 3, 4, 5, 6]


def test_a_draft_model_may_have_a_shorter_context_and_fewer_tokens():
    model, prompts = build("smollm2"), [[319, *range(20)]]
    generator = with_depth(model, build("smollm2", vocab_size=300, max_position_embeddings=30), 4)
    assert generator.generate(prompts, 20) == thinbit.Generator(model).generate(prompts, 20)
    assert generator._draft.counts.drafted


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ("llama2", lambda: "ngrams", "Did you mean 'ngram'"),
        ("llama2", lambda: 3, "got 3"),
        ("llama2", lambda: "mtp", "head of Qwen3.5"),
        ("qwen3_5", lambda: "mtp", "not loaded from a checkpoint"),
        ("llama2", lambda: build("llama2", vocab_size=2000), "same tokenizer"),
        ("llama2", lambda: without_reader("gpt2"), "own loop for the draft model"),
        ("llama2", lambda: torch.nn.Linear(1, 1), "own loop for the draft model"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(model, draft, message):
    with pytest.raises(ThinbitError, match=f"^draft: .*{message}"):
        thinbit.Generator(build(model), draft=draft())


@given(st.text("ab\ud800\U0003ffff", min_size=1, max_size=40))
def test_the_longest_match_is_found(text):
    def common(end):
        return max(length for length in range(end + 1) if text.endswith(text[end - length : end]))

    length, end = longest_match(text)
    assert length == min(MATCH_LENGTHS[-1], max(map(common, range(len(text))))) <= common(end) and end < len(text)


def simulate(text, prompt, cost, batch=1, graphed=False):
    """Plays a text whose steps take `cost(rows)`. Returns the speed-up, and each step's depth."""
    speculator, depths, total = Speculator(NgramSource(graphed=graphed), Counts()), [], 0.0
    sequences = [Sequence(Request(text[:prompt], len(text) - prompt)) for _ in range(batch)]
    while running := [each for each in sequences if len(each.tokens) < len(text)]:
        drafts = speculator.propose(running) if speculator.wants_to_draft(running) else [[] for _ in running]
        accepted = []
        for each, own in zip(running, drafts, strict=True):
            rest = text[len(each.tokens) :]
            accepted.append(next((at for at, token in enumerate(own) if token != rest[at]), len(own)))
            each.tokens += rest[: accepted[-1] + 1]
        seconds = cost(len(running) + sum(map(len, drafts)))
        speculator.observe(running, drafts, accepted, seconds + (speculator._drafting_seconds or 0))
        total += seconds
        depths.append(len(drafts[0]))
    return SimpleNamespace(gain=(len(text) - prompt) * cost(batch) / total, depths=depths)


def test_the_depth_follows_acceptance_cost_and_batch():
    original = torch.randint(5000, (600,))
    edited = original.where(torch.rand(600) > 0.05, 5001)
    copied, noise = [*original.tolist(), *edited.tolist()], torch.randint(30, (1200,)).tolist()

    def bound_by_memory(rows):
        return max(1 + 0.01 * rows, rows / 16)

    alone = simulate(copied, 600, bound_by_memory)
    assert alone.gain > 4 and max(alone.depths) == 15
    few = simulate(copied, 600, bound_by_memory, graphed=True)
    assert set(few.depths) <= {0, 1, 3, 5, 7, 11, 15} and few.gain > 0.9 * alone.gain
    assert 1.3 < simulate(copied, 600, bound_by_memory, 8).gain < alone.gain
    assert simulate(copied, 600, bound_by_memory, 32).gain > 0.97
    assert simulate(copied, 600, lambda rows: rows).gain > 0.97
    assert simulate(noise, 600, lambda rows: 0.7 + 0.3 * rows).gain > 0.98
