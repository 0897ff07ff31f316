"""What a recipe is asked to do, checked once before any fit."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, checked_count, counted, listing, option, warn
from ensemble_diag.analysis.blending.limits import Cost, Limit, checked_costs
from ensemble_diag.analysis.core import long_tail
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.folds import DEFAULT_FOLDS, Folds, folds_of
from ensemble_diag.analysis.core.masks import fitted_readings
from ensemble_diag.analysis.core.metric_names import MetricLike, checked_metric
from ensemble_diag.analysis.core.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.core.trial import try_metrics, try_poolings
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import LOGIT, PROB, Pooling, Poolings, checked_poolings, is_built_in
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.blending import Blend
from ensemble_diag.recipes.stacking import STACK, Stack
from ensemble_diag.store import LogitStore, SplitData, split_data
from ensemble_diag.store.access import class_labels, positive_class_of
from ensemble_diag.store.default_splits import fit_split
from ensemble_diag.store.floors import has_zeros
from ensemble_diag.store.ingest.provenance import reading_of
from ensemble_diag.store.records import SAMPLE_WEIGHT

SMOOTH = ("nll", "brier")
_MOST_OWN_FOLDS = 10  # A stack's fits grow with the square of the number of folds.
_LEAST_UNITS = 4  # A stack needs this many examples or groups for its folds within folds.


@dataclass(frozen=True, eq=False)
class Problem:
    store: LogitStore
    split: SplitData
    labels: np.ndarray
    method: str
    poolings: list[Pooling]  # Those that a simple blend may use.
    goal: MetricSpec  # The metric as it is scored, under the prior.
    goal_name: str  # The metric as it was asked for.
    prior: np.ndarray | None
    weights: np.ndarray  # Each example's own weight, times that of the prior.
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
        method: str | None = None,
        poolings: Poolings | None = None,
        metric: MetricLike = "nll",
        fit: str | None = None,
        target_prior: long_tail.Prior | None = None,
        cost: Cost = None,
        steps: int = 25,
        folds: int = DEFAULT_FOLDS,
        seed: int = 0,
    ) -> "Problem":
        for name, value, least in (("steps", steps, 1), ("folds", folds, 2), ("seed", seed, 0)):
            checked_count(name, value, least)
        split, labels = fit_split(store, fit)
        method, tried = _method_and_poolings(split, method, poolings)
        goal, prior = _goal(store, metric, target_prior)
        limit = Limit(checked_costs(store, cost, split.present))
        if not split.present.all():
            warn(
                f"Split {split.name!r} lacks {listing(store.models.index[~split.present])}, which cannot "
                f"be chosen."
            )
        if prior is None:
            long_tail.warn_of_other_mixes(split, [split_data(store, name) for name in store.splits])
        problem = cls(
            store=store,
            split=split,
            labels=labels,
            method=method,
            poolings=tried,
            goal=goal,
            goal_name=metric if isinstance(metric, str) else goal.name,
            prior=prior,
            weights=long_tail.example_weights(split, prior, store.classes),
            folds=folds_of(split, folds, 1, seed, _MOST_OWN_FOLDS),
            limit=limit,
            steps=steps,
            seed=seed,
            resources=resources,
        )
        try_metrics([problem.aimed], [goal], resources)
        try_poolings(split, Predictors.unweighted([problem.models]), tried)
        return problem

    @cached_property
    def aimed(self) -> SplitData:
        """The split as it is scored, which is weighted to the prior."""
        if self.prior is None:
            return self.split
        return replace(self.split, columns={**self.split.columns, SAMPLE_WEIGHT: self.weights})

    @property
    def models(self) -> np.ndarray:
        """The store positions of the models that have the split. `limit` and the fits follow this order."""
        return np.flatnonzero(self.split.present)

    @property
    def unseen(self) -> np.ndarray:
        """The classes of which the split has no example."""
        return np.flatnonzero(long_tail.class_mix(self.split)[0] == 0)

    @property
    def fold_of(self) -> np.ndarray:
        return self.folds.cuts[0]

    @property
    def metrics(self) -> list[MetricSpec]:
        """The columns of a recipe's scores."""
        return [self.goal, *(METRICS[name] for name in ("accuracy", *SMOOTH) if name != self.goal.name)]

    def cost_of(self, models: np.ndarray) -> float:
        """Add up the costs of the models at these positions in the store."""
        return float(self.limit.costs[np.searchsorted(self.models, models)].sum())

    def blend(
        self,
        models: np.ndarray,
        pooling: Pooling | Stack,
        weights: np.ndarray,
        temperature: float,
        offsets: np.ndarray | float,
    ) -> Blend:
        """Build the arithmetic of a blend of the models at these positions in the store."""
        floors = np.array([reading_of(self.split.provenance(model)).log_floor for model in models])
        offsets = np.zeros(self.split.n_classes) + offsets
        return Blend(pooling, weights[:, None, None], floors[:, None, None], temperature, offsets)

    def recipe(self, models: np.ndarray, blend: Blend, scores: pd.DataFrame, note: str) -> Recipe:
        members, pooling = self.store.models.index[models].tolist(), blend.pooling
        readings = fitted_readings(self.split, models)
        mix, size = long_tail.class_mix(self.split) if self.prior is None else (self.prior, None)
        return Recipe(
            members=members,
            weights=blend.shares.ravel().tolist(),
            pooling=STACK
            if isinstance(pooling, Stack)
            else pooling.name
            if is_built_in(pooling)
            else pooling,
            parts=[part.fields() for part in pooling.parts] if isinstance(pooling, Stack) else None,
            temperature=blend.temperature,
            offsets=blend.offsets.tolist(),
            classes=self.store.classes,
            labels=class_labels(self.store),
            positive_class=self.store.positive_class,
            positive_source=positive_class_of(self.store).source if self.split.n_classes == 2 else None,
            class_mix=(mix / mix.sum()).tolist(),
            class_mix_examples=size,
            readings=dict(zip(members, readings, strict=True)),
            fit=self.split.name,
            scores=scores,
            note=note,
        )


def _method_and_poolings(
    split: SplitData, method: str | None, poolings: Poolings | None
) -> tuple[str, list[Pooling]]:
    design = Design.of(split)
    if method is None:
        method = "stack" if poolings is None and design.n_units >= _LEAST_UNITS else "greedy"
    check_name("method", method, ("stack", "greedy"))
    if method == "stack" and poolings is not None:
        raise ValueError(
            f"A stack finds its own pooling. Leave out {option('poolings')}, or use "
            f"{option('method', 'greedy')}."
        )
    if method == "stack" and design.n_units < _LEAST_UNITS:
        units = counted(design.n_units, "example" if design.groups is None else "group")
        raise ValueError(
            f"A stack is scored on folds within folds, and split {split.name!r} has only {units}. Add more, "
            f"or use {option('method', 'greedy')}."
        )
    if poolings is not None:
        return method, checked_poolings(poolings)
    # The floor under a zero is arbitrary, and it would decide a pool of logits.
    return method, [PROB] if has_zeros(split) else [LOGIT, PROB]


def _goal(
    store: LogitStore, metric: MetricLike, target_prior: long_tail.Prior | None
) -> tuple[MetricSpec, np.ndarray | None]:
    goal = checked_metric(metric, store)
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
