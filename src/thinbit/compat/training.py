"""The private names of torch and transformers that training and its tuner use."""

import re
from typing import Any

import torch
from torch import Tensor

scaled_mm = torch._scaled_mm

FUSED_ATTENTION_OPS = (
    torch.ops.aten._scaled_dot_product_flash_attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_efficient_attention,
    torch.ops.aten._scaled_dot_product_cudnn_attention,
)
GROUPED_MM_OP = torch.ops.aten._grouped_mm

DYNAMO_MODULE = "torch._dynamo"
RECOMPILE_LIMIT = "torch._dynamo.config.recompile_limit"
INDUCTOR_PRELOADS = (
    "torch._inductor.codecache:torch_key",
    "torch._inductor.runtime.triton_compat:triton_key",
    "torch._inductor.compile_fx",
)
"""What takes seconds before a process's first compilation. The two keys are digests of whole libraries."""
PRETRAINED_PATH_ATTRIBUTES = ("name_or_path", "_name_or_path")


def passed_recompile_limit() -> bool:
    """Whether Dynamo has given up compiling some code in this process, and runs it eagerly."""
    from torch._dynamo.utils import counters

    reasons = [*counters["unimplemented"], *counters["graph_break"]]
    return any(re.search("recompile.limit", reason) for reason in reasons)


def set_compile_threads(count: int) -> None:
    from torch._inductor import config

    config.compile_threads = count


def local_shard(dtensor: Any) -> Tensor:
    """The tensor object that FSDP2 looks for its all-gather extensions on. `to_local` may return a new view."""
    shard: Tensor = dtensor._local_tensor
    return shard


def is_sdpa_replaced() -> bool:
    return torch.nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def attention_implementation(config: Any) -> str:
    """Of a transformers config, such as "sdpa"."""
    name: str = config._attn_implementation
    return name
