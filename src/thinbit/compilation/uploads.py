"""CPU tensors that compiled blocks copy to the GPU: once for each call of the model, instead of once for each block.

Such a copy waits for the GPU, and no CUDA graph can hold it. A tensor is known by its bytes, because a write in
inference mode or through numpy leaves no other trace.
"""

import contextlib
import contextvars
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from thinbit.compat.tensors import tree_leaves
from thinbit.compilation.rotary_patterns import example
from thinbit.nn.ops import register_operator

MOVES = ("to", "cuda", "type_as")
MOST_TENSORS, MOST_BYTES = 64, 256 << 20
"""That one call of a model keeps. Any further one is copied each time."""
_KEPT: contextvars.ContextVar["list[Snapshot] | None"] = contextvars.ContextVar("kept", default=None)


class Snapshot:
    """The values that a CPU tensor had."""

    def __init__(self, tensor: Tensor) -> None:
        self._kind, self._bytes = (tensor.dtype, tensor.shape), bytearray(_memory_of(tensor))
        self.nbytes = tensor.nbytes
        self.uploaded: dict[torch.device, Tensor] = {}

    def matches(self, tensor: Tensor) -> bool:
        return self._kind == (tensor.dtype, tensor.shape) and self._bytes == _memory_of(tensor)  # a memcmp


def _memory_of(tensor: Tensor) -> Any:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    return memory


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """The outermost of these keeps what is uploaded inside it."""
    kept = _KEPT.get()
    token = _KEPT.set([] if kept is None else kept)
    try:
        yield
    finally:
        _KEPT.reset(token)


def kept_snapshot(tensor: Tensor) -> Snapshot | None:
    """None if there is no room for it."""
    kept = _KEPT.get()
    if kept is None:
        return None
    found = next((each for each in kept if each.matches(tensor)), None)
    if not found and len(kept) < MOST_TENSORS and tensor.nbytes + sum(each.nbytes for each in kept) <= MOST_BYTES:
        kept.append(found := Snapshot(tensor))
    return found


def uploaded() -> list[Tensor]:
    """A CUDA graph that was captured just now may read these."""
    return [tensor for each in _KEPT.get() or () for tensor in each.uploaded.values()]


def reuse_uploads(graph: fx.Graph) -> None:
    """In one of Dynamo's graphs. Only the copy changes, so what a block computes on the CPU stays there.

    What comes from no CPU input, such as an `arange`, is left to Inductor, which computes it on the GPU.
    """
    from_inputs: set[fx.Node] = set()
    for node in [*graph.nodes]:
        if not (node.op in ("placeholder", "get_attr") or from_inputs.intersection(node.all_input_nodes)):
            continue
        if _is_on_host(node):
            from_inputs.add(node)
            continue
        if node.op != "call_method" or node.target not in MOVES or node.args[0] not in from_inputs:
            continue
        if node.kwargs.get("non_blocking") or any(each is True for each in node.args):  # the model has seen to it
            continue
        source = example(node.args[0])
        with graph.inserting_before(node):
            moved = graph.call_function(_traced, (node.args[0], example(node).device))
        moved.meta["example_value"] = example(node).new_empty(source.shape, dtype=source.dtype)
        node.update_arg(0, moved)  # it may still convert the dtype


def _is_on_host(node: fx.Node) -> bool:
    """Also for several tensors, as from `chunk`."""
    return any(isinstance(each, Tensor) and each.is_cpu for each in tree_leaves(node.meta.get("example_value")))


def _traced(source: Tensor, device: torch.device) -> Tensor:
    """Inductor takes an operator's device from its first tensor."""
    result: Tensor = _OPERATOR(torch.empty(1, device=device), source)
    return result


def _upload(like: Tensor, source: Tensor) -> Tensor:
    """Always a new tensor: compiled code reuses the memory of an operator's result."""
    if snapshot := kept_snapshot(source):
        if like.device not in snapshot.uploaded:
            snapshot.uploaded[like.device] = source.to(like.device, copy=True)
        return _fake_upload(like, source).copy_(snapshot.uploaded[like.device])
    return _fake_upload(like, source).copy_(source)


def _fake_upload(like: Tensor, source: Tensor) -> Tensor:
    return torch.empty_like(source, device=like.device)


_OPERATOR = register_operator("upload", "(Tensor like, Tensor source) -> Tensor", _upload, _fake_upload)
