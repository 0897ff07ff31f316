"""The models, splits and goal of one report, and the results that several of its questions share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import adding, listing, option, warn
from ensemble_diag.analysis.calibration import calibrate
from ensemble_diag.analysis.context import Names, try_metrics
from ensemble_diag.analysis.evaluation import evaluate
from ensemble_diag.analysis.folds import cut
from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.metric_names import MetricLike, checked_metric
from ensemble_diag.analysis.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.ranking import leaderboard
from ensemble_diag.analysis.sampling import Sampler
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.ensembles import Ensembles, families
from ensemble_diag.poolings import PROB, checked_pooling
from ensemble_diag.recipes.model_costs import Cost, checked_costs
from ensemble_diag.reporting.estimates import FEW, Change, Verdict
from ensemble_diag.store import LogitStore, SplitData, family_ids, split_data
from ensemble_diag.store.default_splits import first_to_fit, first_to_report, fit_split, is_for_fitting
from ensemble_diag.store.floors import default_pooling, has_zeros, other_floors, with_floor
from ensemble_diag.store.ingestion import zeros_below

MEASURES = ("accuracy", "nll", "brier")
POOLINGS = ("logit", "prob")
MOST_FAMILIES = 6  # Tables and figures show only the largest families.
FEW_GROUPS = 4  # With fewer groups, half of them could not be cross-validated.
RESAMPLES = 200  # The bootstrap resamples for a metric whose variance has no formula.
SKEWED = 2  # There is a tail if the largest training count is this many times the smallest.
_NO_DIVERSITY = 1e-6  # This many nats are about what float32 rounding leaves between copies.
_UNEVEN = 0.05  # Classes are unbalanced beyond this total variation from equal shares, after sampling error.


class MissingInput(Enum):
    """The input that a question lacks, and so cannot be answered."""

    LABELS = auto()
    SECOND_MODEL = auto()
    THIRD_MODEL = auto()
    EXAMPLES = auto()
    GROUPS = auto()
    HALVES = auto()
    BOTH_CLASSES = auto()
    MISTAKES = auto()
    TRAIN_COUNTS = auto()
    SKEW = auto()
    TAIL_EXAMPLES = auto()
    SECOND_SPLIT = auto()


@dataclass(frozen=True, eq=False)
class Scope:
    """What a report is about. Its shared results are computed once, when they are first needed."""

    store: LogitStore  # It holds only the models that the report is about.
    reference: SplitData  # The split that is scored.
    fit: SplitData  # The split on which choices are made. It is the reference if no other is suitable.
    family: list[str]
    resources: Resources
    metric: MetricLike
    goal: MetricSpec
    cost: Cost
    example_ids: bool  # Whether the page may name examples and their groups.

    @classmethod
    def of(
        cls,
        store: LogitStore,
        reference: str | None = None,
        fit: str | None = None,
        family: Names | None = None,
        metric: MetricLike = "nll",
        cost: Cost = None,
        example_ids: bool = True,
        **machine: Any,
    ) -> "Scope":
        """Check the options of `report`, and choose the splits to score and to fit on."""
        resources = Resources.checked(**machine)
        if not store.splits:
            raise ValueError(f"The store holds no predictions yet. Add some with {adding()}.")
        if fit is not None:
            fit_split(store, fit)
        _, columns = family_ids(store, family if family is None or isinstance(family, str) else list(family))
        scored = split_data(store, first_to_report(store, fit) if reference is None else reference)
        left_out = store.models.index[~scored.present].tolist()
        if left_out:
            warn(
                f"These models have no predictions on {scored.name!r}, and are left out: {listing(left_out)}."
            )
            store = store.sel(model=store.models.index[scored.present])
            scored = split_data(store, scored.name)
        # A column that all models share would only lengthen the families' names.
        models = store.models
        columns = [name for name in columns if name in models and models[name].nunique(dropna=False) > 1]
        fitted, goal = _fitted_on(store, fit, scored), checked_metric(metric, store)
        checked_costs(store, cost, scored.present)
        try_metrics([scored, fitted], [goal], resources)
        return cls(store, scored, fitted, columns, resources, metric, goal, cost, example_ids)

    def without(self, models: Sequence[str]) -> "Scope":
        """Return the scope of a report that leaves out these models."""
        store = self.store.sel(model=self.store.models.index.drop(list(models)))
        reference, fit = (split_data(store, split.name) for split in (self.reference, self.fit))
        return replace(self, store=store, reference=reference, fit=fit)

    @property
    def n_models(self) -> int:
        return len(self.reference.present)

    @cached_property
    def design(self) -> Design:
        return Design.for_intervals(self.reference)

    @cached_property
    def first_half(self) -> np.ndarray:
        """A mask of the reference examples on which thresholds are fitted. They are measured on the rest."""
        return cut(self.reference, 2, seed=0) == 0

    @property
    def has_own_fit(self) -> bool:
        return self.fit.name != self.reference.name

    @property
    def machine(self) -> dict[str, Any]:
        """The options `n_jobs`, `memory` and `client`, which are passed to every analysis."""
        resources = self.resources
        return {"n_jobs": resources.threads, "memory": resources.memory, "client": resources.client}

    @property
    def local(self) -> dict[str, Any]:
        """The options of `machine` without the Dask client, which cannot read a store in memory."""
        return self.machine | {"client": None}

    @property
    def cost_unit(self) -> str:
        return self.cost if isinstance(self.cost, str) else "models" if self.cost is None else "cost"

    @cached_property
    def costs(self) -> np.ndarray:
        return checked_costs(self.store, self.cost, self.reference.present)

    def cost_of(self, models: Sequence[str]) -> float:
        return float(self.costs[self.store.models.index.get_indexer(pd.Index(models))].sum())

    @cached_property
    def leaderboard(self) -> xr.Dataset:
        """The uncalibrated models, ranked by the goal metric on the reference split."""
        return leaderboard(self.store, metric=self.metric, n_boot=RESAMPLES, **self.options).isel(split=0)

    @cached_property
    def nll_by_model(self) -> pd.Series:
        """Each model's NLL on the reference split."""
        alone = np.arange(self.n_models)[:, None]
        result = evaluate(self.store, alone, metrics="nll", poolings="logit", **self.options)
        return pd.Series(result["nll"].values.ravel(), self.store.models.index)

    @cached_property
    def average_scores(self) -> Arrays:
        """The scores of the unweighted average of all models on each example of the reference split."""
        return ensemble_scores(self, self.pooling)

    @cached_property
    def member_scores(self) -> Arrays:
        """The models' mean scores on each example of the reference split."""
        return member_scores(self, self.reference)

    @property
    def options(self) -> dict[str, Any]:
        """The options of an analysis of the reference split."""
        return self.machine | {"splits": self.reference.name}

    @cached_property
    def groups(self) -> Ensembles:
        """The ensemble of all models, then each family of two or more, the largest first."""
        everyone = Ensembles({"all": self.store.models.index})
        some = sorted([*families(self.store, family=self.family).items()][:-1], key=lambda one: -len(one[1]))
        return everyone + Ensembles(dict(some)) if some else everyone

    @property
    def shown(self) -> Ensembles:
        """The groups that tables and figures have room for."""
        return self.groups[: 1 + MOST_FAMILIES]

    @cached_property
    def scores(self) -> xr.Dataset:
        """The groups' scores on the reference split, by ensemble and pooling."""
        return evaluate(self.store, self.groups, metrics=[*MEASURES, "ece"], **self.options).isel(split=0)

    @cached_property
    def pooling(self) -> str:
        """The pooling of the plain average in the explanation: the one with the lower NLL on the fit split.

        It is ``prob`` if a model has exact zeros, since the NLL of ``logit`` then depends on their floor.
        """
        if self.fit.labels is None or default_pooling(self.store) is PROB:
            return "prob"
        options: dict[str, Any] = {"splits": self.fit.name, "metrics": "nll", "poolings": POOLINGS}
        logit, prob = evaluate(self.store, self.groups[:1], **options, **self.machine)["nll"].values.ravel()
        return "logit" if logit < prob else "prob"

    @property
    def are_copies(self) -> bool:
        """Whether the models have almost no diversity, so that no number of examples could show a gain."""
        nll = self.scores["nll"].sel(ensemble="all")
        return float(nll.sel(pooling="single")) - float(nll.sel(pooling="logit")) < _NO_DIVERSITY

    @property
    def skew(self) -> float:
        """The largest training count divided by the smallest."""
        counts = self.store.train_counts
        return 1.0 if counts is None else counts.max() / max(counts.min(), 1)

    @cached_property
    def target_prior(self) -> str | None:
        """The class mix to fit for, if it is not that of the fit split.

        It is uniform if the reference split is balanced, but the training set or the fit split is not.
        """
        if not _is_balanced(self.reference) or self.goal.own:  # A user's metric may not accept weights.
            return None
        return "uniform" if self.skew >= SKEWED or not _is_balanced(self.fit) else None

    @cached_property
    def calibrated(self) -> xr.Dataset:
        """The shown groups' scores on each example, at temperatures that were fitted on other examples."""
        result = calibrate(
            self.store,
            self.shown,
            fit=self.fit.name,
            cross_fit=True,
            metrics=["nll", "ece"],
            poolings=POOLINGS,
            target_prior=self.target_prior,
            per="example",
            **self.options,
        )
        return result.isel(split=0)

    def lack(self, *needs: MissingInput) -> MissingInput | None:
        """Return the first of these needs that the store does not meet, or None."""
        met = {
            MissingInput.LABELS: lambda: self.reference.labels is not None,
            MissingInput.SECOND_MODEL: lambda: self.n_models >= 2,
            MissingInput.THIRD_MODEL: lambda: self.n_models >= 3,
            MissingInput.EXAMPLES: lambda: self.fit.n_examples >= FEW,
            MissingInput.GROUPS: lambda: (
                (design := Design.of(self.fit)).n_units >= (FEW_GROUPS if design.groups is not None else 0)
            ),
            MissingInput.HALVES: lambda: self.reference.n_examples >= 2 * FEW and self.design.n_units >= 2,
            MissingInput.MISTAKES: lambda: (
                self.calibrated["status"][0].sel(pooling=self.pooling).item() != "separable"
            ),
            MissingInput.TRAIN_COUNTS: lambda: self.store.train_counts is not None,
            MissingInput.SKEW: lambda: self.skew >= SKEWED,
            MissingInput.SECOND_SPLIT: lambda: bool(self.other_splits),
        }
        return next((need for need in needs if not met[need]()), None)

    @property
    def other_splits(self) -> list[str]:
        return [name for name in self.store.splits if name not in (self.reference.name, self.fit.name)]


def warn_of_zeros(store: LogitStore, split: SplitData) -> None:
    """Repeat the importer's warning about exact zeros, which a reader of the page has not seen."""
    if not has_zeros(split):
        return
    names = [
        name for at, name in enumerate(store.models.index) if zeros_below(split.provenance(at)) is not None
    ]
    if names:
        warn(
            f"Probabilities of exactly zero from {listing(names, most=4)} were raised to a floor, by "
            "default 1e-12. Their own NLL depends on it, and the report averages probabilities."
        )


def _is_balanced(split: SplitData) -> bool:
    if split.labels is None:
        return False
    shares, size = class_mix(split)
    noise = 2 * np.sqrt(1 / split.n_classes / size)
    return bool(np.maximum(np.abs(shares - 1 / split.n_classes) - noise, 0).sum() / 2 < _UNEVEN)


def _fitted_on(store: LogitStore, fit: str | None, reference: SplitData) -> SplitData:
    """Return the split to fit on: the one named, else a usable validation split, else the reference."""
    if fit is not None:
        split, _ = fit_split(store, fit)
        if not split.present.all():
            raise ValueError(
                f"Split {fit!r}, which {option('fit')} names, lacks "
                f"{listing(store.models.index[~split.present])}. "
                "Add their predictions, or leave those models out."
            )
        return split
    name = first_to_fit(store.splits)
    if not is_for_fitting(name) or (split := split_data(store, name)).labels is None:
        return reference
    if not split.present.all():
        warn(f"Nothing is fitted on {name!r}, which lacks {listing(store.models.index[~split.present])}.")
        return reference
    return split if split.n_examples >= FEW else reference


# Scores on each example, from which paired intervals are made.


def mean_scores(scope: Scope, predictors: Predictors, split: SplitData | None = None) -> Arrays:
    """Return each of `MEASURES` for each example, averaged over the predictors."""
    from scipy import sparse

    split = split or scope.reference
    sampler = Sampler(split, [METRICS[name] for name in MEASURES], scope.resources)
    sums = sampler.by_example(predictors, sparse.csr_array(np.ones((1, len(predictors)))))
    return {name: values[0] / len(predictors) for name, values in sums.items()}


def pooled(groups: Sequence[np.ndarray], pooling: str) -> Predictors:
    return Predictors.unweighted(groups).under([checked_pooling(pooling)])


def ensemble_scores(scope: Scope, pooling: str, split: SplitData | None = None) -> Arrays:
    """Score the unweighted average of all the models that have the split, on each example."""
    split = split or scope.reference
    return mean_scores(scope, pooled([np.flatnonzero(split.present)], pooling), split)


def member_scores(scope: Scope, split: SplitData) -> Arrays:
    """Return the mean scores of the models that have the split, on each example."""
    return mean_scores(scope, Predictors.alone(np.flatnonzero(split.present)), split)


def across_floors(
    scope: Scope, split: SplitData, change: Change, measure: Callable[[LogitStore], Change]
) -> Change:
    """Widen the interval of a difference between poolings, if its verdict depends on the floor under zeros.

    `measure` computes the same difference from a view of the store that has another floor.
    """
    if change.verdict not in (Verdict.BETTER, Verdict.WORSE) or not has_zeros(split):
        return change
    others = [measure(with_floor(scope.store, floor)) for floor in other_floors(split.n_classes)]
    if all(other.verdict == change.verdict for other in others):
        return change
    ends = [end for each in (change, *others) for end in (each.low, each.high)]
    return replace(change, low=min(ends), high=max(ends))
