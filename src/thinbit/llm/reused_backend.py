"""A backend that serves later requests too, by replaying the graphs that it has captured."""

import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from thinbit.arithmetic import round_up
from thinbit.compat.modules import add_fingerprint, own_buffers, own_parameters
from thinbit.llm.backend import Backend
from thinbit.llm.kv_cache import allocations
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Decoder, UnsupportedError
from thinbit.models.lora import Adapted
from thinbit.nn.layers import Quantized

LENGTH_STEP = 256
"""The cache's length is a multiple of this, so that similar requests share it and its graphs."""
RopeTables = dict[str | None, Sequence[Tensor]]
"""The cosines and the sines of each `rope_type`."""


class ReusedBackend(Backend):
    """A subclass ends its constructor with `follow`. It holds the weights' addresses, and keeps none alive."""

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, round_up(length, LENGTH_STEP), fp8_cache=fp8_cache)
        # A short prompt's padding may read past the request's length, and must not find NaN there.
        self.rope: RopeTables = {
            kind: self.like.new_zeros((2, self.cache.length, size // 2), dtype=torch.float32).unbind()
            for kind, size in decoder.rope.sizes.items()
        }
        self.notes: tuple[str, ...] = ()
        """On the parts of a step that could not be fused."""
        self._sizes = _sizes(decoder)
        self._weights: object = None

    @abstractmethod
    def adapt(self, decoder: Decoder) -> None:
        """Sets `notes`, and whatever else depends on the weights' schemes and kernels."""

    def holds(self, request: Request) -> bool:
        return len(request.prompts) == len(self.tokens) and request.length <= self.cache.length

    def can_replay(self, request: Request, device: torch.device) -> bool:
        """Whether the graphs would read only allocated memory, however the model has changed since `follow`."""
        if device != self.like.device or not self.holds(request) or max(map(max, request.prompts)) >= self._vocabulary:
            return False
        return all((held := weak()) is not None and held.data_ptr() == address for weak, address in self._storages)

    def fits(self, decoder: Decoder) -> bool:
        cache = self.cache
        needed = allocations(decoder, len(self.tokens), cache.length, fp8=cache.fp8, slack=self.ring_slack)
        return cache.allocations == needed and self._sizes == _sizes(decoder)

    def follow(self, decoder: Decoder) -> None:
        """For a model that `fits`, and that may have changed."""
        self.angles = decoder.rope
        self._rope_marks: list[object] = []
        self._vocabulary = cast(nn.Embedding, decoder.embedding).num_embeddings
        leaves = list(_leaves(decoder))
        weights = [(x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in leaves if isinstance(x, Tensor)}
        self._storages = [(weakref.ref(each), address) for address, each in storages.items()]
        self.weight_bytes = sum(each.nbytes() for each in storages.values())
        if weights != self._weights:
            self._weights = weights
            self.graphs.clear()
            self.adapt(decoder)

    def has_rope(self, request: Request) -> bool:
        return self._rope_marks == self._marks_of_rope(request)

    def start(self, request: Request) -> None:
        if not self.has_rope(request):
            for kind, tables in self.angles.tables(self._rope_positions(request), self.like.device).items():
                for own, table in zip(self.rope[kind], tables, strict=True):
                    own[: len(table)] = table
            self._rope_marks = self._marks_of_rope(request)

    def _rope_positions(self, request: Request) -> range:
        """If they can, the tables cover the whole cache, and so serve requests of other lengths too."""
        first = request.rope_positions.start
        return range(first, first + self.cache.length) if self.angles.static else request.rope_positions

    def _marks_of_rope(self, request: Request) -> list[object]:
        marks: list[object] = [self._rope_positions(request)]
        add_fingerprint(self.angles.module, marks)
        return marks


def check_bounds(decoder: Decoder) -> None:
    """The kernels check no index. Each error's message completes a sentence about the fused loop."""
    if decoder.head.out_features > cast(nn.Embedding, decoder.embedding).num_embeddings:
        raise UnsupportedError("needs an embedding for every token that the head can give")
    for layer in layers_of(decoder):
        bias = own_parameters(layer.base if isinstance(layer, Adapted) else layer).get("bias")
        if bias is not None and bias.shape != (layer.out_features,):
            raise UnsupportedError("needs each bias to have a value for every output")


def layers_of(decoder: Decoder) -> list[nn.Linear]:
    values = [value for part in decoder.parts for value in vars(part).values()]
    values += [each for value in values if isinstance(value, tuple) for each in value]
    return [value for value in values if isinstance(value, nn.Linear)]


def _sizes(decoder: Decoder) -> object:
    like = decoder.like
    return len(like), like.dtype, like.device, decoder.head.out_features, decoder.rope.sizes


def tensors_of(decoder: Decoder) -> list[Tensor]:
    return [value for value in _leaves(decoder) if isinstance(value, Tensor)]


def _leaves(decoder: Decoder) -> Iterator[object]:
    """The settings and tensors of a model that a captured graph depends on."""
    values = [value for part in decoder.parts for name, value in vars(part).items() if name != "module"]
    for value in values:
        if value is None or isinstance(value, int | float | str | Tensor):
            yield value
        elif isinstance(value, tuple):
            values += value
        elif isinstance(value, Adapted):
            values += (value.base, *value.adapters)
        elif isinstance(value, nn.Module):
            yield value.key if isinstance(value, Quantized) else None
            values += (*own_parameters(value).values(), *own_buffers(value).values())
