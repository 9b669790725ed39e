"""Opening another library's quantized checkpoint as thinbit's layers, with the same values."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinbit.errors import ThinbitError, first_line
from thinbit.files import read_json
from thinbit.io.checkpoint.restore import site_tensors
from thinbit.io.folder import read_manifest, weight_files
from thinbit.io.foreign import compressed, floats, gptq
from thinbit.io.foreign.packed import Packed, lacking
from thinbit.io.hub import huggingface
from thinbit.io.hub.names import NotStreamable
from thinbit.io.hub.source import Source, key_of
from thinbit.io.shards import Shards
from thinbit.nn.sites import Site, find_sites
from thinbit.progress import bar

FINDERS: dict[str, Callable[[Mapping[str, Any], Shards], dict[str, Packed]]] = {
    compressed.METHOD: compressed.find,
    "fp8": floats.find_fp8,
    "mxfp4": floats.find_mxfp4,
    "gptq": gptq.find_gptq,
    "awq": gptq.find_awq,
}


def foreign_config(folder: Path) -> dict[str, Any] | None:
    """Its `quantization_config`, if that is not thinbit's."""
    config = read_json(folder / huggingface.CONFIG) if (folder / huggingface.CONFIG).is_file() else None
    for place in (config, config.get("text_config")) if isinstance(config, dict) else ():
        found = place.get("quantization_config") if isinstance(place, dict) else None
        if found and not isinstance(found, dict):
            raise ThinbitError(f"{folder}: its quantization_config is not a dictionary. Repair the config.")
        if found and found.get("quant_method") != huggingface.METHOD:
            return dict(found)
    return None


def read(folder: Path, config: Mapping[str, Any] | None, device: torch.device) -> tuple[Any, dict[str, Tensor]]:
    """The float model on the meta device, and the `state_dict` that thinbit would have for it.

    An export in which every layer stayed in float has no `config`.
    """
    method = str((config or {}).get("quant_method"))
    if config and method not in FINDERS:
        lacking(folder, f"the quant_method {method!r}, and reads {', '.join(FINDERS)}")
    shards = Shards(weight_files(folder))
    for key in (read_manifest(folder) or {}).get("unused", ()):
        shards.entries.pop(key, None)
    model = huggingface.empty_model(folder, {}, {}, device, float_config=True)
    try:
        source = Source(folder, model, shards, FINDERS[method](config, shards) if config else {})
        if config and not source.packed:
            raise ThinbitError(f"{folder}: its config says {method}, but no tensor is stored that way. Check both.")
        return model, _tensors(source, device)
    except NotStreamable as error:
        raise ThinbitError(f"{error}, which thinbit cannot do in a quantized checkpoint.") from error
    except (KeyError, TypeError, AttributeError, ZeroDivisionError, ValueError) as error:
        raise ThinbitError(
            f"{folder}: its quantization_config is damaged ({type(error).__name__}: {first_line(error)}). Repair it."
        ) from error


def _tensors(source: Source, device: torch.device) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    sites = [site for site in find_sites(source.model) if _is_packed(source, site)]
    done = {id(source.state[key_of(each)]) for site in sites for each in site.weights}
    with bar("Reading", len(sites)) as advance:
        for site in sites:
            scheme, weights = source.encoded(site)
            tensors |= {name: each.to(device) for name, each in site_tensors(site, scheme, (), weights).items()}
            advance()
    for name, like in source.state.items():
        if id(like) not in done:
            if source.is_packed(name):
                lacking(name, "quantized tensors that are not the weights of linear layers or experts")
            tensors[name] = source.floats(name).to(device)
            done.add(id(like))
    return tensors


def _is_packed(source: Source, site: Site) -> bool:
    found = {key_of(each) in source.placed and source.is_packed(key_of(each)) for each in site.weights}
    if len(found) > 1:
        lacking(site.label, "experts with only one of their weights quantized")
    return found.pop()
