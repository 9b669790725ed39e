"""The readers of Gemma 2, 3 and 4. Each part of a block lies between two norms."""

from dataclasses import replace
from typing import Any

from thinbit.models.decoder import (
    FFN,
    Attention,
    Block,
    Decoder,
    DenseAndExperts,
    PerLayerEmbedding,
    PerLayerInput,
    RMSNorm,
)
from thinbit.models.parts import read_activation, read_attention, read_dense, read_experts, read_linear, read_norm


def read_gemma2_block(layer: Any) -> Block:
    attention = layer.self_attn
    mixer = read_attention(attention, soft_cap=attention.attn_logit_softcapping)
    return _sandwich_block(layer, mixer, read_dense(layer.mlp), norm_offset=1.0)


def read_gemma3_block(layer: Any) -> Block:
    """transformers does not apply its `attn_logit_softcapping`."""
    attention = layer.self_attn
    mixer = read_attention(attention, norm_offset=1.0, rope_type=attention.layer_type)
    return _sandwich_block(layer, mixer, read_dense(layer.mlp), norm_offset=1.0)


def read_gemma4_block(layer: Any) -> Block:
    attention, source = layer.self_attn, None
    if attention.is_kv_shared_layer:  # it takes those of the last layer of its type that has its own
        config = attention.config
        with_own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        source = max(index for index, kind in enumerate(with_own) if kind == attention.layer_type)
    mixer = read_attention(
        attention,
        rope_type=attention.layer_type,
        normed_values=True,
        keys_are_values=attention.use_alternative_attention,
        kv_source=source,
    )
    ffn = _read_dense_and_experts(layer) if getattr(layer, "enable_moe_block", False) else read_dense(layer.mlp)
    fields = {"scale": layer.layer_scalar}
    if getattr(layer, "hidden_size_per_layer_input", 0):
        gate, out = read_linear(layer.per_layer_input_gate), read_linear(layer.per_layer_projection)
        fields["per_layer_input"] = PerLayerInput(gate=gate, out=out, activation=read_activation(layer.act_fn))
        fields["per_layer_post_norm"] = read_norm(layer.post_per_layer_input_norm)
    return _sandwich_block(layer, mixer, ffn, norm_offset=0.0, **fields)


def finish_gemma(decoder: Decoder, model: Any, body: Any) -> Decoder:
    if type(model).__name__ != "Gemma3ForConditionalGeneration":  # which does not apply the cap
        decoder = replace(decoder, logit_cap=body.config.final_logit_softcapping)
    if getattr(body, "hidden_size_per_layer_input", 0):
        embedding = PerLayerEmbedding(
            table=body.embed_tokens_per_layer,
            projection=read_linear(body.per_layer_model_projection),
            norm=read_norm(body.per_layer_projection_norm),
        )
        decoder = replace(decoder, per_layer_embedding=embedding)
    return decoder


def _sandwich_block(layer: Any, mixer: Attention, ffn: FFN, *, norm_offset: float, **fields: Any) -> Block:
    return Block(
        mixer_norm=read_norm(layer.input_layernorm, norm_offset),
        mixer=mixer,
        mixer_post_norm=read_norm(layer.post_attention_layernorm, norm_offset),
        ffn_norm=read_norm(layer.pre_feedforward_layernorm, norm_offset),
        ffn=ffn,
        ffn_post_norm=read_norm(layer.post_feedforward_layernorm, norm_offset),
        **fields,
    )


def _read_dense_and_experts(layer: Any) -> DenseAndExperts:
    router = layer.router
    experts = read_experts(
        layer.experts,
        router=read_linear(router.proj),
        top_k=router.config.top_k_experts,
        logit_factor=router.scalar_root_size,
        expert_scales=router.per_expert_scale,
    )
    return DenseAndExperts(
        dense=read_dense(layer.mlp),
        dense_post_norm=read_norm(layer.post_feedforward_layernorm_1),
        router_norm=RMSNorm(weight=router.scale, epsilon=router.eps),
        experts_norm=read_norm(layer.pre_feedforward_layernorm_2),
        experts=experts,
        experts_post_norm=read_norm(layer.post_feedforward_layernorm_2),
    )
