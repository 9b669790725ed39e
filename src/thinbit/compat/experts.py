"""The private parts of transformers' modules of experts."""

from typing import Any

from torch import Tensor

FLAGS = ("is_transposed", "has_bias", "has_gate", "_apply_gate")


def has_experts_interface(module: Any) -> bool:
    """Whether transformers' flags describe what it computes."""
    return all(hasattr(module, flag) for flag in FLAGS) and hasattr(type(module).forward, "__wrapped__")


def is_expert_parallel(experts: Any) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def has_default_gate(experts: Any) -> bool:
    """That is `act_fn(gate) * up`, with gate as the first half."""
    return getattr(experts._apply_gate, "__name__", "") == "_default_apply_gate"


def apply_gate(experts: Any, hidden: Tensor) -> Any:
    return experts._apply_gate(hidden)


def apply_output_norm(experts: Any, y: Tensor, ids: Tensor) -> Any:
    return experts._apply_post_expert_norm(y, ids) if getattr(experts, "has_post_expert_norm", False) else y
