"""Digests that say whether stored trials were of the same model, step and code. They are the same in every process."""

import functools
import hashlib
import inspect
import sys
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from thinbit.io.hub.huggingface import is_pretrained
from thinbit.train.sweep.state import state
from thinbit.train.sweep.subject import Subject
from thinbit.version import __version__

TRAINING_SOURCES = ("train", "kernels/training")
VERSIONED = ("torch.", "transformers.", "thinbit.")
MAX_ITEMS = 64
STATES = ("model's settings", "step's values", "optimizer's values")
"""The digests that a stored file may lack. The others must stay as they are, or no such file could be resumed."""


def versions(model: nn.Module) -> dict[str, str]:
    root = Path(__file__).parents[2]
    files = sorted(file for folder in TRAINING_SOURCES for file in (root / folder).glob("*") if file.is_file())
    found = {"thinbit": f"{__version__}+{_digest([file.read_bytes() for file in files])[:8]}"}
    if any(map(is_pretrained, model.modules())):
        found["transformers"] = sys.modules["transformers"].__version__
    return found


def digests(subject: Subject, model: nn.Module) -> dict[str, str]:
    """Of the model's structure and not of its weights, which do not change its speed."""
    tensors = [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]
    kinds: list[Any] = [
        kind for kind in dict.fromkeys(map(type, model.modules())) if not kind.__module__.startswith(VERSIONED)
    ]
    modules = [(type(module).__name__, _settings(module)) for module in model.modules()]
    config: Any = model.config if is_pretrained(model) else None
    settings = config and (config.to_json_string(), config._attn_implementation)
    states = (None if subject.config is not None else model, subject.step, subject.optimizer)
    return {
        "model": _digest([tensors, modules, settings, [_outline(kind.forward, set()) for kind in kinds]]),
        "step": _digest(_outline(subject.step, set())),
        "optimizer": _digest(_outline(subject.optimizer, set())),
        **{name: _digest(state(value)) for name, value in zip(STATES, states, strict=True)},
    }


def _settings(module: nn.Module) -> list[tuple[str, Any]]:
    return sorted((name, value) for name, value in vars(module).items() if isinstance(value, int | float))


def _outline(value: Any, seen: set[int]) -> Any:
    """A function's instructions and the values that it refers to, without its file, its lines or any address."""
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(constant, seen) for constant in value.co_consts]
    if isinstance(value, tuple):
        return [_outline(item, seen) for item in value[:MAX_ITEMS]]
    if isinstance(value, list | dict | FunctionType):
        if id(value) in seen:
            return None
        seen.add(id(value))
    if isinstance(value, list):
        return [_outline(item, seen) for item in value[:MAX_ITEMS]]
    if isinstance(value, dict):
        return [_outline(item, seen) for item in list(value.items())[:MAX_ITEMS]]
    if isinstance(value, functools.partial):
        return _outline((value.func, value.args, value.keywords), seen)
    if inspect.ismethod(value):
        return _outline(value.__func__, seen)
    if isinstance(value, FunctionType) and not str(value.__module__).startswith(VERSIONED):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        used = tuple(value.__globals__.get(name) for name in value.__code__.co_names)
        return _outline((value.__code__, value.__defaults__, value.__kwdefaults__, cells, used), seen)
    return getattr(value, "__name__", type(value).__name__)


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
