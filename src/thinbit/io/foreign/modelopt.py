"""NVIDIA ModelOpt's checkpoints, in FP8, NVFP4, MXFP8, or a mix.

NVFP4 has two codes in each byte of `weight`, E4M3 group scales in `weight_scale`, and a tensor scale that multiplies
them in `weight_scale_2`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import BLOCK, Scheme, parse
from thinbit.io.foreign import differences, packed
from thinbit.io.foreign.packed import FLOATS, Found, Layer, Shape, lacking
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

METHOD = "modelopt"
FP4 = differences.IN_FLOAT.format("NVFP4")
ALGORITHMS = {
    "FP8": ("fp8", differences.DYNAMIC),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", None),
    "FP8_PB_WO": ("float", None),
    "MXFP8": ("mxfp8", None),
    "NVFP4": ("float", FP4),
    "W4A16_NVFP4": ("float", None),
}
"""For each `quant_algo`, the activations that it gets here, and a note if those are not its own."""


def find(config: Mapping[str, Any], shards: Shards) -> Found:
    config = config.get("quantization") or config
    algorithm = str(config.get("quant_algo")).upper()
    layers = {name: str(each["quant_algo"]).upper() for name, each in (config.get("quantized_layers") or {}).items()}
    used = dict.fromkeys(layers.values() if algorithm == "MIXED_PRECISION" else [algorithm])
    for unknown in sorted(used.keys() - ALGORITHMS.keys()):
        lacking("ModelOpt", f"quant_algo = {unknown!r}")
    notes = [note for name in used if (note := ALGORITHMS[name][1])]
    weights = packed.find(shards, ("weight", "weight_scale", "weight_scale_2"), partial(_read, algorithm, layers))
    return Found(weights, notes + differences.cache_notes(config), has_static_scales=True)


def _read(default: str, layers: Mapping[str, str], layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    """A mixed checkpoint may name a layer, or a module around it, such as all of a block's experts."""
    around = [name for name in layers if layer.prefix.startswith(f"{name}.")]
    algorithm = layers[max(around, key=len)] if around else default
    if algorithm not in ALGORITHMS:
        lacking(layer.name, "the format of this layer, which quantized_layers does not name")
    if algorithm.endswith("NVFP4"):
        scale = layer.get("weight_scale_2", FLOATS, (1,), ())
        weight = packed.in_blocks("nvfp4", layer, shape, "weight", scale)
    elif algorithm == "MXFP8":
        weight = packed.in_blocks("mxfp8", layer, shape, "weight")
    else:
        weight = packed.fp8(layer, shape, "weight_scale", (BLOCK, BLOCK) if algorithm == "FP8_PB_WO" else None)
    return Scheme(weight.spec, parse(ALGORITHMS[algorithm][0]).weights), weight
