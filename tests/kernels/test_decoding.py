"""What can be checked of the decoding kernels without a GPU."""

import pytest
import torch
from hopper_cases import NATIVE, assert_compiles, some
from hypothesis import given
from hypothesis import strategies as st

from thinbit.formats.schemes import parse
from thinbit.kernels.decoding import sources
from thinbit.kernels.gemm.kernel import Problem
from thinbit.kernels.gemm.sm90.fused_tilings import ROWS, fused_tiling, measured_tilings
from thinbit.kernels.gemm.sm90.recipes import Fusion, recipe_for

pytest.importorskip("cuda.bindings")
from thinbit.llm import kernel_loop


def fused_source(name, dtype, fusion, shape, rows):
    problem = Problem(parse(name), shape, dtype, torch.device("cuda", 0))
    fusion, tiling = fused_tiling(problem, fusion, rows)
    recipe = recipe_for(problem.scheme, dtype)
    assert tiling.block_m >= rows and (tiling.split * tiling.teams - 1) * recipe.stage_k < shape[1]
    assert fusion.ending != "gated" or tiling.block_n % 128 == 0
    return recipe.source(tiling, shape[0], fusion)


@pytest.mark.parametrize("family", sorted({family for family, _, _ in measured_tilings()}))
def test_every_shipped_tiling_compiles_without_spills(family):
    cases = [
        (Fusion(ending), (outputs, inputs), rows)
        for (own, rows, ending), shapes in measured_tilings().items()
        for inputs, outputs in shapes
        if own == family
    ]
    for source in some(dict.fromkeys(fused_source(family, torch.bfloat16, *case) for case in cases), 8):
        assert_compiles(source)


@pytest.mark.parametrize("name", NATIVE)
def test_every_scheme_compiles_without_spills(name):
    cases = [
        (torch.bfloat16, Fusion("normed", 3), (6144, 4096), 1),
        (torch.float16, Fusion("gated", 2), (28672, 4096), 1),
        (torch.bfloat16, Fusion("residual"), (4096, 14336), 16),
    ]
    for case in some(cases, 3, NATIVE.index(name)):
        assert_compiles(fused_source(name, *case))


@given(
    name=st.sampled_from(["float", *NATIVE]),
    ending=st.sampled_from(["normed", "gated", "residual"]),
    tiles=st.integers(1, 50) | st.integers(1, 5000),
    eights=st.integers(1, 100) | st.integers(1, 20_000),
)
def test_any_shape_gets_a_tiling(name, ending, tiles, eights):
    for rows in (*ROWS, 3):
        assert (
            fused_source(name, torch.bfloat16, Fusion(ending), (64 * tiles, 8 * eights), rows).shared_bytes < 228 << 10
        )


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
