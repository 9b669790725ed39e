"""The model being tuned, with what every step needs: its inputs, its metric, its encoded weights and the clock."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Spec
from thinbit.measure.divergence import Estimate, Metric, float_tensors
from thinbit.nn.convert import trial
from thinbit.nn.layers import Stored
from thinbit.nn.quantize import Choice
from thinbit.nn.sites import Site
from thinbit.tune.batches import Batch, same_random_numbers

KEEP_BYTES = 1 << 29
"""The most to keep of encoded weights, and again of float outputs. The rest is computed again when needed."""


class Clock:
    def __init__(self, limit: float | None) -> None:
        self.start, self.limit = time.monotonic(), math.inf if limit is None else limit

    def left(self, share: float = 1.0) -> float:
        """Seconds until this share of the time limit is used up."""
        return self.start + self.limit * share - time.monotonic()


class Subject:
    def __init__(self, model: nn.Module, device: torch.device, metric: Metric, clock: Clock) -> None:
        self.model, self.device, self.metric, self.clock = model, device, metric, clock
        self._encoded: dict[tuple[Site, Spec], Encoded] = {}
        self._references: dict[Batch, Any] = {}
        self._encoded_bytes = self._reference_bytes = 0

    def run(self, batch: Batch) -> Any:
        with same_random_numbers(self.device), _layer_by_layer():
            return batch.run(self.model)

    def store(self, site: Site, choice: Choice) -> Stored:
        (scheme, route), weight = choice, site.weight
        encoded = self._encoded.get((site, scheme.weights)) or encode_weight(weight, scheme.weights)
        if (site, scheme.weights) not in self._encoded and self._encoded_bytes + encoded.nbytes <= KEEP_BYTES:
            self._encoded[site, scheme.weights] = encoded
            self._encoded_bytes += encoded.nbytes
        return Stored.of(encoded, scheme, weight.dtype, route)

    def store_all(self, choices: Mapping[Site, Choice]) -> dict[Site, Stored]:
        return {site: self.store(site, choice) for site, choice in choices.items()}

    def error(self, choices: Mapping[Site, Choice], batches: Sequence[Batch]) -> Estimate:
        """The error at the model's output with these layers quantized."""
        weights, samples = self.store_all(choices), []
        for batch in batches:
            reference = self.reference(batch)
            with trial(weights):
                output = self.metric.select(self.run(batch))
            samples.append(self.metric.samples(reference, output, batch.mask))
        return self.metric.estimate(samples)

    def forget_encoded(self) -> None:
        self._encoded.clear()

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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code does not call hooks that were added after it first ran. Dynamo takes seconds to import."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


@contextmanager
def _layer_by_layer() -> Iterator[None]:
    """nn.TransformerEncoder's fused path zeroes padded positions. With it, float would differ from any plan there."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
