"""One linear layer in each scheme, beside the float layer: its time and its error."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import cdiv
from thinbit.autotune.stopwatch import cold_copies, float_layer
from thinbit.bench import presets
from thinbit.bench.common import Results
from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.encoding import encode_activations
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm.registry import kernel_at
from thinbit.measure.timing import in_turns
from thinbit.nn.layers import QuantLinear
from thinbit.nn.record import dtype_name
from thinbit.nn.sites import model_bytes
from thinbit.progress import bar
from thinbit.quantization.api import quantize

SAMPLED_ROWS, SAMPLED_OUTPUTS = 256, 1024


def run(
    results: Results,
    *,
    preset: str | None = None,
    shapes: Sequence[tuple[int, int]] = (),
    rows: Sequence[int] = (),
    schemes: Sequence[str] = (),
) -> None:
    if preset and shapes:
        raise ThinbitError("give either `preset` or `shapes`.")
    name = (preset or next(iter(presets.LINEAR))).lower()
    if name not in presets.LINEAR:
        hint = suggestion(name, presets.LINEAR)
        raise ThinbitError(f"`preset`: '{preset}' is unknown.{hint} The presets are {', '.join(presets.LINEAR)}.")
    chosen = presets.Preset(dict.fromkeys(shapes, ())) if shapes else presets.LINEAR[name]
    device = results.device
    schemes = schemes or chosen.schemes or presets.SCHEMES[device.type]
    schemes = list(dict.fromkeys(str(parse(text)) for text in schemes))
    cases = {shape: sorted({*(rows or own or presets.ROWS[device.type])}) for shape, own in chosen.cases.items()}

    with bar("Timing layers", sum(map(len, cases.values()))) as advance:
        for shape, counts in cases.items():
            for group in measure(shape, counts, schemes, results.dtype, device):
                results.rows += group
                advance()
    results.rows.sort(key=lambda row: row["rows"])
    dtype = results.about["dtype"]
    bars = {group: {name: times[dtype] / times[name] for name in schemes} for group, times in totals(results).items()}
    results.write(bars, f"speed over {dtype}")


def totals(results: Results) -> dict[str, dict[str, float]]:
    """For each row count, each scheme's microseconds over all shapes."""
    sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in results.rows:
        sums["1 row" if row["rows"] == 1 else f"{row['rows']} rows"][row["scheme"]] += row["microseconds"]
    return sums


def measure(
    shape: tuple[int, int], row_counts: Sequence[int], schemes: Sequence[str], dtype: torch.dtype, device: torch.device
) -> Iterator[list[dict[str, Any]]]:
    """For each row count, the float layer and then each scheme, on Gaussian values. `shape` is (inputs, outputs)."""
    inputs, outputs = shape
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
    plain = float_layer(random(outputs, inputs).mul_(inputs**-0.5))
    layers = {dtype_name(dtype): plain} | {scheme: copy.deepcopy(plain) for scheme in schemes}
    notes = {scheme: quantize(layers[scheme], scheme, search=False)[""].reason for scheme in schemes}
    copies = {name: cold_copies(layer, device) for name, layer in layers.items()}
    for rows in row_counts:
        x = random(rows, inputs)
        times = in_turns({name: [partial(layer, x) for layer in each] for name, each in copies.items()}, device)
        baseline = next(iter(times.values()))
        activation_bytes = rows * (inputs + outputs) * dtype.itemsize
        yield [
            {
                "rows": rows,
                "inputs": inputs,
                "outputs": outputs,
                "scheme": name,
                "kernel": kernel_at(layer.header.route, rows) if isinstance(layer, QuantLinear) else "torch",
                "microseconds": times[name],
                "terabytes_per_second": (model_bytes(layer) + activation_bytes) / times[name] / 1e6,
                "teraflops": 2 * rows * inputs * outputs / times[name] / 1e6,
                "speedup": baseline / times[name],
                "note": notes.get(name) or "",
                **_errors(layer, plain.weight, x),
            }
            for name, layer in layers.items()
        ]


def _errors(layer: nn.Module, weight: Tensor, x: Tensor) -> dict[str, float]:
    """Relative, against float64 GEMMs of the float and of the quantized operands. Sampled, since float64 is slow."""
    rows = slice(None, None, cdiv(len(x), SAMPLED_ROWS))
    outputs = slice(None, None, cdiv(len(weight), SAMPLED_OUTPUTS))
    y = layer(x)[rows, outputs].double()
    quantized_x, quantized_weight = x[rows], weight[outputs]
    if isinstance(layer, QuantLinear):
        quantized_weight = layer.encoded().take(outputs).decode()
        if layer.header.scheme.dynamic:
            quantized_x = encode_activations(x, layer.header.scheme.activations).take(rows).decode()

    def relative(left: Tensor, right: Tensor) -> float:
        expected = left.double() @ right.double().T
        return float((y - expected).norm() / expected.norm())

    return {"error": relative(x[rows], weight[outputs]), "arithmetic_error": relative(quantized_x, quantized_weight)}
