from dataclasses import replace

import pytest
import torch
from torch import nn

from thinbit.autotune import stopwatch
from thinbit.autotune.arguments import make_job
from thinbit.autotune.capture import FusedStep
from thinbit.autotune.pipeline import analyze
from thinbit.kernels.gemm.kernel import Epilogue


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.other = nn.Linear(64, 192), nn.Linear(64, 40), nn.Linear(64, 32)

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x), self.other(x)], 1)


def test_joined_layers_are_timed_as_one_gemm_and_share_its_time(monkeypatch):
    """A call through the step takes as many microseconds as it has outputs, and any other call takes one."""
    monkeypatch.setattr(
        stopwatch, "microseconds", lambda calls, *_, **__: t if isinstance(t := calls[0](), int) else 1.0
    )
    model, epilogue, bound = Projections(), Epilogue("norm"), set()

    def bind(given, layer, x):
        bound.add((given, type(layer).__name__, layer.out_features, len(x)))
        return lambda: layer.out_features

    def workload(model):
        for rows in (8, 2, 2, 2):
            model(torch.randn(rows, 64))

    job = make_job(model, list(torch.randn(2, 8, 64)), workload=workload, schemes="int8")
    step = FusedStep(2, [((model.q, model.k), epilogue)], bind)
    menus = analyze(replace(job, fused_step=step), estimate_errors=False).menus
    assert bound == {(epilogue, "Linear", 256, 2), (epilogue, "QuantLinear", 256, 2)}
    times = {site.name: menu.float_microseconds for site, menu in menus.items()}
    assert times == pytest.approx({"q": 1 + 3 * 192, "k": 1 + 3 * 64, "other": 4})
