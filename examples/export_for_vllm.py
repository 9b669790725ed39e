"""Quantizes a language model while it loads, and writes a checkpoint for `vllm serve out/served`.

Usage: python examples/export_for_vllm.py [MODEL]
"""

import sys

from transformers import AutoModelForCausalLM

import thinbit

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
config = thinbit.ThinbitConfig("fp8+fp8", skip=["lm_head"])
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
thinbit.save(model, "out/served", format="compressed-tensors")
