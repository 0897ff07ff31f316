"""The commands that ask whether a difference is real: `compare` and `mcnemar`."""

from collections import ChainMap
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name
from ensemble_diag.analysis.inference import LEVEL, holm
from ensemble_diag.analysis.summaries import SIGNIFICANT
from ensemble_diag.analysis.table_text import MACRO_F1, standings
from ensemble_diag.cli.options import POOLED, Metrics, Resamples, names, names_option
from ensemble_diag.cli.output import interval_cells, p_text, print_by_split, print_summary, say, say_design
from ensemble_diag.cli.running import Analysis, AnalysisRun, Chosen
from ensemble_diag.ensembles.collection import distinct
from ensemble_diag.store.floors import default_pooling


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
            f"The two to compare (default: logit,prob), or with --baseline one (default: logit, or "
            f"prob for scores with zeros). From vote, {POOLED}."
        ),
    ] = None,
    correction: Annotated[
        str | None, Option(metavar="NAME", help="holm adjusts p for all of a split's comparisons.")
    ] = None,
    n_boot: Resamples = None,
) -> None:
    """Compare two poolings, or ensembles with a baseline.

    With --size, the subsets of one size and group are judged together, and the interval covers retraining.
    A --recipe is compared with the best single model and the plain average, unless there is a --baseline.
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
        result = _compare_each_kind(store, chosen, options)
    else:
        by = (names(choice.by) or []) if choice.size else None
        result = ed.compare(store, chosen.ensembles, by=by, **options)
    if members and len(members) == 1 and not isinstance(options["baseline"], str):
        # A recipe's file and a family have names that only the command knows.
        known, named = result.attrs["baseline"], f"{members[0]}, {result.attrs['baseline']}"
        result.attrs |= {"baseline": named, "comparison": result.attrs["comparison"].replace(known, named)}
    with run.delivering(result, chosen.note):
        if "baseline" in result.dims:
            for rival in result["baseline"].values:
                say(f"Against the {rival}:")
                print_by_split(_verdicts(result.sel(baseline=rival, drop=True)))
        else:
            print_by_split(_verdicts(result))
        say(f"A difference is {result.attrs['comparison']}.")
        if "f1" in result["metric"]:
            say(MACRO_F1)
        say_design(result)
        _say_what_is_covered(result["seed_noise"].any(set(result.dims) - {"group"}), chosen)
        if result["seed_noise"].any() and not choice.by:
            say("If a group's models differ in more than their seed, that widens its interval too.")
    run.warn_of_missing_labels(store)


def _baseline(analysis: Analysis, store: ed.LogitStore, chosen: Chosen, members: list[str] | None) -> Any:
    if not members or len(members) > 1:
        return members
    [name] = members
    if name == "single" or name in store.models.index or name in chosen.ensembles:
        return name
    if name.lower().endswith(".json"):
        analysis.run.spare([Path(name)])
        return ed.Recipe.load(name)
    if analysis.choice.recipe and name in (families := ed.ensembles.families(store)):
        return families[name]
    return name


def _pooling_options(poolings: list[str] | None, *, has_baseline: bool) -> dict[str, Any]:
    if poolings is None:
        return {}
    if len(poolings) != (1 if has_baseline else 2):
        raise ValueError(
            f"--pooling takes two names to compare, as in median,prob, or one with --baseline, but has "
            f"{len(poolings)}. Leave it out to compare "
            + ("under the default pooling." if has_baseline else "logit with prob.")
        )
    return {"pooling": poolings[0]} if has_baseline else {"poolings": poolings}


def _compare_each_kind(store: ed.LogitStore, chosen: Chosen, options: dict[str, Any]) -> xr.Dataset:
    if options.get("baseline") is not None and "pooling" not in options:  # the same for every kind
        options["pooling"] = default_pooling(store)
    parts, correction = [], options.pop("correction", None)
    if correction is not None:
        check_name("correction", correction, ["holm"])
    assert isinstance(chosen.ensembles, ed.Ensembles)
    for kind, rows in chosen.by_kind():
        part = ed.compare(store, chosen.ensembles[rows], by=[], **options)
        groups = [f"{kind}/{group}" for group in part["group"].values]
        parts.append(part.assign_coords({"group": groups, chosen.tag: ("group", [kind] * len(groups))}))
    if any("floor_decides" in part for part in parts):  # which a kind without zeros lacks
        for part in parts:
            part["floor_decides"] = part.get("floor_decides", xr.zeros_like(part["seed_noise"]))
    result = xr.concat(parts, "group", combine_attrs=lambda attrs, context: dict(ChainMap(*attrs)))
    if correction:  # over all the kinds at once
        result["p_value"].values = np.array([holm(of_split) for of_split in result["p_value"].values])
        result["verdict"].values[result["p_value"].values >= LEVEL] = "inconclusive"
        result.attrs["correction"] = correction
    return result


def _verdicts(result: xr.Dataset) -> pd.DataFrame:
    table = ed.summary(result)
    text = table.as_text()
    cells = {
        "difference": text["difference"],
        **interval_cells(text),
        "p": table["p_value"].map(p_text),
        "verdict": text["verdict"],
    }
    return pd.DataFrame(cells | _floor_cells(table))


def _floor_cells(table: pd.DataFrame) -> dict[str, pd.Series]:
    """A column that marks the rows whose verdict the floor decides, if there are any."""
    if "floor_decides" not in table or not table["floor_decides"].any():
        return {}
    return {"floor": (table["floor_decides"] > 0).map({True: "decides", False: ""})}


def _say_what_is_covered(retraining: xr.DataArray, chosen: Chosen) -> None:
    if retraining.all():
        say("The intervals cover the choice of examples and retraining the models.")
    elif retraining.any():
        others = ", ".join(retraining["group"].values[~retraining.values])
        say(f"The intervals cover the choice of examples and retraining, but not retraining for {others}.")
    elif isinstance(chosen.ensembles, dict):
        say("The intervals cover the choice of examples for these very recipes, not retraining or refitting.")
    else:
        say(
            "The intervals cover the choice of examples for these very models, not retraining. To cover that "
            "too, give a --size smaller than the families, with --by"
            + (", in place of --bins or --heterogeneous." if chosen.tag else ".")
        )


def mcnemar(analysis: Analysis) -> None:
    """Test the examples that only one pooling gets right."""
    with analysis.of(ed.mcnemar) as found:
        table = found.summary()
        if SIGNIFICANT in table:
            print_summary(table)
            say(f"{SIGNIFICANT} is the share of the ensembles with p below 0.05.")
        else:
            counts = table.as_text(digits=0)[["logit_only", "prob_only"]]
            print_by_split(counts.assign(p_value=table["p_value"].map(p_text), **_floor_cells(table)))
            say_design(found.result)
        say(
            "The counts are of examples that only that pooling gets right. The test is exact and two-sided, "
            "and covers the choice of examples, not retraining."
        )


# The commands that rank: `leaderboard` and `contributions`.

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
