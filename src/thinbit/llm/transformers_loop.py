"""Decoding in transformers' own `generate`, which is the last resort."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.transformers import own_settings
from thinbit.llm.sampling import NOT_FINITE, Request, sampler
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import check_rope, peft_configs, rope_limit

PLAIN = {"do_sample": False, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "use_cache": True}
"""The settings that transformers does not take None for."""
ROW_STEP = 0x9E3779B9
"""Between the seeds of rows that run apart."""
MOST_ROWS, GROUP_ROWS, GROUP_TOKENS = 256, 64, 1 << 14
"""A larger batch runs in groups, whose memory is bounded."""
UNMASKED_STATE = ("recurrent_gemma",)
"""Model types whose convolution ignores the attention mask, and keeps its state in the module."""


def run(model: Any, request: Request) -> None:
    """transformers' own `generate`, with thinbit's choice of each token."""
    inner = next((module for module in model.modules() if "generation_config" in vars(module)), model)
    together = len({*map(len, request.prompts)}) == 1 or (_takes_padding(inner, request) and not _prepends(model))
    if together and len(request.prompts) <= MOST_ROWS:
        _run_padded(model, request)
        return
    rows: dict[int, list[int]] = {}
    for group in _groups(request, GROUP_ROWS if together else 1):
        rows |= _run_group(model, request, group)
    for step in itertools.zip_longest(*map(rows.__getitem__, range(len(rows))), fillvalue=0):
        request.emit(list(step))


def _groups(request: Request, most: int) -> Iterator[list[int]]:
    """Rows of similar lengths, with the longest first."""
    order = sorted(range(len(request.prompts)), key=lambda row: len(request.prompts[row]))
    while order:
        count = GROUP_TOKENS // (len(request.prompts[order[-1]]) + request.new_tokens)
        yield [order.pop() for _ in range(max(1, min(count, most, len(order))))]


def _takes_padding(model: Any, request: Request) -> bool:
    """Not if padding would move its positions or enter its state, or the longest row would set the others' RoPE."""
    try:
        check_rope(model.config.get_text_config(), request.lengths)
    except UnsupportedError:
        return False
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return takes_positions and model.config.model_type not in UNMASKED_STATE


def _prepends(model: Any) -> bool:
    """peft's virtual tokens come first, so padding would lie between them and the prompt."""
    return any(config.is_prompt_learning for config in peft_configs(model))


@torch.no_grad()
def forget_last_sequence(model: Any, length: int) -> None:
    """Before a prompt of this length. A pass over one token, without a cache, resets what the modules have kept.

    Dynamic RoPE keeps the angles of the longest sequence so far, and a convolution takes a lone token for a step.
    """
    limit = rope_limit(model.config.get_text_config())
    if (limit and length >= limit) or (length == 1 and model.config.model_type in UNMASKED_STATE):
        model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=False)


def _run_group(model: Any, request: Request, group: list[int]) -> dict[int, list[int]]:
    tokens: dict[int, list[int]] = {row: [] for row in group}
    going = set(group)

    def emit(step: list[int]) -> bool:
        for row, token in zip(group, step, strict=True):
            tokens[row].append(token)
            if token in request.stop or token == NOT_FINITE:
                going.discard(row)
        return bool(going)

    sampling = replace(request.sampling, seed=(request.sampling.seed + group[0] * ROW_STEP) % 2**64)
    _run_padded(model, replace(request, prompts=[request.prompts[row] for row in group], sampling=sampling, emit=emit))
    return tokens


def left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and their attention mask."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)


def _run_padded(model: Any, request: Request) -> None:
    ids, mask = left_padded(request.prompts, model.device)
    forget_last_sequence(model, ids.shape[1])
    sample, sampled = sampler(request.sampling, model.device), []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        sampled.append(sample(logits))
        return torch.zeros_like(logits).scatter_(1, sampled[-1].clamp(min=0)[:, None], 1.0)

    def is_done(*_: object, **__: object) -> Tensor:
        return ids.new_full((len(ids),), not request.emit(sampled.pop().tolist()), dtype=torch.bool)

    # The model's own penalties and stop tokens are unset for this call alone.
    settings = dict.fromkeys(own_settings(model)) | PLAIN
    settings |= {"max_new_tokens": request.new_tokens, "pad_token_id": 0, "attention_mask": mask}
    model.generate(input_ids=ids, logits_processor=[choose], stopping_criteria=[is_done], **settings, **request.inputs)
