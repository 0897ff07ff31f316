"""The inputs of a selection: the data, the metric, the folds and the limits on cost.

`Problem.checked` validates the options of `select` and `frontier` before any fitting starts. The rest of the
package reads them from the resulting `Problem`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, check_name, checked_count, counted, listing, option, warn
from ensemble_diag.analysis import long_tail
from ensemble_diag.analysis.context import try_metrics, try_poolings
from ensemble_diag.analysis.folds import DEFAULT_FOLDS, Folds, folds_of
from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.masks import fitted_readings
from ensemble_diag.analysis.metric_names import MetricLike, checked_metric
from ensemble_diag.analysis.metrics import METRICS, MetricSpec
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import LOGIT, PROB, Pooling, Poolings, checked_poolings, is_built_in
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.arithmetic import STACK, Blend, Stack
from ensemble_diag.recipes.model_costs import Cost, checked_costs
from ensemble_diag.records import GROUPS, SAMPLE_WEIGHT
from ensemble_diag.store import LogitStore, SplitData, split_data
from ensemble_diag.store.access import class_labels, label_type_of, positive_class_of
from ensemble_diag.store.clusters import find_clusters
from ensemble_diag.store.default_splits import fit_split
from ensemble_diag.store.floors import has_zeros
from ensemble_diag.store.ingestion import reading_of

_ROUNDING = 1 + 1e-9  # This tolerance lets costs of 0.1 and 0.2 fit a budget of 0.3.
PROPER_LOSSES = ("nll", "brier")
_MOST_OWN_FOLDS = 10  # A stack's fits grow with the square of the number of folds.
_LEAST_UNITS = 4  # A stack needs this many examples or groups for nested cross-validation.


@dataclass(frozen=True, eq=False)
class Limit:
    """Limits on a blend's cost and number of members. Models are identified by their position in `costs`."""

    costs: np.ndarray
    budget: float = np.inf
    most: float = np.inf  # The largest number of different models.

    @property
    def is_open(self) -> bool:
        """Whether a blend of all the models is within the limits."""
        return self.allows(np.arange(len(self.costs)))

    def allows(self, members: np.ndarray | list[int]) -> bool:
        """Say whether a blend of these distinct models is within the limits."""
        return len(members) <= self.most and self.costs[members].sum() <= self.budget * _ROUNDING

    def can_add(self, picks: np.ndarray) -> np.ndarray:
        """Say for each model whether it can join `picks`, either again or for the first time."""
        is_member = np.bincount(picks, minlength=len(self.costs)) > 0
        fits = self.costs[is_member].sum() + self.costs <= self.budget * _ROUNDING
        return is_member | (fits & (is_member.sum() < self.most))

    def affordable(self, cap: float) -> np.ndarray:
        """Say for each model whether it costs at most `cap`."""
        return self.costs <= cap * _ROUNDING

    def filled(self, members: np.ndarray, ranked: np.ndarray) -> np.ndarray:
        """Add to `members` each of `ranked` in turn for which there is still room."""
        if self.allows(everyone := np.union1d(members, ranked)):
            return everyone
        chosen = members.tolist()
        for model in ranked.tolist():
            if model not in chosen and self.allows([*chosen, model]):
                chosen.append(model)
        return np.sort(chosen)


@dataclass(frozen=True, eq=False)
class Problem:
    """The validated options of one selection, and the split that it is fitted on."""

    store: LogitStore
    split: SplitData
    labels: np.ndarray
    method: str
    poolings: list[Pooling]  # The poolings that a simple blend may use.
    goal: MetricSpec  # The metric that is computed. Balanced accuracy is accuracy under a uniform prior.
    goal_name: str  # The name of the metric that the user asked for.
    prior: np.ndarray | None  # The target class mix, if there is one.
    weights: np.ndarray  # Each example's sample weight, reweighted to the target class mix.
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
        """Validate the options, which are those of `select`, and cut the folds."""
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
            folds=_folds(split, folds, seed),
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
        """The split that scores are computed on, whose examples are reweighted to the target class mix."""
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
        """The fold of each example."""
        return self.folds.cuts[0]

    @property
    def metrics(self) -> list[MetricSpec]:
        """The metrics that `Recipe.scores` lists, starting with the goal."""
        return [
            self.goal,
            *(METRICS[name] for name in ("accuracy", *PROPER_LOSSES) if name != self.goal.name),
        ]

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
        """Package a fitted blend with everything that serving needs to know about the store."""
        members, pooling = self.store.models.index[models].tolist(), blend.pooling
        readings = fitted_readings(self.split, models)
        mix, size = long_tail.class_mix(self.split) if self.prior is None else (self.prior, None)
        stored_pooling: str | Pooling = STACK
        if not isinstance(pooling, Stack):
            stored_pooling = pooling.name if is_built_in(pooling) else pooling
        return Recipe(
            members=members,
            weights=blend.shares.ravel().tolist(),
            pooling=stored_pooling,
            parts=[part.fields() for part in pooling.parts] if isinstance(pooling, Stack) else None,
            temperature=blend.temperature,
            offsets=blend.offsets.tolist(),
            classes=self.store.classes,
            labels=class_labels(self.store),
            label_type=label_type_of(self.store, self.split),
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
    """Resolve the defaults of `method` and `poolings`, and refuse combinations that cannot work."""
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
            f"A stack needs nested cross-validation, but split {split.name!r} has only {units}. Add more, "
            f"or use {option('method', 'greedy')}."
        )
    if poolings is not None:
        return method, checked_poolings(poolings)
    # A zero probability is stored as an arbitrary floor, which would dominate an average of logits.
    return method, [PROB] if has_zeros(split) else [LOGIT, PROB]


def _folds(split: SplitData, count: int, seed: int) -> Folds:
    """Cut the folds. Detected clusters stay whole, or a blend would get credit for learning their quirks."""
    if split.folds is not None or not (clusters := find_clusters(split)):
        return folds_of(split, count, 1, seed, _MOST_OWN_FOLDS)
    if clusters.blocks is not None:
        fold_of = clusters.runs(count)
        return Folds([fold_of], f"{fold_of.max() + 1} folds that keep {clusters.description} whole")
    [fold_of] = folds_of(
        replace(split, columns={**split.columns, GROUPS: clusters.cluster_of}), count, 1, seed
    ).cuts
    return Folds([fold_of], f"{fold_of.max() + 1} random folds that keep {clusters.description} whole")


def _goal(
    store: LogitStore, metric: MetricLike, target_prior: long_tail.Prior | None
) -> tuple[MetricSpec, np.ndarray | None]:
    """Return the metric to compute and the target class mix."""
    goal = checked_metric(metric, store)
    if goal.own and goal.name in ("accuracy", *PROPER_LOSSES, "gap", "ci_low", "ci_high"):
        raise ValueError(
            f"A recipe's scores have a column {goal.name!r} already. Give your metric another name."
        )
    if goal.name in ("recall", "precision") and not goal.own:
        trivial = "every example" if goal.name == "recall" else "almost no example"
        instead = advice_for(
            python=f"recipe.with_threshold(store, {goal.name}=0.9)",
            command=f"`ensemble-diag thresholds --{goal.name} 0.9`",
        )
        raise ValueError(
            f"{option('metric', goal.name)} alone is best met by calling {trivial} positive. Select with the "
            f"default metric and then set a target, as in {instead}, or use {option('metric', 'binary_f1')}."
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


def checked_budget(budget: Any, costs: np.ndarray) -> float:
    """Return the budget as a number, which is infinite if none was given."""
    if budget is None:
        return np.inf
    if (
        not isinstance(budget, Real)
        or isinstance(budget, bool)
        or not costs.min() <= float(budget) * _ROUNDING
    ):
        raise ValueError(
            f"{option('budget')} must be a number that pays for some model, not {budget!r}. "
            f"The cheapest costs {costs.min():g}."
        )
    return float(budget)
