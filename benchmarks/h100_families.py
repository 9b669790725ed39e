"""Decoding and prefill of the built-in architectures, with random weights and a quantized head.

Usage: python benchmarks/h100_families.py NAME/SCHEME...   such as qwen3-30b-a3b/fp8
"""

import json
import sys
from statistics import median

import torch

import thinbit
from thinbit.bench import decode
from thinbit.measure.timing import seconds
from thinbit.recipes.workload import Workload

CUDA = torch.device("cuda", 0)
BYTES_PER_SECOND = {"H100": 3.08e12, "H200": 4.3e12}
"""What a kernel that only reads was measured to reach."""


def measure(model: torch.nn.Module) -> dict[str, object]:
    one, many = (decode.measure(model, Workload(batch=batch, new_tokens=128)) for batch in (1, 32))
    limit = next(rate for name, rate in BYTES_PER_SECOND.items() if name in torch.cuda.get_device_name())
    generator, prompt = thinbit.Generator(model), torch.randint(10000, (1, 2048))
    torch.cuda.reset_peak_memory_stats()
    prefills = [seconds(lambda: generator.generate(prompt, 1), CUDA) for _ in range(4)]
    cache = Workload(prompt_tokens=2048, new_tokens=1).kv_cache_bytes(model) or 0
    return {
        "loop": one.loop,
        "tokens/s": round(one.tokens_per_second, 1),
        "share of the limit": round(one.gigabytes_per_second * 1e9 / limit, 3),
        "tokens/s at batch 32": round(many.tokens_per_second),
        "ms for 2,048 tokens": round(median(prefills[1:]) * 1e3, 1),
        "GB beside the model and cache": round((torch.cuda.max_memory_allocated() - one.model_bytes - cache) / 1e9, 2),
        "notes": one.notes,
    }


if __name__ == "__main__":
    for case in sys.argv[1:]:
        name, scheme = case.rsplit("/", 1)
        print(case, json.dumps(measure(decode.random_model(name, scheme, torch.bfloat16, CUDA))), flush=True)
