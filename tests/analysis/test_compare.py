from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from scipy import stats

import ensemble_diag as ed
from benchmarks.coverage import DESIGNS, coverage
from tests import twin
from tests.analysis.results import add_split, all_nan, assert_survives_netcdf, half_as_many, resnets
from tests.zoos import assert_close, correlated, undecided, zoos

MEANS = ["accuracy", "top5_accuracy", "nll", "brier"]
NUMBERS = ["difference", "ci_low", "ci_high", "p_value"]
PAIRS = [list(pair) for pair in combinations(range(4), 2)]
LOGITS, LABELS = correlated(7, 120, 6)
LOGITS *= np.float32([0.5, 1, 2, 4, 1, 1, 1])[:, None, None]  # so that seeds matter


@pytest.fixture
def store():
    return ed.LogitStore.from_arrays(
        LOGITS, LABELS, meta={"net": list("aaaabbb"), "seed": [0, 1, 2, 3, 0, 1, 2]}
    )


def score(members, pooling, metric, rows=slice(None)):
    return twin.evaluate(LOGITS[members][:, rows], np.ones(len(members)), LABELS[rows], pooling)[metric]


def by_example(members, pooling, metric):
    return twin.per_example(twin.pool(LOGITS[members], np.ones(len(members)), pooling), LABELS)[metric]


def interval(group, differences, resampled, least_reach=0):
    """The definition, from each ensemble's difference and (ensemble, resample) of the same."""
    without = np.unique(
        [[model not in members for members in group] for model in set().union(*group)], axis=0
    )
    without = without.astype(float)  # models that are always together are one unit
    seeds = 0
    if without.any(1).all():
        without /= without.sum(1, keepdims=True)
        centred = without - without.mean(0)
        terms = (centred @ differences) ** 2 - (centred @ resampled).var(1, ddof=1)
        holds = (without == 0).T  # the factor that is unbiased for additive effects of the models
        seeds = max(0, np.sum(holds.mean(0) ** 2) / np.sum((centred @ holds) ** 2) * terms.sum())
    variance = resampled.mean(0).var(ddof=1) + seeds
    law = stats.t((min(without.shape) - 1) * (variance / seeds) ** 2) if seeds else stats.norm()
    mean, error = np.mean(differences), max(np.sqrt(variance), least_reach / law.ppf(0.975))
    return [mean, *(mean + law.ppf([0.025, 0.975]) * error), 2 * law.sf(abs(mean) / error)]


def numbers(result):
    return result[NUMBERS].to_dataarray().values.ravel()


@half_as_many
@given(zoos())
def test_differences_and_their_variance_match_the_twin(zoo):
    result = ed.compare(zoo.store(), zoo.ensemble(copies=9), metrics=MEANS)
    logit, prob = (
        twin.per_example(twin.pool(zoo.logits, zoo.weights, pooling), zoo.labels)
        for pooling in ("logit", "prob")
    )
    for metric in set(MEANS) - undecided(zoo, "logit") - undecided(zoo, "prob"):
        got, difference = result.sel(metric=metric), logit[metric] - prob[metric]
        scale = max(logit[metric].max(), 1)
        assert_close(got["difference"] / scale, difference.mean() / scale, metric)
        margin = 1.959964 * difference.std() / np.sqrt(len(difference)) if len(difference) > 1 else np.nan
        if metric.endswith("accuracy"):
            margin = np.maximum(margin, 3 / len(difference))
        far_end = got["ci_high" if difference.mean() > 0 else "ci_low"]  # the exact test may move the other
        assert_close(abs(far_end - got["difference"]) / scale, margin / scale, metric)


@pytest.mark.parametrize("metric", ["accuracy", "nll", "brier"])
@pytest.mark.parametrize("group", [PAIRS, PAIRS[:3], [[0, 1, 1], [1, 2, 3], [0, 2, 3]]])
def test_the_exact_variance_is_the_limit_of_drawing(store, metric, group):
    each = np.array([by_example(m, "logit", metric) - by_example(m, "prob", metric) for m in group])
    draws = np.random.default_rng(0).multinomial(120, np.full(120, 1 / 120), 20_000) / 120
    expected = interval(group, each.mean(1), each @ draws.T, 3 / 120 * (metric == "accuracy"))
    result = ed.compare(store, group, by=[], metrics=metric)
    np.testing.assert_allclose(numbers(result)[:3], expected[:3], atol=0.01 * (expected[2] - expected[1]))
    np.testing.assert_allclose(result["p_value"], expected[3], atol=0.01)
    assert result["seed_noise"].item() == (group != PAIRS[:3])  # model 0 is in all of those


@pytest.mark.parametrize("metric", ["ece", "cal_pr_auc", "aurc"])
def test_other_metrics_are_recomputed_on_each_resample(store, metric):
    rng = np.random.default_rng(3)
    draws = [slice(None), *(rng.integers(120, size=120) for _ in range(12))]
    each = np.array(
        [[score(m, "logit", metric, rows) - score(m, "prob", metric, rows) for rows in draws] for m in PAIRS]
    )
    result = ed.compare(store, PAIRS, by=[], metrics=metric, n_boot=12, seed=3)
    np.testing.assert_allclose(numbers(result), interval(PAIRS, each[:, 0], each[:, 1:]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "models"), DESIGNS)
def test_the_interval_covers_the_truth(size, models):
    # Seeds differ so much here that an interval over the examples alone would cover half the time.
    found = coverage(size, models, trials=60, truth_examples=200_000, spread=3)
    assert found["coverage"].between(0.85, 1).all()
    assert 0.90 <= found["coverage"].mean() <= 0.99


@pytest.mark.parametrize("pooling", ["prob", "vote"])
@pytest.mark.parametrize(
    ("baseline", "members"), [("other", [4, 5]), ("model", [6]), ([3, 5], [3, 5]), ("weights", [0, 0, 6])]
)
def test_every_kind_of_baseline(store, pooling, baseline, members):
    names = store.models.index
    if isinstance(baseline, str):
        baseline = {"model": names[6], "weights": {names[0]: 2, names[6]: 1}}.get(baseline, baseline)
    metrics = ["accuracy", "f1"] if pooling == "vote" else ["accuracy", "f1", "nll"]
    ensembles = {"own": [0, 1, 2], "other": [4, 5]}
    result = ed.compare(store, ensembles, baseline=baseline, pooling=pooling, metrics=metrics, n_boot=5)
    expected = [score([0, 1, 2], pooling, metric) - score(members, pooling, metric) for metric in metrics]
    assert_close(result["difference"].sel(group="own")[0], expected)


def test_verdicts_follow_each_metrics_direction(store):
    result = ed.compare(store, [range(7)], baseline="single")
    expected = [
        score([*range(7)], "logit", m) - score([*range(7)], "single", m) for m in result.metric.values
    ]
    assert_close(result["difference"][0, 0], expected)
    assert (result["verdict"] == "better").all()
    assert (ed.compare(store, [[3]], baseline=range(7))["verdict"] == "worse").all()
    assert ed.compare(store, [[2, 3]], metrics="nll")["verdict"].item() == "prob"


def test_groups_share_their_columns_and_their_size(store):
    ensembles = ed.ensembles.subsets(store, range(2, 4), by="net")
    result, each = ed.compare(store, ensembles, by="net"), ed.compare(store, ensembles)
    counts = {"a/size2": 6, "a/size3": 4, "b/size2": 3, "b/size3": 1}
    assert result["ensembles"].to_series().to_dict() == counts
    assert not each["seed_noise"].any()
    for name, count in counts.items():
        got = result.sel(group=name)
        rows = (each["net"] == got["net"].item()) & (each["size"] == got["size"].item())
        assert_close(got["difference"], each["difference"].isel(group=rows.values).mean("group"))
        assert (got["seed_noise"] == (count > 1)).all()


@pytest.mark.parametrize("by", [None, "net"])
def test_little_memory_gives_the_same_numbers(by):
    store = ed.LogitStore.from_arrays(*correlated(12, 3000, 4), meta={"net": list("abc") * 4})
    ensembles = ed.ensembles.subsets(store, 2, by="net")
    options = {"by": by, "metrics": ["accuracy", "nll", "f1"], "n_boot": 10}
    small = ed.compare(store, ensembles, memory="1MB", n_jobs=1, **options)
    np.testing.assert_allclose(numbers(small), numbers(ed.compare(store, ensembles, **options)), atol=1e-5)


@pytest.mark.parametrize(("scale", "classes"), [(0.01, 10), (1, 300), (30, 2), (1000, 10)])
def test_identical_members_never_give_a_verdict(scale, classes):
    logits, labels = correlated(1, 500, classes, scale=scale)
    store = ed.LogitStore.from_arrays(np.repeat(logits, 5, 0), labels, kind="logits")
    threes = ed.ensembles.subsets(store, 3)
    for options in ({}, {"baseline": "single", "pooling": "prob"}, {"baseline": [0]}):
        result = ed.compare(store, threes, by=[], metrics="all", n_boot=5, **options)
        assert (result["verdict"] == "inconclusive").all(), result.to_dataframe()


def test_one_model_and_one_example_decide_nothing():
    alone = ed.compare(ed.LogitStore.from_arrays(LOGITS[:1], LABELS), [[0]])
    assert (alone["difference"] == 0).all()
    assert (alone["p_value"] == 1).all()
    store = ed.LogitStore.from_arrays(LOGITS[:4, :1], [0])
    result = ed.compare(store, PAIRS, by=[], metrics="all", n_boot=5)
    assert result["difference"].sel(metric="nll") != 0
    assert result["ci_low"].isnull().all()
    assert (result["verdict"] == "inconclusive").all()


def test_missing_labels_and_models_give_nan(store, tmp_path):
    add_split(store, "new", LOGITS)
    add_split(store, "some", LOGITS[:4], LABELS)
    with pytest.warns(UserWarning, match="split 'some' lacks"):
        result, counts = ed.compare(store), ed.mcnemar(store)
    for found, dim in ((result[NUMBERS], "group"), (counts, "ensemble")):
        assert all_nan(found.sel(split="new"))
        assert all_nan(found.sel(split="some").isel({dim: [1, 2]}))
        first = found.isel({dim: 0})
        xr.testing.assert_allclose(first.sel(split="some", drop=True), first.sel(split="test", drop=True))
    assert (result["verdict"].sel(split="new") == "inconclusive").all()
    assert_survives_netcdf(result, tmp_path)
    assert_survives_netcdf(counts, tmp_path)
    assert_survives_netcdf(ed.compare(store, PAIRS, by="net"), tmp_path)
    with pytest.warns(UserWarning, match="baseline has no predictions on 'some'"):
        assert all_nan(ed.compare(store, PAIRS, baseline=[6])[NUMBERS].sel(split="some"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "prob"}, "goes with baseline="),
        ({"baseline": "al"}, "Did you mean 'all'"),
        ({"baseline": 3}, "baseline"),
        ({"baseline": "all", "pooling": "vote"}, "no 'nll', 'brier'"),
        ({"baseline": "all", "pooling": "single"}, "no pooling 'single'"),
        ({"by": "nett"}, "Did you mean 'net'"),
        ({"n_boot": 1}, "n_boot"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_get_a_plain_message(store, options, message):
    with pytest.raises(ValueError, match=message):
        ed.compare(store, **options)


@half_as_many
@given(zoos(classes=(2, 10, 257)))
def test_mcnemar_matches_the_binomial_test(zoo):
    result = ed.mcnemar(zoo.store(), zoo.ensemble())
    if "accuracy" not in undecided(zoo, "logit") | undecided(zoo, "prob"):
        logit, prob = (
            twin.pool(zoo.logits, zoo.weights, p).argmax(-1) == zoo.labels for p in ("logit", "prob")
        )
        b, c = np.sum(logit & ~prob), np.sum(prob & ~logit)
        assert_close(result.to_dataarray()[:, 0, 0], [b, c, stats.binomtest(b, b + c).pvalue if b + c else 1])


def test_mcnemar_on_real_models(data):
    result = ed.mcnemar(resnets(data)).sel(split=["test", "cifar10.1"], ensemble="all")
    assert_close(result.to_dataarray(), [[27, 8], [16, 13], [0.126289, 0.383310]])


def test_scatter_fit_is_least_squares_of_logit_on_prob(store, tmp_path):
    scores = ed.evaluate(store, PAIRS, metrics=["nll", "brier"])
    scores["nll"][0, 0] = np.nan
    fit = ed.scatter_fit(scores)
    x, y = (scores["nll"].sel(pooling=pooling).values[0, 1:] for pooling in ("prob", "logit"))
    line = stats.linregress(x, y)
    expected = [line.slope, line.intercept, line.rvalue**2, np.mean((y - x) ** 2), 5]
    assert fit["slope"].dims == ("split", "metric")
    assert_close(fit.sel(metric="nll").to_dataarray()[:, 0], expected)
    assert_survives_netcdf(fit, tmp_path)


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [([0.1] * 3, [0.1, 0.1, 3.1], [np.nan] * 3 + [3]), ([0, 1, 2], [1, 1, 1], [0, 1, np.nan, 2 / 3])],
)
def test_scatter_fit_of_constants(x, y, expected):
    points = xr.Dataset({"x": ("ensemble", np.array(x, float)), "y": ("ensemble", np.array(y, float))})
    assert_close(ed.scatter_fit(points, x="x", y="y").to_dataarray()[:4, 0], expected)


def test_scatter_fit_says_what_it_lacks(store):
    with pytest.raises(ValueError, match="ensemble dimension"):
        ed.scatter_fit(ed.compare(store))
    with pytest.raises(ValueError, match="no pooling for x= named 'prob'"):
        ed.scatter_fit(ed.evaluate(store, poolings="logit"))
    with pytest.raises(ValueError, match="Did you mean 'kappa'"):
        ed.scatter_fit(ed.diversity(store), x="disagreement", y="kapa")
