"""The diffusers side of a model's checkpoint: its config, and the model without weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinbit.compat.diffusers import CLASS_NAME
from thinbit.compat.modules import own_buffers, own_parameters
from thinbit.errors import ThinbitError, explained
from thinbit.files import read_json
from thinbit.io.hub import classes
from thinbit.io.hub.huggingface import CONFIG, computed_buffers


def is_buildable(model: nn.Module) -> bool:
    """A list of ControlNets is a model of diffusers too, but has no config."""
    ours = classes.derives(type(model), classes.DIFFUSERS_MODELS) and hasattr(model, "to_json_file")
    return ours and classes.name_of(model, classes.DIFFUSERS_MODELS) is not None


def write_config(model: Any, folder: Path) -> dict[str, Any]:
    """Returns what `empty_model` needs beyond the config."""
    with explained("config: cannot be written as JSON", "Correct it.", TypeError, ValueError):
        model.to_json_file(folder / CONFIG)
    return {"class": type(model).__name__}


def buffers_to_keep(model: nn.Module) -> dict[str, Tensor]:
    """All of them: a table such as PixArt's positions depends on the dtype that it was built in, and moved to."""
    return {path: buffer for path, _, _, buffer in computed_buffers(model)}


def empty_model(folder: Path, details: Mapping[str, Any], buffers: Mapping[str, Tensor]) -> nn.Module:
    """The model with its parameters on the meta device, and with `buffers` as its computed buffers."""
    classes.import_diffusers(folder)
    name, config = details.get("class"), read_json(folder / CONFIG)
    kind = classes.find("diffusers", name, classes.DIFFUSERS_MODELS)
    if kind is None:
        raise ThinbitError(
            f"{folder}: {name!r} is not a model of the installed diffusers. Upgrade it, or use "
            "thinbit.load(path, model)."
        )
    if not isinstance(config, dict) or config.get(CLASS_NAME) != name:
        raise ThinbitError(f"{folder / CONFIG}: is not the config of a {name}. Save the model again.")
    failure = explained(f"{folder}: its config cannot be used", "Save the model again.")
    with failure, torch.random.fork_rng(devices=[]), torch.device("cpu"), _EmptyOnMeta():
        model: nn.Module = kind.from_config(config)
    _drop_values(model)
    _set_buffers(folder, model, buffers)
    return model.eval()


class _EmptyOnMeta(TorchFunctionMode):
    """torch's layers start their weights from `torch.empty`, so this spares their memory.

    A whole constructor on the meta device would also lose the tables that it computes into plain attributes.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def _drop_values(model: nn.Module) -> None:
    """Of the few parameters that started from values, so that these too take the checkpoint's dtype and device."""
    empty = {p: nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters() if not p.is_meta}
    for own in map(own_parameters, model.modules()):
        own.update({name: empty[p] for name, p in own.items() if p in empty})


def _set_buffers(folder: Path, model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    spare = dict(buffers)
    for path, module, name, built in computed_buffers(model):
        stored = spare.pop(path, None)
        if stored is None:
            raise ThinbitError(f"{folder}: {path}: this buffer is missing. Save the model again.")
        if stored.shape != built.shape or stored.is_floating_point() != built.is_floating_point():
            raise ThinbitError(
                f"{folder}: {path}: is {built.dtype} {tuple(built.shape)} in the model, but {stored.dtype} "
                f"{tuple(stored.shape)} in the checkpoint. Save the model again."
            )
        own_buffers(module)[name] = stored
    for path in spare:
        raise ThinbitError(f"{folder}: {path}: the model has no such buffer. Save the model again.")
