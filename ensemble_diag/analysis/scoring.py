"""Score ensembles and their members on one split, as plain arrays.

A `ScoringPlan` lists the predictors that a call needs, `score` runs them through the engine, and the plan
then arranges the scores by ensemble and pooling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag.analysis.context import AnalysisContext, Variable
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas, by_path, needs_of
from ensemble_diag.analysis.recipe_scoring import Served, by_rule
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import SINGLE, VOTE, Pooling, code_of
from ensemble_diag.store import SplitData


@dataclass(frozen=True)
class SplitScores:
    """The scores on one split by metric name, with NaN for predictors that the split cannot score."""

    models: np.ndarray  # The sorted positions in the store of the models that were scored alone.
    by_model: Arrays  # (model, cell)
    by_predictor: Arrays  # (predictor, cell)

    @classmethod
    def parted(cls, found: Arrays, models: np.ndarray) -> "SplitScores":
        """Divide arrays that have a row for each of `models`, followed by one for each pooled predictor."""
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
    """Score single models and pooled predictors together. `adjustment` has a row for each, models first."""
    everyone = (Predictors.alone(models) + predictors).adjusted(adjustment)
    everyone = context.logit_adjustment.applied_to(everyone)
    rows = everyone.within(split.present)
    found: Arrays = {}
    for source, batch in by_rule(split, by_path(metrics)):
        per = context.per if any(metric.breakdown(context.per) for metric in batch) else None
        examples = None if labels is None else context.examples(split, labels, per)
        if examples is not None and len(rows):
            job = Score(
                examples, needs_of(batch), partial(apply_formulas, batch), copies=1 + (per == "column")
            )
            found |= sweep(source, everyone.take(rows), job, context.resources, split.name)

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
    """The single models and pooled predictors from which the ensembles' scores are computed."""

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
        """Plan the scoring. The members are scored alone if ``single`` or `with_models` asks for it."""
        models = ensembles.distinct_models if with_models or SINGLE in poolings else ensembles.models[:0]
        pooling = [each for each in poolings if each is not SINGLE]
        pooled = served.pooled(ensembles, pooling) if served else ensembles.under(pooling)
        return cls(ensembles, poolings, models, pooled)

    @property
    def names(self) -> list[str]:
        return [pooling.name for pooling in self.poolings]

    @property
    def everyone(self) -> Predictors:
        """All the predictors to score, with the single models first."""
        return Predictors.alone(self.models) + self.pooled

    def check_size(self, context: AnalysisContext, metrics: Sequence[MetricSpec]) -> None:
        """Refuse these metrics if the scores of the ensembles or their members would not fit in memory."""
        breakdowns = [metric.breakdown(context.per) for metric in metrics]
        model_values = len(self.models) * breakdowns.count(context.per) if SINGLE in self.poolings else 0
        context.check_size(len(self.poolings), breakdowns, model_values=model_values)

    def arrange(self, scores: SplitScores) -> Arrays:
        """Arrange each score as (ensemble, pooling, cell). This empties `scores` to save memory."""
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
    """Make a result's variable for each metric from the arranged scores of each split."""
    variables: dict[str, Variable] = {}
    for metric in metrics:
        arrays = [found.pop(metric.name) for found in by_split]
        variable = context.variable(arrays, ("ensemble", "pooling"), metric.breakdown(context.per))
        variables[metric.name] = variable[0], variable[1], metric.attrs
    return variables


def member_shares(ensembles: Predictors, models: np.ndarray) -> Any:
    """Return the members' weights as a sparse (ensemble, model) array whose rows sum to 1.

    The columns are `models`, which must be sorted and include every member.
    """
    from scipy.sparse import csr_array

    columns = np.searchsorted(models, ensembles.models)
    return csr_array((ensembles.shares, columns, ensembles.offsets), (len(ensembles), len(models)))


def stand_in_labels(context: AnalysisContext, split: SplitData) -> np.ndarray:
    """Make up labels for a computation that does not depend on them.

    They are one model's predictions, which keeps the losses, and so their rounding errors, small.
    """
    return predictions_of(context, split, np.flatnonzero(split.present)[:1])[0]


def predictions_of(context: AnalysisContext, split: SplitData, models: np.ndarray) -> np.ndarray:
    """Return the class that each model predicts, as (model, example)."""
    job = Score(
        Examples(np.zeros(split.n_examples, np.int32), context.n_classes), Needs.PREDICTIONS, _predictions
    )
    return sweep(split, Predictors.alone(models), job, context.resources)["predictions"]


def _predictions(outcomes: Outcomes) -> Arrays:
    return {"predictions": outcomes.predictions}
