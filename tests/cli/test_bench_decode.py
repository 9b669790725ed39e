import copy
import csv
import itertools
import json
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import save_with_tokenizer, snapshot, tiny

from thinbit import dequantize, fuse, quantize
from thinbit.bench import decode
from thinbit.cli.main import run
from thinbit.models import presets

CPU = torch.device("cpu")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
}
TABLE, LINEARS, NORMS = 320 * 64, 2 * (128 + 64 + 256 + 128) * 64, 5 * 64


@pytest.fixture
def bench(thinbit, monkeypatch):
    monkeypatch.setattr("thinbit.bench.common.gc", SimpleNamespace(collect=lambda: None))  # it is most of the time
    Path("config.json").write_text(json.dumps(CONFIG))
    return lambda line: thinbit("bench", "decode", "--new-tokens", "2", *line.split())


def test_default_rows_are_printed_and_written(bench, monkeypatch):
    monkeypatch.setattr("thinbit.report.results.plot", lambda bars, *_: repr(bars).encode())
    out, written = bench("config.json"), json.loads(Path("bench/decode.json").read_text())
    names = "bf16 int8wo int8dq int4wo-64 float8wo float8dq-tensor float8dq-row mxfp8 mxfp6 mxfp4 nvfp4"
    with Path("bench/decode.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert " ".join(row["scheme"] for row in rows) == names == " ".join(row["scheme"] for row in written["results"])
    assert (
        written["weights"] == "random" and "random weights" in out and "nvfp4" in Path("bench/decode.png").read_text()
    )
    assert rows[-1]["peak_bytes"] == "" and not any(row["notes"] for row in rows)


def test_a_slow_scheme_gets_a_note(bench):
    assert "9 layers are slow" in bench("config.json --scheme fp8:2of4")


@pytest.mark.parametrize("tied", [False, True])
def test_rates_and_sizes(bench, monkeypatch, tied):
    # A tick for each step and one for the end: the first token takes 1 s, and the whole call 3 s.
    monkeypatch.setattr("thinbit.bench.decode.time", SimpleNamespace(perf_counter=itertools.count().__next__))
    Path("config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": tied}))
    (row,) = bench("config.json --scheme BF16 --batch 3 --prompt-tokens 5 --kv-cache fp8 --json")["results"]
    assert (row["scheme"], row["tokens_per_second"], row["first_token_seconds"]) == ("BF16", 2, 1)
    assert row["gigabytes_per_second"] * 1e9 == pytest.approx(2 * (TABLE + LINEARS + NORMS) * 2 / 3)
    assert row["model_bytes"] == pytest.approx(2 * ((2 - tied) * TABLE + LINEARS + NORMS), abs=100)
    assert row["kv_cache_bytes"] == 2 * 2 * 3 * 2 * 7 * (16 + 4)
    assert Path("bench/decode.png").read_bytes().startswith(b"\x89PNG")


def test_real_weights_score_as_in_eval(bench, thinbit, tmp_path):
    save_with_tokenizer(tiny("llama"), tmp_path / "real")
    Path("t.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    judged = "--text t.txt --tokens 128 --dtype float32 --json"
    result = bench(f"real --scheme mxfp4 --scheme float {judged}")
    thinbit("quantize", "real", "--scheme", "mxfp4", "--out", "out")
    (rounded, plain), scores = result["results"], thinbit("eval", "out", *judged.split())
    assert result["weights"] == "real" and plain["kl"] == 0
    assert (rounded["perplexity"], rounded["kl"], plain["perplexity"]) == pytest.approx(
        (scores["perplexity"], scores["kl"], scores["reference_perplexity"]), rel=1e-4
    )


def test_other_architecture_says_its_loop_and_what_stays_in_float(bench):
    Path("config.json").write_text(json.dumps(CONFIG | {"model_type": "olmoe", "num_experts": 8}))
    (row,) = bench("config.json --scheme int8 --batch 2 --json")["results"]
    assert (row["loop"], row["kv_cache_bytes"], row["gigabytes_per_second"]) == ("transformers", None, None)
    assert "through transformers" in row["notes"][0] and "in float: OlmoeTopKRouter" in row["notes"][-1]


def test_convert_gives_what_fuse_and_quantize_give():
    expected = tiny("llama", tie_word_embeddings=False).requires_grad_(False)
    model = decode.convert(copy.deepcopy(expected), "nvfp4", skip=["*.o_proj"])
    fuse(expected)
    quantize(expected, "nvfp4", skip=["*.o_proj"], search=False)
    assert snapshot(model) == snapshot(expected) and "lm_head.codes" in model.state_dict()


def test_random_model_has_the_initial_deviation_repeats_and_leaves_the_rng():
    config, state = tiny("llama", tie_word_embeddings=False, initializer_range=0.05).config, torch.get_rng_state()
    model = decode.random_model(config, "nvfp4", torch.bfloat16, CPU, skip=["*.o_proj"])
    assert torch.equal(state, torch.get_rng_state()) and "lm_head.codes" in model.state_dict()
    torch.manual_seed(1)
    assert snapshot(model) == snapshot(decode.random_model(config, "nvfp4", torch.bfloat16, CPU, skip=["*.o_proj"]))
    dequantize(model)
    deviations = [float(weight.std()) for weight in model.parameters() if weight.dim() == 2]
    assert deviations == pytest.approx([0.05] * (2 + 7 * config.num_hidden_layers), rel=0.1)


@pytest.mark.parametrize(("name", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("Llama-2-7B", 6_738_415_616)])
def test_built_in_architecture_has_the_published_size(name, parameters):
    model = presets.instantiate(presets.find_config(name), torch.bfloat16, torch.device("meta"))
    assert model.num_parameters() == parameters


def test_out_of_memory_loses_no_row_and_holds_no_model(thinbit, monkeypatch, capsys):
    models, measure = [], decode.measure

    def failing(model, workload):
        assert not any(earlier() is not None for earlier in models)
        models.append(weakref.ref(model.model.norm.weight))
        if len(models) == 2:
            assert len(json.loads(Path("bench/decode.json").read_text())["results"]) == 1
            raise torch.OutOfMemoryError
        return measure(model, workload)

    monkeypatch.setattr(decode, "measure", failing)
    Path("config.json").write_text(json.dumps(CONFIG))
    code = run(
        ["bench", "decode", ".", "--new-tokens=2", "--json", *(f"--scheme={s}" for s in ("bf16", "int8", "fp8"))]
    )
    out, err = capsys.readouterr()
    assert code == 1 and err.startswith("thinbit: int8: out of memory") and err.count("\n") == 1
    assert [row["error"] is None for row in json.loads(out)["results"]] == [True, False, True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_may_have_a_byte_order_mark_and_crlf(bench, encoding):
    Path("config.json").write_text(json.dumps(CONFIG, indent=1), encoding, newline="\r\n")
    assert bench(". --scheme bf16 --json")["results"][0]["kv_cache_bytes"] == 2 * 2 * 2 * 34 * 16 * 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not valid JSON"),
        ("hidden_size: 64", "not valid JSON"),
        ("[1]", "has no 'model_type'"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": "bert"}, "not the config of a causal"),
        ({"model_type": "bart"}, "not the config of a causal"),
        ({"model_type": "vit"}, "not the config of a causal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not the config of a causal"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": -64}, "no model that can be built"),
        ({"hidden_size": 1 << 70}, "no model that can be built"),
        ({"vocab_size": 10**13}, "of memory"),
        ({"intermediate_size": 0}, "empty"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_key_value_heads": 3}, "Check its config"),
    ],
)
def test_unusable_config_is_one_line(refusal, content, words):
    Path("config.json").write_text(content if isinstance(content, str) else json.dumps(CONFIG | content))
    assert words in refusal("bench", "decode", "config.json", "--scheme", "bf16")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("none.json", "cannot be read"),
        ("./none", "no such folder"),
        ("config.json --scheme bf16 --scheme itn8", "Did you mean 'int8'"),
        ("config.json --skip lm_haed", "--skip: 'lm_haed'"),
        ("config.json --new-tokens 2048", "context of 2048. Lower --new-tokens."),
        ("config.json --text config.json", "random weights"),
        ("config.json --tokens 100", "Give --text"),
        ("config.json --out config.json/below", "is a file"),
        ("gpt2 --kv-cache fp8", "--kv-cache: fp8 needs"),
        ("gpt2 --text none.txt", "cannot be read"),
        ("bert", "not a causal"),
        ("int8", "already quantized"),
    ],
)
def test_mistake_is_found_before_any_scheme_is_built(bench, refusal, monkeypatch, tmp_path, line, words):
    name = line.split()[0]
    if name in ("gpt2", "bert", "int8"):
        model = tiny("llama" if name == "int8" else name)
        quantize(model, "int8" if name == "int8" else "float")
        save_with_tokenizer(model, tmp_path / name)
    monkeypatch.delattr("thinbit.bench.common.Results.adding")
    assert words in refusal("bench", "decode", *line.split())
