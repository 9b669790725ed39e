import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import hopper_cases
import pytest
import torch
from hopper_cases import KERNEL_OF, on_this_card, precision, problem_of
from support import assert_is_product, mlp, quantize_with, quantized_linear, relative
from torch import nn

import thinbit
from thinbit.kernels.gemm.kernel import Operand, Weight
from thinbit.kernels.gemm.sm90.config import Config, Tiling
from thinbit.kernels.gemm.sm90.launch import Gemm
from thinbit.kernels.gemm.sm90.tilings import ROWS, measured_tilings

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
FAMILIES = list(measured_tilings())


def poisoned(call, x, outputs):
    """Fills the block that the result will get with NaN. The casts' temporaries have other sizes."""
    torch.full((len(x), outputs), torch.nan, device="cuda", dtype=x.dtype)
    return call(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", KERNEL_OF)
def test_default_kernel_matches_float64_on_ragged_shapes(scheme, dtype):
    whole_groups = any(word in scheme for word in ("2of4", "block+", "+int8:g128"))
    ragged = 384 if whole_groups else 101 if "+" not in scheme else 224 if "+mx" in scheme else 208
    for inputs, outputs, counts in ((2176, 328, (1, 16, 24, 70, 100, 150, 200, 2100)), (ragged, 37, (3, 50, 300))):
        _, layer = quantized_linear(inputs, outputs, scheme, dtype, bias=inputs > 999, device="cuda")
        assert layer.header.route[0][1] == on_this_card(KERNEL_OF[scheme], scheme)
        for rows in counts:
            x = torch.randn(rows, inputs, device="cuda", dtype=dtype)
            y = poisoned(layer, x, outputs)
            assert_is_product(y, layer, x, precision=precision(scheme, dtype))
            assert torch.equal(y, layer(x))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("scheme", "dtype", "inputs"),
    [
        ("int4:g128", torch.bfloat16, 2184),
        ("int4:g32", torch.float16, 2184),
        ("int4:g128", torch.bfloat16, 2181),
        ("fp8", torch.bfloat16, 2184),
        ("int8", torch.float16, 2184),
        ("nvfp4", torch.bfloat16, 2192),
    ],
    ids=str,
)
def test_large_layer_matches_float64_at_few_rows(scheme, dtype, inputs):
    """These take the GEMV and the fitted tilings. The GEMV cannot read rows of 2,181."""
    _, layer = quantized_linear(inputs, 1993, scheme, dtype, device="cuda")
    for rows in (1, 5, 13):
        x = torch.randn(rows, inputs, device="cuda", dtype=dtype)
        y = poisoned(layer, x, 1993)
        assert_is_product(y, layer, x, precision=precision(scheme, dtype))
        assert torch.equal(y, layer(x))


@pytest.mark.hopper
@pytest.mark.parametrize("steps", [range(3), range(3, len(ROWS))], ids=["few", "many"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_shipped_tiling(family, steps):
    _, layer = quantized_linear(4224, 1096, family, torch.bfloat16, device="cuda")
    problem, weight = problem_of(family, (1096, 4224)), Weight(1096, layer.stored_parts(), layer.bias)
    rows_of = {tilings[step]: ROWS[step] - 5 for tilings in measured_tilings()[family].values() for step in steps}
    for tiling, rows in rows_of.items():
        x, y = torch.randn(rows, 4224, **BF16), torch.full((rows, 1096), torch.nan, **BF16)
        Gemm(Config(problem, tiling))(Operand(x), [weight], y)
        assert_is_product(y, layer, x, precision=precision(family, x.dtype))


@pytest.mark.hopper
@pytest.mark.parametrize(("scheme", "tiling"), hopper_cases.TALL_TILINGS, ids=str)
def test_tall_tilings_in_less_than_a_wave_and_in_several(scheme, tiling):
    """Under stream-K, a tile then has from one to four parts."""
    for inputs, outputs, counts in ((1152, 4424, (70, 513, 850, 2100)), (512, 200, (300,))):
        _, layer = quantized_linear(inputs, outputs, scheme, torch.bfloat16, device="cuda")
        gemm = Gemm(Config(problem_of(scheme, (outputs, inputs)), tiling))
        for rows in counts:
            x, results = torch.randn(rows, inputs, **BF16), torch.full((3, rows, outputs), torch.nan, **BF16)
            for y in results:
                gemm(Operand(x), [Weight(outputs, layer.stored_parts(), layer.bias)], y)
            assert_is_product(y, layer, x, precision=precision(scheme, x.dtype))
            assert (results == y).all()


@pytest.mark.hopper
@pytest.mark.parametrize("inputs", [40, 1080, 1096])
def test_stages_of_half_a_tile_with_rows_that_end_in_either_half(inputs):
    _, layer = quantized_linear(inputs, 9000, "fp8", torch.float16, device="cuda")
    config = Config(problem_of("fp8", (9000, inputs), torch.float16), Tiling(256, 2, 1, multicast=2))
    assert config.halves == 2
    x, y = torch.randn(700, inputs, device="cuda").half(), torch.full((700, 9000), torch.nan, device="cuda").half()
    Gemm(config)(Operand(x), [Weight(9000, layer.stored_parts(), layer.bias)], y)
    assert_is_product(y, layer, x, precision=precision("fp8", x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", [scheme for scheme in KERNEL_OF if "+" not in scheme])
@pytest.mark.parametrize("kernel", ["hopper_weight_only", "hopper_widen"])
def test_identity_input_gives_back_the_weight_across_a_wide_range_of_scales(kernel, scheme, dtype):
    layer = nn.Linear(300, 200, bias=False, device="cuda", dtype=dtype).requires_grad_(False)
    reach = 3 if dtype == torch.float16 else 20
    by_row, by_column = torch.logspace(-reach, reach, 200, device="cuda"), torch.logspace(-3, 0, 300, device="cuda")
    layer.weight.copy_(torch.randn(200, 300, device="cuda") * by_row[:, None] * by_column)
    layer.weight[7] = layer.weight[9, :128] = 0
    quantize_with(layer, scheme, on_this_card(kernel))
    expected, y = layer.encoded().decode(), layer(torch.eye(300, device="cuda", dtype=dtype)).T.float()
    floor = expected.abs().amax(1, keepdim=True) * 2**-20 + (2**-24 if dtype == torch.float16 else 0)
    assert ((y - expected).abs() <= 2 * torch.finfo(dtype).eps * expected.abs() + floor).all()


@pytest.mark.parametrize("rows", [1, 40, 600])
@pytest.mark.parametrize("scheme", [*FAMILIES, "fp8:block+fp8:block", "mxfp4+mxfp4"])
def test_overlapping_layers_give_the_same_bits_in_a_graph_and_on_two_streams(scheme, rows):
    layers = [quantized_linear(2048, 2048, scheme, torch.bfloat16, device="cuda")[1] for _ in range(3)] * 4
    model, inputs, expected = nn.Sequential(*layers), torch.randn(2, rows, 2048, **BF16), []
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(inputs[0])
    nn.functional.linear(static, static)  # cuBLAS, which other cards take for many rows, cannot start in a capture
    with torch.cuda.graph(graph):  # the first call, so the kernels load during the capture
        replayed = model(static)
    for x in inputs:
        for layer in layers:
            x = layer(x)
            torch.cuda.synchronize()
        expected.append(x)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for turn in range(10):
        static.copy_(inputs[turn % 2])
        graph.replay()
        assert torch.equal(replayed, expected[turn % 2])
        outputs = []
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(model(x))
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs, expected))


@pytest.mark.parametrize("scheme", [*FAMILIES, "int8+int8", "mxfp4+mxfp4"])
def test_nan_stays_in_its_row_and_an_unaligned_input_changes_nothing(scheme):
    _, layer = quantized_linear(256, 64, scheme, torch.bfloat16, device="cuda")
    x = torch.randn(4, 256, **BF16)
    expected = layer(x)
    assert torch.equal(layer(torch.empty(x.numel() + 1, **BF16)[1:].view_as(x).copy_(x)), expected)
    x[1, 5] = torch.nan
    y = layer(x)
    assert y[1].isnan().all() and torch.equal(y[[0, 2, 3]], expected[[0, 2, 3]])


@pytest.mark.parametrize("scheme", ["int4:g128", "fp8+fp8"])
def test_input_and_output_with_more_than_2_to_the_31_elements(scheme):
    _, layer = quantized_linear(1024, 1024, scheme, torch.bfloat16, device="cuda")
    x = torch.randn(2**21 + 77, 1024, **BF16)
    assert_is_product(layer(x)[-300:], layer, x[-300:], precision=precision(scheme, x.dtype))


def test_first_call_from_a_new_thread():
    plain, layer = quantized_linear(192, 72, "mxfp6", torch.float16, device="cuda")
    x, results = torch.randn(2, 192, device="cuda", dtype=torch.float16), []
    thread = threading.Thread(target=lambda: results.append(layer(x)))
    thread.start()
    thread.join()
    assert relative(results[0], plain(x)) < 0.05


def test_plan_says_why_a_layer_is_not_on_these_kernels():
    assert "needs bfloat16 or float16" in thinbit.quantize(mlp(64, 64).cuda(), "int8")["0"].reason
    assert "multiple of 16" in thinbit.quantize(mlp(40, 64).to(**BF16), "int8+int8")["0"].reason


def test_checkpoint_moves_between_the_gpu_and_the_cpu(tmp_path):
    model, x = mlp(256, 200, 64).to(**BF16), torch.randn(3, 256, **BF16)
    thinbit.quantize(model, "nvfp4")
    thinbit.save(model, tmp_path / "out")
    again = thinbit.load(tmp_path / "out", mlp(256, 200, 64, dtype=torch.bfloat16))
    assert relative(again(x.cpu()), model(x).cpu()) < 0.02
    assert torch.equal(again.cuda()(x), model(x))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(
    "case",
    [
        *("run_small", "run_decoding", "run_families", "run_experts", "run_portable"),
        *(pytest.param(case, marks=pytest.mark.hopper) for case in ("run_eight_bit", "run_denoising")),
    ],
)
def test_clean_under_compute_sanitizer(tool, case):
    code, kernels = f"import hopper_cases; hopper_cases.{case}()", Path(thinbit.__file__).parent.rglob("*.cu")
    ours = f"regex=^({'|'.join(path.stem for path in kernels)})$"
    # cuda.bindings probes the driver for functions that it may lack, which would count as errors.
    options = f"--tool {tool} --kernel-name {ours} --report-api-errors no --error-exitcode 1 --print-limit 4"
    paths = os.pathsep.join([str(Path(hopper_cases.__file__).parent), *sys.path])
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": paths}
    command = ["compute-sanitizer", *options.split(), sys.executable, "-c", code]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=400)
    assert result.returncode == 0 and "SUMMARY: 0" in result.stdout, result.stdout[:3000] + result.stderr[-2000:]
