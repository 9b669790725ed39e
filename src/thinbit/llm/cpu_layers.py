"""A pass's GEMMs and embeddings on a CPU. A layer that thinbit's kernels cannot read runs between native calls."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from thinbit.kernels.elementwise.cpu import copy
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.cpu import launch
from thinbit.kernels.gemm.cpu.entries import DTYPES, gemm_of
from thinbit.kernels.gemm.cpu.launch import Gemm, Output, Sorted
from thinbit.kernels.gemm.cpu.panels import PANELS
from thinbit.kernels.gemm.kernel import Epilogue
from thinbit.kernels.jit.program import Program
from thinbit.kernels.jit.threads import is_forked
from thinbit.llm.reused_backend import layers_of
from thinbit.llm.torch_backend import by_expert
from thinbit.measure.device import cpu_multiplies_bfloat16
from thinbit.models.decoder import Decoder, Experts, Layers, Stack
from thinbit.models.lora import Adapted
from thinbit.nn.layers import Quantized, QuantScaledEmbedding
from thinbit.nn.sites import is_scaled_embedding

FEW_ROWS, FEW_OUTPUTS = 32, 256
"""A float layer with more of both is faster in torch's GEMM."""

NATIVE = Epilogue("native")
"""Stands for a GEMM inside a program, in the timing cache. A CPU's GEMMs take no epilogues."""

_route = functools.cache(registry.choose_route)
"""A model that was pickled on another machine may name kernels that this one lacks."""


def obstacle(layer: nn.Module | Tensor) -> str | None:
    """Why no kernel of thinbit's reads this layer or stack of experts."""
    if isinstance(layer, Adapted):
        reasons = [obstacle(matrix) for adapter in layer.adapters for matrix in adapter[:2]]
        return obstacle(layer.base) or next(filter(None, reasons), None)
    if isinstance(layer, Quantized):
        header = layer.header
        if header.layout != PANELS.name:
            return f"they are on {header.route[0][1]}"
        shared_scale = header.experts and header.scheme.activations.cover == "tensor"
        return "each expert's activations have one scale" if shared_scale else None
    weight = cast(Tensor, layer if isinstance(layer, Tensor) else layer.weight)
    return (
        None if weight.dtype in DTYPES and weight.stride(-1) == 1 else "their float weights are transposed, or too wide"
    )


def notes(decoder: Decoder) -> tuple[str, ...]:
    layers: list[Any] = layers_of(decoder)
    layers += [stack for part in decoder.parts if isinstance(part, Experts) for stack in (part.gate_up, part.down)]
    return tuple(
        f"{count} of {len(layers)} layers run outside the step's native call, which is slower: {reason}."
        for reason, count in Counter(map(obstacle, layers)).items()
        if reason
    )


def embed(program: Program, table: Any, ids: Tensor) -> Tensor:
    scaled = isinstance(table, QuantScaledEmbedding) or is_scaled_embedding(table)
    plain = isinstance(table, Quantized) or (table.max_norm is None and (scaled or type(table) is nn.Embedding))
    if not plain or obstacle(table):
        y = program.empty(len(ids), table.embedding_dim)
        program.add_python(lambda ids, y: y.copy_(table(ids)), ids, y)
        return y
    dtype = table.like.dtype if isinstance(table, Quantized) else table.weight.dtype
    factor = float(torch.as_tensor(table.embed_scale).to(dtype)) if scaled else 1.0
    if not isinstance(table, Quantized):
        return copy(program, table.weight, program.empty(len(ids), table.embedding_dim), factor, ids=ids)
    y = _gemm(table, 1).look_up(program, table.stored_parts(), ids)
    return y if factor == 1 else copy(program, y, y, factor)


def project(program: Program, layers: Layers, x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """The layers' results side by side, from GEMMs that run at once. `dtype` is the model's."""
    sizes = [layer.out_features for layer in layers]
    y = program.empty(len(x), sum(sizes)) if out is None else out
    parts = list(zip(layers, y.split_with_sizes(sizes, 1), strict=True))
    native = []
    for layer, part in parts:
        if obstacle(layer) or _faster_in_torch(layer, len(x)):
            program.add_python(_in_torch(layer, dtype), x, part)
        else:
            native.append((layer, part))

    bases = [layer.base if isinstance(layer, Adapted) else layer for layer, _ in native]
    gemms = [_gemm(base, len(x)) if isinstance(base, Quantized) else None for base in bases]
    converted: dict[launch.Form, Tensor] = {}
    for gemm in gemms:
        if gemm and gemm.form not in converted:
            converted[gemm.form] = gemm.convert(program, x, joins=bool(converted))
    for index, base, gemm, (_, part) in zip(itertools.count(), bases, gemms, native):
        if gemm:
            weight = cast(Quantized, base).stored_parts()
            gemm.add(program, converted[gemm.form], weight, Output(part, base.bias), joins=index > 0)
        else:
            launch.add_float_gemm(program, x, base.weight, Output(part, base.bias), joins=index > 0)
    for layer, part in native:
        for a, b, scaling in layer.adapters if isinstance(layer, Adapted) else ():
            low = program.empty(len(x), len(a))
            launch.add_float_gemm(program, x, a, Output(low))
            launch.add_float_gemm(program, low, b, Output(part, factor=scaling, accumulates=True))
    return y


def bind_alone(_: Epilogue, layer: nn.Linear, x: Tensor) -> Callable[[], object]:
    """For timing: what a step runs for one GEMM."""
    program, x = Program(), x.float()
    project(program, (layer,), x, layer.like.dtype if isinstance(layer, Quantized) else layer.weight.dtype)
    return functools.partial(_run, layer, x, program=program)


def _run(*_: object, program: Program) -> None:
    """Its other arguments keep the program's tensors alive."""
    program.run()


def grouped(program: Program, stack: Stack, bias: Tensor | None, x: Tensor, ids: Tensor, experts: Sorted) -> Tensor:
    """A row for each id, of which each row of x has equally many."""
    y = program.empty(len(ids), stack.shape[1] if isinstance(stack, Tensor) else stack.header.shape[0])
    if obstacle(stack):
        dtype = stack.dtype if isinstance(stack, Tensor) else stack.like.dtype
        program.add_python(lambda x, ids, y: y.copy_(by_expert(stack, bias, x.to(dtype), ids.long())), x, ids, y)
    elif isinstance(stack, Tensor):
        launch.add_float_gemm(program, x, stack, Output(y, bias), experts)
    else:
        gemm = _gemm(stack, len(ids))
        gemm.add(program, gemm.convert(program, x), stack.stored_parts(), Output(y, bias), experts)
    return y


def _gemm(layer: Quantized, rows: int) -> Gemm:
    header = layer.header
    return gemm_of(registry.kernel_at(_route(layer.problem, header.route), rows), header.scheme, header.shape)


def _faster_in_torch(layer: nn.Linear, rows: int) -> bool:
    base = layer.base if isinstance(layer, Adapted) else layer
    if rows <= FEW_ROWS or layer.out_features <= FEW_OUTPUTS or isinstance(base, Quantized) or is_forked():
        return False
    return base.weight.dtype == torch.float32 or (base.weight.dtype == torch.bfloat16 and cpu_multiplies_bfloat16())


def _in_torch(layer: nn.Linear, dtype: torch.dtype) -> Callable[[Tensor, Tensor], object]:
    return lambda x, y: y.copy_(layer(x.to(dtype)))
