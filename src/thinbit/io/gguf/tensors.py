"""The file's tensors: llama.cpp's name for each, the model's weight that it comes from, and its bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gguf import MODEL_TENSOR, TENSOR_NAMES, GGMLQuantizationType
from torch import Tensor

from thinbit.formats.cutting import densify
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import Stacked
from thinbit.io.checkpoint.exporting import Read
from thinbit.io.gguf.architectures import Description
from thinbit.io.gguf.blocks import block_type, to_blocks
from thinbit.models.decoder import Attention, Block, DenseFFN, Experts, RMSNorm

FLOAT_TYPES = {
    torch.bfloat16: GGMLQuantizationType.BF16,
    torch.float16: GGMLQuantizationType.F16,
    torch.float32: GGMLQuantizationType.F32,
}
CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    layer: str
    scheme: Scheme
    read: Read

    def matrices(self) -> Iterator[Encoded]:
        """The weight, or each expert's, without 2:4 sparsity."""
        weight = self.read()
        stack = [weight[index] for index in range(weight.shape[0])] if isinstance(weight, Stacked) else [weight]
        return map(densify, stack)


Source = Tensor | QuantizedWeight


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    parameter: Any
    """Of the float model on the meta device."""
    rows: Tensor | None = None
    """The outputs to take, in llama.cpp's order. None takes them all."""
    offset: float = 0.0
    factor: float = 1.0
    """The file holds (offset + weight) * factor."""
    float32: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parameter.shape)
        if self.rows is not None:
            shape[self._row_dim] = len(self.rows)
        return tuple(shape)

    @property
    def _row_dim(self) -> int:
        return max(int(self.parameter.dim()) - 2, 0)

    def type_of(self, source: Source) -> GGMLQuantizationType:
        """Floats take the narrowest type that holds them exactly."""
        if isinstance(source, QuantizedWeight):
            kind = block_type(source.scheme.weights)
            assert kind is not None
            return kind
        if not self.float32 and source.dim() > 1:
            chunks = source.flatten().split(CHUNK)
            for dtype in [source.dtype] if source.dtype.itemsize == 2 else [torch.bfloat16, torch.float16]:
                if all(chunk.to(dtype).to(chunk.dtype).equal(chunk) for chunk in chunks):
                    return FLOAT_TYPES[dtype]
        return GGMLQuantizationType.F32

    def to_bytes(self, source: Source, kind: GGMLQuantizationType) -> Tensor:
        if isinstance(source, QuantizedWeight):
            rows = slice(None) if self.rows is None else self.rows
            return torch.cat([to_blocks(matrix.take(rows)) for matrix in source.matrices()])
        values = source.cpu().to(next(dtype for dtype, own in FLOAT_TYPES.items() if own == kind))
        if self.rows is not None:
            values = values.index_select(self._row_dim, self.rows)
        if (self.offset, self.factor) != (0, 1):
            values = (values + self.offset) * self.factor
        return values.contiguous().view(torch.uint8)


def name_of(kind: MODEL_TENSOR, block: int = 0, suffix: str = "weight") -> str:
    return f"{TENSOR_NAMES[kind].format(bid=block)}.{suffix}"


def entries_of(description: Description) -> Iterator[Entry]:
    """The embedding is first, and the head last."""
    decoder = description.decoder
    yield Entry(name_of(MODEL_TENSOR.TOKEN_EMBD), decoder.embedding.weight)
    for index, block in enumerate(decoder.blocks):
        yield from _norms(block, index, description.query_factor)
        assert isinstance(block.mixer, Attention) and isinstance(block.ffn, DenseFFN | Experts)
        yield from _attention(block.mixer, index, interleaved=description.architecture.interleaved_rope)
        yield from _ffn(block.ffn, index)
    yield Entry(name_of(MODEL_TENSOR.OUTPUT_NORM), decoder.norm.weight, offset=decoder.norm.offset)
    yield Entry(name_of(MODEL_TENSOR.OUTPUT), decoder.head.weight)


def _norms(block: Block, index: int, query_factor: float) -> Iterator[Entry]:
    assert isinstance(block.mixer, Attention)
    norms: dict[MODEL_TENSOR, RMSNorm | None] = {
        MODEL_TENSOR.ATTN_NORM: block.mixer_norm,
        MODEL_TENSOR.ATTN_POST_NORM: block.mixer_post_norm,
        MODEL_TENSOR.FFN_NORM: block.ffn_norm,
        MODEL_TENSOR.FFN_POST_NORM: block.ffn_post_norm,
    }
    norms |= zip((MODEL_TENSOR.ATTN_Q_NORM, MODEL_TENSOR.ATTN_K_NORM), block.mixer.qk_norms, strict=False)
    for kind, norm in norms.items():
        if norm is not None:
            factor = query_factor if kind == MODEL_TENSOR.ATTN_Q_NORM else 1.0
            yield Entry(name_of(kind, index), norm.weight, offset=norm.offset, factor=factor)


def _attention(attention: Attention, index: int, *, interleaved: bool) -> Iterator[Entry]:
    queries, keys, values = attention.qkv
    for kind, layer in ((MODEL_TENSOR.ATTN_Q, queries), (MODEL_TENSOR.ATTN_K, keys)):
        halves = torch.arange(layer.out_features).view(-1, 2, attention.head_size // 2)
        yield from _linear(kind, index, layer, halves.mT.flatten() if interleaved else None)
    yield from _linear(MODEL_TENSOR.ATTN_V, index, values)
    yield from _linear(MODEL_TENSOR.ATTN_OUT, index, attention.out)


def _ffn(ffn: DenseFFN | Experts, index: int) -> Iterator[Entry]:
    if isinstance(ffn, DenseFFN):
        kinds = (MODEL_TENSOR.FFN_GATE, MODEL_TENSOR.FFN_UP, MODEL_TENSOR.FFN_DOWN)
        for kind, layer in zip(kinds, (*ffn.gate_up, ffn.down), strict=True):
            yield from _linear(kind, index, layer)
        return
    gate, up = torch.arange(2 * ffn.inner_size).chunk(2)
    yield Entry(name_of(MODEL_TENSOR.FFN_GATE_INP, index), ffn.router.weight, float32=True)
    yield Entry(name_of(MODEL_TENSOR.FFN_GATE_EXP, index), ffn.gate_up, gate)
    yield Entry(name_of(MODEL_TENSOR.FFN_UP_EXP, index), ffn.gate_up, up)
    yield Entry(name_of(MODEL_TENSOR.FFN_DOWN_EXP, index), ffn.down)


def _linear(kind: MODEL_TENSOR, index: int, layer: torch.nn.Module, rows: Tensor | None = None) -> Iterator[Entry]:
    for suffix, parameter in layer.named_parameters():
        yield Entry(name_of(kind, index, suffix), parameter, rows)
