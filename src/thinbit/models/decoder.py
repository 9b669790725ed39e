"""A decoder-only language model as data. It refers to the model's own layers and tensors, and copies none."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError

Layers = tuple[nn.Linear, ...]
"""Layers with one input, whose outputs are concatenated: q/k/v or gate/up, or the one layer that `fuse` made."""


class UnsupportedError(ThinbitError):
    """A model that cannot be described or run. Under torch.compile, read the reason as `args[0]`."""


@dataclass(frozen=True, kw_only=True)
class RMSNorm:
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal grouped-query attention, with RoPE over the whole head."""

    qkv: Layers
    out: nn.Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    """Multiplies the scores."""
    qk_norms: tuple[RMSNorm, ...] = ()
    """Of each query head and of each key head, before RoPE. Empty in a model without them."""
    window: int | None = None
    """How many tokens a token attends to, itself included."""
    module: nn.Module | None = None
    """What it was read from. transformers' attention functions take it as an argument."""


@dataclass(frozen=True, kw_only=True)
class DenseFFN:
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    gate_up: Layers
    down: nn.Linear


Mixer = Attention
"""The part of a block that mixes tokens. Another kind, such as a gated DeltaNet, makes this a union."""
FFN = DenseFFN
"""The part of a block that takes each token alone. Another kind, such as a mixture of experts, makes this a union."""


@dataclass(frozen=True, kw_only=True)
class Block:
    """x += mixer(mixer_norm(x)), and then x += ffn(ffn_norm(x))."""

    mixer_norm: RMSNorm
    mixer: Mixer
    ffn_norm: RMSNorm
    ffn: FFN

    def linears(self) -> Layers:
        return (*self.mixer.qkv, self.mixer.out, *self.ffn.gate_up, self.ffn.down)

    def norms(self) -> tuple[RMSNorm, ...]:
        return (self.mixer_norm, *self.mixer.qk_norms, self.ffn_norm)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Its blocks differ only in their weights and windows, and scale attention scores by head_size ** -0.5."""

    embedding: nn.Module
    rope: nn.Module
    blocks: tuple[Block, ...]
    norm: RMSNorm
    head: nn.Linear

    @property
    def like(self) -> Tensor:
        """A [hidden size] tensor of the model's dtype, on its device."""
        return self.norm.weight

    @property
    def attention(self) -> Attention:
        """The first block's, which has the head counts and head size of all."""
        return self.blocks[0].mixer

    def norms(self) -> list[RMSNorm]:
        return [*(norm for block in self.blocks for norm in block.norms()), self.norm]

    def rope_tables(self, length: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines in float32, each [length, head_size]."""
        like = self.like.new_empty(0, dtype=torch.float32)
        cos, sin = self.rope(like, torch.arange(length, device=like.device)[None])
        return cos[0], sin[0]
