"""vLLM on a built-in architecture with random weights, in the cases of h100_families.py. It keeps its defaults.

Usage: python benchmarks/h100_vllm.py NAME/QUANTIZATION [GB]   written for vLLM 0.26

QUANTIZATION is fp8, int4, mxfp4 or none. The KV cache gets GB, or 4, which must hold 32 sequences of 160 tokens.
Several may start side by side: they compile at once, and take turns to measure.
"""

import fcntl
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from thinbit.models.presets import find_config

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
PROJECTIONS = [
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down", "out")),
    "in_proj_qkv",
    "in_proj_z",
]
"""Without a list or a checkpoint that names them, vLLM leaves every linear layer of a GPTQ model in float."""
STORED = {
    "mxfp4": {"quant_method": "mxfp4"},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    | {"modules_in_block_to_quantize": PROJECTIONS},
}
WRAPPERS = {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe"}
"""vLLM takes these text models only inside their vision-language models."""


def with_global_heads(layer: Any, config: Any) -> Any:
    """vLLM reads the heads of Gemma 4's global layers from the fields that older versions of transformers had."""
    config.per_layer_config = None
    config.global_head_dim, config.num_global_key_value_heads = layer.head_dim, layer.num_key_value_heads
    return config


def start(name: str, quantization: str, folder: str, cache_gb: int) -> Any:
    from vllm import LLM

    config = find_config(name)
    options: dict[str, Any] = {"quantization": "fp8"} if quantization == "fp8" else {}
    if prefix := WRAPPERS.get(config.model_type):
        config = getattr(transformers, f"{prefix}Config")(text_config=config.to_dict())
        config.architectures = [f"{prefix}ForConditionalGeneration"]
        options |= {"language_model_only": True, "gdn_prefill_backend": "triton"}
    else:
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if config.model_type == "gemma4_text":
        options["hf_overrides"] = partial(with_global_heads, config.per_layer_config[-1])
        options["attention_backend"] = "TRITON_ATTN"  # its first choice, FlashAttention 4, needs the CUTLASS DSL
    if quantization in STORED:
        config.quantization_config = STORED[quantization]
    config.save_pretrained(folder)
    sizes = {"max_model_len": 2304, "max_num_seqs": 32, "max_num_batched_tokens": 2048}
    memory = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": cache_gb << 30, "enable_prefix_caching": False}
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [1, 32]}}
    return LLM(
        folder, load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16", **sizes | memory | graphs | options
    )


@torch.inference_mode()
def spread_routing(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that a router's softmax ties, and all tokens go to the same experts."""
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.fill_(1)
        elif name.endswith(
            ("gate.weight", "router.weight", "embed_tokens.weight", "embedding.weight", "lm_head.weight")
        ):
            parameter.copy_(torch.randn(parameter.shape, dtype=torch.bfloat16, device=parameter.device).mul_(0.02))


def seconds(llm: Any, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(10000, (batch, prompt_tokens)).tolist()]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    begin = time.perf_counter()
    llm.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - begin


def main(case: str, folder: str, cache_gb: int = 4) -> None:
    cases = ((1, 32, 128), (32, 32, 128), (1, 2048, 1))
    with (Path(tempfile.gettempdir()) / "thinbit-vllm.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        llm = start(*case.rsplit("/", 1), folder, cache_gb)
        llm.apply_model(spread_routing)
        (weights,) = llm.apply_model(lambda model: sum(each.nbytes for each in model.parameters()))
        for batch, prompt_tokens, new_tokens in cases:
            seconds(llm, batch, prompt_tokens, min(new_tokens, 8))
        fcntl.flock(lock, fcntl.LOCK_EX)
        one, many, prefill = (min(seconds(llm, *sizes) for _ in range(2)) for sizes in cases)
        results = {"tokens/s": 128 / one, "tokens/s at batch 32": 32 * 128 / many, "ms for 2,048 tokens": prefill * 1e3}
        results["GB of weights"] = weights / 1e9
        print("vLLM", case, json.dumps({name: round(value, 1) for name, value in results.items()}), flush=True)
        fcntl.flock(lock, fcntl.LOCK_UN)  # forked compile workers would keep it


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as config_folder:
        main(sys.argv[1], config_folder, *map(int, sys.argv[2:]))
    os._exit(0)  # vLLM's threads would keep the process alive
