"""What the benchmarks share: their results, and getting a fresh model for each row."""

import copy
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinbit.bench import presets
from thinbit.errors import ThinbitError, explained, first_line, is_out_of_memory
from thinbit.files import as_path, check_writable
from thinbit.measure.device import device_for, facts
from thinbit.report import results


class Results:
    """A benchmark's rows, and the facts that hold for all of them. `reword` edits each failure's message."""

    def __init__(self, stem: Path, device: str | None, dtype: str, reword: Callable[[str], str] = str) -> None:
        self.device = device_for(device)
        if self.device.type not in presets.ROWS:
            raise ThinbitError(f"`device`: bench runs on cpu or cuda, not on {self.device.type}.")
        self.stem = as_path(stem)
        check_writable(self.stem.parent)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.about: dict[str, Any] = facts(self.device) | {"dtype": dtype}
        self.rows: list[dict[str, Any]] = []
        self._reword = reword
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._failures: dict[str, list[str]] = defaultdict(list)

    @contextmanager
    def adding(self, row: dict[str, Any], label: str, *, failure_key: str) -> Iterator[None]:
        """The block fills in `row`. If it fails, the row keeps what was measured, and the other rows still run."""
        try:
            yield
        except ThinbitError as error:
            row[failure_key] = self._reword(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                row[failure_key] = f"out of memory on {self.device}. Free some, or give a smaller model or workload."
            else:
                row[failure_key] = f"the model fails ({type(error).__name__}: {first_line(error)}). Check its config."
        self.rows.append(row)
        for note in row["notes"]:
            self._notes[note].append(label)
        if row[failure_key]:
            self._failures[row[failure_key]].append(label)

    @property
    def notes(self) -> list[str]:
        return [f"{', '.join(labels)}: {note}" for note, labels in self._notes.items()]

    @property
    def failure(self) -> str:
        return " ".join(f"{', '.join(labels)}: {failure}" for failure, labels in self._failures.items())

    def write(self, bars: results.Bars, label: str, baseline: float = 1) -> None:
        """Long benchmarks call it after every row, since the system may kill a process that runs out of memory."""
        with explained(f"{self.stem.parent}: cannot be written", "Choose another `out`.", OSError):
            self.stem.parent.mkdir(parents=True, exist_ok=True)
            results.write(self.stem, self.about, self.rows, bars, label, baseline)


def copy_to(model: Any, device: torch.device) -> Any:
    """A copy that may be quantized. Weights that are already on `device` are shared."""
    release_memory(device)
    moved: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    moved |= {id(p): nn.Parameter(p.detach().to(device), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, moved)


def release_memory(device: torch.device) -> None:
    """Frees the models and CUDA graphs that only a reference cycle holds, and restarts the count of peak memory."""
    gc.collect()
    if device.type == "cuda" and torch.cuda.is_initialized():  # until then there is no count, and resetting it fails
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
