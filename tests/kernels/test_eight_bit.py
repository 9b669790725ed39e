"""What can be checked of FP8 attention and the 8-bit grouped GEMM without a GPU."""

import pytest
import torch
from hopper_cases import assert_compiles, some
from torch.nn.functional import scaled_dot_product_attention

from thinbit.formats.schemes import parse
from thinbit.kernels.attention import diffusion_fp8
from thinbit.kernels.attention.diffusion_fp8_reference import attend_fp8
from thinbit.kernels.elementwise.activation import Activation
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.grouped import eight_bit

BF16, FP16 = torch.bfloat16, torch.float16


def error_of_twin(q, k, v, heads):
    by_head = (x.double().unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
    return float((attend_fp8(q, k, v, heads) - expected).norm() / expected.norm())


def test_large_channels_cost_the_twin_nothing():
    q, k, v = torch.randn(3, 2, 300, 128, generator=torch.Generator().manual_seed(0))
    plain = error_of_twin(q, k, v, 2)
    k[..., 5] += 50
    q[..., 9] *= 12
    k[..., 9] /= 12
    assert 0.01 < plain < 0.05 and error_of_twin(q, k, v, 2) < 1.05 * plain


def test_the_twin_keeps_a_long_tail_of_small_weights():
    q, k, v = torch.ones(1, 1, 16), torch.zeros(1, 32760, 16), torch.ones(1, 32760, 16)
    k[0, 0], v[0, 0] = 3, 0
    assert error_of_twin(q, k, v, 1) < 0.01


def test_the_twin_never_reads_keys_past_the_count():
    q, k, v = torch.randn(3, 2, 200, 32, generator=torch.Generator().manual_seed(0))
    k[1, 130:] = v[1, 130:] = torch.nan
    found = attend_fp8(q, k, v, 2, torch.tensor([200, 130]))
    assert torch.equal(found[1:], attend_fp8(q[1:], k[1:, :130], v[1:, :130], 2)) and found.isfinite().all()


@pytest.mark.parametrize("head", [128, 64, *some(range(72, 128, 8), 7), *some(range(8, 64, 8), 7)])
def test_attention_compiles_without_spills(head):
    pytest.importorskip("cuda.bindings")
    for dtype, codes in some([(BF16, False), (BF16, True), (FP16, False)], 3, head // 8 + 2):
        assert_compiles(diffusion_fp8.source(head, dtype, codes=codes))
        for source in diffusion_fp8.preparing_sources(head, dtype):
            assert_compiles(source)


@pytest.mark.parametrize("name", ["fp8+fp8", "fp8:block+fp8:block", "int8+int8", "fp8:g128+fp8:g128:acc32"])
def test_the_grouped_gemm_compiles_without_spills(name):
    pytest.importorskip("cuda.bindings")
    problem = Problem(parse(name), (1536, 2048), BF16, torch.device("cuda", 0), 128)
    cases = [(rows, activation) for rows in (1024, 65536) for activation in (Activation(), None)]
    for rows, activation in some(cases, 4, len(name)):
        assert_compiles(eight_bit.source(problem.scheme, BF16, 128, eight_bit.tiling_for(problem, rows), activation))
