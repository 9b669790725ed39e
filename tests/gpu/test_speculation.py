import copy
import random
from array import array

import pytest
import torch
from families import build, random_prompts
from speculation_cases import (
    ReferenceHead,
    assert_continues,
    assert_likeliest,
    noisy_copy,
    record_drafts,
    record_moves,
    with_depth,
)

from thinbit.kernels.elementwise.upload import Dependent, Unverified, resolve, uploader
from thinbit.llm.batch_sampler import BatchSampler, Query, SamplingState
from thinbit.llm.sampling import Sampling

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


@pytest.mark.parametrize(("family", "depth"), [("smollm2", None), ("smollm2", 15), ("qwen3_5", 5)])
def test_steps_that_are_queued_behind_ngram_drafts_take_the_likeliest_tokens(family, depth, monkeypatch):
    model, prompts, moves = build(family), random_prompts(30, 1)[: 1 + bool(depth)], record_moves(monkeypatch)
    generator, allowed = with_depth(on_gpu(model), "ngram", depth), torch.tensor([3, 4, 5])
    bias = dict.fromkeys(set(range(320)) - set(allowed.tolist()), -torch.inf)
    for row in generator.generate(prompts, 300, logit_bias=bias):
        with torch.no_grad():
            logits = model(torch.tensor([row[:-1]])).logits[0, -300:, allowed]
        assert_likeliest(logits, [token - 3 for token in row[-300:]], TOLERANCE)
    assert any(moves)


def test_an_upload_fills_in_what_depends_on_accepted_drafts():
    draw, earlier = random.Random(0), torch.randint(9, (60,), device="cuda")
    values, dependents = array("i", [-3, 5, *draw.choices(range(99), k=4999)]), []
    for index in range(100):
        row, count, step = draw.randrange(40), index % 16, draw.choice([1, 3])
        drafts = [token if draw.random() < 0.9 else 9 for token in earlier[row : row + count].tolist()]
        places = range(2 + 48 * index, 2 + 48 * index + step * draw.randint(1, 16), step)
        options = draw.choices(range(-60, 60), k=count + len(places)) if index % 3 else ()
        dependents.append(Dependent(Unverified(row, drafts), places, options))
    to = earlier.new_zeros(5004, dtype=torch.int32)
    uploader(to.device)(values, to, 2, earlier, dependents)
    resolve(values, 2, earlier, dependents)
    assert to[:5001].tolist() == values.tolist()


def test_accepted_drafts_move_the_random_numbers_of_the_next_step():
    logits, sample = torch.randn(3, 1008, device="cuda", dtype=torch.bfloat16), BatchSampler()
    state, earlier = (
        SamplingState(Sampling(temperature=1.0, seed=1), [1], 99),
        torch.tensor([9, 4, 5, 6], device="cuda"),
    )
    moved = sample(logits, [Query(state, 7, [1, 1], Unverified(1, [4, 5, 8]))], earlier).tokens.tolist()
    unmoved, expected = (sample(logits, [Query(state, position, [1, 1])]).tokens.tolist() for position in (7, 9))
    assert moved == expected != unmoved


def test_greedy_steps_between_two_that_sample_leave_their_random_numbers():
    logits, sample = torch.randn(1, 1008, device="cuda", dtype=torch.bfloat16), BatchSampler()
    greedy, seeded = (SamplingState(Sampling(temperature=each, seed=1), [1], 99) for each in (0.0, 1.0))
    steps = [(seeded, 7), (greedy, 8), (greedy, 30), (seeded, 7), (seeded, 8), (seeded, 8)]
    tokens = [sample(logits, [Query(*step)]).tokens.item() for step in steps]
    assert tokens[1] == tokens[2] == logits.argmax() and tokens[0] == tokens[3] != tokens[4] == tokens[5]
