"""The commands that choose a blend and save it as a recipe."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import counted
from ensemble_diag.analysis.table_text import INTERVAL, Summary
from ensemble_diag.cli.inputs import Costs, InputOptions
from ensemble_diag.cli.options import (
    POOLED,
    Fit,
    Folds,
    TargetPrior,
    class_mix,
    names,
    names_option,
    numbers,
)
from ensemble_diag.cli.output import (
    check_destination,
    estimate_cells,
    print_table,
    say,
)
from ensemble_diag.cli.running import AnalysisRun, ResourceOptions

Method = Annotated[str | None, Option(metavar="NAME", help="The method: stack (the default) or greedy.")]
Goal = Annotated[str, Option(metavar="NAME", help="The metric that the blend optimises.")]
Steps = Annotated[int | None, Option(metavar="N", help="Number of steps of greedy selection (default: 25).")]
Seed = Annotated[int, Option(help="The seed for the division into folds.")]


def select(
    source: InputOptions,
    resources: ResourceOptions,
    costs: Costs,
    method: Method = None,
    metric: Goal = "nll",
    fit: Fit = None,
    pooling: Annotated[
        list[str] | None, names_option(f"Use greedy selection, and try these poolings: {POOLED}.")
    ] = None,
    steps: Steps = None,
    max_models: Annotated[int | None, Option(metavar="N", help="Use at most N different models.")] = None,
    budget: Annotated[
        float | None, Option(metavar="COST", help="The limit on the total cost of the blend's models.")
    ] = None,
    target_prior: TargetPrior = None,
    folds: Folds = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="FILE", help="Save the recipe as a .json file for predict."),
    ] = None,
) -> None:
    """Choose a blend of models, and save it as a recipe."""
    if out:
        check_destination(out, [*source.inputs(), *costs.inputs()], [".json"])
    options = resources.options(
        method=method,
        metric=metric,
        fit=fit,
        poolings=names(pooling),
        steps=steps,
        max_models=max_models,
        budget=budget,
        target_prior=class_mix(target_prior),
        folds=folds,
        seed=seed,
    )
    store = source.open_for_fitting(fit)
    recipe = ed.select(store, cost=costs.resolve(store, source), **options)
    if out:
        recipe.save(out)
    _print_recipe(recipe, len(store.models), metric)
    say(f"Wrote {out}" if out else "--out recipe.json saves the recipe for predict.")


def _print_recipe(recipe: ed.Recipe, n_models: int, metric: str) -> None:
    how = f"{recipe.pooling} pooling, temperature {recipe.temperature:.3f}"
    say(
        f"Recipe: {len(recipe.members):,} of {n_models:,} models, {'stacked' if recipe.parts else how}",
        style="bold",
    )
    weights = pd.Series(recipe.weights, pd.Index(recipe.members, name="model"), name="weight")
    heaviest_first = weights.sort_values(ascending=False, kind="stable")
    print_table(heaviest_first.map("{:.3f}".format).to_frame(), more="--out saves them all.")
    say(f"Cross-fitted scores on split {recipe.fit}", style="bold")
    columns = [*recipe.scores.columns.drop(["ci_low", "ci_high"]), INTERVAL]
    cells = estimate_cells(Summary(recipe.scores), columns).rename_axis("predictor")
    cells.loc["recipe", ["gap", INTERVAL]] = ""
    print_table(cells)
    say(
        "Each fold is scored by a blend fitted on the others. The recipe itself is fitted on the whole split."
    )
    say(
        f"A gap is the recipe's {metric} minus that row's, with its paired interval. "
        "Each rival is temperature-scaled."
    )
    say(recipe.note)


def frontier(
    run: AnalysisRun,
    costs: Costs,
    method: Method = None,
    metric: Goal = "nll",
    budget: Annotated[
        list[str] | None, names_option("The budgets to try (default: up to eight).", "COST")
    ] = None,
    max_change: Annotated[
        list[str] | None,
        names_option(
            "For each cascade, the share of predictions that may change (default: up to four).", "SHARE"
        ),
    ] = None,
    fit: Fit = None,
    steps: Steps = None,
    target_prior: TargetPrior = None,
    folds: Folds = None,
    seed: Seed = 0,
    save_recipe: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the cheapest recipe that ties with the best, as .json."),
    ] = None,
) -> None:
    """Find the best blend at each cost, and the cheapest that ties with the best."""
    run.protect(costs.inputs())
    if save_recipe:
        check_destination(save_recipe, [*run.source.inputs(), *costs.inputs()], [".json"], "--save-recipe")
        if run.out and run.out.resolve() == save_recipe.resolve():
            raise ValueError("--out and --save-recipe name one file. Give each its own.")
    options = run.resources.options(
        method=method,
        metric=metric,
        budgets=numbers(budget, "--budget", "numbers, as in 1,4,16"),
        max_changes=numbers(max_change, "--max-change", "shares, as in 0.01,0.03"),
        fit=fit,
        steps=steps,
        target_prior=class_mix(target_prior),
        folds=folds,
        seed=seed,
    )
    store = run.source.open_for_fitting(fit)
    result = ed.frontier(store, cost=costs.resolve(store, run.source), **options)
    cheapest = result.sel(budget=result.attrs["cheapest"])
    recipe = ed.Recipe.from_json(cheapest["recipe"].item())
    if save_recipe:
        recipe.save(save_recipe)
    with run.saving(result):
        _print_frontier(result)
        say(
            f"That recipe has {counted(len(recipe.members), 'model')} and costs {cheapest['cost'].item():g}. "
            + (f"Wrote it to {save_recipe}" if save_recipe else "--save-recipe recipe.json saves it.")
        )


def _print_frontier(result: xr.Dataset) -> None:
    table = ed.summary(result)
    cells = estimate_cells(table, ["n_models", "score", INTERVAL, "difference", "p"])
    cells.insert(0, "cost", table["cost"].map(lambda cost: f"{round(cost, 2) if cost > 1 else cost:g}"))
    marks = [table.index == result.attrs["best"], table.index == result.attrs["cheapest"], table["tied"]]
    cells[""] = np.select(marks, ["best", "cheapest tie", "tied"], "")
    labels = {label: f"{label:g}" for label in result["budget"].values}
    print_table(cells.rename(index=labels, columns={"n_models": "models"}))
    say(table.note)
