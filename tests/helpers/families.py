"""Small random models of every family, in which a wrong position, window, sink, route or state shows."""

import copy

import torch
import transformers as hf

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": None}
SIZES |= {"pad_token_id": None, "bos_token_id": None}
SCALED = {"rope_theta": 1e4, "factor": 4.0}
STRETCHED = SCALED | {"original_max_position_embeddings": 1024}
LLAMAS = {
    "llama2": (hf.LlamaForCausalLM, {"num_key_value_heads": 4, "rope_parameters": SCALED | {"rope_type": "linear"}}),
    "llama3": (
        hf.LlamaForCausalLM,
        {
            "head_dim": 128,
            "rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "biases": (
        hf.LlamaForCausalLM,
        {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 48,
            "rope_parameters": SCALED | {"rope_type": "dynamic"},
        },
    ),
    "smollm2": (
        hf.LlamaForCausalLM,
        {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
    "mistral": (
        hf.MistralForCausalLM,
        {"sliding_window": 7, "num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 16},
    ),
    "qwen2": (
        hf.Qwen2ForCausalLM,
        {
            "rope_parameters": STRETCHED | {"rope_type": "yarn"},
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
    ),
    "qwen3": (hf.Qwen3ForCausalLM, {"head_dim": 64}),
}
TRAINED = (*LLAMAS, "gemma2", "gemma3")
"""Those that training fuses too."""
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 80}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.25}
ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = ALTERNATING | {"head_dim": 256, "query_pre_attn_scalar": 200, "final_logit_softcapping": 3.0}
GEMMA4 = ALTERNATING | {"head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 320}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3.0, "partial_rotary_factor": 0.25},
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12}
GROWING = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 8,
}
FAMILIES = LLAMAS | {
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, EXPERTS | {"mlp_only_layers": [2]}),
    "qwen3_5": (hf.Qwen3_5ForCausalLM, DELTA_NET),
    "qwen3_5_moe": (
        hf.Qwen3_5MoeForCausalLM,
        DELTA_NET
        | EXPERTS
        | {"num_experts": 40, "shared_expert_intermediate_size": 64}
        | {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 64, "linear_conv_kernel_dim": 3},
    ),
    "mixtral": (hf.MixtralForCausalLM, LOCAL_EXPERTS | {"sliding_window": 11}),
    "granite": (hf.GraniteForCausalLM, GRANITE),
    "granite_moe": (hf.GraniteMoeForCausalLM, GRANITE | LOCAL_EXPERTS),
    "gemma2": (hf.Gemma2ForCausalLM, GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3": (hf.Gemma3ForCausalLM, GEMMA),
    "gemma4_small": (
        hf.Gemma4ForCausalLM,
        GEMMA4
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "global_head_dim": 64},
    ),
    "gemma4_moe": (
        hf.Gemma4ForCausalLM,
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 48},
    ),
    "gemma4_unified": (hf.Gemma4UnifiedForCausalLM, ALTERNATING | {"head_dim": 32, "global_head_dim": 128}),
    "gpt_oss": (hf.GptOssForCausalLM, ALTERNATING | LOCAL_EXPERTS | {"num_attention_heads": 16, "head_dim": 64}),
    "phi3": (
        hf.Phi3ForCausalLM,
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 2048, "sliding_window": 19},
    ),
    "ministral3": (hf.Ministral3ForCausalLM, {"rope_parameters": GROWING, "head_dim": 32}),
    "olmo2": (hf.Olmo2ForCausalLM, {}),
    "olmo3": (hf.Olmo3ForCausalLM, ALTERNATING),
    "smollm3": (hf.SmolLM3ForCausalLM, {"no_rope_layer_interval": 2}),
}


def config_of(family, **overrides):
    kind, settings = FAMILIES[family]
    settings = copy.deepcopy(SIZES | settings | overrides)
    if types := settings.get("layer_types"):
        settings["layer_types"] = (types * settings["num_hidden_layers"])[: settings["num_hidden_layers"]]
    return kind.config_class(**settings)


def build(family, **overrides):
    return randomized(FAMILIES[family][0](config_of(family, **overrides)))


@torch.no_grad()
def randomized(model):
    for name, module in model.named_modules():
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.uniform_(0.7, 1.2)
        for own, parameter in module.named_parameters(recurse=False):
            parameter.normal_(*_distribution(f"{name}.{own}", module, parameter))
    return model.eval()


def _distribution(name, module, parameter):
    family = type(module).__name__
    if "A_log" in name:  # states that last from a few tokens to a hundred
        return -2.5, 1.0
    if family.startswith("Qwen3_5") and "q_norm" in name:
        return 1.0, 0.3
    if "sinks" in name:
        return 3.0, 1.0
    if "experts" in name and "bias" in name:  # some reach gpt-oss's clamp
        return 0.0, 3.0 if "gate_up" in name else 0.3
    if family.startswith("Gemma4") and ("q_norm" in name or "k_norm" in name):  # its scores have no other scale
        return 1.3 * len(parameter) ** -0.25, 0.05
    if parameter.dim() == 1:
        adds_one = family.startswith(("Gemma2", "Gemma3", "Qwen3_5")) and "Gated" not in family
        return float(("norm" in name and not adds_one) or "scale" in name), 0.3
    inputs = parameter.shape[1 if family == "GptOssExperts" else -1]
    return 0.0, (1.5 if "q_proj" in name or "k_proj" in name else 1) * inputs**-0.5


def random_prompts(*lengths):
    return [torch.randint(320, (length,)).tolist() for length in lengths]


@torch.no_grad()
def own_logits(model, ids, count):
    """transformers' logits after each of the last `count` tokens of one sequence."""
    return model(torch.tensor([ids], device=model.device)).logits[0, -count:].float()


def with_lora(model, targets=r".*(q|v|o|up|down|out|in)_proj(_z)?", **settings):
    import peft

    config = peft.LoraConfig(r=6, lora_alpha=3, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def vision_language(family):
    """A model, and what its processor would give for a prompt with an image."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
    ids = torch.randint(300, (1, 20))
    ids[0, 3:7] = 310
    if family == "qwen3_5":
        rope = DELTA_NET["rope_parameters"] | {"mrope_section": [11, 11, 10]}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}
        text = config_of(family, rope_parameters=rope).to_dict()
        config = hf.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=310)
        inputs = {"pixel_values": torch.randn(16, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (ids == 310).long()
    elif family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        text = config_of(family).to_dict()
        config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=310)
        inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": (ids == 310).long()}
    elif family == "ministral3":
        vision |= {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        config = hf.Mistral3Config(text_config=config_of(family).to_dict(), vision_config=vision, image_token_index=310)
        inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}
    else:
        config, inputs = hf.Gemma4Config(text_config=config_of(family, pad_token_id=0).to_dict()), {}
    config.tie_word_embeddings = False
    model = randomized(hf.AutoModelForImageTextToText.from_config(config))
    model.generation_config.eos_token_id = None
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs}


SMALL = {name: SIZES[name] for name in SIZES if name != "num_key_value_heads"}
MAMBA = {"hidden_size": 64, "vocab_size": 320, "num_hidden_layers": 2, "eos_token_id": None, "state_size": 8}
WITHOUT_READER = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 320, "eos_token_id": None},
    "gpt_neox": SMALL,
    "cohere2": SIZES | ALTERNATING,
    "olmoe": SIZES | {"num_experts": 4, "num_experts_per_tok": 2},
    "mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "chunk_size": 8},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": SIZES | {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "granitemoehybrid": SIZES
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"num_local_experts": 0, "shared_intermediate_size": 64},
}


def without_reader(kind):
    config = hf.AutoConfig.for_model(kind, **copy.deepcopy(WITHOUT_READER[kind]), tie_word_embeddings=False)
    return randomized(hf.AutoModelForCausalLM.from_config(config))
