"""The commands that choose a blend: `select` and `frontier`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Argument, Option

import ensemble_diag as ed
from ensemble_diag._messages import counted
from ensemble_diag.analysis.table_text import INTERVAL
from ensemble_diag.cli.options import (
    POOLED,
    Breakdown,
    Costs,
    Fit,
    Folds,
    InputOptions,
    SoftPoolings,
    TargetPrior,
    class_mix,
    given,
    names,
    names_option,
)
from ensemble_diag.cli.output import (
    REST,
    check_destination,
    interval_cells,
    number_text,
    p_text,
    print_summary,
    print_table,
    say,
    summary_cells,
)
from ensemble_diag.cli.running import Analysis, AnalysisRun, Found, Machine
from ensemble_diag.recipes.thresholds import checked_share
from ensemble_diag.store import split_data
from ensemble_diag.store.selecting import FIT_PART, HELD_PART

Goal = Annotated[str, Option(metavar="NAME", help="What the blend is chosen for.")]
Steps = Annotated[int | None, Option(metavar="N", help="Greedy steps (default: 25).")]
Seed = Annotated[int, Option(help="Seeds the folds.")]


def select(
    source: InputOptions,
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


# The commands on thresholds: `conformal`, `abstain`, `hold-out` and `thresholds`.

Unseen = Annotated[
    str | None,
    Option(metavar="SPLIT", help="The split to fit on (default: what was held out, or else val or test)."),
]
ByClass = Annotated[bool, Option("--by-class", help="Cover each class, with a threshold of its own.")]
OnePerGroup = Annotated[bool, Option("--one-per-group", help="Fit on one example drawn from each group.")]
_ALPHA = Option(metavar="SHARE", help="How often a set may miss the true class.")
_MAX_ERROR = Option(metavar="SHARE", help="How often an answer may be wrong.")


def conformal(
    analysis: Analysis,
    breakdown: Breakdown,
    alpha: Annotated[float, _ALPHA] = 0.1,
    by_class: ByClass = False,
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit prediction sets, and give their coverage on every split."""
    with analysis.of(
        ed.conformal,
        alpha=alpha,
        by_class=by_class,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print(found, ["coverage", "set_size"])


def abstain(
    analysis: Analysis,
    breakdown: Breakdown,
    max_error: Annotated[float, _MAX_ERROR],
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    pooling: SoftPoolings = None,
) -> None:
    """Fit when to refuse, and give the error on every split."""
    with analysis.of(
        ed.abstain,
        max_error=max_error,
        fit=fit,
        one_per_group=one_per_group,
        poolings=names(pooling),
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        _print(found, ["error", "answered"])


def _print(found: Found, reached: list[str]) -> None:
    result: xr.Dataset = found.result
    say(f"Thresholds, fitted on split {result.attrs['fit']}", style="bold")
    print_table(summary_cells(found.summary(result[["threshold"]])), more=REST)
    remarks = {
        split: "in-sample" if seen else "held out" for split, seen in result["in_sample"].to_series().items()
    }
    print_summary(found.summary(result[reached]), remarks)


def hold_out(
    store: Annotated[Path, Argument(metavar="STORE", help="The store to copy.")],
    out: Annotated[Path, Option("--out", "-o", metavar="STORE", help="A new folder, or a file in .h5.")],
    split: Annotated[str, Option(metavar="NAME", help="The split to cut in two.")] = "val",
    share: Annotated[float, Option(metavar="X", help="The share of examples, or groups, to hold out.")] = 0.5,
    seed: Annotated[int, Option(help="Seeds the cut.")] = 0,
) -> None:
    """Copy a store, with examples held out for thresholds."""
    view = ed.open_store(store).hold_out(split, share=share, seed=seed)
    view.save(out)
    fit, held = (split_data(view, split + part) for part in (FIT_PART, HELD_PART))
    say(
        f"Wrote {out}. {fit.name} has {counted(fit.n_examples, 'example')} for select, and "
        f"{held.name} has {held.n_examples:,} for thresholds."
    )


def thresholds(
    source: InputOptions,
    recipe: Annotated[Path, Option(metavar="FILE", help="What select --out saved.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="FILE", help="The .json to write; it may be --recipe.")
    ],
    alpha: Annotated[float | None, _ALPHA] = None,
    by_class: ByClass = False,
    max_error: Annotated[float | None, _MAX_ERROR] = None,
    fit: Unseen = None,
    one_per_group: OnePerGroup = False,
    seed: Annotated[int, Option(help="Seeds --one-per-group.")] = 0,
) -> None:
    """Add prediction sets or abstention to a recipe."""
    if alpha is None and (by_class or max_error is None):
        raise ValueError(
            "--by-class is for sets, so it needs --alpha."
            if by_class
            else "Give --alpha for prediction sets, --max-error for abstention, or both."
        )
    for name, share in given(alpha=alpha, max_error=max_error).items():
        checked_share(name, share)
    check_destination(out, source.inputs(), [".json"])
    made, store = ed.Recipe.load(recipe), source.narrowed(fit)
    chosen = given(fit=fit, one_per_group=one_per_group, seed=seed)
    if alpha is not None:
        made = made.with_sets(store, alpha=alpha, by_class=by_class, **chosen)
    if max_error is not None:
        made = made.with_abstention(store, max_error=max_error, **chosen)
    made.save(out)
    for promise in made._promises():
        say(promise)
    say(f"Wrote {out}")
