"""Finding where a layer's input channels can be rescaled for free, in the norm or layer that makes them.

Nothing is assumed about the architecture: each candidate is tried on the block, which must compute the same.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.measure.batches import same_random_numbers
from thinbit.measure.divergence import float_tensors
from thinbit.nn.convert import set_data
from thinbit.nn.sites import Site, is_linear
from thinbit.rounding.blocks import Visit, first_input, version

TRIES = 2
TOLERANCE = 1e-3
"""The trial's scales are powers of two, so a true link changes no bit, and a false one changes a third."""


@dataclass(frozen=True, eq=False)
class Link:
    source: nn.Module
    """Has a `weight` and maybe a `bias`, each with one entry or row for each of its output channels."""
    source_site: Site | None
    readers: list[Site]
    channels: Tensor
    """For each input column of the readers, the source's channel. Grouped attention repeats them."""

    @property
    def width(self) -> int:
        return self.source_site.shape[0] if self.source_site else len(_parameter(self.source, "weight"))

    def factors(self, scales: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """What multiplies each float parameter, so that the source's channels come out divided by `scales`."""
        rows = self.source_site is not None and not self.source_site.transposed
        yield _parameter(self.source, "weight"), 1 / (scales[:, None] if rows else scales)
        if (bias := self.source._parameters.get("bias")) is not None:
            yield bias, 1 / scales
        columns = scales[self.channels.to(scales.device)]
        for site in self.readers:
            yield _parameter(site.owner, "weight"), columns[:, None] if site.transposed else columns


@dataclass
class _Trace:
    inputs: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """Of every module with parameters of its own, in the order of their first calls. Only linear layers' are kept."""
    outputs: list[Tensor] = field(default_factory=list)


def find_links(visit: Visit, changeable: Mapping[nn.Module, Site | None]) -> list[Link]:
    """`changeable` has the modules whose parameters may be rescaled, and their sites."""
    before = _trace(visit)
    # A part that did not run, such as an expert without tokens, might read the same channels on another input.
    if any(_has_parameters(module) and module not in before.inputs for module in visit.block.modules()):
        return []
    groups: dict[int, list[Site]] = {}
    for module, inputs in before.inputs.items():
        if (site := changeable.get(module)) is not None and len(inputs) == 1:
            groups.setdefault(id(inputs[0]), []).append(site)
    links: list[Link] = []
    for readers in groups.values():
        if not any(site in visit.moments for site in readers):
            continue
        order = list(before.inputs)
        taken = {link.source for link in links}
        earlier = [m for m in order[: order.index(readers[0].owner)] if m in changeable and m not in taken]
        candidates = [link for m in reversed(earlier) if (link := _candidate(visit.block, m, changeable[m], readers))]
        if found := next((link for link in candidates[:TRIES] if _holds(link, visit, before)), None):
            links.append(found)
    return links


def _candidate(block: nn.Module, source: nn.Module, site: Site | None, readers: list[Site]) -> Link | None:
    columns, weight, bias = readers[0].shape[1], source._parameters.get("weight"), source._parameters.get("bias")
    if site is None:
        fits = weight is not None and weight.shape == (columns,) and (bias is None or bias.shape == (columns,))
        return Link(source, None, readers, torch.arange(columns)) if fits else None
    rows = site.shape[0]
    if rows >= columns:  # of a fused layer, v and up come last
        return Link(source, site, readers, torch.arange(rows - columns, rows))
    parent = next((module for module in block.modules() if source in module.children()), None)
    head = getattr(parent, "head_dim", None)
    if columns % rows or not isinstance(head, int) or rows % head:
        return None
    return Link(
        source, site, readers, torch.arange(rows).view(-1, head).repeat_interleave(columns // rows, 0).flatten()
    )


def _holds(link: Link, visit: Visit, before: _Trace) -> bool:
    scales = torch.ones(link.width)
    random = torch.randint(0, 2, (link.width,), generator=torch.Generator().manual_seed(0))
    scales[link.channels] = 2.0 ** (2 * random - 1)[link.channels]
    with _rescaled(link, scales):
        after = _trace(visit)
    if [len(inputs) for inputs in after.inputs.values()] != [len(inputs) for inputs in before.inputs.values()]:
        return False
    readers = {site.owner for site in link.readers}
    for (module, expected), actual in zip(before.inputs.items(), after.inputs.values(), strict=True):
        if module in readers:
            if not expected[0].any():
                return False
            actual = [actual[0] * scales[link.channels].to(actual[0])]
        if not all(map(_same, actual, expected)):
            return False
    return 0 < len(before.outputs) == len(after.outputs) and all(map(_same, after.outputs, before.outputs))


def _trace(visit: Visit) -> _Trace:
    trace, copies = _Trace(), dict[tuple[int, object], tuple[Tensor, Tensor]]()

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = trace.inputs.setdefault(module, [])
        if is_linear(module):  # siblings get the same copy, and holding the original keeps its id from being reused
            x = first_input(args, kwargs)
            if (key := (id(x), version(x))) not in copies:
                copies[key] = x, x.clone()
            inputs.append(copies[key][1])

    with ExitStack() as stack:
        stack.enter_context(same_random_numbers(next(visit.block.parameters()).device))
        for module in filter(_has_parameters, visit.block.modules()):
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        if _has_parameters(visit.block):  # `rerun` calls its forward, and not its hooks
            trace.inputs[visit.block] = []
        trace.outputs = list(float_tensors(visit.rerun()).values())
    return trace


@contextmanager
def _rescaled(link: Link, scales: Tensor) -> Iterator[None]:
    originals = [(parameter, parameter.detach(), factor) for parameter, factor in link.factors(scales)]
    try:
        for parameter, data, factor in originals:
            set_data(parameter, data * factor.to(data))
        yield
    finally:
        for parameter, data, _ in originals:
            set_data(parameter, data)


def _same(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return torch.equal(actual, expected) or bool(
        (actual - expected).float().norm() <= TOLERANCE * expected.float().norm()
    )


def _has_parameters(module: nn.Module) -> bool:
    return any(parameter is not None for parameter in module._parameters.values())


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    parameter = module._parameters[name]
    assert parameter is not None
    return parameter
