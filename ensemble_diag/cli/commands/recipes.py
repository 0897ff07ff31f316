"""The commands that choose a blend: `select` and `frontier`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import counted
from ensemble_diag.analysis.tables.text import INTERVAL
from ensemble_diag.cli.costs import Costs
from ensemble_diag.cli.display import interval_cells, number_text, p_text, print_table, say
from ensemble_diag.cli.export import check_destination
from ensemble_diag.cli.options import POOLED, Fit, Folds, Source, TargetPrior, class_mix, names, names_option
from ensemble_diag.cli.running import AnalysisRun, Machine

Goal = Annotated[str, Option(metavar="NAME", help="What the blend is chosen for.")]
Steps = Annotated[int | None, Option(metavar="N", help="Greedy steps (default: 25).")]
Seed = Annotated[int, Option(help="Seeds the folds.")]


def select(
    source: Source,
    machine: Machine,
    costs: Costs,
    method: Annotated[str | None, Option(metavar="NAME", help="stack (the default) or greedy.")] = None,
    metric: Goal = "nll",
    fit: Fit = None,
    pooling: Annotated[
        list[str] | None, names_option(f"Use greedy selection, and try these poolings, of {POOLED}.")
    ] = None,
    steps: Steps = None,
    max_models: Annotated[int | None, Option(metavar="N", help="Use at most N different models.")] = None,
    budget: Annotated[
        float | None, Option(metavar="COST", help="The most that the blend's models may cost together.")
    ] = None,
    target_prior: TargetPrior = None,
    folds: Folds = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Save the recipe, as .json, for predict.")
    ] = None,
) -> None:
    """Choose a blend of models, and save it as a recipe."""
    if out:
        check_destination(out, [*source.inputs(), *costs.inputs()], [".json"])
    chosen = machine.options(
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
    store = source.narrowed(fit)
    recipe = ed.select(store, cost=costs.of(store, source), **chosen)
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
    cells = recipe.scores.map(number_text).rename_axis("predictor")
    cells = cells.drop(columns=["ci_low", "ci_high"]).assign(**interval_cells(cells))
    cells.loc["recipe", ["gap", INTERVAL]] = ""
    print_table(cells)
    say("Each fold is scored by a blend made on the others. The recipe itself is fitted on the whole split.")
    say(
        f"A gap is the recipe's {metric} minus that row's, with its paired interval. "
        "Each rival has a temperature."
    )
    say(recipe.note)


def frontier(
    run: AnalysisRun,
    costs: Costs,
    method: Annotated[str | None, Option(metavar="NAME", help="stack (the default) or greedy.")] = None,
    metric: Goal = "nll",
    budget: Annotated[
        list[str] | None, names_option("The budgets to try (default: up to eight).", "COST")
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
    """Find the best blend at each cost, and the cheapest that ties."""
    run.spare(costs.inputs())
    if save_recipe:
        check_destination(save_recipe, [*run.source.inputs(), *costs.inputs()], [".json"], "--save-recipe")
        if run.out and run.out.resolve() == save_recipe.resolve():
            raise ValueError("--out and --save-recipe name one file. Give each its own.")
    chosen = run.machine.options(
        method=method,
        metric=metric,
        budgets=_budgets(names(budget)),
        fit=fit,
        steps=steps,
        target_prior=class_mix(target_prior),
        folds=folds,
        seed=seed,
    )
    store = run.source.narrowed(fit)
    result = ed.frontier(store, cost=costs.of(store, run.source), **chosen)
    cheapest = result.sel(budget=result.attrs["cheapest"])
    recipe = ed.Recipe.from_json(cheapest["recipe"].item())
    if save_recipe:
        recipe.save(save_recipe)
    with run.delivering(result):
        _print_frontier(result)
        say(
            f"That recipe has {counted(len(recipe.members), 'model')} and costs {cheapest['cost'].item():g}. "
            + (f"Wrote it to {save_recipe}" if save_recipe else "--save-recipe recipe.json saves it.")
        )


def _budgets(texts: list[str] | None) -> list[float] | None:
    try:
        return None if texts is None else list(map(float, texts))
    except ValueError:
        raise ValueError("--budget takes numbers, as in 1,4,16.") from None


def _print_frontier(result: xr.Dataset) -> None:
    table = ed.summary(result)
    text, budgets = table.as_text(), table.index
    marks = [budgets == result.attrs["best"], budgets == result.attrs["cheapest"], table["tied"].to_numpy()]
    cells = {
        "cost": table["cost"].map("{:g}".format),
        "models": text["n_models"],
        "score": text["score"],
        **interval_cells(text),
        "difference": text["difference"],
        "p": table["p_value"].map(p_text),
        "": np.select(marks, ["best", "cheapest tie", "tied"], "").tolist(),
    }
    print_table(pd.DataFrame(cells).rename(index="{:g}".format))
    say(table.note)
