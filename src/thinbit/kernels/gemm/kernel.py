"""What a kernel is, and the layouts that it can ask its weight to be in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from thinbit.formats.encoded import Encoded, part_types
from thinbit.formats.schemes import Scheme, Spec
from thinbit.kernels.elementwise.decoder import AddNorm
from thinbit.kernels.jit.source import Source

Shape = tuple[int, int]
"""(out_features, in_features)"""
FLOAT16_MAX = torch.finfo(torch.float16).max
FP8 = ("fp8", "fp8_e5m2")
FRAGMENT_ROWS = 32
"""The most rows that a `FragmentEpilogue` takes."""


@dataclass(frozen=True)
class Problem:
    """Everything about a layer that decides which kernels can run it. The row count may be anything."""

    scheme: Scheme
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    experts: int = 0
    """Above 0, there are this many such weights, and each row of x names its own."""


class Layout(Protocol):
    """An invertible arrangement of a weight in memory: one tensor for each canonical part, in the same order.

    None may be empty: accelerate takes all empty tensors for one tied weight.
    """

    @property
    def name(self) -> str: ...

    def pack(self, weight: Encoded) -> list[Tensor]: ...

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        """The canonical weight, or only some of its rows."""


@dataclass(frozen=True)
class Canonical:
    """The layout of `formats`, and of files."""

    name: str = "canonical"

    def pack(self, weight: Encoded) -> list[Tensor]:
        return [weight.parts[name] for name in part_types(weight.spec, weight.shape)]

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        weight = Encoded(spec, shape, dict(zip(part_types(spec, shape), parts, strict=True)))
        return weight if rows is None else weight.take(rows)


CANONICAL = Canonical()

Run = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]
"""(x, parts, bias) -> y. x is a contiguous matrix with at least one row; bias and y have its dtype."""
GroupedRun = Callable[[Tensor, Sequence[Tensor], Tensor], Tensor]
"""(x, stacked parts, expert ids) -> y, with a row for each id. With k ids to a row of x, it is used k times."""


@dataclass(frozen=True)
class Epilogue:
    """What a GEMM does with its result. The fields after the name are all that the mainloop knows about it."""

    name: str
    """Of its file in sm90/epilogues/."""
    by_fragment: bool = False
    """It is a `FragmentEpilogue`, for the few rows of a decoding step. Otherwise it is a `TileEpilogue`."""
    divides_by_rms: bool = False
    """Each row's accumulators are divided by the rms that `Operand.squares` gives."""
    paired: bool = False
    """Two weights, or the halves of one, give two terms for each value of y."""
    batched: bool = False
    """x and y are [batch, rows, columns], and no tile spans two entries of the batch."""
    adjacent_outputs: bool = False
    """A thread's two outputs are neighbours, as 8-bit stores need. Only for dense 8-bit GEMMs with row scales."""
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)


class Extent(NamedTuple):
    """Where a weight's codes lie, without keeping them alive. A GEMM reads all rows at once, each from its start."""

    address: int
    rows: int
    """In the tiled layout, these are rows of tiles."""
    row_bytes: int


class Operand(NamedTuple):
    """A GEMM's x: floats, or 8-bit codes with their `scales`."""

    values: Tensor
    scales: Tensor | None = None
    squares: Tensor | None = None
    """Sums of squares, from which the GEMM finishes an RMS norm. None if x is already normed."""
    epsilon: float = 0.0
    prologue: AddNorm | None = None
    """For a `Fusion` with a prologue. Its result is x, and `values` gives only the shape."""
    next_weights: Sequence[Extent] = ()
    """A hint: those of the GEMM after this one, which a kernel may prefetch into L2."""


class Weight(NamedTuple):
    """A layer's tensors, in its layout. A float weight is its only part."""

    outputs: int
    parts: Sequence[Tensor]
    bias: Tensor | None


JOINED_MULTIPLE = 64


class Fusion(NamedTuple):
    """One launch that does more than `Run` does."""

    epilogue: Epilogue
    rows: int
    """Of each entry of the batch."""
    weights: int = 1
    """Layers that share x. The problem's outputs count them all, each padded to a JOINED_MULTIPLE."""
    batch: int = 1
    prologue: bool = False
    """The kernel computes its own x, by the residual add and the norms that follow a sandwiched GEMM."""


class FusedRun(Protocol):
    def __call__(self, x: Operand, weights: Sequence[Weight], y: Tensor, /, **epilogue: Any) -> None:
        """Writes or updates y. `epilogue` has the arguments that the epilogue's struct declares."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    serves: Callable[[Scheme], bool]
    """Whether the kernel is meant for a scheme at all."""
    bind: Callable[[Problem], Run]
    """For one weight, even where the kernel is grouped."""
    refusal: Callable[[Problem], str | None] = lambda _: None
    """Why it cannot run a problem whose scheme it serves."""
    suits: Callable[[Problem], bool] = lambda _: True
    """Whether it is meant for the problem's card. Where it is not, nothing mentions it."""
    device: str | None = None
    """None runs anywhere."""
    layout: Layout = CANONICAL
    default_rows: int | None = None
    """Unless measurement says otherwise, it is used up to this many rows. None is no limit, and 0 is never."""
    default_rows_of: Callable[[Scheme], int | None] | None = None
    """Sets `default_rows`, where that depends on the scheme."""
    default_above: int = 0
    """It is a default only above this many rows, and there it goes before the others."""
    default_above_of: Callable[[Problem], int] | None = None
    """Sets `default_above`, where that depends on the card."""
    timed_rows: int | None = None
    """Past this many rows it is not worth timing, though it still works."""
    beaten_by: tuple[str, ...] = ()
    """Kernels that are faster at every count of rows. It is timed only for layers that none of them runs."""
    source: Callable[[Problem, int, Epilogue | None], Source | None] | None = None
    """What it would compile at a count of rows, so that autoquant can compile many side by side."""
    bind_grouped: Callable[[Problem], GroupedRun] | None = None
    """For a grouped GEMM, which runs all experts in one launch."""
    bind_fused: Callable[[Problem, Fusion], FusedRun | None] | None = None
    """For a kernel that takes epilogues. It gives None where this one does not suit the problem."""
    rounding: str | None = None
    """What it rounds beyond what the scheme says. Autoquant charges this to the error budget."""
    float_activations: bool = False
    """It runs the scheme as weight-only, for a card that cannot quantize its activations."""

    @property
    def grouped(self) -> bool:
        return self.bind_grouped is not None


def narrow(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a result. float16 saturates, since rounding can carry a value that float would hold past its range."""
    if y.dtype == dtype:
        return y
    return (y.float().clamp(-FLOAT16_MAX, FLOAT16_MAX) if dtype == torch.float16 else y).to(dtype)
