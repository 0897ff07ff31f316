import numpy as np
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.demo import ZOO


@pytest.fixture(scope="module")
def store():
    return ed.demo_store()


def test_the_demo_zoo_is_small_and_whole(store):
    assert ZOO.stat().st_size <= 3_000_000
    assert store.splits == ["val", "test", "noisy"]
    assert store.classes[::9] == ["T-shirt/top", "Ankle boot"]
    assert store.train_counts[::9].tolist() == [5800, 60]
    assert ed.ensembles.families(store).sizes.tolist() == [5, 5, 5, 15]


def test_its_models_are_accurate_differ_and_suffer_from_noise(store):
    accuracy = ed.evaluate(store)["accuracy"].sel(ensemble="all")
    assert (accuracy.sel(split="test") > 0.75).all()
    assert (accuracy.sel(split="noisy") < accuracy.sel(split="test") - 0.02).all()
    assert (ed.decompose(store)["diversity"] > 0.01).all()


def test_each_call_gives_a_store_of_its_own(store):
    ed.demo_store().add("mine", store.to_xarray("val")["logits"].values[0], split="val")
    assert len(ed.demo_store().models) == 15


def test_demo_fits_one_screen_and_names_the_pooling_that_wins(run, store):
    outcome = run("demo")
    lines = outcome.out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert outcome.err == ""

    shirt = store.classes.index("Shirt")
    for loss in store.models["loss"].unique():
        data = store.sel(loss=loss).to_xarray("test")
        logits, labels = data["logits"].values.astype(float), data["labels"].values
        pooled = {"logit": softmax(logits.mean(0), axis=1), "prob": softmax(logits, axis=2).mean(0)}
        right = [logits.argmax(2) == labels, *(probs.argmax(1) == labels for probs in pooled.values())]
        expected = [100 * each[..., rows].mean() for rows in (labels >= 0, labels == shirt) for each in right]
        nll = {name: -np.log(probs[np.arange(len(labels)), labels]).mean() for name, probs in pooled.items()}

        scores, reasons = (line.split() for line in lines if line.startswith(f"{loss} "))
        np.testing.assert_allclose(np.array(scores[1:], float), expected, atol=0.051)
        assert reasons[-3:] == [f"{min(nll, key=nll.get)},", "by", f"{abs(nll['logit'] - nll['prob']):.3f}"]


@pytest.mark.slow
def test_demo_writes_a_report_only_where_it_can(run, tmp_path):
    refused = run("demo -o nowhere/demo.html", status=1)
    assert "does not exist" in refused.err
    assert refused.out == ""
    run("demo -o demo.html")
    assert (tmp_path / "demo.html").read_text(encoding="utf-8").count("<figure>") >= 6
