"""Running a fused step: the prompt's work once an image, CUDA graphs, and never anything stale."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.tensors import is_traced, tree_map_only
from thinbit.diffusion import watch
from thinbit.diffusion.step import Call, Step, Tensors, device_of
from thinbit.measure.graphs import run_and_capture

MAX_SHAPES = 4
"""Each keeps its prompt's work, and its graph's memory."""


class UnsupportedCallError(Exception):
    """The model's own forward has to compute this call. The message says why."""


class Runner:
    """For one model, which it does not hold: the two would form a cycle, and so outlive `del`."""

    def __init__(self, kind: type[Step], attention: str, graphs: bool) -> None:
        self.kind, self.attention, self.graphs = kind, attention, graphs
        self.lock = threading.Lock()
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.attention, self.graphs)

    def forget(self) -> None:
        self.fingerprint: list[object] | None = None
        self.obstacle: str | None = None
        self.step: Step | None = None
        self.shapes: dict[object, ShapeRunner] = {}

    def __call__(self, model: Any, arguments: Mapping[str, Any]) -> Tensor:
        """The model's output. Raises `UnsupportedCallError` before any of the step has run."""
        with self.lock:
            if self.fingerprint != watch.fingerprint(model):
                self.forget()
                self.obstacle = watch.obstacle(model, self.kind)
                self.step = None if self.obstacle else self.kind(model, self.attention)
                self.fingerprint = watch.fingerprint(model)  # joining layers moves their weights
            if self.step is None:
                raise UnsupportedCallError(self.obstacle)
            call = self._read(model, arguments)
            tensors = call.prompt | call.per_step
            key = tuple((name, each.shape, each.dtype) for name, each in tensors.items())
            device = call.per_step["latents"].device
            on_gpu = device.type == "cuda"
            place = torch.cuda.device(device) if on_gpu else contextlib.nullcontext()
            with torch.inference_mode(False), torch.no_grad(), place:
                # Taken out while it runs, so that an interrupted call leaves nothing half done.
                shape = self.shapes.pop(key, None) or ShapeRunner(self.step, call, graphed=self.graphs and on_gpu)
                while len(self.shapes) >= MAX_SHAPES:
                    del self.shapes[next(iter(self.shapes))]
                output = shape.run(model, call)
            self.shapes[key] = shape
            return output

    def _read(self, model: Any, arguments: Mapping[str, Any]) -> Call:
        for name in self.kind.UNSUPPORTED:
            if not (arguments[name] is None or (isinstance(arguments[name], dict) and not arguments[name])):
                raise UnsupportedCallError(f"the call has {name}")
        call = self.kind.read(model, arguments)
        if call is None:
            raise UnsupportedCallError("the call's tensors have unusual shapes, dtypes or mask values")
        tensors = [*call.prompt.values(), *call.per_step.values()]
        device = device_of(model)
        if any(each.device != device for each in tensors):
            raise UnsupportedCallError(f"some of the call's tensors are not on {device}")
        if torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *model.parameters())):
            raise UnsupportedCallError("gradients are on; call it under torch.no_grad()")
        if torch.is_autocast_enabled(device.type):
            raise UnsupportedCallError("autocast is on")
        if any(map(is_traced, tensors)) or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            raise UnsupportedCallError("the call is being traced or captured")
        return call


class ShapeRunner:
    """What is kept for calls of one size. The graphs read their inputs from `static`."""

    def __init__(self, step: Step, call: Call, *, graphed: bool) -> None:
        self.step, self.graphed = step, graphed
        self.static = Call(*tree_map_only(Tensor, lambda x: x.new_empty(x.shape), (call.prompt, call.per_step)))
        self.results: dict[str, Any] = {}
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self.done = torch.cuda.Event() if call.per_step["latents"].is_cuda else None
        self.last_prompt: Tensors = {}
        self.steps = self.steps_before = 0
        """Of this image so far, and of the one before it."""

    def run(self, model: Any, call: Call) -> Tensor:
        """A GPU would idle while the host learns whether the image continues. So the step starts on a guess, and runs
        again if that was wrong."""
        if self.done:
            self.done.wait()  # the call before may have been on another stream
        continues = _read_later(self._continues(call))
        same_tensors = all(each is self.last_prompt.get(name) for name, each in call.prompt.items())
        guess = self.steps > 0 and same_tensors
        if guess:  # on a GPU: that this image has as many steps as the last. A CPU can simply look.
            guess = self.steps != self.steps_before if self.done else continues()
        _copy(call.per_step, self.static.per_step)
        output = self._step(model, None if guess else call.prompt)
        if guess and not continues():
            output = self._step(model, call.prompt)
        if not (self.steps and continues()):
            self.steps_before, self.steps = self.steps, 0
        self.last_prompt = call.prompt
        self.steps += 1
        if self.done:
            self.done.record()
        return output

    def _step(self, model: Any, new_prompt: Tensors | None) -> Tensor:
        if new_prompt:
            _copy(new_prompt, self.static.prompt)
            self._do("prepare", model, self.static)
        output: Tensor = self._do("run", model, self.static.per_step, self.results["prepare"])
        return output.clone()

    def _continues(self, call: Call) -> Tensor:
        """The prompt is compared by value. A timestep that does not fall starts a new image, which covers a weight
        that was changed through `.data`: that leaves no trace in the fingerprint."""
        checks = [(each == self.static.prompt[name]).all() for name, each in call.prompt.items()]
        return torch.stack([*checks, (call.per_step["timestep"] < self.static.per_step["timestep"]).all()]).all()

    def _do(self, name: str, *arguments: Any) -> Any:
        def compute() -> None:
            self.results[name] = getattr(self.step, name)(*arguments)

        if not self.graphed:
            compute()
        else:
            if name not in self.graphs:
                self.graphs[name] = run_and_capture(compute, self.static.per_step["latents"].device)
            self.graphs[name].replay()
        return self.results[name]


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """Reading it waits only for the work that was queued before this call."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    on_host = flag.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream().record_event()

    def read() -> bool:
        arrived.synchronize()
        return bool(on_host)

    return read


def _copy(source: Tensors, target: Tensors) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)
