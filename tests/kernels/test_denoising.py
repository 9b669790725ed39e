"""What can be checked of the denoising kernels without a GPU."""

import pytest
import torch
from hopper_cases import assert_compiles, problem_of

from thinbit.formats.schemes import for_activations, parse
from thinbit.kernels.attention import diffusion as attention
from thinbit.kernels.elementwise.diffusion import MAX_WIDTH, source
from thinbit.kernels.gemm.sm90.config import Config
from thinbit.kernels.gemm.sm90.tilings import WAVE_COSTS, fewest_waves

pytest.importorskip("cuda.bindings")
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(("head", "dtype"), [(8, FP16), (72, BF16), (72, FP16), (128, BF16)], ids=str)
def test_attention_compiles_without_spills(head, dtype, eight_bit):
    for codes in (False, True) if dtype == BF16 else (False,):
        assert_compiles(attention.source(head, dtype, eight_bit=eight_bit, codes=codes))
    if eight_bit:
        assert_compiles(attention.quantize_qk_source(head, dtype))


@pytest.mark.parametrize(
    ("width", "dtype", "scheme"),
    [(1152, BF16, "fp8+fp8"), (3072, BF16, None), (MAX_WIDTH // 40 * 8, FP16, "int8+int8")],
    ids=str,
)
def test_row_kernels_compile_without_spills(width, dtype, scheme):
    spec = scheme and for_activations(parse(scheme).activations)
    assert_compiles(source("modulate", width, dtype, spec, ADDS=True, GATED=True, NORMED=True, MEASURES=bool(spec)))
    assert_compiles(source("activate", 5 * width, dtype, spec, PLAIN=width))
    if scheme:
        assert_compiles(source("weight_bound", 0, dtype, parse(scheme).weights, threads=512))
    assert_compiles(source("qk_norm_rope", width // 128 * 128, dtype, None, threads=128, HEAD=128, MOVES=True))


def test_the_compiled_blocks_row_kernels_compile_without_spills():
    for width, plain, dtype, scheme in ((12288, 3072, BF16, "fp8+fp8"), (MAX_WIDTH, 0, FP16, "int8+int8")):
        assert_compiles(source("gate", width, dtype, for_activations(parse(scheme).activations), PLAIN=plain, UP=True))
    for width, norm, table, is_complex in ((3072, 128, 128, True), (8192, 8192, 8192, False), (72, 0, 0, False)):
        assert_compiles(source("norm_rope", width, BF16, None, threads=128, NORM=norm, TABLE=table, COMPLEX=is_complex))


@pytest.mark.parametrize("scheme", ["fp8+fp8", "fp8+fp8:fast", "fp8+fp8:acc32", "int8+int8"])
def test_each_tiling_for_many_rows_compiles_without_spills(scheme):
    for tiling in WAVE_COSTS:
        assert_compiles(Config(problem_of(scheme, (1152, 1152)), tiling).source())


def test_a_tiling_whose_last_wave_is_nearly_empty_is_passed_over():
    """67 pairs of 256 x 128 would take two waves on 132 processors, and 66 take one."""
    assert fewest_waves(66 * 256, 256, 132, promotes=False).block_m == 256
    assert fewest_waves(67 * 256, 256, 132, promotes=False).block_m != 256


def test_images_that_each_start_a_block_get_a_tiling_that_wastes_no_rows_on_them():
    assert fewest_waves(132 * 192, 384, 132, promotes=True).block_m == 192
    assert fewest_waves(132 * 192, 384, 132, promotes=True, batch=99).block_m in (128, 256)
