"""What a compressed-tensors checkpoint can hold of one model, and which of that vLLM runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.schemes import BLOCK, Scheme, parse
from thinbit.io.checkpoint import vllm
from thinbit.io.foreign import compressed
from thinbit.io.hub import names
from thinbit.io.hub.source import key_of
from thinbit.models.causal import is_language_model
from thinbit.nn.sites import Site, find_sites

TIED = "tied to an embedding, which servers keep in float"
IN_FLOAT = "vLLM keeps it in float"
BESIDE_MXFP4 = "beside MXFP4 experts, servers take every other layer in float"
FUSED_WITH_FLOAT = "vLLM fuses it with a layer that stays in float"


class Servable:
    """Its sites are those of a float model, which may be on the meta device."""

    def __init__(self, model: Any, skip: Iterable[str] = ()) -> None:
        self.model, self.sites = model, find_sites(model, skip)
        self.by_name = {name: site for site in self.sites for name in site.names}
        text = model.config.get_text_config()
        self.architecture = vllm.ARCHITECTURES.get(text.model_type, vllm.Architecture())
        self.fused = self.fused_groups(self.sites)
        self.siblings = {site: group for group in self.fused for site in group}
        self.expert_names, self.expert_note = vllm.expert_names(self.architecture)
        self._pieces = names.place(model, self.stored(model.state_dict()), strict=False)[0]
        self._language = {*model.modules()}
        self._float_head = None
        if text is not model.config and is_language_model(model):
            self._language = {*model.get_decoder().modules()}
            self._float_head = model.get_output_embeddings()  # vLLM renames it, and then finds no scheme for it

    def fused_groups(self, sites: Sequence[Site]) -> list[list[Site]]:
        """The layers that vLLM runs as one GEMM. `sites` may be those of another copy of the model."""
        by_name = {site.name: site for site in sites if len(site.shape) == 2}
        groups = []
        for parent in dict.fromkeys(name.rpartition(".")[0] for name in by_name):
            for children in (*self.architecture.fused, *vllm.FUSED):
                members = [f"{parent}.{child}" for child in children]
                if all(name in by_name for name in members):
                    groups.append([by_name.pop(name) for name in members])
        return groups

    def why_float(self, site: Site, *, experts_quantized: bool) -> str | None:
        """Why every export leaves it in float."""
        if any(isinstance(module, nn.Embedding) for module in site.modules):
            return TIED if len(site.modules) > 1 else IN_FLOAT
        if site.owner is self._float_head or _is_called(site, (*vllm.GATES, *self.architecture.floats)):
            return IN_FLOAT
        if site.kernel_size:
            return f"{compressed.METHOD} has no layout for a convolution"
        if site.owner not in self._language:
            return "outside the language model, where vLLM keeps many layers in float"
        if self.architecture.mxfp4_experts:
            return BESIDE_MXFP4 if experts_quantized and not site.stacks else None
        if site.stacks and not names.can_split(site.owner):
            return f"{compressed.METHOD} has no layout for {type(site.owner).__name__}"
        return None

    def obstacle(self, site: Site, scheme: Scheme) -> str | None:
        """Why the format cannot hold it."""
        if site.stacks and self.architecture.mxfp4_experts:
            if compressed.as_written(scheme) != parse("mxfp4"):
                return "servers take this model's experts only in mxfp4"
        elif site.transposed and not site.stacks:
            return "it has no Conv1D layers"
        for each in site.weights:
            if fault := compressed.obstacle(scheme, each.shape[-1]):
                return fault
            if (pieces := self.pieces(each)) is None:
                return "transformers rearranges this weight as it saves it"
            parts = len(pieces.keys[0])
            if parts > 1 and scheme.weights.cover == "block" and each.shape[1] // parts % BLOCK:
                return "a block covers rows of both gate and up"
        return None

    def objection(self, site: Site, scheme: Scheme) -> str | None:
        """Why vLLM cannot run this layer in a scheme that it has."""
        if _is_called(site, self.architecture.floats_if_served):
            return IN_FLOAT
        if scheme.weights.cover != "block":
            return None
        if site.owner is self.model.get_output_embeddings():
            return "vLLM loads no block scales for the head"
        if any(each.shape[0] % BLOCK for each in self.siblings.get(site, [site])[:-1]):
            return f"vLLM fuses it, and needs multiples of {BLOCK} rows for block scales"
        return None

    def left_in_float(self, schemes: Mapping[str, Scheme], *, served: bool) -> dict[str, str]:
        """Those of the named layers that an export does not quantize, with the reasons.

        With `served`, vLLM must run the rest, so a scheme that it lacks is refused.
        """
        sites = {self.by_name[name]: scheme for name, scheme in schemes.items()}
        experts = any(site.stacks for site in sites)
        reasons = {site: reason for site in sites if (reason := self.why_float(site, experts_quantized=experts))}
        if served:
            rest = {site: scheme for site, scheme in sites.items() if site not in reasons}
            self._check_model()
            _check_schemes(rest)
            reasons |= {site: why for site, scheme in rest.items() if (why := self.objection(site, scheme))}
            kept = sites.keys() - reasons.keys()
            reasons |= {site: FUSED_WITH_FLOAT for site in kept if not kept.issuperset(self.siblings.get(site, ()))}
        return {name: reasons[self.by_name[name]] for name in schemes if self.by_name[name] in reasons}

    def objections(self, schemes: Mapping[Site, Scheme]) -> dict[str, list[str]]:
        """Why vLLM would not run an export of these quantized layers, each reason with its layers."""
        if not vllm.has_model(self.model):
            return {"it has no such model": [type(self.model).__name__]}
        found = defaultdict(list)
        for site, scheme in schemes.items():
            if not vllm.runs(scheme, experts=bool(site.stacks)):
                found[f"it lacks {scheme}{' for experts' if site.stacks else ''}"].append(site.name)
            elif why := self.objection(site, scheme):
                found[why].append(site.name)
            elif any(each not in schemes for each in self.siblings.get(site, ())):
                found[FUSED_WITH_FLOAT].append(site.name)
        return found

    def offer(self, *, served: bool) -> Callable[[Site, Scheme], str | None]:
        """Why tuning must not give a scheme to a site of another copy of the model."""
        if served:
            self._check_model()
        experts = any(site.stacks and not site.reason for site in self.sites)

        def refusal(other: Site, scheme: Scheme) -> str | None:
            site = self.by_name[other.name]
            group = self.siblings.get(site, [site])
            if why := self.why_float(site, experts_quantized=experts):
                return why
            if served and not vllm.runs(scheme, experts=bool(site.stacks)):
                return "vLLM does not run these schemes"
            if served and any(each.reason for each in group):
                return FUSED_WITH_FLOAT
            if served and (why := self.objection(site, scheme)):
                return why
            if len(group) > 1 and scheme.weights.format.has_tensor_scale:
                return "vLLM fuses it, and needs one nvfp4 tensor scale for all of the layers"
            fault = next(filter(None, (self.obstacle(each, scheme) for each in group)), None)
            return fault and f"not in {compressed.METHOD}: {fault}"

        return refusal

    def pieces(self, weight: Site) -> names.Pieces | None:
        """What an export calls a quantized weight. Servers take experts one by one, however the source stores them."""
        pieces = self._pieces.get(key_of(weight))
        if pieces is None or not self.is_split(weight):
            return pieces
        before, found, _ = pieces.keys[0][0].rpartition(".experts.")
        prefix = f"{before}.experts" if found else weight.name.rpartition(".")[0]
        parts = self.expert_names[2:] if weight.attribute == "down_proj" else self.expert_names[:2]
        keys = [[f"{prefix}.{index}.{part}.weight" for part in parts] for index in range(weight.shape[0])]
        return names.Pieces(keys, stacked=True)

    def is_split(self, weight: Site) -> bool:
        """Whether the export stores experts one by one that the source stores as one tensor."""
        pieces = self._pieces.get(key_of(weight))
        return (
            len(weight.shape) == 3
            and names.can_split(self.model.get_submodule(key_of(weight).rpartition(".")[0]))
            and bool(pieces and not pieces.stacked)
        )

    def stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, dict(tensors)))

    def _check_model(self) -> None:
        if not vllm.has_model(self.model):
            raise ThinbitError(
                f"`server`: vLLM does not run {type(self.model).__name__}. Leave it out. With "
                f"format='{compressed.METHOD}', the same format is written for other readers."
            )


def _check_schemes(schemes: Mapping[Site, Scheme]) -> None:
    for site, scheme in schemes.items():
        if not vllm.runs(scheme, experts=bool(site.stacks)):
            kind, known = ("experts", vllm.FOR_EXPERTS) if site.stacks else ("linear layers", vllm.FOR_LINEAR)
            raise ThinbitError(f"{site.label}: vLLM does not run {kind} in {scheme}. Use one of {', '.join(known)}.")


def _is_called(site: Site, endings: Iterable[str]) -> bool:
    return any(f".{site.name}".endswith(f".{ending}") for ending in endings)
