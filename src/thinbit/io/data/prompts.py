"""A file of prompts: one for each line of plain text, or for each record."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from thinbit.errors import ThinbitError, located, some
from thinbit.io.data.documents import TEXT_FIELDS, TURN_FIELDS, Turn, document_of
from thinbit.io.data.records import Plain, read_path

STANDARD_INPUT = Path("/dev/stdin")
ROLES = ("system", "developer", "user", "assistant", "tool")


class Prompt(NamedTuple):
    turns: tuple[Turn, ...]
    """The last is not the assistant's."""
    place: str = ""
    """In its file."""

    @classmethod
    def of(cls, text: str, place: str = "") -> "Prompt":
        return cls((Turn("user", text),), place)

    @property
    def text(self) -> str:
        return self.turns[-1].content


def read_prompt_file(path: Path, fields: Sequence[str] = ()) -> tuple[list[Prompt], list[str]]:
    """The prompts, and notes on what was not read. `-` is standard input."""
    prompts: list[Prompt] = []
    unread: dict[str, None] = {}
    empty: list[str] = []
    records = read_path(STANDARD_INPUT if str(path) == "-" else path)
    for (source, plain), group in itertools.groupby(records, lambda each: (each.source, isinstance(each.value, Plain))):
        if plain:
            if fields:
                raise ThinbitError(f"`fields`: {source} is plain text, which has none. Leave it out.")
            prompts += _lines("".join(str(record.value) for record in group), source)
            continue
        for value, _, place in group:
            with located(f"{source}, {place}"):
                turns, others = _turns(value, fields)
            unread |= dict.fromkeys(others)
            if turns:
                prompts.append(Prompt(turns, f"{source}, {place}"))
            else:
                empty.append(f"{source}, {place}")
    if not prompts:
        raise ThinbitError(f"{path}: holds no prompt. Give one on each line.")
    notes = [f"Fields that were not read: {some(list(unread))}."] if unread else []
    return prompts, notes + ([f"Empty records that were skipped: {len(empty)}, from {empty[0]}."] if empty else [])


def _lines(text: str, source: str) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Prompt.of(line.strip(), f"{source}, line {number}")


def _turns(record: object, fields: Sequence[str]) -> tuple[tuple[Turn, ...], tuple[str, ...]]:
    """A data set's own answers are left out. A record with nothing in it gives no turns."""
    system: tuple[Turn, ...] = ()
    values = {str(name).strip().lower(): value for name, value in record.items()} if isinstance(record, Mapping) else {}
    if values:
        system = document_of([values.get(name) for name in TURN_FIELDS["system"]]).turns
        answers = () if fields else TURN_FIELDS["assistant"] + (TEXT_FIELDS if "prompt" in values else ())
        record = {name: value for name, value in values.items() if name not in (*answers, *TURN_FIELDS["system"])}
        record |= {name: values[name] for name in map(str.lower, fields) if name in values}
    document = document_of(record, fields)
    turns = list(document.turns if document.is_chat else [Turn("user", document.text)])
    for role in sorted({str(turn.role) for turn in turns} - set(ROLES)):
        raise ThinbitError(f"has a message with the role {role!r}. Give one of {', '.join(ROLES)}.")
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not turns and (document.turns or document_of(list(values.values())).turns):
        raise ThinbitError("has no prompt. Give it one, or remove it.")
    if turns and system and turns[0].role != "system":
        turns.insert(0, Turn("system", system[0].content))
    return tuple(turns), document.unread
