"""Llama-3.1-8B with random weights on an H100: its own `generate` after `thinbit.optimize`, beside `Generator`.

Usage: python benchmarks/h100_own_generate.py [SCHEME [PRESET]]

32 prompt and 128 new tokens, by the wall clock.
"""

import sys
from collections.abc import Callable
from statistics import median

import torch
import transformers

import thinbit
from thinbit.bench.decode import random_model
from thinbit.measure.timing import seconds

CUDA = torch.device("cuda", 0)
NEW_TOKENS = 128


class Never(transformers.StoppingCriteria):
    def __call__(self, ids: torch.Tensor, scores: object) -> torch.Tensor:
        return ids[:, -1] < 0


OPTIONS = {
    "greedy": {},
    "min_new_tokens": {"min_new_tokens": NEW_TOKENS, "eos_token_id": 2},
    "top-k and top-p": {"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    "repetition_penalty": {"repetition_penalty": 1.1},
    "stopping_criteria": {"stopping_criteria": transformers.StoppingCriteriaList([Never()])},
    "output_scores": {"return_dict_in_generate": True, "output_scores": True},
}


def prepare(scheme: str = "fp8+fp8", name: str = "llama-3.1-8b") -> dict[str, Callable[[], object]]:
    model = random_model(name, scheme, torch.bfloat16, CUDA)
    thinbit.optimize(model)
    ids, generator = torch.arange(100, 132, device=CUDA)[None], thinbit.Generator(model)
    plain = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    calls = {"Generator": lambda: generator.generate(ids, NEW_TOKENS, stop_tokens=())}
    for name, options in OPTIONS.items():
        calls[f"generate, {name}"] = lambda options=options: model.generate(ids, **plain | options)
    return calls


def compare(calls: dict[str, Callable[[], object]], rounds: int = 3) -> None:
    """Each case has a call to warm up, since the static loop and the scheduler free each other's KV cache."""
    baseline = None
    for name, call in calls.items():
        call()
        time = median(seconds(call, CUDA) for _ in range(rounds))
        baseline = baseline or time
        print(f"{name:32}{NEW_TOKENS / time:7.1f} tok/s, {baseline / time:.3f}x Generator", flush=True)


if __name__ == "__main__":
    compare(prepare(*sys.argv[1:]))
