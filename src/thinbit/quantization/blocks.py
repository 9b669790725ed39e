"""Running the float model over the batches one block at a time, whatever its architecture.

For each block, every batch goes through the model's own forward again. Finished blocks return their cached
outputs without computing, and the run stops at the next unfinished one. Only a chain's latest output is kept.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat import modules
from thinbit.compat.tensors import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from thinbit.measure.batches import Batch, blaming, fresh, same_random_numbers
from thinbit.nn.experts import is_experts
from thinbit.nn.pointwise import features_last, is_pointwise
from thinbit.nn.sites import Site, is_linear
from thinbit.quantization.experts import ExpertInputs
from thinbit.quantization.hessian import Hessian

Importance = Callable[[Site, Batch, int], Tensor | None]
"""A weight for each token of a layer's input, in one of a batch's calls to it."""


@dataclass(eq=False)
class Visit:
    """A block that has seen every batch. It is on `device` until the next visit, unless it is a lone layer."""

    block: nn.Module
    sites: list[Site]
    device: torch.device
    rerun: Callable[[], Any]
    """Repeats its first call. Returns its output, and its list and dict arguments, which it may edit."""
    hessians: dict[Site, Hessian] = field(default_factory=dict)
    """A site that the batches never called has none."""
    experts: dict[Site, ExpertInputs] = field(default_factory=dict)


@dataclass
class _Output:
    block: nn.Module
    leaves: list[Any]
    structure: TreeSpec
    evicted: set[int] = field(default_factory=set)

    def evict(self, unwanted: Sequence[bool]) -> None:
        """Replaces tensors by NaN, which shows up if anything but the next block reads them."""
        for index, leaf in enumerate(self.leaves):
            if unwanted[index] and isinstance(leaf, Tensor) and leaf.is_floating_point():
                self.leaves[index] = leaf.new_full((), torch.nan).expand(leaf.shape)
                self.evicted.add(index)

    def copies(self) -> list[Any]:
        """Copies, since the model may change them in place."""
        return [
            leaf.clone() if isinstance(leaf, Tensor) and index not in self.evicted else leaf
            for index, leaf in enumerate(self.leaves)
        ]


class _Caching(Enum):
    """Which outputs of a chain of blocks stay cached. Each is tried in turn, until the model runs with it."""

    LATEST = 0
    NOT_PASSED_ON = 1
    """Also those that the next block did not take as its input."""
    NOTHING = 2


class _Stop(BaseException):
    """Ends a run early. The model's own `except Exception` must not catch it."""


class _CacheMiss(BaseException):
    """The model needs something that the cached outputs do not hold."""


class BlockRunner:
    def __init__(
        self,
        model: nn.Module,
        sites: Sequence[Site],
        batches: Sequence[Batch],
        device: torch.device | None,
        importance: Importance,
    ) -> None:
        """`device` is where each block is moved for its turn. None leaves it where it is."""
        self.model, self.batches, self.device = model, batches, device
        self.pending = dict.fromkeys(sites)
        self._importance = importance
        self._site_calls: Counter[Site] = Counter()
        self._caching = _Caching.LATEST
        site_of = {module: site for site in sites for module in filter(is_layer, site.modules)}
        layers = [each for each in model.modules() if each in site_of or (is_layer(each) and not is_pointwise(each))]
        self._list_of = _find_blocks(model, set(layers))
        self._sites_of = {
            block: list(dict.fromkeys(site_of[module] for module in block.modules() if module in site_of))
            for block in (*self._list_of, *layers)
        }
        self._site_of = site_of
        self._cache: dict[Batch, list[_Output]] = {batch: [] for batch in batches}
        """The outputs of finished blocks, for each batch that has blocks left to reach."""
        self._visit: Visit | None = None
        self._moved = ExitStack()
        self._batch: Batch | None = None
        self._calls = 0
        self._inside = False
        self._reached = False
        """Whether this batch has come to the visit's block."""
        self._returned: list[Any] = []
        """The leaves of the last block's output, as the model received them."""
        self._last_input: tuple[Tensor, object, Hessian] | None = None

    @property
    def is_caching(self) -> bool:
        return self._caching is not _Caching.NOTHING

    def run(
        self, finish: Callable[[Visit], None], advance: Callable[[float], None], in_time: Callable[[], bool]
    ) -> None:
        """Calls `finish` once for each block. What `advance` is given adds up to the number of weights."""
        with ExitStack() as stack:
            for block in self._sites_of:
                stack.enter_context(_wrapped(block, partial(self._call, block)))
            for module, site in self._site_of.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._on_input, site), with_kwargs=True))
            while self.pending and self._cache and in_time():
                with self._moved:
                    if visit := self._next_visit(advance):
                        finish(visit)
                        for site in visit.sites:
                            del self.pending[site]

    def _next_visit(self, advance: Callable[[float], None]) -> Visit | None:
        self._visit, ended = None, []
        for index, batch in enumerate(self.batches):
            if batch in self._cache:
                with blaming(f"calibration[{index}]"):
                    try:
                        if self._runs_to_the_end(batch):
                            self._cache[batch].clear()
                            ended.append(batch)
                    except _CacheMiss:
                        self._caching = _Caching(self._caching.value + 1)
                        self._cache = {batch: [] for batch in self._cache}
                        return None
            if self._visit is not None:
                advance(sum(site.size for site in self._visit.sites) / len(self.batches))
        for batch in ended:
            del self._cache[batch]
        return self._visit

    def _runs_to_the_end(self, batch: Batch) -> bool:
        self._batch, self._calls, self._reached = batch, 0, False
        self._site_calls.clear()
        replaying = bool(self._cache[batch])
        try:
            with same_random_numbers(self.device or next(self.model.parameters()).device):
                batch.run(self.model)
        except _Stop:
            return False
        except Exception as error:
            if replaying and not isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise _CacheMiss from None  # if the fault is the batch's own, it comes back
            raise
        finally:
            self._batch = self._last_input = None
            self._inside, self._returned = False, []
        return True

    def _call(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None or self._inside:
            return forward(*args, **kwargs)
        cached = self._cache[self._batch]
        self._calls += 1
        if self._calls <= len(cached):
            return self._replay(cached[self._calls - 1], block)
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if len(cached) > 1 and any(tensor.is_floating_point() and tensor.isnan().any() for tensor in inputs):
            raise _CacheMiss
        visit = self._enter(block, forward, (args, kwargs))
        home = inputs[0].device if inputs else None
        if visit is not None and is_layer(block):
            self._accumulate(visit, self._site_of[block], args, kwargs)
            if len(self.pending) == 1:  # nothing needs its output, which for a head is the largest of all
                raise _Stop

        self._inside = True
        try:
            moves = visit is not None and not is_layer(block) and self.device not in (None, home)
            output = _call_on(self.device, home, forward, (args, kwargs)) if moves else forward(*args, **kwargs)
        finally:
            self._inside, self._last_input = False, None
        if self.is_caching:
            if list(map(id, tree_leaves((args, kwargs)))) != list(map(id, leaves)):
                raise _CacheMiss  # it wrote to a list or dict, which replaying its output would not do
            if cached and self._list_of.get(cached[-1].block, self) is self._list_of.get(block):
                passed = [any(leaf is tensor for tensor in inputs) for leaf in self._returned]
                cached[-1].evict([self._caching is _Caching.LATEST or each for each in passed])
            self._returned, structure = tree_flatten(output)
            cached.append(_Output(block, tree_map_only(Tensor, Tensor.clone, self._returned), structure))
        return output

    def _replay(self, output: _Output, block: nn.Module) -> Any:
        if output.block is not block:
            raise _CacheMiss
        self._returned = output.copies()
        return tree_unflatten(self._returned, output.structure)

    def _enter(self, block: nn.Module, forward: Callable[..., Any], arguments: Any) -> Visit | None:
        """The visit, if this call is part of it."""
        sites = [site for site in self._sites_of[block] if site in self.pending]
        if sites and self._visit is None:
            device = self.device or sites[0].weight.device
            # A lone layer stays: its weight may be the embedding's too.
            self._moved.enter_context(_on(block, None if is_layer(block) else self.device))
            self._visit = Visit(block, sites, device, partial(_rerun, forward, fresh(_to(arguments, self.device))))
        if self._visit is None or self._visit.block is block:
            self._reached = self._visit is not None
            return self._visit
        if sites or (self._reached and len(self._visit.sites) == len(self.pending)):
            raise _Stop
        return None

    def _on_input(self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._inside and self._visit is not None and site in self._visit.sites:
            self._accumulate(self._visit, site, args, kwargs)

    def _accumulate(self, visit: Visit, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert self._batch is not None
        importance = self._importance(site, self._batch, self._site_calls[site])
        self._site_calls[site] += 1
        if site.stacks:
            if site not in visit.experts:
                visit.experts[site] = ExpertInputs(site, visit.device)
            visit.experts[site].add(args, kwargs, importance, self._batch.mask)
            return
        x = first_input(args, kwargs)
        if self._last_input is not None:  # siblings such as q, k and v share a Hessian, which takes x only once
            last, last_version, hessian = self._last_input
            if last is x and last_version == version(x) and visit.hessians.setdefault(site, hessian) is hessian:
                return
        if site not in visit.hessians:
            visit.hessians[site] = Hessian(site.shape[1], self.device or site.weight.device)
        tokens = features_last(site.owner, x)
        real = self._batch.real_tokens(tokens.shape[:-1]) if x.dim() > 2 else None
        rows, kept = tokens.reshape(-1, site.shape[1]), slice(None) if real is None else real.flatten().to(x.device)
        if importance is None or len(importance) != len(rows):
            visit.hessians[site].add(rows[kept])
        else:
            visit.hessians[site].add_by_importance(rows[kept], importance[kept])
        self._last_input = x, version(x), visit.hessians[site]


def is_layer(module: nn.Module) -> bool:
    """A linear layer, a pointwise convolution, or a layer of experts."""
    return is_linear(module) or is_pointwise(module) or is_experts(module)


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    x: Tensor = args[0] if args else next(iter(kwargs.values()))
    return x


def version(x: Tensor) -> object:
    """Equal between two calls only if `x` was not written to. Inference mode keeps no count, so there it never is."""
    return object() if x.is_inference() else modules.version(x)


def _find_blocks(model: nn.Module, layers: Container[nn.Module]) -> dict[nn.Module, nn.Module]:
    """Each member of the outermost lists of layers, and its list. A model without any is one block."""
    blocks: dict[nn.Module, nn.Module] = {}

    def holds_layers(module: nn.Module) -> bool:
        return any(each in layers for each in module.modules())

    def search(module: nn.Module) -> None:
        members = [each for each in module.children() if each not in layers and holds_layers(each)]
        listed = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(members) > 1)
        for member in members:
            if listed and not isinstance(member, nn.ModuleList | nn.ModuleDict):
                blocks[member] = module
            else:
                search(member)

    search(model)
    return blocks or {model: model}


def _rerun(forward: Callable[..., Any], arguments: Any) -> Any:
    arguments = fresh(arguments)
    args, kwargs = arguments
    return forward(*args, **kwargs), _containers(arguments)


def _call_on(device: torch.device | None, home: torch.device | None, forward: Callable[..., Any], given: Any) -> Any:
    """Moving copies the lists and dicts among the arguments, so what the block writes to them is copied back."""
    moved = _to(given, device)
    before = [tree_leaves(container) for container in _containers(moved)]
    output = forward(*moved[0], **moved[1])
    for original, written, leaves in zip(_containers(given), _containers(moved), before, strict=True):
        if list(map(id, tree_leaves(written))) != list(map(id, leaves)):
            original.clear()
            (original.extend if isinstance(original, list) else original.update)(_to(written, home))
    return _to(output, home)


def _containers(arguments: Any) -> list[Any]:
    return [value for value in (*arguments[0], *arguments[1].values()) if isinstance(value, list | dict)]


def _to(tree: Any, device: torch.device | None) -> Any:
    return tree if device is None else tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)


@contextmanager
def _on(block: nn.Module, device: torch.device | None) -> Iterator[None]:
    first = next(block.parameters())
    home = first.device
    move = torch.inference_mode(first.is_inference())(block.to)
    try:
        if device not in (None, home):
            move(device)
        yield
    finally:
        if device not in (None, home):
            move(home)


@contextmanager
def _wrapped(block: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A hook cannot skip a forward, so the instance gets its own for the duration."""
    own = vars(block).get("forward")
    try:
        vars(block)["forward"] = update_wrapper(partial(wrapper, block.forward), block.forward)
        yield
    finally:
        vars(block).pop("forward", None)
        if own is not None:
            vars(block)["forward"] = own
