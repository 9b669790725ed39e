"""Applying one scheme, or a plan, to a model in place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from thinbit.errors import ThinbitError, first_line, suggestion
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme, parse
from thinbit.kernels.registry import Route, describe
from thinbit.nn.convert import Transaction
from thinbit.nn.layers import Stored
from thinbit.nn.plan import ATTRIBUTE, Layer, Plan, describe_site
from thinbit.nn.sites import Site, find_sites, unwrap
from thinbit.progress import bar

Choice = tuple[Scheme, Route]
"""A scheme, and the kernels to prefer for it."""


def quantize(model: nn.Module, scheme: str | Plan, *, skip: Iterable[str] | str = ()) -> Plan:
    """Quantizes the model's linear layers in place, and returns what was done to each.

    `scheme` is one scheme such as "int8" or "fp8+fp8", or a `Plan`. `skip` takes whole dotted names or globs, and
    leaves those modules and everything inside them as they are. A call that fails leaves the model unchanged.
    """
    model = unwrap(model)
    sites = find_sites(model, skip)
    wanted = match(scheme, sites)
    choices, notes = choose(wanted)
    apply(choices)

    earlier = getattr(model, ATTRIBUTE, None)
    if not choices and earlier is not None and any(site.quantized for site in sites):
        plan = Plan.of(model)
    else:
        attention = scheme.attention if isinstance(scheme, Plan) else None
        plan = Plan(tuple(outcome(site, wanted.get(site)) for site in sites), attention=attention)
        setattr(model, ATTRIBUTE, plan)
    return replace(plan, notes=(*plan.notes, *notes))


def match(scheme: str | Plan, sites: Sequence[Site]) -> dict[Site, Layer]:
    """What a scheme or a plan asks of each site."""
    if isinstance(scheme, Plan):
        return _match_plan(scheme, sites)
    name = str(parse(scheme))
    return {site: Layer(name=site.name, scheme=name) for site in sites}


def choose(wanted: Mapping[Site, Layer]) -> tuple[dict[Site, Choice], list[str]]:
    """The sites that have to change, and notes for the plan. Refuses what cannot be done, and changes nothing."""
    choices: dict[Site, Choice] = {}
    notes = []
    for site, layer in wanted.items():
        chosen = parse(layer.scheme)
        if site.reason is not None:
            continue
        if site.quantized is None:
            if not chosen.is_float:
                site.check_values()
                choices[site] = (chosen, layer.kernels)
        elif site.quantized.header.scheme != chosen:
            raise ThinbitError(
                f"{site.label}: is already {site.quantized.header.scheme}, and its float weight is gone. "
                f"To get {chosen}, start from the float model."
            )
        elif layer.kernels and layer.kernels != site.quantized.header.route:
            notes.append(f"{site.label} was already quantized, so it keeps its kernels.")
    return choices, notes


def apply(choices: Mapping[Site, Choice]) -> None:
    """Converts every site or none. Each float weight is let go before the next one is encoded."""
    with applying(choices):
        pass


@contextmanager
def applying(choices: Mapping[Site, Choice]) -> Iterator[None]:
    """`apply`, undone if the block raises."""
    with Transaction(spill=True) as transaction:
        with bar("Quantizing", len(choices)) as advance:
            for site, (scheme, route) in choices.items():
                try:
                    transaction.install(site, store(site, scheme, route))
                except (torch.OutOfMemoryError, MemoryError) as error:
                    raise ThinbitError(
                        f"{site.label}: out of memory ({first_line(error)}). The model is unchanged. "
                        "Free some memory, or quantize on the CPU."
                    ) from error
                advance()
        yield


def store(site: Site, scheme: Scheme, route: Route = ()) -> Stored:
    weight = site.weight
    return Stored.of(encode_weight(weight, scheme.weights), scheme, weight.dtype, route)


def outcome(site: Site, wanted: Layer | None) -> Layer:
    """The site's row in the plan, once it is converted."""
    layer = describe_site(site)
    if layer.reason is not None:
        return layer
    if site.quantized is None:
        return replace(layer, reason="not in the plan" if wanted is None else wanted.reason or "float was asked for")
    if wanted is not None and wanted.kernels and wanted.kernels != layer.kernels:
        return replace(layer, reason=f"the plan's kernels ({describe(wanted.kernels)}) cannot run it here")
    return layer


def _match_plan(plan: Plan, sites: Sequence[Site]) -> dict[Site, Layer]:
    by_name = {name: site for site in sites for name in site.names}
    wanted: dict[Site, Layer] = {}
    for layer in plan:
        site = by_name.get(layer.name)
        if site is None:
            hint = " Call thinbit.fuse first." if layer.name.endswith("_fused") else suggestion(layer.name, by_name)
            raise ThinbitError(f"{layer.name}: is in the plan but not in the model.{hint} Use this model's own plan.")
        if layer.shape and layer.shape != site.shape:
            raise ThinbitError(
                f"{site.label}: has shape {site.shape}, but the plan is for {layer.shape}. Use this model's own plan."
            )
        if parse(wanted.setdefault(site, layer).scheme) != parse(layer.scheme):
            raise ThinbitError(
                f"{layer.name}: the plan gives this weight both {wanted[site].scheme} and {layer.scheme}. Keep one."
            )
    return wanted
