"""Answers prompts with a language model, and times start-up, the first token and decoding apart."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import TextStreamer

from thinbit.errors import ThinbitError, refusing
from thinbit.io.adapter import open_with_adapter
from thinbit.io.data.chat import apply_template, has_template, in_parts
from thinbit.io.data.images import read_image
from thinbit.io.text_model import TextModel, open_processor
from thinbit.llm.generator import TRANSFORMERS, Generator, told_by_notes
from thinbit.llm.rows import OnStep
from thinbit.nn.plan import Plan
from thinbit.progress import bar

WARM_UP_STEPS = 3
"""A GPU loop compiles its prefill for the first token, and compiles and captures its decoding step for the second."""
WITH_PREFILL = "The speed includes the prefill, since no decoding step could be timed by itself."


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    tokens: list[int]
    prompt_tokens: int


@dataclass(frozen=True, kw_only=True)
class Generation:
    answers: list[Answer]
    startup_seconds: float
    """Loading the model, and on a GPU compiling kernels and capturing CUDA graphs."""
    first_token_seconds: float
    tokens_per_second: float
    """Of steady decoding, over all prompts."""
    loop: str
    slow_layers: list[str]
    """The reasons why layers have no fast kernel."""
    notes: tuple[str, ...]


def generate(
    model: str,
    prompts: Sequence[str],
    *,
    system: str | None = None,
    images: Sequence[Path] = (),
    base: str | None = None,
    raw: bool = False,
    stop_tokens: Sequence[int] = (),
    kv_cache: str = "float",
    device: str | None = None,
    dtype: str | None = None,
    stream: bool = False,
    **options: Any,
) -> Generation:
    """`model` may be an adapter, and `base` then replaces the model that it names.

    `stream` prints a single prompt's answer as it comes. `options` go to `Generator.generate`.
    """
    for prompt in prompts:
        _check_text("prompts", prompt)
    if system is not None:
        _check_text("system", system)
    if system and raw:
        raise ThinbitError("`system`: needs the chat template, which `raw` leaves out. Drop one of them.")
    if images and len(prompts) > 1:
        raise ThinbitError("`images`: go with one prompt. Run the command once for each.")
    pictures = [read_image(path) for path in images]
    start = time.perf_counter()
    opened = open_with_adapter(model, base, device, dtype)
    if not opened.causal:
        raise ThinbitError(
            f"{model}: is not a causal language model, so it cannot generate. Use thinbit.load from Python."
        )
    if pictures:
        inputs = _process(opened, prompts[0], pictures, system, raw=raw)
        ids = inputs.pop("input_ids").tolist()
        options |= inputs
    else:
        ids = [_tokenize(opened, prompt, system, raw=raw) for prompt in prompts]
    stop = _with_end_tokens(opened, stop_tokens)
    printer = TextStreamer(opened.tokenizer, skip_special_tokens=True) if stream and len(ids) == 1 else None
    step_times = []

    def on_step(tokens: Tensor) -> None:
        step_times.append(time.perf_counter())
        if printer:
            printer.put(tokens)

    with opened.running(), told_by_notes(), nullcontext() if len(ids) == 1 else bar("Generating"):
        generator = Generator(opened.model, opened.tokenizer, kv_cache=kv_cache)
        run = partial(generator.generate, ids, **options)
        # This loop may run prompts of unequal lengths one after another, and report all their steps at the end.
        steps_are_live = generator.loop != TRANSFORMERS or len({*map(len, ids)}) == 1
        if opened.model.device.type == "cuda" and steps_are_live:
            warm_up(run)
        ready = time.perf_counter()
        rows = run(stop_tokens=stop, streamer=OnStep(on_step))
    if printer:
        printer.end()

    answers = [_answer(opened, row, len(prompt)) for row, prompt in zip(rows, ids, strict=True)]
    # The clock starts at the second token if it can, since some loops capture a CUDA graph for it in every call.
    skipped = min(2, len(step_times) - 1) if steps_are_live else 0
    decoded = sum(len(answer.tokens[skipped:]) for answer in answers)
    return Generation(
        answers=answers,
        startup_seconds=ready - start,
        first_token_seconds=step_times[0] - ready,
        tokens_per_second=decoded / (step_times[-1] - [ready, *step_times][skipped]),
        loop=generator.loop,
        slow_layers=sorted({layer.reason for layer in Plan.of(opened.model) if layer.reason and layer.kernels}),
        notes=(*opened.notes, *generator.notes, *(() if skipped else (WITH_PREFILL,))),
    )


class _WarmedUp(Exception):
    pass


def warm_up(run: Callable[..., object]) -> None:
    """Starts the real request, and abandons it. A shorter one would get another KV cache and other CUDA graphs."""
    steps = []

    def on_step(tokens: Tensor) -> None:
        steps.append(tokens)
        if len(steps) == WARM_UP_STEPS:
            raise _WarmedUp

    with suppress(_WarmedUp):
        run(stop_tokens=(), streamer=OnStep(on_step))


def _check_text(name: str, text: str) -> None:
    if not text.strip():
        raise ThinbitError(f"`{name}`: is empty. Give some text.")
    if text != text.encode(errors="replace").decode():
        raise ThinbitError(f"`{name}`: is not text in this locale's encoding. Give it as UTF-8.")


def _tokenize(opened: TextModel, prompt: str, system: str | None, *, raw: bool) -> list[int]:
    tokenizer = opened.tokenizer
    template = partial(apply_template, tokenizer) if has_template(tokenizer) and not raw else None
    ids = (_templated(opened.name, template, prompt, system) or tokenizer(prompt))["input_ids"]
    if not ids:
        raise ThinbitError(f"{opened.name}: its tokenizer makes no tokens of this prompt. Give another, or pass `raw`.")
    return list(ids)


def _process(opened: TextModel, prompt: str, images: list[Image], system: str | None, *, raw: bool) -> dict[str, Any]:
    """The ids of a prompt with images, and what else the model's forward needs."""
    processor = open_processor(opened)
    if has_template(opened.tokenizer) and not has_template(processor):
        processor.chat_template = getattr(opened.tokenizer, "chat_template", None)

    def template(chat: list[dict[str, Any]], **options: Any) -> Any:
        return processor.apply_chat_template(in_parts(chat), tokenize=True, return_tensors="pt", **options)

    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    inputs = _templated(opened.name, template if has_template(processor) and not raw else None, parts, system)
    if inputs is None:
        token = getattr(processor, "image_token", "the image token")
        with refusing(f"{opened.name}: its processor fails", f"Without a template, put {token} into `prompts`."):
            inputs = processor(text=prompt, images=images, return_tensors="pt")
    # The one prompt has no padding, and some processors add labels for training.
    return {name: value for name, value in inputs.items() if name not in ("attention_mask", "labels")}


def _templated(name: str, template: Callable[..., Any] | None, content: object, system: str | None) -> Any:
    """The model's inputs for one message from the user. None without a template."""
    if template is None:
        if system:
            raise ThinbitError(f"`system`: {name} has no chat template. Put the text into `prompts`.")
        return None

    def inputs_with(system: str | None) -> Any:
        chat = [{"role": "system", "content": system}] if system else []
        advice = "Leave out `system`, or pass `raw` to go without." if system else "Pass `raw` to go without."
        with refusing(f"{name}: its chat template fails", advice):
            return template([*chat, {"role": "user", "content": content}], add_generation_prompt=True, return_dict=True)

    inputs = inputs_with(system)
    if system and torch.equal(*(torch.as_tensor(each["input_ids"]) for each in (inputs, inputs_with(f"Not {system}")))):
        raise ThinbitError(f"`system`: the chat template of {name} ignores it. Put the text into `prompts`.")
    return inputs


def _with_end_tokens(opened: TextModel, stop_tokens: Sequence[int]) -> list[int] | None:
    """Adds the model's own end tokens, which a Generator drops when it is given others."""
    if not stop_tokens:
        return None
    tokens, vocabulary = list(stop_tokens), opened.model.get_input_embeddings().num_embeddings
    if max(tokens) >= vocabulary:
        raise ThinbitError(f"`stop_tokens`: {max(tokens)} is out of range. Give an id from 0 to {vocabulary - 1}.")
    for own in (opened.model.generation_config.eos_token_id, opened.tokenizer.eos_token_id):
        tokens += [own] if isinstance(own, int) else own or []
    return tokens


def _answer(opened: TextModel, row: list[int], prompt_tokens: int) -> Answer:
    tokens = row[prompt_tokens:]
    text = opened.tokenizer.decode(tokens, skip_special_tokens=True)
    return Answer(text=text, tokens=tokens, prompt_tokens=prompt_tokens)
