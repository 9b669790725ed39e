"""A kernel ready to be compiled: a file of this package, its constants, and the size of its blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self


@dataclass(frozen=True)
class Source:
    name: str
    """Of the kernel, and of its file."""
    text: str
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    beside_products: bool = False
    """Kernels share an SM only if they divide its memory between cache and shared memory alike."""

    @classmethod
    def of(
        cls,
        file: str,
        constants: Mapping[str, bool | int | float],
        *,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        beside_products: bool = False,
        generated: str = "",
    ) -> Self:
        """The file sees `constants`, THREADS and SHARED_BYTES as constexpr values, and any `generated` code."""
        values = {**constants, "THREADS": threads, "SHARED_BYTES": shared_bytes}
        lines = [f"constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()]
        text = "\n".join([*lines, '#include "jit/common.cuh"', generated, f'#include "{file}"', ""])
        return cls(PurePosixPath(file).stem, text, threads, shared_bytes, cluster, beside_products)
