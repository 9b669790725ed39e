"""What thinbit's CUDA kernels need of a model. Each error's message completes a sentence about the fused loop."""

import torch
from torch import Tensor

from thinbit.kernels.attention.decoder import MAX_HEAD_SIZE
from thinbit.kernels.attention.delta_rule import HEAD_SIZES
from thinbit.kernels.elementwise.decoder import MAX_COLUMNS
from thinbit.kernels.gemm.sm90.entries import MAX_EXPERTS
from thinbit.kernels.jit.launch import missing_tool
from thinbit.kernels.probes import why_no_triton
from thinbit.llm.cuda_ops import heads_of
from thinbit.llm.fused_experts import MAX_TOP_K
from thinbit.measure import cards
from thinbit.models.decoder import Attention, Block, Decoder, DeltaNet, DenseFFN, Experts, RMSNorm, UnsupportedError


def check_support(decoder: Decoder, *, fp8_cache: bool, paged: bool = False) -> None:
    like, oldest = decoder.like, (8, 9) if fp8_cache else (8, 0)
    if missing := missing_tool():
        raise UnsupportedError(missing)
    if cards.capability(like.device) < oldest or not torch.backends.cuda.is_flash_attention_available():
        raise UnsupportedError("needs compute capability {}.{}, and a PyTorch with FlashAttention".format(*oldest))
    if like.dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError("needs bfloat16 or float16")
    if paged:
        _need_triton(like.device)
    for part in decoder.parts:
        _check_part(part, like.dtype, like.device, fp8_cache=fp8_cache)


def _check_part(part: object, dtype: torch.dtype, device: torch.device, *, fp8_cache: bool) -> None:
    if isinstance(part, RMSNorm):
        _check_widths(part.weight.shape[0], most=MAX_COLUMNS)
        _check_dense(part.weight)
    elif isinstance(part, Block):
        if part.scale is not None and (part.scale.dtype != dtype or not part.scale.is_cuda or part.scale.numel() != 1):
            raise UnsupportedError("needs a block's scale to be one value of the model's dtype, on the GPU")
    elif isinstance(part, DenseFFN):
        _check_widths(part.down.in_features)
    elif isinstance(part, Attention):
        multiple = 32 if fp8_cache else 16
        if part.head_size % multiple or part.head_size > MAX_HEAD_SIZE or part.rotary_size % 4:
            raise UnsupportedError(
                f"needs a head size that is a multiple of {multiple}, up to {MAX_HEAD_SIZE}, "
                "and RoPE over a multiple of 4"
            )
        if len({(norm.epsilon, norm.offset) for norm in part.qk_norms}) > 1:
            raise UnsupportedError("needs the norms of queries and keys to share their epsilon")
        if why_no_triton(device) and heads_of(part, dtype, fp8_cache=fp8_cache).prefills_in_triton:
            _need_triton(device)
    elif isinstance(part, DeltaNet):
        if part.key_size not in HEAD_SIZES or part.value_size not in HEAD_SIZES:
            raise UnsupportedError(f"needs DeltaNet heads whose sizes are among {HEAD_SIZES}")
        _check_dense(part.convolution)
        _need_triton(device)
    elif isinstance(part, Experts):
        if part.top_k > MAX_TOP_K or part.router.out_features > MAX_EXPERTS:
            raise UnsupportedError(f"takes at most {MAX_TOP_K} of {MAX_EXPERTS} experts")
        _check_dense(part.gate_up_bias, part.down_bias)
        if isinstance(part.down, Tensor):
            _check_dense(
                *(w if w.is_contiguous() else w.mT for w in (part.gate_up, part.down) if isinstance(w, Tensor))
            )
            _need_triton(device)
        _check_widths(part.inner_size)


def _check_widths(width: int, most: int = 1 << 30) -> None:
    if width % 8 or width > most:
        raise UnsupportedError(
            f"needs hidden and intermediate sizes that are multiples of 8, and a hidden size up to {MAX_COLUMNS}"
        )


def _check_dense(*tensors: Tensor | None) -> None:
    if any(each is not None and (each.data_ptr() % 16 or not each.is_contiguous()) for each in tensors):
        raise UnsupportedError("needs the weights of norms and experts to be contiguous, and to start on 16 bytes")


def _need_triton(device: torch.device) -> None:
    if missing := why_no_triton(device):
        raise UnsupportedError(f"has Triton kernels for this model ({missing})")
