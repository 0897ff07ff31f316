"""The kernels against the float64 twin, and the twin against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import ensemble_diag as ed
from ensemble_diag.analysis.metrics import METRICS
from tests import twin
from tests.zoos import POOLINGS, Zoo, assert_close, correlated, every_metric, undecided, zoos


@pytest.mark.parametrize("classes", [(2,), (3, 5, 6, 10, 17), (100, 256), (257, 272, 1000)])
@given(data=st.data())
def test_every_metric_matches_the_twin(classes, data):
    zoo = data.draw(zoos(classes))
    store, options = zoo.store(), {"metrics": every_metric(zoo), "poolings": POOLINGS}
    # With as many ensembles as models, equal weights take the kernel's route of products.
    results = [ed.evaluate(store, zoo.ensemble(copies), **options) for copies in (1, len(zoo.logits))]
    for place, pooling in enumerate(POOLINGS):
        expected = twin.evaluate(zoo.logits, zoo.weights, zoo.labels, pooling)
        for name in set(results[0]) - undecided(zoo, pooling):
            for result in results:
                found = result.variables[name].data[..., place]
                assert_close(found, expected.get(name, np.nan), f"{name}, {pooling}")


@pytest.mark.parametrize(
    ("models", "examples", "classes"),
    [(3, 1201, 4), (700, 20, 10), (300, 20, 60), pytest.param(2, 5, 70_001, marks=pytest.mark.slow)],
)
def test_large_shapes_match_the_twin(models, examples, classes):
    logits, labels = correlated(models, examples, classes, scale=2)
    labels[0] = classes - 1
    logits[:, 0, -1] = 30
    zoo = Zoo(logits, labels, np.ones(models))
    result = ed.evaluate(zoo.store(), metrics=every_metric(zoo), poolings=["logit", "prob"])
    for pooling in ["logit", "prob"]:
        for name, expected in twin.evaluate(logits, zoo.weights, labels, pooling).items():
            assert_close(result[name].sel(pooling=pooling), expected, f"{name}, {pooling}")


def test_many_equal_terms_do_not_pile_up_rounding():
    logits = np.zeros((1, 3, 100_000), np.float32)
    logits[:, :, 0] = 11.1
    expected = twin.per_example(twin.pool(logits, [1], "logit"), np.arange(3))
    result = ed.evaluate(
        ed.LogitStore.from_arrays(logits, np.arange(3)), metrics=["nll", "brier"], per="example"
    )
    for name in result:
        assert_close(result[name], expected[name], name)


def test_mixed_sizes_and_weights_in_one_sweep():
    logits, labels = correlated(9, 70, 7, scale=2)
    store = ed.LogitStore.from_arrays(logits, labels)
    rng = np.random.default_rng(0)
    members = [rng.choice(9, rng.integers(1, 8), replace=i % 3 == 0).tolist() for i in range(60)]
    result = ed.evaluate(store, members, metrics=["accuracy", "nll", "brier", "ece"], poolings=POOLINGS[::-1])
    for pooling in POOLINGS:
        expected = [
            twin.evaluate(logits[chosen], np.ones(len(chosen)), labels, pooling) for chosen in members
        ]
        for name, found in result.sel(pooling=pooling).items():
            assert_close(found[0], [each.get(name, np.nan) for each in expected], f"{name}, {pooling}")


@given(zoos(), st.sampled_from(["logit", "prob"]), st.sampled_from([1, 20]))
def test_each_example_matches_the_twin(zoo, pooling, copies):
    metrics = every_metric(zoo)
    result = ed.evaluate(zoo.store(), zoo.ensemble(copies), metrics=metrics, poolings=pooling, per="example")
    expected = twin.per_example(twin.pool(zoo.logits, zoo.weights, pooling), zoo.labels)
    assert {name for name in result if "example" in result[name].dims} == set(expected)
    for name in set(expected) - undecided(zoo, pooling):
        assert_close(result[name], expected[name], name)


@given(zoos(classes=(2, 3, 10, 257)), st.sampled_from(["logit", "prob"]))
def test_each_class_matches_the_twin_on_its_examples(zoo, pooling):
    result = ed.evaluate(
        zoo.store(), zoo.ensemble(), metrics=every_metric(zoo), poolings=pooling, per="class"
    )
    log_probs = twin.pool(zoo.logits, zoo.weights, pooling)
    classes = log_probs.shape[1]
    by_class = {
        c: twin.metrics(log_probs[zoo.labels == c], zoo.labels[zoo.labels == c]) for c in set(zoo.labels)
    }
    overall = twin.metrics(log_probs, zoo.labels)
    for name in set(result) - undecided(zoo, pooling):
        if "class" not in METRICS[name].per:
            expected = overall[name]
        elif name == "f1":
            expected = twin.f1_by_class(log_probs.argmax(1), zoo.labels, classes)
        else:
            expected = [by_class.get(c, {}).get(name, np.nan) for c in range(classes)]
        assert_close(result[name], expected, name)


@pytest.mark.parametrize("classes", [2, 8])
@pytest.mark.parametrize("distinct_rows", [12, 300])
def test_the_twin_agrees_with_scikit_learn(classes, distinct_rows):
    logits, labels = correlated(3, 300, classes)
    log_probs = twin.pool(logits[:, np.arange(300) % distinct_rows], [1, 2, 3], "prob")
    probs, guesses, scores = np.exp(log_probs), log_probs.argmax(1), twin.sureness(log_probs)
    right = guesses == labels
    precision, recall, _ = sk.precision_recall_curve(right, scores)
    expected = {
        "accuracy": sk.accuracy_score(labels, guesses),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, guesses),
        "f1": sk.f1_score(labels, guesses, average="macro"),
        "nll": sk.log_loss(labels, probs),
        "brier": sk.brier_score_loss(labels, probs, scale_by_half=False),
        "cal_roc_auc": sk.roc_auc_score(right, scores),
        "cal_pr_auc": sk.auc(recall, precision),
        "error_ap": sk.average_precision_score(~right, -scores),
    }
    if classes == 2:
        expected["roc_auc"] = sk.roc_auc_score(labels, probs[:, 1])
    else:
        expected["top5_accuracy"] = sk.top_k_accuracy_score(labels, probs, k=5)
    found = twin.metrics(log_probs, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-12)
