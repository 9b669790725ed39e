"""Layers whose groups hold scattered input channels, as GPTQ's `desc_act` leaves them.

The columns are stored sorted by group, which makes an ordinary weight for any kernel, and each call gathers its input
into that order. Stored column j is the model's column `order[j]`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.nn.layers import Quantized
from thinbit.nn.patch import extend
from thinbit.nn.weight_view import WeightView

ORDER = "order"


class Reordered(nn.Module):
    """Mixed into a QuantLinear, or into a QuantStack, which has an order for each expert."""

    BUFFERS = (*Quantized.BUFFERS, ORDER)
    order: Tensor

    def arranged(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        if x.shape[-1:] != self.order.shape[-1:] or not x.numel():  # the GEMM's own checks deal with it
            return x
        if ids is None:
            return x.index_select(-1, self.order)
        order = self.order[ids.clamp(0, len(self.order) - 1)]
        return x.repeat_interleave(len(ids) // len(x), 0).gather(1, order.long())

    @property
    def weight(self: Any) -> Tensor:
        stored = super().weight  # type: ignore[misc]
        if not isinstance(stored, WeightView):
            return _unsorted(lambda: stored, self.order)
        stored.compute = partial(_unsorted, stored.compute, self.order)
        return stored

    def _write(self: Any, values: Tensor) -> None:
        fits = values.shape == self.header.whole_shape
        super()._write(_columns(values, self.order.to(values.device)) if fits else values)  # type: ignore[misc]

    def encoded(self) -> NoReturn:
        raise ThinbitError(
            "a layer with reordered columns (desc_act) cannot be exported or sharded. Save it in thinbit's format, or "
            "call thinbit.dequantize(model) and quantize again."
        )


def reorder(layer: Quantized, order: Tensor) -> None:
    extend(layer, Reordered, "Reordered")
    layer.register_buffer(ORDER, order.to(layer.like.device, torch.int32, copy=True))


def check_order(name: str, order: Tensor, shape: tuple[int, ...]) -> None:
    """`shape` is the weight's."""
    fits = order.dtype == torch.int32 and order.shape == (*shape[:-2], shape[-1])
    if not fits or (order.sort().values != torch.arange(shape[-1], device=order.device)).any():
        raise ThinbitError(f"{name}: is not an order of {shape[-1]} columns. Save the model again.")


def _unsorted(compute: Callable[[], Tensor], order: Tensor) -> Tensor:
    return _columns(compute(), order.argsort())


def _columns(weight: Tensor, index: Tensor) -> Tensor:
    return weight.gather(-1, index.long().unsqueeze(-2).expand_as(weight))
