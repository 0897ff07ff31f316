"""Recipes on the command line: choosing them, and analysing them as ensembles."""

import pandas as pd
import pytest

import ensemble_diag as ed


@pytest.fixture
def recipe(run, zoo):
    run("select zoo --out ship.json")
    return ed.Recipe.load("ship.json")


@pytest.mark.parametrize(
    "command", ["evaluate", "decompose", "calibrate", "curves", "compare", "leaderboard"]
)
def test_an_analysis_takes_a_recipe_and_says_that_it_is_in_sample(run, recipe, command):
    words = run(f"{command} zoo --recipe ship.json").words
    assert "ship" in words
    assert "A recipe was fitted on test" in words


def test_the_numbers_are_the_librarys(run, recipe):
    recipe.save("again.json")
    run("evaluate zoo --recipe ship.json --recipe again.json --out all.csv")
    table = pd.read_csv("all.csv")
    assert table["ensemble"].tolist() == ["ship", "again"]
    assert table["nll"].tolist() == pytest.approx([ed.evaluate("zoo", recipe)["nll"].item()] * 2)
    assert "without its temperature" in run("contributions zoo --recipe ship.json").words


def test_a_recipe_is_compared_with_a_family_either_way_round(run, recipe):
    run("compare zoo --recipe ship.json --baseline all --metric nll --out one.csv")
    run("compare zoo --baseline ship.json --metric nll --out other.csv")
    one, other = (pd.read_csv(f"{name}.csv", index_col="group")["difference"] for name in ("one", "other"))
    assert one["ship"] == pytest.approx(-other["all"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate zoo --recipe ship.json --size 2", "two ways to choose"),
        ("evaluate zoo --recipe ship.json --out ship.json", "over or into an input"),
        ("compare zoo --baseline ship.json --out ship.json", "over or into an input"),
        ("mcnemar zoo --recipe ship.json", "Use compare with --baseline"),
        ("scatter-fit zoo --recipe ship.json", "has one pooling"),
    ],
)
def test_refusals(run, recipe, line, message):
    assert message in " ".join(run(line, status=1).err.split())
