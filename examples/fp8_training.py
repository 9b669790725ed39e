"""Trains a small Llama in FP8 on the bytes of this file. FP8 pays on an H100, from a few thousand tokens a step.

Usage: python examples/fp8_training.py [STEPS]
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import thinbit

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 8}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).to(device)
print(thinbit.train.convert(model, "fp8"))

ids = torch.tensor(list(Path(__file__).read_bytes()[:256]), device=device).view(2, 128)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step in range(steps):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
