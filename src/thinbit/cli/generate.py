"""`thinbit generate`."""

import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from transformers import TextStreamer

from thinbit.cli.output import Output
from thinbit.errors import ThinbitError, refusing
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.llm.rows import OnStep
from thinbit.nn.plan import Plan
from thinbit.progress import bar


@dataclass(frozen=True, kw_only=True)
class Settings:
    system: str | None
    raw: bool
    new_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    stop_tokens: list[int]
    kv_cache: str


def generate(
    name: str, prompts: list[str], settings: Settings, device: str | None, dtype: str | None, *, stream: bool
) -> Output:
    for flag, text in (*(("--prompt", prompt) for prompt in prompts), ("--system", settings.system)):
        if text is not None and not text.strip():
            raise ThinbitError(f"{flag}: is empty. Give some text.")
        if text is not None and text != text.encode(errors="replace").decode():
            raise ThinbitError(f"{flag}: is not text in this locale's encoding. Give it as UTF-8.")
    if settings.system and settings.raw:
        raise ThinbitError("--system: needs the chat template, which --raw leaves out. Drop one of them.")
    opened = open_model(name, device, dtype)
    if not opened.causal:
        raise ThinbitError(
            f"{name}: is not a causal language model, so it cannot generate. Use thinbit.load from Python."
        )
    ids, stop_tokens = [_ids(opened, prompt, settings) for prompt in prompts], _stop_tokens(opened, settings)
    single, printer = len(prompts) == 1, TextStreamer(opened.tokenizer, skip_special_tokens=True)

    start = time.perf_counter()
    with opened.running(), told_by_notes(), nullcontext() if single else bar("Generating"):
        generator = Generator(opened.model, opened.tokenizer, kv_cache=settings.kv_cache)
        rows = generator.generate(
            ids,
            settings.new_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            seed=settings.seed,
            stop_tokens=stop_tokens,
            streamer=OnStep(printer.put) if stream and single else None,
        )
    seconds = time.perf_counter() - start
    answers = [_answer(opened, row[len(own) :], len(own)) for row, own in zip(rows, ids, strict=True)]
    count = sum(len(answer["tokens"]) for answer in answers)
    slow = sorted({layer.reason for layer in Plan.of(opened.model) if layer.reason and layer.kernels})
    listed = [{"prompt": prompt} | answer for prompt, answer in zip(prompts, answers, strict=True)]
    if stream:
        if single:
            printer.end()
        else:
            print("\n\n".join(f"> {each['prompt']}\n{each['text']}" for each in listed), flush=True)
        summary = f"{count} tokens, {count / seconds:.1f} tokens/s, {generator.loop} loop"
        for line in (summary, *(f"slow: a layer {reason}" for reason in slow), *generator.notes):
            print(f"[{line}]", file=sys.stderr)
    data = {"tokens_per_second": count / seconds, "loop": generator.loop, "notes": [*slow, *generator.notes]}
    return Output([], (answers[0] if single else {"answers": listed}) | data)


def _ids(opened: TextModel, prompt: str, settings: Settings) -> list[int]:
    name, tokenizer = opened.name, opened.tokenizer

    def templated(*messages: dict[str, str]) -> Any:
        advice = "Leave out --system, or pass --raw to go without." if settings.system else "Pass --raw to go without."
        with refusing(f"{name}: its chat template fails", advice):
            chat = [*messages, {"role": "user", "content": prompt}]
            return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    if settings.system:
        if not tokenizer.chat_template:
            raise ThinbitError(f"--system: {name} has no chat template. Put the text into --prompt.")
        ids, other = (
            templated({"role": "system", "content": text}) for text in (settings.system, f"Not {settings.system}")
        )
        if ids == other:
            raise ThinbitError(f"--system: the chat template of {name} ignores it. Put the text into --prompt.")
    else:
        ids = templated() if tokenizer.chat_template and not settings.raw else tokenizer(prompt).input_ids
    if not ids:
        raise ThinbitError(f"{name}: its tokenizer makes no tokens of this prompt. Give another, or pass --raw.")
    return list(ids)


def _stop_tokens(opened: TextModel, settings: Settings) -> list[int] | None:
    """Those given to the Generator replace the model's own, so these hold both."""
    tokens, vocabulary = list(settings.stop_tokens), opened.model.get_input_embeddings().num_embeddings
    if not tokens:
        return None
    if max(tokens) >= vocabulary:
        raise ThinbitError(f"--stop-token: {max(tokens)} is out of range. Give an id from 0 to {vocabulary - 1}.")
    for own in (opened.model.generation_config.eos_token_id, opened.tokenizer.eos_token_id):
        tokens += [own] if isinstance(own, int) else own or []
    return tokens


def _answer(opened: TextModel, tokens: list[int], prompt_tokens: int) -> dict[str, Any]:
    text = opened.tokenizer.decode(tokens, skip_special_tokens=True)
    return {"text": text, "tokens": tokens, "prompt_tokens": prompt_tokens}
