"""One model's folder: a checkpoint by itself, or a component of a pipeline's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, located
from thinbit.files import write_json
from thinbit.io import folder as folders
from thinbit.io.checkpoint import importing
from thinbit.io.checkpoint.restore import check_fit, restore, whole_state
from thinbit.io.hub import classes, diffusers_model, embedding, huggingface, other_class
from thinbit.io.hub.ties import untie
from thinbit.io.shards import Shards
from thinbit.nn.experts import is_marker
from thinbit.nn.layers import Quantized
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.record import is_record
from thinbit.nn.sites import unwrap
from thinbit.nn.slices import Slice

BUFFER_PREFIX = "thinbit.buffers."


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """What its folder holds."""
    buffers = {}
    if huggingface.is_pretrained(model):
        buffers = huggingface.buffers_to_keep(model)
    elif diffusers_model.is_buildable(model):
        buffers = diffusers_model.buffers_to_keep(model)
    tensors = whole_state(model) | {BUFFER_PREFIX + name: buffer for name, buffer in buffers.items()}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
            raise ThinbitError(f"{name}: is not a dense tensor with values, so safetensors cannot hold it. Remove it.")
    return tensors


def write_config(model: nn.Module, folder: Path) -> dict[str, Any]:
    """Returns the manifest's fields that say how to build the model. Raises OSError."""
    ours = any(isinstance(module, Quantized | Slice) for module in model.modules())
    fields: dict[str, Any] = {"transformers": None}
    if huggingface.is_pretrained(model):
        quantization = {"quant_method": huggingface.METHOD} if ours else None
        fields["transformers"] = huggingface.write_config(model, folder, quantization)
    if diffusers_model.is_buildable(model):
        fields["diffusers"] = diffusers_model.write_config(model, folder)
    return fields


def write_weights(model: nn.Module, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
    """Writes the tensors and the plan, and returns the manifest's fields for them. Raises OSError."""
    aliases = folders.write_tensors(folder / folders.WEIGHTS, tensors)
    write_json(folder / folders.PLAN, Plan.of(model).to_dict())
    return {"aliases": aliases}


def check_buildable(folder: Path, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Refuses tensors that do not fit what the config in `folder` builds."""
    rest, buffers = _split(tensors)
    model = _empty_model(folder, fields, buffers, torch.device("cpu"))
    untie(model, rest)
    check_fit(model, rest)


def read(folder: Path, manifest: Mapping[str, Any], model: nn.Module | None, device: torch.device) -> nn.Module:
    """Fills `model`, or else the one that the folder describes. The manifest is empty if there is none."""
    if manifest.get("diffusers") and model is None:
        classes.import_diffusers(folder)  # before reading gigabytes
    given = model is not None
    foreign = importing.foreign_config(folder) if not manifest or manifest.get("layout") else None
    if foreign is not None or manifest.get("layout"):
        built, tensors = importing.read(folder, foreign, device)
        model, manifest = built if model is None else model, {}
    else:
        tensors = {name: tensor.to(device) for name, tensor in Shards(folders.weight_files(folder)).items()}
        if not manifest and not any(map(is_record, tensors.values())):
            raise ThinbitError(f"{folder}: not a thinbit checkpoint. Load it with its own library, then quantize it.")
        if model is None:
            model = _empty_model(folder, manifest, _split(tensors)[1], device)
    inner = unwrap(model)
    for name, _, _, buffer in huggingface.computed_buffers(inner):
        if buffer.is_meta:
            raise ThinbitError(
                f"{name}: is on the meta device, and checkpoints do not hold it. Give it its values first."
            )
    fill(folder, manifest, inner, tensors, built=not given, keep_dtypes=False)
    return model


def fill(
    folder: Path,
    manifest: Mapping[str, Any],
    model: nn.Module,
    tensors: dict[str, Tensor],
    *,
    built: bool = True,
    keep_dtypes: bool = True,
) -> None:
    """Takes ownership of the tensors.

    A model that was `built` from the config is untied where the tensors are. With `keep_dtypes`, parameters on the
    meta device keep theirs too.
    """
    for alias, name in manifest.get("aliases", {}).items():
        if name in tensors:
            tensors[alias] = tensors[name]
    state = _split(tensors)[0]
    tensors.clear()
    plan = Plan.load(folder / folders.PLAN) if manifest and (folder / folders.PLAN).is_file() else None
    if huggingface.is_pretrained(model):
        state = huggingface.with_current_names(model, state)
        if built and other_class.is_other_class(folder, model):
            state = other_class.tensors_for(folder, model, state)
    if built:
        untie(model, state)
    with located(folder):
        restore(model, state, keep_dtypes=keep_dtypes)
    if embedding.is_embedding_model(folder):
        embedding.lead_with_floats(model)
    setattr(model, ATTRIBUTE, plan)


def stored_buffers(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The computed buffers among the tensors, where they have the dtype that the model was asked for."""
    like = {name: buffer.dtype for name, _, _, buffer in huggingface.computed_buffers(model)}
    return {name: tensor for name, tensor in _split(tensors)[1].items() if like.get(name) == tensor.dtype}


def _split(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The `state_dict`, and the computed buffers. `save_pretrained` renames the experts' marker, so it is dropped."""
    tensors = {name: tensor for name, tensor in tensors.items() if not is_marker(tensor)}
    buffers = {name.removeprefix(BUFFER_PREFIX): t for name, t in tensors.items() if name.startswith(BUFFER_PREFIX)}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(BUFFER_PREFIX)}, buffers


def _empty_model(
    folder: Path, manifest: Mapping[str, Any], buffers: Mapping[str, Tensor], device: torch.device
) -> nn.Module:
    if manifest.get("diffusers"):
        return diffusers_model.empty_model(folder, manifest["diffusers"], buffers)
    if not (manifest.get("transformers") if manifest else (folder / huggingface.CONFIG).is_file()):
        raise ThinbitError(
            f"{folder}: is not a Hugging Face model. Build the model, and use thinbit.load(path, model)."
        )
    return huggingface.empty_model(folder, manifest.get("transformers") or {}, buffers, device)
