"""The scheduler's bookkeeping under everything at once, on a model whose next token is a hash of all before it."""

import contextlib
import functools
import random

import pytest
import torch
from scheduled import Oracle, tokens_of

from thinbit.llm.paged_runner import PassRunner
from thinbit.llm.pages import PAGE, Capacity
from thinbit.llm.request import Request
from thinbit.llm.scheduler import Scheduler

VOCABULARY, POISON = 64, 99


def mixed(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)


def continued(request):
    tokens, state = list(request.prompt), functools.reduce(mixed, request.prompt, 0)
    while len(tokens) < request.length:
        tokens.append(state % VOCABULARY)
        state = mixed(state, tokens[-1])
        if tokens[-1] in request.stop_tokens:
            break
    return tokens


class HashRunner(PassRunner):
    """It reads every earlier token from the pages, and checks a sequence's state against them."""

    max_tokens, max_prompts, max_logits, shares_pages = 50, 3, 16, True

    def __init__(self, draw, has_states, runs_ahead):
        self.capacity, self.draw = Capacity(7, 8, 7 * PAGE), draw
        self.has_states, self.runs_ahead, self.cache, self.states = has_states, runs_ahead, {}, {}

    def run(self, pieces, earlier=None):
        chosen = []
        assert sum(len(piece.tokens) for piece in pieces) <= self.max_tokens
        for given in pieces:
            piece = given.settled(given.lookahead.behind.accepted(earlier)) if given.lookahead else given
            before = (self.cache[piece.pages[at // PAGE], at % PAGE] for at in range(piece.start))
            state = functools.reduce(mixed, before, 0)
            assert not (self.has_states and piece.start) or self.states[piece.slots[0]] == state
            for index, token in enumerate(piece.tokens):
                token, at = int(earlier[~token]) if token < 0 else token, piece.start + index
                if token == POISON:
                    raise LookupError
                self.cache[piece.pages[at // PAGE], at % PAGE], state = token, mixed(state, token)
                self.states[piece.slots[min(index, len(piece.slots) - 1)]] = state
                chosen += [state % VOCABULARY] * (index >= len(piece.tokens) - piece.logits)
        assert len(chosen) <= self.max_logits
        if sum(len(piece.tokens) for piece in pieces) > 30 and self.draw.random() < 0.02:
            raise MemoryError
        return torch.eye(VOCABULARY)[chosen]

    def logits_of(self, rows):
        raise NotImplementedError

    def copy_states(self, source, target):
        self.states[target] = self.states[source]


@pytest.mark.parametrize("seed", [*range(8), 14, 15, 30, 31])
def test_every_request_gets_its_own_tokens(seed, monkeypatch):
    monkeypatch.setattr("thinbit.llm.residents.Residents._has_room", lambda _, __, free: free >= 0)
    monkeypatch.setattr("thinbit.llm.scheduler.RECOVERY_STEPS", 9)
    draw = random.Random(seed)
    stems = [draw.choices(range(VOCABULARY), k=100) for _ in range(3)]
    requests = []
    for _ in range(30):
        prompt = draw.choice(stems)[: draw.choice([1, 32, 33, 64, 100])] + [draw.randrange(9)] * draw.randrange(3)
        prompt += [POISON] * (draw.random() < 0.1)
        requests.append(
            Request(prompt, draw.choice([0, 1, 2, 40, 90, 90, 90]), stop_tokens=frozenset([draw.randrange(200)]))
        )
    answers = {tuple(each.prompt): continued(Request(each.prompt, 90)) for each in requests}
    runner = HashRunner(draw, has_states=bool(seed & 1), runs_ahead=bool(seed & 2))
    oracle = Oracle(answers, ahead=bool(seed & 8)) if seed & 4 else None
    scheduler = Scheduler(runner, 6, contextlib.nullcontext, oracle)
    outputs, waiting, cancelled = {each: [] for each in requests}, list(requests), set()
    for _ in range(20_000):
        if not waiting and not scheduler.busy:
            break
        if waiting and draw.random() < 0.4:
            scheduler.add(waiting.pop())
        if draw.random() < 0.02 and (victim := draw.choice(requests)) not in waiting:
            cancelled.add(victim)
            scheduler.cancel(victim)
        for output in scheduler.step():
            assert output.request not in cancelled
            outputs[output.request].append(output)
    for request, own in outputs.items():
        tokens, expected = request.prompt + tokens_of(own), continued(request)
        if request in cancelled:
            assert tokens == expected[: len(tokens)]
        elif POISON in request.prompt:
            assert [type(output.error) for output in own] == [LookupError]
        else:
            assert own[-1].error is None and tokens == expected
            assert [bool(output.finish) for output in own] == [False] * (len(own) - 1) + [True]
    assert scheduler.residents.preemptions and any(own[0].cached_tokens for own in outputs.values() if own)
    scheduler.close()  # a step that is still queued holds the slots of its drafts
    assert scheduler.free_tokens == scheduler.cache_tokens and scheduler.residents.slots.free == 8
