"""A sweep's points and rows, and what follows from them: the winner, each row's rates, and the price of a run."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from thinbit.train.sweep.settings import Settings

NOISE_FLOOR = 0.01
"""Two processes that run the same code differ by more than the steps inside one of them do."""
TOKENS_TO_PRICE = 10**9
SURVEY = ("key", "model", "peak", "available_bytes", "arithmetic")
FORMULA = (
    "MFU = FLOPs per token x tok/s per device / peak. FLOPs per token are 3 times the forward pass's: "
    "6 x multiplied weights, plus 12 x layers x heads x head size x context for attention."
)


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
    lora: bool = False
    bf16_state: bool = False

    @property
    def setup(self) -> str:
        """Points of one setup differ only in sizes, checkpointing and how they are compiled."""
        return self.precision + ", LoRA" * self.lora + ", bf16 state" * self.bf16_state

    @property
    def tokens(self) -> int:
        """Of one step on one device."""
        return self.context * self.micro_batch

    def __str__(self) -> str:
        extras = ", checkpointing" * self.checkpointing + ", max-autotune" * self.max_autotune
        return f"{self.setup}, context {self.context}, micro-batch {self.micro_batch}{extras}"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One row. Figures that were not measured are None."""

    precision: str
    context: int
    micro_batch: int
    checkpointing: bool = False
    max_autotune: bool = False
    lora: bool = False
    bf16_state: bool = False
    """Whether the optimizer's moments are in bfloat16."""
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
    """None for a killed trial, which may not have lacked memory."""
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
        return Point(*(getattr(self, name) for name in Point._fields))

    @property
    def setup(self) -> str:
        return self.point.setup

    @property
    def ok(self) -> bool:
        return self.status == Status.OK

    @property
    def speed(self) -> float:
        return self.tokens_per_second or 0.0


def fastest(trials: Iterable[Trial]) -> Trial | None:
    """A recipe that converted no layer computes in bf16, so it wins only if nothing else ran."""
    return max((t for t in trials if t.ok), key=lambda t: (t.converted_layers != 0, t.speed), default=None)


@dataclass(kw_only=True)
class Results:
    settings: Settings
    survey: dict[str, Any]
    """The entries named in `SURVEY`, from the sweep's first task."""
    trials: list[Trial] = field(default_factory=list)
    retries: list[Trial] = field(default_factory=list)
    """The winner under max-autotune and, if that looked faster, the winner once more."""
    products: dict[str, Any] = field(default_factory=dict)
    """The timings of the GEMMs."""
    resumed: int = 0
    seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """What this run spent on each of "start", "trials", "max_autotune" and "products" that it has reached."""
    notes: list[str] = field(default_factory=list)
    code: str | None = None
    """The lines that apply `best`, as of the last save."""

    def add(self, trial: Trial) -> None:
        order = self.settings.precisions.index
        self.trials = sorted(
            [*self.trials, trial], key=lambda t: (t.context, t.lora, t.bf16_state, order(t.precision), t.point)
        )

    def arithmetic(self, context: int) -> Any:
        return self.survey.get("arithmetic", {}).get(str(context))

    def flops(self, context: int) -> float | None:
        """Per token. None if they were not counted, and 0 if the counter knows none of the operations."""
        counts = self.arithmetic(context)
        return None if counts is None else float(counts["weight_flops"] + counts["attention_flops"])

    def rated(self, trial: Trial) -> Trial:
        flops, peak = self.flops(trial.context), self.survey["peak"]["tflops"]
        if flops is None or not trial.ok:
            return trial
        if flops == 0:
            return replace(trial, tflops=None, mfu=None, mfu_without_attention=None)
        rate = trial.speed / self.settings.world_size / 1e12
        of_weights = self.arithmetic(trial.context)["weight_flops"]
        saved = of_weights / 3 if trial.lora else 0  # a frozen weight gets no gradient
        tflops, without = rate * (flops - saved), rate * (of_weights - saved) / peak
        return replace(trial, tflops=tflops, mfu=tflops / peak, mfu_without_attention=without)

    @property
    def winners_retries(self) -> list[Trial]:
        """Stored ones may belong to the winner of another grid."""
        winner = fastest(self.trials)
        if not (winner and self.retries and self.settings.max_autotune):
            return []
        return self.retries if self.retries[0].point == winner.point._replace(max_autotune=True) else []

    @property
    def best(self) -> Trial | None:
        winner, retries = fastest(self.trials), self.winners_retries
        return retries[0] if winner and len(retries) == 2 and beats(retries[0], [winner, retries[1]]) else winner

    def costs(self) -> list[dict[str, Any]]:
        best, settings = self.best, self.settings
        counts = settings.tokens or ((TOKENS_TO_PRICE,) if settings.price else ())
        return [cost(tokens, best.speed, settings.price, settings.world_size) for tokens in counts] if best else []

    def to_dict(self) -> dict[str, Any]:
        best = self.best
        return {
            "best": best and asdict(best),
            "code": self.code,
            "costs": self.costs(),
            "formula": FORMULA,
            "seconds": self.seconds,
            "stage_seconds": self.stage_seconds,
            "resumed": self.resumed,
            "notes": self.notes,
            "settings": asdict(self.settings),
            **self.survey,
            "trials": [asdict(trial) for trial in self.trials],
            "retries": [asdict(trial) for trial in self.retries],
            "products": self.products,
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return cls(
            settings=Settings(**with_tuples(content["settings"])),
            survey={key: content[key] for key in SURVEY if key in content},
            trials=[Trial(**with_tuples(trial)) for trial in content["trials"]],
            retries=[Trial(**with_tuples(trial)) for trial in content["retries"]],
            **{key: content[key] for key in ("code", "products", "resumed", "seconds", "stage_seconds", "notes")},
        )


def with_tuples(content: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in content.items()}


def cost(tokens: int, tokens_per_second: float, price: float | None, devices: int) -> dict[str, Any]:
    """`price` is of one device for one hour."""
    hours = tokens / tokens_per_second / 3600
    return {"tokens": tokens, "hours": hours, "dollars": price and hours * price * devices}


def noise(challenger: Trial, runs: Sequence[Trial]) -> float:
    """As a share of the speed: two standard errors of the difference, or the gap between two runs of the same."""
    errors = [statistics.stdev(t.steps) / statistics.mean(t.steps) / len(t.steps) ** 0.5 for t in (challenger, *runs)]
    speeds = [run.speed for run in runs]
    return max(NOISE_FLOOR, 2 * math.hypot(errors[0], max(errors[1:])), max(speeds) / min(speeds) - 1)


def beats(challenger: Trial, runs: Sequence[Trial]) -> bool:
    if not all(trial.ok for trial in (challenger, *runs)):
        return False
    return challenger.speed > max(run.speed for run in runs) * (1 + noise(challenger, runs))
