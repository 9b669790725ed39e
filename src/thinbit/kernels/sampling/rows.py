"""Sampling with settings for each row, on the CUDA kernels, the CPU's kernel, or torch's operators."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2, round_up
from thinbit.kernels.elementwise.upload import Dependent, resolve, uploader
from thinbit.kernels.jit import host, launch
from thinbit.kernels.jit.program import Program
from thinbit.kernels.jit.source import Source
from thinbit.kernels.sampling import reference, sample
from thinbit.kernels.sampling.base import Change, Settings, as_tensor

ALIGNMENT = 16
"""The kernels take rows that are padded with -inf to a multiple of this."""
CHANGE_THREADS = 1024
FEWEST_ROWS, KEPT_LAUNCHES = 64, 64


@functools.cache
def change_source(dtype: torch.dtype) -> Source:
    return Source.of("sampling/change.cu", {"FLOAT16": dtype == torch.float16}, threads=CHANGE_THREADS)


def empty_logits(rows: int, vocabulary: int, like: Tensor) -> Tensor:
    """Logits that the kernels take without a copy."""
    return like.new_full((rows, round_up(vocabulary, ALIGNMENT)), -torch.inf)[:, :vocabulary]


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that a GPU has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class Drawn(Protocol):
    """Each row's token."""

    @property
    def tokens(self) -> Tensor:
        """On the device, with 0 where the logits are not finite. They stay for as long as this object does."""

    def read(self) -> list[int]:
        """It waits for the device. -1 marks logits that are not finite."""


class Positions(NamedTuple):
    """Of the token that each row's logits follow. Some may depend on the tokens of an `earlier` step."""

    values: list[int]
    earlier: Tensor | None = None
    dependents: Sequence[Dependent] = ()
    matter: bool = True
    """They do only for random numbers, and where a token is written to its sequence."""

    def resolved(self) -> list[int]:
        values = self.values.copy()
        if self.dependents and self.earlier is not None:
            resolve(values, 0, self.earlier, self.dependents)
        return values


class _InTensors(NamedTuple):
    tokens: Tensor
    marked: Tensor

    def read(self) -> list[int]:
        return self.marked.tolist()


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

    def draw(self, logits: Tensor, settings: Sequence[Any], positions: Positions) -> Drawn:
        largest, tokens = logits.max(1)
        rows = list(enumerate(zip(settings, positions.resolved(), strict=True)))
        for row, (own, position) in rows:
            if own.temperature:
                tokens[row] = reference.draw(logits[row], own, position + 1)
        marked = tokens.where(largest.isfinite(), -1)
        tokens = marked.clamp(min=0)
        for row, (own, position) in rows:
            if own.sequence is not None:
                own.sequence[position + 1] = tokens[row]
        return _InTensors(tokens, marked)


class CpuRows(TorchRows):
    """After a step, the caches are cold and each torch operator takes long. So buffers and programs are kept."""

    def __init__(self) -> None:
        self._library = host.library("sampling/sample.c")
        self._struct = self._library.struct("Settings")
        self._room = (0, 0)
        self._programs: dict[tuple[int, int], Program] = {}

    def prepare(self, logits: Tensor) -> Tensor:
        return _padded(logits if logits.dtype == torch.float32 else logits.float())

    def pack(self, settings: Settings) -> bytes:
        return self._struct.pack(settings._asdict())

    def draw(self, logits: Tensor, settings: Sequence[bytes], positions: Positions) -> Drawn:
        rows, size = len(settings), round_up(logits.shape[1], ALIGNMENT)
        if rows > self._room[0] or size != self._room[1]:
            self._room, self._programs = (next_power_of_2(rows), size), {}
            self._weights = logits.new_empty(self._room)
            self._inputs = bytearray(self._room[0] * (self._struct.size + 4))
            self._outputs = array.array("i", [0] * 2 * self._room[0])
        if (program := self._programs.get(key := (logits.data_ptr(), rows))) is None:
            if len(self._programs) >= KEPT_LAUNCHES:
                self._programs.clear()
            program = self._programs[key] = Program()
            inputs = torch.frombuffer(self._inputs, dtype=torch.uint8)
            fields: dict[str, Any] = {"settings": inputs, "positions": inputs[rows * self._struct.size :]}
            fields["sampled"], fields["tokens"] = torch.frombuffer(self._outputs, dtype=torch.int32).chunk(2)
            program.add(self._library["sample"], rows, size=size, logits=logits, weights=self._weights, **fields)
        packed = _packed(settings, positions.resolved())
        self._inputs[: len(packed)] = packed
        program.run()
        return _OnHost(self._outputs[:rows].tolist())


class _OnHost:
    def __init__(self, marked: list[int]) -> None:
        self.read = marked.copy

    @property
    def tokens(self) -> Tensor:
        return torch.tensor(self.read(), device="cpu").clamp(min=0)


class _Buffers:
    """What one launch of sample.cu needs until it has been read. It writes `marked` straight to the host's memory."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.tokens = torch.empty(rows, dtype=torch.int64, device=device)
        self.marked = torch.empty(rows, dtype=torch.int32, device="cpu", pin_memory=True)
        self.marked_view = self.marked.numpy().data
        self.done: Any = torch.cuda.Event()
        self.launches: dict[tuple[int, ...], tuple[Callable[[], None], Tensor]] = {}
        """With the part of `tokens` that each fills."""


class _Queued:
    def __init__(self, buffers: _Buffers, tokens: Tensor, rows: int, free: list[_Buffers]) -> None:
        self._buffers, self.tokens, self._rows, self._free = buffers, tokens, rows, free

    def read(self) -> list[int]:
        self._buffers.done.synchronize()
        return self._buffers.marked_view[: self._rows].tolist()

    def __del__(self) -> None:
        self._free.append(self._buffers)


class CudaRows(TorchRows):
    """A small model's step is shorter than a dozen torch operators. So buffers and launches are kept."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._sample, self._change = sample.source(dtype, history=1), change_source(dtype)
        self._settings, self._changes = self._sample.struct("Settings"), self._change.struct("Change")
        self._device, self._room = device, 0
        self._held: tuple[Sequence[bytes], list[int] | None] = ((), None)
        """What the last launch leaves in `_inputs`: its settings, and the next positions if they are known."""

    def prepare(self, logits: Tensor) -> Tensor:
        return _padded(logits)

    def pack(self, settings: Settings) -> bytes:
        return self._settings.pack(settings._asdict())

    def change(self, logits: Tensor, changes: Sequence[Change]) -> None:
        packed = to_device(as_tensor(b"".join(self._changes.pack(each._asdict()) for each in changes)), self._device)
        vocabulary = logits.shape[1]
        parts = cdiv(vocabulary, 8 * CHANGE_THREADS)
        sizes = {"vectors": round_up(vocabulary, ALIGNMENT) // 8, "vocabulary": vocabulary, "parts": parts}
        launch.load(self._change, self._device)(len(changes) * parts, logits=logits, changes=packed, **sizes)

    def draw(self, logits: Tensor, settings: Sequence[bytes], positions: Positions) -> Drawn:
        if (rows := len(settings)) > self._room:
            self._allocate(max(FEWEST_ROWS, next_power_of_2(rows)))
        buffers = self._free.pop() if self._free else _Buffers(self._room, self._device)
        if (key := (logits.data_ptr(), *logits.shape)) not in buffers.launches:
            if len(buffers.launches) >= KEPT_LAUNCHES:
                buffers.launches.clear()
            buffers.launches[key] = self._bind(logits, buffers), buffers.tokens[:rows]
        run, tokens = buffers.launches[key]
        (held_settings, held_positions), self._held = self._held, ((), None)
        if held_settings != settings or (
            positions.matter and (positions.dependents or held_positions != positions.values)
        ):
            self._upload(settings, positions)
        run()
        buffers.done.record()
        known = positions.matter and not positions.dependents
        self._held = settings, [position + 1 for position in positions.values] if known else None
        return _Queued(buffers, tokens, rows, self._free)

    def _upload(self, settings: Sequence[bytes], positions: Positions) -> None:
        before = len(settings) * self._settings.size // 4
        dependents = [
            Dependent(unverified, range(places.start + before, places.stop + before))
            for unverified, places, _ in positions.dependents
        ]
        values = array.array("i", _packed(settings, positions.values))
        uploader(self._device)(values, self._inputs, 0, positions.earlier, dependents)

    def _allocate(self, rows: int) -> None:
        if self._room:
            torch.cuda.current_stream().synchronize()  # torch does not know that a kernel writes to the pinned memory
        self._finished = torch.zeros(rows, dtype=torch.int32, device=self._device)
        self._largest = self._finished.new_empty((rows, sample.PARTS), dtype=torch.int64)
        self._inputs = self._finished.new_empty(rows * (self._settings.size + 4), dtype=torch.uint8)
        self._free: list[_Buffers] = []
        self._room, self._held = rows, ((), None)

    def _bind(self, logits: Tensor, buffers: _Buffers) -> Callable[[], None]:
        return launch.load(self._sample, self._device).bound(
            len(logits) * sample.PARTS,
            logits=logits,
            settings=self._inputs,
            tokens=buffers.tokens,
            positions=self._inputs[len(logits) * self._settings.size :],
            history=buffers.marked,
            largest=self._largest,
            finished=self._finished,
            vectors=round_up(logits.shape[1], ALIGNMENT) // 8,
        )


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
    if in_place and size > vocabulary:  # the last row needs its padding too
        in_place = logits.untyped_storage().nbytes() >= (logits.storage_offset() + rows * size) * logits.itemsize
    return logits if in_place else empty_logits(rows, vocabulary, logits).copy_(logits)


def _packed(settings: Sequence[bytes], positions: Sequence[int]) -> bytes:
    return b"".join(settings) + array.array("i", positions).tobytes()
