"""What can be checked of the GPU kernels without a GPU. Each needs a process of its own: the mode is set on import."""

import os

import pytest
from hopper_cases import some
from support import python

pytest.importorskip("triton")


def test_kernels_are_right_in_the_interpreter():
    code = "from triton_interpreter import main; main()"
    assert python(code, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["checked"]


@pytest.mark.parametrize("capability", some([80, 89, 90], 2))
def test_kernels_compile_and_do_not_spill_on_the_h100(capability):
    compiled = set(python(f"from triton_compiler import main; main({capability})").split())
    assert compiled == {"gemv", "few_rows", "quantize_rows", "dynamic_gemm", "quantize_tile"}


def test_training_kernels_match_their_plain_twins_in_the_interpreter():
    code = "from triton_interpreter import training; training()"
    assert python(code, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["checked"]


@pytest.mark.parametrize("capability", some([90, 89], 2))
def test_training_kernels_compile_and_do_not_spill_on_the_h100(capability):
    compiled = set(python(f"from triton_compiler import training; training({capability})").split())
    quantize = {"quantize_per_tensor", "find_amax", "quantize_per_row", "quantize_mx", "transpose_codes"}
    hopper = {"attend", "query_gradient", "key_gradient", "gated_gemm"} if capability == 90 else set()
    by_row = {"add_rms_norm", "rms_norm_gradients", "rope_heads", "cross_entropy_rows", "adamw_blocks"}
    assert compiled == quantize | hopper | by_row | {"shrink_tiles", "sum_partials", "expand_tiles"}


def test_short_attention_matches_float64_in_the_interpreter():
    code = "from triton_interpreter import short_attention; short_attention()"
    assert python(code, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["checked"]


def test_prefill_kernels_match_float64_in_the_interpreter():
    code = "from triton_interpreter import prefill; prefill()"
    assert python(code, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["checked"]


@pytest.mark.parametrize("capability", some([90, 89], 2))
def test_prefill_kernels_compile_and_do_not_spill_on_the_h100(capability):
    compiled = set(python(f"from triton_compiler import prefill; prefill({capability})").split())
    assert compiled == {"_attend", "_attend_paged", "_convolve", "_prepare", "_scan", "_finish", "_grouped"}
