"""What is kept for a weight between calls: its quantized copies, and its GEMMs' amax histories.

It hangs on the weight's storage, which is all that a compiled graph or a checkpoint's replay keeps the same.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from thinbit.compat.modules import version
from thinbit.kernels.quantize.training_operands import AmaxHistory, Operand, Operands


@dataclass
class Entry:
    steps: int = 0
    """How often an optimizer has changed the weight. Fused ones do so without telling its version counter."""
    calls: int = 0
    """Forward calls in training since then."""
    last_calls: int = 0
    """Those of the step before."""
    stamp: object = None
    operands: Operands | None = None
    histories: dict[object, AmaxHistory] = field(default_factory=lambda: defaultdict(AmaxHistory))


_ENTRIES = WeakIdKeyDictionary()


def amax_history(weight: Tensor, role: str) -> AmaxHistory:
    """A stream has its own, so that an amax is complete before any kernel reads it. A graph could outlive one."""
    if _capturing(weight):
        return AmaxHistory()
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    return _entry(weight).histories[role, stream]


def operand(
    weights: Sequence[Tensor], format: str, quantize: Callable[..., Operands], *, columnwise: bool, reuse: bool
) -> Operand:
    """One operand of the concatenated weights, from the cache or from `quantize(rowwise=..., columnwise=...)`.

    Code that updates `.data` leaves no trace. So operands are cached only after an optimizer has stepped the weights,
    and only for as many calls as its last step had.
    """
    entries = [_entry(weight) for weight in weights]
    first = entries[0]
    first.calls += reuse and not columnwise
    stepped = all(entry.steps for entry in entries)
    if not (reuse and stepped) or first.calls > first.last_calls or _capturing(weights[0]):
        first.stamp = first.operands = None
        result = quantize(rowwise=not columnwise, columnwise=columnwise)
    else:
        layouts = [(version(weight), weight.data_ptr(), weight.shape, weight.stride()) for weight in weights]
        stamp = (format, [entry.steps for entry in entries], layouts)
        if first.operands is None or first.stamp != stamp:
            first.operands = quantize(rowwise=True, columnwise=True)
            first.stamp = stamp
        result = first.operands
    return result.columnwise if columnwise else result.rowwise


def forget(weight: Tensor | None) -> None:
    if weight is not None and _is_plain(weight):
        _ENTRIES.pop(weight.untyped_storage(), None)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _ENTRIES:  # the hook outlives the converted models
        return
    for weight in (each for group in optimizer.param_groups for each in group["params"] if _is_plain(each)):
        if entry := _ENTRIES.get(weight.untyped_storage(), {}).get(weight.storage_offset()):
            entry.steps = 0 if _capturing(weight) else entry.steps + 1  # a graph's replays would not come here
            entry.calls, entry.last_calls = 0, entry.calls
            entry.stamp = entry.operands = None


def _entry(weight: Tensor) -> Entry:
    storage = weight.untyped_storage()
    entries: dict[object, Entry] = _ENTRIES.get(storage) or _ENTRIES.setdefault(storage, defaultdict(Entry))
    return entries[weight.storage_offset()]


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided


def _capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()
