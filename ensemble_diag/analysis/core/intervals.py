"""The 95% interval of a group's mean difference, over examples and over seeds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag.analysis.core.metrics import Metric
from ensemble_diag.analysis.core.resampling import value_and_variance
from ensemble_diag.analysis.core.scoring import member_shares
from ensemble_diag.engine.predictors import Predictors

LEVEL = 0.05
_ROUNDING = 1e-6  # a smaller difference is the kernels' own, and is given as 0
_NORMAL = 1e9  # degrees of freedom at which Student's distribution is the normal one


@dataclass(frozen=True)
class Group:
    """Ensembles whose differences are averaged."""

    ensembles: np.ndarray
    holds: Any  # sparse (model, ensemble) if each model can be left out in turn, or else None

    @classmethod
    def of(cls, everyone: Predictors, rows: np.ndarray) -> "Group":
        if len(rows) == 1:
            return cls(rows, None)
        own = everyone.take(rows)
        holds = (member_shares(own, own.distinct_models).T > 0).astype(float).tocsr()
        return cls(rows, holds if holds.sum(1).max() < len(rows) else None)

    @property
    def n_sums(self) -> int:
        return 1 if self.holds is None else 1 + self.holds.shape[0]

    def summands(self) -> Any:
        """Sparse (sum, ensemble): all the ensembles, then those that hold each model."""
        from scipy import sparse

        everyone = sparse.coo_array(np.ones((1, len(self.ensembles))))
        return everyone if self.holds is None else sparse.vstack([everyone, self.holds])

    def estimate(self, metric: Metric, sums: np.ndarray) -> tuple[float, float, float]:
        """From the samples of those sums: the mean difference, its variance and the degrees of freedom."""
        difference, variance = value_and_variance(metric, sums[0] / len(self.ensembles))
        if self.holds is None:
            return float(difference), float(variance), _NORMAL
        without = (sums[0] - sums[1:]) / (len(self.ensembles) - self.holds.sum(1))[:, None]
        spread, noise = value_and_variance(metric, without - without.mean(0))
        models = len(without)
        # The plain jackknife would count the examples' noise a second time.
        over_seeds = np.maximum((models - 1) / models * np.sum(spread**2 - noise), 0)
        variance = variance + over_seeds
        freedom = (models - 1) * (variance / over_seeds) ** 2 if over_seeds > 0 else _NORMAL
        return float(difference), float(variance), min(freedom, _NORMAL)


def intervals(estimates: np.ndarray) -> dict[str, np.ndarray]:
    """`estimates` holds what `Group.estimate` returns, along its last axis."""
    from scipy.special import stdtr, stdtrit

    difference, variance, freedom = np.moveaxis(estimates, -1, 0)
    difference = np.where(np.abs(difference) < _ROUNDING, 0, difference)
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = 2 * stdtr(freedom, -np.abs(difference) / np.sqrt(variance))
    margin = stdtrit(freedom, 1 - LEVEL / 2) * np.sqrt(variance)
    return {
        "difference": difference,
        "ci_low": difference - margin,
        "ci_high": difference + margin,
        "p_value": np.where(difference == 0, 1, p_value),
    }
