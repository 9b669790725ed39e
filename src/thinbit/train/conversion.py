"""Deciding which layers and blocks of a model train in low precision, and converting them in place."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from thinbit.compat.modules import own_parameters
from thinbit.errors import ThinbitError
from thinbit.kernels.training_backend import why_emulated
from thinbit.models.decoder import UnsupportedError
from thinbit.models.families import BLOCK_SUFFIX, FAMILIES, MODEL_SUFFIX, trains_fused
from thinbit.nn.convert import keep_calls, release_calls
from thinbit.nn.patch import Owner, has_replaced_forward, is_converted, owner_of, patch, unpatch
from thinbit.nn.plan import Layer, Plan, describe_site
from thinbit.nn.sites import Reason, Site, find_sites, is_linear, unwrap
from thinbit.nn.slices import Slice
from thinbit.train import attention, block, loss, weight_cache
from thinbit.train.linear import RECIPE, is_whole, recipe_of, rounded_linear
from thinbit.train.recipes import FP8_MIN_FEATURES, Recipe, recipe_named


def convert(
    model: nn.Module,
    recipe: str,
    *,
    skip: Iterable[str] | str = (),
    min_features: int | None = None,
    stochastic_rounding: bool = False,
    fuse_loss: bool = True,
) -> Plan:
    """Makes the model's linear layers quantize the operands of their forward and both backward GEMMs, in place.

    The parameters and the `state_dict` stay as they are. A later call replaces an earlier one.

    Args:
        recipe: "fp8", "fp8:row", "mxfp8", "mxfp6" or "mxfp4". "bf16" undoes a conversion.
        skip: Whole dotted names or globs of modules to leave as they are.
        min_features: A GEMM with fewer inputs or outputs stays in float. The default is 512, or 0 for MX.
        stochastic_rounding: For an MX recipe's gradients, which then have no bias.
        fuse_loss: In training, a Llama-family model that gets `labels` returns its loss without any logits.
    """
    model = unwrap(model)
    chosen = _checked(recipe, min_features, stochastic=stochastic_rounding)
    sites = find_sites(model, skip)
    _check_model(model, sites, chosen)
    if min_features is None:
        min_features = FP8_MIN_FEATURES if chosen and chosen.is_fp8 else 0
    reasons = _reasons_to_stay(model, sites, chosen)
    open_layers = {module for site in sites if reasons[site] is None for module in site.modules}
    blocks, unfused = _fusable_blocks(model, open_layers, min_features)
    fused = {layer for each in blocks.values() for layer in each.linears()}
    for site in sites:
        if reasons[site] is None and min(site.shape) < min_features and fused.isdisjoint(site.modules):
            reasons[site] = f"too small to gain: under {min_features} features on one side"

    _undo(model)
    if chosen is None:
        return Plan(tuple(replace(describe_site(site), reason=reasons[site]) for site in sites))
    converted = [site for site in sites if reasons[site] is None]
    weight_cache.watch_optimizers()
    for site in converted:
        for layer in site.modules:
            patch(layer, Owner.TRAINING, rounded_linear)
            setattr(layer, RECIPE, chosen)
        keep_calls(site)
    for layer in blocks:
        patch(layer, Owner.TRAINING, block.fused_block)
    notes = _block_notes(list(blocks.values()), unfused, converted)
    if fuse_loss:
        notes += _fuse_losses(model)
    notes += _recipe_notes(chosen, converted)
    return Plan(tuple(_row(site, chosen, reasons[site]) for site in sites), notes=tuple(notes))


def is_fused(model: nn.Module) -> bool:
    """Whether `convert` has fused any of its blocks."""
    return any(trains_fused(each, BLOCK_SUFFIX) and is_converted(each) for each in model.modules())


def is_emulated(model: nn.Module) -> bool:
    """Whether any converted layer has an MX recipe, or is on a device without FP8 kernels."""
    layers: list[Any] = list(model.modules())
    return any(
        not recipe.is_fp8 or (not layer.weight.is_meta and why_emulated(layer.weight.device))
        for layer in layers
        if (recipe := recipe_of(layer))
    )


def _checked(name: str, min_features: object, *, stochastic: bool) -> Recipe | None:
    recipe = recipe_named(name)
    if min_features is not None and (type(min_features) is not int or min_features < 0):
        raise ThinbitError(f"min_features: must be a whole number that is zero or more, not {min_features!r}.")
    if stochastic and (recipe is None or recipe.is_fp8):
        raise ThinbitError(f"stochastic_rounding: only the MX recipes have it, not '{name}'. Leave it out.")
    return recipe and replace(recipe, stochastic=bool(stochastic))


def _check_model(model: nn.Module, sites: list[Site], recipe: Recipe | None) -> None:
    for site in sites:
        if site.quantized and site.reason is None:
            raise ThinbitError(
                f"{site.label}: is quantized, so it has no float weight to train. Start from the float model, or pass "
                "skip=[...]."
            )
    for name, module in model.named_modules():
        if recipe and owner_of(module) is Owner.DIFFUSION:
            raise ThinbitError(
                f"{name or 'model'}: has the inference forward of {Owner.DIFFUSION.value}. Load it again to train it."
            )
        if isinstance(module, Slice):
            raise ThinbitError(
                f"{name}: is part of a layer that thinbit.fuse made. Convert the model as it was before."
            )
        if hasattr(module, "reshard") or not all(map(is_whole, module.parameters(recurse=False))):
            raise ThinbitError(f"{name or 'model'}: is already sharded. Convert the model first, and then shard it.")


def _reasons_to_stay(model: nn.Module, sites: list[Site], recipe: Recipe | None) -> dict[Site, str | None]:
    """All but a layer's size."""
    heads = {each.get_output_embeddings() for each in model.modules() if hasattr(each, "get_output_embeddings")}  # type: ignore[operator]
    last = next((site for site in reversed(sites) if is_linear(site.owner)), None)
    if last and any(site.shape == last.shape and isinstance(site.owner, nn.Embedding) for site in sites):
        heads.add(last.owner)

    def reason(site: Site) -> str | None:
        if site.reason not in (None, Reason.IN_TRAINING, Reason.ADAPTER):
            return site.reason
        if site.stacks:
            return f"{type(site.owner).__name__} is not a linear layer"
        if not heads.isdisjoint(site.modules) or not all(map(is_linear, site.modules)):
            return "the output head, where quantizing costs the most accuracy"
        return None if recipe else "bf16 was asked for"

    return {site: reason(site) for site in sites}


def _fusable_blocks(
    model: nn.Module, open_layers: set[nn.Module], min_features: int
) -> tuple[dict[nn.Module, block.LlamaBlock], list[UnsupportedError]]:
    """The blocks to fuse, and why each other one is not."""
    blocks, unfused = {}, []
    for layer in (each for each in model.modules() if trains_fused(each, BLOCK_SUFFIX)):
        try:
            found = block.read_fusable(layer)
            if has_replaced_forward(layer):
                raise UnsupportedError("its forward has been replaced")
            if not open_layers.issuperset(found.linears()):
                raise UnsupportedError("some of its linear layers stay in float")
            # Keys and values, which may be narrow, are one GEMM with the queries.
            sized = set(found.linears()) - set(found.mixer.qkv[1:])
            if any(min(linear.weight.shape) < min_features for linear in sized):
                raise UnsupportedError("some of its GEMMs are too small to gain")
            blocks[layer] = found
        except UnsupportedError as error:
            unfused.append(error)
    return blocks, unfused


def _undo(model: nn.Module) -> None:
    for module in model.modules():
        unpatch(module, Owner.TRAINING)
        if vars(module).pop(RECIPE, None):
            weight_cache.forget(own_parameters(module).get("weight"))
            release_calls(module)


def _fuse_losses(model: nn.Module) -> list[str]:
    notes = []
    for each in (each for each in model.modules() if hasattr(each, "lm_head")):
        if not trains_fused(each, MODEL_SUFFIX):
            notes.append(f"The loss is not fused with the head, because {type(each).__name__} is not a known class.")
        elif fault := loss.obstacle(each) or (has_replaced_forward(each) and "it has its forward replaced"):
            notes.append(f"The loss is not fused with the head, because {fault}.")
        else:
            patch(each, Owner.TRAINING, loss.fused_loss)
            notes.append("The head is fused with the loss: in training, a call with labels returns no logits.")
    return notes


def _block_notes(blocks: list[block.LlamaBlock], unfused: list[UnsupportedError], converted: list[Site]) -> list[str]:
    notes, total = [], len(blocks) + len(unfused)
    if blocks:
        notes.append(f"Fused {len(blocks)} of {total} blocks: q/k/v, gate/up, and norms and SwiGLU with quantizing.")
    if any(attention.has_kernels(each.mixer.out.weight.device, each.mixer.head_size) for each in blocks):
        notes.append(attention.NOTE)
    notes += [f"Not fused in {count} of {total} blocks: {why}." for why, count in Counter(map(str, unfused)).items()]
    if converted and not total:
        names = ", ".join(name.capitalize() for name, family in FAMILIES.items() if family.trains)
        notes.append(f"Only the blocks of {names} are fused. Here quantizing is a pass of its own.")
    return notes


def _recipe_notes(recipe: Recipe, converted: list[Site]) -> list[str]:
    if not converted:
        return ["No layer was converted."]
    rounding = ", stochastically" if recipe.stochastic else ""
    notes = [f"Gradients are quantized to {recipe.gradients}{rounding}. Layers in float follow your autocast."]
    if not recipe.is_fp8:
        notes.append("MX is emulated exactly: operands are quantized, then multiplied in bfloat16. It saves no time.")
    for device in sorted({site.weight.device for site in converted if not site.weight.is_meta}, key=str):
        if fault := why_emulated(device):
            notes.append(f"On {device} the recipe is emulated in plain torch, which is slower than float32 ({fault}).")
    return notes


def _row(site: Site, recipe: Recipe, reason: str | None) -> Layer:
    scheme = "float" if reason else f"{recipe.values}+{recipe.values}"
    return replace(describe_site(site), scheme=scheme, reason=reason)
