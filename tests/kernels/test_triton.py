"""What can be checked of the GPU kernels without a GPU. Each needs a process of its own: the mode is set on import."""

import os

import pytest
from support import python

pytest.importorskip("triton")


def test_kernels_are_right_in_the_interpreter():
    code = "from triton_interpreter import main; main()"
    assert python(code, env=os.environ | {"TRITON_INTERPRET": "1"}).split() == ["checked"]


def test_kernels_compile_for_the_h100_without_spills():
    compiled = set(python("from triton_compiler import main; main()").split())
    assert compiled == {"gemv", "few_rows", "widen", "quantize_rows", "dynamic_product"}
