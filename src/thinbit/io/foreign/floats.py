"""The two formats of transformers itself: FP8 in blocks, as DeepSeek's and Qwen's, and gpt-oss's MXFP4 experts."""

from collections.abc import Mapping
from typing import Any

import torch

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.scales import E8M0_NAN
from thinbit.formats.schemes import BLOCK, Scheme, parse
from thinbit.formats.stacked import weight_of
from thinbit.io.foreign import packed
from thinbit.io.foreign.packed import FLOATS, Layer, Packed, Shape, setting
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

BLOCKS, MXFP4 = parse("fp8:block+fp8:block"), parse("mxfp4")


def find_fp8(config: Mapping[str, Any], shards: Shards) -> dict[str, Packed]:
    setting(config, "FP8", "activation_scheme", "dynamic")
    setting(config, "FP8", "fmt", "e4m3")
    setting(config, "FP8", "scale_fmt", "float")
    setting(config, "FP8", "expert_dtype", "fp8")
    if config.get("weight_block_size") != [BLOCK, BLOCK]:
        packed.lacking("FP8", f"weight_block_size = {config.get('weight_block_size')!r}")
    return packed.find(shards, ("weight", "weight_scale_inv"), _read_fp8)


def find_mxfp4(config: Mapping[str, Any], shards: Shards) -> dict[str, Packed]:
    names = {key.rpartition("_")[0]: None for key in shards if key.endswith(("_proj_blocks", "_proj_scales"))}
    return {n: Packed(Layer(shards, f"{n}_"), [f"{n}_blocks", f"{n}_scales"], _read_mxfp4) for n in names}


def _read_fp8(layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    """Despite its name, the scale multiplies."""
    codes = layer.get("weight", (torch.float8_e4m3fn,), shape)
    scale = layer.get("weight_scale_inv", FLOATS, tuple(cdiv(size, BLOCK) for size in shape))
    return BLOCKS, packed.eight_bit(layer.name, "fp8", "block", codes, scale)


def _read_mxfp4(layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    groups = (*shape[:-1], cdiv(shape[-1], 32))
    scales = layer.get("scales", (torch.uint8,), groups)
    if (scales == E8M0_NAN).any():
        raise ThinbitError(f"{layer.name}: its scales hold NaN. Repair the checkpoint.")
    codes = layer.get("blocks", (torch.uint8,), (*groups, 16)).flatten(-2)
    return MXFP4, weight_of(MXFP4.weights, shape, {"codes": codes, "scales": scales})
