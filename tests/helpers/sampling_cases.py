"""Judging a sampler against transformers' own logit warpers."""

import torch
import transformers as hf

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 1.7, "top_p": 0.8},
    {"temperature": 1.3, "top_k": 12, "top_p": 0.7},
    {"temperature": 1.0, "top_k": 10**6, "top_p": 1e-9},
    {"temperature": 1.5, "top_p": 0.95, "min_p": 0.2},
]


def transformers_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or len(logits))]
    warpers += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    return hf.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(0)


def assert_follows(tokens, probabilities):
    """No token that was cut, and every count within five standard deviations."""
    counts, expected = torch.bincount(tokens.long(), minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 3).all()
