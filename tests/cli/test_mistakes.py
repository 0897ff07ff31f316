import pandas as pd
import pytest

import ensemble_diag as ed


def test_inspect_prints_and_writes_the_rows_in_the_order_asked(run, zoo):
    outcome = run("inspect zoo --sort mutual_information --top 3 --out rows.csv")
    found, rows = ed.inspect("zoo"), pd.read_csv("rows.csv")
    assert "3 of 60 examples, the most disputed first" in outcome.words
    assert rows["example"].tolist() == (-found["mutual_information"].values).argsort().tolist()
    assert "Did you mean 'loss'" in run("inspect zoo --sort los", status=1).err


def test_confusion_writes_whole_matrices(run, zoo):
    assert "most confused pairs" in run("confusion zoo --out counts.csv").words
    assert pd.read_csv("counts.csv").groupby("ensemble")["count"].sum().tolist() == [60] * 3


def test_detect_needs_another_split_but_no_labels(run, zoo):
    assert "no split to tell from the reference" in run("detect zoo", status=1).err
    run("import zoo *-seed*.npy --split novel --pattern {loss}-seed{seed}")
    outcome = run("detect zoo")
    assert "Split novel" in outcome.words
    assert "logit entropy 0.5000 0.9500" in outcome.words
    assert not outcome.err


def test_where_chooses_examples_by_their_columns(run, zoo):
    store = ed.open_store("zoo", mode="a")
    store.annotate("test", hospital=["north", "south", "east"] * 20, ward=[1, 2] * 30)
    run("inspect zoo --where hospital=north,east --where ward=2 --where loss=erm --out rows.csv")
    view = store.sel(loss="erm", example={"hospital": ["north", "east"], "ward": 2})
    assert pd.read_csv("rows.csv")["loss"].tolist() == pytest.approx(
        sorted(ed.inspect(view)["loss"].values)[::-1]
    )
    assert "Did you mean 'north'" in run("evaluate zoo --where hospital=nort", status=1).err
    assert "--where hospital=VALUE" in " ".join(run("evaluate zoo --by hospital", status=1).err.split())
    for call in (lambda: ed.leaderboard(store, by="hospital"), lambda: store.sel(hospital="north")):
        with pytest.raises(ValueError, match=r"describes examples.*sel\(example="):
            call()


def test_a_missing_store_is_explained_without_python(run):
    assert "mode=" not in run("hold-out nowhere --out cut", status=1).err
