"""Noticing that a model has changed, in a fraction of the time that reading it takes."""

import operator
import sys
from collections.abc import Collection, Sequence
from itertools import chain, starmap
from typing import Any

from torch import Tensor, nn

from thinbit.compat.modules import (
    add_fingerprint,
    backward_hooks,
    forward_hooks,
    has_global_backward_hooks,
    has_global_forward_hooks,
    own_children,
    own_parameters,
    submodules,
)
from thinbit.nn.layers import Shared

PLAIN = {bool, int, float, str, type(None)}
COLLECTIONS = {list, tuple, set}
OF_EVERY_MODULE = len(vars(nn.Module()))
"""A module's own attributes come after this many of torch's."""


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
    """For a check on every call of a block. Where `marks_of` walks the modules, it keeps their tables, and so runs no
    Python for each. In return it keeps alive what they held."""

    def __init__(self, block: nn.Module, kind: type, config: Any, weights: Sequence[Tensor]) -> None:
        """`kind` is the block's class in transformers."""
        self._modules, self._weights = submodules(block), weights
        self._kinds: list[Any] = [*dict.fromkeys(map(type, self._modules))]
        self._home = sys.modules[kind.__module__]
        hooks = [each for module in self._modules for each in (*forward_hooks(module), *backward_hooks(module))]
        self._sized: list[Collection[object]] = [*hooks, *map(vars, self._modules)]
        self._tables: list[Collection[object]] = [own_children(block).values(), vars(config).values()]
        self._settings: list[tuple[dict[str, object], str]] = []
        for module in self._modules:
            state = vars(module)
            own = [*state][OF_EVERY_MODULE:]
            self._settings += [(state, name) for name in ("training", *own)]
            self._tables += (own_parameters(module).values(), own_children(module).values())
            for value in (state[name] for name in own):
                if type(value) in (dict, list, Shared):
                    self._tables.append(
                        value if type(value) is list else (vars(value) if type(value) is Shared else value).values()
                    )
        self._held = self._objects()
        self._marks = self._values()

    def sees_no_change(self) -> bool:
        objects = self._objects()
        same = len(objects) == len(self._held) and all(map(operator.is_, objects, self._held))
        return same and self._values() == self._marks

    def _objects(self) -> list[object]:
        return [
            *chain.from_iterable(self._tables),
            *starmap(dict.get, self._settings),
            *map(type, self._modules),
            *[each.forward for each in self._kinds],
            self._home.apply_rotary_pos_emb,
        ]

    def _values(self) -> list[object]:
        weights = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in self._weights]
        return [has_global_forward_hooks(), has_global_backward_hooks(), *map(len, self._sized), *weights]
