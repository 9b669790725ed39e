"""`thinbit.optimize`: quantizes any model, and gives it the fastest way to run that thinbit has for its kind."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from thinbit import diffusion
from thinbit.autotune.autoquant import BUDGET, autoquant
from thinbit.autotune.optimized import optimized
from thinbit.compilation.attach import attach, forget_calls
from thinbit.errors import ThinbitError, refusing
from thinbit.io.hub.pipeline_parts import is_pipeline
from thinbit.llm import own_generate
from thinbit.measure.batches import Batch, Workload, read_batches
from thinbit.nn.patch import Owner, owner_of
from thinbit.nn.plan import Plan, RunningNote
from thinbit.nn.sites import inside_wrappers, unwrap
from thinbit.quantization.api import quantize

AUTO = "auto"
WARM_UP_CALLS = 2
"""The first compiles, and the second captures."""


def optimize(
    model: Any,
    scheme: str | Plan | None = None,
    *,
    inputs: Iterable[Any] | Workload | None = None,
    budget: float | None = None,
    skip: Iterable[str] | str = (),
) -> Plan:
    """Makes a model fast for inference, in place. Call it as before, under `torch.no_grad` or `inference_mode`.

    Its repeated blocks are compiled, with q/k/v joined and with activation quantization and epilogues fused. On a
    GPU, calls whose shapes recur replay a CUDA graph. `Plan.of(model)` says what could not be compiled or captured.

    Args:
        model: Any module. A diffusers pipeline or transformer goes to `thinbit.diffusion.optimize`.
        scheme: One scheme such as "fp8+fp8", a `Plan`, None to leave the layers as they are, or "auto" for the
            plan that makes the optimized model the fastest inside `budget`.
        inputs: Real batches, or a function that runs the model, as for `autoquant`. "auto" needs them. With any
            scheme, the model is compiled for them now, and not at its first call.
        budget: For "auto", as for `autoquant`.
        skip: Whole dotted names or globs of modules to leave in float.
    """
    if scheme is not None and not isinstance(scheme, str | Plan):
        raise ThinbitError(f"scheme: expected a scheme's name, a Plan, None or 'auto', got {type(scheme).__name__}.")
    scheme = AUTO if isinstance(scheme, str) and scheme.strip().lower() == AUTO else scheme
    if skip and scheme is None:
        raise ThinbitError("skip: names layers to leave in float. Pass a scheme too, or leave it out.")
    if budget is not None and scheme != AUTO:
        raise ThinbitError("budget: is what 'auto' chooses a plan by. Pass 'auto' as the scheme, or leave it out.")
    if is_pipeline(model) or _is_diffusers_transformer(model):
        return _optimize_diffusion(model, scheme, inputs, budget, skip)
    if not isinstance(model, nn.Module) and isinstance(getattr(model, "model", None), nn.Module):
        raise ThinbitError(f"model: is a {type(model).__name__}, which holds a module. Pass its `.model`.")
    model = unwrap(model)
    if any(owner_of(module) is Owner.TRAINING for module in model.modules()):
        raise ThinbitError(f"model: was converted by {Owner.TRAINING.value}. Convert it back to 'bf16' first.")
    if scheme == AUTO and inputs is None:
        raise ThinbitError("inputs: 'auto' measures the model on real batches. Pass inputs=[...].")
    batches = _batches(inputs)

    if scheme == AUTO:
        data = inputs if callable(inputs) else [batch.kwargs or batch.args for batch in batches]
        with optimized(model):
            notes = autoquant(model, data, budget=BUDGET if budget is None else budget, skip=skip).notes
        forget_calls(model)
    else:
        _check_runs(model, batches[:1])
        notes = () if scheme is None else quantize(model, scheme, skip=skip).notes
        attach(model)
    notes = (*notes, *map(RunningNote, own_generate.attach(model)))
    with torch.no_grad():
        for batch in batches[:1] * WARM_UP_CALLS:
            batch.run(model)
    plan = Plan.of(model)
    return replace(plan, notes=tuple(dict.fromkeys((*notes, *plan.notes))))


def _batches(inputs: Iterable[Any] | Workload | None) -> list[Batch]:
    if inputs is None:
        return []
    return [Batch(function=inputs)] if callable(inputs) else read_batches(inputs)


def _check_runs(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Before anything changes."""
    for batch in batches:
        with refusing("inputs: the model fails on this", "Check its device, dtype and shape."), torch.no_grad():
            batch.run(model)


def _is_diffusers_transformer(model: Any) -> bool:
    kinds = type(inside_wrappers(model)).__mro__
    return any(kind.__module__.startswith("diffusers.models.transformers.") for kind in kinds)


def _optimize_diffusion(
    model: Any, scheme: str | Plan | None, inputs: object, budget: float | None, skip: Iterable[str] | str
) -> Plan:
    if inputs is not None and is_pipeline(model):
        raise ThinbitError("inputs: a pipeline runs on prompts. Call thinbit.diffusion.optimize with prompts=[...].")
    if callable(inputs) and scheme == AUTO:
        raise ThinbitError("inputs: 'auto' needs a diffusers transformer's calls as batches, not as a function.")
    batches = _batches(inputs)  # type: ignore[arg-type]
    _check_runs(model, batches[:1])
    data = [batch.kwargs or batch.args for batch in batches] if scheme == AUTO and batches else None
    plan = diffusion.optimize(model, scheme, skip=skip, budget=budget, inputs=data)
    with torch.no_grad():
        for batch in batches[:1] * WARM_UP_CALLS:
            batch.run(model)
    return plan
