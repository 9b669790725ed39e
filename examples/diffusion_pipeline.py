"""Draws an image with a denoising step in FP8. It needs the `diffusion` extra, and gains on an H100.

Usage: python examples/diffusion_pipeline.py [PIPELINE [SIZE]]
"""

import sys

import torch
from diffusers import DiffusionPipeline

import thinbit

name = sys.argv[1] if len(sys.argv) > 1 else "black-forest-labs/FLUX.1-dev"
size = int(sys.argv[2]) if len(sys.argv) > 2 else 1024
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipeline = DiffusionPipeline.from_pretrained(name, torch_dtype=dtype).to(device)

print(thinbit.diffusion.optimize(pipeline, "fp8+fp8"))
pipeline("a red fox in the snow", height=size, width=size, num_inference_steps=20).images[0].save("fox.png")
