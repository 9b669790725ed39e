"""A decoder's forward pass for inference, written once over the operations that a backend supplies."""

from typing import Protocol, TypeVar

from torch import Tensor, nn

from thinbit.models.decoder import Attention, Decoder, Layers, RMSNorm

Normed = TypeVar("Normed")
"""A norm's result. A backend that fuses norms into GEMMs may leave a part of the work to the next GEMM."""


class Ops(Protocol[Normed]):
    """The operations of one pass. They know its positions and slots. Every tensor has a row for each token."""

    def embed(self, table: nn.Module, tokens: Tensor) -> Tensor: ...

    def norm(self, hidden: Tensor, norm: RMSNorm) -> Normed: ...

    def project(self, layers: Layers, x: Normed, /) -> Tensor:
        """The layers' outputs, concatenated."""

    def swiglu(self, gate_up: Layers, x: Normed, /) -> Tensor: ...

    def attend(self, index: int, attention: Attention, qkv: Tensor) -> Tensor:
        """QK-norm, RoPE, the write to the KV cache of block `index`, and attention."""

    def add_norm(self, layer: nn.Linear, x: Tensor, hidden: Tensor, norm: RMSNorm, then: Layers, gated: bool) -> Normed:
        """hidden += layer(x), and its norm. `then` will take that, through `swiglu` if `gated`, or else `project`."""


def forward(decoder: Decoder, ops: Ops[Normed], tokens: Tensor) -> Normed:
    """The head's input. Another kind of mixer or FFN gets a branch here, and its operations in `Ops`."""
    hidden = ops.embed(decoder.embedding, tokens)
    x = ops.norm(hidden, decoder.blocks[0].mixer_norm)
    # A block's last GEMM can take the next norm into its epilogue.
    following = [(block.mixer_norm, block.mixer.qkv) for block in decoder.blocks[1:]]
    following.append((decoder.norm, (decoder.head,)))
    for index, (block, (next_norm, next_layers)) in enumerate(zip(decoder.blocks, following, strict=True)):
        mixer, ffn = block.mixer, block.ffn
        mixed = ops.attend(index, mixer, ops.project(mixer.qkv, x))
        x = ops.add_norm(mixer.out, mixed, hidden, block.ffn_norm, then=ffn.gate_up, gated=True)
        inner = ops.swiglu(ffn.gate_up, x)
        x = ops.add_norm(ffn.down, inner, hidden, next_norm, then=next_layers, gated=False)
    return x
