"""What can be checked of the decoding kernels without a GPU."""

import pytest
import torch
from hopper_cases import assert_compiles

pytest.importorskip("cuda.bindings")
from thinbit.kernels.attention import decoder
from thinbit.kernels.attention.decoder import Heads
from thinbit.kernels.elementwise.decoder import add_norm_source, swiglu_source
from thinbit.kernels.sampling import sample


@pytest.mark.parametrize(
    ("architecture", "count", "size", "dtype", "fp8", "stages"),
    [
        ("sm_90a", 8, 128, torch.bfloat16, False, 2),
        ("sm_90a", 14, 128, torch.float16, True, 2),
        ("sm_90a", 6, 64, torch.float16, False, 2),
        ("sm_89", 32, 128, torch.bfloat16, True, 1),
        ("sm_89", 32, 128, torch.bfloat16, False, 1),
        ("sm_80", 2, 80, torch.float16, False, 2),
    ],
)
def test_the_other_kernels_compile_and_fit_every_gpu_that_they_claim(architecture, count, size, dtype, fp8, stages):
    heads = Heads(count=count, kv_count=2, size=size, qk_norm=fp8, dtype=dtype, fp8_cache=fp8)
    attention = decoder.decode_source(heads, stages)
    assert attention.shared_bytes <= (99 if stages == 1 else 163) << 10
    for source in (attention, decoder.prefill_source(heads), swiglu_source(dtype), sample.source(dtype)):
        assert_compiles(source, architecture)
    assert_compiles(add_norm_source(size * 128, dtype), architecture)
