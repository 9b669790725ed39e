"""The modes that a model is measured in. Each is put back afterwards."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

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
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code does not call hooks that were added after it first ran. Dynamo takes seconds to import."""
    with torch.compiler.set_stance("force_eager") if DYNAMO_MODULE in sys.modules else nullcontext():
        yield


@contextmanager
def layer_by_layer() -> Iterator[None]:
    """nn.TransformerEncoder's fused path zeroes padded positions. With it, float would differ from any plan there."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
