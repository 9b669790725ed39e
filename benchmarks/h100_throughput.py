"""Output tokens/s for 512 requests of 100 to 2,000 tokens in and out, in thinbit's scheduler or in vLLM.

Usage: python benchmarks/h100_throughput.py thinbit|vllm NAME [--cache-gb GB] [--requests N] [--layers N]

Both engines get the same requests at once, and decode greedily to each one's length. Weights are random, and fp8 with
fp8 activations, except in the head. The KV cache is in bfloat16, and has GB, or else what each engine takes by default.
Compiling and capturing graphs come before the clock starts.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from h100_vllm import ENVIRONMENT, spread_routing

import thinbit
from thinbit.bench.decode import random_model
from thinbit.llm.kv_cache import cache_bytes
from thinbit.models.presets import find_config
from thinbit.models.reading import read_decoder

Requests = list[tuple[list[int], int]]
Engine = Callable[[Requests], dict[str, Any]]
"""Runs prompts to their counts of new tokens, and says how many it gave."""
SHORTEST, LONGEST = 100, 2000


def workload(count: int, seed: int = 0, most_new: int = LONGEST) -> Requests:
    draw = random.Random(seed)
    lengths = [(draw.randint(SHORTEST, LONGEST), draw.randint(SHORTEST, LONGEST)) for _ in range(count)]
    return [(draw.choices(range(100_000), k=prompt), min(new, most_new)) for prompt, new in lengths]


def config_of(name: str, layers: int | None) -> Any:
    config = find_config(name)
    if layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    return config


def start_thinbit(config: Any, cache_gb: float | None) -> Engine:
    model = random_model(config, "fp8+fp8", torch.bfloat16, torch.device("cuda", 0), skip=["lm_head"])
    generator, of_token = thinbit.Generator(model), cache_bytes(read_decoder(model), 1, 1, fp8=False)
    scheduler = generator.scheduler(cache_tokens=int(cache_gb * 2**30) // of_token if cache_gb else None)
    scheduler.warm_up()

    def run(requests: Requests) -> dict[str, Any]:
        for prompt, count in requests:
            scheduler.add(generator.request(prompt, count, stop_tokens=()))
        tokens = steps = 0
        while scheduler.busy:
            tokens, steps = tokens + sum(len(output.tokens) for output in scheduler.step()), steps + 1
        return {"tokens": tokens, "steps": steps, "cache tokens": scheduler.cache_tokens}

    return run


def start_vllm(config: Any, cache_gb: float | None) -> Engine:
    os.environ.update(ENVIRONMENT)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import LLM, SamplingParams

    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    options: dict[str, Any] = {"quantization": "fp8", "dtype": "bfloat16", "max_model_len": 4096}
    if cache_gb:
        options |= {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": int(cache_gb * 2**30)}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)
    llm.apply_model(spread_routing)

    def run(requests: Requests) -> dict[str, Any]:
        settings = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for _, n in requests]
        results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], settings, use_tqdm=False)
        return {"tokens": sum(len(result.outputs[0].token_ids) for result in results)}

    return run


def start(engine: str, name: str, layers: int | None, cache_gb: float | None) -> Engine:
    run = (start_thinbit if engine == "thinbit" else start_vllm)(config_of(name, layers), cache_gb)
    run(workload(32, seed=1, most_new=8))
    return run


def measure(run: Engine, count: int) -> dict[str, Any]:
    requests = workload(count)
    begin = time.perf_counter()
    results = run(requests)
    seconds = time.perf_counter() - begin
    assert results["tokens"] == sum(new for _, new in requests), results
    return {"output tokens/s": round(results["tokens"] / seconds), "seconds": round(seconds, 2), **results}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("engine", choices=["thinbit", "vllm"])
    parser.add_argument("name", help="a built-in architecture, such as llama-3.1-8b or qwen3-30b-a3b")
    parser.add_argument("--cache-gb", type=float)
    parser.add_argument("--requests", type=int, default=512)
    parser.add_argument("--layers", type=int, help="keeps only this many, for a quick run")
    given = parser.parse_args()
    figures = measure(start(given.engine, given.name, given.layers, given.cache_gb), given.requests)
    print(given.engine, given.name, json.dumps(figures), flush=True)
    os._exit(0)  # vLLM's threads would keep the process alive
