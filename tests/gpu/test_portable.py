"""The portable GEMM's tilings, which any card can run. The other files test it as the default of other cards."""

from dataclasses import replace

import pytest
import torch
from hopper_cases import card, precision, problem_of, skip_without_fp8
from support import as_multiplied, assert_is_product, quantized_linear
from torch.nn.functional import silu

from thinbit.kernels.gemm.kernel import CANONICAL, Operand, Weight
from thinbit.kernels.gemm.portable.config import Config, Tiling
from thinbit.kernels.gemm.portable.launch import Gemm, bind_widened
from thinbit.kernels.gemm.sm90.epilogues import SWIGLU
from thinbit.kernels.gemm.sm90.layout import TILED

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
TILINGS = [
    Tiling(1, 1, 2, slices=4),
    Tiling(1, 2, 2, slices=2),
    Tiling(4, 1, 2, slices=4),
    Tiling(16, 2, 2, slices=2, parts=2),
    Tiling(32, 4, 2, slices=2),
    Tiling(64, 4, 4, parts=2),
    Tiling(64, 2, 4, parts=4),
    Tiling(128, 4, 2, warps_m=2),
]


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(map(str, tiling)))
@pytest.mark.parametrize("scheme", ["int4", "fp8:block+fp8:block"])
def test_tiling_matches_float64_with_and_without_split_k(scheme, tiling):
    if "+fp8" in scheme and card() < (8, 9):
        pytest.skip("needs FP8 instructions")
    _, layer = quantized_linear(2176, 640, scheme, torch.bfloat16, device="cuda")
    problem = problem_of(scheme, (640, 2176))
    weight = Weight(640, (CANONICAL if "+" in scheme else TILED).pack(layer.encoded()), layer.bias)
    tiling = tiling._replace(parts=1, warps_m=tiling.warps_m * min(2, tiling.parts)) if "+" in scheme else tiling
    config = Config(problem.scheme, problem.dtype, (8, 9), tiling)
    for splits in (1, 3):
        x = torch.randn(9 * tiling.block_m + 1, 2176, **BF16)
        results = [torch.full((len(x), 640), torch.nan, **BF16) for _ in range(3)]
        for y in results:
            Gemm(problem, replace(config, splits=splits))(Operand(x), [weight], y)
        assert_is_product(results[0], layer, x, precision=precision(scheme, x.dtype))
        assert all(torch.equal(y, results[0]) for y in results)
    x = x[: max(1, tiling.block_m - 1)]
    y = torch.full((len(x), 320), torch.nan, **BF16)
    Gemm(problem, replace(config, epilogue=SWIGLU, splits=2))(Operand(x), [weight], y)
    gate, up = (as_multiplied(layer, x).double() @ layer.encoded().decode().double().T + layer.bias).chunk(2, 1)
    torch.testing.assert_close(y.double(), silu(gate) * up, atol=0.04, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["int8+int8", "fp8:tensor+fp8:tensor", "fp8:block+fp8:block"])
def test_dequantizing_both_sides_matches_float64(scheme, dtype):
    skip_without_fp8(scheme)
    _, layer = quantized_linear(1152, 328, scheme, dtype, device="cuda")
    run, parts = bind_widened(problem_of(scheme, (328, 1152), dtype)), CANONICAL.pack(layer.encoded())
    for rows in (1, 300):
        x = torch.randn(rows, 1152, device="cuda", dtype=dtype)
        y = run(x, parts, layer.bias)
        assert_is_product(y, layer, x, precision=precision(scheme, dtype))
        assert torch.equal(y, run(x, parts, layer.bias))
