"""The three commands on the GPU, with a model in bfloat16."""

import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import build
from support import save_with_tokenizer

from thinbit.cli.main import run

openai = pytest.importorskip("openai")
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}


@pytest.fixture
def saved(tmp_path):
    model = build("llama2", vocab_size=257, max_position_embeddings=512).to(torch.bfloat16)
    save_with_tokenizer(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    return str(tmp_path), model.float()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_concurrent_requests_get_the_models_logprobs_and_their_schema(saved):
    folder, model = saved
    command = [sys.executable, "-m", "thinbit", "serve", folder, "--port", "0", "--max-running", "8", "--json"]
    with subprocess.Popen([*command, "--draft", "ngram"], stdout=subprocess.PIPE) as process:
        try:
            ready = json.loads(process.stdout.readline())
            client = openai.OpenAI(base_url=ready["url"], api_key="none", max_retries=0, timeout=100)

            def ask(seed):
                ids = torch.randint(1, 257, (5 + 20 * seed,), generator=torch.Generator().manual_seed(seed))
                scored = client.completions.create(model=folder, prompt=ids.tolist(), echo=True, logprobs=1, seed=seed)
                expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
                found = torch.tensor(scored.choices[0].logprobs.token_logprobs[1 : len(ids)])
                messages = [{"role": "user", "content": "ab" * seed}]
                chat = client.chat.completions.create(model=folder, messages=messages, response_format=SCHEMA)
                return ((found - expected).norm() / (expected - expected.mean()).norm()).item(), chat.choices[0]

            with ThreadPoolExecutor(12) as pool:
                errors, choices = zip(*pool.map(ask, range(1, 13)), strict=True)
            assert ready["loop"] == "fused" and max(errors) < 0.1
            assert {each.message.content for each in choices} <= {'"yes"', '"no"'}
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_file_of_prompts_and_a_chat_give_the_same_answer(saved, tmp_path, capsys, monkeypatch):
    def result(*arguments):
        assert run([*arguments, saved[0], "--max-new-tokens", "6", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "prompts.txt").write_text("Hello\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    (answer,) = result("generate", "--prompts", str(tmp_path / "prompts.txt"))["answers"]
    assert result("chat")["messages"][-1]["content"] == answer["text"] != ""
