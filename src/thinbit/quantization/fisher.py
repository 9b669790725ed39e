"""The output side of each layer's Hessian: what an error there costs at the model's output.

The model's error has the Hessian sum (g g') x (x x') in a layer's weight, where x is a token's input, and g its
gradient under a random projection of the model's output: for KL, the Fisher information. As in YAQA, a Kronecker
product stands in for that sum. One factor is the sum of g g'. The other is the input's Hessian, with each token
weighted by the size of its g.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError, explained, first_line
from thinbit.measure.batches import Batch, same_random_numbers
from thinbit.measure.divergence import Metric, Probe
from thinbit.measure.gradients import Taps, differentiating
from thinbit.nn.pointwise import features_last
from thinbit.nn.sites import Site
from thinbit.progress import bar
from thinbit.quantization.blocks import first_input, is_layer
from thinbit.quantization.hessian import Hessian, median_of_nonzero

MAX_WIDTH = 1024
"""The output side is block-diagonal, with blocks of up to this many rows. All layers' are in memory at once."""
MAX_ROWS = 1 << 15
"""A layer with more rows, such as a head, gets none."""
MAX_TOKEN_WEIGHT = 32.0
"""No token's squared gradient counts as more than this many median ones on the output side."""
MIN_IMPORTANCE = 0.05
"""On the input side, none counts as less than this. A classifier's last layers get a gradient for one token alone."""


class NoGradient(Exception):
    """The model has no backward pass."""


@contextmanager
def backward_passes() -> Iterator[None]:
    """Raises `NoGradient` for an operator without a derivative, or an output that the metric cannot compare."""
    advice = "The model is unchanged. Give smaller batches, or take effort 'normal', which goes block by block."
    with explained("effort 'best': out of memory in a backward pass", advice, torch.OutOfMemoryError, MemoryError):
        try:
            yield
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ThinbitError) as error:
            raise NoGradient(first_line(error)) from error


@dataclass
class _Input:
    """One tensor, which several layers such as q, k and v may read."""

    importance: Tensor | None = None


@dataclass
class Fisher:
    outputs: dict[Site, list[Hessian]] = field(default_factory=dict)
    """The blocks of the output side. For experts, it is that of their last weight."""
    _inputs: dict[tuple[Site, Batch], list[_Input]] = field(default_factory=partial(defaultdict, list))

    def importance(self, site: Site, batch: Batch, call: int) -> Tensor | None:
        """A weight for each token of the site's input, in one of the batch's calls to it."""
        calls = self._inputs.get((site, batch), ())
        return calls[call].importance if call < len(calls) else None

    def take_outputs(self, site: Site) -> list[Hessian]:
        """Frees them. There are none if a gradient overflowed, or none arrived."""
        blocks = self.outputs.pop(site, [])
        return blocks if all(block.is_finite and not block.is_zero for block in blocks) else []

    def add(self, site: Site, x: _Input, grad: Tensor) -> None:
        grad = features_last(site.owner, grad)
        grad = grad.reshape(-1, grad.shape[-1]).float()
        squares = grad.square().sum(1)
        importance = (squares / median_of_nonzero(squares)).nan_to_num_(1.0, 1.0).clamp_(min=MIN_IMPORTANCE)
        same = x.importance is not None and x.importance.shape == importance.shape
        x.importance = importance.add_(x.importance) if same and x.importance is not None else importance
        if grad.shape[1] != site.weights[-1].shape[-2] or grad.shape[1] > MAX_ROWS:
            return
        pieces = grad.tensor_split(cdiv(grad.shape[1], MAX_WIDTH), 1)
        if site not in self.outputs:
            self.outputs[site] = [Hessian(each.shape[1], grad.device) for each in pieces]
        for block, piece in zip(self.outputs[site], pieces, strict=True):
            block.add(piece, limit=MAX_TOKEN_WEIGHT, outliers=False)


def measure(
    model: nn.Module, sites: Sequence[Site], batches: Sequence[Batch], metric: Metric, in_time: Callable[[], bool]
) -> Fisher:
    """One backward pass for each batch that there is time for. Raises `NoGradient`."""
    result, device = Fisher(), sites[0].weight.device
    taps = Taps(device)
    last: tuple[object, _Input] = (None, _Input())

    def tap(site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor:
        nonlocal last
        if (x := first_input(args, kwargs)) is not last[0]:
            last = x, _Input()
        result._inputs[site, batch].append(last[1])
        return taps.tap(y, partial(result.add, site, last[1])) if torch.is_grad_enabled() and y.numel() else y

    def probe() -> Probe:
        with same_random_numbers(device):
            return metric.probe(batch.run(model), batch.mask, taps.generator)

    with ExitStack() as stack, differentiating(model), bar("Measuring gradients", len(batches)) as advance:
        for site in sites:
            for module in filter(is_layer, site.modules):
                stack.enter_context(module.register_forward_hook(partial(tap, site), with_kwargs=True, prepend=True))
        for batch in batches:  # noqa: B007
            if not in_time():
                break
            with backward_passes():
                taps.backward(probe)
            advance()
    return result
