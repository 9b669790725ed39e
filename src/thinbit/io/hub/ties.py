"""Where a model and a checkpoint disagree on which weights are tied."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from thinbit.nn.record import is_record

PARTS = ("codes", "scales", "zeros", "tensor_scale", "order")


def kept_apart(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[list[list[str]]]:
    """For each parameter that has several values in the checkpoint, its names, grouped by their value there."""
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in tensors:
            names_of[id(parameter)].append(name)
    for names in (names for names in names_of.values() if len(names) > 1):
        groups: list[list[str]] = []
        for name in sorted(names, key=lambda name: -len(_stored(name, tensors))):
            if group := next((group for group in groups if _agrees(name, group[0], tensors)), None):
                group.append(name)
            else:
                groups.append([name])
        if len(groups) > 1:
            yield groups


def untie(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """For a model on the meta device. A config can say "tied" of weights that are not, as Flan-T5's does."""
    sources = set((getattr(model, "all_tied_weights_keys", None) or {}).values())
    for groups in list(kept_apart(model, tensors)):
        # Names that the checkpoint leaves out stay with the first group, so that must be the one they are tied to.
        for group in sorted(groups, key=sources.isdisjoint)[1:]:
            own = nn.Parameter(torch.empty_like(model.get_parameter(group[0])))
            for path, _, name in (name.rpartition(".") for name in group):
                model.get_submodule(path).register_parameter(name, own)


def _stored(name: str, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Of the layers tied to a quantized weight, all have its record, but only one needs to have its parts."""
    parts = [name.removesuffix("weight") + part for part in PARTS] if is_record(tensors[name]) else []
    return [tensors[key] for key in (name, *parts) if key in tensors]


def _agrees(name: str, other: str, tensors: Mapping[str, Tensor]) -> bool:
    ours, theirs = _stored(name, tensors), _stored(other, tensors)
    if len(ours) == 1 and is_record(ours[0]):
        return is_record(theirs[0])
    pairs = zip(ours, theirs, strict=False)
    return all(one is two or (one.dtype == two.dtype and one.equal(two)) for one, two in pairs)
