"""What a sweep has found, and what follows from it: the winner, each row's rates, and the price of a run."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from thinbit.train.sweep.prepare import code
from thinbit.train.sweep.records import Trial, fastest
from thinbit.train.sweep.settings import Settings

NOISE_FLOOR = 0.01
"""Two processes that run the same code differ by more than the steps inside one of them do."""
TOKENS_TO_PRICE = 10**9
SURVEY = ("key", "model", "peak", "available_bytes", "arithmetic")
FORMULA = (
    "MFU = FLOPs per token x tok/s per device / peak. FLOPs per token are 3 times the forward pass's: "
    "6 x multiplied weights, plus 12 x layers x heads x head size x context for attention."
)


@dataclass(kw_only=True)
class Results:
    settings: Settings
    survey: dict[str, Any]
    """What `survey.survey` found."""
    trials: list[Trial] = field(default_factory=list)
    retries: list[Trial] = field(default_factory=list)
    """The winner under max-autotune and, if that looked faster, the winner once more."""
    products: dict[str, Any] = field(default_factory=dict)
    resumed: int = 0
    seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """What this run spent on each of "start", "trials", "max_autotune" and "products" that it has reached."""
    notes: list[str] = field(default_factory=list)

    def add(self, trial: Trial) -> None:
        order = self.settings.precisions.index
        self.trials = sorted([*self.trials, trial], key=lambda t: (t.context, order(t.precision), t.point))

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
        tflops = rate * flops
        without = rate * self.arithmetic(trial.context)["weight_flops"] / peak
        return replace(trial, tflops=tflops, mfu=tflops / peak, mfu_without_attention=without)

    @property
    def winners_retries(self) -> list[Trial]:
        """Stored ones may belong to the winner of another grid."""
        winner = fastest(self.trials)
        theirs = winner and self.retries and self.retries[0].point == winner.point._replace(max_autotune=True)
        return self.retries if theirs and self.settings.max_autotune else []

    @property
    def best(self) -> Trial | None:
        winner, retries = fastest(self.trials), self.winners_retries
        return retries[0] if winner and len(retries) == 2 and beats(retries[0], [winner, retries[1]]) else winner

    @property
    def code(self) -> str | None:
        best, settings = self.best, self.settings
        return code(best, self.survey["model"], settings.device_type, settings.world_size) if best else None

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
            stage_seconds=content.get("stage_seconds", {}),
            **{key: content[key] for key in ("products", "resumed", "seconds", "notes")},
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
