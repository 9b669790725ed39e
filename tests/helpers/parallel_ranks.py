"""Run by two gloo processes: quantized layers under torch's tensor parallelism, against one process."""

import copy

import pytest
import torch
from support import mlp, relative
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import thinbit

TOLERANCES = {
    **dict.fromkeys(["fp8", "fp8:tensor", "fp8:block", "mxfp6", "nvfp4", "float:2of4", "int4:g32:2of4"], 1e-5),
    **dict.fromkeys(["int8", "int4:g32", "int4:g64:f32"], 0.01),  # these kernels round to bfloat16
    "mxfp8+mxfp8": 1e-5,
    "int8+int8": 0.02,  # each rank scales its own part of a row
}


def compare(mesh, scheme):
    torch.manual_seed(0)
    whole, x = mlp(64, 256, 49), torch.randn(2, 5, 64, requires_grad=True)
    thinbit.quantize(whole, scheme)
    model = copy.deepcopy(whole)
    if mesh.get_local_rank():  # as for float layers, the first rank's values count
        model = mlp(64, 256, 49)
        thinbit.quantize(model, scheme)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert model[0].header.shape == (128, 64) and model[2].header.shape == (49, 128)
    model[1].inplace = False
    results = []
    for each in (model, whole):
        y = each(x) + 0
        results.append((y, torch.autograd.grad(y.square().sum(), x)[0]))
    for ours, expected in zip(*results, strict=True):
        assert relative(ours, expected) < TOLERANCES[scheme], (scheme, relative(ours, expected))


def main(rank, meeting):
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for scheme in TOLERANCES:
        compare(mesh, scheme)
    torch.manual_seed(0)
    head, x = mlp(64, 49), torch.randn(3, 64)
    thinbit.quantize(head, "mxfp4")
    expected = head(x)
    parallelize_module(head, mesh, {"0": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())})
    torch.testing.assert_close(head(x) + 0, expected)
    with pytest.raises(thinbit.ThinbitError, match="before parallelize_module"):
        head.state_dict()
    odd = mlp(96, 8)
    thinbit.quantize(odd, "int4:g32")
    with pytest.raises(thinbit.ThinbitError, match="whole groups"):
        parallelize_module(odd, mesh, {"0": RowwiseParallel()})
    print("agreed")
    torch.distributed.destroy_process_group()
