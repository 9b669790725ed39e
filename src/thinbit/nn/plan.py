"""A plan: what each layer runs, and what was measured. It prints as a table and saves as editable JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from torch import nn

from thinbit.compat.compiler import compiled_call
from thinbit.errors import ThinbitError, check_version, explained, first_line, suggestion
from thinbit.files import StrPath, as_path, json_bytes, read_json, write_json
from thinbit.formats.schemes import parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.registry import Route
from thinbit.kernels.gemm.titles import in_words
from thinbit.nn.sites import Reason, Site, find_sites, unwrap

VERSION = 1
KEYS: dict[str, tuple[type, str]] = {
    "format": (str, "a name"),
    "version": (object, "a number"),
    "result": (dict, "an object"),
    "notes": (list, "a list"),
    "attention": (str, 'a name, such as "8bit"'),
    "calibrated": (bool, "true or false, without quotes"),
    "layers": (list, "a list"),
}
"""Of a stored plan, each with its type."""

ATTRIBUTE = "_thinbit_plan"
RUNNING_NOTES = "running_notes"
"""On an optimized model's compiled call: the function that says how it runs now."""


class RunningNote(str):
    """It holds only in this process, so it is not stored."""

    __slots__ = ()


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One weight's row in a plan. Times and errors are None unless autoquant measured them."""

    name: str
    scheme: str
    shape: tuple[int, ...] = ()
    kernels: Route = ()
    bytes: int | None = None
    microseconds: float | None = None
    """Its time over one run of the workload."""
    float_microseconds: float | None = None
    error: float | None = None
    """The estimated error at the model's output if only this layer were quantized."""
    reason: str | None = None
    """Why it stays in float, or why it runs on a slow kernel."""
    tied: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Result:
    """What autoquant measured on the whole model."""

    device: str
    metric: str
    budget: float | None
    """None if it was lifted."""
    error: float | None
    """On inputs that took no part in the choice. None if it was not finite."""
    seconds: float | None
    """One run of the workload. None if time ran out before it was measured."""
    float_seconds: float | None
    bytes: int
    float_bytes: int
    kernels_timed: int
    """Timings that this run measured, and did not find in the cache."""


@dataclass(frozen=True)
class Plan:
    """What `quantize` and `autoquant` return. `quantize(model, plan)` applies it to another copy of the model."""

    layers: tuple[Layer, ...]
    result: Result | None = None
    notes: tuple[str, ...] = ()
    attention: str | None = None
    """The attention of a diffusion transformer, such as "8bit". None leaves it to be measured."""
    calibrated: bool = False
    """The weights were quantized with calibration data, which the plan does not hold."""

    @classmethod
    def of(cls, model: nn.Module) -> "Plan":
        """What the model runs now, after any `load` or `.to(...)`. Measurements stay while they still apply."""
        model = unwrap(model)
        plan = describe(find_sites(model), getattr(model, ATTRIBUTE, None))
        running: list[str] = getattr(compiled_call(model), RUNNING_NOTES, list)()
        stored = [note for note in plan.notes if not isinstance(note, RunningNote) and note not in running]
        return replace(plan, notes=(*stored, *map(RunningNote, running)))

    def __getitem__(self, name: str) -> Layer:
        for layer in self.layers:
            if name == layer.name or name in layer.tied:
                return layer
        raise ThinbitError(f"the plan has no layer '{name}'.{suggestion(str(name), (layer.name for layer in self))}")

    def __contains__(self, item: object) -> bool:
        return any(item in (layer, layer.name, *layer.tied) for layer in self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __str__(self) -> str:
        """The short summary, and then a row for each layer."""
        rows = [("layer", "shape", "scheme", "kernel", "us", "float us", "bytes", "error", "note")]
        for layer in self:
            notes = [f"tied to {', '.join(layer.tied)}" if layer.tied else None, layer.reason]
            rows.append((
                layer.name or "(model)",
                "x".join(map(str, layer.shape)),
                layer.scheme,
                registry.describe(layer.kernels),
                _number(layer.microseconds, ",.1f"),
                _number(layer.float_microseconds, ",.1f"),
                _number(layer.bytes, ","),
                _number(layer.error, ".2g"),
                "; ".join(filter(None, notes)),
            ))  # fmt: skip
        return "\n".join([*plan_summary(self), *measured(self.result), "", *format_table(rows, right=range(4, 8))])

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        layers = [{key: value for key, value in asdict(layer).items() if value not in (None, ())} for layer in self]
        return {
            "format": "thinbit-plan",
            "version": VERSION,
            "result": asdict(self.result) if self.result else None,
            "notes": [note for note in self.notes if not isinstance(note, RunningNote)],
            **({"attention": self.attention} if self.attention else {}),
            **({"calibrated": True} if self.calibrated else {}),
            "layers": layers,
        }

    def save(self, path: StrPath) -> None:
        with explained(f"{path}: cannot be written", "Choose another path.", OSError):
            write_json(as_path(path), self.to_dict())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Reads what `save` wrote. After editing, a layer needs only its `name` and its `scheme`."""
        content = read_json(as_path(path))
        if not isinstance(content, dict) or content.get("format") != "thinbit-plan":
            raise ThinbitError(f"{path}: not a thinbit plan. Give a file written by Plan.save.")
        check_version(path, content.get("version"), VERSION)
        try:
            json_bytes(content)  # refuses NaN and inf
            _check_keys(content)

            layers = tuple(map(_read_layer, content["layers"]))
            result = Result(**content["result"]) if content.get("result") else None
            plan = cls(layers, result, tuple(content.get("notes") or ()), content.get("attention"))
            plan = replace(plan, calibrated=content.get("calibrated") is True)
            str(plan)  # refuses any figure that is not a number
        except (ThinbitError, ValueError, TypeError) as error:
            raise ThinbitError(f"{path}: {first_line(error)}. Correct the plan.".replace("?. ", "? ")) from error
        return plan


def describe(sites: Sequence[Site], earlier: Plan | None) -> Plan:
    """The layers as they are, with whatever `earlier` knew about those that have not changed since."""
    known = {layer.name: layer for layer in earlier or ()}
    layers = []
    for site in sites:
        layer, old = describe_site(site), known.get(site.name)
        if old is not None and (old.scheme, old.kernels, old.bytes) == (layer.scheme, layer.kernels, layer.bytes):
            # diffusion.optimize may have considered a convolution, and had its own reason to leave it.
            reason = old.reason if old.reason and layer.reason == Reason.POINTWISE else layer.reason or old.reason
            layer = replace(old, reason=reason, shape=layer.shape, tied=layer.tied)
        layers.append(layer)
    if earlier is None:
        return Plan(tuple(layers))
    # Reasons are worded anew by each version, so they do not count as a change.
    same = [replace(layer, reason=None) for layer in layers] == [replace(layer, reason=None) for layer in earlier]
    plan = replace(earlier, layers=tuple(layers))
    return plan if same else replace(plan, result=None, notes=())


def describe_site(site: Site) -> Layer:
    shape = site.shape + site.kernel_size
    layer = Layer(name=site.name, scheme="float", shape=shape, bytes=site.nbytes, tied=tuple(site.names[1:]))
    if site.quantized is None:
        return replace(layer, reason=site.reason)
    header, weight = site.quantized.header, site.weight
    headers = [each.quantized.header for each in site.weights if each.quantized]
    reasons = (registry.why_slow(each.problem(weight.dtype, weight.device), each.route) for each in headers)
    reason = next(filter(None, reasons), None)
    return replace(layer, scheme=str(header.scheme), kernels=header.route, reason=reason)


def plan_summary(plan: Plan) -> list[str]:
    """One row for all the layers that got the same treatment."""
    groups: dict[tuple[str, str, str], list[Layer]] = defaultdict(list)
    for layer in plan:
        groups[layer.scheme, in_words(layer.kernels), layer.reason or ""].append(layer)
    rows = [("scheme", "layers", "size", "kernel", "note")]
    for (scheme, kernels, reason), layers in sorted(groups.items(), key=lambda item: -len(item[1])):
        rows.append((scheme, str(len(layers)), format_size(sum(layer.bytes or 0 for layer in layers)), kernels, reason))
    attention = [f"Attention: {plan.attention}."] if plan.attention else []
    return [*format_table(rows, right=(1, 2)), *plan.notes, *attention]


def format_size(nbytes: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if nbytes >= pair[1]), ("kB", 1e3))
    return f"{nbytes / scale:.{2 if unit == 'GB' else 1}f} {unit}"


def format_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Aligned lines, without the columns that have only a heading."""
    shown = [column for column in range(len(rows[0])) if len(rows) == 1 or any(row[column] for row in rows[1:])]
    widths = {column: max(len(row[column]) for row in rows) for column in shown}
    align = {column: str.rjust if column in right else str.ljust for column in shown}
    return ["  ".join(align[column](row[column], widths[column]) for column in shown).rstrip() for row in rows]


def measured(result: Result | None) -> list[str]:
    if result is None:
        return []
    ratio = result.seconds and result.float_seconds and result.float_seconds / result.seconds
    speed = f"{ratio:.2f}x float's speed, " if ratio else ""
    return [
        f"On {result.device}: {speed}{result.bytes:,} of {result.float_bytes:,} bytes, "
        f"{result.metric} {_number(result.error, '.3g') or 'not finite'} "
        f"(budget {_number(result.budget, 'g') or 'lifted'})."
    ]


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _check_keys(content: dict[str, Any]) -> None:
    for key, value in ({"layers": None} | content).items():
        if key not in KEYS:
            raise ValueError(f"the key '{key}' is unknown.{suggestion(key, KEYS)}")
        kind, words = KEYS[key]
        if not isinstance(value, kind) and (value is not None or key == "layers"):
            raise ValueError(f"'{key}' must be {words}")


def _read_layer(content: object) -> Layer:
    if not isinstance(content, dict) or not isinstance(content.get("name"), str):
        raise ValueError("each layer needs a 'name'")
    name, known = content["name"], [entry.name for entry in fields(Layer)]
    content = {key: value for key, value in content.items() if value is not None}
    for key in content.keys() - set(known):
        raise ValueError(f"layer '{name}' has an unknown field '{key}'.{suggestion(key, known)}")
    if "scheme" not in content:
        raise ValueError(f"layer '{name}' needs a 'scheme'")
    try:
        converted: dict[str, Any] = {
            "scheme": str(parse(content["scheme"])),
            "kernels": registry.parse_route(content.get("kernels", [])),
            "shape": tuple(map(int, content.get("shape", ()))),
            "tied": tuple(content.get("tied", ())),
        }
    except (ThinbitError, ValueError) as error:
        raise ValueError(f"layer '{name}': {error}") from error
    return Layer(**content | converted)
