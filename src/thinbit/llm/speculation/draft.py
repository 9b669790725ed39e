"""The `draft=` of a Generator."""

from typing import Any

from torch import nn

from thinbit.errors import ThinbitError, suggestion
from thinbit.io.hub.origin import Origin
from thinbit.llm.prompts import context_length
from thinbit.llm.speculation.model import ModelSource
from thinbit.llm.speculation.mtp import MTPSource
from thinbit.llm.speculation.ngram import NgramSource
from thinbit.llm.speculation.source import Source
from thinbit.llm.speculation.speculator import Counts, Speculator
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.marks import marks_of
from thinbit.models.mtp import MTPHead
from thinbit.models.reading import read_decoder, rope_limit, rope_switch, without_peft
from thinbit.nn.sites import unwrap

NGRAM, MTP = NAMES = ("ngram", "mtp")
VOCABULARY_PADDING = 1024
"""Models with one tokenizer may differ by this many logits."""
NO_DRAFTS = "Nothing is drafted with images, with a logits processor, or outside thinbit's own loop."


class Draft:
    """Checks the option at once. Every scheduler then gets a `speculator` of its own."""

    def __init__(self, given: Any, model: Any) -> None:
        self.counts = Counts()
        self.depth: int | None = None
        """Tests and benchmarks fix it. None adapts."""
        self._drafter: Any = None
        target = _read(model, "the model")
        if isinstance(given, MTPHead):
            self._drafter = given
        elif isinstance(given, nn.Module):
            self._drafter = unwrap(given)
            self._read_drafter(target)
        elif not isinstance(given, str) or given not in NAMES:
            hint = suggestion(given, NAMES) if isinstance(given, str) else ""
            raise ThinbitError(f"draft: got {given!r}. Give 'ngram', 'mtp', a smaller model, or None.{hint}")
        elif given == MTP:
            self._drafter = _load_head(without_peft(model))

    def marks(self) -> list[object]:
        """They change when a speculator must be built anew, though the model is the same."""
        is_model = self._drafter is not None and not isinstance(self._drafter, MTPHead)
        return [self.depth, *(marks_of(self._drafter) if is_model else ())]

    def speculator(self, target: Decoder) -> Speculator:
        source: Source
        if self._drafter is None:
            source = NgramSource(graphed=target.like.is_cuda)
        elif isinstance(self._drafter, MTPHead):
            source = MTPSource(self._drafter.predictor(target))
        else:
            config = self._drafter.config.get_text_config()
            limits = filter(None, (context_length(self._drafter), rope_limit(config), rope_switch(config)))
            source = ModelSource(self._read_drafter(target), target.head.out_features, min(limits, default=None))
        return Speculator(source, self.counts, self.depth)

    def _read_drafter(self, target: Decoder) -> Decoder:
        decoder = _read(self._drafter, "the draft model")
        own, needed = decoder.head.out_features, target.head.out_features
        if abs(own - needed) > VOCABULARY_PADDING:
            raise ThinbitError(
                f"draft: has {own:,} tokens, and the model {needed:,}. Give a model with the same tokenizer."
            )
        if decoder.like.device != target.like.device:
            raise ThinbitError(f"draft: is on {decoder.like.device}. Move it to {target.like.device}, with the model.")
        return decoder


def _read(model: Any, name: str) -> Decoder:
    try:
        return read_decoder(model)
    except UnsupportedError as reason:
        raise ThinbitError(f"draft: needs thinbit's own loop for {name}, but {reason}. Leave it at None.") from None


def _load_head(model: Any) -> MTPHead:
    head, name = MTPHead(model), str(model.name_or_path)
    if not (tensors := Origin(name).mtp_tensors(model)):
        found = f"{name} has no mtp.* tensors" if name else "the model was not loaded from a checkpoint"
        raise ThinbitError(f"draft: 'mtp' needs the checkpoint's MTP head, but {found}. Use 'ngram', or a model.")
    head.load(tensors)
    return head
