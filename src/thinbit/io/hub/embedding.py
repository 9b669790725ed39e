"""A sentence-transformers folder: the modules that follow its transformer. Reading them does not need that library."""

from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from thinbit.errors import ThinbitError, explained
from thinbit.files import read_json
from thinbit.io.folder import WEIGHTS
from thinbit.measure.pooling import MODES, Pooling

MODULES = "modules.json"
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Of older folders, in the order in which the vectors are concatenated."""
ADVICE = "Tune it with metric='relative'."


def is_embedding_model(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def module_folders(folder: Path) -> set[str]:
    return {top for _, path in _modules(folder) for top in PurePosixPath(path).parts[:1]}


def read_pooling(folder: Path, device: torch.device) -> Pooling:
    """For a folder without modules, the mean, which sentence-transformers takes too."""
    modes, heads = Pooling().modes, list[Callable[[Tensor], Tensor]]()
    for kind, path in _modules(folder):
        with explained(f"{folder / path}: this {kind} module cannot be read", "Copy the whole folder again."):
            if kind == "Pooling":
                modes = _modes(folder / path)
            elif kind == "Dense":
                heads.append(_dense(folder / path, device))
            elif kind == "LayerNorm":
                weights = _weights(folder / path, device)
                weight, bias = weights["norm.weight"], weights["norm.bias"]
                heads.append(partial(functional.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias))
            elif kind == "Normalize":
                heads.append(functional.normalize)
            elif kind not in ("Transformer", "Dropout"):
                raise ThinbitError(f"{folder / MODULES}: thinbit cannot compute its {kind} module. {ADVICE}")
    return Pooling(modes, tuple(heads))


def lead_with_floats(model: nn.Module) -> None:
    """sentence-transformers casts its modules to the dtype of the first parameter, which may be a table's codes.

    So the norm nearest to that table is listed before it. The order of the other modules stays.
    """
    name, first = next(model.named_parameters(), ("", None))
    while first is not None and not first.is_floating_point() and name:
        name = name.rpartition(".")[0]
        parent = model.get_submodule(name)
        children = {} if isinstance(parent, nn.Sequential | nn.ModuleList) else dict(parent.named_children())
        if norm := next((key for key, each in children.items() if type(each).__name__.endswith("Norm")), None):
            for key in (key for key in children if key != norm):
                delattr(parent, key)
                parent.add_module(key, children[key])
            return


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and subfolder."""
    modules = read_json(folder / MODULES) if (folder / MODULES).is_file() else None
    entries = [each for each in modules if isinstance(each, dict)] if isinstance(modules, list) else []
    return [(str(each.get("type")).rpartition(".")[2], str(each.get("path") or "")) for each in entries]


def _modes(folder: Path) -> tuple[str, ...]:
    config = read_json(folder / "config.json")
    named = config.get("pooling_mode") or [mode for flag, mode in MODE_FLAGS.items() if config.get(flag)] or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    for mode in set(modes) - set(MODES):
        raise ThinbitError(f"{folder}: thinbit cannot compute its pooling mode '{mode}'. {ADVICE}")
    return modes


def _dense(folder: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    config, weights = read_json(folder / "config.json"), _weights(folder, device)
    library, _, name = (config.get("activation_function") or "torch.nn.Identity").rpartition(".")
    known = library.startswith("torch.nn") and name in ("Identity", *nn.modules.activation.__all__)
    on_tokens = config.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    if not known or on_tokens or config.get("use_residual") or weights.keys() - {"linear.weight", "linear.bias"}:
        raise ThinbitError(f"{folder}: thinbit cannot compute this variant of a Dense module. {ADVICE}")
    activation, weight, bias = getattr(nn, name)(), weights["linear.weight"], weights.get("linear.bias")
    return lambda vectors: activation(functional.linear(vectors, weight, bias))


def _weights(folder: Path, device: torch.device) -> dict[str, Tensor]:
    stored: dict[str, Any]
    if (folder / WEIGHTS).is_file():
        stored = load_file(folder / WEIGHTS)
    else:
        stored = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    return {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
