"""The reader of Qwen3.5, dense and MoE, whose classes Qwen3.6 and 3.8 share."""

from typing import Any

from thinbit.models.decoder import Block, DeltaNet, Mixer, UnsupportedError
from thinbit.models.llama import pre_norm_block
from thinbit.models.parts import UNREADABLE, partial_rotary_size, read_attention, read_linear, read_norm


def read_qwen3_5_block(layer: Any) -> Block:
    mixer: Mixer
    if layer.block_type == "linear_attention":
        mixer = _read_delta_net(layer.linear_attn)
    else:
        attention = layer.self_attn
        mixer = read_attention(attention, norm_offset=1.0, gated=True, rotary_size=partial_rotary_size(attention))
    return pre_norm_block(layer, mixer, norm_offset=1.0)


def _read_delta_net(net: Any) -> DeltaNet:
    if not {net.activation, net.norm.activation} <= {"silu", "swish"} or net.conv1d.bias is not None:
        raise UnsupportedError(UNREADABLE)
    return DeltaNet(
        projections=tuple(map(read_linear, (net.in_proj_qkv, net.in_proj_z, net.in_proj_b, net.in_proj_a))),
        convolution=net.conv1d.weight,
        log_rate=net.A_log,
        rate_bias=net.dt_bias,
        norm=read_norm(net.norm),
        out=read_linear(net.out_proj),
        key_heads=net.num_k_heads,
        value_heads=net.num_v_heads,
        key_size=net.head_k_dim,
        value_size=net.head_v_dim,
    )
