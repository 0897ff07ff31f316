"""Thresholds in a recipe, and holding examples out for them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ensemble_diag as ed
from tests import twin_thresholds

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 900, p=[0.6, 0.3, 0.1])
CHANCES = 0.5 * np.eye(3)[LABELS] + RNG.dirichlet([0.4] * 3, 900) / 2
FORESTS = {name: RNG.multinomial(5, CHANCES) / 5 for name in "ab"}  # few values, so many ties


@pytest.fixture(scope="module")
def whole():
    return ed.LogitStore.from_arrays(FORESTS, LABELS, split="val", classes=["x", "z", "y"])


@pytest.fixture(scope="module")
def view(whole):
    return whole.hold_out("val")


@pytest.fixture(scope="module")
def plain(view):
    return ed.select(view, fit="val-fit", poolings="prob", steps=2)


@pytest.fixture(scope="module")
def recipe(plain, view):
    return plain.with_sets(view, alpha=0.2, by_class=True).with_abstention(view, max_error=0.1)


def test_rows_at_the_threshold_pass_by_every_route(recipe, view):
    rows = view.examples("val-held").index.to_numpy()
    scores, labels = {name: each[rows] for name, each in FORESTS.items()}, LABELS[rows]
    q, served = recipe.apply(scores), ed.Recipe.from_json(recipe.to_json())
    exact = twin_thresholds.set_thresholds(q, labels, 0.2, True)
    assert np.isclose(q, exact).sum() > 10
    sets, answers = served.predict_set(scores), served.answers(scores)
    np.testing.assert_array_equal(sets, q >= exact * (1 - 1e-6))
    assert 0 < answers.mean() < 1
    for row in range(20):
        alone = {name: each[row] for name, each in scores.items()}
        assert (served.predict_set(alone) == sets[row]).all()
        assert served.answers(alone) == answers[row]

    options = {"splits": "val-held", "per": "example"}
    found = ed.conformal(view, recipe, alpha=0.2, by_class=True, **options)
    np.testing.assert_array_equal(found["set_size"].squeeze(), sets.sum(1))
    np.testing.assert_array_equal(
        ed.abstain(view, recipe, max_error=0.1, **options)["answered"][0, 0, 0], answers
    )
    assert found["guaranteed"].all()


def test_a_store_may_order_its_classes_otherwise(recipe, plain):
    turned = {name: each[:, ::-1] for name, each in FORESTS.items()}
    other = ed.LogitStore.from_arrays(turned, 2 - LABELS, split="val", classes=["y", "z", "x"]).hold_out(
        "val"
    )
    found = plain.with_sets(other, alpha=0.2, by_class=True)
    assert found.sets["thresholds"] == pytest.approx(recipe.sets["thresholds"])


def test_a_recipe_that_saw_the_examples_promises_nothing(whole, view, plain):
    of_all = ed.select(whole, steps=2)
    for chosen, store, fit in ((of_all, whole, None), (of_all, view, None), (plain, whole, "val")):
        with pytest.warns(UserWarning, match="no guarantee.*hold_out"):
            found = chosen.with_sets(store, fit=fit)
        assert "no guarantee" in repr(ed.Recipe.from_json(found.to_json()))
    with pytest.warns(UserWarning, match="no guarantee for 'seen'"):
        mixed = ed.conformal(view, {"seen": of_all, "unseen": plain, "both": ["a", "b"]})
    assert mixed["guaranteed"].values.tolist() == [False, True, True]


def test_a_recipe_may_answer_nothing(plain, view):
    with pytest.warns(UserWarning, match="will answer nothing"):
        silent = plain.with_abstention(view, max_error=0.001)
    assert not ed.Recipe.from_json(silent.to_json()).answers(FORESTS).any()
    assert "every example is refused" in repr(silent)
    assert "confidence" not in repr(silent)
    with pytest.raises(ValueError, match="with_sets"):
        silent.predict_set(FORESTS)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("sets", "thresholds", [0.1]),
        ("sets", "alpha", 1),
        ("abstention", "threshold", 2),
        ("sets", "void", 0),
    ],
)
def test_the_file_is_checked(recipe, name, field, value):
    content = json.loads(recipe.to_json())
    content[name][field] = value
    with pytest.raises(ValueError, match=f"{name}.{field} must be"):
        ed.Recipe.from_json(json.dumps(content))


def test_serving_needs_numpy_alone(recipe, tmp_path):
    recipe.save(tmp_path / "recipe.json")
    code = (
        "import sys, ensemble_diag as ed; r = ed.Recipe.load(sys.argv[1]);"
        "x = dict.fromkeys('ab', [1., 0, 0]);"
        "r.predict_set(x), r.answers(x), repr(r); assert not {'scipy', 'pandas', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "recipe.json"], check=True)


def test_holding_out_keeps_groups_whole_and_can_be_saved(tmp_path):
    store = ed.LogitStore.from_arrays(FORESTS, LABELS, split="val")
    store.annotate("val", groups=np.arange(900) % 100)
    store.hold_out("val", share=0.3).save(tmp_path / "cut")
    fit, held = map(ed.open_store(tmp_path / "cut").examples, ["val-fit", "val-held"])
    assert (len(fit), len(held)) == (630, 270)
    assert set(fit["groups"]).isdisjoint(held["groups"])
    for share, words in ((1, "below 1"), (0.001, "100 groups")):
        with pytest.raises(ValueError, match=words):
            store.hold_out("val", share=share)
