import io
import os
import shlex
import shutil

import pytest
import torch
from support import save_with_tokenizer, tiny
from transformers import AutoTokenizer

START = ["startup_seconds", "first_token_seconds"]
TEMPLATES = {
    "chat": "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}",
    "deaf": "{{ messages[-1].content }}",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    made = dict.fromkeys(("llama", *TEMPLATES), tiny("llama", vocab_size=257, tie_word_embeddings=False))
    made |= {"gpt2": tiny("gpt2"), "few_ids": tiny("llama", vocab_size=20)}
    paths = {name: save_with_tokenizer(model, folder / name) for name, model in made.items()}
    for name, template in TEMPLATES.items():
        (folder / name / "chat_template.jinja").write_text(template)
    return paths


@pytest.fixture
def generate(thinbit, models):
    return lambda line, model="llama": thinbit("generate", models[model], "--max-new-tokens", "8", *shlex.split(line))


def test_one_prompt_streams_its_text_and_nothing_else(generate, thinbit):
    result = generate("--prompt Hello --json")
    assert list(result) == ["text", "tokens", "prompt_tokens", "tokens_per_second", "loop", "notes", *START]
    assert generate("--prompt Hello") == result["text"] + "\n"
    speed, start = thinbit.err.splitlines()
    assert speed.startswith("[8 tokens, ") and speed.endswith("tokens/s, fused loop]") and "start-up" in start


def test_each_answer_of_a_batch_is_that_of_its_prompt_alone(generate):
    alone = {prompt: generate(f"--prompt {prompt} --json") for prompt in ("Hi", "Goodbye")}
    answers = generate("--prompt Hi --prompt Goodbye --json")["answers"]
    assert [(each["prompt"], each["tokens"], each["prompt_tokens"]) for each in answers] == [
        (prompt, result["tokens"], len(prompt)) for prompt, result in alone.items()
    ]
    expected = f"> Hi\n{alone['Hi']['text']}\n\n> Goodbye\n{alone['Goodbye']['text']}\n"
    assert generate("--prompt Hi --prompt Goodbye") == expected


@pytest.mark.parametrize("option", ["--top-k 1", "--top-p 1e-6"])
def test_sampling_among_one_token_is_greedy(generate, option):
    greedy, free, narrow = (
        generate(f"--prompt Hi --json {line}")["tokens"]
        for line in ("", "--temperature 2", f"--temperature 2 {option}")
    )
    assert narrow == greedy != free


def test_stop_tokens_add_to_the_models_own(generate, thinbit, models, tmp_path):
    tokens = generate("--prompt Hi --json")["tokens"]
    expected, unused = tokens[: tokens.index(tokens[3]) + 1], min(set(range(1, 257)) - set(tokens))
    assert generate(f"--prompt Hi --json --stop-token {unused} --stop-token {tokens[3]}")["tokens"] == expected

    shutil.copytree(models["llama"], tmp_path / "ends")
    (tmp_path / "ends/generation_config.json").write_text(f'{{"eos_token_id": [0, {tokens[3]}]}}')
    assert thinbit("generate", "ends", "--prompt", "Hi", "--json", "--stop-token", str(unused))["tokens"] == expected


def test_system_message_goes_through_the_template(generate):
    chat = generate("--prompt Hi --system 'Be brief' --json", "chat")
    spelt = generate("--prompt 'system:Be brief;user:Hi;' --raw --json", "chat")
    assert (chat["tokens"], chat["prompt_tokens"]) == (spelt["tokens"], 24)


def test_notes_reach_stderr_and_json(generate, thinbit):
    (note,) = generate("--prompt Hi --json", "gpt2")["notes"]
    generate("--prompt Hi", "gpt2")
    assert "no reader for GPT2LMHeadModel" in note and thinbit.err.splitlines()[2:] == [f"[{note}]"]


def test_out_of_memory_names_flags(refusal, models, monkeypatch):
    monkeypatch.setattr("thinbit.llm.kv_cache.total_memory", lambda _: 1)
    line = refusal("generate", models["llama"], "--prompt", "Hi")
    assert "--max-new-tokens" in line and "--kv-cache fp8" in line and "_" not in line
    line = refusal("tune", models["llama"], "--out", "out")
    assert "--new-tokens" in line and "kv" not in line


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{llama} --top-k 5", "--temperature: is 0, so --top-k and --top-p would"),
        ("{llama} --temperature 1 --top-p 1.5", "--top-p: got 1.5"),
        ("{llama} --temperature 1 --top-p nan", "--top-p: got nan"),
        ("{llama} --top-k 0", "--top-k"),
        ("{llama} --stop-token 257", "from 0 to 256"),
        ("{llama} --kv-cache int4", "--kv-cache"),
        ("{llama} --prompt ' '", "--prompt: is empty"),
        ("{llama} --system Brief", "no chat template"),
        ("{deaf} --system Brief", "ignores it"),
        ("{chat} --system Brief --raw", "Drop one"),
        ("{chat} --template-arg enable_thinkng=false", "--template-arg: the chat template has no variable"),
        ("{chat} --system ''", "--system: is empty"),
        ("{gpt2} --kv-cache fp8", "--kv-cache: fp8 needs"),
        ("{gpt2} --max-new-tokens 999", "lower --max-new-tokens."),
        ("{few_ids}", "--prompt: the prompt holds"),
        ("./top_k/max_new_tokens", "./top_k/max_new_tokens: no such folder"),
    ],
)
def test_mistake_names_the_flag(refusal, models, line, words):
    assert words in refusal("generate", *shlex.split(line.format(**models)), "--prompt", "Hi")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffHi \r\n\r\nGood, bye\r\n"),
        ("a.jsonl", '"Hi"\n{}\n{"id": 2, "Prompt": "Good, bye", "answer": "left out"}'),
        (
            "a.json",
            '[{"text": "Hi"}, {"messages": [{"from": "human", "value": "Good, bye"}, {"from": "gpt", "value": "a"}]}]',
        ),
        ("a.json", '{"question": ["Hi", "Good, bye"], "answer": ["a", "b"]}'),
        ("a.json", '[{"role": "user", "content": "Hi"}, {"role": "user", "content": "Good, bye"}]'),
        ("a.csv", "id;question;answer\n1;Hi;a\n;;\n2;Good, bye;b\n"),
    ],
)
def test_a_file_of_prompts_is_answered_as_a_batch(generate, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    expected = generate("--prompt Hi --prompt 'Good, bye' --json", "chat")["answers"]
    assert generate(f"--prompts {name} --json", "chat")["answers"] == expected


def test_a_records_system_message_replaces_the_flags(generate, tmp_path):
    (tmp_path / "a.csv").write_text("system,ask\nBe brief,Hi\n,\n,Hi\n")
    result = generate("--prompts a.csv --field ask --system Talk --json", "chat")
    answers = result["answers"]
    assert "skipped: 1, from a.csv, line 3" in result["notes"][0]
    assert [each["prompt_tokens"] for each in answers] == [len(f"system:{x};user:Hi;") for x in ("Be brief", "Talk")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no prompt"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "the role 'usr'"),
        ('{"prompt": "a"}\n{"prompt": "", "id": 2}', "line 2: has no prompt"),
        ('[{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]', "is one message of a chat"),
        ('[{"from": "human", "value": "u", "text": "u"},\n{"from": "gpt", "text": "a"}]', "line 2: is one message"),
        ('{"instruction": ["a", "b"], "input": ["c", "d"]}', "holds several lists"),
        ('{"ask": "a"}', "Its fields are 'ask'. Name those that hold the text with --field"),
        (f"a\n\n{'b' * 3000}", "line 3: the prompt's 3000 tokens"),
    ],
)
def test_a_fault_in_a_file_of_prompts_names_its_line(refusal, models, tmp_path, content, words):
    (tmp_path / "a.txt").write_text(content)
    assert words in refusal("generate", models["llama"], "--prompts", "a.txt")


def piped(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_standard_input_is_one_prompt(generate, refusal, models, monkeypatch):
    piped(monkeypatch, "Two\r\nlines\n")
    assert generate("--json")["tokens"] == generate("--prompt 'Two\nlines' --json")["tokens"]
    assert "no prompt" in refusal("generate", models["llama"])


def test_a_stop_string_ends_each_kind_of_answer(generate, tmp_path):
    (tmp_path / "a.txt").write_text("Hi")
    text = generate("--prompt Hi --max-new-tokens 32 --json")["text"]
    stop = next(each for each in text[3:] if each.isascii() and each.isalnum())
    expected, flags = text.partition(stop)[0], f"--max-new-tokens 32 --stop {stop}"
    alone, (listed,) = generate(f"--prompt Hi {flags} --json"), generate(f"--prompts a.txt {flags} --json")["answers"]
    assert generate(f"--prompt Hi {flags}") == f"{expected}\n" and alone["text"] == listed["text"] == expected
    assert alone["tokens"] == listed["tokens"] and len(alone["tokens"]) < 32


def test_an_answer_follows_a_schema(generate, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}')
    assert generate("--prompt Hi --json-schema schema.json") in ('"yes"\n', '"no"\n')


def test_chat_remembers_until_it_is_cleared(generate, thinbit, models, monkeypatch):
    first = generate("--prompt Hi --system S --json", "chat")["text"]
    history = shlex.quote(f"system:S;user:Hi;assistant:{first};user:And\nyou?;")
    second = generate(f"--prompt {history} --raw --json", "chat")["text"]
    chat = ("chat", models["chat"], "--system", "S", "--max-new-tokens", "8")
    piped(monkeypatch, "Hi\n\nAnd\\\nyou?\n/clear\nHi\n/exit\nunread\n")
    assert thinbit(*chat) == f"{first}\n{second}\n{first}\n"
    piped(monkeypatch, "Hi")
    assert [each["content"] for each in thinbit(*chat, "--json")["messages"]] == ["S", "Hi", first]


def test_chat_leaves_out_the_turns_that_no_longer_fit(thinbit, refusal, models, monkeypatch):
    piped(monkeypatch, f"{'a' * 1100}\n{'b' * 1100}\n")
    thinbit("chat", models["chat"], "--max-new-tokens", "2")
    assert thinbit.err.count("first 2 messages no longer fit") == 1
    assert "no chat template" in refusal("chat", models["llama"])


def test_a_named_list_holds_a_prompt_in_each_item(generate, tmp_path):
    (tmp_path / "a.json").write_text('{"prompts": ["a", "b"]}')
    result = generate("--prompts a.json --field prompts --json")
    assert [each["prompt"] for each in result["answers"]] == ["a", "b"] and "a prompt each" in result["notes"][0]


@pytest.mark.parametrize("flags", [(), ("--field", "question")])
def test_a_piped_table_is_refused(refusal, models, flags):
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        pipe.write("id,question,answer\n1,a,x\n")
        pipe.close()
        assert "ends in .csv" in refusal("generate", models["llama"], "--prompts", f"/dev/fd/{reading}", *flags)


def test_piped_text_beside_a_prompt_gets_a_note_and_stays_in_the_pipe(generate, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as pipe:
        monkeypatch.setattr("sys.stdin", stdin)
        assert generate("--prompt Hi --json")["notes"] == []
        pipe.write(b"An article\n")
        assert "Standard input was not read" in generate("--prompt Hi --json")["notes"][0]
        assert stdin.readline() == "An article\n"


def test_chat_reads_a_file_from_notepad(thinbit, refusal, models, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\na\\\r\nb\r\n"), newline="\n"))
    messages = thinbit("chat", models["chat"], "--max-new-tokens", "2", "--json")["messages"]
    assert [each["content"] for each in messages[::2]] == ["hi", "a\nb"] and "cut at --max-new-tokens" in thinbit.err
    assert "Did you mean 'enable_thinking'" in refusal("chat", models["chat"], "--template-arg", "enable_thinkng=0")


def test_a_stop_string_may_be_a_special_token(generate, thinbit, models, tmp_path, monkeypatch):
    tokens = generate("--prompt Hi --json", "chat")["tokens"]
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(models["chat"], tmp_path / "special"))
    place = next(place for place, token in enumerate(tokens) if tokenizer.decode(token) not in "user:Hi;")
    stop = tokenizer.convert_ids_to_tokens(tokens[place])
    tokenizer.add_tokens([stop], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "special")
    (tmp_path / "a.txt").write_text("Hi")
    flags = ("special", f"--stop={stop}", "--max-new-tokens", "8", "--json")
    assert thinbit("generate", *flags, "--prompts", "a.txt")["answers"][0]["tokens"] == tokens[: place + 1]
    piped(monkeypatch, "Hi")
    thinbit("chat", *flags)
    assert f"[{place + 1} tokens" in thinbit.err
