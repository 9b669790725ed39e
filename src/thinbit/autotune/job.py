"""What the autotuner's stages are asked to do, and the size cap."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from torch import nn

from thinbit.autotune.capture import FusedStep, Usage
from thinbit.autotune.options import Option
from thinbit.autotune.search import Assignment, Space
from thinbit.autotune.subject import Subject
from thinbit.formats.schemes import Scheme
from thinbit.measure.batches import Batch
from thinbit.nn.sites import Site, model_bytes
from thinbit.quantization.effort import Effort
from thinbit.quantization.scaling_sites import Changeable


class Size:
    """The float model's size, and any cap on it."""

    def __init__(
        self, model: nn.Module, tunable: Sequence[Site], max_bytes: int | None = None, bits: float | None = None
    ) -> None:
        self.float_bytes = model_bytes(model)
        self.tunable_weights = sum(site.size for site in tunable)
        self.tunable_bytes = sum(site.nbytes for site in tunable)
        by_bytes = math.inf if max_bytes is None else max_bytes - self.float_bytes
        by_bits = math.inf if bits is None else bits * self.tunable_weights / 8 - self.tunable_bytes
        self.spare_bytes = min(by_bytes, by_bits)
        """The cap less the float model's size."""
        self.bits = bits if by_bits < by_bytes else None
        """Given if that is the tighter cap."""
        self.as_stored = bits is not None and max_bytes is None
        """Sizes are a checkpoint's. No layout is smaller, so a plan that is counted in memory meets both caps."""

    @property
    def must_shrink(self) -> bool:
        return self.spare_bytes < 0

    def bytes_of(self, assignment: Assignment) -> int:
        return self.float_bytes - Space.saved_bytes(assignment)

    def bits_of(self, assignment: Assignment) -> float | None:
        """The mean size of a weight that may be quantized, as the cap counts it. The model must still be float."""
        if not self.tunable_weights:
            return None
        return 8 * (self.tunable_bytes - Space.saved_bytes(assignment)) / self.tunable_weights


@dataclass(frozen=True, kw_only=True)
class Job:
    subject: Subject
    sites: Sequence[Site]
    """All of the model's. Those without a `reason` may be quantized."""
    siblings: Sequence[Sequence[Site]]
    """Groups that must share a scheme."""
    experts_alike: bool = False
    """All layers of experts must share one too."""
    schemes: Sequence[Scheme]
    size: Size
    workload: Callable[[], object]
    """What should be fast."""
    own_workload: bool = False
    """The workload's row counts, and so its kernels, may differ from those of the batches."""
    fused_step: FusedStep | None = None
    optimized: bool = False
    """The model runs as `thinbit.optimize` has it."""
    fit: Sequence[Batch]
    held_out: Sequence[Batch]
    reached: Container[Site]
    """The sites that `fit` calls. The sensitivity of any other cannot be estimated."""
    revise: Callable[[Site, Usage, Option], Option | None] = lambda site, usage, option: option
    """Corrects an option once it is timed, or rules it out."""
    file_bytes: Callable[[Site, Scheme], int | None] | None = None
    """For a plan that another program will run: a layer's size in its file, which takes the place of every time."""
    calibration: Sequence[Batch] | None = None
    foldable: Changeable = field(default_factory=dict)
    """The modules that calibration may fold scales into."""
    effort: Effort = Effort.normal
    keeps_calibration: bool = False
    """In the cache, for a later run."""

    @property
    def verifying(self) -> Sequence[Batch]:
        return self.held_out or self.fit
