"""GPTQ and AWQ checkpoints. Both store a weight as [in, out], in int32 words, with float16 scales.

GPTQ  qweight [in * bits / 32, out]   words run along the input features
      qzeros  [groups, out * bits / 32]   its first version stores each word less a one in every field
AWQ   qweight [in, out / 8] and qzeros [groups, out / 8]   a word holds the outputs 0, 2, 4, 6, 1, 3, 5, 7
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, next_power_of_2
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.io.foreign import packed
from thinbit.io.foreign.packed import FLOATS, Found, Layer, Shape, fields, lacking, setting
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

WORDS = (torch.int32,)
ONES = {4: 0x11111111, 8: 0x01010101}


def find_gptq(config: Mapping[str, Any], shards: Shards) -> Found:
    versions = [setting(config, "GPTQ", name, None, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")]
    setting(config, "GPTQ", "is_marlin_format", False)
    setting(config, "GPTQ", "pack_dtype", "int32")
    setting(config, "GPTQ", "adapter", None, {})
    setting(config, "GPTQ", "bits", 4, 8)
    reader = partial(_read_gptq, config, "gptq_v2" not in versions)
    return Found(packed.find(shards, ("qweight", "qzeros", "scales", "g_idx"), reader))


def find_awq(config: Mapping[str, Any], shards: Shards) -> Found:
    setting(config, "AWQ", "bits", 4)
    for name in ("version", "format"):
        setting(config, "AWQ", name, "gemm", "GEMM")
    return Found(packed.find(shards, ("qweight", "qzeros", "scales"), partial(_read_awq, config)))


def _group_size(config: Mapping[str, Any], layer: Layer, columns: int) -> Any:
    """`dynamic` gives some layers other settings, or none. Writers match names differently, so shapes decide."""
    group, groups = config.get("group_size", 128), layer.entry("scales").shape[0]
    if not config.get("dynamic") or groups == (1 if group == -1 else cdiv(columns, group)):
        return group
    return columns // groups if columns % groups == 0 else next_power_of_2(cdiv(columns, groups))


def _read_gptq(config: Mapping[str, Any], first: bool, layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    bits = layer.entry("qweight").shape[0] * 32 // shape[1] if config.get("dynamic") else config.get("bits") or 4
    if bits not in ONES:
        lacking(layer.name, f"bits = {bits}")
    group = _group_size(config, layer, shape[1])
    (rows, columns), (cover, repeats) = shape, packed.cover_of(layer.name, group, shape[1])
    group = columns if group == -1 else group
    groups = cdiv(columns, group)
    codes = fields(layer.get("qweight", WORDS, (cdiv(columns * bits, 32), rows)).t(), bits, columns)
    codes = packed.sorted_columns(layer, codes, group)
    words = layer.get("qzeros", WORDS, (groups, cdiv(rows * bits, 32)))
    zero = fields(words + ONES[bits] * first, bits, rows).t()
    scale = layer.get("scales", FLOATS, (groups, rows)).t()
    if bits == 4:
        return _int4(layer, cover, repeats, codes, scale, zero)
    if (zero != 128).any():
        lacking(layer.name, "8-bit weights with zero points")
    if groups == 1:
        cover, repeats = "row", 1
    weight = packed.eight_bit(layer.name, "int8", cover, codes ^ 128, packed.repeated(scale, cover, repeats, columns))
    return Scheme(weight.spec), weight


def _read_awq(config: Mapping[str, Any], layer: Layer, _: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    group = _group_size(config, layer, shape[1])
    (rows, columns), (cover, repeats) = shape, packed.cover_of(layer.name, group, shape[1])
    groups = 1 if group == -1 else cdiv(columns, group)

    def by_output(name: str, count: int) -> Tensor:
        nibbles = fields(layer.get(name, WORDS, (count, cdiv(rows, 8))), 4, cdiv(rows, 8) * 8)
        return nibbles.view(count, -1, 2, 4).transpose(2, 3).flatten(1)[:, :rows].t()

    scale = layer.get("scales", FLOATS, (groups, rows)).t()
    return _int4(layer, cover, repeats, by_output("qweight", columns), scale, by_output("qzeros", groups))


def _int4(layer: Layer, cover: str, repeats: int, codes: Tensor, scale: Tensor, zero: Tensor) -> tuple[Scheme, Encoded]:
    scale, zero = (packed.repeated(each, cover, repeats, codes.shape[1]) for each in (scale, zero))
    weight = packed.int4(layer.name, cover, codes, scale, zero)
    return Scheme(weight.spec), weight
