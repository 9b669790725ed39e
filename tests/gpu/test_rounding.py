import copy
import re

import pytest
import torch
from rounding_cases import check_tile, correlated
from support import batch_for, relative, tiny
from torch import nn

import thinbit


def test_tile_kernel_matches_its_twin():
    check_tile("cuda")


@pytest.mark.parametrize("scheme", ["int4:g64", "int8", "fp8:block", "mxfp4", "mxfp6", "nvfp4", "fp8:2of4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("calibrated", [False, True])
def test_rounding_is_as_good_as_on_the_cpu(scheme, dtype, calibrated):
    plain, data, x = nn.Linear(640, 200, dtype=dtype), correlated(4000, 640).to(dtype), correlated(300, 640, seed=1)
    errors = []
    for device in ("cpu", "cuda"):
        layer = copy.deepcopy(plain).to(device)
        thinbit.quantize(layer, scheme, calibration=[data.to(device)] if calibrated else None)
        errors.append(relative(x @ layer.encoded().decode().cpu().T, x @ plain.weight.float().T))
    assert errors[1] == pytest.approx(errors[0], rel=0.03)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_model_on_the_host_visits_the_gpu_one_block_at_a_time(kind):
    plain, batches, batch = tiny(kind), [batch_for(kind, 24) for _ in range(3)], batch_for(kind, 32)
    here, there, shares = copy.deepcopy(plain), copy.deepcopy(plain), []

    def note(*_):
        shares.append(sum(p.numel() for p in there.parameters() if p.is_cuda) / there.num_parameters())

    hooks = [module.register_forward_hook(note) for module in there.modules()]
    plan = thinbit.quantize(there, "int4:g32", calibration=batches, device="cuda")
    for hook in hooks:
        hook.remove()
    assert plan.notes == thinbit.quantize(here, "int4:g32", calibration=batches).notes
    assert 0 < max(shares) < 0.5 and not any(parameter.is_cuda for parameter in there.parameters())
    errors = [relative(model(**batch)[0], plain(**batch)[0]) for model in (here, there)]
    assert errors[1] == pytest.approx(errors[0], rel=0.15)


@pytest.mark.parametrize("effort", ["normal", "best"])
@pytest.mark.parametrize(
    ("kind", "scheme", "dtype"),
    [("llama", "int4:g32", torch.bfloat16), ("gpt2", "nvfp4", torch.float16), ("mixtral", "int4:g32", torch.bfloat16)],
)
def test_each_effort_is_as_good_as_on_the_cpu(kind, scheme, dtype, effort):
    plain, unseen = tiny(kind, initializer_range=0.05), batch_for(kind, 64)
    batches, errors = [batch_for(kind, 8) for _ in range(8)], []
    for device, own_dtype in (("cpu", torch.float32), ("cuda", dtype)):
        model = copy.deepcopy(plain).to(device, own_dtype)
        data = [{name: ids.to(device) for name, ids in batch.items()} for batch in batches]
        plan = thinbit.quantize(model, scheme, calibration=data, effort=effort)
        assert ("two-sided" in str(plan)) == (effort == "best") and not re.search("failed|without data", str(plan))
        errors.append(relative(model.cpu().float()(**unseen).logits, plain(**unseen).logits))
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


def test_best_effort_refuses_a_model_on_the_host_with_another_device():
    with pytest.raises(thinbit.ThinbitError, match="Move the model to cuda"):
        thinbit.quantize(nn.Linear(64, 64), "int8", calibration=[torch.randn(9, 64)], effort="best", device="cuda")
