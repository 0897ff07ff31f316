"""The commands that test differences and rank models: compare, mcnemar, leaderboard and contributions."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag.analysis.ensemble_kinds import TaggedEnsembles, compare_by_kind
from ensemble_diag.analysis.summaries import SIGNIFICANT
from ensemble_diag.analysis.table_text import INTERVAL, MACRO_F1, standings
from ensemble_diag.cli.options import POOLED, Metrics, Resamples, names, names_option
from ensemble_diag.cli.output import estimate_cells, print_by_split, print_summary, say, say_design
from ensemble_diag.cli.running import Analysis, AnalysisRun
from ensemble_diag.ensembles.collection import distinct


def compare(
    analysis: Analysis,
    metric: Metrics = None,
    baseline: Annotated[
        list[str] | None,
        names_option("Compare with an ensemble, a model, several models pooled, a recipe's file, or single."),
    ] = None,
    pooling: Annotated[
        list[str] | None,
        names_option(
            f"The two poolings to compare (default: logit,prob), or one with --baseline (default: logit, or "
            f"prob for scores with zeros). Choose from vote, {POOLED}."
        ),
    ] = None,
    correction: Annotated[
        str | None,
        Option(metavar="NAME", help="Use holm to adjust the p-values for all comparisons on a split."),
    ] = None,
    n_boot: Resamples = None,
) -> None:
    """Compare two poolings, or compare ensembles with a baseline.

    With --size, the subsets of one size and group are tested together, and the interval also covers
    retraining. A --recipe is compared with the best single model and the plain average, unless there is a
    --baseline.
    """
    run, choice, members = analysis.run, analysis.choice, names(baseline)
    store, chosen = analysis.open()
    options = run.options(
        metrics=names(metric),
        baseline=_baseline(analysis, store, chosen, members),
        **_pooling_options(names(pooling), has_baseline=baseline is not None or bool(choice.recipe)),
        correction=correction,
        n_boot=n_boot,
        seed=choice.seed,
    )
    if chosen.tag:
        result = compare_by_kind(store, chosen, **options)
    else:
        by = (names(choice.by) or []) if choice.size else None
        result = ed.compare(store, chosen.ensembles, by=by, **options)
    if members and len(members) == 1 and not isinstance(options["baseline"], str):
        # A recipe's file and a family have names that only the command knows.
        known, named = result.attrs["baseline"], f"{members[0]}, {result.attrs['baseline']}"
        result.attrs |= {"baseline": named, "comparison": result.attrs["comparison"].replace(known, named)}
    with run.saving(result, chosen.note):
        if "baseline" in result.dims:
            for rival in result["baseline"].values:
                say(f"Against the {rival}:")
                _print_verdicts(result.sel(baseline=rival, drop=True))
        else:
            _print_verdicts(result)
        say(f"A difference is {result.attrs['comparison']}.")
        if "f1" in result["metric"]:
            say(MACRO_F1)
        say_design(result)
        _say_what_is_covered(result["seed_noise"].any(set(result.dims) - {"group"}), chosen)
        if result["seed_noise"].any() and not choice.by:
            say(
                "If a group's models differ in more than their seed, those differences also widen its "
                "interval."
            )
    run.warn_of_missing_labels(store)


def _baseline(
    analysis: Analysis, store: ed.LogitStore, chosen: TaggedEnsembles, members: list[str] | None
) -> Any:
    """Convert --baseline to the value that `baseline=` takes, loading a recipe's file if it names one."""
    if not members or len(members) > 1:
        return members
    [name] = members
    if name == "single" or name in store.models.index or name in chosen.ensembles:
        return name
    if name.lower().endswith(".json"):
        analysis.run.protect([Path(name)])
        return ed.Recipe.load(name)
    if analysis.choice.recipe and name in (families := ed.ensembles.families(store)):
        return families[name]
    return name


def _pooling_options(poolings: list[str] | None, *, has_baseline: bool) -> dict[str, Any]:
    """Pass --pooling on as `pooling=` if there is a baseline, and otherwise as `poolings=`."""
    if poolings is None:
        return {}
    if len(poolings) != (1 if has_baseline else 2):
        raise ValueError(
            f"--pooling takes two names to compare, as in median,prob, or one with --baseline, but has "
            f"{len(poolings)}. Leave it out to compare "
            + ("under the default pooling." if has_baseline else "logit with prob.")
        )
    return {"pooling": poolings[0]} if has_baseline else {"poolings": poolings}


def _print_verdicts(result: xr.Dataset) -> None:
    print_by_split(estimate_cells(ed.summary(result), ["difference", INTERVAL, "p", "verdict", "floor"]))


def _say_what_is_covered(retraining: xr.DataArray, chosen: TaggedEnsembles) -> None:
    """Say which sources of variation the intervals cover. `retraining` has a flag for each group."""
    if retraining.all():
        say("The intervals cover the choice of examples and retraining the models.")
    elif retraining.any():
        others = ", ".join(retraining["group"].values[~retraining.values])
        say(f"The intervals cover the choice of examples and retraining, but not retraining for {others}.")
    elif isinstance(chosen.ensembles, dict):
        say(
            "The intervals cover the choice of examples for these particular recipes, not retraining or "
            "refitting."
        )
    else:
        say(
            "The intervals cover the choice of examples for these particular models, not retraining. To "
            "cover that too, give a --size smaller than the families, with --by"
            + (", in place of --bins or --heterogeneous." if chosen.tag else ".")
        )


def mcnemar(analysis: Analysis) -> None:
    """Test logit against prob accuracy with McNemar's exact test."""
    with analysis.call(ed.mcnemar) as found:
        table = found.summary()
        if SIGNIFICANT in table:
            print_summary(table)
            say(f"{SIGNIFICANT} is the share of the ensembles with p below 0.05.")
        else:
            cells = estimate_cells(table, ["logit_only", "prob_only", "p", "floor"], digits=0)
            print_by_split(cells.rename(columns={"p": "p_value"}))
            say_design(found.result)
        say(
            "The counts are of examples that only that pooling gets right. The test is exact and two-sided, "
            "and covers the choice of examples, not retraining."
        )


Metric = Annotated[str | None, Option(metavar="NAME", help="The metric to rank by (default: nll).")]
Pooling = Annotated[
    str | None,
    Option(
        metavar="NAME", help=f"The pooling: vote, {POOLED} (default: logit, or prob for scores with zeros)."
    ),
]


def leaderboard(
    analysis: Analysis, metric: Metric = None, pooling: Pooling = None, n_boot: Resamples = None
) -> None:
    """Rank models, and mark those tied with the best.

    With --by, a row is the mean of the models that share those columns. With --size, subsets are ranked,
    either one by one or, with --by, as the mean of each group and size. With --bins or --heterogeneous, each
    ensemble is a row. A --recipe is ranked among the models.
    """
    run, choice = analysis.run, analysis.choice
    store = run.source.open()
    chosen = choice.build(store) if choice.size or choice.heterogeneous is not None else None
    result = ed.leaderboard(
        store,
        _among_models(choice.recipes(), store) if choice.recipe else chosen.ensembles if chosen else None,
        by=None if chosen and chosen.tag else names(choice.by),
        **run.options(metric=metric, pooling=pooling, n_boot=n_boot, seed=choice.seed),
    )
    if chosen:
        result = chosen.add_kinds(result, "group")
    with run.saving(result, chosen.note if chosen else ""):
        table = ed.summary(result)
        cells = estimate_cells(table, ["rank", "score", INTERVAL, "difference", "p", "seed_noise"])
        cells.insert(5, "", np.array(["", "tied", "best"])[standings(table["rank"], table["tied"])])
        print_by_split(cells if chosen or choice.by else cells.rename_axis(index={"group": "model"}))
        say(
            f"{table.note} A tied row is not significantly worse than the best: its p is 0.05 or more. "
            "That does not show it to be as good, so compare the scores too."
        )
    run.warn_of_missing_labels(store)


def _among_models(recipes: dict[str, ed.Recipe], store: ed.LogitStore) -> dict[str, Any]:
    """Make a leaderboard entry for each single model and for each recipe."""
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
        bool,
        Option("--shapley/--no-shapley", help="Compute Shapley values, which score thousands of ensembles."),
    ] = True,
    n_boot: Resamples = None,
    seed: Annotated[int, Option(help="The seed for the Shapley permutations and the bootstrap.")] = 0,
) -> None:
    """Measure what each model adds to the ensemble.

    The ensemble has all the models, unless --only or --where selects some.
    """
    run.protect([recipe] if recipe else [])
    store = run.source.open()
    options = run.options(metric=metric, pooling=pooling, shapley=shapley, n_boot=n_boot, seed=seed)
    result = ed.contributions(store, ed.Recipe.load(recipe) if recipe else None, **options)
    with run.saving(result):
        table = ed.summary(result)
        splits = pd.factorize(table.index.get_level_values("split"))[0]
        ranked = table.iloc[np.lexsort([-table["leave_one_out"], splits])]
        print_by_split(estimate_cells(ranked, ["leave_one_out", INTERVAL, "shapley"], digits=5))
        say(table.note)
    run.warn_of_missing_labels(store)
