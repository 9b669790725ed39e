"""Whether `kernel_loop` can run a model. Importing this needs no CUDA library."""

import torch

from thinbit.kernels.decoding.sources import MOST_COLUMNS, Heads
from thinbit.kernels.jit.tools import missing_tool
from thinbit.llm.llama import Llama


def heads_of(llama: Llama, *, fp8_cache: bool) -> Heads:
    return Heads(
        count=llama.heads,
        kv_count=llama.kv_heads,
        size=llama.head_size,
        normed=bool(llama.blocks[0].head_norms),
        dtype=llama.norm.dtype,
        fp8_cache=fp8_cache,
        depth=2 if torch.cuda.get_device_capability(llama.norm.device) in ((8, 0), (9, 0), (10, 0)) else 1,
    )


def refusal(llama: Llama, *, fp8_cache: bool) -> str | None:
    like, oldest = llama.norm, (8, 9) if fp8_cache else (8, 0)
    if not like.is_cuda:
        return "needs a GPU"
    if missing := missing_tool():
        return missing
    if torch.cuda.get_device_capability(like.device) < oldest or not torch.backends.cuda.is_flash_attention_available():
        return "needs compute capability {}.{}, and a PyTorch with FlashAttention".format(*oldest)
    if like.dtype not in (torch.bfloat16, torch.float16):
        return "needs bfloat16 or float16"
    if len(like) % 8 or len(like) > MOST_COLUMNS or any(block.down.in_features % 8 for block in llama.blocks):
        return f"needs hidden and intermediate sizes that are multiples of 8, and a hidden size up to {MOST_COLUMNS}"
    gains = [like, *(t for block in llama.blocks for t in (block.attention_norm, block.mlp_norm, *block.head_norms))]
    if any(tensor.data_ptr() % 16 or not tensor.is_contiguous() for tensor in gains):
        return "needs the weights of norms to be contiguous, and to start on 16 bytes"
    return heads_of(llama, fp8_cache=fp8_cache).refusal()
