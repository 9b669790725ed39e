"""Finding where AWQ or SmoothQuant scales can be folded: a norm or layer, and the layers that consume its output.

Nothing is assumed about the architecture: each candidate is tried on the block, whose results must not change.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.modules import own_parameters
from thinbit.measure.batches import same_random_numbers
from thinbit.measure.divergence import float_tensors
from thinbit.nn.convert import set_data
from thinbit.nn.sites import Site, is_linear
from thinbit.quantization.blocks import Visit, first_input, version

Changeable = Mapping[nn.Module, Site | None]
"""The modules whose parameters may be rescaled, and their sites."""
TRIES = 2
"""How many of the nearest earlier modules are tried as the producer."""
TOLERANCE = 1e-3
"""Trial scales are powers of two, so a valid group changes no bit, and an invalid one errs by about a third."""


@dataclass(frozen=True, eq=False)
class ScalingGroup:
    producer: nn.Module
    """Has a `weight` and maybe a `bias`, each with one entry or row for each of its output channels."""
    producer_site: Site | None
    consumers: list[Site]
    channels: Tensor
    """For each input column of the consumers, the producer's channel. Grouped-query attention repeats them."""

    @property
    def width(self) -> int:
        return self.producer_site.shape[0] if self.producer_site else len(_weight(self.producer))

    def factors(self, scales: Tensor) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """What multiplies each float parameter, so that the producer's channels come out divided by `scales`."""
        rows = self.producer_site is not None and not self.producer_site.transposed
        yield _weight(self.producer), 1 / (scales[:, None] if rows else scales)
        if (bias := own_parameters(self.producer).get("bias")) is not None:
            yield bias, 1 / scales
        columns = scales[self.channels.to(scales.device)]
        for site in self.consumers:
            yield _weight(site.owner), columns[:, None] if site.transposed else columns


@dataclass
class _Trace:
    inputs: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """Of every module with parameters of its own, in the order of their first calls."""
    outputs: list[Tensor] = field(default_factory=list)


class Probe:
    """Runs a block with rescaled parameters, and compares with what it computes unchanged."""

    def __init__(self, visit: Visit) -> None:
        self._visit, self._before = visit, _trace(visit)
        self.complete = all(m in self._before.inputs for m in filter(_has_parameters, visit.block.modules()))
        """Whether every part ran. One that did not, such as an idle expert, might consume the same channels."""

    def find_groups(self, changeable: Changeable) -> list[ScalingGroup]:
        if not self.complete:
            return []
        by_input: dict[int, list[Site]] = {}
        for module, inputs in self._before.inputs.items():
            if (site := changeable.get(module)) is not None and len(inputs) == 1:
                by_input.setdefault(id(inputs[0]), []).append(site)
        groups: list[ScalingGroup] = []
        order, block = list(self._before.inputs), self._visit.block
        for consumers in by_input.values():
            if not any(site in self._visit.hessians for site in consumers):
                continue
            taken = {group.producer for group in groups}
            earlier = [m for m in order[: order.index(consumers[0].owner)] if m in changeable and m not in taken]
            candidates = filter(None, (_candidate(block, m, changeable[m], consumers) for m in reversed(earlier)))
            for group in islice(candidates, TRIES):
                if self.is_equivalent({group: _random_scales(group)}):
                    groups.append(group)
                    break
        return groups

    def is_equivalent(self, scaled: Mapping[ScalingGroup, Tensor]) -> bool:
        """Each scale is tried as the next power of two away from 1, which also reveals a clamp that it would hit."""
        before = self._before
        undo: dict[nn.Module, Tensor] = {}
        with ExitStack() as stack:
            for group, scales in scaled.items():
                exponents = scales.log2()
                trial = (exponents.sign() * exponents.abs().ceil()).exp2()
                stack.enter_context(_rescaled(group, trial))
                undo |= {site.owner: trial[group.channels] for site in group.consumers}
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


def _candidate(block: nn.Module, producer: nn.Module, site: Site | None, consumers: list[Site]) -> ScalingGroup | None:
    columns = consumers[0].shape[1]
    if site is None:
        weight, bias = map(own_parameters(producer).get, ("weight", "bias"))
        fits = weight is not None and weight.shape == (columns,) and (bias is None or bias.shape == (columns,))
        return ScalingGroup(producer, None, consumers, torch.arange(columns, device="cpu")) if fits else None
    rows = site.shape[0]
    if rows >= columns:  # in a fused q/k/v or gate/up, v and up come last
        return ScalingGroup(producer, site, consumers, torch.arange(rows - columns, rows, device="cpu"))
    parent = next((module for module in block.modules() if producer in module.children()), None)
    head = getattr(parent, "head_dim", None)
    if columns % rows or not isinstance(head, int) or rows % head:
        return None
    heads = torch.arange(rows, device="cpu").view(-1, head)
    return ScalingGroup(producer, site, consumers, heads.repeat_interleave(columns // rows, 0).flatten())


def _random_scales(group: ScalingGroup) -> Tensor:
    signs = 2 * torch.randint(0, 2, (group.width,), generator=torch.Generator().manual_seed(0), device="cpu") - 1
    return torch.zeros_like(signs).index_copy_(0, group.channels, signs[group.channels]).float().exp2()


def _trace(visit: Visit) -> _Trace:
    trace = _Trace()
    copies: dict[tuple[int, object], tuple[Tensor, Tensor]] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = trace.inputs.setdefault(module, [])
        # Siblings get the same copy, and holding the original keeps its id from being reused.
        for x in [first_input(args, kwargs)] if is_linear(module) else float_tensors((args, kwargs)).values():
            if (key := (id(x), version(x))) not in copies:
                copies[key] = x, x.clone()
            inputs.append(copies[key][1])

    with ExitStack() as stack:
        stack.enter_context(same_random_numbers(next(visit.block.parameters()).device))
        for module in filter(_has_parameters, visit.block.modules()):
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        if _has_parameters(visit.block):  # `rerun` calls its forward, and not its hooks
            trace.inputs[visit.block] = []
        trace.outputs = list(float_tensors(visit.rerun()).values())
    return trace


@contextmanager
def _rescaled(group: ScalingGroup, scales: Tensor) -> Iterator[None]:
    originals = [(parameter, parameter.detach(), factor) for parameter, factor in group.factors(scales)]
    try:
        for parameter, data, factor in originals:
            set_data(parameter, data * factor.to(data))
        yield
    finally:
        for parameter, data, _ in originals:
            set_data(parameter, data)


def _same(actual: Tensor, expected: Tensor) -> bool:
    """Token by token, or one with a thousand times the norm would hide the rest."""
    if actual.shape != expected.shape:
        return False
    close = (actual - expected).float().norm(dim=-1) <= TOLERANCE * expected.float().norm(dim=-1)
    return torch.equal(actual, expected) or bool(close.all())


def _has_parameters(module: nn.Module) -> bool:
    return any(parameter is not None for parameter in own_parameters(module).values())


def _weight(module: nn.Module) -> nn.Parameter:
    parameter = own_parameters(module)["weight"]
    assert parameter is not None
    return parameter
