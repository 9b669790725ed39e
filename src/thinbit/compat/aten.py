"""torch's private operators, and what it knows of the CPU and of CUDA streams."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

scaled_mm = torch._scaled_mm
int8_mm = torch._int_mm
int8_weight_mm = torch._weight_int8pack_mm
int4_weight_mm = torch._weight_int4pack_mm_for_cpu
TORCH_LIBRARY = torch._C.__file__
"""A symbol is looked up in it, and in the libraries that it links to."""
GROUPED_MM_OP = torch.ops.aten._grouped_mm
FUSED_ATTENTION_OPS = (
    torch.ops.aten._scaled_dot_product_flash_attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_efficient_attention,
    torch.ops.aten._scaled_dot_product_cudnn_attention,
)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    max_queries: int,
    max_keys: int,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Causal, with its log-sum-exp. torch's public function takes neither packed sequences nor a sliding window.

    Operands are [sequence, token, head, size], or [token, head, size] with `bounds`. The mask aligns their ends.
    """
    dropout, causal, debug_mask = 0.0, True, False
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, max_queries, max_keys, dropout, causal, debug_mask, scale=scale, **_limits(window)
    )
    return out, lse


def flash_attention_backward(
    tensors: Sequence[Tensor], bounds: Tensor, longest: int, window: int | None, scale: float
) -> Any:
    """`tensors` are the result's gradient, q, k, v, the result and its log-sum-exp. Gives those of q, k and v."""
    dropout, causal, unread_seed = 0.0, True, bounds.new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        *tensors, bounds, bounds, longest, longest, dropout, causal, *[unread_seed] * 2, scale=scale, **_limits(window)
    )


def _limits(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": min(window, 2**31) - 1, "window_size_right": 0}


def cudnn_attention(*qkv: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Causal, with its log-sum-exp. Operands are [sequence, head, token, size]."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, True, is_causal=True, scale=scale)
    return out, lse


def cudnn_attention_backward(*tensors: Tensor, scale: float) -> Any:
    """Takes and gives what `flash_attention_backward` does."""
    unread_seed, length = tensors[0].new_empty((), dtype=torch.int64), tensors[0].shape[2]
    bias, bounds, dropout, causal = None, None, 0.0, True
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, unread_seed, unread_seed, bias, bounds, bounds, length, length, dropout, causal, scale=scale
    )


def is_sdpa_replaced() -> bool:
    return torch.nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def has_vnni() -> bool:
    return bool(torch.cpu._is_vnni_supported())


def cpu_has_avx512_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def current_device() -> int:
    """For a process that has used CUDA. The public way checks that first."""
    return torch._C._cuda_getDevice()


def allocator(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`torch.empty`. A GPU must be the current one: there it skips the dispatcher, as Inductor's code does."""
    if device.type != "cuda":
        return functools.partial(torch.empty, size, dtype=dtype, device=device)
    strides = tuple(math.prod(size[index + 1 :]) for index in range(len(size)))
    guards: Any = torch._C._dynamo.guards
    return functools.partial(guards._empty_strided_cuda, tuple(size), strides, dtype)


def raw_stream(device_index: int) -> int:
    """The current stream's handle. The public way builds a Stream object, which costs more than a launch."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))
