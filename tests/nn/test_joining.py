import pytest
import torch
from torch import nn

import thinbit
from thinbit.kernels.gemm.kernel import CANONICAL
from thinbit.nn.joining import Join, Obstacle, obstacle
from thinbit.nn.plan import Layer

ON_REFERENCE = ((None, "reference"),)


def layer(scheme="float", outputs=128, kernels=ON_REFERENCE, **options):
    module = nn.Linear(128, outputs, **options)
    thinbit.quantize(module, thinbit.Plan((Layer(name="", scheme=scheme, kernels=kernels),)))
    return module


def verdicts(*layers):
    return [obstacle(layers, join) for join in (Join.POINTERS, Join.CONCATENATE, Join.NEW_LAYER)]


@pytest.mark.parametrize("scheme", ["float", "int8", "int4:g32", "mxfp4", "fp8:2of4", "fp8:block"])
def test_layers_that_may_be_concatenated_give_their_own_results(scheme):
    model = nn.ModuleDict({"gate_proj": layer(scheme), "up_proj": layer(scheme, 40)})
    assert verdicts(*model.values()) == [None, None, None]
    x = torch.randn(3, 128)
    expected = torch.cat([each(x) for each in model.values()], 1)
    thinbit.fuse(model)
    torch.testing.assert_close(model.gate_up_fused(x), expected)


@pytest.mark.parametrize(("scheme", "outputs"), [("fp8:tensor", 128), ("nvfp4", 128), ("fp8:block", 40)])
def test_scales_across_rows_leave_only_pointers(scheme, outputs):
    assert verdicts(layer(scheme, outputs), layer(scheme)) == [None, Obstacle.SCALES, Obstacle.SCALES]
    assert verdicts(layer(scheme, outputs)) == [None, None, None]


def test_each_difference_stops_the_joins_that_it_concerns():
    assert verdicts(layer("int8"), layer()) == verdicts(layer("int8"), layer("fp8")) == [Obstacle.SCHEMES] * 3
    assert verdicts(layer("fp8"), layer("fp8", dtype=torch.bfloat16)) == [Obstacle.DTYPES] * 3
    assert verdicts(layer(), layer(bias=False)) == [None, Obstacle.BIASES, None]
    assert verdicts(layer(), layer().requires_grad_(False)) == [None, None, Obstacle.TRAINABILITY]


def test_a_kernels_own_layout_is_not_concatenated():
    packed = [layer("int4:g32", kernels=()) for _ in range(2)]
    if packed[0].header.layout == CANONICAL.name:
        pytest.skip("this CPU has no int4 kernel")
    assert verdicts(*packed) == [None, Obstacle.LAYOUT, None]


def test_float_layers_are_judged_inside_a_compiled_graph():
    layers = [layer(), layer(bias=False)]

    def step(x):
        return x + (obstacle(layers, Join.CONCATENATE) is Obstacle.BIASES)

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.zeros(1)) == 1
