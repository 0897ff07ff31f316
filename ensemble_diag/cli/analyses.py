"""The commands that measure ensembles: scores, decompositions, diversity, calibration, shift and mistakes."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag._messages import check_name, checked_count, counted, warn
from ensemble_diag.analysis.decomposition import TERMS
from ensemble_diag.analysis.disagreement import MEASURES, PAIRWISE
from ensemble_diag.analysis.distribution_shift import GOOD_LINE, is_trusted
from ensemble_diag.analysis.ensemble_kinds import scatter_fit_by_kind
from ensemble_diag.analysis.summaries import pooled_bins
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
    numbers,
)
from ensemble_diag.cli.output import (
    SEE_OUT,
    number_text,
    pivot_level,
    print_by_split,
    print_summary,
    print_table,
    say,
    say_design,
    summary_cells,
)
from ensemble_diag.cli.running import Analysis, AnalysisResult, AnalysisRun
from ensemble_diag.poolings import POOLINGS, SINGLE, VOTE, alpha_of
from ensemble_diag.store import split_data
from ensemble_diag.store.default_splits import GIVE_LABELS
from ensemble_diag.store.floors import default_pooling

_LARGEST_MATRIX = 30  # `pairwise` prints at most this many models.


def evaluate(
    analysis: Analysis,
    breakdown: Breakdown,
    metric: Metrics = None,
    pooling: Poolings = None,
    tau: Annotated[
        float | None,
        Option(help="After pooling, subtract tau times the log training class mix. 1 targets a uniform mix."),
    ] = None,
) -> None:
    """Score ensembles under each way of pooling their members.

    By default the ensembles are each family of models and all models together. --size makes subsets.
    """
    options = {"metrics": breakdown.metrics(metric), "poolings": names(pooling), **breakdown.options()}
    with analysis.call(ed.evaluate, tau=tau, **options) as found:
        print_summary(found.summary())


def decompose(
    analysis: Analysis,
    breakdown: Breakdown,
    loss: Loss = None,
    pooling: Annotated[
        list[str] | None, names_option("Poolings to use: logit, prob, and vote for the zero_one loss.")
    ] = None,
    family: Family = None,
    estimator: Annotated[str | None, Option(help="The estimator: plugin (the default) or jackknife.")] = None,
) -> None:
    """Decompose the loss of ensembles into bias, variance and diversity.

    By default the ensembles are each family of models and all models together. --size makes subsets.
    """
    options = {"poolings": names(pooling), "family": names(family), **breakdown.options()}
    with analysis.call(ed.decompose, loss=loss, estimator=estimator, **options) as found:
        print_summary(found.summary())


def diversity(analysis: Analysis, breakdown: Breakdown) -> None:
    """Measure how the members of each ensemble differ."""
    with analysis.call(ed.diversity, **breakdown.options()) as found:
        print_summary(found.summary())


def pairwise(
    run: AnalysisRun,
    breakdown: Breakdown,
    measure: Annotated[
        str, Option(metavar="NAME", help=f"The measure: {', '.join(PAIRWISE)}.")
    ] = "disagreement",
) -> None:
    """Measure how each pair of models differs."""
    store = run.source.open()
    result = ed.pairwise(store, **run.options(measure=measure, **breakdown.options()))
    # Names would be too wide for the columns, so each model has a number.
    headings = [str(number + 1) for number in range(result.sizes["model"])]
    labels = [f"{number} {model}" for number, model in zip(headings, result["model"].values, strict=True)]
    corner = {"model": slice(_LARGEST_MATRIX), "other_model": slice(_LARGEST_MATRIX)}
    matrix = result[measure].assign_coords(model=labels, other_model=headings).isel(corner)
    cells = ed.summary(matrix.transpose(..., "model", "other_model")).as_text(digits=3)[measure]
    with run.saving(result):
        print_by_split(pivot_level(cells, "other_model"))
        say(f"Each cell is the {measure} of two models. Columns are numbered like the rows.")
        say_design(result)
        if len(headings) > _LARGEST_MATRIX:
            say(f"These are the first {_LARGEST_MATRIX} of {len(headings):,} models. --out writes them all.")
    if measure != "disagreement":
        run.warn_of_missing_labels(store)


_FIT_VARIABLES = ["temperature", "status", "model_temperature", "model_status", "in_sample"]
_STATUS_MEANINGS = {
    "at_bound": "the best temperature lies at or beyond a limit of the search, 0.01 or 100",
    "separable": "the split has no mistakes to fit to, so do not use that temperature",
    "flat": "every class has the same score, so no temperature changes anything",
    "missing": "a model has no predictions on the fit split",
}
_CURVES = {  # The heading of each curve, and the fractions that are printed by default.
    "risk": ("Risk: the error rate among the most confident share of the examples", [0.5, 0.8, 0.9, 0.95, 1]),
    "oracle_accuracy": ("Accuracy if the least confident share were corrected", [0, 0.01, 0.05, 0.1, 0.2]),
}


def calibrate(
    analysis: Analysis,
    breakdown: Breakdown,
    fit: Fit = None,
    order: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The order: pool-then-calibrate (the default), calibrate-then-pool or joint."
        ),
    ] = None,
    metric: Metrics = None,
    pooling: SoftPoolings = None,
    target_prior: TargetPrior = None,
    cross_fit: Annotated[
        bool | None,
        Option(
            "--cross-fit/--no-cross-fit",
            help="Score each fold of the fit split with a temperature fitted on the others.",
        ),
    ] = None,
    folds: Folds = None,
    repeats: Annotated[
        int | None, Option(metavar="N", help="Average over N random divisions into folds.")
    ] = None,
) -> None:
    """Fit temperatures, and score ensembles with them."""
    with analysis.call(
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
        print_table(summary_cells(found.summary(result[["temperature", "status"]])), more=SEE_OUT)
        print_summary(found.summary(result.drop_vars(_FIT_VARIABLES)), _how_scored(result))
        say("Where each member has its own temperature, as under single, their mean is shown.")
        _say_unconverged(result["status"])


def _how_scored(result: xr.Dataset) -> dict[str, str]:
    """Say for each split whether its scores are in-sample, cross-fitted or held out."""
    remarks = {}
    for split, in_sample in result["in_sample"].to_series().items():
        if in_sample:
            advice = "" if "in_sample" in result.attrs else " (see --cross-fit)"  # It never refits a recipe.
            remarks[split] = f"after scaling; in-sample, so optimistic{advice}"
        elif split == result.attrs["fit"]:
            remarks[split] = f"after scaling; cross-fitted in {result.attrs['cross_fit_folds']} folds"
        else:
            remarks[split] = "after scaling; held out"
    return remarks


def _say_unconverged(statuses: xr.DataArray) -> None:
    for status, count in Counter(statuses.values.ravel()).items():
        if status != "converged":
            say(
                f"Status {status} in {count:,} of {statuses.size:,} fits: {_STATUS_MEANINGS[status]}.",
                style="bold",
            )


def curves(
    analysis: Analysis,
    pooling: SoftPoolings = None,
    fraction: Annotated[
        list[str] | None,
        names_option(
            "The shares of the examples at which to evaluate the curves (default: 0, 0.01, ... 1).", "SHARE"
        ),
    ] = None,
) -> None:
    """Compute reliability bins and risk-coverage curves.

    The command prints a few points of each curve, or those in --fraction. --out writes them all.
    """
    shares = numbers(fraction, "--fraction", "numbers from 0 to 1, as in 0.5,0.9")
    shares = None if shares is None else sorted(set(shares))
    with analysis.call(ed.curves, poolings=names(pooling), fractions=shares) as found:
        say("Reliability: confidence/accuracy (examples) in each bin that has any", style="bold")
        print_by_split(_reliability_cells(found))
        for name, (heading, usual) in _CURVES.items():
            points = found.result[[name]]
            if shares is None:
                points = points.sel(fraction=usual, method="nearest")
            means = found.summary(points)[name].map(number_text)
            say(heading, style="bold")
            print_by_split(pivot_level(means, "fraction").rename(columns=lambda share: f"{share * 100:g}%"))
        say_design(found.result)
        if found.row_keys != ["ensemble"]:
            say("Each cell is a mean over its row's ensembles. A bin pools their examples.")


def _reliability_cells(found: AnalysisResult) -> pd.DataFrame:
    bins = pooled_bins(found.result, found.row_keys)
    cells = [
        f"{confidence:.2f}/{accuracy:.2f} ({max(examples, 1):,.0f})" if examples > 0 else ""
        for confidence, accuracy, examples in bins.itertuples(index=False)
    ]
    table = pivot_level(pd.Series(cells, bins.index), "pooling")
    return table[(table != "").any(axis=1)]


_FEW_POINTS = 5  # A line through fewer points comes with a caution.
_POOLINGS = (SINGLE.name, *POOLINGS, VOTE.name)


def scatter_fit(
    analysis: Analysis,
    x: Annotated[
        str,
        Option("--x", metavar="NAME", help="The x axis: a pooling, or a variable of decompose or diversity."),
    ] = "prob",
    y: Annotated[str, Option("--y", metavar="NAME", help="The y axis, of the same kind as --x.")] = "logit",
    metric: Metrics = None,
    loss: Loss = None,
    family: Family = None,
) -> None:
    """Fit a line through a scatter plot with a point for each ensemble.

    By default it regresses each metric under logit pooling on the same metric under prob pooling. It can also
    regress one variable on another, as in --x disagreement --y dependency.
    """
    _check_axes(x, y, metric=metric, decompose_option=loss or family)
    if analysis.choice.recipe and _is_pooling(x):
        raise ValueError(
            "A recipe has one pooling, so there are no two poolings to plot. Leave out --recipe."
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

    result = scatter_fit_by_kind(points, chosen, x=x, y=y)
    with run.saving(result, chosen.note):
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


def _check_axes(x: str, y: str, *, metric: object, decompose_option: object) -> None:
    for name in (x, y):
        if not _is_pooling(name):
            check_name("pooling or variable", name, (*_POOLINGS, "power(0.5)", *TERMS, *MEASURES))
    if _is_pooling(x) != _is_pooling(y):
        raise ValueError(f"--x and --y must be two poolings or two variables, but are {x!r} and {y!r}.")
    if metric and not _is_pooling(x):
        raise ValueError("--metric applies only when --x and --y are poolings. Leave it out.")
    if decompose_option and not {x, y} & {*TERMS}:
        raise ValueError("--loss and --family apply only to an --x or --y from decompose. Leave them out.")


def shift(
    analysis: Analysis,
    reference: Annotated[
        str | None,
        Option(metavar="SPLIT", help="The labelled split to start from (default: test, or a labelled one)."),
    ] = None,
    pooling: Poolings = None,
) -> None:
    """Estimate accuracy on shifted splits, without their labels."""
    with analysis.call(ed.shift, expects_labels=False, reference=reference, poolings=names(pooling)) as found:
        result = found.result
        shifted = result.drop_sel(split=result.attrs["reference"], errors="ignore")
        say(f"Lines from split {result.attrs['reference']}, on the probit scale", style="bold")
        print_table(_line_cells(shifted))
        trust = {
            str(split): _line_quality(r2, split_data(found.store, str(split)).present.sum())
            for split, r2 in shifted["agreement_r2"].to_series().items()
        }
        scores = result[["accuracy", "estimated_accuracy"]]
        print_summary(found.summary(scores), trust | {result.attrs["reference"]: "the reference"})
        say("The estimate follows the agreement line, which needs no labels.")


def _line_cells(result: xr.Dataset) -> pd.DataFrame:
    rows = {
        (split, line): {
            part: result[f"{line}_{part}"].sel(split=split).item() for part in ("slope", "intercept", "r2")
        }
        for split in result["split"].values
        for line in ("accuracy", "agreement")
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["split", "line"]).map(number_text)


def _line_quality(r2: float, n_models: int) -> str:
    """Say whether the agreement line fits well enough for its estimate to be used."""
    if pd.isna(r2):
        return "no line can be fitted to the agreements, so there is no estimate"
    if is_trusted(r2, n_models):
        return f"agreement R2 {r2:.3f}"
    fault = "but from too few models" if r2 > GOOD_LINE else "a poor line"
    return f"agreement R2 {r2:.3f}, {fault}; do not rely on the estimate"


# For each column that `inspect` can sort by: what comes first, and whether the order is ascending.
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
        Option(
            metavar="NAME", help=f"The pooling: {POOLED} (default: logit, or prob for scores with zeros)."
        ),
    ] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help=f"The column to sort by: {', '.join(_ORDERS)}.")
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many examples to print.")] = 20,
) -> None:
    """List confident mistakes, disputed examples and suspect labels.

    The ensemble has all the models, unless --only or --where selects some.
    """
    run.protect([recipe] if recipe else [])
    checked_count("top", top)
    if sort is not None:
        check_name("column to --sort by named", sort, _ORDERS)
    split, *others = run.source.splits or [None]  # type: ignore[list-item]
    if others:
        raise ValueError("inspect lists the examples of one split. Name just one with --split.")
    members, options = ed.Recipe.load(recipe) if recipe else None, run.resources.options(pooling=pooling)
    result = ed.inspect(run.source.open(), members, split=split, **options)
    order = sort if sort and sort in result else "loss" if "loss" in result else "confidence"
    if sort and sort != order:
        warn(f"Without labels there is no {sort}, so the rows are sorted by confidence. {GIVE_LABELS}")
    first, ascending = _ORDERS[order]
    table = ed.summary(result).sort_values(order, ascending=ascending, kind="stable")
    result = result.isel(example=result.get_index("example").get_indexer(table.index))
    if run.out and run.out.suffix.lower() != ".nc":
        del result.attrs["members"]  # Otherwise every row of the file would repeat them.
    with run.saving(result):
        print_table(table.head(top).as_text())
        say(f"{min(top, len(table)):,} of {counted(len(table), 'example')}, {first} first. {SEE_OUT}")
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

    with analysis.call(matrices) as found:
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
    """Measure how well uncertainty separates other splits from the reference.

    No split needs labels.
    """
    with analysis.call(
        ed.detect, expects_labels=False, reference=reference, poolings=names(pooling)
    ) as found:
        print_summary(found.summary().dropna(subset="roc_auc"))
        say("fpr_at_95 is the share of a split that passes when 95% of the reference does.")
