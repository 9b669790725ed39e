"""A decoder-only language model as data. It refers to the model's own layers and tensors, and copies none."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.kernels.elementwise.activation import Activation
from thinbit.nn.experts import QuantStack

Layers = tuple[nn.Linear, ...]
"""Layers with one input, whose outputs are concatenated: q/k/v or gate/up, or the one layer that `fuse` made."""
Stack = QuantStack | Tensor
"""One weight of every expert, as [expert, out, in]."""


class UnsupportedError(ThinbitError):
    """A model that cannot be described or run. Under torch.compile, read the reason as `args[0]`."""


@dataclass(frozen=True, kw_only=True)
class RMSNorm:
    """x / rms(x) * (offset + weight)."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


class QKV(NamedTuple):
    """Each is [token, head, head size], before any norm and RoPE."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal grouped-query attention."""

    qkv: Layers
    out: nn.Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    """Multiplies the scores."""
    rotary_size: int
    """RoPE covers this many of a head's first values, and rotates each with the one half that count away."""
    rope_type: str | None = None
    """The layer type that selects its angles, in a model that has several sets."""
    qk_norms: tuple[RMSNorm, ...] = ()
    """Of the queries and of the keys, before RoPE. Each covers a head, or all heads if its weight is that long."""
    normed_values: bool = False
    """Each head's values get an RMSNorm without a weight, and with the epsilon of `qk_norms`."""
    keys_are_values: bool = False
    """One projection gives both."""
    kv_source: int | None = None
    """The earlier block whose keys and values it takes. Then `qkv` gives only queries."""
    gated: bool = False
    """A gate follows each head's query, and its sigmoid multiplies the head's result."""
    window: int | None = None
    """How many tokens a token attends to, itself included."""
    soft_cap: float | None = None
    """A scaled score becomes soft_cap * tanh(score / soft_cap)."""
    sinks: Tensor | None = None
    """One more score for each head, which takes part in the softmax and has no value."""
    query_growth: tuple[float, int] = (0.0, 1)
    """(beta, period): a query is multiplied by 1 + beta * log(1 + position // period)."""
    module: nn.Module | None = None
    """What it was read from. transformers' attention functions take it as an argument."""

    @property
    def norms_span_heads(self) -> bool:
        return bool(self.qk_norms) and len(self.qk_norms[0].weight) > self.head_size

    def split(self, projected: Tensor, source: QKV | None = None) -> QKV:
        """Views of `qkv`'s output. `source` is that of the block `kv_source`."""
        heads, count = projected.view(len(projected), -1, self.head_size), self.heads * (1 + self.gated)
        queries, gates = (heads[:, :count:2], heads[:, 1:count:2]) if self.gated else (heads[:, :count], None)
        if source:
            return QKV(queries, source.keys, source.values, gates)
        return QKV(queries, heads[:, count : count + self.kv_heads], heads[:, -self.kv_heads :], gates)


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet. Each value head has a state S of [key_size, value_size], and for every token

        S *= exp(-exp(log_rate) * softplus(a + rate_bias))
        S += sigmoid(b) * outer(k, v - k @ S)
        y = norm(q @ S / sqrt(key_size)) * silu(z)

    where q, k and v come from a causal convolution and SiLU, and q and k are scaled to length 1.
    """

    projections: Layers
    """Their outputs are q, k, v, z, b and a."""
    convolution: Tensor
    """Depthwise, over q, k and v: [channel, 1, tap], with the latest token last."""
    log_rate: Tensor
    rate_bias: Tensor
    norm: RMSNorm
    out: nn.Linear
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class DenseFFN:
    """down(activation(gate(x), up(x)))."""

    gate_up: Layers
    down: nn.Linear
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts: the weighted sum of the `top_k` FFNs that have a token's largest router logits."""

    router: nn.Linear
    top_k: int
    normalized: bool = True
    """The weights are a softmax over the chosen experts. Otherwise it is over all."""
    logit_factor: float = 1.0
    """Positive. It multiplies the router's logits."""
    expert_scales: Tensor | None = None
    """They multiply the weights."""
    gate_up: Stack
    down: Stack
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation
    shared: DenseFFN | None = None
    """An expert for every token, whose weight is the sigmoid of `shared_gate`'s one output."""
    shared_gate: nn.Linear | None = None

    @property
    def inner_size(self) -> int:
        return (self.down.shape if isinstance(self.down, Tensor) else self.down.header.shape)[-1]


@dataclass(frozen=True, kw_only=True)
class DenseAndExperts:
    """The sum of both, each with a norm after it. The router and the experts norm the hidden state for themselves."""

    dense: DenseFFN
    dense_post_norm: RMSNorm
    router_norm: RMSNorm
    experts_norm: RMSNorm
    experts: Experts
    experts_post_norm: RMSNorm


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """out(activation(gate(x), the block's own part of the `PerLayerEmbedding`))."""

    gate: nn.Linear
    out: nn.Linear
    activation: Activation


Mixer = Attention | DeltaNet
"""The part of a block that mixes tokens."""
FFN = DenseFFN | Experts | DenseAndExperts
"""The part of a block that takes each token alone."""


@dataclass(frozen=True, kw_only=True)
class Block:
    """x += residual_factor * post_norm(part(norm(x))), for each part in turn. A norm that is None is left out."""

    mixer_norm: RMSNorm | None
    mixer: Mixer
    mixer_post_norm: RMSNorm | None = None
    ffn_norm: RMSNorm | None
    ffn: FFN
    ffn_post_norm: RMSNorm | None = None
    per_layer_input: PerLayerInput | None = None
    per_layer_post_norm: RMSNorm | None = None
    residual_factor: float = 1.0
    scale: Tensor | None = None
    """One value, which multiplies x at the end."""


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """A further input for each block: (table(token) + norm(projection(embedding) / sqrt(hidden size))) / sqrt(2)."""

    table: nn.Module
    projection: nn.Linear
    norm: RMSNorm


@dataclass(frozen=True, kw_only=True)
class Rope:
    module: nn.Module
    """The model's own, which gives the angles."""
    sizes: dict[str | None, int]
    """The rotary size of each `rope_type`."""
    static: bool
    """Whether a position's angles are the same in a sequence of any length."""

    def tables(self, positions: range, device: torch.device) -> dict[str | None, Tensor]:
        """For each `rope_type`, in float32: [cos or sin, position, rotary size / 2]."""
        like = torch.empty(0, dtype=torch.float32, device=device)
        ids = torch.arange(positions.start, positions.stop, device=device)[None]
        if hasattr(self.module, "mrope_section"):  # it takes a time, a row and a column, which for text are equal
            ids = ids.expand(3, 1, -1)
        if not self.static:  # dynamic scaling keeps the angles of a longer sequence until it sees a short one
            for kind in self.sizes:
                self.module(like, torch.zeros_like(ids[..., :1]), *([kind] if kind else []))
        tables = {kind: self.module(like, ids, *([kind] if kind else [])) for kind in self.sizes}
        return {kind: torch.cat(tables[kind])[:, :, : size // 2] for kind, size in self.sizes.items()}


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: nn.Module
    embedding_factor: float = 1.0
    per_layer_embedding: PerLayerEmbedding | None = None
    rope: Rope
    blocks: tuple[Block, ...]
    norm: RMSNorm
    head: nn.Linear
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    """A logit becomes logit_cap * tanh(logit / logit_cap)."""

    @property
    def like(self) -> Tensor:
        """A [hidden size] tensor of the model's dtype, on its device."""
        return self.norm.weight

    @property
    def attentions(self) -> list[Attention]:
        return [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]

    @functools.cached_property
    def _inner_parts(self) -> list[Any]:
        parts = [self.norm, *self.blocks, *filter(None, [self.per_layer_embedding])]
        for part in parts:
            parts += [value for value in vars(part).values() if type(value) in PARTS]
            parts += getattr(part, "qk_norms", ())
        return parts

    @property
    def parts(self) -> list[Any]:
        """This description, and every one inside it."""
        return [self, *self._inner_parts]


PARTS = {RMSNorm, Attention, DeltaNet, DenseFFN, Experts, DenseAndExperts, PerLayerInput}
"""What a block may hold."""
