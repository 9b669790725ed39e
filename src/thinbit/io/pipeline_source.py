"""Opening the command line's MODEL where it is a diffusers pipeline: a hub name, a folder or a checkpoint."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from thinbit.compat.diffusers import CLASS_NAME, SOURCE, components_of, optional_components
from thinbit.errors import ThinbitError, explained
from thinbit.files import as_path, read_json
from thinbit.io.checkpoint import pipeline_folder
from thinbit.io.folder import PIPELINE_INDEX, read_manifest
from thinbit.io.hub import classes, huggingface
from thinbit.io.hub.pipeline_parts import Parts, arguments_of, pipeline_class, read_weightless
from thinbit.measure.device import device_for


def names_pipeline(name: str) -> bool:
    """False also for a name that leads nowhere, which `open_model` then explains."""
    if not name:
        return False
    folder = as_path(name)
    if folder.is_dir():
        return (folder / PIPELINE_INDEX).is_file() or bool((read_manifest(folder) or {}).get("pipeline"))
    return not folder.exists() and _index_on_hub(name) is not None


def open_pipeline(name: str, device: str | None, dtype: str | None) -> Any:
    """The default dtype is bfloat16 on a GPU, since many are stored in float32. A checkpoint keeps its own."""
    diffusers = classes.import_diffusers(name)
    if not sys.stderr.isatty():
        import transformers

        transformers.logging.disable_progress_bar()
        diffusers.logging.disable_progress_bar()
    target = device_for(device)
    folder = as_path(name)
    if folder.is_dir() and (manifest := read_manifest(folder)) and manifest.get("pipeline"):
        pipeline = pipeline_folder.read(folder, manifest, target)
        for model in models_of(pipeline).values() if dtype else ():
            huggingface.change_dtype(model, getattr(torch, str(dtype)))
        return pipeline

    # The classes are checked before anything is downloaded, and before diffusers can import what the index names.
    index = None if folder.is_dir() else _index_on_hub(name)
    parts = _read_index(index or folder / PIPELINE_INDEX)
    source, folder = (name, _download(parts.kind, name)) if index else (str(folder), folder)
    floats = getattr(torch, dtype or ("float32" if target.type == "cpu" else "bfloat16"))
    for key in (key for key, kind in parts.components.items() if kind is not None and not (folder / key).is_dir()):
        raise ThinbitError(f"{name}: lacks the folder of its component '{key}'. Download or copy it again.")
    components = {key: _open_component(kind, folder / key, target, floats) for key, kind in parts.components.items()}
    pipeline = parts.assemble(name, components)
    pipeline.register_to_config(**{SOURCE: source})
    return pipeline


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    return {key: value for key, value in vars(pipeline).items() if isinstance(value, nn.Module)}


def _index_on_hub(name: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if name.startswith((".", "/", "~")):
        return None
    try:
        if isinstance(cached := try_to_load_from_cache(name, PIPELINE_INDEX), str):
            return Path(cached)
        if isinstance(try_to_load_from_cache(name, huggingface.CONFIG), str):  # a text model, without a request
            return None
        return Path(hf_hub_download(name, PIPELINE_INDEX))
    except Exception:  # the hub's client has no one base class for a bad name, a refusal and a lost connection
        return None


def _read_index(place: Path) -> Parts:
    index = read_json(place)
    if not isinstance(index, dict):
        raise ThinbitError(f"{place}: is not the index of a pipeline. Download or copy it again.")
    kind = pipeline_class(place, index.get(CLASS_NAME))
    components, settings = dict.fromkeys(set(components_of(kind)) & set(optional_components(kind))), {}
    for key, value in index.items():
        if value == [None, None]:
            value = None
        if key in components_of(kind) or (key in arguments_of(kind) and _is_class_name(value)):
            components[key] = value
        elif key in arguments_of(kind):
            settings[key] = value
        elif _is_class_name(value):  # settings that diffusers has dropped are usual in an index. Components are not.
            components[key] = value
    return Parts.named(place, kind.__name__, components, settings)


def _is_class_name(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)


def _download(kind: Any, name: str) -> Path:
    with explained(f"{name}: cannot be downloaded", "Check the network and your login."):
        return Path(kind.download(name, use_safetensors=True, trust_remote_code=False))


def _open_component(kind: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """One by one, since the pipeline's own loader only warns of a missing tensor."""
    if kind is None:
        return None
    if not issubclass(kind, nn.Module):
        files = getattr(kind, "vocab_files_names", {}).values()  # without them a tokenizer loads, and knows no word
        if files and not any((folder / file).is_file() for file in files) and not huggingface.has_tokenizer(folder):
            raise ThinbitError(f"{folder}: has no vocabulary. Download or copy it again.")
        return read_weightless(kind, folder)
    config = read_json(folder / huggingface.CONFIG)
    if not isinstance(config, dict):
        raise ThinbitError(f"{folder / huggingface.CONFIG}: is not a model's config. Download or copy it again.")
    if config.get("quantization_config"):
        raise ThinbitError(f"{folder}: is already quantized by another library. Give the float pipeline.")
    with explained(f"{folder}: its weights cannot be loaded", "Download or copy it again."):
        model, report = kind.from_pretrained(
            str(folder), dtype=dtype, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
        )
    huggingface.check_loaded(str(folder), model, report)
    huggingface.check_finite(str(folder), model.to(device))
    return model.eval()
