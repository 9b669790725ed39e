"""The frozen base of LoRA, stored in FP8 with no float copy, and made float again before anything needs that."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from thinbit.formats.schemes import parse
from thinbit.nn.dequantize import revert
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import Owner, patch
from thinbit.nn.quantize import apply, plain
from thinbit.nn.sites import Site
from thinbit.train.linear import may_be_sharded, rounded_linear

SCHEME = "fp8+fp8"
STORED = "_thinbit_stored_with"
"""On the layers of a block that `store` quantized, and on peft's wrappers around them: all those layers."""


def is_distributed() -> bool:
    """Under a launcher, transformers' Trainer may start the process group only later."""
    return may_be_sharded() or int(os.environ.get("WORLD_SIZE") or 1) > 1


def can_store(sites: Sequence[Site]) -> bool:
    """Whether a block's layers are a float base that only adapters train."""
    if any(site.quantized or len(site.modules) > 1 for site in sites) or not any(site.adapters for site in sites):
        return False
    return not any(site.owner.get_parameter("weight").requires_grad or site.weight.is_meta for site in sites)


def store(blocks: Sequence[Sequence[Site]]) -> None:
    apply({site: (parse(SCHEME), ()) for sites in blocks for site in sites}, partial(plain, search=False))
    for sites in blocks:
        layers = [site.owner for site in sites]
        for site in sites:
            for module in (site.owner, *site.adapters):
                vars(module)[STORED] = layers
            for wrapper in site.adapters:
                patch(wrapper, Owner.TRAINING, own_forward, MergesInFloat)


def restore(modules: Iterable[nn.Module]) -> None:
    """Dequantizes what `store` made of these modules' blocks. The layers stay converted."""
    for module in list(modules):
        for layer in vars(module).pop(STORED, ()):
            if vars(layer).pop(STORED, layer is module) and isinstance(layer, QuantLinear):
                revert(Site([""], [layer], layer.header.shape), trainable=False)
                patch(layer, Owner.TRAINING, rounded_linear)


def own_forward(base: Any) -> Callable[..., Any]:
    """Stored models name this function."""
    forward: Callable[..., Any] = base.forward
    return lambda self, *args, **kwargs: forward(self, *args, **kwargs)


class MergesInFloat:
    """For peft's wrapper. Merging into FP8 would round much of an adapter away."""

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        restore([self])
        super().merge(*args, **kwargs)  # type: ignore[misc]
