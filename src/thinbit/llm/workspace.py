"""The GPU memory of one batch, and the work that reads and writes it: a prompt's tokens, and one step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinbit.kernels.decoding.run import Attention, Layer, Sampler, add_norm
from thinbit.kernels.decoding.sources import Heads
from thinbit.llm import fused_layers
from thinbit.llm.fused_layers import HalfNormed
from thinbit.llm.kv_cache import Cache
from thinbit.llm.llama import Llama


class Chunk(NamedTuple):
    """Tokens of one or more prompts, end to end. Only a chunk of one prompt may start inside it."""

    ids: Tensor
    rows: Tensor
    positions: Tensor
    bounds: Tensor
    """Where each prompt starts, and where the last ends."""
    first_row: int
    last_row: int
    start: int = 0
    """The position of its first token."""


class Workspace:
    """Nothing in it refers to the model, so it keeps no weights alive."""

    def __init__(self, llama: Llama, heads: Heads, batch: int, length: int) -> None:
        self.cache = Cache(llama, batch, length, fp8=heads.fp8_cache)
        self.cos, self.sin = llama.norm.new_zeros((2, length, llama.head_size // 2), dtype=torch.float32)
        self.attention = Attention(heads, batch, self.cos, self.sin)
        self.sampler = Sampler(batch, llama.head.out_features, llama.norm)
        self.last = llama.norm.new_empty((batch, len(llama.norm)))
        """The normed hidden state of each prompt's last token."""

    def set_rotations(self, llama: Llama, length: int) -> None:
        """A short prompt's padding may read past `length`, and must not find NaN there."""
        self.cos[:length], self.sin[:length] = (table[:, : llama.head_size // 2] for table in llama.rotations(length))

    def step(self, llama: Llama) -> None:
        """From each row's token to its next. No kernel after the embedding starts before the last step has ended."""
        hidden, epsilon = fused_layers.embed(llama.embedding, self.sampler.tokens, llama.norm), llama.epsilon
        x = HalfNormed(add_norm(hidden, None, llama.blocks[0].attention_norm, epsilon))
        following = [*((block.attention_norm, block.qkv) for block in llama.blocks[1:]), (llama.norm, (llama.head,))]
        for index, (block, (gains, then)) in enumerate(zip(llama.blocks, following, strict=True)):
            qkv = fused_layers.project(block.qkv, x)
            mixed = self.attention.attend(self._layer(llama, index), qkv, self.sampler.positions, epsilon)
            x = fused_layers.add(block.out, mixed, hidden, block.mlp_norm, epsilon, then=block.gate_up, gated=True)
            x = fused_layers.add(block.down, fused_layers.gate(block.gate_up, x), hidden, gains, epsilon, then=then)
        self._sample(llama, x)

    def prefill(self, llama: Llama, chunk: Chunk) -> None:
        """Through the layers' own kernels for many rows."""
        hidden, epsilon, y = fused_layers.embed(llama.embedding, chunk.ids, llama.norm), llama.epsilon, None
        for index, block in enumerate(llama.blocks):
            qkv = fused_layers.side_by_side(block.qkv, add_norm(hidden, y, block.attention_norm, epsilon))
            self.attention.rotate(self._layer(llama, index), qkv, chunk.rows, chunk.positions, epsilon)
            y = block.out(self._attend_among(llama, index, qkv, chunk)).contiguous()
            x = add_norm(hidden, y, block.mlp_norm, epsilon)
            y = block.down(fused_layers.gate_apart(block.gate_up, x)).contiguous()
        assert y is not None
        last = self.last[chunk.first_row : chunk.last_row + 1]
        ends = chunk.bounds[1 : len(last) + 1] - 1
        last.copy_(add_norm(hidden.index_select(0, ends), y.index_select(0, ends), llama.norm, epsilon))

    def first_tokens(self, llama: Llama) -> None:
        """Once every prompt is in the cache."""
        self._sample(llama, HalfNormed(self.last))

    def _sample(self, llama: Llama, x: HalfNormed) -> None:
        fused_layers.project((llama.head,), x, self.sampler.logits)
        self.sampler()

    def _layer(self, llama: Llama, index: int) -> Layer:
        block, scales = llama.blocks[index], self.cache.scales
        return Layer(self.cache.items[index], None if scales is None else scales[index], block.head_norms, block.window)

    def _attend_among(self, llama: Llama, index: int, qkv: Tensor, chunk: Chunk) -> Tensor:
        tokens, window = len(qkv), llama.blocks[index].window
        operands: Sequence[Tensor] = qkv.view(tokens, -1, llama.head_size).split_with_sizes(
            [llama.heads, llama.kv_heads, llama.kv_heads], 1
        )
        bounds = None if chunk.start else chunk.bounds
        if chunk.start:
            cached = self.cache.read(index, slice(chunk.first_row, chunk.first_row + 1), slice(chunk.start + tokens))
            operands = (operands[0][None], *cached.transpose(2, 3))
        # torch's public function takes neither prompts end to end nor a window, and aligns its mask at the start.
        limits = {} if window is None else {"window_size_left": min(window, 2**31) - 1, "window_size_right": 0}
        result: Tensor = torch.ops.aten._flash_attention_forward(
            *operands, bounds, bounds, tokens, chunk.start + tokens, 0.0, True, False, **limits
        )[0]
        return result.reshape(tokens, -1)
