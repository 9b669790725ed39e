"""torch's private operators."""

from typing import Any

import torch
from torch import Tensor


def has_vnni() -> bool:
    return bool(torch.cpu._is_vnni_supported())


def int8_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch._int_mm(left, right)


def int8_weight_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, weight, scales)


def int4_weight_mm(x: Tensor, weight: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, weight, group, scales_and_offsets)


def scaled_mm(left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, **options: Any) -> Tensor:
    return torch._scaled_mm(left, right, left_scales, right_scales, **options)
