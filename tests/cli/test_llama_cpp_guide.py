"""The guide to llama.cpp runs as it is written, in real llama.cpp where that is on PATH."""

import shutil
import subprocess
from pathlib import Path

import gguf
from gguf_cases import PROSE, build, tokenizer_of
from manual import follow


def test_the_guide_runs(tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    tokenizer = tokenizer_of()
    tokenizer.chat_template = "{% for message in messages %}<tool>{{ message.content }}<end>{% endfor %}"
    for part in (build("smollm2", num_hidden_layers=1), tokenizer):
        part.save_pretrained("small")
    Path("wiki.txt").write_text("".join(f"{index} {PROSE}" for index in range(30)))

    def llama_cpp(words):
        assert Path(words[words.index("-m") + 1]).is_file()
        if shutil.which(words[0]):
            subprocess.run([*words, "-t", "1"], stdin=subprocess.DEVNULL, timeout=120, check=True)

    follow("docs/guides/llama-cpp.md", {"HuggingFaceTB/SmolLM2-135M-Instruct": "small"}, llama_cpp)
    for file, bits in (("smol/model.gguf", 5.5), ("smol-q8.gguf", 8.5)):
        matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1]
        mean = 8 * sum(each.n_bytes for each in matrices) / sum(each.n_elements for each in matrices)
        assert bits - 1 < mean <= bits
