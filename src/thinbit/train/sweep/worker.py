"""What a child does: read its order, run the task, and write down each thing that the task finds."""

import json
import mmap
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from thinbit.errors import ThinbitError, first_line, is_out_of_memory
from thinbit.train.sweep.records import Status

TRACEBACK_CHARACTERS = 4000
GPU_MEMORY_ERRORS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION")


def work(subject_file: int, order_file: int, findings_file: int, log_file: int) -> None:
    """A task is a generator of dicts. Each is written at once, so a crash loses only what would have come later."""
    os.dup2(log_file, 1)
    os.dup2(log_file, 2)
    with suppress(OSError):  # when memory runs out, Linux then ends this process and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    with os.fdopen(findings_file, "w", buffering=1, encoding="utf-8") as findings:
        try:
            order = json.loads(_content(order_file))
            task = pkgutil.resolve_name(order["task"])
            for found in task(_subject(subject_file), **order["arguments"]):
                print(json.dumps({"values": found}, allow_nan=False), file=findings)
            ending: dict[str, Any] = {"status": Status.OK}
        except (Exception, SystemExit) as error:
            ending = _failure(error)
        print(json.dumps(ending), file=findings)
    sys.stdout.flush()


def _content(file: int) -> bytes:
    """Children share the file's position, so they map it."""
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as view:
        return view[:]


def _subject(file: int) -> Any:
    try:
        return cloudpickle.loads(_content(file))
    except (ImportError, AttributeError) as error:
        raise ThinbitError(
            f"model: a new process cannot import its code, or the step's ({first_line(error)}). "
            "Put that module on sys.path, or define them in the script itself."
        ) from error


def _failure(error: BaseException) -> dict[str, Any]:
    detail = "".join(traceback.format_exception(error))[-TRACEBACK_CHARACTERS:]
    if _lacks_memory(error):
        return {"status": Status.OUT_OF_MEMORY, "detail": detail}
    ours = isinstance(error, ThinbitError)
    reason = str(error) if ours else ": ".join(dict.fromkeys([type(error).__name__, first_line(error)]))
    return {"status": Status.FAILED, "reason": reason, "detail": detail}


def _lacks_memory(error: BaseException | None) -> bool:
    """The compiler and the libraries wrap the allocator's error in their own."""
    if error is None:
        return False
    if is_out_of_memory(error) or any(words in str(error) for words in GPU_MEMORY_ERRORS):
        return True
    return _lacks_memory(error.__cause__ or error.__context__)
