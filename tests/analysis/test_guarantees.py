"""`conformal` and `abstain`: their numbers, and when they promise something."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks import guarantees
from tests import twin, twin_thresholds
from tests.zoos import correlated, zoos

CALLS = {"conformal": {"alpha": 0.1}, "abstain": {"max_error": 0.2}}
LOGITS, LABELS = correlated(3, 1200, 4)
ALL = {"all": ["a", "b", "c"]}


def two_splits(n_fit=600):
    store = ed.LogitStore()
    for split, rows in (("val", slice(n_fit)), ("test", slice(600, None))):
        for name, logits in zip("abc", LOGITS, strict=True):
            store.add(name, logits[rows], labels=LABELS[rows], split=split, kind="logits")
    return store


@pytest.fixture(params=["tuned", "general"])
def path(request, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", request.param)


@pytest.mark.filterwarnings("ignore:alpha=")
@settings(max_examples=60)
@given(zoos(), st.sampled_from(["logit", "prob"]), st.sampled_from([0.05, 0.29, 0.8]), st.booleans())
def test_sets_lie_between_the_twins_and_those_a_hair_wider(zoo, pooling, alpha, by_class):
    options = {"alpha": alpha, "by_class": by_class, "poolings": pooling, "per": "example"}
    found = ed.conformal(zoo.store(), zoo.ensemble(copies=8), **options).isel(split=0, ensemble=-1, pooling=0)
    q = np.exp(twin.pool(zoo.logits, zoo.weights, pooling))
    exact = twin_thresholds.set_thresholds(q, zoo.labels, alpha, by_class)
    np.testing.assert_allclose(found["threshold"].values * np.ones(len(exact)), exact, rtol=2e-4, atol=1e-300)
    least, most = q >= exact, q >= exact - np.minimum(3e-4 * exact, 3e-3 * (1 - exact) + 3e-15)
    true = np.arange(len(q)), zoo.labels
    assert ((least.sum(1) <= found["set_size"]) & (found["set_size"] <= most.sum(1))).all()
    assert ((least[true] <= found["coverage"]) & (found["coverage"] <= most[true])).all()


@pytest.mark.filterwarnings("ignore:Nothing is answered")
@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([0.03, 0.1, 0.3]), st.booleans())
def test_abstention_is_the_twins(seed, max_error, tied):
    logits, labels = correlated(2, 403, 3, seed)
    if tied:  # The copies are scattered, because adjacent ones are clusters, which void the guarantee.
        rows = np.random.default_rng([seed, 1]).permutation(403) // 3
        logits, labels = logits[:, rows], labels[rows]
    found = ed.abstain(
        ed.LogitStore.from_arrays(logits, labels), [[0, 1]], max_error=max_error, poolings="prob"
    )
    q = softmax(logits.astype(float), -1).mean(0)
    exact = twin_thresholds.abstention_threshold(q, labels, max_error)
    assert found["threshold"].item() == pytest.approx(exact, abs=1e-4)
    assert found["answered"].item() == pytest.approx((q.max(1) >= exact).mean(), abs=1.1 / 403)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("per", [None, "class", "site"])
def test_another_split_is_weighted_and_broken_down(per):
    store, labels = two_splits(), LABELS[600:]
    weights, site = np.arange(600) % 3, np.arange(600) % 2
    store.annotate("test", sample_weight=weights, site=site)
    fit, q = np.split(softmax(LOGITS.astype(float).mean(0), -1), 2)
    sets = q >= twin_thresholds.set_thresholds(fit, LABELS[:600], 0.1, True)
    passed = q.max(1) >= twin_thresholds.abstention_threshold(fit, LABELS[:600], 0.2)
    cells = {None: 0 * site, "class": labels, "site": site}[per]
    options = {"splits": "test", "poolings": "logit", "per": per}
    found = {
        **ed.conformal(store, ALL, by_class=True, **options),
        **ed.abstain(store, ALL, max_error=0.2, **options),
    }
    for name, values, mass in (
        ("coverage", sets[np.arange(600), labels], weights),
        ("set_size", sets.sum(1), weights),
        ("answered", passed, weights),
        ("error", q.argmax(1) != labels, weights * passed),
    ):
        expected = np.bincount(cells, values * mass) / np.bincount(cells, mass)
        np.testing.assert_allclose(found[name].values.ravel(), expected, err_msg=name)


@pytest.mark.parametrize("call", CALLS)
def test_memory_and_threads_change_nothing_and_a_result_can_be_saved(call, tmp_path):
    store, run = two_splits(), getattr(ed, call)
    ensembles = [[0, 1], [1, 2], [0, 2, 2]] * 150
    whole = run(store, ensembles, **CALLS[call], n_jobs=1)
    xr.testing.assert_identical(run(store, ensembles, **CALLS[call], n_jobs=2, memory="1MB"), whole)
    whole.to_netcdf(tmp_path / "result.nc")
    loaded = xr.load_dataset(tmp_path / "result.nc")
    assert "For new examples drawn like those" in ed.summary(loaded).note
    assert loaded["guaranteed"].all()
    assert loaded["in_sample"].values.tolist() == [True, False]


@pytest.mark.parametrize(
    ("alpha", "n_rows", "rank"),
    [(1 - 0.9, 39, 4), (1 - 0.9, 9, 1), (1 - 0.8, 49, 10), (0.29, 99, 29), (0.0999, 39, 3)],
)
def test_rounding_in_alpha_does_not_change_the_rank(alpha, n_rows, rank):
    logits, labels = correlated(1, n_rows, 3)
    store = ed.LogitStore.from_arrays(logits, labels, split="val", label_base=0)
    store.add("model0", logits[0, ::-1] / 2, labels=labels[::-1], split="test")
    true = softmax(logits[0].astype(float), -1)[np.arange(n_rows), labels]
    found = ed.conformal(store, alpha=alpha, poolings="prob")["threshold"].item()
    assert found == pytest.approx(np.sort(true)[rank - 1], rel=2e-4)


def test_a_split_without_labels_has_sizes_and_one_without_a_model_has_nothing():
    store = two_splits()
    for name in "ab":
        store.add(name, LOGITS["ab".index(name), 600:], split="new")
    with pytest.warns(UserWarning, match="'new' lacks 'c'"):
        found = ed.conformal(store, [["a", "b"], ["a", "c"]]).sel(pooling="prob")
    assert found["coverage"].sel(split="new").isnull().all()
    np.testing.assert_array_equal(found["set_size"].sel(split="new"), [found["set_size"][1, 0], np.nan])


@pytest.mark.parametrize("call", CALLS)
def test_groups_and_weights_void_the_guarantee(call):
    store, run = two_splits(), getattr(ed, call)
    with pytest.raises(ValueError, match="no groups to draw from"):
        run(store, **CALLS[call], one_per_group=True)
    store.annotate("val", groups=np.arange(600) // 2)
    with pytest.warns(UserWarning, match="no guarantee.*one_per_group=True"):
        found = run(store, **CALLS[call])
    assert not found["guaranteed"].any()
    assert "For new examples" not in found.attrs["guarantee"]
    drawn = run(store, **CALLS[call], one_per_group=True)
    assert drawn["guaranteed"].all()
    assert drawn.attrs["n_examples"] == 300
    store.annotate("test", sample_weight=1 + np.arange(600) % 2)
    with pytest.warns(UserWarning, match="have weights"):
        assert not run(store, **CALLS[call], fit="test")["guaranteed"].any()


def test_too_few_examples_are_counted():
    with pytest.warns(UserWarning, match="needs 99 examples, and split 'val' gives 98"):
        assert (ed.conformal(two_splits(98), alpha=0.01)["set_size"] == 4).all()
    assert (ed.conformal(two_splits(99), alpha=0.01)["threshold"] > 0).all()

    def faultless(count):
        return ed.LogitStore.from_arrays(np.eye(2)[None, np.arange(count) % 2] * 3, np.arange(count) % 2)

    with pytest.warns(UserWarning, match="about 297"):  # 0.98 ** 297 is just under 0.05 / 20
        found = ed.abstain(faultless(296), [[0]], max_error=0.02)
    assert (found["answered"] == 0).all()
    assert found["error"].isnull().all()
    assert (ed.abstain(faultless(297), [[0]], max_error=0.02)["answered"] == 1).all()


@pytest.mark.parametrize("share", [0, 1, -0.1, 5, np.nan, "0.1", None, True])
def test_a_share_is_between_0_and_1(share):
    for call, options in CALLS.items():
        with pytest.raises(ValueError, match="must be above 0 and below 1"):
            getattr(ed, call)(two_splits(), **dict.fromkeys(options, share))


def test_sets_by_class_cover_the_demo_zoos_hard_class():
    found = guarantees.tail()
    assert found.loc["overall", "worst class"] < 0.5
    assert (found.loc["by class", ["head", "medium", "tail", "worst class"]] > 0.87).all()


def test_the_promises_hold_over_cuts_of_real_predictions(data):
    found = guarantees.cuts(guarantees.resnets(data), 30)
    assert 0.978 <= found["coverage"].mean() <= 0.983
    assert (found["error"] > 0.02).mean() <= 0.05
    assert found["answered"].mean() >= 0.7
