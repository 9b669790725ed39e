"""The torch twin of diffusion_fp8.py, for any device. The kernels explain each step."""

import math

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv

KEYS = 128
"""In a tile, which has one scale for its keys and one for its values."""
SAMPLES = 64
MAX_BALANCE = 4
"""As a power of two."""
TOP_CODE = 126
MAX_SCORES = 1 << 24
"""How many are held at once."""


def attend_fp8(q: Tensor, k: Tensor, v: Tensor, heads: int, key_counts: Tensor | None = None) -> Tensor:
    """Tensors are [batch, tokens, heads x head size]. Each batch entry attends to its first `key_counts` keys."""
    counts = [k.shape[1]] * len(k) if key_counts is None else key_counts.tolist()
    wide = torch.promote_types(q.dtype, torch.float32)
    results = []
    for entry, count in enumerate(counts):
        parts = (q[entry], k[entry, :count], v[entry, :count])
        results.append(_attend(*(x.to(wide).unflatten(1, (heads, -1)).transpose(0, 1) for x in parts)))
    return torch.stack(results).transpose(1, 2).flatten(2).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[heads, tokens, head size]"""
    (heads, keys, head), tiles = k.shape, cdiv(k.shape[1], KEYS)
    k = k - _sample_mean(k)
    ratio = (_sample_mean(k.square()) + 1e-20) / (_sample_mean(q.square()) + 1e-20)
    balance = (ratio.log2() / 4).nan_to_num(-MAX_BALANCE).clamp(-MAX_BALANCE, MAX_BALANCE).exp2()
    places = torch.arange(tiles * KEYS, device=q.device).view(tiles, KEYS)
    k, v = (x[:, places.clamp(max=keys - 1)] for x in (k / balance, v))

    q = q * balance
    query_scales, key_scales, value_scales = _scale(q, (2,), 127), _scale(k, (2, 3), 127), _scale(v, (2, 3), 448)
    q, k = (q / query_scales).round() * query_scales, (k / key_scales).round() * key_scales
    v = (v / value_scales).to(torch.float8_e4m3fn).to(q.dtype) * value_scales

    results = []
    for some in q.split(max(1, MAX_SCORES // (heads * tiles * KEYS)), 1):
        scores = torch.einsum("hqc,htkc->hqtk", some * (math.log2(math.e) / math.sqrt(head)), k)
        tile_max = scores.amax(3, keepdim=True)
        codes = (TOP_CODE + 8 * (scores - tile_max)).nan_to_num().round().clamp(min=0).to(torch.uint8)
        weights = codes.view(torch.float8_e4m3fn).to(q.dtype) * (places < keys)
        weights = (weights * (tile_max - tile_max.amax(2, keepdim=True)).exp2()).flatten(2)
        results.append(weights @ v.flatten(1, 2) / weights.sum(2, keepdim=True))
    return torch.cat(results, 1)


def _sample_mean(x: Tensor) -> Tensor:
    tokens = (2 * torch.arange(SAMPLES, device=x.device) + 1) * x.shape[1] // (2 * SAMPLES)
    return x[:, tokens].mean(1, keepdim=True)


def _scale(x: Tensor, dims: tuple[int, ...], largest: int) -> Tensor:
    return (x.abs().amax(dims, keepdim=True) / largest).clamp(min=1e-15)
