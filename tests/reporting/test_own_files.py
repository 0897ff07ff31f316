"""What the page says of files with a column of sites, a noisy task, and a model that leaks."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from tests.reporting.consistency import check_consistent
from tests.reporting.stores import noisy, store_of


@pytest.mark.parametrize(
    ("options", "is_named"),
    [({}, True), ({"example_columns": "site"}, False), ({"group_column": "site"}, False)],
)
def test_a_column_that_was_not_read_is_named_with_its_options(explain, tmp_path, options, is_named):
    logits, labels = noisy(2, examples=100)
    for name, own in zip("ab", logits, strict=True):
        pd.DataFrame(own).to_csv(tmp_path / f"model-{name}.csv", index_label="id")
    table = pd.DataFrame({"label": labels, "site": list("nsew") * 25, "year": 2024})
    table.assign(text=[f"row {row}" for row in range(100)]).to_csv(tmp_path / "labels.csv", index_label="id")
    store = ed.LogitStore.from_files(tmp_path / "model-*", labels=tmp_path / "labels.csv", **options)
    store.save(tmp_path / "zoo")
    text = explain(tmp_path / "zoo", "gain").text
    assert ("--example-columns site" in text) == ("--group-column site" in text) == is_named
    assert "“year”" not in text
    assert "“text”" not in text


def test_a_tie_on_few_groups_comes_with_the_scores_and_the_number_of_groups(explain):
    store = store_of(test=noisy(3, np.array([1, 1.5, 9])[:, None, None], examples=200, strength=1))
    store.annotate("test", groups=np.arange(200) % 2)
    page = explain(store, "models")
    score, standing = page.table("models-evidence")["model1"][1].split(" ", 1)
    assert standing == "not clearly worse"
    assert f"“model1”, has NLL {score}" in page.says("models")
    assert "only 2 groups" in page.says("models")


@pytest.mark.parametrize(("strength", "is_noisy"), [(0.7, True), (2.5, False)])
def test_labels_are_not_called_suspect_on_a_noisy_task(read, strength, is_noisy):
    logits, labels = noisy(2, examples=400, strength=strength)
    labels[:8] = (labels[:8] + 1) % 4
    store = store_of(test=(logits, labels))
    page = read(store, "recipe", "mistakes")
    count = ed.inspect(store, page.recipe())["suspect_label"].sum().item()
    assert count > 0
    assert (f"{count} labels are" in page.text) == ("suspect" in page.text) == (not is_noisy)


def test_the_notes_leave_out_a_leaked_model_too(read):
    logits, labels = noisy(4, 2, examples=300, strength=1.2)
    probs = dict(zip(["a", "b", "c", "leaked"], softmax(logits.astype(float), axis=2), strict=True))
    probs["leaked"] = 0.9 * np.eye(4)[labels] + 0.1 * np.eye(4)[(labels + 1) % 4]
    probs["c"][0] = np.eye(4)[labels[0]]
    with pytest.warns(UserWarning, match="Zero probabilities"):
        store = ed.LogitStore.from_arrays(probs, labels)
    with pytest.warns(UserWarning, match="may have a leak"):
        page = read(store, "recipe")
    assert "'c'" in page.says("notes")
    assert "leaked" not in page.says("notes")


def test_a_recipe_that_ends_as_the_best_model_shows_the_gap_in_its_file(read):
    noise = np.array([0.5, 1.5, 3])[:, None, None]
    page = read(store_of(test=noisy(3, noise, examples=200, strength=1, seed=21)), "recipe", "models")
    gap = page.recipe().scores.loc["best single model", "gap"]
    assert page.table("recipe")["best single model"][-1].startswith(f"this model {gap:.4f} worse")
    check_consistent(page)
