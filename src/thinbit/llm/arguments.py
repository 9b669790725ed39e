"""A call's length and its special tokens, from the user's arguments and the model's defaults."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from thinbit.errors import ThinbitError, suggestion
from thinbit.llm.prompts import context_length, is_integer
from thinbit.llm.text import special_tokens

NEW_TOKENS = 128
REQUEST_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop_tokens", "logit_bias", "logits_processor", "json_schema"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs"),
)
BY_ROW = {
    "PrefixConstrainedLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
    "EncoderNoRepeatNGramLogitsProcessor",
}
"""transformers' processors that tell a batch's rows apart by their index."""


def vocabulary_of(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def logit_count(model: Any) -> int:
    return int(getattr(model.get_output_embeddings(), "out_features", None) or vocabulary_of(model))


def new_tokens(model: Any, prompts: list[list[int]], count: int | None) -> int:
    longest, context = max(map(len, prompts)), context_length(model)
    if count is None:
        count = NEW_TOKENS if context is None else max(1, min(NEW_TOKENS, context - longest))
    if not is_integer(count) or count < 0:
        raise ThinbitError(f"max_new_tokens: got {count!r}. Give a whole number, zero or more.")
    if context is not None and longest + count > context:
        raise ThinbitError(
            f"the prompt's {longest} tokens and {count} new ones exceed the model's context of {context}. "
            "Shorten the prompt, or lower max_new_tokens."
        )
    return int(count)


def stop_tokens(model: Any, tokenizer: Any, given: Any, vocabulary: int) -> list[int]:
    own = (model.generation_config.eos_token_id, getattr(tokenizer, "eos_token_id", None))
    tokens = []
    for each in own if given is None else (given.tolist() if isinstance(given, Tensor) else given,):
        tokens += list(each) if isinstance(each, Iterable) else [] if each is None else [each]
    valid = [int(token) for token in tokens if is_integer(token) and 0 <= token < vocabulary]
    if given is not None and len(valid) < len(tokens):
        raise ThinbitError(f"stop_tokens: got {given!r}. Give token ids from 0 to {vocabulary - 1}.")
    return valid


def special_stops(tokenizer: Any, strings: Collection[str]) -> set[int]:
    """The special tokens among stop strings. They leave no text in which those could be found."""
    if not strings or tokenizer is None:
        return set()
    return {token for token, text in special_tokens(tokenizer).items() if text in strings}


def check_request_options(names: Iterable[str]) -> None:
    for name in names:
        if name == "stop":
            raise ThinbitError(
                "stop: a scheduler knows only ids. Give stop_tokens, or cancel the request at the string."
            )
        if name not in REQUEST_OPTIONS:
            raise ThinbitError(f"{name}: is no option of a request.{suggestion(name, REQUEST_OPTIONS)}")


def check_processors(processors: Iterable[object], rows: int) -> None:
    for name in (type(each).__name__ for each in processors):
        if name in BY_ROW and rows > 1:
            raise ThinbitError(f"logits_processor: {name} would take every row for the first. Give one prompt a call.")


def padding_token(model: Any, tokenizer: Any, vocabulary: int) -> int:
    own = (model.generation_config.pad_token_id, getattr(tokenizer, "pad_token_id", None))
    tokens = [token for token in own if token is not None and 0 <= token < vocabulary]
    return int([*tokens, *stop_tokens(model, tokenizer, None, vocabulary), 0][0])


def optional_count(name: str, value: int | None) -> int | None:
    if value is not None and (not is_integer(value) or value < 1):
        raise ThinbitError(f"{name}: got {value!r}. Give a whole number above 0, or None.")
    return value and int(value)
