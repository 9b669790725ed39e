import csv
import json

import pytest

from thinbit.cli.main import run


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinbit.measure.timing.HOST_SECONDS", 0)
    monkeypatch.setattr("thinbit.measure.timing.MAX_COPIES", 2)
    return lambda line: (run(["bench", *line.split(), "--device", "cpu"]), *capsys.readouterr())


def written(stem):
    results = json.loads(stem.with_suffix(".json").read_text())["results"]
    with stem.with_suffix(".csv").open() as file:
        assert list(csv.DictReader(file)) == [{key: str(value) for key, value in row.items()} for row in results]
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    return results


def test_linear_reports_rates_and_both_errors(bench, tmp_path):
    code, out, _ = bench("linear --shape 256x96 --shape 64,32 --rows 4 --scheme INT8WO --scheme mxfp4 --dtype float32")
    plain, int8, mxfp4, *others = written(tmp_path / "bench" / "linear")
    assert code == 0 and len(others) == 3 and "all shapes" in out and not mxfp4["note"]
    assert plain["error"] < 1e-6 < 0.003 < int8["error"] < 0.015 < 0.08 < mxfp4["error"] < 0.16
    assert 0 < mxfp4["arithmetic_error"] < 1e-4 and (int8["scheme"], int8["kernel"]) == ("int8", "simd_int16")
    time = mxfp4["microseconds"] * 1e-6
    assert mxfp4["teraflops"] * 1e12 * time == pytest.approx(2 * 4 * 256 * 96)
    assert mxfp4["terabytes_per_second"] * 1e12 * time == pytest.approx(256 * 96 * 4.25 / 8 + 4 * 4 * (256 + 96))
    assert mxfp4["speedup"] == pytest.approx(plain["microseconds"] / mxfp4["microseconds"])


def test_cast_reports_both_directions(bench, tmp_path):
    code, out, _ = bench("cast --shape 16x64 --format mxfp6 --out a/b --json")
    results = written(tmp_path / "a" / "b" / "cast")
    assert code == 0 and json.loads(out)["results"] == results
    assert [row["direction"] for row in results] == ["quantize", "dequantize"]
    assert results[0]["terabytes_per_second"] * results[0]["microseconds"] * 1e6 == pytest.approx(1024 * 22.25 / 8)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("linear --shape 4096", "such as 4096x6144"),
        ("linear --shape 0x8", "two sizes"),
        ("linear --rows 0", "--rows"),
        ("linear --preset acumulation", "Did you mean 'accumulation'"),
        ("linear --preset qwen2.5-7b --shape 8x8", "either"),
        ("linear --scheme int9", "unknown format"),
        ("linear --shape 16000000x16000000", "out of memory"),
        ("linear --out file/below", "is a file"),
        ("cast --format fp8+fp8", "one tensor"),
    ],
)
def test_mistake_is_one_line_and_writes_nothing(bench, tmp_path, line, words):
    (tmp_path / "file").touch()
    code, out, err = bench(line)
    assert code and not out and words in err and err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
