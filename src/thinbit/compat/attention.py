"""torch's FlashAttention operator. The public function takes neither packed sequences nor a sliding window."""

import torch
from torch import Tensor


def causal_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, max_queries: int, max_keys: int, window: int | None
) -> Tensor:
    """Operands are [sequence, token, head, size], or [token, head, size] with `bounds`. The mask aligns their ends."""
    limits = {} if window is None else {"window_size_left": min(window, 2**31) - 1, "window_size_right": 0}
    dropout, causal, debug_mask = 0.0, True, False
    result: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, max_queries, max_keys, dropout, causal, debug_mask, **limits
    )[0]
    return result
