import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ensemble_diag as ed

pytestmark = pytest.mark.usefixtures("zoo")


def test_info_lists_splits_models_and_gaps(run):
    run("import zoo erm-seed0.npy --split unlabelled --pattern {loss}-seed{seed}")
    words = run("info zoo").words
    assert "test 60 yes 6" in words
    assert "unlabelled 60 no 1" in words
    assert "erm-seed0 erm 0 erm-seed1 erm 1 unlabelled" in words


def test_import_replaces_a_model_only_when_told_to(run):
    line = "import zoo erm-seed0.npy --pattern {loss}-seed{seed}"
    np.save("erm-seed0.npy", np.full((60, 3), 7.0))
    assert "--overwrite" in run(line, status=1).err
    run(f"{line} --overwrite")
    assert (ed.open_store("zoo").to_xarray("test")["logits"].sel(model="erm-seed0") == 7).all()


def test_families_and_all_are_not_averaged(run):
    outcome = run("evaluate zoo --metric nll --pooling logit")
    nll = ed.evaluate("zoo")["nll"].sel(split="test", pooling="logit").to_series()
    assert all(f"{name} logit {nll[name]:.4f}" in outcome.words for name in ("balanced", "erm", "all"))
    assert "±" not in outcome.out


def test_subsets_are_averaged_within_size_and_group(run):
    words = run("evaluate zoo --size 2-3 --by loss --metric nll,brier --pooling prob").words
    result = ed.evaluate("zoo", [[3, 4], [3, 5], [4, 5], [3, 4, 5]]).sel(split="test", pooling="prob")
    *pairs, triple = result["nll"].values
    assert f"erm 2 prob 3 {np.mean(pairs):.4f} ± {np.std(pairs, ddof=1):.4f}" in words
    assert f"erm 3 prob 1 {triple:.4f}" in words


def test_sample_follows_its_seed(run):
    run("evaluate zoo --size 3 --sample 4 --seed 7 --jobs 1 --memory 50MB --out drawn.csv")
    drawn = [tuple(json.loads(text)) for text in pd.read_csv("drawn.csv")["members"].unique()]
    assert drawn == list(ed.ensembles.sample("zoo", 3, 4, seed=7))


@pytest.mark.parametrize("columns", [40, 80])
def test_wide_tables_are_split_and_no_number_is_cut(run, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    out = run("evaluate zoo --size 2 --by loss --metric all").out
    table = ed.summary(
        ed.evaluate("zoo", ed.ensembles.subsets("zoo", 2, by="loss"), metrics="all"), by="loss"
    )
    expected = table.as_text().drop(columns="ensembles").to_numpy().ravel()
    assert sorted(re.findall(r"\d\.\d+ ± \d\.\d+", out)) == sorted(expected)
    assert max(map(len, out.splitlines())) <= columns


def test_long_tables_say_what_they_leave_out(run):
    assert "440 more rows are not shown" in run("evaluate zoo --per example --metric nll").words


@pytest.mark.parametrize(("flags", "rule"), [([], "models equal in loss"), (["--family", ""], "all models")])
def test_decompose_states_the_family_rule(run, flags, rule):
    assert f"A family is {rule}" in run("decompose zoo --out terms.csv", *flags).words
    assert set(pd.read_csv("terms.csv")["setting_family"]) == {rule}


def test_every_format_holds_the_result(run):
    expected = ed.evaluate("zoo", metrics=["accuracy", "nll"], poolings=["prob", "vote"])
    for suffix in ("csv", "json", "nc"):
        run(f"evaluate zoo --metric accuracy --metric nll --pooling prob,vote -o result.{suffix}")
    xr.testing.assert_equal(xr.load_dataset("result.nc", engine="h5netcdf"), expected)
    rows = json.loads(Path("result.json").read_text(), parse_constant=pytest.fail)
    for table in (pd.read_csv("result.csv"), pd.DataFrame(rows)):
        np.testing.assert_allclose(table["nll"], expected["nll"].values.ravel())
        assert table["pooling"].tolist() == ["prob", "vote"] * 3


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "[/red]:smile:", "\x1b[2J"])
def test_names_stay_text(run, name):
    logits = np.random.default_rng(0).normal(size=(4, 5, 2))
    meta = {"=net": [name, name, "other", "other"]}
    ed.LogitStore.from_arrays(logits, [0, 1, 0, 1, 1], meta=meta).save("odd")
    assert name.replace("\x1b", r"\x1b") in run("evaluate odd --out odd.csv").out
    with Path("odd.csv").open(newline="") as file:
        row = next(csv.DictReader(file))
    assert row["ensemble"] == row["'=net"] == (f"'{name}" if name[0] in "=+-@" else name)


def test_a_long_name_folds_to_leave_room_for_the_numbers(run):
    logits = np.random.default_rng(0).normal(size=(3, 5, 2))
    ed.LogitStore.from_arrays(logits, [0, 1, 0, 1, 1], meta={"net": ["Q" * 150] * 2 + ["x"]}).save("long")
    out = run("evaluate long --metric nll --pooling logit").out
    assert out.count("Q") == 150
    assert len(re.findall(r"\d\.\d{4}", out)) == 2
    assert max(map(len, out.splitlines())) <= 80


def test_forgotten_labels_are_pointed_out(run):
    outcome = run("evaluate erm-*.npy")
    assert "NaN" in outcome.out
    assert "NaN on 'test'. Give the files --labels" in outcome.err


def test_a_warning_is_one_plain_line(run):
    (line,) = run("decompose zoo --family loss,seed").err.splitlines()
    assert line.startswith("Warning: ")
    assert "--family" in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info nowhere", "nowhere"),
        ("evaluate nowhere", "nowhere"),
        ("evaluate .", "FOLDER/*.npy"),
        ("evaluate nothing-*.npy", "nothing-*.npy"),
        ("evaluate erm-*.npy --labels missing.npy", "missing.npy"),
        ("evaluate erm-*.npy --split a,b", "one split"),
        ("evaluate unclear.npy --labels labels.npy", "--kind"),
        ("evaluate erm-*.npy --labels from-one.npy", "--label-base 1"),
        ("evaluate zoo --labels labels.npy", "--labels"),
        ("evaluate zoo --split tset", "Did you mean 'test'"),
        ("evaluate zoo --metric acuracy", "Did you mean 'accuracy'"),
        ("evaluate zoo --metric kind=x", "'kind=x'"),
        ("evaluate zoo --pooling probs", "Did you mean 'prob'"),
        ("evaluate zoo --by los", "Did you mean 'loss'"),
        ("evaluate zoo --size four", "--size 'four'"),
        ("evaluate zoo --size 3-2", "--size '3-2'"),
        ("evaluate zoo --size 7", "--size 7 is more than"),
        ("evaluate zoo --sample 3", "needs --size"),
        ("evaluate zoo --size 2 --sample 0", "--sample must be"),
        ("evaluate zoo --jobs 0", "--jobs"),
        ("evaluate zoo --memory lots", "--memory"),
        ("decompose zoo --loss bier", "Did you mean 'brier'"),
        ("evaluate nowhere --out result.txt", ".csv or .json or .nc"),
        ("evaluate nowhere --out missing/result.csv", "does not exist"),
        ("evaluate zoo --out zoo/result.nc", "into an input"),
        ("import erm-seed0.npy erm-seed1.npy", "folder first"),
        ("import new missing.npy", "missing.npy"),
    ],
)
def test_bad_input_gets_one_plain_message(run, line, message):
    np.save("unclear.npy", np.full((60, 3), 0.5))
    np.save("from-one.npy", np.load("labels.npy") + 1)
    before = sorted(Path().rglob("*"))
    outcome = run(line, status=1)
    (error,) = outcome.err.splitlines()
    assert error.startswith("Error: ")
    assert message in error
    assert outcome.out == ""
    assert sorted(Path().rglob("*")) == before


def test_an_unknown_flag_is_a_usage_error(run):
    assert "--size" in run("evaluate zoo --siz 2", status=2).err


def test_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "ensemble_diag.cli", "info", "zoo"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"erm-seed2" in done.stdout
