"""Turning float layers into quantized ones in place, and back if anything fails."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Self

import torch
from torch import Tensor, nn

from thinbit.compat.modules import PARAMETERS, TABLES, forward_pre_hooks, own_parameters
from thinbit.nn.experts import convert_experts
from thinbit.nn.layers import QuantEmbedding, Quantized, QuantLinear, QuantScaledEmbedding, Stored
from thinbit.nn.patch import remember, set_class
from thinbit.nn.pointwise import QUANTIZED_CONVOLUTIONS, QuantPointwise
from thinbit.nn.sites import Site, is_linear, is_scaled_embedding
from thinbit.nn.spill import SpillFile, to_host

KEEP_BYTES = 16 << 20
"""This much of the replaced weights may simply stay in memory."""


def convert(module: nn.Module, stored: Stored, dtype: torch.dtype, *, owner: bool = True) -> None:
    embedding = QuantScaledEmbedding if is_scaled_embedding(module) else QuantEmbedding
    remember(module)
    set_class(module, QuantLinear if is_linear(module) else QUANTIZED_CONVOLUTIONS.get(type(module), embedding))
    del own_parameters(module)["weight"]
    assert isinstance(module, Quantized)
    module.hold(stored, dtype, owner=owner)
    if isinstance(module, QuantLinear):
        module.out_features, module.in_features = module.header.shape
    elif isinstance(module, QuantPointwise):
        module.out_channels, module.in_channels = module.header.shape


def keep_calls(site: Site) -> None:
    """Any hook turns off the fused path of nn.TransformerEncoderLayer, which would dequantize on every call."""
    if site.in_encoder_layer:
        site.owner.register_forward_pre_hook(_no_op)


def is_own_hook(hook: object) -> bool:
    return hook is _no_op


def release_calls(module: nn.Module) -> None:
    hooks = forward_pre_hooks(module)
    for key in [key for key, hook in hooks.items() if hook is _no_op]:
        del hooks[key]


class Transaction:
    """Converts layers. An exception inside its `with` block puts every one of them back as it was.

    Holding the float weights for that would need the memory of both models. With `spill`, they wait in host
    memory if they come from a GPU, and in a temporary file otherwise.
    """

    def __init__(self, *, spill: bool) -> None:
        self._spill = spill
        self._held = 0
        self._file = SpillFile()
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if kind is not None:
            self.roll_back()
        self._undo.clear()

    def install(self, site: Site, stored: Sequence[Stored], dtype: torch.dtype | None = None) -> None:
        """`stored` has one for each of the site's `weights`."""
        dtype = dtype or site.weight.dtype
        names = [each.attribute for each in site.weights]
        kept = {name: self._set_aside(site.owner.get_parameter(name)) for name in names}
        self._undo.append(partial(_restore, [_Snapshot(module, names) for module in site.modules], kept))
        if site.stacks:
            convert_experts(site.owner, stored, dtype)
            return
        for module in site.modules:
            convert(module, stored[0], dtype, owner=module is site.owner)
        keep_calls(site)
        # peft transposes its updates for a Conv1D, whose weight is no longer stored that way.
        for module in (module for adapter in site.adapters if site.transposed for module in adapter.modules()):
            if vars(module).get("fan_in_fan_out"):
                self._undo.append(partial(setattr, module, "fan_in_fan_out", True))
                vars(module)["fan_in_fan_out"] = False

    def remember(self, site: Site) -> None:
        """Before some other change to its modules, which is then undone like the rest."""
        self._undo.append(partial(_restore, [_Snapshot(module, ()) for module in site.modules], {}))

    def assign(self, changes: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
        """Gives float parameters new values."""
        for parameter, values in changes:
            self._undo.append(partial(set_data, parameter, parameter.data))
            set_data(parameter, values)

    def roll_back(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _set_aside(self, weight: nn.Parameter) -> "nn.Parameter | _Spilled":
        if self._spill and not weight.is_meta and self._held + weight.nbytes > KEEP_BYTES:
            try:
                return _Spilled(weight, self._file)
            except OSError:
                self._spill = False  # no room on disk: more memory is better than a failure
        self._held += weight.nbytes
        return weight


@contextlib.contextmanager
def trial(
    weights: Mapping[Site, Sequence[Stored]], changes: Iterable[tuple[nn.Parameter, Tensor]] = ()
) -> Iterator[None]:
    """The model is quantized inside the block, and float again after it."""
    with Transaction(spill=False) as transaction:
        transaction.assign(changes)
        for site, stored in weights.items():
            transaction.install(site, stored)
        yield
        transaction.roll_back()


class _Snapshot:
    """Everything of a module that conversion changes, without its weights."""

    def __init__(self, module: nn.Module, weights: Iterable[str]) -> None:
        self.module, self.kind = module, type(module)
        self.attributes = dict(vars(module))
        self.contents = {name: self.attributes[name].copy() for name in TABLES}
        self.contents[PARAMETERS].update(dict.fromkeys(weights))

    def restore(self, weights: Mapping[str, nn.Parameter]) -> None:
        set_class(self.module, self.kind)
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for name, content in self.contents.items():  # in place, since hook handles point at these dictionaries
            self.attributes[name].clear()
            self.attributes[name].update(content)
        own_parameters(self.module).update(weights)


class _Spilled:
    def __init__(self, weight: nn.Parameter, file: SpillFile) -> None:
        self.original = weakref.ref(weight)
        self.like = torch.empty_like(weight, device="meta")
        self.device, self.requires_grad, self.grad = weight.device, weight.requires_grad, weight.grad
        self.attributes = dict(vars(weight))
        self.read = file.write(weight.detach()) if weight.is_cpu else to_host(weight.detach()).detach

    def restore(self) -> nn.Parameter:
        if (original := self.original()) is not None:  # someone else, such as an optimizer, still holds it
            return original
        weight = nn.Parameter(torch.empty_like(self.like, device=self.device).copy_(self.read()), self.requires_grad)
        weight.grad = self.grad
        vars(weight).update(self.attributes)
        return weight


def _restore(snapshots: Sequence[_Snapshot], kept: Mapping[str, nn.Parameter | _Spilled]) -> None:
    weights = {name: each.restore() if isinstance(each, _Spilled) else each for name, each in kept.items()}
    for snapshot in snapshots:
        snapshot.restore(weights)


def set_data(parameter: nn.Parameter, values: Tensor) -> None:
    """A parameter breaks if only one of it and its data was made in inference mode."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = values if values.is_inference() == parameter.is_inference() else values.clone()


def _no_op(module: nn.Module, args: object) -> None:
    pass
