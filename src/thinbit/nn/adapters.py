"""peft on a quantized or fused model. It sees the float model's names, so an adapter opens on either."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from thinbit.compat import peft
from thinbit.compat.modules import own_parameters
from thinbit.errors import ThinbitError, located
from thinbit.nn.dequantize import to_float
from thinbit.nn.experts import is_experts, layout_of, stacks_of
from thinbit.nn.fuse import unfuse
from thinbit.nn.layers import QuantEmbedding, Quantized, QuantLinear, QuantScaledEmbedding
from thinbit.nn.patch import ORIGINAL
from thinbit.nn.record import is_record

PEFT_PREFIX = "base_model.model."


def check_savable(model: nn.Module) -> None:
    """Refuses a Hugging Face model with adapters: its config would not build it again."""
    wrapped = any(type(each).__module__ == "peft.peft_model" for each in model.modules())
    injected = any(hasattr(each, "adapter_layer_names") for each in model.modules())
    if not hasattr(getattr(model, "config", None), "model_type") or not (wrapped or injected):
        return
    merge = "model.merge_and_unload()" if wrapped else "peft.PeftModel.from_pretrained(base, folder).merge_and_unload()"
    base = "model.unload()" if wrapped else "base"
    raise ThinbitError(
        "model: has peft adapters, which a checkpoint does not hold. Save the adapter with "
        f"model.save_pretrained(folder) and its base with thinbit.save({base}, path), or one merged model with "
        f"thinbit.save({merge}, path)."
    )


@contextmanager
def _injecting(model: nn.Module) -> Iterator[None]:
    """Takes fused layers apart for good. Quantized ones list their weights, by which peft finds targets and ties."""
    unfuse(model)
    with ExitStack() as undo:
        for module in model.modules():
            if names := _quantized_weights(module):
                parameters: dict[str, Any] = own_parameters(module)
                undo.callback(_replace, parameters, dict(parameters))
                # Their order decides how peft nests its wrappers, and so the names in an adapter's file.
                order = dict.fromkeys(getattr(vars(module).get(ORIGINAL), "parameters", ()))
                _replace(parameters, order | {name: getattr(module, name) for name in names} | parameters)
        yield


def _quantized_weights(module: nn.Module) -> list[str]:
    if is_experts(module):
        return list(stacks_of(module))
    return ["weight"] if isinstance(module, QuantLinear | QuantEmbedding) else []


def _replace(parameters: dict[str, Any], new: Mapping[str, Any]) -> None:
    parameters.clear()
    parameters.update(new)


def _adapting(module: nn.Module, name: str, factors: peft.Factors) -> ExitStack | None:
    """Adds a LoRA to a quantized weight until the result exits. None for any other parameter."""
    if name not in _quantized_weights(module):
        return None
    undo, updates = ExitStack(), tuple(factors())
    if is_experts(module):
        stack = stacks_of(module)[name]
        undo.callback(setattr, stack, "updates", stack.updates)
        stack.updates += tuple((a.mT, b.mT) for b, a in updates) if layout_of(module).transposed else updates
    else:
        undo.enter_context(module.register_forward_hook(partial(_add_updates, updates), prepend=True))
    return undo


def _add_updates(
    updates: Sequence[tuple[Tensor, Tensor]], layer: nn.Module, args: Sequence[Tensor], y: Tensor
) -> Tensor:
    for (b,), (a,) in updates:
        change = args[0].to(a.dtype) @ a.T @ b.T if isinstance(layer, QuantLinear) else b[args[0]] @ a
        y = y + (layer.scaled(change) if isinstance(layer, QuantScaledEmbedding) else change).to(y.dtype)
    return y


def _make_trainable(copy: nn.Module) -> None:
    if any(isinstance(module, Quantized) for module in copy.modules()):
        to_float(copy)


def _quantized_layers(model: nn.Module) -> dict[str, Quantized]:
    """By their names without the prefixes of peft and torch.compile."""
    named = model.named_modules(remove_duplicate=False)
    return {_plain(name): module for name, module in named if isinstance(module, Quantized)}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix(PEFT_PREFIX)


def _saving(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """peft stores the embedding and the head with an adapter that targets or resized them. They go in as floats."""
    layers = _quantized_layers(model)
    for key in [key for key, tensor in state.items() if key.endswith(".weight") and is_record(tensor)]:
        path = key.removesuffix(".weight")
        if layer := layers.get(_plain(path)):
            state[key] = layer.weight.clone()
            for name in (*layer.part_names, *layer.BUFFERS):
                state.pop(f"{path}.{name}", None)
    return state


def _loading(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Such a float weight is quantized to its layer's scheme."""
    layers, rest = _quantized_layers(model), {}
    for key, tensor in state.items():
        layer = layers.get(_plain(key).removesuffix(".weight"))
        if layer is None or not tensor.is_floating_point():
            rest[key] = tensor
        else:
            with located(key):
                layer.take(tensor)
    return rest


def install() -> None:
    peft.around_injection(_injecting)
    peft.instead_of_parametrizing(_adapting)
    peft.before_training_whole(_make_trainable)
    peft.filter_state(_saving, _loading)
