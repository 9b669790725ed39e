"""Writing a transformers model's weights one after another, for servers: in compressed-tensors, or gpt-oss's MXFP4."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, listing, some
from thinbit.formats.cutting import cut_rows, densify, share_tensor_scale
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import Stacked
from thinbit.io.checkpoint import vllm
from thinbit.io.checkpoint.servable import Servable
from thinbit.io.foreign import compressed
from thinbit.io.hub.source import key_of
from thinbit.io.shards import ShardWriter
from thinbit.nn.sites import Site

APART = (
    "vLLM and SGLang need one nvfp4 tensor scale for layers that they fuse, such as q/k/v, so those whose scales "
    "differ are written as floats of the same values. Call thinbit.fuse before quantizing, or use thinbit quantize."
)
SPLIT = "The experts are stored one by one, as servers and thinbit take them. transformers cannot open them that way."
MTP = r"re:(.*\.)?mtp\..*"


class CompressedWriter:
    def __init__(self, model: Any, schemes: Mapping[str, Scheme], dtypes: Mapping[str, torch.dtype] = {}) -> None:
        """Refuses what the format cannot hold, and what vLLM would load with wrong weights.

        `schemes` has the quantized sites by name, and `dtypes` the float tensors to convert, by their stored names.
        """
        self.dtypes, self.unused = dtypes, list[str]()
        self.servable = servable = Servable(model)
        floats = servable.left_in_float(schemes, served=False)
        floats |= {name: "" for name, scheme in schemes.items() if compressed.as_written(scheme).is_float}
        quantized = {servable.by_name[name]: scheme for name, scheme in schemes.items() if name not in floats}
        self.schemes = {site: compressed.as_written(scheme) for site, scheme in quantized.items()}
        experts = [site for site in quantized if site.stacks]
        self.in_openai_layout = bool(experts) and servable.architecture.mxfp4_experts
        if faults := self._faults(quantized):
            raise ThinbitError(
                f"{compressed.METHOD} cannot hold {listing(faults)}. Give those layers another scheme, or skip them."
            )
        objections = servable.objections(self.schemes)
        self.served = not objections
        """vLLM runs it."""
        self.notes = list[str]()
        if floats:
            self.notes.append(f"Written as floats of the same values, since servers keep them so: {some([*floats])}.")
        if objections:
            self.notes.append(f"vLLM does not run this export: {listing(objections)}.")
        elif not self.in_openai_layout and any(scheme.weights.format.name == "mxfp4" for scheme in quantized.values()):
            self.notes.append(vllm.MXFP4_ACTIVATIONS)
        always_split = servable.architecture.always_split and bool(self.schemes)
        self._split = {key_of(each): each for site in servable.sites for each in site.stacks if always_split}
        if not always_split and any(servable.is_split(site.stacks[0]) for site in experts):
            self.notes += filter(None, (SPLIT, servable.expert_note))
        self._waiting: dict[Site, Encoded] = {}

    def _faults(self, quantized: Mapping[Site, Scheme]) -> dict[str, list[str]]:
        faults = defaultdict(list)
        for site, scheme in quantized.items():
            if fault := self.servable.obstacle(site, scheme):
                faults[f"{scheme}: {fault}"].append(site.name)
        experts = [site for site in self.servable.sites if site.stacks]
        if len({self.schemes[site] for site in experts if site in self.schemes}) > 1:
            fault = "experts of several schemes: transformers would decode them all as the first"
            faults[fault] = [site.name for site in experts if site in self.schemes]
        if self.in_openai_layout and (floats := [site.name for site in experts if site not in self.schemes]):
            faults["float experts beside others in mxfp4: servers take all or none"] = floats
        for group in self.servable.fused:
            if len({self.schemes[site] for site in group if site in self.schemes}) > 1:
                fault = "several schemes in layers that vLLM fuses, and would load with wrong weights"
                faults[fault] += [site.name for site in group]
        return faults

    def add_floats(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        for name in sorted(tensors.keys() & self._split.keys()):
            pieces = self.servable.pieces(self._split[name])
            assert pieces is not None
            for keys, matrix in zip(pieces.keys, tensors[name].mT, strict=True):
                out.add({key: part.contiguous() for key, part in zip(keys, matrix.chunk(len(keys)), strict=True)})
        whole = {name: tensor for name, tensor in tensors.items() if name not in self._split}
        for key, tensor in self.servable.stored(whole).items():
            out.add({key: tensor.to(self.dtypes.get(key, tensor.dtype))})

    def add_unused(self, out: ShardWriter, tensors: Mapping[str, Tensor]) -> None:
        """Among the others, where a server looks for an MTP head."""
        self.unused = [key.removesuffix(".weight") for key, tensor in tensors.items() if tensor.dim() > 1]
        if any(re.match(MTP.removeprefix("re:"), key) for key in tensors):
            self.unused.append(MTP)
        out.add(tensors)

    def add(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None:
        site = self.servable.by_name[site.name]
        scheme = self.schemes.get(site)
        group = [each for each in self.servable.siblings.get(site, ()) if each in self.schemes]
        if scheme is None or not scheme.weights.format.has_tensor_scale or len(group) < 2:
            self._write(out, site, weights)
            return
        self._waiting[site] = weights[0]
        if all(each in self._waiting for each in group):
            own = [self._waiting.pop(each) for each in group]
            if (shared := share_tensor_scale(own)) is None:
                self.schemes = {each: scheme for each, scheme in self.schemes.items() if each not in group}
                self.notes += [] if APART in self.notes else [APART]
            for each, weight in zip(group, shared or own, strict=True):
                self._write(out, each, [weight])

    def quantization_config(self) -> dict[str, Any] | None:
        targets, ignored = defaultdict[Scheme, list[str]](list), []
        for site in self.servable.sites:
            if (scheme := self.schemes.get(site)) is not None:
                targets[scheme] += self._targets(site)
            elif (
                len(site.shape + site.kernel_size) == 2 or site.stacks
            ):  # a server may build a router as a linear layer
                ignored += [*self._targets(site), *site.names]
        if self.in_openai_layout:
            return {"quant_method": "mxfp4", "modules_to_not_convert": list(dict.fromkeys(ignored))}
        # A server matches a fused layer by its class before its parts' names, so only one scheme can go by class.
        if len(targets) == 1:
            head = self.servable.model.get_output_embeddings()
            heads = [name for site in self.schemes if site.owner is head for name in self._targets(site)]
            targets[next(iter(targets))] = ["Linear", *heads]
        groups = [compressed.group_of(scheme, each) for scheme, each in targets.items()]
        formats = {group["format"] for group in groups}
        config = {
            "quant_method": compressed.METHOD,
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
        # vLLM has its own names around the layer's number, and translates a plain name but not a pattern.
        if site.stacks and (layer := re.search(r"\blayers\.\d+\.", site.name)):
            found.append(rf"re:(.*\.)?{re.escape(layer[0])}(\w+\.)?experts\.\d+\.({'|'.join(vllm.EXPERT_LAYERS)})$")
        return list(dict.fromkeys(found))

    def _write(self, out: ShardWriter, site: Site, weights: Sequence[Encoded]) -> None:
        tables = [name for name in site.names if isinstance(self.servable.model.get_submodule(name), nn.Embedding)]
        for each, weight in zip(site.weights, weights, strict=True):
            if site not in self.schemes:
                values, key = weight.decode(each.weight.dtype), f"{tables[0]}.weight" if tables else key_of(each)
                self.add_floats(out, {key: each.as_stored(values)})
            elif self.in_openai_layout:
                self._write_openai(out, each, weight)
            else:
                self._write_compressed(out, each, self.schemes[site], weight)

    def _write_compressed(self, out: ShardWriter, site: Site, scheme: Scheme, weight: Encoded) -> None:
        pieces = self.servable.pieces(site)
        assert pieces is not None
        for index, keys in enumerate(pieces.keys):
            matrix = weight[index] if isinstance(weight, Stacked) else weight
            rows = matrix.shape[0] // len(keys)
            for place, key in enumerate(keys):
                piece = cut_rows(matrix, place * rows, (place + 1) * rows)
                tensors = compressed.tensors_of(scheme, piece, site.weight.dtype)
                out.add({key.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()})

    def _write_openai(self, out: ShardWriter, site: Site, weight: Encoded) -> None:
        """All experts in two tensors. The codes have a last dimension for the 16 bytes of each group."""
        assert isinstance(weight, Stacked)
        experts = [densify(weight[index]).parts for index in range(site.shape[0])]
        codes, scales = (torch.stack([parts[name] for parts in experts]) for name in ("codes", "scales"))
        out.add({f"{key_of(site)}_blocks": codes.unflatten(-1, (-1, 16)), f"{key_of(site)}_scales": scales})
