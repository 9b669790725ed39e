"""From a source to a cubin, which is kept on disk. It needs no GPU."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from thinbit.kernels.jit import binaries
from thinbit.kernels.jit.source import files, with_includes

MAX_THREADS = 16


def cubin(source: str, architecture: str) -> bytes:
    key = (source, architecture, nvrtc.nvrtcVersion()[1:], with_includes(source))
    return binaries.cached(key, lambda: build(source, architecture)[0])


def compile_ahead(sources: Iterable[str], architecture: str, in_time: Callable[[], bool]) -> None:
    """Fills the cache on all cores. A source that does not compile is left to fail where it is used."""

    def one(source: str) -> None:
        with contextlib.suppress(RuntimeError):
            if in_time():
                cubin(source, architecture)

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(one, dict.fromkeys(sources)))


def build(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers, spills and warnings.

    An `architecture` such as "sm_90 as sm_80" compiles for the first the code that the second would get.
    """
    architecture, _, other = architecture.partition(" as sm_")
    if other:
        source = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {other}0\n{source}"
    own = {name: text for name, text in files().items() if ".cu" in name}
    names, headers = ([text.encode() for text in texts] for texts in (own, own.values()))
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), headers, names))
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
        options.append(b"--diag-suppress=177")  # not every constant is used by every variant
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise RuntimeError(f"NVRTC: {report or status.name}")
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC: {result[0].name}")
    return result[-1]
