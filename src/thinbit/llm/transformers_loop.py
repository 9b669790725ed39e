"""Decoding through transformers, for the models that thinbit's own loops do not cover."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StaticCache
from transformers.cache_utils import StaticLayer

from thinbit.llm.graphs import run_and_capture, waiting_refused
from thinbit.llm.request import Request
from thinbit.llm.sampling import picker


def run(model: Any, request: Request) -> None:
    """transformers' own `generate`, with thinbit's choice of each token."""
    width, device = max(map(len, request.prompts)), model.device
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in request.prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in request.prompts], device=device)
    pick, picked = picker(request.sampling, device), []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        picked.append(pick(logits))
        return torch.zeros_like(logits).scatter_(1, picked[-1].clamp(min=0)[:, None], 1.0)

    def is_done(*_: object, **__: object) -> Tensor:
        return ids.new_full((len(ids),), not request.emit(picked.pop().tolist()), dtype=torch.bool)

    # The model's own settings would fill in what is unset here, with penalties and stop tokens.
    owner = next(module for module in model.modules() if "generation_config" in vars(module))
    own, owner.generation_config = owner.generation_config, GenerationConfig()
    try:
        model.generate(
            input_ids=ids,
            attention_mask=mask,
            generation_config=GenerationConfig(max_new_tokens=request.new_tokens, pad_token_id=0),
            logits_processor=[choose],
            stopping_criteria=[is_done],
        )
    finally:
        owner.generation_config = own


def replay(model: Any, request: Request) -> bool:
    """For one prompt on a GPU, the model's forward in a CUDA graph. False, with nothing emitted, if it cannot be."""
    if model.device.type != "cuda" or len(request.prompts) > 1 or not _can_capture(model):
        return False
    cache = StaticCache(config=model.config, max_cache_len=request.length + 2)
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        return False
    # transformers has renamed the argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    pick = picker(request.sampling, model.device)

    def forward(ids: Tensor) -> Tensor:
        result: Tensor = model(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}).logits[:, -1]
        return result

    def step() -> None:
        with waiting_refused():
            logits.copy_(forward(current))

    logits = forward(torch.tensor(request.prompts, device=model.device)).clone()
    token = pick(logits)
    current = token.clamp(min=0)[None]
    if request.new_tokens == 1:
        request.emit(token.tolist())
        return True
    try:
        graph = run_and_capture(step, model.device)
    except RuntimeError:
        return False
    if request.emit(token.tolist()):
        while request.emit((token := pick(logits)).tolist()):
            current.copy_(token.clamp(min=0))
            graph.replay()
    return True


def _can_capture(model: Any) -> bool:
    """A replay would skip hooks, and anything else that Python decides during a step."""
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    if any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) for module in model.modules()
    ):
        return False
    own_class = type(model).__module__.startswith("transformers.")
    return own_class and not model.training and model._can_compile_fullgraph and bool(model._supports_logits_to_keep())
