"""Causal language models that are known only by their config: built in, or from a config.json."""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import CONFIG_NAME

from thinbit.errors import ThinbitError, suggestion
from thinbit.files import as_path, read_json
from thinbit.models.causal import is_causal
from thinbit.models.families import VISION_LANGUAGE

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def _sizes(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "max_position_embeddings": 32768,
        **dict(zip(_SIZES, sizes, strict=True)),
        **others,
    }


BUILT_IN: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        **_LLAMA,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "llama-2-7b": {
        **_LLAMA,
        "intermediate_size": 11008,
        "num_key_value_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
    "llama-500m": {
        "model_type": "llama",
        "hidden_size": 1280,
        "intermediate_size": 3584,
        "num_hidden_layers": 26,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "vocab_size": 32000,
        "tie_word_embeddings": True,
    },
    "llama-3.2-1b": _sizes("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),
    "qwen3-0.6b": _sizes("qwen3", 1024, 3072, 28, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "qwen3-1.7b": _sizes("qwen3", 2048, 6144, 28, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "qwen2.5-7b": _sizes("qwen2", 3584, 18944, 28, 28, 4, 152064),
    "phi-4": _sizes("phi3", 5120, 17920, 40, 40, 10, 100352),
    "qwen3-30b-a3b": _sizes("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, norm_topk_prob=True),
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},  # transformers' defaults
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "gemma-3-12b": _sizes("gemma3_text", 3840, 15360, 48, 16, 8, 262208, sliding_window=1024),
    "gemma-4-31b": _sizes("gemma4_text", 5376, 21504, 60, 32, 16, 262144, num_global_key_value_heads=4, **_GEMMA4),
    "gemma-4-26b-a4b": _sizes("gemma4_text", 2816, 2112, 30, 16, 8, 262144, num_global_key_value_heads=2, **_GEMMA4)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
WEIGHT_FILES = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "*.pt", "*.pth", "*.gguf")
MAX_MODULES = 4096
DEPTHS = ("num_hidden_layers", "n_layer")
MODULE_COUNT = re.compile(r"(n|num|decoder)_(\w+_)?(layers?|experts|blocks)")


def find_config(name: str) -> Any:
    """The config of a built-in architecture, a file, or a folder without weights. None for any other name."""
    path = as_path(name) if name else None
    if path is not None and (path / CONFIG_NAME).is_file():
        return None if any(any(path.glob(pattern)) for pattern in WEIGHT_FILES) else _read(path / CONFIG_NAME)
    if name.lower() in BUILT_IN:
        return config_from(BUILT_IN[name.lower()])
    if path is not None and not path.is_dir() and (path.exists() or path.suffix.lower() == ".json"):
        return _read(path)
    return None


def instantiate(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """With transformers' own random initial weights, made on `device`. They are the same at every call."""
    gpus = [torch.empty(0, device=device).device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), torch.device(device):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def config_from(content: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[content["model_type"]].from_dict(copy.deepcopy(content))


def _read(path: Path) -> Any:
    content = read_json(path)
    advice = "Give the config.json of a causal language model."
    kind = content.get("model_type") if isinstance(content, dict) else None
    if not isinstance(kind, str):
        raise ThinbitError(f"{path}: has no 'model_type'. {advice}")
    if kind not in transformers.CONFIG_MAPPING:
        hint = suggestion(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        raise ThinbitError(f"{path}: transformers does not know the model_type '{kind}'.{hint} {advice}")
    _check_counts(path, content)
    try:
        config = config_from(content)
        known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        if kind in VISION_LANGUAGE and known not in (config.architectures or [known]):
            tied, config = config.tie_word_embeddings, config.get_text_config()
            config.architectures, config.tie_word_embeddings = None, tied
            known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        causal = known and not config.is_encoder_decoder and known in (config.architectures or [known])
        with warnings.catch_warnings(action="ignore"):  # torch warns of empty tensors, which are refused below
            model = instantiate(config, torch.float32, torch.device("meta")) if causal else None
    except Exception as error:
        reason = " ".join(str(error).split())  # transformers gives the cause on a later line
        raise ThinbitError(f"{path}: describes no model that can be built ({reason[:300]}). Correct it.") from error
    if model is None or not is_causal(model):
        raise ThinbitError(f"{path}: is not the config of a causal language model. Give one that is.")
    for name, parameter in model.named_parameters():
        if not parameter.numel():
            raise ThinbitError(f"{path}: makes {name} empty. Give sizes above 0.")
    return config


def _check_counts(path: Path, content: dict[str, Any]) -> None:
    """Even without weights, a billion layers would take all the memory there is."""
    for key, value in content.items():
        if isinstance(value, dict):
            _check_counts(path, value)
        elif isinstance(value, int) and (
            (MODULE_COUNT.fullmatch(key) and value > MAX_MODULES) or (key in DEPTHS and value < 1)
        ):
            raise ThinbitError(f"{path}: its {key} is {value}. Give a number from 1 to {MAX_MODULES}.")
