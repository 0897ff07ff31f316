"""The commands that rank: `leaderboard` and `contributions`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from typer import Option

import ensemble_diag as ed
from ensemble_diag.analysis.tables.marks import standings
from ensemble_diag.cli.display import interval_cells, p_text, print_by_split, say
from ensemble_diag.cli.options import POOLED, Resamples, names
from ensemble_diag.cli.running import Analysis, AnalysisRun
from ensemble_diag.ensembles.members import distinct

Metric = Annotated[str | None, Option(metavar="NAME", help="The one metric to judge by (default: nll).")]
Pooling = Annotated[
    str | None,
    Option(metavar="NAME", help=f"One of vote, {POOLED} (default: logit, or prob for scores with zeros)."),
]


def leaderboard(
    analysis: Analysis, metric: Metric = None, pooling: Pooling = None, n_boot: Resamples = None
) -> None:
    """Rank models, and mark those tied with the best.

    With --by, a row is the mean of the models that share those columns. With --size, subsets are ranked: each
    alone, or with --by the mean of each group and size. With --bins or --heterogeneous, each is a row.
    A --recipe is ranked among the models.
    """
    run, choice = analysis.run, analysis.choice
    store = run.source.open()
    chosen = choice.chosen(store) if choice.size or choice.heterogeneous is not None else None
    result = ed.leaderboard(
        store,
        _among_models(choice.recipes(), store) if choice.recipe else chosen.ensembles if chosen else None,
        by=None if chosen and chosen.tag else names(choice.by),
        **run.options(metric=metric, pooling=pooling, n_boot=n_boot, seed=choice.seed),
    )
    if chosen and chosen.tag:
        result = result.assign_coords({chosen.tag: ("group", np.array(chosen.kinds, dtype=object))})
    with run.delivering(result, chosen.note if chosen else ""):
        table = ed.summary(result)
        text = table.as_text()
        cells = {
            "rank": text["rank"],
            "score": text["score"],
            **interval_cells(text),
            "difference": text["difference"],
            "p": table["p_value"].map(p_text),
            "": np.array(["", "tied", "best"])[standings(table["rank"], table["tied"])],
        }
        shown = pd.DataFrame(cells).join(text.filter(["seed_noise"]))
        print_by_split(shown if chosen or choice.by else shown.rename_axis(index={"group": "model"}))
        say(f"{table.note} A tied row cannot be told from the best: its p is 0.05 or more.")
    run.warn_of_missing_labels(store)


def _among_models(recipes: dict[str, ed.Recipe], store: ed.LogitStore) -> dict[str, Any]:
    entries = [*([name] for name in store.models.index), *recipes.values()]
    return dict(zip(distinct([*store.models.index, *recipes]), entries, strict=True))


def contributions(
    run: AnalysisRun,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Use this recipe's members and weights.")
    ] = None,
    metric: Metric = None,
    pooling: Pooling = None,
    shapley: Annotated[
        bool, Option("--shapley/--no-shapley", help="Shapley values, which take thousands of ensembles.")
    ] = True,
    n_boot: Resamples = None,
    seed: Annotated[int, Option(help="Seeds the orders of joining, and any resamples.")] = 0,
) -> None:
    """Measure what each model adds to the ensemble of all.

    --only and --where choose its members.
    """
    run.spare([recipe] if recipe else [])
    store = run.source.open()
    options = run.options(metric=metric, pooling=pooling, shapley=shapley, n_boot=n_boot, seed=seed)
    result = ed.contributions(store, ed.Recipe.load(recipe) if recipe else None, **options)
    with run.delivering(result):
        table = ed.summary(result)
        splits = pd.factorize(table.index.get_level_values("split"))[0]
        text = table.iloc[np.lexsort([-table["leave_one_out"], splits])].as_text(digits=5)
        print_by_split(text[["leave_one_out"]].assign(**interval_cells(text)).join(text.filter(["shapley"])))
        say(table.note)
    run.warn_of_missing_labels(store)
