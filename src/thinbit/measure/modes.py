"""The modes that a model is measured in. Each is put back afterwards."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from thinbit.compat.compiler import DYNAMO_MODULE
from thinbit.measure.batches import same_random_numbers


@contextmanager
def measuring(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model's outputs are repeatable, and all of its hooks run."""
    with evaluating(model), same_random_numbers(device), uncompiled():
        yield


@contextmanager
def switched(setter: Callable[[Any], object], value: object, earlier: object) -> Iterator[None]:
    """One of torch's global settings has `value` inside the block."""
    try:
        setter(value)
        yield
    finally:
        setter(earlier)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back afterwards."""
    with ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code does not call hooks that were added after it first ran. Dynamo takes seconds to import."""
    return torch.compiler.set_stance("force_eager") if DYNAMO_MODULE in sys.modules else nullcontext()


def layer_by_layer() -> AbstractContextManager[None]:
    """nn.TransformerEncoder's fused path zeroes padded positions. With it, float would differ from any plan there."""
    return switched(torch.backends.mha.set_fastpath_enabled, False, torch.backends.mha.get_fastpath_enabled())
