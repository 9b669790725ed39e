"""Driving a scheduler, and judging what it gives by transformers' logits."""

import itertools
import random

import torch
from families import own_logits


def poisoned(scheduler):
    """NaN everywhere, as uninitialized memory may be."""
    cache = scheduler.runner.cache
    with torch.inference_mode():
        for tensor in itertools.chain(*cache.attention.values(), *cache.delta.values()):
            if tensor is not None:
                tensor.view(torch.uint8).fill_(255)
    return scheduler


def drive(scheduler, requests, every=0):
    """Each request's outputs. One joins after `every` steps."""
    outputs, waiting = {request: [] for request in requests}, list(requests)
    for step in range(100_000):
        while waiting and (not every or step >= every * (len(requests) - len(waiting))):
            scheduler.add(waiting.pop(0))
        if not waiting and not scheduler.busy:
            return list(outputs.values())
        for output in scheduler.step():
            outputs[output.request].append(output)
    raise AssertionError("the scheduler does not end")


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def logprob_errors(model, outputs):
    """Of every new token and the likeliest beside it."""
    assert outputs[-1].finish == "length", outputs[-1].error
    request, new = outputs[0].request, tokens_of(outputs)
    assert len(new) == request.max_new_tokens
    expected = own_logits(model, request.prompt + new[:-1], len(new)).log_softmax(-1).tolist()
    given = [each for output in outputs for each in output.logprobs]
    pairs = zip(given, expected, strict=True)
    return torch.tensor([value - row[i] for each, row in pairs for i, value in (each[:2], *each.top.items())])


class Oracle:
    """A drafter that knows the answers, and spoils some of its drafts."""

    needs_hidden, page_bytes, graphed_counts = False, 0, ()

    def __init__(self, answers, most=6, ahead=False):
        self.guesses_ahead = ahead
        self.answers, self.most, self.random, self.accepted, self.drafted = answers, most, random.Random(0), 0, 0

    def wants_to_draft(self, _):
        return self.random.random() < 0.7

    def propose(self, decoding):
        known = [self.answers[tuple(each.request.prompt)][each.known :] for each in decoding]
        counts = [len(each.unverified) + self.random.randint(0, self.most) for each in decoding]
        drafts = [tokens[:count] for tokens, count in zip(known, counts, strict=True)]
        return [[token if self.random.random() < 0.8 else 7 for token in own] for own in drafts]

    def observe(self, _, drafts, accepted, __):
        self.drafted, self.accepted = self.drafted + sum(map(len, drafts)), self.accepted + sum(accepted)

    def attach(self, _):
        pass

    release = attach
