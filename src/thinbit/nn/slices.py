"""What stands in for a layer after `fuse`: its columns of a product that it shares with its siblings."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.nn.record import VERSION

MARKER = json.dumps({"thinbit": VERSION, "fused": True}, separators=(",", ":")).encode()


class SharedProduct:
    """The first sibling to be called computes everyone's columns. The others take theirs if their input is the same."""

    def __init__(self, layer: nn.Module, name: str, count: int) -> None:
        self.layer, self.name, self.count = layer, name, count
        self.pending: tuple[Tensor, int, Tensor, tuple[int, ...]] | None = None

    def output(self, x: Tensor, index: int) -> Tensor:
        # An input that was changed in place is the same object with other values.
        version = 0 if torch.compiler.is_compiling() or x.is_inference() else x._version
        pending = self.pending
        if pending is None or pending[0] is not x or pending[1] != version or index in pending[3]:
            pending = (x, version, self.layer(x), ())
        served = (*pending[3], index)
        self.pending = None if len(served) == self.count else (x, version, pending[2], served)
        return pending[2]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pending": None}


class Slice(nn.Module):
    def __init__(self, product: SharedProduct, index: int, start: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.product, self.index, self.start = product, index, start
        self.out_features, self.in_features = shape

    @property
    def weight(self) -> Tensor:
        weight = self.product.layer.weight
        assert isinstance(weight, Tensor)
        return weight[self.start : self.start + self.out_features]

    @property
    def bias(self) -> Tensor | None:
        bias = self.product.layer.bias
        return bias[self.start : self.start + self.out_features] if isinstance(bias, Tensor) else None

    def forward(self, input: Tensor) -> Tensor:
        return self.product.output(input, self.index).narrow(-1, self.start, self.out_features).contiguous()

    def extra_repr(self) -> str:
        return f"{self.product.name}[{self.start}:{self.start + self.out_features}]"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As with a quantized layer's record, a loader that expects the float weight here fails on its shape."""
        destination[prefix + "weight"] = torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if is_marker(state_dict.get(prefix + "weight")):
            state_dict = {key: value for key, value in state_dict.items() if key != prefix + "weight"}
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def is_marker(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.dtype != torch.uint8 or tensor.shape != (len(MARKER),):
        return False
    return bytes(tensor.tolist()) == MARKER
