"""The autograd functions that run a stage: kernel by kernel, or as two CUDA graphs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from thinbit.compat.modules import version
from thinbit.train.ops import first_derivative_only
from thinbit.train.projection import Call, Tape
from thinbit.train.replay import Graphs, Results
from thinbit.train.stages import BeforeAttention, Stage, WholeBlock


class Step(NamedTuple):
    stage: Stage
    call: Call
    rows: int = 0
    """For CUDA graphs: the tokens are followed by rows of zeros, up to this many."""


def run(
    step: Step, inputs: list[Tensor], shared: list[Tensor], weights: list[Tensor], graphs: Graphs | None = None
) -> tuple[Tensor, ...]:
    """Inputs and results have tokens in all dimensions but the last.

    `BeforeAttention` passes its input on as a last result, so that both of its gradients meet in the norm.
    With `graphs`, the `shared` tensors must be in their pool.
    """
    function, counts = _Eager if graphs is None else _Replayed, (len(inputs), len(shared))
    results: tuple[Tensor, ...] = function.apply(step, graphs, counts, *inputs, *shared, *weights)
    return results


class _Eager(Function):
    @staticmethod
    def forward(ctx: Any, step: Step, _: None, counts: tuple[int, int], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, shared, weights = _start(ctx, step, counts, tensors)
        tape = Tape(step.call, weights, ctx.trained, shared, [])
        results = _without_autocast(step.stage.forward, tape, *[_matrix(each) for each in inputs])
        ctx.save_for_backward(*shared, *weights, *tape.saved)
        # Autograd would not let callers change a view in place, and FSDP would lose its hook on one.
        return _finish(step, inputs, [each.view(*ctx.tokens, each.shape[1]).detach() for each in results])

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, start = ctx.saved_tensors, ctx.counts[1]
        end = start + len(ctx.trained)
        tape = Tape(ctx.step.call, tensors[start:end], ctx.trained, tensors[:start], list(tensors[end:]))
        results = _without_autocast(
            ctx.step.stage.backward, tape, *[each if each is None else _matrix(each) for each in _given(ctx, grads)]
        )
        shaped = [each if each is None else each.view(*ctx.tokens, each.shape[1]) for each in results]
        return None, None, None, *shaped, *[None] * start, *tape.gradients


class _Replayed(Function):
    @staticmethod
    def forward(ctx: Any, step: Step, graphs: Graphs, counts: tuple[int, int], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, shared, weights = _start(ctx, step, counts, tensors)
        trained, pool = ctx.trained, graphs.pool_of(inputs[0])

        def forward(*pooled: Tensor) -> Results:
            tape = Tape(step.call, weights, trained, pooled[counts[0] :], [])
            results = _without_autocast(step.stage.forward, tape, *pooled[: counts[0]])
            return [*_by_width(results), (("saved", type(step.stage), pooled[0].shape[1]), tape.saved)]

        pooled = [*(pool.adopt(each, step.rows) for each in inputs), *shared]
        *results, saved = graphs.run(pool, (step, trained), forward, pooled, weights)
        # Hooks on saved tensors may move them, and a graph needs the weights where they are.
        ctx.graphs, ctx.weights, ctx.saved_layout = graphs, weights, saved.layout
        ctx.versions = [*map(version, weights)]
        ctx.save_for_backward(*pooled[counts[0] :], saved.bytes)
        return _finish(step, inputs, [each.tokens(ctx.tokens).detach() for each in results])

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        step, weights, trained, layout, count = ctx.step, ctx.weights, ctx.trained, ctx.saved_layout, len(grads)
        if ctx.versions != [*map(version, weights)]:
            raise RuntimeError(
                "a weight was modified by an inplace operation between the forward and the backward pass"
            )
        pool = ctx.graphs.pool_of(weights[0])

        def backward(*pooled: Any) -> Results:
            tape = Tape(step.call, weights, trained, pooled[count:-1], layout.views(pooled[-1]))
            results = _without_autocast(step.stage.backward, tape, *pooled[:count])
            return [
                *_by_width(results),
                *_by_dtype(("gradients", type(step.stage), results[0].shape[1]), tape.gradients),
            ]

        pooled = [each if each is None else pool.adopt(each, step.rows) for each in _given(ctx, grads)]
        pooled += map(pool.adopt, ctx.saved_tensors)
        leases = ctx.graphs.run(pool, (step, trained, layout), backward, pooled, weights)
        shaped, gradients = [each.tokens(ctx.tokens) for each in leases[: ctx.counts[0]]], [None] * len(weights)
        for lease in leases[ctx.counts[0] :]:
            views = lease.layout.views(lease.bytes)
            gradients = [view if other is None else other for view, other in zip(views, gradients, strict=True)]
        return None, None, None, *shaped, *[None] * ctx.counts[1], *gradients


def _without_autocast(run_pass: Callable[..., list[Tensor]], tape: Tape, *inputs: Any) -> list[Tensor]:
    """The call's dtype already says what autocast asked for."""
    with torch.autocast(inputs[0].device.type, enabled=False) if not inputs[0].is_meta else nullcontext():
        return run_pass(tape, *inputs)


def _start(ctx: Any, step: Step, counts: tuple[int, int], tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], ...]:
    """Divides the tensors into inputs, shared ones and weights."""
    first_weight = counts[0] + counts[1]
    ctx.step, ctx.counts, ctx.tokens = step, counts, tensors[0].shape[:-1]
    ctx.trained = tuple(ctx.needs_input_grad[3 + first_weight :])
    if isinstance(step.stage, WholeBlock) and step.stage.gives_kv and not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
        ctx.hidden = (tensors[0].shape, tensors[0].dtype)
    return tensors[: counts[0]], tensors[counts[0] : first_weight], tensors[first_weight:]


def _given(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    """The last block of a prefix may get gradients through its cache alone."""
    if grads[0] is not None:
        return list(grads)
    like = next(each for each in grads if each is not None)
    return [like.new_zeros(ctx.hidden[0], dtype=ctx.hidden[1]), *grads[1:]]


def _finish(step: Step, inputs: Sequence[Tensor], results: list[Tensor]) -> tuple[Tensor, ...]:
    return (*results, *([inputs[0].view_as(inputs[0])] if isinstance(step.stage, BeforeAttention) else []))


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _by_width(results: Sequence[Tensor]) -> Results:
    return [((each.shape[1], each.dtype), [each]) for each in results]


def _by_dtype(role: tuple[object, ...], gradients: Sequence[Tensor | None]) -> Results:
    """`torch.save` refuses tensors of several types that share a storage."""
    dtypes = dict.fromkeys(each.dtype for each in gradients if each is not None)
    return [
        ((*role, dtype), [g if g is not None and g.dtype == dtype else None for g in gradients]) for dtype in dtypes
    ]
