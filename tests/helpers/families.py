"""Small random models of the Llama family, whose attention is sharp enough that a wrong position or mask shows."""

import torch
import transformers as hf

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": None}
SCALED = {"rope_theta": 1e4, "factor": 4.0}
STRETCHED = SCALED | {"original_max_position_embeddings": 1024}
FAMILIES = {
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


@torch.no_grad()
def build(family, **overrides):
    kind, settings = FAMILIES[family]
    model = kind(kind.config_class(**SIZES | settings | overrides)).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.3)
        else:
            parameter.normal_(0, (1.5 if "q_proj" in name or "k_proj" in name else 1) * parameter.shape[1] ** -0.5)
    return model


def random_prompts(*lengths):
    return [torch.randint(320, (length,)).tolist() for length in lengths]


@torch.no_grad()
def own_logits(model, ids, count):
    """transformers' logits after each of the last `count` tokens of one sequence."""
    return model(torch.tensor([ids], device=model.device)).logits[0, -count:].float()
