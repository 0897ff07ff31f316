"""The commands that fit straight lines: `scatter-fit` and `shift`."""

from typing import Annotated

import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name
from ensemble_diag.analysis.decomposition import TERMS
from ensemble_diag.analysis.disagreement import MEASURES
from ensemble_diag.analysis.distribution_shift import GOOD_LINE, is_trusted
from ensemble_diag.cli.display import number_text, print_by_split, print_summary, print_table, say
from ensemble_diag.cli.options import Family, Loss, Metrics, Poolings, names
from ensemble_diag.cli.running import Analysis
from ensemble_diag.poolings import POOLINGS, SINGLE, VOTE, alpha_of
from ensemble_diag.store import split_data

_FEW_POINTS = 5
_POOLINGS = (SINGLE.name, *POOLINGS, VOTE.name)


def scatter_fit(
    analysis: Analysis,
    x: Annotated[
        str, Option("--x", metavar="NAME", help="A pooling, or a variable of decompose or diversity.")
    ] = "prob",
    y: Annotated[str, Option("--y", metavar="NAME", help="Another of the same sort.")] = "logit",
    metric: Metrics = None,
    loss: Loss = None,
    family: Family = None,
) -> None:
    """Fit a line through a point for each ensemble.

    By default, of each metric under logit pooling on the same under prob. Or of one variable on another, as
    in --x disagreement --y dependency.
    """
    _check_axes(x, y, metric=metric, of_decompose=loss or family)
    if analysis.choice.recipe and _is_pooling(x):
        raise ValueError(
            "A recipe has one pooling, so it gives no line of one on another. Leave out --recipe."
        )
    run = analysis.run
    store, chosen = analysis.open(names(family))
    parts = []
    if _is_pooling(x):
        parts.append(
            ed.evaluate(store, chosen.ensembles, **run.options(metrics=names(metric), poolings=[x, y]))
        )
    if {x, y} & {*TERMS}:
        parts.append(ed.decompose(store, chosen.ensembles, **run.options(loss=loss, family=names(family))))
    if {x, y} & {*MEASURES}:
        parts.append(ed.diversity(store, chosen.ensembles, **run.options()))
    points = xr.merge(parts, compat="override", join="exact")

    if chosen.tag:
        lines = {
            kind: ed.scatter_fit(points.isel(ensemble=rows), x=x, y=y) for kind, rows in chosen.by_kind()
        }
        result = xr.concat(list(lines.values()), pd.Index(list(lines), name=chosen.tag, dtype=object))
    else:
        result = ed.scatter_fit(points, x=x, y=y)
    with run.delivering(result, chosen.note):
        table = ed.summary(result)
        print_by_split(table.as_text().assign(mse=table["mse"].apply(number_text, form=".2e")))
        say(f"{table.note} A point is an ensemble, and mse is the mean of ({y} - {x}) squared.")
        if (table["r2"] < GOOD_LINE).any():
            say(f"The weakest line has R2 {table['r2'].min():.3f}, so its points stray from it.")
        if table["points"].max() < _FEW_POINTS:
            say("So few points say little about a line. Make more ensembles with --size.")
    run.warn_of_missing_labels(store)


def _is_pooling(name: str) -> bool:
    return name in _POOLINGS or alpha_of(name) is not None


def _check_axes(x: str, y: str, *, metric: object, of_decompose: object) -> None:
    for name in (x, y):
        if not _is_pooling(name):
            check_name("pooling or variable", name, (*_POOLINGS, "power(0.5)", *TERMS, *MEASURES))
    if _is_pooling(x) != _is_pooling(y):
        raise ValueError(f"--x and --y must be two poolings or two variables, but are {x!r} and {y!r}.")
    if metric and not _is_pooling(x):
        raise ValueError("--metric is for a line of one pooling on another. Leave it out.")
    if of_decompose and not {x, y} & {*TERMS}:
        raise ValueError("--loss and --family are for an --x or --y from decompose. Leave them out.")


def shift(
    analysis: Analysis,
    reference: Annotated[
        str | None, Option(metavar="SPLIT", help="The labelled split to start from (default: test).")
    ] = None,
    pooling: Poolings = None,
) -> None:
    """Estimate accuracy on shifted splits, without their labels."""
    with analysis.of(ed.shift, expects_labels=False, reference=reference, poolings=names(pooling)) as found:
        result = found.result
        shifted = result.drop_sel(split=result.attrs["reference"], errors="ignore")
        say(f"Lines from split {result.attrs['reference']}, on the probit scale", style="bold")
        print_table(_lines(shifted))
        trust = {
            str(split): _trust(r2, split_data(found.store, str(split)).present.sum())
            for split, r2 in shifted["agreement_r2"].to_series().items()
        }
        scores = result[["accuracy", "estimated_accuracy"]]
        print_summary(found.summary(scores), trust | {result.attrs["reference"]: "the reference"})
        say("The estimate follows the agreement line, which needs no labels.")


def _lines(result: xr.Dataset) -> pd.DataFrame:
    rows = {
        (split, line): {
            part: result[f"{line}_{part}"].sel(split=split).item() for part in ("slope", "intercept", "r2")
        }
        for split in result["split"].values
        for line in ("accuracy", "agreement")
    }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["split", "line"])
    return table.map(number_text)


def _trust(r2: float, n_models: int) -> str:
    if pd.isna(r2):
        return "the agreements make no line, so there is no estimate to trust"
    if is_trusted(r2, n_models):
        return f"agreement R2 {r2:.3f}"
    fault = "but of too few models" if r2 > GOOD_LINE else "a poor line"
    return f"agreement R2 {r2:.3f}, {fault}; do not rely on the estimate"
