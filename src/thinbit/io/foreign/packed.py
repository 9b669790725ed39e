"""What the readers share: one layer's tensors in a file, and an `Encoded` of the same values."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv
from thinbit.errors import ThinbitError
from thinbit.formats import scales as scale_formats
from thinbit.formats.elements import UINT4
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import FLOAT_DTYPES
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import BLOCK, Scheme, Spec, parse
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site

Shape = tuple[int, ...]
FLOATS = (*FLOAT_DTYPES, torch.float8_e8m0fnu)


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

    def get(self, suffix: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Tensor:
        """Checked before it is read. It comes in the first of the `shapes`."""
        key = self.prefix + suffix
        if (entry := self.shards.entries.get(key)) is None:
            raise ThinbitError(f"{key}: this tensor is missing. Copy the checkpoint again.")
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
        return self.reader(self.layer, site, shape)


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
    parts = {"codes": codes, "scales": checked_scales(place, scale).view(torch.int32)}
    return Encoded(parse(f"{name}:{cover}").weights, tuple(codes.shape), parts)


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


def check_order(layer: Layer, suffix: str, columns: int, group: int) -> None:
    if layer.has(suffix):
        index = layer.get(suffix, (torch.int32, torch.int64), (columns,))
        if not (index == -1).all() and not index.long().equal(torch.arange(columns, device="cpu") // group):
            lacking(layer.name, f"groups of reordered columns (desc_act or actorder, in {suffix})")


def repeated(values: Tensor, cover: str, repeats: int, columns: int) -> Tensor:
    """Scales or zero points for what `cover_of` gave."""
    return values.repeat_interleave(repeats, 1)[:, : cdiv(columns, int(cover[1:]))] if repeats > 1 else values
