"""Training's gate/up GEMM, with the activation and its quantization as the epilogue. It needs TMA.

[gate | up] then never reaches memory in 16 bits. Two blocks share an SM, so one's epilogue runs beside the other's
mainloop. That mainloop is slower than cuBLAS's, which outweighs the gain once K is long.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from thinbit.arithmetic import cdiv
from thinbit.kernels.gemm.triton.common import launch
from thinbit.kernels.quantize.training_operands import GATED_COLUMNS, AmaxHistory, Operand, OperandFormat, Operands
from thinbit.kernels.quantize.training_tiles import (
    ELEMENTS,
    correct_exponent,
    exponent_for,
    gated,
    magnitudes,
    store_both,
    tile_at,
)

ROWS, STEP_K, SECOND_PASS_PROGRAMS = 128, 128, 132


@triton.jit
def _activations(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, saved: tl.tensor, saved_scales: tl.tensor, index: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    row, column = index // (WIDTH // COLUMNS) * ROWS, index % (WIDTH // COLUMNS) * COLUMNS
    gate, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, K, x.block_shape[1]):
        tile = x.load([row, k])
        gate = tl.dot(tile, weight.load([column, k]).T, gate)
        up = tl.dot(tile, weight.load([WIDTH + column, k]).T, up)
    r, c = tile_at(index, WIDTH, ROWS, COLUMNS)
    return gated(gate * scale, up * scale, saved, saved_scales, index, r, c, rows, WIDTH, GELU), r, c


@triton.jit(do_not_specialize=["rows"])
def gated_gemm(
    amax: tl.tensor, last_amax: tl.tensor, x: tl.tensor, x_scale: tl.tensor, weight: tl.tensor, weight_scale: tl.tensor,
    saved: tl.tensor, saved_scales: tl.tensor, rowwise: tl.tensor, columnwise: tl.tensor, rowwise_scale: tl.tensor,
    columnwise_scale: tl.tensor, rows: tl.tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr, ELEMENT: tl.constexpr, LARGEST_BITS: tl.constexpr,
    LOWEST: tl.constexpr, STEP: tl.constexpr, SECOND_PASS: tl.constexpr,
) -> None:  # fmt: skip
    """It has the two passes of `quantize_per_tensor`."""
    index, scale = tl.program_id(0), tl.load(x_scale) * tl.load(weight_scale)
    exponent = exponent_for(tl.load(amax), LARGEST_BITS, STEP, LOWEST)
    if SECOND_PASS:
        correct = correct_exponent(amax, last_amax, rowwise_scale, columnwise_scale, LARGEST_BITS, STEP, LOWEST)
        tiles = tl.cdiv(rows, x.block_shape[0]) * (WIDTH // weight.block_shape[0])
        while index < tl.where(correct == exponent, 0, tiles):
            values, r, c = _activations(x, weight, scale, None, None, index, rows, K, WIDTH, GELU)
            store_both(rowwise, columnwise, (values,), correct, r, c, rows, 1, WIDTH, ELEMENT)
            index += tl.num_programs(0)
    else:
        values, r, c = _activations(x, weight, scale, saved, saved_scales, index, rows, K, WIDTH, GELU)
        tl.atomic_max(amax + 1, tl.max(magnitudes(values)), sem="relaxed")
        store_both(rowwise, columnwise, (values,), exponent, r, c, rows, 1, WIDTH, ELEMENT)


def gated_product(
    x: Operand, weight: Operand, rows: int, activation: str, format: OperandFormat, out: Operands, amax: AmaxHistory
) -> None:
    """Both operands have one scale. Half the weight's rows are a multiple of GATED_COLUMNS."""
    width = len(weight.values) // 2
    assert format.element.dtype is not None
    constants = {"K": x.values.shape[1], "WIDTH": width, "GELU": activation == "geglu", "STEP": format.step}
    constants |= {"LARGEST_BITS": format.largest_bits, "LOWEST": format.lowest, "num_warps": 8, "num_stages": 3}
    x_tiles = TensorDescriptor.from_tensor(x.values, [ROWS, STEP_K])
    weight_tiles = TensorDescriptor.from_tensor(weight.values, [GATED_COLUMNS, STEP_K])
    inputs = (amax.start(x.values), amax.last, x_tiles, x.scales, weight_tiles, weight.scales)
    outputs = (*out.saved, out.rowwise.values, out.columnwise.values, out.rowwise.scales, out.columnwise.scales)
    tiles = cdiv(rows, ROWS) * width // GATED_COLUMNS
    for second, programs, registers in ((False, tiles, 128), (True, min(tiles, SECOND_PASS_PROGRAMS), 255)):
        options = {"ELEMENT": ELEMENTS[format.element.dtype], "SECOND_PASS": second, "maxnreg": registers}
        launch(gated_gemm, (programs, 1), *inputs, *outputs, rows, **constants, **options)
