"""The operators that `rewrite` puts in the place of quantized layers. They exist only inside compiled code."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thinbit.formats.elements import E4M3, E5M2, INT8, Element
from thinbit.formats.schemes import Spec, for_activations
from thinbit.kernels.elementwise import diffusion as elementwise
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import CANONICAL, Epilogue, FusedRun, Fusion, Operand, Problem, Weight
from thinbit.kernels.gemm.sm90.epilogues import ACTIVATE, ACTIVATE_FP8, ACTIVATIONS, ADD, STORE
from thinbit.kernels.jit.launch import aligned
from thinbit.kernels.quantize import run as quantizers
from thinbit.nn import ops

CODE_DTYPES: dict[Element, torch.dtype] = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2, INT8: torch.int8}


@dataclass(frozen=True)
class Layers:
    """Those of one GEMM, which share its input. The operator receives this as the string `key`."""

    keys: tuple[str, ...]
    biased: tuple[bool, ...]
    dtype_name: str
    activation: str | None = None

    @property
    def key(self) -> str:
        return json.dumps(asdict(self))

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @functools.cached_property
    def headers(self) -> list[ops.Header]:
        return [ops.header_of(key) for key in self.keys]

    @functools.cached_property
    def outputs(self) -> int:
        return sum(header.shape[0] for header in self.headers)

    def problem(self, device: torch.device) -> Problem:
        first = self.headers[0]
        return replace(first.problem(self.dtype, device), shape=(self.outputs, first.shape[1]))

    def weights(self, tensors: Sequence[Tensor]) -> list[Weight]:
        """`tensors` has each layer's parts, and then its bias if it has one."""
        count, rest = (len(tensors) - sum(self.biased)) // len(self.keys), iter(tensors)
        return [
            Weight(header.shape[0], [next(rest) for _ in range(count)], next(rest) if biased else None)
            for header, biased in zip(self.headers, self.biased, strict=True)
        ]


@functools.cache
def layers_of(key: str) -> Layers:
    fields = json.loads(key)
    return Layers(**fields | {"keys": tuple(fields["keys"]), "biased": tuple(fields["biased"])})


def code_spec(header: ops.Header) -> Spec | None:
    """What the layer's input may be quantized to beforehand: 8 bits, with a scale for each row."""
    if not header.scheme.dynamic or header.layout != CANONICAL.name:
        return None
    spec = for_activations(header.scheme.activations)
    return spec if spec.cover == "row" and spec.format.is_among(CODE_DTYPES) else None


@functools.lru_cache(4096)
def kernel_for(layers: Layers, epilogue: Epilogue, rows: int, device: torch.device) -> FusedRun | None:
    """None also where the route has a kernel without epilogues at this many rows, which fusing would not beat."""
    problem, header = layers.problem(device), layers.headers[0]
    route = registry.choose_route(problem, header.route)
    own = registry.KERNELS[registry.kernel_at(route, rows)]
    if device.type != "cuda" or own.layout.name != header.layout or not (own.bind_fused or code_spec(header)):
        return None
    return registry.bind_fused(problem, route, Fusion(epilogue, rows, len(layers.keys)))


def _fused_linear(
    x: Tensor,
    x_scales: Tensor | None,
    tensors: Sequence[Tensor],
    key: str,
    residual: Tensor | None,
    gate: Tensor | None,
    inverse_scales: Tensor | None,
) -> Tensor:
    """The layers' results side by side, of floats or of codes with their `x_scales`.

    Then either the activation, as fp8 codes if it has `inverse_scales`; or residual + gate * result, where `gate`
    has a row for each equal share of x's rows.
    """
    layers = layers_of(key)
    y = _fake_linear(x, x_scales, tensors, key, residual, gate, inverse_scales)
    if not y.numel():
        return y
    weights, rows, out = layers.weights(tensors), x.reshape(-1, x.shape[-1]), y.view(-1, layers.outputs)
    scales = None if x_scales is None else x_scales.reshape(-1)
    operand = Operand(rows if scales is None else aligned(rows), scales)
    if residual is not None:
        _add(layers, operand, weights, out, aligned(residual).view(out.shape), gate)
    elif inverse_scales is not None:
        _activate_to_codes(layers, operand, weights, out, inverse_scales.reshape(-1))
    else:
        _store(layers, operand, weights, out)
    return y


def _store(layers: Layers, x: Operand, weights: Sequence[Weight], y: Tensor) -> None:
    activation = ACTIVATIONS[layers.activation] if layers.activation else None
    if run := kernel_for(layers, ACTIVATE if activation else STORE, len(y), y.device):
        run(x, weights, y, **({"activation": activation.fields} if activation else {}))
    else:
        result = _unfused(layers, x, weights)
        y.copy_(activation.function(result) if activation else result)


def _activate_to_codes(layers: Layers, x: Operand, weights: Sequence[Weight], y: Tensor, inverse: Tensor) -> None:
    assert layers.activation
    if run := kernel_for(layers, ACTIVATE_FP8, len(y), y.device):
        fields = ACTIVATIONS[layers.activation].fields
        run(Operand(x.values[None], x.scales), weights, y[None], activation=fields, inverse_scales=inverse)
    else:  # code that was compiled for many rows has got few
        floats = torch.empty_like(y, dtype=layers.dtype)
        _store(layers, x, weights, floats)
        y.copy_((floats * inverse[:, None]).clamp_(-E4M3.largest, E4M3.largest))


def _add(layers: Layers, x: Operand, weights: Sequence[Weight], y: Tensor, old: Tensor, gate: Tensor | None) -> None:
    gates: Sequence[Tensor | None] = [None] if gate is None else gate.reshape(-1, layers.outputs).unbind()
    rows = len(y) // len(gates)
    run = kernel_for(layers, ADD, rows, y.device)
    if run and len(gates) == 1:
        run(x, weights, y, residual=old, gate=gates[0])
        return
    for index, own in enumerate(gates):
        share = slice(index * rows, (index + 1) * rows)
        operand = Operand(x.values[share], None if x.scales is None else x.scales[share])
        if run:
            run(operand, weights, y[share], residual=old[share], gate=own)
        else:
            result = _unfused(layers, operand, weights)
            y[share] = old[share] + (result if own is None else result * own)


def _unfused(layers: Layers, x: Operand, weights: Sequence[Weight]) -> Tensor:
    """Quantizing dequantized codes gives the same codes."""
    floats = x.values if x.scales is None else (x.values.float() * x.scales[:, None]).to(layers.dtype)
    results = [ops.run(floats, each.parts, each.bias, key) for each, key in zip(weights, layers.keys, strict=True)]
    return results[0] if len(results) == 1 else torch.cat(results, -1)


def _fake_linear(x: Tensor, x_scales: Any, tensors: Any, key: str, residual: Any, gate: Any, inverse: Any) -> Tensor:
    layers = layers_of(key)
    return x.new_empty((*x.shape[:-1], layers.outputs), dtype=layers.dtype if inverse is None else CODE_DTYPES[E4M3])


@functools.cache
def _quantizer(key: str, dtype: torch.dtype, device: torch.device) -> tuple[Any, torch.dtype]:
    header = ops.header_of(key)
    spec = for_activations(header.scheme.activations)
    conversion = quantizers.Conversion(spec, header.shape[1], dtype)
    return quantizers.activation_quantizer(conversion, device, interleaved=False), CODE_DTYPES[spec.element]


def _quantize_rows(x: Tensor, key: str) -> tuple[Tensor, Tensor]:
    """For the layer with this key."""
    if not x.numel():
        return _fake_quantize_rows(x, key)
    quantize, dtype = _quantizer(key, x.dtype, x.device)
    codes, scales = quantize(x.reshape(-1, x.shape[-1]))
    return codes.view(dtype).view(x.shape), scales.view(*x.shape[:-1], 1)


def _fake_quantize_rows(x: Tensor, key: str) -> tuple[Tensor, Tensor]:
    dtype = CODE_DTYPES[ops.header_of(key).scheme.activations.element]
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


def _weight_bound(tensors: Sequence[Tensor], key: str) -> Tensor:
    """One layer's largest row norm and bias. Computing them at every call costs little, and they cannot go stale."""
    layers = layers_of(key)
    (weight,), bound = layers.weights(tensors), tensors[0].new_zeros(2, dtype=torch.float32)
    elementwise.weight_bound(weight.parts, weight.bias, layers.headers[0].scheme.weights, layers.dtype, bound)
    return bound


def _on_own_device(function: Any) -> Any:
    """Inductor's code makes one device current, and a graph may hold tensors of several."""

    @functools.wraps(function)
    def call(first: Any, *arguments: Any) -> Any:
        device = (first if isinstance(first, Tensor) else first[0]).device
        if device.type != "cuda" or device.index == torch.cuda.current_device():
            return function(first, *arguments)
        with torch.cuda.device(device):
            return function(first, *arguments)

    return call


_register = functools.partial(ops.register_operator, tags=(torch.Tag.needs_contiguous_strides,))
fused_linear = _register(
    "fused_linear",
    "(Tensor x, Tensor? x_scales, Tensor[] tensors, str key, Tensor? residual, Tensor? gate, Tensor? inverse_scales)"
    " -> Tensor",
    _on_own_device(_fused_linear),
    _fake_linear,
)
quantize_rows = _register(
    "quantize_rows", "(Tensor x, str key) -> (Tensor, Tensor)", _on_own_device(_quantize_rows), _fake_quantize_rows
)
weight_bound = _register(
    "weight_bound",
    "(Tensor[] tensors, str key) -> Tensor",
    _on_own_device(_weight_bound),
    lambda tensors, _: tensors[0].new_empty(2, dtype=torch.float32),
)
