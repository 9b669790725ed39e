"""The sentences that say why a layer, or the whole model, stays in float, and why a size cap cannot be met."""

from collections.abc import Container, Sequence

from thinbit.autotune.job import Job, Size
from thinbit.autotune.options import Menu, Option
from thinbit.autotune.search import Space
from thinbit.autotune.sensitivity import Estimates
from thinbit.nn.sites import Site

NO_SMALLER_PLAN = "Kept float: no smaller plan was found inside the budget."


def why_too_large(space: Space, size: Size, *, ran_out: bool, estimated: bool = True) -> str:
    return why_cap_is_missed(size, size.float_bytes - space.most_saved_bytes(estimated=estimated), ran_out=ran_out)


def why_cap_is_missed(size: Size, smallest: int, *, ran_out: bool = False) -> str:
    cap = int(size.float_bytes + size.spare_bytes)
    if ran_out:
        return f"time_limit: ran out before a plan of at most {cap:,} bytes was found. Raise it, or run again."
    if smallest > cap and size.bits is not None:
        return (
            f"bits: {size.bits:g} allows {cap:,} bytes, and the smallest plan takes {smallest:,}. Raise it, offer "
            "smaller schemes, or skip the layers that the inputs never reach."
        )
    if smallest > cap:
        return (
            f"max_bytes: {cap:,} is less than the smallest plan, {smallest:,} bytes. Raise it, or give inputs that "
            "reach more layers."
        )
    argument = "max_bytes" if size.bits is None else "bits"
    return f"{argument}: no plan of at most {cap:,} bytes stays inside the budget. Raise one of them."


def why_no_plan(space: Space, *, cut_short: bool) -> str:
    if cut_short:
        return "Kept float: time ran out before a faster plan was found."
    if space.options():
        return "Kept float: no faster plan stays inside the budget."
    return "Kept float: no scheme is faster than float here, on the layers whose error can be measured."


def why_float_won(speed: float, job: Job) -> str:
    eager = job.subject.device.type == "cuda" and not job.optimized and not job.fused_step
    hint = " If the GPU waits for the host, try thinbit.optimize(model, 'auto', inputs=...)." if eager else ""
    return f"Kept float: the best plan inside the budget is not faster as a whole ({speed:.2f}x float's speed).{hint}"


def why_layer_is_float(
    site: Site,
    job: Job,
    captured: Container[Site],
    menu: Menu | None,
    offered: Sequence[Option] | None,
    estimates: Estimates,
) -> str | None:
    """The first stage that ruled the site out. None if the solver may quantize it."""
    if site.reason:
        return site.reason
    if site not in captured:
        return "the workload never calls it"
    if menu is None or not menu.options:
        return "no scheme was timed for it"
    if site not in job.reached:
        return "the inputs never call it, so its error is unknown"
    if not offered:
        return "no scheme is faster than float"
    if site in estimates.unseen:
        return "no output that is compared depends on it"
    if not any(option in estimates.errors for option in offered):
        return "time ran out before its error was measured"
    return None
