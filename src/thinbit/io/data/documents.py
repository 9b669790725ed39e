"""Finds the text in a record, for the layouts that data sets usually have."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from thinbit.errors import ThinbitError, some
from thinbit.io.data.chat import in_parts, render

CHAT_FIELDS = ("messages", "conversations", "conversation", "chat")
TEXT_FIELDS = ("text", "content", "sentence", "document", "article")
TURN_FIELDS = {
    "system": ("system", "system_prompt"),
    "user": ("instruction", "context", "input", "question", "query", "problem", "prompt"),
    "assistant": ("reasoning", "solution", "output", "response", "completion", "chosen", "answer", "answers", "target"),
}
"""Of a record with a field for each turn, as Alpaca, GSM8K and prompt-completion pairs have."""
KNOWN_FIELDS = {*CHAT_FIELDS, *TEXT_FIELDS, *(name for names in TURN_FIELDS.values() for name in names)}
CONTENT_FIELDS = ("content", "value", "text")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
"""ShareGPT's names, and Gemma's."""


class Turn(NamedTuple):
    role: str | None
    """None for text that is no part of a chat."""
    content: str
    reasoning: str = ""

    @property
    def text(self) -> str:
        return f"{self.reasoning}\n{self.content}".strip("\n") if self.reasoning else self.content


@dataclass(frozen=True, slots=True)
class Document:
    turns: tuple[Turn, ...]
    fields: tuple[str, ...] = ()
    """Those of its record that it came from."""
    unread: tuple[str, ...] = ()
    """Its record's other fields that hold something like text."""

    @property
    def text(self) -> str:
        return "\n".join(turn.text for turn in self.turns)

    @property
    def is_chat(self) -> bool:
        return all(turn.role for turn in self.turns)

    def through_template(self, tokenizer: Any) -> str | None:
        """None if the chat template refuses the turns, or leaves out some of their text.

        Many templates drop the reasoning, which then goes in front of its turn's content.
        """
        apart = [
            {"role": role, "content": content} | ({"reasoning_content": why, "thinking": why} if why else {})
            for role, content, why in self.turns
        ]
        joined = [{"role": turn.role, "content": turn.text} for turn in self.turns]
        for messages in (apart, joined, in_parts(joined)):
            try:
                rendered = render(tokenizer, messages)
            except Exception:  # a template is the model's own program, and can raise anything
                continue
            kept = _without_spaces(rendered)
            if all(_without_spaces(part) in kept for turn in self.turns for part in (turn.content, turn.reasoning)):
                return rendered
        return None


def document_of(record: object, fields: Sequence[str] = ()) -> Document:
    """`fields` are the user's choice, in place of the known layouts. An empty record gives no turns."""
    if not isinstance(record, Mapping):
        if not isinstance(record, str | list | None):
            raise ThinbitError(f'{record!r} is no record. Each must look like {{"text": "..."}}.')
        return Document(tuple(_turns(record, None)))
    values = _by_plain_name(record)
    named = [_plain_name(name) for name in fields]
    known = set(named) <= values.keys() if named else not KNOWN_FIELDS.isdisjoint(values)
    if not known and any(value not in (None, "") for value in values.values()):
        wanted = f"lacks {', '.join(name for name in named if name not in values)}" if named else "has no known layout"
        listed = ", ".join(repr(str(name)[:40]) for name in list(record)[:20])
        raise ThinbitError(f"{wanted}. Its fields are {listed}. Name those that hold the text with `fields`.")
    found = {name: turns for name in named if (turns := list(_turns(values.get(name), None)))}
    found = found if named else _known_layout(values)
    document = Document(tuple(turn for turns in found.values() for turn in turns), tuple(found))
    if not found:
        _check_nested({name: values.get(name) for name in named or KNOWN_FIELDS})
    others = {name: _text(value).strip() for name, value in values.items() if name not in found}
    read = document.text
    unread = [name for name, text in others.items() if (" " in text or not text.isascii()) and text not in read]
    return replace(document, unread=tuple(unread))


def _check_nested(values: Mapping[str, object]) -> None:
    """Refuses text under keys that are not known, such as the row numbers of pandas' default JSON."""
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            keys = _by_plain_name(item) if isinstance(item, Mapping) else {}
            if keys.keys().isdisjoint(("role", "from", *CONTENT_FIELDS)) and _text([*keys.values()]).strip():
                raise ThinbitError(
                    f"{name} holds the unknown keys {some([*keys])}. A turn looks like "
                    '{"role": "user", "content": "..."}. From pandas, save with orient="records".'
                )


def _known_layout(values: Mapping[str, object]) -> dict[str, list[Turn]]:
    """The turns, by the field that they come from."""

    def read(names: Iterable[str], role: str | None) -> dict[str, list[Turn]]:
        return {name: turns for name in names if name in values and (turns := list(_turns(values[name], role)))}

    system, user, assistant = (read(names, role) for role, names in TURN_FIELDS.items())
    chat = dict(list(read(CHAT_FIELDS, None).items())[:1])
    if chat:
        return chat if any(turns[0].role == "system" for turns in chat.values()) else system | chat
    texts = read(TEXT_FIELDS, None)
    if texts:  # beside a text, a target is its label
        assistant.pop("target", None)
    if not assistant:
        return texts or read(TURN_FIELDS["user"], None)
    if any(turns[0].role != "assistant" for turns in assistant.values()):  # the answer repeats the whole chat
        return assistant
    if not user:
        return texts | read((name for name in assistant if name != "target"), None)
    return _merged(system) | _merged(user) | _merged(assistant)


def _merged(fields: dict[str, list[Turn]]) -> dict[str, list[Turn]]:
    """Several fields of one role, such as an instruction and its input, are one turn."""
    turns = [turn for each in fields.values() for turn in each]
    if len(turns) < 2 or len({turn.role for turn in turns}) > 1:
        return fields
    one = Turn(turns[0].role, "\n\n".join(dict.fromkeys(turn.text for turn in turns)))
    return {name: [] if index else [one] for index, name in enumerate(fields)}


def _turns(value: object, role: str | None) -> Iterator[Turn]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Mapping):
            message = _by_plain_name(item)
            own = _text(message.get("role") or message.get("from")).lower()
            content = _text([*map(message.get, CONTENT_FIELDS)])
            if calls := message.get("tool_calls"):
                content = _text([content, json.dumps(calls, ensure_ascii=False, default=str)])
            turn = Turn(ROLES.get(own, own) or role, content, _text([*map(message.get, REASONING_FIELDS)]))
        else:
            turn = Turn(role, _text(item))
        if turn.text.strip():
            yield turn


def _text(value: object) -> str:
    """A message with images has a list of parts, of which only some are text. pandas writes NaN for an empty cell."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    if isinstance(value, Mapping):
        return _text([*map(_by_plain_name(value).get, (*REASONING_FIELDS, *CONTENT_FIELDS))])
    return str(value) if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)) else ""


def _plain_name(name: object) -> str:
    return str(name).strip().lower()


def _by_plain_name(record: Mapping[Any, object]) -> dict[str, object]:
    return {_plain_name(name): value for name, value in record.items()}


def _without_spaces(text: str) -> str:
    return "".join(text.split())
