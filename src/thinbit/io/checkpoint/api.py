"""Saving and loading a model or a diffusers pipeline: safetensors and JSON, never pickle."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from thinbit.compat.diffusers import SOURCE
from thinbit.errors import ThinbitError, explained, some
from thinbit.files import StrPath, as_path, write_json
from thinbit.io import folder as folders
from thinbit.io.card import write_card
from thinbit.io.checkpoint import gguf_file, model_folder, pipeline_folder, writers
from thinbit.io.checkpoint.exporting import Export
from thinbit.io.gguf import GgufExport
from thinbit.io.hub import huggingface
from thinbit.io.hub.origin import Origin
from thinbit.io.hub.pipeline_parts import is_pipeline
from thinbit.io.staging import replacing_folder
from thinbit.measure.device import checked_device
from thinbit.nn.adapters import check_savable
from thinbit.nn.frozen import thaw
from thinbit.nn.plan import Plan
from thinbit.nn.sites import unwrap


def save(model: Any, path: StrPath, *, tokenizer: Any = None, format: str = "thinbit") -> None:
    """Writes the model or diffusers pipeline, quantized or not, to the folder `path`: all of it, or nothing.

    A model of transformers or diffusers also gets its config. The former gets the other files of the folder that it
    came from too, with `tokenizer` in place of its own. An earlier checkpoint at `path` is replaced. A folder that
    holds anything else is refused.

    `format="compressed-tensors"` writes a model of transformers for vLLM, SGLang and transformers to open without
    thinbit. `format="gguf"` writes a language model for llama.cpp and Ollama: as `model.gguf` in the folder, or as
    the one file if `path` ends in .gguf. Layers that a format cannot hold are refused by name.
    """
    for note in write(model, as_path(path), tokenizer, format):
        warnings.warn(f"thinbit: {note}", stacklevel=2)


def write(model: Any, folder: Path, tokenizer: Any, format: str, *, stored_dtypes: bool = False) -> list[str]:
    """As `save`. Returns what the user should be told. With `stored_dtypes`, an export gets those of the source."""
    exported = writers.checked_format(format) != writers.OWN
    if is_pipeline(model) and exported:
        raise ThinbitError(f"format: {format} holds models of transformers, not pipelines. Leave it out.")
    if is_pipeline(model):
        _save_pipeline(model, folder, tokenizer)
        return []
    model = unwrap(model)
    check_output(folder, format)
    check_savable(model)
    thaw(model.modules())
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ThinbitError(f"tokenizer: expected a Hugging Face tokenizer, got {type(tokenizer).__name__}.")
    source = str(getattr(model, "name_or_path", "")) if huggingface.is_pretrained(model) else ""
    origin = Origin(source)
    if format == writers.GGUF:
        return _save_gguf(model, folder, tokenizer, origin)
    export = Export(model, origin.dtypes if stored_dtypes else {}) if exported else None
    tensors = {} if export else model_folder.tensors_of(model)
    unused = origin.unused_tensors(model)
    with replacing(folder) as new:
        fields = origin.carry_files(new, tokenizer=tokenizer is None) | {"unused": list(unused)}
        if export:
            fields |= export.write(new, unused)
        else:
            fields |= model_folder.write_config(model, new) | model_folder.write_weights(model, tensors, new)
            folders.write_unused(new, unused)
        if tokenizer is not None:
            folders.write_pretrained(tokenizer, new)
        finish(new, Plan.of(model), fields)
    notes = [*(export.writer.notes if export else ()), *origin.notes]
    if folder.suffix.lower() == ".gguf":
        notes.append(f"{folder} is a folder of safetensors. For a GGUF file, pass format='gguf'.")
    if source and getattr(model, "main_input_name", "") == "input_ids" and not huggingface.has_tokenizer(folder):
        notes.append(f"{folder} has no tokenizer, since none was found in '{source}'. Pass tokenizer=.")
    return notes


def check_output(path: Path, format: str | None) -> None:
    if format == writers.GGUF and gguf_file.names_file(path):
        gguf_file.check_file(path)
    else:
        folders.check_output(path)


def finish(folder: Path, plan: Plan, fields: Mapping[str, Any]) -> None:
    """Writes the model card, and the manifest with these fields. Raises OSError."""
    write_card(folder, plan, fields)
    folders.write_manifest(folder, fields)


def load(path: StrPath, model: torch.nn.Module | None = None, *, device: str | torch.device | None = None) -> Any:
    """Opens what `save` wrote. A Hugging Face model or pipeline is built on `device` without holding float weights.

    For any other model, pass a `model` of the same architecture to fill. It keeps its dtype and device. `path` may
    also be what `save_pretrained` wrote for a quantized model, or a safetensors file of its `state_dict()`.
    Folders in compressed-tensors, block FP8, GPTQ, AWQ and gpt-oss's MXFP4 open too, with the same values.

    A pipeline comes back quantized, with its plan. `thinbit.diffusion.optimize(pipeline)` then makes its step fast.
    """
    folder = as_path(path)
    folders.recover(folder)
    if not folder.exists():
        raise ThinbitError(f"{folder}: does not exist. Give a folder written by thinbit.save.")
    folders.refuse_gguf(folder)
    target = checked_device(device or "cpu")
    manifest = folders.read_manifest(folder) or {}
    if is_pipeline(model) or (manifest.get("pipeline") and model is not None):
        raise ThinbitError(
            "model: a pipeline is built, not filled. Use thinbit.load(path), or fill one of its models, as in "
            "thinbit.load(path / 'transformer', pipeline.transformer)."
        )
    if manifest.get("pipeline"):
        return pipeline_folder.read(folder, manifest, target)
    if not manifest and (folder / folders.PIPELINE_INDEX).is_file():
        raise ThinbitError(f"{folder}: not a thinbit checkpoint. Load it with diffusers, then optimize it.")
    loaded = model_folder.read(folder, manifest, model, target)
    return loaded.to(target) if model is not None and device is not None else loaded


def _save_pipeline(pipeline: Any, folder: Path, tokenizer: Any) -> None:
    folders.check_output(folder)
    if tokenizer is not None:
        raise ThinbitError("tokenizer: a pipeline is saved with its own. Leave it out, or set pipeline.tokenizer.")
    source = Origin(str(pipeline.config.get(SOURCE) or "")).float_model
    with replacing(folder) as new:
        fields = {"source": source} | pipeline_folder.write(pipeline, new)
        finish(new, Plan.of(getattr(pipeline, "transformer", None) or torch.nn.Module()), fields)


def _save_gguf(model: Any, path: Path, tokenizer: Any, origin: Origin) -> list[str]:
    export = GgufExport(model, tokenizer)
    if unused := origin.unused_tensors(model):
        export.notes.append(f"Not carried over, since the model does not use them: {some(list(unused))}.")
    if gguf_file.names_file(path):
        gguf_file.write_file(export, path)
        return export.notes
    with replacing(path) as new:
        fields = origin.carry_files(new, tokenizer=False)
        fields |= {
            "transformers": None,
            "aliases": {},
            "layout": writers.GGUF,
        }
        export.write(new)
        write_json(new / folders.PLAN, Plan.of(model).to_dict())
        finish(new, Plan.of(model), fields)
    return [*export.notes, *origin.notes]


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    advice = "Nothing was changed. Free some space, or choose another folder."
    with explained(f"{folder}: cannot be written", advice, OSError), replacing_folder(folder) as new:
        yield new
        folders.check_output(folder)  # again: writing a large model takes a while
