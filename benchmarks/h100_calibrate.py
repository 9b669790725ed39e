"""The time and memory to calibrate Llama-3.1-8B's architecture on 128 x 2048 tokens, with random weights.

Usage: python benchmarks/h100_calibrate.py SCHEME BLOCKS [HOME | best]
It calibrates one block, and then BLOCKS of the 32, and extends the line through both. The head stays in float. HOME is
where the model lives: `cuda`, or `cpu`, from where each block visits the GPU. `best` is that effort, on the GPU.
"""

import copy
import sys
import time

import torch
from h100_tune import CONFIG, CUDA
from transformers import LlamaForCausalLM

import thinbit

SEQUENCES, LENGTH = 128, 2048


def measure(scheme: str, blocks: int, mode: str, sequences: int = SEQUENCES) -> torch.Tensor:
    """Minutes, and the peak GB outside backward passes and in them. The two grow at different rates."""
    config, best = copy.copy(CONFIG), mode == "best"
    config.num_hidden_layers = blocks
    with CUDA:
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).eval().to(CUDA if best else mode)
    rows = torch.randint(config.vocab_size, (sequences, LENGTH), device=model.device)
    batches = [{"input_ids": ids, "use_cache": False} for ids in rows.split(1 if best else 2)]
    peaks = {False: 0, True: 0}
    training = False

    def note_peak(*_: object) -> None:
        nonlocal training
        peaks[training] = max(peaks[training], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        training = torch.is_grad_enabled()

    torch.cuda.reset_peak_memory_stats()
    model.register_forward_pre_hook(note_peak)
    start = time.monotonic()
    effort = "best" if best else "normal"
    plan = thinbit.quantize(model, scheme, skip="lm_head", calibration=batches, effort=effort, device=CUDA)
    torch.cuda.synchronize()
    elapsed = time.monotonic() - start
    note_peak()
    forward, backward = (peak / 1e9 for peak in peaks.values())
    print(f"{blocks} blocks: {elapsed:.1f} s, {forward:.1f} GB, {backward:.1f} GB in backward passes.", *plan.notes)
    return torch.tensor([elapsed / 60, forward, backward])


def main(scheme: str, blocks: str, mode: str = "cuda") -> None:
    measure(scheme, 1, mode, 2)  # compiles the kernels
    one, several = measure(scheme, 1, mode), measure(scheme, int(blocks), mode)
    minutes, *peaks = one + (several - one) / (int(blocks) - 1) * (CONFIG.num_hidden_layers - 1)
    whole = f"{minutes:.1f} minutes and {max(peaks):.0f} GB for all blocks"
    print(f"{torch.cuda.get_device_name()}, {scheme}: {whole}, from {blocks}")


if __name__ == "__main__":
    main(*sys.argv[1:])
