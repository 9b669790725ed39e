import pytest
import torch

import thinbit
from thinbit.kernels.gemm.sm90.layout import TILED

FORMATS = [
    *("int8", "int8:g32", "fp8:tensor", "fp8:block", "int4", "int4:g32", "int4:g64:sym", "int4:row", "int4:tensor"),
    *("int4:block", "mxfp8", "mxfp6", "mxfp6_e3m2", "mxfp4", "nvfp4"),
]


@pytest.mark.parametrize("shape", [(1, 1), (64, 128), (203, 421), (700, 2048)])
@pytest.mark.parametrize("name", FORMATS)
def test_layout_gives_back_every_bit_and_any_rows(name, shape):
    weight = thinbit.encode(torch.randn(shape) * torch.logspace(-3, 3, shape[0])[:, None], name)
    parts = TILED.pack(weight)
    back = TILED.unpack(parts, weight.spec, shape)
    assert list(back.parts) == list(weight.parts) and len(parts) == len(weight.parts)
    assert all(torch.equal(back.parts[part], weight.parts[part]) for part in weight.parts)
    for rows in (torch.randint(shape[0], (9,)), torch.zeros(0, dtype=torch.int64)):
        assert torch.equal(TILED.unpack(parts, weight.spec, shape, rows).decode(), weight.decode()[rows])


@pytest.mark.parametrize("name", ["int8", "int4", "mxfp6", "mxfp4", "nvfp4"])
def test_weight_stays_packed(name):
    weight = thinbit.encode(torch.randn(128, 4096), name)
    assert sum(part.nbytes for part in TILED.pack(weight)) <= weight.nbytes * 1.002


def test_a_rows_scale_bounds_its_negative_group_scales():
    weight = thinbit.encode(torch.randn(1, 128), "int8:g32")
    weight.parts["scales"] = torch.tensor([[0.3, -3.0, -0.01, 1.0]]).view(torch.int32)
    assert TILED.pack(weight)[1].view(torch.float32).tolist() == [4.0]
