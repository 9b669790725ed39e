import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import python, save_with_tokenizer, tiny

from thinbit.cli.main import run
from thinbit.measure import cache


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = {kind: tiny(kind) for kind in ("llama", "gpt2", "bert", "t5")}
    made |= {name: tiny("llama") for name in ("nan", "shallow", "template")}
    made |= {"narrow": tiny("bert", hidden_size=32), "few_ids": tiny("llama", vocab_size=20)}
    made["nan"].model.norm.weight.data[3] = torch.nan
    made["shallow"].config.num_hidden_layers = 1
    paths = {name: save_with_tokenizer(model, folder / name) for name, model in made.items()}
    (folder / "template/chat_template.jinja").write_text("{{ raise_exception('needs a system turn') }}")
    return paths


def command(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "thinbit", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_tune_ends_with_a_comparison_and_a_command_that_works(thinbit, models, scripted, kind):
    report = thinbit("tune", models[kind], "--out", "my model", "--scheme", "int8")
    assert all(word in report for word in ("float (float32)", "tuned", "tokens/s", "size", "KL"))
    program, *arguments = shlex.split(report.splitlines()[-1].removeprefix("Run it: "))
    assert program == "thinbit" and len(thinbit(*arguments, "--max-new-tokens", "4", "--json")["tokens"]) == 4

    again = thinbit("tune", models[kind], "--out", "my model", "--scheme", "int8", "--json")
    assert (
        again["kernels_timed"] == 0 and again["bytes"] < again["float_bytes"] and 0 < again["error"] <= again["budget"]
    )
    scores = thinbit("eval", "my model", "--tokens", "512", "--json")
    assert scores["reference"] == models[kind] and 0 < scores["kl"] <= 0.02 and scores["top1_agreement"] > 0.8


def test_tune_an_encoder_on_its_sample_or_the_users_text(thinbit, models, scripted, tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(f'{{"text": "Sentence {n} here."}}\r\n' for n in range(9)), "utf-8-sig")
    for options in ([], ["--text", "t.jsonl"]):
        result = thinbit("tune", models["bert"], "--out", "out", "--json", *options)
        assert (result["metric"], result["unit"]) == ("relative error", "texts/s")
        assert 0 < thinbit("eval", "out", "--json", *options)["relative_error"] <= 0.02


def test_every_text_is_used_and_the_command_says_from_which_fields(thinbit, refusal, models, tmp_path):
    (tmp_path / "a.csv").write_text("id,body\n1," + "a" * 70)
    (tmp_path / "b.txt").write_text("b" * 56)
    command = ("eval", models["gpt2"], "--text", "a.csv", "--text", "b.txt")
    assert "Its fields are 'id', 'body'. Name those that hold the text with --field." in refusal(*command)
    said = "Used 128 tokens of 1 record and 1 plain text file, from the field body."
    assert said in thinbit(*command, "--field", "body")


def test_quantize_with_a_scheme_then_with_its_plan(thinbit, models, tmp_path):
    thinbit("quantize", models["llama"], "--scheme", "FP8:2of4", "--skip", "lm_head", "--out", "a")
    thinbit("quantize", models["llama"], "--plan", "a/plan.json", "--out", "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    sampled = [
        thinbit(
            "generate", "a", "--prompt", "Hi", "--temperature", "1", "--max-new-tokens", "8", "--seed", seed, "--json"
        )
        for seed in "112"
    ]
    assert sampled[0]["tokens"] == sampled[1]["tokens"] != sampled[2]["tokens"] and "no fast kernel" in " ".join(
        sampled[0]["notes"]
    )


def test_cache_shows_times_the_winner_and_refusals(thinbit, scripted):
    from thinbit import autoquant

    assert "No timings" in thinbit("cache")
    autoquant(torch.nn.Linear(40, 8), torch.randn(40, 40))
    lines = thinbit("cache").splitlines()
    assert "40 x 40 -> 8, float32, bias" in lines and any(
        "cpu_int8 " in line and "multiple of 16" in line for line in lines
    )
    assert [line.split()[:3] for line in lines if "winner" in line] == [["int4:g128", "simd_int16", "80.0"]]
    assert thinbit("cache", "--json")["entries"][0]["winner"]["scheme"] == "int4:g128"
    assert thinbit("cache", "--clear", "--json")["deleted"] == 1 and cache.entries() == []


@pytest.mark.parametrize("name", ["tune", "quantize", "eval", "generate", "cache", "bench decode"])
def test_help_has_an_example(thinbit, name):
    assert f"Example: thinbit {name}" in thinbit(*name.split(), "--help") and name.split()[0] in thinbit()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune ./nothing --out out", "no such folder"),
        ("tune taken --out out", "has no config.json"),
        ("tune {t5} --out out", "neither a causal"),
        ("tune cut --out out", "cannot be loaded"),
        ("tune {llama} --out taken", "holds 'mine.txt'"),
        ("tune {llama} --out out --text taken/mine.txt", "holds no text"),
        ("tune {llama} --out out --text short.txt", "only 2 tokens"),
        ("tune {llama} --out out --text none.txt", "cannot be read"),
        ("tune {llama} --out out --budget -1", "--budget"),
        ("tune {llama} --out out --max-size lots", "not a size"),
        ("tune {llama} --out out --skip lm_haed", "Did you mean 'lm_head'"),
        ("tune {llama} --out out --device gpu", "device 'gpu'"),
        ("tune {llama}", "--out"),
        ("tuen", "No such command"),
        ("quantize {llama} --out out", "--scheme"),
        ("quantize {llama} --out out --scheme itn8", "Did you mean 'int8'"),
        ("quantize {llama} --out out --plan short.txt", "not valid JSON"),
        ("generate {bert} --prompt Hi", "cannot generate"),
        ("generate {gpt2} --prompt Hi --max-new-tokens 999", "context of 256"),
        ("generate {gpt2} --prompt ''", "is empty"),
        ("eval {bert}", "--reference"),
        ("eval {bert} --reference {narrow}", "another shape"),
        ("generate {template} --prompt Hi", "--raw"),
        ("generate {few_ids} --prompt Hi", "tokenizer is its own"),
        ("tune {few_ids} --out out", "tokenizer is its own"),
        ("generate {llama} --prompt caf\udce9", "UTF-8"),
        ("quantize {nan} --scheme int8 --out out", "model.norm.weight holds NaN"),
        ("quantize {shallow} --scheme int8 --out out", "leaves out the tensor model.layers.1"),
        ("quantize {llama} --scheme int8 --out ~nobody-at-all/out", "not a usable path"),
        ("quantize {llama} --scheme int8 --out out --device meta", "holds no values"),
        ("tune {llama} --out out --max-size 99kB --time-limit 0", "--time-limit: ran out"),
        ("eval {llama} --reference {gpt2}", "another architecture"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(refusal, models, tmp_path, arguments, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/mine.txt").touch()
    (tmp_path / "short.txt").write_text("Hi")
    save_with_tokenizer(tiny("gpt2"), tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes((tmp_path / "cut/model.safetensors").read_bytes()[:5000])
    assert message in refusal(*shlex.split(arguments.format(**models)))


def test_missing_hub_model_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = command("tune", "nobody/nothing", "--out", "out", cwd=tmp_path)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 1 and out == "" and err.count("\n") == 1 and "nobody/nothing" in err


INTERRUPTED = "thinbit: interrupted"


def test_ctrl_c_is_one_line_and_keeps_the_timings(models, tmp_path):
    def take_signals():  # test runners may start their workers with Ctrl-C ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = command("tune", models["llama"], "--out", "out", "--device", "cpu", cwd=tmp_path, preexec_fn=take_signals)
    while not cache.entries() and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130 and [line[:20] for line in err.splitlines() if line[0] != "["] == [INTERRUPTED]
    assert cache.entries() and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize(
    ("module", "use"),
    [("try: SEND\nexcept BaseException: pass", ""), ("class Finalized:\n def __del__(_): SEND", "greedy.Finalized()")],
    ids=["import", "finalizer"],
)
def test_a_signal_outlasts_code_that_would_swallow_it(tmp_path, name, module, use):
    send = f"signal.raise_signal(signal.{name}); time.sleep(0.1)"
    (tmp_path / "greedy.py").write_text("import signal, time\n" + module.replace("SEND", send))
    code = f"""
import signal, time
from thinbit.cli import signals
signal.signal(signal.{name}, signal.SIG_DFL)
signals.install()
sys.path.append(sys.argv[1])
try:
    import greedy
    {use}
    for _ in range(500):
        time.sleep(0.01)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python(code, tmp_path) == "interrupted\n"


@pytest.mark.parametrize("options", [[], ["--dtype", "bfloat16"], ["--dtype", "float32"]])
def test_float_checkpoint_has_no_error_in_any_dtype(thinbit, tmp_path, options):
    source = save_with_tokenizer(tiny("llama").bfloat16().float(), tmp_path / "float")
    thinbit("quantize", source, "--scheme", "float", "--dtype", "bfloat16", "--out", "out")
    scores = thinbit("eval", "out", "--tokens", "250", "--json", *options)
    assert (scores["kl"], scores["top1_agreement"], scores["tokens"]) == (0, 1, 256)


def test_checkpoint_without_its_original_or_one_of_its_files(thinbit, tmp_path, capsys):
    thinbit("quantize", save_with_tokenizer(tiny("gpt2"), tmp_path / "float"), "--scheme", "float", "--out", "out")
    Path("float").rename("moved")
    scores = thinbit("eval", "out", "--tokens", "128", "--json")
    assert scores["perplexity"] > 1 and "kl" not in scores and "no such folder" in scores["notes"][0]
    assert run(["quantize", "out", "--scheme", "int4", "--out", "./out"]) == 1
    assert "the model itself" in capsys.readouterr().err
    Path("out/tokenizer_config.json").unlink()
    assert run(["generate", "out", "--prompt", "Hi"]) == 1 and "lost its tokenizer_config" in capsys.readouterr().err


def test_generate_fits_a_short_context_and_a_tiny_temperature(thinbit, tmp_path):
    source = save_with_tokenizer(tiny("gpt2", n_positions=12), tmp_path / "float")
    greedy, cold = (thinbit("generate", source, "--prompt", "Hi", "--json", "--temperature", t) for t in ("0", "1e-40"))
    assert len(greedy["tokens"]) == 10 and cold["tokens"] == greedy["tokens"]


def test_what_a_c_library_prints_stays_out_of_the_json():
    code = """
import ctypes
from thinbit import __main__
from thinbit.cli import timings
stock = timings.show
timings.show = lambda: (ctypes.CDLL(None).puts(b"noise"), stock())[1]
__main__.main()
"""
    assert json.loads(python(code, "cache", "--json"))["entries"] == []
