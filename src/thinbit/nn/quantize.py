"""Matching a scheme or a plan to a model's layers, and converting all of them or none."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError, explained, suggestion
from thinbit.formats.encoded import Encoded
from thinbit.formats.encoding import encode_weight
from thinbit.formats.schemes import Scheme, Spec, parse
from thinbit.kernels.gemm.registry import Route, describe
from thinbit.nn.convert import Transaction
from thinbit.nn.layers import Stored
from thinbit.nn.plan import Layer, Plan, describe_site
from thinbit.nn.sites import ON_REQUEST, Site
from thinbit.progress import bar

Choice = tuple[Scheme, Route]
"""A scheme, and the kernels to prefer for it."""
Quantizer = Callable[[Site, Spec], Encoded]
Changes = Iterable[tuple[nn.Parameter, Tensor]]
"""New values for parameters that stay in float."""


def plain(site: Site, spec: Spec, *, search: bool = True) -> Encoded:
    """Round-to-nearest, without calibration data."""
    return encode_weight(site.weight, spec, search=search)


def match(scheme: str | Plan, sites: Sequence[Site]) -> dict[Site, Layer]:
    """What a scheme or a plan asks of each site. A plan that gives a scheme to a site `ON_REQUEST` opens it."""
    if isinstance(scheme, Plan):
        return _match_plan(scheme, sites)
    name = str(parse(scheme))
    return {site: Layer(name=site.name, scheme=name) for site in sites}


def choose(wanted: Mapping[Site, Layer], *, values: bool = True) -> tuple[dict[Site, Choice], list[str]]:
    """The sites that have to change, and notes for the plan. Refuses what cannot be done, and changes nothing.

    Without `values`, the caller checks each weight once it has it.
    """
    choices: dict[Site, Choice] = {}
    notes = []
    for site, layer in wanted.items():
        chosen = parse(layer.scheme)
        if site.reason is not None:
            continue
        if site.quantized is None:
            if not chosen.is_float:
                if values:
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


def apply(choices: Mapping[Site, Choice], quantizer: Quantizer = plain, changes: Changes = ()) -> None:
    """Converts every site or none. Each float weight is let go before the next one is quantized."""
    with applying(choices, quantizer, changes):
        pass


@contextmanager
def applying(choices: Mapping[Site, Choice], quantizer: Quantizer = plain, changes: Changes = ()) -> Iterator[None]:
    """`apply`, undone if the block raises."""
    with Transaction(spill=True) as transaction:
        transaction.assign(changes)
        with bar("Quantizing", len(choices)) as advance:
            for site, (scheme, route) in choices.items():
                with naming_out_of_memory(site):
                    transaction.install(site, store(site, scheme, route, quantizer))
                advance()
        yield


def naming_out_of_memory(site: Site) -> AbstractContextManager[None]:
    advice = "The model is unchanged. Free some memory, or quantize on the CPU."
    return explained(f"{site.label}: out of memory", advice, torch.OutOfMemoryError, MemoryError)


def store(site: Site, scheme: Scheme, route: Route = (), quantizer: Quantizer = plain) -> list[Stored]:
    return [Stored.of(quantizer(each, scheme.weights), scheme, site.weight.dtype, route) for each in site.weights]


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
        if layer.shape and layer.shape != (shape := site.shape + site.kernel_size):
            raise ThinbitError(
                f"{site.label}: has shape {shape}, but the plan is for {layer.shape}. Use this model's own plan."
            )
        if parse(wanted.setdefault(site, layer).scheme) != parse(layer.scheme):
            raise ThinbitError(
                f"{layer.name}: the plan gives this weight both {wanted[site].scheme} and {layer.scheme}. Keep one."
            )
        if site.reason in ON_REQUEST and not parse(layer.scheme).weights.is_float:
            site.reason = None
    return wanted
