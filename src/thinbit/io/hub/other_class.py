"""Opening a checkpoint as another class than it was saved from, as `from_pretrained` does with a float one.

AutoModelForCausalLM takes the language model out of a vision-language model, AutoModel takes the body from under a
head, and AutoModelForSequenceClassification puts a new head on it.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.files import read_json
from thinbit.io.folder import UNUSED
from thinbit.io.hub import huggingface
from thinbit.io.hub.ties import PARTS
from thinbit.io.shards import Shards
from thinbit.nn.experts import STACKS, is_experts
from thinbit.nn.record import is_record, read_record

LANGUAGE_MODEL = re.compile(r"\b(language|text)_model\.")
NUMBER = re.compile(r"\b\d+\b")


def is_other_class(folder: Path, model: Any) -> bool:
    config = folder / huggingface.CONFIG
    saved = (read_json(config).get("architectures") if config.is_file() else None) or ()
    return bool(saved) and not any(kind.__name__ in saved for kind in type(model).__mro__)


def tensors_for(folder: Path, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that `model` has for them, without the others, and with a new head if it needs one."""
    own = model.state_dict(keep_vars=True)
    layers = {name.rpartition(".")[0] for name in own}
    layers |= {f"{name}.{stack}" for name, module in model.named_modules() if is_experts(module) for stack in STACKS}
    # A numbered layer that the model lacks is kept, so that the checkpoint is refused for it.
    kinds, prefix = {NUMBER.sub("", layer) for layer in layers}, f"{model.base_model_prefix}."

    def place(found: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in found.items():
            names = (key, LANGUAGE_MODEL.sub("", key, 1), key.removeprefix(prefix), prefix + key)
            if name := next((name for name in names if NUMBER.sub("", name.rpartition(".")[0]) in kinds), None):
                yield name, tensor

    unused = dict(Shards([folder / UNUSED])) if (folder / UNUSED).is_file() else {}
    placed = {name: tensor for name, tensor in place(unused) if name in own} | dict(place(tensors))
    _move_tied_parts(tensors, placed)
    return placed | _new_tensors(folder, model, own, placed)


def _move_tied_parts(tensors: Mapping[str, Tensor], placed: dict[str, Tensor]) -> None:
    """A table that was tied to a head has its codes under the head's name, and the head may have been left out."""

    def layers_of(state: Mapping[str, Tensor], last: str) -> set[str]:
        return {key.removesuffix(last) for key in state if key.endswith(f".{last}")}

    kept, holders = {id(tensor) for tensor in placed.values()}, layers_of(placed, "codes")
    left = [layer for layer in layers_of(tensors, "codes") if id(tensors[f"{layer}codes"]) not in kept]
    for layer in layers_of(placed, "weight") - holders:
        for head in left if is_record(placed[f"{layer}weight"]) else ():
            ours, theirs = read_record(placed[f"{layer}weight"], layer), read_record(tensors[f"{head}weight"], head)
            if (ours.scheme, ours.shape) == (theirs.scheme, theirs.shape):
                placed |= {layer + part: tensors[head + part] for part in PARTS if head + part in tensors}


def _new_tensors(
    folder: Path, model: Any, own: Mapping[str, Tensor], placed: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Only the linear layers of a head or a pooler may be new."""
    filled = {id(own[name]) for name in placed if name in own}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    deviation = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    new = {}
    for name, like in own.items():
        is_head = not name.startswith(body) or "pooler" in name
        if id(like) not in filled and is_head and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear):
            values = torch.zeros_like(like, device="cpu")
            new[name] = values.normal_(0, deviation) if like.dim() > 1 else values
    if new:
        warnings.warn(f"thinbit: {folder} lacks {', '.join(new)}, so they are random. Train them.", stacklevel=2)
    return new
