import pytest

from thinbit import ThinbitError
from thinbit.io.data import read_documents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("a.txt", ["Café one.", "", "{Two}.", ""], ["Café one.\n\n{Two}."]),
        (
            "a.jsonl",
            ['{"text": "Café\u2028one"}', "", '{"id": 2, "Text": "two"}', '"three"'],
            ["Café\u2028one", "two", "three"],
        ),
        ("a.data", ['{"messages": [{"content": "Hi"}, {"content": "Hello"}]}', ""], ["Hi\nHello"]),
        ("a.txt", ['["one",', '{"text": "two"}]'], ["one", "two"]),
        ("a.txt", ["[1] A note."], ["[1] A note."]),
        (
            "a.jsonl",
            ['{"messages": [{"content": null}, {"content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]}'],
            ["Hi"],
        ),
        ("a.json", ["[", '{"text": "one"},', '"two"', "]"], ["one", "two"]),
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, encoding, ending, name, lines, expected):
    (tmp_path / name).write_bytes(ending.join(lines).encode(encoding))
    assert read_documents(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n\t", "holds no text"),
        ("a.jsonl", b'{"text": " "}', "holds no text"),
        ("a.txt", b"one\ncaf\xe9", "line 2: is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: is not valid JSON"),
        ("a.txt", b'{"text": "a"}\n{"body": "b"}', 'line 2: has no "text"'),
    ],
)
def test_bad_text_is_refused_by_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ThinbitError, match=message):
        read_documents(tmp_path / name)
