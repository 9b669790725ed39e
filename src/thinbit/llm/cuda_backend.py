"""The backend of thinbit's CUDA kernels. A decoding step is one CUDA graph. Importing this needs cuda.bindings."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.arithmetic import round_up
from thinbit.compat.modules import own_parameters
from thinbit.kernels.attention import decoder as kernels
from thinbit.kernels.attention.decoder import MAX_HEAD_SIZE, Heads, LayerCache
from thinbit.kernels.elementwise.decoder import MAX_COLUMNS, add_norm
from thinbit.kernels.gemm.kernel import Operand
from thinbit.kernels.sampling.sample import Sampler
from thinbit.llm import fused_layers
from thinbit.llm.backend import Backend
from thinbit.llm.batch import Slots
from thinbit.llm.sampling import Request
from thinbit.models.decoder import Attention, Decoder, Layers, RMSNorm, UnsupportedError
from thinbit.nn.layers import Quantized

LENGTH_STEP = 256
"""The cache's length is a multiple of this, so that similar requests share it and its graphs."""
CHUNK_TOKENS, CHUNK_VALUES = 2048, 1 << 25
"""The most tokens in one pass, and the most values between an FFN's GEMMs."""


def check_support(decoder: Decoder, *, fp8_cache: bool) -> None:
    """The error's message completes a sentence about the backend."""
    like, head_size = decoder.like, decoder.attention.head_size
    oldest, multiple = ((8, 9), 32) if fp8_cache else ((8, 0), 16)
    if torch.cuda.get_device_capability(like.device) < oldest or not torch.backends.cuda.is_flash_attention_available():
        raise UnsupportedError("needs compute capability {}.{}, and a PyTorch with FlashAttention".format(*oldest))
    if like.dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError("needs bfloat16 or float16")
    if len(like) % 8 or len(like) > MAX_COLUMNS or any(block.ffn.down.in_features % 8 for block in decoder.blocks):
        raise UnsupportedError(
            f"needs hidden and intermediate sizes that are multiples of 8, and a hidden size up to {MAX_COLUMNS}"
        )
    if any(norm.weight.data_ptr() % 16 or not norm.weight.is_contiguous() for norm in decoder.norms()):
        raise UnsupportedError("needs the weights of norms to be contiguous, and to start on 16 bytes")
    if head_size % multiple or head_size > MAX_HEAD_SIZE:
        raise UnsupportedError(f"needs a head size that is a multiple of {multiple}, up to {MAX_HEAD_SIZE}")


class CudaBackend(Backend):
    """It serves later requests too. Nothing in it refers to the model, so it keeps no weights alive."""

    graphed_tokens = 256  # without a graph, the GPU would wait for Python
    steps_ahead = 2

    def __init__(self, decoder: Decoder, slots: int, length: int, *, fp8_cache: bool) -> None:
        super().__init__(decoder, slots, round_up(length, LENGTH_STEP), fp8_cache=fp8_cache)
        self.like = like = torch.empty_like(decoder.like)
        self.heads = _heads(decoder, fp8_cache=fp8_cache)
        # A short prompt's padding may read past the request's length, and must not find NaN there.
        self.rope = like.new_zeros((2, self.cache.length, self.heads.size // 2), dtype=torch.float32)
        self.decode_attention = kernels.DecodeAttention(self.heads, slots, like.device)
        self.sampler = Sampler(slots, decoder.head.out_features, like)
        self.logits, self.tokens, self.positions = self.sampler.logits, self.sampler.tokens, self.sampler.positions
        self.notes: tuple[str, ...] = ()
        """On the GEMMs of a step that could not be fused."""
        self._sizes = _sizes(decoder, slots)
        self._weights: Hashable = None

    def fits(self, decoder: Decoder, request: Request) -> bool:
        same_heads = self.heads == _heads(decoder, fp8_cache=self.heads.fp8_cache)
        same_sizes = self._sizes == _sizes(decoder, len(request.prompts))
        return same_heads and same_sizes and request.length <= self.cache.length

    def start(self, decoder: Decoder, request: Request) -> None:
        if (weights := _fingerprint(decoder)) != self._weights:
            self.graphs.clear()
            self.notes = fused_layers.notes(decoder, len(request.prompts))
            self._weights = weights
        fitting = CHUNK_VALUES // decoder.blocks[0].ffn.down.in_features // 256 * 256
        self.chunk_tokens = min(CHUNK_TOKENS, max(256, fitting))
        for own, table in zip(self.rope, decoder.rope_tables(request.length), strict=True):
            own[: request.length] = table[:, : self.heads.size // 2]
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

    def ops(self, positions: Tensor, slots: Slots | None) -> "DecodeOps | PrefillOps":
        return DecodeOps(self, positions) if slots is None else PrefillOps(self, positions, slots)

    def compute_logits(self, head: nn.Linear, x: Tensor | Operand) -> None:
        fused_layers.project((head,), Operand(x) if isinstance(x, Tensor) else x, self.logits)

    def sample(self, fill_logits: Callable[[], None], graph: Hashable = None) -> None:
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

    def layer_cache(self, index: int, attention: Attention) -> LayerCache:
        scales = None if self.cache.scales is None else self.cache.scales[index]
        norms = [norm.weight for norm in attention.qk_norms]
        epsilon = attention.qk_norms[0].epsilon if norms else 0.0
        return kernels.layer_cache(self.cache.items[index], scales, norms, self.rope, epsilon, attention.window)


class DecodeOps:
    """One token a slot, through GEMMs with fused epilogues.

    Attention reads the positions and the cache early. That is safe, as no kernel after the embedding starts before the
    last step has ended.
    """

    project = staticmethod(fused_layers.project)
    swiglu = staticmethod(fused_layers.gate)

    def __init__(self, backend: CudaBackend, positions: Tensor) -> None:
        self.backend, self.positions = backend, positions

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        return fused_layers.embed(table, tokens, self.backend.like)

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Operand:
        return Operand(add_norm(hidden, None, norm.weight, norm.epsilon))

    def attend(self, index: int, attention: Attention, qkv: Tensor) -> Tensor:
        return self.backend.decode_attention(self.backend.layer_cache(index, attention), qkv, self.positions)

    def add_norm(
        self, layer: nn.Linear, x: Tensor, hidden: Tensor, norm: RMSNorm, then: Layers, gated: bool
    ) -> Operand:
        return fused_layers.add(layer, x, hidden, norm.weight, norm.epsilon, then=then, gated=gated)


class PrefillOps:
    """Any number of tokens a slot, through the layers' own GEMM kernels and FlashAttention."""

    project = staticmethod(fused_layers.side_by_side)
    swiglu = staticmethod(fused_layers.gate_apart)

    def __init__(self, backend: CudaBackend, positions: Tensor, slots: Slots) -> None:
        self.backend, self.positions, self.slots = backend, positions, slots

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor:
        return fused_layers.embed(table, tokens, self.backend.like)

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Tensor:
        return add_norm(hidden, None, norm.weight, norm.epsilon)

    def attend(self, index: int, attention: Attention, qkv: Tensor) -> Tensor:
        backend, slots, heads = self.backend, self.slots, self.backend.heads
        kernels.rope_and_cache(heads, backend.layer_cache(index, attention), qkv, slots.of_tokens, self.positions)
        if not any(span.start for span in slots.spans):
            return kernels.attend_within(heads, qkv, slots.bounds, attention.window)
        outputs = [
            kernels.attend_to_cache(heads, part, backend.cache.read(index, span.end, span.slot), attention.window)
            for span, part in slots.split(qkv)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def add_norm(self, layer: nn.Linear, x: Tensor, hidden: Tensor, norm: RMSNorm, then: Layers, gated: bool) -> Tensor:
        return add_norm(hidden, layer(x).contiguous(), norm.weight, norm.epsilon)


def _heads(decoder: Decoder, *, fp8_cache: bool) -> Heads:
    attention = decoder.attention
    return Heads(
        count=attention.heads,
        kv_count=attention.kv_heads,
        size=attention.head_size,
        qk_norm=bool(attention.qk_norms),
        dtype=decoder.like.dtype,
        fp8_cache=fp8_cache,
    )


def _sizes(decoder: Decoder, slots: int) -> Hashable:
    return slots, len(decoder.blocks), len(decoder.like), decoder.head.out_features, decoder.like.device


def _fingerprint(decoder: Decoder) -> Hashable:
    """Everything about the model that a captured graph depends on. A weight's values are not among it."""
    layers = [decoder.embedding, *(layer for block in decoder.blocks for layer in block.linears()), decoder.head]
    tensors = [norm.weight for norm in decoder.norms()]
    tensors += [tensor for layer in layers for tensor in own_parameters(layer).values() if tensor is not None]
    return (
        decoder.norm.epsilon,
        *(block.mixer.window for block in decoder.blocks),
        *(layer.header if isinstance(layer, Quantized) else None for layer in layers),
        *((tensor.data_ptr(), tensor.shape) for tensor in tensors),
    )
