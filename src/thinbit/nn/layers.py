"""Layers that hold an encoded weight. They stay instances of nn.Linear and nn.Embedding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded, part_types
from thinbit.formats.schemes import Scheme
from thinbit.kernels import registry
from thinbit.kernels.kernel import Problem
from thinbit.kernels.registry import Route
from thinbit.nn import ops
from thinbit.nn.record import Record, is_record, read_record
from thinbit.nn.weight_view import WeightView, refuse_write


@dataclass
class Shared:
    """One for each weight. Tied layers hold the same one, and the same Parameters, so they change layout together."""

    key: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Stored:
    """A weight in its kernels' layout, ready to be put into layers."""

    shared: Shared
    parameters: dict[str, nn.Parameter]

    @classmethod
    def of(cls, weight: Encoded, scheme: Scheme, dtype: torch.dtype, preferred: Route = ()) -> Self:
        with torch.inference_mode(False):
            header, parts = _lay_out(weight, scheme, dtype, weight.parts["codes"].device, preferred)
            names = tuple(part_types(weight.spec, weight.shape))
            parameters = [nn.Parameter(p.clone() if p.is_inference() else p, requires_grad=False) for p in parts]
        return cls(Shared(header.key, names), dict(zip(names, parameters, strict=True)))


class Quantized(nn.Module):
    """Holds a weight as frozen integer Parameters, which `.to(dtype)` cannot round."""

    _shared: Shared
    _owner: bool
    """Of the layers tied to one weight, only the owner has its parts in its `state_dict`."""
    _like: Tensor
    """Empty. It follows `.to(...)`, and so knows the dtype that a float weight would have."""

    def hold(self, stored: Stored, dtype: torch.dtype, *, owner: bool) -> None:
        self._shared, self._owner = stored.shared, owner
        self._parameters.update(stored.parameters)
        self.register_buffer("_like", stored.parameters["codes"].new_empty(0, dtype=dtype), persistent=False)
        self._freeze()

    @property
    def header(self) -> ops.Header:
        return ops.header_of(self._shared.key)

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            values: Tensor = ops.decode(self._parts(), None, self._shared.key, self._like.dtype)
            return values
        like = self._like
        compute = partial(ops.decode, self._parts(), None, self._shared.key, like.dtype)
        return WeightView(compute, self.header.shape, like.dtype, like.device)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts())

    def encoded(self) -> Encoded:
        """The weight in the canonical layout."""
        return self.header.unpack([part.data for part in self._parts()])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._freeze()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.header.scheme}, kernels=[{registry.describe(self.header.route)}]"

    def _parts(self) -> list[Tensor]:
        parameters: dict[str, Any] = self._parameters
        return [parameters[name] for name in self._shared.names]

    def _chosen_route(self) -> Route:
        """Empty if the route is only this device's default, so that another device gets its own."""
        header, like = self.header, self._like
        default = registry.choose_route(Problem(header.scheme, header.shape, like.dtype, like.device))
        return () if header.route == default else header.route

    def _freeze(self) -> None:
        """Lets `model.requires_grad_(True)` pass over the integer Parameters instead of raising."""
        for part in self._parts():
            vars(part)["requires_grad_"] = _stay_frozen

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target, header = fn(self._like), self.header
        problem = Problem(header.scheme, header.shape, target.dtype, target.device)
        route = registry.choose_route(problem, self._chosen_route())
        if registry.layout_of(route).name == header.layout:
            self._shared.key = ops.Header(header.scheme, header.shape, route, header.layout).key
        else:
            header, parts = _lay_out(self.encoded(), header.scheme, target.dtype, target.device, route)
            for parameter, part in zip(self._parts(), parts, strict=True):
                parameter.data = part
            self._shared.key = header.key

        def keep_bits(tensor: Tensor) -> Tensor:  # `Module.type` casts integers too
            result = fn(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(keep_bits, recurse)
        self._freeze()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        header = self.header
        record = Record(header.scheme, header.shape, self._like.dtype, self._chosen_route())
        destination[prefix + "weight"] = record.to_tensor()
        for name in self._shared.names:
            del destination[prefix + name]
        if self._owner:
            destination.update({prefix + name: part for name, part in self.encoded().parts.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {prefix + name for name in ("weight", *self._shared.names)}
        if prefix + "weight" not in state_dict:
            missing_keys.append(prefix + "weight")
        else:
            try:
                self._load_weight(state_dict, prefix)
            except ThinbitError as error:
                error_msgs.append(str(error))
        missing: list[str] = []
        rest = {key: value for key, value in state_dict.items() if key not in own}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys.extend(key for key in missing if key not in own)

    def _load_weight(self, state_dict: Mapping[str, Tensor], prefix: str) -> None:
        name, header = prefix + "weight", self.header
        if not is_record(state_dict[name]):
            raise ThinbitError(f"{name}: is a float weight, but the layer is quantized. Load it before quantizing.")
        record = read_record(state_dict[name], name)
        if (record.scheme, record.shape) != (header.scheme, header.shape):
            raise ThinbitError(
                f"{name}: is {record.scheme} {record.shape}, but the layer is {header.scheme} {header.shape}. "
                "Load it into a float model with thinbit.load(path, model)."
            )
        if self._like.is_meta:
            raise ThinbitError(f"{name}: the quantized layer is on the meta device. Call to_empty(device=...) first.")
        if not self._owner and prefix + "codes" not in state_dict:
            return
        weight = record.read_weight(state_dict, prefix)
        loaded, parts = _lay_out(weight, record.scheme, self._like.dtype, self._like.device, record.route)
        for parameter, part in zip(self._parts(), parts, strict=True):
            if loaded.layout == header.layout:
                parameter.data.copy_(part)
            else:
                parameter.data = part.to(parameter.device, copy=True)
        self._shared.key = loaded.key


class QuantLinear(Quantized, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:  # nn.TransformerEncoder nests padded batches
            rows = [self.forward(sequence) for sequence in input.unbind()]
            return torch.nested.as_nested_tensor(rows, layout=input.layout)
        return ops.linear(input, self._parts(), self.bias, self._shared.key)


def for_one_row(layer: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The layer as a bare function of a contiguous [1, in] matrix, without autograd. A hooked layer stays itself."""
    hooks = nn.modules.module
    hooked = layer._forward_hooks or layer._forward_pre_hooks or hooks._global_forward_hooks
    if hooked or hooks._global_forward_pre_hooks or "forward" in vars(layer):
        return layer
    if type(layer) is QuantLinear:
        return ops.bound([part.data for part in layer._parts()], layer.bias, layer._shared.key, dtype)
    return partial(nn.functional.linear, weight=layer.weight, bias=layer.bias) if type(layer) is nn.Linear else layer


class QuantEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    """An embedding that is tied to a quantized layer. It decodes only the rows that it looks up."""

    def forward(self, input: Tensor) -> Tensor:
        values: Tensor = ops.decode(self._parts(), input, self._shared.key, self._like.dtype)
        return values


class QuantScaledEmbedding(QuantEmbedding):
    """Gemma's and BART's embedding, which multiplies what it looks up."""

    embed_scale: Tensor | float

    def forward(self, input_ids: Tensor) -> Tensor:
        values, scale = super().forward(input_ids), self.embed_scale
        return values * (scale.to(values.dtype) if isinstance(scale, Tensor) else scale)


def _lay_out(
    weight: Encoded, scheme: Scheme, dtype: torch.dtype, device: torch.device, preferred: Route
) -> tuple[ops.Header, list[Tensor]]:
    shape = (weight.shape[0], weight.shape[1])
    route = registry.choose_route(Problem(scheme, shape, dtype, device), preferred)
    layout = registry.layout_of(route)
    if device.type == "cuda":  # where rearranging is far quicker
        weight = Encoded(weight.spec, weight.shape, {name: part.to(device) for name, part in weight.parts.items()})
    return ops.Header(scheme, shape, route, layout.name), [part.contiguous() for part in layout.pack(weight)]


def _stay_frozen(requires_grad: bool = True) -> None:
    pass
