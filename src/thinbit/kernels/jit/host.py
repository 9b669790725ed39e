"""The CPU's kernels: which instruction set to use, and compiling a C file of this package for it."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from thinbit.errors import ThinbitError
from thinbit.kernels.jit import binaries
from thinbit.kernels.jit.source import KERNELS, files, files_digest, with_includes
from thinbit.kernels.jit.structs import Struct

PRELUDE, RUNNER = "jit/simd.h", "jit/threads.c"
FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")


class Isa(NamedTuple):
    name: str
    capabilities: tuple[str, ...]
    """What it needs, in torch's names."""
    flags: tuple[str, ...]
    lanes: int
    """Of float32, in a vector."""

    @property
    def has_int8_dot(self) -> bool:
        return not {"avx512_vnni", "avx_vnni", "dot"}.isdisjoint(self.capabilities)


def _x86(name: str, lanes: int, *extensions: str) -> Isa:
    flags = ("-m" + each.replace("_", "") for each in extensions)
    return Isa(name, ("avx2", "fma3", "f16c", *extensions), ("-mavx2", "-mfma", "-mf16c", *flags), lanes)


_AVX512 = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
ISAS = {
    each.name: each
    for each in (
        _x86("avx512_bf16", 16, *_AVX512, "avx512_vnni", "avx512_bf16"),
        _x86("avx512_vnni", 16, *_AVX512, "avx512_vnni"),
        _x86("avx512", 16, *_AVX512),
        _x86("avx_vnni", 8, "avx_vnni"),
        _x86("avx2", 8),
        Isa("neon", ("neon", "dot"), ("-march=armv8.2-a+dotprod",), 4),
    )
}
"""The fastest first."""


def available_isas() -> list[Isa]:
    capabilities = torch.cpu.get_capabilities()
    return [each for each in ISAS.values() if all(map(capabilities.get, each.capabilities))]


@functools.cache
def isa() -> Isa | None:
    """THINBIT_CPU_ISA names another than the fastest that compiles, or is "none". It follows a cap on torch's too."""
    available = {each.name: each for each in available_isas()}
    name = os.environ.get("THINBIT_CPU_ISA", "").lower()
    if name not in (*available, "none", ""):
        raise ThinbitError(f"THINBIT_CPU_ISA: got '{name}'. This CPU has {', '.join([*available, 'none'])}.")
    if not name and os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
        name = "avx2"
    if name or not available or sys.platform == "win32":
        return available.get(name)
    for each in available.values():  # an older compiler lacks the newest instructions
        with contextlib.suppress(ThinbitError):
            compiler(each)
            return each
    return next(iter(available.values()))


@functools.cache
def compiler(target: Isa) -> list[str]:
    """CC's command, or else the first of the system's and ziglang's that can compile what every kernel runs on."""
    zig = [[sys.executable, "-m", "ziglang", "cc"]] if importlib.util.find_spec("ziglang") else []
    given = shlex.split(os.environ.get("CC", ""))
    commands = [given] if given else [*([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), *zig]
    cause = "none was found"
    for command in commands:
        if not shutil.which(command[0]):  # the cache may still hold what it compiled
            cause = f"{command[0]} was not found"
            continue
        try:
            Library(RUNNER, {}, target, command)
        except (OSError, ThinbitError) as error:
            cause = str(error)
        else:
            return command
    advice = "Correct or unset CC" if given else "Install gcc or clang, or run `pip install ziglang`"
    raise ThinbitError(f"needs a C compiler ({cause}). {advice}")


@functools.cache
def missing_tool() -> str | None:
    """Why no kernel can be compiled here."""
    if (target := isa()) is None:
        return "needs a CPU with AVX2, or with NEON's dot products, and THINBIT_CPU_ISA must not be 'none'"
    if sys.platform == "win32":
        return "needs Linux or macOS"
    try:
        compiler(target)
    except ThinbitError as error:
        return str(error)
    return None


def build(file: str, constants: Mapping[str, int], target: Isa, command: list[str]) -> bytes:
    features = target.flags
    if "ziglang" in command:  # it would build for this very CPU, and has its own syntax for Arm's features
        features = ("-mcpu=baseline+dotprod",) if target.name == "neon" else ("-mcpu=baseline", *features)
    macros = (f"-D{name}={int(value)}" for name, value in {**constants, "LANES": target.lanes}.items())
    flags = [*FLAGS, *features, *macros]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.so"
        inputs = [f"-I{KERNELS}", "-include", str(KERNELS / PRELUDE), str(KERNELS / file), "-lm", "-lpthread"]
        done = subprocess.run([*command, *flags, *inputs, "-o", path], capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise ThinbitError(f"{shlex.join(command)} cannot compile {file} for {target.name}: {cause}")
        return path.read_bytes()


class Function(NamedTuple):
    """A `TASK`, and the struct that it takes."""

    address: int
    arguments: Struct


class Library:
    def __init__(self, file: str, constants: Mapping[str, int], target: Isa, command: list[str]) -> None:
        key = (file, constants, target, FLAGS, command, sys.platform, files_digest())
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder) / "kernel.so"
            path.write_bytes(binaries.cached(key, lambda: build(file, constants, target, command)))
            self.symbols = ctypes.CDLL(str(path))
        self._code = files()[PRELUDE] + with_includes(f'#include "{file}"')
        self._functions: dict[str, Function] = {}

    def struct(self, name: str) -> Struct:
        return Struct(name, self._code, {})

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            arguments = self._code.partition(f"\nTASK({name}, ")[2].partition(")")[0]
            address = ctypes.cast(self.symbols[name], ctypes.c_void_p).value or 0
            self._functions[name] = Function(address, self.struct(arguments))
        return self._functions[name]


def library(file: str, **constants: int) -> Library:
    """The file is compiled after the PRELUDE, with `constants` and LANES as macros."""
    return _library(file, tuple(constants.items()), isa())


@functools.cache
def _library(file: str, constants: tuple[tuple[str, int], ...], target: Isa) -> Library:
    return Library(file, dict(constants), target, compiler(target))
