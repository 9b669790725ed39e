"""Turning quantized and fused layers back into the float modules that they were."""

from collections.abc import Iterable

import torch
from torch import nn

from thinbit.compat.modules import non_persistent_buffers, own_buffers, own_children, own_parameters
from thinbit.compat.transformers import forget_quantizer
from thinbit.errors import ThinbitError, explained
from thinbit.nn.convert import release_calls
from thinbit.nn.experts import layout_of
from thinbit.nn.fuse import unfuse
from thinbit.nn.layers import Quantized, QuantScaledEmbedding
from thinbit.nn.patch import ORIGINAL, Original, set_class
from thinbit.nn.plan import ATTRIBUTE
from thinbit.nn.sites import Site, find_sites, is_conv1d


def to_float(model: nn.Module) -> None:
    """One weight at a time, so that its codes are let go before the next one is dequantized."""
    check_in_memory(model)
    trainable = _is_trainable(model)
    unfuse(model)
    for site in find_sites(model):
        if site.quantized:
            advice = "The layers before it are float now. Move the model to the CPU, and call dequantize again."
            with explained(f"{site.label}: out of memory", advice, torch.OutOfMemoryError, MemoryError):
                revert(site, trainable=trainable)
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)
        forget_quantizer(module)


def check_in_memory(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Quantized) and (module.stored_parts()[0].is_meta or module.weight.is_meta):
            raise ThinbitError(
                f"{name or '(model)'}: is offloaded, sharded or on the meta device, so its values are not here. "
                "Dequantize a model that is whole in memory."
            )


def _is_trainable(model: nn.Module) -> bool:
    """Not under an adapter, nor if all the other parameters are frozen."""
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        return False
    floats = [each.requires_grad for each in model.parameters() if each.is_floating_point()]
    return any(floats) or not floats


def revert(site: Site, *, trainable: bool) -> None:
    originals = [vars(module).get(ORIGINAL) or _guessed(module) for module in site.modules]
    transposed = layout_of(site.owner).transposed if site.stacks else is_conv1d(originals[0].kind)
    weights = {}
    with torch.inference_mode(False), torch.no_grad():
        for each in site.weights:
            values = (each.as_stored(each.weight) if each.kernel_size else each.weight).clone()
            weights[each.attribute] = nn.Parameter((values.mT if transposed else values).contiguous(), trainable)
    for module, original in zip(site.modules, originals, strict=True):
        _release(module, layout_of(module).children if site.stacks else ())
        set_class(module, original.kind)
        parameters = own_parameters(module)
        everything = dict.fromkeys(original.parameters) | parameters | weights
        parameters.clear()
        parameters.update(everything)
    if transposed and not site.stacks:
        for name in ("in_features", "out_features"):
            vars(site.owner).pop(name, None)
        for wrapper in site.adapters:
            if hasattr(wrapper, "fan_in_fan_out"):
                vars(wrapper)["fan_in_fan_out"] = True


def _release(module: nn.Module, children: Iterable[str]) -> None:
    """Removes what conversion added."""
    for name in children:
        own_children(module).pop(name, None)
    if isinstance(module, Quantized):
        for name in module.part_names:
            del own_parameters(module)[name]
        for name in module.BUFFERS:
            del own_buffers(module)[name]
            non_persistent_buffers(module).discard(name)
    for name in (ORIGINAL, "_shared", "_owner", "takes_floats", "float_weight"):
        vars(module).pop(name, None)
    release_calls(module)


def _guessed(module: nn.Module) -> Original:
    """For a model that an earlier version pickled, and so did not record it."""
    if not isinstance(module, Quantized):
        return Original(type(module).__bases__[-1], ())
    if hasattr(module, "nf"):
        from transformers.pytorch_utils import Conv1D

        return Original(Conv1D, ())
    if isinstance(module, QuantScaledEmbedding):
        from transformers.models.bart.modeling_bart import BartScaledWordEmbedding as Bart
        from transformers.models.gemma.modeling_gemma import GemmaTextScaledWordEmbedding as Gemma

        return Original(Gemma if isinstance(module.embed_scale, torch.Tensor) else Bart, ())
    return Original(nn.Linear if isinstance(module, nn.Linear) else nn.Embedding, ())
