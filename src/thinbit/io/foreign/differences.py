"""What a checkpoint says about activations that thinbit does in another way, and the notes that say so."""

import re
from collections.abc import Container, Mapping
from typing import Any

from thinbit.io.shards import Shards

STATIC = re.compile(r"(.*)\.(input|activation|output)_(scale|zero_point|global_scale)")
KV_CACHE = re.compile(r".*\.(k|v|q|kv|prob)_(scale|zero_point)")

DYNAMIC = "Its activations have static scales. thinbit finds a scale for each token instead."
IN_FLOAT = "Its {} activations stay in float in thinbit."
SYMMETRIC = "Its activations have zero points. thinbit quantizes them symmetrically."
POWERS_OF_TWO = "Its activations' scales are powers of two (ue8m0). thinbit does not round them."
FLOAT_CACHE = "It quantizes the KV cache, which stays in float in thinbit."


def drop_scales(shards: Shards, weights: Container[str], own: Container[str]) -> None:
    """Forgets the stored scales of the KV cache, and of the quantized `weights`' activations. `own` are the model's."""
    for key in [key for key in shards if key not in own]:
        static = STATIC.fullmatch(key)
        if (static and f"{static[1]}.weight" in weights) or KV_CACHE.fullmatch(key):
            del shards.entries[key]


def cache_notes(config: Mapping[str, Any]) -> list[str]:
    names = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype")
    return [FLOAT_CACHE] if any(config.get(name) for name in names) else []
