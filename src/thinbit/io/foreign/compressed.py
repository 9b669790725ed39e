"""The compressed-tensors format: its description of a scheme, and one layer's tensors, in both directions.

Integers are signed. Packed ones are stored plus half their range, from the lowest bits of int32 words up: codes along
the input features, and zero points along the outputs. nvfp4's scales are divided by `weight_global_scale`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats import scales as scale_formats
from thinbit.formats.cutting import densify
from thinbit.formats.encoded import Encoded, scales_by_row
from thinbit.formats.encoding import FLOAT_DTYPES, quantize, unfit
from thinbit.formats.packing import pack, pad_to, unpack
from thinbit.formats.schemes import BLOCK, FLOAT, Scheme, Spec, for_activations, parse
from thinbit.io.foreign import differences, packed
from thinbit.io.foreign.packed import FLOATS, SCALE_TYPES, Found, Layer, Shape, fields, lacking, setting
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

METHOD = "compressed-tensors"
TYPES = {
    **{"int8": ("int", 8), "int4": ("int", 4), "fp8": ("float", 8)},
    **{"mxfp8": ("float", 8), "mxfp6": ("float", 6), "mxfp4": ("float", 4), "nvfp4": ("float", 4)},
}
BLOCK_FORMATS = {
    "mxfp8": "mxfp8-quantized",
    "mxfp6": "mxfp6-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
SUFFIXES = (
    "weight",
    *(f"weight_{name}" for name in ("packed", "shape", "scale", "zero_point", "global_scale", "g_idx")),
)


def obstacle(scheme: Scheme, columns: int) -> str | None:
    """Why the format cannot hold a layer."""
    weights, activations = as_written(scheme).weights, for_activations(scheme.activations)
    if weights.format.name not in (*TYPES, "float") or (weights.is_float and scheme.dynamic):
        return f"it has no {weights.format.name} weights{' with quantized activations' if weights.is_float else ''}"
    if scheme.dynamic and activations.format.name not in TYPES.keys() - {"int4", "nvfp4"}:
        return f"it has no {activations.format.name} activations with scales that are found on each call"
    groups = [spec.group or 1 for spec in (weights, activations) if spec.cover[0] == "g"]
    if ragged := [group for group in groups if columns % group]:
        return f"groups of {ragged[0]} do not divide {columns} input features"
    return None


def as_written(scheme: Scheme) -> Scheme:
    """Without what only says how the values were chosen or summed. 2:4 weights are written with their zeros."""
    weights = replace(scheme.weights, rule=None, sparse=False)
    if weights.format.name == "int4":
        cover = {"tensor": "row", "block": f"g{BLOCK}"}.get(weights.cover, weights.cover)
        weights = replace(weights, cover=cover, format=parse("int4").weights.format)
    return Scheme(weights, replace(for_activations(scheme.activations), rule=None))


def group_of(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    """An entry of `config_groups`, for a scheme that is `as_written`."""
    return {
        "targets": targets,
        "format": _format_of(scheme),
        "weights": _arguments(scheme.weights, dynamic=False),
        "input_activations": _arguments(scheme.activations, dynamic=True) if scheme.dynamic else None,
        "output_activations": None,
    }


def tensors_of(scheme: Scheme, weight: Encoded, dtype: torch.dtype) -> dict[str, Tensor]:
    """`dtype` is the model's. Readers decode in the type of the scales."""
    weight, (rows, columns) = densify(weight), weight.shape
    weight = weight.take(slice(None)) if weight.spec.format.name == "int4" else weight
    name, codes, form = weight.spec.format.name, weight.parts["codes"], _format_of(scheme)
    if name in BLOCK_FORMATS:
        result = {"weight": codes.view(torch.float8_e4m3fn)} if name == "mxfp8" else {"weight_packed": codes}
        result["weight_scale"] = weight.parts["scales"].view(SCALE_TYPES[weight.spec.format.scale or ""])
        if name == "nvfp4":
            result["weight_global_scale"] = 1 / weight.parts["tensor_scale"].view(torch.float32)
        return result
    scale, zero = scale_formats.read(weight.parts, weight.spec)
    scale = scale.bfloat16() if weight.spec.format.scale == "bfloat16" and dtype == torch.bfloat16 else scale
    result = {"weight_scale": scale.flatten() if weight.spec.cover == "tensor" else scale}
    zero = zero.to(torch.uint8) if zero is not None and weight.spec.zero_point else None
    if form == "pack-quantized":
        result["weight_packed"] = _words(codes ^ 128 if name == "int8" else codes)
        result["weight_shape"] = torch.tensor([rows, columns], device="cpu")
        return result if zero is None else result | {"weight_zero_point": _words(pack(zero.t(), 4)).t()}
    if name == "int4":
        result["weight"] = unpack(codes, 4, columns).to(torch.int8) - 8
        return result if zero is None else result | {"weight_zero_point": zero.to(torch.int8) - 8}
    return result | {"weight": codes.view(torch.int8 if name == "int8" else torch.float8_e4m3fn)}


def find(config: Mapping[str, Any], shards: Shards) -> Found:
    """The status `frozen` says only that the scales are final. Each layer's tensors show whether it is compressed."""
    setting(config, METHOD, "quantization_status", "compressed", "frozen", "decompressed")
    for name in ("transform_config", "sparsity_config"):
        value = config.get(name)
        if value and not (name == "sparsity_config" and value.get("format") == "dense"):
            lacking(METHOD, f"its {name}")
    groups = list(config["config_groups"].values())
    notes = [note for group in groups for note in _activations(group)[1]]
    weights = packed.find(shards, SUFFIXES, partial(_read, groups))
    return Found(weights, notes + differences.cache_notes(config), has_static_scales=True)


def _format_of(scheme: Scheme) -> str:
    name = scheme.weights.format.name
    if name == "fp8":
        return "float-quantized" if scheme.dynamic else "naive-quantized"
    return BLOCK_FORMATS.get(name, "int-quantized" if scheme.activations.format.name == "int8" else "pack-quantized")


def _arguments(spec: Spec, *, dynamic: bool) -> dict[str, Any]:
    strategies = {"tensor": "tensor", "row": "token" if dynamic else "channel", "block": "block", "g16": "tensor_group"}
    (kind, bits), scale = TYPES[spec.format.name], SCALE_TYPES.get(spec.format.scale or "")
    return {
        **{"type": kind, "num_bits": bits, "symmetric": not spec.zero_point, "dynamic": dynamic},
        "strategy": strategies.get(spec.cover, "group"),
        "group_size": spec.group if spec.cover[0] == "g" else None,
        "block_structure": [BLOCK, BLOCK] if spec.cover == "block" else None,
        **({"scale_dtype": str(scale)} if scale else {}),
    }


def _words(packed_bytes: Tensor) -> Tensor:
    return pad_to(packed_bytes, 4).contiguous().flatten().view(torch.int32).view(len(packed_bytes), -1)


def _name_of(arguments: Mapping[str, Any], side: str) -> str:
    kind = (arguments.get("type", "int"), arguments.get("num_bits", 8))
    if kind[0] == "float" and (kind[1] != 8 or arguments.get("scale_dtype") == str(torch.uint8)):
        by_bits_and_group = {(8, 32): "mxfp8", (6, 32): "mxfp6", (4, 32): "mxfp4", (4, 16): "nvfp4"}
        name = by_bits_and_group.get((kind[1], arguments["group_size"]))
    else:
        name = next((name for name, known in TYPES.items() if known == kind), None)
    if name is None:
        lacking(METHOD, f"{kind[1]}-bit {kind[0]} {side} in groups of {arguments.get('group_size')}")
    if not arguments.get("symmetric", True) and (name, side) != ("int4", "weights"):
        lacking(METHOD, f"{name} {side} with zero points")
    return name


def _activations(group: Mapping[str, Any]) -> tuple[Spec, list[str]]:
    """The nearest that thinbit has, and notes on how they differ."""
    notes = [differences.IN_FLOAT.format("output")] if group.get("output_activations") else []
    if not (arguments := group.get("input_activations")):
        return FLOAT, notes
    name = _name_of({**arguments, "symmetric": True}, "activations")
    if name in ("int4", "nvfp4"):
        return FLOAT, [*notes, differences.IN_FLOAT.format(name.upper())]
    if not arguments.get("symmetric", True):
        notes.append(differences.SYMMETRIC)
    if not arguments.get("dynamic"):
        return parse(name).weights, [*notes, differences.DYNAMIC]
    cover = {"token": "row", "tensor": "tensor"}.get(arguments["strategy"], f"g{arguments.get('group_size')}")
    if cover not in parse(name).weights.format.covers:
        lacking(METHOD, f"{name} activations with the strategy {arguments['strategy']!r} and this group size")
    return parse(f"{name}:{cover}").weights, notes


def _group_for(groups: list[dict[str, Any]], layer: Layer, site: Site) -> dict[str, Any]:
    """A name counts before a pattern, and that before a class."""
    kind = "Embedding" if isinstance(site.owner, nn.Embedding) else "Linear"
    tests = (
        lambda target: target in (layer.name, site.name),
        lambda target: target.startswith("re:") and any(re.match(target[3:], n) for n in (layer.name, site.name)),
        lambda target: target == kind,
    )
    for test in tests:
        for group in groups:
            if group.get("weights") and any(map(test, group["targets"])):
                return group
    raise ThinbitError(f"{layer.name}: has scales, but no entry of config_groups targets it. Check the config.")


def _read(groups: list[dict[str, Any]], layer: Layer, site: Site, shape: Shape) -> tuple[Scheme, Encoded]:
    group = _group_for(groups, layer, site)
    name = _name_of(group["weights"], "weights")
    if layer.has("weight_shape") and layer.get("weight_shape", (torch.int64, torch.int32), (2,)).tolist() != [*shape]:
        raise ThinbitError(f"{layer.prefix}weight_shape: is not the config's {shape}. Check that they belong together.")
    read = partial(_read_blocks, name) if name in BLOCK_FORMATS else partial(_read_plain, name, group["weights"])
    weight = read(layer, shape)
    return Scheme(weight.spec, _activations(group)[0]), weight


def _is_float(layer: Layer) -> bool:
    """Whether it was saved without compression, as float weights beside their final scales."""
    return layer.has("weight") and layer.entry("weight").dtype in FLOAT_DTYPES


def _float_weight(layer: Layer, shape: Shape) -> Tensor:
    weight = layer.get("weight", FLOAT_DTYPES, shape)
    if fault := unfit(weight):
        raise ThinbitError(f"{layer.name}: its weight {fault}. Repair the checkpoint.")
    return weight


def _read_blocks(name: str, layer: Layer, shape: Shape) -> Encoded:
    if packed.column_order(layer, shape[1]) is not None:
        lacking(layer.name, f"{name} with reordered columns")
    spec = parse(name).weights
    tensor_scale = 1 / layer.get("weight_global_scale", FLOATS, (1,), ()).float() if name == "nvfp4" else None
    if _is_float(layer):
        return quantize(
            _float_weight(layer, shape), spec, lambda _: packed.block_scales(spec, layer, shape, tensor_scale)
        )
    return packed.in_blocks(name, layer, shape, "weight" if name == "mxfp8" else "weight_packed", tensor_scale)


def _read_plain(name: str, arguments: Mapping[str, Any], layer: Layer, shape: Shape) -> Encoded:
    (rows, columns), bits, repeats = shape, TYPES[name][1], 1
    strategy = setting(arguments, METHOD, "strategy", "tensor", "channel", "group", "block")
    if strategy == "group":
        cover, repeats = packed.cover_of(layer.name, arguments["group_size"], columns)
        sizes: list[Shape] = [(rows, cdiv(columns, arguments["group_size"]))]
    elif strategy == "block":
        setting(arguments, METHOD, "block_structure", [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
        cover, sizes = "block", [(cdiv(rows, BLOCK), cdiv(columns, BLOCK))]
    else:
        cover, sizes = ("row", [(rows, 1), (rows,)]) if strategy == "channel" else ("tensor", [(1, 1), (1,), ()])
    if name == "int4" and cover in ("tensor", "block"):
        lacking(layer.name, f"int4 weights with the strategy {strategy!r}")
    scale = packed.repeated(layer.get("weight_scale", FLOATS, *sizes), cover, repeats, columns)
    half, zero = 1 << bits - 1, None
    if not arguments.get("symmetric", True):
        if layer.entry("weight_zero_point").dtype == torch.int32:
            zero = fields(layer.get("weight_zero_point", (torch.int32,), (cdiv(rows, 8), sizes[0][1])).t(), 4, rows).t()
        else:
            zero = layer.get("weight_zero_point", (torch.int8,), *sizes).view(torch.uint8) + half
        zero = packed.repeated(zero, cover, repeats, columns)

    # Integer codes become unsigned here, as packed ones are.
    in_order = partial(packed.sorted_columns, layer, group=arguments["group_size"] if strategy == "group" else columns)
    if _is_float(layer):
        codes = _rounded(parse(f"{name}:{cover}").weights, in_order(_float_weight(layer, shape)), scale, zero)
    elif name == "fp8":
        codes = in_order(layer.get("weight", (torch.float8_e4m3fn,), shape).view(torch.uint8))
    elif layer.has("weight"):
        codes = in_order(layer.get("weight", (torch.int8,), shape).view(torch.uint8) + half)
    else:
        words = layer.get("weight_packed", (torch.int32,), (rows, cdiv(columns * bits, 32)))
        codes = in_order(fields(words, bits, columns))
    if name != "int4":
        return packed.eight_bit(layer.name, name, cover, codes ^ 128 if name == "int8" else codes, scale)
    if (codes > 15).any() or (zero is not None and (zero > 15).any()):
        raise ThinbitError(f"{layer.name}: holds values outside 4 bits. Check that the config is its own.")
    return packed.int4(layer.name, cover, codes, scale, zero)


def _rounded(spec: Spec, weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """The codes that compressing would store. That divides in the weight's own dtype, which decides some of them."""
    rows, columns = weight.shape

    def spread(values: Tensor) -> Tensor:
        return scales_by_row(values, spec, rows).repeat_interleave(spec.group or columns, 1)[:, :columns]

    scaled, half = (weight / spread(scale)).nan_to_num(), 1 << spec.element.bits - 1
    if spec.format.name == "fp8":
        return scaled.clamp(-spec.element.largest, spec.element.largest).to(torch.float8_e4m3fn).view(torch.uint8)
    if zero is not None:
        scaled += spread(zero).to(scaled.dtype) - half
    return (scaled.clamp(-half, half - 1).round().short() + half).to(torch.uint8)
