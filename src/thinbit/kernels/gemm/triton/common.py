"""What the Triton kernels share: launching, reading codes and scales, and writing results."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinbit.arithmetic import next_power_of_2
from thinbit.formats.elements import E4M3, E5M2, INT8
from thinbit.formats.schemes import Spec

ELEMENT_TYPES = {INT8: tl.int8, E4M3: tl.float8e4nv, E5M2: tl.float8e5}


class Launcher:
    """A kernel with its constants fixed, for tensors of one set of dtypes on one device.

    Triton's own launch works out a cache key on every call, which takes longer than a small GEMM. This
    compiles once instead. The kernel takes pointers, descriptors or floats, then perhaps `rows`
    (`do_not_specialize`), then constants.
    """

    def __init__(self, kernel: Any, **constants: object) -> None:
        self.kernel, self.constants = kernel, constants
        self.trailing = [constants[name] for name in kernel.arg_names if name in constants]
        self.pointers = sum(name not in constants and name != "rows" for name in kernel.arg_names)
        self.compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, grid: tuple[int, int], *arguments: Any) -> None:
        addresses = [argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in arguments]
        # Triton specializes on absent pointers and on 16-byte alignment.
        key = tuple(
            [each % 16 == 0 if type(each) is int else each is None and "absent" for each in addresses[: self.pointers]]
        )
        compiled = self.compiled.get(key)
        if compiled is None:
            self.compiled[key] = self.kernel[grid](*arguments, **self.constants)
        else:
            compiled[*grid, 1](*addresses, *self.trailing)


def weight_constants(spec: Spec, shape: tuple[int, int]) -> dict[str, object]:
    return {
        "N": shape[0],
        "K": shape[1],
        "ELEMENT": ELEMENT_TYPES[spec.element],
        "SCALE_STRIDE": int(spec.cover == "row"),
    }


def block_for(size: int, smallest: int, largest: int) -> int:
    """The next power of two from `size`, clamped."""
    return max(smallest, min(largest, next_power_of_2(size)))


@triton.jit
def load_columns(pointers: tl.tensor, k: tl.tensor, K: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Zero past column K. The zero byte is also the value zero in every element type."""
    if K % STEP == 0:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=k < K, other=0)
    return values


@triton.jit
def load_scales(scales: tl.tensor, index: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(scales + index * STRIDE).to(tl.float32, bitcast=True)


@triton.jit
def store_narrow(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Saturates float16, as `kernel.narrow` does."""
    if pointers.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


RESIDENT_PROGRAMS = 1056
"""Eight for each of an H100's multiprocessors: the grid of kernels whose programs take several jobs."""


def launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: object) -> None:
    """An empty tensor counts as absent, and fp8 codes arrive as bytes."""
    given: list[Any] = []
    dtypes: list[torch.dtype | None] = []
    for each in arguments:
        dtype = None
        if isinstance(each, Tensor):
            if not each.numel():
                each = None
            elif (dtype := each.dtype).itemsize == 1:
                each = each.view(torch.uint8)
        given.append(each)
        dtypes.append(dtype)
    first = given[0]
    assert isinstance(first, Tensor)
    with torch.cuda.device_of(first):
        _launcher(kernel, first.device, tuple(dtypes), **constants)(grid, *given)


@functools.cache
def _launcher(kernel: Any, device: torch.device, dtypes: object, **constants: object) -> Launcher:
    return Launcher(kernel, **constants)
