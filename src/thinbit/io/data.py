"""Reading the user's text: plain text or JSON Lines, however an editor saved it."""

import codecs
import json
from pathlib import Path

from thinbit.errors import ThinbitError, explained

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_FIELDS = ("text", "content", "prompt")


def read_documents(path: Path) -> list[str]:
    """One document for plain text, and one per record for JSON Lines or a JSON array."""
    text = _decode(path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    # Joining files leaves a mark at the start of a line.
    lines = [(number, line.lstrip("\ufeff")) for number, line in enumerate(text.split("\n"), 1)]
    filled = [(number, line) for number, line in lines if line.strip()]
    whole = _json("\n".join(line for _, line in filled))
    is_json = path.suffix.lower() in JSON_SUFFIXES or isinstance(whole, list | dict)
    if filled and (is_json or isinstance(_json(filled[0][1]), dict)):
        if isinstance(whole, list):
            documents = [_text_of(record, f"{path}, record {number}") for number, record in enumerate(whole, 1)]
        elif whole is not None:
            documents = [_text_of(whole, f"{path}, line {filled[0][0]}")]
        else:
            documents = [_text_of(_json(line), f"{path}, line {number}") for number, line in filled]
    else:
        documents = ["\n".join(line for _, line in lines).strip("\n")]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise ThinbitError(f"{path}: holds no text. Give a file with some, or leave out --text.")
    return documents


def _decode(path: Path) -> str:
    with explained(f"{path}: cannot be read", "Check the path.", OSError):
        data = path.read_bytes()
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ThinbitError(f"{path}, line {line}: is not {encoding.upper()} text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise ThinbitError(f"{path}: holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text_of(record: object, place: str) -> str:
    if isinstance(record, str):
        return record.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        for name in TEXT_FIELDS:
            if isinstance(fields.get(name), str):
                return _text_of(fields[name], place)
        if isinstance(fields.get("messages"), list):
            return "\n".join(_text_of(part, place) for message in fields["messages"] for part in _parts(message))
    fault = "is not valid JSON" if record is None else 'has no "text" string'
    raise ThinbitError(f'{place}: {fault}. Each record must look like {{"text": "..."}}.')


def _parts(message: object) -> list[object]:
    """A tool call has no content, and a message with images has a list of parts."""
    content = message.get("content", "") if isinstance(message, dict) else ""
    if isinstance(content, list):
        return [part for part in content if not isinstance(part, dict) or part.get("type", "text") == "text"]
    return [] if content is None else [message]
