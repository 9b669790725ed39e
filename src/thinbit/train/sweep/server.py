"""The process that children are forked from. It has paid for the imports, and has never touched CUDA.

A child leads its own process group. The server kills that group when the child ends, when the caller hangs up on it,
and when the caller itself is gone, so even a caller that was killed leaves nothing behind.
"""

import ctypes
import gc
import os
import pkgutil
import select
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress

from thinbit.train.sweep import worker

NUMBER = struct.Struct("q")
POLL_SECONDS = 0.01
DRIVER, NOT_INITIALIZED = "libcuda.so.1", 3
FILES = 5
"""What comes with a request: the socket for the child's pid and exit code, and the four files of `worker.work`."""


def main(descriptor: str, *preloads: str) -> None:
    for index, name in enumerate(preloads):
        with suppress(Exception):  # a child that needs it meets the same error, and reports it
            loaded = pkgutil.resolve_name(name)
            if ":" in name:
                loaded()
        if _cuda_has_started():
            os.execv(sys.executable, [*command(int(descriptor)), *preloads[:index]])
    if preloads and _forks_lack_cuda():
        os.execv(sys.executable, command(int(descriptor)))
    gc.freeze()
    channel = socket.socket(fileno=int(descriptor))
    channel.sendall(NUMBER.pack(len(preloads)))
    children: dict[socket.socket, int] = {}
    try:
        _serve(channel, children)
    finally:
        for pid in children.values():
            kill_group(pid)
        for pid in children.values():
            os.waitpid(pid, 0)
    os._exit(0)


def command(descriptor: int) -> list[str]:
    return [sys.executable, "-P", "-m", "thinbit.train.sweep.server", str(descriptor)]


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve(channel: socket.socket, children: dict[socket.socket, int]) -> None:
    unwanted: set[socket.socket] = set()
    while True:
        watched = [channel, *(children.keys() - unwanted)]
        for ready in select.select(watched, [], [], POLL_SECONDS if children else None)[0]:
            if ready is not channel:
                kill_group(children[ready])
                unwanted.add(ready)
                continue
            request, files, _, _ = socket.recv_fds(channel, 1, FILES)
            if not request:
                return
            line = socket.socket(fileno=files[0])
            children[line] = _fork(files[1:], [channel, line, *children])
            _tell(line, children[line])
        for line, pid in list(children.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                kill_group(children.pop(line))
                unwanted.discard(line)
                _tell(line, os.waitstatus_to_exitcode(status))
                line.close()


def _fork(files: list[int], sockets: list[socket.socket]) -> int:
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            for inherited in sockets:
                inherited.close()
            worker.work(*files)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    with suppress(OSError):
        os.setpgid(pid, pid)  # here too, so that the group exists before anything can ask to kill it
    for file in files:
        os.close(file)
    return pid


def _tell(line: socket.socket, number: int) -> None:
    with suppress(OSError):
        line.sendall(NUMBER.pack(number))


def _cuda_has_started() -> bool:
    """After that, no forked child could use CUDA. Until it has started, the driver answers with an error."""
    try:
        driver = ctypes.CDLL(DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _forks_lack_cuda() -> bool:
    """The direct test, which takes too long to run after every import."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == NOT_INITIALIZED
    try:
        os._exit(NOT_INITIALIZED if ctypes.CDLL(DRIVER).cuInit(0) == NOT_INITIALIZED else 0)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
