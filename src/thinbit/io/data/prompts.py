"""A file of prompts: one for each line of plain text, or for each record."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from thinbit.errors import ThinbitError, located, some
from thinbit.io.data.documents import CONTENT_FIELDS, KNOWN_FIELDS, TEXT_FIELDS, TURN_FIELDS, Turn, document_of
from thinbit.io.data.documents import ROLES as ALIASES
from thinbit.io.data.records import Plain, read_path

STANDARD_INPUT = Path("/dev/stdin")
ROLES = ("system", "developer", "user", "assistant", "tool")
NAME_THE_TABLE = "CSV and TSV are known by a file's name, so give a file that ends in .csv or .tsv."
ONE_A_RECORD = 'Give each prompt its own record, such as {"prompt": "..."} or {"messages": [...]}.'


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
    lists: list[str] = []
    records = read_path(STANDARD_INPUT if str(path) == "-" else path)
    for (source, plain), group in itertools.groupby(records, lambda each: (each.source, isinstance(each.value, Plain))):
        if plain:
            if fields:
                raise ThinbitError(f"`fields`: {source} is read as plain text, which has none. {NAME_THE_TABLE}")
            prompts += _lines("".join(str(record.value) for record in group), source)
            continue
        for value, _, place in group:
            with located(f"{source}, {place}"):
                chats, others = _chats(value, fields)
            unread |= dict.fromkeys(others)
            prompts += (Prompt(turns, f"{source}, {place}") for turns in chats)
            if len(chats) != 1:
                (lists if chats else empty).append(f"{source}, {place}")
    if not prompts:
        raise ThinbitError(f"{path}: holds no prompt. Give one on each line.")
    notes = [f"Fields that were not read: {some(list(unread))}."] if unread else []
    notes += [f"Lists whose texts are a prompt each: {len(lists)}, from {lists[0]}."] if lists else []
    return prompts, notes + ([f"Empty records that were skipped: {len(empty)}, from {empty[0]}."] if empty else [])


def _lines(text: str, source: str) -> Iterator[Prompt]:
    first = text.lstrip().partition("\n")[0]
    cells = [cell.strip(' "').lower() for cell in re.split(r"[,;\t|]", first)]
    is_heading = all(re.fullmatch(r"\w*", cell) for cell in cells) and not KNOWN_FIELDS.isdisjoint(cells)
    if is_heading and not Path(source).suffix:
        raise ThinbitError(f"{source}: starts with a table's headings, {first!r:.60}. {NAME_THE_TABLE}")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Prompt.of(line.strip(), f"{source}, line {number}")


def _chats(record: object, fields: Sequence[str]) -> tuple[list[tuple[Turn, ...]], tuple[str, ...]]:
    """A record's prompts, without a data set's own answers, and its unread fields. An empty record gives none."""
    system: tuple[Turn, ...] = ()
    values = {str(name).strip().lower(): value for name, value in record.items()} if isinstance(record, Mapping) else {}
    is_message = not fields and _is_message(values)
    if values:
        system = document_of([values.get(name) for name in TURN_FIELDS["system"]]).turns
        answers = () if fields else TURN_FIELDS["assistant"] + (TEXT_FIELDS if "prompt" in values else ())
        record = {name: value for name, value in values.items() if name not in (*answers, *TURN_FIELDS["system"])}
        record |= {name: values[name] for name in map(str.lower, fields) if name in values}
    document = document_of(record, fields)
    turns = list(document.turns if document.is_chat else [Turn("user", document.text)])
    read = [values[name] for name in document.fields] if values else [record]
    lists = [value for value in read if isinstance(value, list) and len(value) > 1]
    if turns and not is_message and len(lists) == len(read) and not any(turn.role for turn in document.turns):
        if len(lists) > 1 or any(isinstance(item, list) for item in lists[0]):
            raise ThinbitError(f"holds several lists. {ONE_A_RECORD}")
        start = [Turn("system", turn.content) for turn in system[:1]]
        return [(*start, Turn("user", turn.text)) for turn in document.turns], document.unread
    for role in sorted({str(turn.role) for turn in turns} - set(ROLES)):
        raise ThinbitError(f"has a message with the role {role!r}. Give one of {', '.join(ROLES)}.")
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not turns and (document.turns or document_of(list(values.values())).turns):
        raise ThinbitError("has no prompt. Give it one, or remove it.")
    if turns and system and turns[0].role != "system":
        turns.insert(0, Turn("system", system[0].content))
    return [tuple(turns)] if turns else [], document.unread


def _is_message(values: Mapping[str, object]) -> bool:
    """Only the user's can stand alone. The reader gives an array's items one by one, so a chat's ends are unknown."""
    role = str(values.get("role") or values.get("from")).lower()
    role = ALIASES.get(role, role)
    is_message = role in ROLES and not values.keys().isdisjoint(CONTENT_FIELDS)
    if is_message and role != "user":
        raise ThinbitError(
            f'is one message of a chat, with the role {role!r}. Give each chat as {{"messages": [...]}}.'
        )
    return is_message
