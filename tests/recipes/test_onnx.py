"""An exported recipe gives in onnxruntime what it gives in NumPy."""

import json
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import ensemble_diag as ed
from ensemble_diag.scores.conversion import Reading
from tests.optional import needs
from tests.recipes.test_serving import recipe_of

GOLDEN = Path(__file__).parents[1] / "golden"
ORIGIN = {"fit": "held", "n_examples": 100, "one_per_group": False, "reweighted": False, "void": None}
FORMS = ["logits", "stand-ins", "probs", "percent", "scaled", "log_probs"]
POOLINGS = ["logit", "prob", "median", "power(-2)", "power(0.5)", "power(1e-10)", "stack", "stack"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Export a recipe, and return its outputs for some scores."""
    runtime, path = needs("onnxruntime"), tmp_path_factory.mktemp("onnx") / "recipe.onnx"
    settings = runtime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1

    def run(recipe, scores, dtype="float64", **options):
        recipe.to_onnx(path, dtype=dtype, **options)
        session = runtime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        inputs = {
            each.name: np.asarray(scores[each.name], dtype).reshape(-1, each.shape[1])
            for each in session.get_inputs()
        }
        outputs = dict(
            zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True)
        )
        metadata = session.get_modelmeta().custom_metadata_map
        return outputs | {key: json.loads(text) for key, text in metadata.items()}

    return run


def member(form, lone, logits, rng):
    """Return scores of one form, and how a recipe would read them."""
    logs = log_softmax(logits, axis=1)
    scores, kind = {
        "logits": (logits, "logits"),
        "stand-ins": (np.maximum(logits, rng.choice([-65504, -1e9, -(2.0**31), -1e30, -3.4e38])), "logits"),
        "probs": (np.exp(logs), "probs"),
        "percent": (100 * np.exp(logs), "percent"),
        "scaled": (np.exp(logs) * (1 if lone else 255), "probs"),
        "log_probs": (logs, "log_probs"),
    }[form]
    if lone:
        column = ["first", "second"].index(lone)
        scores = (
            np.minimum(scores[:, column] - logs[:, 1 - column].clip(-50), 50)
            if kind == "logits"
            else scores[:, column]
        )
    scaled = form == "scaled" and not lone
    return scores, Reading(kind, lone or "all", scaled, rng.choice([-27.6, -60]), 255 if scaled else None)


def random_part(rng, n_members, n_classes):
    return {
        "share": rng.uniform(0.1, 1),
        "pooling": str(rng.choice(["logit", "prob"])),
        "weights": rng.dirichlet(np.ones(n_members)).tolist(),
        "floor": rng.choice([1e-300, 1e-4]),
        "power": rng.uniform(0, 2),
        "logs": rng.normal(size=n_members).tolist(),
        "roots": rng.normal(size=n_members).tolist(),
        "bias": rng.normal(size=n_classes).tolist(),
        "crossed": rng.normal(size=(n_classes, n_members * n_classes)).tolist()
        if rng.random() < 0.5
        else None,
    }


def with_random_cascade(recipe, rng, ends=None):
    """Give a recipe stages of one or more members, in any order, that some rows leave early."""
    order, n_classes = rng.permutation(recipe.members).tolist(), len(recipe.classes)
    ends = ends or [end for end in range(1, len(order)) if rng.random() < 0.7] + [len(order)]
    stages = [
        {"members": order[start:end], "share": 0, "cost": end, "margin": rng.uniform(0.1, 8)}
        | {"part": random_part(rng, end, n_classes) | {"share": 1}}
        for start, end in pairwise([0, *ends])
    ]
    stages[-1] |= {"margin": None, "part": None}
    regrets = rng.random((n_classes, n_classes)).tolist() if rng.random() < 0.5 else None
    fields = {"max_change": 0.01, "changed": 0, "mean_cost": 1, "scores": {"cascade": {}}}
    return replace(recipe, cascade=fields | {"stages": stages, "regrets": regrets} | ORIGIN)


class Replay:
    """A fitted estimator that gives saved probabilities for the rows that X numbers."""

    def __init__(self, probabilities, classes):
        self.probabilities, self.classes_ = probabilities, classes

    def predict_proba(self, X):
        return self.probabilities[X]


def random_case(seed, forms, n_rows, n_classes, pooling, masks, rule):
    """Return a recipe with every kind of decision, and scores that have zeros and tiny probabilities."""
    rng, scores, readings = np.random.default_rng(seed), {}, {}
    shared = rng.random((n_rows, n_classes)) < 0.2
    for position, form in enumerate(forms):
        logits = rng.normal(size=(n_rows, n_classes)) * rng.choice([1, 5, 40], (n_rows, 1))
        logits[
            (shared | (rng.random(logits.shape) < 0.2)) & (logits < logits.max(1, keepdims=True))
        ] = -np.inf
        lone = [None, "first", "second"][rng.integers(3)] if n_classes == 2 else None
        scores[f"m {position}"], reading = member(form, lone, logits, rng)
        readings[f"m {position}"] = replace(reading, masks=masks)
    parts = [random_part(rng, len(forms), n_classes) for _ in range(2)] if pooling == "stack" else None
    recipe = recipe_of(
        readings, n_classes, pooling=pooling, parts=parts, class_mix=[1 / n_classes] * n_classes
    )
    recipe = replace(recipe, label_type="int")
    if n_classes > 2 and rng.random() < 0.3:
        recipe = recipe.with_prior(np.arange(n_classes))
    if rule == "threshold" and n_classes == 2:
        point = {"target": "recall", "level": 0.9, "threshold": rng.random(), **ORIGIN}
        point |= dict.fromkeys(["recall", "precision", "false_positive_rate"])
        recipe = replace(recipe, operating_point=point, positive_class=str(rng.integers(2)))
    elif rule:
        recipe = recipe.with_cost_matrix(rng.random((n_classes, n_classes)) * (1 - np.eye(n_classes)))
    sets = {"alpha": 0.1, "by_class": True, "thresholds": [0, *rng.random(n_classes - 1) / 2], **ORIGIN}
    abstention = {"max_error": 0.1, "threshold": rng.random() if rng.random() < 0.9 else None, **ORIGIN}
    return replace(recipe, sets=sets, abstention=abstention), scores


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The scores of .* look like")
@settings(max_examples=settings().max_examples * 2)
@given(
    seed=st.integers(0, 2**32),
    forms=st.lists(st.sampled_from(FORMS), min_size=1, max_size=4) | st.just(["probs"] * 3),
    n_rows=st.integers(1, 12),
    n_classes=st.sampled_from([2, 2, 3, 5]),
    pooling=st.sampled_from(POOLINGS),
    masks=st.booleans(),
    rule=st.sampled_from([None, "threshold", "costs"]),
    cascade=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_every_route_agrees_for_any_batch(
    served, seed, forms, n_rows, n_classes, pooling, masks, rule, cascade, dtype
):
    recipe, scores = random_case(seed, forms, n_rows, n_classes, pooling, masks, rule)
    if cascade:
        recipe = with_random_cascade(recipe, np.random.default_rng(seed))
    scores = {name: values.astype(dtype) for name, values in scores.items()}
    found, expected = served(recipe, scores, dtype), recipe.apply(scores)
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-5)
    assert found["probabilities"].dtype == dtype
    np.testing.assert_array_equal(found["prediction_set"], recipe.predict_set(scores))
    # Floors make exact ties, which rounding may break in either way.
    is_clear = np.diff(np.sort(expected)[:, -2:])[:, 0] > 1e-9
    np.testing.assert_array_equal(found["label"][is_clear], recipe.predict(scores)[is_clear], strict=True)
    np.testing.assert_array_equal(found["answered"], recipe.answers(scores))
    models = {name: values.__getitem__ for name, values in scores.items()}
    ran = recipe.run(models, np.arange(n_rows), outputs=["probabilities", "stage"])
    np.testing.assert_allclose(ran["probabilities"], expected, atol=1e-12)
    np.testing.assert_array_equal(found.get("stage", 0), ran["stage"])
    if set(forms) == {"probs"} and all(each.columns == "all" for each in recipe.readings.values()):
        classifier = recipe.to_sklearn(
            {name: Replay(each, np.arange(n_classes)) for name, each in scores.items()}
        )
        np.testing.assert_allclose(classifier.predict_proba(np.arange(n_rows)), expected, atol=1e-5)
        np.testing.assert_array_equal(
            classifier.predict(np.arange(n_rows))[is_clear], found["label"][is_clear]
        )


@pytest.mark.parametrize("name", ["1/recipe", "2/recipe", "3/recipe", "3/threshold", "3/costs"])
def test_the_golden_recipes_can_be_exported(served, name):
    path = GOLDEN / f"recipe-{name}.json"
    beside = path.with_stem("expected" if path.stem == "recipe" else f"{path.stem}-expected")
    recipe, expected = ed.Recipe.load(path), json.loads(beside.read_bytes())
    scores = expected.get("scores") or expected["logits"]
    found = served(recipe, scores)
    np.testing.assert_allclose(found["probabilities"], recipe.apply(scores), atol=1e-6)
    assert found["label"].tolist() == recipe.predict(scores).tolist()
    assert found["classes"] == recipe.classes


def test_a_fitted_stack_is_exported_with_the_type_of_its_labels(served):
    rng = np.random.default_rng(0)
    labels = rng.random(600) < 0.3
    scores = {name: rng.normal(gap * labels - 3, scale) for name, gap, scale in [("a", 2, 1), ("b", 9, 6)]}
    recipe = ed.select(ed.LogitStore.from_arrays(scores, labels, kind="logits", split="val"))
    found = served(recipe, scores, "float32")
    assert recipe.pooling == "stack"
    assert set(found) == {"probabilities", "label", "classes"}
    np.testing.assert_allclose(found["probabilities"], recipe.apply(scores), atol=1e-5)
    np.testing.assert_array_equal(found["label"], recipe.predict(scores), strict=True)


def test_a_service_can_run_a_cascade_stage_by_stage(served):
    rng = np.random.default_rng(1)
    scores = dict(zip("abcd", rng.normal(0, 3, (4, 50, 3)), strict=True))
    recipe = with_random_cascade(
        recipe_of(dict.fromkeys(scores, Reading("logits", "all")), 3), rng, [1, 3, 4]
    )
    *early, last = recipe.cascade["stages"]
    stages = [*(stage | {"margin": 0.5} for stage in early), last]
    recipe = replace(recipe, cascade=recipe.cascade | {"stages": stages})
    known, probabilities = {name: np.zeros((50, 3)) for name in scores}, np.zeros((50, 3))
    rows, sizes = np.arange(50), []
    for number, members in enumerate(served(recipe, known)["stages"]):
        for name in members:
            known[name][rows] = scores[name][rows]
        found = served(recipe, {name: values[rows] for name, values in known.items()})
        probabilities[rows] = found["probabilities"]
        sizes.append(len(rows))
        rows = rows[found["stage"] > number]
    assert sizes[0] > sizes[-1] > len(rows) == 0
    np.testing.assert_allclose(probabilities, recipe.apply(scores), atol=1e-6)


PAIR = recipe_of({"a": Reading("logits", "all"), "b": Reading("probs", "all")})


def test_another_kind_can_be_declared_and_a_batch_may_be_empty(served):
    scores = {"a": [[20, 80]], "b": [[0.5, 0.5]]}
    found = served(PAIR, scores, kind={"a": "probs"})["probabilities"]
    np.testing.assert_allclose(found, PAIR.apply(scores, kind={"a": "probs"}), atol=1e-6)
    assert served(PAIR, {"a": [], "b": []})["probabilities"].shape == (0, 2)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        *(("a", row) for row in ([np.nan, 0], [0, np.nan], [np.inf, 0], [-np.inf, -1e9])),
        *(("b", row) for row in ([np.nan, 1], [0, 0], [0.2, 0.2], [2, -1])),
    ],
)
def test_a_bad_row_stops_the_runtime_and_names_its_member(served, name, row):
    good = [[0.4, 0.6]] * 2
    with pytest.raises(Exception, match=f"Invalid scores of '{name}'"):
        served(PAIR, {"a": good, "b": good} | {name: [good[0], row]})


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (PAIR, {"dtype": "float16"}, "dtype="),
        (PAIR, {"kind": {"c": "probs"}}, "kind="),
        (recipe_of({"label": None}), {}, "cannot be called 'label'"),
        (replace(PAIR, pooling=ed.Pooling(lambda logs, _: logs.max(0), name="top")), {}, "'top'"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, recipe, options, message):
    needs("onnx")
    with pytest.raises(ValueError, match=message):
        recipe.to_onnx(tmp_path / "recipe.onnx", **options)
    assert not list(tmp_path.iterdir())
