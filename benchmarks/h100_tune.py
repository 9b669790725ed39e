"""`thinbit tune` on Llama-3.1-8B's architecture with random weights, then its linear layers beside cuBLAS bf16.

Usage: python benchmarks/h100_tune.py WORK_FOLDER   (needs 25 GB there, and keeps nothing in your own caches)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import thinbit
from thinbit.measure.timing import microseconds

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
CUDA = torch.device("cuda")


def float_model() -> nn.Module:
    with CUDA:
        return LlamaForCausalLM._from_config(CONFIG, dtype=torch.bfloat16).eval()


def write_model(folder: Path) -> None:
    float_model().save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def all_linears(model: nn.Module, rows: int) -> float:
    """Microseconds for every linear layer once, in the model's order, in one CUDA graph."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    inputs = {size: torch.randn(rows, size, dtype=torch.bfloat16, device=CUDA) for size in (4096, 14336)}
    calls = [partial(layer, inputs[layer.in_features]) for layer in layers]
    return microseconds([lambda: [call() for call in calls]], CUDA)


@torch.no_grad()
def main(work: Path) -> None:
    write_model(work / "float")
    caches = {"THINBIT_CACHE_DIR": str(work / "timings"), "TRITON_CACHE_DIR": str(work / "triton")}
    command = ["tune", str(work / "float"), "--out", str(work / "tuned"), "--budget", "inf", "--json"]
    start = time.monotonic()
    result = json.loads(subprocess.check_output([sys.executable, "-m", "thinbit", *command], env=os.environ | caches))
    print(
        f"{result['device']}: tuned in {time.monotonic() - start:.0f} s, from empty caches, loading and saving included"
    )
    print(f"decode: {result['float_speed']:.1f} tokens/s in bf16, {result['speed']:.1f} tuned")
    model, tuned = float_model(), thinbit.load(work / "tuned", device=CUDA)
    plan = thinbit.Plan.of(tuned)
    print("schemes:", {layer.scheme for layer in plan if layer.kernels}, *plan.notes)
    for rows in (1, 16):
        rounds = [(all_linears(model, rows), all_linears(tuned, rows)) for _ in range(5)]
        cublas, ours = (median(times) for times in zip(*rounds, strict=True))
        print(f"linear layers, {rows} rows: cuBLAS bf16 {cublas:.0f} us, tuned {ours:.0f} us, {cublas / ours:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        main(Path(folder))
