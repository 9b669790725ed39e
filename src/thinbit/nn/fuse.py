"""Joining layers that read the same input, q/k/v and gate/up, into one GEMM each."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from thinbit.compat.modules import own_children, own_parameters
from thinbit.formats.cutting import cut_rows, join_rows
from thinbit.nn.convert import convert
from thinbit.nn.joining import Join, obstacle
from thinbit.nn.layers import Quantized, Stored
from thinbit.nn.patch import ORIGINAL, Alteration, Original, alteration, set_class
from thinbit.nn.plan import Plan
from thinbit.nn.sites import Site, find_sites, is_linear, unwrap
from thinbit.nn.slices import SharedGemm, Slice

Names = Mapping[tuple[str, ...], str]
NOTHING_FUSED = "Nothing fused: no module has layers named like q/k/v or gate/up that read one input."
SIBLINGS: Names = {
    ("q_proj", "k_proj", "v_proj"): "qkv_fused",
    ("query", "key", "value"): "qkv_fused",
    ("to_q", "to_k", "to_v"): "qkv_fused",
    ("q_lin", "k_lin", "v_lin"): "qkv_fused",
    ("wq", "wk", "wv"): "qkv_fused",
    ("q", "k", "v"): "qkv_fused",
    ("gate_proj", "up_proj"): "gate_up_fused",
    ("wi_0", "wi_1"): "gate_up_fused",
    ("w1", "w3"): "gate_up_fused",
}
CROSS_ATTENTION = re.compile(r"cross|encdec|encoder_attn|attn2", re.IGNORECASE)


@dataclass(frozen=True)
class Group:
    parent: nn.Module
    children: tuple[str, ...]
    sites: list[Site]
    name: str


def fuse(model: nn.Module) -> Plan:
    """Joins q/k/v, and gate/up, into one GEMM each, in place, before or after quantizing.

    The new layers are called `qkv_fused` and `gate_up_fused`, and the old names give their share of the result.
    Cross-attention is left alone, and the plan's notes name any other siblings that had to stay apart.

    Under `torch.inference_mode` and `torch.compile`, a change in place cannot be seen. There the model must not
    write to the siblings' input between their calls.
    """
    with fusing(unwrap(model)) as notes:
        pass
    plan = Plan.of(model)
    return replace(plan, notes=(*plan.notes, *notes)) if notes else plan


@contextmanager
def fusing(
    model: nn.Module, wanted: Callable[[Site], bool] = lambda _: True, siblings: Names = SIBLINGS
) -> Iterator[list[str]]:
    """Fuses the groups whose first site is wanted, and takes them apart again if anything raises."""
    notes: list[str] = []
    groups = [group for group in _groups(model, find_sites(model), siblings) if wanted(group.sites[0])]
    if not groups and not any(isinstance(module, Slice) for module in model.modules()):
        notes.append(NOTHING_FUSED)
    with ExitStack() as undo:
        for group in groups:
            if reason := _obstacle(model, group.sites):
                notes.append(f"Not fused: {', '.join(site.name for site in group.sites)} ({reason}).")
            else:
                undo.callback(_take_apart, group)
                _install(group, _joined(group.sites))
        yield notes
        undo.pop_all()


def unfuse(model: nn.Module) -> None:
    """Takes fused layers apart again, with the same values."""
    for parent in list(model.modules()):
        for part in [child for child in parent.children() if isinstance(child, Slice)]:
            own_children(parent).pop(part.gemm.name, None)
            with torch.inference_mode(False):
                _separate(part)


def _separate(part: Slice) -> None:
    """In place, so that its hooks stay."""
    fused: Any = part.gemm.layer
    stored, bias = None, None
    weight = nn.Parameter(torch.empty(0))
    if isinstance(fused, Quantized):
        rows = cut_rows(fused.encoded(), part.start, part.start + part.out_features)
        stored = fused.laid_out(replace(rows, parts={name: each.clone() for name, each in rows.parts.items()}))
    else:
        weight = nn.Parameter(part.weight.detach().clone(), fused.weight.requires_grad)
    if part.bias is not None and (part.biased or part.bias.any()):
        bias = nn.Parameter(part.bias.detach().clone(), fused.bias.requires_grad)
    for name in ("gemm", "index", "start", "biased"):
        vars(part).pop(name, None)
    set_class(part, vars(part).pop(ORIGINAL, Original(nn.Linear, ())).kind)
    own_parameters(part).update(weight=weight, bias=bias)
    if stored:
        convert(part, stored, fused.like.dtype)


def sibling_sites(model: nn.Module, sites: Sequence[Site]) -> list[list[Site]]:
    """The groups that `fuse` would join, as long as they share a scheme."""
    return [group.sites for group in _groups(model, sites)]


def _groups(model: nn.Module, sites: Sequence[Site], siblings: Names = SIBLINGS) -> Iterator[Group]:
    by_module = {id(site.owner): site for site in sites if is_linear(site.owner) and not site.transposed}
    for path, parent in model.named_modules():
        # In cross-attention, q reads another input than k and v.
        if CROSS_ATTENTION.search(path) or getattr(parent, "is_cross_attention", False) is True:
            continue
        if isinstance(parent, nn.Sequential):  # it would call the fused layer too
            continue
        for children, name in siblings.items():
            keys = [id(own_children(parent).get(child)) for child in children]
            members = [by_module[key] for key in keys if key in by_module]
            one_input = len({site.shape[1] for site in members}) == 1
            if len(set(members)) == len(children) and one_input and not hasattr(parent, name):
                yield Group(parent, children, members, name)


def _obstacle(model: nn.Module, sites: Sequence[Site]) -> str | None:
    for site in sites:
        parents = {model.get_submodule(name.rpartition(".")[0]) for name in site.names}
        if site.reason or len(site.modules) > 1 or len(parents) > 1:
            return site.reason or f"{site.name} is tied to {site.names[1]}"
        if (altered := alteration(site.owner)) in (Alteration.FORWARD, Alteration.HOOK):
            return f"{site.name} {altered}"
    return obstacle([site.owner for site in sites], Join.NEW_LAYER)


def _joined(sites: Sequence[Site]) -> nn.Linear:
    first = sites[0]
    layer = nn.Linear(first.shape[1], sum(site.shape[0] for site in sites), bias=False, device="meta")
    layers: list[Any] = [site.owner for site in sites]
    if present := [each.bias for each in layers if each.bias is not None]:
        biases = [present[0].new_zeros(each.out_features) if each.bias is None else each.bias for each in layers]
        layer.bias = nn.Parameter(torch.cat(biases).detach(), present[0].requires_grad)
    if first.quantized is None:
        layer.weight = nn.Parameter(torch.cat([site.weight for site in sites]), layers[0].weight.requires_grad)
    else:
        weight = join_rows([each.encoded() for each in layers])
        assert weight is not None
        header, dtype = first.quantized.header, first.weight.dtype
        convert(layer, Stored.of(weight, header.scheme, dtype, header.route), dtype)
    return layer.train(first.owner.training)


def _install(group: Group, layer: nn.Linear) -> None:
    name = group.name
    gemm = SharedGemm(layer, name, len(group.sites))
    start = 0
    own_children(group.parent)[name] = layer
    for index, (child, site) in enumerate(zip(group.children, group.sites, strict=True)):
        part = Slice(gemm, index, start, site.shape, biased=site.owner.bias is not None)
        vars(part)[ORIGINAL] = vars(site.owner).get(ORIGINAL, Original(type(site.owner), ()))
        own_children(group.parent)[child] = part.train(layer.training)
        start += site.shape[0]


def _take_apart(group: Group) -> None:
    children = own_children(group.parent)
    children.pop(group.name, None)
    children.update(zip(group.children, (site.owner for site in group.sites), strict=True))
