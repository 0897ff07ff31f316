"""Checks that a page whose goal is NLL agrees with itself, with the recipe's file and with `compare`."""

import re

import pytest

import ensemble_diag as ed

BEST, AVERAGE = "best single model", "plain average"
ROWS = {"recipe": "the recipe", BEST: BEST, AVERAGE: AVERAGE, "greedy": "greedy selection"}


def numbers(text):
    return [float(each) for each in re.findall(r"\d+\.\d+", text)]


def verdict(cell):
    """Return what a cell of the first table says of the recipe, such as "better" or "unclear"."""
    return re.match(r"(?:[\d.]+ )?(better|worse|about equal|unclear|this|)", cell)[1]


def check_consistent(page):
    """Check the headline, the sentences and the tables against one another and against the download."""
    recipe, table, headline = page.recipe(), page.table("recipe"), page.headline("recipe")
    assert list(table) == [ROWS[name] for name in recipe.scores.index]
    for name, scores in recipe.scores.iterrows():
        nll, accuracy = numbers(table[ROWS[name]][1])
        assert nll == pytest.approx(scores["nll"], abs=5.1e-4)
        assert accuracy == pytest.approx(100 * scores["accuracy"], abs=0.051)
    assert table[BEST][0] == f"{BEST} {recipe.rivals[0]['members'][0]}"

    # The last column of scores is the one that the verdicts are about.
    own = numbers(table["the recipe"][-2])[0]
    said = page.says("recipe").split("The scores from")[0]
    assert f"{own:.3f}" in said
    verdicts = {name: verdict(row[-1]) for name, row in table.items()}
    for name in (BEST, AVERAGE):
        gain = numbers(table[name][-2])[0] - own
        assert {"better": gain >= 0, "worse": gain <= 0}.get(verdicts[name], True)
        side = "better" if gain > 0 else "worse" if gain < 0 else "(better|worse)"
        words = {
            "better": "(?<!clearly )better than",
            "worse": "(?<!clearly )worse than",
            "about equal": "about equal to",
            "unclear": f"not clearly {side} than",
        }
        assert verdicts[name] == "this" or re.search(f"{words[verdicts[name]]} the {name}", said)
        if verdicts[name] == "this" and abs(gap := recipe.scores.loc[name, "gap"]) >= 5e-5:
            assert numbers(table[name][-1]) == pytest.approx([abs(gap)], abs=5.1e-4)
            assert "their cross-validated scores differ" in page.says("recipe")

    assert headline.startswith("Do not ship") == ("worse" in verdicts.values())
    if headline.startswith("Use"):
        assert own <= numbers(table[BEST][-2])[0]
        if "although" not in headline:
            assert verdicts[BEST] == "better"
            assert own <= numbers(table[AVERAGE][-2])[0]
    if not headline.startswith("Do not ship"):
        names_each = all(f"“{name}”" in headline for name in recipe.members)
        assert names_each or re.search(f"of (all )?{len(recipe.members)} ", headline)
        assert ("a stack" in headline) == (bool(recipe.parts) and len(recipe.members) > 1)
    _check_models(page, recipe)


def _check_models(page, recipe):
    """Check that no member is called unused or droppable, and that the weakest model is named."""
    table, said = page.table("models-evidence"), page.says("models")
    assert {name for name, row in table.items() if row[2] != "unused"} == set(recipe.members)
    scores = {name: numbers(row[1])[0] for name, row in table.items()}
    leader, weakest = re.findall("“(.*?)”", page.headline("models"))
    assert (scores[leader], scores[weakest]) == (min(scores.values()), max(scores.values()))
    assert ("Keep it" in said, "You can drop it" in said) == (
        weakest in recipe.members,
        weakest not in recipe.members,
    )
    for sentence in re.findall(r"“[^.]*so you can drop", said):
        assert set(re.findall("“([^”]*)” is a ", sentence)).isdisjoint(recipe.members)
    close = [name for name, row in table.items() if "not clearly worse" in row[1]]
    assert all(scores[name] < 1.5 * scores[leader] + 0.012 for name in close)
    assert not close or f" {len(close)} other model" in said


def check_against_compare(page, store):
    """Check the gains on `test` against `compare`, and that every loss on another split has a warning."""
    others = [name for name in store.splits if name != "val"]
    result = ed.compare(store, page.recipe(), splits=others, metrics=["nll", "accuracy"]).isel(group=0)
    table = page.table("recipe")
    for name in (BEST, AVERAGE):
        cell, found = table[name][-1], result.sel(split="test", metric="nll", baseline=name)
        gain = numbers(table[name][-2])[0] - numbers(table["the recipe"][-2])[0]
        assert gain == pytest.approx(-found["difference"].item(), abs=1.1e-3)
        if verdict(cell) != "this":
            ends = sorted(abs(found[end].item()) for end in ("ci_low", "ci_high"))
            assert sorted(numbers(cell)[-2:]) == pytest.approx(ends, abs=5.1e-4)
        if verdict(cell) in ("better", "worse", "unclear"):
            assert verdict(cell) == found["verdict"].item().replace("inconclusive", "unclear")
    for split in others:
        found = result.sel(split=split, metric="accuracy")
        if ((found["verdict"] == "worse") & (found["ci_low"] < -0.005)).any():
            assert f"“{split}”" in " ".join(page.warnings())
