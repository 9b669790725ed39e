"""What the operators remember about a weight between calls: its rounded copies, and the peaks of its products.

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

from thinbit.kernels.training.operands import Cast, Guess, Operand


@dataclass
class Memo:
    steps: int = 0
    """How often an optimizer has changed the weight. Fused ones do so without telling its version counter."""
    calls: int = 0
    """Forward calls in training since then."""
    last_calls: int = 0
    """Those of the step before."""
    stamp: object = None
    rounded: Cast | None = None
    guesses: dict[object, Guess] = field(default_factory=lambda: defaultdict(Guess))


_MEMOS = WeakIdKeyDictionary()


def guess_for(weight: Tensor, role: str) -> Guess:
    """A stream has its own, so that a guess is complete before any kernel reads it. A graph could outlive one."""
    if _capturing(weight):
        return Guess()
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    return _memo(weight).guesses[role, stream]


def rounded(
    weights: Sequence[Tensor], format: str, cast: Callable[[bool, bool], Cast], *, down: bool, reuse: bool
) -> Operand:
    """One operand of the stacked weights. `cast(across, down)` makes them.

    Code that updates `.data` leaves no trace. So they are kept only after an optimizer has stepped the weights, and
    only for as many calls as its last step had.
    """
    memos = [_memo(weight) for weight in weights]
    first = memos[0]
    first.calls += reuse and not down
    if not reuse or first.calls > first.last_calls or not all(memo.steps for memo in memos) or _capturing(weights[0]):
        first.stamp = first.rounded = None
        result = cast(not down, down)
    else:
        states = [(m.steps, w._version, w.data_ptr(), w.shape, w.stride()) for m, w in zip(memos, weights, strict=True)]
        if first.rounded is None or first.stamp != (format, states):
            first.stamp, first.rounded = (format, states), cast(True, True)
        result = first.rounded
    return result.down if down else result.across


def forget(weight: Tensor | None) -> None:
    if weight is not None and _is_plain(weight):
        _MEMOS.pop(weight.untyped_storage(), None)


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not _MEMOS:  # the hook outlives the converted models
        return
    for weight in (each for group in optimizer.param_groups for each in group["params"] if _is_plain(each)):
        if memo := _MEMOS.get(weight.untyped_storage(), {}).get(weight.storage_offset()):
            memo.steps = 0 if _capturing(weight) else memo.steps + 1  # a graph's replays would not come here
            memo.calls, memo.last_calls, memo.stamp, memo.rounded = 0, memo.calls, None, None


def _memo(weight: Tensor) -> Memo:
    storage = weight.untyped_storage()
    memo: Memo = (_MEMOS.get(storage) or _MEMOS.setdefault(storage, defaultdict(Memo)))[weight.storage_offset()]
    return memo


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided


def _capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()
