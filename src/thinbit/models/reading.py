"""From a model of transformers, or one block of it, to its description.

Code that runs a description calls few of the model's modules. So both functions raise `UnsupportedError` wherever
the result could differ from the model's own.
"""

import dataclasses
import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn

from thinbit.compat.modules import has_global_forward_hooks, own_children, own_parameters
from thinbit.models import families
from thinbit.models.decoder import Attention, Block, Decoder, Rope, UnsupportedError
from thinbit.models.families import BLOCK_SUFFIX, FAMILIES, MODEL_SUFFIX, Family, is_vision_language, package_of
from thinbit.models.lora import is_lora
from thinbit.models.parts import UNREADABLE, read_linear, read_norm
from thinbit.nn.experts import QuantExperts, QuantStack
from thinbit.nn.frozen import FrozenLinear
from thinbit.nn.layers import QuantEmbedding, QuantLinear, QuantScaledEmbedding
from thinbit.nn.patch import alteration, is_converted, stock_class
from thinbit.nn.slices import Slice

STATIC_ROPE = ("default", "linear", "llama3", "yarn", "proportional")
"""The RoPE scalings whose angles depend on the position alone."""
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}
"""What a config may set for single layers. Readers take these from the modules."""
CACHE_WINDOWS = ("sliding_window", "attention_chunk_size")
"""transformers' cache drops older tokens by these, even for a family whose config class lacks them."""
KNOWN_MODULES = (
    *(nn.Linear, nn.Embedding, nn.Conv1d, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.SiLU, nn.Dropout),
    *(nn.Identity, QuantLinear, FrozenLinear, QuantEmbedding, QuantScaledEmbedding, QuantStack, Slice),
)
"""Beside those that the family defines, transformers' activations, and peft's LoRA."""


def read_block(layer: nn.Module, kind: type | None = None, *, backward: bool) -> Block:
    """One decoder layer, for code that replaces its forward. torch.compile can trace this.

    Args:
        layer: Its own hooks still run, so only the modules inside it must be stock. They may be converted for training.
        kind: Its class in transformers, if something such as FSDP has given it a subclass.
        backward: For training: hooks on gradients are refused too, and LoRA's dropout is not.
    """
    kind = kind or stock_class(layer)
    family = _family(package_of(kind, BLOCK_SUFFIX), kind)
    for name, module in _submodules(layer):
        _check_stock(name, module, kind, backward=backward)
    _check_rope_function(kind)
    try:
        return family.read_block(layer)
    except (AttributeError, KeyError, TypeError):
        raise UnsupportedError(UNREADABLE) from None


def read_decoder(model: Any, lengths: range = range(0)) -> Decoder:
    """A whole language model, for inference on sequences whose lengths lie in `lengths`."""
    model = without_peft(model)
    kind = type(model)
    if not is_vision_language(kind):
        _family(package_of(kind, MODEL_SUFFIX), kind)
    if has_global_forward_hooks():
        raise UnsupportedError("a global module hook is registered")
    try:
        path, body = _text_model(model)
        family = _family(package_of(type(body), "Model"), type(body))
        _check_config(body.config, family, training=model.training)
        check_rope(body.config, lengths)
        around = [("the model", model), ("model", model.model), (path, body), ("lm_head", model.lm_head)]
        like = body.norm.weight
        for name, module in [*around, *_submodules(body, f"{path}."), *_submodules(model.lm_head, "lm_head.")]:
            if is_converted(module):
                raise UnsupportedError(f"{name} is converted for training")
            _check_stock(name, module, kind if name in ("the model", "model") else type(body), backward=False)
            _check_parameters(name, module, like)
        _check_rope_function(type(body))
        return _describe(model, body, family)
    except (AttributeError, KeyError, TypeError):
        raise UnsupportedError(UNREADABLE) from None


def without_peft(model: Any) -> Any:
    """The model inside peft's wrapper, if the adapters are all in its layers."""
    if not type(model).__module__.startswith("peft.peft_model") or model.active_peft_config.is_prompt_learning:
        return model
    return model if alteration(model, backward=False) else model.get_base_model()


def peft_configs(model: Any) -> list[Any]:
    return [*getattr(model, "peft_config", {}).values()]


def has_alora(model: Any) -> bool:
    """Such an adapter acts only after its invocation tokens, which peft's wrapper looks for in each call's ids."""
    return any(getattr(config, "alora_invocation_tokens", None) for config in peft_configs(model))


def check_rope(config: Any, lengths: range) -> None:
    """Refuses angles that change while a sequence grows through `lengths`."""
    for rope in _rope_parameters(config):
        kind = rope["rope_type"]
        if kind == "dynamic":
            if lengths and lengths[-1] > config.max_position_embeddings:
                limit = config.max_position_embeddings
                raise UnsupportedError(f"past {limit} tokens, its RoPE changes with every token")
        elif kind == "longrope":
            if (limit := rope["original_max_position_embeddings"]) in lengths[:-1]:
                raise UnsupportedError(f"its RoPE changes once a sequence has more than {limit} tokens")
        elif kind not in STATIC_ROPE:
            raise UnsupportedError(f"its RoPE scaling is {kind}")


def rope_switch(config: Any) -> int | None:
    """With longrope, a sequence that is longer than this has other angles."""
    long = [rope for rope in _rope_parameters(config) if rope["rope_type"] == "longrope"]
    return int(long[0]["original_max_position_embeddings"]) if long else None


def rope_limit(config: Any) -> int | None:
    """With dynamic scaling, the angles change with every token past this many."""
    dynamic = any(rope["rope_type"] == "dynamic" for rope in _rope_parameters(config))
    return int(config.max_position_embeddings) if dynamic else None


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return [parameters] if "rope_type" in parameters else [*filter(None, parameters.values())]


def _family(package: str, kind: type) -> Family:
    if package not in FAMILIES:
        raise UnsupportedError(f"thinbit has no reader for {kind.__name__}")
    return FAMILIES[package]


def _text_model(model: Any) -> tuple[str, Any]:
    if not is_vision_language(type(model)):
        return "model", model.model
    name = "text_model" if hasattr(model.model, "text_model") else "language_model"
    return f"model.{name}", getattr(model.model, name)


def _describe(model: Any, body: Any, family: Family) -> Decoder:
    blocks = [family.read_block(layer) for layer in list(body.layers)[: body.config.num_hidden_layers]]
    sizes = {}
    for index, block in enumerate(blocks):
        if isinstance(mixer := block.mixer, Attention):
            angles = getattr(body.rotary_emb, f"{mixer.rope_type}_inv_freq" if mixer.rope_type else "inv_freq")
            if mixer.rotary_size not in (0, 2 * len(angles)):
                raise UnsupportedError("its RoPE covers only a part of each head")
            if mixer.rotary_size:
                sizes[mixer.rope_type] = mixer.rotary_size
            if mixer.kv_source is not None:
                source = blocks[mixer.kv_source].mixer
                assert isinstance(source, Attention)
                mixer = dataclasses.replace(mixer, qk_norms=(*mixer.qk_norms, *source.qk_norms[1:]))
                blocks[index] = dataclasses.replace(block, mixer=mixer)
    first = blocks[0].ffn_norm
    static = all(rope["rope_type"] in STATIC_ROPE for rope in _rope_parameters(model.config.get_text_config()))
    decoder = Decoder(
        embedding=body.embed_tokens,
        rope=Rope(module=body.rotary_emb, sizes=sizes, static=static),
        blocks=tuple(blocks),
        norm=read_norm(body.norm, first.offset if first else 0.0),
        head=read_linear(model.lm_head),
    )
    return family.finish(decoder, model, body) if family.finish else decoder


def _check_config(config: Any, family: Family, *, training: bool) -> None:
    for name, default in _unknown_fields(config.__class__, family):
        if (value := getattr(config, name)) != default:
            raise UnsupportedError(f"its config sets {name} to {value!r}, which thinbit's reader does not know")
    for name in CACHE_WINDOWS:
        window = None if name in family.fields.split() else getattr(config, name, None)
        if window and window < config.max_position_embeddings and not getattr(config, "layer_types", None):
            raise UnsupportedError(f"its config sets {name} to {window}, which only transformers' cache applies")
    if others := set(config.per_layer_attributes or ()) - PER_LAYER_FIELDS:
        raise UnsupportedError(f"its config sets {min(others)} for single layers")
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        raise UnsupportedError(f"it has layers of the type {min(others)}")
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedError("its attention is not causal")
    if training and (config.attention_dropout or getattr(config, "router_jitter_noise", 0)):
        raise UnsupportedError("it is in training mode, with dropout")


@functools.cache
def _unknown_fields(kind: Any, family: Family) -> list[tuple[str, object]]:
    """Those that a later version of transformers has added, with the defaults under which they change nothing."""
    from transformers import PreTrainedConfig

    known = {*families.COMMON_FIELDS.split(), *family.fields.split()}
    known |= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [(field.name, field.default) for field in dataclasses.fields(kind) if field.name not in known]


def _submodules(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    found = []
    for name, child in own_children(module).items():
        if child is not None:
            found.append((prefix + name, child))
            if own_children(child):
                found += _submodules(child, f"{prefix}{name}.")
    return found


def _check_stock(name: str, module: nn.Module, family: type, *, backward: bool) -> None:
    kind = stock_class(module)
    known = kind in KNOWN_MODULES or kind.__module__ in (family.__module__, "transformers.activations")
    if not (known or isinstance(module, QuantExperts) or is_lora(module)):
        raise UnsupportedError(f"{name} is a {kind.__module__}.{kind.__name__}")
    if altered := alteration(module, backward=backward):
        raise UnsupportedError(f"{name} {altered.value}")
    if kind is nn.Dropout and module.training and module.p and not (backward and ".lora_dropout." in name):
        raise UnsupportedError(f"{name} is dropout, in training mode")


def _check_rope_function(family: type) -> None:
    rope = sys.modules[family.__module__].apply_rotary_pos_emb
    if inspect.isfunction(rope) and rope.__module__ != family.__module__:  # the `kernels` package may make it a module
        raise UnsupportedError("transformers' apply_rotary_pos_emb has been replaced")


def _check_parameters(name: str, module: nn.Module, like: Tensor) -> None:
    for tensor in own_parameters(module).values():
        if tensor is None:
            continue
        if type(tensor) is not nn.Parameter:
            raise UnsupportedError(f"{name} holds a {type(tensor).__name__}")
        other_type = tensor.dtype != like.dtype and tensor.is_floating_point() and ".lora_" not in name
        if tensor.device != like.device or other_type:
            raise UnsupportedError(
                f"{name} holds {tensor.dtype} on {tensor.device}, and the last norm {like.dtype} on {like.device}"
            )
