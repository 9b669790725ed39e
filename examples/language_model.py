"""Tunes a language model for generation, saves it, and answers a question with it.

Usage: python examples/language_model.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinbit

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).to(device)

# The budget holds on text like this, so give a few thousand tokens of your own.
texts = [
    "Sunlight is scattered by the air, and blue light more than red.",
    "To make bread, mix flour, water, salt and yeast, and let the dough rise.",
    "The function returns the index of the first element that is not smaller.",
    "Trains to the coast leave every hour, and the last one goes at ten.",
]
batches = [dict(tokenizer(text, return_tensors="pt").to(device)) for text in texts]
one_token = batches[0]["input_ids"][:, :1]
print(thinbit.autoquant(model, batches, budget=0.02, workload=lambda model: model(one_token)))
thinbit.save(model, "out/tuned")

ids = tokenizer("The sky is blue because", return_tensors="pt").input_ids.to(device)
answer = thinbit.Generator(thinbit.load("out/tuned", device=device)).generate(ids, max_new_tokens=32)
print(tokenizer.decode(answer[0]))
