"""Writing a transformers model's weights one after another, in thinbit's format or in compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, suggestion
from thinbit.formats.cutting import cut_rows, share_tensor_scale
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import Stacked
from thinbit.io.checkpoint.restore import site_tensors
from thinbit.io.folder import write_unused
from thinbit.io.foreign import compressed
from thinbit.io.hub import huggingface, names
from thinbit.io.hub.source import key_of
from thinbit.io.shards import ShardWriter
from thinbit.nn.fuse import sibling_sites
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site, find_sites

OWN, COMPRESSED = huggingface.METHOD, compressed.METHOD
TIED = "tied to an embedding, which servers keep in float"
SERVED = {
    *(f"int4:g{group}:sym" for group in (32, 64, 128)),
    *("int8:g128", "int8+int8", "fp8+fp8", "fp8:block+fp8:g128", "nvfp4", "mxfp4"),
}
SERVED_WITHOUT_EXPERTS = {"int4:g32", "int4:g64", "int4:g128", "int8", "int8:g32", "int8:g64", "fp8", "fp8:tensor"}
APART = (
    "vLLM and SGLang need one nvfp4 tensor scale for q/k/v and for gate/up, and compute wrongly with these. Call "
    "thinbit.fuse before quantizing."
)
NAMED = 4


class Writer(Protocol):
    """Its sites are those of a float model on the meta device."""

    notes: list[str]

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None: ...

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None: ...

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None: ...

    def quantization_config(self) -> dict[str, Any] | None: ...


def checked_format(format: object) -> str:
    if format not in (OWN, COMPRESSED):
        hint = suggestion(str(format), (OWN, COMPRESSED))
        raise ThinbitError(f"format: expected '{OWN}' or '{COMPRESSED}', not {format!r}.{hint}")
    return str(format)


class OwnWriter:
    def __init__(self, choices: Mapping[Site, Choice]) -> None:
        self.choices, self.notes = choices, list[str]()

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        out.add(tensors)

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None:
        out.add(site_tensors(site, *self.choices[site], weights))

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        write_unused(out.folder, tensors)

    def quantization_config(self) -> dict[str, Any] | None:
        return {"quant_method": OWN} if self.choices else None


class Servable:
    """Which layers of a float model compressed-tensors can hold, and under which names."""

    def __init__(self, model: Any, skip: Iterable[str] = ()) -> None:
        self.model, self.sites = model, find_sites(model, skip)
        self.siblings = {site.name: group for group in sibling_sites(model, self.sites) for site in group}
        self._pieces = names.place(model, self.stored(model.state_dict()), strict=False)[0]

    def obstacle(self, site: Site, scheme: Scheme) -> str | None:
        for each in site.weights:
            if fault := compressed.obstacle(scheme, each.shape[-1]):
                return fault
            if site.transposed and not site.stacks:
                return "it has no Conv1D layers"
            if (pieces := self.pieces(each)) is None:
                return "transformers rearranges this weight as it saves it"
            if site.stacks and (not pieces.stacked or site.owner.has_bias):
                return f"it holds experts one by one, and {type(site.owner).__name__} is not stored that way"
            parts = len(pieces.keys[0])
            if parts > 1 and scheme.weights.cover == "block" and each.shape[1] // parts % 128:
                return "a block covers rows of both gate and up"
        return None

    def offer(self, *, served: bool) -> Callable[[Site, Scheme], str | None]:
        """Why tuning must not give a scheme to a site of another copy of the model."""
        by_name = {name: site for site in self.sites for name in site.names}

        def refusal(other: Site, scheme: Scheme) -> str | None:
            site = by_name[other.name]
            if is_tied(site):
                return TIED
            if served and not is_served(scheme, experts=bool(site.stacks)):
                return "vLLM does not run these schemes"
            group = self.siblings.get(site.name, [site])
            if served and any(each.reason for each in group):
                return "vLLM fuses it with a layer that stays in float"
            if served and len(group) > 1 and scheme.weights.format.name == "nvfp4":
                return "vLLM fuses it, and needs one nvfp4 tensor scale for all of the layers"
            fault = next(filter(None, (self.obstacle(each, scheme) for each in group)), None)
            return fault and f"not in {COMPRESSED}: {fault}"

        return refusal

    def pieces(self, site: Site) -> names.Pieces | None:
        """What a file calls its weight."""
        return self._pieces.get(key_of(site))

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, dict(tensors)))


class CompressedWriter:
    def __init__(self, model: Any, schemes: Mapping[str, Scheme], dtypes: Mapping[str, torch.dtype] = {}) -> None:
        """Refuses what the format cannot hold.

        `schemes` has the quantized sites by name, and `dtypes` the float tensors to convert, by their stored names.
        """
        self.dtypes, self.unused = dtypes, list[str]()
        self.servable, self.notes = Servable(model), list[str]()
        by_name = {name: site for site in self.servable.sites for name in site.names}
        self.schemes: dict[str, Scheme] = {}
        faults, floats = defaultdict(list), []
        for name, scheme in schemes.items():
            site = by_name[name]
            if is_tied(site) or compressed.as_written(scheme).is_float:
                floats.append(name)
            elif fault := self.servable.obstacle(site, scheme):
                faults[f"{scheme}: {fault}"].append(name)
            else:
                self.schemes[name] = compressed.as_written(scheme)
        experts = {name: scheme for name, scheme in self.schemes.items() if by_name[name].stacks}
        if len(set(experts.values())) > 1:
            faults["experts of several schemes: transformers would decode them all as the first"] = list(experts)
        if faults:
            listing = "; ".join(f"{_some(layers)} ({fault})" for fault, layers in faults.items())
            raise ThinbitError(f"{COMPRESSED} cannot hold {listing}. Give those layers another scheme, or skip them.")
        if floats:
            self.notes.append(f"Written as floats of the same values, since servers keep them so: {_some(floats)}.")
        groups = {group[0].name: group for group in self.servable.siblings.values()}
        if unlike := [name for name, group in groups.items() if len({self.schemes.get(s.name) for s in group}) > 1]:
            self.notes.append(
                f"vLLM and SGLang fuse q/k/v and gate/up, and refuse them where their schemes differ: {_some(unlike)}."
            )
        self._waiting: dict[str, Encoded] = {}

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in self.servable.stored(tensors).items():
            out.add({key: tensor.to(self.dtypes.get(key, tensor.dtype))})

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        """Among the others, where a server looks for an MTP head."""
        self.unused = [key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.dim() > 1]
        out.add(tensors)

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None:
        if (scheme := self.schemes.get(site.name)) is None:
            tables = [name for name in site.names if isinstance(self.servable.model.get_submodule(name), nn.Embedding)]
            for each, weight in zip(site.weights, weights, strict=True):
                values, key = weight.decode(each.weight.dtype), f"{tables[0]}.weight" if tables else key_of(each)
                self.add_floats(out, {key: values.mT if each.transposed else values})
            return
        group = [each for each in self.servable.siblings.get(site.name, ()) if self.schemes.get(each.name) == scheme]
        if scheme.weights.format.name != "nvfp4" or len(group) < 2:
            for each, weight in zip(site.weights, weights, strict=True):
                self._write(out, each, scheme, weight)
            return
        self._waiting[site.name] = weights[0]
        if all(each.name in self._waiting for each in group):
            own = [self._waiting.pop(each.name) for each in group]
            if (shared := share_tensor_scale(own)) is None and APART not in self.notes:
                self.notes.append(APART)
            for each, weight in zip(group, shared or own, strict=True):
                self._write(out, each, scheme, weight)

    def quantization_config(self) -> dict[str, Any] | None:
        targets, ignored = defaultdict[Scheme, list[str]](list), []
        for site in self.servable.sites:
            if (scheme := self.schemes.get(site.name)) is not None:
                targets[scheme] += self._targets(site)
            elif len(site.shape) == 2 or site.stacks:  # a server may build a router as a linear layer
                ignored += [*self._targets(site), *site.names]
        # A server matches a fused layer by its class before its parts' names, so only one scheme can go by class.
        if len(targets) == 1:
            head = self.servable.model.get_output_embeddings()
            heads = [site.name for site in self.servable.sites if site.owner is head and site.name in self.schemes]
            targets[next(iter(targets))] = ["Linear", *heads]
        groups = [compressed.group_of(scheme, each) for scheme, each in targets.items()]
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": COMPRESSED,
            "quantization_status": "compressed",
            "format": next(iter(formats)) if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": list(dict.fromkeys([*ignored, *self.unused])),
            "kv_cache_scheme": None,
        }
        return config if groups else None

    def _targets(self, site: Site) -> list[str]:
        """The file's names, and the model's where transformers has renamed a layer since."""
        found = [] if site.stacks else [site.name]
        for pieces in filter(None, map(self.servable.pieces, site.weights)):
            for name in (key.removesuffix(".weight") for key in pieces.keys[0]):
                before, _, last = name.rpartition(".0.")
                found.append(rf"re:{re.escape(before)}\.\d+\.{re.escape(last)}$" if pieces.stacked else name)
        return list(dict.fromkeys(found))

    def _write(self, out: ShardWriter, site: Site, scheme: Scheme, weight: Encoded) -> None:
        pieces = self.servable.pieces(site)
        assert pieces is not None
        for index, keys in enumerate(pieces.keys):
            matrix = weight[index] if isinstance(weight, Stacked) else weight
            rows = matrix.shape[0] // len(keys)
            for place, key in enumerate(keys):
                piece = cut_rows(matrix, place * rows, (place + 1) * rows)
                tensors = compressed.tensors_of(scheme, piece, site.weight.dtype)
                out.add({key.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()})


def is_served(scheme: Scheme, *, experts: bool) -> bool:
    """Whether vLLM's compressed-tensors code has a method for it."""
    if scheme.weights.sparse or scheme.accumulation:  # it would run neither as it was timed
        return False
    name = str(compressed.as_written(scheme))
    return name in SERVED or (name in SERVED_WITHOUT_EXPERTS and not experts)


def is_tied(site: Site) -> bool:
    return any(isinstance(module, nn.Embedding) for module in site.modules)


def _some(layers: Sequence[str]) -> str:
    return ", ".join(layers[:NAMED]) + (f" and {len(layers) - NAMED} more" if len(layers) > NAMED else "")
