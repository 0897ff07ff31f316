"""The variance of a group's mean difference, over examples and over the seeds of its models."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag.analysis.core.inference import NORMAL, Evidence, discordant_rows
from ensemble_diag.analysis.core.metrics import MetricSpec
from ensemble_diag.analysis.core.resampling import value_and_variance
from ensemble_diag.analysis.core.scoring import member_shares
from ensemble_diag.engine.predictors import Predictors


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

    def estimate(self, metric: MetricSpec, sums: np.ndarray) -> Evidence:
        """From the samples of those sums."""
        samples = sums[0] / len(self.ensembles)
        difference, variance = value_and_variance(metric, samples)
        discordant = np.nan if metric.mean_of is None else discordant_rows(metric.name, samples)
        if self.holds is None:
            return Evidence(difference, variance, NORMAL, discordant)
        without = (sums[0] - sums[1:]) / (len(self.ensembles) - self.holds.sum(1))[:, None]
        spread, noise = value_and_variance(metric, without - without.mean(0))
        models = len(without)
        # The plain jackknife would count the examples' noise a second time.
        over_seeds = np.maximum((models - 1) / models * np.sum(spread**2 - noise), 0)
        variance = variance + over_seeds
        freedom = (models - 1) * (variance / over_seeds) ** 2 if over_seeds > 0 else NORMAL
        return Evidence(difference, variance, min(freedom, NORMAL), discordant)
