"""One linear layer in each scheme, beside the float layer: its time and its error."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from thinbit.formats.encoding import encode_activations
from thinbit.measure.timing import Call, copies_for_cold_cache, in_turns
from thinbit.nn.layers import QuantLinear
from thinbit.quantization.api import quantize

SAMPLED_ROWS, SAMPLED_OUTPUTS = 256, 1024


@dataclass(frozen=True, kw_only=True)
class Row:
    rows: int
    inputs: int
    outputs: int
    scheme: str
    kernel: str
    microseconds: float
    terabytes_per_second: float
    """The weight, x and y, each moved once."""
    teraflops: float
    speedup: float
    """Over the float layer."""
    error: float
    """Relative, against a float64 product of the float weight and x."""
    arithmetic_error: float
    """Relative, against a float64 product of the rounded operands: what the sums and the result's dtype lose."""
    note: str


def measure(
    shape: tuple[int, int], row_counts: Sequence[int], schemes: Sequence[str], dtype: torch.dtype, device: torch.device
) -> Iterator[list[Row]]:
    """For each row count, the float layer and then each scheme, on Gaussian values. `shape` is (inputs, outputs)."""
    inputs, outputs = shape
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
    plain = float_layer(random(outputs, inputs).mul_(inputs**-0.5))
    layers = {str(dtype).removeprefix("torch."): plain} | {scheme: copy.deepcopy(plain) for scheme in schemes}
    notes = {scheme: quantize(layers[scheme], scheme, search=False)[""].reason for scheme in schemes}
    copies = {name: cold_copies(layer, device) for name, layer in layers.items()}
    for rows in row_counts:
        x = random(rows, inputs)
        times = in_turns({name: calls_on(each, x) for name, each in copies.items()}, device)
        baseline = next(iter(times.values()))
        yield [
            Row(
                rows=rows,
                inputs=inputs,
                outputs=outputs,
                scheme=name,
                kernel=_kernel(layer, rows),
                microseconds=times[name],
                terabytes_per_second=(_bytes(layer) + rows * (inputs + outputs) * dtype.itemsize) / times[name] / 1e6,
                teraflops=2 * rows * inputs * outputs / times[name] / 1e6,
                speedup=baseline / times[name],
                note=notes.get(name) or "",
                **_errors(layer, plain.weight, x),
            )
            for name, layer in layers.items()
        ]


def float_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def cold_copies(layer: nn.Module, device: torch.device) -> list[nn.Module]:
    return [layer, *(copy.deepcopy(layer) for _ in range(copies_for_cold_cache(_bytes(layer), device) - 1))]


def calls_on(layers: Sequence[nn.Module], x: Tensor) -> list[Call]:
    return [partial(layer, x) for layer in layers]


def _bytes(layer: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in layer.parameters())


def _kernel(layer: nn.Module, rows: int) -> str:
    if not isinstance(layer, QuantLinear):
        return "torch"
    return next(name for limit, name in layer.header.route if limit is None or rows <= limit)


def _errors(layer: nn.Module, weight: Tensor, x: Tensor) -> dict[str, float]:
    """On evenly spaced rows and outputs, since float64 is slow."""
    rows = slice(None, None, -(-len(x) // SAMPLED_ROWS))
    outputs = slice(None, None, -(-len(weight) // SAMPLED_OUTPUTS))
    y, exact_x, exact_weight = layer(x)[rows, outputs].double(), x[rows], weight[outputs]
    rounded_x, rounded_weight = exact_x, exact_weight
    if isinstance(layer, QuantLinear):
        rounded_weight, scheme = layer.encoded().take(outputs).decode(), layer.header.scheme
        if scheme.dynamic:
            rounded_x = encode_activations(x, scheme.activations).take(rows).decode()

    def relative(left: Tensor, right: Tensor) -> float:
        expected = left.double() @ right.double().T
        return float((y - expected).norm() / expected.norm())

    return {"error": relative(exact_x, exact_weight), "arithmetic_error": relative(rounded_x, rounded_weight)}
