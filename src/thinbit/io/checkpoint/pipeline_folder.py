"""A diffusers pipeline's checkpoint: a folder for each component, and a manifest that names their classes.

It has no model_index.json, so diffusers' own loader refuses it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinbit.compat.diffusers import SOURCE, components_of
from thinbit.errors import ThinbitError, explained, first_line, located
from thinbit.files import json_bytes
from thinbit.io import folder as folders
from thinbit.io.checkpoint import model_folder
from thinbit.io.checkpoint.restore import MismatchError
from thinbit.io.hub import classes
from thinbit.io.hub.pipeline_parts import Parts, arguments_of, read_weightless
from thinbit.nn.sites import unwrap

ONE_BY_ONE = "save its models one by one, as in thinbit.save(pipeline.transformer, path)"


def write(pipeline: Any, folder: Path) -> dict[str, Any]:
    """Fills the empty `folder`, and returns the manifest's fields. Raises OSError."""
    if classes.name_of(pipeline, classes.PIPELINES) is None:
        raise ThinbitError(
            f"pipeline: {type(pipeline).__name__} is not a class of diffusers, so it could not be loaded. Instead, "
            f"{ONE_BY_ONE}."
        )
    components, settings = _take_apart(pipeline)
    names = {key: _name_of(key, component) for key, component in components.items()}
    for key, component in components.items():
        if component is None:
            continue
        (folder / key).mkdir()
        if not isinstance(component, nn.Module):
            folders.write_pretrained(component, folder / key)
            continue
        with located(key):
            _write_model(component, folder / key)
    details = {"class": type(pipeline).__name__, "components": names, "settings": settings}
    return {"transformers": None, "aliases": {}, "pipeline": details}


def read(folder: Path, manifest: Mapping[str, Any], device: torch.device) -> Any:
    details, place = manifest["pipeline"], folder / folders.MANIFEST
    if not all(isinstance(details.get(key), dict) for key in ("components", "settings")):
        raise ThinbitError(f"{place}: is damaged. Save the pipeline again.")
    parts = Parts.named(place, details.get("class"), details["components"], details["settings"])
    _check_files(folder, manifest["files"], parts)
    components = {key: _read_component(kind, folder / key, device) for key, kind in parts.components.items()}
    pipeline = parts.assemble(folder, components)
    pipeline.register_to_config(**{SOURCE: str(folder)})
    return pipeline


def _take_apart(pipeline: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    components, settings = {}, {}
    listed = components_of(type(pipeline))
    for key in arguments_of(type(pipeline)):
        value = vars(pipeline).get(key)
        if key in listed or classes.derives(type(value), classes.COMPONENTS) or isinstance(value, nn.Module):
            components[key] = unwrap(value) if isinstance(value, nn.Module) else value
        elif key in pipeline.config:
            # diffusers writes (None, None) into the config for a component that is None.
            settings[key] = None if pipeline.config[key] == (None, None) else pipeline.config[key]
            with explained(f"{key}: cannot be written as JSON", "Correct it.", TypeError, ValueError):
                json_bytes(settings[key])
    return components, settings


def _name_of(key: str, component: object) -> tuple[str, str] | None:
    name = classes.name_of(component, classes.COMPONENTS)
    if name is None and component is not None:
        raise ThinbitError(
            f"{key}: {type(component).__name__} is not a component that diffusers or transformers exports, so it "
            f"could not be loaded. Set it to None, or {ONE_BY_ONE}."
        )
    return name


def _write_model(model: nn.Module, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ThinbitError(f"{name}: is on the meta device. Save before enable_sequential_cpu_offload.")
        if parameter.is_floating_point() and parameter.itemsize == 1:
            raise ThinbitError(
                f"{name}: is {parameter.dtype}, which runs only with hooks that are not saved. Save before "
                "enable_layerwise_casting, or use the scheme 'fp8' in its place."
            )
    tensors = model_folder.tensors_of(model)
    fields = model_folder.write_config(model, folder)
    try:
        model_folder.check_buildable(folder, fields, tensors)
    except MismatchError as error:
        raise ThinbitError(
            f"differs from what its config builds, at '{error.name}', so it could not be loaded. Unload any LoRA or "
            f"adapter and undo fuse_qkv_projections, or {ONE_BY_ONE}."
        ) from error
    except ThinbitError as error:
        cause = first_line(error.__cause__ or error)
        raise ThinbitError(f"its config does not build it ({cause}). Instead, {ONE_BY_ONE}.") from error
    folders.write_manifest(folder, {"source": None} | fields | model_folder.write_weights(model, tensors, folder))


def _check_files(folder: Path, files: list[str], parts: Parts) -> None:
    """A tokenizer that has lost its vocabulary would still load, and a lost plan would change the step."""
    present = {key for key, kind in parts.components.items() if kind is not None}
    for key in sorted(key for key in present if not (folder / key).is_dir()):
        raise ThinbitError(f"{folder}: has lost its component '{key}'. Copy the whole folder again.")
    for file in (file for file in files if not (folder / file).exists()):
        raise ThinbitError(f"{folder}: has lost its {file}. Copy the whole folder again.")
    found = {file.parent.name for file in folder.glob("*/*config.json")}
    for key in sorted(found - present):
        raise ThinbitError(
            f"{folder}: holds the component '{key}', which its {folders.MANIFEST} does not name. Move it away, or "
            "save the pipeline again."
        )


def _read_component(kind: Any, folder: Path, device: torch.device) -> Any:
    if kind is None:
        return None
    if not issubclass(kind, nn.Module):
        return read_weightless(kind, folder)
    manifest = folders.read_manifest(folder) or {}
    if (manifest.get("diffusers") or manifest.get("transformers") or {}).get("class") != kind.__name__:
        raise ThinbitError(f"{folder}: does not hold the pipeline's {kind.__name__}. Save the pipeline again.")
    try:
        return model_folder.read(folder, manifest, None, device)
    except ThinbitError as error:
        if isinstance(cause := error.__cause__, MismatchError):
            raise ThinbitError(f"{folder}: {cause.name}: {cause.fault}. Save the pipeline again.") from cause
        raise
