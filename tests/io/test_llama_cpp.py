"""GGUF files in real llama.cpp. These run where its programs are on PATH."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from gguf_cases import AWKWARD, MODELS, PROSE, TOKENIZERS, build, export, tokenizer_of

import thinbit

PROGRAMS = ("llama-tokenize", "llama-perplexity", "llama-completion")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason="needs llama.cpp on PATH")
CONTEXT = 64


def run(program, file, *arguments):
    command = [program, "-m", *map(str, (file, *arguments))]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def log_probabilities(file):
    """Of the second half of one context, without its last token. Also returns the context's tokens."""
    text, out = file.with_name("text.txt"), file.with_name("logits.bin")
    text.write_text(PROSE * 3)
    options = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-t", 1, "--no-warmup", "-fit", "off")
    run("llama-perplexity", file, "-f", text, "--kl-divergence-base", out, *options)
    data = out.read_bytes()
    ids = np.frombuffer(data, np.int32, CONTEXT, offset=20)
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return torch.tensor(ids).long(), torch.tensor(rows[:, 4:] * scale + least)


@torch.no_grad()
def logit_errors(model, file):
    """For each token, relative to the spread of the model's own logits."""
    ids, actual = log_probabilities(file)
    expected = model(ids[None]).logits[0, CONTEXT // 2 : -1].float().log_softmax(-1)
    expected = expected.maximum(expected.amax(1, keepdim=True) - 16)  # llama.cpp's file stops there
    return (actual - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)


@pytest.mark.parametrize("family", MODELS)
def test_a_float_model_computes_what_transformers_does(family, tmp_path):
    model = build(family)
    file, _ = export(model, tokenizer_of(), tmp_path)
    assert logit_errors(model, file).quantile(0.9) < 0.005  # its KV cache is float16


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama3", "int4:g32:sym"),
        ("smollm2", "int5:g32:sym"),
        ("biases", "int5:g64"),
        ("qwen3", "int4:g64"),
        ("gemma3", "int8"),
        ("granite_moe", "int4:g32"),
        ("qwen3_moe", "mxfp4"),
    ],
)
def test_a_quantized_model_computes_what_thinbit_does(family, scheme, tmp_path):
    model = build(family)
    thinbit.fuse(model)
    thinbit.quantize(model, scheme)
    file, _ = export(model, tokenizer_of(), tmp_path)
    assert logit_errors(model, file).median() < 0.04  # it rounds activations to 8 bits, which may change a route


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokens_are_those_of_transformers(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    file, _ = export(build("smollm2", num_hidden_layers=1), tokenizer, tmp_path)
    (tmp_path / "text.txt").write_bytes(AWKWARD.encode())
    ids = run("llama-tokenize", file, "-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer(AWKWARD).input_ids


def test_a_chat_goes_through_the_template(tmp_path):
    tokenizer = tokenizer_of()
    tokenizer.chat_template = (
        "{% for m in messages %}<tool>{{ m.role }} says {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<tool>over to you{% endif %}"
    )
    file, _ = export(build("smollm2"), tokenizer, tmp_path)
    cache = tmp_path / "prompt.bin"  # its log may be cut short when it exits
    run("llama-completion", file, "--jinja", "--single-turn", "-p", "Hi", "-n", 2, "-t", 1, "--prompt-cache", cache)
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    count, *ids = np.fromfile(cache, np.int32, 1 + len(expected), offset=8).tolist()
    assert count >= len(expected) - 1 and ids[:count] == expected[:count]  # it may keep the last token back
