"""Decoding through transformers, for the models that thinbit's own loop does not cover."""

import contextlib
import inspect
import itertools
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import StaticCache
from transformers.cache_utils import StaticLayer

from thinbit.compat.transformers import has_static_step, own_settings
from thinbit.errors import is_out_of_memory
from thinbit.llm.sampling import NOT_FINITE, Request, sampler
from thinbit.measure.graphs import run_and_capture, waiting_refused
from thinbit.nn.patch import alteration

PLAIN = {"do_sample": False, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "use_cache": True}
"""The settings that transformers does not take None for."""
ROW_STEP = 0x9E3779B9
"""Between the seeds of rows that run alone."""
_CAPTURES: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()
"""Whether a model's step can be captured. Finding out affects other threads, so it is done once."""


def run(model: Any, request: Request) -> None:
    """transformers' own `generate`, with thinbit's choice of each token."""
    inner = next((module for module in model.modules() if "generation_config" in vars(module)), model)
    if len({*map(len, request.prompts)}) == 1 or "position_ids" in inspect.signature(inner.forward).parameters:
        _run_padded(model, request)
        return
    # Padding would move this model's positions, or enter its state.
    rows = [_run_alone(model, request, row) for row in range(len(request.prompts))]
    for step in itertools.zip_longest(*rows, fillvalue=0):
        request.emit(list(step))


def _run_alone(model: Any, request: Request, row: int) -> list[int]:
    tokens: list[int] = []

    def emit(step: list[int]) -> bool:
        tokens.extend(step)
        return step[0] not in request.stop and step[0] != NOT_FINITE

    sampling = replace(request.sampling, seed=(request.sampling.seed + row * ROW_STEP) % 2**64)
    _run_padded(model, replace(request, prompts=[request.prompts[row]], sampling=sampling, emit=emit))
    return tokens


def _run_padded(model: Any, request: Request) -> None:
    width, device = max(map(len, request.prompts)), model.device
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in request.prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in request.prompts], device=device)
    sample, sampled = sampler(request.sampling, device), []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        sampled.append(sample(logits))
        return torch.zeros_like(logits).scatter_(1, sampled[-1].clamp(min=0)[:, None], 1.0)

    def is_done(*_: object, **__: object) -> Tensor:
        return ids.new_full((len(ids),), not request.emit(sampled.pop().tolist()), dtype=torch.bool)

    # The model's own penalties and stop tokens are unset for this call alone.
    settings = dict.fromkeys(own_settings(model)) | PLAIN
    settings |= {"max_new_tokens": request.new_tokens, "pad_token_id": 0, "attention_mask": mask}
    model.generate(input_ids=ids, logits_processor=[choose], stopping_criteria=[is_done], **settings)


def replay(model: Any, request: Request) -> bool:
    """For one prompt on a GPU, the model's forward in a CUDA graph. False, with nothing emitted, if it cannot be."""
    if model.device.type != "cuda" or len(request.prompts) > 1 or not can_capture(model):
        return False
    cache = StaticCache(config=model.config, max_cache_len=request.length + 2)
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        return False
    # transformers has renamed the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    sample = sampler(request.sampling, model.device)

    def forward(ids: Tensor) -> Tensor:
        result: Tensor = model(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}).logits[:, -1]
        return result

    def step() -> None:
        with contextlib.nullcontext() if model in _CAPTURES else waiting_refused():
            logits.copy_(forward(current))
        _CAPTURES[model] = True

    logits = forward(torch.tensor(request.prompts, device=model.device)).clone()
    token = sample(logits)
    current = token.clamp(min=0)[None]
    if request.new_tokens == 1:
        request.emit(token.tolist())
        return True
    try:
        graph = run_and_capture(step, model.device)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        _CAPTURES[model] = False
        return False
    if request.emit(token.tolist()):
        while request.emit((token := sample(logits)).tolist()):
            current.copy_(token.clamp(min=0))
            graph.replay()
    return True


def can_capture(model: Any) -> bool:
    """A replay would skip hooks, and anything else that Python decides during a step."""
    if not _CAPTURES.get(model, True) or model.training or not type(model).__module__.startswith("transformers."):
        return False
    return has_static_step(model) and not any(alteration(module, backward=False) for module in model.modules())
