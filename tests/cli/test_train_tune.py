import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from sweeps import LLAMA, ScriptedDevice, write_config

from thinbit.cli.main import run
from thinbit.models.presets import find_config, instantiate

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """A stand-in that has one model's config, and takes commits."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.path == "/me/tiny/resolve/main/config.json":
            return self.reply(200, LLAMA, {"ETag": '"config"', "X-Repo-Commit": COMMIT})
        return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})

    do_GET = do_HEAD

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append(self.path)
        if self.headers["Authorization"] != "Bearer hf_fake" or (hub.broken and "/commit/" in self.path):
            return self.reply(403, {"error": "refused"})
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            return self.reply(200, {"url": f"{hub.address}/me/results"})
        if "/preupload/" in self.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply(200, {"files": files})
        entries = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
        hub.files = {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
        return self.reply(200, {"commitUrl": f"{hub.address}/me/results/commit/{COMMIT}", "commitOid": COMMIT})

    def reply(self, status, content, headers=()):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    """huggingface_hub read its variables when it was imported, so its constants are set too."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.requests, server.broken = f"http://127.0.0.1:{server.server_port}", [], False
        for name, value in {
            "HF_ENDPOINT": server.address,
            "HF_TOKEN": "hf_fake",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }.items():
            monkeypatch.setenv(name, value)
        constants = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_name_is_swept_from_its_config_alone_and_the_printed_lines_run(thinbit, hub, tmp_path):
    options = "--micro-batch 2 --context 8 --precision bf16,mxfp8 --tokens 20B --price 2.99 --no-products"
    out = thinbit("train-tune", "me/tiny", *options.split())
    written = json.loads(Path("train-tune/tune_results.json").read_text())
    assert all(path.endswith("/config.json") for path in hub.requests)
    assert (written["format"], written["version"], written["peak"]["source"]) == ("thinbit-train-tune", 1, "measured")
    assert [(row["status"], row["converted_layers"]) for row in written["trials"]] == [("ok", None), ("ok", 14)]
    assert all(f"{row['tokens_per_second']:,.0f}" in out and row["peak_bytes"] > 1e7 for row in written["trials"])
    assert "emulated" in out and Path("train-tune/tune_results.png").read_bytes().startswith(b"\x89PNG")

    model = instantiate(find_config(write_config(tmp_path)), torch.float32, torch.device("cpu"))
    lines = out.partition("To apply it:")[2].partition("Took")[0]
    exec("if True:" + lines, scope := {"model": model.train().requires_grad_()})
    tokens = torch.randint(128, (scope["micro_batch"], scope["context"]))
    assert scope["train_step"](tokens) > scope["train_step"](tokens)


def test_a_failed_upload_loses_nothing_and_the_same_command_only_uploads(thinbit, hub, monkeypatch, capsys):
    device, arguments = ScriptedDevice(monkeypatch), ["train-tune", "llama-500m", "--push-to-hub", "me/results"]
    hub.broken = True
    assert run(arguments) == 1
    out, err = capsys.readouterr()
    assert "Winner" in out and err.count("\n") == 1 and "upload failed" in err and "The same command" in err

    hub.broken, device.tried = False, []
    results = thinbit(*arguments, "--json")
    assert not device.tried and thinbit.err.strip().endswith(COMMIT)
    assert hub.created.get("private") or hub.created.get("visibility") == "private"
    assert hub.files == {file.name: file.read_bytes() for file in Path("train-tune").iterdir()}
    assert json.loads(hub.files["tune_results.json"]) == results and len(hub.files) == 2


def test_a_sweep_in_which_nothing_runs_fails_after_its_table(thinbit, hub, monkeypatch, capsys):
    ScriptedDevice(monkeypatch).room = 1e9
    assert run(["train-tune", "llama-500m"]) == 1
    out, err = capsys.readouterr()
    assert "out of memory" in out and "no trial ran" in err and not hub.requests


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama-50m", "Did you mean 'llama-500m'?"),
        ("missing.json", "cannot be read"),
        ("./", "has no config.json"),
        ("llama-500m --micro-batch 8,0", "--micro-batch: '0'"),
        ("llama-500m --context 1k", "--context: '1k'"),
        ("gpt2.json --context 2048", "--context: 2048 exceeds the model's 1024"),
        ("llama-500m --precision fp9", "--precision: recipe 'fp9'"),
        ("llama-500m --tokens 20,000,000", "--tokens: '20'"),
        ("llama-500m --price nan", "--price: nan"),
        ("llama-500m --time-limit 0", "--time-limit: 0"),
        ("llama-500m --device tpu", "--device: 'tpu'"),
        ("llama-500m --push-to-hub a/b/c", "--push-to-hub: 'a/b/c'"),
        ("llama-500m --out gpt2.json", "is a file"),
        ("llama-500m --out other", "pass --fresh"),
    ],
)
def test_mistakes(refusal, arguments, message):
    Path("gpt2.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    Path("other").mkdir()
    Path("other/tune_results.json").write_text("{}")
    assert message in refusal("train-tune", *arguments.split())


def test_help_has_an_example(thinbit):
    assert "Example: thinbit train-tune llama-500m" in thinbit("train-tune", "--help")
