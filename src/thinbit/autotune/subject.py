"""The model being tuned, with what every stage needs: its metric, its quantized weights and the clock."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.tensors import tree_map_only
from thinbit.measure.batches import Batch, same_random_numbers
from thinbit.measure.divergence import Custom, Estimate, Metric, float_tensors
from thinbit.measure.modes import layer_by_layer, switched
from thinbit.nn.convert import trial
from thinbit.nn.layers import Stored
from thinbit.nn.quantize import Choice, store
from thinbit.nn.sites import Site
from thinbit.quantization.calibrate import Calibration

KEEP_BYTES = 1 << 29
"""The most to keep of float outputs. The rest is computed again when needed."""
SEARCH_SHARE = 0.55
"""Past this share of the time limit, a weight that was not calibrated gets no scale search."""


class Clock:
    def __init__(self, limit: float | None) -> None:
        self.start, self.limit = time.monotonic(), math.inf if limit is None else limit

    def left(self, share: float = 1.0) -> float:
        """Seconds until this share of the time limit is used up."""
        return self.start + self.limit * share - time.monotonic()


class Subject:
    def __init__(self, model: nn.Module, device: torch.device, metric: Metric, clock: Clock) -> None:
        self.model, self.device, self.metric, self.clock = model, device, metric, clock
        self.calibration = Calibration()
        self._references: dict[Batch, Any] = {}
        self._reference_bytes = 0

    @property
    def compares_whole_output(self) -> bool:
        """If so, a layer that causes no error is free. Otherwise it may feed an output that is not compared."""
        return isinstance(self.metric, Custom)

    def differentiating(self) -> AbstractContextManager[object]:
        """Entered around the backward passes that estimate sensitivity."""
        return nullcontext()

    def using(self, calibration: Calibration | None) -> AbstractContextManager[None]:
        """Takes its weights from another calibration inside the block."""
        return switched(partial(setattr, self, "calibration"), calibration or self.calibration, self.calibration)

    def run(self, batch: Batch) -> Any:
        with same_random_numbers(self.device), layer_by_layer():
            return batch.run(self.model)

    def store(self, site: Site, choice: Choice) -> list[Stored]:
        return store(site, *choice, partial(self.calibration.weight, search=self.clock.left(SEARCH_SHARE) > 0))

    def trial(self, choices: Mapping[Site, Choice]) -> Callable[[], AbstractContextManager[None]]:
        """Each call gives a block inside which the model has these layers quantized, in the very same tensors."""
        weights = {site: self.store(site, choice) for site, choice in choices.items()}
        return partial(trial, weights, list(self.calibration.float_changes(choices)))

    def error(self, choices: Mapping[Site, Choice], batches: Sequence[Batch]) -> Estimate:
        """The error at the model's output with these layers quantized."""
        quantized = self.trial(choices)
        samples = []
        for batch in batches:
            reference = self.reference(batch)
            with quantized():
                output = self.metric.select(self.run(batch))
            samples.append(self.metric.samples(reference, output, batch.mask))
        return self.metric.estimate(samples)

    def reference(self, batch: Batch) -> Any:
        if batch in self._references:
            return self._references[batch]
        # Copied, since a model may return a buffer that its next call overwrites.
        reference = tree_map_only(Tensor, Tensor.clone, self.metric.select(self.run(batch)))
        size = sum(tensor.nbytes for tensor in float_tensors(reference).values())
        if self._reference_bytes + size <= KEEP_BYTES:
            self._references[batch] = reference
            self._reference_bytes += size
        return reference
