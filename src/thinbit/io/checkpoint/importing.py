"""Opening another library's quantized checkpoint as thinbit's layers, with the same values."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError, first_line
from thinbit.files import read_json
from thinbit.io.checkpoint.restore import site_tensors
from thinbit.io.folder import read_manifest, weight_files
from thinbit.io.foreign import auto_round, compressed, differences, floats, gptq, modelopt
from thinbit.io.foreign.packed import Found, column_order, lacking
from thinbit.io.hub import huggingface
from thinbit.io.hub.names import NotStreamable
from thinbit.io.hub.source import Source, key_of
from thinbit.io.shards import Shards
from thinbit.nn.reordered import ORDER
from thinbit.nn.sites import Site, find_sites
from thinbit.progress import bar

FINDERS: dict[str, Callable[[Mapping[str, Any], Shards], Found]] = {
    compressed.METHOD: compressed.find,
    "fp8": floats.find_fp8,
    "mxfp4": floats.find_mxfp4,
    "gptq": gptq.find_gptq,
    "awq": gptq.find_awq,
    "fbgemm_fp8": floats.find_fp8,
    modelopt.METHOD: modelopt.find,
    "auto-round": auto_round.find,
}
SIDE_FILES = {"hf_quant_config.json": modelopt.METHOD, "quantize_config.json": "gptq"}
"""Where some writers put their settings, in place of config.json, and the method that each implies."""


def foreign_config(folder: Path) -> dict[str, Any] | None:
    """Its `quantization_config`, if that is not thinbit's."""
    config = read_json(folder / huggingface.CONFIG) if (folder / huggingface.CONFIG).is_file() else None
    for place in (config, config.get("text_config")) if isinstance(config, dict) else ():
        found = place.get("quantization_config") if isinstance(place, dict) else None
        if found and not isinstance(found, dict):
            raise ThinbitError(f"{folder}: its quantization_config is not a dictionary. Repair the config.")
        if found:
            return None if found.get("quant_method") == huggingface.METHOD else dict(found)
    for name, method in SIDE_FILES.items() if config else ():
        if (folder / name).is_file() and isinstance(found := read_json(folder / name), dict):
            return {"quant_method": method} | found
    return None


def _method_of(config: Mapping[str, Any]) -> str:
    method = str(config.get("quant_method")).lower().removeprefix("intel/")
    is_modelopt = method.startswith(modelopt.METHOD) or (method == "none" and "quant_algo" in config)
    return modelopt.METHOD if is_modelopt else method


def read(folder: Path, config: Mapping[str, Any] | None, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    """The float model on the meta device, and the `state_dict` that thinbit would have for it.

    An export in which every layer stayed in float has no `config`.
    """
    method = _method_of(config or {})
    if config and method not in FINDERS:
        lacking(folder, f"the quant_method {method!r}, and reads {', '.join(FINDERS)}")
    shards = Shards(weight_files(folder))
    for key in (read_manifest(folder) or {}).get("unused", ()):
        shards.entries.pop(key, None)
    model = huggingface.empty_model(folder, {}, {}, device, float_config=True)
    try:
        found = FINDERS[method](config, shards) if config else Found({})
        if found.has_static_scales:
            differences.drop_scales(shards, found.weights, model.state_dict())
        source = Source(folder, model, shards, found.weights)
        if config and not source.packed:
            raise ThinbitError(f"{folder}: its config says {method}, but no tensor is stored that way. Check both.")
        tensors = _tensors(source, device)
    except NotStreamable as error:
        raise ThinbitError(f"{error}, which thinbit cannot do in a quantized checkpoint.") from error
    except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError, ValueError) as error:
        raise ThinbitError(
            f"{folder}: its quantization_config is damaged ({type(error).__name__}: {first_line(error)}). Repair it."
        ) from error
    if found.notes:
        notes = " ".join(dict.fromkeys(found.notes))
        warnings.warn(f"thinbit: {folder} opens with the same weights. {notes}", stacklevel=4)
    return model, tensors


def _tensors(source: Source, device: torch.device) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    sites = [site for site in find_sites(source.model) if _is_packed(source, site)]
    done = {id(source.state[key_of(each)]) for site in sites for each in site.weights}
    with bar("Reading", len(sites)) as advance:
        for site in sites:
            scheme, weights = source.encoded(site)
            tensors |= {name: each.to(device) for name, each in site_tensors(site, scheme, (), weights).items()}
            for each in site.weights:
                if (order := _order(source, each)) is not None:
                    tensors[f"{each.name}.{ORDER}"] = order.to(device, torch.int32)
            advance()
    for name, like in source.state.items():
        if id(like) not in done:
            if source.is_packed(name):
                lacking(name, "quantized tensors that are not the weights of linear layers or experts")
            tensors[name] = source.floats(name).to(device)
            done.add(id(like))
    return tensors


def _order(source: Source, site: Site) -> Tensor | None:
    """The order in which a weight's columns were read, for each expert if it has any. None if it is the model's."""
    pieces, columns = source.placed[key_of(site)], site.shape[-1]
    natural, orders = torch.arange(columns, device="cpu"), []
    for keys in pieces.keys:
        found = [column_order(source.packed[key].layer, columns) for key in keys]
        first, *others = (natural if order is None else order for order in found)
        if not all(map(first.equal, others)):
            lacking(site.label, "experts whose gate and up differ in their order of columns")
        orders.append(first)
    if all(map(natural.equal, orders)):
        return None
    return torch.stack(orders) if pieces.stacked else orders[0]


def _is_packed(source: Source, site: Site) -> bool:
    found = {key_of(each) in source.placed and source.is_packed(key_of(each)) for each in site.weights}
    if len(found) > 1:
        lacking(site.label, "experts with only one of their weights quantized")
    return found.pop()
