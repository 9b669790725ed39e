"""The reader of gpt-oss."""

from typing import Any

from thinbit.kernels.elementwise.activation import Activation
from thinbit.models.decoder import Block
from thinbit.models.llama import pre_norm_block
from thinbit.models.parts import read_attention, read_experts, read_router


def read_gpt_oss_block(layer: Any) -> Block:
    attention, experts = layer.self_attn, layer.mlp.experts
    activation = Activation("clamped_swiglu", experts.alpha, experts.limit, interleaved=True)
    ffn = read_experts(experts, activation=activation, **read_router(layer.mlp.router))
    return pre_norm_block(layer, read_attention(attention, sinks=attention.sinks), ffn)
