"""Setting tensors aside in host memory or a temporary file, where holding them would take too much memory."""

import contextlib
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO

import torch
from torch import Tensor

STAGING_BYTES = 128 << 20


class SpillFile:
    """It is created by the first write, and deleted with its last reader."""

    def write(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Takes a tensor on the host, and returns a function that reads it back. Raises OSError."""
        offset, shape, dtype = self._file.seek(0, 2), tensor.shape, tensor.dtype
        self._file.write(bytes_of(tensor.contiguous()))
        self._file.flush()

        def read() -> Tensor:
            values = torch.empty(shape, dtype=dtype, device="cpu")
            self._file.seek(offset)
            bytes_of(values)[:] = self._file.read(values.nbytes)
            return values

        return read

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        # A full disk fails the last flush, of data that nobody needs.
        weakref.finalize(self, _close, file)
        return file


def to_file(tensor: Tensor) -> Tensor:
    """A copy that is mapped from a temporary file, and so takes memory only while there is some to spare."""
    host = to_host(tensor.detach()).contiguous()
    try:
        with tempfile.NamedTemporaryFile() as file, torch.inference_mode(False):
            file.write(bytes_of(host))
            file.flush()
            return torch.from_file(file.name, True, host.numel(), dtype=host.dtype, device="cpu").view(host.shape)
    except OSError:  # no room on disk: more memory is better than a failure
        return host


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        file.close()


def to_host(tensor: Tensor) -> Tensor:
    """Ten times as fast as `.cpu()` for a GPU's large tensor, whose time goes to one thread's page faults."""
    if not tensor.is_cuda or tensor.nbytes < STAGING_BYTES // 16 or not tensor.is_contiguous():
        return tensor.cpu()
    host, step = torch.empty_like(tensor, device="cpu"), STAGING_BYTES // tensor.element_size()
    staging = torch.empty(step, dtype=tensor.dtype, device="cpu", pin_memory=True)
    for source, target in zip(tensor.view(-1).split(step), host.view(-1).split(step), strict=True):
        target.copy_(staging[: len(source)].copy_(source))
    return host
