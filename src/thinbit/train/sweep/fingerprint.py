"""Digests that say whether stored trials were of the same model, step and code. They are the same in every process.

tune_results.json stores them, so a change to what they cover stops older files from resuming.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from thinbit.compat.transformers import PRETRAINED_PATH_ATTRIBUTES, attention_implementation
from thinbit.io.hub.huggingface import is_pretrained
from thinbit.train.sweep.subject import Subject
from thinbit.version import __version__

TRAINING_SOURCES = ("train/*.py", "kernels/**/training*.py")
LIBRARIES = sys.stdlib_module_names | {"torch", "transformers", "thinbit", "numpy", "triton"}
"""Their code is named and not followed, and so are their objects: loggers, generators and caches differ in each run."""
HOLDERS = (argparse.Namespace, SimpleNamespace, UserDict, UserList, DataLoader, Dataset)
"""The libraries' classes that only hold what the user put there."""
UNRELATED = {*vars(nn.Module()), *PRETRAINED_PATH_ATTRIBUTES}
SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__next__")
MAX_ITEMS, MAX_DEPTH = 256, 16
Seen = dict[int, tuple[int, Any]]
"""By id: the order of the first visit, and the object itself, which keeps its id from being used again."""


def fingerprint(subject: Subject, model: Any) -> dict[str, str]:
    """Of structure and settings, and not of weights, which do not change a step's speed."""
    root = Path(__file__).parents[2]
    sources = sorted(file for pattern in TRAINING_SOURCES for file in root.glob(pattern))
    found = {
        "thinbit": __version__,
        "training code": _digest([file.read_bytes() for file in sources]),
        "model's settings": _digest(state(None if subject.config is not None else model)),
        "step's values": _digest(state(subject.step)),
        "optimizer's values": _digest(state(subject.optimizer)),
    }
    if any(map(is_pretrained, model.modules())):
        found["transformers"] = sys.modules["transformers"].__version__
    if is_pretrained(model):
        tensors = [(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]
        modules = [
            (type(module).__name__, sorted(item for item in vars(module).items() if isinstance(item[1], int | float)))
            for module in model.modules()
        ]
        config = model.config.to_json_string(), attention_implementation(model.config)
        found["model"] = _digest([tensors, modules, config, []])
    return found


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def state(value: Any, seen: Seen | None = None, depth: int = 0) -> Any:
    """The code and the values that `value` refers to, as nested lists. A tensor counts by its shape and dtype."""
    seen = {} if seen is None else seen

    def each(*values: Any) -> list[Any]:
        return [state(item, seen, depth + 1) for item in values]

    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    if value is None or isinstance(value, numbers.Number | str | bytes | range | torch.dtype | torch.device):
        return type(value).__name__, repr(value) if isinstance(value, bytes) else str(value)
    if isinstance(value, Tensor) or (_is_library(type(value).__module__) and hasattr(value, "__array_interface__")):
        return str(value.dtype), tuple(value.shape)
    if depth > MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, tuple):
        return len(value), each(*value[:MAX_ITEMS])
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(repr(state(item, dict(seen), depth + 1)) for item in value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, each(*value.co_consts)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    return each(*_parts(value))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | deque):
        return [len(value), *list(value)[:MAX_ITEMS]]
    if isinstance(value, dict):
        items = sorted(value.items(), key=lambda item: str(item[0]) if isinstance(item[0], str | int) else "")
        return [len(value), *items[:MAX_ITEMS]]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, ModuleType) or inspect.isbuiltin(value):
        return [value.__name__]
    if isinstance(value, type):
        members = [item for kind in value.__mro__ if not _is_library(kind.__module__) for item in vars(kind).items()]
        named = [item for item in members if item[0] in SPECIAL_METHODS or not item[0].startswith(("__", "_abc_"))]
        return [value.__name__, *sorted(named, key=lambda item: item[0])]
    if isinstance(value, nn.Module):
        modules = [(path, type(module), _attributes(module)) for path, module in value.named_modules()]
        return [*modules, *value.named_parameters(), *value.named_buffers()]
    is_config = dataclasses.is_dataclass(value) or hasattr(type(value), "to_diff_dict")  # the latter is transformers'
    if _is_library(type(value).__module__) and not (isinstance(value, HOLDERS) or is_config):
        return [type(value).__name__]
    return [type(value), _attributes(value)]


def _function_parts(function: FunctionType) -> list[Any]:
    if _is_library(function.__globals__.get("__name__")):
        return [function.__name__, getattr(function, "__wrapped__", None)]
    names = sorted(set(_names(function.__code__)))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            used.append(cell.cell_contents)
    modules = [vars(value) for value in used if isinstance(value, ModuleType) and not _is_library(value.__name__)]
    used += [module[name] for module in modules for name in names if name in module]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *used]


def _names(code: CodeType) -> Iterator[str]:
    """With those of its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for name, slot in (item for kind in type(value).__mro__ for item in vars(kind).items()):
        if isinstance(slot, MemberDescriptorType) and not name.startswith("__"):
            with suppress(AttributeError):  # a slot that was never set
                found[name] = slot.__get__(value)
    private = _is_library(type(value).__module__)  # a library keeps its caches and salted hashes there
    return {name: item for name, item in found.items() if name not in UNRELATED and not (private and name[:1] == "_")}


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in LIBRARIES
