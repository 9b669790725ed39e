"""The reader of blocks that are laid out as Llama's. They may have biases, a sliding window and QK-norm."""

from typing import Any

from torch import nn

from thinbit.compat.modules import own_children
from thinbit.models.decoder import Attention, Block, DenseFFN, Layers, RMSNorm
from thinbit.nn.slices import Slice


def read_llama_block(layer: Any, *, window_in_config: bool = False) -> Block | None:
    """`window_in_config` is for a family whose config, and not each attention module, holds the sliding window."""
    attention = layer.self_attn
    parts: dict[str, Any] = {**own_children(attention), **own_children(layer.mlp)}
    qkv = _siblings(parts["q_proj"], parts["k_proj"], parts["v_proj"])
    gate_up = _siblings(parts["gate_proj"], parts["up_proj"])
    out, down = parts["o_proj"], parts["down_proj"]
    if not (qkv and gate_up and isinstance(out, nn.Linear) and isinstance(down, nn.Linear)):
        return None
    if type(parts["act_fn"]).__name__ not in ("SiLU", "SiLUActivation"):
        return None
    config = attention.config
    mixer = Attention(
        qkv=qkv,
        out=out,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        scale=attention.scaling,
        qk_norms=tuple(read_norm(parts[name]) for name in ("q_norm", "k_norm") if name in parts),
        window=config.sliding_window if window_in_config else getattr(attention, "sliding_window", None),
        module=attention,
    )
    return Block(
        mixer_norm=read_norm(layer.input_layernorm),
        mixer=mixer,
        ffn_norm=read_norm(layer.post_attention_layernorm),
        ffn=DenseFFN(gate_up=gate_up, down=down),
    )


def read_norm(norm: Any) -> RMSNorm:
    return RMSNorm(weight=norm.weight, epsilon=norm.variance_epsilon)


def _siblings(*layers: Any) -> Layers | None:
    """The layers themselves, or the one that `fuse` made of exactly these."""
    if all(isinstance(layer, nn.Linear) for layer in layers):
        return layers
    if not all(isinstance(layer, Slice) for layer in layers):
        return None
    shared = layers[0].gemm
    in_order = all(layer.gemm is shared and layer.index == index for index, layer in enumerate(layers))
    return (shared.layer,) if in_order else None
