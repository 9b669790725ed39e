"""AutoRound's checkpoints. Integers are packed as GPTQ's or AWQ's, and block floats as compressed-tensors'."""

from collections.abc import Mapping
from typing import Any

import torch

from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.io.foreign import differences, gptq, packed
from thinbit.io.foreign.packed import FLOATS, Found, Layer, Shape, lacking
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

VERSIONS = {"auto_gptq": "gptq", "gptq": "gptq", "auto": "gptq", "auto_round": "gptq_v2", "gptqmodel": "gptq_v2"}
"""The GPTQ format that each `packing_format` ends with. Only the first version offsets its zero points."""
BLOCK_TYPES = ("mx_fp", "nv_fp")


def find(config: Mapping[str, Any], shards: Shards) -> Found:
    packing = str(config.get("packing_format") or config.get("backend") or "auto")
    kind, data_type = packing.removeprefix("auto_round:").partition(":")[0], str(config.get("data_type", "int"))
    settings = {name: config[name] for name in ("bits", "group_size") if name in config}
    settings["dynamic"] = config.get("extra_config")
    if data_type == "int" and kind in VERSIONS:
        weights = gptq.find_gptq(settings | {"format": VERSIONS[kind]}, shards).weights
    elif data_type == "int" and kind in ("awq", "auto_awq"):
        weights = gptq.find_awq(settings, shards).weights
    elif (
        data_type.startswith(BLOCK_TYPES) and config.get("bits") in (4, 8) and kind in ("llm_compressor", "auto_round")
    ):
        weights = packed.find(shards, ("weight", "weight_packed", "weight_scale", "weight_global_scale"), _read_blocks)
    else:
        lacking("AutoRound", f"packing_format = {packing!r} with data_type = {data_type!r}")
    bits = config.get("act_bits") or 16
    notes = [differences.IN_FLOAT.format(f"{bits}-bit")] if bits < 16 else []
    return Found(weights, notes + differences.cache_notes(config), has_static_scales=True)


def _read_blocks(layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    if layer.has("weight_global_scale"):
        divisor = layer.get("weight_global_scale", FLOATS, (1,), ())
        weight = packed.in_blocks("nvfp4", layer, shape, "weight_packed", 1 / divisor.to(torch.float32))
    elif layer.has("weight_packed"):
        weight = packed.in_blocks("mxfp4", layer, shape, "weight_packed")
    else:
        weight = packed.in_blocks("mxfp8", layer, shape, "weight")
    return Scheme(weight.spec), weight
