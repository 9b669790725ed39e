"""Generating from one prompt. `tune` times this same loop, so what it reports is what `generate` gets."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StaticCache
from transformers.cache_utils import StaticLayer

from thinbit.errors import ThinbitError
from thinbit.llm import llama
from thinbit.llm.step import next_logits
from thinbit.measure.timing import capture_stream
from thinbit.nn.sites import is_linear

GRAPH, LLAMA, PLAIN = "CUDA graph", "Llama", "transformers"


@dataclass(frozen=True)
class Generated:
    tokens: list[int]
    loop: str
    """GRAPH on a GPU and LLAMA on a CPU, or PLAIN where the model allows neither."""


def context_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if isinstance(length, int) and length > 0 else None


@torch.inference_mode()
def generate(
    model: Any,
    prompt: Tensor,
    new_tokens: int,
    *,
    temperature: float = 0.0,
    stop: Collection[int] = (),
    on_token: Callable[[int], None] = lambda _: None,
) -> Generated:
    """Continues `prompt`, one row of ids. Temperature 0 is greedy; otherwise torch's global generator samples."""
    context = context_length(model)
    if context is not None and prompt.shape[1] + new_tokens > context:
        raise ThinbitError(
            f"the prompt's {prompt.shape[1]} tokens and {new_tokens} new ones exceed the model's context of {context}. "
            "Shorten the prompt, or lower --max-new-tokens."
        )
    prompt = prompt.to(model.device)
    if prompt.is_cuda:
        with torch.cuda.device(prompt.device):
            tokens = _graph_loop(model, prompt, new_tokens, temperature, stop, on_token)
        if tokens is not None:
            return Generated(tokens, GRAPH)
    elif llama.supports(model, prompt.shape[1] + new_tokens):
        return Generated(_llama_loop(model, prompt, new_tokens, temperature, stop, on_token), LLAMA)
    return Generated(plain_loop(model, prompt, new_tokens, temperature, stop, on_token)[0].tolist(), PLAIN)


def plain_loop(
    model: Any,
    prompts: Tensor,
    new_tokens: int,
    temperature: float,
    stop: Collection[int],
    on_token: Callable[[int], None],
) -> Tensor:
    """transformers' own loop, for prompts of one length. `on_token` follows the first."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    settings = GenerationConfig(max_new_tokens=new_tokens, eos_token_id=list(stop) or None, pad_token_id=0, **sampling)
    # The model's own settings would fill in what is unset here, with penalties and stop tokens.
    own, model.generation_config = model.generation_config, GenerationConfig()

    def report(ids: Tensor, *_: object, **__: object) -> Tensor:
        on_token(int(ids[0, -1]))
        return ids.new_zeros(len(ids), dtype=torch.bool)

    try:
        mask = torch.ones_like(prompts)
        ids: Tensor = model.generate(
            prompts, generation_config=settings, attention_mask=mask, stopping_criteria=[report]
        )
    finally:
        model.generation_config = own
    return ids[:, prompts.shape[1] :]


def _pick(logits: Tensor, temperature: float) -> Tensor:
    if not temperature:
        return logits.argmax(-1, keepdim=True)
    return torch.multinomial((logits.float() / temperature).softmax(-1), 1)


def _llama_loop(
    model: Any,
    prompt: Tensor,
    new_tokens: int,
    temperature: float,
    stop: Collection[int],
    on_token: Callable[[int], None],
) -> list[int]:
    step = llama.Stepper(model, prompt, prompt.shape[1] + new_tokens)
    token, tokens = _pick(step.logits, temperature), []
    while True:
        tokens.append(int(token))
        on_token(tokens[-1])
        if len(tokens) == new_tokens or tokens[-1] in stop:
            return tokens
        token = _pick(step(token), temperature)


def _graph_loop(
    model: Any,
    prompt: Tensor,
    new_tokens: int,
    temperature: float,
    stop: Collection[int],
    on_token: Callable[[int], None],
) -> list[int] | None:
    """Replays one captured step, so that the GPU does not wait for Python. None if the model cannot be captured."""
    # A replay would skip hooks, and anything else that Python decides during a step.
    hooked = any(module._forward_hooks for module in model.modules() if is_linear(module))
    if hooked or not getattr(model, "_can_compile_fullgraph", False) or not model._supports_logits_to_keep():
        return None
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + new_tokens + 1)
    if any(type(layer) is not StaticLayer for layer in cache.layers):
        return None

    step, pick = partial(next_logits, model, cache=cache), partial(_pick, temperature=temperature)
    stream, graph = capture_stream(prompt.device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = pick(step(prompt))
        try:
            with _waiting_refused():
                logits = step(first)  # also compiles the one-row kernels, which cannot happen during capture
        except RuntimeError:
            return None
        current = pick(logits)
        graph.capture_begin()
        try:
            logits = step(current)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    tokens: list[int] = []
    while len(tokens) < new_tokens and not (tokens and tokens[-1] in stop):
        if len(tokens) >= 2:
            graph.replay()
            current.copy_(pick(logits))
        tokens.append(int(current if tokens else first))
        on_token(tokens[-1])
    return tokens


@contextlib.contextmanager
def _waiting_refused() -> Iterator[None]:
    """Raises where the host would wait for the GPU. Finding that out by a failed capture breaks torch's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
