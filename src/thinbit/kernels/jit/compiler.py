"""From a source to a cubin, which is kept on disk. It needs no GPU."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from thinbit.files import write_bytes
from thinbit.kernels.jit.source import files
from thinbit.measure import cache

DIGEST_BYTES = hashlib.sha256().digest_size
MAX_THREADS = 16


def cubin(source: str, architecture: str) -> bytes:
    """A cached file starts with the checksum of the rest. One that is damaged is compiled again."""
    key = hashlib.sha256(repr((source, architecture, nvrtc.nvrtcVersion()[1:], _files_digest())).encode())
    path = cache.folder() / "kernels" / key.hexdigest()[:32]
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:DIGEST_BYTES] == hashlib.sha256(content[DIGEST_BYTES:]).digest():
            return content[DIGEST_BYTES:]
    binary, _ = build(source, architecture)
    with contextlib.suppress(OSError):  # without a cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(binary).digest() + binary)
    return binary


def compile_ahead(sources: Iterable[str], architecture: str, in_time: Callable[[], bool]) -> None:
    """Fills the cache on all cores. A source that does not compile is left to fail where it is used."""

    def one(source: str) -> None:
        with contextlib.suppress(RuntimeError):
            if in_time():
                cubin(source, architecture)

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(one, dict.fromkeys(sources)))


def build(source: str, architecture: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers, spills and warnings."""
    names, headers = ([text.encode() for text in texts] for texts in (files(), files().values()))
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


@functools.cache
def _files_digest() -> str:
    return hashlib.sha256(repr(files()).encode()).hexdigest()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC: {result[0].name}")
    return result[-1]
