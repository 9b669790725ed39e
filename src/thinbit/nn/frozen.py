"""A frozen layer that is held in FP8 while adapters train. To everything else it is still its float weight."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import parse
from thinbit.nn.convert import Transaction
from thinbit.nn.dequantize import revert
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import set_class
from thinbit.nn.quantize import naming_out_of_memory, plain, store
from thinbit.nn.sites import Site
from thinbit.nn.spill import to_file
from thinbit.progress import bar

SCHEME = "fp8+fp8"


class FrozenLinear(QuantLinear):
    """`.weight`, the `state_dict` and merging use the float weight, which waits in a temporary file."""

    float_weight: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        view: Any = super().weight
        if not torch.compiler.is_compiling():
            view.compute = partial(self.float_weight.to, self.like, copy=True)
        result: Tensor = view
        return result

    def write_state(self, state: dict[str, Any], prefix: str) -> None:
        for name in self.part_names:
            del state[prefix + name]
        state[prefix + "weight"] = self.float_weight.to(self.like.dtype)

    def read_state(self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]) -> set[str]:
        values = state.get(name := prefix + "weight")
        if values is None:
            missing.append(name)
        elif not values.is_floating_point() or values.shape != self.float_weight.shape:
            errors.append(f"{name}: expected floats of shape {self.header.shape}, got {values.dtype} {values.shape}.")
        else:
            self._write(values)
        return {name, *(prefix + part for part in self.part_names)}

    @torch.no_grad()
    def _write(self, values: Tensor) -> None:
        values = values.to(self.like).expand_as(self.float_weight)
        parts = self.header.pack(encode_weight(values, self.header.scheme.weights, search=False))
        for stored, new in zip((*self.stored_parts(), self.float_weight), (*parts, values), strict=True):
            stored.copy_(new)


def freeze(sites: Sequence[Site]) -> None:
    """All of them or none."""
    with ExitStack() as undo, bar("Quantizing", len(sites)) as advance:
        undo.callback(thaw, [site.owner for site in sites])
        for site in sites:
            weight = to_file(site.weight)
            with naming_out_of_memory(site), Transaction(spill=False) as transaction:
                transaction.install(site, store(site, parse(SCHEME), (), partial(plain, search=False)))
                set_class(site.owner, FrozenLinear)
                site.owner.float_weight = weight
            advance()
        undo.pop_all()


def thaw(modules: Iterable[nn.Module]) -> None:
    for layer in [module for module in modules if isinstance(module, FrozenLinear)]:
        revert(Site([""], [layer], layer.header.shape), trainable=False)
