"""Linear layers that share an input, as one quantized GEMM with its two backward GEMMs and any LoRA adapters.

These descriptions hold no tensor, only positions in the list that autograd was given. So all blocks of a model have
equal ones, and torch.compile can trace them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from thinbit.formats.elements import E4M3
from thinbit.kernels.gemm.kernel import CANONICAL
from thinbit.kernels.gemm.sm90.layout import TILED
from thinbit.kernels.quantize.training_operands import ALIGN, GATED_COLUMNS, GATED_MAX_K
from thinbit.kernels.training_backend import is_hopper
from thinbit.models.lora import Adapted
from thinbit.nn.layers import QuantLinear
from thinbit.nn.ops import header_of
from thinbit.train import ops
from thinbit.train.ops import Wanted
from thinbit.train.recipes import Recipe


class Call(NamedTuple):
    """How one call of a module computes."""

    recipe: Recipe
    dtype: torch.dtype
    """Of the GEMMs' results."""
    has_backward: bool
    keeps_weights: bool
    """Whether the forward may save a quantized weight for the backward pass. That would undo sharding."""


class Tape:
    """One pass of a stage. The backward pass takes what the forward saved, last first."""

    def __init__(
        self, call: Call, weights: Sequence[Tensor], trained: Sequence[bool], shared: Sequence[Tensor], saved: list[Any]
    ) -> None:
        """`shared` is what all blocks read of a batch: RoPE's cosines and sines, and any bounds of its sequences."""
        self.call, self.weights, self.trained, self.shared, self.saved = call, weights, trained, shared, saved
        self.gradients: list[Tensor | None] = [None] * len(weights)

    def save(self, *tensors: Tensor) -> None:
        if self.call.has_backward:
            self.saved.extend(tensors)

    def take(self, count: int) -> list[Tensor]:
        return [self.saved.pop() for _ in range(count)][::-1]

    def give(self, index: int, gradient: Tensor) -> None:
        if self.trained[index]:
            self.gradients[index] = gradient.to(self.weights[index].dtype)


class Lora(NamedTuple):
    a: int
    b: int
    rank: int
    scaling: float
    dropout: float

    def forward(self, tape: Tape, x: Sequence[Tensor], y: Tensor, start: int, base: Tensor | None) -> None:
        seed = torch.randint(1 << 31, (1,), device=y.device) if self.dropout else None
        low_rank = ops.shrink(x, tape.weights[self.a].t(), False, False, self._factor, self.dropout, seed)
        ops.expand(y, start, base, low_rank, tape.weights[self.b], 0.0, None)
        tape.save(low_rank, *([] if seed is None else [seed]))

    def backward(self, tape: Tape, x: Sequence[Tensor], grad: Sequence[Tensor], grad_x: Tensor | None) -> None:
        seed = tape.take(1)[0] if self.dropout else None
        tape.give(self.b, ops.shrink(grad, tape.take(1)[0], True, False, 1.0, 0.0, None))
        low_rank = ops.shrink(grad, tape.weights[self.b], False, False, self._factor, 0.0, None)
        tape.give(self.a, ops.shrink(x, low_rank, True, True, 1.0, self.dropout, seed))
        if grad_x is not None:
            ops.expand(grad_x, 0, None, low_rank, tape.weights[self.a].t(), self.dropout, seed)

    @property
    def _factor(self) -> float:
        return self.scaling / (1 - self.dropout) if self.dropout < 1 else 0.0


class Layer(NamedTuple):
    start: int
    """Its first column in the projection's result."""
    height: int
    parts: tuple[int, ...]
    """The float weight, or the stored parts of a quantized one."""
    bias: int | None
    adapters: tuple[Lora, ...] = ()


class Projection(NamedTuple):
    layers: tuple[Layer, ...]
    width: int
    height: int
    keys: tuple[str, ...] = ()
    """The headers of layers that are stored quantized, and so frozen."""

    def wanted_input(self, tape: Tape) -> Wanted:
        columnwise = tape.call.has_backward and self._is_trained(tape)
        return Wanted(tape.call.recipe.values, self._first(tape), "input", True, columnwise)

    def wanted_gradient(self, tape: Tape, *, dgrad: bool = True) -> Wanted:
        recipe, trained = tape.call.recipe, self._is_trained(tape)
        return Wanted(recipe.gradients, self._first(tape), "gradient", dgrad, trained, recipe.stochastic)

    def forward(self, tape: Tape, x: Sequence[Tensor], rows: int, *, dgrad: bool = True) -> Tensor:
        """x is `Operands.flat`, as `wanted_input` asks."""
        call = tape.call
        bases: list[Tensor] = []
        biases = [None if layer.bias is None else tape.weights[layer.bias] for layer in self.layers]
        if self._reads_stored_codes(tape):
            by_row = [x[0], x[1].expand(x[0].shape[0]).contiguous()]
            for layer, key, bias in zip(self.layers, self.keys, biases, strict=True):
                weight = _stored_operand(tape, layer, key)
                bases.append(ops.gemm(by_row, weight, [rows, layer.height], call.dtype, bias, True))
            y: Any = bases.pop() if len(bases) == 1 else x[0].new_empty((rows, self.height), dtype=call.dtype)
        else:
            bias = biases[0] if len(biases) == 1 or biases[0] is None else torch.cat(biases)  # type: ignore[arg-type]
            y = ops.gemm(x[:2], self._forward_weight(tape, dgrad), [rows, self.height], call.dtype, bias, True)
        for index, layer in enumerate(self.layers):
            base = bases[index] if bases else None
            for adapter in layer.adapters:
                adapter.forward(tape, _columns(x, rows, 0, self.width), y, layer.start, base)
                base = None
            if base is not None:
                y[:, layer.start : layer.start + layer.height] = base
        tape.save(*(x[:2] if self._is_adapted else ()), *(x[2:4] if self._is_trained(tape) else ()))
        result: Tensor = y
        return result

    def takes_epilogue(self, tape: Tape) -> bool:
        """Whether `gated_forward` is faster than `forward` and a quantize kernel. Biases are the caller's to refuse."""
        fits = self.width <= GATED_MAX_K and self.height % (2 * GATED_COLUMNS) == 0 and not self._is_adapted
        return fits and not self.keys and tape.call.recipe.is_by_tensor and is_hopper(self._first(tape).device)

    def gated_forward(
        self, tape: Tape, x: Sequence[Tensor], rows: int, activation: str, wanted: Wanted
    ) -> list[Tensor]:
        weight = self._forward_weight(tape, True)
        tape.save(*(x[2:4] if self._is_trained(tape) else ()))
        operands: list[Tensor] = ops.gated_gemm(x[:2], weight, rows, activation, tape.call.has_backward, *wanted)
        return operands

    def backward(self, tape: Tape, grad: Sequence[Tensor], rows: int, *, dgrad: bool = True) -> Any:
        """The input's gradient, from `grad` as `wanted_gradient` asks. Those of the weights go to the tape."""
        if self._is_trained(tape):
            shape, dtype = [self.height, self.width], self._first(tape).dtype
            wgrad = ops.gemm(grad[2:4], tape.take(2), shape, dtype, None, False)
            for layer in self.layers:
                tape.give(layer.parts[0], wgrad[layer.start : layer.start + layer.height])
        x = _columns(tape.take(2), rows, 0, self.width) if self._is_adapted else []
        of_adapters = tape.take(sum(1 + bool(each.dropout) for layer in self.layers for each in layer.adapters))
        grad_x = None
        if dgrad:
            grad_x = ops.gemm(grad[:2], self._backward_weight(tape), [rows, self.width], tape.call.dtype, None, True)
        tape.saved.extend(of_adapters)
        for layer in self.layers[::-1]:
            for adapter in layer.adapters[::-1]:
                adapter.backward(tape, x, _columns(grad, rows, layer.start, layer.height), grad_x)
        return grad_x

    def bias_backward(self, tape: Tape, grad: Tensor) -> None:
        if any(layer.bias is not None and tape.trained[layer.bias] for layer in self.layers):
            total = grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
            for layer in self.layers:
                assert layer.bias is not None
                tape.give(layer.bias, total[layer.start : layer.start + layer.height])

    def _first(self, tape: Tape) -> Tensor:
        return tape.weights[self.layers[0].parts[0]]

    def _is_trained(self, tape: Tape) -> bool:
        return any(tape.trained[layer.parts[0]] for layer in self.layers)

    def _keeps_weight(self, tape: Tape) -> bool:
        """A frozen one is quantized again instead, since whoever freezes weights is short of memory."""
        return tape.call.has_backward and tape.call.keeps_weights and self._is_trained(tape)

    @property
    def _is_adapted(self) -> bool:
        return any(layer.adapters for layer in self.layers)

    def _reads_stored_codes(self, tape: Tape) -> bool:
        return bool(self.keys) and tape.call.recipe.is_fp8 and all(is_fp8_by_row(key) for key in self.keys)

    def _forward_weight(self, tape: Tape, dgrad: bool) -> list[Tensor]:
        keeps = dgrad and self._keeps_weight(tape)
        weight = self._quantize_weight(tape, rowwise=True, columnwise=keeps)
        tape.save(*(weight[2:4] if keeps else ()))
        return weight[:2]

    def _backward_weight(self, tape: Tape) -> list[Tensor]:
        if self._keeps_weight(tape):
            return tape.take(2)
        if not self._reads_stored_codes(tape):
            return self._quantize_weight(tape, rowwise=False, columnwise=True)[2:4]
        stored = [_stored_operand(tape, self.layers[index], key) for index, key in enumerate(self.keys)]
        transposed: list[Tensor] = ops.transpose([each[0] for each in stored], [each[1] for each in stored])
        return transposed

    def _quantize_weight(self, tape: Tape, *, rowwise: bool, columnwise: bool) -> list[Tensor]:
        inputs = [tape.weights[layer.parts[0]] for layer in self.layers]
        if self.keys:
            parts = [[tape.weights[index] for index in layer.parts] for layer in self.layers]
            inputs = [ops.dequantize(*pair, tape.call.dtype) for pair in zip(parts, self.keys, strict=True)]
        wanted = Wanted(tape.call.recipe.values, self._first(tape), "weight", rowwise, columnwise)
        operands: list[Tensor] = ops.quantize(inputs, "stack", False, *wanted)
        return operands


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_fp8_by_row(key: str) -> bool:
    """Whether an FP8 GEMM reads the stored codes. The tiled layout is quicker to dequantize than to undo."""
    header = header_of(key)
    spec, aligned = header.scheme.weights, not any(size % ALIGN for size in header.shape)
    by_row = spec.format.element == E4M3 and spec.format.scale == "float32" and spec.cover == "row"
    return by_row and not spec.sparse and aligned and header.layout != TILED.name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_canonical(key: str) -> bool:
    return header_of(key).layout == CANONICAL.name


def _stored_operand(tape: Tape, layer: Layer, key: str) -> list[Tensor]:
    parts = [tape.weights[index] for index in layer.parts]
    codes, scales = parts if _is_canonical(key) else ops.unpack(parts, key)
    return [codes.view(torch.float8_e4m3fn), scales.view(torch.float32).flatten()]


def _columns(operands: Sequence[Tensor], rows: int, start: int, width: int) -> list[Tensor]:
    """Some columns of the rowwise operand, without its padding."""
    return [operands[0][:rows, start : start + width], operands[1][:rows]]


class Reader:
    """Describes modules, and lists the tensors that the descriptions refer to."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Projection:
        layer = Layer(0, weight.shape[0], (self.add(weight),), None if bias is None else self.add(bias))
        return Projection((layer,), weight.shape[1], weight.shape[0])

    def projection(self, linears: Sequence[nn.Linear]) -> Projection:
        layers, keys, start = [], [], 0
        for linear in linears:
            base, adapters = base_of(linear), []
            if isinstance(linear, Adapted):
                for (a, b, scaling), dropout in zip(linear.adapters, linear.dropouts, strict=True):
                    adapters.append(Lora(self.add(a), self.add(b), a.shape[0], float(scaling), dropout))
            if isinstance(base, QuantLinear):
                keys.append(base.key)
            parts = base.stored_parts() if isinstance(base, QuantLinear) else [base.weight]
            bias = None if base.bias is None else self.add(base.bias)
            layers.append(Layer(start, base.out_features, tuple(map(self.add, parts)), bias, tuple(adapters)))
            start += base.out_features
        return Projection(tuple(layers), linears[0].in_features, start, tuple(keys))


def base_of(linear: nn.Linear) -> nn.Linear:
    return linear.base if isinstance(linear, Adapted) else linear
