"""What steps take as they run, and from that, how many drafts are worth verifying.

Time is priced in tokens, at the rate at which tokens have lately been made. A draft is verified if its chance of
being accepted is more than the price of its row. That rule gives the highest rate in the long run.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thinbit.kernels.attention.paging import MAX_DECODED

MAX_DEPTH = MAX_DECODED - 1
SAMPLES, FEWEST_SAMPLES = 5, 3
"""A time is the median of the latest few. The first may include compiling, or capturing a graph."""
PLAIN_STEPS, DRAFTED_STEPS = 128, 2048
"""After this many steps, the time of a step without drafts is measured again, and that of one with them."""
ROW_COST = 0.02
"""Of a plain step, the least that a row beyond those measured is taken to cost."""
MARGIN = 0.1
"""Tokens for each sequence that drafts must gain, since they cost the host time too."""
MEMORY = 32
"""About how many steps the rate is taken over."""


class Recent:
    def __init__(self) -> None:
        self._samples: collections.deque[float] = collections.deque(maxlen=SAMPLES)
        self.value: float | None = None

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        if len(self._samples) >= FEWEST_SAMPLES:
            self.value = statistics.median_low(self._samples)


def bucket(count: int, exact: int) -> int:
    """Counts above `exact` share their measurements with their neighbours."""
    return count if count <= exact else round(2 ** (round(2 * math.log2(count)) / 2))


@dataclass(frozen=True)
class Prices:
    """In tokens. The defaults make drafts free."""

    rows: Sequence[int] = (0,)
    of_rows: Sequence[float] = (0.0,)
    """Of that many drafts in a step. Counts between those are interpolated."""
    of_further_row: float = 0.0
    most_rows: float = math.inf
    """Steps grow gradually beyond those that were measured."""
    of_second: float = 0.0
    margin: float = -math.inf
    depth: int = MAX_DEPTH
    skipped: Collection[int] = ()
    """Counts of drafts that a step never has."""

    def best(self, chances: Sequence[float]) -> tuple[int, float]:
        """How many of the likeliest drafts to verify, and what that gains. `chances` are in any order."""
        rows, prices = self.rows, self.of_rows
        best, most, total, known = 0, 0.0, 0.0, 0
        for count, chance in enumerate(sorted(chances, reverse=True), 1):
            if count > self.most_rows:
                break
            if known + 1 < len(rows) and count > rows[known + 1]:
                known += 1
            slope = self.of_further_row
            if known + 1 < len(rows):
                slope = (prices[known + 1] - prices[known]) / (rows[known + 1] - rows[known])
            total += chance
            if (gain := total - prices[known] - slope * (count - rows[known])) >= most and count not in self.skipped:
                best, most = count, gain
        return (best, most) if most > self.margin else (0, 0.0)

    def depths(self, chances: Sequence[Sequence[float]]) -> list[int]:
        """For each sequence. Its chances never rise."""
        if len(chances) == 1:
            return [self.best(chances[0])[0]]
        flat = [(-chance, index) for index, own in enumerate(chances) for chance in own]
        count, _ = self.best([-chance for chance, _ in flat])
        depths = collections.Counter(index for _, index in sorted(flat)[:count])
        return [depths[index] for index in range(len(chances))]


class StepCosts:
    """Of the steps for one size of batch. Those with drafts are kept as multiples of a plain step."""

    def __init__(self, skipped: Collection[int] = ()) -> None:
        self._skipped, self._plain = skipped, Recent()
        self._drafted: dict[int, tuple[Recent, int]] = {}
        """By the count of drafts, with the step in which it was last measured."""
        self._steps = self._plain_step = 0
        self._tokens = self._time = 1.0
        """Running means for a step: each sequence's tokens, and the time in plain steps."""
        self._interrupted = False

    def record(self, drafts: int, tokens: float, seconds: float, drafting_seconds: float | None) -> None:
        """`seconds` include `drafting_seconds`, which are None if the step did not wait for the drafter."""
        self._steps += 1
        interrupted, self._interrupted = self._interrupted, drafting_seconds is not None
        if not (drafts or interrupted or self._interrupted):  # only then does the device never wait for the host
            self._plain.add(seconds)
            self._plain_step = self._steps
        if not (plain := self._plain.value):
            return
        if drafts:
            rows = bucket(drafts, MAX_DECODED)
            recent = self._drafted[rows][0] if rows in self._drafted else Recent()
            recent.add((seconds - (drafting_seconds or 0.0)) / plain)
            self._drafted[rows] = recent, self._steps
        self._tokens += (tokens - self._tokens) / MEMORY
        self._time += (min(seconds / plain, 1 + drafts / 2 + tokens) - self._time) / MEMORY

    def prices(self, batch: int) -> Prices | None:
        """None while a plain step is to be measured."""
        if not (plain := self._plain.value) or self._steps - self._plain_step > PLAIN_STEPS:
            return None
        self._drafted = {rows: each for rows, each in self._drafted.items() if self._steps - each[1] < DRAFTED_STEPS}
        known = sorted((rows, recent.value) for rows, (recent, _) in self._drafted.items() if recent.value is not None)
        # More rows never cost less, so a time that noise has raised gives way to that of a larger step.
        ratios = [*itertools.accumulate((ratio for _, ratio in reversed(known)), min)][::-1]
        rows, slope = [0, *(rows for rows, _ in known)], min(ROW_COST, 0.5 / batch)
        if len(known) > 1:  # the first draft also pays for leaving the GEMV, and for any wait
            slope = max(slope, (ratios[-1] - ratios[0]) / (rows[-1] - rows[1]))
        of_step = batch * max(1.0, self._tokens / self._time)
        return Prices(
            rows=rows,
            of_rows=[0.0, *(of_step * max(ratio - 1, 0.0) for ratio in ratios)],
            of_further_row=of_step * slope,
            most_rows=2 * rows[-1] + max(3, batch),
            of_second=of_step / plain,
            margin=MARGIN * batch,
            skipped=self._skipped,
        )
