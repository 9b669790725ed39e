"""Encoders after `quantize` alone, over float32, on a CPU. The models take turns, on random inputs.

Usage: python benchmarks/cpu_encoders.py
"""

import copy
from functools import partial
from statistics import median

import torch
from transformers import AutoModel

import thinbit
from thinbit.measure.timing import seconds

SCHEMES, ROUNDS = ("int8", "int8+int8"), 9
INPUTS = {
    "sentence-transformers/all-MiniLM-L6-v2": [torch.randint(10000, (batch, 128)) for batch in (1, 8, 32)],
    "google/vit-base-patch16-224": [torch.randn(batch, 3, 224, 224) for batch in (1, 4)],
}

for name, inputs in INPUTS.items():
    models = [AutoModel.from_pretrained(name, dtype=torch.float32)]
    for scheme in SCHEMES:
        models.append(copy.deepcopy(models[0]))
        thinbit.quantize(models[-1], scheme)
    for x in inputs:
        with torch.inference_mode():
            rounds = [[seconds(partial(model, x), x.device) for model in models] for _ in range(ROUNDS + 1)][1:]
        gains = (f"{scheme} {median(r[0] / r[i] for r in rounds):.2f}x" for i, scheme in enumerate(SCHEMES, 1))
        print(name, tuple(x.shape), f"float32 {median(r[0] for r in rounds) * 1e3:.0f} ms", *gains, flush=True)
