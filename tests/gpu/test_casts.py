import pytest
import torch
from hopper_cases import CAST_FORMATS
from support import DTYPES

import thinbit
from thinbit.cli.main import run
from thinbit.formats import encoding
from thinbit.kernels.quantize.dispatch import refusal


def assert_same_bits_as_on_the_cpu(x, name):
    here, there = thinbit.encode(x, name), thinbit.encode(x.cuda(), name)
    assert refusal(here.spec, x.cuda(), quantizing=True) is None
    assert list(here.parts) == list(there.parts)
    for part in here.parts:
        assert torch.equal(here.parts[part], there.parts[part].cpu()), part
    assert torch.equal(here.decode(x.dtype).view(torch.uint8), there.decode(x.dtype).cpu().view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CAST_FORMATS)
def test_casts_have_the_same_bits_as_on_the_cpu(name, dtype):
    low, high = (-8, 4) if dtype == torch.float16 else (-42, 37)
    x = (torch.randn(301, 1152) * torch.logspace(low, high, 301)[:, None]).to(dtype)
    x[5], x[200, :9] = 0, -0.0
    assert_same_bits_as_on_the_cpu(x.view(7, 43, 1152), name)
    if dtype != torch.float32:  # every finite value, among its neighbours and among strangers, so every tie too
        every = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0)
        assert_same_bits_as_on_the_cpu(torch.cat((every, every.view(128, -1).T.flatten())).view(-1, 128), name)


@pytest.mark.parametrize("row", [0, 4000, 9000])
def test_a_large_tensors_amax_is_found_wherever_it_lies(row):
    x = torch.randn(9001, 1032, device="cuda", dtype=torch.bfloat16)
    x[row, -1] = -896
    assert thinbit.encode(x, "fp8:tensor").parts["scales"].view(torch.float32).item() == 896 / 448


def test_block_scales_decode_as_on_the_cpu():
    x = torch.randn(300, 384)
    assert torch.equal(thinbit.encode(x.cuda(), "fp8:block").decode().cpu(), thinbit.encode(x, "fp8:block").decode())


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int8", "fp8:tensor"])
def test_values_that_are_not_finite_are_refused(name, value):
    x = torch.randn(9, 64, device="cuda")
    x[4, 33] = value
    with pytest.raises(thinbit.ThinbitError, match="holds 1 "):
        thinbit.encode(x, name)


@pytest.mark.parametrize("name", ["mxfp6", "fp8"])
def test_more_than_2_to_the_31_elements(name):
    x = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(thinbit.encode(x, name).decode(x.dtype)[-9:], encoding.encode(x[-9:], name).decode(x.dtype))


def test_bench_commands_time_kernels_and_plain_torch(tmp_path, capsys):
    common = ["--shape", "2048x4096", "--out", str(tmp_path)]
    assert run(["bench", "cast", *common, "--format", "mxfp4", "--format", "int4"]) == 0
    assert capsys.readouterr().out.count("in plain torch") == 2
    assert run(["bench", "linear", *common, "--rows", "3", "--scheme", "int8", "--scheme", "int4:2of4"]) == 0
    assert "dequantizes on every call" in capsys.readouterr().out
