"""What a recipe is asked to do, checked once, whichever method then makes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ensemble_diag._messages import checked_count, listing, option, warn
from ensemble_diag.analysis.blending.limits import Cost, Limit, checked_costs
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.folds import Folds, folds_of
from ensemble_diag.analysis.core.metric_names import MetricLike, checked_metric
from ensemble_diag.analysis.core.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.core.trial import try_metrics
from ensemble_diag.engine.resources import Resources
from ensemble_diag.recipes import Recipe
from ensemble_diag.store import LogitStore, SplitData, split_data
from ensemble_diag.store.access import class_labels
from ensemble_diag.store.default_splits import fit_split
from ensemble_diag.store.ingest.provenance import reading_of
from ensemble_diag.store.records import SAMPLE_WEIGHT

SMOOTH = ("nll", "brier")


@dataclass(frozen=True, eq=False)
class Problem:
    store: LogitStore
    split: SplitData
    labels: np.ndarray
    goal: MetricSpec  # as it is scored, under the prior
    goal_name: str  # as it was asked for
    prior: np.ndarray | None
    weights: np.ndarray  # by example: the split's own, times those of the prior
    folds: Folds
    limit: Limit
    steps: int
    seed: int
    resources: Resources

    @classmethod
    def checked(
        cls,
        store: LogitStore,
        resources: Resources,
        *,
        metric: MetricLike,
        fit: str | None,
        target_prior: long_tail.Prior | None,
        cost: Cost,
        steps: int,
        folds: int,
        seed: int,
        most_own_folds: int,
    ) -> "Problem":
        for name, value, least in (("steps", steps, 1), ("folds", folds, 2), ("seed", seed, 0)):
            checked_count(name, value, least)
        split, labels = fit_split(store, fit)
        goal, prior = _goal(store, metric, target_prior)
        limit = Limit(checked_costs(store, cost, split.present))
        if not split.present.all():
            warn(
                f"Split {split.name!r} lacks {listing(store.models.index[~split.present])}, which cannot "
                f"be chosen."
            )
        if prior is None:
            long_tail.warn_of_other_mixes(split, [split_data(store, name) for name in store.splits])
        weights = long_tail.example_weights(split, prior, store.classes)
        name, folded = (
            metric if isinstance(metric, str) else goal.name,
            folds_of(split, folds, 1, seed, most_own_folds),
        )
        problem = cls(store, split, labels, goal, name, prior, weights, folded, limit, steps, seed, resources)
        try_metrics([problem.aimed], [goal], resources)
        return problem

    @cached_property
    def aimed(self) -> SplitData:
        """The split as it is scored: weighted to the prior."""
        if self.prior is None:
            return self.split
        return replace(self.split, columns={**self.split.columns, SAMPLE_WEIGHT: self.weights})

    @property
    def models(self) -> np.ndarray:
        return np.flatnonzero(self.split.present)

    @property
    def fold_of(self) -> np.ndarray:
        return self.folds.cuts[0]

    @property
    def metrics(self) -> list[MetricSpec]:
        """The columns of a recipe's scores."""
        return [self.goal, *(METRICS[name] for name in ("accuracy", *SMOOTH) if name != self.goal.name)]

    @property
    def scored_on(self) -> str:
        weighted = "" if self.split.weights is None else ", with sample weights"
        return f"Scored on {self.folds.described}{weighted}."

    def recipe(self, models: np.ndarray, **fields: Any) -> Recipe:
        members = self.store.models.index[models].tolist()
        readings = {
            name: reading_of(self.split.provenance(at)) for name, at in zip(members, models, strict=True)
        }
        classes, labels = self.store.classes, class_labels(self.store)
        mix, size = long_tail.class_mix(self.split) if self.prior is None else (self.prior, None)
        return Recipe(
            members=members,
            classes=classes,
            fit=self.split.name,
            readings=readings,
            labels=labels,
            class_mix=mix.tolist(),
            class_mix_examples=size,
            **fields,
        )


def _goal(
    store: LogitStore, metric: MetricLike, target_prior: long_tail.Prior | None
) -> tuple[MetricSpec, np.ndarray | None]:
    goal = checked_metric(metric, store.classes)
    if goal.own and goal.name in ("accuracy", *SMOOTH, "gap", "ci_low", "ci_high"):
        raise ValueError(
            f"A recipe's scores have a column {goal.name!r} already. Give your metric another name."
        )
    if metric == "balanced_accuracy":
        goal, target_prior = METRICS["accuracy"], "uniform" if target_prior is None else target_prior
    prior = None if target_prior is None else long_tail.checked_prior(target_prior, store.classes)
    if metric == "balanced_accuracy" and prior is not None and not np.allclose(prior, prior[0]):
        raise ValueError(
            f"balanced_accuracy is accuracy under a uniform {option('target_prior')}. For another, use "
            f"{option('metric', 'accuracy')}."
        )
    return goal, prior
