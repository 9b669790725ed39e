"""Runs a task in a child of the fork server, and reports how it ended.

A task is named as `module:function`. It takes the subject and keyword arguments, and yields dicts of what it finds.
Each is written to a file at once, so a crash loses only what would have come later.
"""

import json
import mmap
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from thinbit.errors import QUOTED_CHARACTERS, ThinbitError, explained, first_line, is_out_of_memory, refusing
from thinbit.train.sweep import server
from thinbit.train.sweep.results import Status

POLL_SECONDS = 0.02
EXIT_SECONDS = 60.0
"""A killed process can take a while to give back a GPU's memory."""
DETAIL_CHARACTERS = 4000
GPU_MEMORY_ERRORS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION")


@dataclass(frozen=True)
class Outcome:
    status: str
    values: dict[str, Any] = field(default_factory=dict)
    """What the task found, even if it did not finish."""
    reason: str | None = None
    detail: str | None = None
    killed: bool = False
    """By something else, which is taken for the system running out of memory."""


class Launcher:
    """Owns the fork server, and the unnamed files that its children inherit. Closing it kills them all."""

    def __init__(self, preloads: Sequence[str]) -> None:
        if not hasattr(os, "fork"):
            raise ThinbitError("trials need a system that can fork. Use Linux, WSL or macOS.")
        # On macOS, a process that has loaded torch is not safe to fork.
        self.preloads = list(preloads) if sys.platform == "linux" else []
        self.preloaded: int | None = None
        self.subject, self.findings, self.log = (tempfile.TemporaryFile() for _ in range(3))  # noqa: SIM115
        self.channel, theirs = multiprocessing.Pipe()
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with theirs:
            self.process = subprocess.Popen(
                server.command(theirs.fileno(), *self.preloads),
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno(), self.subject.fileno(), self.findings.fileno()],
                start_new_session=True,
                # With this variable, asking torch whether there is a GPU does not initialize CUDA.
                env=os.environ | {"PYTHONPATH": paths, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            )

    def set_subject(self, subject: object) -> None:
        advice = "Open files, locks and data loaders' iterators cannot: create them inside a function."
        self.subject.seek(0)
        with refusing("model: it or its step cannot be sent to a child process", advice):
            cloudpickle.dump(subject, self.subject)
        self.subject.flush()

    def ready(self, seconds: float) -> bool:
        """Waits that long for the preloads."""
        if self.preloaded is None and self.channel.poll(max(0, seconds)):
            self.preloaded = self._ask(None)
        return self.preloaded is not None

    def notes(self) -> list[str]:
        dropped = [] if self.preloaded is None else self.preloads[self.preloaded :]
        return [f"Importing {name} starts CUDA, so each trial imports it anew." for name in dropped[:1]]

    def run(
        self, task: str, arguments: dict[str, Any], seconds: float, cancelled: Callable[[], bool] = lambda: False
    ) -> Outcome:
        deadline = time.monotonic() + seconds
        timed_out = f"stopped after {seconds:.0f} s"
        if not self.ready(seconds):
            return Outcome(Status.TIMED_OUT, reason=timed_out)
        for file in (self.findings, self.log):
            os.ftruncate(file.fileno(), 0)
            os.lseek(file.fileno(), 0, os.SEEK_SET)
        pid, code = self.start(task, arguments), None
        try:
            while (code := self.exit_code(pid)) is None and time.monotonic() < deadline and not cancelled():
                time.sleep(POLL_SECONDS)
        finally:
            if code is None:
                server.kill_group(pid)
        if code is None:
            self.kill(pid)

        values: dict[str, Any] = {}
        for line in _read(self.findings.fileno()).split(b"\n")[:-1]:
            values |= json.loads(line)
        outcome = values.pop("outcome", None)
        log, last_line = self._log()
        if code is None:
            return Outcome(Status.NOT_RUN, values) if cancelled() else Outcome(Status.TIMED_OUT, values, timed_out, log)
        if outcome:
            return Outcome(values=values, **outcome)
        if code == -signal.SIGKILL:
            reason = "killed, as the system does when it has no memory left"
            return Outcome(Status.OUT_OF_MEMORY, values, reason, log, killed=True)
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Outcome(Status.CRASHED, values, f"{cause}: {last_line}" if last_line else cause, log)

    def start(self, task: str, arguments: dict[str, Any]) -> int:
        """Returns the child's pid."""
        return int(self._ask((f"{__name__}:work", (self.subject.fileno(), self.findings.fileno(), task, arguments))))

    def exit_code(self, pid: int) -> int | None:
        """None while the child runs. The code can be read once."""
        code: int | None = self._ask(pid)
        return code

    def kill(self, pid: int) -> None:
        server.kill_group(pid)
        deadline = time.monotonic() + EXIT_SECONDS
        while self.exit_code(pid) is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        self.channel.close()
        if self.preloaded is not None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_SECONDS)
        self.process.kill()
        self.process.wait()
        for file in (self.subject, self.findings, self.log):
            file.close()

    def _ask(self, request: object) -> Any:
        """None only reads the server's greeting."""
        try:
            if request is not None:
                self.channel.send(request)
            return self.channel.recv()
        except (EOFError, OSError) as error:
            cause = self._log()[1] or "it was killed"
            raise ThinbitError(
                f"the process that starts the trials has ended ({cause}). Run again to resume."
            ) from error

    def _log(self) -> tuple[str | None, str]:
        """The end of the output, and its last line."""
        tail = _read(self.log.fileno(), DETAIL_CHARACTERS).decode(errors="replace").strip()
        return tail or None, tail.splitlines()[-1][:QUOTED_CHARACTERS] if tail else ""


def work(subject_file: int, findings_file: int, task: str, arguments: dict[str, Any]) -> None:
    """What a child runs."""
    with suppress(OSError):  # when memory runs out, Linux then ends this process and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    with os.fdopen(findings_file, "w", buffering=1, encoding="utf-8") as findings:
        try:
            for found in pkgutil.resolve_name(task)(_load_subject(subject_file), **arguments):
                print(json.dumps(found, allow_nan=False), file=findings)
            outcome: dict[str, str] = {"status": Status.OK}
        except (Exception, SystemExit) as error:
            outcome = _failure(error)
        print(json.dumps({"outcome": outcome}), file=findings)
    sys.stdout.flush()


def _read(file: int, last_bytes: int = sys.maxsize) -> bytes:
    """Leaves the file's position alone, since the children share it."""
    if not os.fstat(file).st_size:
        return b""
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as view:
        return view[-last_bytes:]


def _load_subject(file: int) -> Any:
    advice = "Put that module on sys.path, or define them in the script itself."
    with explained("model: a new process cannot import its code, or the step's", advice, ImportError, AttributeError):
        return cloudpickle.loads(_read(file))


def _failure(error: BaseException) -> dict[str, str]:
    detail = "".join(traceback.format_exception(error))[-DETAIL_CHARACTERS:]
    cause: BaseException | None = error
    while cause is not None:  # the compiler and the libraries wrap the allocator's error in their own
        if is_out_of_memory(cause) or any(words in str(cause) for words in GPU_MEMORY_ERRORS):
            return {"status": Status.OUT_OF_MEMORY, "detail": detail}
        cause = cause.__cause__ or cause.__context__
    named = ": ".join(dict.fromkeys([type(error).__name__, first_line(error)]))
    reason = str(error) if isinstance(error, ThinbitError) else named
    return {"status": Status.FAILED, "reason": reason, "detail": detail}
