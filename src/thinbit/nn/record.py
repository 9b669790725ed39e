"""How a quantized layer describes itself in a `state_dict`: a few bytes of JSON under the name `weight`.

Taking the float weight's name makes a loader that does not know thinbit fail on the shape, where it would
otherwise start from random weights. It also makes any saved `state_dict` enough to rebuild the layers.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thinbit.compat.modules import CustomState
from thinbit.errors import ThinbitError, check_version, explained
from thinbit.formats.encoded import Encoded
from thinbit.formats.schemes import Scheme, parse
from thinbit.formats.stacked import weight_of, weight_types
from thinbit.kernels.gemm.registry import Route, parse_route

VERSION = 1
MAGIC = b'{"thinbit":'
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


@dataclass(frozen=True)
class Record:
    scheme: Scheme
    shape: tuple[int, ...]
    dtype: torch.dtype
    route: Route

    def to_tensor(self) -> Tensor:
        return json_tensor(scheme=str(self.scheme), shape=self.shape, dtype=dtype_name(self.dtype), kernels=self.route)

    def read_weight(self, tensors: Mapping[str, Tensor], prefix: str) -> Encoded:
        """The parts stored under `prefix`, checked."""
        parts = {}
        for name, (shape, dtype) in weight_types(self.scheme.weights, self.shape).items():
            part = tensors.get(prefix + name)
            if part is None:
                raise ThinbitError(f"{prefix}{name}: this tensor is missing. Save the model again.")
            if part.shape != shape or (part.dtype != dtype if dtype else not part.is_floating_point()):
                raise ThinbitError(
                    f"{prefix}{name}: is {part.dtype} {tuple(part.shape)}, but {self.scheme} stores "
                    f"{dtype or 'floats'} {shape}. Save the model again."
                )
            parts[name] = part
        return weight_of(self.scheme.weights, self.shape, parts)


class Marked(CustomState):
    """A module whose weight is stored by another. In its place, the `state_dict` has a marker."""

    MARKED: str
    """The weight's name."""

    @staticmethod
    def marker() -> Tensor:
        raise NotImplementedError

    @classmethod
    def is_marker(cls, tensor: Tensor | None) -> bool:
        """Whatever its shape: `save_pretrained` splits the experts' marker as if it were their weights."""
        if tensor is None or tensor.dtype != torch.uint8 or tensor.numel() != cls.marker().numel():
            return False
        return tensor.flatten().tolist() == cls.marker().flatten().tolist()

    def write_state(self, state: dict[str, Any], prefix: str) -> None:
        state[prefix + self.MARKED] = self.marker()

    def read_state(self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]) -> list[str]:
        key = prefix + self.MARKED
        return [key] if self.is_marker(state.get(key)) else []


def json_tensor(**fields: object) -> Tensor:
    content = json.dumps({"thinbit": VERSION, **fields}, separators=(",", ":"))
    return torch.tensor(list(content.encode()), dtype=torch.uint8, device="cpu")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_record(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 1 and bytes(tensor[: len(MAGIC)].tolist()) == MAGIC


def read_record(tensor: Tensor, name: str) -> Record:
    advice = "Save the model again."
    with explained(f"{name}: its description is damaged", advice, ValueError, KeyError, TypeError, OverflowError):
        content = json.loads(tensor.cpu().numpy().tobytes())
        check_version(name, content["thinbit"], VERSION)
        shape = tuple(map(int, content["shape"]))
        if len(shape) not in (2, 3):
            raise ValueError("a shape has two or three sizes")
        return Record(parse(content["scheme"]), shape, DTYPES[content["dtype"]], parse_route(content["kernels"]))
