"""Output that follows a JSON schema. llguidance says which tokens may come next."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError, explained, first_line

LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""As `json.dumps` writes. Given free whitespace, a model may never stop writing it."""


class Grammar:
    """Follows one sequence's new tokens. Each sequence takes a `copy` of the request's."""

    def __init__(self, matcher: Any, stop: Collection[int]) -> None:
        self._matcher, self._stop = matcher, stop
        self._consumed = 0

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._stop)

    def allowed(self, tokens: Sequence[int], start: int, drafts: Sequence[int]) -> list[Tensor]:
        """A bit for each token that may follow `tokens[start:]`, and then each draft for as long as those are valid."""
        self._matcher.consume_tokens(list(tokens[start + self._consumed :]))
        self._consumed = len(tokens) - start
        masks = [self._matcher.compute_bitmask()]
        for draft in drafts:
            if draft in self._stop or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            self._matcher.consume_token(draft)
            masks.append(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise ThinbitError(f"json_schema: the output cannot go on ({_cause(self._matcher.get_error())}).")
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return [torch.frombuffer(bytearray(mask), dtype=torch.int32) for mask in masks]


def json_grammar(schema: Any, tokenizer: Any, vocabulary: int, stop: Collection[int]) -> Grammar:
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise ThinbitError(
            "json_schema: needs llguidance. Run `pip install llguidance`, or install thinbit[serve]."
        ) from None
    if tokenizer is None:
        raise ThinbitError("json_schema: needs a tokenizer. Build the Generator as Generator(model, tokenizer).")
    if not stop:
        raise ThinbitError("json_schema: needs a stop token, which ends the output. Give one in stop_tokens.")
    advice = "Give a JSON schema, as a dict or as text."
    with explained("json_schema: is not JSON", advice, ValueError, TypeError, RecursionError):
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise ThinbitError(f"json_schema: got a {type(parsed).__name__}. {advice}")
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(dict(parsed)), defaults=LAYOUT)  # type: ignore[arg-type]
    matcher = LLMatcher(_tokens(tokenizer, max(vocabulary, len(tokenizer)), tuple(sorted(stop))), grammar, log_level=0)
    trial = matcher.deep_copy()
    trial.compute_bitmask()  # a schema that no text follows fails only here
    if trial.is_error():
        raise ThinbitError(
            f"json_schema: cannot be enforced, or no text follows it ({_cause(trial.get_error())}). Change the schema."
        )
    return Grammar(matcher, frozenset(stop))


@functools.lru_cache(4)
def _tokens(tokenizer: Any, vocabulary: int, stop: tuple[int, ...]) -> Any:
    """llguidance's trie of the vocabulary, which takes about a second to build."""
    from llguidance.hf import from_tokenizer

    with explained("json_schema: llguidance cannot read the tokenizer", "Use one with a tokenizer.json."):
        return from_tokenizer(tokenizer, vocabulary, list(stop))


def _cause(error: str) -> str:
    """A fault in a regular expression takes several lines. The parser's state follows any."""
    return first_line(ValueError(" ".join(error.partition("<state>")[0].split())))
