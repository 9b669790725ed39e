"""A fused block's attention: on thinbit's kernels where they were measured faster, and else on the model's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thinbit.kernels.training.backend import why_emulated
from thinbit.kernels.training.operands import Heads
from thinbit.train.functions import Attention, SplitHeads

HEAD_SIZE, LONGEST, FEWEST_KEYS = 64, 4096, 16384
"""The keys of all rows and heads divide the backward pass's work, and fewer would leave the GPU idle."""
MOST_SEQUENCES = 65535
"""The height of a grid."""
NOTE = (
    f"Attention runs on thinbit's kernels for 16-bit batches without a mask, of up to {LONGEST} tokens a row, whose "
    f"tokens times key heads reach {FEWEST_KEYS}. Other batches use the model's own."
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device, head_size: int) -> bool:
    return head_size == HEAD_SIZE and not why_emulated(device) and torch.cuda.get_device_capability(device) == (9, 0)


def attend(
    module: Any,
    stock: Callable[..., Any],
    joined: Tensor,
    angles: tuple[Tensor, Tensor],
    mask: Any,
    cache: Any,
    options: dict[str, Any],
    *,
    cache_takes_options: bool,
) -> Tensor:
    """From [q | k | v] to the output product's input. `stock` is the function that transformers would call."""
    size, length, dropout = module.head_dim, angles[0].shape[1], module.attention_dropout if module.training else 0.0
    cos, sin = angles[0].reshape(-1, size), angles[1].reshape(-1, size)
    widths = (module.q_proj.weight.shape[0], module.k_proj.weight.shape[0])
    heads = Heads(widths[0] // size, widths[1] // size, length, module.scaling)
    plain = mask is None and not dropout and _is_sdpa(stock) and _is_causal(module, options) and _only_appends(cache)
    ours = plain and _takes(heads.scale) and _gains(joined, heads, size)
    if cache is not None or not ours:
        parts = SplitHeads.apply(joined, cos, sin, *widths)
        q, k, v = [part.view(-1, length, part.shape[1] // size, size).transpose(1, 2) for part in parts]
        if cache is not None:
            k, v = cache.update(k, v, module.layer_idx, **({"kwargs": options} if cache_takes_options else {}))
        if not ours or k.shape[2] != length:
            attended: Tensor = stock(module, q, k, v, mask, dropout=dropout, scaling=module.scaling, **options)[0]
            return attended.reshape(joined.shape[0], -1)
    result: Tensor = Attention.apply(joined, cos, sin, heads)
    return result


def _is_sdpa(stock: Callable[..., Any]) -> bool:
    """Without a mask, only this function is plainly causal. The others may read windows or sequences from options.

    A wrapper may do anything: torch's `context_parallel` replaces torch's function to reach the keys of other ranks.
    """
    if stock.__module__ != "transformers.integrations.sdpa_attention" or hasattr(stock, "__wrapped__"):
        return False
    return torch.nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    changed = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    return bool(causal) and not changed


def _only_appends(cache: Any) -> bool:
    """The kernels never read a cache, and any other class may give back other keys and values than it took."""
    kind = type(cache)
    return cache is None or (kind.__module__, kind.__name__) == ("transformers.cache_utils", "DynamicCache")


def _takes(scale: object) -> bool:
    """The kernels mask a score with -inf before they scale it."""
    return isinstance(scale, int | float) and scale > 0


def _gains(joined: Tensor, heads: Heads, size: int) -> bool:
    if not has_kernels(joined.device, size) or joined.element_size() != 2 or heads.length > LONGEST:
        return False
    return joined.shape[0] * heads.kv_count >= FEWEST_KEYS and joined.shape[0] <= MOST_SEQUENCES * heads.length
