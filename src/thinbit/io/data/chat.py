"""A tokenizer's chat template, whether it is Jinja for strings, Jinja for typed parts, or mistral-common's code."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

PROBE = "Does the template keep this?"


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or type(tokenizer).__name__ == "MistralCommonBackend"


def apply_template(tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
    """`apply_chat_template`, for messages whose content may be strings."""
    return tokenizer.apply_chat_template(in_parts(messages) if _needs_parts(tokenizer) else messages, **options)


def in_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """With each string as a list of typed parts, as processors take it."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _needs_parts(tokenizer: Any) -> bool:
    """Some vision-language templates, such as SmolVLM's, drop a plain string without an error."""

    def keeps(messages: Sequence[Mapping[str, Any]]) -> bool:
        with suppress(Exception):  # a template may raise anything
            return PROBE in tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    probe = [{"role": "user", "content": PROBE}]
    return bool(getattr(tokenizer, "chat_template", None)) and not keeps(probe) and keeps(in_parts(probe))
