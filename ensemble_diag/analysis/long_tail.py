"""Work with class frequencies: the head, medium and tail groups, logit adjustment, and target priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, check_name, listing, option, warn
from ensemble_diag.analysis.inference import Design
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.store import LogitStore, SplitData
from ensemble_diag.validation.meta import in_class_order

Prior: TypeAlias = str | Sequence[float] | np.ndarray | Mapping[str, float]

FREQUENCIES = ("head", "medium", "tail")
_MOST_LISTED = 10  # The description of a prior lists at most this many classes.
_FAR = 0.15  # Two class mixes are far apart if `_mix_distance` exceeds this.


def train_counts(store: LogitStore, needed_for: str) -> np.ndarray:
    """Return the store's training counts, or raise an error that names the option which needs them."""
    if store.train_counts is None:
        later = advice_for(
            python=", or set store.train_counts",
            command="; a store takes them through `ensemble-diag import`, with --overwrite",
        )
        raise ValueError(
            f"{needed_for} needs the number of training examples in each class, and the store has none. "
            f"Give {option('train_counts')} with the predictions{later}."
        )
    return store.train_counts


def frequency_groups(store: LogitStore, rule: str) -> list[np.ndarray]:
    """Return the positions of the head, medium and tail classes."""
    check_name(f"rule {option('frequency')}", rule, ("thirds", "thresholds"))
    counts = train_counts(store, option("per", "frequency"))
    if rule == "thirds":
        return np.array_split(np.argsort(-counts, kind="stable"), 3)
    return [np.flatnonzero(group) for group in (counts > 100, (counts >= 20) & (counts <= 100), counts < 20)]


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    """Average over the last axis, ignoring NaN. The mean of nothing is NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / np.count_nonzero(~np.isnan(values), -1)


@dataclass(frozen=True, eq=False)
class LogitAdjustment:
    """The option `tau`, which subtracts `tau * log(training frequency)` from the log-probabilities."""

    tau: float = 0
    class_offsets: np.ndarray | None = None  # What is added to each class for a tau of 1.

    @classmethod
    def of(cls, store: LogitStore, tau: float) -> "LogitAdjustment":
        """Check `tau`, and that the store has the training counts that it needs."""
        if not isinstance(tau, Real) or not np.isfinite(tau):
            raise ValueError(
                f"{option('tau')} must be a number, such as 1 for the full logit adjustment, not {tau!r}."
            )
        if not tau:
            return cls()
        counts = train_counts(store, option("tau"))
        if not counts.all():
            unseen = listing(np.array(store.classes)[counts == 0])
            raise ValueError(
                f"{option('tau')} divides by the training counts, which are 0 for {unseen}. Count them as 1."
            )
        return cls(float(tau), -np.log(counts / counts.sum()))

    @property
    def attrs(self) -> dict[str, float]:
        return {"tau": self.tau} if self.tau else {}

    def applied_to(self, predictors: Predictors) -> Predictors:
        """Return the predictors with this adjustment, which follows any temperature that they have."""
        if self.class_offsets is None:
            return predictors
        scaling = predictors.adjustment
        betas, folds = (scaling.betas, scaling.folds) if scaling else (np.ones((len(predictors), 1)), None)
        return predictors.adjusted(
            Adjustment(betas, np.full(betas.shape, self.tau), self.class_offsets, folds)
        )


def checked_prior(prior: Prior, classes: Sequence[str]) -> np.ndarray:
    """Convert "uniform", a vector or a dict by class name to a class mix that sums to 1."""
    if isinstance(prior, str):
        check_name("target_prior", prior, ["uniform"])
        return np.full(len(classes), 1 / len(classes))
    by_name = isinstance(prior, Mapping | pd.Series)
    shares = np.asarray(in_class_order("target_prior", prior, classes) if by_name else prior)
    is_vector = shares.shape == (len(classes),) and shares.dtype.kind in "fiu"
    if not is_vector or not (np.isfinite(shares) & (shares >= 0)).all() or np.count_nonzero(shares) < 2:
        raise ValueError(
            f"{option('target_prior')} must be 'uniform', or a share of 0 or more for each of the "
            f"{len(classes):,} classes, of which at least two are positive."
        )
    return shares / shares.sum()


def prior_attrs(prior: Prior | None, classes: Sequence[str]) -> dict[str, str]:
    """Return the attribute ``target_prior``, which tells tables and plots that a prior was used."""
    if prior is None:
        return {}
    shares = checked_prior(prior, classes)
    if np.allclose(shares, shares[0]):
        return {"target_prior": "uniform"}
    listed = [f"{name}: {share:.3g}" for name, share in zip(classes[:_MOST_LISTED], shares, strict=False)]
    if len(classes) > _MOST_LISTED:
        listed.append(f"and {len(classes) - _MOST_LISTED:,} more classes")
    return {"target_prior": ", ".join(listed)}


def example_weights(split: SplitData, prior: np.ndarray | None, classes: Sequence[str]) -> np.ndarray:
    """Return the split's sample weights, rescaled so that its classes have the mix `prior`."""
    labels, weights = split.labels, Design.of(split).shares * split.n_examples
    assert labels is not None
    if prior is None:
        return np.ones(len(labels)) if split.weights is None else weights
    support = np.bincount(labels, weights, len(prior))
    if absent := listing(np.array(classes)[(support == 0) & (prior > 0)]):
        if not support @ prior:
            raise ValueError(
                f"Split {split.name!r} has no example of {absent}, which are all the classes of "
                f"{option('target_prior')}. Fit on a split that has them."
            )
        warn(
            f"Split {split.name!r} has no example of {absent}, so that part of {option('target_prior')} is "
            f"left out."
        )
    return weights * len(labels) * prior[labels] / np.where(support > 0, support, 1)[labels]


def class_mix(split: SplitData) -> tuple[np.ndarray, float]:
    """Return each class's share of a labelled split's weight, and the effective number of examples."""
    assert split.labels is not None
    design = Design.of(split)
    return np.bincount(split.labels, design.shares, split.n_classes), design.effective_size


def warn_of_other_mixes(fitted: SplitData, others: Sequence[SplitData]) -> None:
    """Warn if the class mix of the fit split is far from that of a split that is scored."""
    far = [other.name for other in others if _mix_distance(fitted, other) > _FAR]
    if far:
        warn(
            f"The class mix of {fitted.name!r}, which is fitted on, is far from that of {listing(far)}. "
            f"calibrate and select take the mix to aim at as {option('target_prior')}, such as 'uniform'."
        )


def _mix_distance(first: SplitData, second: SplitData) -> float:
    """Compute the total variation between two class mixes, less what sampling error explains."""
    if first.labels is None or second.labels is None:
        return 0.0
    (mix, size), (other_mix, other_size) = class_mix(first), class_mix(second)
    noise = np.sqrt(mix / other_size + other_mix / size)
    return float(np.maximum(np.abs(mix - other_mix) - noise, 0).sum() / 2)
