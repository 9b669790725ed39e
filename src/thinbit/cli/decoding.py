"""The generation that `thinbit tune` times, and which loop runs it."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from thinbit.bench.decode import Workload
from thinbit.cli.workload import describe
from thinbit.llm.generator import Generator, told_by_notes
from thinbit.progress import bar


class Decoding:
    """A workload for `autoquant`. One Generator serves every run, since it keeps a graph for each state of the model.

    The Generator knows only its last loop. In `autoquant` that may be a losing plan's, or the one that hooks force,
    so the float and the tuned model each get a run of their own.
    """

    def __init__(self, model: Any, workload: Workload, rows: Tensor) -> None:
        # A prompt that is longer than its row goes on into the next, and past the last into the first.
        places = torch.arange(workload.batch)[:, None] * rows.shape[1] + torch.arange(workload.prompt_tokens)
        self._workload, self._prompts = workload, rows.cpu().flatten()[places % rows.numel()]
        with told_by_notes():
            self._generator = Generator(model)
        self._float_loop, self._float_notes = self._loop()

    def __call__(self, _: object = None) -> None:
        with told_by_notes():
            self._generator.generate(self._prompts, self._workload.new_tokens, stop_tokens=())

    def report(self) -> tuple[dict[str, Any], list[str]]:
        """For JSON and for people, once the model is tuned."""
        loop, own = self._loop()
        notes = [*own, *(f"In float: {note}" for note in self._float_notes if note not in own)]
        other = "" if loop == self._float_loop else f", and float in the {self._float_loop} loop"
        data = {"workload": asdict(self._workload), "loop": loop, "float_loop": self._float_loop, "notes": notes}
        return data, [f"Timed at {describe(self._workload)}, in the {loop} loop{other}.", *notes]

    def _loop(self) -> tuple[str, tuple[str, ...]]:
        with bar("Running the workload"):
            self()
        return self._generator.loop, self._generator.notes
