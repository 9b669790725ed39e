"""The forward of a linear layer whose three GEMMs have quantized operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.kernels.training_backend import has_fp8
from thinbit.nn.patch import is_converted
from thinbit.train.amax import make_table
from thinbit.train.functions import Step, run
from thinbit.train.projection import Call, Reader
from thinbit.train.recipes import Recipe
from thinbit.train.stages import Lone

RECIPE = "_thinbit_recipe"
MIN_WORK = 2 * 10**11
"""Tokens times weights. Under this, an H100 runs a layer's three GEMMs in bfloat16 in less time than a host
may need to launch the FP8 ones and their quantize kernels."""


def recipe_of(layer: nn.Module) -> Recipe | None:
    recipe: Recipe | None = layer.__dict__.get(RECIPE)
    return recipe


def result_dtype(x: Tensor) -> torch.dtype:
    """What nn.Linear would return."""
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if autocast else x.dtype


def call_of(layer: nn.Module, x: Tensor) -> Call:
    make_table(x.device)
    return Call(getattr(layer, RECIPE), result_dtype(x), torch.is_grad_enabled(), not may_be_sharded())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_be_sharded() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rounded_linear(base: Any) -> Callable[..., Any]:
    """Stored models name this function."""
    transposed = not issubclass(base, nn.Linear)  # GPT-2's Conv1D

    def forward(self: Any, input: Tensor) -> Any:
        if not is_converted(self):
            return base.forward(self, input)
        if input.is_nested:  # as nn.TransformerEncoder makes of a padded batch
            rows = input.unbind()
            parts = forward(self, torch.cat(rows)).split([len(each) for each in rows])
            return torch.nested.as_nested_tensor(list(parts), layout=input.layout)
        weight = self.weight.t() if transposed else self.weight
        outputs, inputs = weight.shape
        if input.shape[-1:] != (inputs,) or input.device != weight.device or not input.is_floating_point():
            raise ThinbitError(
                f"a converted layer takes floats of shape (..., {inputs}) on {weight.device}, but got {input.dtype} of "
                f"shape {tuple(input.shape)} on {input.device}. Check the input."
            )
        if not is_whole(weight):
            raise ThinbitError(
                f"a converted layer's weight is a {type(weight).__name__}, which it cannot quantize. Skip this layer; "
                "for many GPUs, use DDP or thinbit.train.shard."
            )
        if getattr(self, RECIPE).float_if_faster and has_fp8(input.device) and input.numel() * outputs < MIN_WORK:
            return base.forward(self, input)
        call, reader = call_of(self, input), Reader()
        stage = Lone(reader.matrix(weight, self.bias), input.requires_grad)
        return run(Step(stage, call), [input], [], reader.tensors)[0]

    return forward


def is_whole(weight: Tensor) -> bool:
    """False for a DTensor, as under tensor parallelism. FSDP gives a layer its whole weight while it runs."""
    return not hasattr(weight, "device_mesh")
