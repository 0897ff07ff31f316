"""The commands on confidence: `calibrate` and `curves`."""

from collections import Counter
from typing import Annotated

import numpy as np
import pandas as pd
import xarray as xr
from typer import Option

import ensemble_diag as ed
from ensemble_diag.analysis.tables.summaries import COUNT
from ensemble_diag.cli.display import (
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
from ensemble_diag.cli.options import (
    Breakdown,
    Fit,
    Folds,
    Metrics,
    SoftPoolings,
    TargetPrior,
    class_mix,
    names,
    names_option,
)
from ensemble_diag.cli.running import Analysis, Found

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
