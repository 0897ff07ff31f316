"""The commands that measure ensembles and their members."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, checked_count, counted, warn
from ensemble_diag.analysis.decomposition import TERMS
from ensemble_diag.analysis.disagreement import MEASURES, PAIRWISE
from ensemble_diag.analysis.distribution_shift import GOOD_LINE, is_trusted
from ensemble_diag.analysis.summaries import COUNT
from ensemble_diag.cli.options import (
    POOLED,
    Breakdown,
    Family,
    Fit,
    Folds,
    Loss,
    Metrics,
    Poolings,
    SoftPoolings,
    TargetPrior,
    class_mix,
    names,
    names_option,
)
from ensemble_diag.cli.output import (
    REST,
    number_text,
    print_by_split,
    print_summary,
    print_table,
    say,
    say_design,
    spread_out,
    summary_cells,
)
from ensemble_diag.cli.running import Analysis, AnalysisRun, Found
from ensemble_diag.poolings import POOLINGS, SINGLE, VOTE, alpha_of
from ensemble_diag.store import split_data
from ensemble_diag.store.access import GIVE_LABELS
from ensemble_diag.store.floors import default_pooling

_LARGEST_MATRIX = 30


def evaluate(
    analysis: Analysis,
    breakdown: Breakdown,
    metric: Metrics = None,
    pooling: Poolings = None,
    tau: Annotated[
        float | None,
        Option(
            help="After pooling, subtract tau times the log of the training class mix. 1 aims at uniform."
        ),
    ] = None,
) -> None:
    """Score ensembles under each way of pooling their members.

    The ensembles are each family of models and all the models together, or with --size, subsets.
    """
    options = {"metrics": breakdown.metrics(metric), "poolings": names(pooling), **breakdown.options()}
    with analysis.of(ed.evaluate, tau=tau, **options) as found:
        print_summary(found.summary())


def decompose(
    analysis: Analysis,
    breakdown: Breakdown,
    loss: Loss = None,
    pooling: Annotated[list[str] | None, names_option("From logit, prob, and for zero_one vote.")] = None,
    family: Family = None,
    estimator: Annotated[str | None, Option(help="plugin (the default) or jackknife.")] = None,
) -> None:
    """Split ensembles' loss into bias, variance and diversity.

    The ensembles are each family of models and all the models together, or with --size, subsets.
    """
    options = {"poolings": names(pooling), "family": names(family), **breakdown.options()}
    with analysis.of(ed.decompose, loss=loss, estimator=estimator, **options) as found:
        print_summary(found.summary())


def diversity(analysis: Analysis, breakdown: Breakdown) -> None:
    """Measure how the members of each ensemble differ."""
    with analysis.of(ed.diversity, **breakdown.options()) as found:
        print_summary(found.summary())


def pairwise(
    run: AnalysisRun,
    breakdown: Breakdown,
    measure: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(PAIRWISE)}.")] = "disagreement",
) -> None:
    """Measure how each pair of models differs."""
    store = run.source.open()
    result = ed.pairwise(store, **run.options(measure=measure, **breakdown.options()))
    # Names would be too wide for the columns, so each model has a number.
    numbers = [str(number + 1) for number in range(result.sizes["model"])]
    labels = [f"{number} {model}" for number, model in zip(numbers, result["model"].values, strict=True)]
    corner = {"model": slice(_LARGEST_MATRIX), "other_model": slice(_LARGEST_MATRIX)}
    matrix = result[measure].assign_coords(model=labels, other_model=numbers).isel(corner)
    cells = ed.summary(matrix.transpose(..., "model", "other_model")).as_text(digits=3)[measure]
    with run.delivering(result):
        print_by_split(spread_out(cells, "other_model"))
        say(f"Each cell is the {measure} of two models. A column has the number of its model's row.")
        say_design(result)
        if len(numbers) > _LARGEST_MATRIX:
            say(f"These are the first {_LARGEST_MATRIX} of {len(numbers):,} models. --out writes them all.")
    if measure != "disagreement":
        run.warn_of_missing_labels(store)


# The commands on confidence: `calibrate` and `curves`.

_OF_THE_FIT = ["temperature", "status", "model_temperature", "model_status", "in_sample"]
_TROUBLES = {
    "at_bound": "the best temperature lies at or beyond a limit of the search, 0.01 or 100",
    "separable": "there was no mistake to learn from, so do not use that temperature",
    "flat": "every class has the same score, so no temperature changes anything",
    "missing": "a model has no predictions on the split that is fitted on",
}
_CURVES = {  # what each means, and the fractions that are printed by default
    "risk": ("Risk: the error rate among the most confident share of the examples", [0.5, 0.8, 0.9, 0.95, 1]),
    "oracle_accuracy": ("Accuracy if the least confident share were put right", [0, 0.01, 0.05, 0.1, 0.2]),
}


def calibrate(
    analysis: Analysis,
    breakdown: Breakdown,
    fit: Fit = None,
    order: Annotated[
        str | None,
        Option(metavar="NAME", help="pool-then-calibrate (the default), calibrate-then-pool or joint."),
    ] = None,
    metric: Metrics = None,
    pooling: SoftPoolings = None,
    target_prior: TargetPrior = None,
    cross_fit: Annotated[
        bool | None,
        Option(
            "--cross-fit/--no-cross-fit", help="Score each fold of the fit split at the others' temperature."
        ),
    ] = None,
    folds: Folds = None,
    repeats: Annotated[int | None, Option(metavar="N", help="Average N random cuts into folds.")] = None,
) -> None:
    """Fit temperatures, and score ensembles with them."""
    with analysis.of(
        ed.calibrate,
        fit=fit,
        order=order,
        metrics=breakdown.metrics(metric),
        poolings=names(pooling),
        target_prior=class_mix(target_prior),
        cross_fit=cross_fit,
        folds=folds,
        repeats=repeats,
        seed=analysis.choice.seed,
        **breakdown.options(),
    ) as found:
        result = found.result
        say(f"Temperatures, fitted on split {result.attrs['fit']}", style="bold")
        print_table(summary_cells(found.summary(result[["temperature", "status"]])), more=REST)
        print_summary(found.summary(result.drop_vars(_OF_THE_FIT)), _how_scored(result))
        say("Where each member has its own temperature, as under single, their mean is shown.")
        _report_troubles(result["status"])


def _how_scored(result: xr.Dataset) -> dict[str, str]:
    remarks = {}
    for split, in_sample in result["in_sample"].to_series().items():
        if in_sample:
            advice = "" if "in_sample" in result.attrs else " (see --cross-fit)"  # which refits no recipe
            remarks[split] = f"after scaling; in-sample, so optimistic{advice}"
        elif split == result.attrs["fit"]:
            remarks[split] = f"after scaling; cross-fitted in {result.attrs['cross_fit_folds']} folds"
        else:
            remarks[split] = "after scaling; held out"
    return remarks


def _report_troubles(statuses: xr.DataArray) -> None:
    for status, count in Counter(statuses.values.ravel()).items():
        if status != "converged":
            say(f"Status {status} in {count:,} of {statuses.size:,} fits: {_TROUBLES[status]}.", style="bold")


def curves(
    analysis: Analysis,
    pooling: SoftPoolings = None,
    fraction: Annotated[
        list[str] | None, names_option("Shares of the examples (default: 0, 0.01, ... 1).", "SHARE")
    ] = None,
) -> None:
    """Give reliability bins, and risk against coverage.

    A few points of each curve are printed, or those of --fraction. --out writes them all.
    """
    shares = _shares(names(fraction))
    with analysis.of(ed.curves, poolings=names(pooling), fractions=shares) as found:
        say("Reliability: confidence/accuracy (examples) in each bin that has any", style="bold")
        print_by_split(_reliability(found))
        for name, (meaning, usual) in _CURVES.items():
            points = found.result[[name]]
            if shares is None:
                points = points.sel(fraction=usual, method="nearest")
            means = found.summary(points)[name].map(number_text)
            say(meaning, style="bold")
            print_by_split(spread_out(means, "fraction").rename(columns=lambda share: f"{share * 100:g}%"))
        say_design(found.result)
        if found.rows != ["ensemble"]:
            say("Each cell is a mean over its row's ensembles, whose examples a bin pools.")


def _shares(texts: list[str] | None) -> list[float] | None:
    try:
        return None if texts is None else sorted(set(map(float, texts)))
    except ValueError:
        raise ValueError("--fraction takes numbers from 0 to 1, as in 0.5,0.9.") from None


def _reliability(found: Found) -> pd.DataFrame:
    """Bins are averaged by their counts, since most are empty for some ensemble."""
    result, count = found.result, found.result["bin_count"]
    sums = {name: (result[f"bin_{name}"] * count).where(count != 0, 0) for name in ("confidence", "accuracy")}
    edges = zip(result["bin_low"].values, result["bin_high"].values, strict=True)
    totals = xr.Dataset({**sums, "examples": count}).assign_coords(bin=[f"{a:.2f}-{b:.2f}" for a, b in edges])
    means = found.summary(totals).drop(columns=COUNT)
    cells = map(_bin_text, means["confidence"], means["accuracy"], means["examples"])
    table = spread_out(pd.Series(list(cells), means.index), "pooling")
    return table[(table != "").any(axis=1)]


def _bin_text(confidence: float, accuracy: float, examples: float) -> str:
    if examples == 0 or np.isnan(examples):
        return ""
    return f"{confidence / examples:.2f}/{accuracy / examples:.2f} ({max(examples, 1):,.0f})"


# The commands that fit straight lines: `scatter-fit` and `shift`.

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
        str | None,
        Option(metavar="SPLIT", help="The labelled split to start from (default: test, or a labelled one)."),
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


# The commands that say where not to trust an ensemble: `inspect`, `confusion` and `detect`.

# What each order puts first, and whether that is the lowest.
_ORDERS = {
    "loss": ("the highest loss", False),
    "confidence": ("the lowest confidence", True),
    "mutual_information": ("the most disputed", False),
    "members_right": ("the fewest members right", True),
    "suspect_label": ("suspect labels", False),
}


def inspect(
    run: AnalysisRun,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="Inspect this recipe.")] = None,
    pooling: Annotated[
        str | None,
        Option(metavar="NAME", help=f"One of {POOLED} (default: logit, or prob for scores with zeros)."),
    ] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help=f"What comes first, by one of {', '.join(_ORDERS)}.")
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many examples to print.")] = 20,
) -> None:
    """List confident mistakes, disputed examples and suspect labels.

    The ensemble is of all the models; --only and --where choose its members.
    """
    run.spare([recipe] if recipe else [])
    checked_count("top", top)
    if sort is not None:
        check_name("column to --sort by named", sort, _ORDERS)
    split, *others = run.source.splits or [None]  # type: ignore[list-item]
    if others:
        raise ValueError("inspect lists the examples of one split. Name just one with --split.")
    members, options = ed.Recipe.load(recipe) if recipe else None, run.machine.options(pooling=pooling)
    result = ed.inspect(run.source.open(), members, split=split, **options)
    order = sort if sort and sort in result else "loss" if "loss" in result else "confidence"
    if sort and sort != order:
        warn(f"Without labels there is no {sort}, so the rows go by confidence. {GIVE_LABELS}")
    first, ascending = _ORDERS[order]
    table = ed.summary(result).sort_values(order, ascending=ascending, kind="stable")
    result = result.isel(example=result.get_index("example").get_indexer(table.index))
    if run.out and run.out.suffix.lower() != ".nc":
        del result.attrs["members"]  # or each row would repeat them all
    with run.delivering(result):
        print_table(table.head(top).as_text())
        say(f"{min(top, len(table)):,} of {counted(len(table), 'example')}, {first} first. {REST}")
        if "label" in table:
            wrong, suspect = (table["label"] != table["prediction"]).sum(), table["suspect_label"].sum()
            say(f"In all: {counted(wrong, 'mistake')} and {counted(suspect, 'suspect label')}.")
        say(table.note)


def confusion(analysis: Analysis, pooling: Poolings = None) -> None:
    """List the pairs of classes that are most confused.

    --out writes the whole matrices.
    """

    def matrices(store: ed.LogitStore, ensembles: Any, **options: Any) -> xr.Dataset:
        default = None if analysis.choice.recipe else [default_pooling(store)]
        return ed.confusion(store, ensembles, poolings=names(pooling) or default, **options)

    with analysis.of(matrices) as found:
        table = found.summary()
        if table.empty:
            say("No mistakes were found.")
            return
        cells = summary_cells(table).assign(count=table.as_text(digits=1)["count"])
        print_by_split(cells)
        say(table.note)


def detect(
    analysis: Analysis,
    reference: Annotated[
        str | None,
        Option(metavar="SPLIT", help="The split of in-distribution examples (default: test, or val)."),
    ] = None,
    pooling: SoftPoolings = None,
) -> None:
    """Measure how well uncertainty tells other splits from the reference.

    No split needs labels.
    """
    with analysis.of(ed.detect, expects_labels=False, reference=reference, poolings=names(pooling)) as found:
        print_summary(found.summary().dropna(subset="roc_auc"))
        say("fpr_at_95 is the share of a split that passes when 95% of the reference does.")
