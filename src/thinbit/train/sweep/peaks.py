"""The rate that MFU is a share of: a device's dense bf16 TFLOP/s."""

import functools
import re
from typing import Any

import torch

from thinbit.measure.device import name_of
from thinbit.measure.timing import microseconds

# The makers' figures without sparsity, summing in fp32. The first pattern that matches a device's name counts.
RATED = {
    r"H[128]00 NVL": 835.0,
    r"H[18]00 PCIe": 756.0,
    r"G?H[128]00": 989.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"A[18]00": 312.0,
    r"A40": 149.7,
    r"A10": 125.0,
    r"L40S": 362.0,
    r"L40": 181.0,
    r"L4": 121.0,
    r"RTX 4090$": 165.2,
    r"RTX 3090$": 71.0,
    r"MI3(00|25)X": 1307.0,
}
SLICE = r"MIG|GRID|-\d+(A|B|C|CME|Q)\b"
"""In the name of a part of a card: a MIG instance, or a vGPU profile such as A10-4Q."""
SIDES = {"cuda": (4096, 8192), "cpu": (256, 512, 1024, 2048)}
LONG_MICROSECONDS = 5000


def rated(name: str) -> float | None:
    if re.search(SLICE, name):
        return None
    return next((tflops for pattern, tflops in RATED.items() if re.search(rf"\b{pattern}\b", name)), None)


def peak_of(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda" and (tflops := rated(name_of(device))):
        return {"tflops": tflops, "source": "rated"}
    # A CPU without bf16 instructions is fastest in float32, and emulated recipes multiply in that.
    dtypes = [torch.bfloat16] if device.type == "cuda" else [torch.bfloat16, torch.float32]
    return {"tflops": max(_measured(dtype, device) for dtype in dtypes), "source": "measured"}


def _measured(dtype: torch.dtype, device: torch.device) -> float:
    best = 0.0
    for side in SIDES[device.type]:
        x = torch.randn(side, side, device=device, dtype=dtype)
        time = microseconds([functools.partial(torch.mm, x, x.T)], device)
        best = max(best, 2 * side**3 / time / 1e6)
        if time > LONG_MICROSECONDS:
            break
    return best
