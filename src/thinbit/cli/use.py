"""`thinbit eval` and `thinbit generate`: the commands that run a model."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from thinbit.cli.output import Output
from thinbit.errors import ThinbitError
from thinbit.io.text import read_documents
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm import corpus, decode
from thinbit.llm.score import score
from thinbit.nn.plan import Plan
from thinbit.report import tables

WINDOW = 512
WRITTEN_LENGTH = 128
TOKENS_PER_TEXT = 32


def evaluate(
    name: str, reference_name: str | None, text: Path | None, tokens: int, device: str | None, dtype: str | None
) -> Output:
    documents = read_documents(text) if text else None
    opened = open_model(name, device, dtype)
    model, tokenizer = opened.model, opened.tokenizer
    reference = _reference(opened, reference_name, device, dtype)
    if not opened.causal:
        batches = corpus.encoder_batches(
            model, tokenizer, documents or corpus.sample_texts(), tokens // TOKENS_PER_TEXT
        )
        source = "the built-in sample"
    else:
        length = min(tokens, WINDOW if documents else WRITTEN_LENGTH, decode.context_length(model) or WINDOW)
        if documents:
            rows = corpus.windows(model, tokenizer, documents, tokens // length, length)
        else:  # `tune` writes with seed 0
            rows = corpus.self_written((reference or opened).model, tokenizer, tokens // length, length, seed=1)
        batches = corpus.causal_batches(model, rows, WINDOW // length)
        source = "text that the model wrote; --text gives a perplexity that others can compare"
    values = score(model, reference.model if reference else None, batches, causal=opened.causal)
    against = f" against {reference.name}" if reference else ""
    lines = [f"{name}{against}, on {text or source}", *tables.scores(values)]
    names = {"model": name, "reference": reference.name if reference else None, "text": str(text) if text else None}
    return Output(lines, names | values)


def generate(
    name: str,
    prompt: str,
    new_tokens: int,
    temperature: float,
    seed: int,
    device: str | None,
    dtype: str | None,
    *,
    raw: bool,
    stream: bool,
) -> Output:
    if not prompt.strip():
        raise ThinbitError("--prompt: is empty. Give some text.")
    opened = open_model(name, device, dtype)
    if not opened.causal:
        raise ThinbitError(f"{name}: is an encoder, so it cannot generate. Use thinbit.load from Python.")
    model, tokenizer = opened.model, opened.tokenizer
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(prompt).input_ids
    streamer = TextStreamer(tokenizer, skip_special_tokens=True)

    torch.manual_seed(seed)
    start = time.perf_counter()
    generated = decode.generate(
        model,
        torch.tensor([ids]),
        new_tokens,
        temperature=temperature,
        stop=_stop_tokens(model, tokenizer),
        on_token=lambda token: streamer.put(torch.tensor([token])) if stream else None,
    )
    speed = len(generated.tokens) / (time.perf_counter() - start)
    notes = sorted({layer.reason for layer in Plan.of(model) if layer.reason and layer.kernels})
    if stream:
        streamer.end()
        print(f"[{len(generated.tokens)} tokens, {speed:.1f} tokens/s, {generated.loop} loop]", file=sys.stderr)
        for note in notes:
            print(f"[slow: a layer {note}]", file=sys.stderr)
    text = tokenizer.decode(generated.tokens, skip_special_tokens=True)
    data = {"text": text, "tokens": generated.tokens, "prompt_tokens": len(ids), "tokens_per_second": speed}
    return Output([], data | {"loop": generated.loop, "notes": notes})


def _reference(opened: TextModel, name: str | None, device: str | None, dtype: str | None) -> TextModel | None:
    name = name or opened.source
    if name is None:
        if not opened.causal:
            raise ThinbitError(f"{opened.name}: an encoder has no perplexity. Give --reference MODEL to compare with.")
        return None
    try:
        reference = open_model(name, device, dtype)
    except ThinbitError as error:
        raise ThinbitError(f"the reference {error} --reference names another.") from error
    same_ids = reference.tokenizer.get_vocab() == opened.tokenizer.get_vocab()
    if type(reference.model) is not type(opened.model) or not same_ids:
        raise ThinbitError(
            f"--reference: {name} has another architecture or vocabulary. Give the model's own original."
        )
    return reference


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {
        token for token in (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id) if token is not None
    }
