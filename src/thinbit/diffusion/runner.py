"""Running a fused step: the prompt's work once an image, CUDA graphs, and never anything stale."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from thinbit.diffusion import watch
from thinbit.diffusion.step import Call, Step, Tensors, device_of
from thinbit.measure.graphs import run_and_capture
from thinbit.nn.ops import is_traced

MOST_SHAPES = 4
"""Each keeps its prompt's work, and its graph's memory."""


class Runner:
    """For one model, which it does not hold: the two would form a cycle, and so outlive `del`."""

    def __init__(self, kind: type[Step], attention: str, graphs: bool) -> None:
        self.kind, self.attention, self.graphs = kind, attention, graphs
        self.lock = threading.Lock()
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.attention, self.graphs)

    def forget(self) -> None:
        self.marks: list[object] | None = None
        self.step: Step | str | None = None
        self.shapes: dict[object, Shape] = {}

    def __call__(self, model: Any, arguments: Mapping[str, Any]) -> Tensor | str:
        """The model's output, or why its own forward has to compute it."""
        with self.lock:
            if self.marks != watch.fingerprint(model):
                self.forget()
                watch.drop_leftover_forwards(model)
                self.step = watch.obstacle(model, self.kind) or self.kind(model, self.attention)
                self.marks = watch.fingerprint(model)  # joining layers moves their weights
            if not isinstance(self.step, Step):
                return str(self.step)
            call = self._read(model, arguments)
            if isinstance(call, str):
                return call
            tensors = call.prompt | call.moving
            key = tuple((name, each.shape, each.dtype) for name, each in tensors.items())
            device = call.moving["latents"].device
            place = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
            with torch.inference_mode(False), torch.no_grad(), place:
                # Taken out while it runs, so that an interrupted call leaves nothing half done.
                shape = self.shapes.pop(key, None) or Shape(self.step, call, self.graphs and device.type == "cuda")
                while len(self.shapes) >= MOST_SHAPES:
                    del self.shapes[next(iter(self.shapes))]
                output = shape.run(model, call)
            self.shapes[key] = shape
            return output

    def _read(self, model: Any, arguments: Mapping[str, Any]) -> Call | str:
        for name in self.kind.UNSUPPORTED:
            if not (arguments[name] is None or (isinstance(arguments[name], dict) and not arguments[name])):
                return f"the call has {name}"
        call = self.kind.read(model, arguments)
        if call is None:
            return "the call's tensors have unusual shapes, dtypes or mask values"
        tensors, device = [*call.prompt.values(), *call.moving.values()], device_of(model)
        if any(each.device != device for each in tensors):
            return f"some of the call's tensors are not on {device}"
        if torch.is_grad_enabled() and any(each.requires_grad for each in (*tensors, *model.parameters())):
            return "gradients are on; call it under torch.no_grad()"
        if torch.is_autocast_enabled(device.type):
            return "autocast is on"
        if any(map(is_traced, tensors)) or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return "the call is being traced or captured"
        return call


class Shape:
    """What is kept for calls of one size. The graphs read their inputs from `held`."""

    def __init__(self, step: Step, call: Call, graphed: bool) -> None:
        self.step, self.graphed = step, graphed
        self.held = Call(
            *({name: each.new_empty(each.shape) for name, each in part.items()} for part in (call.prompt, call.moving))
        )
        self.results: dict[str, Any] = {}
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self.done = torch.cuda.Event() if call.moving["latents"].is_cuda else None
        self.last_prompt: Tensors = {}
        self.steps = self.steps_before = 0
        """Of this image so far, and of the one before it."""

    def run(self, model: Any, call: Call) -> Tensor:
        """A GPU would idle while the host learns whether the image continues. So the step starts on a guess, and a
        wrong one is made good afterwards."""
        if self.done:
            self.done.wait()  # the call before may have been on another stream
        continues = _arriving(self._continues(call))
        same_tensors = all(each is self.last_prompt.get(name) for name, each in call.prompt.items())
        guess = self.steps > 0 and same_tensors and (self.steps != self.steps_before if self.done else continues())
        _copy(call.moving, self.held.moving)
        output = self._step(model, None if guess else call.prompt)
        if guess and not continues():
            output = self._step(model, call.prompt)
        if not (self.steps and continues()):
            self.steps_before, self.steps = self.steps, 0
        self.last_prompt, self.steps = call.prompt, self.steps + 1
        if self.done:
            self.done.record()
        return output

    def _step(self, model: Any, new_prompt: Tensors | None) -> Tensor:
        if new_prompt:
            _copy(new_prompt, self.held.prompt)
            self._do("prepare", model, self.held)
        output: Tensor = self._do("run", model, self.held.moving, self.results["prepare"])
        return output.clone()

    def _continues(self, call: Call) -> Tensor:
        """The prompt is compared by value. A timestep that does not fall starts a new image, which covers a weight
        that was changed through `.data`: that leaves no trace in the fingerprint."""
        checks = [(each == self.held.prompt[name]).all() for name, each in call.prompt.items()]
        return torch.stack([*checks, (call.moving["timestep"] < self.held.moving["timestep"]).all()]).all()

    def _do(self, name: str, *arguments: Any) -> Any:
        def compute() -> None:
            self.results[name] = getattr(self.step, name)(*arguments)

        if not self.graphed:
            compute()
        else:
            if name not in self.graphs:
                self.graphs[name] = run_and_capture(compute, self.held.moving["latents"].device)
            self.graphs[name].replay()
        return self.results[name]


def _arriving(flag: Tensor) -> Callable[[], bool]:
    """Reading it waits only for the work that was queued before this call."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    on_host, arrived = flag.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> bool:
        arrived.synchronize()
        return bool(on_host)

    return read


def _copy(source: Tensors, target: Tensors) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)
