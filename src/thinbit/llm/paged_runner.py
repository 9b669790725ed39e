"""Forward passes over a paged KV cache. Their rows are padded to a few sizes, each of which has a graph."""

import ctypes
import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.kernels.attention.paging import MAX_DECODED
from thinbit.kernels.elementwise.upload import Dependent, resolve
from thinbit.llm import layout
from thinbit.llm.forward import Ops, forward
from thinbit.llm.kv_cache import KVCache
from thinbit.llm.layout import Divide, Sections, Shape
from thinbit.llm.pages import PAGE, Capacity, Piece
from thinbit.llm.reused_backend import tensors_of
from thinbit.models.decoder import Decoder
from thinbit.models.reading import rope_switch

Forward = Callable[[Decoder, Ops[Any], Tensor], Any]


class PassRunner(ABC):
    """What a scheduler needs of a model."""

    capacity: Capacity
    max_tokens: int
    """In one pass."""
    max_prompts = 1
    """The most pieces of a pass that are not decoded."""
    max_logits = 1
    runs_ahead = False
    """Whether `run` only queues its work."""
    shares_pages = False
    has_states = False
    """Whether a sequence has more than its pages. A pass that fails leaves that in no known state."""
    rope_switch: int | None = None
    """A longer sequence has other angles for all its tokens, and takes them at this `rope_offset`, rounded up."""
    notes: tuple[str, ...] = ()
    hidden: Tensor
    """The head's input for each token of the last pass, if that had a prompt or the runner `keeps_hidden`."""

    @abstractmethod
    def run(self, pieces: Sequence[Piece], earlier: Tensor | None = None) -> Tensor:
        """The logits that the pieces ask for, until the next call. `earlier` has the tokens of the last step."""

    @abstractmethod
    def logits_of(self, rows: Sequence[int]) -> Tensor:
        """For up to `max_logits` tokens of the last pass, which had a prompt."""

    def copy_states(self, source: int, target: int) -> None:
        raise NotImplementedError

    def warm_up(self) -> None:  # noqa: B027
        """Compiles and captures what later passes would."""


class PagedRunner(PassRunner):
    """It keeps nothing between passes but the cache, so a smaller `start` takes tokens back."""

    max_tokens, max_prompts, shares_pages = 512, 64, True
    steps: Sequence[tuple[int, int]] = ((1 << 30, 1),)
    """Up to each count of rows, what they are padded to a multiple of."""
    prompt_steps = steps
    activations: torch.dtype | None = None
    """If it is not the model's dtype."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        *,
        fp8_cache: bool = False,
        keeps_hidden: bool = False,
        forward: Forward = forward,
    ) -> None:
        self.capacity, self._keeps_hidden, self._forward = capacity, keeps_hidden, forward
        self.like = like = torch.empty_like(decoder.like)
        self.hold(decoder)
        self.cache = KVCache(decoder, capacity.slots + 1, PAGE, fp8=fp8_cache, pages=capacity.pages + 1)
        self.has_states = bool(self.cache.delta)
        if self.has_states:
            self.max_prompts = 16  # DeltaNet's prefill launches programs for each that there might be
        self.angles = self._rope_tables(decoder)
        self.max_logits = padded(max(capacity.slots, 2 * MAX_DECODED), self.steps)
        self.max_tokens = padded(max(self.max_tokens, self.max_logits), self.prompt_steps)
        dtype, vocabulary = self.activations or like.dtype, decoder.head.out_features
        self.hidden = like.new_zeros((self.max_tokens, len(like)), dtype=dtype)
        self.logits = like.new_full((self.max_logits, round_up(vocabulary, 16)), -torch.inf, dtype=dtype)[
            :, :vocabulary
        ]
        self.chosen = like.new_zeros(round_up(self.max_logits, 4), dtype=torch.int32)
        """The rows of `hidden` that the head takes."""
        largest = self.shape_of(self.max_tokens, 1, self.max_tokens, self.max_prompts)
        tables = (self.max_logits + self.max_prompts) * cdiv(capacity.length, PAGE)
        self.inputs = like.new_zeros(layout.packed_size(largest, tables), dtype=torch.int32)
        self.graphs: dict[Hashable, Any] = {}
        """CUDA graphs, or the CPU's programs."""
        self._prepared: dict[Hashable, tuple[Shape, Divide, Tensor]] = {}
        """For the small passes. With a draft model, the device waits for all that the host does before a pass."""
        self.pieces: Sequence[Piece] = ()
        """Of the pass that is running."""

    def hold(self, decoder: Decoder | None) -> None:
        """Graphs know only the weights' addresses. After None it keeps no weight alive, and needs the same again."""
        self._decoder = decoder
        self._weights = [each.detach() for each in tensors_of(decoder)] if decoder else []

    @property
    def decoder(self) -> Decoder:
        assert self._decoder is not None
        return self._decoder

    @abstractmethod
    def ops(self, shape: Shape, inputs: Sections) -> Ops[Any]: ...

    @abstractmethod
    def replay(self, name: Hashable, call: Callable[[], object]) -> None:
        """Calls with one name do the same work on the same tensors."""

    @abstractmethod
    def store_hidden(self, x: Any, to: Tensor) -> None: ...

    @abstractmethod
    def compute_logits(self, x: Any, to: Tensor) -> None: ...

    def gather(self, table: Tensor, rows: Tensor) -> Tensor:
        return table.index_select(0, rows)

    def upload(
        self,
        values: "array[int]",
        to: Tensor,
        tokens: int = 0,
        earlier: Tensor | None = None,
        dependents: Sequence[Dependent] = (),
    ) -> None:
        """The first `tokens` values are ids, which may stand for `earlier` ones."""
        if earlier is not None:
            resolve(values, tokens, earlier, dependents)
        if len(values) > len(to):
            raise IndexError("the pass is larger than the runner's capacity")
        if to.is_cpu:  # after a step the caches are cold, and torch's operators cost much more
            ctypes.memmove(to.data_ptr(), values.buffer_info()[0], len(values) * values.itemsize)
        else:
            to[: len(values)] = torch.frombuffer(values, dtype=torch.int32)

    def shape_of(self, rows: int, depth: int, sequences: int, prompts: int) -> Shape:
        """For a pass in which that many sequences are decoded, with its padding."""
        return Shape(rows, min(depth, 2), rows, prompts)

    def divider(self, shape: Shape) -> Divide:
        return list if shape.depth == 1 else partial(layout.cut, most=1)

    def run(self, pieces: Sequence[Piece], earlier: Tensor | None = None) -> Tensor:
        counts, decoded = [len(piece.tokens) for piece in pieces], 0
        for piece, count in zip(pieces, counts, strict=True):
            if piece.logits != count or count > MAX_DECODED or (self.has_states and len(piece.slots) != count):
                break
            decoded += 1
        tokens, has_prompts = sum(counts), decoded < len(pieces)
        key = (tokens, max(counts[:decoded] or [1]), decoded, has_prompts)
        shape, divide, logits = prepared = self._prepared.get(key) or self._prepare(*key)
        if tokens <= MAX_DECODED and not has_prompts:
            self._prepared[key] = prepared
        packed = layout.pack(pieces, decoded, shape, divide)
        self.upload(packed, self.inputs, shape.rows, earlier, layout.dependents(pieces[:decoded], shape, packed))
        self.pieces = pieces
        self.replay(shape, partial(self._pass, shape))
        if not has_prompts:
            return logits
        ends = itertools.accumulate(counts)
        return self.logits_of(
            [row for piece, end in zip(pieces, ends, strict=True) for row in range(end - piece.logits, end)]
        )

    def logits_of(self, rows: Sequence[int]) -> Tensor:
        if rows:
            count = padded(len(rows), self.steps)
            chosen = self.chosen[:count]
            self.upload(array("i", [*rows, *[rows[-1]] * (count - len(rows))]), chosen)
            self.replay(count, lambda: self.compute_logits(self.gather(self.hidden, chosen), self.logits[:count]))
        return self.logits[: len(rows)]

    def copy_states(self, source: int, target: int) -> None:
        for layer in self.cache.delta.values():
            for tensor in layer:
                tensor[target] = tensor[source]

    def _prepare(self, tokens: int, depth: int, decoded: int, has_prompts: bool) -> tuple[Shape, Divide, Tensor]:
        rows = padded(tokens, self.prompt_steps if has_prompts else self.steps)
        shape = self.shape_of(rows, depth, decoded + rows - tokens, min(rows, self.max_prompts) if has_prompts else 0)
        return shape, self.divider(shape), self.logits[:tokens]

    def _pass(self, shape: Shape) -> None:
        inputs = layout.sections(shape, self.inputs)
        x = self._forward(self.decoder, self.ops(shape, inputs), inputs.ids)
        if shape.prompts or self._keeps_hidden:
            self.store_hidden(x, self.hidden[: shape.rows])
        if not shape.prompts:
            self.compute_logits(x, self.logits[: shape.rows])

    def _rope_tables(self, decoder: Decoder) -> dict[str | None, Tensor]:
        length, device, rope = self.capacity.length, self.like.device, decoder.rope
        switch = None if rope.static else rope_switch(rope.module.config)
        if switch is None or length <= switch:
            return rope.tables(range(length), device)
        self.rope_switch = switch
        short, long = rope.tables(range(switch), device), rope.tables(range(length), device)
        gap = (0, 0, 0, -switch % PAGE)
        return {kind: torch.cat((torch.nn.functional.pad(short[kind], gap), long[kind]), 1) for kind in long}


def padded(rows: int, steps: Sequence[tuple[int, int]]) -> int:
    return round_up(rows, next((step for most, step in steps if rows <= most), steps[-1][1]))
