import math

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, SCHEMES, relative

import thinbit
from thinbit.formats.elements import E4M3, E5M2, from_codes, to_codes
from thinbit.formats.encoded import part_types
from thinbit.formats.encoding import encode_weight
from thinbit.formats.packing import pack, unpack
from thinbit.formats.schemes import parse

MX = {
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "mxfp6": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
}
FP8 = {"fp8": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
TILES = {
    "tensor": (10**6, 10**6),
    "row": (1, 10**6),
    "g32": (1, 32),
    "g64": (1, 64),
    "g128": (1, 128),
    "block": (128, 128),
}
FORMATS = sorted(
    {scheme.split("+")[0] for scheme in SCHEMES} | {"int4:tensor", "int4:block", "mxfp6:2of4", "nvfp4:2of4"}
)


def by_gfloat(x, name):
    blocks = x.double().numpy().reshape(-1, 32)
    return np.array([gfloat.quantize_block(MX[name], block, gfloat.compute_scale_amax) for block in blocks]).reshape(
        x.shape
    )


def by_tiles(x, cover, function):
    height, width = TILES[cover]
    values = x.numpy().copy()
    for top in range(0, len(values), height):
        for left in range(0, values.shape[1], width):
            tile = values[top : top + height, left : left + width]
            tile[:] = function(tile)
    return values


def same_bits(actual, expected):
    return np.array_equal(actual.numpy().view(np.uint32), expected.astype(np.float32).view(np.uint32))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", MX)
def test_mx_matches_gfloat_over_the_whole_range(name, dtype):
    x = (
        torch.randn(60, 64)
        * 2.0 ** torch.randint(-12, 1, (60, 64))
        * torch.logspace(-42, 37, 60, dtype=torch.float64)[:, None]
    )
    x = x.to(dtype)
    x[5, :32], x[6, 0] = 0, -0.0
    assert same_bits(thinbit.encode(x, name).decode(), by_gfloat(x, name))


@pytest.mark.parametrize("name", MX)
def test_mx_ties_round_as_in_gfloat(name):
    element = MX[name].etype
    grid = [gfloat.decode_float(element, code).fval for code in range(2 ** (element.k - 1))]
    grid = torch.tensor([value for value in grid if math.isfinite(value)])
    middles = (grid[1:] + grid[:-1]) / 2
    x = torch.zeros(len(middles), 32)
    x[:, 0], x[:, 1], x[:, 2], x[:, 3], x[:, 4] = (
        grid[-1],
        middles,
        -middles,
        middles.nextafter(grid[0]),
        middles.nextafter(grid[-1]),
    )
    assert same_bits(thinbit.encode(x, name).decode(), by_gfloat(x, name))


@pytest.mark.parametrize(("name", "expected"), [("mxfp8", 896), ("mxfp8:floor", 896), ("mxfp8:ceil", 960)])
def test_mx_scale_rule(name, expected):
    assert thinbit.encode(torch.tensor([957.0] + [1.0] * 31), name).decode()[0] == expected


@pytest.mark.parametrize("name", MX)
def test_smallest_mx_scale(name):
    x = torch.linspace(0, 1.76e-38, 32)
    decoded = thinbit.encode(x, name).decode()
    assert same_bits(decoded, by_gfloat(x, name)) and decoded[-1] > 1.7e-38


@pytest.mark.parametrize("name", MX)
def test_quantize_gives_each_mx_block_the_rule_that_loses_less(name):
    x = torch.randn(64, 32)
    weights = x.square() + x.square().mean(1, keepdim=True)
    found = [
        thinbit.encode(x, f"{name}:floor"),
        thinbit.encode(x, f"{name}:ceil"),
        encode_weight(x, parse(name).weights),
    ]
    floor, ceil, chosen = (((each.decode() - x).square() * weights).sum(1) for each in found)
    torch.testing.assert_close(chosen, torch.minimum(floor, ceil))
    assert chosen.sum() < floor.sum()


@pytest.mark.parametrize(("element", "oracle"), [(E4M3, FP8["fp8"]), (E5M2, FP8["fp8_e5m2"])])
def test_fp8_codes_match_ml_dtypes_for_every_float16(element, oracle):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.float16).float()
    x = x[x.abs() <= element.largest]
    expected = x.numpy().astype(oracle)
    assert np.array_equal(to_codes(x, element).numpy(), expected.view(np.uint8))
    assert same_bits(from_codes(to_codes(x, element), element), expected)


@pytest.mark.parametrize("cover", TILES)
@pytest.mark.parametrize("name", FP8)
def test_fp8_matches_ml_dtypes(name, cover):
    def rounded(tile):
        scale = np.abs(tile).max() / np.float32(ml_dtypes.finfo(FP8[name]).max)
        return (tile / scale).astype(FP8[name]).astype(np.float32) * scale

    x = torch.randn(130, 200) * torch.logspace(-3, 3, 130)[:, None]
    assert same_bits(thinbit.encode(x, f"{name}:{cover}").decode(), by_tiles(x, cover, rounded))


@pytest.mark.parametrize("cover", TILES)
def test_integers_match_numpy(cover):
    def int8(tile):
        scale = np.abs(tile).max() / np.float32(127)
        return np.rint(tile / scale) * scale

    def int4(tile):
        low, high = np.minimum(tile.min(), np.float32(0)), np.maximum(tile.max(), np.float32(0))
        scale = np.float32(ml_dtypes.bfloat16(high / np.float32(15) - low / np.float32(15)))
        zero = np.rint(-low / scale)
        return (np.clip(np.rint(tile / scale) + zero, 0, 15) - zero) * scale

    x = torch.randn(130, 200) + torch.linspace(-4, 4, 130)[:, None]
    assert np.array_equal(thinbit.encode(x, f"int8:{cover}").decode().numpy(), by_tiles(x, cover, int8))
    assert np.array_equal(thinbit.encode(x, f"int4:{cover}").decode().numpy(), by_tiles(x, cover, int4))


def test_nvfp4_matches_ml_dtypes():
    x = torch.randn(20, 64) * torch.logspace(-2, 1, 20)[:, None]
    blocks = x.numpy().reshape(-1, 16)
    overall = np.abs(blocks).max() / np.float32(6 * 448)
    scales = (np.abs(blocks).max(1, keepdims=True) / np.float32(6) / overall).astype(FP8["fp8"]).astype(
        np.float32
    ) * overall
    expected = (blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    assert same_bits(thinbit.encode(x, "nvfp4").decode(), expected.reshape(x.shape))


def test_2of4_keeps_the_two_largest_of_each_four():
    x = torch.tensor([[1.0, -5, 2, 3, 7, 7, 7, 7, 0.5, -4]])
    assert thinbit.encode(x, "float:2of4").decode().tolist() == [[0, -5, 0, 3, 7, 7, 0, 0, 0.5, -4]]


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("int8", 8 + 32 / 256),
        ("fp8:block", 8 + 32 / 128**2),
        ("int4", 4 + 20 / 128),
        ("int4:g32:sym", 4.5),
        ("mxfp8", 8.25),
        ("mxfp6", 6.25),
        ("mxfp6_e3m2", 6.25),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5 + 32 / 128 / 256),
        ("fp8:2of4", 5 + 32 / 256),
    ],
)
def test_packed_to_the_true_size(name, bits):
    assert thinbit.encode(torch.randn(128, 256), name).nbytes * 8 == bits * 128 * 256


@given(st.sampled_from([2, 4, 6]), st.lists(st.integers(0, 63), min_size=1, max_size=20))
def test_packing_is_a_little_endian_bit_stream(bits, codes):
    codes = [code % 2**bits for code in codes]
    packed = pack(torch.tensor([codes], dtype=torch.uint8), bits)
    assert int.from_bytes(bytes(packed[0].tolist()), "little") == sum(c << bits * i for i, c in enumerate(codes))
    assert unpack(packed, bits, len(codes)).tolist() == [codes]


@given(
    st.sampled_from(FORMATS),
    st.sampled_from([*DTYPES, torch.float64]),
    st.lists(st.sampled_from([0, 1, 2, 3, 17, 33, 130]), max_size=3),
    st.booleans(),
)
def test_any_shape_and_stride_round_trips(name, dtype, shape, transposed):
    x = torch.randn(shape[::-1] if transposed else shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = x.permute(*reversed(range(x.dim()))) if transposed and x.dim() else x
    before, encoded = x.clone(), thinbit.encode(x, name)
    decoded = encoded.decode(dtype)
    assert torch.equal(x, before) and (decoded.shape, decoded.dtype) == (x.shape, dtype)
    assert torch.equal(decoded, thinbit.encode(x.contiguous(), name).decode(dtype))
    assert {key: tuple(part.shape) for key, part in encoded.parts.items()} == {
        key: size for key, (size, _) in part_types(encoded.spec, tuple(shape)).items()
    }
    assert not x.numel() or relative(decoded, x) < (0.75 if "2of4" in name else 0.3)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_decode_the_same_alone(name):
    encoded, rows = thinbit.encode(torch.randn(2100, 130), name), torch.tensor([2099, 0, 128, 127, 0])
    assert torch.equal(encoded.take(rows).decode(), encoded.decode()[rows])


@pytest.mark.parametrize("name", [name for name in FORMATS if "2of4" not in name])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (65504, torch.float16),
        (1e-5, torch.float16),
        (3.4e38, torch.float32),
        (1e-30, torch.float32),
        (0, torch.float32),
    ],
)
def test_range_ends_stay_finite_and_are_not_flushed(name, value, dtype):
    x = torch.tensor([value, -value] * 32, dtype=dtype).repeat(2, 1)
    torch.testing.assert_close(thinbit.encode(x, name).decode(dtype).double(), x.double(), rtol=0.26, atol=0)


@pytest.mark.parametrize(
    ("tensor", "name", "message"),
    [
        (torch.tensor([1.0, math.nan, math.nan]), "int8", "2 NaN values"),
        (torch.tensor([-math.inf]), "mxfp4", "1 infinite value"),
        (torch.tensor([1e300], dtype=torch.float64), "fp8", "infinite"),
        (torch.tensor([1]), "int8", "torch.int64"),
        (torch.empty(2, device="meta"), "int8", "meta"),
        ([1.0], "int8", "list"),
        (torch.ones(2), "fp8+fp8", "one side"),
    ],
)
def test_bad_input_is_refused(tensor, name, message):
    with pytest.raises(thinbit.ThinbitError, match=message):
        thinbit.encode(tensor, name)
