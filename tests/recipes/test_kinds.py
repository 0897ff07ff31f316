"""Members of different kinds: what the recipe remembers rules, and `kind=` can name one of them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import ensemble_diag as ed
from ensemble_diag.recipes import labelled
from ensemble_diag.scores.conversion import Reading
from tests.recipes.test_serving import by_hand, recipe_of
from tests.zoos import correlated

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")
FRACTIONS = np.linspace(0.01, 0.99, 40)


def two_logs(second):
    return np.log(np.column_stack([1 - second, second]))


def routes(recipe, scores, folder, **options):
    for name, values in scores.items():
        np.save(folder / f"{name}.npy", values)
    return [
        lambda: recipe.apply(scores, **options),
        lambda: recipe.predict_proba(scores, **options),
        lambda: labelled.of_files(recipe, [folder / "*.npy"], "test", options),
    ]


def test_one_member_of_a_mixed_recipe_changes_its_kind(tmp_path):
    recipe = recipe_of({"a": Reading("percent", "second"), "b": Reading("logits", "second")})
    scores = {"a": FRACTIONS, "b": FRACTIONS - np.eye(40)[0]}
    expected = by_hand(recipe, np.stack([two_logs(FRACTIONS), two_logs(expit(scores["b"]))]))
    for call in routes(recipe, scores, tmp_path):
        with pytest.warns(UserWarning, match=r"for this model alone, kind={'a': 'probs'}"):
            call()
    for call in routes(recipe, scores, tmp_path, kind={"a": "probs"}):
        np.testing.assert_allclose(call(), expected, atol=1e-6)
    for call in routes(recipe, scores, tmp_path, kind="logits"):
        with pytest.warns(UserWarning, match=r"overrules .* for 'a' .*kind={'a': 'logits'}"):
            call()
    for call in routes(recipe, scores, tmp_path, kind={"A": "probs"}):
        with pytest.raises(ValueError, match=r"kind= names 'A'.*Did you mean 'a'"):
            call()


@pytest.mark.parametrize(("kind", "meant"), [("percent", FRACTIONS / 100), ("logits", expit(FRACTIONS))])
def test_a_lone_column_of_fractions_keeps_its_kind_in_any_batch(tmp_path, kind, meant):
    recipe = recipe_of({"a": Reading(kind, "second")})
    expected = by_hand(recipe, two_logs(meant)[None])
    for call in routes(recipe, {"a": FRACTIONS}, tmp_path):
        with pytest.warns(UserWarning, match="look like probabilities"):
            np.testing.assert_allclose(call(), expected, atol=1e-6)
    for call in routes(recipe, {"a": FRACTIONS}, tmp_path, kind={"a": kind}):
        np.testing.assert_allclose(call(), expected, atol=1e-6)
    for call in routes(recipe, {"a": FRACTIONS[:3]}, tmp_path):
        np.testing.assert_allclose(call(), expected[:3], atol=1e-6)


@pytest.mark.parametrize("total", [100, 255])
def test_a_recipe_remembers_what_the_rows_summed_to(tmp_path, total):
    [logits], labels = correlated(1, 200, 3)
    probs = softmax(logits.astype(float), axis=1)
    ed.select(ed.LogitStore.from_arrays({"a": total * probs}, labels), method="greedy").save(
        tmp_path / "r.json"
    )
    recipe = ed.Recipe.load(tmp_path / "r.json")
    assert recipe.readings["a"].row_total == total
    for scale in (total, 1):
        np.testing.assert_allclose(recipe.apply([scale * probs]), by_hand(recipe, np.log([probs])), atol=1e-6)
    for call in routes(recipe, {"a": np.array([[2.5, 0.3, 1.1]])}, tmp_path):
        with pytest.raises(ValueError, match=f"'a'.*do not sum to {total} in 1 of 1 rows"):
            call()
    np.testing.assert_allclose(recipe.apply([[2, 1, 1]], kind="probs"), recipe.apply([[0.5, 0.25, 0.25]]))


@pytest.mark.parametrize(
    ("text", "reading", "row"),
    [
        *((f"{head}007,0.0", Reading("probs", "second"), [0.0]) for head in ("", "id,p\n", "id,pred\n")),
        ("id,target\n007,1.0", Reading("probs", "second"), [1.0]),
        ("id,margin_of_svm\n007,2", Reading("logits", "second"), [2.0]),
        ("id,p0,p1,p2\n007,0.0,0.3,0.7", Reading("probs", "all"), [0, 0.3, 0.7]),
        ("007,0.0,0.3,0.7", Reading("probs", "all"), [0, 0.3, 0.7]),
        ("id,p0,p1,p2,label\n007,0.0,-1.5,2.0,2", Reading("logits", "all"), [0, -1.5, 2]),
    ],
)
def test_one_row_may_hold_whole_scores(tmp_path, text, reading, row):
    recipe, file = recipe_of({"a": reading}, max(len(row), 2)), tmp_path / "a.csv"
    file.write_text(text)
    found = labelled.of_files(recipe, [file], "test", {})
    assert found["example"].values.tolist() == ["007"]
    np.testing.assert_allclose(found, recipe.apply([[row]]))
    if text.startswith("id"):
        np.testing.assert_allclose(recipe.apply([pd.read_csv(file)]), found)
