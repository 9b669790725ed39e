"""The Llama family's loop in torch's own operators, for a CPU and for whatever `kernel_loop` refuses.

On a CPU, a small model spends as long in transformers' bookkeeping as it does reading 8-bit weights. This loop calls
the model's own linear layers, so it runs any plan, and does the rest with a third of the operations. All prompts end
at one place in the cache, so a step writes one column of it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from thinbit.llm.kv_cache import Cache
from thinbit.llm.llama import Llama
from thinbit.llm.request import Request
from thinbit.llm.sampling import picker
from thinbit.measure.graphs import run_and_capture
from thinbit.nn.layers import for_one_row

CHUNK = 512
"""Tokens of a prompt that go through the model at once."""

Layer = Callable[[Tensor], Tensor]


def run(llama: Llama, request: Request, *, fp8_cache: bool) -> None:
    steps, pick = Steps(llama, request.prompts, request.length, fp8_cache), picker(request.sampling, llama.norm.device)
    tokens = pick(steps.logits)
    while request.emit(tokens.tolist()):
        tokens = pick(steps(tokens.clamp(min=0)))


class Steps:
    def __init__(self, llama: Llama, prompts: Sequence[Sequence[int]], length: int, fp8_cache: bool) -> None:
        like, size = llama.norm, llama.head_size
        self.llama, self.length, self.at = llama, length, max(map(len, prompts))
        self.cache = Cache(llama, len(prompts), length, fp8=fp8_cache)
        self.cache.clear(length if like.is_cuda else self.at)
        self.cos, self.sin = (table.to(like.dtype) for table in llama.rotations(length))
        self.identity = torch.eye(size, dtype=like.dtype, device=like.device)
        self.quarter_turn = torch.cat((-self.identity[:, size // 2 :], self.identity[:, : size // 2]), 1)
        self.columns = torch.arange(length, device=like.device)
        self.starts = torch.tensor([self.at - len(prompt) for prompt in prompts], device=like.device)
        self.padded = any(len(prompt) < self.at for prompt in prompts)

        self.layers = _layers(llama, lambda layer: layer)
        last = torch.cat([self._prefill(row, prompt) for row, prompt in enumerate(prompts)])
        self.logits = self._head(last)
        """For the next token of each row."""
        if len(prompts) == 1:
            self.layers = _layers(llama, lambda layer: for_one_row(layer, like.dtype))
        self.graph: torch.cuda.CUDAGraph | None = None
        self.tokens, self.column = torch.empty_like(self.starts), self.starts.new_empty(1)

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each row."""
        self.at += 1
        if not tokens.is_cuda:
            return self._step(tokens, slice(self.at - 1, self.at), self.at)
        self.tokens.copy_(tokens)
        self.column.fill_(self.at - 1)
        if self.graph:
            self.graph.replay()
        else:
            self.graph = run_and_capture(
                lambda: self.logits.copy_(self._step(self.tokens, self.column, self.length)), tokens.device
            )
        return self.logits

    def _step(self, tokens: Tensor, column: slice | Tensor, seen: int) -> Tensor:
        llama, rows, at = self.llama, len(tokens), self.columns[column]
        positions = at - self.starts
        # A matrix, so that rotating a layer's queries and keys is one operation.
        rotation = self.identity * self.cos[positions, None] + self.quarter_turn * self.sin[positions, None]
        masks = {
            window: self._visible(at, seen, self.starts[:, None, None, None], window)
            for window in {block.window for block in llama.blocks}
            if self.padded or tokens.is_cuda or seen > (window or seen)
        }

        def attend(layer: int, qkv: Tensor) -> Tensor:
            turned = qkv[:, : -llama.kv_heads]
            turned.copy_(turned @ rotation)
            self.cache.write(layer, slice(None), column, self._keys_and_values(qkv).transpose(0, 1)[:, :, :, None])
            keys, values = self.cache.read(layer, slice(None), slice(seen))
            # The heads that share their keys attend as the rows of one head.
            queries = qkv[:, : llama.heads].view(rows, llama.kv_heads, -1, llama.head_size)
            return scaled_dot_product_attention(queries, keys, values, masks.get(llama.blocks[layer].window))

        return self._head(self._blocks(tokens, attend))

    def _prefill(self, row: int, prompt: Sequence[int]) -> Tensor:
        """The last token's hidden state."""
        ids, start = torch.tensor(prompt, device=self.columns.device), self.at - len(prompt)
        for first in range(0, len(prompt), CHUNK):
            last = self._chunk(slice(row, row + 1), start, first, ids[first : first + CHUNK])[-1:]
        return last

    def _chunk(self, row: slice, start: int, first: int, ids: Tensor) -> Tensor:
        llama, end = self.llama, first + len(ids)
        cos, sin = self.cos[first:end, None], self.sin[first:end, None]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            turned, columns = qkv[:, : -llama.kv_heads], slice(start + first, start + end)
            turned.copy_(turned * cos + turned @ self.quarter_turn * sin)
            self.cache.write(layer, row, columns, self._keys_and_values(qkv).permute(1, 2, 0, 3)[:, None])
            keys, values = self.cache.read(layer, row, slice(start, start + end))
            mask = self._visible(self.columns[first:end, None], end, 0, llama.blocks[layer].window)
            queries = qkv[None, :, : llama.heads].transpose(1, 2)
            return scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True).transpose(1, 2)

        return self._blocks(ids, attend)

    def _blocks(self, ids: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        llama = self.llama
        x: Tensor = llama.embedding(ids)
        width, size, epsilon = llama.norm.shape, (llama.head_size,), llama.epsilon
        for index, (block, (qkv, out, gate_up, down)) in enumerate(zip(llama.blocks, self.layers, strict=True)):
            heads = qkv(rms_norm(x, width, block.attention_norm, epsilon)).view(len(ids), -1, llama.head_size)
            if block.head_norms:
                queries, keys = heads[:, : llama.heads], heads[:, llama.heads : -llama.kv_heads]
                for part, weight in zip((queries, keys), block.head_norms, strict=True):
                    part.copy_(rms_norm(part, size, weight, epsilon))
            x = x + out(attend(index, heads).reshape(len(ids), -1))
            gate, up = gate_up(rms_norm(x, width, block.mlp_norm, epsilon)).chunk(2, 1)
            x = x + down(silu(gate) * up)
        return x

    def _head(self, x: Tensor) -> Tensor:
        logits: Tensor = self.llama.head(rms_norm(x, self.llama.norm.shape, self.llama.norm, self.llama.epsilon))
        return logits

    def _keys_and_values(self, qkv: Tensor) -> Tensor:
        """[token, keys or values, head, head_size]"""
        return torch.unflatten(qkv[:, self.llama.heads :], 1, (2, -1))

    def _visible(self, at: Tensor, seen: int, start: Tensor | int, window: int | None) -> Tensor:
        columns = self.columns[:seen]
        return (columns >= start) & (columns <= at) & (columns > at - (window or self.length))


def _layers(llama: Llama, bind: Callable[[nn.Module], Layer]) -> list[tuple[Layer, ...]]:
    def side_by_side(layers: Sequence[nn.Module]) -> Layer:
        bound = [bind(layer) for layer in layers]
        return bound[0] if len(bound) == 1 else lambda x: torch.cat([layer(x) for layer in bound], 1)

    return [(side_by_side(b.qkv), bind(b.out), side_by_side(b.gate_up), bind(b.down)) for b in llama.blocks]
