"""Model cards, uploads to a stand-in for the hub, and the commands' exports."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import gguf_cases
import pytest
from gguf import GGUFReader
from huggingface_hub import ModelCard
from manual import follow
from support import save_with_tokenizer, tiny

import thinbit as library

SOURCE_CARD = "---\nlicense: mit\ntags:\n- chat\n---\n\n# Small\n\nIt speaks Français.\n"


@pytest.fixture
def source(thinbit):
    folder = save_with_tokenizer(tiny("llama", num_hidden_layers=1, intermediate_size=128), Path("small"))
    Path(folder, "README.md").write_text(SOURCE_CARD, "utf-8")
    return str(folder)


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's API that an upload of small files uses."""

    def do_GET(self):
        files = self.server.files
        if "whoami" in self.path:
            known = self.headers["Authorization"] == "Bearer secret"
            self.reply({"name": "me", "type": "user", "auth": {}}, 200 if known else 401)
        elif "/tree/" in self.path:
            self.reply([{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])
        else:
            self.reply({"id": "me/model", "private": self.server.private}, 200 if files else 404)

    def do_POST(self):
        body, address = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/me/model"
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            self.reply({"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]})
        elif "/commit/" in self.path and self.server.full:
            self.reply({"error": "No room"}, 403)
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{address}/commit/0", "commitOid": "0"})
        else:
            self.server.requests.append(json.loads(body))
            self.reply({"url": address})

    def reply(self, content, code=200):
        self.send_response(code)
        self.send_header("X-Error-Code", "RepoNotFound" if code == 404 else "")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests, server.full, server.private = {}, [], False, True
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "secret")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_card_keeps_the_sources_and_gives_what_tuning_measured(thinbit, source, scripted):
    result = thinbit("tune", source, "--out", "out", "--budget", "0.5", "--effort", "fast", "--json")
    card = ModelCard.load("out/README.md")
    assert card.data.license == "mit" and card.data.tags == ["chat", "thinbit"] and card.data.base_model is None
    assert f"{result['error']:.3g} (budget 0.5)" in card.text and card.text.endswith("It speaks Français.\n")
    assert f"{result['speed'] / result['float_speed']:.2f}x the speed" in card.text
    assert f"{Path('out/model.safetensors').stat().st_size / 1e6:.1f} MB on disk" in card.text
    library.save(library.load("out"), "again")
    assert Path("again/README.md").read_text("utf-8").count("# Quantized with thinbit") == 1


@pytest.mark.parametrize(
    "content",
    [
        SOURCE_CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE_CARD.replace("mit", "[mit").encode(),
        b"Fran\xe7ais",
    ],
)
def test_any_source_card_is_kept_and_nothing_unmeasured_is_claimed(thinbit, source, content):
    Path(source, "README.md").write_bytes(content)
    thinbit("quantize", source, "--scheme", "int8", "--out", "out")
    card = Path("out/README.md").read_bytes()
    assert b"were not measured" in card and content.splitlines()[-1] in card and card.count(b"license") <= 1


def test_an_upload_holds_the_folder_and_replaces_an_earlier_ones_model(thinbit, source, hub):
    hub.files |= {"thinbit.json": b"", "model-00001-of-00002.safetensors": b"", "notes.txt": b"mine"}
    hub.files |= {"chat_template.jinja": b"another model's", "preprocessor_config.json": b"{}"}
    out = thinbit("quantize", source, "--scheme", "int8", "--out", "out", "--push-to-hub", "me/model", "--private")
    assert hub.files == {"notes.txt": b"mine", **{file.name: file.read_bytes() for file in Path("out").iterdir()}}
    assert "/me/model" in out and "private" in json.dumps(hub.requests[0])


def test_data_and_logs_beside_the_source_are_not_uploaded_and_the_rest_opens(thinbit, source, hub):
    Path(source, "wandb").mkdir()
    for name in ("train.jsonl", "wandb/config.yaml", "LICENSE"):
        Path(source, name).write_text("text")
    out = thinbit("quantize", source, "--scheme", "int8", "--out", "out", "--push-to-hub", "me/model")
    assert "LICENSE" in hub.files and "LICENSE" in out and "data or logs: train.jsonl, wandb/config.yaml" in out
    Path("download").mkdir()
    for name, content in hub.files.items():
        Path("download", name).write_bytes(content)
    assert not Path("download/train.jsonl").exists() and Path("out/train.jsonl").exists()
    options = ("--prompt", "Hello", "--max-new-tokens", "3", "--json")
    assert thinbit("generate", "download", *options)["tokens"] == thinbit("generate", "out", *options)["tokens"]


def test_an_upload_that_cannot_work_is_refused_first(refusal, source, hub, monkeypatch):
    command = ("quantize", source, "--scheme", "int8", "--out", "out")
    assert "--push-to-hub" in refusal(*command, "--private")
    assert "not a repository's name" in refusal(*command, "--push-to-hub", "a/b/c")
    hub.files["model.safetensors"] = b"float weights"
    assert "holds 'model.safetensors'" in refusal(*command, "--push-to-hub", "me/model")
    hub.files["thinbit.json"], hub.private = b"", False
    assert "exists and is public" in refusal(*command, "--push-to-hub", "me/model", "--private")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    assert "hf auth login" in refusal(*command, "--push-to-hub", "me/model")


def test_a_failed_upload_keeps_the_folder(thinbit, source, hub):
    hub.full = True
    with pytest.raises(AssertionError, match="The model is in"):
        thinbit("quantize", source, "--scheme", "int8", "--out", "out", "--push-to-hub", "model")
    assert library.Plan.of(library.load("out"))["lm_head"].scheme == "int8"


def test_embeddings_are_quantized_when_asked(thinbit):
    save_with_tokenizer(tiny("llama", tie_word_embeddings=False), Path("untied"))
    for flags, scheme in (((), "float"), (("--embeddings",), "int8")):
        thinbit("quantize", "untied", "--scheme", "int8", "--out", "out", *flags)
        assert library.Plan.of(library.load("out"))["model.embed_tokens"].scheme == scheme


def test_vllm_is_offered_only_for_what_it_runs(thinbit, refusal, source):
    command = ("quantize", source, "--out", "out", "--json", "--scheme")
    assert thinbit(*command, "fp8+fp8", "--for", "vllm")["run"] == "vllm serve out"
    assert thinbit(*command, "mxfp6", "--format", "compressed-tensors")["run"].startswith("thinbit generate")
    assert "vllm opens compressed-tensors" in refusal(*command, "int8", "--for", "vllm", "--format", "gguf")


def test_the_guide_to_vllm_runs(source, scripted):
    others = []
    commands, _ = follow("docs/guides/vllm.md", {"HuggingFaceTB/SmolLM2-135M-Instruct": source}, others.append)
    assert commands and [words[:2] for words in others if words[0] == "vllm"] == [["vllm", "serve"]]
    assert json.loads(Path(others[0][2], "thinbit.json").read_text())["served"]


@pytest.fixture
def for_gguf(thinbit):
    gguf_cases.build("smollm2", tie_word_embeddings=False).save_pretrained("small")
    gguf_cases.tokenizer_of().save_pretrained("small")
    Path("text.txt").write_text(gguf_cases.PROSE * 4, "utf-8")
    return "small"


def block_types(file):
    return {tensor.tensor_type.name for tensor in GGUFReader(file).tensors if len(tensor.shape) > 1}


def test_gguf_is_a_folder_or_one_file_and_replaces_only_its_own(thinbit, refusal, for_gguf):
    command = ("quantize", for_gguf, "--for", "llama.cpp", "--json", "--scheme")
    result = thinbit(*command, "int4:g32:sym", "--out", "out")
    assert result["run"] == "llama-server --model out/model.gguf" and block_types("out/model.gguf") == {"Q4_0"}
    assert result["bytes"] == Path("out/model.gguf").stat().st_size and "llama.cpp" in Path("out/README.md").read_text()
    for scheme, block_type in (("int4:g32", "Q4_1"), ("int8:g32", "Q8_0")):
        thinbit(*command, scheme, "--out", "one.gguf")
        assert block_types("one.gguf") == {block_type}
    Path("mine.gguf").write_text("something else")
    assert "exists" in refusal(*command, "int8", "--out", "mine.gguf")
    assert "no type for fp8" in refusal(*command, "fp8", "--out", "new")
    assert "--format gguf" in refusal("quantize", for_gguf, "--scheme", "int8", "--out", "new.gguf")
    for path in ("out", "one.gguf"):
        assert "llama.cpp runs" in refusal("generate", path, "--prompt", "Hi")


def test_a_folder_that_is_named_like_a_gguf_file_is_said_to_be_none(tmp_path):
    with pytest.warns(UserWarning, match="folder of safetensors"):
        library.save(tiny("llama"), tmp_path / "model.gguf")


def test_tuning_for_llama_cpp_counts_the_files_bytes_and_times_nothing(thinbit, refusal, for_gguf):
    command = ("tune", for_gguf, "--for", "llama.cpp", "--text", "text.txt", "--effort", "fast", "--out", "out")
    result = thinbit(*command, "--bits", "6.5", "--json")
    matrices = [tensor for tensor in GGUFReader("out/model.gguf").tensors if len(tensor.shape) > 1]
    bits = 8 * sum(tensor.n_bytes for tensor in matrices) / sum(tensor.n_elements for tensor in matrices)
    assert 6 < bits <= 6.5 and result["bits"] == pytest.approx(bits) and len(block_types("out/model.gguf")) > 1
    assert result["speed"] is None and result["kernels_timed"] == 0 and result["error"] > 0
    assert "Nothing was timed" in thinbit(*command, "--budget", "1e9") and block_types("out/model.gguf") == {"Q4_0"}
    assert "--report" in refusal(*command, "--report", "report.html")
