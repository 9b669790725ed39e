"""Launching kernels. Importing this needs no CUDA library: the driver is imported with the first kernel."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from thinbit.kernels.jit import targets
from thinbit.kernels.jit.source import Source
from thinbit.kernels.jit.structs import address as address


class Function(Protocol):
    """A loaded kernel. It runs on torch's current stream, and the current device must be the tensors'.

    From Hopper on it uses programmatic dependent launch: it may start while the kernel before it still runs. So it must
    call `wait_for_earlier_kernels` before it writes anything, or reads what that kernel may have written.
    A cooperative kernel starts only after that one has ended.
    """

    def __call__(self, blocks: int, /, **arguments: Any) -> None:
        """`arguments` are the fields of the kernel's `Arguments`."""

    def bound(self, blocks: int, /, **arguments: Any) -> Callable[[], None]:
        """The same launch, to be repeated. It holds the tensors' addresses, and does not keep them alive."""

    @property
    def resident_clusters(self) -> int:
        """How many the GPU holds at once. A cluster cannot span two of its GPCs, so cards differ."""


@functools.cache
def load(source: Source, device: torch.device) -> Function:
    from thinbit.kernels.jit.driver import LoadedFunction

    return LoadedFunction(source, device)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and starting on 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.lru_cache(8192)
def tensor_map(pointer: int, rows: int, columns: int, item_bytes: int, box_rows: int, box_bytes: int = 128) -> bytes:
    """The TMA descriptor of a dense matrix. Boxes of 128 bytes a row are swizzled in shared memory."""
    box = (box_bytes // item_bytes, box_rows)
    return strided_map(pointer, item_bytes, (columns, rows), (columns,), box, swizzled=box_bytes == 128)


@functools.lru_cache(1024)
def strided_map(
    pointer: int,
    item_bytes: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    *,
    swizzled: bool,
) -> bytes:
    """Dimensions go from the dense one outwards, and `strides`, in items, leaves that one out.

    A copy moves any items of their size. A reduction takes two bytes for a bfloat16.
    """
    from thinbit.kernels.jit.driver import encode_map

    return encode_map(pointer, item_bytes, sizes, strides, box, swizzled=swizzled)


OLDEST_NVRTC = (12, 3)


@functools.cache
def missing_tool() -> str | None:
    """PyTorch's CUDA builds for Linux bring both packages with them."""
    if torch.version.cuda is None:
        return "needs a CUDA build of PyTorch"
    major = torch.version.cuda.split(".")[0]
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError, OSError):
        return f"needs NVRTC: pip install 'cuda-bindings=={major}.*' 'cuda-toolkit[nvrtc]=={major}.*'"
    if version < OLDEST_NVRTC:
        return "needs NVRTC {}.{} or later".format(*OLDEST_NVRTC)
    return targets.unknown_card()
