"""Pointwise (1x1) convolutions. Each is a linear layer over the channels, and runs as one GEMM once it is quantized."""

from typing import Any

from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.compat.tensors import IS_PARAMETER
from thinbit.errors import ThinbitError
from thinbit.nn import ops
from thinbit.nn.layers import Quantized
from thinbit.nn.weight_view import WeightView


class QuantPointwise(Quantized):
    """It stores the matrix [out_channels, in_channels]. Its `weight` has the convolution's own shape."""

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    bias: Tensor | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """peft builds a LoRA's convolutions by calling the class of the layer that it wraps. They are float ones."""
        return cls.__bases__[-1](*args, **kwargs) if args or kwargs else super().__new__(cls)

    def forward(self, input: Tensor) -> Tensor:
        axis, channels = -1 - len(self.kernel_size), self.in_channels
        if input.dim() not in (-axis, 1 - axis) or input.shape[axis] != channels:
            raise ThinbitError(
                f"a quantized convolution takes {channels} channels before {len(self.kernel_size)} spatial dimensions, "
                f"but got shape {tuple(input.shape)}. Check the input."
            )
        x = input.movedim(axis, -1)
        # Inductor would take four dimensions near a convolution for NCHW, and copy them to its idea of channels-last.
        y: Tensor = ops.linear(x.flatten(axis, -2), self.stored_parts(), self.bias, self.key)
        y = y.unflatten(-2, x.shape[axis:-1]).movedim(-1, axis)
        # A caller's `view` may rely on the memory format. Only torch's Conv2d keeps channels-last on every device.
        is_channels_last = axis == -3 and input.dim() == 4 and input.stride(1) == 1 and not input.is_contiguous()
        return y if is_channels_last else y.contiguous()

    @property
    def weight(self) -> Tensor:
        weight = super().weight.view(self.out_channels, self.in_channels, *self.kernel_size)
        if isinstance(weight, WeightView):
            vars(weight).update({"write": self._write, "shared": self._shared, IS_PARAMETER: True})
        return weight

    def _write(self, values: Tensor) -> None:
        super()._write(values.flatten(1) if values.shape[2:] == self.kernel_size else values)


class QuantConv1d(QuantPointwise, nn.Conv1d):  # type: ignore[override]
    pass


class QuantConv2d(QuantPointwise, nn.Conv2d):  # type: ignore[override]
    pass


class QuantConv3d(QuantPointwise, nn.Conv3d):  # type: ignore[override]
    pass


QUANTIZED_CONVOLUTIONS: dict[type, type[QuantPointwise]] = {
    nn.Conv1d: QuantConv1d,
    nn.Conv2d: QuantConv2d,
    nn.Conv3d: QuantConv3d,
}


def is_pointwise(module: nn.Module) -> bool:
    """Quantized or not. A subclass may pad or normalize, so only torch's own classes count."""
    if type(module) not in QUANTIZED_CONVOLUTIONS or "weight" not in own_parameters(module):
        return isinstance(module, QuantPointwise)
    assert isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    unpadded = isinstance(module.padding, str) or not any(module.padding)
    return unpadded and {*module.kernel_size, *module.stride, module.groups} == {1}


def kernel_size_of(module: nn.Module) -> tuple[int, ...]:
    """The sizes of 1 that follow the matrix's in a pointwise convolution's weight. Any other layer has none."""
    return tuple(vars(module)["kernel_size"]) if is_pointwise(module) else ()


def features_last(module: nn.Module, x: Tensor) -> Tensor:
    """A layer's input or output, as a linear layer would have it."""
    return x.movedim(-1 - len(kernel_size), -1) if (kernel_size := kernel_size_of(module)) else x
