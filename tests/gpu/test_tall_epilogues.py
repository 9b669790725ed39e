"""The decoding epilogues on tiles of more than 32 rows, in each way that a tile reaches them."""

from functools import partial

import pytest
import torch
from hopper_cases import precision, problem_of
from support import quantized_linear
from torch.nn.functional import gelu, silu

from thinbit.arithmetic import round_up
from thinbit.formats.encoding import encode_activations
from thinbit.kernels.elementwise.decoder import AddNorm
from thinbit.kernels.gemm.kernel import Operand, Weight
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.epilogues import GEGLU, NORM, RESIDUAL, SWIGLU, squares_for
from thinbit.kernels.gemm.sm90.launch import Gemm, input_quantizer
from thinbit.kernels.quantize.normed import add_norm_quantize
from thinbit.models.decoder import RMSNorm

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
INPUTS = 1152
CASES = pytest.mark.parametrize(
    ("scheme", "rows", "tiling"),
    [
        ("fp8:block+fp8:block", 250, Tiling(256, 2, 1, multicast=2, stream_k=True)),
        ("fp8+fp8", 250, Tiling(128, 2, 2, multicast=2)),
        ("int4", 200, Tiling(104, 2, 2, multicast=2, stream_k=True)),
        ("fp8+fp8", 100, Tiling(128, 2, 1, split_k=3, multicast=2)),
        ("fp8", 33, Tiling(64, 1, 2)),
        ("int8+int8", 256, Tiling(256, 2, 1, multicast=2)),
    ],
    ids=str,
)
pytestmark = pytest.mark.hopper


def bound(scheme, tiling, epilogue, sizes):
    """A launch, and float64 arithmetic on the same rounded operands."""
    layers = [quantized_linear(INPUTS, size, scheme, torch.bfloat16, device="cuda")[1] for size in sizes]
    problem = problem_of(scheme, (sum(round_up(size, 64) for size in sizes), INPUTS))
    gemm = Gemm(Config(problem, tiling, epilogue, len(sizes)))
    weights = [Weight(layer.out_features, layer.stored_parts(), layer.bias) for layer in layers]

    def exact(x, factor=1.0):
        x = encode_activations(x, problem.scheme.activations).decode() if problem.scheme.dynamic else x
        return torch.cat([x.double() @ each.encoded().decode().double().T * factor + each.bias for each in layers], 1)

    return lambda x, y, **fields: gemm(x, weights, y, **fields), exact


def half_normed(rows):
    x = torch.randn(rows, INPUTS, **BF16) * torch.logspace(0, 2, rows).to(**BF16)[:, None]
    squares = x.float().square().view(rows, -1, 16).sum(2)
    return Operand(x, squares=squares, epsilon=0.1), (x.double().square().mean(1, keepdim=True) + 0.1).rsqrt()


def assert_close(actual, expected, rounding):
    allowed = rounding * (6 * expected.square().mean(1, keepdim=True).sqrt() + 3 * expected.abs())
    excess = (actual.double() - expected).abs() / allowed
    assert (excess <= 1).all(), f"{int((~(excess <= 1)).sum())} elements are wrong, by up to {float(excess.max())}x"


def assert_writes_only(launch, x, expected, rounding, margin):
    """y is part of a wider matrix. With a margin of 8 its rows start on 16 bytes, which lets TMA store it."""
    (rows, columns), results = expected.shape, []
    for _ in range(2):
        guarded = torch.full((rows + 1, columns + 2 * margin), torch.nan, **BF16)
        launch(x, y := guarded[:rows, margin:-margin])
        assert_close(y, expected, rounding)
        assert guarded.isnan().sum() == guarded.numel() - y.numel()
        results.append(y)
    assert torch.equal(*results)


@CASES
def test_norm_divides_joined_weights_by_the_rms(scheme, rows, tiling):
    x, factor = half_normed(rows)
    for sizes, margin in (((19200, 128, 72), 8), ((19200, 40, 64), 8), ((128, 64, 37), 3)):
        launch, exact = bound(scheme, tiling, NORM, sizes)
        assert_writes_only(launch, x, exact(x.values, factor), precision(scheme, torch.bfloat16), margin)


@CASES
def test_gate_and_up_meet(scheme, rows, tiling):
    x, factor = half_normed(rows)
    epilogue, activation = (GEGLU, partial(gelu, approximate="tanh")) if scheme == "fp8+fp8" else (SWIGLU, silu)
    launch, exact = bound(scheme, tiling, epilogue, (19200,) if epilogue is GEGLU else (9992, 9992))
    gate, up = exact(x.values, factor).chunk(2, 1)
    for margin in (8, 3):
        assert_writes_only(launch, x, activation(gate) * up, 4 * precision(scheme, torch.bfloat16), margin)


@CASES
@pytest.mark.parametrize("outputs", [1096, 19200])
def test_the_residual_is_added_once(scheme, rows, tiling, outputs):
    launch, exact = bound(scheme, tiling, RESIDUAL, (outputs,))
    x, hidden, weight = (torch.randn(size, **BF16) for size in ((rows, INPUTS), (rows, outputs), (outputs,)))
    expected, rounding = hidden + 0.7 * exact(x), precision(scheme, torch.bfloat16)
    weighted, squares = torch.full_like(hidden, torch.nan), squares_for(hidden).fill_(torch.nan)
    launch(Operand(x), hidden, norm_weight=weight, weighted=weighted, squares=squares, factor=0.7, norm_offset=1.0)
    assert_close(hidden, expected, rounding)
    assert_close(weighted, expected * (1 + weight.double()), rounding)
    torch.testing.assert_close(squares.sum(1).double(), expected.square().sum(1), rtol=rounding, atol=0)


@pytest.mark.parametrize(
    ("scheme", "columns", "dtype"),
    [
        ("fp8+fp8", 5136, torch.bfloat16),
        ("int8+int8", 208, torch.float16),
        ("fp8:block+fp8:block", 1152, torch.bfloat16),
    ],
    ids=str,
)
def test_a_norm_that_quantizes_gives_the_bits_of_the_two_kernels(scheme, columns, dtype):
    hidden, y = torch.randn(2, 300, columns, device="cuda", dtype=dtype)
    norm, problem = RMSNorm(weight=torch.randn_like(y[0]), epsilon=0.1), problem_of(scheme, (64, columns), dtype)
    apart, fused = (AddNorm(hidden, y, torch.empty_like(y), norm, norm, 0.7, None) for _ in range(2))
    expected = apart.run()
    expected_codes, expected_scales = input_quantizer(problem)(expected)
    x, codes, scales = add_norm_quantize(fused, problem.scheme.activations)
    assert torch.equal(fused.sum, apart.sum) and torch.equal(x, expected) and torch.equal(codes, expected_codes)
    assert torch.equal(scales[..., :300], expected_scales[..., :300])
