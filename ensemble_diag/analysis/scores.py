"""Metrics of ensembles and of their members on one split, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ensemble_diag.analysis.metrics import Metric, apply_formulas, needs_of
from ensemble_diag.analysis.study import Study
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import LOGIT, PROB, VOTE, Predictors
from ensemble_diag.engine.schedule import sweep
from ensemble_diag.store import SplitData

POOLING_CODES = {"logit": LOGIT, "prob": PROB, "vote": VOTE}


@dataclass(frozen=True)
class Scores:
    """By metric name; NaN for whatever was not scored."""

    models: dict[str, np.ndarray]  # (model, cell), for every model of the store
    predictors: dict[str, np.ndarray]  # (predictor, cell)


def score(
    study: Study,
    split: SplitData,
    labels: np.ndarray | None,
    models: np.ndarray,
    predictors: Predictors,
    metrics: Sequence[Metric],
) -> Scores:
    """Score some models alone and some predictors, in one sweep."""
    everyone = Predictors.alone(models) + predictors
    rows = np.flatnonzero(everyone.over_members(np.logical_and, split.present[everyone.models]))
    found = {}
    if labels is not None and len(rows):
        per = study.per if any(study.per in metric.per for metric in metrics) else None
        job = Score(labels, study.n_classes, needs_of(metrics), per, partial(apply_formulas, metrics))
        found = sweep(split, everyone.take(rows), job, study.resources, split.name)

    scores = Scores({}, {})
    for metric in metrics:
        cells = study.cells(split, breakdown(metric, study.per))
        values = np.full((len(everyone), cells), np.nan)
        values[rows] = found.pop(metric.name, np.nan)
        if not metric.defined_for_votes:
            values[everyone.poolings == VOTE] = np.nan
        scores.predictors[metric.name] = values[len(models) :]
        scores.models[metric.name] = np.full((len(split.present), cells), np.nan)
        scores.models[metric.name][models] = values[: len(models)]
    return scores


def breakdown(metric: Metric, per: str | None) -> str | None:
    return per if per in metric.per else None


def member_mean(ensembles: Predictors, by_model: np.ndarray) -> np.ndarray:
    """The weighted mean of (model, cell) over each ensemble's members."""
    from scipy.sparse import csr_array

    shares = ensembles.weights / np.repeat(ensembles.over_members(np.add, ensembles.weights), ensembles.sizes)
    return (
        csr_array((shares, ensembles.models, ensembles.offsets), (len(ensembles), len(by_model))) @ by_model
    )
