"""`thinbit.quantize`: applies one scheme or a plan in place, with or without calibration."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from thinbit.errors import ThinbitError
from thinbit.measure.batches import Workload, batches_of, same_random_numbers
from thinbit.measure.device import checked_device
from thinbit.measure.modes import evaluating, uncompiled
from thinbit.nn.plan import ATTRIBUTE, Plan
from thinbit.nn.quantize import apply, choose, match, outcome, plain
from thinbit.nn.sites import find_sites, listed, skipped_modules, unwrap
from thinbit.quantization.calibrate import calibrate, changeable_modules

UNCALIBRATED = "The plan was made with calibration. Without it the error is larger, and may pass the plan's budget."


def quantize(
    model: nn.Module,
    scheme: str | Plan,
    *,
    skip: Iterable[str] | str = (),
    embeddings: bool = False,
    calibration: Iterable[Any] | Workload | None = None,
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
        search: Without calibration, tries several scales for each group. False takes the min-max scale, which is
            quicker and less accurate.
        fold: Lets calibration rescale a layer's input channels, as in AWQ and SmoothQuant, and fold the scales into
            the norm or layer before it. Turn it off to load an adapter that was trained on the float model.
        device: Where calibration computes. Each block goes there for its turn, and the model stays where it is.

    A call that fails leaves the model unchanged.
    """
    if device is not None and calibration is None:
        raise ThinbitError("device: says where calibration runs. Pass calibration=[...] too, or leave it out.")
    model, skip = unwrap(model), listed(skip)
    sites = find_sites(model, skip, embeddings=embeddings)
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
        with evaluating(model), uncompiled(), same_random_numbers(next(iter(choices)).weight.device):
            batches = batches_of(model, calibration, "calibration")
        schemes = {site: [chosen] for site, (chosen, _) in choices.items()}
        result = calibrate(model, schemes, batches, changeable, None if device is None else checked_device(device))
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
