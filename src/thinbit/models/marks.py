"""Noticing that a model has changed, in a fraction of the time that reading it takes."""

import dataclasses
import enum
import operator
import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinbit.compat.compiler import COMPILED_CALL, dict_version
from thinbit.compat.modules import (
    PLAIN_TENSORS,
    add_fingerprint,
    backward_hooks,
    forward_hooks,
    has_global_backward_hooks,
    has_global_forward_hooks,
    own_buffers,
    own_children,
    own_parameters,
    submodules,
)
from thinbit.compat.tensors import layout_guard
from thinbit.nn.layers import Shared
from thinbit.nn.patch import Original
from thinbit.nn.plan import Plan

PLAIN = {bool, int, float, str, type(None)}
COLLECTIONS = {list, tuple, set}
OF_EVERY_MODULE = len(vars(nn.Module()))
"""A module's own attributes come after this many of torch's."""
DEPTH, MOST_ITEMS = 3, 128
"""How far `Watch` follows an attribute into the collections and objects that it holds."""
OPAQUE = (nn.Module, Tensor, type, ModuleType, FunctionType, MethodType, enum.Enum, Original, Plan)
STOCK = ("builtins", "torch.", "thinbit.", "transformers.", "diffusers.")
"""Any other class's own attributes are watched too."""
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")


def marks_of(model: Any) -> list[object]:
    """Changes with any module, hook, setting or tensor's address, but not with its values. Holds no tensor."""
    modules, configs = [model, *submodules(model)], (model.config, model.config.get_text_config())
    kinds: list[Any] = [*map(type, modules)]
    marks = [has_global_forward_hooks(), model.dtype, *map(_mark, map(vars, configs)), *kinds, *map(id, modules)]
    for kind in dict.fromkeys(kinds):
        marks += (kind.forward, getattr(sys.modules.get(kind.__module__), "apply_rotary_pos_emb", None))
    settings = [*chain.from_iterable([[each.training, *[*vars(each).values()][OF_EVERY_MODULE:]] for each in modules])]
    marks += [value if type(value) in PLAIN else _mark(value) for value in settings]
    for module in modules:
        add_fingerprint(module, marks, versions=False)
    return marks


def _mark(value: Any) -> object:
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is Shared:
        return value.key
    if kind is dict:
        return [*map(_mark, value), *map(_mark, value.values())]
    if kind in COLLECTIONS:
        return [*map(_mark, value)]
    return value.data_ptr() if kind is Tensor else id(value)


class Watch:
    """For a check on every call of a module. Where `marks_of` walks the modules, it keeps their tables, and so runs no
    Python for each. In return it keeps alive what they held."""

    def __init__(self, block: nn.Module, kind: type | None, config: Any, weights: Sequence[Tensor]) -> None:
        """`kind` is the class in transformers of a decoder's block, whose own attributes are left out."""
        self._modules = submodules(block) if kind else list(block.modules())
        self._weights = [each for each in weights if kind or type(each) in PLAIN_TENSORS]
        self._kinds: list[Any] = [*dict.fromkeys(map(type, self._modules))]
        self._home = sys.modules[kind.__module__] if kind else None
        self._dicts: list[dict[Any, Any]] = [own_children(block), vars(config)] if kind else []
        self._collections: list[Collection[object]] = []
        bases = dict.fromkeys(base for each in self._kinds for base in each.__mro__ if not kind)
        self._collections += [vars(base).values() for base in bases if not base.__module__.startswith(STOCK)]
        seen: set[int] = set()
        for module in self._modules:
            state = vars(module)
            self._dicts += (state, own_parameters(module), own_children(module), *forward_hooks(module))
            self._dicts += backward_hooks(module) if kind else [own_buffers(module)]
            for name in [*state][OF_EVERY_MODULE:]:
                if kind is None and name != COMPILED_CALL:
                    self._add_contents(state[name], DEPTH, seen)
                elif type(state[name]) in (dict, list, Shared):
                    self._add_contents(state[name], 1, seen)
        self._empty = [each for each in self._dicts if not each]
        self._dicts = [each for each in self._dicts if each]
        self._held, self._values, self._versions = self._objects(), self._dict_values(), self._dict_versions()
        self._addresses = [*map(Tensor.data_ptr, self._weights)]
        self._layouts = self._layouts_now()
        self._guard = None if kind else layout_guard(self._weights)

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Sees all that the module and those inside it hold, but for the values in their tensors."""
        attributes = [each for inner in module.modules() for each in vars(inner).values() if type(each) is Tensor]
        tensors = {id(each): each for each in (*module.parameters(), *module.buffers(), *attributes)}.values()
        return cls(
            module, None, None, [each for each in tensors if each.layout == torch.strided and not each.is_nested]
        )

    def tensors(self) -> list[Tensor]:
        """Those in all that it watches."""
        found, rest = {}, [*self._held, *self._values]
        while rest:
            if isinstance(value := rest.pop(), tuple):
                rest += value
            elif isinstance(value, Tensor):
                found[id(value)] = value
        return [*found.values()]

    def sees_no_change(self) -> bool:
        return self.has_same_addresses() and self.has_same_rest()

    def has_same_addresses(self) -> bool:
        """A small part of the check: the memory that the tensors had is still theirs."""
        return [*map(Tensor.data_ptr, self._weights)] == self._addresses

    def has_same_rest(self) -> bool:
        same = _are_same(self._objects(), self._held) and not any(self._empty)
        return same and self._has_same_dicts() and self._has_same_layouts()

    def _has_same_dicts(self) -> bool:
        versions = self._dict_versions()
        if versions != self._versions and not _are_same(self._dict_values(), self._values):
            return False
        self._versions = versions
        return True

    def _has_same_layouts(self) -> bool:
        if self._guard and self._guard(*self._weights):
            return True
        same = self._layouts_now() == self._layouts
        if same and self._guard:
            self._guard = layout_guard(self._weights)
        return same

    def _add_contents(self, value: Any, depth: int, seen: set[int]) -> None:
        """Of a collection, or of an object such as a config."""
        if not depth or id(value) in seen or isinstance(value, OPAQUE):
            return
        seen.add(id(value))
        if isinstance(value, list | set | tuple):
            items: Collection[object] = value
            self._collections += [] if isinstance(value, tuple) else [value, [value]]  # the second marks its end
        elif isinstance(table := value if isinstance(value, dict) else getattr(value, "__dict__", None), dict):
            items = table.values()
            self._dicts.append(table)
        elif dataclasses.is_dataclass(value):  # with slots
            items = _Fields(value)
            self._collections.append(items)
        else:
            return
        for each in items if len(items) <= MOST_ITEMS else ():
            self._add_contents(each, depth - 1, seen)

    def _objects(self) -> list[object]:
        return [
            *chain.from_iterable(self._collections),
            *map(type, self._modules),
            *[each.forward for each in self._kinds],
            self._home and self._home.apply_rotary_pos_emb,
            has_global_forward_hooks(),
            has_global_backward_hooks(),
        ]

    def _dict_values(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, self._dicts))]

    def _dict_versions(self) -> list[int]:
        return [*map(dict_version, self._dicts)]

    def _layouts_now(self) -> list[object]:
        return [*map(_DTYPE_AND_SHAPE, self._weights), *map(Tensor.stride, self._weights)]


class _Fields:
    """A live view of a dataclass's values."""

    def __init__(self, value: Any) -> None:
        self._value, self._names = value, [field.name for field in dataclasses.fields(value)]

    def __iter__(self) -> Iterator[object]:
        return (getattr(self._value, name, None) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, item: object) -> bool:
        return item in iter(self)


def _are_same(ones: Sequence[object], others: Sequence[object]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))
