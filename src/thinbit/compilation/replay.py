"""Replaying a module's recurring calls as CUDA graphs, for as long as the module stays as it was."""

import contextlib
import contextvars
import random
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.compat.compiler import call_uncompiled
from thinbit.compat.tensors import TreeSpec, tree_flatten, tree_unflatten
from thinbit.compilation import attention, recording, uploads
from thinbit.compilation.blocks import CompiledBlock, records_gradients
from thinbit.compilation.hooks import Hooked, read_hooks
from thinbit.compilation.module_call import ModuleCall
from thinbit.compilation.notes import Notes
from thinbit.compilation.recording import PLAIN, NotCapturedError, Recording, WaitsError
from thinbit.models.marks import Watch

MOST_GRAPHS = 16
"""Where each block has a graph of its own, those of all blocks count as one."""
MOST_BYTES = 2 << 30
"""For all of a model's graphs. On a small card it is MEMORY_SHARE of its memory."""
MEMORY_SHARE = 0.05
MOST_SHAPES = 512
"""How many shapes of calls are remembered."""
IDLE_CALLS = 256
"""A graph that was not replayed for this many calls gives way to a new one."""
MOST_TRIES = 3
"""A call may change the module once, as when it fills a table. If it does so this often, it keeps state."""
_INSIDE = contextvars.ContextVar("inside", default=False)
"""A module further out is about to capture this call."""
_WAITING = contextvars.ContextVar("waiting", default=False)
"""The module around the blocks has no graph for this call, because it waits for the GPU."""


class Arguments(NamedTuple):
    leaves: list[Any]
    structure: TreeSpec
    tensors: list[Tensor]
    on_host: list[Tensor]
    """Plain CPU tensors, which are not among `tensors`."""
    shape: Hashable
    """Equal for calls that differ only in their tensors' values."""

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any], *, training: bool) -> "Arguments":
        leaves, structure = tree_flatten((args, kwargs))
        tensors: list[Tensor] = []
        on_host: list[Tensor] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                (on_host if recording.is_on_host(leaf) else tensors).append(leaf)
        first: dict[int, int] = {}
        aliases = tuple(first.setdefault(id(each), index) for index, each in enumerate(tensors))
        modes = (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        return cls(
            leaves,
            structure,
            tensors,
            on_host,
            (_outline((args, kwargs)), aliases, training, *modes, torch.get_float32_matmul_precision()),
        )

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        rest, own = iter(tensors), {*map(id, self.tensors)}
        return tree_unflatten([next(rest) if id(each) in own else each for each in self.leaves], self.structure)


def _outline(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        return (kind, value.layout, value.dtype, value.device, None if value.is_nested else value.shape)
    if isinstance(value, tuple | list):
        return (kind, *map(_outline, value))
    if isinstance(value, dict):
        return (kind, *value, *map(_outline, value.values()))
    return (kind, value) if isinstance(value, PLAIN) else kind


def _first_foreign(value: Any, device: torch.device) -> tuple[Any] | None:
    """A value that the outline does not describe, or that a graph cannot take."""
    if isinstance(value, tuple | list | dict):
        parts = (_first_foreign(each, device) for each in (value.values() if isinstance(value, dict) else value))
        return next(filter(None, parts), None)
    if recording.is_on_host(value):  # a graph could copy from a pinned one's address, after it is freed
        return (value,) if value.is_pinned() else None
    return None if isinstance(value, PLAIN) or recording.is_dense(value, device) else (value,)


@dataclass
class Shape:
    """What is known of the calls of one shape."""

    outline: Hashable
    share: float
    """What its graph counts for, toward `MOST_GRAPHS`."""
    last_call: float = 0
    tries: int = 0
    recording: Recording | None = None
    refusal: str | None = None
    waits: bool = False


class Graphs:
    """One model's. They share their memory, and so run one at a time."""

    def __init__(self, notes: Notes, *, enabled: bool) -> None:
        self.notes, self.enabled, self.lock = notes, enabled, threading.RLock()
        self.calls = 0.0
        self.recorded: list[Shape] = []
        self._stream: Any = None
        self._pool_bytes = 0

    def has_room(self, share: float) -> bool:
        while True:
            self.recorded = [shape for shape in self.recorded if shape.recording]
            if round(sum(shape.share for shape in self.recorded) + share, 6) <= MOST_GRAPHS:
                return True
            oldest = min(self.recorded, key=lambda shape: shape.last_call)
            if self.calls - oldest.last_call < IDLE_CALLS:
                return False
            oldest.recording, oldest.tries = None, 0

    def inputs_for(self, shape: Shape, copies: Sequence[Tensor]) -> Sequence[Tensor]:
        """Tensors with the values of `copies`. Graphs that are called alike, as blocks are, read the same ones."""
        alike = (each.recording for each in self.recorded if each.recording and each.outline == shape.outline)
        if (other := next(alike, None)) is None:
            return copies
        self.follow(copies[0].device)
        other.fill(copies)
        return other.inputs

    def record(self, shape: Shape, call: Callable[[], Any], inputs: Sequence[Tensor]) -> Recording:
        device, live = inputs[0].device, [each.recording for each in self.recorded if each.recording]
        beside = next((each for each in live if each.inputs[0].device == device), None)
        self.follow(device)
        made = recording.record(call, inputs, beside)
        # A pool keeps the memory of a graph that is gone, for the others to use.
        own = sum(each.nbytes for each in inputs)
        self._pool_bytes = (self._pool_bytes if live else 0) + made.nbytes - own
        made.uploaded = uploads.uploaded()
        if self.nbytes([*inputs, *made.uploaded]) > _most_bytes(device):
            self.forget()  # which releases the pool
            raise NotCapturedError("its graph would take too much memory")
        shape.recording = made
        self.recorded.append(shape)
        return made

    def nbytes(self, more_inputs: Sequence[Tensor] = ()) -> int:
        live = [shape.recording for shape in self.recorded if shape.recording]
        inputs = [tensor for each in live for tensor in (*each.inputs, *each.uploaded)]
        return self._pool_bytes + sum({id(each): each.nbytes for each in (*inputs, *more_inputs)}.values())

    def forget(self) -> None:
        for shape in self.recorded:
            shape.recording, shape.tries = None, 0
        self.recorded = []

    def follow(self, device: torch.device) -> None:
        """Orders the current stream after the one that last used the graphs' memory."""
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)
            self._stream = stream


def _most_bytes(device: torch.device) -> float:
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else float("inf")
    return min(MOST_BYTES, MEMORY_SHARE * total)


class Replayer(ModuleCall):
    """Takes the place of the call of a module that holds blocks. Of several, the outermost that can captures."""

    share = 1.0

    def __init__(self, module: nn.Module, graphs: Graphs, block: CompiledBlock | None = None) -> None:
        """It has a `block` if the module is one itself."""
        super().__init__(module)
        self.graphs, self.block = graphs, block
        self._shapes: OrderedDict[Hashable, Shape] = OrderedDict()
        self._read: tuple[Watch, Hooked] | None = None
        self._alarms: list[Any] = []

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _INSIDE.get() or records_gradients(self.module, (args, kwargs)):
            return self._run_directly(args, kwargs)
        call = Arguments.of(args, kwargs, training=self.module.training)
        device = next((each.device for each in call.tensors if recording.is_capturable(each.device)), None)
        if device is None or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return self._run_directly(args, kwargs)
        with self.graphs.lock:
            shape, recurs = self._shape_of(call)
            if shape.recording and (output := self._replay(shape, call)) is not None:
                return output[0]
            tries = recurs and not shape.refusal and not shape.recording
            obstacle = tries and self._obstacle((args, kwargs), device)
            if tries and not obstacle:
                with uploads.reusing():
                    return self._run_and_record(shape, call, args, kwargs)
        if obstacle:
            self._note(obstacle)
        with attention.measuring() if recurs else contextlib.nullcontext(), _setting(_WAITING, value=shape.waits):
            return self._run_directly(args, kwargs)

    def forget_calls(self) -> None:
        if self.block:
            self.block.forget_calls()
        self._forget()
        self._shapes.clear()

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with uploads.reusing():
            return self.block.run(args, kwargs) if self.block else call_uncompiled(self.module, args, kwargs)

    def _shape_of(self, call: Arguments) -> tuple[Shape, bool]:
        self.graphs.calls += self.share
        known = self._shapes.get(call.shape)
        shape = self._shapes[call.shape] = known or Shape(call.shape, self.share)
        shape.last_call = self.graphs.calls
        self._shapes.move_to_end(call.shape)
        if len(self._shapes) > MOST_SHAPES:
            self._shapes.popitem(last=False)[1].recording = None
        return shape, known is not None

    def _replay(self, shape: Shape, call: Arguments) -> tuple[Any] | None:
        """The graph writes only to its own memory. So it may start before the rest of the check, and hide that."""
        read, graph = self._read, shape.recording
        if graph and read and read[0].has_same_addresses():
            if read[1].is_recording():
                return None
            self.graphs.follow(call.tensors[0].device)
            graph.start(call.tensors)
            output = graph.output()
            if read[0].has_same_rest():
                if graph.holds_for(call.on_host):
                    return (output,)
                shape.recording = None
                self.graphs.recorded = [each for each in self.graphs.recorded if each is not shape]
                if shape.tries >= MOST_TRIES:
                    shape.refusal = self._note("the values of its CPU tensors keep changing")
                return None
        self._forget()
        return None

    def _obstacle(self, arguments: object, device: torch.device) -> str | None:
        if not self.graphs.enabled:
            return "graphs are turned off"
        for value in _first_foreign(arguments, device) or ():
            return f"it gets a {type(value).__name__}" + (f" on {value.device}" if isinstance(value, Tensor) else "")
        if self._read is None or not self._read[0].sees_no_change():
            self._forget()
            self._read = self._read_module(device)
        hooked = self._read[1]
        if hooked.obstacle or hooked.own_recorders or hooked.is_recording():
            return hooked.obstacle or "a module further out records its outputs"
        return None if self.graphs.has_room(self.share) else f"{MOST_GRAPHS} other shapes have one"

    def _read_module(self, device: torch.device) -> tuple[Watch, Hooked]:
        module, hooked = self.module, read_hooks(self.module)
        tensors = [*module.parameters(), *module.buffers()]
        if not all(recording.is_dense(each, device) for each in tensors):
            hooked = Hooked(f"not all its weights are plain tensors on {device}")
        else:  # `.to("cpu")` frees the weights, and should free the graphs with them
            forget = weakref.WeakMethod(self._forget)
            self._alarms = [weakref.ref(each.untyped_storage(), lambda _: (forget() or int)()) for each in tensors]
        return Watch.of(module), hooked

    def _run_and_record(self, shape: Shape, call: Arguments, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The caller's own run shows whether the call has any effect but its result."""
        assert self._read is not None
        watch, touched = self._read[0], [*call.tensors, *self.module.buffers()]
        device, shape.tries = call.tensors[0].device, shape.tries + 1
        copies: list[Tensor] = []
        if sum(each.nbytes for each in touched) <= _most_bytes(device):
            with contextlib.suppress(torch.OutOfMemoryError):
                clones = {id(each): each.detach().clone() for each in touched}
                copies = [clones[id(each)] for each in touched]
        constants = [*filter(None, map(uploads.kept_snapshot, call.on_host))]
        if not copies or len(constants) < len(call.on_host):
            shape.refusal = self._note("its inputs and buffers are too large")
            return self._run_directly(args, kwargs)
        training = any(each.training for each in self.module.modules())
        drawn, drawn_on_host = _random_state(device, training=training), torch.get_rng_state()
        with _setting(_INSIDE, value=True), attention.measuring():
            output = self._run_directly(args, kwargs)
            try:
                recording.check_output(output, device)
                if drawn != _random_state(device, training=training):
                    raise NotCapturedError("it draws random numbers" + " in training mode. Call eval()" * training)
                if uploads.uploaded() and not torch.equal(drawn_on_host, torch.get_rng_state()):
                    raise NotCapturedError("it draws random numbers on the CPU")
                after = Arguments.of(args, kwargs, training=self.module.training)
                same = all(map(uploads.Snapshot.matches, constants, call.on_host))
                if after.shape != call.shape or not same or not all(map(_same_bits, touched, copies)):
                    raise NotCapturedError("it changes its arguments or its buffers")
                if watch.sees_no_change():
                    inputs = self.graphs.inputs_for(shape, copies[: len(call.tensors)])
                    attributes = _host_attributes(watch)
                    made = self.graphs.record(shape, lambda: self._run_directly(*call.with_tensors(inputs)), inputs)
                    made.arguments, made.attributes = constants, attributes
                    self._note(None)
                elif shape.tries >= MOST_TRIES:
                    raise NotCapturedError("each call changes its attributes")
            except NotCapturedError as reason:
                shape.refusal, shape.waits = self._note(str(reason)), isinstance(reason, WaitsError)
        return output

    def _note(self, reason: str | None) -> str | None:
        note = reason and f"A recurring call of {type(self.module).__name__} has no CUDA graph, because {reason}."
        self.graphs.notes.set(self, note if self.graphs.enabled else None)
        return reason

    def _forget(self) -> None:
        self._read, self._alarms = None, []
        for shape in [*self._shapes.values()]:
            if shape.recording:
                shape.recording, shape.tries = None, 0


class BlockReplayer(Replayer):
    """One of `count` blocks. It captures only inside a module that waits for the GPU, which many a forward does to read
    a prompt's length. Copying its inputs and its result costs less than launching its kernels one by one."""

    def __init__(self, block: CompiledBlock, graphs: Graphs, count: int) -> None:
        super().__init__(block.module, graphs, block)
        self.share = 1 / count

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return super().run(args, kwargs) if _WAITING.get() else self._run_directly(args, kwargs)


@contextlib.contextmanager
def _setting(flag: contextvars.ContextVar[bool], *, value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


def _host_attributes(watch: Watch) -> list[tuple[uploads.Snapshot, Tensor]]:
    """The module's CPU tensors that may reach the GPU without a wait: as a kernel's scalar, or by a reused upload."""
    any_size, found = bool(uploads.uploaded()), []
    for tensor in filter(recording.is_on_host, watch.tensors()):
        if any_size or tensor.dim() == 0:
            snapshot = uploads.kept_snapshot(tensor) if tensor.dim() else uploads.Snapshot(tensor)
            if snapshot is None:
                raise NotCapturedError("it holds too much in CPU tensors")
            found.append((snapshot, tensor))
    return found


def _random_state(device: torch.device, *, training: bool) -> list[object]:
    """In evaluation mode, some models draw a number from torch's CPU generator that they do not use."""
    states = [torch.get_rng_state()] if training else []
    states += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [random.getstate(), *(state.tolist() for state in states)]


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.equal(
        *(x.reshape(-1).contiguous().view(torch.uint8) for x in (one, other))
    )
