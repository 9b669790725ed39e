"""The readers of families whose blocks are Llama's, but for a detail or a mixture of experts."""

from dataclasses import replace
from typing import Any

from thinbit.compat.modules import own_children
from thinbit.models.decoder import FFN, Block, Decoder, Mixer
from thinbit.models.parts import (
    partial_rotary_size,
    read_attention,
    read_dense,
    read_experts,
    read_linear,
    read_norm,
    read_router,
)


def pre_norm_block(layer: Any, mixer: Mixer, ffn: FFN | None = None, *, norm_offset: float = 0.0) -> Block:
    return Block(
        mixer_norm=read_norm(layer.input_layernorm, norm_offset),
        mixer=mixer,
        ffn_norm=read_norm(layer.post_attention_layernorm, norm_offset),
        ffn=ffn or read_ffn(layer.mlp),
    )


def read_ffn(mlp: Any) -> FFN:
    children: dict[str, Any] = own_children(mlp)
    if "experts" not in children:
        return read_dense(mlp)
    fields = read_router(children["gate"] if "gate" in children else children["router"])
    if "shared_expert" in children:
        fields |= {"shared": read_dense(mlp.shared_expert), "shared_gate": read_linear(mlp.shared_expert_gate)}
    return read_experts(mlp.experts, **fields)


def read_llama_block(layer: Any) -> Block:
    return pre_norm_block(layer, read_attention(layer.self_attn))


def read_mistral_block(layer: Any, **fields: Any) -> Block:
    """Its config, and not each attention module, holds the sliding window."""
    attention = layer.self_attn
    return pre_norm_block(layer, read_attention(attention, window=attention.config.sliding_window, **fields))


def read_ministral3_block(layer: Any) -> Block:
    rope = layer.self_attn.config.rope_parameters
    growth = (rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return read_mistral_block(layer, query_growth=growth)


def read_phi3_block(layer: Any) -> Block:
    return read_mistral_block(layer, rotary_size=partial_rotary_size(layer.self_attn))


def read_smollm3_block(layer: Any) -> Block:
    attention = layer.self_attn
    config = attention.config
    window = config.sliding_window if config.layer_types[attention.layer_idx] == "sliding_attention" else None
    rotary_size = attention.head_dim if attention.use_rope else 0
    return pre_norm_block(layer, read_attention(attention, window=window, rotary_size=rotary_size))


def read_granite_block(layer: Any) -> Block:
    ffn = read_ffn(layer.mlp if "mlp" in own_children(layer) else layer.block_sparse_moe)
    block = pre_norm_block(layer, read_attention(layer.self_attn), ffn)
    return replace(block, residual_factor=layer.residual_multiplier)


def finish_granite(decoder: Decoder, model: Any, body: Any) -> Decoder:
    return replace(decoder, embedding_factor=body.embedding_multiplier, logit_divisor=model.config.logits_scaling)


def read_olmo_block(layer: Any) -> Block:
    """Its norms come after each part."""
    attention = layer.self_attn
    return Block(
        mixer_norm=None,
        mixer=read_attention(attention, rope_type=getattr(attention, "attention_type", None)),
        mixer_post_norm=read_norm(layer.post_attention_layernorm),
        ffn_norm=None,
        ffn=read_dense(layer.mlp),
        ffn_post_norm=read_norm(layer.post_feedforward_layernorm),
    )
