"""The generation that is timed: its sizes, fitted to the model and the device, and a runner for the autotuner."""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thinbit.autotune.capture import FusedStep
from thinbit.compilation.attach import is_attached
from thinbit.errors import ThinbitError
from thinbit.llm import cpu_layers
from thinbit.llm.corpus import ENCODER_TOKENS
from thinbit.llm.fused_layers import bind_alone, step_gemms
from thinbit.llm.generator import FUSED, Generator, told_by_notes
from thinbit.llm.kv_cache import cache_bytes
from thinbit.llm.prompts import context_length
from thinbit.llm.rows import OnStep
from thinbit.measure.device import total_memory
from thinbit.models.decoder import UnsupportedError
from thinbit.models.reading import read_decoder
from thinbit.progress import bar
from thinbit.report.tables import size

FEWEST_TOKENS = 4
FULL_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
"""So many keep the device busy with an encoder."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int = 1
    prompt_tokens: int = 32
    new_tokens: int = 200
    kv_cache: str = "float"

    def __str__(self) -> str:
        cache = ", fp8 KV cache" if self.kv_cache == "fp8" else ""
        return f"batch {self.batch}, {self.prompt_tokens} prompt and {self.new_tokens} new tokens{cache}"

    def fit(self, model: Any, device: torch.device, **sizes: int | None) -> "Workload":
        """A size that is given is kept or refused. The others are this workload's, shrunk to fit the context."""
        batch, prompt_tokens, new_tokens = sizes.get("batch"), sizes.get("prompt_tokens"), sizes.get("new_tokens")
        context = context_length(model) or 1 << 30
        room = context - new_tokens if new_tokens else context // 2
        prompt = prompt_tokens or max(1, min(self.prompt_tokens, room))
        new = new_tokens or max(1, min(self.new_tokens, context - prompt))
        if prompt + new > context:
            names = " or ".join(f"`{name}`" for name in ("prompt_tokens", "new_tokens") if sizes.get(name))
            advice = f"Lower {names}." if names else "Check its config."
            raise ThinbitError(
                f"{prompt} prompt and {new} new tokens exceed the model's context of {context}. {advice}"
            )
        fitted = replace(self, batch=batch or self.batch, prompt_tokens=prompt, new_tokens=new)
        advice = "Lower `batch`, `prompt_tokens` or `new_tokens`."
        check_fits("the KV cache", fitted.kv_cache_bytes(model) or 0, device, advice)
        return fitted

    def kv_cache_bytes(self, model: Any) -> int | None:
        """None where transformers keeps the cache."""
        try:
            decoder = read_decoder(model)
        except UnsupportedError:
            return None
        length = self.prompt_tokens + self.new_tokens
        return cache_bytes(decoder, self.batch, length, fp8=self.kv_cache == "fp8")


@dataclass(frozen=True, kw_only=True)
class Loops:
    """The decoding loops that ran a workload, tuned and in float, and why either is not the fastest one."""

    workload: Workload
    loop: str
    float_loop: str
    notes: tuple[str, ...]

    def describe(self) -> list[str]:
        other = "" if self.loop == self.float_loop else f", and float in the {self.float_loop} loop"
        return [f"Timed at {self.workload}, in the {self.loop} loop{other}.", *self.notes]


class Decoding:
    """Runs a workload for the autotuner. One Generator serves every run, since it caches a CUDA graph for each plan.

    A Generator knows only its last loop, which may be a losing plan's or the one that hooks force. So the float and
    the tuned model each get a run of their own.
    """

    def __init__(self, model: Any, workload: Workload, ids: Tensor, seconds: float | None = None) -> None:
        """It takes fewer new tokens if decoding the workload's would take over `seconds`."""
        # A prompt that is longer than its row of `ids` continues into the next row, and wraps around at the end.
        indices = torch.arange(workload.batch)[:, None] * ids.shape[1] + torch.arange(workload.prompt_tokens)
        self._prompts = ids.cpu().flatten()[indices % ids.numel()]
        with told_by_notes():
            self._generator = Generator(model)
        if seconds is not None and workload.new_tokens > FEWEST_TOKENS:
            affordable = int(seconds / max(self._step_seconds(), 1e-6))
            workload = replace(workload, new_tokens=max(FEWEST_TOKENS, min(workload.new_tokens, affordable)))
        self.workload = workload
        self._float_loop, self._float_notes = self._loop()
        self.fused_step = None
        if self._float_loop == FUSED:
            gemms = step_gemms(read_decoder(model))
            if model.device.type == "cuda":
                self.fused_step = FusedStep(workload.batch, gemms, bind_alone)
            else:
                gemms = [(layers, cpu_layers.NATIVE) for layers, _ in gemms]
                self.fused_step = FusedStep(workload.batch, gemms, cpu_layers.bind_alone)

    def __call__(self, _: object = None) -> None:
        with told_by_notes():
            self._generator.generate(self._prompts, self.workload.new_tokens, stop_tokens=())

    def loops(self) -> Loops:
        """Call it once the model is tuned."""
        loop, notes = self._loop()
        notes += tuple(f"In float: {note}" for note in self._float_notes if note not in notes)
        return Loops(workload=self.workload, loop=loop, float_loop=self._float_loop, notes=notes)

    def _step_seconds(self) -> float:
        """The median, since the first steps may compile kernels."""
        times: list[float] = []
        with bar("Running the workload"), told_by_notes():
            clock = OnStep(lambda _: times.append(time.monotonic()))
            self._generator.generate(self._prompts, FEWEST_TOKENS, stop_tokens=(), streamer=clock)
        return statistics.median(end - start for start, end in itertools.pairwise(times))

    def _loop(self) -> tuple[str, tuple[str, ...]]:
        with bar("Running the workload"):
            self()
        return self._generator.loop, self._generator.notes


class Encoding:
    """An encoder's workload: one batch without padding, of the tokens of real ones."""

    def __init__(self, model: Any, batches: Sequence[dict[str, Any]], batch: int | None, tokens: int | None) -> None:
        self._model, self.tokens = model, self.tokens_for(model, tokens)
        self.batch = batch or max(1, FULL_BATCH_TOKENS.get(model.device.type, FULL_BATCH_TOKENS["cpu"]) // self.tokens)
        width = getattr(model.config, "hidden_size", 1) * model.dtype.itemsize
        check_fits("one hidden state", self.batch * self.tokens * width, model.device, "Lower `batch`.")
        real = [each.get("attention_mask", torch.ones_like(each["input_ids"])).bool() for each in batches]
        places = torch.arange(self.batch * self.tokens, device=model.device).view(self.batch, -1)
        self._inputs = {}
        for name in batches[0]:
            values = torch.cat([each[name][mask] for each, mask in zip(batches, real, strict=True)])
            self._inputs[name] = values[places % len(values)]

    @staticmethod
    def tokens_for(model: Any, tokens: int | None) -> int:
        context = context_length(model) or 1 << 30
        # RoBERTa's positions start after that of its padding.
        tables = (module for name, module in model.named_modules() if name.endswith("position_embeddings"))
        padding = getattr(next(tables, None), "padding_idx", None)
        context -= 0 if padding is None else padding + 1
        if tokens and tokens > context:
            raise ThinbitError(f"{tokens} tokens exceed the model's context of {context}. Lower `prompt_tokens`.")
        return tokens or min(ENCODER_TOKENS, context)

    def __call__(self, _: object = None) -> None:
        self._model(**self._inputs)

    def describe(self) -> list[str]:
        timed = f"Timed on a batch of {self.batch} texts of {self.tokens} tokens"
        if is_attached(self._model):
            return [f"{timed}, compiled, and float too. For that speed, call thinbit.optimize(model) after loading it."]
        return [f"{timed}, uncompiled."]


def check_fits(what: str, nbytes: int, device: torch.device, advice: str) -> None:
    """Checks before allocating, since the system may overcommit memory and then kill the process."""
    if nbytes > (memory := total_memory(device)):
        raise ThinbitError(f"{what} takes {size(nbytes)}, and {device} has {size(memory)} of memory. {advice}")
