import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import ensemble_diag as ed
from tests import twin_mistakes
from tests.zoos import correlated


def store_of(first, second, labels=None):
    store = ed.LogitStore.from_arrays(first, labels, kind="logits", meta={"score": ["x"] * len(first)})
    for name, logits in zip(store.models.index, second, strict=False):
        store.add(name, logits, split="novel", kind="logits")
    return store


def splits(models=3, classes=5, scale=1.0, seed=0, sizes=(200, 130)):
    first, second = (correlated(models, size, classes, seed + at, scale)[0] for at, size in enumerate(sizes))
    return first, 0.7 * second


def expected(both, members, pooling, weights=(None, None)):
    scores = (twin_mistakes.scores(logits, members, pooling) for logits in both)
    return np.array([twin_mistakes.separation(*pair, *weights) for pair in zip(*scores, strict=True)])


def areas(result, pooling):
    return result.sel(pooling=pooling).to_dataarray().squeeze().values.T


@settings(max_examples=15)
@given(
    st.sampled_from([2, 3, 5]),
    st.sampled_from([2, 10, 300]),
    st.sampled_from([0.5, 2, 6]),
    st.integers(0, 1000),
    st.sampled_from([(False, False), (True, True), (False, True)]),
)
def test_detect_is_its_twin(models, classes, scale, seed, weighted):
    both, rng = splits(models, classes, scale, seed), np.random.default_rng(seed)
    store, members = store_of(*both), rng.integers(1, 4, models)
    weights = [
        rng.integers(4, size=n) * 1.0 if has else None for n, has in zip((200, 130), weighted, strict=True)
    ]
    for split, own in zip(store.splits, weights, strict=True):
        store.annotate(split, sample_weight=own)
    found = ed.detect(store, [dict(zip(store.models.index, members, strict=True))])
    for pooling in ("logit", "prob"):
        np.testing.assert_allclose(
            areas(found, pooling), expected(both, members, pooling, weights), atol=3e-4
        )
    alone = [expected([each[[m]] for each in both], [1], "logit", weights)[:2] for m in range(models)]
    np.testing.assert_allclose(areas(found, "single")[:2], np.average(alone, 0, members), atol=3e-4)
    assert np.isnan(areas(found, "single")[2]).all()


@pytest.mark.parametrize("pooling", ["logit", "median"])
def test_models_too_sure_for_float32_are_still_ranked(pooling):
    both = splits(scale=12)
    found = ed.detect(store_of(*both), [[0, 1, 2]], poolings=pooling)
    np.testing.assert_allclose(areas(found, pooling), expected(both, [1] * 3, pooling), atol=3e-4)


def test_a_copy_of_the_reference_cannot_be_told_from_it():
    first, _ = splits()
    found = ed.detect(store_of(first, first), poolings=["logit", "prob"])
    np.testing.assert_allclose(found["roc_auc"], 0.5)
    np.testing.assert_allclose(found["fpr_at_95"], 0.95)


def test_members_that_are_one_model_have_no_mutual_information():
    store = store_of(*(each[[0, 0, 0]] for each in splits()))
    found = ed.detect(store, [[0, 1, 2], [0]], poolings="prob")["roc_auc"].sel(score="mutual_information")
    np.testing.assert_array_equal(found.squeeze(), [0.5, np.nan])


def test_labels_threads_and_memory_change_nothing(tmp_path):
    both = splits(6, sizes=(3000, 1001))
    store_of(*both, labels=correlated(6, 3000, 5)[1]).save(tmp_path / "zoo")
    ensembles = ed.ensembles.subsets(store_of(*both), [2, 3])
    found = ed.detect(store_of(*both), ensembles, n_jobs=1)
    xr.testing.assert_identical(ed.detect(tmp_path / "zoo", ensembles, n_jobs=2, memory="2MB"), found)
    assert found["split"].values.tolist() == ["novel"]
    assert found["score"].values.tolist() == ["confidence", "entropy", "mutual_information"]
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "found.nc"), found)


def test_a_recipe_is_scored_as_it_is_served():
    both = splits()
    store = store_of(*both, labels=correlated(3, 200, 5)[1])
    recipe = ed.select(store, steps=6)
    found = areas(ed.detect(store, recipe), "recipe")
    served = [np.log(ed.predict(store, recipe, split=split).values)[None] for split in store.splits]
    np.testing.assert_allclose(found[:2], expected(served, [1], "logit")[:2], atol=3e-4)
    members = [each[store.models.index.get_indexer(recipe.members)] for each in both]
    np.testing.assert_allclose(found[2], expected(members, recipe.weights, "prob")[2], atol=3e-4)


def test_an_ensemble_that_lacks_a_split_is_nan():
    first, second = splits()
    with pytest.warns(UserWarning, match="lacks"):
        found = ed.detect(store_of(first, second[:2]), [[0, 1], [1, 2]], poolings="logit")
    assert found["roc_auc"].notnull().sum("score").values.ravel().tolist() == [3, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": "test"}, "splits="),
        ({"reference": "tset"}, "Did you mean 'test'"),
        ({"poolings": "vote"}, "no pooling 'vote'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ed.detect(store_of(*splits()), **options)
