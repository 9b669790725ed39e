import shlex
import shutil

import pytest
import torch
from support import save_with_tokenizer, tiny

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
        ("{chat} --system ''", "--system: is empty"),
        ("{gpt2} --kv-cache fp8", "--kv-cache: fp8 needs"),
        ("{gpt2} --max-new-tokens 999", "lower --max-new-tokens."),
        ("{few_ids}", "--prompt: the prompt holds"),
        ("./top_k/max_new_tokens", "./top_k/max_new_tokens: no such folder"),
    ],
)
def test_mistake_names_the_flag(refusal, models, line, words):
    assert words in refusal("generate", *shlex.split(line.format(**models)), "--prompt", "Hi")
