"""The fork server: a process that has paid for the imports, and has never initialized CUDA.

It runs as a script, so it imports nothing but its preloads. multiprocessing's own fork server would run the user's
script again. Each child leads a process group, which is killed when the child ends or the caller is gone.
"""

import ctypes
import gc
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

DRIVER = "libcuda.so.1"
CUDA_ERROR_NOT_INITIALIZED = 3


def command(descriptor: int, *preloads: str) -> list[str]:
    """A preload is a module to import, or a `module:function` to call."""
    return [sys.executable, "-P", __file__, str(descriptor), *preloads]


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main(descriptor: int, preloads: list[str]) -> None:
    """Sends the number of preloads kept. Then answers a call with a child's pid, and a pid with its exit code."""
    _preload(descriptor, preloads)
    gc.freeze()
    channel = Connection(descriptor)
    children = set()
    with suppress(EOFError, OSError):
        channel.send(len(preloads))
        while True:
            match channel.recv():
                case (function, arguments):
                    pid = _fork(channel, function, arguments)
                    children.add(pid)
                    channel.send(pid)
                case pid:
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        children.remove(pid)
                        kill_group(pid)
                    channel.send(os.waitstatus_to_exitcode(status) if ended else None)
    for pid in children:
        kill_group(pid)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)


def _preload(descriptor: int, preloads: list[str]) -> None:
    """A fork of a process that has initialized CUDA cannot use it, so the server restarts without such a preload."""
    for index, name in enumerate(preloads):
        with suppress(Exception):  # a child that needs it meets the same error, and reports it
            loaded = pkgutil.resolve_name(name)
            if ":" in name:
                loaded()
        if _cuda_is_initialized():
            os.execv(sys.executable, command(descriptor, *preloads[:index]))
    if preloads and _forks_lack_cuda():
        os.execv(sys.executable, command(descriptor))


def _fork(channel: Connection, function: str, arguments: tuple[Any, ...]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            channel.close()
            pkgutil.resolve_name(function)(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    with suppress(OSError):
        os.setpgid(pid, pid)  # here too, so that the group exists before anything can kill it
    return pid


def _cuda_is_initialized() -> bool:
    try:
        driver = ctypes.CDLL(DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _forks_lack_cuda() -> bool:
    """The direct test, which takes too long to run after every import."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    try:
        os._exit(ctypes.CDLL(DRIVER).cuInit(0) == CUDA_ERROR_NOT_INITIALIZED)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
