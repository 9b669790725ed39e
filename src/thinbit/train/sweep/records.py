"""A point of the sweep, and the row that trying it gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    """When ranks disagree, the first of these is the cause and the others follow from it."""

    OUT_OF_MEMORY = "out of memory"
    CRASHED = "crashed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    NOT_RUN = "not run"
    SKIPPED = "skipped"
    OK = "ok"


class Point(NamedTuple):
    precision: str
    context: int
    micro_batch: int
    checkpointing: bool = False
    max_autotune: bool = False

    @property
    def tokens(self) -> int:
        """Of one step on one device."""
        return self.context * self.micro_batch

    def __str__(self) -> str:
        extras = ", checkpointing" * self.checkpointing + ", max-autotune" * self.max_autotune
        return f"{self.precision}, context {self.context}, micro-batch {self.micro_batch}{extras}"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One row. Figures that were not measured are None."""

    precision: str
    context: int
    micro_batch: int
    checkpointing: bool = False
    max_autotune: bool = False
    status: str
    reason: str | None = None
    tokens_per_second: float | None = None
    """Over all devices."""
    step_seconds: float | None = None
    """The median of `steps`."""
    tflops: float | None = None
    """On each device, with attention. What checkpointing computes twice counts once."""
    mfu: float | None = None
    mfu_without_attention: float | None = None
    peak_bytes: int | None = None
    warmup_seconds: float | None = None
    steps: tuple[float, ...] = ()
    fixed_bytes: int | None = None
    """The part of the peak that does not grow with the batch: weights, gradients and the optimizer's state."""
    available_bytes: int | None = None
    converted_layers: int | None = None
    """How many layers the recipe took. None for bf16."""
    compiled: bool = False
    fused: bool = False
    emulated: bool = False
    notes: tuple[str, ...] = ()
    detail: str | None = None
    """The end of the traceback or of the child's output."""

    @property
    def point(self) -> Point:
        return Point(self.precision, self.context, self.micro_batch, self.checkpointing, self.max_autotune)

    @property
    def ok(self) -> bool:
        return self.status == Status.OK

    @property
    def speed(self) -> float:
        return self.tokens_per_second or 0.0


def fastest(trials: Iterable[Trial]) -> Trial | None:
    """A recipe that converted no layer multiplies in bf16, so it wins only if nothing else ran."""
    return max((t for t in trials if t.ok), key=lambda t: (t.converted_layers != 0, t.speed), default=None)
