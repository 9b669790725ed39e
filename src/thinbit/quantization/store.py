"""Calibrated weights until they are applied. What does not fit in memory is spilled to a temporary file."""

import contextlib
import tempfile
import weakref
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Spec
from thinbit.formats.stacked import weight_of
from thinbit.nn.convert import bytes_of
from thinbit.nn.sites import Site

HOST_BYTES = 1 << 29
GPU_SHARE = 0.5
"""A weight stays on its GPU while less than this share of the memory there is in use."""


@dataclass(frozen=True)
class _Spilled:
    offset: int
    like: Tensor


class Store:
    def __init__(self) -> None:
        self._entries: dict[tuple[Site, Spec], tuple[tuple[int, ...], dict[str, Tensor | _Spilled]]] = {}
        self._host_bytes = 0
        self._file: IO[bytes] | None = None

    def put(self, site: Site, weight: Encoded, home: torch.device) -> None:
        parts = {name: self._keep(part, home) for name, part in weight.parts.items()}
        self._entries[site, weight.spec] = weight.shape, parts

    def get(self, site: Site, spec: Spec) -> Encoded | None:
        """On the site's device."""
        if (site, spec) not in self._entries:
            return None
        shape, parts = self._entries[site, spec]
        device = site.weight.device
        return weight_of(spec, shape, {name: self._read(part).to(device) for name, part in parts.items()})

    def _keep(self, part: Tensor, home: torch.device) -> Tensor | _Spilled:
        if home.type == "cuda" and _has_room(home):
            return part.to(home)
        part = part.cpu()
        if self._host_bytes + part.nbytes > HOST_BYTES:
            with contextlib.suppress(OSError):  # no room on disk: more memory is better than a failure
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, _close, self._file)
                offset = self._file.seek(0, 2)
                self._file.write(bytes_of(part.contiguous()))
                self._file.flush()
                return _Spilled(offset, torch.empty(part.shape, dtype=part.dtype, device="meta"))
        self._host_bytes += part.nbytes
        return part

    def _read(self, part: Tensor | _Spilled) -> Tensor:
        if isinstance(part, Tensor):
            return part
        assert self._file is not None
        values = torch.empty_like(part.like, device="cpu")
        self._file.seek(part.offset)
        bytes_of(values)[:] = self._file.read(values.nbytes)
        return values


def _has_room(device: torch.device) -> bool:
    return bool(torch.cuda.memory_allocated(device) < GPU_SHARE * torch.cuda.get_device_properties(device).total_memory)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # a full disk fails the last flush, of data that nobody needs
        file.close()
