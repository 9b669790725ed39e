"""Calibrated weights until they are applied. What does not fit in memory is spilled to a temporary file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor

from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Spec
from thinbit.formats.stacked import weight_of
from thinbit.measure.device import total_memory
from thinbit.nn.sites import Site
from thinbit.nn.spill import SpillFile

HOST_BYTES = 1 << 29
GPU_SHARE = 0.5
"""A weight stays on its GPU while less than this share of the memory there is in use."""


class Store:
    def __init__(self) -> None:
        self._entries: dict[tuple[Site, Spec], tuple[tuple[int, ...], dict[str, Callable[[], Tensor]]]] = {}
        self._host_bytes = 0
        self._file = SpillFile()

    def put(self, site: Site, weight: Encoded, home: torch.device) -> None:
        readers = {name: self._keep(part, home) for name, part in weight.parts.items()}
        self._entries[site, weight.spec] = weight.shape, readers

    def get(self, site: Site, spec: Spec) -> Encoded | None:
        """On the site's device."""
        if (site, spec) not in self._entries:
            return None
        shape, readers = self._entries[site, spec]
        return weight_of(spec, shape, {name: read().to(site.weight.device) for name, read in readers.items()})

    def __iter__(self) -> Iterator[tuple[Site, Encoded]]:
        return ((site, cast(Encoded, self.get(site, spec))) for site, spec in self._entries)

    def _keep(self, part: Tensor, home: torch.device) -> Callable[[], Tensor]:
        if home.type == "cuda" and torch.cuda.memory_allocated(home) < GPU_SHARE * total_memory(home):
            return part.to(home).detach
        part = part.cpu()
        if self._host_bytes + part.nbytes > HOST_BYTES:
            with contextlib.suppress(OSError):  # no room on disk: more memory is better than a failure
                return self._file.write(part)
        self._host_bytes += part.nbytes
        return part.detach
