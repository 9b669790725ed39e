"""The bandwidth of quantizing and dequantizing a tensor, beside that of a plain copy."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from thinbit.bench import presets
from thinbit.bench.common import Results
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import parse
from thinbit.kernels.quantize.dispatch import encode, refusal
from thinbit.measure.timing import Call, copies_for_cold_cache, in_turns
from thinbit.progress import bar


def run(
    results: Results,
    *,
    shapes: Sequence[tuple[int, int]] = (presets.CAST_SHAPE,),
    formats: Sequence[str] = presets.CAST_FORMATS,
) -> None:
    shapes = list(dict.fromkeys(shapes))
    formats = list(dict.fromkeys(str(parse(format)) for format in formats))
    for format in formats:
        if parse(format).dynamic:
            raise ThinbitError(f"`formats`: this quantizes one tensor, so '{format}' has a side too many.")
    bars: dict[str, dict[str, float]] = defaultdict(dict)
    with bar("Timing quantization", len(shapes) * len(formats)) as advance:
        for shape, format in product(shapes, formats):
            group = format if len(shapes) == 1 else f"{format}\n{shape[0]}x{shape[1]}"
            for row in measure(shape, format, results.dtype, results.device):
                results.rows.append(row)
                bars[group][row["direction"]] = row["share_of_copy"]
            advance()
    results.write(bars, "share of a copy's bandwidth")


def measure(shape: tuple[int, int], format: str, dtype: torch.dtype, device: torch.device) -> list[dict[str, Any]]:
    """A row for each direction. A format without a kernel synchronizes, so it is timed by the wall clock."""
    spec, generator = parse(format).weights, torch.Generator(device).manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, dtype=dtype, device=device)]
    stored = [encode(tensors[0], format)]
    for _ in range(copies_for_cold_cache(stored[0].nbytes, device) - 1):
        tensors.append(tensors[0].clone())
        stored.append(encode(tensors[-1], format))
    calls: dict[str, list[Call]] = {
        "copy": [tensor.clone for tensor in tensors],
        "quantize": [partial(encode, tensor, format) for tensor in tensors],
        "dequantize": [partial(each.decode, dtype) for each in stored],
    }
    slow = {name: refusal(spec, tensors[0], quantizing=name == "quantize") for name in ("quantize", "dequantize")}
    times = in_turns(calls, device, by_clock=[name for name, reason in slow.items() if reason])
    moved = tensors[0].nbytes + stored[0].nbytes
    copy_rate = 2 * tensors[0].nbytes / times["copy"]
    return [
        {
            "rows": shape[0],
            "columns": shape[1],
            "format": format,
            "direction": name,
            "microseconds": times[name],
            "terabytes_per_second": moved / times[name] / 1e6,
            "share_of_copy": moved / times[name] / copy_rate,
            "note": f"in plain torch; {reason}" if reason else "",
        }
        for name, reason in slow.items()
    ]
