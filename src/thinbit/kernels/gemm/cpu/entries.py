"""The registry's entries for thinbit's own CPU kernels. They differ in what x is converted to.

One that rounds x to 8 bits is a default only for many rows, and beside weights of up to 4 bits, which err far more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thinbit.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT8, unsigned_integer
from thinbit.formats.schemes import FLOAT_SCALES, Scheme, parse
from thinbit.kernels.gemm.cpu.launch import SCALES, Gemm, Operand, Output, sort_rows
from thinbit.kernels.gemm.cpu.panels import PANELS, as_bytes
from thinbit.kernels.gemm.kernel import GroupedRun, Kernel, Problem, Run, Shape, narrow
from thinbit.kernels.jit import host
from thinbit.kernels.jit.program import Program, with_huge_pages

SIGNED = (INT8, E4M3, E5M2, E2M3, E3M2, E2M1)
ELEMENTS = (*SIGNED, *map(unsigned_integer, range(2, 8)))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INT16_ROUNDING = "quantizes activations to 16-bit integers, with a scale for every 256 or fewer"
MAX_FUNCTIONS = 256
"""Row counts whose programs a layer's shape keeps."""
IN_GROUPS = parse("int8:g32").weights


def gemm_of(kernel: str, scheme: Scheme, shape: Shape) -> Gemm:
    """What a kernel of this file runs. It is compiled when it is first asked for."""
    if kernel in (INT8_GROUPS.name, GROUPED_INT8.name):
        scheme = Scheme(scheme.weights, IN_GROUPS)
    return _gemm(scheme, shape, Operand.BFLOAT16 if kernel == BFLOAT16.name else _operand(scheme), host.isa())


_gemm = functools.cache(Gemm)


def _operand(scheme: Scheme) -> Operand:
    if not as_bytes(scheme.weights.element):
        return Operand.FLOAT32
    return Operand.INT8 if scheme.activations.format.element == INT8 else Operand.INT16


def _serves(*operands: Operand) -> Callable[[Scheme], bool]:
    def serves(scheme: Scheme) -> bool:
        weights, activations = scheme.weights, scheme.activations
        if weights.sparse or not weights.format.is_among(ELEMENTS, SCALES):
            return False
        quantizes = not scheme.dynamic or activations.format.is_among(SIGNED, (*FLOAT_SCALES, "e8m0"))
        return quantizes and _operand(scheme) in operands

    return serves


def _has_int8_dot() -> bool:
    return (isa := host.isa()) is not None and isa.has_int8_dot


def _has_bfloat16() -> bool:
    return (isa := host.isa()) is not None and "avx512_bf16" in isa.capabilities


def _bind(kernel: str, problem: Problem) -> Run:
    gemm, outputs = gemm_of(kernel, problem.scheme, problem.shape), problem.shape[0]
    functions: dict[object, Callable[..., None]] = {}

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if x.dtype not in DTYPES:
            return narrow(run(x.float(), parts, None if bias is None else bias.float()), x.dtype)
        y = with_huge_pages(x.new_empty((x.shape[0], outputs)))
        tensors, key = (x, y, *parts, *(() if bias is None else (bias,))), (x.shape[0], x.dtype, bias is None)
        if (function := functions.get(key)) is None:
            if len(functions) >= MAX_FUNCTIONS:
                functions.clear()
            program = Program()
            own_bias = None if bias is None else torch.empty_like(bias)  # it might share its address with x
            gemm.add(program, gemm.convert(program, x), parts, Output(y, own_bias))
            function = functions[key] = program.as_function(x, y, *parts, *(() if own_bias is None else (own_bias,)))
        function(*tensors)
        return y

    return run


def _bind_grouped(kernel: str, problem: Problem) -> GroupedRun:
    gemm = gemm_of(kernel, problem.scheme, problem.shape)

    def run(x: Tensor, parts: Sequence[Tensor], ids: Tensor) -> Tensor:
        if x.dtype not in DTYPES:
            return narrow(run(x.float(), parts, ids), x.dtype)
        program, ids, y = Program(), ids.clamp(-1, problem.experts).int(), x.new_zeros((len(ids), problem.shape[0]))
        experts = sort_rows(program, ids, problem.experts)
        gemm.add(program, gemm.convert(program, x, joins=True), parts, Output(y), experts)
        program.run()
        return y

    return run


def _kernel(name: str, refusal: Callable[[Problem], str | None] = lambda _: None, **fields: Any) -> Kernel:
    def refuse(problem: Problem) -> str | None:
        return host.missing_tool() or refusal(problem)

    return Kernel(name=name, device="cpu", layout=PANELS, refusal=refuse, bind=functools.partial(_bind, name), **fields)


GROUPED = _kernel(
    "simd_grouped",
    serves=lambda scheme: _serves(*Operand)(scheme) and scheme.activations.cover != "tensor",
    bind_grouped=functools.partial(_bind_grouped, "simd_grouped"),
    rounding=f"beside integer or four-bit weights, it {INT16_ROUNDING}",
)
_in_groups = functools.partial(
    _kernel,
    refusal=lambda _: None if _has_int8_dot() else "needs VNNI or NEON",
    serves=lambda scheme: _serves(Operand.INT16)(scheme) and not scheme.dynamic,
    default_rows_of=lambda scheme: None if scheme.weights.element.bits <= 4 else 0,
    rounding="quantizes activations to int8, in groups of 32",
)
GROUPED_INT8 = _in_groups(
    "simd_grouped_int8", default_above=256, bind_grouped=functools.partial(_bind_grouped, "simd_grouped_int8")
)
INT8_GROUPS = _in_groups("simd_int8_groups", default_above=32)
BFLOAT16 = _kernel(
    "simd_bfloat16",
    lambda _: None if _has_bfloat16() else "needs AVX-512 BF16",
    serves=_serves(Operand.FLOAT32),
    default_rows=0,
    rounding="rounds activations to bfloat16",
)
INT16 = _kernel("simd_int16", serves=_serves(Operand.INT16), rounding=INT16_ROUNDING)
KERNELS = (
    GROUPED,
    GROUPED_INT8,
    _kernel("simd_int8", serves=_serves(Operand.INT8)),
    INT16,
    INT8_GROUPS,
    _kernel("simd_float32", serves=_serves(Operand.FLOAT32)),
    BFLOAT16,
)
