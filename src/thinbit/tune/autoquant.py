"""The five steps in order, and the plan that reports them."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.device import name_of
from thinbit.measure.divergence import KL, Custom, Metric, Relative, default_metric, float_tensors
from thinbit.nn.fuse import sibling_sites
from thinbit.nn.plan import ATTRIBUTE, Layer, Plan, Result, describe_site
from thinbit.nn.quantize import apply
from thinbit.nn.sites import Site, find_sites, model_bytes, unwrap
from thinbit.progress import bar
from thinbit.tune import sensitivity
from thinbit.tune.batches import Batch, Workload, blaming, hold_out, read_batches, record_batches, same_random_numbers
from thinbit.tune.capture import capture
from thinbit.tune.options import DEFAULT_SCHEMES, SMALL_SCHEMES, Menu, Option, time_options
from thinbit.tune.search import MIN_GAIN, Space
from thinbit.tune.stopwatch import Stopwatch
from thinbit.tune.subject import Clock, Subject, evaluating, uncompiled
from thinbit.tune.verify import FLOAT, Verified, Verifier, time_plans

METRICS: dict[str, type[Metric]] = {"kl": KL, "relative": Relative}
HUGE_BUDGET = 1e30
"""Its square still fits a float."""


def autoquant(
    model: nn.Module,
    inputs: Iterable[Any] | Workload,
    *,
    budget: float = 0.02,
    metric: str | Callable[[Any, Any], float] | None = None,
    workload: Workload | None = None,
    max_bytes: int | None = None,
    time_limit: float | None = None,
    schemes: Iterable[str] | None = None,
    skip: Iterable[str] | str = (),
) -> Plan:
    """Finds the fastest scheme for each layer that keeps the model's error inside `budget`, and applies it in place.

    Args:
        inputs: Real batches, each a tensor, a tuple of arguments or a dict of keyword arguments. Half of them
            choose the plan and the other half verify it. Or a function that runs the model: its calls are recorded.
        budget: The most error allowed at the model's output. `math.inf` lifts it.
        metric: "kl", "relative", or `function(float_output, output) -> error`. The default is mean KL in nats per
            token if the output has `logits`, and relative error otherwise.
        workload: A function that runs the model the way it should be fast, if that differs from `inputs`.
        max_bytes: A cap on the size of the model's parameters and buffers. Meeting it comes before speed.
        time_limit: Seconds after which the search stops widening. Verification always runs, so it can take longer.
        schemes: The schemes to choose from. The default is those with fast kernels on the model's device.
        skip: Whole dotted names or globs of modules to leave in float.

    If no plan is faster than float, the model stays in float and the plan says so. A call that fails leaves the
    model unchanged.
    """
    check_numbers(budget=budget, max_bytes=max_bytes, time_limit=time_limit)
    if workload is not None and not callable(workload):
        raise ThinbitError(f"workload: expected a function of the model, got {type(workload).__name__}.")
    clock, model = Clock(time_limit), unwrap(model)
    sites = find_sites(model, skip)
    tunable, device = open_sites(model, sites)
    float_bytes = model_bytes(model)
    spare_bytes = math.inf if max_bytes is None else max_bytes - float_bytes
    candidates = _schemes(schemes, device, shrink=spare_bytes < 0)

    with evaluating(model), same_random_numbers(device), uncompiled():
        batches = record_batches(model, inputs) if callable(inputs) else read_batches(inputs)
        work = workload or (inputs if callable(inputs) else partial(_run_all, batches))
        subject = Subject(model, device, _metric(metric, model, batches[0]), clock)
        fit, held_out = hold_out(batches, model)
        called = check_batches(subject, batches if len(batches) > 1 else fit + held_out, tunable)
        with bar("Capturing shapes"), blaming("inputs" if workload is None else "workload"):
            usage = capture(partial(work, model), tunable)

        stopwatch = Stopwatch(device, clock)
        menus = time_options(usage, candidates, stopwatch)
        # The error of a layer that only the workload calls could not be priced.
        judged = [site for site in menus if any(site in called[batch] for batch in fit)]
        siblings = sibling_sites(model, tunable)
        offered = Space({site: menus[site] for site in judged}, siblings, spare_bytes).options()
        unseen: set[Site] = set()
        if math.isinf(budget):
            for option in (option for options in offered.values() for option in options):
                option.error = 0.0
        else:
            unseen = sensitivity.price(subject, {site: offered.get(site, []) for site in judged}, fit)
        space = Space({site: menus[site] for site in judged if site not in unseen}, siblings, spare_bytes)
        cut_short = stopwatch.ran_out or clock.left(sensitivity.TIME_SHARE) <= 0

        limit = budget if math.isinf(budget) else min(budget, HUGE_BUDGET)
        verifier = Verifier(subject, space, limit, fit, held_out or fit, own_workload=workload is not None)
        mixed = verifier.mixed()
        found = {"mixed": mixed, "uniform": verifier.uniform(mixed)}
        plans = {name: plan for name, plan in found.items() if plan and space.worthwhile(plan.assignment)}
        if spare_bytes < 0 and not plans:
            raise ThinbitError(_why_too_large(space, float_bytes, cut_short or clock.left() <= 0))
    with evaluating(model):
        seconds = time_plans(subject, partial(work, model), plans)

    winner = min(plans, key=seconds.__getitem__, default="float")
    notes = search_notes(stopwatch, cut_short=cut_short, unverified=not held_out)
    if spare_bytes >= 0 and seconds[winner] > seconds["float"] * (1 - MIN_GAIN):
        speed = seconds["float"] / seconds[winner]
        notes.append(_why_float(space, plans.get(winner), speed, device, cut_short=cut_short))
        winner = "float"
    chosen = plans.get(winner, FLOAT)
    if winner == "uniform" and "mixed" in plans:
        notes.append("One scheme for every layer was faster as a whole than each layer's own winner.")
    elif winner != "float" and seconds[winner] > seconds["float"]:
        notes.append("This plan is slower than float, which does not fit in max_bytes.")

    lost = bool(plans) and not chosen.assignment
    reasons = {site: why_layer_is_float(site, usage, menus, judged, offered.get(site), lost=lost) for site in sites}
    reasons |= dict.fromkeys(unseen & offered.keys(), "no output that is compared depends on it")
    subject.forget_encoded()
    apply({site: option.choice for site, option in chosen.assignment.items()})
    result = Result(
        device=name_of(device),
        metric=subject.metric.name,
        budget=float(budget) if math.isfinite(budget) else None,
        error=chosen.error if math.isfinite(chosen.error) else None,
        seconds=seconds[winner],
        float_seconds=seconds["float"],
        bytes=model_bytes(model),
        float_bytes=float_bytes,
        kernels_timed=stopwatch.timed,
    )
    scale = verifier.bias if math.isfinite(budget) else None
    layers = (plan_row(site, menus.get(site), chosen, reasons[site], scale, subject.metric.power) for site in sites)
    plan = Plan(tuple(layers), result, tuple(notes))
    setattr(model, ATTRIBUTE, plan)
    return plan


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


def _schemes(names: Iterable[str] | None, device: torch.device, *, shrink: bool) -> list[Scheme]:
    if names is None:
        names = (*DEFAULT_SCHEMES.get(device.type, ()), *(SMALL_SCHEMES if shrink else ()))
    elif isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    return [scheme for scheme in dict.fromkeys(map(parse, names)) if not scheme.is_float]


def _metric(choice: object, model: nn.Module, batch: Batch) -> Metric:
    if isinstance(choice, str) and choice.lower() in METRICS:
        return METRICS[choice.lower()]()
    if choice is not None and not callable(choice):
        raise ThinbitError(f"metric: expected 'kl', 'relative' or a function, not {choice!r}.")
    with blaming("inputs[0]"):
        default = default_metric(batch.run(model))
    return default if choice is None else Custom(choice, default)


def check_batches(subject: Subject, batches: Sequence[Batch], sites: Sequence[Site]) -> dict[Batch, set[Site]]:
    """Makes sure that every batch gives something to compare. Returns the sites that each batch calls."""
    called, outputs = {}, []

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


def _run_all(batches: Sequence[Batch], model: nn.Module) -> None:
    for batch in batches:
        batch.run(model)


def search_notes(stopwatch: Stopwatch, *, cut_short: bool, unverified: bool) -> list[str]:
    notes = [f"The kernel {name} failed and was left out ({failure})." for name, failure in stopwatch.failures.items()]
    if unverified:
        notes.append("The input that chose the plan also verified it. Give two or more batches to hold one out.")
    if cut_short:
        notes.append("The time limit cut the search short. Timings are cached, so another run gets further.")
    if stopwatch.cache.write_error:
        notes.append(f"Timings could not be kept in {stopwatch.cache.folder} ({stopwatch.cache.write_error}).")
    return notes


def _why_too_large(space: Space, float_bytes: int, ran_out: bool) -> str:
    cap, smallest = int(float_bytes + space.spare_bytes), float_bytes - space.most_saved_bytes()
    if ran_out:
        return f"time_limit: ran out before a plan of at most {cap:,} bytes was found. Raise it, or run again."
    if smallest > cap:
        return (
            f"max_bytes: {cap:,} is less than the smallest plan, {smallest:,} bytes. Raise it, or give inputs that "
            "reach more layers."
        )
    return f"max_bytes: no plan of at most {cap:,} bytes stays inside the budget. Raise one of them."


def _why_float(space: Space, best: Verified | None, speed: float, device: torch.device, *, cut_short: bool) -> str:
    if best is None and cut_short:
        return "Kept float: time ran out before a faster plan was found."
    if best is None:
        if space.options():
            return "Kept float: no faster plan stays inside the budget."
        return "Kept float: no scheme is faster than float here, on the layers whose error can be measured."
    hint = " If the GPU waits for the host, pass a workload that replays a CUDA graph." if device.type == "cuda" else ""
    return f"Kept float: the best plan inside the budget is not faster as a whole ({speed:.2f}x float's speed).{hint}"


def why_layer_is_float(
    site: Site,
    usage: Container[Site],
    menus: Mapping[Site, Menu],
    judged: Container[Site],
    options: Sequence[Option] | None,
    *,
    lost: bool,
) -> str:
    if site.reason:
        return site.reason
    if site not in usage:
        return "the workload never calls it"
    if site not in menus or not menus[site].options:
        return "no scheme was timed for it"
    if site not in judged:
        return "the inputs never call it, so its error is unknown"
    if not options:
        return "no scheme is faster than float"
    if all(option.error is None for option in options):
        return "time ran out before its error was measured"
    return "the whole model was not faster" if lost else "its gain is not worth its error"


def plan_row(site: Site, menu: Menu | None, chosen: Verified, reason: str, scale: float | None, power: int) -> Layer:
    layer, option = describe_site(site), chosen.assignment.get(site)
    float_time = menu.float_microseconds if menu else None
    if option is None:
        return replace(layer, microseconds=float_time, float_microseconds=float_time, reason=reason)
    error = None if scale is None or option.error is None else (option.error * scale) ** (1 / power)
    return replace(layer, microseconds=option.microseconds, float_microseconds=float_time, error=error)
