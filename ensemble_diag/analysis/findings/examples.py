"""Scores on each example, from which paired intervals are made."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ensemble_diag.analysis.core.metrics import METRICS
from ensemble_diag.analysis.core.sampling import Sampler
from ensemble_diag.analysis.findings.estimates import Change, Changes, Verdict
from ensemble_diag.analysis.findings.scope import MEASURES, Scope
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.poolings import checked_pooling
from ensemble_diag.store import LogitStore, SplitData
from ensemble_diag.store.floors import has_zeros, other_floors, with_floor


def mean_scores(scope: Scope, predictors: Predictors, split: SplitData | None = None) -> Arrays:
    """Each measure by example, averaged over the predictors as they are scored, so that none is kept."""
    from scipy import sparse

    split = split or scope.reference
    sampler = Sampler(split, [METRICS[name] for name in MEASURES], scope.resources)
    sums = sampler.by_example(predictors, sparse.csr_array(np.ones((1, len(predictors)))))
    return {name: values[0] / len(predictors) for name, values in sums.items()}


def pooled(groups: Sequence[np.ndarray], pooling: str) -> Predictors:
    return Predictors.unweighted(groups).under([checked_pooling(pooling)])


def ensemble_scores(scope: Scope, pooling: str, split: SplitData | None = None) -> Arrays:
    """Of the equal ensemble of all the models that have the split."""
    split = split or scope.reference
    return mean_scores(scope, pooled([np.flatnonzero(split.present)], pooling), split)


def member_scores(scope: Scope, split: SplitData | None = None) -> Arrays:
    split = split or scope.reference
    return mean_scores(scope, Predictors.alone(np.flatnonzero(split.present)), split)


def across_floors(
    scope: Scope, split: SplitData, change: Change, measure: Callable[[LogitStore], Change]
) -> Change:
    """Widen a clear change between poolings to span other floors, if it is not as clear at each of them.

    `measure` gives the same change from a view of the store with another floor under its zeros.
    """
    if change.verdict not in (Verdict.BETTER, Verdict.WORSE) or not has_zeros(split):
        return change
    others = [measure(with_floor(scope.store, floor)) for floor in other_floors(split.n_classes)]
    if all(other.verdict == change.verdict for other in others):
        return change
    ends = [end for each in (change, *others) for end in (each.low, each.high)]
    return replace(change, low=min(ends), high=max(ends))


def changes(scope: Scope, after: Arrays, before: Arrays) -> Changes:
    return {name: Change.paired(name, after[name], before[name], scope.design) for name in MEASURES}
