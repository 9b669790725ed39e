"""Fine-tunes a real model on real text, in bf16 and in FP8, and compares the loss on the text's last tenth.

Usage: python benchmarks/finetune_quality.py MODEL TEXT full|lora RECIPE...   needs a GPU

A converted model is evaluated as it trains, and again once the conversion is undone, as its checkpoint would run.
"""

import copy
import sys
from pathlib import Path
from statistics import mean

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import thinbit

SEEDS, STEPS, SEQUENCES, TOKENS = 3, 60, 8, 512
LEARNING_RATES = {"full": 1e-4, "lora": 1e-3}


def loss_of(model: torch.nn.Module, ids: Tensor) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids=ids, labels=ids, use_cache=False).loss


@torch.no_grad()
def held_out(model: torch.nn.Module, rows: Tensor) -> float:
    return mean(float(loss_of(model.eval(), batch)) for batch in rows[: len(rows) // 16 * 16].split(16))


def fine_tune(base: torch.nn.Module, rows: Tensor, mode: str, recipe: str, seed: int) -> tuple[float, float]:
    torch.manual_seed(seed)
    model, (train, test) = copy.deepcopy(base), rows.split(len(rows) * 9 // 10)
    if mode == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    thinbit.train.convert(model.train(), recipe)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATES[mode], fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for batch in (torch.randperm(STEPS * SEQUENCES) % len(train)).view(STEPS, SEQUENCES).cuda():
        loss_of(model, train[batch]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    as_trained = held_out(model, test)
    thinbit.train.convert(model, "bf16")
    return as_trained, held_out(model, test)


def main(name: str, text: str, mode: str, *recipes: str) -> None:
    ids = AutoTokenizer.from_pretrained(name)(Path(text).read_text(), return_tensors="pt").input_ids[0]
    rows = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS).cuda()
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).cuda()
    print(f"before: {held_out(base, rows[len(rows) * 9 // 10 :]):.4f}", flush=True)
    for recipe in recipes:
        for seed in range(SEEDS):
            as_trained, undone = fine_tune(base, rows, mode, recipe, seed)
            print(f"{mode} {recipe}, seed {seed}: {as_trained:.4f}, undone {undone:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
