"""Metrics of ensembles and of their members on one split, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag.analysis.metrics import Metric, apply_formulas, needs_of
from ensemble_diag.analysis.study import Study, Variable
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import LOGIT, PROB, VOTE, Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.schedule import Arrays
from ensemble_diag.store import SplitData

POOLING_CODES = {"logit": LOGIT, "prob": PROB, "vote": VOTE}


@dataclass(frozen=True)
class Scores:
    """By metric name; NaN for whatever was not scored."""

    models: dict[str, np.ndarray]  # (model, cell), for every model of the store
    predictors: dict[str, np.ndarray]  # (predictor, cell)

    @classmethod
    def parted(cls, found: Arrays, models: np.ndarray, n_models: int) -> "Scores":
        """From arrays with a row for each of `models`, and then for each predictor."""
        by_model = {name: np.full((n_models, values.shape[1]), np.nan) for name, values in found.items()}
        for name, values in found.items():
            by_model[name][models] = values[: len(models)]
        return cls(by_model, {name: values[len(models) :] for name, values in found.items()})


def score(
    study: Study,
    split: SplitData,
    labels: np.ndarray | None,
    models: np.ndarray,
    predictors: Predictors,
    metrics: Sequence[Metric],
    adjustment: Adjustment | None = None,
) -> Scores:
    """Score some models alone and some predictors, in one sweep. An adjustment has rows for both."""
    everyone = (Predictors.alone(models) + predictors).adjusted(adjustment)
    rows = everyone.within(split.present)
    found = {}
    if labels is not None and len(rows):
        per = study.per if any(study.per in metric.per for metric in metrics) else None
        job = Score(labels, study.n_classes, needs_of(metrics), per, partial(apply_formulas, metrics))
        found = sweep(split, everyone.take(rows), job, study.resources, split.name)

    complete = {}
    for metric in metrics:
        values = complete[metric.name] = np.full(
            (len(everyone), study.cells(split, metric.breakdown(study.per))), np.nan
        )
        values[rows] = found.pop(metric.name, np.nan)
        if not metric.defined_for_votes:
            values[everyone.poolings == VOTE] = np.nan
    return Scores.parted(complete, models, len(split.present))


@dataclass(frozen=True)
class Lineup:
    """What a sweep must score to give some ensembles under some poolings, `single` among them."""

    ensembles: Predictors
    poolings: list[str]
    models: np.ndarray
    pooled: Predictors

    @classmethod
    def of(cls, ensembles: Predictors, poolings: list[str], *, with_models: bool = False) -> "Lineup":
        models = ensembles.distinct_models if with_models or "single" in poolings else ensembles.models[:0]
        pooled = ensembles.under([POOLING_CODES[pooling] for pooling in poolings if pooling != "single"])
        return cls(ensembles, poolings, models, pooled)

    @property
    def everyone(self) -> Predictors:
        return Predictors.alone(self.models) + self.pooled

    def arrange(self, scores: Scores) -> Arrays:
        """Each score as (ensemble, pooling, cell)."""
        found, shares = {}, None
        for name in list(scores.predictors):
            pooled = scores.predictors.pop(name)
            found[name] = pooled.reshape(len(self.ensembles), -1 if len(pooled) else 0, pooled.shape[-1])
            if "single" in self.poolings:
                shares = member_shares(self.ensembles, len(scores.models[name])) if shares is None else shares
                single = shares @ scores.models[name]
                found[name] = np.insert(found[name], self.poolings.index("single"), single, axis=1)
        return found


def metric_variables(
    study: Study, metrics: Sequence[Metric], by_split: Sequence[Arrays]
) -> dict[str, Variable]:
    return {
        metric.name: study.variable(
            [found.pop(metric.name) for found in by_split],
            ("ensemble", "pooling"),
            metric.breakdown(study.per),
        )
        for metric in metrics
    }


def member_shares(ensembles: Predictors, n_models: int) -> Any:
    """The weights as a sparse (ensemble, model), with rows that sum to 1."""
    from scipy.sparse import csr_array

    shares = ensembles.weights / np.repeat(ensembles.over_members(np.add, ensembles.weights), ensembles.sizes)
    return csr_array((shares, ensembles.models, ensembles.offsets), (len(ensembles), n_models))


def member_mean(ensembles: Predictors, by_model: np.ndarray) -> np.ndarray:
    """The weighted mean of (model, cell) over each ensemble's members."""
    return member_shares(ensembles, len(by_model)) @ by_model


def stand_in_labels(study: Study, split: SplitData) -> np.ndarray:
    """For what comes out the same under any labels. A model's own guesses keep the losses small."""
    job = Score(np.zeros(split.n_examples, np.int32), study.n_classes, Needs.GUESSES, None, _guesses)
    first_model = Predictors.alone(np.flatnonzero(split.present)[:1])
    return sweep(split, first_model, job, study.resources)["guesses"][0]


def _guesses(outcomes: Outcomes) -> Arrays:
    return {"guesses": outcomes.guesses}
