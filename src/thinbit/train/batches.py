"""What a fused block decides for a batch in training: whether CUDA graphs replay it, and with how much padding."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from thinbit.compat.modules import NoticesMoves, version
from thinbit.compat.tensors import is_traced
from thinbit.kernels.quantize.training_operands import ALIGN
from thinbit.kernels.training_backend import has_fp8
from thinbit.models.marks import Watch
from thinbit.train.replay import Graphs

MAX_WORK, MAX_ADAPTED_WORK = 6 * 10**11, 12 * 10**11
"""Tokens times a block's weights. Above this, the host launches a block's kernels faster than an H100 runs them, and
graphs would only hold memory. Adapters double the kernels."""
EXACT_SHAPES = 4
Value = TypeVar("Value")


class State:
    def __init__(self) -> None:
        self.graphs = Graphs()
        self.read: tuple[Watch, Any] | None = None
        """The block's description, for as long as the watch sees no change."""
        self._shapes: set[tuple[int, int]] = set()

    def is_exact(self, batch: int, length: int) -> bool:
        """Whether the shape gets kernels and graphs of its own. The answer never changes, as checkpointing needs.

        A run with one shape pays no padding, and a run with many does not build a cuDNN plan for each.
        """
        if len(self._shapes) < EXACT_SHAPES and batch * length % ALIGN == 0:
            self._shapes.add((batch, length))
        return length % 256 == 0 or (batch, length) in self._shapes


class ReleasesGraphs(NoticesMoves):
    """Stored models name this class."""

    def before_move(self) -> None:
        forget(self)

    def train(self, mode: bool = True) -> Any:
        if not mode and (state := _STATES.get(self)):
            state.graphs.make_room()
        return super().train(mode)  # type: ignore[misc]


_STATES: weakref.WeakKeyDictionary[Any, State] = weakref.WeakKeyDictionary()
_PREPARED = WeakIdKeyDictionary()


def state_of(layer: nn.Module, hidden: object) -> State | None:
    """None in evaluation, and where torch traces the block."""
    if torch.compiler.is_compiling() or not layer.training or torch.is_inference_mode_enabled():
        return None
    if type(hidden) is not Tensor or is_traced(hidden):
        return None
    return _STATES.get(layer) or _STATES.setdefault(layer, State())


def forget(layer: object) -> None:
    _STATES.pop(layer, None)


def most_tokens(layer: nn.Module, weights: Sequence[Tensor], size: int, *, adapted: bool) -> int:
    """That a block with `size` weights in its GEMMs replays. FSDP gives them new addresses at every call."""
    if hasattr(layer, "reshard") or not all(type(each) is nn.Parameter and each.is_contiguous() for each in weights):
        return 0
    return token_limit(size, adapted=adapted) if has_fp8(weights[0].device) else 0


def token_limit(size: int, *, adapted: bool) -> int:
    return (MAX_ADAPTED_WORK if adapted else MAX_WORK) // size


def once(tensor: Tensor, key: Hashable, make: Callable[[], Value]) -> Value:
    """What `make` gave the first block that saw this tensor. That must not refer to it."""
    if tensor.is_inference():  # its changes are not counted
        return make()
    known, key = _PREPARED.setdefault(tensor, {}), (key, version(tensor))
    if key not in known:
        if len(known) > 8:  # a tensor that the caller keeps from step to step
            known.clear()
        known[key] = make()
    value: Value = known[key]
    return value
