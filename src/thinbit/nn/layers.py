"""Layers that hold a quantized weight. They stay instances of nn.Linear and nn.Embedding."""

import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from thinbit.compat import offload
from thinbit.compat.modules import CustomMove, CustomState, TensorMap, own_parameters
from thinbit.compat.tensors import IS_PARAMETER
from thinbit.errors import ThinbitError
from thinbit.formats.encoded import Encoded, part_types
from thinbit.formats.schemes import Scheme
from thinbit.formats.stacked import moved, on_meta, weight_of
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.registry import Route
from thinbit.nn import ops
from thinbit.nn.patch import alteration
from thinbit.nn.record import Record, is_record, read_record
from thinbit.nn.weight_view import LOST, WeightView, refuse_write, requantize

FROZEN = (
    "thinbit: a quantized weight stays frozen. To train a layer whole, name it in skip=[...] when quantizing, or in "
    "peft's modules_to_save."
)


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


class Quantized(CustomState, CustomMove):
    """Holds a weight as frozen integer Parameters, which `.to(dtype)` cannot round."""

    BUFFERS: tuple[str, ...] = ("_like",)
    """Those that quantizing added to the module."""
    takes_floats = False
    """Inside transformers' `load_adapter`, the layer lists its weight as a float one, and may be assigned one."""
    _shared: Shared
    _owner: bool
    """Of the layers tied to one weight, only the owner has its parts in its `state_dict`."""
    _like: Tensor
    """Empty. It follows `.to(...)`, and so knows the dtype that a float weight would have."""

    def hold(self, stored: Stored, dtype: torch.dtype, *, owner: bool) -> None:
        self._shared, self._owner = stored.shared, owner
        own_parameters(self).update(stored.parameters)
        self.register_buffer("_like", stored.parameters["codes"].new_empty(0, dtype=dtype), persistent=False)
        self._freeze()

    @property
    def key(self) -> str:
        """The header as text, which is how thinbit's operators take it."""
        return self._shared.key

    @property
    def like(self) -> Tensor:
        return self._like

    @property
    def header(self) -> ops.Header:
        return ops.header_of(self._shared.key)

    @property
    def problem(self) -> Problem:
        """The GEMM as the registry knows it, with the layer's dtype and device."""
        return self.header.problem(self._like.dtype, self._like.device)

    @property
    def weight_id(self) -> int:
        """Equal for layers that are tied."""
        return id(self._shared)

    @property
    def part_names(self) -> tuple[str, ...]:
        return self._shared.names

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return ops.dequantize(self.stored_parts(), None, self._shared.key, self._like.dtype)
        like = self._like
        compute = partial(ops.dequantize, self.stored_parts(), None, self._shared.key, like.dtype)
        view = WeightView(compute, self.header.whole_shape, like.dtype, like.device)
        vars(view).update({"write": self._write, "shared": self._shared, IS_PARAMETER: True})
        return view

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.stored_parts())

    def stored_parts(self) -> list[Tensor]:
        """The weight's Parameters, in the layout that `header` names, and in the order of `part_names`."""
        parameters: dict[str, Any] = own_parameters(self)
        return [parameters[name] for name in self._shared.names]

    def encoded(self) -> Encoded:
        """The weight in the canonical layout."""
        return self._canonical()

    def arranged(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """The input, in the order of the stored columns. For experts, `ids` has each row's."""
        return x

    def _canonical(self) -> Encoded:
        return self.header.unpack([part.data for part in self.stored_parts()])

    def laid_out(self, weight: Encoded) -> Stored:
        """Another weight, such as a piece of this one, for this layer's activations, dtype and kernels."""
        scheme = replace(self.header.scheme, weights=weight.spec)
        return Stored.of(weight, scheme, self._like.dtype, self._chosen_route())

    def take(self, values: Tensor) -> None:
        """Quantizes a float version of the weight, unless the layer has just those values."""
        if not torch.equal(self.weight.clone(), values.detach().to(self._like)):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", LOST)  # the change may be no more than the quantization error
                self._write(values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if getattr(value, "shared", None) is self._shared:  # tying it to itself changes nothing
                return
            if not (self.takes_floats and isinstance(value, Tensor)):
                refuse_write()
            self.take(value)
            return
        super().__setattr__(name, value)
        if name == offload.BEFORE_HOOK and not self._owner and not self.stored_parts()[0].is_meta:
            self._tied_parts = moved(self._canonical(), torch.device("cpu")).parts
        elif name == offload.HOOK:
            for hook in offload.aligning_hooks(value):
                self._serve(hook)
            vars(self).pop("_tied_parts", None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """torch's tensor parallelism comes here with a DTensor for the weight, or for each part."""
        if hasattr(param, "device_mesh") and name in ("weight", *self._shared.names):
            from thinbit.nn.sharded import shard  # torch.distributed.tensor is slow to import

            shard(self, param)
        else:
            super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that names kernels which this machine lacks gets this machine's, and their layout."""
        super().__setstate__(state)
        header, route = self.header, registry.choose_route(self.problem, self.header.route)
        stale = registry.layout_of(route).name != header.layout or (route != header.route and not self._like.is_meta)
        if stale and all(part.device == self._like.device for part in self.stored_parts()):
            self.move(lambda tensor: tensor, lambda _: None)
        self._freeze()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.header.scheme}, kernels=[{registry.describe(self.header.route)}]"

    def _chosen_route(self) -> Route:
        """Empty if the route is only this device's default, so that another device gets its own."""
        route = self.header.route
        return () if route == registry.choose_route(self.problem) else route

    def _write(self, values: Tensor) -> None:
        header = self.header
        if self.stored_parts()[0].is_meta:
            refuse_write()
        parts = header.pack(requantize(self._canonical(), values.to(self._like.device)))
        with torch.no_grad():
            for parameter, part in zip(self.stored_parts(), parts, strict=True):
                parameter.copy_(part)

    def _serve(self, hook: Any) -> None:
        """Makes the layer ready for the device on which one of accelerate's hooks runs it."""
        old, dtype = self.header, self._like.dtype
        device = offload.device_of(hook) or self._like.device
        # accelerate has already moved the tensors, so nothing else tells that the route was only the host's default.
        on_host = registry.choose_route(old.problem(dtype, torch.device("cpu")))
        route = registry.choose_route(old.problem(dtype, device), () if old.route == on_host else old.route)
        header = replace(old, route=route, layout=registry.layout_of(route).name)
        if hook.offload:
            # A hook that was given no weights took the parameters themselves, in a plain dictionary.
            if isinstance(hook.weights_map, dict | offload.LaidOut):
                return
            source = ChainMap(vars(self).get("_tied_parts", {}), hook.weights_map)
            hook.weights_map = offload.LaidOut(source, self._shared.names, partial(_packed, header, device))
            weight = self._on_meta()
        elif header.layout == old.layout:
            self._shared.key = header.key
            return
        elif self.stored_parts()[0].is_meta:
            return
        else:
            weight = self._canonical()
        if header != old:  # a layer that is tied to this one has its own hook, and its own turn
            parts = [nn.Parameter(part, requires_grad=False) for part in header.pack(weight)]
            self._shared, self._owner = Shared(header.key, self._shared.names), True
            own_parameters(self).update(zip(self._shared.names, parts, strict=True))

    def _on_meta(self) -> Encoded:
        return on_meta(self.header.scheme.weights, self.header.whole_shape, self._like.dtype)

    def _freeze(self) -> None:
        """Lets `model.requires_grad_(True)` pass over the integer Parameters instead of raising."""
        for part in self.stored_parts():
            vars(part)["requires_grad_"] = _stay_frozen

    def move(self, convert: TensorMap, proceed: Callable[[TensorMap], object]) -> None:
        target, header = convert(self._like), self.header
        route = registry.choose_route(header.problem(target.dtype, target.device), self._chosen_route())
        if registry.layout_of(route).name == header.layout:
            self._shared.key = replace(header, route=route).key
        else:
            header, parts = _lay_out(self._canonical(), header.scheme, target.dtype, target.device, route)
            for parameter, part in zip(self.stored_parts(), parts, strict=True):
                parameter.data = part
            self._shared.key = header.key

        def keep_bits(tensor: Tensor) -> Tensor:  # `Module.type` casts integers too
            result = convert(tensor)
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        proceed(keep_bits)
        self._freeze()

    def write_state(self, state: dict[str, Any], prefix: str) -> None:
        header = self.header
        record = Record(header.scheme, header.whole_shape, self._like.dtype, self._chosen_route())
        state[prefix + "weight"] = self.weight if self.takes_floats else record.to_tensor()
        for name in self._shared.names:
            del state[prefix + name]
        if self._owner:
            # An offloaded layer has no values, without which a layout cannot be undone.
            weight = self._on_meta() if self.stored_parts()[0].is_meta else self._canonical()
            state.update({prefix + name: part for name, part in weight.parts.items()})

    def read_state(self, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]) -> set[str]:
        if prefix + "weight" not in state:
            missing.append(prefix + "weight")
        else:
            try:
                self._load_weight(state, prefix)
            except ThinbitError as error:
                errors.append(str(error))
        return {prefix + name for name in ("weight", *self._shared.names)}

    def _load_weight(self, state_dict: Mapping[str, Tensor], prefix: str) -> None:
        name, header = prefix + "weight", self.header
        if not is_record(state_dict[name]):
            raise ThinbitError(f"{name}: is a float weight, but the layer is quantized. Load it before quantizing.")
        record = read_record(state_dict[name], name)
        if (record.scheme, record.shape) != (header.scheme, header.whole_shape):
            raise ThinbitError(
                f"{name}: is {record.scheme} {record.shape}, but the layer is {header.scheme} {header.whole_shape}. "
                "Load it into a float model with thinbit.load(path, model)."
            )
        if self._like.is_meta:
            raise ThinbitError(f"{name}: the quantized layer is on the meta device. Call to_empty(device=...) first.")
        if not self._owner and prefix + "codes" not in state_dict:
            return
        weight = record.read_weight(state_dict, prefix)
        loaded, parts = _lay_out(weight, record.scheme, self._like.dtype, self._like.device, record.route)
        for parameter, part in zip(self.stored_parts(), parts, strict=True):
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
        return ops.linear(self.arranged(input), self.stored_parts(), self.bias, self._shared.key)


def for_one_row(layer: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The layer as a bare function of a contiguous [1, in] matrix, without autograd. A hooked layer stays itself."""
    if alteration(layer, backward=False):
        return layer
    if type(layer) is QuantLinear:
        return ops.bound([part.data for part in layer.stored_parts()], layer.bias, layer.header.key, dtype)
    return partial(nn.functional.linear, weight=layer.weight, bias=layer.bias) if type(layer) is nn.Linear else layer


class QuantEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    """It dequantizes only the rows that it looks up."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.dequantize(self.stored_parts(), input, self._shared.key, self._like.dtype)


class QuantScaledEmbedding(QuantEmbedding):
    """Gemma's and BART's embedding, which multiplies what it looks up."""

    embed_scale: Tensor | float

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.scaled(super().forward(input_ids))

    def scaled(self, values: Tensor) -> Tensor:
        scale = self.embed_scale
        return values * (scale.to(values.dtype) if isinstance(scale, Tensor) else scale)


def _lay_out(
    weight: Encoded, scheme: Scheme, dtype: torch.dtype, device: torch.device, preferred: Route
) -> tuple[ops.Header, list[Tensor]]:
    shape, experts = (weight.shape[-2], weight.shape[-1]), weight.shape[0] if len(weight.shape) == 3 else 0
    route = registry.choose_route(Problem(scheme, shape, dtype, device, experts), preferred)
    header = ops.Header(scheme, shape, route, registry.layout_of(route).name, experts)
    return header, _packed(header, device, weight.parts)


def _packed(header: ops.Header, device: torch.device, parts: dict[str, Tensor]) -> list[Tensor]:
    weight = weight_of(header.scheme.weights, header.whole_shape, parts)
    return header.pack(moved(weight, device) if device.type == "cuda" else weight)  # rearranging is quicker there


def _stay_frozen(requires_grad: bool = True) -> None:
    if requires_grad:
        warnings.warn(FROZEN, stacklevel=1)
