"""int8 weights times float32 activations, as weighted sums of the weight's columns. Bound by reading the weight.

PyTorch's 8-bit embedding bag computes such sums at the speed of memory, which its int8 GEMV does not reach on
every CPU. It adds no rounding error of its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from thinbit.arithmetic import cdiv
from thinbit.formats.encoded import Encoded, row_chunks
from thinbit.formats.encoding import encode
from thinbit.formats.schemes import Scheme, Spec
from thinbit.kernels.gemm.cpu import is_int8_weight_only
from thinbit.kernels.gemm.kernel import Kernel, Problem, Run, Shape, narrow

WIDEST = 192
"""The most outputs whose accumulators fit in the vector registers."""
TRAILER = (1.0, -128.0)
"""The scale and offset that the operator reads after each row of its table."""


def _strips(outputs: int) -> tuple[int, int]:
    """How many strips, and how wide. A strip is one thread's work, so their number is even."""
    count = cdiv(outputs, 2 * WIDEST) * 2
    return count, cdiv(outputs, 16 * count) * 16


@dataclass(frozen=True)
class Columns:
    """The operator's table. Rows of the weight are padded to whole strips.

    codes:  [strips x in, width + 8] bytes: a strip's column plus 128, then the float32 factor 1 and offset -128
    scales: [out] float32 bits
    """

    name: str = "int8-columns"

    def pack(self, weight: Encoded) -> list[Tensor]:
        (outputs, inputs), codes = weight.shape, weight.parts["codes"]
        strips, width = _strips(outputs)
        table = codes.new_empty((strips, inputs, width + 8))
        table[..., :width] = (pad(codes, (0, 0, 0, strips * width - outputs)) ^ 128).view(strips, width, inputs).mT
        table[..., width:] = codes.new_tensor(TRAILER, dtype=torch.float32).view(torch.uint8)
        return [table.flatten(0, 1), weight.parts["scales"].flatten().expand(outputs).clone()]

    def unpack(self, parts: Sequence[Tensor], spec: Spec, shape: Shape, rows: Tensor | None = None) -> Encoded:
        strips, width = _strips(shape[0])
        table, scales = parts[0].view(strips, shape[1], -1), parts[1][:, None]
        if rows is None:
            codes = table[..., :width].mT.flatten(0, 1)[: shape[0]].contiguous()
            scales = scales[:1] if spec.cover == "tensor" else scales
            return Encoded(spec, shape, {"codes": codes ^ 128, "scales": scales})
        chosen = {"codes": table[rows // width, :, rows % width] ^ 128, "scales": scales[rows]}
        return Encoded(spec.per_row(), (len(rows), shape[1]), chosen)


LAYOUT = Columns()


def _epilogue(sums: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = (sums if sums.shape[1] == scales.shape[0] else sums[:, : scales.shape[0]]) * scales.view(torch.float32)
    return narrow(y if bias is None else y.add_(bias), dtype)


@functools.lru_cache(32)
def _bags(strips: int, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """The table's rows, where each strip starts among them, and the column of x that weighs each."""
    with torch.inference_mode(False):
        entries = torch.arange(strips * inputs, dtype=torch.int32, device="cpu")
        return entries, torch.arange(strips + 1, dtype=torch.int32, device="cpu") * inputs, entries.long() % inputs


def _bind_sums(problem: Problem) -> Run:
    strips, inputs = _strips(problem.shape[0])[0], problem.shape[1]
    bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    entries, starts, columns = _bags(strips, inputs)

    def gemv(x: Tensor, table: Tensor) -> Tensor:
        # Positional, for speed: no gradient scaling, mode "sum", not pruned, the weights, no mapping, last offset.
        sums: Tensor = bag(table, entries, starts, False, 0, False, x.take(columns), None, True)
        return sums.view(1, -1)

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x32 = x if x.dtype == torch.float32 else x.float()
        sums = gemv(x32, parts[0]) if x.shape[0] == 1 else torch.cat([gemv(row, parts[0]) for row in x32])
        return _epilogue(sums, parts[1], bias, x.dtype)

    return run


def _bind_dequantized(problem: Problem) -> Run:
    (strips, width), inputs = _strips(problem.shape[0]), problem.shape[1]

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x32, table = x.float(), parts[0].view(strips, inputs, -1)
        sums = x32.new_empty((len(x), strips, width))
        for chunk in row_chunks(strips, inputs * width, x.device):
            columns = table[chunk, :, :width].transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
            sums[:, chunk] = (x32 @ columns.sub_(128).flatten(1)).view(len(x), -1, width)
        return _epilogue(sums.flatten(1), parts[1], bias, x.dtype)

    return run


@functools.cache
def _operator_fault() -> str | None:
    """PyTorch has deprecated the operator, so it is tried once."""
    weight = encode(torch.tensor([[127.0, -3], [5, -127]], device="cpu"), "int8")
    try:
        run = _bind_sums(Problem(Scheme(weight.spec), (2, 2), torch.float32, torch.device("cpu")))
        y = run(torch.tensor([[2.0, 1]], device="cpu"), LAYOUT.pack(weight), None)
    except (AttributeError, RuntimeError):
        return "this PyTorch build has no 8-bit embedding bag"
    return None if y.tolist() == [[251, -117]] else "this PyTorch build lays out its 8-bit embedding bag differently"


_kernel = functools.partial(Kernel, device="cpu", serves=is_int8_weight_only, layout=LAYOUT)
SUMS = _kernel(
    name="cpu_int8_columns", refusal=lambda _: _operator_fault(), bind=_bind_sums, default_rows=4, timed_rows=16
)
DEQUANTIZED = _kernel(name="cpu_int8_widened", bind=_bind_dequantized)
