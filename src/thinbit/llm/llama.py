"""The parts of a Llama-family model that a decoding loop needs, and why a model cannot be taken apart like that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.nn.layers import QuantEmbedding, Quantized, QuantLinear
from thinbit.nn.slices import Slice
from thinbit.nn.stock import LANGUAGE_MODELS, alteration, is_converted

FIXED_ROPE = ("default", "linear", "dynamic", "llama3", "yarn")
KNOWN_MODULES = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, QuantLinear, QuantEmbedding, Slice)


@dataclass(frozen=True, kw_only=True)
class Block:
    attention_norm: Tensor
    qkv: tuple[nn.Linear, ...]
    """Three layers, or the one that `fuse` made of them."""
    head_norms: tuple[Tensor, ...]
    """Qwen3's, of the queries and of the keys. Empty elsewhere."""
    window: int | None
    """How many tokens a token attends to, itself included."""
    out: nn.Linear
    mlp_norm: Tensor
    gate_up: tuple[nn.Linear, ...]
    down: nn.Linear


@dataclass(frozen=True, kw_only=True)
class Llama:
    """It refers to the model's own layers and tensors, and copies none."""

    embedding: nn.Module
    blocks: tuple[Block, ...]
    norm: Tensor
    head: nn.Linear
    rotary: nn.Module
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float

    def rotations(self, length: int) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines in float32, each [length, head_size]."""
        like = self.norm.new_empty(0, dtype=torch.float32)
        cos, sin = self.rotary(like, torch.arange(length, device=like.device)[None])
        return cos[0], sin[0]

    def linears(self) -> Iterator[nn.Linear]:
        for block in self.blocks:
            yield from (*block.qkv, block.out, *block.gate_up, block.down)
        yield self.head

    def identity(self) -> tuple[object, ...]:
        """Everything about the model that a captured graph depends on. A weight's values are not among it."""
        layers: list[nn.Module] = [self.embedding, *self.linears()]
        tensors = [self.norm, *(t for b in self.blocks for t in (b.attention_norm, b.mlp_norm, *b.head_norms))]
        tensors += [tensor for layer in layers for tensor in layer._parameters.values() if tensor is not None]
        return (
            self.epsilon,
            *(block.window for block in self.blocks),
            *(layer._shared.key if isinstance(layer, Quantized) else None for layer in layers),
            *((tensor.data_ptr(), tensor.shape) for tensor in tensors),
        )


def obstacle(model: Any, length: int = 0) -> str | None:
    """Why a loop over `describe(model)` could differ from the model's own forward, within `length` tokens."""
    kind, config = type(model), model.config
    if kind.__name__ not in LANGUAGE_MODELS or not kind.__module__.startswith("transformers."):
        return f"{kind.__name__} is not one of {', '.join(LANGUAGE_MODELS)}"
    if config.hidden_act not in ("silu", "swish"):
        return f"its activation is {config.hidden_act}, not silu"
    if (rope := config.rope_parameters["rope_type"]) not in FIXED_ROPE:
        return f"its RoPE scaling is {rope}"
    if rope == "dynamic" and length > config.max_position_embeddings:
        return f"past {config.max_position_embeddings} tokens, its RoPE changes with every token"
    if getattr(config, "is_causal", True) is False:
        return "its attention is not causal"
    if model.training and config.attention_dropout:
        return "it is in training mode, with dropout"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a global module hook is registered"
    try:
        if name := _rearranged(model):
            return f"{name} is not as its config describes it"
    except (AttributeError, KeyError, TypeError):
        return "its modules are not those that its config describes"
    dtype, device = model.model.norm.weight.dtype, model.model.norm.weight.device
    for name, module in model.named_modules():
        if reason := _changed(module, kind.__module__) or _stored_apart(module, dtype, device):
            return f"{name or 'the model'} {reason}"
    return None


def describe(model: Any) -> Llama:
    body, config = model.model, model.config
    # Mistral's config sets the window of every layer, and each of Qwen's layers has its own.
    window = config.sliding_window if type(model).__name__ == "MistralForCausalLM" else None
    return Llama(
        embedding=body.embed_tokens,
        blocks=tuple(_block(layer, window) for layer in body.layers[: config.num_hidden_layers]),
        norm=body.norm.weight,
        head=model.lm_head,
        rotary=body.rotary_emb,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=body.layers[0].self_attn.head_dim,
        epsilon=body.norm.variance_epsilon,
    )


def _block(layer: Any, window: int | None) -> Block:
    attention, mlp = layer.self_attn._modules, layer.mlp._modules
    return Block(
        attention_norm=layer.input_layernorm.weight,
        qkv=_products(attention["q_proj"], attention["k_proj"], attention["v_proj"]),
        head_norms=tuple(attention[name].weight for name in ("q_norm", "k_norm") if name in attention),
        window=vars(layer.self_attn).get("sliding_window", window),
        out=attention["o_proj"],
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=_products(mlp["gate_proj"], mlp["up_proj"]),
        down=mlp["down_proj"],
    )


def _products(*siblings: Any) -> tuple[Any, ...]:
    return (siblings[0].product.layer,) if isinstance(siblings[0], Slice) else siblings


def _rearranged(model: Any) -> str | None:
    """The first module that `describe` would misread."""
    body = model.model
    for index, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn._modules, layer.mlp._modules
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention[name] for name in ("q_norm", "k_norm") if name in attention]
        groups = ([attention[f"{name}_proj"] for name in "qkv"], [mlp["gate_proj"], mlp["up_proj"]])
        if not (
            layer.self_attn.scaling == layer.self_attn.head_dim**-0.5
            and all(norm.variance_epsilon == body.norm.variance_epsilon for norm in norms)
            and all(map(_are_siblings, groups))
            and all(isinstance(each, nn.Linear) for each in (attention["o_proj"], mlp["down_proj"]))
            and type(mlp["act_fn"]).__name__.startswith("SiLU")
        ):
            return f"model.layers.{index}"
    return None if isinstance(model.lm_head, nn.Linear) else "lm_head"


def _are_siblings(layers: Sequence[Any]) -> bool:
    if not isinstance(layers[0], Slice):
        return all(isinstance(layer, nn.Linear) for layer in layers)
    shared = layers[0].product
    return all(isinstance(each, Slice) and each.product is shared and each.index == i for i, each in enumerate(layers))


def _changed(module: nn.Module, home: str) -> str | None:
    kind = type(module)
    if is_converted(module):
        return "is converted for training"
    if kind not in KNOWN_MODULES and kind.__module__ != home and kind.__name__ != "SiLUActivation":
        return f"is a {kind.__module__}.{kind.__name__}"
    return alteration(module, backward=False)


def _stored_apart(module: nn.Module, dtype: torch.dtype, device: torch.device) -> str | None:
    for tensor in module._parameters.values():
        if tensor is None:
            continue
        if type(tensor) is not nn.Parameter:
            return f"holds a {type(tensor).__name__}"
        if tensor.device != device or (tensor.dtype != dtype and tensor.is_floating_point()):
            return f"holds {tensor.dtype} on {tensor.device}, and the last norm {dtype} on {device}"
    return None
