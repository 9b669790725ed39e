"""A language model's head and cross-entropy, fused: a chunk of tokens at a time, so the logits are never whole."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from thinbit.errors import ThinbitError
from thinbit.kernels.gemm.training import float_gemm
from thinbit.kernels.training_backend import kernels
from thinbit.nn.patch import alteration, is_converted, warn
from thinbit.train.linear import is_whole, result_dtype
from thinbit.train.ops import operator

CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 24}
LOSS_SCALE = 1024.0
"""The logits' gradients are this much too large while in 16 bits: float16 would lose a small probability."""


def obstacle(model: Any) -> str | None:
    head = model.lm_head
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__module__}.{type(head).__name__}"
    if altered := alteration(head):
        return f"its head {altered.value}"
    if not is_whole(head.weight):
        return "its head is sharded apart"
    if head.bias is not None:
        return "its head has a bias"
    if getattr(model.loss_function, "__name__", None) != "ForCausalLMLoss":
        return "it has a loss function of its own"
    return None


def fused_loss(base: Any) -> Callable[..., Any]:
    output_class = sys.modules[base.__module__].CausalLMOutputWithPast
    names = list(inspect.signature(base.forward).parameters)[1:-1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        labels, kept = given.pop("labels", None), given.pop("logits_to_keep", 0)
        wants_loss = is_converted(self) and labels is not None and self.training and torch.is_grad_enabled()
        if not wants_loss or isinstance(kept, Tensor) or kept:
            return base.forward(self, *args, **kwargs)
        if fault := obstacle(self):
            warn(f"the model computes all its logits, which takes more memory, because {fault}.")
            return base.forward(self, *args, **kwargs)
        as_dict = given.pop("return_dict", None)
        outputs = self.model(**given, return_dict=True)
        loss = _mean_loss(outputs.last_hidden_state, self.lm_head.weight, labels, given)
        if self.config.return_dict if as_dict is None else as_dict:
            return output_class(loss=loss, **{name: outputs[name] for name in list(outputs.keys())[1:]})
        return (loss, None, *outputs.to_tuple()[1:])

    return forward


def _mean_loss(hidden: Tensor, weight: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
    """What transformers' ForCausalLMLoss computes, with the same options."""
    ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
    targets = pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
    if targets.numel() != hidden.shape[0] * hidden.shape[1] or targets.dtype != torch.int64:
        raise ThinbitError(
            f"labels: expected int64 of shape {tuple(hidden.shape[:2])}, got {labels.dtype} of shape "
            f"{tuple(labels.shape)}. Give one label for each token."
        )
    targets, count = targets.reshape(-1).to(weight.device), options.get("num_items_in_batch")
    matrix = hidden.reshape(-1, hidden.shape[2]).to(weight.device, result_dtype(hidden))
    total: Tensor = _SummedLoss.apply(matrix, weight, targets, ignored)
    if count is not None:
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)
    count = (targets != ignored).sum()
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)  # as in torch: NaN, with zero gradients


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int) -> Tensor:
        losses, *gradients = _losses_and_gradients(hidden, weight, targets, ignored, ctx.needs_input_grad[1])
        ctx.save_for_backward(*gradients)
        total: Tensor = losses.sum()
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        factor = grad / LOSS_SCALE
        return grad_hidden * factor, grad_weight * factor if ctx.needs_input_grad[1] else None, None, None


def _results(hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, trained: bool) -> list[Tensor]:
    losses, grad_hidden = (hidden.new_empty(shape, dtype=torch.float32) for shape in (targets.shape, hidden.shape))
    return [losses, grad_hidden, hidden.new_zeros(weight.shape if trained else 0, dtype=torch.float32)]


@operator("head_loss", _results)
def _losses_and_gradients(hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, trained: bool) -> list[Tensor]:
    losses, grad_hidden, grad_weight = _results(hidden, weight, targets, ignored, trained)
    step = max(64, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // len(weight) // 256 * 256)
    weight, targets = weight.to(hidden.dtype), targets.contiguous()
    cross_entropy = kernels("elementwise", hidden.device).cross_entropy
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in (slice(start, start + step) for start in range(0, len(hidden), step)):
            logits = hidden[chunk] @ weight.t()
            cross_entropy(logits, targets[chunk], losses[chunk], ignored, LOSS_SCALE)
            grad_hidden[chunk] = float_gemm(logits, weight)
            if trained:
                grad_weight += float_gemm(logits.t(), hidden[chunk])
            del logits
    return [losses, grad_hidden, grad_weight]
