"""The two formats of transformers itself: FP8, as DeepSeek's, Qwen's and Mistral's, and gpt-oss's MXFP4 experts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.scales import E8M0_NAN
from thinbit.formats.schemes import Scheme, parse
from thinbit.formats.stacked import weight_of
from thinbit.io.foreign import differences, packed
from thinbit.io.foreign.packed import Found, Layer, Packed, Shape, setting
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

MXFP4 = parse("mxfp4")
FP8_SCALES = ("weight_scale_inv", "weight_scale")
"""Despite its name, the first multiplies too."""


def find_fp8(config: Mapping[str, Any], shards: Shards) -> Found:
    static = setting(config, "FP8", "activation_scheme", "dynamic", "static") == "static"
    rounded = setting(config, "FP8", "scale_fmt", "float", "ue8m0") == "ue8m0"
    setting(config, "FP8", "fmt", "e4m3")
    setting(config, "FP8", "expert_dtype", "fp8")
    notes = [note for note, applies in ((differences.DYNAMIC, static), (differences.POWERS_OF_TWO, rounded)) if applies]
    weights = packed.find(shards, ("weight", *FP8_SCALES), partial(_read_fp8, config.get("weight_block_size")))
    return Found(weights, notes + differences.cache_notes(config), has_static_scales=True)


def find_mxfp4(config: Mapping[str, Any], shards: Shards) -> Found:
    names = {key.rpartition("_")[0]: None for key in shards if key.endswith(("_proj_blocks", "_proj_scales"))}
    return Found({n: Packed(Layer(shards, f"{n}_"), [f"{n}_blocks", f"{n}_scales"], _read_mxfp4) for n in names})


def _read_fp8(block: Sequence[int] | None, layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    weight = packed.fp8(layer, shape, next(filter(layer.has, FP8_SCALES)), block)
    return Scheme(weight.spec, weight.spec if block else parse("fp8").weights), weight


def _read_mxfp4(layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    groups = (*shape[:-1], cdiv(shape[-1], 32))
    scales = layer.get("scales", (torch.uint8,), groups)
    if (scales == E8M0_NAN).any():
        raise ThinbitError(f"{layer.name}: its scales hold NaN. Repair the checkpoint.")
    codes = layer.get("blocks", (torch.uint8,), (*groups, 16)).flatten(-2)
    return MXFP4, weight_of(MXFP4.weights, shape, {"codes": codes, "scales": scales})
