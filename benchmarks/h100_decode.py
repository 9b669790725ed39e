"""Llama-3.1-8B with random weights on an H100: every scheme at batch 1, then long prompts, batches and sampling.

Usage: python benchmarks/h100_decode.py RESULTS.json [SCHEME...]

It keeps nothing in your own caches, so the first scheme's first token is that of a new process with no kernel
compiled. Speeds are wall clock around `generate`; "after the first token" leaves the prompt's time out.
"""

import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

import torch

import thinbit
from thinbit.bench.decode import Measurement, measure, random_model
from thinbit.measure.timing import seconds
from thinbit.recipes.workload import Workload

CUDA = torch.device("cuda", 0)
SCHEMES = (
    *("float8dq-row", "bf16", "fp8", "int4:g64", "int4:g128", "mxfp4", "nvfp4"),
    *("mxfp6", "int8", "mxfp8", "float8dq-tensor", "int8dq"),
)
WORKLOADS = {
    "short": (Workload(), SCHEMES),
    "long": (Workload(prompt_tokens=4096), SCHEMES),
    "long, fp8 cache": (Workload(prompt_tokens=4096, kv_cache="fp8"), ("int4:g64",)),
    "batch 16": (Workload(batch=16), ("bf16", "fp8", "int4:g64")),
    "prefill": (Workload(prompt_tokens=2048, new_tokens=1), ("bf16", "float8dq-row")),
}
SAMPLED = "int4:g64"


def after_first_token(result: Measurement, workload: Workload) -> float:
    steps = workload.batch * workload.new_tokens / result.tokens_per_second - result.first_token_seconds
    return workload.batch * (workload.new_tokens - 1) / steps


def sampled_speed(model: torch.nn.Module) -> float:
    generator, settings = thinbit.Generator(model), {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "stop_tokens": ()}
    times = [seconds(lambda: generator.generate(list(range(32)), 200, **settings), CUDA) for _ in range(4)]
    return 200 / median(times[1:])


def main(results: Path, schemes: list[str]) -> None:
    rows = []
    for scheme in schemes:
        model = random_model("llama-3.1-8b", scheme, torch.bfloat16, CUDA)
        for name, workload in ((name, each) for name, (each, wanted) in WORKLOADS.items() if scheme in wanted):
            result = measure(model, workload)
            spare = (result.peak_bytes - result.model_bytes - result.kv_cache_bytes) / 1e9
            print(
                f"{scheme:16}{name:16}{result.tokens_per_second:7.1f} tok/s, "
                f"{after_first_token(result, workload):7.1f} after the first token, which takes "
                f"{result.first_token_seconds * 1e3:5.1f} ms ({result.cold_first_token_seconds:.1f} s at first); "
                f"{result.gigabytes_per_second:4.0f} GB/s; {result.model_bytes / 1e9:5.2f} GB + cache + {spare:.2f}",
                *result.notes,
                flush=True,
            )
            rows.append({"scheme": scheme, "workload": name, **asdict(result)})
            results.write_text(json.dumps({"device": torch.cuda.get_device_name(), "results": rows}, indent=1))
        if scheme == SAMPLED:
            print(f"{scheme:16}{'top-k and top-p':16}{sampled_speed(model):7.1f} tok/s", flush=True)
        del model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"THINBIT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        main(Path(sys.argv[1]), sys.argv[2:] or list(SCHEMES))
