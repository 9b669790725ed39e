"""`thinbit.dequantize`: takes thinbit out of a model or a pipeline."""

from typing import Any, TypeVar

from torch import nn

from thinbit.compilation import attach as compilation
from thinbit.diffusion.attach import detach
from thinbit.io.hub.pipeline_parts import is_pipeline
from thinbit.llm import own_generate
from thinbit.nn.dequantize import check_in_memory, to_float
from thinbit.nn.sites import unwrap

Model = TypeVar("Model")


def dequantize(model: Model) -> Model:
    """Turns the quantized layers of a model or a diffusers pipeline into float ones, in place, and returns it.

    Each gets its original class back, and the values that its codes stand for: the quantization error stays.
    Activations are no longer quantized. Fused layers come apart, tied weights stay tied, and adapters stay on.
    What `save_pretrained` then writes opens without thinbit.
    """
    components = getattr(model, "components", {}).values() if is_pipeline(model) else ()
    parts: list[Any] = [each for each in components if isinstance(each, nn.Module)] if components else [model]
    modules = [unwrap(part) for part in parts]
    for module in modules:
        check_in_memory(module)
    for module in modules:
        for inner in module.modules():
            detach(inner)
        compilation.detach(module)
        own_generate.detach(module)
        to_float(module)
    return model
