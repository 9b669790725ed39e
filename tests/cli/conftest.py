import json
import re

import pytest

from thinbit.cli.main import run


@pytest.fixture
def thinbit(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def call(*arguments):
        capsys.readouterr()
        code, (out, call.err) = run(list(arguments)), capsys.readouterr()
        assert code == 0, call.err
        return json.loads(out) if "--json" in arguments else out

    return call


@pytest.fixture
def refusal(thinbit, capsys, tmp_path):
    """The one line that a mistake prints, after any stage's. It must write nothing."""

    def call(*arguments):
        before, _ = sorted(tmp_path.rglob("*")), capsys.readouterr()
        code, (out, err) = run(list(arguments)), capsys.readouterr()
        err = re.sub(r"(?m)^\[ *\d+ s\] .*\n", "", err)
        assert code in (1, 2) and out == "" and err.count("\n") == 1 and sorted(tmp_path.rglob("*")) == before
        return err

    return call
