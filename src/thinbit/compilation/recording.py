"""One call of a module as a CUDA graph, and the checks that replaying it computes what the call does."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.capturing import told_of_capture
from thinbit.compat.tensors import tree_flatten, tree_unflatten
from thinbit.compilation.uploads import Snapshot
from thinbit.errors import first_line, is_out_of_memory
from thinbit.measure.device import synchronize
from thinbit.measure.graphs import capture_graph, on_capture_stream, release_idle_memory, waiting_refused

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
HOST_SHARE = 0.5
"""If the host is done within this share of a call's time, a graph would only cost memory."""
TOLERANCE = 0.01


class NotCapturedError(Exception):
    """The message completes "no CUDA graph, because"."""


class WaitsError(NotCapturedError):
    """The parts of the call between its waits may still be captured."""


class Recording:
    def __init__(self, graph: Any, inputs: Sequence[Tensor], output: Any, nbytes: int) -> None:
        self.graph, self.inputs, self.nbytes = graph, inputs, nbytes
        self._leaves, self._structure = tree_flatten(output)
        self.uploaded: Sequence[Tensor] = ()
        """The GPU's copies of CPU tensors, which it reads."""
        self.arguments: Sequence[Snapshot] = ()
        self.attributes: Sequence[tuple[Snapshot, Tensor]] = ()

    def holds_for(self, on_host: Sequence[Tensor]) -> bool:
        """The CPU tensors among the call's arguments and the module's attributes are constants of the graph."""
        pairs = (*zip(self.arguments, on_host, strict=True), *self.attributes)
        return all(snapshot.matches(tensor) for snapshot, tensor in pairs)

    def fill(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)

    def start(self, inputs: Sequence[Tensor]) -> None:
        self.fill(inputs)
        self.graph.replay()

    def output(self) -> Any:
        """A copy, which the next replay leaves alone."""
        tensors = {id(leaf): leaf for leaf in self._leaves if isinstance(leaf, Tensor)}
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        return tree_unflatten([copies.get(id(leaf), leaf) for leaf in self._leaves], self._structure)


def is_capturable(device: torch.device) -> bool:
    return device.type == "cuda"


def is_on_host(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and is_dense(leaf, leaf.device) and not is_capturable(leaf.device)


def record(call: Callable[[], Any], inputs: Sequence[Tensor], beside: Recording | None) -> Recording:
    """`call` reads `inputs`, has run before, and has no effect but its result. It runs a few times more.

    The graph shares its memory with the one `beside` it.
    """
    device = inputs[0].device
    autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
    with torch.cuda.device(device), torch.random.fork_rng([device]), autocast:  # its cached casts would be freed
        try:
            return _record(call, inputs, beside)
        except NotCapturedError:
            raise
        except Exception as error:
            reason = "memory ran out" if is_out_of_memory(error) else f"capturing it failed ({first_line(error)})"
            raise NotCapturedError(reason) from error


def _record(call: Callable[[], Any], inputs: Sequence[Tensor], beside: Recording | None) -> Recording:
    device, outputs = inputs[0].device, []
    call()  # the copies of the inputs may have other strides, and so other compiled code
    if _host_share(call, device) < HOST_SHARE:
        raise NotCapturedError("the GPU, and not the host, sets its speed")
    with on_capture_stream(device):
        capturing, expected = _without_waiting(call)
        release_idle_memory()
        before = torch.cuda.memory_reserved(device)
        with told_of_capture(capturing=capturing):
            graph = capture_graph(lambda: outputs.append(call()), beside.graph if beside else None, release=False)
        nbytes = torch.cuda.memory_reserved(device) - before + sum(each.nbytes for each in inputs)
    graph.replay()
    check_same(outputs[0], expected)
    return Recording(graph, inputs, outputs[0], nbytes)


def _host_share(call: Callable[[], Any], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    queued = time.perf_counter()
    synchronize(device)
    return (queued - start) / (time.perf_counter() - start)


def _without_waiting(call: Callable[[], Any]) -> tuple[bool, Any]:
    """Whether transformers has to know of the capture for the call not to wait for the GPU, and its result."""
    for capturing in (False, True):
        with told_of_capture(capturing=capturing):
            call()  # compiling, and a new stream's first use, may wait
            try:
                with waiting_refused():
                    return capturing, call()
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
    raise WaitsError("it waits for the GPU")


def check_output(output: Any, device: torch.device) -> None:
    for leaf in tree_flatten(output)[0]:
        if not (isinstance(leaf, PLAIN) or is_dense(leaf, device)):
            where = f" on {leaf.device}" if isinstance(leaf, Tensor) else ""
            raise NotCapturedError(f"it returns a {type(leaf).__name__}{where}")


def is_dense(leaf: object, device: torch.device) -> bool:
    if type(leaf) not in (Tensor, torch.nn.Parameter):
        return False
    assert isinstance(leaf, Tensor)
    return leaf.device == device and leaf.layout == torch.strided and not leaf.is_nested


def check_same(output: Any, expected: Any) -> None:
    try:
        for ours, theirs in zip(tree_flatten(output)[0], tree_flatten(expected)[0], strict=True):
            if isinstance(ours, Tensor):
                torch.testing.assert_close(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
            elif ours != theirs:
                raise ValueError
    except (AssertionError, ValueError):
        raise NotCapturedError("its result differs from call to call") from None
