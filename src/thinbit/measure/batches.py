"""The user's inputs: checking them, running them, and holding some back for verification."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from thinbit.compat.tensors import tree_leaves, tree_map, tree_map_only
from thinbit.errors import ThinbitError, refusing

Workload = Callable[[Any], object]
"""Runs the user's real work on the model that it is given."""
MAX_RECORDED = 48


@dataclass(eq=False)
class Batch:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    function: Workload | None = None
    """Called on the model instead of the model itself."""

    @property
    def mask(self) -> Tensor | None:
        """Which output positions are not padding, by transformers' convention."""
        decoding = "decoder_input_ids" in self.kwargs or "decoder_inputs_embeds" in self.kwargs
        mask = self.kwargs.get("decoder_attention_mask" if decoding else "attention_mask")
        return mask if isinstance(mask, Tensor) else None

    def real_tokens(self, shape: torch.Size) -> Tensor | None:
        """Which of a layer's input tokens are not padding. If both sides of a model have this shape, either counts."""
        real: Tensor | None = None
        for side in ("", "decoder_"):
            mask, ids = self.kwargs.get(f"{side}attention_mask"), self.kwargs.get(f"{side}input_ids")
            if isinstance(mask, Tensor) and mask.shape == shape:
                real = mask != 0 if real is None else real | (mask != 0)
            elif isinstance(ids, Tensor) and ids.shape == shape:
                return None
        return real

    def run(self, model: nn.Module) -> Any:
        if self.function is not None:
            return self.function(model)
        args, kwargs = fresh((self.args, self.kwargs))
        return model(*args, **kwargs)


class EvenSample:
    """Keeps fewer than `limit` batches, evenly spaced over a stream of unknown length."""

    def __init__(self, limit: int) -> None:
        self.kept: list[Batch] = []
        self._limit = limit
        self._offered, self._stride = 0, 1

    def offer(self, make: Callable[[], Batch]) -> None:
        if self._offered % self._stride == 0:
            self.kept.append(make())
            if len(self.kept) == self._limit:
                del self.kept[1::2]
                self._stride *= 2
        self._offered += 1


def batches_of(model: nn.Module, inputs: Iterable[Any] | Workload, argument: str) -> list[Batch]:
    return record_batches(model, inputs, argument) if callable(inputs) else read_batches(inputs, argument)


def read_batches(inputs: object, argument: str = "inputs") -> list[Batch]:
    """A batch is a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(inputs, Tensor | Mapping):
        inputs = [inputs]
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise ThinbitError(f"{argument}: expected a list of batches or a function, got {type(inputs).__name__}.")
    batches = []
    for index, batch in enumerate(inputs):
        if isinstance(batch, Mapping):
            batches.append(Batch(kwargs=dict(batch)))
        elif isinstance(batch, Tensor | tuple | list):
            batches.append(Batch((batch,) if isinstance(batch, Tensor) else tuple(batch)))
        else:
            raise ThinbitError(
                f"{argument}[{index}]: is {type(batch).__name__}. Give a tensor, a tuple of arguments or a dict of "
                "keyword arguments."
            )
    if not batches:
        raise ThinbitError(f"{argument}: is empty. Give at least one batch, and better several.")
    return batches


def record_batches(model: nn.Module, workload: Workload, argument: str = "inputs") -> list[Batch]:
    """An even sample of the calls that `workload` makes to the model.

    Replaying them gives both models the same inputs, even where the workload feeds outputs back in. A workload
    that never calls the model as a whole is itself the only batch, and what it returns is compared.
    """
    sample = EvenSample(MAX_RECORDED)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sample.offer(lambda: Batch(*fresh((args, kwargs))))

    with model.register_forward_pre_hook(record, with_kwargs=True), blaming(argument):
        workload(model)
    return sample.kept or [Batch(function=workload)]


def hold_out(batches: Sequence[Batch], model: nn.Module) -> tuple[list[Batch], list[Batch]]:
    """Every other batch to choose with, and the rest to verify on. With nothing to hold back, the second is empty."""
    if len(batches) > 1:
        return list(batches[::2]), list(batches[1::2])
    (batch,) = batches
    tensors = [leaf for leaf in tree_leaves((batch.args, batch.kwargs)) if isinstance(leaf, Tensor) and leaf.dim()]
    sizes = {len(tensor) for tensor in tensors}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        return [batch], []

    def half(rows: slice) -> Batch:
        return Batch(*tree_map_only(Tensor, lambda t: t[rows] if t.dim() else t, (batch.args, batch.kwargs)))

    halves = half(slice(size // 2)), half(slice(size // 2, None))
    try:
        for part in halves:
            part.run(model)
    except Exception:  # the first dimension was not the batch
        return [batch], []
    return [halves[0]], [halves[1]]


def blaming(argument: str) -> AbstractContextManager[None]:
    """Turns a failure of the float model into a refusal that names the argument which caused it."""
    advice = "Check that it runs by itself, on the model's device and dtype."
    return refusing(f"{argument}: the float model fails on this", advice)


def fresh(tree: Any) -> Any:
    """Copies what a call could change: a model may write to its input, and does write to a key-value cache."""

    def copied(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return copy.deepcopy(leaf) if hasattr(leaf, "get_seq_length") else leaf

    return tree_map(copied, tree)


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Makes a model or workload that samples repeat itself, and leaves the global generators as they were."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices=devices, device_type="cuda" if device.type == "cpu" else device.type):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield
