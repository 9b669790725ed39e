"""Putting a checkpoint's tensors into a model, after checking that every one of them fits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import moved
from thinbit.io.hub.ties import kept_apart
from thinbit.kernels.gemm.registry import Route
from thinbit.nn import experts
from thinbit.nn.convert import Transaction
from thinbit.nn.dequantize import revert
from thinbit.nn.fuse import fusing
from thinbit.nn.layers import Stored
from thinbit.nn.record import Record, is_record, read_record
from thinbit.nn.reordered import ORDER, check_order, reorder
from thinbit.nn.sites import ON_REQUEST, Reason, Site, find_sites
from thinbit.nn.slices import is_marker

ADVICE = "Build the architecture that it was saved from, and use thinbit.load(path, model)."


class MismatchError(ThinbitError):
    """The model and the checkpoint disagree about the tensor or layer `name`."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault

    def __str__(self) -> str:
        return f"{self.name}: {self.fault}. {ADVICE}"


def whole_state(model: nn.Module, *, keep_vars: bool = False) -> dict[str, Tensor]:
    """The `state_dict`, plus the parts that it leaves to a tied layer outside `model`, as a backbone's does."""
    state = dict(model.state_dict(keep_vars=keep_vars))
    for site in find_sites(model):
        if site.quantized and not site.stacks and not any(_prefix(name) + "codes" in state for name in site.names):
            state |= {_prefix(site.name) + name: part for name, part in site.quantized.encoded().parts.items()}
    return state


def site_tensors(site: Site, scheme: Scheme, route: Route, weights: Sequence[Encoded]) -> dict[str, Tensor]:
    """What the `state_dict` would have for a float site, once it held these `weights`."""
    tensors = {_prefix(site.name) + "down_proj": experts.QuantExperts.marker()} if len(site.stacks) > 1 else {}
    for each, weight in zip(site.weights, weights, strict=True):
        record = Record(scheme, weight.shape, site.weight.dtype, route)
        tensors |= {_prefix(name) + "weight": record.to_tensor() for name in each.names}
        tensors |= {_prefix(each.name) + name: part for name, part in weight.parts.items()}
    return tensors


def check_fit(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Refuses what `restore` would, and loads nothing. It leaves `model` fused where the tensors are."""
    with _fused_like(model, tensors):
        _match(model, dict(tensors))


def restore(model: nn.Module, tensors: dict[str, Tensor], *, keep_dtypes: bool = False) -> None:
    """Takes ownership of `tensors`. Parameters on the meta device become them, and take their dtype unless told."""
    with _fused_like(model, tensors), _convolutions_like(model, tensors):
        weights, expected = _match(model, tensors)
        on_meta = any(tensor.is_meta for tensor in expected.values())
        made_for_inference = any(tensor.is_inference() for tensor in expected.values())
        if keep_dtypes:
            cast = {id(each): each.to(expected[name].dtype) for name, each in tensors.items()}
            tensors.update({name: cast[id(each)] for name, each in tensors.items()})
            del cast
        del expected

        with Transaction(spill=True) as transaction:
            while weights:
                site, found = weights.popitem()
                like = site.weight
                dtype = found[0][0].dtype if like.is_meta and not keep_dtypes else like.dtype
                found = [(record, weight if like.is_meta else moved(weight, like.device)) for record, weight in found]
                stored = [Stored.of(weight, record.scheme, dtype, record.route) for record, weight in found]
                del like
                transaction.install(site, stored, dtype)
                for each in site.weights:
                    if each.quantized and (order := tensors.get(_prefix(each.name) + ORDER)) is not None:
                        reorder(each.quantized, order)
            if on_meta:
                model.load_state_dict(_as_parameters(model, tensors), strict=False, assign=True)
                return
            with torch.inference_mode(made_for_inference):
                model.load_state_dict(tensors, strict=False)


def _fused_like(model: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[object]:
    return fusing(model, lambda site: is_marker(tensors.get(_prefix(site.name) + "weight")))


@contextmanager
def _convolutions_like(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Checkpoints from before `diffusion.optimize` quantized pointwise convolutions have them in float."""
    with Transaction(spill=False) as transaction:
        for site in find_sites(model):
            weight = tensors.get(_prefix(site.name) + "weight")
            if site.kernel_size and site.quantized and weight is not None and not is_record(weight):
                transaction.remember(site)
                revert(site, trainable=False)
        yield


def _match(
    model: nn.Module, tensors: dict[str, Tensor]
) -> tuple[dict[Site, list[tuple[Record, Encoded]]], dict[str, Tensor]]:
    """Takes the quantized weights out of `tensors`. Returns them, and the model's tensors that the rest are for."""
    for first, second, *_ in kept_apart(model, tensors):
        raise MismatchError(second[0], f"is tied to {first[0]} in the model, but not in the checkpoint")
    expected = whole_state(model, keep_vars=True)
    for state in (expected, tensors):
        for name in [name for name, tensor in state.items() if experts.is_marker(tensor)]:
            del state[name]
    weights: dict[Site, list[tuple[Record, Encoded]]] = {}
    for site in find_sites(model):
        if found := list(filter(None, (_read_site(each, site.reason, tensors) for each in site.weights))):
            if len(found) < len(site.weights) or len({record.scheme for record, _ in found}) > 1:
                names = " and ".join(f"{each.name}.weight" for each in site.weights)
                raise ThinbitError(f"{names}: the checkpoint must have each, in one scheme. Save the model again.")
            weights[site] = found
    for site, found in weights.items():
        takes_order = not (site.is_table or site.kernel_size)
        for name in site.names:
            for each in site.weights:
                expected.pop(_prefix(name) + each.attribute, None)
        for each, (_, weight) in zip(site.weights, found, strict=True):
            for key in (_prefix(name) + part for name in each.names for part in ("weight", *weight.parts)):
                tensors.pop(key, None)
            if (key := _prefix(each.name) + ORDER) in tensors and len(site.modules) == 1 and takes_order:
                check_order(key, tensors[key], each.shape)
                expected[key] = tensors[key]
    _share_tied(expected, tensors)
    _check(expected, tensors)
    return weights, expected


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _read_site(site: Site, reason: str | None, tensors: Mapping[str, Tensor]) -> tuple[Record, Encoded] | None:
    """The weight that a float site gets. A site that is quantized already is only checked: it loads itself."""
    key = _prefix(site.name) + "weight"
    record = read_record(tensors[key], key) if key in tensors and is_record(tensors[key]) else None
    if site.quantized and (record is None or record.scheme != site.quantized.header.scheme):
        raise ThinbitError(
            f"{site.label}: is already {site.quantized.header.scheme}, but the checkpoint has "
            f"{record.scheme if record else 'float'}. Load it into a float model."
        )
    if record is None:
        return None
    if site.quantized and site.weight.is_meta:
        raise ThinbitError(f"{site.label}: is quantized, but on the meta device. Load it into a float model.")
    obstacle = None if reason in (*ON_REQUEST, Reason.ADAPTER) else reason
    if obstacle or record.shape != site.shape:
        fault = obstacle or f"its shape is {site.shape}"
        raise MismatchError(site.label, f"the checkpoint has {record.scheme} {record.shape}, but {fault}")
    weight = record.read_weight(tensors, _prefix(site.name))
    return None if site.quantized else (record, weight)


def _share_tied(expected: Mapping[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """Other writers store a tied tensor under one of its names only."""
    present = {id(tensor): name for name, tensor in expected.items() if name in tensors}
    for name, tensor in expected.items():
        if name not in tensors and id(tensor) in present:
            tensors[name] = tensors[present[id(tensor)]]


def _check(expected: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in expected.items():
        if name not in tensors:
            raise MismatchError(name, "the model has this tensor, but the checkpoint does not")
        found = tensors[name]
        if is_record(tensor) and is_record(found) and is_marker(tensor) == is_marker(found):
            continue
        if found.shape != tensor.shape or found.is_floating_point() != tensor.is_floating_point():
            ours, theirs = (f"{each.dtype} {tuple(each.shape)}" for each in (tensor, found))
            raise MismatchError(name, f"is {ours} in the model, but {theirs} in the checkpoint")
    for name in sorted(tensors.keys() - expected.keys()):
        raise MismatchError(name, "the checkpoint has this tensor, but the model does not")


def _as_parameters(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One Parameter for each stored tensor, so that assigning keeps tied weights tied."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    made: dict[int, Tensor] = {}
    return {
        name: made.setdefault(id(tensor), nn.Parameter(tensor, requires_grad=False)) if name in names else tensor
        for name, tensor in tensors.items()
    }
