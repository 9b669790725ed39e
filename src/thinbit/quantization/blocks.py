"""Running the float model over the batches one block at a time, whatever its architecture.

For each block, every batch goes through the model's own forward again. Finished blocks give their remembered
results without computing, and the run stops at the next unfinished one. Only a chain's latest result is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from thinbit.measure.batches import Batch, blaming, fresh, same_random_numbers
from thinbit.nn.sites import Site, is_linear
from thinbit.quantization.hessian import Moments

FROM_THE_START = "The model's blocks are not a plain chain, so calibration ran it from the start for each of them."


@dataclass(eq=False)
class Visit:
    """A block that has seen every batch. It is on `device` until the next visit, unless it is a lone layer."""

    block: nn.Module
    sites: list[Site]
    device: torch.device
    rerun: Callable[[], Any]
    """Calls the block on its first input again. Gives its output, and its lists and dicts, which it may write to."""
    moments: dict[Site, Moments] = field(default_factory=dict)
    """A site that the batches never called has none."""


@dataclass
class _Result:
    block: nn.Module
    leaves: list[Any]
    structure: TreeSpec
    gone: set[int] = field(default_factory=set)

    def forget(self, unwanted: Sequence[bool]) -> None:
        """A NaN takes a tensor's place, so that it shows if anything but the next block reads it."""
        for index, leaf in enumerate(self.leaves):
            if unwanted[index] and isinstance(leaf, Tensor) and leaf.is_floating_point():
                self.leaves[index] = leaf.new_full((), torch.nan).expand(leaf.shape)
                self.gone.add(index)

    def copies(self) -> list[Any]:
        """The model may change them in place."""
        return [
            leaf.clone() if isinstance(leaf, Tensor) and index not in self.gone else leaf
            for index, leaf in enumerate(self.leaves)
        ]


class _Keep(Enum):
    """What is remembered of a chain of blocks. Each is tried in turn, until the model runs with it."""

    LATEST = 0
    NOT_PASSED_ON = 1
    NOTHING = 2


class _Stop(BaseException):
    """Ends a run early. The model's own `except Exception` must not catch it."""


class _Forgotten(BaseException):
    """The model used a result that is no longer kept."""


class Walk:
    def __init__(
        self, model: nn.Module, sites: Sequence[Site], batches: Sequence[Batch], device: torch.device | None
    ) -> None:
        """`device` is where each block is moved for its turn. None leaves it where it is."""
        self.model, self.batches, self.device = model, batches, device
        self.pending = dict.fromkeys(sites)
        self._keep = _Keep.LATEST
        owner = {module: site for site in sites for module in filter(is_linear, site.modules)}
        self._stack_of = _find_blocks(model)
        self._sites_of = {
            block: list(dict.fromkeys(owner[module] for module in block.modules() if module in owner))
            for block in (*self._stack_of, *filter(is_linear, model.modules()))
        }
        self._owner = owner
        self._results: dict[Batch, list[_Result]] = {batch: [] for batch in batches}
        """Of the batches that have blocks left to reach."""
        self._visit: Visit | None = None
        self._moved = ExitStack()
        self._batch: Batch | None = None
        self._calls, self._inside = 0, False
        self._reached = False
        """Whether this batch has come to the visit's block."""
        self._handed: list[Any] = []
        """The leaves of the last block's output, as the model received them."""
        self._last_input: tuple[Tensor, object, Moments] | None = None

    @property
    def remembering(self) -> bool:
        return self._keep is not _Keep.NOTHING

    def run(
        self, finish: Callable[[Visit], None], advance: Callable[[float], None], in_time: Callable[[], bool]
    ) -> None:
        """What `advance` is given adds up to the number of weights."""
        with ExitStack() as stack:
            for block in self._sites_of:
                stack.enter_context(_wrapped(block, partial(self._call, block)))
            for module, site in self._owner.items():
                stack.enter_context(module.register_forward_pre_hook(partial(self._see, site), with_kwargs=True))
            while self.pending and self._results and in_time():
                with self._moved:
                    if visit := self._next_visit(advance):
                        finish(visit)
                        for site in visit.sites:
                            del self.pending[site]

    def _next_visit(self, advance: Callable[[float], None]) -> Visit | None:
        self._visit, ended = None, []
        for index, batch in enumerate(self.batches):
            if batch in self._results:
                with blaming(f"calibration[{index}]"):
                    try:
                        if self._runs_to_the_end(batch):
                            self._results[batch].clear()
                            ended.append(batch)
                    except _Forgotten:
                        self._keep, self._results = _Keep(self._keep.value + 1), {batch: [] for batch in self._results}
                        return None
            if self._visit is not None:
                advance(sum(site.shape[0] * site.shape[1] for site in self._visit.sites) / len(self.batches))
        for batch in ended:
            del self._results[batch]
        return self._visit

    def _runs_to_the_end(self, batch: Batch) -> bool:
        self._batch, self._calls, self._reached, replaying = batch, 0, False, bool(self._results[batch])
        try:
            with same_random_numbers(self.device or next(self.model.parameters()).device):
                batch.run(self.model)
        except _Stop:
            return False
        except Exception as error:
            if replaying and not isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise _Forgotten from None  # if the fault is the batch's own, it comes back
            raise
        finally:
            self._batch, self._inside, self._handed, self._last_input = None, False, [], None
        return True

    def _call(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._batch is None or self._inside:
            return forward(*args, **kwargs)
        results, self._calls = self._results[self._batch], self._calls + 1
        if self._calls <= len(results):
            return self._recall(results[self._calls - 1], block)
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if len(results) > 1 and any(tensor.is_floating_point() and tensor.isnan().any() for tensor in inputs):
            raise _Forgotten
        visit, home = self._enter(block, forward, (args, kwargs)), inputs[0].device if inputs else None
        if visit is not None and is_linear(block):
            self._add(visit, self._owner[block], inputs[0])
            if len(self.pending) == 1:  # nothing needs its output, which for a head is the largest of all
                raise _Stop

        self._inside = True
        try:
            moves = visit is not None and not is_linear(block) and self.device not in (None, home)
            output = _apply_on(self.device, home, forward, (args, kwargs)) if moves else forward(*args, **kwargs)
        finally:
            self._inside, self._last_input = False, None
        if self.remembering:
            if list(map(id, tree_leaves((args, kwargs)))) != list(map(id, leaves)):
                raise _Forgotten  # it wrote to a list or dict, which a remembered result would not do
            if results and self._stack_of.get(results[-1].block, self) is self._stack_of.get(block):
                passed = [any(leaf is tensor for tensor in inputs) for leaf in self._handed]
                results[-1].forget([self._keep is _Keep.LATEST or each for each in passed])
            self._handed, structure = tree_flatten(output)
            results.append(_Result(block, tree_map_only(Tensor, Tensor.clone, self._handed), structure))
        return output

    def _recall(self, result: _Result, block: nn.Module) -> Any:
        if result.block is not block:
            raise _Forgotten
        self._handed = result.copies()
        return tree_unflatten(self._handed, result.structure)

    def _enter(self, block: nn.Module, forward: Callable[..., Any], arguments: Any) -> Visit | None:
        """The visit, if this call is part of it."""
        sites = [site for site in self._sites_of[block] if site in self.pending]
        if sites and self._visit is None:
            device = self.device or sites[0].weight.device
            # A lone layer stays: its weight may be the embedding's too.
            self._moved.enter_context(_on(block, None if is_linear(block) else self.device))
            self._visit = Visit(block, sites, device, partial(_rerun, forward, fresh(_to(arguments, self.device))))
        if self._visit is None or self._visit.block is block:
            self._reached = self._visit is not None
            return self._visit
        if sites or (self._reached and len(self._visit.sites) == len(self.pending)):
            raise _Stop
        return None

    def _see(self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._inside and self._visit is not None and site in self._visit.sites:
            self._add(self._visit, site, first_input(args, kwargs))

    def _add(self, visit: Visit, site: Site, x: Tensor) -> None:
        assert self._batch is not None
        last = self._last_input
        if last and last[0] is x and last[1] == version(x) and visit.moments.setdefault(site, last[2]) is last[2]:
            return
        if site not in visit.moments:
            visit.moments[site] = Moments(site.shape[1], self.device or site.weight.device)
        real = self._batch.real_tokens(x.shape[:-1]) if x.dim() > 2 else None
        visit.moments[site].add(x.reshape(-1, site.shape[1]) if real is None else x[real.to(x.device)])
        self._last_input = x, version(x), visit.moments[site]


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    x: Tensor = args[0] if args else next(iter(kwargs.values()))
    return x


def version(x: Tensor) -> object:
    """Equal between two calls only if `x` was not written to. Inference mode keeps no count, so there it never is."""
    return object() if x.is_inference() else x._version


def _find_blocks(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each member of the outermost lists of layers, and its list. A model without any is one block."""
    blocks: dict[nn.Module, nn.Module] = {}

    def search(module: nn.Module) -> None:
        members = [
            child for child in module.children() if not is_linear(child) and any(map(is_linear, child.modules()))
        ]
        listed = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(members) > 1)
        for member in members:
            if listed and not isinstance(member, nn.ModuleList | nn.ModuleDict):
                blocks[member] = module
            else:
                search(member)

    search(model)
    return blocks or {model: model}


def _rerun(forward: Callable[..., Any], arguments: Any) -> Any:
    args, kwargs = arguments = fresh(arguments)
    return forward(*args, **kwargs), _containers(arguments)


def _apply_on(device: torch.device | None, home: torch.device | None, forward: Callable[..., Any], given: Any) -> Any:
    """Moving copies the lists and dicts among the arguments, so what the block writes to them is copied back."""
    args, kwargs = moved = _to(given, device)
    before = [tree_leaves(container) for container in _containers(moved)]
    output = forward(*args, **kwargs)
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
    home, move = first.device, torch.inference_mode(first.is_inference())(block.to)
    try:
        if device not in (None, home):
            move(device)
        yield
    finally:
        if device not in (None, home):
            move(home)


@contextmanager
def _wrapped(block: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    own = vars(block).get("forward")
    try:
        vars(block)["forward"] = update_wrapper(partial(wrapper, block.forward), block.forward)
        yield
    finally:
        vars(block).pop("forward", None)
        if own is not None:
            vars(block)["forward"] = own
