"""What `BatchSampler` must do on every device. A test module imports these, and defines the fixture `place`."""

import collections
import functools
import json

import pytest
import torch
import transformers as hf
from sampling_cases import SETTINGS, assert_follows, transformers_probabilities
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from thinbit.errors import ThinbitError
from thinbit.llm.batch_sampler import BatchSampler, Query, SamplingState
from thinbit.llm.logprobs import token_logprobs
from thinbit.llm.sampling import Sampling, checked_sampling

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["cat", "dog"]}, "age": {"enum": [3, 14]}},
    "required": ["ok", "kind", "age"],
    "additionalProperties": False,
}


@functools.cache
def byte_tokenizer():
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def state_of(prompt=(1,), temperature=0.0, seed=0, **options):
    return SamplingState(checked_sampling(temperature, None, 1.0, seed, **options), list(prompt), 4)


def continued(state, prompt, table, count, draft=lambda tokens: []):
    """New tokens from a model whose logits are the row of `table` for the last token."""
    sampler, tokens = BatchSampler(), list(prompt)
    while len(tokens) < len(prompt) + count and 0 not in tokens:
        drafts = draft(tokens)
        (choice,) = sampler(table[[tokens[-1], *drafts]], [Query(state, len(tokens) - 1, drafts)]).read()
        assert choice.error is None
        tokens += choice.tokens
    return tokens[len(prompt) : len(prompt) + count]


def test_each_row_follows_its_own_settings(place):
    logits, rounds = place(torch.randn(41) * 2), 600
    states = [SamplingState(Sampling(seed=seed, **each), [1], 1) for seed, each in enumerate(SETTINGS)]
    queries = [Query(state, position) for position in range(rounds) for state in states]
    tokens = BatchSampler()(logits.repeat(len(queries), 1), queries).tokens.cpu().view(rounds, -1)
    for own, settings in zip(tokens.T, SETTINGS, strict=True):
        assert_follows(own, transformers_probabilities(logits.cpu(), **settings))


def test_a_seed_draws_the_same_tokens_in_any_batch(place):
    logits = place(torch.randn(20, 9_001))
    queries = [Query(state_of(temperature=1.0, seed=row), 7 + row) for row in range(20)]
    together = BatchSampler()(logits.clone(), queries).read()
    alone = [BatchSampler()(logits[row : row + 1].clone(), [queries[row]]).read()[0] for row in range(20)]
    assert together == alone
    assert len({choice.tokens[0] for choice in together}) > 15


def test_bias_and_penalties_change_the_logits_as_transformers_and_openai_define_them(place):
    logits, prompt, new = place(torch.randn(9_008) * 3), [5, 9_000, 5, 77, 8_192], [77, 8_191, 77, 6, 77]
    logits[3] = -torch.inf
    options = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    state = state_of(prompt, logit_bias={6: 2.0, 9_007: -1.0, 4: -torch.inf}, **options)
    rows = logits.repeat(len(new) + 2, 1)
    BatchSampler()(rows, [Query(state_of(), 3), Query(state, len(prompt) - 1, new)]).read()
    assert torch.equal(rows[0], logits)
    for count, row in enumerate(rows[1:].cpu()):
        expected = logits.cpu().double()
        expected[[6, 9_007, 4]] += torch.tensor([2.0, -1.0, -torch.inf])
        expected = hf.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([prompt + new[:count]]), expected[None])[0]
        for token, times in collections.Counter(new[:count]).items():
            expected[token] -= 0.5 + 0.25 * times
        torch.testing.assert_close(row, expected.to(row.dtype), atol=1e-6, rtol=2 * torch.finfo(row.dtype).eps)


def test_penalties_see_tokens_that_the_host_has_not_read(place):
    sampler, state, logits = BatchSampler(), state_of(presence_penalty=100.0), place(-torch.arange(32.0))
    steps = [sampler(logits[None].clone(), [Query(state, position)]) for position in range(12)]
    assert [step.read()[0].tokens for step in steps] == [[token] for token in range(12)]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"temperature": 0.8, "frequency_penalty": 0.3}], ids=str)
def test_drafts_change_no_token(place, options):
    table = place(torch.randn(12, 12) * 2)
    table[:, 0] = -torch.inf
    plain = [1, *continued(state_of(**options), [1], table, 40)]

    def partly_right(tokens):
        return [token if (len(tokens) + index) % 5 else 1 for index, token in enumerate(plain[len(tokens) :][:3])]

    assert continued(state_of(**options), [1], table, 40, partly_right) == plain[1:]


def test_log_probabilities_are_those_of_the_unchanged_logits(place):
    logits = place(torch.randn(3, 50) * 3)
    expected = logits.cpu().double().log_softmax(1)
    states = [state_of(logprobs=3, logit_bias={7: 100.0}), state_of(), state_of(logprobs=0)]
    first, second, third = BatchSampler()(logits.clone(), [Query(state, 0) for state in states]).read()
    assert (first.tokens, first.logprobs[0].token, second.logprobs, third.logprobs[0].top) == ([7], 7, None, {})
    assert first.logprobs[0].logprob == pytest.approx(expected[0, 7].item(), abs=1e-4)
    assert third.logprobs[0].logprob == pytest.approx(expected[2].max().item(), abs=1e-4)
    top = first.logprobs[0].top
    assert list(top.values()) == pytest.approx(expected[0].topk(3).values.tolist(), abs=1e-4)
    assert list(top.values()) == pytest.approx(expected[0, list(top)].tolist(), abs=1e-4)
    given = [each.logprob for each in token_logprobs(logits, [4, 49], 1)]
    assert given == pytest.approx(expected[[0, 1], [4, 49]].tolist(), abs=1e-4)


def test_a_processor_sees_every_token_though_the_caller_reads_none(place):
    sampler, state = BatchSampler(), state_of([3, 0], logits_processor=[hf.NoRepeatNGramLogitsProcessor(1)])
    steps = [sampler(place(-torch.arange(9.0))[None], [Query(state, position)]) for position in range(1, 5)]
    assert [step.read()[0].tokens for step in steps] == [[1], [2], [4], [5]]


def test_a_row_that_fails_harms_no_other(place):
    logits = place(torch.eye(5))
    logits[2, 0] = torch.nan
    processors = [lambda ids, scores: 1 / 0, lambda ids, scores: None]
    states = [*(state_of(logits_processor=each) for each in processors), state_of(temperature=1.0), state_of()]
    states.append(state_of(logit_bias=dict.fromkeys(range(5), -torch.inf)))
    choices = BatchSampler()(logits, [Query(state, 0) for state in states]).read()
    assert [choice.tokens for choice in choices] == [[], [], [], [3], []]
    for choice, cause in zip(choices, ["ZeroDivisionError", "returned None", "NaN", None, "logit_bias"], strict=True):
        assert cause is None or (isinstance(choice.error, ThinbitError) and cause in str(choice.error))


def test_output_follows_a_schema_with_and_without_drafts(place):
    pytest.importorskip("llguidance")
    tokenizer, table, texts = byte_tokenizer(), place(torch.randn(300, 300)), set()
    example = tokenizer.encode('{"ok": true, "kind": "cat", "age": 3}<end>')
    for seed in range(4):
        sampling = checked_sampling(3.0, 0, 1, seed, json_schema=SCHEMA, vocabulary=300, tokenizer=tokenizer, stop=[0])
        plain = continued(SamplingState(sampling, [1], 60), [1], table, 60)
        drafted = continued(SamplingState(sampling, [1], 60), [1], table, 60, lambda ids: example[len(ids) - 1 :][:4])
        assert drafted[: len(plain)] == plain and plain[-1] == 0
        texts.add(text := tokenizer.decode(plain[:-1]))
        value = json.loads(text)
        assert type(value.pop("ok")) is bool and value.pop("kind") in ("cat", "dog") and value.pop("age") in (3, 14)
        assert not value
    assert len(texts) > 1
