"""A language model's head and cross-entropy, fused: a chunk of tokens at a time, so the logits are never whole."""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from thinbit.arithmetic import cdiv, round_up
from thinbit.compat.transformers import known_unpacked
from thinbit.errors import ThinbitError
from thinbit.kernels.gemm.training import add_float_gemm
from thinbit.kernels.quantize.training_operands import ALIGN
from thinbit.kernels.training_backend import kernels
from thinbit.models.families import FAMILIES, MODEL_SUFFIX, package_of
from thinbit.models.parts import read_norm
from thinbit.nn.layers import QuantLinear
from thinbit.nn.patch import alteration, is_converted, warn
from thinbit.train import ops
from thinbit.train.linear import is_whole, result_dtype
from thinbit.train.ops import Wanted, dequantize, first_derivative_only, operator
from thinbit.train.sequences import SCORED

CHUNK_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 24}
"""Each chunk reads and writes the head's whole gradient. Where none does, chunks are a quarter of this."""
MAX_CODES, CODE_SCALE = 1 << 31, 2.0**15
"""The most logits whose gradients are kept in e5m2, and the factor that takes those to the top of its range."""
NORM_OFFSET, FP8_HEAD = "_thinbit_norm_offset", "_thinbit_fp8_head"
LOSS_SCALE = 1024.0
"""The logits' gradients are this much too large while in 16 bits: float16 would lose a small probability."""


def obstacle(model: Any) -> str | None:
    head = model.lm_head
    if type(head) not in (nn.Linear, QuantLinear):
        return f"its head is a {type(head).__module__}.{type(head).__name__}"
    if altered := alteration(head):
        return f"its head {altered.value}"
    if not all(map(is_whole, head.parameters(recurse=False))):
        return "its head is sharded apart"
    if head.bias is not None:
        return "its head has a bias"
    if getattr(model.loss_function, "__name__", None) != "ForCausalLMLoss":
        return "it has a loss function of its own"
    return None


def fused_loss(base: Any) -> Callable[..., Any]:
    output_class = sys.modules[base.__module__].CausalLMOutputWithPast
    names = list(inspect.signature(base.forward).parameters)[1:-1]
    is_capped = "final_logit_softcapping" in FAMILIES[package_of(base, MODEL_SUFFIX)].fields.split()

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
        ignored, targets = given.get("ignore_index", -100), given.get("shift_labels")
        targets = pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
        shows_hidden = given.get("output_hidden_states") or self.config.output_hidden_states
        if given.get("attention_mask") is not None and not shows_hidden:
            given[SCORED] = targets != ignored
        with known_unpacked() if _counts_positions(self.model, base, given) else nullcontext():
            outputs = self.model(**given, return_dict=True)
        cap = float(self.config.final_logit_softcapping or 0) if is_capped else 0.0
        loss = mean_loss(outputs.last_hidden_state, self.lm_head, targets, cap, given)
        if self.config.return_dict if as_dict is None else as_dict:
            return output_class(loss=loss, **{name: outputs[name] for name in list(outputs.keys())[1:]})
        return (loss, None, *outputs.to_tuple()[1:])

    return forward


def _counts_positions(body: nn.Module, base: type, given: dict[str, Any]) -> bool:
    """Whether the positions will be transformers' own, which run from the start of a row to its end."""
    if torch.compiler.is_compiling() or given.get("position_ids") is not None:
        return False
    return type(body).__module__ == base.__module__ and not alteration(body)


def fused_norm(base: Any) -> Callable[..., Tensor]:
    """The norm before the head, in one kernel. Stored models name this function."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not is_converted(self) or hidden_states.dtype != torch.bfloat16 or not is_whole(self.weight):
            result: Tensor = base.forward(self, hidden_states)
            return result
        norm = read_norm(self, getattr(self, NORM_OFFSET))
        weight = (norm.weight.float() + norm.offset if norm.offset else norm.weight).to(torch.bfloat16)
        with torch.autocast(hidden_states.device.type, enabled=False):
            return rms_norm(hidden_states, weight.shape, weight, norm.epsilon).to(norm.weight.dtype)

    return forward


def mean_loss(hidden: Tensor, head: Any, targets: Tensor, cap: float, options: dict[str, Any]) -> Tensor:
    """What transformers' ForCausalLMLoss computes, with the same options. `targets` are the shifted labels."""
    ignored = options.get("ignore_index", -100)
    if targets.numel() != hidden.shape[0] * hidden.shape[1] or targets.dtype != torch.int64:
        raise ThinbitError(
            f"labels: expected int64 of shape {tuple(hidden.shape[:2])}, got {targets.dtype} of shape "
            f"{tuple(targets.shape)}. Give one label for each token."
        )
    dtype = result_dtype(hidden)
    weight = dequantize(head.stored_parts(), head.key, dtype) if isinstance(head, QuantLinear) else head.weight
    targets, count = targets.reshape(-1).to(weight.device), options.get("num_items_in_batch")
    matrix = hidden.reshape(-1, hidden.shape[2]).to(weight.device, dtype)
    in_fp8 = FP8_HEAD in vars(head) and weight.requires_grad and matrix.shape[0] * weight.shape[0] <= MAX_CODES
    total: Tensor = (_SummedLossInFp8 if in_fp8 else _SummedLoss).apply(matrix, weight, targets, ignored, cap)
    if count is not None:
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)
    count = (targets != ignored).sum()
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)  # as in torch: NaN, with zero gradients


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, cap: float) -> Tensor:
        losses, *gradients = _losses_and_gradients(hidden, weight, targets, ignored, cap, ctx.needs_input_grad[1])
        ctx.save_for_backward(*gradients)
        total: Tensor = losses.sum()
        return total

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        factor = grad / LOSS_SCALE
        return grad_hidden * factor, grad_weight * factor if ctx.needs_input_grad[1] else None, None, None, None


def _results(hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, cap: float, trained: bool) -> list[Tensor]:
    shapes = (targets.shape, hidden.shape, weight.shape if trained else (0,))
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in shapes]


@operator("head_loss", _results)
def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, cap: float, trained: bool
) -> list[Tensor]:
    losses, grad_hidden, grad_weight = _results(hidden, weight, targets, ignored, cap, trained)
    weight, cross_entropy = weight.to(hidden.dtype), kernels("elementwise", hidden.device).cross_entropy
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in _chunks(hidden, weight, accumulates=trained):
            logits = hidden[chunk] @ weight.t()
            cross_entropy(logits, targets[chunk].contiguous(), losses[chunk], logits, ignored, cap, LOSS_SCALE)
            add_float_gemm(grad_hidden[chunk], logits, weight, first=True)
            if trained:
                add_float_gemm(grad_weight, logits.t(), hidden[chunk], first=not chunk.start)
            del logits
    return [losses, grad_hidden, grad_weight if len(hidden) else grad_weight.zero_()]


def _chunks(hidden: Tensor, weight: Tensor, *, accumulates: bool) -> list[slice]:
    most_logits = CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // (1 if accumulates else 4)
    count = cdiv(len(hidden) * len(weight), max(1, most_logits)) or 1
    step = round_up(cdiv(len(hidden), count) or 1, 64)
    return [slice(start, min(start + step, len(hidden))) for start in range(0, len(hidden), step)]


class _SummedLossInFp8(torch.autograd.Function):
    """The logits and the loss are the same. The logits' gradient is kept whole in e5m2, for two FP8 GEMMs."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, cap: float) -> Tensor:
        losses, codes = _losses_and_codes(hidden, weight, targets, ignored, cap)
        ctx.save_for_backward(hidden, weight, codes)
        total: Tensor = losses.sum()
        return total

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, codes = ctx.saved_tensors
        scale, gradients = (grad / CODE_SCALE).view(1), []
        with torch.autocast(hidden.device.type, enabled=False):
            for role, like, other in (("weight", hidden, weight), ("input", weight, hidden)):
                operand = ops.quantize([other], "none", False, *Wanted("fp8:tensor", weight, role, columnwise=True))
                left = [codes if like is hidden else ops.transpose([codes], [])[0], scale]
                gradients.append(ops.gemm(left, operand[2:4], list(like.shape), like.dtype, None, False))
        return *gradients, None, None, None


def _code_results(hidden: Tensor, weight: Tensor, targets: Tensor, *_: object) -> list[Tensor]:
    padded = [round_up(each.shape[0], ALIGN) for each in (hidden, weight)]
    return [hidden.new_empty(targets.shape, dtype=torch.float32), hidden.new_empty(padded, dtype=torch.float8_e5m2)]


@operator("head_loss_codes", _code_results)
def _losses_and_codes(hidden: Tensor, weight: Tensor, targets: Tensor, ignored: int, cap: float) -> list[Tensor]:
    losses, codes = _code_results(hidden, weight, targets)
    codes[len(hidden) :].view(torch.uint8).zero_()
    weight, cross_entropy = weight.to(hidden.dtype), kernels("elementwise", hidden.device).cross_entropy
    with torch.autocast(hidden.device.type, enabled=False):
        for chunk in _chunks(hidden, weight, accumulates=False):
            rest = (targets[chunk].contiguous(), losses[chunk], codes[chunk], ignored, cap, CODE_SCALE)
            cross_entropy(hidden[chunk] @ weight.t(), *rest)
    return [losses, codes]
