"""The results of `thinbit bench`, as lines and as JSON."""

from thinbit.bench.common import Results
from thinbit.bench.linear import totals
from thinbit.cli.output import Output
from thinbit.report.tables import cache_entries, table

RATES = {"microseconds": ("us", ",.1f"), "terabytes_per_second": ("TB/s", ".3g")}
LINEAR = {
    "rows": ("rows", "d"),
    "inputs": ("in", "d"),
    "outputs": ("out", "d"),
    "scheme": "s",
    "kernel": "s",
    **RATES,
    "teraflops": ("TFLOP/s", ".4g"),
    "speedup": ("speed", ".2f"),
    "error": ".2e",
    "arithmetic_error": ("of arithmetic", ".2e"),
    "note": "s",
}
CAST = {"rows": "d", "columns": "d", "format": "s", "direction": "s", **RATES}
CAST |= {"share_of_copy": ("of a copy", ".0%"), "note": "s"}
DECODE = {
    "scheme": "s",
    "tokens_per_second": ("tok/s", ",.1f"),
    "gigabytes_per_second": ("GB/s", ",.1f"),
    "first_token_seconds": ("first token, ms", "ms"),
    "peak_bytes": ("peak memory", "bytes"),
    "model_bytes": ("model", "bytes"),
    "kv_cache_bytes": ("KV cache", "bytes"),
    "perplexity": ".3f",
    "kl": ("KL", ".5f"),
    "loop": "s",
}
SETTING = {"ckpt_id": "s", "batch_size": "d", "fuse": "", "compile": "", "quantization": "s", "sparsify": ""}
DIFFUSION = SETTING | {"memory": ".3f", "time": ".5f", "error": ".4f", "psnr": ".1f", "attention": "s"}
ATTENTION = {"batch_size": "d", "shape": ("attention", "s"), "backend": "s", "microseconds": ("us", ",.1f")}


def linear(results: Results) -> Output:
    lines, sums = [*table(results.rows, LINEAR), ""], totals(results)
    if len({(row["inputs"], row["outputs"]) for row in results.rows}) > 1:
        schemes = dict.fromkeys(row["scheme"] for row in results.rows)
        rows = [{"scheme": scheme} | {group: times[scheme] for group, times in sums.items()} for scheme in schemes]
        lines += [*table(rows, {"scheme": ("us, all shapes", "s"), **dict.fromkeys(sums, ",.1f")}), ""]
    return _output(results, lines)


def cast(results: Results) -> Output:
    return _output(results, [*table(results.rows, CAST), ""])


def decode(results: Results) -> Output:
    about = results.about
    text = f"; evaluated on {about['text_tokens']:,} tokens of {about['text']}" if about["text"] else ""
    heading = f"{_model(results)}; {about['workload']}{text}"
    return _output(
        results, [heading, *filter(None, [about["text_used"]]), "", *table(results.rows, DECODE), "", *results.notes]
    )


def diffusion(results: Results) -> Output:
    about = results.about
    pixels = f", {about['size']} x {about['size']} pixels" if about["size"] else ""
    lines = [_model(results) + pixels, "", *table(results.rows, DIFFUSION), "", *about["columns"], *results.notes, ""]
    if about["attention"]:
        lines += [*table(about["attention"], ATTENTION), ""]
    if about["candidates"]:
        lines.append("The candidates that 'auto' timed for each shape, quantizing their input included:")
        lines += cache_entries(about["candidates"])
    return _output(results, lines)


def _model(results: Results) -> str:
    return "{model} with {weights} weights, floats in {dtype}".format_map(results.about)


def _output(results: Results, lines: list[str]) -> Output:
    written = f"{results.about['device']}. Written: {results.stem}.json, .csv and .png"
    return Output([*lines, written], results.about | {"results": results.rows}, results.failure)
