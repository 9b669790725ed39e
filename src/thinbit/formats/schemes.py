"""Formats, and the scheme grammar `WEIGHTS[+ACTIVATIONS]`, each side `FORMAT[:OPTION...]`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from thinbit.errors import ThinbitError, located, suggestion
from thinbit.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT8, UINT4, Element, unsigned_integer

COVERS = ("tensor", "row", "g32", "g64", "g128", "block")
RULES = ("floor", "ceil")
ACCUMULATIONS = ("acc32", "fast")
BLOCK = 128

ScaleType = Literal["float32", "bfloat16", "e8m0", "e4m3"]
FLOAT_SCALES: tuple[ScaleType, ...] = ("float32", "bfloat16")


@dataclass(frozen=True)
class Format:
    """An element type, and the scales that go with it."""

    name: str
    element: Element | None
    """None keeps the values in float, unscaled."""
    scale: ScaleType | None = "float32"
    cover: str = "row"
    """The default scale granularity: what one scale covers."""
    covers: tuple[str, ...] = COVERS
    """The granularities that a scheme may ask for."""

    @property
    def is_mx(self) -> bool:
        """Its scales are powers of two, stored as E8M0."""
        return self.scale == "e8m0"

    @property
    def has_tensor_scale(self) -> bool:
        """Its group scales are E4M3, under a second, float32 scale for the whole tensor, as in nvfp4."""
        return self.scale == "e4m3"

    @property
    def is_unsigned(self) -> bool:
        """Its codes are unsigned integers, so it has zero points: stored ones, or with `:sym` a constant."""
        return self.element is not None and self.element.unsigned

    def is_among(self, elements: Collection[Element], scales: Collection[str] = ("float32",)) -> bool:
        """Tests an allow-list. A kernel or an exporter names what it can handle, so it never claims a new format."""
        return self.element in elements and self.scale in scales


FORMATS = {
    entry.name: entry
    for entry in (
        Format("float", None, scale=None, covers=()),
        Format("int8", INT8),
        Format("int4", UINT4, scale="bfloat16", cover="g128"),
        Format("int5", unsigned_integer(5), scale="bfloat16", cover="g32"),
        Format("fp8", E4M3),
        Format("fp8_e5m2", E5M2),
        Format("mxfp8", E4M3, scale="e8m0", cover="g32", covers=("g32",)),
        Format("mxfp8_e5m2", E5M2, scale="e8m0", cover="g32", covers=("g32",)),
        Format("mxfp6", E2M3, scale="e8m0", cover="g32", covers=("g32",)),
        Format("mxfp6_e3m2", E3M2, scale="e8m0", cover="g32", covers=("g32",)),
        Format("mxfp4", E2M1, scale="e8m0", cover="g32", covers=("g32",)),
        Format("nvfp4", E2M1, scale="e4m3", cover="g16", covers=("g16",)),
    )
}
LONG_NAMES = {"fp8_e4m3": "fp8", "mxfp8_e4m3": "mxfp8", "mxfp6_e2m3": "mxfp6", "mxfp4_e2m1": "mxfp4"}
ALIASES = {
    "int8wo": "int8",
    "int8dq": "int8+int8",
    "int4wo-32": "int4:g32",
    "int4wo-64": "int4:g64",
    "int4wo-128": "int4:g128",
    "float8wo": "fp8",
    "float8dq-tensor": "fp8:tensor+fp8:tensor",
    "float8dq-row": "fp8+fp8",
    "w4a16": "int4:g128:sym",
    "w4a16_asym": "int4:g128",
    "w4a8": "int4:g128:sym+int8",
    "w4afp8": "int4:g128:sym+fp8",
    "w8a16": "int8:g128",
    "w8a8": "int8+int8",
    "fp8_dynamic": "fp8+fp8",
    "fp8_block": "fp8:block+fp8:block",
    "nvfp4a16": "nvfp4",
    "mxfp4a16": "mxfp4",
    "mxfp6a16": "mxfp6",
    "mxfp8a16": "mxfp8",
}
"""torchao's names for whole schemes, and then llm-compressor's."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """One side of a scheme: how one tensor is stored."""

    format: Format
    cover: str
    """The scale granularity: one of `format.covers`."""
    zero_point: bool = False
    """Asymmetric: each scale has a stored zero point."""
    rule: str | None = None
    """How an MX scale is chosen. None leaves it to the caller."""
    sparse: bool = False

    @property
    def is_float(self) -> bool:
        return self.format.element is None and not self.sparse

    @property
    def group(self) -> int | None:
        """The group size: how many columns share a scale. None means the whole row."""
        if self.cover == "block":
            return BLOCK
        return int(self.cover[1:]) if self.cover.startswith("g") else None

    @property
    def element(self) -> Element:
        """Of a quantized tensor. Where it may be float, ask `format.element`."""
        assert self.format.element is not None, f"{self} is not quantized"
        return self.format.element

    @property
    def shares_scales_across_rows(self) -> bool:
        """A row's stored values then depend on the other rows."""
        return self.cover in ("tensor", "block") or self.format.has_tensor_scale

    def per_row(self) -> "Spec":
        """What it becomes when `tensor` and `block` scales are repeated, so that each row has its own."""
        cover = {"tensor": "row", "block": f"g{BLOCK}"}.get(self.cover)
        return self if cover is None else replace(self, cover=cover)

    def is_rowwise(self, *elements: Element) -> bool:
        """Dense, in one of `elements`, with a float32 scale for each row or one for the whole tensor."""
        return self.format.is_among(elements) and self.group is None and not self.sparse

    def __str__(self) -> str:
        unsigned = self.format.is_unsigned
        options = (
            self.cover if unsigned or self.cover != self.format.cover else None,
            "sym" if unsigned and not self.zero_point else None,
            "f32" if unsigned and self.format.scale == "float32" else None,
            self.rule,
            "2of4" if self.sparse else None,
        )
        return ":".join(filter(None, (self.format.name, *options)))


FLOAT = Spec(format=FORMATS["float"], cover="row")


@dataclass(frozen=True)
class Scheme:
    """How a layer stores its weight, and how it quantizes its input on each call."""

    weights: Spec
    activations: Spec = FLOAT
    accumulation: str | None = None
    """How often FP8 accumulators are promoted to float32. None means every 128 values of K."""

    @property
    def is_float(self) -> bool:
        return self.weights.is_float and self.activations.is_float

    @property
    def dynamic(self) -> bool:
        return not self.activations.is_float

    def __str__(self) -> str:
        if not self.dynamic:
            return str(self.weights)
        return f"{self.weights}+{self.activations}" + (f":{self.accumulation}" if self.accumulation else "")


def parse(text: str) -> Scheme:
    """Letter case and spaces around the parts do not matter."""
    if not isinstance(text, str):
        raise ThinbitError(f"scheme: expected a string such as 'int8' or 'fp8+fp8', got {type(text).__name__}.")
    name = text.strip().lower()
    sides = ALIASES.get(name, name).split("+")
    with located(f"scheme '{text}'"):
        if len(sides) > 2:
            raise ThinbitError("a scheme is WEIGHTS or WEIGHTS+ACTIVATIONS.")
        weights, accumulation = _parse_side(sides[0])
        if accumulation:
            raise ThinbitError(f"'{accumulation}' goes on the activation side, as in 'fp8+fp8:{accumulation}'.")
        activations, accumulation = _parse_side(sides[1]) if len(sides) == 2 else (FLOAT, None)
        if activations.sparse:
            raise ThinbitError("'2of4' goes on the weight side, as in 'fp8:2of4+fp8'.")
    return Scheme(weights, activations, accumulation)


def _parse_side(text: str) -> tuple[Spec, str | None]:
    name, *options = (word.strip() for word in text.split(":"))
    form = FORMATS.get(LONG_NAMES.get(name, name))
    if name in ALIASES:
        raise ThinbitError(f"'{name}' names a whole scheme. Write '{ALIASES[name]}' to add to it.")
    if form is None:
        hint = suggestion(name, [*FORMATS, *ALIASES])
        raise ThinbitError(f"unknown format '{name}'.{hint} The formats are {', '.join(FORMATS)}.")
    kinds = _options_of(form)
    chosen: dict[str, str] = {}
    for option in options:
        if option not in kinds:
            hint = suggestion(option, kinds)
            raise ThinbitError(f"{form.name} has no option '{option}'.{hint} It takes {', '.join(kinds)}.")
        if chosen.setdefault(kinds[option], option) != option:
            raise ThinbitError(f"'{chosen[kinds[option]]}' and '{option}' exclude each other. Keep one.")
    spec = Spec(
        format=replace(form, scale="float32") if "precision" in chosen else form,
        cover=chosen.get("cover", form.cover),
        zero_point=form.is_unsigned and "symmetry" not in chosen,
        rule=chosen.get("rule"),
        sparse="sparsity" in chosen,
    )
    return spec, chosen.get("accumulation")


def _options_of(form: Format) -> dict[str, str]:
    """Each option that the format takes, and its kind. Options of one kind exclude each other."""
    kinds = dict.fromkeys(form.covers, "cover") | {"2of4": "sparsity"}
    if form.is_unsigned:
        kinds |= {"sym": "symmetry", "f32": "precision"}
    elif form.is_mx:
        kinds |= dict.fromkeys(RULES, "rule")
    elif form.element is not None and form.element.is_integer:
        kinds["sym"] = "symmetry"
    elif form.scale == "float32":
        kinds |= dict.fromkeys(ACCUMULATIONS, "accumulation")
    return kinds


def for_activations(spec: Spec) -> Spec:
    """`block` is 1 x 128 for activations. Their MX scales round up by default: outliers must not clip."""
    rule = spec.rule or ("ceil" if spec.format.is_mx else None)
    return replace(spec, cover=f"g{BLOCK}" if spec.cover == "block" else spec.cover, rule=rule)
