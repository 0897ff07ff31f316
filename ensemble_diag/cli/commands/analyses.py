"""The commands that measure ensembles and their members."""

from typing import Annotated

from typer import Option

import ensemble_diag as ed
from ensemble_diag.analysis.disagreement import PAIRWISE
from ensemble_diag.cli.display import print_by_split, print_summary, say, say_design, spread_out
from ensemble_diag.cli.options import Breakdown, Family, Loss, Metrics, Poolings, names, names_option
from ensemble_diag.cli.running import Analysis, AnalysisRun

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
        if tau:
            say(f"Logits are adjusted for the training class mix, with tau {tau:g}.")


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
