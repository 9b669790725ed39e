"""A training step's causal attention on cuDNN and on torch's FlashAttention, from queries and keys after RoPE.

cuDNN's is the faster, but takes only sequences of one length, and builds a plan for each shape.
"""

from collections.abc import Sequence

from torch import Tensor

from thinbit.compat import aten
from thinbit.kernels.attention.training_reference import Heads


def vendor_attention(qkv: Sequence[Tensor], bounds: Tensor | None, heads: Heads) -> tuple[Tensor, Tensor]:
    q, k, v = (_split(each, qkv[0], bounds, heads) for each in qkv)
    if bounds is None:
        out, lse = aten.cudnn_attention(q, k, v, scale=heads.scale)
    else:
        out, lse = aten.flash_attention(q, k, v, bounds, heads.length, heads.length, heads.window, heads.scale)
    return _join(out, qkv[0]), lse


def vendor_attention_backward(
    qkv: Sequence[Tensor], bounds: Tensor | None, heads: Heads, out: Tensor, lse: Tensor, grad: Tensor
) -> list[Tensor]:
    operands = [_split(each, out, bounds, heads) for each in (grad, *qkv, out)]
    if bounds is None:
        grads = aten.cudnn_attention_backward(*operands, lse, scale=heads.scale)
    else:
        grads = aten.flash_attention_backward((*operands, lse), bounds, heads.length, heads.window, heads.scale)
    return [_join(each, out) for each in grads]


def _split(matrix: Tensor, queries: Tensor, bounds: Tensor | None, heads: Heads) -> Tensor:
    by_head: Tensor = matrix.unflatten(1, (-1, queries.shape[1] // heads.q_count))
    return by_head.view(-1, heads.length, *by_head.shape[1:]).transpose(1, 2) if bounds is None else by_head


def _join(tensor: Tensor, like: Tensor) -> Tensor:
    return (tensor.transpose(1, 2) if tensor.dim() == 4 else tensor).reshape(len(like), -1)
