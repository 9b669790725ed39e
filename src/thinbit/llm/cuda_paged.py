"""Passes over a paged cache on thinbit's CUDA kernels. Each shape is a CUDA graph."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from thinbit.arithmetic import next_power_of_2
from thinbit.kernels.attention import decoder as kernels
from thinbit.kernels.attention import delta_rule
from thinbit.kernels.attention.paged import PagedAttention, extra_parts, splitter
from thinbit.kernels.attention.paging import MAX_DECODED, Parts
from thinbit.kernels.elementwise.upload import Dependent, uploader
from thinbit.llm import fused_layers
from thinbit.llm.backend import finish_logits
from thinbit.llm.batch import SHORT_PROMPT
from thinbit.llm.cuda_backend import chunk_tokens, step_notes, widest
from thinbit.llm.cuda_ops import FusedOps, heads_of
from thinbit.llm.fused_layers import Normed
from thinbit.llm.layout import PADDING, SPLIT, START, Divide, Part, Sections, Shape
from thinbit.llm.paged_runner import PagedRunner, padded
from thinbit.llm.pages import PAGE, Capacity, Piece
from thinbit.llm.reused_backend import RopeTables
from thinbit.measure.graphs import run_and_capture
from thinbit.models.decoder import QKV, Attention, Decoder, DeltaNet

MOST_PADDING = 128
DEPTHS = (6, 10, MAX_DECODED)


class CudaRunner(PagedRunner):
    runs_ahead = True
    steps = ((16, 1), (64, 8), (256, 16), (512, 32), (1024, 64))
    prompt_steps = ((SHORT_PROMPT, 32), (512, 64), (2048, MOST_PADDING))

    def __init__(self, decoder: Decoder, capacity: Capacity, *, fp8_cache: bool = False, **options: Any) -> None:
        like = decoder.like
        self.max_tokens = chunk_tokens(decoder)
        # One list of parts serves all layers, so it is made for those that see the most keys.
        longest = max(decoder.attentions, key=lambda each: each.window or capacity.length, default=None)
        self._heads = heads_of(longest, like.dtype, fp8_cache=fp8_cache) if longest else None
        self._window = longest.window if longest else None
        super().__init__(decoder, capacity, fp8_cache=fp8_cache, **options)
        self.rope: RopeTables = {kind: table.float().contiguous().unbind() for kind, table in self.angles.items()}
        kinds = {heads_of(each, like.dtype, fp8_cache=fp8_cache) for each in decoder.attentions}
        most = max(extra_parts(self._heads, like.device, rows) for rows in (1, self.max_tokens)) if self._heads else 0
        self.attention = {heads: PagedAttention(heads, 2 * most, like.device) for heads in kinds}
        self.notes, self._captures = step_notes(decoder, 1)
        self.order = fused_layers.ReadingOrder(decoder)

    def upload(
        self,
        values: "array[int]",
        to: Tensor,
        tokens: int = 0,
        earlier: Tensor | None = None,
        dependents: Sequence[Dependent] = (),
    ) -> None:
        uploader(to.device)(values, to, tokens, earlier, dependents)

    def shape_of(self, rows: int, depth: int, sequences: int, prompts: int) -> Shape:
        if depth > 1:
            depth = min(rows, next(each for each in DEPTHS if each >= depth))
        few = depth > 1 and rows <= MAX_DECODED  # then the list of parts is kept short, as latency counts
        parts = min(rows, next_power_of_2(sequences) if few else self.max_logits + MOST_PADDING)
        extra = extra_parts(self._heads, self.like.device, rows, depth) if self._heads else 0
        return Shape(rows, depth, parts + extra, prompts)

    def divider(self, shape: Shape) -> Divide:
        if self._heads is None:
            return list
        return partial(split_parts, splitter(self._heads, self.like.device, shape.rows, shape.depth), self._window)

    def ops(self, shape: Shape, inputs: Sections) -> "PagedOps":
        return PagedOps(self, shape, inputs)

    def replay(self, name: Hashable, call: Callable[[], object]) -> None:
        if name in self.graphs:
            self.graphs[name].replay()
        elif not self._captures:
            call()
        else:
            first = next(iter(self.graphs.values()), None)
            self.graphs[name] = run_and_capture(call if first else self._reserving(call), self.like.device, first)

    def store_hidden(self, x: Normed, to: Tensor) -> None:
        to.copy_(fused_layers.finished(x))

    def compute_logits(self, x: Normed, to: Tensor) -> None:
        fused_layers.project((self.decoder.head,), x, to)
        finish_logits(to, self.decoder.logit_divisor, self.decoder.logit_cap)

    def warm_up(self) -> None:
        """On padding alone, which changes no sequence."""
        for rows in sorted({padded(rows, self.prompt_steps) for rows in range(2, self.max_tokens + 1)}, reverse=True):
            length = min(rows, self.capacity.length)
            prompt = Piece([0] * length, 0, PADDING.pages * (length // PAGE + 1), logits=0)
            self.run([prompt] * min(rows // length, self.max_prompts))
        for rows in sorted({padded(rows, self.steps) for rows in range(1, self.capacity.slots + 1)}, reverse=True):
            self.logits_of([0] * rows)
            self.run([PADDING] * rows)
        torch.cuda.current_stream().synchronize()

    def _reserving(self, call: Callable[[], object]) -> Callable[[], object]:
        """One block in the graphs' pool serves all sizes. Otherwise each larger one would add its own."""

        def reserve_and_call() -> None:
            if torch.cuda.is_current_stream_capturing():
                self.like.new_empty((self.max_tokens, 3 * widest(self.decoder) + 3 * len(self.like)))
            call()

        return reserve_and_call


def split_parts(splits: Callable[[list[int]], list[int]], window: int | None, parts: list[Part]) -> list[Part]:
    """The longest sequences go first, and each is split by its share of all keys."""
    parts.sort(key=itemgetter(START), reverse=True)
    counts = splits([min(part[START], window) for part in parts] if window else [part[START] for part in parts])
    pairs = zip(parts, counts, strict=False)
    return [(*part[:SPLIT], split, count, 0) for part, count in pairs for split in range(count)] + parts[len(counts) :]


class PagedOps(FusedOps):
    """Prompts go first through each mixer, and the decoding kernel then fills the other rows of their result."""

    def __init__(self, runner: CudaRunner, shape: Shape, inputs: Sections) -> None:
        super().__init__(runner.cache, runner.rope, runner.like, inputs.positions, runner.order)
        self.shape, self.inputs, self.kernels = shape, inputs, runner.attention

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        inputs, (heads, layer) = self.inputs, self.attention_layer(index, attention)
        out = self.like.new_empty((self.shape.rows, heads.count * heads.size))
        reach: dict[str, Any] = {"window": attention.window, "sinks": attention.sinks}
        if self.shape.prompts:
            from thinbit.kernels.attention import paged_prefill

            queries = kernels.rope_and_cache(heads, layer, qkv, inputs.pages, self.positions)
            tiles = Parts(inputs.tiles, inputs.tables)
            paged_prefill.attend(heads, *self.cache.attention[index], queries, qkv.gates, tiles, out, **reach)
        self.kernels[heads](layer, qkv, Parts(inputs.decoded, inputs.tables), self.shape.depth, out, **reach)
        return out

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        inputs, (sizes, layer), out = self.inputs, self.delta_layer(index, net), None
        if self.shape.prompts:
            from thinbit.kernels.attention.delta_rule_chunked import prefill

            out = prefill(sizes, layer, projected, inputs.prompt_bounds, inputs.prompt_slots, inputs.prompt_positions)
        return delta_rule.paged_step(sizes, layer, projected, inputs.decoded, inputs.slots, self.shape.depth, out)
