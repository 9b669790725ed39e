"""What can be checked of the GEMMs with epilogues without a GPU."""

import pytest
import torch
from hopper_cases import NATIVE, assert_compiles, problem_of, some
from hypothesis import given
from hypothesis import strategies as st

from thinbit.kernels.gemm.kernel import Epilogue, Fusion
from thinbit.kernels.gemm.sm90 import epilogues
from thinbit.kernels.gemm.sm90.bind import bind_fused
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.decode_tilings import ROWS, decode_config, measured_tilings
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, SWIGLU
from thinbit.kernels.gemm.sm90.tilings import WAVE_COSTS

pytest.importorskip("cuda.bindings")
EPILOGUES = {each.name: each for each in vars(epilogues).values() if isinstance(each, Epilogue)}
BF16, FP16 = torch.bfloat16, torch.float16


def decode_source(name, dtype, fusion, shape):
    config = decode_config(problem_of(name, shape, dtype), fusion)
    if isinstance(config, Config):
        tiling = config.tiling
        assert tiling.block_m >= fusion.rows
        assert (tiling.split_k * tiling.slices - 1) * config.mainloop.stage_k < shape[1]
        assert not fusion.epilogue.paired or tiling.block_n % 128 == 0
    return config.source()


@pytest.mark.parametrize("name", EPILOGUES)
def test_every_epilogue_compiles_without_spills(name):
    """A fragment's in the pipelined GEMM, the GEMV and the small GEMM; a tile's in 8-bit and weight-only GEMMs."""
    epilogue = EPILOGUES[name]
    if epilogue.by_fragment:
        for scheme, rows, shape in (("int8", 8, (4096, 4096)), ("int4", 1, (4096, 4096)), ("int8", 8, (640, 576))):
            assert_compiles(decode_source(scheme, BF16, Fusion(epilogue, rows), shape))
        return
    for tiling in WAVE_COSTS:
        assert_compiles(Config(problem_of("fp8+fp8", (1152, 1152)), tiling, epilogue).source())
    if not epilogue.adjacent_outputs:
        assert_compiles(Config(problem_of("int4", (1152, 1152)), Tiling(128, 2, 1), epilogue).source())


@pytest.mark.parametrize(("scheme", "weights"), [("fp8+fp8", 3), ("float", 1)])
def test_a_tile_epilogue_refuses_joined_and_float_weights(scheme, weights):
    assert bind_fused(problem_of(scheme, (1152, 1152)), Fusion(epilogues.ADD, 256, weights)) is None


@pytest.mark.parametrize("family", sorted({family for family, _, _ in measured_tilings()}))
def test_every_shipped_decode_tiling_compiles_without_spills(family):
    sources = [
        decode_source(family, BF16, Fusion(EPILOGUES[name], rows), (outputs, inputs))
        for (own, rows, name), shapes in measured_tilings().items()
        for inputs, outputs in shapes
        if own == family
    ]
    for source in some(dict.fromkeys(sources), 8):
        assert_compiles(source)


@pytest.mark.parametrize("name", ["float", *NATIVE])
def test_every_scheme_compiles_for_decoding_without_spills(name):
    cases = [
        (BF16, Fusion(NORM, 1, weights=3), (6144, 4096)),
        (FP16, Fusion(SWIGLU, 1, weights=2), (28672, 4096)),
        (BF16, Fusion(RESIDUAL, 16), (4096, 14336)),
        (FP16, Fusion(SWIGLU, 9, weights=2), (5120, 960)),
        (BF16, Fusion(RESIDUAL, 1), (960, 2560)),
    ]
    for case in some(cases, 4, len(name)):
        assert_compiles(decode_source(name, *case))


def test_the_gemvs_prologue_compiles_without_spills():
    configs = [
        decode_config(problem_of(name, (outputs, inputs), dtype), Fusion(epilogue, 1, prologue=True))
        for name, dtype in (("int4", BF16), ("fp8", BF16), ("mxfp6", FP16), ("nvfp4", BF16))
        for inputs in (3840, 4096, 4608, 5376)
        for epilogue, outputs in ((NORM, 8192), (NORM, 16384), (SWIGLU, 30720), (SWIGLU, 43008))
    ]
    assert all(configs[:4])
    for config in some(filter(None, configs), 10):
        assert_compiles(config.source())


@pytest.mark.parametrize(
    ("name", "rows", "shape"),
    [("int4", 2, (8192, 3840)), ("fp8+fp8", 1, (8192, 3840)), ("int4", 1, (262208, 3840)), ("int4", 1, (8192, 8192))],
)
def test_only_a_gemv_with_few_blocks_and_a_short_row_takes_a_prologue(name, rows, shape):
    assert bind_fused(problem_of(name, shape), Fusion(NORM, rows, prologue=True)) is None


@given(
    name=st.sampled_from(["float", *NATIVE]),
    epilogue=st.sampled_from([NORM, SWIGLU, RESIDUAL]),
    tiles=st.integers(1, 50) | st.integers(1, 5000),
    eights=st.integers(1, 100) | st.integers(1, 20_000),
)
def test_any_shape_gets_a_decode_tiling(name, epilogue, tiles, eights):
    for rows in (*ROWS, 3):
        source = decode_source(name, BF16, Fusion(epilogue, rows), (64 * tiles, 8 * eights))
        assert source.shared_bytes < 228 << 10 and source.threads <= 1024
