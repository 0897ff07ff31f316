"""What all analyses share: their layout, their arguments and their errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ensemble_diag as ed
from tests import twin
from tests.analysis.results import assert_survives_netcdf
from tests.zoos import correlated, zoos

NAMES = ["resnet", "vgg16_bn", "vit"]


@pytest.fixture
def store():
    logits, labels = correlated(3, 50, 4)
    store = ed.LogitStore.from_arrays(
        logits,
        labels,
        models=NAMES,
        meta={"seed": [0, 1, 2]},
        classes=list("wxyz"),
        example_ids=np.arange(100, 150),
    )
    for name, scores in zip(NAMES, logits, strict=True):
        store.add(name, scores[:20], labels=labels[:20], split="shifted")
    return store


def test_the_default_layout(store):
    result = ed.evaluate(store)
    assert list(result) == [
        "accuracy",
        "balanced_accuracy",
        "f1",
        "nll",
        "brier",
        "ece",
        "cal_roc_auc",
        "cal_pr_auc",
    ]
    assert result.nll.dims == ("split", "ensemble", "pooling")
    assert result.pooling.values.tolist() == ["single", "logit", "prob"]
    assert (result["size"].item(), result.seed.item()) == (3, "mixed")
    assert ed.decompose(store).diversity.dims == ("split", "ensemble")


@pytest.mark.parametrize("analysis", [ed.evaluate, ed.decompose])
@pytest.mark.parametrize("per", [None, "class", "example"])
def test_results_survive_netcdf(store, analysis, per, tmp_path):
    assert_survives_netcdf(analysis(store, per=per), tmp_path)


def test_examples_keep_their_ids_and_a_short_split_is_padded(store):
    assert ed.evaluate(store, splits="test", per="example").example.values.tolist() == list(range(100, 150))
    both = ed.evaluate(store, per="example")
    assert both.example_id.sel(split="test").values[0] == "100"
    assert both.nll.isel(ensemble=0, pooling=0).count("example").values.tolist() == [50, 20]


def test_a_path_and_a_dataset_stand_for_a_store(store, tmp_path):
    store.save(tmp_path / "zoo")
    expected = ed.evaluate(store, splits="test").nll.values
    for stand_in in (str(tmp_path / "zoo"), store.to_xarray("test")):
        np.testing.assert_array_equal(ed.evaluate(stand_in, splits="test").nll, expected)


@pytest.mark.parametrize(("analysis", "variable"), [(ed.evaluate, "nll"), (ed.decompose, "gap")])
def test_a_model_that_lacks_a_split_makes_only_its_ensembles_nan(store, analysis, variable):
    store.add("late", correlated(1, 50, 4, seed=1)[0][0], meta={"seed": 3})
    with pytest.warns(UserWarning, match="'shifted' lacks 'late'") as caught:
        result = analysis(store, [["resnet", "late"], ["resnet", "vit"]])
    assert len(caught) == 1
    assert result[variable].isnull().all("pooling").values.tolist() == [[False, False], [True, False]]
    with pytest.warns(UserWarning, match="lacks"):
        assert analysis(store, [["late"]], splits="shifted")[variable].isnull().all()
    with pytest.raises(ValueError, match="no predictions of 'late'"):
        ed.predict(store, split="shifted")


def test_a_split_without_labels_is_nan():
    result = ed.evaluate(ed.LogitStore.from_arrays(correlated(2, 9, 3)[0]), per="class")
    assert result.to_dataarray().isnull().all()


@pytest.mark.parametrize(
    ("analysis", "options", "message"),
    [
        (ed.evaluate, {"ensembles": [["resnet", "vgg16bn"]]}, "Did you mean 'vgg16_bn'"),
        (ed.evaluate, {"ensembles": {"blend": {"resnet": -1, "vit": 2}}}, "weight"),
        (ed.evaluate, {"splits": "tset"}, "Did you mean 'test'"),
        (ed.evaluate, {"metrics": ["NLL"]}, "Did you mean 'nll'"),
        (ed.evaluate, {"metrics": []}, "at least one metric"),
        (ed.evaluate, {"metrics": "recall"}, "two classes"),
        (ed.evaluate, {"poolings": "logits"}, "Did you mean 'logit'"),
        (ed.evaluate, {"per": "classes"}, "Did you mean 'class'"),
        (ed.evaluate, {"n_jobs": 0}, "n_jobs="),
        (ed.evaluate, {"memory": "lots"}, "such as '500MB'"),
        (ed.evaluate, {"memory": "1kB"}, "takes at least"),
        (ed.decompose, {"loss": "zero-one"}, "Did you mean 'zero_one'"),
        (ed.decompose, {"poolings": "vote"}, "no probabilities"),
        (ed.decompose, {"loss": "zero_one", "estimator": "jackknife"}, "not defined"),
        (ed.decompose, {"family": "seeds"}, "Did you mean 'seed'"),
        (ed.predict, {"pooling": "vote"}, "no pooled probabilities"),
        (ed.predict, {"pooling": "probs"}, "Did you mean 'prob'"),
        (ed.predict, {"split": "shift"}, "Did you mean 'shifted'"),
    ],
)
def test_a_mistake_gets_a_plain_message(store, analysis, options, message):
    with pytest.raises(ValueError, match=message):
        analysis(store, **options)


@given(zoos(), st.sampled_from(["logit", "prob"]))
def test_predict_matches_the_twin(zoo, pooling):
    store = zoo.store()
    got = ed.predict(store, dict(zip(store.models.index, zoo.weights, strict=True)), pooling=pooling)
    np.testing.assert_allclose(
        got, np.exp(twin.pool(zoo.logits, zoo.weights, pooling)), rtol=1e-9, atol=1e-300
    )


def test_predict_labels_its_axes(store):
    got = ed.predict(store, ["vit", "resnet"], pooling="prob")
    assert got.dims == ("example", "class")
    assert (got.example.values[0], got["class"].values.tolist()) == (100, list("wxyz"))


@pytest.mark.parametrize(
    "analysis",
    [ed.evaluate, ed.decompose, ed.diversity, ed.calibrate, ed.compare, ed.mcnemar, ed.curves, ed.shift],
)
def test_a_meta_column_may_have_the_name_of_a_variable(analysis):
    def analysed(meta):
        logits, labels = correlated(3, 50, 4)
        store = ed.LogitStore.from_arrays(logits, labels, meta=meta)
        for name, scores in zip(store.models.index, logits, strict=True):
            store.add(name, scores[:20], labels=labels[:20], split="fog")
        return analysis(store)

    plain = analysed(None)
    taken = [name for name in plain.variables if name not in {*plain.dims, "size", "members"}]
    result = analysed(dict.fromkeys(taken, "mine"))
    for name in taken:
        np.testing.assert_array_equal(result[name], plain[name])
        assert (result[f"meta_{name}"] == "mine").all()


def test_a_rule_for_frequencies_needs_that_breakdown(store):
    with pytest.raises(ValueError, match="needs per='frequency'"):
        ed.evaluate(store, frequency="thresholds")


def test_the_default_ensembles_of_decompose_follow_its_families():
    store = ed.LogitStore.from_arrays(*correlated(4, 50, 4), meta={"loss": list("aabb"), "rate": range(4)})
    assert ed.decompose(store, family="loss")["ensemble"].values.tolist() == ["a", "b", "all"]
