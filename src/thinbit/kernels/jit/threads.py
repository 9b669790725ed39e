"""Runs a program's operations on torch's own threads, so that no second pool spins against those."""

import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

import torch

from thinbit.compat.aten import TORCH_LIBRARY
from thinbit.compat.imports import IMPORTING_PID
from thinbit.kernels.jit import host
from thinbit.kernels.jit.structs import Struct

_own_threads = contextvars.ContextVar("threads", default=0)


def run(operations: bytes, count: int, arguments: bytes) -> None:
    threads = _own_threads.get() or torch.get_num_threads()
    _entry()(operations, count, arguments, threads, None if is_forked() else _openmp())


@functools.cache
def operation() -> Struct:
    return host.library(host.RUNNER).struct("Operation")


def is_forked() -> bool:
    """OpenMP's threads do not survive a fork, and it would wait for them for ever. So each call starts its own."""
    return os.getpid() != IMPORTING_PID


@contextlib.contextmanager
def safe_after_fork() -> Iterator[None]:
    """In a forked process, torch's operators get one thread inside the block, and thinbit's kernels keep theirs."""
    count = torch.get_num_threads()
    if count == 1 or not is_forked():
        yield
        return
    token = _own_threads.set(count)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
        _own_threads.reset(token)


@functools.cache
def _entry() -> Callable[..., object]:
    entry = host.library(host.RUNNER).symbols.run_program
    entry.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
    return entry


@functools.cache
def _openmp() -> int | None:
    """None in a build of torch without OpenMP."""
    parallel = getattr(ctypes.CDLL(TORCH_LIBRARY), "GOMP_parallel", None)
    return ctypes.cast(parallel, ctypes.c_void_p).value if parallel else None
