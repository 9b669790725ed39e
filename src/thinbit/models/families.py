"""The decoder families that thinbit can describe. To add one, give it a line in `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from thinbit.models import gemma, llama
from thinbit.models.decoder import Block, Decoder
from thinbit.models.gpt_oss import read_gpt_oss_block
from thinbit.models.qwen3_5 import read_qwen3_5_block

COMMON_FIELDS = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    hidden_act max_position_embeddings rms_norm_eps rope_parameters attention_bias mlp_bias attention_dropout
    tie_word_embeddings initializer_range pretraining_tp use_cache pad_token_id bos_token_id eos_token_id
"""
WINDOWS = " sliding_window use_sliding_window max_window_layers layer_types"
EXPERTS = """
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size
    norm_topk_prob decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef
"""
GRANITE = " embedding_multiplier logits_scaling residual_multiplier attention_multiplier"
DELTA_NET = """
    layer_types linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads
"""
GEMMA = f"{WINDOWS} hidden_activation final_logit_softcapping use_bidirectional_attention"
GEMMA2 = f"{GEMMA} query_pre_attn_scalar attn_logit_softcapping"
GEMMA4 = f"""
    {GEMMA} {EXPERTS} vocab_size_per_layer_input hidden_size_per_layer_input attention_k_eq_v num_kv_shared_layers
    enable_moe_block use_double_wide_mlp top_k_experts
"""


@dataclass(frozen=True)
class Family:
    read_block: Callable[[Any], Block]
    fields: str = ""
    """The fields of its config that the reader accounts for, beside COMMON_FIELDS."""
    finish: Callable[[Decoder, Any, Any], Decoder] | None = None
    """Given the model and its text model, it adds what they do around the blocks."""
    trains: bool = False
    """Training's fused block and loss compute what it does."""


FAMILIES = {
    "llama": Family(llama.read_llama_block, trains=True),
    "mistral": Family(llama.read_mistral_block, WINDOWS, trains=True),
    "qwen2": Family(llama.read_llama_block, WINDOWS, trains=True),
    "qwen3": Family(llama.read_llama_block, WINDOWS, trains=True),
    "qwen3_moe": Family(llama.read_mistral_block, WINDOWS + EXPERTS),
    "qwen3_5": Family(read_qwen3_5_block, DELTA_NET),
    "qwen3_5_moe": Family(read_qwen3_5_block, DELTA_NET + EXPERTS),
    "mixtral": Family(llama.read_mistral_block, f"{WINDOWS} {EXPERTS} router_jitter_noise"),
    "ministral3": Family(llama.read_ministral3_block, WINDOWS),
    "phi3": Family(llama.read_phi3_block, f"{WINDOWS} resid_pdrop embd_pdrop original_max_position_embeddings"),
    "smollm3": Family(llama.read_smollm3_block, f"{WINDOWS} no_rope_layers no_rope_layer_interval"),
    "olmo2": Family(llama.read_olmo_block),
    "olmo3": Family(llama.read_olmo_block, WINDOWS),
    "granite": Family(llama.read_granite_block, GRANITE, llama.finish_granite),
    "granitemoe": Family(llama.read_granite_block, GRANITE + EXPERTS, llama.finish_granite),
    "gemma2": Family(gemma.read_gemma2_block, GEMMA2, gemma.finish_gemma, trains=True),
    "gemma3": Family(gemma.read_gemma3_block, GEMMA2, gemma.finish_gemma, trains=True),
    "gemma4": Family(gemma.read_gemma4_block, GEMMA4, gemma.finish_gemma),
    "gemma4_unified": Family(gemma.read_gemma4_block, GEMMA4, gemma.finish_gemma),
    "gpt_oss": Family(read_gpt_oss_block, f"{WINDOWS} {EXPERTS} swiglu_alpha swiglu_limit"),
}
"""By the name of its package in `transformers.models`."""
VISION_LANGUAGE = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "mistral3", "idefics3", "smolvlm")
"""The packages whose `...ForConditionalGeneration`, given only text, runs its text model and its head."""
MODEL_SUFFIX, BLOCK_SUFFIX, VISION_LANGUAGE_SUFFIX = "ForCausalLM", "DecoderLayer", "ForConditionalGeneration"


def package_of(kind: type, suffix: str) -> str:
    """Empty for a class that is not transformers' own, or whose name ends otherwise."""
    own = kind.__module__.startswith("transformers.models.") and kind.__name__.endswith(suffix)
    return kind.__module__.split(".")[2] if own else ""


def is_vision_language(kind: type) -> bool:
    return package_of(kind, VISION_LANGUAGE_SUFFIX) in VISION_LANGUAGE


def trains_fused(module: object, suffix: str) -> bool:
    family = FAMILIES.get(package_of(type(module), suffix))
    return family is not None and family.trains
