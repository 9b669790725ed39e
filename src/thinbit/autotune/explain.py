"""The plan's rows and notes: what was chosen, and why anything stayed in float."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import torch

from thinbit.autotune.options import Menu, Option
from thinbit.autotune.search import Space
from thinbit.autotune.stopwatch import Stopwatch
from thinbit.autotune.verify import Verified
from thinbit.nn.plan import Layer, describe_site
from thinbit.nn.sites import Site


def search_notes(stopwatch: Stopwatch, *, cut_short: bool, unverified: bool) -> list[str]:
    notes = [f"The kernel {name} failed and was left out ({failure})." for name, failure in stopwatch.failures.items()]
    if unverified:
        notes.append("The input that chose the plan also verified it. Give two or more batches to hold one out.")
    if cut_short:
        notes.append("The time limit cut the search short. Timings are cached, so another run gets further.")
    if stopwatch.cache.write_error:
        notes.append(f"Timings could not be kept in {stopwatch.cache.folder} ({stopwatch.cache.write_error}).")
    return notes


def why_too_large(space: Space, float_bytes: int, bits: float | None, ran_out: bool, *, priced: bool = True) -> str:
    """`bits` is given if the cap came from it."""
    cap, smallest = int(float_bytes + space.spare_bytes), float_bytes - space.most_saved_bytes(priced=priced)
    if ran_out:
        return f"time_limit: ran out before a plan of at most {cap:,} bytes was found. Raise it, or run again."
    if smallest > cap and bits is not None:
        return (
            f"bits: {bits:g} allows {cap:,} bytes, and the smallest plan takes {smallest:,}. Raise it, offer smaller "
            "schemes, or skip the layers that the inputs never reach."
        )
    if smallest > cap:
        return (
            f"max_bytes: {cap:,} is less than the smallest plan, {smallest:,} bytes. Raise it, or give inputs that "
            "reach more layers."
        )
    argument = "max_bytes" if bits is None else "bits"
    return f"{argument}: no plan of at most {cap:,} bytes stays inside the budget. Raise one of them."


def why_float(space: Space, best: Verified | None, speed: float, device: torch.device, *, cut_short: bool) -> str:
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
