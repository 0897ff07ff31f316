"""Metrics of ensembles and of their members on one split, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag.analysis.context import AnalysisContext, Variable
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas, by_path, needs_of
from ensemble_diag.analysis.recipe_scoring import Served
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import SINGLE, VOTE, Pooling, code_of
from ensemble_diag.store import SplitData


@dataclass(frozen=True)
class SplitScores:
    """By metric name; NaN for whatever the split cannot score."""

    models: np.ndarray  # those that were scored alone, as ascending positions in the store
    by_model: Arrays  # (one of those models, cell)
    by_predictor: Arrays  # (predictor, cell)

    @classmethod
    def parted(cls, found: Arrays, models: np.ndarray) -> "SplitScores":
        """From arrays with a row for each of `models`, and then for each predictor."""
        return cls(
            models,
            {name: values[: len(models)] for name, values in found.items()},
            {name: values[len(models) :] for name, values in found.items()},
        )


def score(
    context: AnalysisContext,
    split: SplitData,
    labels: np.ndarray | None,
    models: np.ndarray,
    predictors: Predictors,
    metrics: Sequence[MetricSpec],
    adjustment: Adjustment | None = None,
) -> SplitScores:
    """Score some models alone and some predictors, in one sweep. An adjustment has rows for both."""
    everyone = (Predictors.alone(models) + predictors).adjusted(adjustment)
    rows = everyone.within(split.present)
    found: Arrays = {}
    for lot in by_path(metrics):
        per = context.per if any(metric.breakdown(context.per) for metric in lot) else None
        examples = None if labels is None else context.examples(split, labels, per)
        if examples is not None and len(rows):
            job = Score(examples, needs_of(lot), partial(apply_formulas, lot), copies=1 + (per == "column"))
            found |= sweep(split, everyone.take(rows), job, context.resources, split.name)

    complete = {}
    for metric in metrics:
        values = complete[metric.name] = np.full(
            (len(everyone), context.cells(split, metric.breakdown(context.per))), np.nan
        )
        values[rows] = found.pop(metric.name, np.nan)
        if not metric.defined_for_votes:
            values[everyone.codes == code_of(VOTE)] = np.nan
    return SplitScores.parted(complete, models)


@dataclass(frozen=True)
class ScoringPlan:
    """What a sweep must score to give some ensembles under some poolings, `single` among them."""

    ensembles: Predictors
    poolings: list[Pooling]
    models: np.ndarray
    pooled: Predictors

    @classmethod
    def of(
        cls,
        ensembles: Predictors,
        poolings: list[Pooling],
        served: Served | None = None,
        *,
        with_models: bool = False,
    ) -> "ScoringPlan":
        models = ensembles.distinct_models if with_models or SINGLE in poolings else ensembles.models[:0]
        pooling = [each for each in poolings if each is not SINGLE]
        pooled = served.pooled(ensembles, pooling) if served else ensembles.under(pooling)
        return cls(ensembles, poolings, models, pooled)

    @property
    def names(self) -> list[str]:
        return [pooling.name for pooling in self.poolings]

    @property
    def everyone(self) -> Predictors:
        return Predictors.alone(self.models) + self.pooled

    def check_size(self, context: AnalysisContext, metrics: Sequence[MetricSpec]) -> None:
        """Refuse metrics that are too large to hold, for the ensembles or for the models behind them."""
        breakdowns = [metric.breakdown(context.per) for metric in metrics]
        model_values = len(self.models) * breakdowns.count(context.per)
        context.check_size(len(self.poolings), breakdowns, model_values=model_values)

    def arrange(self, scores: SplitScores) -> Arrays:
        """Each score as (ensemble, pooling, cell). It empties `scores`, so that nothing is held twice."""
        found = {}
        shares = member_shares(self.ensembles, scores.models) if SINGLE in self.poolings else None
        for name in list(scores.by_predictor):
            pooled, alone = scores.by_predictor.pop(name), scores.by_model.pop(name)
            found[name] = pooled.reshape(len(self.ensembles), -1 if len(pooled) else 0, pooled.shape[-1])
            if shares is not None:
                found[name] = np.insert(found[name], self.poolings.index(SINGLE), shares @ alone, axis=1)
        return found


def metric_variables(
    context: AnalysisContext, metrics: Sequence[MetricSpec], by_split: Sequence[Arrays]
) -> dict[str, Variable]:
    variables: dict[str, Variable] = {}
    for metric in metrics:
        arrays = [found.pop(metric.name) for found in by_split]
        variable = context.variable(arrays, ("ensemble", "pooling"), metric.breakdown(context.per))
        variables[metric.name] = variable[0], variable[1], metric.attrs
    return variables


def member_shares(ensembles: Predictors, models: np.ndarray) -> Any:
    """The weights as a sparse (ensemble, model), with rows that sum to 1.

    The columns are `models`, which ascend and include every member.
    """
    from scipy.sparse import csr_array

    columns = np.searchsorted(models, ensembles.models)
    return csr_array((ensembles.shares, columns, ensembles.offsets), (len(ensembles), len(models)))


def stand_in_labels(context: AnalysisContext, split: SplitData) -> np.ndarray:
    """For what comes out the same under any labels. A model's own predictions keep the losses small."""
    return predictions_of(context, split, np.flatnonzero(split.present)[:1])[0]


def predictions_of(context: AnalysisContext, split: SplitData, models: np.ndarray) -> np.ndarray:
    """The class that each model puts first, as (model, example)."""
    job = Score(
        Examples(np.zeros(split.n_examples, np.int32), context.n_classes), Needs.PREDICTIONS, _predictions
    )
    return sweep(split, Predictors.alone(models), job, context.resources)["predictions"]


def _predictions(outcomes: Outcomes) -> Arrays:
    return {"predictions": outcomes.predictions}
