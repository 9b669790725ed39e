"""Data for GPTQ, and the check of its kernels that the CPU, the interpreter and the GPU share."""

import torch

from thinbit.formats.elements import E2M1, E4M3, INT8, UINT4
from thinbit.kernels.quantize.gptq import in_torch, quantize_columns


def correlated(tokens, width, seed=0):
    """Like real activations: a few strong directions, the same for every seed, over weaker noise."""
    mixing = torch.randn(max(width // 8, 1), width, generator=torch.Generator().manual_seed(width))
    generator = torch.Generator().manual_seed(seed)
    strong = torch.randn(tokens, len(mixing), generator=generator) @ mixing / len(mixing) ** 0.5
    return strong + 0.2 * torch.randn(tokens, width, generator=generator)


def check_tile(device, *, in_c=False):
    """Every value is a small multiple of a power of two, so sums are exact in any order, and so must the errors be."""
    for element, count, rows, sparse in (
        (UINT4, 32, 70, False),
        (INT8, 5, 3, True),
        (E2M1, 32, 32, True),
        (E4M3, 9, 33, False),
    ):
        columns = torch.randint(-160, 160, (count, rows)) / 16
        lower = (torch.randint(-1, 2, (64, 64)) * (torch.rand(64, 64) < 0.1)).float()[7 : 7 + count, 7 : 7 + count]
        scale = 2.0 ** torch.randint(-4, 1, (count, rows))
        zero = torch.randint(0, 16, (count, rows)).float() if element.unsigned else None
        kept = torch.rand(count, rows) < 0.5 if sparse else None
        targets, expected, errors = columns + 0.25, torch.empty_like(columns), torch.empty_like(columns, device=device)
        in_torch(targets, lower, columns, expected, element, scale, zero, kept)
        there = [None if t is None else t.to(device) for t in (targets, lower, columns, scale, zero, kept)]
        if in_c:
            quantize_columns(*there[:3], errors, element, *there[3:])
        else:
            from thinbit.kernels.quantize.gptq_triton import launch

            launch(*there[:3], errors, *there[3:], element=element)
        assert torch.equal(errors.cpu(), expected), element
