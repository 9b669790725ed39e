"""What can be checked of the CUDA C++ kernels without a GPU."""

import itertools
import math
from unittest import mock

import pytest
import torch
from hopper_cases import CAST_FORMATS, KERNEL_OF, NATIVE, assert_compiles, problem_of, some
from hypothesis import given
from hypothesis import strategies as st

from thinbit.formats.schemes import for_activations, parse
from thinbit.kernels.gemm import registry
from thinbit.kernels.gemm.kernel import Fusion, Problem
from thinbit.kernels.gemm.sm90 import few_tilings
from thinbit.kernels.gemm.sm90.bind import config_for
from thinbit.kernels.gemm.sm90.config import MOST_SHARES, Config, Tiling
from thinbit.kernels.gemm.sm90.decode_tilings import decode_config
from thinbit.kernels.gemm.sm90.entries import MAX_EXPERTS
from thinbit.kernels.gemm.sm90.epilogues import NORM, RESIDUAL, STORE, SWIGLU
from thinbit.kernels.gemm.sm90.grouped import run as grouped
from thinbit.kernels.gemm.sm90.mainloops import dequantizer, mainloop_for
from thinbit.kernels.gemm.sm90.tilings import PING_PONG, ROWS, family_of, measured_tilings, ranked, tiling_for
from thinbit.kernels.quantize.run import DTYPES, Conversion

pytest.importorskip("cuda.bindings")
from thinbit.kernels.jit import compiler


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr("thinbit.measure.cards.processors", lambda _: 132)


@pytest.mark.parametrize(("name", "stream_k"), [("fp8", True), ("int8", False)])
def test_stages_of_half_a_tile_compile_without_spills(name, stream_k):
    config = Config(problem_of(name), Tiling(256, 2, 1, multicast=2, stream_k=stream_k))
    assert config.halves == 2 and config.stages >= 4
    assert_compiles(config.source())


@pytest.mark.parametrize("family", measured_tilings())
def test_every_shipped_tiling_compiles_without_spills(family):
    for tiling in some(sorted({tiling for each in measured_tilings()[family].values() for tiling in each}), 10):
        assert_compiles(Config(problem_of(family), tiling).source())


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "int4:g32", "fp8+fp8", "fp8:block+fp8:block"])
def test_modelled_tilings_compile_without_spills(name, h100):
    shapes, counts = ((4096, 14336), (28672, 4096)), (150, 256, 300, 600, 2048)
    tilings = {tiling_for(problem_of(name, shape), rows) for shape in shapes for rows in counts}
    for tiling in some(sorted(tilings), 5):
        assert_compiles(Config(problem_of(name), tiling).source())


@pytest.mark.parametrize(("name", "weights"), [("fp8+fp8:fast", 3), ("int8+int8", 1), ("int8+int8", 3)])
def test_ping_pong_compiles_without_spills(name, weights):
    assert_compiles(Config(problem_of(name, dtype=torch.float16), PING_PONG, STORE, weights).source())


@pytest.mark.parametrize(
    ("name", "outputs", "epilogue", "taken"),
    [
        ("int8+int8", 6144, STORE, True),
        ("fp8+fp8", 6144, STORE, False),
        ("int8+int8", 6143, STORE, False),
        ("int8+int8", 6144, NORM, False),
    ],
)
def test_ping_pong_is_only_for_plain_stores_by_tma_without_promotion(name, outputs, epilogue, taken, h100):
    assert tiling_for(problem_of(name, (outputs, 4096)), 8192, epilogue=epilogue).ping_pong == taken


@pytest.mark.parametrize("name", ["int4", "fp8+fp8", "fp8:block+fp8:block"])
def test_the_cost_model_keeps_most_sms_busy_to_the_end(name, h100):
    """Work that is useful, over what the busiest SM does on each of the 132."""
    for rows, (inputs, outputs) in itertools.product((256, 384, 640, 1100, 2048), ((14336, 4096), (5120, 34816))):
        tiling = tiling_for(problem_of(name, (outputs, inputs)), rows)
        blocks = tiling.work_tiles(rows, outputs) * tiling.multicast * tiling.split_k
        waves = blocks / 132 if tiling.stream_k else math.ceil(blocks / 132)
        assert rows * outputs / (132 * waves * tiling.block_m * tiling.block_n / tiling.split_k) > 0.8, tiling


@given(
    name=st.sampled_from(NATIVE),
    epilogue=st.sampled_from([STORE, NORM, SWIGLU, RESIDUAL]),
    rows=st.integers(33, 300) | st.integers(33, 9000),
    tiles=st.integers(1, 600),
    sixteens=st.integers(1, 40) | st.integers(1, 2000),
)
def test_any_count_of_rows_gets_a_tiling_that_can_run(name, epilogue, rows, tiles, sixteens):
    problem = problem_of(name, (128 * tiles, 16 * sixteens))
    with mock.patch("thinbit.measure.cards.processors", return_value=132):
        config = config_for(problem, rows) if epilogue is STORE else decode_config(problem, Fusion(epilogue, rows))
    if config is not None:
        tiling, stages = config.tiling, math.ceil(16 * sixteens / config.mainloop.stage_k)
        assert config.source() and stages >= (MOST_SHARES if tiling.stream_k else tiling.split_k * tiling.slices)
        assert epilogue is STORE or tiling.block_m > 32
        if config.mainloop.x_scales == "group" and (tiling.stream_k or epilogue is RESIDUAL):
            assert 256 % tiling.block_m == 0  # or else the last block's scales could lie past their padding


@given(
    name=st.sampled_from(NATIVE),
    rows=st.integers(1, 16),
    rank=st.integers(0, 2),
    outputs=st.integers(1, 9000) | st.integers(1, 300_000),
    inputs=st.integers(1, 9000) | st.integers(1, 8192).map(lambda eights: 8 * eights),
)
def test_few_rows_get_a_kernel_that_can_run(name, rows, rank, outputs, inputs):
    with mock.patch("thinbit.measure.cards.processors", return_value=132):
        config = config_for(problem_of(name, (outputs, inputs)), rows, rank)
    tiling = config.tiling
    assert config.source() and (tiling.split_k * tiling.slices - 1) * config.mainloop.stage_k < inputs
    if config.gemv:
        assert inputs % 8 == 0 and rows <= (1 if config.file == "gemv" else tiling.block_m)


@pytest.mark.parametrize(
    ("name", "rows", "files"),
    [
        ("fp8", 1, ["gemv", "weight_only"]),
        ("fp8", 2, ["weight_only", "weight_only"]),
        ("int4", 8, ["gemv_rows", "weight_only"]),
        ("int4", 9, ["weight_only", "weight_only"]),
        ("fp8+fp8", 1, ["eight_bit", "eight_bit"]),
    ],
)
def test_a_large_layer_takes_the_gemv_with_wgmma_as_its_runner_up(name, rows, files, h100):
    assert [config_for(problem_of(name, (5120, 17408)), rows, rank).file for rank in (0, 1)] == files


@pytest.mark.parametrize(
    ("name", "shape", "split_k", "resident"),
    [("int4", (9216, 3072), 4, 3), ("int4", (22016, 2048), 2, 3), ("fp8", (7168, 5120), 4, 2)],
)
def test_few_rows_get_the_tiling_that_was_measured_to_be_fastest(name, shape, split_k, resident, h100):
    """The nearest shape in the table has one that is a fifth slower."""
    assert tiling_for(problem_of(name, shape), 16) == Tiling(16, 2, 1, split_k, resident=resident)


def test_fitted_tilings_for_few_rows_compile_without_spills():
    names = [name for name in NATIVE if (family_of(parse(name)), 8) in few_tilings.RATES]
    cases = itertools.product(names, DTYPES[1:], few_tilings.candidates(16, (2048, 4096), 132))
    for name, dtype, tiling in some(cases, 47):
        if not mainloop_for(parse(name), dtype).crowded:
            assert_compiles(Config(problem_of(name, dtype=dtype), tiling).source())


@pytest.mark.parametrize("name", NATIVE)
def test_every_scheme_compiles_without_spills(name):
    scheme, turn = parse(name), NATIVE.index(name)
    for dtype, step in some(((torch.bfloat16, 0), (torch.float16, 4), (torch.float16, len(ROWS) - 1)), 3, turn):
        problem = problem_of(name, dtype=dtype)
        assert_compiles(Config(problem, ranked(problem, step)[0]).source())
    if scheme.dynamic:
        conversion = Conversion(for_activations(scheme.activations), 14336, torch.bfloat16)
        assert_compiles(conversion.quantize(feeds_gemm=True, interleaved="int4" in name))
    else:
        sources = [
            dequantizer("dequantize_tiles", scheme, torch.bfloat16),
            dequantizer("gather_rows", scheme, torch.float16),
        ]
        tilings = dict.fromkeys(grouped.tiling_for(2**power, 128, (1536, 2048)) for power in range(16))
        sources += [grouped.gemm_source(scheme, dtype, 128, tiling) for tiling in tilings for dtype in DTYPES[1:]]
        for source in some(sources, 11, turn):
            assert_compiles(source)


def test_the_kernels_around_a_grouped_gemm_compile():
    assert_compiles(grouped.sort_source(MAX_EXPERTS))
    assert_compiles(grouped.combine_source(torch.bfloat16, torch.float32, 8))
    assert_compiles(grouped.combine_source(torch.float16, torch.float16, 2))


@pytest.mark.parametrize("name", CAST_FORMATS)
def test_quantizers_compile_for_every_gpu_that_they_claim(name):
    for dtype, architecture in zip(DTYPES, ["sm_90a", "sm_89", "sm_80"], strict=True):
        conversion = Conversion(parse(name).weights, 11008, dtype)
        assert_compiles(conversion.quantize(), architecture)
        assert_compiles(conversion.dequantize(), architecture)
    assert_compiles(conversion.amax(), architecture)


@given(
    name=st.sampled_from(NATIVE), outputs=st.integers(1, 300_000), inputs=st.integers(1, 2000) | st.integers(1, 65536)
)
def test_any_shape_gets_tilings_that_leave_no_block_without_work(name, outputs, inputs):
    stage_k = mainloop_for(parse(name), torch.float16).stage_k
    for step in range(len(ROWS)):
        tilings = ranked(problem_of(name, (outputs, inputs), torch.float16), step)
        assert tilings and all((t.split_k * t.slices - 1) * stage_k < inputs for t in tilings)


def test_damaged_cubin_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("THINBIT_CACHE_DIR", str(tmp_path))
    text = dequantizer("dequantize_tiles", parse("int8"), torch.float16).text
    binary = compiler.cubin(text, "sm_90a")
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiler.cubin(text, "sm_90a") == binary and binary.startswith(b"\x7fELF")
    monkeypatch.setattr(compiler, "build", None)
    assert compiler.cubin(text, "sm_90a") == binary


@pytest.mark.parametrize(
    ("capability", "dtype", "scheme", "inputs", "kernel", "why"),
    [
        *(((9, 0), torch.bfloat16, scheme, 256, kernel, None) for scheme, kernel in KERNEL_OF.items()),
        ((9, 0), torch.float32, "int8", 256, "triton_gemv", "needs bfloat16 or float16"),
        ((9, 0), torch.float16, "int8+int8", 40, "triton_dynamic", "multiple of 16"),
        ((9, 0), torch.float16, "fp8:2of4+fp8", 64, "reference", "multiple of 128"),
    ],
)
def test_registry_says_what_a_card_cannot_run(monkeypatch, capability, dtype, scheme, inputs, kernel, why):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    monkeypatch.setattr("thinbit.kernels.gemm.sm90.entries.missing_tool", lambda: None)
    monkeypatch.setattr("thinbit.kernels.probes.missing_tool", lambda: None)
    problem = Problem(parse(scheme), (64, inputs), dtype, torch.device("cuda", 0))
    route = registry.choose_route(problem)
    reason = registry.why_slow(problem, route)
    assert route[-1][1] == "hopper_widen" or scheme not in ("mxfp6", "nvfp4")
    assert route[0][1] == kernel and (why in reason if why else reason is None)


@pytest.mark.parametrize(
    ("scheme", "inputs", "stored", "why"),
    [
        ("fp8+fp8", 128, (), None),
        ("int4", 128, ((None, "hopper_grouped_widen"),), None),
        ("int4", 128, ((None, "hopper_weight_only"),), "as the plan asks"),
        ("int8", 136, (), "a multiple of 16"),
        ("fp8+fp8:tensor", 128, (), "one scale would cover"),
        ("fp8:2of4+fp8", 128, (), "no 2:4"),
    ],
)
def test_experts_get_the_grouped_kernel_or_a_reason(monkeypatch, scheme, inputs, stored, why):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("thinbit.kernels.gemm.sm90.entries.missing_tool", lambda: None)
    monkeypatch.setattr("thinbit.kernels.probes.missing_tool", lambda: None)
    problem = Problem(parse(scheme), (64, inputs), torch.bfloat16, torch.device("cuda", 0), 8)
    route = registry.choose_route(problem, stored)
    reason = registry.why_slow(problem, stored or route)
    assert why in reason if why else (route, reason) == (((None, "hopper_grouped"),), None)


def test_autoquant_compiles_ahead_the_very_gemms_that_it_will_load(monkeypatch, h100):
    from thinbit.autotune import capture
    from thinbit.autotune.stopwatch import Stopwatch
    from thinbit.autotune.subject import Clock
    from thinbit.kernels.gemm.sm90 import bind
    from thinbit.measure.cache import Shape

    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("thinbit.kernels.gemm.sm90.entries.missing_tool", lambda: None)
    built, loaded = [], set()
    monkeypatch.setattr(compiler, "build", lambda source, _: built.append(source) or (b"code", ""))
    monkeypatch.setattr(bind, "_gemm", lambda config: loaded.add(config.source().text) or mock.Mock())
    stopwatch, schemes = Stopwatch(torch.device("cpu"), Clock(None)), [parse("int4"), parse("fp8+fp8")]
    stopwatch.device = torch.device("cuda", 0)
    shapes = [Shape(rows=rows, in_features=4096, out_features=1024, dtype="bfloat16", bias=False) for rows in (1, 200)]
    for _ in range(2):
        stopwatch.compile_ahead(shapes, schemes)
    for shape, scheme, rank in itertools.product(shapes, schemes, range(3)):
        bind.bind(capture.problem_of(shape, scheme, stopwatch.device), rank=rank)(torch.empty(shape.rows, 0), [], None)
    assert sorted(built) == sorted(loaded) and len(built) > 4
