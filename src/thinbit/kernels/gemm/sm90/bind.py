"""From a problem to a function that runs it. Each GEMM is compiled when it is first needed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import linear

from thinbit.formats.schemes import Scheme, for_activations
from thinbit.kernels.gemm.kernel import Epilogue, Fusion, Operand, Problem, Run, Weight
from thinbit.kernels.gemm.sm90 import layout
from thinbit.kernels.gemm.sm90.config import Config
from thinbit.kernels.gemm.sm90.decode_tilings import decode_config, has_gemv, has_gemv_rows, pipelined_config
from thinbit.kernels.gemm.sm90.epilogues import NORM, STORE
from thinbit.kernels.gemm.sm90.few_tilings import FEWEST_WEIGHTS
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.mainloops import dequantizer
from thinbit.kernels.gemm.sm90.prepared import PreparingRun
from thinbit.kernels.gemm.sm90.tilings import tiling_for
from thinbit.kernels.jit.launch import aligned, load
from thinbit.kernels.jit.source import Source
from thinbit.kernels.quantize import run as quantizers

_gemm = functools.cache(Gemm)


def config_for(problem: Problem, rows: int, rank: int = 0) -> Config:
    if not _takes_gemv(problem, rows):
        return Config(problem, tiling_for(problem, rows, rank))
    if rank == 0:
        return pipelined_config(problem, Fusion(NORM, rows))  # without sums of squares, that epilogue only stores
    return Config(problem, tiling_for(problem, rows, rank - 1))


def _takes_gemv(problem: Problem, rows: int) -> bool:
    """Where decoding's kernels were measured to beat wgmma. They read x in whole 16 bytes."""
    (outputs, inputs), scheme = problem.shape, problem.scheme
    few = has_gemv(scheme) if rows == 1 else rows <= 8 and has_gemv_rows(scheme, rows)
    return few and inputs % 8 == 0 and outputs * inputs >= FEWEST_WEIGHTS


def bind(problem: Problem, *, rank: int = 0) -> Run:
    """`rank` counts down the likeliest tilings."""
    outputs = problem.shape[0]

    @functools.lru_cache(1024)
    def gemm(rows: int) -> Gemm:
        return _gemm(config_for(problem, rows, rank))

    def run(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        rows = x.shape[0]
        y = x.new_empty((rows, outputs))
        gemm(rows)(Operand(x), (Weight(outputs, parts, bias),), y)
        return y

    return PreparingRun(run, gemm)


def source(problem: Problem, rows: int, epilogue: Epilogue | None = None, *, rank: int = 0) -> Source | None:
    """Of the GEMM that `bind` runs for this count of rows, or that `bind_fused` runs with a decoding epilogue."""
    if epilogue is None:
        return config_for(problem, rows, rank).source()
    config = decode_config(problem, Fusion(epilogue, rows))
    return config.source() if config else None


def bind_fused(problem: Problem, fusion: Fusion, *, rank: int = 0) -> Gemm | None:
    epilogue, outputs = fusion.epilogue, problem.shape[0]
    if problem.dtype not in epilogue.dtypes:
        return None
    if epilogue.by_fragment:
        chosen = decode_config(problem, fusion)
        return None if chosen is None else _gemm(chosen)
    if (fusion.weights > 1 and epilogue != STORE) or problem.scheme.is_float:  # only the decoding kernels take those
        return None

    tiling = tiling_for(problem, fusion.batch * fusion.rows, rank, batch=fusion.batch, epilogue=epilogue)
    config = Config(problem, tiling, epilogue, fusion.weights)
    if epilogue.adjacent_outputs and (outputs % 16 or not config.mainloop.is_dense_by_row):
        return None
    if epilogue.batched and (fusion.rows < config.tiling.block_m or not config.tiling.stores_by_tma(outputs)):
        return None
    return _gemm(config)


def bind_fake_quantized(problem: Problem) -> Run:
    """For pairs of formats that no tensor core multiplies: x is quantized to its format and dequantized again."""
    spec = for_activations(problem.scheme.activations)
    weight_only = bind(replace(problem, scheme=Scheme(problem.scheme.weights)))
    return lambda x, parts, bias: weight_only(quantizers.dequantize(quantizers.quantize(x, spec), x.dtype), parts, bias)


def bind_dequantized(problem: Problem) -> Run:
    """With thousands of rows, dequantizing the weight once for cuBLAS costs less than doing so for every block of x."""
    dequantize = bind_dequantize(problem)
    return lambda x, parts, bias: linear(x, dequantize(parts), bias)


@functools.cache
def bind_dequantize(problem: Problem) -> Callable[[Sequence[Tensor]], Tensor]:
    """From the tiled layout to the float weight, whose rows may be strided."""
    function = load(dequantizer("dequantize_tiles", problem.scheme, problem.dtype), problem.device)
    outputs, inputs = problem.shape

    def run(parts: Sequence[Tensor]) -> Tensor:
        down, across, _ = parts[0].shape
        weight = parts[0].new_empty((down * layout.ROWS, across * layout.COLUMNS), dtype=problem.dtype)
        tiles, row_scales = aligned(parts[0]), parts[1]
        function(down * across, tiles=tiles, row_scales=row_scales, out=weight, outputs=outputs, across=across)
        return weight[:outputs, :inputs]

    return run


def gather_rows(scheme: Scheme, parts: Sequence[Tensor], rows: Tensor, out: Tensor) -> None:
    """Dequantizes some rows of a weight in the tiled layout. The caller vouches for `rows`, which are int64."""
    function = load(dequantizer("gather_rows", Scheme(scheme.weights), out.dtype), out.device)
    blocks = len(rows) * parts[0].shape[1]
    function(blocks, tiles=aligned(parts[0]), row_scales=parts[1], rows=rows, out=out, inputs=out.shape[1])
