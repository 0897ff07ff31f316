import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ensemble_diag as ed


@pytest.fixture
def store(tmp_path):
    """Two families of three, with a labelled `val` and `test`, and a `wild` of noise without labels."""
    rng = np.random.default_rng(0)
    store = ed.LogitStore()
    for split in ("val", "test", "wild"):
        labels = rng.integers(3, size=90)
        for number in range(6):
            signal = 0 if split == "wild" else (1 + number / 2) * np.eye(3)[labels]
            store.add(
                f"m{number}",
                signal + rng.normal(0, 2, (90, 3)),
                labels=None if split == "wild" else labels,
                split=split,
                meta={"loss": "ab"[number // 3], "seed": number % 3},
            )
    store.train_counts = [200, 50, 5]
    store.save(tmp_path / "s.h5")
    return store


@pytest.mark.parametrize(
    ("line", "call", "options"),
    [
        ("evaluate --tau 1 --metric nll", ed.evaluate, {"tau": 1, "metrics": "nll"}),
        (
            "calibrate --order joint --cross-fit --folds 3 --seed 2 --target-prior 0.5,0.3,0.2",
            ed.calibrate,
            {"order": "joint", "cross_fit": True, "folds": 3, "seed": 2, "target_prior": [0.5, 0.3, 0.2]},
        ),
        ("calibrate --cross-fit --repeats 2", ed.calibrate, {"cross_fit": True, "repeats": 2}),
        ("compare --metric f1 --n-boot 7", ed.compare, {"metrics": "f1", "n_boot": 7}),
        ("curves --fraction 0.5,1", ed.curves, {"fractions": [0.5, 1]}),
        (
            "compare --baseline m0,m5 --pooling prob",
            ed.compare,
            {"baseline": ["m0", "m5"], "pooling": "prob"},
        ),
        ("mcnemar", ed.mcnemar, {}),
        (
            "diversity --per frequency --frequency thresholds",
            ed.diversity,
            {"per": "frequency", "frequency": "thresholds"},
        ),
        ("pairwise --measure kappa --per class", ed.pairwise, {"measure": "kappa", "per": "class"}),
        ("shift --reference val", ed.shift, {"reference": "val"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_command_gives_the_numbers_of_its_call(run, store, line, call, options):
    printed = run(f"{line} s.h5 --out out.nc").out
    xr.testing.assert_allclose(xr.load_dataset("out.nc"), call(store, **options))
    assert max(map(len, printed.splitlines())) <= 80


def test_calibrate_says_how_each_split_was_scored(run, store):
    words = run("calibrate s.h5 --split val,test --metric nll").words
    assert "fitted on split val" in words
    assert "val: after scaling; in-sample" in words
    assert "test: after scaling; held out" in words
    assert "Status" not in words
    assert "cross-fitted in 5 folds" in run("calibrate s.h5 --split val --metric nll --cross-fit").words


def test_calibrate_explains_a_fit_that_did_not_converge(run):
    labels = np.arange(30) % 3
    ed.LogitStore.from_arrays([3 * np.eye(3)[labels], 2 * np.eye(3)[labels]], labels).save("sure.h5")
    assert "Status separable in 3 of 3 fits" in run("calibrate sure.h5 --metric nll").words


def test_unrelated_dimensions_get_separate_rows(run, store):
    run("curves s.h5 --split test --pooling prob --out curves.csv")
    rows, result = pd.read_csv("curves.csv"), ed.curves(store, splits="test", poolings="prob")
    assert len(rows) == len(ed.summary(result, by="ensemble")) == 3 * (15 + 101)
    np.testing.assert_allclose(rows.dropna(subset="fraction")["risk"], result["risk"].values.ravel())
    np.testing.assert_allclose(rows.dropna(subset="bin")["bin_count"], result["bin_count"].values.ravel())

    run("calibrate s.h5 --split test --metric nll --out fits.json")
    rows = pd.read_json("fits.json")
    assert (len(rows), rows["model_temperature"].count(), rows["nll"].count()) == (9 + 6, 6, 9)


def test_compare_says_whether_retraining_is_covered(run, store):
    assert "not retraining" in run("compare s.h5 --split test").words
    words = run("compare s.h5 --split test --size 2 --by loss").words
    assert "a/size2 nll" in words
    assert "and retraining the models" in words


def test_p_values_are_counted_and_not_averaged(store):
    result = ed.mcnemar(store, splits="test")
    result["p_value"][:] = [0.01, 0.5, 0.9]
    assert ed.summary(result, by=[])["share_significant"].tolist() == [1 / 3]
    assert ed.summary(result, by="ensemble")["p_value"].tolist() == [0.01, 0.5, 0.9]


def test_results_without_ensembles_are_plain_tables(store):
    verdicts = ed.compare(store, splits="test")
    assert ed.summary(verdicts)["difference"].tolist() == verdicts["difference"].values.ravel().tolist()
    assert "logit minus prob" in ed.summary(verdicts).to_markdown()
    assert len(ed.summary(ed.pairwise(store, splits="test"))) == 36


def test_scatter_fit_of_poolings_and_of_variables(run, store):
    pairs = ed.ensembles.subsets(store, 2)
    run("scatter-fit s.h5 --split test --size 2 --metric nll --out fit.nc")
    expected = ed.scatter_fit(ed.evaluate(store, pairs, splits="test", metrics="nll"))
    xr.testing.assert_allclose(xr.load_dataset("fit.nc"), expected)

    run("scatter-fit s.h5 --split test --size 2 --x disagreement --y dependency --out fit.csv")
    x = ed.diversity(store, pairs, splits="test")["disagreement"].values.ravel()
    y = ed.decompose(store, pairs, splits="test")["dependency"].values.ravel()
    np.testing.assert_allclose(
        pd.read_csv("fit.csv").loc[0, ["slope", "intercept"]].tolist(), np.polyfit(x, y, 1)
    )


def test_shift_calls_a_poor_line_poor(run, store):
    outcome = run("shift s.h5 --split wild")
    assert "a poor line" in outcome.words
    assert outcome.err == ""


def test_like_and_mixed_ensembles_are_told_apart(run, store):
    words = run("diversity s.h5 --split test --heterogeneous 20 --out d.csv").words
    assert "like 3 2" in words
    assert "mixed 3" in words
    rows = pd.read_csv("d.csv")
    assert ((rows["ensemble_kind"] == "mixed") == (rows["loss"] == "mixed")).all()


def test_each_bin_gets_its_own_verdict(run, store):
    run("compare s.h5 --split test --bins 2 --size 2 --metric nll --out c.csv")
    drawn = ed.ensembles.binned(store, 2, bins=2, n=100, split="val")
    expected = ed.compare(store, drawn[3:], splits="test", by=[], metrics="nll")["difference"].item()
    assert pd.read_csv("c.csv", index_col="accuracy_bin").loc["bin1", "difference"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate --bins 2", "needs --size"),
        ("evaluate --heterogeneous 2 --size 2", "Leave out --size"),
        ("evaluate --heterogeneous 2 --by loss,seed", "with --by"),
        ("evaluate --frequency thirds", "needs --per frequency"),
        ("calibrate --fit wild", "no labels"),
        ("calibrate --target-prior flat", "must be uniform"),
        ("curves --fraction half", "numbers from 0 to 1"),
        ("scatter-fit --x disagrement --y gap", "Did you mean 'disagreement'"),
        ("scatter-fit --x gap", "--x and --y"),
        ("select --out recipe.csv", "must end in .json"),
    ],
)
def test_bad_options_get_one_plain_line(run, store, line, message):
    [complaint] = run(f"{line} s.h5", status=1).err.splitlines()
    assert message in complaint


@pytest.mark.parametrize("command", ["evaluate", "calibrate", "compare --n-boot 5"])
def test_a_table_of_f1_says_that_it_is_the_macro_one(run, store, command):
    printed = run(f"{command} s.h5 --split test --metric f1").out
    assert "f1 is the macro F1" in " ".join(printed.split())
    assert "macro" not in run(f"{command} s.h5 --split test --metric nll").out
