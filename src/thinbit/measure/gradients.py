"""Gradients at a float model's layers, without any for its parameters."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda

from thinbit.measure.divergence import Probe
from thinbit.measure.modes import switched


@contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """The model's own parameters ask for no gradient inside the block."""
    with ExitStack() as stack:
        for parameter in (each for each in model.parameters() if each.requires_grad):
            stack.callback(setattr, parameter, "requires_grad", True)
            parameter.requires_grad = False
        # torch reuses cuDNN's backward plan whatever the gradient's strides. FLUX's two kinds of block differ only in
        # those, so the second would be read out of bounds.
        stack.enter_context(switched(cuda.enable_cudnn_sdp, False, cuda.cudnn_sdp_enabled()))
        yield


class Taps:
    """Hands the gradient at chosen tensors to callbacks."""

    def __init__(self, device: torch.device) -> None:
        self._anchor = torch.zeros((), requires_grad=True)
        self.generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0)
        """For a metric's probes."""

    def tap(self, y: Tensor, receive: Callable[..., None], *saved: Tensor) -> Tensor:
        """What the model should use in place of `y`. The backward pass calls `receive(*saved, gradient)`."""
        tapped: Tensor = _Tap.apply(y, self._anchor, receive, *saved)
        return tapped

    def backward(self, run: Callable[[], Probe]) -> float:
        """`run` runs the model and probes its output. Returns the batch's weight."""
        with torch.enable_grad():
            outputs, directions, weight = run()
        if live := [index for index, output in enumerate(outputs) if output.requires_grad]:
            outputs, directions = [outputs[i] for i in live], [directions[i] for i in live]
            torch.autograd.grad(outputs, self._anchor, directions, allow_unused=True)
        return weight


class _Tap(torch.autograd.Function):
    """`anchor` makes autograd come here."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, anchor: Tensor, receive: Callable[..., None], *saved: Tensor) -> Tensor:
        ctx.receive = receive
        ctx.save_for_backward(*saved)  # a checkpointed block drops only what is saved this way
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        ctx.receive(*saved, grad)
        return grad, None, None, *(None for _ in saved)
