"""The one rule for running linear layers that read the same input, such as q/k/v or gate/up, as one GEMM."""

import enum
from collections.abc import Sequence
from typing import Any

from thinbit.formats.schemes import BLOCK
from thinbit.kernels.gemm.kernel import CANONICAL
from thinbit.nn.layers import Quantized
from thinbit.nn.reordered import Reordered


class Join(enum.Enum):
    """How the GEMM gets at the weights."""

    POINTERS = enum.auto()
    """The kernel takes a pointer to each weight and bias, as in the fused decode step."""
    CONCATENATE = enum.auto()
    """The stored tensors are concatenated as they are, as in the diffusion step and the training block."""
    NEW_LAYER = enum.auto()
    """The weights are repacked into one layer, with zeros for a missing bias, as by `thinbit.fuse`."""


class Obstacle(enum.StrEnum):
    SCHEMES = "their schemes differ"
    DTYPES = "their dtypes or devices differ"
    TRAINABILITY = "only some of them are trained"
    BIASES = "only some of them have a bias"
    SCALES = "each has a scale of its own that covers several rows: fuse before quantizing"
    ORDER = "their columns are reordered"
    LAYOUT = "their kernel's layout does not store rows one after another"


def obstacle(layers: Sequence[Any], join: Join) -> Obstacle | None:
    """torch.compile can trace this for float layers. Whether a layer may be bypassed at all is `stock`'s question."""
    if len(layers) == 1:
        return None
    if any(isinstance(layer, Reordered) for layer in layers):
        return Obstacle.ORDER
    headers = [layer.header for layer in layers if isinstance(layer, Quantized)]
    if headers and (len(headers) < len(layers) or _differ([header.scheme for header in headers])):
        return Obstacle.SCHEMES
    weights = [layer.problem if headers else layer.weight for layer in layers]
    if _differ([weight.dtype for weight in weights]) or _differ([weight.device for weight in weights]):
        return Obstacle.DTYPES
    if join is Join.POINTERS:
        return None
    if join is Join.CONCATENATE and _differ([layer.bias is None for layer in layers]):
        return Obstacle.BIASES
    if not headers:
        mixed = join is Join.NEW_LAYER and _differ([weight.requires_grad for weight in weights])
        return Obstacle.TRAINABILITY if mixed else None
    spec = headers[0].scheme.weights
    whole_blocks = spec.cover == "block" and all(header.shape[0] % BLOCK == 0 for header in headers[:-1])
    if spec.shares_scales_across_rows and not whole_blocks:
        return Obstacle.SCALES
    if join is Join.CONCATENATE and any(header.layout != CANONICAL.name for header in headers):
        return Obstacle.LAYOUT
    return None


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values[1:])
