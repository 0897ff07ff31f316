"""--only and --where give what the picked models would give alone."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ensemble_diag as ed

pytestmark = pytest.mark.usefixtures("zoo")

FILES = "*-seed*.npy --labels labels.npy --pattern {loss}-seed{seed}"


def used(run, line, *more):
    run(f"pairwise {line} -o pairs.nc", *more)
    return xr.load_dataset("pairs.nc")["model"].values.tolist()


@pytest.mark.parametrize("source", ["zoo", FILES])
@pytest.mark.parametrize(
    ("options", "models"),
    [
        ("--only erm-seed2,erm-seed0 --only balanced-seed1", "erm-seed2 erm-seed0 balanced-seed1"),
        ("--where seed=0", "balanced-seed0 erm-seed0"),
        ("--where loss=erm --where seed=0,2", "erm-seed0 erm-seed2"),
        ("--where seed=0 --where loss=erm --where seed=2", "erm-seed0 erm-seed2"),
        ("--only erm-seed0,erm-seed1,balanced-seed1 --where seed=1", "erm-seed1 balanced-seed1"),
    ],
)
def test_models_are_picked_by_name_and_meta(run, source, options, models):
    assert used(run, f"{source} {options}") == models.split()


def test_model_picks_from_a_store_but_names_loose_files(run):
    assert used(run, "zoo --model erm-seed1 --only erm-seed0") == ["erm-seed0", "erm-seed1"]
    assert used(run, "erm-*.npy --model a,b,c") == ["a", "b", "c"]
    assert used(run, "erm-*.npy --model a,b,c --only a,c") == ["a", "c"]


@pytest.mark.parametrize(
    ("option", "models"),
    [
        ("--where=rate=1e-3", ["a", "b"]),
        ("--where=rate=1", ["c", "d,e"]),
        ("--where=mixup=true", ["a", "c"]),
        ("--where=widths=16,32", ["a", "d,e"]),
        ("--where=widths=", ["b", "c"]),
        ("--where=version=01", ["a", "b"]),
    ],
)
def test_a_value_is_matched_as_its_column_holds_it(run, option, models):
    store = ed.open_store("mixed", mode="a")
    meta = {
        "a": {"rate": 0.001, "mixup": True, "version": "01", "widths": "16,32"},
        "b": {"rate": 0.001, "mixup": False, "version": "01"},
        "c": {"rate": 1.0, "mixup": True, "version": "1"},
        "d,e": {"rate": 1.0, "mixup": False, "version": "1", "widths": "16,32"},
    }
    for (name, own), file in zip(meta.items(), sorted(Path().glob("*-seed*.npy")), strict=False):
        store.add(name, np.load(file), split="test", meta=own)
    assert used(run, "mixed", option) == models
    assert used(run, "mixed --only d,e --only a") == ["d,e", "a"]


@pytest.mark.parametrize(
    "command",
    [
        *("evaluate", "decompose", "calibrate", "curves", "compare --n-boot 100", "mcnemar", "diversity"),
        *("scatter-fit --size 2", "pairwise", "select --steps 3"),
    ],
)
def test_a_command_gives_what_a_store_of_those_models_gives(run, command):
    run("import fewer *-seed[01].npy --labels labels.npy --pattern {loss}-seed{seed}")
    picked = run(f"{command} zoo --where seed=0,1").out
    assert picked == run(f"{command} fewer").out
    assert picked != run(f"{command} zoo").out


def test_shift_uses_the_picked_models(run):
    run(f"import zoo {FILES} --split other")
    run("shift zoo --where seed=0,1 -o shift.nc")
    assert xr.load_dataset("shift.nc")["model"].size == 4


def test_the_report_is_of_the_picked_models(run):
    run("report zoo --where loss=erm")
    page = Path("report.html").read_text()
    assert "3 models" in page
    assert "6 models" not in page


def test_predict_pools_the_picked_models(run):
    assert "the 3 picked models" in run("predict zoo --where loss=erm -o out.csv").words
    expected = ed.predict(ed.open_store("zoo").sel(loss="erm"))
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col=0), expected, atol=1e-6)


@pytest.mark.parametrize("source", ["zoo", FILES])
def test_a_recipe_needs_its_members_among_the_picked(run, source):
    run("select zoo --where loss=erm --steps 3 -o recipe.json")
    predict = f"predict {source} --recipe recipe.json"
    run(f"{predict} -o whole.csv")
    run(f"{predict} --where loss=erm -o picked.csv")
    assert Path("picked.csv").read_text() == Path("whole.csv").read_text()
    assert "The recipe needs 'erm-seed" in run(f"{predict} --where loss=balanced -o no.csv", status=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zoo --only erm-sed0", "Did you mean 'erm-seed0'?"),
        ("zoo --model erm-sed0", "Did you mean 'erm-seed0'?"),
        ("zoo --only=", "Name at least one model"),
        ("zoo --where seed", "--where 'seed' must be COLUMN=VALUE"),
        ("zoo --where sed=0", "no meta column 'sed'. Did you mean 'seed'?"),
        ("zoo --where seed=0,7", "The choices are '0', '1', '2'."),
        ("zoo --where model=erm-seed0", "Use --only"),
        ("zoo --where split=test", "Use --split"),
        ("zoo --only erm-seed0 --where seed=1", "No model is left: --where seed keeps"),
        ("erm-*.npy --where seed=0", "with --pattern"),
        ("zoo --model erm-seed0 --kind probs", "--kind"),
    ],
)
def test_a_bad_pick_is_explained(run, line, message):
    assert message in run(f"evaluate {line}", status=1).err
