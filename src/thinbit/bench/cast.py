"""`encode` and `decode` beside a plain copy of the tensor."""

from dataclasses import dataclass
from functools import partial

import torch

from thinbit.formats.schemes import parse
from thinbit.kernels.quantize.dispatch import encode, refusal
from thinbit.measure.timing import Call, copies_for_cold_cache, in_turns


@dataclass(frozen=True, kw_only=True)
class Row:
    rows: int
    columns: int
    format: str
    direction: str
    microseconds: float
    terabytes_per_second: float
    """Read plus written, each once."""
    share_of_copy: float
    note: str


def measure(shape: tuple[int, int], format: str, dtype: torch.dtype, device: torch.device) -> list[Row]:
    """A cast that has no kernel waits for the GPU, so it is timed by the clock."""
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
    moved, copy_rate = tensors[0].nbytes + stored[0].nbytes, 2 * tensors[0].nbytes / times["copy"]
    return [
        Row(
            rows=shape[0],
            columns=shape[1],
            format=format,
            direction=name,
            microseconds=times[name],
            terabytes_per_second=moved / times[name] / 1e6,
            share_of_copy=moved / times[name] / copy_rate,
            note=f"in plain torch; {reason}" if reason else "",
        )
        for name, reason in slow.items()
    ]
