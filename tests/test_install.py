"""The package in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ensemble_diag as ed

SCORE = """
import ensemble_diag as ed
store = ed.LogitStore.from_arrays([[[1.0, 0.0], [0.0, 2.0], [3.0, 0.0]]], [0, 1, 1])
print(ed.__file__, ed.evaluate(store, metrics="nll", poolings="logit").nll.item())
"""


def run(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.mark.slow
def test_it_works_where_no_cache_can_be_written(tmp_path):
    package = shutil.copytree(
        Path(ed.__file__).parent, tmp_path / "ensemble_diag", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Root ignores permissions, so plain files stand where the folders would go.
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "below")
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    source, nll = run(
        SCORE, cwd=tmp_path, env=environment | {"HOME": nowhere, "XDG_CACHE_HOME": nowhere}
    ).rsplit(maxsplit=1)
    assert Path(source).parent == package
    assert float(nll) == pytest.approx(1.162926, abs=1e-5)


def test_importing_leaves_heavy_packages_alone():
    loaded = run("import sys, ensemble_diag; print(*sys.modules)").split()
    assert not {"numba", "torch", "sklearn", "matplotlib", "scipy.stats", "typer", "distributed"} & set(
        loaded
    )


def test_every_public_name_is_there():
    assert [getattr(ed, name).__name__.rpartition(".")[2] for name in ed.__all__] == ed.__all__
    assert set(ed.__all__) <= set(dir(ed))
    assert not hasattr(ed, "evalute")
