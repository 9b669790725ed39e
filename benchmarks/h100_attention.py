"""Diffusion's attention: thinbit's kernels beside cuDNN's, quantization included.

Usage: python benchmarks/h100_attention.py
Prints JSON Lines of microseconds.
"""

import json
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.attention.diffusion import attend
from thinbit.kernels.attention.diffusion_fp8 import attend_fp8
from thinbit.measure.timing import in_turns

SHAPES = {
    "Wan 1.3B": (1, 12, 128, 32760, 32760),
    "FLUX.1": (1, 24, 128, 4608, 4608),
    "CogVideoX-2B": (1, 30, 64, 17776, 17776),
    "SD3.5 Large": (2, 38, 64, 4429, 4429),
    "PixArt-Sigma": (2, 16, 72, 4096, 4096),
    "FLUX.1 at 512 x 512": (1, 24, 128, 1536, 1536),
    "Wan's cross-attention": (1, 12, 128, 32760, 512),
}
"""Batch, heads, head size, queries, keys."""
DEVICE = torch.device("cuda", 0)


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*(x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v)))


def main() -> None:
    for name, (batch, heads, head, queries, keys) in SHAPES.items():
        qkv = [torch.randn(batch, tokens, heads * head, device=DEVICE).bfloat16() for tokens in (queries, keys, keys)]
        backends = {"cuDNN": cudnn, "16-bit": attend, "fp8": attend_fp8}
        times = in_turns({key: [partial(backend, *qkv, heads)] for key, backend in backends.items()}, DEVICE)
        result = {"case": name, "us": {key: round(time, 1) for key, time in times.items()}}
        rate = 4e-6 * batch * heads * head * queries * keys / times["fp8"]
        gain = times["cuDNN"] / times["fp8"]
        print(json.dumps(result | {"fp8_tflops": round(rate), "fp8_over_cudnn": round(gain, 2)}), flush=True)


if __name__ == "__main__":
    main()
