"""A fused block's attention: on thinbit's kernels where they were measured faster, and else on the model's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.aten import is_sdpa_replaced
from thinbit.kernels.attention.training_reference import Heads
from thinbit.kernels.training_backend import why_emulated
from thinbit.train.functions import Attention, RoPE

HEAD_SIZE, MAX_LENGTH, MIN_KEYS = 64, 4096, 16384
"""The keys of all rows and heads divide the backward pass's work, and fewer would leave the GPU idle."""
MAX_SEQUENCES = 65535
"""The height of a grid."""
NOTE = (
    f"Attention runs on thinbit's kernels for 16-bit batches without a mask, of up to {MAX_LENGTH} tokens a row, "
    f"whose tokens times key heads reach {MIN_KEYS}. Other batches use the model's own."
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device, head_size: int) -> bool:
    return head_size == HEAD_SIZE and not why_emulated(device) and torch.cuda.get_device_capability(device) == (9, 0)


def attend(
    mixer: Any,
    stock: Callable[..., Any],
    qkv: Tensor,
    angles: tuple[Tensor, Tensor],
    mask: Any,
    cache: Any,
    options: dict[str, Any],
    *,
    new_cache_api: bool,
) -> Tensor:
    """From [q | k | v] to the output projection's input. `stock` is the function that transformers would call."""
    module, size, length = mixer.module, mixer.head_size, angles[0].shape[1]
    dropout = module.attention_dropout if module.training else 0.0
    cos, sin = angles[0].reshape(-1, size), angles[1].reshape(-1, size)
    widths = [linear.weight.shape[0] for linear in mixer.qkv[:2]]
    heads = Heads(widths[0] // size, widths[1] // size, length, mixer.scale)
    plain = mask is None and not dropout and _is_sdpa(stock) and _is_causal(module, options) and _only_appends(cache)
    # The kernels mask a score with -inf before they scale it.
    ours = plain and isinstance(mixer.scale, int | float) and mixer.scale > 0 and _kernels_win(qkv, heads, size)
    if cache is not None or not ours:
        parts = RoPE.apply(qkv, cos, sin, *widths)
        q, k, v = [part.view(-1, length, part.shape[1] // size, size).transpose(1, 2) for part in parts]
        if cache is not None:
            k, v = cache.update(k, v, module.layer_idx, **({"kwargs": options} if new_cache_api else {}))
        if not ours or k.shape[2] != length:
            attended: Tensor = stock(module, q, k, v, mask, dropout=dropout, scaling=mixer.scale, **options)[0]
            return attended.reshape(qkv.shape[0], -1)
    result: Tensor = Attention.apply(qkv, cos, sin, heads)
    return result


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


def _only_appends(cache: Any) -> bool:
    """The kernels never read a cache, and any other class may give back other keys and values than it took."""
    kind = type(cache)
    return cache is None or (kind.__module__, kind.__name__) == ("transformers.cache_utils", "DynamicCache")


def _kernels_win(qkv: Tensor, heads: Heads, size: int) -> bool:
    if not has_kernels(qkv.device, size) or qkv.element_size() != 2 or heads.length > MAX_LENGTH:
        return False
    return qkv.shape[0] * heads.kv_count >= MIN_KEYS and qkv.shape[0] <= MAX_SEQUENCES * heads.length
