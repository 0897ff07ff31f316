"""Users' metrics and poolings, the named ones that came with them, and adding one to the library."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as sk

import ensemble_diag as ed
from ensemble_diag import poolings
from ensemble_diag.analysis.metrics import METRICS, MetricSpec
from tests import twin
from tests.zoos import assert_close, correlated, zoos

LOGITS, LABELS = correlated(5, 400, 4)
LOG_LOSS = ed.Metric(sk.log_loss, higher_is_better=False)
MEAN = ed.Pooling(lambda log_probs, weights: np.tensordot(weights, log_probs, 1), name="mean")
BOLD = ed.Pooling(lambda log_probs, weights: log_probs.max(0), name="max")


@pytest.fixture(scope="module")
def store():
    return ed.LogitStore.from_arrays(LOGITS, LABELS, models=list("abcde"))


def by_scikit_learn(labels, probs):
    guesses, two = probs.argmax(1), probs.shape[1] == 2
    truth, scores = (labels, probs[:, 1]) if two else (np.eye(probs.shape[1])[labels], probs)
    found = {
        "mcc": sk.matthews_corrcoef(labels, guesses),
        "kappa": sk.cohen_kappa_score(labels, guesses),
        "quadratic_kappa": sk.cohen_kappa_score(labels, guesses, weights="quadratic"),
        "roc_auc": sk.roc_auc_score(truth, scores),
        "average_precision": sk.average_precision_score(truth, scores),
    }
    positive = {"precision": sk.precision_score, "recall": sk.recall_score, "binary_f1": sk.f1_score}
    return found | {name: score(labels, guesses) for name, score in positive.items() if two}


@pytest.mark.parametrize("two_classes", [False, True])
@pytest.mark.parametrize("pooling", ["logit", "prob", "median"])
def test_named_metrics_agree_with_scikit_learn_on_real_predictions(data, two_classes, pooling):
    folder = data / "cifar10-resnet18" / "test"
    logits = np.array([np.load(path) for path in sorted(folder.glob("resnet18-*.npy"))])
    labels = np.load(folder / "labels.npy")
    if two_classes:  # cat against dog
        logits, labels = (
            logits[:, np.isin(labels, (3, 5))][..., [3, 5]],
            (labels[np.isin(labels, (3, 5))] == 5) * 1,
        )
    expected = by_scikit_learn(labels, np.exp(twin.pool(logits, np.ones(5), pooling)))
    real = ed.LogitStore.from_arrays(logits, labels, kind="logits")
    result = ed.evaluate(real, [range(5)], metrics=list(expected), poolings=pooling)
    assert {name: result[name].item() for name in result} == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Zero probabilities")
@pytest.mark.parametrize("classes", [2, 4])
def test_the_equal_probabilities_of_a_forest_stay_tied(classes):
    rng = np.random.default_rng(0)
    logits, labels = correlated(1, 900, classes)
    probs = np.array([rng.multinomial(10, row) for row in softmax(logits[0].astype(float), 1)]) / 10
    expected = by_scikit_learn(labels, probs)
    result = ed.evaluate(ed.LogitStore.from_arrays([probs], labels), metrics=list(expected), poolings="prob")
    assert {name: result[name].item() for name in result} == pytest.approx(expected, abs=1e-5)


def test_all_takes_more(store):
    every = list(ed.evaluate(store, metrics="all"))
    assert list(ed.evaluate(store, metrics=["all", "mcc", LOG_LOSS])) == [*every, "log_loss"]


@given(zoos(scales=(0.3, 1, 3, 30)), st.sampled_from(["median", "power(0.5)", "power(-2)", "power(7)"]))
def test_poolings_match_the_twin(zoo, pooling):
    zoo.weights = np.ceil(zoo.weights)
    found = ed.predict(zoo.store(), zoo.ensemble()[0], pooling=pooling)
    assert_close(found, np.exp(twin.pool(zoo.logits, zoo.weights, pooling)))


@given(zoos(scales=(0.3, 1, 3, 30)))
def test_the_power_mean_runs_from_logit_to_prob(zoo):
    for end, alphas in {"logit": (0, 1e-12, -1e-12), "prob": (1, 1 - 1e-9)}.items():
        for alpha in alphas:
            found = ed.predict(zoo.store(), pooling=ed.Pooling.power(alpha))
            assert_close(found, ed.predict(zoo.store(), pooling=end), f"{alpha}")


def test_ones_own_functions_score_as_the_built_in_ones(store, tmp_path):
    ensembles = {"weighted": {"a": 3, "c": 1}, "repeat": ["a", "b", "b"]}
    for analysis in (ed.evaluate, ed.calibrate):
        result = analysis(store, ensembles, metrics=[LOG_LOSS, "nll"], poolings=["single", MEAN, "logit"])
        assert_close(result["log_loss"], result["nll"])
        assert_close(result["nll"].sel(pooling="mean"), result["nll"].sel(pooling="logit"))
    result.to_netcdf(tmp_path / "result.nc")
    assert xr.load_dataset(tmp_path / "result.nc")["log_loss"].attrs["higher_is_better"] == 0
    assert ed.evaluate(store, metrics=LOG_LOSS, poolings="vote")["log_loss"].isnull().all()


def test_compare_takes_them(store):
    result = ed.compare(store, metrics=[LOG_LOSS, "nll"], poolings=[BOLD, MEAN], n_boot=150).squeeze()
    own, nll = result.sel(metric="log_loss"), result.sel(metric="nll")
    expected = ed.evaluate(store, metrics="nll", poolings=[BOLD, "logit"])["nll"].values.ravel()
    assert_close([own.difference, nll.difference], expected[0] - expected[1])
    assert float(own.ci_high - own.ci_low) == pytest.approx(float(nll.ci_high - nll.ci_low), rel=0.2)
    assert own.verdict == nll.verdict == "mean"
    against_members = ed.compare(store, metrics="nll", baseline="single", pooling=BOLD).difference
    assert_close(against_members, expected[0] - ed.evaluate(store)["nll"].sel(pooling="single").item())


@pytest.mark.parametrize("pooling", ["median", ed.Pooling.power(0.5), BOLD])
def test_select_takes_them_and_a_file_holds_only_named_ones(store, pooling, tmp_path):
    recipe = ed.select(store, metric=LOG_LOSS, poolings=pooling, steps=3, folds=2)
    assert_close(recipe.scores["log_loss"], recipe.scores["nll"])
    scores = dict(zip("abcde", LOGITS, strict=True))
    pooled = ed.predict(store, dict(zip(recipe.members, recipe.weights, strict=True)), pooling=pooling)
    expected = softmax(np.log(pooled.values) / recipe.temperature + recipe.offsets, -1)
    assert_close(recipe.apply(scores), expected)
    if pooling is BOLD:
        with pytest.raises(ValueError, match="your own pooling 'max' cannot be saved"):
            recipe.save(tmp_path / "recipe.json")
        assert not list(tmp_path.iterdir())
    else:
        recipe.save(tmp_path / "recipe.json")
        assert_close(ed.Recipe.load(tmp_path / "recipe.json").apply(scores), recipe.apply(scores))


def test_a_function_may_change_what_it_is_given(store):
    def wipe(labels, probs):
        labels[:], probs[:] = 0, 0
        return 0

    def overwrite(log_probs, weights):
        pooled = log_probs.mean(0)
        log_probs[:], weights[:] = 0, 0
        return pooled

    metrics = [ed.Metric(wipe, higher_is_better=True), LOG_LOSS]
    result = ed.evaluate(store, metrics=metrics, poolings=[ed.Pooling(overwrite), MEAN, "single"])
    assert_close(result["log_loss"], ed.evaluate(store)["nll"].sel(pooling=["logit", "logit", "single"]))


@pytest.mark.parametrize("analysis", [ed.evaluate, ed.calibrate, ed.compare, ed.select])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda labels, probs: 1 / 0, "metric 'mine' raised ZeroDivisionError"),
        (lambda labels, probs: probs.max(1), r"metric 'mine' gave shape \(400,\), but must give one number"),
        (lambda labels, probs: None, "metric 'mine' must give real numbers, but gave None"),
    ],
)
def test_a_faulty_metric_is_named_before_the_long_work(store, analysis, function, message, monkeypatch):
    monkeypatch.setattr("ensemble_diag.engine.kernels.batch.TunedBatch", None)
    mine = ed.Metric(function, higher_is_better=True, name="mine")
    with pytest.raises(ValueError, match=message):
        analysis(store, **({"metric": mine} if analysis is ed.select else {"metrics": ["nll", mine]}))


@pytest.mark.parametrize("analysis", [ed.evaluate, ed.calibrate, ed.compare, ed.select])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda log_probs: log_probs, "pooling 'mine' raised TypeError"),
        (lambda log_probs, weights: log_probs.mean(1), "pooling 'mine' gave shape .* over the first axis"),
        (lambda log_probs, weights: log_probs[0] * np.nan, "pooling 'mine' gave NaN"),
        (lambda log_probs, weights: log_probs[0] / log_probs[0].min(), "each example alone"),
    ],
)
def test_a_faulty_pooling_is_named_before_the_long_work(store, analysis, function, message, monkeypatch):
    monkeypatch.setattr("ensemble_diag.engine.kernels.batch.TunedBatch", None)
    with pytest.raises(ValueError, match=message):
        analysis(store, poolings=["prob", ed.Pooling(function, name="mine")])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: ed.evaluate(store, metrics=sk.log_loss), "Wrap the function .* as ed.Metric"),
        (lambda store: ed.evaluate(store, poolings=np.mean), "Wrap the function .* as ed.Pooling"),
        (lambda store: ed.evaluate(store, poolings="medain"), "Did you mean 'median'"),
        (lambda store: ed.evaluate(store, poolings=[BOLD, ed.Pooling(np.add, name="max")]), "Two poolings"),
        (
            lambda store: ed.evaluate(
                store, metrics=["f1", ed.Metric(max, higher_is_better=True, name="f1")]
            ),
            "Two metrics",
        ),
        (lambda store: ed.calibrate(store, poolings="median", order="joint"), "not 'median'"),
        (lambda store: ed.compare(store, poolings="median"), "two different poolings"),
        (lambda _: ed.Metric(max, higher_is_better=True, name="split"), "use the name 'split' already"),
        (lambda _: ed.Metric(max, higher_is_better="no"), "must be True or False"),
        (lambda _: ed.Pooling(max, name="prob"), "cannot be named 'prob'"),
        (lambda _: ed.Pooling.power(np.nan), "must be a number"),
    ],
)
def test_refusals(store, call, message):
    with pytest.raises(ValueError, match=message):
        call(store)


def test_one_declaration_adds_a_metric_and_one_a_pooling(store, monkeypatch):
    """As the contributors' page has them."""

    def worst_recall(counts):
        return np.nanmin(counts.hits / counts.support, -1)

    monkeypatch.setitem(
        METRICS, "worst_recall", MetricSpec.counted("worst_recall", "worst recall", 0, worst_recall)
    )
    monkeypatch.setitem(poolings.POOLINGS, "max", BOLD)
    guesses = softmax(LOGITS.astype(float), -1).max(0).argmax(1)
    expected = sk.recall_score(LABELS, guesses, average=None).min()
    for analysis in (ed.evaluate, ed.calibrate):
        assert_close(analysis(store, metrics="worst_recall", poolings="max")["worst_recall"], expected)
    assert ed.compare(store, metrics="worst_recall", poolings=["max", "prob"], n_boot=20).p_value.notnull()
