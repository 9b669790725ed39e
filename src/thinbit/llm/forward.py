"""A decoder's forward pass for inference, written once over the operations that a backend supplies."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from thinbit.kernels.elementwise.activation import Activation
from thinbit.models.decoder import (
    FFN,
    QKV,
    Attention,
    Decoder,
    DeltaNet,
    DenseFFN,
    Experts,
    Layers,
    Mixer,
    PerLayerEmbedding,
    RMSNorm,
)

Normed = TypeVar("Normed")
"""A norm's result. A backend that fuses norms into GEMMs may leave a part of the work to the next GEMM."""


class Residual(NamedTuple):
    """Where a result y goes: hidden = (hidden + factor * post_norm(y)) * scale, in place.

    The operation that does this returns next_norm(hidden). Whatever is None is left out. `hidden` may be read only
    once that result has been used.
    """

    hidden: Tensor
    next_norm: RMSNorm | None
    post_norm: RMSNorm | None = None
    factor: float = 1.0
    scale: Tensor | None = None


class Routed(NamedTuple):
    """What a mixture of experts needs beside its input. `shared` is multiplied by the sigmoid of `shared_logit`."""

    logits: Tensor
    shared: Tensor | None = None
    shared_logit: Tensor | None = None


class Ops(Protocol[Normed]):
    """The operations of one pass. They know its positions and slots. Every tensor has a row for each token."""

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor: ...

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Tensor: ...

    def scale(self, x: Tensor, factor: float, /) -> Tensor:
        """In place."""

    def project(self, layers: Layers, x: Normed | Tensor, /) -> Tensor:
        """The layers' outputs, concatenated."""

    def activate(self, activation: Activation, gate: Tensor, up: Tensor, /) -> Tensor: ...

    def gate_up(self, ffn: DenseFFN, x: Normed | Tensor, /) -> Tensor:
        """The input of `ffn.down`."""

    def attend(self, index: int, attention: Attention, qkv: QKV) -> Tensor:
        """Everything between the projections, with the write to the KV cache of block `index`."""

    def delta_rule(self, index: int, net: DeltaNet, projected: Tensor) -> Tensor:
        """Everything between the projections, with the update of the state of block `index`."""

    def add(self, y: Tensor, to: Residual, /) -> Tensor: ...

    def add_linear(self, layer: nn.Linear, x: Tensor, to: Residual, /) -> Normed | Tensor: ...

    def add_experts(self, experts: Experts, x: Normed | Tensor, routed: Routed, to: Residual, /) -> Normed | Tensor: ...


def forward(decoder: Decoder, ops: Ops[Normed], tokens: Tensor, hidden: Tensor | None = None) -> Normed | Tensor:
    """The head's input. `hidden` takes the place of the tokens' embeddings."""
    if hidden is None:
        hidden = ops.embed(decoder.embedding, tokens)
    if decoder.embedding_factor != 1:
        ops.scale(hidden, decoder.embedding_factor)
    embedding = decoder.per_layer_embedding
    per_layer = _embed_per_layer(embedding, ops, tokens, hidden) if embedding else None
    # A part's last GEMM can take the next norm into its epilogue.
    first_norm, *next_norms = (*(block.mixer_norm for block in decoder.blocks), decoder.norm)
    x: Normed | Tensor = ops.norm(hidden, first_norm) if first_norm else hidden
    parts = _Parts(decoder, ops)
    for index, (block, next_norm) in enumerate(zip(decoder.blocks, next_norms, strict=True)):
        factor, extra = block.residual_factor, block.per_layer_input
        mixed = parts.mix(index, block.mixer, x)
        x = ops.add_linear(block.mixer.out, mixed, Residual(hidden, block.ffn_norm, block.mixer_post_norm, factor))
        if extra is None or per_layer is None:
            x = parts.add_ffn(block.ffn, x, Residual(hidden, next_norm, block.ffn_post_norm, factor, block.scale))
            continue
        x = parts.add_ffn(block.ffn, x, Residual(hidden, None, block.ffn_post_norm, factor))
        inner = ops.activate(extra.activation, ops.project((extra.gate,), x), per_layer[:, index])
        x = ops.add_linear(
            extra.out, inner, Residual(hidden, next_norm, block.per_layer_post_norm, factor, block.scale)
        )
    return x


class _Parts(Generic[Normed]):
    """Another kind of mixer or FFN gets a branch here, and its operations in `Ops`."""

    def __init__(self, decoder: Decoder, ops: Ops[Normed]) -> None:
        self.ops = ops
        self.shared: dict[int | None, QKV | None] = {each.kv_source: None for each in decoder.attentions}

    def mix(self, index: int, mixer: Mixer, x: Normed | Tensor) -> Tensor:
        if isinstance(mixer, DeltaNet):
            return self.ops.delta_rule(index, mixer, self.ops.project(mixer.projections, x))
        qkv = mixer.split(self.ops.project(mixer.qkv, x), self.shared[mixer.kv_source])
        if index in self.shared:
            self.shared[index] = qkv
        return self.ops.attend(index if mixer.kv_source is None else mixer.kv_source, mixer, qkv)

    def add_ffn(self, ffn: FFN, x: Normed | Tensor, to: Residual) -> Normed | Tensor:
        ops = self.ops
        if isinstance(ffn, DenseFFN):
            return ops.add_linear(ffn.down, ops.gate_up(ffn, x), to)
        if isinstance(ffn, Experts):
            return ops.add_experts(ffn, x, self._route(ffn, x), to)
        total = ops.norm(self._dense(ffn.dense, x), ffn.dense_post_norm)
        routed = self._route(ffn.experts, ops.norm(to.hidden, ffn.router_norm))
        x = ops.norm(to.hidden, ffn.experts_norm)
        ops.add_experts(ffn.experts, x, routed, Residual(total, None, ffn.experts_post_norm))
        return ops.add(total, to)

    def _dense(self, ffn: DenseFFN, x: Normed | Tensor) -> Tensor:
        return self.ops.project((ffn.down,), self.ops.gate_up(ffn, x))

    def _route(self, experts: Experts, x: Normed | Tensor) -> Routed:
        if experts.shared is None or experts.shared_gate is None:
            return Routed(self.ops.project((experts.router,), x))
        shared, shared_logit = self._dense(experts.shared, x), self.ops.project((experts.shared_gate,), x)
        return Routed(self.ops.project((experts.router,), x), shared, shared_logit)


def _embed_per_layer(embedding: PerLayerEmbedding, ops: Ops[Normed], tokens: Tensor, hidden: Tensor) -> Tensor:
    """[token, block, size]"""
    size = len(embedding.norm.weight)
    projected = ops.scale(ops.project((embedding.projection,), hidden), hidden.shape[1] ** -0.5)
    total = ops.embed(embedding.table, tokens).view(-1, size)
    ops.add(projected.view(-1, size), Residual(total, None, post_norm=embedding.norm))
    return ops.scale(total, 0.5**0.5).view(len(tokens), -1, size)
