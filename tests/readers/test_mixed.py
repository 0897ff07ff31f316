"""One call that reads models of different kinds, or files of different forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ensemble_diag as ed
from ensemble_diag.cli import main
from tests.readers.helpers import IDS, P, Y, assert_clean, ids, labels, log_probs, read, saved

make = ed.LogitStore.from_arrays
RNG = np.random.default_rng(0)
TRUTH = RNG.integers(2, size=400)
MARGINS = 4 * TRUTH - 2 + RNG.normal(size=400)
MIXED = {"forest": 100 * expit(MARGINS), "svm": MARGINS}


def assert_both_right(store):
    np.testing.assert_allclose(np.exp(log_probs(store))[..., 1], [expit(MARGINS)] * 2, atol=1e-6)


def run(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


def test_each_model_has_its_own_kind():
    files = [f"{name}.npy" for name in MIXED]
    for file, values in zip(files, MIXED.values(), strict=True):
        np.save(file, values)
    for build in (lambda **kind: make(MIXED, **kind), lambda **kind: read(files, **kind)):
        with pytest.raises(ValueError, match=r"kind={'forest': 'percent'}"):
            build()
        with pytest.raises(ValueError, match=r"kind={'svm': 'logits'}"):
            build(kind="percent")
        with pytest.raises(ValueError, match="Did you mean 'forest'"):
            build(kind={"forrest": "percent"})
        with pytest.raises(ValueError, match="no kind 'percents'"):
            build(kind={"forest": "percents"})
        assert_both_right(build(kind={"forest": "percent"}))
        assert_both_right(build(kind={"*": "percent", "svm": "logits"}))


def test_each_model_has_its_own_kind_in_a_command(capsys):
    for name, values in MIXED.items():
        np.save(name, values)
    assert run("import zoo forest.npy svm.npy --kind percent") == 1
    assert "--kind svm=logits" in capsys.readouterr().err
    assert run("import zoo forest.npy svm.npy --kind percent --kind svm=logits") == 0
    assert_both_right(ed.open_store("zoo"))


@pytest.mark.parametrize("heading", ["PassengerId", "TransactionID", "passenger_id", "Passenger ID"])
def test_headings_of_ids(heading):
    pd.DataFrame({heading: 892 + np.arange(12), "Survived": P[:, 0]}).to_csv("m.csv", index=False)
    store = read("m.csv")
    assert ids(store) == list(range(892, 904))
    np.testing.assert_allclose(np.exp(log_probs(store))[0, :, 1], P[:, 0], atol=1e-6)


@pytest.mark.parametrize("column", ["number", 3])
def test_a_column_option_is_for_the_files_that_have_the_column(column):
    pd.DataFrame(P, columns=list("abc")).assign(number=IDS, label=Y).to_csv("b.csv", index=False)
    np.savez("a.npz", probs=P[::-1], ids=IDS[::-1])
    assert_clean(read(["b.csv", "a.npz"], id_column=column), n_models=2)
    assert ids(read(["a.npz", "b.csv"], id_column=column)) == IDS[::-1]
    with pytest.raises(ValueError, match="no column 'numbre'"):
        read(["b.csv", "a.npz"], id_column="numbre")


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_a_model_of_only_zeros_and_ones_beside_others():
    table = pd.DataFrame({"linear": expit(MARGINS), "tree": (MARGINS > 0).astype(float)})
    table.to_csv("oof.csv", index=False)
    for build, given in ((make, table), (make, table.to_numpy()), (read, "oof.csv")):
        with pytest.warns(UserWarning, match="all 0 or 1.*true classes"):
            store = build(given, labels=TRUTH, axes="example,model")
        np.testing.assert_allclose(np.exp(log_probs(store))[..., 1], table.T, atol=1e-6)
        build(given, labels=TRUTH, axes="example,model", kind={store.models.index[1]: "probs"})


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_a_class_of_zero_in_a_short_table():
    store = read(saved("id,a,b,c\n7,0.0,0.3,0.7"))
    np.testing.assert_allclose(np.exp(log_probs(store)), [[[0, 0.3, 0.7]]], atol=1e-6)


def test_a_files_labels_that_never_vary_draw_a_warning():
    pd.DataFrame({"p": expit(MARGINS), "target": 0}).to_csv("m.csv", index=False)
    with pytest.warns(UserWarning, match="All 400 labels .* column 'target', are the class '0'"):
        read("m.csv")
    assert labels(read("m.csv", label_column="")) is None


def test_a_flipped_column_beside_a_good_model():
    flipped = pd.Series(expit(-MARGINS))
    with pytest.warns(UserWarning, match="'b' is at chance level or below.*'prob_0'"):
        make({"a": expit(MARGINS), "b": flipped}, TRUTH)
    assert_both_right(make({"a": expit(MARGINS), "b": flipped.rename("prob_0")}, TRUTH))


def test_the_hint_on_axes_has_classes_before_examples():
    with pytest.raises(ValueError, match="axes='model,class,example'"):
        make(np.stack([P.T] * 2), Y)
    assert_clean(make(np.stack([P.T] * 2), Y, axes="model,class,example"), n_models=2)


def test_declared_logits_whose_shift_follows_the_label_are_read():
    logits = np.column_stack([np.zeros(400), MARGINS]) + 100 * TRUTH[:, None]
    with pytest.warns(UserWarning, match="as if each were a model"):
        assert_both_right(make([logits] * 2, TRUTH, kind="logits"))


def test_predict_says_how_to_name_the_files_models(capsys):
    ed.select(make({"svm": MARGINS}, TRUTH), steps=1).save("r.json")
    np.save("test_svm.npy", MARGINS)
    assert run("predict test_svm.npy --recipe r.json --out p.csv") == 1
    assert "--pattern" in capsys.readouterr().err
    assert run("predict test_svm.npy --recipe r.json --out p.csv --pattern test_{model}") == 0
