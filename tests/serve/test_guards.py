"""Limits, failures and the end of the process. Every server is the test's own, on 127.0.0.1."""

import json
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest

from thinbit import ThinbitError
from thinbit.serve.server import bound_socket
from thinbit.serve.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
SHORT = {"model": "tiny", "prompt": "Hi", "temperature": 0, "max_tokens": 8}
ENDLESS = SHORT | {"max_tokens": 4000, "logit_bias": {"0": -100}}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}


def slowly(ids, scores):
    time.sleep(0.02)
    return scores


def test_each_bad_request_gets_its_error_and_harms_no_other(start):
    running = start(max_body=20_000, max_prompt_tokens=100, max_queue=8)
    before = running.client.completions.create(**SHORT).choices
    deep = json.loads('{"a":' * 700 + "1" + "}" * 700)
    image = {"type": "image_url", "image_url": {"url": f"{running.server.url}/models"}}
    for path, body, status, param in [
        (TEXT, b"{", 400, None),
        (TEXT, b"[]", 400, None),
        (TEXT, b"[" * 10_000, 400, None),
        (TEXT, b'{"prompt": "\\ud83d"}', 400, None),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (TEXT, {}, 400, "prompt"),
        (TEXT, {"prompt": ""}, 400, "prompt"),
        (TEXT, {"prompt": [1, 257]}, 400, "prompt"),
        (TEXT, {"prompt": "a" * 101}, 400, "prompt"),
        (TEXT, {"prompt": "a" * 9000}, 400, "prompt"),
        (TEXT, {"prompt": "a", "max_tokens": 4096}, 400, "prompt"),
        (TEXT, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
        (TEXT, {"prompt": ["a"] * 3, "n": 3}, 400, "n"),
        (TEXT, {"prompt": "a", "logit_bias": {"999": 1}}, 400, "logit_bias"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a", "min_tokens": 10}, 400, "min_tokens"),
        (TEXT, {"prompt": "a", "prompt_logprobs": 0}, 400, "prompt_logprobs"),
        (TEXT, {"prompt": "a", "skip_special_tokens": False}, 400, "skip_special_tokens"),
        (TEXT, {"prompt": "a", "max_completion_tokens": 99}, 400, "max_completion_tokens"),
        (CHAT, HI | {"echo": True}, 400, "echo"),
        (CHAT, HI | {"add_generation_prompt": False}, 400, "add_generation_prompt"),
        (CHAT, HI | {"ignore_eos": True, "response_format": {"type": "json_object"}}, 400, "ignore_eos"),
        (TEXT, {"prompt": "a", "model": "other"}, 404, "model"),
        (TEXT, {"prompt": "a" * 20_000}, 413, None),
        (TEXT, iter([b" " * 15_000] * 2), 413, None),
        (TEXT, None, 405, None),
        ("/v1/embeddings", {}, 404, None),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [image]}]}, 400, "messages.0.content"),
        (CHAT, HI | {"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs"),
        (CHAT, HI | {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, 400, "tool_choice"),
        (CHAT, HI | {"response_format": BAD_SCHEMA}, 400, "response_format"),
    ]:
        found, answer = running.send(path, body)
        assert (found, answer["error"]["param"], answer["error"]["type"]) == (status, param, "invalid_request_error")
    defaults = {"min_tokens": 0, "bad_words": [], "skip_special_tokens": True, "prompt_logprobs": None, "echo": False}
    continued = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 1}
    assert running.send(CHAT, HI | defaults | continued)[0] == 200
    # What refuses it first depends on the recursion limit, which torch.compile raises.
    nested = {"tools": [{"function": {"name": "f", "parameters": deep}}], "tool_choice": "required"}
    assert running.send(CHAT, HI | nested)[0] == 400
    assert running.client.completions.create(**SHORT, n=8).choices[:1] == before


def test_the_key_guards_the_api_and_without_one_other_hosts_pages_are_refused(start):
    running = start(api_key="sesame")
    assert running.client.completions.create(**SHORT).choices
    with pytest.raises(openai.AuthenticationError):
        running.client.with_options(api_key="sesam").models.list()
    assert running.send(TEXT, SHORT)[0] == running.send(CHAT, HI, Authorization="Bearer \xe9")[0] == 401
    running = start()
    statuses = [running.send(TEXT, SHORT, Origin=page)[0] for page in ("https://a.invalid", "http://localhost:3000")]
    assert statuses == [403, 200]


def test_a_full_queue_refuses_until_a_disconnect_frees_its_pages(start):
    running = start(max_queue=3, max_running=2)
    running.generator.processor = slowly
    connections = [running.connect() for _ in range(3)]
    for connection, stream in zip(connections, (True, False, True), strict=True):
        connection.request("POST", TEXT, json.dumps(ENDLESS | {"stream": stream}))
    running.wait_for(
        lambda now: (now["running"], now["waiting"]) == (2, 1) and now["free_tokens"] < now["cache_tokens"]
    )
    with pytest.raises(openai.RateLimitError):
        running.client.completions.create(**SHORT)
    for connection in connections:
        connection.close()
    running.wait_for(lambda now: now["running"] + now["waiting"] == 0 and now["free_tokens"] == now["cache_tokens"])
    assert len(running.client.completions.create(**SHORT, n=3).choices) == 3


def test_a_failure_in_the_middle_ends_only_its_own_request(start, monkeypatch):
    running = start()
    create, long = running.client.completions.create, ENDLESS | {"max_tokens": 300}
    expected = create(**long).choices[0].text
    runner = running.server.engine.scheduler.runner
    run = runner.run

    def short_of_memory(pieces, *rest):
        if any(list(piece.tokens[:1]) == [256] and piece.start == 0 for piece in pieces):
            raise MemoryError
        return run(pieces, *rest)

    monkeypatch.setattr(runner, "run", short_of_memory)
    bystander = create(**long, stream=True)
    status, answer = running.send(TEXT, {"prompt": [256, 1, 2], "stream": True})
    assert (status, answer["error"]["code"]) == (503, "out_of_memory")
    assert "".join(each.choices[0].text for each in bystander) == expected

    running.generator.processor = lambda ids, scores: slowly(ids, scores) * (1 if ids.shape[1] < 9 else float("nan"))
    stream = create(**long, stream=True)
    with pytest.raises(openai.APIError, match="NaN"):
        list(stream)


def test_a_scheduler_that_breaks_is_replaced(start, monkeypatch):
    running = start()
    monkeypatch.setattr(running.server.engine.scheduler, "step", lambda: 1 / 0)
    assert [running.send(TEXT, SHORT)[0] for _ in range(2)] == [500, 200]


def test_draining_ends_with_an_error_what_outlasts_it(start):
    running = start(drain_seconds=0.05)
    running.generator.processor = slowly
    stream = running.client.completions.create(**ENDLESS, stream=True)
    running.server.drain()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)


def test_sigterm_lets_a_stream_finish(folder):
    command = [sys.executable, "-m", "thinbit", "serve", folder, "--port", "0", "--device", "cpu", "--json"]
    with subprocess.Popen([*command, "--api-key", "k"], stdout=subprocess.PIPE) as process:
        try:
            ready = json.loads(process.stdout.readline())
            assert ready["url"].startswith("http://127.0.0.1:")
            options = ENDLESS | {"model": ready["model"], "max_tokens": 600, "stream_options": {"include_usage": True}}
            stream = openai.OpenAI(base_url=ready["url"], api_key="k").completions.create(**options, stream=True)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 600 and process.wait(30) == 0
        finally:
            process.kill()


def test_settings_that_cannot_work_are_refused():
    for options in ({"api_key": ""}, {"host": ""}):
        with pytest.raises(ThinbitError, match="is empty"):
            Settings(**options)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ThinbitError, match="already in use"),
        bound_socket(Settings(port=taken.getsockname()[1])),
    ):
        pass
