import copy
import csv
import re
import shlex
from html.parser import HTMLParser

import pytest
import torch
from support import save_with_tokenizer, tiny

import thinbit as library
from thinbit.autotune.arguments import make_job
from thinbit.autotune.autoquant import apply_decision, decide
from thinbit.autotune.curve import survey
from thinbit.autotune.pipeline import analyze
from thinbit.io.data.text import read_text
from thinbit.io.text_model import open_model
from thinbit.recipes import data
from thinbit.recipes.effort import OWN_TEXT, Amount, Effort
from thinbit.report import page, results

HOSTILE = '<script>alert(1)</script><img src="x">$\\frac$'


@pytest.fixture
def folder(scripted, tmp_path):
    save_with_tokenizer(tiny("llama"), tmp_path / "float")
    (tmp_path / "text.txt").write_text(" ".join(str(number**2) for number in range(400)))
    return tmp_path


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_effort_decides_whether_tune_calibrates(thinbit, folder):
    command = shlex.split("tune float --out out --text text.txt --scheme int4:g32 --budget inf --json")
    fast, normal = thinbit(*command, "--effort", "fast"), thinbit(*command)
    assert (fast["effort"], normal["effort"]) == ("fast", "normal")
    assert library.Plan.load(folder / "out/plan.json").calibrated and not fast["plan"].get("calibrated")


def test_quantize_calibrates_on_text_and_again_for_a_calibrated_plan(thinbit, folder, monkeypatch):
    monkeypatch.setitem(OWN_TEXT, Effort.normal, Amount(2, 4, 32))
    assert "folded" in thinbit(*shlex.split("quantize float --scheme int4 --text text.txt --out one"))
    again = thinbit(*shlex.split("quantize float --plan one/plan.json --no-fold --out two"))
    assert "Calibrated on 128 tokens." in again
    assert "made with calibration" in thinbit(*shlex.split("quantize float --plan one/plan.json --effort fast --out x"))


def test_no_text_both_calibrates_and_judges(folder):
    parts = data.gather(open_model(str(folder / "float"), "cpu", None), read_text([folder / "text.txt"]), Effort.best)
    judged, calibrated = (
        {
            tuple(ids[start : start + 24].tolist())
            for batch in part
            for ids in batch["input_ids"]
            for start in range(400)
        }
        for part in (parts.evaluation, parts.calibration)
    )
    assert judged and calibrated and not judged & calibrated


@pytest.mark.parametrize("command", ["quantize float --scheme int4:g32", "tune float --bits 6"])
def test_best_effort_rounds_two_sided_and_distils(thinbit, folder, command):
    shown = " ".join(thinbit(*shlex.split(f"{command} --text text.txt --effort best --out out")).split())
    assert "two-sided Hessians" in shown and "Distillation" in shown
    assert library.Plan.of(library.load(folder / "out")).calibrated


def test_a_second_run_reuses_the_experts_calibration(thinbit, folder):
    save_with_tokenizer(tiny("mixtral", num_hidden_layers=1), folder / "moe")
    command = shlex.split("tune moe --text text.txt --bits 6 --out")
    assert "earlier run" not in thinbit(*command, "one") and "earlier run" in thinbit(*command, "two")
    one, two = (library.load(folder / name).state_dict() for name in ("one", "two"))
    assert all(torch.equal(one[name], two[name]) for name in one)


def test_bits_and_a_report(thinbit, folder):
    result = thinbit(*shlex.split("tune float --out out --text text.txt --bits 7 --report pages/r.html --json"))
    layers = [layer for layer in library.Plan.load(folder / "out/plan.json") if layer.kernels]
    assert 6 < result["bits"] <= 7 and result["budget"] is None and len({layer.scheme for layer in layers}) > 1
    shown = Page((folder / "pages/r.html").read_text())
    assert shown.tags.count("svg") == 2 and "details" in shown.tags and not shown.links
    assert {"chosen", "mixed plans", "int8", "int4:g32", *(layer.name for layer in layers)} <= set(shown.texts)


def test_size_alone_gives_up_the_default_budget_but_not_a_given_one(thinbit, refusal, folder, monkeypatch):
    monkeypatch.setattr("thinbit.measure.divergence.Metric.default_budget", 1e-9)
    command = shlex.split("tune float --out out --text text.txt --effort fast --max-size 150kB")
    assert "--max-size: no plan" in refusal(*command, "--budget", "1e-9")
    assert "most accurate plan that fits" in thinbit(*command)


def test_the_budget_beside_a_mixed_plan_leads_to_that_plan(scripted):
    torch.manual_seed(0)
    model, batches = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12))), list(torch.randn(4, 32, 128))
    analysis = analyze(make_job(model, batches), every_option=True)
    mixed = [point for point in survey(analysis, decide(analysis, 1e-3)).points if point.role == "mixed"]
    assert len(mixed) >= 2
    for point in mixed:
        result = library.autoquant(copy.deepcopy(model), batches, **point.arguments).result
        assert (result.bytes, result.error) == (point.bytes, pytest.approx(point.error))


def test_names_stay_text_in_the_report(scripted):
    def metric(plain, output):
        return float((plain - output).norm() / plain.norm())

    model, metric.__name__ = torch.nn.Sequential(), HOSTILE
    model.add_module(HOSTILE, torch.nn.Linear(64, 64))
    analysis = analyze(make_job(model, list(torch.randn(4, 8, 64)), metric=metric), every_option=True)
    decision = decide(analysis, 0.1)
    findings = survey(analysis, decision)
    shown = Page(page.render(HOSTILE, apply_decision(analysis, decision), findings, [HOSTILE]).decode())
    assert not {"script", "img"} & set(shown.tags) and shown.texts.count(HOSTILE) >= 3


def test_names_stay_text_in_a_csv(tmp_path):
    names = ["=1+1", " +A1", "-2", "@SUM(A1)", "\tx", 'a,"b"\nc']
    results.write(
        tmp_path / "r",
        {"device": "cpu"},
        [{"name": name, "value": -2} for name in names],
        {names[0]: {"a": 1}},
        "speed",
        1,
    )
    with (tmp_path / "r.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [f"'{name}" for name in names[:-1]] + names[-1:]
    assert {row["value"] for row in rows} == {"-2"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tune float --out out --report out/r.html", "inside --out"),
        ("tune float --out out --report text.txt", r"must end in \.html"),
        ("tune float --out out --report float", "is a folder"),
        ("tune float --out out --effort most", "--effort"),
        ("tune float --out out --text text.txt --effort fast --bits 3", "--bits: 3 allows"),
        ("quantize float --out out --scheme int4 --text text.txt --effort fast", "no use for --text"),
    ],
)
def test_mistakes(refusal, folder, line, words):
    assert re.search(words, refusal(*line.split()))
