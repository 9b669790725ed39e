"""Sampling with settings for each row, on the CUDA kernels, the CPU's kernel, or torch's operators."""

import array
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.jit import host, launch
from thinbit.kernels.jit.program import Program
from thinbit.kernels.jit.source import Source
from thinbit.kernels.sampling import reference, sample
from thinbit.kernels.sampling.base import Change, Settings, as_tensor

ALIGNMENT = 16
"""The kernels take rows that are padded with -inf to a multiple of this."""
CHANGE_THREADS = 1024


@functools.cache
def change_source(dtype: torch.dtype) -> Source:
    return Source.of("sampling/change.cu", {"FLOAT16": dtype == torch.float16}, threads=CHANGE_THREADS)


def empty_logits(rows: int, vocabulary: int, like: Tensor) -> Tensor:
    """Logits that the kernels take without a copy."""
    return like.new_full((rows, round_up(vocabulary, ALIGNMENT)), -torch.inf)[:, :vocabulary]


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that a GPU has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class TorchRows:
    """Runs on any device and dtype."""

    def prepare(self, logits: Tensor) -> Tensor:
        """The logits in the form that the other methods take."""
        return logits

    def pack(self, settings: Settings) -> Any:
        """A row's settings as `draw` takes them. The caller keeps their `sequence` alive."""
        return settings

    def change(self, logits: Tensor, changes: Sequence[Change]) -> None:
        for each in changes:
            reference.change(logits, each)

    def draw(self, logits: Tensor, settings: Sequence[Any], positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The tokens that follow `positions`, twice: with 0 where the logits are not finite, and with -1."""
        largest, tokens = logits.max(1)
        for row, (own, position) in enumerate(zip(settings, positions, strict=True)):
            if own.temperature:
                tokens[row] = reference.draw(logits[row], own, position + 1)
        marked = tokens.where(largest.isfinite(), -1)
        tokens = marked.clamp(min=0)
        for row, (own, position) in enumerate(zip(settings, positions, strict=True)):
            if own.sequence is not None:
                own.sequence[position + 1] = tokens[row]
        return tokens, marked


class CpuRows(TorchRows):
    def __init__(self) -> None:
        self._library = host.library("sampling/sample.c")
        self._struct = self._library.struct("Settings")
        self._weights = torch.empty(0, dtype=torch.float32, device="cpu")

    def prepare(self, logits: Tensor) -> Tensor:
        return _padded(logits.float())

    def pack(self, settings: Settings) -> bytes:
        return self._struct.pack(settings._asdict())

    def draw(self, logits: Tensor, settings: Sequence[bytes], positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows, size = len(logits), round_up(logits.shape[1], ALIGNMENT)
        if len(self._weights) < rows * size:
            self._weights = logits.new_empty(rows * size)
        tokens, marked = logits.new_empty((2, rows), dtype=torch.int32)
        fields: dict[str, Any] = {"logits": logits, "weights": self._weights, "tokens": tokens, "sampled": marked}
        fields["settings"] = as_tensor(b"".join(settings))
        fields["positions"] = torch.tensor(positions, dtype=torch.int32, device="cpu")
        program = Program()
        program.add(self._library["sample"], rows, size=size, **fields)
        program.run()
        return tokens.long(), marked


class CudaRows(TorchRows):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._sample, self._change = sample.source(dtype, history=1), change_source(dtype)
        self._settings, self._changes = self._sample.struct("Settings"), self._change.struct("Change")
        self._finished = torch.zeros(0, dtype=torch.int32, device=device)
        self._largest = self._finished.long()

    def prepare(self, logits: Tensor) -> Tensor:
        return _padded(logits)

    def pack(self, settings: Settings) -> bytes:
        return self._settings.pack(settings._asdict())

    def change(self, logits: Tensor, changes: Sequence[Change]) -> None:
        packed = to_device(as_tensor(b"".join(self._changes.pack(each._asdict()) for each in changes)), logits.device)
        vocabulary = logits.shape[1]
        parts = cdiv(vocabulary, 8 * CHANGE_THREADS)
        sizes = {"vectors": round_up(vocabulary, ALIGNMENT) // 8, "vocabulary": vocabulary, "parts": parts}
        launch.load(self._change, logits.device)(len(changes) * parts, logits=logits, changes=packed, **sizes)

    def draw(self, logits: Tensor, settings: Sequence[bytes], positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = len(logits)
        if len(self._finished) < rows:
            self._finished = self._finished.new_zeros(2 * rows)
            self._largest = self._largest.new_empty((2 * rows, sample.PARTS))
        packed = to_device(as_tensor(b"".join(settings) + array.array("i", positions).tobytes()), logits.device)
        tokens, marked = self._largest.new_empty(rows), self._finished.new_empty(rows)
        launch.load(self._sample, logits.device)(
            rows * sample.PARTS,
            logits=logits,
            settings=packed,
            tokens=tokens,
            positions=packed[rows * self._settings.size :],
            history=marked,
            largest=self._largest,
            finished=self._finished,
            vectors=round_up(logits.shape[1], ALIGNMENT) // 8,
        )
        return tokens, marked


def rows_for(logits: Tensor) -> TorchRows:
    """The fastest that can take these logits."""
    if logits.is_cpu and not host.missing_tool():
        return CpuRows()
    halves = logits.is_cuda and logits.dtype in (torch.bfloat16, torch.float16)
    if halves and not launch.missing_tool() and torch.cuda.get_device_capability(logits.device) >= (8, 0):
        return CudaRows(logits.dtype, logits.device)
    return TorchRows()


def _padded(logits: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    size = round_up(vocabulary, ALIGNMENT)
    in_place = logits.stride() == (size, 1) and logits.data_ptr() % 16 == 0
    if in_place and logits.untyped_storage().nbytes() >= (logits.storage_offset() + rows * size) * logits.itemsize:
        return logits
    return empty_logits(rows, vocabulary, logits).copy_(logits)
