"""The commands that change how a recipe decides give what the library's calls give."""

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed
from tests.optional import needs
from tests.recipes.test_decisions import CLASSES, LABELS, PLAIN, SCORES, drawn, store_of
from tests.zoos import correlated

COSTS = [[0, 1], [9, 0]]


@pytest.fixture(autouse=True)
def saved(run):
    store_of(SCORES, LABELS).save("zoo.h5")
    PLAIN.save("plain.json")


def test_thresholds_fits_the_rule_before_abstention(run):
    outcome = run("thresholds zoo.h5 --recipe plain.json --max-error 0.02 --recall 0.9 -o new.json")
    expected = PLAIN.with_threshold("zoo.h5", recall=0.9).with_abstention("zoo.h5", max_error=0.02)
    assert ed.Recipe.load("new.json").to_json() == expected.to_json()
    assert "recall is at least 0.9" in outcome.words
    assert not outcome.err


def test_predict_follows_the_rule_in_every_form_of_output(run):
    run("thresholds zoo.h5 --recipe plain.json --false-positive-rate 0.2 -o new.json")
    expected = ed.Recipe.load("new.json").predict({"m": SCORES})
    assert (expected != PLAIN.predict({"m": SCORES})).any()
    np.save("m.npy", SCORES)
    for source in ("zoo.h5", "m.npy"):
        run(f"predict {source} --recipe new.json -o out.csv")
        assert pd.read_csv("out.csv").columns.tolist() == ["id", *CLASSES, "prediction"]
        assert pd.read_csv("out.csv")["prediction"].tolist() == expected.tolist()
    run("predict zoo.h5 --recipe new.json --top-class label -o out.csv")
    assert pd.read_csv("out.csv")["label"].tolist() == expected.tolist()


def test_a_submission_follows_the_rule_in_the_order_of_its_sample(run):
    ids = [f"t{row}" for row in range(len(SCORES))]
    pd.DataFrame({"id": ids, "score": SCORES}).to_csv("m.csv", index=False)
    pd.DataFrame({"id": ids[::-1], "label": "fine"}).to_csv("sample.csv", index=False)
    recipe = PLAIN.with_cost_matrix(COSTS)
    recipe.save("new.json")
    assert not run("predict m.csv --recipe new.json --like sample.csv -o out.csv").err
    assert pd.read_csv("out.csv")["label"].tolist() == recipe.predict({"m": SCORES})[::-1].tolist()


@pytest.mark.parametrize("table", ["0,1\n9,0\n", ",fraud,fine\nfine,1,0\nfraud,0,9\n"])
@pytest.mark.parametrize("prior", ["3,1", "fraud=1,fine=3"])
def test_adjust_reads_a_prior_and_costs_by_order_or_by_name(run, tmp_path, table, prior):
    (tmp_path / "costs.csv").write_text(table)
    run(f"adjust plain.json --cost-matrix costs.csv --prior {prior} -o plain.json")
    assert (
        ed.Recipe.load("plain.json").to_json() == PLAIN.with_prior([3, 1]).with_cost_matrix(COSTS).to_json()
    )


def test_a_later_change_names_the_command_that_restores_the_guarantee(run):
    run("thresholds zoo.h5 --recipe plain.json --alpha 0.1 -o new.json")
    assert "`ensemble-diag thresholds --alpha`" in run("adjust new.json --prior uniform -o new.json").err
    assert ed.Recipe.load("new.json").sets["void"]


def test_estimate_prior_reads_files_without_labels(run):
    np.save("m.npy", scores := drawn(1000, share=0.6)[0])
    prior = PLAIN.estimate_prior({"m": scores})
    assert f"fraud 0.1 {prior[1]:.4g}" in run("estimate-prior m.npy --recipe plain.json -o new.json").words
    assert ed.Recipe.load("new.json").class_mix == pytest.approx(prior)


def test_cascade_takes_costs_and_prints_its_stages(run):
    logits, labels = correlated(2, 1500, 3)
    store = ed.LogitStore.from_arrays(dict(zip("ab", logits, strict=True)), labels, split="val").hold_out(
        "val"
    )
    store.save("cut.h5")
    recipe = ed.select(store, method="greedy", steps=2)
    recipe.save("both.json")
    outcome = run("cascade cut.h5 --recipe both.json --cost a=8,b=1 --max-change 0.05 -o new.json")
    expected = recipe.with_cascade(store, cost={"a": 8, "b": 1}, max_change=0.05).cascade
    assert ed.Recipe.load("new.json").cascade["mean_cost"] == pytest.approx(expected["mean_cost"])
    assert f"{expected['stages'][0]['share']:.1%}" in outcome.words


def test_export_writes_what_to_onnx_does(run, tmp_path):
    needs("onnx")
    run("export plain.json --kind m=probs --dtype float64 -o command.onnx")
    PLAIN.to_onnx("call.onnx", kind={"m": "probs"}, dtype="float64")
    assert (tmp_path / "command.onnx").read_bytes() == (tmp_path / "call.onnx").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("thresholds zoo.h5 --recipe plain.json --recall 90", "--recall must be above 0"),
        ("thresholds zoo.h5 --recipe plain.json --recall 0.9 --precision 0.5", "exactly one of --recall"),
        ("thresholds zoo.h5 --recipe plain.json --recall 0.999", "2,995 examples"),
        ("cascade zoo.h5 --recipe plain.json --max-change 1", "--max-change must be above 0"),
        ("adjust plain.json", "Give --prior"),
        ("adjust plain.json --prior half", "--prior 'half'"),
        ("adjust plain.json --prior fine=1", "Name each class"),
        ("adjust plain.json --prior fine=1,fraud=rare", "numbers"),
        ("adjust plain.json --cost-matrix headed.csv", "3 rows of 2 cells"),
        ("adjust plain.json --cost-matrix absent.csv", "absent.csv"),
        ("export plain.json", ".onnx"),
        ("select zoo.h5 --metric recall", "ensemble-diag thresholds --recall"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(run, tmp_path, line, message):
    (tmp_path / "headed.csv").write_text("fine,fraud\n0,1\n9,0\n")
    assert message in run(f"{line} -o new.json", status=1).err
    assert not (tmp_path / "new.json").exists()
