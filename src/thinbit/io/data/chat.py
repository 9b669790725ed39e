"""A tokenizer's chat template, whether it is Jinja for strings, Jinja for typed parts, or mistral-common's code."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

PROBE = "Does the template keep this?"


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or _is_mistral_common(tokenizer)


def apply_template(tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
    """`apply_chat_template`, for messages whose content may be strings."""
    return tokenizer.apply_chat_template(in_parts(messages) if _needs_parts(tokenizer) else messages, **options)


def render(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> str:
    """A whole conversation, as text for `token_ids`. Raises whatever the template does."""
    if _is_mistral_common(tokenizer) and messages[-1]["role"] == "assistant":  # it takes only requests otherwise
        unfinished = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
        return f"{unfinished}{tokenizer.eos_token}"
    return str(tokenizer.apply_chat_template(messages, tokenize=False))


def token_ids(tokenizer: Any, text: str) -> list[int]:
    """Adds no special tokens, and reads those in the text, which mistral-common would spell out."""
    if not _is_mistral_common(tokenizer):
        return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    special = {token: tokenizer.convert_tokens_to_ids(token) for token in tokenizer.all_special_tokens}
    ids: list[int] = []
    for piece in filter(None, re.split(f"({'|'.join(map(re.escape, special))})", text)):
        ids += [special[piece]] if piece in special else tokenizer.encode(piece, add_special_tokens=False)
    return ids


def in_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """With each string as a list of typed parts, as processors take it."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _is_mistral_common(tokenizer: Any) -> bool:
    """transformers picks it for a folder with tekken.json, if that package is installed."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def _needs_parts(tokenizer: Any) -> bool:
    """Some vision-language templates, such as SmolVLM's, drop a plain string without an error."""

    def keeps(messages: Sequence[Mapping[str, Any]]) -> bool:
        with suppress(Exception):  # a template may raise anything
            return PROBE in tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    probe = [{"role": "user", "content": PROBE}]
    return bool(getattr(tokenizer, "chat_template", None)) and not keeps(probe) and keeps(in_parts(probe))
