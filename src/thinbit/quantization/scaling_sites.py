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
from thinbit.quantization.blocks import Visit, first_input, version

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
    """Of every module with parameters of its own, in the order of their first calls."""
    outputs: list[Tensor] = field(default_factory=list)


class Probe:
    """Runs a block with rescaled parameters, beside what it computes with its own."""

    def __init__(self, visit: Visit) -> None:
        self._visit, self._before = visit, _trace(visit)
        self.complete = all(m in self._before.inputs for m in filter(_has_parameters, visit.block.modules()))
        """A part that did not run, such as an expert without tokens, might read the same channels on another input."""

    def links(self, changeable: Mapping[nn.Module, Site | None]) -> list[Link]:
        """`changeable` has the modules whose parameters may be rescaled, and their sites."""
        groups: dict[int, list[Site]] = {}
        for module, inputs in self._before.inputs.items():
            if (site := changeable.get(module)) is not None and len(inputs) == 1:
                groups.setdefault(id(inputs[0]), []).append(site)
        links: list[Link] = []
        order, block = list(self._before.inputs), self._visit.block
        for readers in groups.values() if self.complete else ():
            if not any(site in self._visit.moments for site in readers):
                continue
            taken = {link.source for link in links}
            earlier = [m for m in order[: order.index(readers[0].owner)] if m in changeable and m not in taken]
            candidates = [link for m in reversed(earlier) if (link := _candidate(block, m, changeable[m], readers))]
            if found := next((link for link in candidates[:TRIES] if self.holds({link: _random(link)})), None):
                links.append(found)
        return links

    def holds(self, scaled: Mapping[Link, Tensor]) -> bool:
        """Each scale is tried as the next power of two away from 1, which also shows a clamp that it would reach."""
        before, undo = self._before, dict[nn.Module, Tensor]()
        with ExitStack() as stack:
            for link, scales in scaled.items():
                exponents = scales.log2()
                trial = (exponents.sign() * exponents.abs().ceil()).exp2()
                stack.enter_context(_rescaled(link, trial))
                undo |= {site.owner: trial[link.channels] for site in link.readers}
            after = _trace(self._visit)
        if [len(inputs) for inputs in after.inputs.values()] != [len(inputs) for inputs in before.inputs.values()]:
            return False
        parents = {module for module in before.inputs if any(inner in undo for inner in module.modules())}
        for (module, expected), actual in zip(before.inputs.items(), after.inputs.values(), strict=True):
            if module in undo:
                if not expected[0].any() or not _same(actual[0] * undo[module].to(actual[0]), expected[0]):
                    return False
            elif module not in parents and not all(map(_same, actual, expected)):
                return False
        return 0 < len(before.outputs) == len(after.outputs) and all(map(_same, after.outputs, before.outputs))


def _candidate(block: nn.Module, source: nn.Module, site: Site | None, readers: list[Site]) -> Link | None:
    columns, weight, bias = readers[0].shape[1], source._parameters.get("weight"), source._parameters.get("bias")
    if site is None:
        fits = weight is not None and weight.shape == (columns,) and (bias is None or bias.shape == (columns,))
        return Link(source, None, readers, torch.arange(columns, device="cpu")) if fits else None
    rows = site.shape[0]
    if rows >= columns:  # of a fused layer, v and up come last
        return Link(source, site, readers, torch.arange(rows - columns, rows, device="cpu"))
    parent = next((module for module in block.modules() if source in module.children()), None)
    head = getattr(parent, "head_dim", None)
    if columns % rows or not isinstance(head, int) or rows % head:
        return None
    heads = torch.arange(rows, device="cpu").view(-1, head)
    return Link(source, site, readers, heads.repeat_interleave(columns // rows, 0).flatten())


def _random(link: Link) -> Tensor:
    signs = 2 * torch.randint(0, 2, (link.width,), generator=torch.Generator().manual_seed(0), device="cpu") - 1
    return torch.zeros_like(signs).index_copy_(0, link.channels, signs[link.channels]).float().exp2()


def _trace(visit: Visit) -> _Trace:
    trace, copies = _Trace(), dict[tuple[int, object], tuple[Tensor, Tensor]]()

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = trace.inputs.setdefault(module, [])
        # Siblings get the same copy, and holding the original keeps its id from being reused.
        for x in [first_input(args, kwargs)] if is_linear(module) else float_tensors((args, kwargs)).values():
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
    """Token by token, or one that is a thousand times as loud would hide the rest."""
    if actual.shape != expected.shape:
        return False
    return torch.equal(actual, expected) or bool(
        ((actual - expected).float().norm(dim=-1) <= TOLERANCE * expected.float().norm(dim=-1)).all()
    )


def _has_parameters(module: nn.Module) -> bool:
    return any(parameter is not None for parameter in module._parameters.values())


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    parameter = module._parameters[name]
    assert parameter is not None
    return parameter
