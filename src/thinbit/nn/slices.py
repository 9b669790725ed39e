"""What stands in for a layer after `fuse`: its columns of a GEMM that it shares with its siblings."""

from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat import modules
from thinbit.nn.record import Marked, json_tensor


class SharedGemm:
    """The first sibling to be called computes everyone's columns. The others take theirs if their input is the same."""

    def __init__(self, layer: nn.Module, name: str, count: int) -> None:
        self.layer, self.name, self.count = layer, name, count
        self.pending: tuple[Tensor, int, Tensor, tuple[int, ...]] | None = None

    def output(self, x: Tensor, index: int) -> Tensor:
        # An input that was changed in place is the same object with other values.
        version = 0 if torch.compiler.is_compiling() or x.is_inference() else modules.version(x)
        last_x, last_version, y, served = self.pending or (None, 0, x, ())
        if last_x is not x or last_version != version or index in served:
            y, served = self.layer(x), ()
        served = (*served, index)
        self.pending = None if len(served) == self.count else (x, version, y, served)
        return y

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pending": None}


class Slice(Marked):
    MARKED = "weight"
    biased = True
    """False if its share of the fused layer's bias only fills a gap."""

    def __init__(self, gemm: SharedGemm, index: int, start: int, shape: tuple[int, ...], *, biased: bool) -> None:
        super().__init__()
        self.gemm, self.index, self.start = gemm, index, start
        self.out_features, self.in_features = shape
        self.biased = biased

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 1 stored `gemm` under another name."""
        super().__setstate__({"gemm" if name == "product" else name: value for name, value in state.items()})

    @property
    def weight(self) -> Tensor:
        weight = self.gemm.layer.weight
        assert isinstance(weight, Tensor)
        return weight[self.start : self.start + self.out_features]

    @property
    def bias(self) -> Tensor | None:
        bias = self.gemm.layer.bias
        return bias[self.start : self.start + self.out_features] if isinstance(bias, Tensor) else None

    def forward(self, input: Tensor) -> Tensor:
        return self.gemm.output(input, self.index).narrow(-1, self.start, self.out_features).contiguous()

    def extra_repr(self) -> str:
        return f"{self.gemm.name}[{self.start}:{self.start + self.out_features}]"

    @staticmethod
    def marker() -> Tensor:
        return json_tensor(fused=True)


is_marker = Slice.is_marker
