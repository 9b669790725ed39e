"""Which layers matter: each one's share of the error of one scheme."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

BLOCK = re.compile(r"(?<![^.])\d+(?![^.])")
"""The first index in a layer's dotted name."""


@dataclass(frozen=True)
class Overview:
    scheme: str
    shares: list[tuple[str, float]]
    """The largest first."""
    half: int
    """How many layers make half of the error."""
    grid: dict[str, dict[int, float]]
    """{a name without its block's index: {that index: the share}}"""

    @property
    def blocks(self) -> list[int]:
        return sorted({block for row in self.grid.values() for block in row})

    @property
    def darkest(self) -> float:
        return max(share for row in self.grid.values() for share in row.values()) or 1.0


def overview(errors: Mapping[str, Mapping[str, float]], power: int) -> Overview | None:
    """For the least accurate scheme that most layers have an estimate for. Errors add up in this `power`."""
    by_scheme: dict[str, dict[str, float]] = defaultdict(dict)
    for layer, row in errors.items():
        for scheme, error in row.items():
            by_scheme[scheme].update({layer: error**power} if math.isfinite(error) else {})
    most = max(map(len, by_scheme.values()), default=0)
    totals = {scheme: sum(own.values()) for scheme, own in by_scheme.items() if len(own) >= 0.9 * most}
    if not any(totals.values()):
        return None
    scheme = max(totals, key=totals.__getitem__)
    shares = [(layer, error / totals[scheme]) for layer, error in by_scheme[scheme].items()]
    grid: dict[str, dict[int, float]] = defaultdict(dict)
    for layer, share in shares:
        if index := BLOCK.search(layer):
            grid[BLOCK.sub("*", layer, count=1)][int(index[0])] = share
    shares.sort(key=lambda pair: -pair[1])
    half = 1 + sum(total < 0.5 for total in itertools.accumulate(share for _, share in shares))
    return Overview(scheme, shares, half, {name: row for name, row in grid.items() if len(row) > 1})
