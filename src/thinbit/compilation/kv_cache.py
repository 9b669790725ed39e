"""Compiling a decoder's block for a call that starts with an empty KV cache, as scoring and embedding do.

Each block has its own index into transformers' cache, so Dynamo would compile every one by itself. While the block's
part of the cache is empty, it only hands in its keys and values, and a stand-in that ignores the index can take them.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def index_of(block: nn.Module) -> int | None:
    """None unless all of its parts agree."""
    indices = {vars(module).get("layer_idx") for module in block.modules()} - {None}
    index = indices.pop() if len(indices) == 1 else None
    return index if isinstance(index, int) else None


class Deferred:
    """A call's arguments, with the stand-in in the place of the cache."""

    def __init__(self, cache: Any, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._cache, self._index, self._stand_in = cache, index, _stand_in_class()()
        self.args = tuple(self._stand_in if each is cache else each for each in args)
        self.kwargs = {name: self._stand_in if each is cache else each for name, each in kwargs.items()}

    @staticmethod
    def takes(cache: Any, index: int | None) -> bool:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        if type(cache) is not DynamicCache or index is None or cache.offloading:
            return False
        plain = index >= len(cache.layers) or type(cache.layers[index]) in (DynamicLayer, DynamicSlidingWindowLayer)
        return plain and cache.get_seq_length(index) == 0

    def finish(self) -> None:
        for keys, values in self._stand_in.received:
            self._cache.update(keys, values, self._index)


@functools.cache
def _stand_in_class() -> type:
    from transformers.cache_utils import DynamicCache

    class StandIn(DynamicCache):
        """It has no layers, so any use but one `update` raises."""

        def __init__(self) -> None:
            self.received: list[tuple[Tensor, Tensor]] = []

        def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            if self.received:
                raise NotImplementedError("the block updates its KV cache twice")
            self.received.append((key_states, value_states))
            return key_states, value_states

    return StandIn
