import pytest
from sweeps import ScriptedDevice, shared_launcher


@pytest.fixture(scope="session")
def launcher():
    with shared_launcher() as shared:
        yield shared


@pytest.fixture
def children(launcher, monkeypatch):
    monkeypatch.setattr("thinbit.train.sweep.runner.Launcher", lambda preloads: launcher)


@pytest.fixture
def device(monkeypatch):
    return ScriptedDevice(monkeypatch)
