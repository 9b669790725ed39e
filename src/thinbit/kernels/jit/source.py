"""A kernel ready to be compiled: a file of this package, its constants, and the size of its blocks."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from thinbit.kernels.jit.structs import Struct

KERNELS = Path(__file__).parent.parent


@dataclass(frozen=True)
class Source:
    file: str
    constants: tuple[tuple[str, bool | int | float], ...]
    generated: str
    threads: int
    shared_bytes: int
    cluster: int
    beside_gemms: bool
    """Kernels share an SM only if they divide its memory between L1 and shared memory alike, as the GEMMs do."""
    cooperative: bool
    """All its blocks are resident at once, and so may wait for each other. It does not start early."""

    @classmethod
    def of(
        cls,
        file: str,
        constants: Mapping[str, bool | int | float],
        *,
        threads: int,
        shared_bytes: int = 0,
        cluster: int = 1,
        beside_gemms: bool = False,
        cooperative: bool = False,
        generated: str = "",
    ) -> Self:
        """The file sees `constants`, THREADS and SHARED_BYTES as constexpr values, and any `generated` code.

        It defines a kernel with the file's own name, whose one parameter is a struct named Arguments.
        """
        values = {**constants, "THREADS": threads, "SHARED_BYTES": shared_bytes}
        return cls(file, tuple(values.items()), generated, threads, shared_bytes, cluster, beside_gemms, cooperative)

    @property
    def name(self) -> str:
        return PurePosixPath(self.file).stem

    @functools.cached_property
    def arguments(self) -> Struct:
        return self.struct("Arguments")

    def struct(self, name: str) -> Struct:
        return Struct(name, with_includes(self._code), dict(self.constants))

    @functools.cached_property
    def text(self) -> str:
        """What the compiler gets. It also checks that Python packs the arguments to their true size."""
        lines = [f"constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in self.constants]
        return "\n".join([*lines, self._code, f"static_assert(sizeof(Arguments) == {self.arguments.size});", ""])

    @property
    def _code(self) -> str:
        return f'#include "jit/common.cuh"\n{self.generated}\n#include "{self.file}"'


@functools.cache
def files() -> dict[str, str]:
    """Every CUDA and C file of the package, under the name by which it is included."""
    paths = sorted(path for path in KERNELS.rglob("*") if path.suffix in (".cu", ".cuh", ".c", ".h"))
    return {path.relative_to(KERNELS).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def files_digest() -> str:
    return hashlib.sha256(repr(files()).encode()).hexdigest()


def with_includes(code: str) -> str:
    names = re.findall(r'#include "(.*)"', code)
    for name in names:
        names += [inner for inner in re.findall(r'#include "(.*)"', files()[name]) if inner not in names]
    return "\n".join(files()[name] for name in names)
