"""A whole training step of llama-500m at context 1024 on an H100: each recipe beside compiled bf16 and torchao.

Usage: python benchmarks/h100_train.py RESULTS.json MICRO_BATCH [CASE...]

All have float32 master weights, bf16 autocast and fused AdamW. Each case runs in a process of its own.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

import thinbit
from thinbit.measure.timing import seconds
from thinbit.models.presets import find_config

CASES = ("bf16", "torchao:tensorwise", "fp8", "fp8:row", "mxfp8", "mxfp6", "mxfp4")
CONTEXT, WARM_STEPS, STEPS = 1024, 3, 8
CUDA = torch.device("cuda", 0)


def compiled_loss(model: torch.nn.Module, case: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if case != "bf16":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(case.partition(":")[2])
        convert_to_float8_training(model.model, config=config, module_filter_fn=lambda m, _: min(m.weight.shape) > 256)
    for block in model.model.layers:
        block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    return lambda tokens: head_loss(model.model(tokens[:, :-1], use_cache=False).last_hidden_state, tokens[:, 1:])


def converted_loss(model: torch.nn.Module, case: str) -> Callable[[torch.Tensor], torch.Tensor]:
    thinbit.train.convert(model, case)
    return lambda ids: model(ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:], use_cache=False).loss


def kind_of(kernel: str) -> str:
    name = kernel.lower()
    in_torch = not name.startswith("triton") and any(word in name for word in ("flash", "sdpa", "fmha"))
    if in_torch or name in ("attend", "query_gradient", "key_gradient"):
        return "attention"
    return "GEMMs" if any(word in name for word in ("nvjet", "gemm", "cutlass")) else "other"


def measure(case: str, micro_batch: int) -> dict:
    with CUDA:
        model = AutoModelForCausalLM.from_config(find_config("llama-500m"), dtype=torch.float32).train()
        tokens = torch.randint(model.config.vocab_size, (micro_batch, CONTEXT + 1))
    loss_of = (compiled_loss if case == "bf16" or case.startswith("torchao") else converted_loss)(model, case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times = [seconds(step, CUDA) for _ in range(WARM_STEPS + STEPS)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(step, CUDA)
    kernels, kinds = Counter(), Counter()
    for event in profile.key_averages():
        kernels[event.key[:70]] += event.device_time_total / 1e3
        kinds[kind_of(event.key)] += event.device_time_total / 1e3
    return {
        "case": case,
        "tokens_per_second": micro_batch * CONTEXT / median(times[WARM_STEPS:]),
        "step_milliseconds": median(times[WARM_STEPS:]) * 1e3,
        "first_step_seconds": times[0],
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
        "milliseconds": dict(kinds),
        "kernel_milliseconds": dict(kernels.most_common(40)),
    }


def main(results: Path, micro_batch: str, cases: list[str]) -> None:
    rows = []
    for case in cases:
        child = subprocess.run([sys.executable, __file__, "--case", case, micro_batch], stdout=subprocess.PIPE)
        if child.returncode:
            print(f"{case:20}failed", flush=True)
            continue
        rows.append(row := json.loads(child.stdout.splitlines()[-1]))
        print(
            f"{case:20}{row['tokens_per_second']:9,.0f} tok/s, "
            f"{row['tokens_per_second'] / rows[0]['tokens_per_second']:.2f}x {rows[0]['case']}, "
            f"{row['step_milliseconds']:.0f} ms, {row['peak_gb']:.1f} GB, "
            f"first step {row['first_step_seconds']:.0f} s; kernels:",
            ", ".join(f"{kind} {time:.0f} ms" for kind, time in sorted(row["milliseconds"].items())),
            flush=True,
        )
        results.write_text(json.dumps({"micro_batch": int(micro_batch), "results": rows}, indent=1))


if __name__ == "__main__":
    if sys.argv[1] == "--case":
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
    else:
        main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or list(CASES))
