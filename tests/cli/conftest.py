import shutil
from typing import NamedTuple

import numpy as np
import pytest

from ensemble_diag.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        """The output without its line breaks and padding."""
        return " ".join(self.out.split())


@pytest.fixture(autouse=True)
def on_the_default_path(monkeypatch):
    """These tests are about the commands. The kernels, which are slow to load, have tests of their own."""
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "auto")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder and a terminal of 80 columns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(line, *more, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def files(tmp_path):
    """Two families of three models, and their labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=60)
    np.save(tmp_path / "labels.npy", labels)
    for loss in ("balanced", "erm"):
        for seed in range(3):
            np.save(tmp_path / f"{loss}-seed{seed}.npy", 1.5 * np.eye(3)[labels] + rng.normal(0, 2, (60, 3)))


@pytest.fixture
def zoo(run, files, tmp_path_factory):
    """Those files as the store `zoo`. It is imported once, and copied for each later test."""
    first = tmp_path_factory.getbasetemp() / "imported-zoo"
    if first.exists():
        shutil.copytree(first, "zoo")
    else:
        run("import zoo *-seed*.npy --labels labels.npy --pattern {loss}-seed{seed}")
        shutil.copytree("zoo", first)
