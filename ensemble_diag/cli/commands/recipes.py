"""The command `select`."""

from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

import ensemble_diag as ed
from ensemble_diag.cli.display import number_text, print_table, say
from ensemble_diag.cli.export import check_destination
from ensemble_diag.cli.options import POOLED, Fit, Folds, Source, TargetPrior, class_mix, names, names_option
from ensemble_diag.cli.running import Machine


def select(
    source: Source,
    machine: Machine,
    metric: Annotated[str, Option(metavar="NAME", help="What the blend is chosen for.")] = "nll",
    fit: Fit = None,
    pooling: Annotated[
        list[str] | None, names_option(f"Those to try, of {POOLED} (default: logit and prob).")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Greedy steps (default: 25).")] = None,
    max_models: Annotated[int | None, Option(metavar="N", help="Use at most N different models.")] = None,
    target_prior: TargetPrior = None,
    folds: Folds = None,
    seed: Annotated[int, Option(help="Seeds the folds.")] = 0,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Save the recipe, as .json, for predict.")
    ] = None,
) -> None:
    """Choose a blend of models, with its temperature and tau."""
    if out:
        check_destination(out, source.inputs(), [".json"])
    chosen = machine.options(
        metric=metric,
        fit=fit,
        poolings=names(pooling),
        steps=steps,
        max_models=max_models,
        target_prior=class_mix(target_prior),
        folds=folds,
        seed=seed,
    )
    store = source.narrowed(fit)
    recipe = ed.select(store, **chosen)
    if out:
        recipe.save(out)
    _print_recipe(recipe, len(store.models))
    if target_prior or metric == "balanced_accuracy":
        say("Examples are weighted to the target class mix in every score.")
    say(f"Wrote {out}" if out else "--out recipe.json saves the recipe for predict.")


def _print_recipe(recipe: ed.Recipe, n_models: int) -> None:
    say(
        f"Recipe: {len(recipe.members):,} of {n_models:,} models, {recipe.pooling} pooling, "
        f"temperature {recipe.temperature:.3f}, tau {recipe.tau:.3f}",
        style="bold",
    )
    weights = pd.Series(recipe.weights, pd.Index(recipe.members, name="model"), name="weight")
    heaviest_first = weights.sort_values(ascending=False, kind="stable")
    print_table(heaviest_first.map("{:.3f}".format).to_frame(), more="--out saves them all.")
    say(f"Cross-fitted scores on split {recipe.fit}", style="bold")
    print_table(recipe.scores.map(number_text).rename_axis("predictor"))
    say("Each fold is scored by a blend made on the others. The recipe itself is fitted on the whole split.")
    if recipe.note:
        say(recipe.note)
