"""`autoquant` on an image classifier and an encoder-decoder: speed, and KL on inputs that it has not seen.

Usage: python benchmarks/cpu_autoquant.py TEXT FOLDER_OF_PHOTOS   (needs pillow)
"""

import copy
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import AutoModelForImageClassification, AutoModelForSeq2SeqLM, AutoTokenizer

import thinbit

Batch = dict[str, torch.Tensor]
VIT, T5 = "google/vit-base-patch16-224", "google-t5/t5-small"


def crops(files: list[Path], per_file: int) -> list[Batch]:
    random, images = np.random.default_rng(0), []
    for file in files * per_file:
        image = Image.open(file).convert("RGB")
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        images.append(np.array(image.crop((left, top, left + side, top + side)).resize((224, 224))))
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    return [{"pixel_values": batch} for batch in pixels.split(2)]


def translations(model: nn.Module, paragraphs: list[str]) -> list[Batch]:
    tokenizer, batches = AutoTokenizer.from_pretrained(T5), []
    for paragraph in paragraphs:
        text = f"translate English to German: {paragraph}"
        ids = tokenizer(text, max_length=48, truncation=True, return_tensors="pt").input_ids
        batches.append({"input_ids": ids, "decoder_input_ids": model.generate(ids, max_new_tokens=32)})
    return batches


def seconds(model: nn.Module, batches: list[Batch]) -> float:
    start = time.perf_counter()
    for batch in batches:
        model(**batch)
    return time.perf_counter() - start


def report(name: str, model: nn.Module, seen: list[Batch], unseen: list[Batch]) -> None:
    tuned, start = copy.deepcopy(model), time.monotonic()
    plan = thinbit.autoquant(tuned, seen, budget=0.02)
    elapsed, divergences = time.monotonic() - start, []
    with torch.inference_mode():
        for batch in unseen:
            p, q = (each(**batch).logits.log_softmax(-1) for each in (model, tuned))
            divergences.append((p.exp() * (p - q)).sum(-1).flatten())
        gain = median(seconds(model, unseen[:4]) / seconds(tuned, unseen[:4]) for _ in range(5))
    print(
        f"{name} on {plan.result.device}: {elapsed:.0f} s, "
        f"{sum(layer.scheme != 'float' for layer in plan)} of {len(plan)} layers quantized, {gain:.2f}x float32, "
        f"KL {plan.result.error:.4f} held out and {torch.cat(divergences).mean():.4f} unseen",
        *plan.notes,
        flush=True,
    )


if __name__ == "__main__":
    text, photos = map(Path, sys.argv[1:])
    lines = [line.strip() for line in text.read_text(encoding="utf-8").splitlines() if len(line) > 200]
    t5 = AutoModelForSeq2SeqLM.from_pretrained(T5)
    sample = translations(t5, lines[:: len(lines) // 48][:48])
    report(T5, t5, sample[::2], sample[1::2])
    files = sorted([*photos.glob("*.png"), *photos.glob("*.jpg")])
    report(VIT, AutoModelForImageClassification.from_pretrained(VIT), crops(files[::2], 2), crops(files[1::2], 4))
