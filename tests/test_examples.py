import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_five_models_runs_as_it_is(run):
    assert "| logit " in run("five_models.py")


def test_five_models_takes_real_files(run, data):
    folder = data / "cifar10-resnet18" / "test"
    assert "0.9300 ± " in run("five_models.py", folder / "*-seed*.npy", folder / "labels.npy")
