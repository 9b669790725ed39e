"""The backend of thinbit's CUDA kernels. A decoding step is one CUDA graph."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import round_up
from thinbit.compat.modules import add_fingerprint, own_buffers, own_parameters
from thinbit.kernels.attention.decoder import DecodeAttention
from thinbit.kernels.sampling.sample import Sampler
from thinbit.llm import fused_experts, fused_layers
from thinbit.llm.backend import Backend
from thinbit.llm.batch import SHORT_PROMPT, Slots
from thinbit.llm.cuda_ops import DecodeOps, PrefillOps, Rope
from thinbit.llm.kv_cache import allocations
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Decoder, DeltaNet, DenseFFN, Experts
from thinbit.models.lora import Adapted
from thinbit.nn.layers import Quantized

LENGTH_STEP = 256
"""The cache's length is a multiple of this, so that similar requests share it and its graphs."""
CHUNK_TOKENS, CHUNK_VALUES = 2048, 44 << 20
"""The most tokens in one pass, and the most values between an FFN's GEMMs."""


class CudaBackend(Backend):
    """It serves later requests too. Nothing in it refers to the model, so it keeps no weights alive."""

    graphed_tokens = CHUNK_TOKENS  # without a graph, the GPU would wait for Python
    steps_ahead = 2

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, round_up(length, LENGTH_STEP), fp8_cache=fp8_cache)
        like = self.like
        # A short prompt's padding may read past the request's length, and must not find NaN there.
        self.rope: Rope = {
            kind: like.new_zeros((2, self.cache.length, size // 2), dtype=torch.float32).unbind()
            for kind, size in decoder.rope.sizes.items()
        }
        self.decode_attention = functools.cache(functools.partial(DecodeAttention, slots=slots, device=like.device))
        self.sampler = Sampler(slots, decoder.head.out_features, like)
        self.logits, self.tokens, self.positions = self.sampler.logits, self.sampler.tokens, self.sampler.positions
        self.notes: tuple[str, ...] = ()
        """On the parts of a step that could not be fused."""
        self._sizes = _sizes(decoder, slots)
        self._weights: object = None
        self.follow(decoder)

    def holds(self, request: Request) -> bool:
        return len(request.prompts) == len(self.tokens) and request.length <= self.cache.length

    def fits(self, decoder: Decoder) -> bool:
        slots, cache = len(self.tokens), self.cache
        same_cache = cache.allocations == allocations(decoder, slots, cache.length, fp8=cache.fp8)
        return same_cache and self._sizes == _sizes(decoder, slots)

    def follow(self, decoder: Decoder) -> None:
        """For a model that `fits`, and that may have changed."""
        self.angles = decoder.rope
        self._rope_marks: list[object] = []
        if (weights := _fingerprint(decoder)) == self._weights:
            return
        self._weights, self._reserved = weights, False
        self.graphs.clear()
        waits = {fused_experts.waits_for_gpu(part) for part in decoder.parts if isinstance(part, Experts)}
        notes = sorted(f"A step is no CUDA graph, since a layer of experts {reason}." for reason in waits if reason)
        self.notes, self.captures = (*fused_layers.notes(decoder, len(self.tokens)), *notes), not notes
        self._widest = max(_width(part, len(decoder.like)) for part in decoder.parts)
        self.graphed_tokens = self.chunk_tokens = min(CHUNK_TOKENS, max(256, CHUNK_VALUES // self._widest // 256 * 256))

    def reserve_for_prefill(self, tokens: int) -> None:
        """One block in the graphs' pool serves all long prompts. Otherwise each longer one would add its own."""
        if tokens > SHORT_PROMPT and not self._reserved and torch.cuda.is_current_stream_capturing():
            self.like.new_empty((self.chunk_tokens, 3 * self._widest + 3 * len(self.like)))
            self._reserved = True

    def start(self, request: Request) -> None:
        if self._rope_marks != self._marks_of_rope(request):
            for kind, tables in self.angles.tables(request.rope_positions, self.like.device).items():
                for own, table in zip(self.rope[kind], tables, strict=True):
                    own[: request.length] = table
            self._rope_marks = self._marks_of_rope(request)
        sampling = request.sampling
        self.sampler.start(
            [len(prompt) - 1 for prompt in request.prompts],
            temperature=0.0 if sampling.greedy else sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            seed=sampling.seed,
        )
        self._next_positions = [len(prompt) for prompt in request.prompts]
        self._unread: collections.deque[Any] = collections.deque()

    def _marks_of_rope(self, request: Request) -> list[object]:
        marks: list[object] = [request.rope_positions]
        add_fingerprint(self.angles.module, marks)
        return marks

    def ops(self, positions: Tensor, slots: Slots | None) -> DecodeOps | PrefillOps:
        common = (self.cache, self.rope, self.like, positions)
        return DecodeOps(*common, self.decode_attention) if slots is None else PrefillOps(*common, slots)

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


def _width(part: object, hidden: int) -> int:
    """A third of the values that it holds for each token."""
    if isinstance(part, Experts):
        return part.top_k * max(part.inner_size, (part.inner_size + hidden) // 3)
    if isinstance(part, DeltaNet):
        return len(part.convolution) + part.value_heads * part.key_size
    return part.down.in_features if isinstance(part, DenseFFN) else hidden


def _sizes(decoder: Decoder, slots: int) -> object:
    like = decoder.like
    return slots, len(like), like.dtype, like.device, decoder.head.out_features, decoder.rope.sizes


def _fingerprint(decoder: Decoder) -> list[object]:
    """Everything about the model that a captured graph depends on. A weight's values are not among it."""
    marks: list[object] = []
    values = [value for part in decoder.parts for name, value in vars(part).items() if name != "module"]
    for value in values:
        if value is None or isinstance(value, int | float | str):
            marks.append(value)
        elif isinstance(value, Tensor):
            marks += (value.data_ptr(), value.shape)
        elif isinstance(value, tuple):
            values += value
        elif isinstance(value, Adapted):
            values += (value.base, *value.adapters)
        elif isinstance(value, nn.Module):
            marks.append(value.key if isinstance(value, Quantized) else None)
            values += (*own_parameters(value).values(), *own_buffers(value).values())
    return marks
