"""Saving and loading a model: safetensors and JSON, never pickle."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, first_line
from thinbit.files import StrPath, as_path, replacing_folder, write_json
from thinbit.io import folder as folders
from thinbit.io import huggingface
from thinbit.io.restore import restore, whole_state
from thinbit.io.ties import untie
from thinbit.measure.device import checked_device
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.record import is_record
from thinbit.nn.sites import unwrap

BUFFER_PREFIX = "thinbit.buffers."


def save(model: nn.Module, path: StrPath, *, tokenizer: Any = None) -> None:
    """Writes the model, quantized or not, to the folder `path`: all of it, or nothing.

    A Hugging Face model also gets its config, and `tokenizer` or else the tokenizer files that came with it.
    An earlier checkpoint at `path` is replaced. A folder that holds anything else is refused.
    """
    model, folder = unwrap(model), as_path(path)
    folders.check_output(folder)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ThinbitError(f"tokenizer: expected a Hugging Face tokenizer, got {type(tokenizer).__name__}.")
    pretrained = huggingface.is_pretrained(model)
    tensors = whole_state(model)
    if pretrained:
        tensors |= {BUFFER_PREFIX + name: buffer for name, buffer in huggingface.buffers_to_keep(model).items()}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
            raise ThinbitError(f"{name}: is not a dense tensor with values, so safetensors cannot hold it. Remove it.")

    source = str(getattr(model, "name_or_path", "")) if pretrained else ""
    try:
        with replacing_folder(folder) as new:
            manifest = {
                "format": "thinbit",
                "version": folders.VERSION,
                "source": _original(source),
                "transformers": huggingface.write_config(model, new) if pretrained else None,
                "aliases": folders.write_tensors(new / folders.WEIGHTS, tensors),
            }
            write_json(new / folders.PLAN, Plan.of(model).to_dict())
            if tokenizer is not None:
                _write_tokenizer(tokenizer, new)
            elif source:
                huggingface.copy_tokenizer(source, new)
            write_json(new / folders.MANIFEST, manifest | {"files": sorted(file.name for file in new.iterdir())})
            folders.check_output(folder)  # again: writing a large model takes a while
    except OSError as error:
        raise ThinbitError(
            f"{folder}: cannot be written ({first_line(error)}). Nothing was changed. Free some space, or choose "
            "another folder."
        ) from error
    if source and getattr(model, "main_input_name", "") == "input_ids" and not huggingface.has_tokenizer(folder):
        warnings.warn(f"{folder} has no tokenizer, since none was found in '{source}'. Pass tokenizer=.", stacklevel=2)


def load(path: StrPath, model: nn.Module | None = None, *, device: str | torch.device | None = None) -> nn.Module:
    """Opens what `save` wrote. A Hugging Face model is built on `device` without ever holding its float weights.

    For any other model, pass a `model` of the same architecture to fill. It keeps its dtype and device. `path` may
    also be what `save_pretrained` wrote for a quantized model, or a safetensors file of its `state_dict()`.
    """
    folder = as_path(path)
    if not folder.exists():
        raise ThinbitError(f"{folder}: does not exist. Give a folder written by thinbit.save.")
    target = checked_device(device or "cpu")
    manifest = folders.read_manifest(folder) or {}
    tensors = folders.read_tensors(folder, target)
    if not manifest and not any(map(is_record, tensors.values())):
        raise ThinbitError(f"{folder}: not a thinbit checkpoint. Load it with its own library, then quantize it.")
    for alias, name in manifest.get("aliases", {}).items():
        if name in tensors:
            tensors[alias] = tensors[name]
    buffers = {n.removeprefix(BUFFER_PREFIX): tensors.pop(n) for n in list(tensors) if n.startswith(BUFFER_PREFIX)}
    plan = Plan.load(folder / folders.PLAN) if manifest and (folder / folders.PLAN).is_file() else None

    given = model is not None
    if model is None:
        if not (manifest.get("transformers") if manifest else (folder / huggingface.CONFIG).is_file()):
            raise ThinbitError(
                f"{folder}: is not a Hugging Face model. Build the model, and use thinbit.load(path, model)."
            )
        model = huggingface.empty_model(folder, manifest.get("transformers") or {}, buffers, target)
    inner = unwrap(model)
    for name, _, _, buffer in huggingface.computed_buffers(inner):
        if buffer.is_meta:
            raise ThinbitError(
                f"{name}: is on the meta device, and checkpoints do not hold it. Give it its values first."
            )
    if huggingface.is_pretrained(inner):
        tensors = huggingface.with_current_names(inner, tensors)
    if not given:
        untie(inner, tensors)
    try:
        restore(inner, tensors)
    except ThinbitError as error:
        raise ThinbitError(f"{folder}: {error}") from error
    setattr(inner, ATTRIBUTE, plan)
    return model.to(target) if given and device is not None else model


def _original(source: str) -> str | None:
    """Where the float model is, which `thinbit eval` compares with."""
    if not source or not Path(source).is_dir():
        return source or None
    try:
        earlier = folders.read_manifest(Path(source))
    except ThinbitError:
        earlier = None
    return earlier["source"] if earlier else str(Path(source).resolve())


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as a plain Exception
        raise OSError(first_line(error)) from error
