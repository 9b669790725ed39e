"""What the GPU tests of the denoising kernels share."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.elementwise import diffusion as sources

CUDA = torch.device("cuda", 0)
NO_WARNINGS = pytest.mark.filterwarnings("error:thinbit")
MARKS = [pytest.mark.hopper, NO_WARNINGS]


def attention_here(choice):
    """thinbit's attention kernels need an H100. Other cards measure torch's."""
    return "auto" if choice != "torch" and sources.refusal(CUDA, torch.bfloat16) else choice


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=CUDA).to(dtype)


def in_float64(q, k, v, heads, bias=None):
    by_head = (x.double().unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if bias is None else bias.double()[:, None, None]
    return scaled_dot_product_attention(*by_head, mask).transpose(1, 2).flatten(2)
