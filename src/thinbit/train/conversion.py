"""Deciding which layers and blocks of a model train in low precision, and converting them in place."""

import os
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from thinbit.arithmetic import cdiv
from thinbit.compat.modules import own_children
from thinbit.errors import ThinbitError
from thinbit.kernels.training_backend import has_fp8, why_emulated, why_scaled_afterwards
from thinbit.models.decoder import Layers, UnsupportedError
from thinbit.models.families import BLOCK_SUFFIX, FAMILIES, MODEL_SUFFIX, trains_fused
from thinbit.nn.convert import keep_calls, release_calls
from thinbit.nn.frozen import freeze, thaw
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import Owner, has_replaced_forward, is_converted, owner_of, patch, unpatch
from thinbit.nn.plan import Layer, Plan, describe_site
from thinbit.nn.sites import Reason, Site, find_sites, is_linear, listed, unwrap
from thinbit.nn.slices import Slice
from thinbit.train import attention, batches, block, loss
from thinbit.train.linear import MIN_WORK, RECIPE, is_whole, may_be_sharded, recipe_of, rounded_linear
from thinbit.train.projection import is_fp8_by_row
from thinbit.train.recipes import FP8_MIN_FEATURES, Recipe, recipe_named

HEAD_NOTE = (
    f"The logits stay in 16 bits. A trained head's two backward GEMMs are in FP8, for up to {loss.MAX_CODES:,} logits."
)


def convert(
    model: nn.Module,
    recipe: str,
    *,
    skip: Iterable[str] | str = (),
    min_features: int | None = None,
    stochastic_rounding: bool = False,
    fuse_loss: bool = True,
    cuda_graphs: bool = True,
    quantize_frozen: bool | None = None,
) -> Plan:
    """Makes the model's linear layers quantize the operands of their forward and both backward GEMMs, in place.

    The `state_dict` stays as it is, and so do the parameters, but for the frozen base of LoRA. A later call replaces an
    earlier one.

    Args:
        recipe: "fp8", "fp8:row", "mxfp8", "mxfp6" or "mxfp4". "bf16" undoes a conversion.
        skip: Whole dotted names or globs of modules to leave as they are.
        min_features: A GEMM with fewer inputs or outputs stays in float. The default is 512, or 0 for MX. Giving it
            also keeps FP8 for calls that are too small to gain.
        stochastic_rounding: For an MX recipe's gradients, which then have no bias.
        fuse_loss: In training, a Llama-family model that gets `labels` returns its loss without any logits.
        cuda_graphs: Fused blocks replay them for micro-batches that would leave the GPU waiting for the host.
        quantize_frozen: With an FP8 recipe, the frozen weights of fused blocks that have LoRA adapters are stored in
            FP8, and the float ones wait in a temporary file. The default is to do so
            unless the run is distributed, since FSDP cannot shard such weights.
    """
    model = unwrap(model)
    chosen = _checked(recipe, min_features, stochastic=stochastic_rounding)
    skip = listed(skip)
    _check_model(model, find_sites(model, skip), chosen)
    _undo(model)
    sites = find_sites(model, skip)
    reasons = _reasons_to_stay(model, sites, chosen)
    if chosen is None:
        return Plan(tuple(replace(describe_site(site), reason=reasons[site]) for site in sites))
    chosen = replace(chosen, cuda_graphs=bool(cuda_graphs), float_if_faster=chosen.is_fp8 and min_features is None)
    if min_features is None:
        min_features = FP8_MIN_FEATURES if chosen.is_fp8 else 0
    open_sites = {module: site for site in sites if reasons[site] is None for module in site.modules}
    blocks, unfused = _fusable_blocks(model, open_sites, min_features)
    fused = {open_sites[linear] for linears in blocks.values() for linear in linears}
    inside = {module for layer in blocks for module in layer.modules()}
    for site in (site for site in sites if reasons[site] is None and site not in fused):
        if site.quantized:
            reasons[site] = "is quantized and outside a fused block, so it runs as it does in inference"
        elif site.owner in inside:
            reasons[site] = Reason.ADAPTER
        elif min(site.shape) < min_features:
            reasons[site] = f"too small to gain: under {min_features} features on one side"

    groups = [[open_sites[linear] for linear in linears] for linears in blocks.values()]
    storable = [group for group in groups if chosen.is_fp8 and _is_frozen_base(group)]
    stores = not _is_distributed() if quantize_frozen is None else quantize_frozen
    freeze([site for group in storable if stores for site in group])
    converted = [site for site in sites if reasons[site] is None]
    for site in converted:
        for layer in site.modules:
            if not site.quantized:
                patch(layer, Owner.TRAINING, rounded_linear)
            setattr(layer, RECIPE, chosen)
        keep_calls(site)
    for layer in blocks:
        patch(layer, Owner.TRAINING, block.fused_block, batches.ReleasesGraphs)
    notes = _block_notes(groups, unfused, converted, chosen)
    notes += _fuse_last_norms(model, blocks) if chosen.is_fp8 else []
    notes += _frozen_notes(len(storable), groups, stored=stores)
    notes += _fuse_losses(model, blocks, chosen) if fuse_loss else []
    notes += _lone_notes([site for site in converted if site not in fused], chosen)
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
    has_adapters = any(site.adapters for site in sites)
    for site in sites:
        if site.quantized and site.reason is None and not has_adapters:
            raise ThinbitError(
                f"{site.label}: is quantized, so it has no float weight to train. Start from the float model, add a "
                "LoRA adapter first, or pass skip=[...]."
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
    model: nn.Module, open_layers: Container[nn.Module], min_features: int
) -> tuple[dict[nn.Module, Layers], list[UnsupportedError]]:
    """The blocks to fuse with their linear layers, and why each other one is not."""
    blocks, unfused = {}, []
    for layer in (each for each in model.modules() if trains_fused(each, BLOCK_SUFFIX)):
        try:
            linears = block.read_fusable(layer).linears
            if has_replaced_forward(layer):
                raise UnsupportedError("its forward has been replaced")
            if not all(linear in open_layers for linear in linears):
                raise UnsupportedError("some of its linear layers stay in float")
            # Keys and values, which may be narrow, are one GEMM with the queries.
            if any(min(linear.in_features, linear.out_features) < min_features for linear in linears[:-2]):
                raise UnsupportedError("some of its GEMMs are too small to gain")
            blocks[layer] = linears
        except UnsupportedError as error:
            unfused.append(error)
    return blocks, unfused


def _is_frozen_base(sites: list[Site]) -> bool:
    """Whether a block's layers are in float, and only adapters train them."""
    if any(site.quantized or len(site.modules) > 1 for site in sites) or not any(site.adapters for site in sites):
        return False
    return not any(site.owner.get_parameter("weight").requires_grad or site.weight.is_meta for site in sites)


def _is_distributed() -> bool:
    """Under a launcher, transformers' Trainer may start the process group only later."""
    return may_be_sharded() or int(os.environ.get("WORLD_SIZE") or 1) > 1


def _undo(model: nn.Module) -> None:
    thaw(model.modules())
    for module in model.modules():
        batches.forget(module)
        unpatch(module, Owner.TRAINING)
        vars(module).pop(loss.NORM_OFFSET, None)
        vars(module).pop(loss.FP8_HEAD, None)
        if vars(module).pop(RECIPE, None):
            release_calls(module)


def _fuse_last_norms(model: nn.Module, blocks: Container[nn.Module]) -> list[str]:
    for children in map(own_children, model.modules()):
        norm, layers = children.get("norm"), children.get("layers")
        last = layers[-1] if isinstance(layers, nn.ModuleList) and len(layers) else None
        if last is None or last not in blocks or norm is None:
            continue
        if type(norm) is type(last.input_layernorm) and not has_replaced_forward(norm):
            patch(norm, Owner.TRAINING, loss.fused_norm)
            setattr(norm, loss.NORM_OFFSET, block.read_fusable(last).before.norm.offset)
    return ["Under bfloat16 autocast, the hidden state between fused blocks is bfloat16."] if blocks else []


def _fuse_losses(model: nn.Module, blocks: Container[nn.Module], recipe: Recipe) -> list[str]:
    notes = []
    for each in (each for each in model.modules() if "lm_head" in own_children(each)):
        if not trains_fused(each, MODEL_SUFFIX):
            notes.append(f"The loss is not fused with the head, because {type(each).__name__} is not a known class.")
        elif fault := loss.obstacle(each) or (has_replaced_forward(each) and "it has its forward replaced"):
            notes.append(f"The loss is not fused with the head, because {fault}.")
        else:
            patch(each, Owner.TRAINING, loss.fused_loss)
            notes.append("The head is fused with the loss: in training, a call with labels returns no logits.")
            head = each.get_submodule("lm_head")
            if (
                recipe.is_by_tensor
                and not isinstance(head, QuantLinear)
                and any(one in blocks for one in each.modules())
            ):
                setattr(head, loss.FP8_HEAD, True)
                notes.append(HEAD_NOTE)
    return notes


def _block_notes(
    blocks: list[list[Site]], unfused: list[UnsupportedError], converted: list[Site], recipe: Recipe
) -> list[str]:
    notes, total = [], len(blocks) + len(unfused)
    if blocks:
        notes.append(
            f"Fused {len(blocks)} of {total} blocks: q/k/v, gate/up, and norms and activations with quantizing."
        )
    if blocks and has_fp8(blocks[0][0].weight.device):
        size, adapted = sum(site.size for site in blocks[0]), any(site.adapters for site in blocks[0])
        tokens = batches.token_limit(size, adapted=adapted)
        graphs = f"In training, micro-batches of up to {tokens:,} tokens replay CUDA graphs, except under FSDP."
        no_graphs = f"Without CUDA graphs, micro-batches under about {tokens:,} tokens may be slower than in bf16."
        notes += [attention.NOTE, graphs if recipe.cuda_graphs else no_graphs]
    notes += [f"Not fused in {count} of {total} blocks: {why}." for why, count in Counter(map(str, unfused)).items()]
    if converted and not total:
        names = ", ".join(name.capitalize() for name, family in FAMILIES.items() if family.trains)
        notes.append(f"Only the blocks of {names} are fused. Here quantizing is a pass of its own.")
    return notes


def _frozen_notes(count: int, blocks: list[list[Site]], *, stored: bool) -> list[str]:
    kept = "stay in float, and are quantized for each GEMM. Except under FSDP, pass quantize_frozen=True to halve them"
    fate = "are now stored in FP8, and their float values in a temporary file" if stored else kept
    notes = [f"The frozen weights of {count} blocks {fate}."] if count else []
    layers = [site.quantized for sites in blocks for site in sites if site.quantized]
    if schemes := sorted({str(each.header.scheme) for each in layers if not is_fp8_by_row(each.key)}):
        notes.append(
            f"Weights in {', '.join(schemes)} are dequantized for each GEMM, and quantized as the recipe says."
        )
    return notes


def _lone_notes(sites: list[Site], recipe: Recipe) -> list[str]:
    if not sites or not recipe.float_if_faster:
        return []
    fewest, most = (cdiv(MIN_WORK, pick(site.size for site in sites)) for pick in (max, min))
    tokens = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}, by the layer's size,"
    return [
        f"On a GPU, FP8 cannot win in the {len(sites)} layers outside fused blocks for a call of fewer than {tokens} "
        "tokens, since launching their kernels takes longer than it saves. Such calls stay in float. To force FP8, "
        "as pays under your own CUDA graphs, pass min_features."
    ]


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
        elif recipe.is_fp8 and not recipe.is_by_tensor and (fault := why_scaled_afterwards(device)):
            notes.append(f"On {device} row scales are applied after each GEMM, which is slower: {fault}.")
    return notes


def _row(site: Site, recipe: Recipe, reason: str | None) -> Layer:
    if site.quantized:
        return replace(describe_site(site), reason=reason)
    scheme = "float" if reason else f"{recipe.values}+{recipe.values}"
    return replace(describe_site(site), scheme=scheme, reason=reason)
