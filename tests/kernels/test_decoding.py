"""What can be checked of the decoding kernels without a GPU."""

import pytest
import torch
from hopper_cases import assert_compiles
from hypothesis import given
from hypothesis import strategies as st

from thinbit.kernels.decoding import sources

pytest.importorskip("cuda.bindings")
from thinbit.llm import kernel_loop


@pytest.mark.parametrize(
    ("architecture", "count", "size", "dtype", "fp8", "depth"),
    [
        ("sm_90a", 8, 128, torch.bfloat16, False, 2),
        ("sm_90a", 14, 128, torch.float16, True, 2),
        ("sm_90a", 6, 64, torch.float16, False, 2),
        ("sm_89", 32, 128, torch.bfloat16, True, 1),
        ("sm_89", 32, 128, torch.bfloat16, False, 1),
        ("sm_80", 2, 80, torch.float16, False, 2),
    ],
)
def test_the_other_kernels_compile_and_fit_every_gpu_that_they_claim(architecture, count, size, dtype, fp8, depth):
    heads = sources.Heads(count=count, kv_count=2, size=size, normed=fp8, dtype=dtype, fp8_cache=fp8, depth=depth)
    assert heads.source("attend").shared_bytes <= (99 if depth == 1 else 163) << 10
    for source in (heads.source("attend"), heads.source("rotate"), sources.swiglu(dtype), sources.sample(dtype)):
        assert_compiles(source, architecture)
    assert_compiles(sources.add_norm(size * 128, dtype), architecture)


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_chunks_hold_every_token_once_and_in_order(lengths):
    prompts, seen = [[100 * row + i for i in range(length)] for row, length in enumerate(lengths)], []
    for pieces in kernel_loop._packed(prompts, 12):
        assert sum(len(ids) for _, _, ids in pieces) <= 12
        assert len(pieces) == 1 or all(ids == prompts[row] for row, _, ids in pieces)
        assert all(ids[0] == 100 * row + start for row, start, ids in pieces)
        seen += [token for _, _, ids in pieces for token in ids]
    assert seen == [token for prompt in prompts for token in prompt]
