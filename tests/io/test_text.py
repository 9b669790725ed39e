import bz2
import gzip
import json
import lzma
import os
import threading
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from thinbit import ThinbitError
from thinbit.io.data import records, text
from thinbit.io.data.text import read_text

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
QA = "<user>Q<assistant>A"


def tokenizer_with(template):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=template)


def read(*paths, template=None, **options):
    return read_text(paths, **options).for_language_model(tokenizer_with(template))


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        content = content if isinstance(content, str | bytes) else "\n".join(map(json.dumps, content))
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("a.txt", ["Café one.", "", "{Two}.", ""], ["Café one.\n\n{Two}."]),
        (
            "a.jsonl",
            ['{"text": "Café\u2028one"}', "", '{"id": 2, "Text": "two"}', '{"text": null}', '"three"'],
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
        ("a.json", ["[", '{"text": "one"},', '{"text": NaN},', '"two"', "]"], ["one", "two"]),
        ("a.csv", ["id, Text,label", '1,"Café, one', 'line ""2""",0', ",,", "2,two"], ['Café, one\nline "2"', "two"]),
        ("a.csv", ["sep=;", "id;text", "1;one, two", "id;text", "2;three"], ["one, two", "three"]),
        ("a.csv", ["text", "one, two"], ["one, two"]),
        ("a.tsv", ["text\tlabel", 'She said, "one"\t1'], ['She said, "one"']),
    ],
)
def test_every_way_of_saving_reads_the_same(file, encoding, ending, name, lines, expected):
    assert read(file(name, ending.join(lines).encode(encoding))) == expected


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("cp1252", "The “old” café by the river costs 5 € a night."),
        ("cp1251", "Река выходит к морю через узкое ущелье."),
        ("shift_jis", "川は狭い谷を抜けて海に出ます。今日は良い天気です。"),
        ("utf-16-le", "No byte-order mark comes first."),
        ("utf-8", "Plain words. " * 100_000 + "Café."),
    ],
    ids=lambda value: value[:9],
)
def test_other_encodings(file, encoding, content):
    assert read(file("a.txt", content.encode(encoding))) == [content]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", pa.Codec("zstd").compress)],
)
def test_compressed_files(file, suffix, compress):
    packed = bytes(compress("id,text\n1,Café\n".encode()))
    assert read(file(f"a.csv.{suffix}", packed)) == ["Café"]
    with pytest.raises(ThinbitError, match="cannot be read"):
        read(file(f"cut.csv.{suffix}", packed[:-9]))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "prompt_id": "7", "messages": [USER, ANSWER]}, QA),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, QA),
        ({"system": "S", "messages": [USER, ANSWER]}, "<system>S" + QA),
        ({"prompt": "Q", "completion": "A"}, QA),
        ({"prompt": [USER], "completion": [ANSWER]}, QA),
        ({"prompt": "Q", "chosen": [USER, ANSWER], "rejected": [USER]}, QA),
        ({"question": "Q", "answer": "A", "messages": None}, QA),
        ({"instruction": "Q", "input": "", "output": "A"}, QA),
        ({"instruction": "Q", "input": "I", "output": "A"}, "<user>Q\n\nI<assistant>A"),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"], "start": [0]}}, "<user>C\n\nQ<assistant>A"),
        ({"messages": [USER, ANSWER | {"reasoning_content": "R"}]}, "<user>Q<assistant>R\nA"),
        ({"messages": [USER, {"role": "assistant", "tool_calls": [{"n": 1}]}]}, '<user>Q<assistant>[{"n": 1}]'),
        ({"text": "T", "target": 1}, "T"),
        ({"text": "T", "context": "C", "target": 1}, "T"),
        ({"prompt": "Q"}, "Q"),
    ],
)
def test_layouts_give_all_their_text_and_chats_go_through_the_template(file, tmp_path, record, expected):
    parquet.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read(file("a.jsonl", [record]), tmp_path / "a.parquet", template=TEMPLATE) == [expected] * 2


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "{{ messages[0].content }}"])
def test_a_chat_that_no_template_keeps_is_plain_text_and_the_user_is_told(file, template):
    found = read_text([file("a.jsonl", [{"messages": [USER, ANSWER]}])])
    assert found.for_language_model(tokenizer_with(template)) == ["Q\nA"]
    assert found.describe(5).endswith("no template keeps them whole: 1.")


def test_a_template_that_knows_reasoning_places_it(file):
    template = TEMPLATE.replace("{{ m.content }}", "({{ m.reasoning_content }}){{ m.content }}")
    path = file("a.jsonl", [{"messages": [ANSWER | {"reasoning": "R"}]}])
    assert read(path, template=template) == ["<assistant>(R)A"]


def test_fields_are_named_and_unread_ones_are_reported(file):
    path = file("a.jsonl", [{"id": "7", "prompt": "Why so?", "Best": "Because of this."}] * 2)
    assert read(path, fields=["best", "prompt"]) == ["Because of this.\nWhy so?"] * 2
    said = "Used 1,024 tokens of 2 records, from the field prompt. Fields that were not read: best."
    assert read_text([path]).describe(1024) == said
    assert "not read: best." in read_text([file("b.jsonl", [{"prompt": "问题", "best": "答案"}])]).describe(9)
    with pytest.raises(ThinbitError, match=r"line 1: lacks worst\. Its fields are 'id', 'prompt', 'Best'"):
        read(path, fields=["worst"])


def test_a_folder_and_several_paths(file, tmp_path):
    for name in ("d/b.txt", "d/README.md", "d/.git/c.txt", "d/photo.png", "last[1].txt"):
        file(name, f"{name}\nmore")
    file("d/a/a.jsonl", ["one\ntwo"])
    found = read_text([tmp_path / "d", tmp_path / "last[1].txt"])
    assert found.for_encoder() == ["one\ntwo", "d/b.txt", "more", "last[1].txt", "more"]
    assert found.describe(9) == "Used 9 tokens of 1 record and 2 plain text files."


def test_one_path_needs_no_list(file):
    path = file("a.txt", "one\ntwo")
    assert read_text(path).for_encoder() == read_text(str(path)).for_encoder() == ["one", "two"]
    assert read_text(None) is None


def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=('{"text": "one"}\n' * 9000,)).start()
    assert read(tmp_path / "pipe") == ["one"] * 9000


def test_a_data_set_gives_its_training_split_or_the_named_one(file, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split in ("test", "train"):
        file(f"set/{split}.jsonl", [{"text": f"{split} {index}"} for index in range(50)])
    assert read(dataset=f"{tmp_path}/set::test")[-1] == "test 49"
    datasets.Dataset.from_dict({"text": ["saved"]}).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == ["saved"]
    monkeypatch.setattr(text, "MAX_CHARACTERS", 2 * (text.RECORD_OVERHEAD + 7))
    assert read(dataset=f"{tmp_path}/set") == ["train 0", "train 1", "train 2"]
    with pytest.raises(ThinbitError, match=r"no split 'dev'\. It has train, test"):
        read(dataset=f"{tmp_path}/set::dev")


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8"), max_size=40).map("x".__add__), min_size=1, max_size=8),
    chunk=st.integers(1, 50),
    indent=st.sampled_from([None, 1]),
)
def test_where_a_chunk_ends_changes_nothing(tmp_path_factory, texts, chunk, indent):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(json.dumps([{"n": -1.5e-7, "ok": False, "text": each} for each in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK", chunk)
        assert [record.value["text"] for record in records.read_path(path)] == texts


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_large_file_gives_an_even_sample_in_bounded_memory(file, monkeypatch, name):
    lines = [f"{index:05} {'word ' * 400}end" for index in range(4000)]
    as_json = {"a.jsonl": [{"text": line} for line in lines], "a.json": json.dumps(lines)}
    path = file(name, as_json.get(name) or "\n".join(["text"] * (name == "a.csv") + lines))
    monkeypatch.setattr(text, "MAX_CHARACTERS", 400_000)
    monkeypatch.setattr(records, "HEAD_BYTES", 1 << 16)
    read_text([file("warm.txt", "The first call loads the detector.")])
    tracemalloc.start()
    try:
        kept, peak = read_text([path]).for_encoder(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert set(kept) <= set(lines) and 100 <= len(kept) <= 200 and peak < path.stat().st_size / 2
    assert {int(line[:5]) // 1000 for line in kept} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n\t", "holds no text"),
        ("a.jsonl", b'{"text": " "}', "holds no text"),
        ("a.csv", b"id,text\n", "holds no text"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'text holds the unknown keys 0, 1.*orient="records"'),
        ("a.jsonl", b'{"conversation": [{"human": "a", "bot": "b"}]}', "line 1: conversation holds the unknown keys"),
        ("a.txt", b"one\n" * 300_000 + b"caf\xe9 two", r"starts as utf-8, but is not at .*caf\\xe9"),
        ("a.txt", bytes(range(256)) * 4, "is not text"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n7', "line 2: 7 is no record"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"},\n]', "line 3: .*a comma follows the last item"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}\n]', "line 3: .*comma or ] is missing"),
        ("a.json", b'[\n{"id": 1,\n"text": a}]', "line 3: is not valid JSON"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.txt", b'{"text": "a"}\n{"id": 1, "body": "b"}', "line 2: has no known layout. Its fields are 'id', 'body'"),
        ("a.csv", b"id,text\n1,a\n2,b, c", "line 3: .*3 cells under 2 headings"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2: is not a valid row"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_text_is_refused_with_its_cause(file, name, data, message):
    with pytest.raises(ThinbitError, match=message):
        read(file(name, data))
