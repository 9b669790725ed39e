import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from thinbit.kernels.jit import host

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Where there is a driver, NVRTC keeps its own cache, and gives no report of spills for what it finds there.
os.environ["CUDA_CACHE_DISABLE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a child's idle threads would spin on the other workers' cores


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    """One folder for all the workers of a run, and for the processes that they start."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch, compiled_kernels):
    """Each test has its own timing cache and the same random numbers."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(compiled_kernels)
    monkeypatch.setenv("THINBIT_CACHE_DIR", str(cache))
    torch.manual_seed(0)


@pytest.fixture(params=host.available_isas(), ids=lambda each: each.name)
def isa(request, monkeypatch):
    """The CPU's own kernels are compiled for this instruction set."""
    monkeypatch.setattr(host, "isa", lambda: request.param)


@pytest.fixture
def scripted(monkeypatch):
    from support import ScriptedTimes

    return ScriptedTimes(monkeypatch)
