"""Files and the command line under the rules of Windows, imitated on Linux."""

import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer
import xarray as xr

import ensemble_diag as ed
from ensemble_diag._atomic_write import write_text
from ensemble_diag.cli import main
from ensemble_diag.store.saving import examine
from tests.windows import imitate_windows

LABELS = np.arange(90) % 3
LOGITS = 2 * np.eye(3)[LABELS] + np.random.default_rng(0).normal(0, 2, (2, 90, 3))
FILES = "m*.npy --labels labels.npy"


@pytest.fixture(autouse=True)
def _on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "general")
    for name, values in {"m0": LOGITS[0], "m1": LOGITS[1], "labels": LABELS}.items():
        np.save(name, values)
    with monkeypatch.context() as windows:
        imitate_windows(windows)
        yield
    assert list(tmp_path.rglob("*.tmp")) == []


def run(line):
    """Run the command on `sys.argv`, as its script does."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:  # noqa: PT012
        patch.setattr(sys, "argv", ["ensemble-diag", *line.split()])
        main()
    assert stop.value.code == 0


def test_a_report_and_a_recipe_replace_older_files():
    for name in ("report.html", "recipe.json"):
        write_text(name, "older")
    run(f"report {FILES} -o report.html --recipe recipe.json")
    assert Path("report.html").read_text(encoding="utf-8").rstrip().endswith("</html>")
    assert ed.Recipe.load("recipe.json").classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("name", "read"), [("x.csv", pd.read_csv), ("x.json", pd.read_json), ("x.nc", xr.load_dataset)]
)
def test_a_result_is_written_and_replaced(name, read):
    for metric in ("nll", "brier"):
        run(f"evaluate {FILES} --metric {metric} --out {name}")
        assert np.isfinite(read(name)[metric]).all()


def test_an_open_file_is_named_and_kept():
    write_text("x.md", "older")
    with Path("x.md").open() as file, pytest.raises(PermissionError, match=r"'x\.md'"):  # noqa: PT012
        assert file.read() == "older"
        write_text("x.md", "newer")
    assert Path("x.md").read_text() == "older"


@pytest.mark.parametrize("name", ["copy", "copy.h5"])
def test_a_store_is_imported_changed_and_saved(name):
    run(f"import zoo {FILES}")
    store = ed.open_store("zoo", "a")
    store.add("m0", 2 * LOGITS[0], kind="logits", meta={"seed": 1}, overwrite=True)
    store.annotate("test", groups=LABELS)
    for counts in ([1, 2, 3], [4, 5, 6]):
        store.train_counts = counts
    store.save(name)
    copy = ed.open_store(name)
    np.testing.assert_allclose(copy.to_xarray("test")["logits"], [2 * LOGITS[0], LOGITS[1]], rtol=1e-6)
    assert (copy.train_counts.tolist(), examine(Path(name)).n_sound) == ([4, 5, 6], 2)


def test_a_wildcard_for_columns_does_not_match_files(monkeypatch):
    table = pd.DataFrame(LOGITS[0], columns=["prob_0", "prob_1", "prob_2"]).assign(label=LABELS)
    table.to_csv("prob_model.csv", index=False)
    # Older versions of typer leave the expansion to click.
    for module in filter(None, [typer.core, sys.modules.get("click.core")]):
        monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    run("import zoo prob_*.csv --score-columns prob_* --kind logits")
    np.testing.assert_allclose(ed.open_store("zoo").to_xarray("test")["logits"][0], LOGITS[0], rtol=1e-6)


def test_wildcards_that_the_shell_left_find_a_store_and_protect_inputs(capsys):
    run(f"import zoo {FILES}")
    run("evaluate zo* --out x.csv")
    assert np.isfinite(pd.read_csv("x.csv")["nll"]).all()
    np.savetxt("m0.csv", LOGITS[0], delimiter=",")
    with pytest.raises(SystemExit, match="1"):
        main(["evaluate", "m*.csv", "--labels", "labels.npy", "--out", "m0.csv"])
    assert "--out" in capsys.readouterr().err
    np.testing.assert_array_equal(np.loadtxt("m0.csv", delimiter=","), LOGITS[0])


def test_redirected_output_escapes_what_cp1252_lacks(monkeypatch):
    ed.LogitStore.from_arrays(LOGITS, LABELS, classes=["猫", "chèvre", "dog"]).save("zoo")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    run("info zoo")
    sys.stdout.flush()
    assert "'\\u732b', 'chèvre'" in output.getvalue().decode("cp1252")
