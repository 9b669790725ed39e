"""Validating what autoquant is given, before any long work, and making a `Job` of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.autotune.capture import capture
from thinbit.autotune.explain import why_cap_is_missed
from thinbit.autotune.job import Job, Size
from thinbit.autotune.optimized import compiled_gemms
from thinbit.autotune.options import BETWEEN_SCHEMES, DEFAULT_SCHEMES, SMALL_SCHEMES, stored_bytes
from thinbit.autotune.subject import Clock, Subject
from thinbit.compat.tensors import tree_leaves
from thinbit.compilation.attach import is_attached
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.batches import Batch, Workload, batches_of, blaming, hold_out
from thinbit.measure.divergence import KL, Cosine, Custom, Metric, Relative, default_metric, float_tensors
from thinbit.measure.modes import measuring
from thinbit.nn.fuse import sibling_sites
from thinbit.nn.sites import Site, find_sites, listed, skipped_modules, unwrap
from thinbit.progress import bar
from thinbit.quantization.calibrate import changeable_modules
from thinbit.quantization.effort import checked_effort

METRICS: dict[str, type[Metric]] = {"kl": KL, "relative": Relative, "cosine": Cosine}
Refusal = Callable[[Site, Scheme], str | None]
"""Why a layer may not have a scheme in an export, if it may not."""


@dataclass(frozen=True)
class Scope:
    """What may be tuned, and to what. It takes no data, so a caller can have it checked before gathering any."""

    model: nn.Module
    sites: list[Site]
    skipped: list[nn.Module]
    device: torch.device
    schemes: list[Scheme]
    size: Size
    refusal: Refusal | None


def make_scope(
    model: nn.Module,
    *,
    max_bytes: int | None = None,
    bits: float | None = None,
    schemes: Iterable[str] | None = None,
    skip: Iterable[str] | str = (),
    refusal: Refusal | None = None,
    embeddings: bool = False,
) -> Scope:
    """With a `refusal`, the plan is for an export, and all experts share a scheme."""
    check_numbers(max_bytes=max_bytes, bits=bits)
    model, skip = unwrap(model), listed(skip)
    sites = find_sites(model, skip, embeddings=embeddings)
    if refusal is None and Size(model, [site for site in sites if not site.reason], max_bytes, bits).must_shrink:
        sites = find_sites(model, skip, embeddings=True)
    tunable, device = open_sites(model, sites)
    if refusal is not None:
        capped = max_bytes is not None or bits is not None
        schemes = _restrict_to_export(schemes, tunable, device, refusal, capped=capped)
        tunable = [site for site in tunable if site.reason is None]
    size = Size(model, tunable, max_bytes, bits)
    candidates = _schemes(schemes, device, shrink=size.must_shrink)
    if schemes is None and size.must_shrink:
        candidates += read_schemes(BETWEEN_SCHEMES.get(device.type, ()))
    _check_cap(size, tunable, candidates)
    return Scope(model, sites, skipped_modules(model, skip), device, candidates, size, refusal)


def make_job(
    model: nn.Module | Scope,
    inputs: Iterable[Any] | Workload,
    *,
    metric: str | Metric | Callable[[Any, Any], float] | None = None,
    workload: Workload | None = None,
    calibration: Iterable[Any] | Workload | None = None,
    effort: str | None = None,
    fold: bool = True,
    time_limit: float | None = None,
    **limits: Any,
) -> Job:
    """Takes `autoquant`'s arguments. The `limits` are those of `make_scope`, for a model that has no scope yet."""
    check_numbers(time_limit=time_limit)
    if workload is not None and not callable(workload):
        raise ThinbitError(f"workload: expected a function of the model, got {type(workload).__name__}.")
    effort, clock = checked_effort(effort, has_data=calibration is not None), Clock(time_limit)
    scope = model if isinstance(model, Scope) else make_scope(model, **limits)
    model, sites, device, refusal = scope.model, scope.sites, scope.device, scope.refusal
    tunable = [site for site in sites if site.reason is None]

    with measuring(model, device):
        batches = batches_of(model, inputs, "inputs")
        subject = Subject(model, device, _metric(metric, model, batches[0]), clock)
        fit, held_out = hold_out(batches, model)
        calibrating = None
        if calibration is not None:
            calibrating = _not_held_out(batches_of(model, calibration, "calibration"), held_out)
        called = check_batches(subject, batches if len(batches) > 1 else fit + held_out, tunable)
    run = inputs if callable(inputs) else partial(_run_all, batches)
    optimized = is_attached(model)
    return Job(
        subject=subject,
        sites=sites,
        siblings=sibling_sites(model, tunable),
        experts_alike=refusal is not None,
        schemes=scope.schemes,
        size=scope.size,
        workload=partial(workload or run, model),
        own_workload=workload is not None,
        fused_step=compiled_gemms(tunable) if optimized and device.type == "cuda" else None,
        optimized=optimized,
        fit=fit,
        held_out=held_out,
        reached={site for batch in fit for site in called[batch]},
        revise=lambda site, _, option: None if refusal and refusal(site, option.kind.scheme) else option,
        calibration=calibrating,
        effort=effort,
        foldable=changeable_modules(model, sites, scope.skipped) if calibrating and fold else {},
    )


def _check_cap(size: Size, tunable: Sequence[Site], schemes: Sequence[Scheme]) -> None:
    """No layout is smaller than the stored form."""
    if size.must_shrink:
        saved = sum(max([0, *(site.nbytes - stored_bytes(site, scheme) for scheme in schemes)]) for site in tunable)
        if saved + size.spare_bytes < 0:
            raise ThinbitError(why_cap_is_missed(size, size.float_bytes - saved))


def check_numbers(**numbers: object) -> None:
    for name, value in numbers.items():
        if value is None and name != "budget":
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
            raise ThinbitError(f"{name}: must be a number that is zero or more, not {value!r}.")


def open_sites(model: nn.Module, sites: Sequence[Site]) -> tuple[list[Site], torch.device]:
    """The sites that may be quantized, and their device. Refuses a model that cannot be tuned."""
    tunable = [site for site in sites if site.reason is None]
    for site in tunable:
        if site.quantized:
            raise ThinbitError(
                f"{site.label}: is already {site.quantized.header.scheme}, so there is no float output to compare "
                "with. Start from the float model."
            )
        site.check_values()
    devices = {site.weight.device for site in tunable}
    if len(devices) > 1:
        raise ThinbitError(
            f"model: has layers on {' and '.join(sorted(map(str, devices)))}. Tune on one device, or pass skip=[...]."
        )
    return tunable, devices.pop() if devices else next(model.parameters(), torch.empty(0)).device


def read_schemes(names: Iterable[str] | str) -> list[Scheme]:
    """Without repeats, and without float, which is always a candidate."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    return [scheme for scheme in dict.fromkeys(map(parse, names)) if not scheme.is_float]


def _schemes(
    names: Iterable[str] | None, device: torch.device, *, shrink: bool, symmetric: bool = False
) -> list[Scheme]:
    """`symmetric` adds int4 without zero points to the defaults, since servers take no other for experts."""
    if names is None:
        names = [*DEFAULT_SCHEMES.get(device.type, ()), *(SMALL_SCHEMES if shrink else ())]
        names += [f"{name}:sym" for name in names if symmetric and name.startswith("int4")]
    return read_schemes(names)


def _restrict_to_export(
    names: Iterable[str] | None, tunable: Sequence[Site], device: torch.device, refusal: Refusal, *, capped: bool
) -> list[str]:
    """The schemes that some layer may have. Gives a `reason` to each layer that may have none of them."""
    schemes = _schemes(names, device, shrink=capped, symmetric=any(site.stacks for site in tunable))
    schemes = [scheme for scheme in schemes if any(not refusal(site, scheme) for site in tunable)] or schemes
    for site in tunable:
        reasons = [refusal(site, scheme) for scheme in schemes]
        if reasons and all(reasons):
            site.reason = reasons[0]
    return list(map(str, schemes))


def _metric(choice: object, model: nn.Module, batch: Batch) -> Metric:
    if isinstance(choice, Metric):
        return choice
    if isinstance(choice, str) and choice.lower() in METRICS:
        return METRICS[choice.lower()]()
    if choice is not None and not callable(choice):
        raise ThinbitError(f"metric: expected 'kl', 'relative', 'cosine' or a function, not {choice!r}.")
    with blaming("inputs[0]"):
        default = default_metric(batch.run(model))
    return default if choice is None else Custom(choice, default)


def check_batches(subject: Subject, batches: Sequence[Batch], sites: Sequence[Site]) -> dict[Batch, set[Site]]:
    """Makes sure that every batch gives something to compare. Returns the sites that each batch calls."""
    called = {}
    outputs = []

    def run(batch: Batch) -> None:
        outputs.append(subject.reference(batch))

    with bar("Running the float model", len(batches)) as advance:
        for index, batch in enumerate(batches):
            with blaming(f"inputs[{index}]"):
                called[batch] = set(capture(partial(run, batch), sites))
            if any(tensor.isnan().any() for tensor in float_tensors(outputs.pop()).values()):
                raise ThinbitError(f"inputs[{index}]: the float model's own output holds NaN. Check the batch.")
            advance()
    return called


def _not_held_out(calibration: Sequence[Batch], held_out: Sequence[Batch]) -> list[Batch]:
    """Calibrated weights fit their own data best, so verifying on it would flatter them."""

    def tensors(batch: Batch) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((batch.args, batch.kwargs)) if isinstance(leaf, Tensor)]

    def holds(batch: Batch, part: Batch) -> bool:
        """A single batch is held out by its second half."""
        pairs = list(zip(tensors(batch), tensors(part), strict=False))
        ends = [(whole[-len(end) :] if whole.dim() and end.dim() else whole, end) for whole, end in pairs]
        return bool(ends) and all(a.device == b.device and torch.equal(a, b) for a, b in ends)

    kept = [batch for batch in calibration if not any(holds(batch, part) for part in held_out)]
    if not kept:
        raise ThinbitError("calibration: holds only batches that must verify the plan. Give other ones than `inputs`.")
    return kept


def _run_all(batches: Sequence[Batch], model: nn.Module) -> None:
    for batch in batches:
        batch.run(model)
