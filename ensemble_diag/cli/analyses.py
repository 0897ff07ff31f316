"""One command for each analysis."""

from typing import Annotated

from typer import Option

import ensemble_diag as ed
from ensemble_diag.analysis.metrics import DEFAULT_METRICS, METRICS, POOLINGS
from ensemble_diag.cli.options import Analysis, names, names_option

Metrics = Annotated[list[str] | None, names_option(f"From {', '.join(METRICS)}; or all.")]
Poolings = Annotated[list[str] | None, names_option(f"From {', '.join(POOLINGS)}.")]
Per = Annotated[str | None, Option(metavar="WHAT", help="Give a value for each class, or each example.")]


def evaluate(analysis: Analysis, metric: Metrics = None, pooling: Poolings = None, per: Per = None) -> None:
    """Score ensembles under each way of pooling their members.

    The ensembles are each family of models and all the models together, or with --size, subsets.
    """
    store = analysis.source.open()
    # In a table, a metric without this breakdown would only be repeated on every row.
    broken_down = [name for name in DEFAULT_METRICS if per in METRICS[name].per]
    options = analysis.options(metrics=names(metric) or broken_down or None, poolings=names(pooling), per=per)
    analysis.deliver(store, ed.evaluate(store, analysis.choice.ensembles(store), **options))


def decompose(
    analysis: Analysis,
    loss: Annotated[str | None, Option(help="nll (the default), brier or zero_one.")] = None,
    pooling: Annotated[list[str] | None, names_option("From logit, prob, and for zero_one vote.")] = None,
    family: Annotated[
        list[str] | None,
        names_option("Meta columns that make a family (default: all but seed); '' for one family.", "COLUMN"),
    ] = None,
    estimator: Annotated[str | None, Option(help="plugin (the default) or jackknife.")] = None,
    per: Per = None,
) -> None:
    """Split ensembles' loss into bias, variance and diversity.

    The ensembles are each family of models and all the models together, or with --size, subsets.
    """
    store = analysis.source.open()
    ensembles = analysis.choice.ensembles(store, family=names(family))
    options = analysis.options(
        loss=loss, poolings=names(pooling), family=names(family), estimator=estimator, per=per
    )
    analysis.deliver(store, ed.decompose(store, ensembles, **options))
