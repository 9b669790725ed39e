"""Checking what autoquant is given, before any long work."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real

import torch
from torch import Tensor, nn

from thinbit.autotune.capture import capture
from thinbit.autotune.options import DEFAULT_SCHEMES, SMALL_SCHEMES
from thinbit.autotune.subject import Subject
from thinbit.compat.pytree import tree_leaves
from thinbit.errors import ThinbitError
from thinbit.formats.schemes import Scheme, parse
from thinbit.measure.batches import Batch, blaming
from thinbit.measure.divergence import KL, Custom, Metric, Relative, default_metric, float_tensors
from thinbit.nn.sites import Site
from thinbit.progress import bar

METRICS: dict[str, type[Metric]] = {"kl": KL, "relative": Relative}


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


def read_schemes(
    names: Iterable[str] | None, device: torch.device, *, shrink: bool, symmetric: bool = False
) -> list[Scheme]:
    """`symmetric` adds int4 without zero points to the defaults, since servers take no other for experts."""
    if names is None:
        names = [*DEFAULT_SCHEMES.get(device.type, ()), *(SMALL_SCHEMES if shrink else ())]
        names += [f"{name}:sym" for name in names if symmetric and name.startswith("int4")]
    elif isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    return [scheme for scheme in dict.fromkeys(map(parse, names)) if not scheme.is_float]


def read_metric(choice: object, model: nn.Module, batch: Batch) -> Metric:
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


def not_held_out(calibration: Sequence[Batch], held_out: Sequence[Batch]) -> list[Batch]:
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
