"""An even sample of the user's text, of a size that does not grow with the files."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinbit.errors import ThinbitError, located
from thinbit.files import as_path
from thinbit.io.data.chat import has_template
from thinbit.io.data.documents import Document, Turn, document_of
from thinbit.io.data.records import Plain, Record, read_dataset, read_path

Paths = Path | Sequence[Path] | None
MAX_CHARACTERS = 8_000_000
"""The most that is kept of each path or data set. Of a longer one, at least half as much is kept."""
RECORD_OVERHEAD = 64
"""Counts as characters, so that millions of tiny records are thinned too."""


@dataclass
class Text:
    name: str
    documents: list[Document] = field(default_factory=list)
    records: int = 0
    """How many were read that hold text. A plain text file is one."""
    lines: set[int] = field(default_factory=set)
    """The indices of the documents that are plain text files, which an encoder takes line by line."""
    without_template: int = 0
    """How many chats `for_language_model` had to give as plain text."""

    def for_language_model(self, tokenizer: Any) -> list[str]:
        templated = {
            index: document.through_template(tokenizer) if has_template(tokenizer) else None
            for index, document in enumerate(self.documents)
            if document.is_chat
        }
        self.without_template = sum(text is None for text in templated.values())
        return [templated.get(index) or document.text for index, document in enumerate(self.documents)]

    def for_encoder(self) -> list[str]:
        texts: list[str] = []
        for index, document in enumerate(self.documents):
            by_line = index in self.lines or len(self.documents) == 1
            texts += filter(str.strip, document.text.split("\n")) if by_line else [document.text]
        return texts

    def describe(self, tokens: int) -> str:
        """Says what was read, and the count of `tokens` that were used."""
        fields = list(dict.fromkeys(name for document in self.documents for name in document.fields))
        records, kept = self.records - len(self.lines), len(self.documents) - len(self.lines)
        counts = {"record": records, "plain text file": len(self.lines)}
        read = " and ".join(f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
        sample = f", sampled down to {kept:,}" if kept < records else ""
        source = f", from the field{'s' * (len(fields) > 1)} {', '.join(fields)}" if fields else ""
        sentences = [f"Used {tokens:,} tokens of {read}{sample}{source}."]
        if unread := dict.fromkeys(name for each in self.documents for name in each.unread if name not in fields):
            sentences.append(f"Fields that were not read: {', '.join(unread)}.")
        if self.without_template:
            sentences.append(
                f"Chats read as plain text, since no template keeps them whole: {self.without_template:,}."
            )
        return " ".join(sentences)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else list(paths or ())


def read_text(paths: Paths, dataset: str | None = None, fields: Sequence[str] = ()) -> Text | None:
    """None if neither `paths` nor `dataset` is given. Of a data set, only the first records are read."""
    paths = as_paths(paths)
    names = [*map(str, paths), *([] if dataset is None else [dataset])]
    if not names:
        if fields:
            raise ThinbitError("`fields`: names the fields of a file or a data set. Give text=... or dataset=....")
        return None
    text = Text(", ".join(names))
    for path in paths:
        _add_sample(text, str(path), read_path(as_path(path)), fields, read_all=True)
    if dataset is not None:
        _add_sample(text, dataset, read_dataset(dataset), fields, read_all=False)
    return text


def _add_sample(text: Text, name: str, records: Iterable[Record], fields: Sequence[str], *, read_all: bool) -> None:
    """Keeps every n-th record, and doubles n whenever those hold too many characters."""
    kept: list[tuple[str | None, Document]] = []
    stride, seen, size = 1, 0, 0
    for value, source, place in records:
        plain = isinstance(value, Plain)
        with located(f"{source}, {place}"):
            document = Document((Turn(None, str(value)),)) if plain else document_of(value, fields)
        if not document.text.strip():
            continue
        text.records += not plain
        if seen % stride == 0:
            kept.append((source if plain else None, document))
            size += _size(document)
        seen += 1
        if size > MAX_CHARACTERS and len(kept) > 1:
            if not read_all:
                break
            kept, stride = kept[::2], 2 * stride
            size = sum(_size(document) for _, document in kept)
    if not kept:
        raise ThinbitError(f"{name}: holds no text. Give a file with some, or leave it out.")
    for file, group in itertools.groupby(kept, key=lambda each: each[0]):
        documents = [document for _, document in group]
        if file is not None:
            text.lines.add(len(text.documents))
            text.records += 1
            documents = [Document((Turn(None, "".join(each.text for each in documents).strip("\n")),))]
        text.documents += documents


def _size(document: Document) -> int:
    return len(document.text) + RECORD_OVERHEAD
