"""Adds the CPU's GEMMs to a program: quantized.c, floats.c, and experts.c."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thinbit.arithmetic import cdiv, round_up
from thinbit.formats.schemes import Scheme, Spec, for_activations
from thinbit.kernels.gemm.cpu.panels import PANEL
from thinbit.kernels.gemm.kernel import Shape
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import TYPES, Program, array

EXPERTS = "gemm/cpu/experts.c"
SCALES = ("float32", "bfloat16", "e8m0", "e4m3")
RULES = (None, "floor", "ceil")
TASK_WEIGHTS = 1 << 16
"""A task takes about this many weights of one row, which is long beside taking it, and short beside a layer."""
BLOCK_ROWS, BLOCK_BYTES = 64, 1 << 18
"""The most of x in one task, so that it stays in L2."""


class Operand(IntEnum):
    """What x is converted to, as dot.h numbers it."""

    INT8 = 0
    INT16 = 1
    FLOAT32 = 2
    BFLOAT16 = 3


OPERAND_BYTES = (1, 2, 4, 2)
LONGEST_BLOCK = (1024, 256, 128, 256)
"""The most inputs in one accumulator, for each operand."""


class Output(NamedTuple):
    """y = x @ w.T * factor + bias, or with `accumulates`, y += that. Experts have a row of the bias each."""

    y: Tensor
    bias: Tensor | None = None
    factor: float = 1.0
    accumulates: bool = False


class Sorted(NamedTuple):
    """The rows of y, by expert."""

    segments: Tensor
    order: Tensor


def route(
    program: Program, logits: Tensor, top_k: int, factor: float, scales: Tensor | None, *, normalized: bool
) -> tuple[Tensor, Tensor]:
    """The ids of all tokens' experts, and their weights as [token, top_k]."""
    tokens, experts = logits.shape
    ids, weights = program.empty(tokens * top_k, dtype=torch.int32), program.empty(tokens, top_k)
    fields: dict[str, Any] = {"logits": array(logits), "expert_scales": array(scales), "ids": ids, "weights": weights}
    fields |= {"experts": experts, "top_k": top_k, "normalized": normalized, "logit_factor": factor}
    program.add(host.library(EXPERTS)["route"], tokens, **fields)
    return ids, weights


def mix(program: Program, outputs: Tensor, weights: Tensor, shared: Tensor | None, logits: Tensor | None) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus `shared` times the sigmoid of `logits`."""
    y = program.empty(len(weights), outputs.shape[1])
    arrays: dict[str, Any] = {
        "outputs": array(outputs),
        "shared": array(shared),
        "shared_logits": array(logits),
        "y": array(y),
    }
    sizes: dict[str, Any] = {"weights": weights, "top_k": weights.shape[1], "size": y.shape[1]}
    program.add(host.library(EXPERTS)["mix"], len(y), **arrays | sizes)
    return y


def sort_rows(program: Program, ids: Tensor, experts: int) -> Sorted:
    """`ids` are int32."""
    count = ids.numel()
    segments = min(count, experts + count // BLOCK_ROWS)
    result = Sorted(program.empty(segments, 3, dtype=torch.int32), program.empty(count, dtype=torch.int32))
    sizes: dict[str, Any] = {"count": count, "experts": experts, "segment_count": segments, "segment_rows": BLOCK_ROWS}
    places = program.empty(experts, dtype=torch.int32)
    program.add(host.library(EXPERTS)["sort_rows"], 1, ids=ids, places=places, **result._asdict(), **sizes)
    return result


class Form(NamedTuple):
    """Of a converted x. GEMMs with equal forms can share one."""

    library: host.Library
    activations: Spec
    inputs: int
    block: int


class Gemm:
    """For weights of one scheme and shape, in the layout of panels.py."""

    def __init__(self, scheme: Scheme, shape: Shape, operand: Operand, isa: host.Isa) -> None:
        weights, activations, (self.outputs, inputs) = scheme.weights, for_activations(scheme.activations), shape
        if operand == Operand.INT8 and not isa.has_int8_dot:
            operand = Operand.INT16  # their 8-bit multiplication saturates, and this holds the same codes
        element, self._width = weights.element, round_up(inputs, PANEL)
        library = host.library(
            "gemm/cpu/quantized.c",
            BITS=element.bits,
            EXPONENT_BITS=element.exponent_bits,
            UNSIGNED=element.unsigned,
            ZERO_POINT=weights.zero_point,
            SCALE=SCALES.index(weights.format.scale),
            OPERAND=operand,
        )
        block = min(LONGEST_BLOCK[operand], weights.group or self._width, activations.group or self._width)
        self.form, self._weights = Form(library, activations, inputs, block), weights
        self._row_bytes = round_up(self._width * OPERAND_BYTES[operand] + 8 * cdiv(self._width, block), 64)
        self._quantizer = _quantizer(activations, inputs)

    def convert(self, program: Program, x: Tensor, *, joins: bool = False) -> Tensor:
        (rows, inputs), library = x.shape, self.form.library
        converted = program.empty(rows, self._row_bytes, dtype=torch.uint8)
        amax = program.empty(1) if self.form.activations.cover == "tensor" else None
        fields: dict[str, Any] = {"x": array(x), "to": self._converted(converted), "rows": rows, "inputs": inputs}
        fields |= {"quantizer": self._quantizer | {"tensor_amax": amax}, "task_rows": cdiv(4096, inputs)}
        if amax is not None:
            program.add(library["find_tensor_amax"], 1, **fields)
        program.add(library["convert"], cdiv(rows, cdiv(4096, inputs)), joins=joins and amax is None, **fields)
        return converted

    def add(
        self,
        program: Program,
        converted: Tensor,
        parts: Sequence[Tensor],
        out: Output,
        experts: Sorted | None = None,
        *,
        joins: bool = False,
    ) -> None:
        tasks, fields = _cut(len(converted), self.form.inputs, self._row_bytes, out, experts)
        fields |= {"x": self._converted(converted), "w": self._weight(parts), "joins": joins}
        program.add(
            self.form.library["gemm"], tasks, reads=parts[0] if len(converted) == 1 and not experts else None, **fields
        )

    def look_up(self, program: Program, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
        """Some of the weight's rows, in float32. The caller vouches for `ids`, which are int32."""
        y = program.empty(len(ids), self.form.inputs)
        program.add(self.form.library["look_up"], len(ids), w=self._weight(parts), ids=ids, y=y, inputs=y.shape[1])
        return y

    def _converted(self, rows: Tensor) -> dict[str, Any]:
        return {"rows": rows, "row_bytes": self._row_bytes, "width": self._width, "block": self.form.block}

    def _weight(self, parts: Sequence[Tensor]) -> dict[str, Any]:
        third = parts[2] if len(parts) > 2 else None
        tensors = {"codes": parts[0], "scales": parts[1], "zeros": third, "tensor_scale": third}
        return tensors | {"outputs": self.outputs, "width": self._width, "group": self._weights.group or self._width}


def add_float_gemm(
    program: Program, x: Tensor, weight: Tensor, out: Output, experts: Sorted | None = None, *, joins: bool = False
) -> None:
    """x is float32. The weight is [out, in], or [expert, out, in], with contiguous rows."""
    tasks, fields = _cut(len(x), x.shape[1] * weight.itemsize, x.shape[1] * 4, out, experts)
    fields |= {"x": array(x), "w": array(weight), "expert_stride": weight.stride(0), "inputs": x.shape[1]}
    function = host.library("gemm/cpu/floats.c", TYPE=TYPES[weight.dtype])["gemm"]
    program.add(function, tasks, joins=joins, reads=weight if len(x) == 1 and not experts else None, **fields)


def _cut(rows: int, depth: int, row_bytes: int, out: Output, experts: Sorted | None) -> tuple[int, dict[str, Any]]:
    """The count of tasks, and gemm.h's `Rows` and `Output`."""
    count, outputs = out.y.shape
    block = max(8, min(BLOCK_ROWS, BLOCK_BYTES // row_bytes // 8 * 8))
    segments = len(experts.segments) if experts else cdiv(count, block)
    panels = cdiv(TASK_WEIGHTS, PANEL * depth * math.isqrt(cdiv(count, segments)))
    order = experts._asdict() if experts else {"segments": None, "order": None}
    output = {"y": array(out.y), "bias": array(out.bias), "factor": out.factor, "accumulates": out.accumulates}
    return segments * cdiv(outputs, PANEL * panels), {
        "rows": order | {"count": count, "repeats": count // rows, "block": block},
        "out": output | {"outputs": outputs, "block": panels},
    }


def _quantizer(spec: Spec, inputs: int) -> dict[str, Any]:
    element = spec.format.element
    grid = element if element and not element.is_integer else None
    return {
        "group": spec.group or inputs if element else 0,
        "largest": element.largest if element else 0,
        "smallest_normal": 2.0**grid.min_exponent if grid else 0,
        "mantissa_bits": grid.mantissa_bits if grid else 0,
        "rule": RULES.index(spec.rule),
    }
