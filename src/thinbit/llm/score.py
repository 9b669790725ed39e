"""How good a text model is, by itself and beside the float model that it came from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thinbit.errors import ThinbitError
from thinbit.measure.divergence import (
    EMBEDDING,
    KL,
    Cosine,
    Metric,
    default_metric,
    float_tensors,
    negative_log_likelihood,
)
from thinbit.progress import bar


@torch.no_grad()
def score(
    model: Any, reference: Any, batches: Sequence[Mapping[str, Any]], *, causal: bool, cosine: Cosine | None = None
) -> dict[str, float]:
    """Perplexity for a language model. With a reference, also KL and top-1 agreement, or else relative error.

    `cosine` adds the mean and the least cosine between the two models' embeddings.
    """
    sums = dict.fromkeys(("tokens", "targets", "loss", "reference_loss", "positions", "agreed"), 0.0)
    metric: Metric | None = None
    samples, distances = [], []
    with bar("Evaluating", len(batches)) as advance:
        for batch in batches:
            mask, ids = batch.get("attention_mask"), batch["input_ids"]
            outputs = {"loss": model(**batch)} | ({} if reference is None else {"reference_loss": reference(**batch)})
            sums["tokens"] += ids.numel() if mask is None else int(mask.sum())
            if causal:
                sums["targets"] += ids[:, 1:].numel()
                for name, output in outputs.items():
                    sums[name] += sum(map(negative_log_likelihood, output.logits[:, :-1], ids[:, 1:]))
            if reference is not None:
                metric = default_metric(outputs["reference_loss"])
                actual, expected = (metric.select(output) for output in outputs.values())
                if _shapes(actual) != _shapes(expected):
                    raise ThinbitError("--reference: its outputs have another shape. Give the model's own original.")
                if isinstance(metric, KL):
                    agreed = actual.argmax(-1) == expected.argmax(-1)
                    agreed = agreed[mask != 0] if mask is not None and mask.shape == agreed.shape else agreed
                    sums["agreed"] += int(agreed.sum())
                    sums["positions"] += agreed.numel()
                samples.append(metric.samples(expected, actual, mask))
                if cosine:
                    ours, theirs = (cosine.select(output) for output in outputs.values())
                    distances.append(cosine.samples(theirs, ours, mask)[EMBEDDING][0])
            advance()

    result: dict[str, float] = {"tokens": int(sums["tokens"])}
    if causal:
        for prefix in ("", "reference_") if metric else ("",):
            mean = sums[f"{prefix}loss"] / sums["targets"]
            result[f"{prefix}perplexity"] = math.exp(mean) if mean < 700 else math.inf
    if distances:
        cosines = 1 - torch.cat(distances)
        result |= {"cosine": float(cosines.mean()), "min_cosine": float(cosines.min())}
    if isinstance(metric, KL):
        result |= {"kl": metric.estimate(samples).value, "top1_agreement": sums["agreed"] / sums["positions"]}
    elif metric is not None:
        result["relative_error"] = metric.estimate(samples).value
    return result


def _shapes(output: object) -> list[torch.Size]:
    return [tensor.shape for tensor in float_tensors(output).values()]
