"""How far one model's outputs are from another's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from thinbit.errors import ThinbitError, explained
from thinbit.measure.pooling import Pooling

Samples = dict[str, Tensor]
"""For each output, a [2, samples] tensor: each sample's error, and the weight that errors are divided by."""
Probe = tuple[list[Tensor], list[Tensor], float]
Gradient = tuple[list[Tensor], list[Tensor]]
CHUNK = 1 << 20
"""Logits that are worked on at once."""
BUDGET = 0.02
EMBEDDING = "sentence_embedding"
"""In the output of a SentenceTransformer."""


@dataclass(frozen=True)
class Estimate:
    value: float
    upper: float
    """The value plus two standard errors: what other inputs of the same kind should stay below."""


class Metric(ABC):
    name: str
    power = 1
    """The errors of separate layers add up in this power of the metric."""
    default_budget = BUDGET

    @abstractmethod
    def select(self, output: object) -> Any:
        """The part of a model's output that is compared."""

    @abstractmethod
    def samples(self, reference: Any, output: Any, mask: Tensor | None) -> Samples:
        """Compares two selections. `mask` is the batch's attention mask, and is zero where there is padding."""

    @abstractmethod
    def probe(self, output: object, mask: Tensor | None, generator: torch.Generator) -> Probe:
        """Outputs, a random direction v for each, and the batch's weight.

        For a small change d in the outputs, (v . d) ** 2 / weight is on average the error, raised to `power`.
        """

    @abstractmethod
    def gradient(self, reference: Any, output: object, mask: Tensor | None) -> Gradient:
        """Outputs, and for each the gradient of the error from the selection `reference`, up to a common factor."""

    def estimate(self, batches: Sequence[Samples]) -> Estimate:
        """The mean over all samples, of the output where it is worst. A result that is not finite is inf."""
        worst = Estimate(0.0, 0.0)
        for key in {key for batch in batches for key in batch}:
            errors, weights = torch.cat([batch[key] for batch in batches if key in batch], 1)
            total, count = float(weights.sum()), len(errors)
            if not errors.isfinite().all() or (total == 0 and errors.any()):
                return Estimate(math.inf, math.inf)
            mean = max(float(errors.sum()) / total, 0.0) if total else 0.0
            variance = float((errors - mean * weights).square().sum()) * count / max(count - 1, 1)
            upper = mean + (2 * math.sqrt(variance) / total if total else 0.0)
            worst = Estimate(max(worst.value, mean ** (1 / self.power)), max(worst.upper, upper ** (1 / self.power)))
        return worst


class KL(Metric):
    """Mean KL(float || quantized) in nats per token, or per sample for a classifier."""

    name = "KL"

    def select(self, output: object) -> Tensor:
        logits = logits_of(output)
        logits = next(iter(float_tensors(output).values()), None) if logits is None else logits
        if logits is None or not logits.dim():
            raise ThinbitError("metric 'kl': the model returns no logits. Pass another metric.")
        return logits

    def samples(self, reference: Tensor, output: Tensor, mask: Tensor | None) -> Samples:
        if output.shape != reference.shape:
            return _incomparable("logits")
        weights = _token_weights(reference, mask)
        errors = token_kl(reference, output).masked_fill(weights == 0, 0)
        return {"logits": _by_sample(errors, weights)}

    def probe(self, output: object, mask: Tensor | None, generator: torch.Generator) -> Probe:
        logits = self.select(output)
        weights = _token_weights(logits, mask)
        directions = logits.new_empty(logits.shape)
        for chunk, direction in zip(_row_chunks(logits.detach()), _row_chunks(directions), strict=True):
            # This has the covariance diag(p) - p p', the curvature of KL, and less noise than a sampled label.
            roots = chunk.softmax(-1, dtype=torch.float32).sqrt_()
            noise = _signs(roots, generator).mul_(roots)
            direction.copy_(noise.sub_(roots.square_().mul_(noise.sum(-1, keepdim=True))))
            del roots, noise
        return [logits], [directions.mul_(weights[..., None] * math.sqrt(0.5))], float(weights.sum())

    def gradient(self, reference: Tensor, output: object, mask: Tensor | None) -> Gradient:
        logits = self.select(output)
        slopes = logits.new_empty(logits.shape)
        for expected, actual, slope in zip(*map(_row_chunks, (reference, logits.detach(), slopes)), strict=True):
            slope.copy_(actual.softmax(-1, dtype=torch.float32).sub_(expected.softmax(-1, dtype=torch.float32)))
        return [logits], [slopes.masked_fill_(_token_weights(logits, mask)[..., None] == 0, 0)]


class Relative(Metric):
    """|output - reference| / |reference| in the Euclidean norm, for the output tensor where it is largest."""

    name = "relative error"
    power = 2

    def select(self, output: object) -> dict[str, Tensor]:
        tensors = float_tensors(output)
        if not tensors:
            raise ThinbitError(
                f"the model returns {type(output).__name__}, with no floating-point tensor that holds values. "
                "Leave out empty batches, or pass metric=function(reference, output)."
            )
        return tensors

    def samples(self, reference: dict[str, Tensor], output: dict[str, Tensor], mask: Tensor | None) -> Samples:
        result = {}
        for key, expected in reference.items():
            if key not in output or output[key].shape != expected.shape:
                return _incomparable(key)
            expected, actual = torch.atleast_1d(expected), torch.atleast_1d(output[key])
            weights = _token_weights(expected, mask)
            difference = (actual.float() - expected.float()).masked_fill(actual == expected, 0)
            errors = _squared_norm(difference).masked_fill(weights == 0, 0)
            result[key] = _by_sample(errors, _squared_norm(expected.nan_to_num(0, 0, 0)) * weights)
        return result

    def probe(self, output: object, mask: Tensor | None, generator: torch.Generator) -> Probe:
        tensors = [torch.atleast_1d(tensor) for tensor in self.select(output).values()]
        count = sum(tensor.numel() for tensor in tensors)  # keeps the directions near 1, inside float16's range
        directions = []
        for tensor in tensors:
            weights = _token_weights(tensor, mask)
            squared = float((_squared_norm(tensor.detach().nan_to_num(0, 0, 0)) * weights).sum())
            size = math.sqrt(count / squared) if squared else 0.0
            directions.append((_signs(tensor, generator) * size * weights[..., None]).to(tensor.dtype))
        return tensors, directions, float(count)

    def gradient(self, reference: dict[str, Tensor], output: object, mask: Tensor | None) -> Gradient:
        selected, tensors, slopes = self.select(output), [], []
        for key in (key for key, each in reference.items() if key in selected and selected[key].shape == each.shape):
            expected, actual = torch.atleast_1d(reference[key]), torch.atleast_1d(selected[key])
            weights = _token_weights(expected, mask)
            squared = (_squared_norm(expected.nan_to_num(0, 0, 0)) * weights).sum()
            slope = (actual.detach().float() - expected) * weights[..., None] * (len(weights) / squared)
            tensors.append(actual)
            slopes.append(slope.nan_to_num_(0, 0, 0).to(actual.dtype))
        return tensors, slopes


class Cosine(Metric):
    """The mean of 1 - cos(float embedding, quantized embedding) over the texts. Hidden states are pooled first."""

    name = "cosine distance"
    default_budget = 0.002
    """Leaves room for single texts, and for other kinds of text, to stay above a cosine of 0.99."""

    def __init__(self, pooling: Pooling | None = None) -> None:
        self.pooling = pooling or Pooling()

    def select(self, output: object) -> Tensor:
        tensors = float_tensors(output)
        found = tensors.get(f"output.{EMBEDDING}", next(iter(tensors.values()), None))
        if found is None or found.dim() not in (1, 2, 3) or found.shape[-1] == 1:
            raise ThinbitError("metric 'cosine': the model returns no embeddings or hidden states. Pass another.")
        return found

    def samples(self, reference: Tensor, output: Tensor, mask: Tensor | None) -> Samples:
        if output.shape != reference.shape:
            return _incomparable(EMBEDDING)
        # Equal to 1 - cos for unit vectors, and without its cancellation.
        errors = _squared_norm(self._unit_vectors(output, mask) - self._unit_vectors(reference, mask)) / 2
        return {EMBEDDING: _by_sample(errors, torch.ones_like(errors))}

    def probe(self, output: object, mask: Tensor | None, generator: torch.Generator) -> Probe:
        vectors = self._unit_vectors(self.select(output), mask)
        return [vectors], [_signs(vectors, generator) * math.sqrt(0.5)], float(len(vectors))

    def gradient(self, reference: Tensor, output: object, mask: Tensor | None) -> Gradient:
        vectors = self._unit_vectors(self.select(output), mask)
        return [vectors], [vectors.detach() - self._unit_vectors(reference, mask)]

    def _unit_vectors(self, selected: Tensor, mask: Tensor | None) -> Tensor:
        return normalize(self.pooling(selected, mask) if selected.dim() == 3 else torch.atleast_2d(selected).float())


class Custom(Metric):
    """The mean over batches of the user's own `function(reference, output)`."""

    def __init__(self, function: Callable[[Any, Any], float], guide: Metric) -> None:
        self.function, self.guide = function, guide
        self.name = getattr(function, "__name__", "metric").strip("<>")

    def select(self, output: object) -> object:
        return output

    def samples(self, reference: object, output: object, mask: Tensor | None) -> Samples:
        with explained(f"metric: {self.name}(reference, output) failed", "It must return one number."):
            value = float(self.function(reference, output))
        return {self.name: torch.tensor([[value], [1.0]], dtype=torch.float64)}

    def probe(self, output: object, mask: Tensor | None, generator: torch.Generator) -> Probe:
        return self.guide.probe(output, mask, generator)

    def gradient(self, reference: object, output: object, mask: Tensor | None) -> Gradient:
        return self.guide.gradient(self.guide.select(reference), output, mask)


def default_metric(output: object) -> Metric:
    if isinstance(output, Mapping) and EMBEDDING in output:
        return Cosine()
    logits = logits_of(output)
    # A single logit is a regression: its softmax is always 1, and KL would always be 0.
    return KL() if logits is not None and logits.dim() and logits.shape[-1] > 1 else Relative()


def logits_of(output: object) -> Tensor | None:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) and logits.is_floating_point() else None


def float_tensors(output: object, path: str = "output") -> dict[str, Tensor]:
    """The floating-point tensors inside tuples, lists, mappings and dataclasses, by their path."""
    if isinstance(output, Tensor):
        return {path: output} if output.is_floating_point() and output.numel() else {}
    children: list[tuple[object, object]] = []
    if isinstance(output, Mapping):
        children = list(output.items())
    elif isinstance(output, tuple | list):
        children = list(enumerate(output))
    elif is_dataclass(output):
        children = [(field.name, getattr(output, field.name)) for field in fields(output)]
    return {found: tensor for key, child in children for found, tensor in float_tensors(child, f"{path}.{key}").items()}


@torch.no_grad()
def token_kl(reference: Tensor, output: Tensor) -> Tensor:
    """KL(reference || output) over the last dimension, in float32. It takes two copies of a chunk."""
    pieces, shape = [], next(_row_chunks(reference)).shape
    buffers = reference.new_empty((2, *shape), dtype=torch.float32)
    for expected, actual in zip(_row_chunks(reference), _row_chunks(output), strict=True):
        log_p, log_q = (buffer[: len(expected)] for buffer in buffers)
        torch.log_softmax(log_p.copy_(expected), -1, out=log_p)
        torch.log_softmax(log_q.copy_(actual), -1, out=log_q)
        undefined = log_p.sum(-1).isnan() | log_q.sum(-1).isnan()
        terms = log_q.sub_(log_p).mul_(log_p.exp_())  # NaN also where p is 0, and counts as 0 there
        pieces.append(0 - terms.nansum(-1).masked_fill_(undefined, torch.nan))
    return torch.cat(pieces).view(reference.shape[:-1])


def negative_log_likelihood(logits: Tensor, targets: Tensor) -> float:
    """Summed over the tokens of one sequence, a chunk at a time."""
    chunks = list(_row_chunks(logits))
    pairs = zip(chunks, targets.split(len(chunks[0])), strict=True)
    return float(sum(cross_entropy(chunk.float(), own, reduction="sum") for chunk, own in pairs))


def _incomparable(key: str) -> Samples:
    return {key: torch.tensor([[math.inf], [1.0]], dtype=torch.float64)}


def _row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    yield from tensor.reshape(-1, tensor.shape[-1]).split(max(1, CHUNK // tensor.shape[-1]))


def _token_weights(tensor: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and mask.shape == tensor.shape[:-1] and tensor.dim() > 2:
        return (mask != 0).to(tensor.device, torch.float32)
    return torch.ones(tensor.shape[:-1], dtype=torch.float32, device=tensor.device)


def _squared_norm(tensor: Tensor) -> Tensor:
    return tensor.float().square().sum(-1)


def _by_sample(errors: Tensor, weights: Tensor) -> Tensor:
    """Sums over all but the leading dimension: the tokens of one sequence are not independent."""
    both = torch.stack([torch.atleast_1d(errors), torch.atleast_1d(weights)]).cpu().double()
    return both.flatten(2).sum(2) if both.dim() > 2 else both


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(0, 2, like.shape, generator=generator, device=generator.device, dtype=torch.int8)
    return bits.to(like.device, torch.float32).mul_(2).sub_(1)
