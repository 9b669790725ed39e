"""Putting a checkpoint's tensors into a model, after checking that every one of them fits."""

from collections.abc import Mapping

from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded
from thinbit.nn.convert import Transaction
from thinbit.nn.fuse import fusing
from thinbit.nn.layers import Stored
from thinbit.nn.record import Record, is_record, read_record
from thinbit.nn.sites import Site, find_sites
from thinbit.nn.slices import is_marker

ADVICE = "Load it into the architecture that it was saved from."


def restore(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Takes ownership of `tensors`. Parameters on the meta device become them; the others keep their dtype."""
    with fusing(model, lambda site: is_marker(tensors.get(_prefix(site.name) + "weight"))):
        expected = model.state_dict(keep_vars=True)
        weights: dict[Site, tuple[Record, Encoded]] = {}
        for site in find_sites(model):
            if found := _read_site(site, tensors):
                weights[site] = found
        for site, (_, weight) in weights.items():
            for name in site.names:
                expected.pop(_prefix(name) + "weight", None)
                for part in ("weight", *weight.parts):
                    tensors.pop(_prefix(name) + part, None)
        _share_tied(expected, tensors)
        _check(expected, tensors)
        on_meta = any(tensor.is_meta for tensor in expected.values())
        del expected

        with Transaction(spill=True) as transaction:
            while weights:
                site, (record, weight) = weights.popitem()
                dtype = record.dtype if site.weight.is_meta else site.weight.dtype
                if not site.weight.is_meta:
                    parts = {name: part.to(site.weight.device) for name, part in weight.parts.items()}
                    weight = Encoded(weight.spec, weight.shape, parts)
                transaction.install(site, Stored.of(weight, record.scheme, dtype, record.route), dtype)
            model.load_state_dict(_as_parameters(model, tensors) if on_meta else tensors, strict=False, assign=on_meta)


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _read_site(site: Site, tensors: Mapping[str, Tensor]) -> tuple[Record, Encoded] | None:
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
    if site.reason or record.shape != site.shape:
        fault = site.reason or f"its shape is {site.shape}"
        raise ThinbitError(f"{site.label}: the checkpoint has {record.scheme} {record.shape}, but {fault}. {ADVICE}")
    for name in site.names[1:]:
        parts_differ = (codes := tensors.get(_prefix(name) + "codes")) is not None and not codes.equal(
            tensors.get(_prefix(site.name) + "codes", codes)
        )
        tied = tensors.get(_prefix(name) + "weight")
        if parts_differ or (tied is not None and not is_record(tied)):
            raise ThinbitError(f"{name}: is tied to {site.label} in the model, but not in the checkpoint. {ADVICE}")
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
            raise ThinbitError(f"{name}: the model has this tensor, but the checkpoint does not. {ADVICE}")
        found = tensors[name]
        if is_record(tensor) and is_record(found) and is_marker(tensor) == is_marker(found):
            continue
        if found.shape != tensor.shape or found.is_floating_point() != tensor.is_floating_point():
            raise ThinbitError(
                f"{name}: is {tensor.dtype} {tuple(tensor.shape)} in the model, but {found.dtype} "
                f"{tuple(found.shape)} in the checkpoint. {ADVICE}"
            )
    for name in sorted(tensors.keys() - expected.keys()):
        raise ThinbitError(f"{name}: the checkpoint has this tensor, but the model does not. {ADVICE}")


def _as_parameters(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One Parameter for each stored tensor, so that assigning keeps tied weights tied."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    made: dict[int, Tensor] = {}
    return {
        name: made.setdefault(id(tensor), nn.Parameter(tensor, requires_grad=False)) if name in names else tensor
        for name, tensor in tensors.items()
    }
