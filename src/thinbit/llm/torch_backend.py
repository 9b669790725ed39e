"""The backend of torch's own operators, for a CPU and for whatever the CUDA backend refuses.

On a CPU, a small model spends as long in transformers' bookkeeping as it does reading 8-bit weights. This calls the
model's own linear layers, so it runs any plan, and does the rest with a third of the operations.
"""

import collections
import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from thinbit.llm.backend import Backend
from thinbit.llm.batch import Slots, Span
from thinbit.llm.sampling import Request, sampler
from thinbit.models.decoder import Attention, Decoder, Layers, RMSNorm
from thinbit.nn.layers import for_one_row


class TorchBackend(Backend):
    """It holds on to the model's layers, so it serves one request."""

    def start(self, decoder: Decoder, request: Request) -> None:
        like = decoder.like
        self.cos, self.sin = (table.to(like.dtype) for table in decoder.rope_tables(request.length))
        self.identity = torch.eye(decoder.attention.head_size, dtype=like.dtype, device=like.device)
        low, high = self.identity.chunk(2, 1)
        self.rotate_half = torch.cat((-high, low), 1)
        self.for_one_row = functools.cache(lambda layer: for_one_row(layer, like.dtype))
        self.positions = torch.tensor([len(prompt) - 1 for prompt in request.prompts], device=like.device)
        self.tokens = torch.empty_like(self.positions)
        self.logits = like.new_empty((len(request.prompts), decoder.head.out_features))
        self._choose = sampler(request.sampling, like.device)
        self._unread: collections.deque[Tensor] = collections.deque()

    def ops(self, positions: Tensor, slots: Slots | None) -> "TorchOps":
        return TorchOps(self, positions, slots)

    def compute_logits(self, head: nn.Linear, x: Tensor) -> None:
        self.logits.copy_(head(x))

    def sample(self, fill_logits: Callable[[], None], graph: Hashable = None) -> None:
        self.replay(graph, fill_logits)
        chosen = self._choose(self.logits)  # outside the graph, which cannot advance a private random generator
        self._unread.append(chosen)
        self.tokens.copy_(chosen.clamp(min=0))
        self.positions += 1

    def next_tokens(self) -> list[int]:
        return self._unread.popleft().tolist()


class TorchOps:
    def __init__(self, backend: TorchBackend, positions: Tensor, slots: Slots | None) -> None:
        self.backend, self.cache, self.positions, self.slots = backend, backend.cache, positions, slots
        self.token_slots = torch.arange(len(positions), device=positions.device) if slots is None else slots.of_tokens
        # A matrix for each token, so that RoPE is one operation a layer.
        cos, sin = backend.cos[positions, None], backend.sin[positions, None]
        self.rope = backend.identity * cos + backend.rotate_half * sin
        # A CUDA graph's shapes cannot grow with the sequences.
        self.end = self.cache.length if positions.is_cuda else int(positions.max()) + 1
        self.cache.zero_up_to(self.end)
        self.step_masks: dict[int | None, Tensor | None] = {}

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        hidden: Tensor = table(tokens)
        return hidden

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Tensor:
        return rms_norm(hidden, norm.weight.shape, norm.weight, norm.epsilon)

    def project(self, layers: Layers, x: Tensor) -> Tensor:
        calls = map(self.backend.for_one_row, layers) if x.shape[0] == 1 else layers
        outputs: list[Tensor] = [call(x) for call in calls]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def swiglu(self, gate_up: Layers, x: Tensor) -> Tensor:
        gate, up = self.project(gate_up, x).chunk(2, 1)
        return silu(gate) * up

    def add_norm(self, layer: nn.Linear, x: Tensor, hidden: Tensor, norm: RMSNorm, then: Layers, gated: bool) -> Tensor:
        hidden += self.project((layer,), x)
        return self.norm(hidden, norm)

    def attend(self, index: int, attention: Attention, qkv: Tensor) -> Tensor:
        tokens, count, kv_count, size = qkv.shape[0], attention.heads, attention.kv_heads, attention.head_size
        heads = qkv.view(tokens, -1, size)
        queries, queries_and_keys = heads[:, :count], heads[:, :-kv_count]
        if attention.qk_norms:
            for part, norm in zip((queries, queries_and_keys[:, count:]), attention.qk_norms, strict=True):
                part.copy_(self.norm(part, norm))
        queries_and_keys.copy_(queries_and_keys @ self.rope)
        self.cache.write(index, self.token_slots, self.positions, heads[:, count:].view(tokens, 2, kv_count, size))
        if self.slots is not None:
            parts = self.slots.split(queries)
            return torch.cat([self._attend_span(index, span, part, attention.window) for span, part in parts])
        keys, values = self.cache.read(index, self.end)
        # The heads that share their keys attend as the rows of one head.
        grouped = queries.view(tokens, kv_count, -1, size)
        mixed = scaled_dot_product_attention(grouped, keys, values, self._step_mask(attention.window))
        return mixed.reshape(tokens, -1)

    def _attend_span(self, index: int, span: Span, queries: Tensor, window: int | None) -> Tensor:
        keys, values = self.cache.read(index, span.end, span.slot)
        mask = _visible(torch.arange(span.start, span.end, device=keys.device), span.end, window)
        mixed = scaled_dot_product_attention(queries[None].transpose(1, 2), keys, values, mask, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    def _step_mask(self, window: int | None) -> Tensor | None:
        if window not in self.step_masks:
            mask = _visible(self.positions, self.end, window)[:, None, None]
            self.step_masks[window] = None if mask.is_cpu and mask.all() else mask
        return self.step_masks[window]


def _visible(positions: Tensor, end: int, window: int | None) -> Tensor:
    """[query, key]: the causal mask, within the sliding window."""
    distances = positions[:, None] - torch.arange(end, device=positions.device)
    return (distances >= 0) & (distances < (window or end))
