"""Tokens to text as they come: incremental detokenizing, and stop strings."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from typing import Any

from thinbit.errors import ThinbitError

REPLACEMENT = "\ufffd"
"""What the bytes of an unfinished character decode to."""
LONGEST_CHARACTER = 4
"""In bytes of UTF-8, and so in tokens."""
MOST_PENDING = 32
"""Tokens that still end in no whole character are given out as they are."""


class Detokenizer:
    """What all streams of one tokenizer share. Building it reads the added tokens, so keep it.

    Special tokens leave no text, except those in `keep`.
    """

    def __init__(self, tokenizer: Any, keep: Collection[str] = ()) -> None:
        self._tokenizer, self._size = tokenizer, len(tokenizer)
        self._skipped = {token for token, text in special_tokens(tokenizer).items() if text not in keep}
        backend = getattr(tokenizer, "backend_tokenizer", None)  # several times faster than its wrapper
        self.decode: Callable[[list[int]], str] = (
            partial(backend.decode, skip_special_tokens=False)
            if backend is not None
            else partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
        self._letter = list(tokenizer.encode("a", add_special_tokens=False))
        self.bytes_of = cache(self._bytes_of)

    def stream(self, stop: Sequence[str] = (), *, after: Sequence[int] = ()) -> "TextStream":
        """`after` is a prompt that the text continues. Without it, many tokenizers drop a first space."""
        tails = (list(filter(self.shows, after[-count:])) for count in range(1, LONGEST_CHARACTER + 1))
        context = next((tail for tail in tails if tail and REPLACEMENT not in self.decode(tail)), [])
        return TextStream(self, stop, context)

    def text(self, tokens: Iterable[int], stop: Sequence[str] = (), *, after: Sequence[int] = ()) -> str:
        """All that a stream would give."""
        stream = self.stream(stop, after=after)
        return stream.add(tokens) + stream.finish()

    def shows(self, token: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return token < self._size and token not in self._skipped

    def _bytes_of(self, token: int) -> bytes:
        """Of one token in the middle of a text, even if it is special, or only a part of a character."""
        if token >= self._size:
            return b""
        text = self.decode([*self._letter, token]).removeprefix(self.decode(self._letter))
        if REPLACEMENT in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if set(piece) <= _byte_alphabet().keys():
                return bytes(map(_byte_alphabet().__getitem__, piece))
        return text.encode()


class TextStream:
    """The text of one sequence. It holds back an unfinished character, and whatever may become a stop string.

    Attributes:
        stopped: Whether a stop string came. The text ends before it, and later tokens are ignored.
        tokens: How many it has taken, up to the one that completed the stop string.
    """

    def __init__(self, detokenizer: Detokenizer, stop: Sequence[str], context: list[int]) -> None:
        self._detokenizer, self._stop = detokenizer, stop
        # A token's text depends on its neighbours, so new tokens are decoded behind those of the last piece.
        self._context, self._context_text = context, detokenizer.decode(context)
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False
        self.tokens = 0

    def add(self, tokens: Iterable[int]) -> str:
        """The text that these tokens make final."""
        tokens, pieces = list(tokens), []
        if len(tokens) > 1 and not self._stop and not self._pending and (text := self._whole_characters(tokens)):
            return text
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            if self._detokenizer.shows(token):
                self._pending.append(token)
                text = self._pending_text()
                if (text and not text.endswith(REPLACEMENT)) or len(self._pending) >= MOST_PENDING:
                    self._context, self._pending = self._pending, []
                    self._context_text = self._detokenizer.decode(self._context)
                    pieces.append(self._before_stop(text))
                elif any(stop in self._held + text.rstrip(REPLACEMENT) for stop in self._stop):
                    pieces.append(self._before_stop(text))
        return "".join(pieces)

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        text = self._before_stop(self._pending_text()) + self._held
        self._pending, self._held = [], ""
        return text

    def _whole_characters(self, tokens: list[int]) -> str:
        """Takes several tokens in one decoding, unless their text might then depend on how they were grouped."""
        shown = list(filter(self._detokenizer.shows, tokens))
        text = self._detokenizer.decode(self._context + shown)
        if REPLACEMENT in text or text == self._context_text or not text.startswith(self._context_text):
            return ""
        text, self.tokens = text[len(self._context_text) :], self.tokens + len(tokens)
        self._context, self._context_text = shown, self._detokenizer.decode(shown)
        return text

    def _pending_text(self) -> str:
        text = self._detokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._detokenizer.decode(self._pending)  # an invalid byte spoils a whole run of byte tokens

    def _before_stop(self, text: str) -> str:
        if not self._stop:
            return text
        text = self._held + text
        if found := [place for stop in self._stop if (place := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        final = start_of_unfinished(text, self._stop)
        self._held = text[final:]
        return text[:final]


def start_of_unfinished(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` starts that more text could make one of the markers. `len(text)` if none."""
    start = len(text)
    for marker in markers:
        place = text.find(marker[0], max(0, len(text) - len(marker) + 1), start)
        while place >= 0 and not marker.startswith(text[place:]):
            place = text.find(marker[0], place + 1, start)
        start = start if place < 0 else place
    return start


def checked_stop(stop: object) -> tuple[str, ...]:
    """The stop strings of an argument that is None, one string, or several."""
    strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set | frozenset) else (stop,)
    if not all(isinstance(each, str) and each for each in strings):
        raise ThinbitError(f"stop: got {stop!r}. Give a string that is not empty, or a list of them.")
    return strings


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Those that `skip_special_tokens` drops."""
    special = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return special
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


@cache
def _byte_alphabet() -> dict[str, int]:
    """The characters that stand for bytes in a byte-level vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
