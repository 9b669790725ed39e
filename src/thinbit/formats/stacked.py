"""The weights of a layer's experts: matrices of one shape, each quantized separately."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from thinbit.formats.encoded import Encoded, PartTypes, part_types
from thinbit.formats.schemes import BLOCK, Spec


class Stacked(Encoded):
    """Its shape is (experts, out, in). Each part is the experts' own, stacked along a new first dimension."""

    @classmethod
    def of(cls, count: int, matrices: Iterable[Encoded]) -> Self:
        """Consumes `matrices` one at a time, so that a generator never has more than one in memory."""
        parts: dict[str, Tensor] = {}
        for index, matrix in enumerate(matrices):
            parts = parts or {name: part.new_empty((count, *part.shape)) for name, part in matrix.parts.items()}
            for name, part in matrix.parts.items():
                parts[name][index] = part
        return cls(matrix.spec, (count, *matrix.shape), parts)

    @classmethod
    def cut(cls, count: int, tall: Encoded) -> Self:
        """From the experts' rows, end to end. They must be `separable`."""
        parts = {name: part.unflatten(0, (count, -1)) for name, part in tall.parts.items()}
        return cls(tall.spec, (count, tall.shape[0] // count, tall.shape[1]), parts)

    def tall(self) -> Encoded:
        """The inverse of `cut`."""
        experts, rows, columns = self.shape
        return Encoded(
            self.spec, (experts * rows, columns), {name: part.flatten(0, 1) for name, part in self.parts.items()}
        )

    def __getitem__(self, index: int) -> Encoded:
        return Encoded(self.spec, self.shape[1:], {name: part[index] for name, part in self.parts.items()})

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.parts["codes"].new_empty(self.shape, dtype=dtype)
        for index in range(len(values)):
            values[index] = self[index].decode(dtype)
        return values


def separable(spec: Spec, rows: int) -> bool:
    """Whether matrices of this many rows can be quantized end to end, without a scale that covers two."""
    return not spec.format.has_tensor_scale and spec.cover != "tensor" and (spec.cover != "block" or rows % BLOCK == 0)


def weight_of(spec: Spec, shape: tuple[int, ...], parts: dict[str, Tensor]) -> Encoded:
    """A linear layer's weight, or the experts' weights if `shape` has three dimensions."""
    return (Stacked if len(shape) == 3 else Encoded)(spec, shape, parts)


def weight_types(spec: Spec, shape: tuple[int, ...]) -> PartTypes:
    """`part_types` for either kind of weight."""
    return {name: ((*shape[:-2], *size), dtype) for name, (size, dtype) in part_types(spec, shape[-2:]).items()}


def moved(weight: Encoded, device: torch.device) -> Encoded:
    return weight_of(weight.spec, weight.shape, {name: part.to(device) for name, part in weight.parts.items()})


def on_meta(spec: Spec, shape: tuple[int, ...], dtype: torch.dtype) -> Encoded:
    """A weight without values. `dtype` is that of float codes."""
    types = weight_types(spec, shape).items()
    parts = {name: torch.empty(size, dtype=own or dtype, device="meta") for name, (size, own) in types}
    return weight_of(spec, shape, parts)
