"""Noticing that a model has changed, in a fraction of the time that reading it takes. Marks hold no tensor."""

import sys
from itertools import chain
from typing import Any

from torch import Tensor, nn

from thinbit.compat.modules import add_fingerprint, has_global_forward_hooks, submodules
from thinbit.nn.layers import Shared

PLAIN = {bool, int, float, str, type(None)}
COLLECTIONS = {list, tuple, set}
OF_EVERY_MODULE = len(vars(nn.Module()))
"""A module's own attributes come after this many of torch's."""


def marks_of(model: Any) -> list[object]:
    """Changes with any module, hook, setting or tensor's address, but not with a tensor's values."""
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
