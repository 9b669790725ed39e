"""A linear layer with unmerged LoRA adapters, read from peft's wrapper."""

from typing import Any

from torch import Tensor, nn

from thinbit.kernels.gemm.lora import Adapter
from thinbit.models.decoder import UnsupportedError
from thinbit.nn.patch import stock_class

PEFT_LAYERS = "peft.tuners.lora.layer"


class Adapted(nn.Linear):
    """It has no weight of its own."""

    def __init__(self, base: nn.Linear, adapters: tuple[Adapter, ...], dropouts: tuple[float, ...] = ()) -> None:
        """`dropouts` has the probability for each adapter's input. Only training applies them."""
        super(nn.Linear, self).__init__()
        self.base, self.adapters, self.dropouts = base, adapters, dropouts
        self.in_features, self.out_features = base.in_features, base.out_features

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.base(input)
        for a, b, scaling in self.adapters:
            y.addmm_((input.to(a.dtype) @ a.T).to(y.dtype), b.T.to(y.dtype), alpha=scaling)
        return y


def is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == PEFT_LAYERS and type(module).__name__ == "Linear"


def read_lora(wrapper: Any) -> nn.Linear:
    base = wrapper.base_layer
    if not is_lora(wrapper) or not isinstance(base, nn.Linear) or (wrapper.merged and wrapper.disable_adapters):
        raise UnsupportedError("it has an adapter that is not plain LoRA on a linear layer")
    adapters, dropouts = [], []
    for name in () if wrapper.merged or wrapper.disable_adapters else wrapper.active_adapters:
        if name in wrapper.lora_A:
            a, b = wrapper.lora_A[name], wrapper.lora_B[name]
            if name in wrapper.lora_variant or stock_class(a) is not nn.Linear or b.bias is not None:
                raise UnsupportedError(f"its adapter '{name}' is a variant of LoRA, such as DoRA, or has a bias")
            adapters.append(Adapter(a.weight, b.weight, wrapper.scaling[name]))
            dropout = wrapper.lora_dropout[name]
            dropouts.append(dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0)
    return Adapted(base, tuple(adapters), tuple(dropouts)) if adapters else base
