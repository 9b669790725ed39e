"""Picks the fastest loop that can run a model and a call, and keeps its cache and graphs for the next."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from thinbit.errors import ThinbitError, is_out_of_memory
from thinbit.kernels.jit.threads import safe_after_fork
from thinbit.llm import cpu_backend, own_prefill, scheduling, transformers_loop
from thinbit.llm.backend import Backend, plain_torch
from thinbit.llm.captured_step import CapturedStep, signature
from thinbit.llm.cuda_backend import CudaBackend
from thinbit.llm.cuda_support import check_support
from thinbit.llm.paged_backends import NoRoomError
from thinbit.llm.request import Request
from thinbit.llm.reused_backend import ReusedBackend, check_bounds
from thinbit.llm.rows import Rows
from thinbit.llm.runner import Runner
from thinbit.llm.sampling import Request as Batch
from thinbit.llm.scheduler import Scheduler
from thinbit.llm.speculation.draft import NO_DRAFTS, Draft
from thinbit.llm.torch_backend import TorchBackend
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.marks import marks_of
from thinbit.models.reading import check_rope, read_decoder, rope_limit, without_peft

FP8_ADVICE = ", or pass kv_cache='fp8' to the Generator"
FUSED, TORCH, GRAPH, TRANSFORMERS = "fused", "Llama", "CUDA graph", "transformers"
"""The values of `Generator.loop`."""
Action = Callable[[], object]


class SlowLoopWarning(UserWarning):
    pass


class _ChangedError(Exception):
    """The model is not the one that the graphs were captured from."""


def told_by_notes() -> contextlib.AbstractContextManager[object]:
    """For a caller that shows `notes` itself."""
    return warnings.catch_warnings(action="ignore", category=SlowLoopWarning)


class Loops:
    """The base of `Generator`. A call runs as one static batch, or else through a scheduler."""

    def __init__(self, model: Any, draft: Draft | None, *, fp8_cache: bool) -> None:
        self._model, self._draft, self._fp8_cache = model, draft, fp8_cache
        self.loop = TRANSFORMERS
        self.notes: tuple[str, ...] = ()
        self._fused: ReusedBackend | None = None
        self._captured: tuple[list[object], CapturedStep | str] | None = None
        self._kept: scheduling.Kept | None = None
        self._marks: list[object] = []
        """Of the model, when `_fused` last followed it."""
        self._told: set[str] = set()
        self._lock = threading.RLock()
        self._running = False
        self._choose_loop()

    def __getstate__(self) -> dict[str, Any]:
        kept = dict.fromkeys(("_fused", "_captured", "_kept", "_lock"))
        return vars(self) | kept | {"_marks": [], "_running": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_draft": None} | state, _fused=None, _captured=None, _kept=None)
        vars(self).update(_told=set(state["notes"]), _lock=threading.RLock())

    def _run(self, batch: Batch, rows: Rows, *, repeatable: bool) -> None:
        with self._lock:
            if self._running:
                raise ThinbitError("generate: was called from inside its own streamer. Use a second Generator.")
            self._running = True
            try:
                drafts = self._draft is not None and not batch.inputs
                paged = self.loop in (FUSED, TORCH) and scheduling.is_faster(batch, repeatable=repeatable)
                if drafts or paged or not batch.sampling.plain or not self._decode_if_it_fits(batch, rows):
                    self._schedule(batch, rows)
                if self._draft and (batch.inputs or batch.sampling.processors):
                    self._tell(*dict.fromkeys((*self.notes, NO_DRAFTS)))
            finally:
                self._running = False

    def _decode_if_it_fits(self, batch: Batch, rows: Rows) -> bool:
        """As one static batch. False if the scheduler may do with less memory."""
        try:
            self._decode(batch)
            return True
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._fused = self._captured = self._kept = None
        if len(batch.prompts) > 1 and not any(rows.tokens):
            return False
        # Raised out here, since the other error's traceback holds on to the memory.
        raise self._out_of_memory(batch)

    def _out_of_memory(self, batch: Batch) -> ThinbitError:
        smaller = "" if self._fp8_cache or self.loop not in (FUSED, TORCH) else FP8_ADVICE
        return ThinbitError(
            f"out of memory on {self._model.device} for {len(batch.prompts)} prompt(s) of up to {batch.length} "
            f"tokens, new ones included. Lower max_new_tokens or the batch{smaller}."
        )

    def _schedule(self, batch: Batch, rows: Rows) -> None:
        ends = frozenset(batch.stop)
        requests = [
            Request(prompt, batch.new_tokens, batch.sampling, ends, row) for row, prompt in enumerate(batch.prompts)
        ]
        decoder, limit = self._choose_loop(), rope_limit(self._model.config.get_text_config())
        if decoder is None or batch.inputs or batch.length > (limit or batch.length):
            scheduling.run(self._new_scheduler(None, scheduling.Sizes(), batch.inputs), requests, rows)
            return
        sizes, marks = scheduling.Sizes.of(requests, decoder.like.device), marks_of(self._model)
        marks += self._draft.marks() if self._draft else ()
        kept, self._kept = self._kept, None
        if kept is None or kept.marks != marks or not kept.sizes.cover(sizes):
            kept = self._fused = None  # frees their memory first
            with contextlib.suppress(NoRoomError):
                kept = scheduling.Kept(self._new_scheduler(decoder, sizes, {}), sizes, marks)
        if kept is None or kept.scheduler.max_length < batch.length:
            raise self._out_of_memory(batch)
        self.notes = kept.scheduler.notes
        with kept.using(decoder) as scheduler:
            scheduling.run(scheduler, requests, rows)
        self._kept = kept if kept.is_small else None

    def _new_scheduler(
        self, decoder: Decoder | None, sizes: scheduling.Sizes, inputs: Mapping[str, Any] | None = None
    ) -> Scheduler:
        """`inputs` are those of the one call that it is for."""
        if decoder is None:
            model = without_peft(self._model) if inputs else self._model
            own_prefill.forget_images(model)
            scheduler = scheduling.own_scheduler(
                model, inputs or {}, captures=inputs is None and model.device.type == "cuda"
            )
            self.loop = TRANSFORMERS
            self._tell(*self.notes, *scheduler.notes, *([NO_DRAFTS] if self._draft else []))
        else:
            drafter = self._draft.speculator(decoder) if self._draft else None
            scheduler = scheduling.paged_scheduler(self._model, decoder, sizes, drafter, fp8=self._fp8_cache)
            scheduler.notes += drafter.source.notes if drafter else ()
            self.notes = scheduler.notes
        return scheduler

    def _decode(self, batch: Batch) -> None:
        device = self._model.device
        native = (self.loop == FUSED or self._fused is not None) and device.type == "cpu"
        with plain_torch(device), safe_after_fork() if native else contextlib.nullcontext():
            if self._decode_if_unchanged(batch):
                return
            if (decoder := self._choose_loop(batch.lengths)) is None:
                self._decode_in_transformers(batch)
            elif self.loop == TORCH:
                backend = TorchBackend(decoder, len(batch.prompts), batch.length, fp8_cache=self._fp8_cache)
                self._run_on(backend, lambda: decoder, batch)
            else:
                if self._fused is None or not (self._fused.holds(batch) and self._fused.fits(decoder)):
                    self._fused = None  # frees its memory first
                    kind = CudaBackend if decoder.like.is_cuda else cpu_backend.CpuBackend
                    self._fused = kind(decoder, len(batch.prompts), batch.length, fp8_cache=self._fp8_cache)
                else:
                    self._fused.follow(decoder)
                self._marks = marks_of(self._model)
                if self._kept and self._kept.marks[: len(self._marks)] != self._marks:
                    self._kept = None
                self._decode_fused(lambda: decoder, batch)

    def _decode_if_unchanged(self, batch: Batch) -> bool:
        """Replays the fused loop's graphs without reading the model, which takes as long as several tokens.

        Even the check of its marks takes that long, so on a GPU it runs beside the prefill, which a change discards.
        """
        if self._fused is None or not self._fused.can_replay(batch, self._model.device):
            return False

        @cache
        def check() -> None:
            if self._marks != marks_of(self._model):
                raise _ChangedError
            try:
                check_rope(self._model.config.get_text_config(), batch.lengths)
            except UnsupportedError:
                raise _ChangedError from None

        def read() -> Decoder:
            check()
            return read_decoder(self._model)

        try:
            if batch.inputs or self._fused.like.is_cpu or not self._fused.has_rope(batch):
                check()
            self._decode_fused(read, batch, check)
        except _ChangedError:
            return False
        return True

    def _decode_fused(self, read: Callable[[], Decoder], batch: Batch, meanwhile: Action = lambda: None) -> None:
        assert self._fused is not None
        self.loop, self.notes = FUSED, self._fused.notes
        try:
            self._run_on(self._fused, read, batch, meanwhile)
        finally:
            if self._fused.like.is_cuda:
                torch.cuda.current_stream().synchronize()  # steps may still be queued

    def _run_on(
        self, backend: Backend, read: Callable[[], Decoder], batch: Batch, meanwhile: Action = lambda: None
    ) -> None:
        prefilled = None
        if batch.inputs:
            prefilled, batch = own_prefill.prefill(without_peft(self._model), batch)
        Runner(read, backend, batch).generate(prefilled, meanwhile)

    def _decode_in_transformers(self, batch: Batch) -> None:
        if self._model.device.type == "cuda" and len(batch.prompts) <= transformers_loop.MOST_ROWS:
            try:
                step = self._captured_step(batch)
            except UnsupportedError as reason:
                self._tell(*self.notes, f"Its step is not in a CUDA graph, which is slower still: {reason}.")
            else:
                self.loop = GRAPH
                self._tell(*self.notes, *step.notes)
                step.generate(self._model, batch)
                return
        transformers_loop.run(self._model, batch)

    def _captured_step(self, batch: Batch) -> CapturedStep:
        """A refusal is kept too, since finding it out costs several steps."""
        if self._captured is None or self._captured[0] != signature(self._model, batch):
            signature(self._model, batch)
            self._captured = None  # frees its memory first
            result: CapturedStep | str
            try:
                result = CapturedStep(self._model, batch)
            except UnsupportedError as reason:
                result = str(reason)
            self._captured = signature(self._model, batch), result  # a first call may set attributes
        if isinstance(step := self._captured[1], str):
            raise UnsupportedError(step)
        return step

    def _tell(self, *notes: str) -> None:
        """Each note is a warning once."""
        self.notes = notes
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                warnings.warn(note, SlowLoopWarning, stacklevel=4)

    def _choose_loop(self, lengths: range = range(0)) -> Decoder | None:
        """Sets `loop` and `notes`. Returns None for a model that goes through transformers."""
        if self._model.device.type == "meta":
            raise ThinbitError("model: is on the meta device, and has no weights. Load them first.")
        decoder, note = None, None
        try:
            decoder = read_decoder(self._model, lengths)
            self.loop = TORCH
            check_bounds(decoder)
            if decoder.like.is_cuda:
                check_support(decoder, fp8_cache=self._fp8_cache)
                self.loop = FUSED
            elif decoder.like.is_cpu:
                cpu_backend.check_support(decoder)
                self.loop = FUSED
        except UnsupportedError as reason:
            if decoder:
                note = f"Generating with torch's operators, which is slower: the fused loop {reason}."
            elif self._fp8_cache:
                message = f"kv_cache: fp8 needs thinbit's own loop, but {reason}. Leave it at 'float'."
                raise ThinbitError(message) from None
            else:
                self.loop = TRANSFORMERS
                note = f"Generating through transformers, which is slower: {reason}."
                if self._model.training:
                    note += " It is in training mode, so any dropout is on: call model.eval()."
        if self.loop != FUSED:
            self._fused = None
        if decoder:
            self._captured = None
        self._tell(*filter(None, [note]))
        return decoder
