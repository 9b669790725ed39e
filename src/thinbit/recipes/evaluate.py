"""A text model's perplexity, and its divergence from a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinbit.errors import ThinbitError
from thinbit.io.data.text import Paths, Text, read_text
from thinbit.io.hub.embedding import read_pooling
from thinbit.io.text_model import TextModel, open_model
from thinbit.llm import corpus
from thinbit.llm.prompts import context_length
from thinbit.llm.score import score
from thinbit.measure.divergence import Cosine
from thinbit.nn.record import dtype_name

TOKENS = 4096
WINDOW = 512
OWN_TEXT_WINDOW = 128
TOKENS_PER_TEXT = 32


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    causal: bool
    reference: str | None
    text: str | None
    """The names of the user's files and data set."""
    dtype: str
    scores: dict[str, float]
    notes: list[str]


def evaluate(
    model: str,
    *,
    reference: str | None = None,
    text: Paths = (),
    dataset: str | None = None,
    fields: Sequence[str] = (),
    tokens: int = TOKENS,
    device: str | None = None,
    dtype: str | None = None,
) -> Evaluation:
    """`reference` defaults to the model that a checkpoint was made from. A language model can do without it."""
    given = read_text(text, dataset, fields)
    opened = open_model(model, device, dtype)
    original, notes = None, []
    try:
        original = _open_reference(opened, reference or opened.source, device)
    except ThinbitError as error:
        if reference or not opened.causal:
            raise
        notes.append(f"No KL or top-1 agreement: {error}")
    cosine = None
    try:
        cosine = Cosine(read_pooling(opened.folder, opened.model.device)) if opened.embeds else None
    except ThinbitError as error:
        notes.append(f"No cosine: {error}")
    with opened.running():
        batches = batches_for(opened, original or opened, given, tokens)
        scores = score(opened.model, original.model if original else None, batches, causal=opened.causal, cosine=cosine)
    name = original.name if original else None
    notes += [given.describe(corpus.count_tokens(batches))] if given else []

    return Evaluation(
        causal=opened.causal,
        reference=name,
        text=given.name if given else None,
        dtype=dtype_name(opened.model.dtype),
        scores=scores,
        notes=notes,
    )


def batches_for(opened: TextModel, reference: TextModel, text: Text | None, tokens: int) -> list[dict[str, Any]]:
    model, tokenizer = opened.model, opened.tokenizer
    if not opened.causal:
        texts = text.for_encoder() if text else corpus.sample_texts()
        return corpus.encoder_batches(model, tokenizer, texts, tokens // TOKENS_PER_TEXT)
    contexts = (context_length(each) or WINDOW for each in (model, reference.model))
    length = min(tokens, WINDOW if text else OWN_TEXT_WINDOW, *contexts)
    if text:
        ids = corpus.windows(model, tokenizer, text.for_language_model(tokenizer), round(tokens / length), length)
    else:  # not seed 0, which `tune` calibrated on
        ids = corpus.self_written(reference.model, tokenizer, round(tokens / length), length, seed=1)
    return corpus.causal_batches(model, ids, WINDOW // length)


def _open_reference(opened: TextModel, name: str | None, device: str | None) -> TextModel | None:
    """In the model's own dtype, so that only quantization tells them apart."""
    if name is None:
        if not opened.causal:
            raise ThinbitError(f"{opened.name}: an encoder has no perplexity. Give reference=... to compare with.")
        return None
    try:
        reference = open_model(name, device, dtype_name(opened.model.dtype))
    except ThinbitError as error:
        raise ThinbitError(f"the reference {error} `reference` names another.") from error
    same_ids = reference.tokenizer.get_vocab() == opened.tokenizer.get_vocab()
    if type(reference.model) is not type(opened.model) or not same_ids:
        raise ThinbitError(
            f"`reference`: {name} has another architecture or vocabulary. Give the model's own original."
        )
    return reference
