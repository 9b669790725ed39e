"""What the readers share: one layer's tensors in a file, and an `Encoded` of the same values."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats import scales as scale_formats
from thinbit.formats.elements import UINT4
from thinbit.formats.encoded import Encoded, part_types
from thinbit.formats.encoding import FLOAT_DTYPES
from thinbit.formats.packing import pack, unpack
from thinbit.formats.scales import E8M0_NAN
from thinbit.formats.schemes import BLOCK, Scheme, Spec, parse
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

Shape = tuple[int, ...]
FLOATS = (*FLOAT_DTYPES, torch.float8_e8m0fnu)
SCALE_TYPES = {"e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}
GROUP_INDICES = ("g_idx", "weight_g_idx")
"""The group of each column, in GPTQ and in compressed-tensors."""


@dataclass(frozen=True)
class Layer:
    """The tensors of a file whose names start with `prefix`."""

    shards: Shards
    prefix: str

    @property
    def name(self) -> str:
        return self.prefix[:-1]

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.shards

    def entry(self, suffix: str) -> Any:
        """Its `shape` and `dtype`, without reading it."""
        if not self.has(suffix):
            raise ThinbitError(f"{self.prefix}{suffix}: this tensor is missing. Copy the checkpoint again.")
        return self.shards.entries[self.prefix + suffix]

    def get(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Tensor:
        """Checked before it is read. It comes in the first of the `shapes`."""
        key, entry = self.prefix + suffix, self.entry(suffix)
        if entry.dtype not in dtypes or entry.shape not in shapes:
            raise ThinbitError(
                f"{key}: is {entry.dtype} {entry.shape}, but the config says {next(iter(dtypes))} {shapes[0]}. "
                "Check that the config and the weights belong together."
            )
        return self.shards[key].reshape(shapes[0])


Reader = Callable[[Layer, Site, Shape], tuple[Scheme, Encoded]]


@dataclass(frozen=True)
class Packed:
    layer: Layer
    keys: list[str]
    reader: Reader

    def read(self, site: Site, shape: Shape) -> tuple[Scheme, Encoded]:
        """Its columns are in the order that `column_order` gives."""
        return self.reader(self.layer, site, shape)


@dataclass(frozen=True)
class Found:
    """A checkpoint's quantized weights, under the names of the float ones."""

    weights: dict[str, Packed]
    notes: list[str] = field(default_factory=list)
    """What thinbit does in another way."""
    has_static_scales: bool = False
    """The format may store scales for activations and the KV cache, which thinbit does without."""


def find(shards: Shards, suffixes: Sequence[str], reader: Reader) -> dict[str, Packed]:
    """Every linear layer that has one of these tensors, other than `weight`, under the name of its float weight."""
    split = (key.rpartition(".") for key in shards)
    layers = [Layer(shards, f"{name}.") for name in {n: None for n, _, s in split if s in suffixes and s != "weight"}]
    return {
        f"{layer.prefix}weight": Packed(layer, [layer.prefix + s for s in suffixes if layer.has(s)], reader)
        for layer in layers
    }


def lacking(place: object, variant: str) -> NoReturn:
    raise ThinbitError(f"{place}: thinbit lacks {variant}. Quantize the float model instead.")


def setting(config: Mapping[str, object], place: str, name: str, *known: object) -> object:
    """The first of the `known` values is the default."""
    value = known[0] if config.get(name) is None else config[name]
    if value not in known:
        lacking(place, f"{name} = {value!r}")
    return value


def cover_of(place: str, group: Any, columns: int) -> tuple[str, int]:
    """Our cover for groups of this size, and how many of its scales one of theirs becomes."""
    size = columns if group == -1 else group
    for ours in (BLOCK, 64, 32) if isinstance(size, int) and size > 0 else ():
        if size % ours == 0:
            return f"g{ours}", size // ours
    if size == columns:
        return "row", 1
    lacking(place, f"groups of {group!r}")


def checked_scales(place: str, scale: Tensor, *, signed: bool = False) -> Tensor:
    scale = scale.float()
    if not scale.isfinite().all():
        raise ThinbitError(f"{place}: its scales hold NaN or inf. Repair the checkpoint.")
    if not signed and (scale < 0).any():
        lacking(place, "negative scales at this width")
    return scale.abs().clamp(min=scale_formats.SMALLEST_SCALE).contiguous()


def eight_bit(place: str, name: str, cover: str, codes: Tensor, scale: Tensor) -> Encoded:
    """`codes` are int8 or float8, and `scale` has one row and column for each that `cover` says."""
    codes = codes.contiguous().view(torch.uint8)
    if name == "fp8" and (codes & 127 == 127).any():
        raise ThinbitError(f"{place}: its weight holds NaN. Repair the checkpoint.")
    # AutoRound makes a scale negative so that the amax gets the code -128, which has no mirror image.
    size = checked_scales(place, scale, signed=name == "int8")
    parts = {"codes": codes, "scales": torch.where(scale.float() < 0, -size, size).contiguous().view(torch.int32)}
    return Encoded(parse(f"{name}:{cover}").weights, tuple(codes.shape), parts)


def fp8(layer: Layer, shape: Shape, suffix: str, block: Sequence[int] | None) -> Encoded:
    """With a scale in `suffix` for each `block`. Without one, there is one for the tensor or for each row."""
    (rows, columns), codes = shape, layer.get("weight", (torch.float8_e4m3fn,), shape)
    if block is None and math.prod(layer.entry(suffix).shape) == 1:
        return eight_bit(layer.name, "fp8", "tensor", codes, layer.get(suffix, FLOATS, (1, 1), (1,), ()))
    if block is None:
        return eight_bit(layer.name, "fp8", "row", codes, layer.get(suffix, FLOATS, (rows, 1), (rows,)))
    down, across = cdiv(rows, block[0]), cdiv(columns, block[1])
    squeezed = tuple(size for size in (down, across) if size > 1)
    scale = layer.get(suffix, (*FLOATS, torch.uint8), (down, across), (down, 1, across, 1), squeezed)
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    if tuple(block) == (BLOCK, BLOCK):
        return eight_bit(layer.name, "fp8", "block", codes, scale)
    cover, repeats = cover_of(layer.name, block[1], columns)
    scale = repeated(scale.repeat_interleave(block[0], 0)[:rows], cover, repeats, columns)
    return eight_bit(layer.name, "fp8", cover, codes, scale)


def in_blocks(name: str, layer: Layer, shape: Shape, suffix: str, tensor_scale: Tensor | None = None) -> Encoded:
    """An MX format or nvfp4, with its codes in `suffix`, packed as thinbit's."""
    spec = parse(name).weights
    dtype = torch.float8_e4m3fn if name == "mxfp8" else torch.uint8
    codes = layer.get(suffix, (dtype,), part_types(spec, shape)["codes"][0]).view(torch.uint8)
    if name == "mxfp8" and (codes & 127 == 127).any():
        raise ThinbitError(f"{layer.name}: its weight holds NaN. Repair the checkpoint.")
    return Encoded(spec, shape, {"codes": codes, **block_scales(spec, layer, shape, tensor_scale)})


def block_scales(spec: Spec, layer: Layer, shape: Shape, tensor_scale: Tensor | None) -> dict[str, Tensor]:
    """A checkpoint that is not compressed has them in a wider float type."""
    own = torch.float8_e4m3fn if spec.format.has_tensor_scale else torch.float8_e8m0fnu
    dtypes = (SCALE_TYPES[spec.format.scale or ""], own, *FLOAT_DTYPES)
    stored = layer.get("weight_scale", dtypes, part_types(spec, shape)["scales"][0])
    narrow = stored.to(own) if stored.dtype in FLOAT_DTYPES else stored
    scales = narrow.view(torch.uint8)
    if (scales >= (127 if spec.format.has_tensor_scale else E8M0_NAN)).any():
        raise ThinbitError(f"{layer.name}: holds NaN, or negative scales. Repair the checkpoint.")
    if narrow is not stored and not narrow.to(stored.dtype).equal(stored):
        lacking(layer.name, f"{spec} with scales that are not {spec.format.scale}")
    if tensor_scale is None:
        return {"scales": scales}
    return {"scales": scales, "tensor_scale": checked_scales(layer.name, tensor_scale).view(torch.int32)}


def int4(place: str, cover: str, codes: Tensor, scale: Tensor, zero: Tensor | None) -> Encoded:
    """One code from 0 to 15 in each uint8. It takes the plainest scheme that keeps every value."""
    zero = torch.full_like(scale, UINT4.symmetric_zero_point, dtype=torch.uint8) if zero is None else zero
    if (negative := scale < 0).any():  # (code - zero) * scale stays the same if all three are mirrored
        group = parse(f"int4:{cover}").weights.group or codes.shape[1]
        codes = torch.where(negative.repeat_interleave(group, 1)[:, : codes.shape[1]], 15 - codes, codes)
        zero = torch.where(negative, 15 - zero, zero)
    scale = checked_scales(place, scale, signed=True)
    options = ["sym"] if (zero == UINT4.symmetric_zero_point).all() else []
    options += ["f32"] if (scale.bfloat16() != scale).any() else []
    spec = parse(":".join(["int4", cover, *options])).weights
    parts = scale_formats.write(scale, zero.contiguous(), {"codes": pack(codes.contiguous(), 4)}, spec)
    return Encoded(spec, tuple(codes.shape), parts)


def in_one_scheme(place: str, weights: Sequence[Encoded]) -> list[Encoded]:
    """The weights of experts in one scheme, which `int4` chose for each by itself."""
    specs = {weight.spec for weight in weights}
    if len({(spec.format.name, spec.cover) for spec in specs}) > 1:
        lacking(place, "experts of several formats in one layer")
    widest = min(specs, key=lambda spec: spec.format.scale != "float32")
    spec = replace(widest, zero_point=any(spec.zero_point for spec in specs))
    return [weight if weight.spec == spec else _respelled(weight, spec) for weight in weights]


def _respelled(weight: Encoded, spec: Spec) -> Encoded:
    """An int4 weight with float32 scales or zero points that it did not need."""
    parts = scale_formats.write(*scale_formats.read(weight.parts, weight.spec), {"codes": weight.parts["codes"]}, spec)
    return Encoded(spec, weight.shape, parts)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, from the lowest bits up."""
    return unpack(words.contiguous().flatten().view(torch.uint8).view(len(words), -1), bits, count)[:, :count]


def column_order(layer: Layer, columns: int) -> Tensor | None:
    """The columns sorted by their group. None if they are in that order already."""
    index = _group_index(layer, columns)
    return None if index is None or (index.diff() >= 0).all() else index.argsort(stable=True)


def sorted_columns(layer: Layer, codes: Tensor, group: int) -> Tensor:
    """In their `column_order`, in which each `group` of them shares a scale."""
    columns = codes.shape[1]
    index = _group_index(layer, columns)
    if index is not None and not index.sort().values.equal(torch.arange(columns, device="cpu") // group):
        raise ThinbitError(
            f"{layer.name}: its g_idx does not make groups of {group}. Check that the config is its own."
        )
    order = column_order(layer, columns)
    return codes if order is None else codes[:, order]


def _group_index(layer: Layer, columns: int) -> Tensor | None:
    for suffix in filter(layer.has, GROUP_INDICES):
        index = layer.get(suffix, (torch.int32, torch.int64), (columns,)).long()
        return None if (index == -1).all() else index
    return None


def repeated(values: Tensor, cover: str, repeats: int, columns: int) -> Tensor:
    """Scales or zero points for what `cover_of` gave."""
    return values.repeat_interleave(repeats, 1)[:, : cdiv(columns, int(cover[1:]))] if repeats > 1 else values
