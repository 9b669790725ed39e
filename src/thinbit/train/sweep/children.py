"""Starting a task in a child process, and learning how it ended."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from thinbit.errors import QUOTED_CHARACTERS, ThinbitError
from thinbit.train.sweep import server
from thinbit.train.sweep.records import Status

POLL_SECONDS = 0.02
EXIT_SECONDS = 60.0
"""A killed process can take a while to give back a GPU's memory."""
LOG_BYTES = 4000
KILLED = "killed, as the system does when it has no memory left"


@dataclass(frozen=True)
class Outcome:
    status: str
    values: dict[str, Any] = field(default_factory=dict)
    """What the task found, even if it did not finish."""
    reason: str | None = None
    detail: str | None = None


class Launcher:
    """Owns the server. A preload is a module to import there, or a `module:function` to call."""

    def __init__(self, preloads: Sequence[str]) -> None:
        if not hasattr(os, "fork"):
            raise ThinbitError("trials need a system that can fork. Use Linux, WSL or macOS.")
        # On macOS, a process that has loaded torch is not safe to fork.
        self.preloads = list(preloads) if sys.platform == "linux" else []
        self.loaded: int | None = None
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.channel, theirs = socket.socketpair()
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [*server.command(theirs.fileno()), *self.preloads],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # With this variable, asking torch whether there is a GPU does not start CUDA.
                env=os.environ | {"PYTHONPATH": paths, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            )

    def ready(self, seconds: float) -> bool:
        if self.loaded is None and select.select([self.channel], [], [], max(0, seconds))[0]:
            self.loaded = self.number_from(self.channel)
        return self.loaded is not None

    def notes(self) -> list[str]:
        if self.loaded is None or self.loaded == len(self.preloads):
            return []
        return [f"Importing {self.preloads[self.loaded]} starts CUDA, so each trial imports it anew and starts later."]

    def number_from(self, line: socket.socket) -> int:
        with suppress(OSError):
            if data := line.recv(server.NUMBER.size, socket.MSG_WAITALL):
                return int(server.NUMBER.unpack(data)[0])
        last = _last_line(_tail(self.log)) or "it was killed"
        raise ThinbitError(f"the process that starts the trials has ended ({last}). Run again to resume.")

    def close(self) -> None:
        self.channel.close()
        if self.loaded is not None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_SECONDS)
        self.process.kill()
        self.process.wait()
        self.log.close()


class Child:
    """One running task. Closing it kills whatever is left of it."""

    def __init__(self, launcher: Launcher, subject: IO[bytes], task: str, arguments: Mapping[str, Any]) -> None:
        self.launcher, self.started = launcher, time.monotonic()
        self.code: int | None = None
        with ExitStack() as stack:
            order, self.findings, self.log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            order.write(json.dumps({"task": task, "arguments": arguments}).encode())
            order.flush()
            self.line, theirs = socket.socketpair()
            stack.enter_context(self.line)
            with theirs, suppress(OSError):  # a server that is gone shows in the next line
                files = [file.fileno() for file in (theirs, subject, order, self.findings, self.log)]
                socket.send_fds(launcher.channel, [b"."], files)
            self.pid = launcher.number_from(self.line)
            self.files = stack.pop_all()

    def has_ended(self, seconds: float = 0) -> bool:
        if self.code is None and select.select([self.line], [], [], seconds)[0]:
            try:
                self.code = self.launcher.number_from(self.line)
            except ThinbitError:
                self.code = -signal.SIGKILL
                server.kill_group(self.pid)
                raise
        return self.code is not None

    def wait(self, seconds: float, give_up: Callable[[], bool] = lambda: False) -> Outcome:
        try:
            while not self.has_ended(POLL_SECONDS):
                late = time.monotonic() - self.started > seconds
                if late or give_up():
                    self._kill()
                    values, _ = self._findings()
                    if late:
                        return Outcome(Status.TIMED_OUT, values, f"stopped after {seconds:.0f} s", _tail(self.log))
                    return Outcome(Status.NOT_RUN, values)
            return self._outcome()
        finally:
            self.close()

    def close(self) -> None:
        with self.files:
            self._kill()

    def _kill(self) -> None:
        if self.code is None:
            with suppress(OSError):
                self.line.shutdown(socket.SHUT_WR)
            self.has_ended(EXIT_SECONDS)

    def _findings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self.findings.seek(0)
        messages = [json.loads(line) for line in self.findings if line.endswith(b"\n")]
        values = {key: value for message in messages for key, value in message.get("values", {}).items()}
        return values, next((message for message in messages if "status" in message), {})

    def _outcome(self) -> Outcome:
        assert self.code is not None
        (values, ending), log = self._findings(), _tail(self.log)
        if ending:
            return Outcome(values=values, **ending)
        if self.code == -signal.SIGKILL:
            return Outcome(Status.OUT_OF_MEMORY, values, KILLED, log)
        cause = signal.strsignal(-self.code) if self.code < 0 else f"exit code {self.code}"
        return Outcome(Status.CRASHED, values, ": ".join(filter(None, [cause, _last_line(log)])), log)


def _tail(file: IO[bytes]) -> str | None:
    start = max(0, os.fstat(file.fileno()).st_size - LOG_BYTES)
    return os.pread(file.fileno(), LOG_BYTES, start).decode(errors="replace").strip() or None


def _last_line(log: str | None) -> str | None:
    return log.splitlines()[-1][:QUOTED_CHARACTERS] if log else None
