"""What `optimize` was given: a pipeline's transformer and text encoders, and which layers are worth quantizing."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from thinbit.compat.diffusers import has_cpu_offload, hook_names
from thinbit.errors import ThinbitError, located
from thinbit.formats.schemes import Scheme
from thinbit.io.hub.classes import import_diffusers
from thinbit.kernels.gemm.registry import KERNELS
from thinbit.nn.patch import Owner, owner_of
from thinbit.nn.sites import Reason, Site, find_sites, inside_wrappers, is_linear, unwrap

OUTSIDE = "outside the blocks: small and sensitive"
JOINED = (
    ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    ("attention.to_q", "attention.to_k", "attention.to_v"),
    ("feed_forward.w1", "feed_forward.w3"),
)
"""Within a block, the layers whose input is quantized once if they share a scheme. All but proj_mlp are one GEMM."""
MOVING_HOOKS = {"group_offloading": "group offloading", "layerwise_casting": "layerwise casting"}
"""diffusers' names for hooks that keep the weights elsewhere, or in another form, between calls."""


@dataclass(frozen=True)
class Target:
    transformer: nn.Module
    pipeline: Any = None

    @property
    def device(self) -> torch.device:
        return next(self.transformer.parameters()).device

    def text_encoders(self) -> dict[str, nn.Module]:
        if self.pipeline is None:
            raise ThinbitError("text_encoder: a bare transformer has none. Pass the whole pipeline.")
        found = {
            name: unwrap(part)
            for name, part in sorted(self.pipeline.components.items())
            if name.startswith("text_encoder") and isinstance(part, nn.Module)
        }
        if not found:
            raise ThinbitError("text_encoder: this pipeline has none. Load it with one, or leave the argument out.")
        for name, model in found.items():
            _check_modules(name, model)
        return found

    def check_measurable(self) -> None:
        """The search calls the transformer outside its pipeline, one recorded step at a time."""
        if getattr(self.transformer, "is_cache_enabled", False):
            raise ThinbitError(
                "'auto' cannot measure a transformer whose cache skips work. Call its disable_cache(), and turn the "
                "cache on after optimize."
            )
        if has_cpu_offload(self.transformer):
            raise ThinbitError(
                "'auto' needs the transformer to stay on its device. Call enable_model_cpu_offload after optimize."
            )

    def further_transformers(self) -> dict[str, "Target"]:
        """Such as Wan 2.2's `transformer_2`, which takes the last steps."""
        parts = self.pipeline.components if self.pipeline is not None else {}
        found = {}
        for name, part in sorted(parts.items()):
            if name.startswith("transformer_") and isinstance(part, nn.Module):
                with located(name):
                    found[name] = replace(open_target(part), pipeline=self.pipeline)
        return {name: each for name, each in found.items() if each.transformer is not self.transformer}


def open_target(given: object) -> Target:
    diffusers = import_diffusers("optimize")
    pipeline = given if isinstance(given, diffusers.DiffusionPipeline) else None
    denoiser = getattr(pipeline, "transformer", getattr(pipeline, "unet", None))
    model = inside_wrappers(given if pipeline is None else denoiser)
    name = type(given).__name__
    if "UNet" in type(model).__name__:
        raise ThinbitError(
            f"{name}: denoises with a UNet, and optimize takes transformers such as PixArt, FLUX and SD3. "
            "For a UNet's linear layers, use thinbit.quantize(pipeline.unet, scheme)."
        )
    if not isinstance(model, diffusers.ModelMixin) or not block_lists(model):
        raise ThinbitError(
            f"{name}: is neither a diffusers transformer nor a pipeline with one. Pass one of those, or use "
            "thinbit.quantize for any other model."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ThinbitError(
            f"{name}: has weights on the meta device. Load them first, and turn offloading on after optimize."
        )
    _check_modules(name, model)
    return Target(model, pipeline)


def _check_modules(name: str, model: nn.Module) -> None:
    for module in model.modules():
        if owner_of(module) is Owner.TRAINING:
            raise ThinbitError(
                f"{name}: is converted for training, which optimize would undo. Undo that first, with "
                "thinbit.train.convert(model, 'bf16')."
            )
        for key in MOVING_HOOKS.keys() & hook_names(module):
            raise ThinbitError(
                f"{name}: has {MOVING_HOOKS[key]} on, which hides its weights. Start again, and turn that on after "
                "optimize."
            )


def block_lists(transformer: nn.Module) -> list[str]:
    """The names of the lists that hold the repeated blocks. FLUX.3 has a dict of such lists, by modality."""
    children = [*transformer.named_children()]
    dicts = [(name, child) for name, child in children if isinstance(child, nn.ModuleDict)]
    children += [(f"{name}.{key}", inner) for name, child in dicts for key, inner in child.items()]
    return [
        name
        for name, child in children
        if isinstance(child, nn.ModuleList)
        and any(not is_linear(block) and any(map(is_linear, block.modules())) for block in child)
    ]


def block_sites(transformer: nn.Module, skip: Iterable[str] | str) -> list[Site]:
    """Every site, with a `reason` on the float ones that gain too little for their error."""
    sites, lists = find_sites(transformer, skip), tuple(f"{name}." for name in block_lists(transformer))
    for site in sites:
        inside = site.name.startswith(lists)
        if site.reason is None and not inside:
            site.reason = OUTSIDE
        elif site.reason == Reason.POINTWISE and inside and _is_in_transformer_block(transformer, site):
            site.reason = None
    return sites


def _is_in_transformer_block(transformer: nn.Module, site: Site) -> bool:
    """A convolutional ControlNet has lists of blocks too, but attention is never their own child."""
    block, _ = _block_and_rest(site)
    children = transformer.get_submodule(block).children() if block else ()
    return any("Attention" in type(child).__name__ for child in children)


def _block_and_rest(site: Site) -> tuple[str, str]:
    """Its name, cut after the first index. Both are empty for a site that is in no block."""
    parts = re.fullmatch(r"(.+?\.\d+)\.(.+)", site.name)
    return (parts[1], parts[2]) if parts else ("", "")


def joined_sites(sites: Sequence[Site]) -> list[list[Site]]:
    groups: dict[tuple[str, int], list[Site]] = {}
    for site in sites:
        block, inner = _block_and_rest(site)
        for kind, names in enumerate(JOINED):
            if inner in names:
                groups.setdefault((block, kind), []).append(site)
    return list(groups.values())


def sparse_twin(scheme: Scheme) -> Scheme | None:
    """None if no device has a kernel for it. Pruning would then cost accuracy and gain nothing."""
    twin = replace(scheme, weights=replace(scheme.weights, sparse=True))
    return twin if any(kernel.device and kernel.serves(twin) for kernel in KERNELS.values()) else None


def sparsified(scheme: Scheme) -> Scheme:
    twin = sparse_twin(scheme)
    if twin is None:
        raise ThinbitError(
            f"sparsify: no kernel multiplies 2:4 weights in '{scheme}'. Use 'fp8+fp8' or 'int8+int8', or leave it off."
        )
    return twin
