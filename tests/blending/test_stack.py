"""`select` and `frontier`."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk

import ensemble_diag as ed
from benchmarks import blenders, blending
from ensemble_diag.blending import features as featuring
from ensemble_diag.blending import stack
from ensemble_diag.blending.candidates import CAUTIOUS, FLEXIBLE
from ensemble_diag.blending.members import _calibrated_losses
from ensemble_diag.blending.problem import Problem
from ensemble_diag.blending.regression import Regression
from ensemble_diag.blending.selection import recipe_and_frontier
from ensemble_diag.blending.stack import mixture_shares
from ensemble_diag.engine.resources import Resources
from ensemble_diag.recipes.arithmetic import Stack
from tests.analysis.results import half_as_many
from tests.reporting.stores import noisy, store_of, truth
from tests.zoos import correlated, zoos

GOLDEN = Path(__file__).parents[1] / "golden" / "recipe-2"


def unlike(examples, seed, classes=4):
    """Each model sees the truth through noise of its own, with a sharpness and a liking of its own."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    views = 1.2 * np.eye(classes)[labels] + rng.normal(size=(4, examples, classes))
    likings = np.random.default_rng(0).normal(0, 1, (4, 1, classes))
    return (np.array([0.3, 1, 2, 4])[:, None, None] * (views + likings)).astype(np.float32), labels


def stacked(logits, labels, **options):
    return ed.select(store_of(val=(logits, labels)), **options)


def applied(recipe, logits):
    return recipe.apply({f"model{place}": own for place, own in enumerate(logits)})


def problem_of(store, **options):
    return Problem.checked(store, Resources.checked(), steps=5, **options)


def by_the_manual(content, logits):
    """The formula of docs/recipe-format.md, a part and a member at a time."""
    logs, total = log_softmax(logits.astype(float), -1), 0
    probs, classes = np.exp(logs), logits.shape[2]
    for part in content["parts"]:
        if part["pooling"] == "prob":
            pool = np.log(
                np.maximum(sum(w * p for w, p in zip(part["weights"], probs, strict=True)), part["floor"])
            )
        else:
            pool = sum(
                w * np.log(np.maximum(p, part["floor"])) for w, p in zip(part["weights"], probs, strict=True)
            )
        z = part["power"] * pool + part["bias"]
        for m, p in enumerate(probs):
            z = z + part["logs"][m] * np.log(0.999 * p + 0.001 / classes) + part["roots"][m] * np.sqrt(p)
        if part["crossed"]:
            z = z + np.hstack(list(np.sqrt(probs))) @ np.transpose(part["crossed"])
        total = total + part["share"] * softmax(z, -1)
    return softmax(np.log(total) / content["temperature"] + content["offsets"], -1)


@pytest.fixture(scope="module")
def recipe():
    return stacked(*unlike(600, 1))


def test_each_training_set_finds_its_best_temperature_even_if_the_first_rows_mislead():
    logits, labels = unlike(6_000, 1)
    labels[:4_500] = np.random.default_rng(0).integers(4, size=4_500)
    counts = np.array([np.ones(6_000), np.arange(6_000) >= 4_500], np.float32)
    with featuring.Features(problem_of(store_of(val=(logits, labels)))) as features:
        assert len(features.slots) > 1
        found = _calibrated_losses(features, counts)
    true = [
        log_softmax(beta * logits, -1)[:, np.arange(6_000), labels] for beta in np.geomspace(1 / 16, 7, 60)
    ]
    np.testing.assert_allclose(found, (-np.array(true) @ counts.T).min(0).T, rtol=5e-3)


@pytest.mark.parametrize("form", [CAUTIOUS, FLEXIBLE])
def test_a_fit_reaches_the_optimum_of_its_float64_twin(form):
    logits, labels = unlike(150, 1, classes=3)
    mask, tilts, weights = np.arange(150) % 4 > 0, np.array([[1.0, 0, -1]]), np.full(4, 0.25)
    with featuring.Features(problem_of(store_of(val=(logits, labels)))) as features:
        fit = Regression(features, form, weights[None], mask[None].astype(np.float32), tilts).fit(np.zeros(3))
    part, true = fit.part(0, np.arange(4), 1), fit.true_log_probs[0]

    def probabilities(x):
        power, tilt, logs, roots, bias, crossed = np.split(x, np.cumsum([1, 1, 4, 4, 3]))
        own = part.fields() | {
            "power": 1 + form.power * power,
            "logs": form.logs * logs,
            "roots": form.roots * roots,
        }
        own |= {
            "bias": form.bias * bias + tilt * tilts[0],
            "crossed": (form.crossed * crossed).reshape(3, 12).tolist(),
        }
        return by_the_manual({"parts": [own], "temperature": 1, "offsets": 0}, logits)

    best = minimize(
        lambda x: x @ x / 2 - np.log(probabilities(x)[mask, labels[mask]]).sum(), np.zeros(49), tol=1e-3
    ).x
    served = np.exp(Stack([part])(log_softmax(logits.astype(float), -1)))
    np.testing.assert_allclose(served, probabilities(best), atol=0.02)
    np.testing.assert_allclose(np.exp(true), served[np.arange(150), labels], atol=1e-5)


def test_unlike_models_are_stacked_and_the_promise_is_kept(recipe):
    logits, labels = unlike(20_000, 2)
    reached, scores = blenders.nll(applied(recipe, logits), labels), recipe.scores
    fit_logits, fit_labels = unlike(600, 1)
    assert reached < 0.8 * blenders.nll(
        blenders.greedy(softmax(fit_logits, -1), fit_labels)(softmax(logits, -1)), labels
    )
    assert scores["nll"]["recipe"] == pytest.approx(reached, rel=0.15)
    assert scores.index.tolist() == ["recipe", "best single model", "plain average", "greedy"]
    np.testing.assert_allclose(scores["gap"][1:], scores["nll"]["recipe"] - scores["nll"][1:], atol=1e-6)
    assert (scores["ci_high"][1:] < 0).all()
    assert (recipe.pooling, len(recipe.members)) == ("stack", 4)


@pytest.mark.parametrize("folds", [2, 5])
def test_no_label_of_a_fold_sways_the_blend_that_scores_it(folds, monkeypatch):
    monkeypatch.setattr(stack, "clearly_better", lambda *_: None)  # This last check sees every fold.
    logits, labels = unlike(300, 1)
    own, found = np.arange(300) % folds, []
    shuffled = labels.copy()
    shuffled[own == 0] = np.roll(labels[own == 0], 1)  # the class mix stays
    for each in (labels, shuffled):
        store = store_of(val=(logits, each))
        store.annotate("val", folds=own)
        made = recipe_and_frontier(problem_of(store), 1).whole
        found.append(np.exp(made.held_out.log_probs(np.arange(300))))
    change = np.abs(found[0] - found[1]).max(1)
    # The fits share a preconditioner, so they stop at slightly different points near the same optimum.
    assert change[own == 0].mean() < 0.005 < 0.05 < change[own == 1].mean()


def test_offsets_are_tuned_without_the_fold_that_scores_them(monkeypatch):
    store, own, used = store_of(val=unlike(300, 1)), np.arange(300) % 5, []
    store.annotate("val", folds=own)
    monkeypatch.setattr(stack, "tuned_offsets", lambda _, __, rows: used.append(own[rows]) or np.zeros(4))
    ed.select(store, metric="f1", steps=5)
    assert [set(range(5)) - set(each) for each in used[:6]] == [set(), {0}, {1}, {2}, {3}, {4}]


def test_a_simpler_blend_that_ties_is_kept():
    """No stack can beat the best possible model, but now and then one wins on the folds by chance."""
    kept = 0
    for seed in range(5):
        best, labels = truth(1500, seed=seed)
        junk = np.random.default_rng(5).normal(size=(3, *best.shape)) + 0.3 * best
        with pytest.warns(UserWarning, match="leak in 'model3'"):
            found = stacked(np.array([*junk, best], np.float32), labels)
        kept += (found.members, found.parts) == (["model3"], None) and "one model 'model3'" in found.note
        assert found.scores["nll"]["recipe"] < 1.005 * found.scores["nll"]["best single model"]
    assert kept >= 4
    average = stacked(*noisy(5, examples=1500))
    assert (average.pooling, average.weights) == ("logit", [0.2] * 5)
    assert json.loads(average.to_json()).get("parts") is None


@pytest.mark.parametrize("options", [{}, {"method": "greedy"}, {"max_models": 5}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_duplicates_and_noise_are_dropped_and_change_nothing(options):
    logits, labels = unlike(600, 1)
    noise = np.random.default_rng(3).normal(size=logits[:2].shape)
    alone, padded = (
        stacked(each, labels, **options)
        for each in (logits, [*logits, logits[2], logits[3].round(2), *noise])
    )
    assert padded.members == alone.members
    np.testing.assert_allclose(applied(padded, logits), applied(alone, logits), atol=0.02)
    assert "duplicates: 'model4', 'model5'" in padded.note
    assert "labels: 'model6', 'model7'" in padded.note


def test_like_models_are_all_averaged_without_their_duplicates():
    logits, labels = noisy(12, examples=1500)
    found = stacked(np.concatenate([logits, logits[:1]]), labels)
    assert (found.members, found.parts) == ([f"model{place}" for place in range(12)], None)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_note_admits_it_whenever_a_rival_scores_better():
    behind = []
    for seed in range(8):
        found = stacked(*correlated(4, 150, 3, seed=seed), steps=5)
        own, *rivals = found.scores["nll"]
        behind.append(own > min(rivals))
        assert ("cannot tell" in found.note) == behind[-1]
        assert ("safer choice" in found.note) == (behind[-1] and found.parts is not None)
        assert not (found.scores["ci_low"] > 0).any()
    assert any(behind)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tree_that_is_lucky_with_its_zeros_is_not_the_best_single_model(data):
    with np.load(data / "tabular-zoos" / "hypothyroid.npz") as zoo:
        scores = ed.select(ed.LogitStore.from_arrays(zoo["val"], zoo["val_labels"])).scores
    assert scores["nll"]["best single model"] < 0.05


def test_a_stack_is_served_by_the_manuals_formula_with_numpy_alone(recipe, tmp_path):
    logits, _ = unlike(50, 3)
    recipe.save(path := tmp_path / "recipe.json")
    whole = applied(ed.Recipe.load(path), logits)
    np.testing.assert_allclose(whole, by_the_manual(json.loads(path.read_text()), logits), atol=1e-12)
    np.testing.assert_allclose(
        np.vstack([applied(recipe, logits[:, [row]]) for row in range(50)]), whole, atol=1e-14
    )
    code = f"import sys, ensemble_diag as ed; r = ed.Recipe.load({str(path)!r})"
    code += "; r.apply([[[0, 1, 2, 5.0]]] * 4); repr(r)"
    subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit(bool({{'numba', 'pandas', 'scipy'}} & set(sys.modules)))"],
        check=True,
    )
    assert "<td>" in recipe._repr_html_()
    assert recipe.note in recipe._repr_html_()


def test_the_golden_stack_predicts_as_it_did():
    with np.load(GOLDEN / "stack.npz") as saved:
        np.testing.assert_allclose(
            ed.Recipe.load(GOLDEN / "stack.json").apply(saved["logits"]), saved["expected"], atol=1e-12
        )


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("share", 0, "share must be positive"),
        ("bias", [1], "bias must be a list of 4"),
        ("crossed", [["1"]], "crossed must be null"),
    ],
)
def test_a_faulty_part_is_named(recipe, field, value, message):
    content = json.loads(recipe.to_json())
    content["parts"][1][field] = value
    with pytest.raises(ValueError, match=rf"parts\[1\]\.{message}"):
        ed.Recipe.from_json(json.dumps(content))


@half_as_many
@given(zoo=zoos(classes=(2, 3, 17, 100)), metric=st.sampled_from(["nll", "balanced_accuracy", "mcc"]))
@pytest.mark.filterwarnings("ignore:Split 'test' has no example")
def test_any_zoo_gives_a_recipe_that_can_be_saved_and_served(zoo, metric):
    if len(zoo.labels) < 4:
        with pytest.raises(ValueError, match=r"at least two examples|nested cross-validation"):
            ed.select(zoo.store(), method="stack", metric=metric)
        return
    made = ed.Recipe.from_json(
        ed.select(zoo.store(), method="stack", metric=metric, steps=3, folds=4).to_json()
    )
    np.testing.assert_allclose(made.predict_proba(zoo.store()).sum("class"), 1)
    assert np.isfinite(made.scores["nll"]).all()


def skewed(examples, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random(examples) < 0.08).astype(int)
    margins = 1.5 * (labels - 0.5) + 0.8 * rng.normal(size=examples) + rng.normal(size=(3, examples)) - 2
    return np.stack([0 * margins, margins], -1), labels


def missed_or_false(labels, probs):
    guesses = probs.argmax(1)
    return np.mean(20 * (guesses < labels) + (guesses > labels))


@pytest.mark.parametrize(
    ("metric", "gain"),
    [
        ("balanced_accuracy", lambda labels, probs: sk.balanced_accuracy_score(labels, probs.argmax(1))),
        ("binary_f1", lambda labels, probs: sk.f1_score(labels, probs.argmax(1))),
        (ed.Metric(missed_or_false, higher_is_better=False), lambda *each: -missed_or_false(*each)),
    ],
)
def test_the_decision_is_near_the_best_for_the_metric(metric, gain):
    logits, labels = skewed(30_000, 2)
    logs = np.log(applied(stacked(*skewed(3_000, 1)), logits))
    gains = [gain(labels, logs + np.array([0, shift])) for shift in np.arange(0, 4, 0.25)]
    reached = gain(labels, applied(stacked(*skewed(3_000, 1), metric=metric), logits))
    assert reached - gains[0] > 0.85 * (max(gains) - gains[0]) > 0.05


def test_weights_count_as_repeats_and_groups_stay_whole():
    logits, labels = unlike(240, 1)
    times, groups = np.random.default_rng(9).integers(4, size=240), np.arange(240) // 8
    rows = np.repeat(np.arange(240), times)
    weighted, repeated = store_of(val=(logits, labels)), store_of(val=(logits[:, rows], labels[rows]))
    weighted.annotate("val", sample_weight=times, groups=groups, folds=groups % 5)
    repeated.annotate("val", groups=groups[rows], folds=groups[rows] % 5)
    first, second = (ed.select(each, method="stack") for each in (weighted, repeated))
    np.testing.assert_allclose(applied(first, logits), applied(second, logits), atol=0.02)
    np.testing.assert_allclose(
        first.scores.drop(columns="accuracy"), second.scores.drop(columns="accuracy"), atol=0.005
    )


@pytest.mark.slow
def test_many_classes_and_rows_are_sampled_within_memory_which_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(featuring, "_MAX_SCORES", 0)
    monkeypatch.setattr(featuring, "_MIN_ROWS", 1500)
    logits, labels = correlated(4, 3000, 300, scale=2)
    logits[0] *= 3
    store_of(val=(logits[:, :2000], labels[:2000])).save(tmp_path / "zoo")
    roomy = ed.select(tmp_path / "zoo", method="stack", folds=4)
    tight = ed.select(tmp_path / "zoo", method="stack", folds=4, memory="2MB", n_jobs=1)
    assert (tight.parts, tight.weights, tight.temperature) == (roomy.parts, roomy.weights, roomy.temperature)
    assert "fitted on 1,500 of the examples" in roomy.note
    greedy = ed.select(tmp_path / "zoo", method="greedy", steps=5, folds=2)
    ours, theirs = (blenders.nll(applied(each, logits[:, 2000:]), labels[2000:]) for each in (roomy, greedy))
    assert ours < 1.01 * theirs


@pytest.mark.slow
def test_the_features_are_not_held_if_memory_is_short(tmp_path):
    store_of(val=correlated(60, 6000, 20)).save(tmp_path / "zoo")  # Their features take 29 MB.
    stacked(*unlike(50, 1))
    tracemalloc.start()
    try:
        ed.select(tmp_path / "zoo", method="stack", folds=4, steps=2, memory="40MB")
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


COSTS = {"model0": 1, "model1": 1, "model2": 2.5, "model3": 10}


@pytest.mark.parametrize("method", ["greedy", "stack"])
def test_a_budget_is_kept_and_the_frontier_holds_its_recipes(method, tmp_path):
    store = store_of(val=unlike(500, 1), meta={"latency": list(COSTS.values())})
    found = ed.frontier(store, cost="latency", method=method, budgets=[1, 2, 4.5, 20], steps=6)
    assert (np.diff(found["cost"]) > 0).all()
    assert (np.diff(found["score"]) < 0).all()
    assert found["tied"].values.tolist()[:: len(found["budget"]) - 1] == [False, True]
    for budget in found["budget"].values.tolist():
        point, own = (
            found.sel(budget=budget),
            ed.select(store, method=method, cost=COSTS, budget=budget, steps=6),
        )
        assert point["cost"] == sum(COSTS[name] for name in own.members) <= budget
        assert ed.Recipe.from_json(point["recipe"]).weights == own.weights
        assert point["ci_low"] < point["score"] == pytest.approx(own.scores["nll"]["recipe"], abs=1e-5)
    found.to_netcdf(tmp_path / "frontier.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "frontier.nc"), found)


def test_copies_add_nothing_so_the_cheapest_tie_is_one_model():
    logits, labels = noisy(4, noise=0.01, examples=600)
    found = ed.frontier(store_of(val=(logits, labels)))
    assert (found.attrs["cheapest"], found.attrs["cost"]) == (1, "models")
    assert len(stacked(*unlike(300, 1), max_models=2).members) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "stacking"}, "Did you mean 'stack'"),
        ({"method": "stack", "poolings": "median"}, "finds its own pooling"),
        ({"cost": {"model0": 1}, "budget": 2}, "does not for 'model1', 'model2', 'model3'"),
        ({"cost": COSTS | {"model1": -1}, "budget": 2}, "does not for 'model1': the first has -1"),
        ({"cost": [1, 2, 3, 4], "budget": 2}, "by its name"),
        ({"cost": COSTS, "budget": 0.5}, "The cheapest costs 1"),
        ({"cost": COSTS}, "no effect without budget="),
        ({"budget": np.nan}, "must be a number that pays"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ed.select(store_of(val=unlike(40, 1)), **options)


def test_a_summary_does_not_average_recipes(recipe):
    store = store_of(test=unlike(200, 2))
    for others in ({"again": recipe}, {"pair": ["model0", "model1"]}):
        table = ed.summary(ed.evaluate(store, {"ship": recipe} | others, metrics="nll"))
        assert set(table.index.get_level_values("ensemble")) == {"ship", *others}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "mean", "lost", "worst"), [("strong", 0.975, 1, 1.02), ("tabular", 0.91, 2, 1.03)]
)
def test_real_zoos_against_greedy_selection(data, kind, mean, lost, worst):
    ratios = [
        blenders.nll(blending.ours(*fit)(probs), labels) / blenders.nll(blenders.greedy(*fit)(probs), labels)
        for fit, (probs, labels) in blending.zoo_trials(data / f"{kind}-zoos", both_ways=kind == "tabular")
    ]
    assert np.exp(np.log(ratios).mean()) < mean
    assert np.sum(np.array(ratios) > 1.005) <= lost
    assert max(ratios) < worst


def test_the_shares_of_a_mixture_reach_the_optimum_that_em_converges_to():
    rng = np.random.default_rng(0)
    likelihoods = rng.uniform(size=(4, 200)) ** np.array([[1], [1.1], [1.2], [0.9]])
    counts, prior, expected = rng.uniform(0, 2, 200), np.full(4, 0.5), np.full(4, 0.25)
    for _ in range(2000):
        expected = expected * (likelihoods @ (counts / (expected @ likelihoods))) + prior
        expected /= expected.sum()
    np.testing.assert_allclose(mixture_shares(likelihoods, counts, prior), expected, atol=0.003)
