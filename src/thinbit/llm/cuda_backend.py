"""The backend of thinbit's CUDA kernels. A decoding step is one CUDA graph."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.kernels.attention.decoder import DecodeAttention
from thinbit.kernels.sampling.sample import HISTORY, Sampler
from thinbit.llm import fused_experts, fused_layers
from thinbit.llm.batch import SHORT_PROMPT, Slots
from thinbit.llm.cuda_ops import DecodeOps, PrefillOps
from thinbit.llm.reused_backend import ReusedBackend
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Decoder, DeltaNet, DenseFFN, Experts

CHUNK_TOKENS, CHUNK_VALUES = 2048, 44 << 20
"""The most tokens in one pass, and the most values between an FFN's GEMMs."""
SMALL_BYTES = 2 << 30
"""A smaller model's steps are so short that it takes several to cover the host's check of the model."""


class CudaBackend(ReusedBackend):
    graphed_tokens = CHUNK_TOKENS  # without a graph, the GPU would wait for Python

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, length, fp8_cache=fp8_cache)
        like = self.like
        self.decode_attention = functools.cache(functools.partial(DecodeAttention, slots=slots, device=like.device))
        self.sampler = Sampler(slots, decoder.head.out_features, like)
        self.logits, self.tokens, self.positions = self.sampler.logits, self.sampler.tokens, self.sampler.positions
        self.follow(decoder)

    def adapt(self, decoder: Decoder) -> None:
        self._reserved = False
        self.steps_ahead = HISTORY - 1 if self.weight_bytes < SMALL_BYTES else 2
        self.notes, self.captures = step_notes(decoder, len(self.tokens))
        self._widest, self._order = widest(decoder), fused_layers.ReadingOrder(decoder)
        self.graphed_tokens = self.chunk_tokens = chunk_tokens(decoder)

    def reserve_for_prefill(self, tokens: int) -> None:
        """One block in the graphs' pool serves all long prompts. Otherwise each longer one would add its own."""
        if tokens > SHORT_PROMPT and not self._reserved and torch.cuda.is_current_stream_capturing():
            self.like.new_empty((self.chunk_tokens, 3 * self._widest + 3 * len(self.like)))
            self._reserved = True

    def start(self, request: Request) -> None:
        super().start(request)
        self.sampler.start([len(prompt) - 1 for prompt in request.prompts], **request.sampling.settings())
        self._next_positions = [len(prompt) for prompt in request.prompts]
        self._unread: collections.deque[Any] = collections.deque()

    def ops(self, positions: Tensor, slots: Slots | None) -> DecodeOps | PrefillOps:
        common = (self.cache, self.rope, self.like, positions)
        return DecodeOps(*common, self._order, self.decode_attention) if slots is None else PrefillOps(*common, slots)

    def compute_logits(self, head: nn.Linear, x: fused_layers.Normed) -> None:
        fused_layers.project((head,), x, self.logits)

    def sample(self, fill_logits: Callable[[], object], graph: Hashable = None) -> None:
        def work() -> None:
            fill_logits()
            self.sampler()

        self.replay(graph, work)
        self._unread.append(torch.cuda.current_stream().record_event())

    def next_tokens(self) -> list[int]:
        self._unread.popleft().synchronize()
        tokens = self.sampler.tokens_at(self._next_positions)
        self._next_positions = [position + 1 for position in self._next_positions]
        return tokens


def step_notes(decoder: Decoder, rows: int) -> tuple[tuple[str, ...], bool]:
    """On what a step cannot fuse, and whether it can be a CUDA graph."""
    waits = {fused_experts.waits_for_gpu(part) for part in decoder.parts if isinstance(part, Experts)}
    notes = sorted(f"A step is no CUDA graph, since a layer of experts {reason}." for reason in waits if reason)
    return (*fused_layers.notes(decoder, rows), *notes), not notes


def chunk_tokens(decoder: Decoder) -> int:
    return min(CHUNK_TOKENS, max(256, CHUNK_VALUES // widest(decoder) // 256 * 256))


def widest(decoder: Decoder) -> int:
    return max(_width(part, len(decoder.like)) for part in decoder.parts)


def _width(part: object, hidden: int) -> int:
    """A third of the values that it holds for each token."""
    if isinstance(part, Experts):
        return part.top_k * max(part.inner_size, (part.inner_size + hidden) // 3)
    if isinstance(part, DeltaNet):
        return len(part.convolution) + part.value_heads * part.key_size
    return part.down.in_features if isinstance(part, DenseFFN) else hidden
