"""How a gated FFN combines its two projections. activation.cuh computes the same."""

from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, silu

Name = Literal["swiglu", "geglu", "clamped_swiglu"]


class Activation(NamedTuple):
    """`geglu` has GELU's tanh form. `alpha` and `limit` are for `clamped_swiglu`, which is gpt-oss's."""

    name: Name = "swiglu"
    alpha: float = 0.0
    limit: float = 0.0
    interleaved: bool = False
    """Gate and up alternate along a row. Otherwise they are its halves."""

    def split(self, gate_up: Tensor) -> tuple[Tensor, ...]:
        return (gate_up[:, ::2], gate_up[:, 1::2]) if self.interleaved else gate_up.chunk(2, 1)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.name == "clamped_swiglu":
            gate = gate.clamp(max=self.limit)
            return gate * (gate * self.alpha).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
        return (silu(gate) if self.name == "swiglu" else gelu(gate, approximate="tanh")) * up

    def constants(self) -> dict[str, bool | float]:
        kinds = {"GEGLU": self.name == "geglu", "CLAMPED": self.name == "clamped_swiglu"}
        return {**kinds, "ALPHA": float(self.alpha), "LIMIT": float(self.limit), "INTERLEAVED": self.interleaved}
