"""What the kernels need of an RMSNorm."""

from typing import Protocol

from torch import Tensor


class Norm(Protocol):
    """x / rms(x) * (offset + weight)."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def offset(self) -> float: ...
