"""The time to calibrate Llama-3.1-8B's architecture on 128 x 2048 tokens, with random weights.

Usage: python benchmarks/h100_calibrate.py SCHEME BLOCKS [HOME]
It calibrates one block, and then BLOCKS of the 32, and extends the line through both. The head is left out. HOME is
where the model lives: `cuda`, or `cpu`, from where each block visits the GPU.
"""

import copy
import sys
import time

import torch
from h100_tune import CONFIG, CUDA
from transformers import LlamaForCausalLM

import thinbit

SEQUENCES, LENGTH, BATCH = 128, 2048, 2


def seconds(scheme: str, blocks: int, home: str, sequences: int = SEQUENCES) -> float:
    config = copy.copy(CONFIG)
    config.num_hidden_layers = blocks
    with CUDA:
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval().to(home)
    rows = torch.randint(config.vocab_size, (sequences, LENGTH), device=home)
    batches = [{"input_ids": ids, "use_cache": False} for ids in rows.split(BATCH)]
    torch.cuda.reset_peak_memory_stats()
    start = time.monotonic()
    plan = thinbit.quantize(model, scheme, skip="lm_head", calibration=batches, device=CUDA)
    torch.cuda.synchronize()
    elapsed = time.monotonic() - start
    print(f"{blocks} blocks: {elapsed:.1f} s, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB.", *plan.notes)
    return elapsed


def main(scheme: str, blocks: str, home: str = "cuda") -> None:
    seconds(scheme, 1, home, BATCH)  # compiles the kernels
    one, several = seconds(scheme, 1, home), seconds(scheme, int(blocks), home)
    whole = one + (several - one) / (int(blocks) - 1) * (CONFIG.num_hidden_layers - 1)
    print(f"{torch.cuda.get_device_name()}, {scheme}: {whole / 60:.1f} minutes for all blocks, from {blocks}")


if __name__ == "__main__":
    main(*sys.argv[1:])
