import copy

import pytest
import torch
from families import build, random_prompts
from speculation_cases import ReferenceHead, assert_continues, assert_likeliest, noisy_copy, record_drafts, with_depth

pytest.importorskip("cuda.bindings")
TOLERANCE = 0.25
"""Of logits whose deviation is 1, and whose largest is about 3. A wrong token is 2 or more below it."""


def on_gpu(model):
    """The model is left with the same weights, in float32."""
    own = copy.deepcopy(model).to("cuda")
    for parameter, exact in zip(own.parameters(), model.parameters(), strict=True):
        parameter.data = parameter.data.bfloat16()
        exact.data.copy_(parameter.data)
    return own


@pytest.mark.parametrize(("family", "depth"), [("smollm2", None), ("qwen3_5", 4)])
def test_a_draft_model_proposes_its_own_greedy_tokens_and_changes_none(family, depth, monkeypatch):
    model, prompts, proposals = build(family), random_prompts(70, 1, 30), record_drafts(monkeypatch)
    draft = noisy_copy(model, 0.2)
    generator = with_depth(on_gpu(model), on_gpu(draft), depth)
    for prompt, row in zip(prompts, generator.generate(prompts, 40), strict=True):
        assert_continues(model, prompt, row[len(prompt) :], TOLERANCE)
    for tokens, drafts in proposals[::3]:
        assert_continues(draft, tokens, drafts, TOLERANCE)
    assert depth is None or 0 < generator._draft.counts.accepted < generator._draft.counts.drafted


def test_mtp_drafts_are_those_of_the_head_in_transformers_modules(tmp_path, monkeypatch):
    head, prompts, proposals = ReferenceHead("qwen3_5"), random_prompts(40, 2), record_drafts(monkeypatch)
    generator = with_depth(on_gpu(head.save(tmp_path)), "mtp", 3)
    for prompt, row in zip(prompts, generator.generate(prompts, 8), strict=True):
        assert_continues(head.model, prompt, row[len(prompt) :], TOLERANCE)
    assert len(proposals) >= 6
    for tokens, drafts in proposals:
        assert_likeliest(head.logits(tokens, drafts), drafts, TOLERANCE)


@pytest.mark.parametrize("family", ["smollm2", "qwen3_5"])
def test_ngram_drafts_alternate_with_steps_that_run_ahead(family):
    model, prompt = build(family), random_prompts(30)[0]
    generator, allowed = with_depth(on_gpu(model), "ngram", None), torch.tensor([3, 4, 5])
    bias = dict.fromkeys(set(range(320)) - set(allowed.tolist()), -torch.inf)
    row = generator.generate(prompt, 300, logit_bias=bias)
    with torch.no_grad():
        logits = model(torch.tensor([row[:-1]])).logits[0, -300:, allowed]
    assert_likeliest(logits, [token - 3 for token in row[30:]], TOLERANCE)
    assert generator._draft.counts.drafted
