"""What a model's fused step is: the part that depends only on the prompt, and the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from thinbit.diffusion.attention import Attention, head_refusal
from thinbit.kernels.elementwise import diffusion as kernels
from thinbit.kernels.elementwise import diffusion_reference as reference

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Call:
    """A call's tensors. `per_step` changes at every step, and holds `latents` and `timestep`."""

    prompt: Tensors
    per_step: Tensors


class Step(ABC):
    """Computes what the model's forward does, from its parameters, without calling its blocks."""

    PROCESSOR: ClassVar[str]
    """The class of attention processor that it stands for."""
    UNSUPPORTED: ClassVar[tuple[str, ...]]
    """Arguments of the forward that must be empty."""

    def __init__(self, model: Any, attention: str) -> None:
        on_kernels = self.kernel_refusal(model) is None
        self.ops: Any = kernels if on_kernels else reference
        self.heads: int = model.config.num_attention_heads
        self.attention = Attention(attention, own_kernel=on_kernels)

    @classmethod
    def kernel_refusal(cls, model: Any) -> str | None:
        """Why thinbit's kernels cannot run the model, such as "need a width of at most ...". None if they can."""
        head = model.config.attention_head_dim
        if 5 * head * model.config.num_attention_heads > kernels.MAX_WIDTH:
            return f"need a width of at most {kernels.MAX_WIDTH // 5}"
        return kernels.refusal(device_of(model), dtype_of(model)) or head_refusal(head)

    @classmethod
    def config_refusal(cls, model: Any) -> str | None:
        """Why it cannot stand for this variant of the architecture."""
        return None

    @staticmethod
    @abstractmethod
    def siblings(model: Any) -> Iterator[tuple[nn.Module, ...]]:
        """The layers that it would join."""

    @staticmethod
    @abstractmethod
    def read(model: Any, arguments: Mapping[str, Any]) -> Call | None:
        """None unless the tensors have the usual shapes. The kernels do not check them."""

    @abstractmethod
    def prepare(self, model: Any, call: Call) -> Any:
        """The work for a whole image. Of `call.per_step` it may use only the shapes."""

    @abstractmethod
    def run(self, model: Any, per_step: Tensors, prepared: Any) -> Tensor: ...


def device_of(model: Any) -> torch.device:
    """diffusers' own `device` and `dtype` walk the whole model."""
    device: torch.device = model.proj_out.bias.device
    return device


def dtype_of(model: Any) -> torch.dtype:
    dtype: torch.dtype = model.proj_out.bias.dtype
    return dtype


def has_shape(x: object, *sizes: int | None) -> bool:
    """None stands for any size but 0."""
    if not isinstance(x, Tensor) or x.dim() != len(sizes):
        return False
    return all(found > 0 and size in (None, found) for found, size in zip(x.shape, sizes, strict=True))
