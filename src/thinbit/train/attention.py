"""Which kernels may run a fused block's attention in place of the model's own function."""

from collections.abc import Callable
from typing import Any

import torch

from thinbit.compat.aten import is_sdpa_replaced
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.training_backend import has_fp8, is_hopper
from thinbit.models.decoder import Attention

HEAD_SIZE, MAX_LENGTH, MIN_KEYS = 64, 4096, 16384
"""thinbit's kernels were measured faster within these. The keys of all rows and heads divide the backward pass's work,
and fewer would leave the GPU idle."""
MAX_SEQUENCES = 65535
"""The height of a grid."""
NOTE = (
    "With the sdpa implementation, 16-bit attention runs inside the fused blocks, on thinbit's kernels, cuDNN or "
    "FlashAttention. Dropout, soft caps, padding that the fused loss does not ignore, and masks other than packing and "
    "windows use the model's own."
)


def is_plain(mixer: Attention, stock: Callable[..., Any], cache: Any, options: dict[str, Any]) -> bool:
    """Whether `stock`, the function that transformers would call, is causal attention up to its mask."""
    module: Any = mixer.module
    positive = isinstance(mixer.scale, int | float) and mixer.scale > 0  # kernels mask a score before they scale it
    dropout = module.training and module.attention_dropout
    return positive and not dropout and _is_sdpa(stock) and _is_causal(module, options) and _is_empty(cache, module)


def own_kernels_win(mixer: Attention, batch: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> bool:
    if mixer.head_size != HEAD_SIZE or mixer.qk_norms or dtype.itemsize != 2 or not is_hopper(device):
        return False
    return heads.length <= MAX_LENGTH and batch * heads.length * heads.kv_count >= MIN_KEYS and batch <= MAX_SEQUENCES


def cudnn_takes(mixer: Attention, length: int, dtype: torch.dtype, device: torch.device) -> bool:
    enabled = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return enabled and mixer.head_size in (64, 128) and length >= 128 and dtype.itemsize == 2 and is_hopper(device)


def flash_takes(mixer: Attention, dtype: torch.dtype, device: torch.device) -> bool:
    fits = mixer.head_size % 8 == 0 and mixer.head_size <= (256 if is_hopper(device) else 192)
    return fits and dtype.itemsize == 2 and has_fp8(device) and torch.backends.cuda.flash_sdp_enabled()


def _is_sdpa(stock: Callable[..., Any]) -> bool:
    """Without a mask, only this function is plainly causal. The others may read windows or sequences from options.

    A wrapper may do anything: torch's `context_parallel` replaces torch's function to reach the keys of other ranks.
    """
    is_stock = stock.__module__ == "transformers.integrations.sdpa_attention" and not hasattr(stock, "__wrapped__")
    return is_stock and not is_sdpa_replaced()


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    changed = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    return bool(causal) and not changed


def _is_empty(cache: Any, module: Any) -> bool:
    """The kernels never read a cache, and any other class may give back other keys and values than it took."""
    if cache is None:
        return True
    is_stock = (type(cache).__module__, type(cache).__name__) == ("transformers.cache_utils", "DynamicCache")
    return is_stock and cache.get_seq_length(module.layer_idx) == 0
