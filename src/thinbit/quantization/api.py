"""`thinbit.quantize`: applies one scheme or a plan in place, with or without calibration."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from thinbit.compilation.attach import forget_calls
from thinbit.errors import ThinbitError
from thinbit.measure.batches import Workload, batches_of, blaming
from thinbit.measure.device import checked_device
from thinbit.measure.divergence import default_metric
from thinbit.measure.modes import measuring
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.quantize import Choice, apply, choose, match, outcome, plain
from thinbit.nn.sites import Site, find_sites, listed, skipped_modules, unwrap
from thinbit.quantization.calibrate import Calibration, calibrate, changeable_modules
from thinbit.quantization.distill import distill
from thinbit.quantization.effort import Effort, checked_effort
from thinbit.quantization.scaling_sites import Changeable

UNCALIBRATED = "The plan was made with calibration. Without it the error is larger, and may pass the plan's budget."


def quantize(
    model: nn.Module,
    scheme: str | Plan,
    *,
    skip: Iterable[str] | str = (),
    embeddings: bool = False,
    calibration: Iterable[Any] | Workload | None = None,
    effort: str | None = None,
    search: bool = True,
    fold: bool = True,
    device: str | torch.device | None = None,
) -> Plan:
    """Quantizes the model's linear layers in place, and returns what was done to each.

    Args:
        scheme: One scheme such as "int8" or "fp8+fp8", or a `Plan`.
        skip: Whole dotted names or globs of modules to leave as they are, with everything inside them.
        embeddings: Also quantizes the embedding tables that no linear layer shares. That saves memory, not time.
        calibration: Real batches, or a function that runs the model. GPTQ then keeps each layer's output close
            on such inputs. The stored format is the same.
        effort: "fast" takes no data. "normal" calibrates block by block, and is the default with `calibration`.
            "best" rounds against the model's output and then distils, with backward passes through the whole model.
        search: Without calibration, tries several scales for each group. False takes the min-max scale, which is
            quicker and less accurate.
        fold: Lets calibration rescale a layer's input channels, as in AWQ and SmoothQuant, and fold the scales into
            the norm or layer before it. It also lets distillation train norms and biases. Turn it off to load an
            adapter that was trained on the float model.
        device: Where calibration computes. Each block goes there for its turn, and the model stays where it is.

    A call that fails leaves the model unchanged.
    """
    if device is not None and calibration is None:
        raise ThinbitError("device: says where calibration runs. Pass calibration=[...] too, or leave it out.")
    best = checked_effort(effort, has_data=calibration is not None) is Effort.best
    model, skip = unwrap(model), listed(skip)
    sites = find_sites(model, skip, embeddings=embeddings)
    forget_calls(model)  # an optimized model would keep its float weights alive
    wanted = match(scheme, sites)
    choices, notes = choose(wanted)
    stored_notes: list[str] = []
    calibrated = False
    if calibration is None:
        apply(choices, partial(plain, search=search))
        if choices and isinstance(scheme, Plan) and scheme.calibrated:
            stored_notes.append(UNCALIBRATED)
    elif choices:
        changeable = changeable_modules(model, sites, skipped_modules(model, skip)) if fold else {}
        result = _calibrated(model, choices, calibration, changeable, device, best=best)
        stored_notes, calibrated = result.describe(choices), result.reached(choices)
        result.apply(choices)
    elif any(site.quantized for site in sites):
        notes.append("Nothing was calibrated: the layers are already quantized. Start from the float model.")

    earlier = getattr(model, ATTRIBUTE, None)
    if not choices and earlier is not None and any(site.quantized for site in sites):
        plan = Plan.of(model)
    else:
        attention = scheme.attention if isinstance(scheme, Plan) else None
        layers = tuple(outcome(site, wanted.get(site)) for site in sites)
        plan = Plan(layers, notes=tuple(stored_notes), attention=attention, calibrated=calibrated)
        setattr(model, ATTRIBUTE, plan)
    return replace(plan, notes=(*plan.notes, *notes))


def _calibrated(
    model: nn.Module,
    choices: Mapping[Site, Choice],
    data: Iterable[Any] | Workload,
    changeable: Changeable,
    device: str | torch.device | None,
    *,
    best: bool,
) -> Calibration:
    device, home = None if device is None else checked_device(device), next(iter(choices)).weight.device
    if best and device is not None and device.type != home.type:
        raise ThinbitError(
            f"device: effort 'best' runs backward through the whole model, which is on {home}. Move the model to "
            f"{device}, or take effort 'normal', which goes there block by block."
        )
    with measuring(model, home):
        batches, metric = batches_of(model, data, "calibration"), None
        if best:
            with blaming("calibration[0]"):
                metric = default_metric(batches[0].run(model))
    schemes = {site: [chosen] for site, (chosen, _) in choices.items()}
    result = calibrate(model, schemes, batches, changeable, None if best else device, metric=metric)
    return distill(model, result, choices, batches, metric, changeable) if metric else result
