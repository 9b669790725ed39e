"""`thinbit eval`."""

from pathlib import Path
from typing import Any

from thinbit.cli.output import Output
from thinbit.errors import ThinbitError
from thinbit.io.data import read_documents
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm import corpus
from thinbit.llm.prompts import context_length
from thinbit.llm.score import score
from thinbit.nn.record import dtype_name
from thinbit.report import tables

WINDOW = 512
WRITTEN_LENGTH = 128
TOKENS_PER_TEXT = 32


def evaluate(
    name: str, reference_name: str | None, text: Path | None, tokens: int, device: str | None, dtype: str | None
) -> Output:
    documents = read_documents(text) if text else None
    opened, notes = open_model(name, device, dtype), []
    try:
        reference = _reference(opened, reference_name or opened.source, device)
    except ThinbitError as error:
        if reference_name or not opened.causal:
            raise
        reference, notes = None, [f"No KL or top-1 agreement: {error}"]
    with opened.running():
        batches, source = _batches(opened, reference or opened, documents, tokens)
        values = score(opened.model, reference.model if reference else None, batches, causal=opened.causal)
    against, precision = f" against {reference.name}" if reference else "", dtype_name(opened.model.dtype)
    lines = [f"{name}{against}, in {precision}, on {text or source}", *tables.scores(values), *notes]
    names = {"model": name, "reference": reference.name if reference else None, "text": str(text) if text else None}
    return Output(lines, names | {"dtype": precision, "notes": notes} | values)


def _batches(
    opened: TextModel, reference: TextModel, documents: list[str] | None, tokens: int
) -> tuple[list[dict[str, Any]], str]:
    """The batches, and where their text comes from if there are no `documents`."""
    model, tokenizer = opened.model, opened.tokenizer
    if not opened.causal:
        texts = documents or corpus.sample_texts()
        return corpus.encoder_batches(model, tokenizer, texts, tokens // TOKENS_PER_TEXT), "the built-in sample"
    contexts = (context_length(each) or WINDOW for each in (model, reference.model))
    length = min(tokens, WINDOW if documents else WRITTEN_LENGTH, *contexts)
    if documents:
        rows = corpus.windows(model, tokenizer, documents, round(tokens / length), length)
    else:  # `tune` writes with seed 0
        rows = corpus.self_written(reference.model, tokenizer, round(tokens / length), length, seed=1)
    source = "text that the model wrote; --text gives a perplexity that others can compare"
    return corpus.causal_batches(model, rows, WINDOW // length), source


def _reference(opened: TextModel, name: str | None, device: str | None) -> TextModel | None:
    """In the model's own dtype, so that only quantization tells them apart."""
    if name is None:
        if not opened.causal:
            raise ThinbitError(f"{opened.name}: an encoder has no perplexity. Give --reference MODEL to compare with.")
        return None
    try:
        reference = open_model(name, device, dtype_name(opened.model.dtype))
    except ThinbitError as error:
        raise ThinbitError(f"the reference {error} --reference names another.") from error
    same_ids = reference.tokenizer.get_vocab() == opened.tokenizer.get_vocab()
    if type(reference.model) is not type(opened.model) or not same_ids:
        raise ThinbitError(
            f"--reference: {name} has another architecture or vocabulary. Give the model's own original."
        )
    return reference
