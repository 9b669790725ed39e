"""What the GPU tests of the denoising kernels share."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from thinbit.kernels.elementwise import diffusion as sources

CUDA = torch.device("cuda", 0)
MARKS = [
    pytest.mark.skipif(
        not torch.cuda.is_available() or sources.refusal(CUDA, torch.bfloat16) is not None, reason="needs an H100"
    ),
    pytest.mark.filterwarnings("error:thinbit"),
]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=CUDA).to(dtype)


def in_float64(q, k, v, heads, bias=None):
    by_head = (x.double().unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if bias is None else bias.double()[:, None, None]
    return scaled_dot_product_attention(*by_head, mask).transpose(1, 2).flatten(2)
