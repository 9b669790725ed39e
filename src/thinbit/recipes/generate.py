"""Answers prompts with a language model, and times start-up, the first token and decoding apart."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from thinbit.errors import ThinbitError, first_line, located, refusing
from thinbit.files import as_path, read_json
from thinbit.io.adapter import open_with_adapter
from thinbit.io.data.chat import apply_template, has_template, in_parts
from thinbit.io.data.images import read_image
from thinbit.io.data.prompts import Prompt, read_prompt_file
from thinbit.io.text_model import TextModel, open_processor
from thinbit.llm.arguments import special_stops
from thinbit.llm.generator import TRANSFORMERS, Generator, told_by_notes
from thinbit.llm.prompts import chat_ids, check_template_arguments
from thinbit.llm.rows import OnStep
from thinbit.llm.scheduling import Sizes
from thinbit.llm.text import Detokenizer, TextStream, checked_stop
from thinbit.nn.plan import Plan
from thinbit.progress import bar
from thinbit.recipes.drafting import open_draft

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
    prompts: list[str]
    """Of a chat, the last message."""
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


class Timed(NamedTuple):
    """Each prompt's new tokens. The times are of `time.perf_counter`."""

    rows: list[list[int]]
    ready: float
    first_token: float
    tokens_per_second: float
    notes: tuple[str, ...]


def open_generator(
    model: str,
    base: str | None = None,
    draft: str | None = None,
    kv_cache: str = "float",
    device: str | None = None,
    dtype: str | None = None,
) -> tuple[TextModel, Generator]:
    """`model` may be an adapter, and `base` then replaces the model that it names."""
    opened = _causal(open_with_adapter(model, base, device, dtype), model)
    drafter = open_draft(draft, opened, device, dtype)
    with told_by_notes():
        return opened, Generator(opened.model, opened.tokenizer, kv_cache=kv_cache, draft=drafter)


def generate(
    model: str,
    prompts: Sequence[str] = (),
    *,
    prompt_file: Path | None = None,
    fields: Sequence[str] = (),
    system: str | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    images: Sequence[Path] = (),
    base: str | None = None,
    draft: str | None = None,
    raw: bool = False,
    stop: Sequence[str] = (),
    stop_tokens: Sequence[int] = (),
    json_schema: Path | None = None,
    kv_cache: str = "float",
    device: str | None = None,
    dtype: str | None = None,
    stream: bool = False,
    **options: Any,
) -> Generation:
    """`stream` prints the answer to a single one of `prompts` as it comes. `options` go to `Generator.generate`."""
    asked, notes = _read_prompts(prompts, prompt_file, fields)
    stop, arguments = checked_stop(stop), template_arguments or {}
    if system is not None:
        check_text("system", system)
    if raw and (system or arguments):
        name = "system" if system else "template_arguments"
        raise ThinbitError(f"`{name}`: needs the chat template, which `raw` leaves out. Drop one of them.")
    if images and (len(asked) > 1 or prompt_file):
        raise ThinbitError("`images`: go with one prompt. Run the command once for each.")
    if json_schema is not None:
        options["json_schema"] = read_json(as_path(json_schema))
    pictures = [read_image(path) for path in images]

    start = time.perf_counter()
    opened, generator = open_generator(model, base, draft, kv_cache, device, dtype)
    if arguments and not has_template(opened.tokenizer):
        raise ThinbitError(f"`template_arguments`: {opened.name} has no chat template. Leave it out.")
    if pictures:
        inputs = _process(opened, asked[0].text, pictures, system, arguments, raw=raw)
        ids = inputs.pop("input_ids").tolist()
        options |= inputs
    else:
        check_template_arguments(opened.tokenizer, arguments)
        check_system(opened, system)
        ids = [_tokenize(opened, prompt, system, arguments, raw=raw) for prompt in asked]
    options["stop_tokens"] = _with_end_tokens(opened, [*stop_tokens, *special_stops(opened.tokenizer, stop)])
    detokenizer = Detokenizer(opened.tokenizer)
    with opened.running(), told_by_notes():
        if prompt_file:
            places = [prompt.place for prompt in asked]
            timed = _run_queue(generator, opened.model.device, ids, places, detokenizer, stop, options)
        else:
            printer = detokenizer.stream(stop) if stream and len(ids) == 1 else None
            timed = _run_batch(opened, generator, ids, printer, options | ({"stop": stop} if stop else {}))
    return Generation(
        prompts=[prompt.text for prompt in asked],
        answers=[
            Answer(text=detokenizer.text(row, stop), tokens=row, prompt_tokens=len(prompt))
            for row, prompt in zip(timed.rows, ids, strict=True)
        ],
        startup_seconds=timed.ready - start,
        first_token_seconds=timed.first_token - timed.ready,
        tokens_per_second=timed.tokens_per_second,
        loop=generator.loop,
        slow_layers=slow_layers(opened),
        notes=tuple(dict.fromkeys((*notes, *opened.notes, *generator.notes, *timed.notes))),
    )


def slow_layers(opened: TextModel) -> list[str]:
    return sorted({layer.reason for layer in Plan.of(opened.model) if layer.reason and layer.kernels})


def _run_batch(
    opened: TextModel, generator: Generator, ids: list[list[int]], printer: TextStream | None, options: dict[str, Any]
) -> Timed:
    step_times = []

    def on_step(tokens: Tensor) -> None:
        step_times.append(time.perf_counter())
        if printer:
            print(printer.add(tokens.tolist()), end="", flush=True)

    with nullcontext() if len(ids) == 1 else bar("Generating"):
        run = partial(generator.generate, ids, **options)
        # This loop may run prompts of unequal lengths one after another, and report all their steps at the end.
        steps_are_live = generator.loop != TRANSFORMERS or len({*map(len, ids)}) == 1
        if opened.model.device.type == "cuda" and steps_are_live:
            warm_up(run if "json_schema" not in options else lambda stop_tokens, **rest: run(**rest))
        ready = time.perf_counter()
        rows = [row[len(prompt) :] for row, prompt in zip(run(streamer=OnStep(on_step)), ids, strict=True)]
    if printer:
        print(printer.finish(), flush=True)
    # The clock starts at the second token if it can, since some loops capture a CUDA graph for it in every call.
    skipped = min(2, len(step_times) - 1) if steps_are_live else 0
    speed = sum(len(row[skipped:]) for row in rows) / (step_times[-1] - [ready, *step_times][skipped])
    return Timed(rows, ready, step_times[0], speed, () if skipped else (WITH_PREFILL,))


def _run_queue(
    generator: Generator,
    device: torch.device,
    ids: list[list[int]],
    places: list[str],
    detokenizer: Detokenizer,
    stop: Sequence[str],
    options: dict[str, Any],
) -> Timed:
    """Every prompt is checked before any runs, and a refusal names its place in the file."""
    generator.request(ids[0][:1], **options | {"max_new_tokens": 0})  # a fault of the options is no prompt's
    rows: list[list[int]] = [[] for _ in ids]
    streams = [detokenizer.stream(stop) for _ in ids if stop]
    requests = []
    for row, (prompt, place) in enumerate(zip(ids, places, strict=True)):
        with located(place):
            requests.append(replace(generator.request(prompt, **options), row=row))
    sizes = Sizes.of(requests, device)
    scheduler = generator.scheduler(max_running=sizes.running, cache_tokens=sizes.tokens)
    with closing(scheduler), bar("Generating", len(ids)) as advance:
        for request, place in zip(requests, places, strict=True):
            with located(place):
                scheduler.add(request)
        scheduler.warm_up()
        ready, first_token = time.perf_counter(), 0.0
        while scheduler.busy:
            for output in scheduler.step():
                row, first_token = output.request.row, first_token or time.perf_counter()
                if output.error is not None:
                    with located(places[row]):
                        raise output.error
                rows[row] += output.tokens
                if stop:
                    streams[row].add(output.tokens)
                    del rows[row][streams[row].tokens :]
                if output.finish or (stop and streams[row].stopped):
                    scheduler.cancel(output.request)
                    advance()
    speed = sum(map(len, rows)) / (time.perf_counter() - ready)
    return Timed(rows, ready, first_token, speed, (*scheduler.notes, WITH_PREFILL))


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


def check_text(name: str, text: str) -> None:
    if not text.strip():
        raise ThinbitError(f"`{name}`: is empty. Give some text.")
    if text != text.encode(errors="replace").decode():
        raise ThinbitError(f"`{name}`: is not text in this locale's encoding. Give it as UTF-8.")


def check_system(opened: TextModel, system: str | None) -> None:
    """Refuses a system message that would not reach the model."""
    if system:
        template = partial(apply_template, opened.tokenizer) if has_template(opened.tokenizer) else None
        _templated(opened.name, template, "Hi", system)


def _causal(opened: TextModel, name: str) -> TextModel:
    if not opened.causal:
        raise ThinbitError(
            f"{name}: is not a causal language model, so it cannot generate. Use thinbit.load from Python."
        )
    return opened


def _read_prompts(texts: Sequence[str], file: Path | None, fields: Sequence[str]) -> tuple[list[Prompt], list[str]]:
    """And any notes on them."""
    if bool(texts) == bool(file):
        raise ThinbitError("give the text either as `prompts` or as `prompt_file`.")
    if file:
        return read_prompt_file(as_path(file), fields)
    if fields:
        raise ThinbitError("`fields`: names the fields of a file. Give `prompt_file`, or leave it out.")
    for text in texts:
        check_text("prompts", text)
    return list(map(Prompt.of, texts)), []


def _tokenize(
    opened: TextModel, prompt: Prompt, system: str | None, arguments: Mapping[str, Any], *, raw: bool
) -> list[int]:
    """A prompt's own system message replaces `system`."""
    chat = [{"role": turn.role, "content": turn.content} for turn in prompt.turns]
    if system and chat[0]["role"] != "system":
        chat.insert(0, {"role": "system", "content": system})
    with located(prompt.place) if prompt.place else nullcontext():
        if has_template(opened.tokenizer) and not raw:
            try:
                ids = chat_ids(opened.tokenizer, chat, arguments)
            except ThinbitError as error:
                if error.__cause__ is None:
                    raise
                fault = f"{opened.name}: its chat template fails ({first_line(error.__cause__)})"
                raise ThinbitError(f"{fault}. Pass `raw` to go without.") from error
        elif len(chat) > 1:
            raise ThinbitError("has several messages, which need a chat template. Give one text.")
        else:
            ids = list(opened.tokenizer(prompt.text)["input_ids"])
        if not ids:
            advice = "Give another, or pass `raw`."
            raise ThinbitError(f"{opened.name}: its tokenizer makes no tokens of this prompt. {advice}")
    return ids


def _process(
    opened: TextModel, prompt: str, images: list[Image], system: str | None, arguments: Mapping[str, Any], *, raw: bool
) -> dict[str, Any]:
    """The ids of a prompt with images, and what else the model's forward needs."""
    processor = open_processor(opened)
    if has_template(opened.tokenizer) and not has_template(processor):
        processor.chat_template = getattr(opened.tokenizer, "chat_template", None)
    check_template_arguments(processor, arguments)

    def template(chat: list[dict[str, Any]], **options: Any) -> Any:
        return processor.apply_chat_template(
            in_parts(chat), tokenize=True, return_tensors="pt", **options | dict(arguments)
        )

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
