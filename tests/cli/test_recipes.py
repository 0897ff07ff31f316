"""Recipes on the command line: choosing them, and analysing them as ensembles."""

from pathlib import Path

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
        ("evaluate zoo --recipe ship.json --size 2", "--recipe and --size"),
        ("evaluate zoo --recipe ship.json --out ship.json", "over or into an input"),
        ("compare zoo --baseline ship.json --out ship.json", "over or into an input"),
        ("mcnemar zoo --recipe ship.json", "Use compare with --baseline"),
        ("scatter-fit zoo --recipe ship.json", "has one pooling"),
    ],
)
def test_refusals(run, recipe, line, message):
    assert message in " ".join(run(line, status=1).err.split())


COSTS = {f"{loss}-seed{seed}": cost for loss, cost in (("balanced", 1), ("erm", 30)) for seed in range(3)}
PAIRS = ",".join(f"{name}={cost}" for name, cost in COSTS.items())


def test_select_prints_the_default_recipe_and_its_rivals(run, zoo):
    words = run("select zoo --out ship.json").words
    recipe = ed.Recipe.load("ship.json")
    assert recipe.to_json() == ed.select("zoo", method="stack").to_json()
    assert recipe.note in words
    rival = recipe.scores.drop("recipe").iloc[0]
    assert f"{rival['ci_low']:.4f} to {rival['ci_high']:.4f}" in words


@pytest.mark.parametrize("table", [None, "{}", "model,ms\n{}", ",0\n{}"])
def test_costs_come_from_pairs_or_a_table(run, zoo, table):
    if table:
        Path("costs.csv").write_text(table.format(PAIRS.replace(",", "\n").replace("=", ",")))
    run(f"select zoo --cost {'costs.csv' if table else PAIRS} --budget 2 --out ship.json")
    assert ed.Recipe.load("ship.json").members == ed.select("zoo", cost=COSTS, budget=2).members


def test_frontier_saves_the_cheapest_tie(run, zoo):
    options = f"--method greedy --cost {PAIRS} --budget 1,3,93 --max-change 0.1"
    words = run(f"frontier zoo {options} --save-recipe ship.json --out all.csv").words
    result = ed.frontier("zoo", method="greedy", cost=COSTS, budgets=[1, 3, 93], max_changes=[0.1])
    assert Path("ship.json").read_text() == result["recipe"].sel(budget=result.attrs["cheapest"]).item()
    assert pd.read_csv("all.csv")["score"].dropna().tolist() == pytest.approx(result["score"].values)
    assert f"{result['cascade_score'].sel(max_change=0.1).item():.4f}" in words
    assert all(f"{score:.4f}" in words for score in result["score"].values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--cost erm-seed0=3ms", "the cost '3ms'"),
        ("--cost erm-seed0=1,erm-seed0=2", "several costs for 'erm-seed0'"),
        ("--cost erm-seed0=1,seed", "not a pair"),
        ("--cost wide.csv", "two columns"),
        ("--cost absent.csv", "absent.csv"),
        ("--cost wide.csv --out wide.csv", "over or into an input"),
        ("--budget few", "takes numbers"),
        ("--out a.json --save-recipe a.json", "name one file"),
        ("--save-recipe a.txt", "--save-recipe 'a.txt' must end in .json"),
    ],
)
def test_bad_costs_and_destinations_are_refused(run, zoo, options, message):
    Path("wide.csv").write_text("erm-seed0,1,2\n")
    assert message in " ".join(run(f"frontier zoo {options}", status=1).err.split())
