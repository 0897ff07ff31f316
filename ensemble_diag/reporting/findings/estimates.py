"""Numbers with 95% intervals, and what an interval allows one to say."""

from dataclasses import dataclass
from enum import Enum, auto
from statistics import NormalDist

import numpy as np
import xarray as xr

from ensemble_diag.analysis.core.intervals import LEVEL
from ensemble_diag.analysis.core.metrics import METRICS

FEW = 30  # examples: with fewer there is no fit, and no interval for a mean
MOST_ACCURACY, SHARE_OF_ERRORS, SHARE_OF_LOSS = 0.005, 0.05, 0.02  # of a difference too small to matter
_LEAST_MARGIN = 0.001
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)


class Verdict(Enum):
    BETTER = auto()
    WORSE = auto()
    NEGLIGIBLE = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class Estimate:
    """The ends are NaN where the examples are too few."""

    value: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Estimate":
        mean = float(np.average(values, weights=weights))
        shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
        reach = _Z * float(np.linalg.norm(shares * (values - mean))) if len(values) >= FEW else np.nan
        return cls(mean, mean - reach, mean + reach)

    @classmethod
    def of_rate(cls, right: np.ndarray, weights: np.ndarray | None = None) -> "Estimate":
        """Wilson's interval, which stays honest at 0 and 1, and on few examples."""
        rate = float(np.average(right, weights=weights))
        size = len(right) if weights is None else weights.sum() ** 2 / (weights**2).sum()
        pull = _Z**2 / size
        centre, reach = rate + pull / 2, np.sqrt(pull * abs(rate * (1 - rate)) + pull**2 / 4)
        return cls(rate, (centre - reach) / (1 + pull), (centre + reach) / (1 + pull))


@dataclass(frozen=True)
class Change(Estimate):
    """A metric's value for one predictor, minus its value `before`, for another."""

    metric: str
    before: float

    @classmethod
    def paired(
        cls, metric: str, after: np.ndarray, before: np.ndarray, weights: np.ndarray | None = None
    ) -> "Change":
        """From both predictors' values on the same examples."""
        mean = Estimate.of_mean(after - before, weights)
        level = float(np.average(before, weights=weights))
        return cls._around(mean.value, mean.high - mean.value, metric, level, len(after))

    @classmethod
    def compared(cls, cell: xr.Dataset, before: float, n_examples: int) -> "Change":
        """From one cell of what `compare` gives."""
        value = cell["difference"].item()
        return cls._around(value, cell["ci_high"].item() - value, cell["metric"].item(), before, n_examples)

    @classmethod
    def between(cls, after: Estimate, before: Estimate) -> "Change":
        """Of accuracies on different examples (Newcombe 1998)."""
        value = after.value - before.value
        low = value - np.hypot(after.value - after.low, before.high - before.value)
        high = value + np.hypot(after.high - after.value, before.value - before.low)
        return cls(value, low, high, "accuracy", before.value)

    @classmethod
    def _around(cls, value: float, reach: float, metric: str, before: float, n_examples: int) -> "Change":
        if n_examples < FEW:
            reach = np.nan
        elif metric == "accuracy":  # the rule of three: seeing no difference is no proof of none
            reach = max(reach, 3 / n_examples)
        return cls(value, value - reach, value + reach, metric, before)

    @property
    def after(self) -> float:
        return self.before + self.value

    @property
    def margin(self) -> float:
        """The largest difference that is too small to matter."""
        if self.metric == "accuracy":
            return max(min(MOST_ACCURACY, SHARE_OF_ERRORS * (1 - self.before)), _LEAST_MARGIN)
        return max(SHARE_OF_LOSS * self.before, _LEAST_MARGIN)

    @property
    def verdict(self) -> Verdict:
        if -self.margin < self.low and self.high < self.margin:
            return Verdict.NEGLIGIBLE
        if self.low > 0 or self.high < 0:
            is_better = (self.value > 0) == METRICS[self.metric].higher_is_better
            return Verdict.BETTER if is_better else Verdict.WORSE
        return Verdict.UNCLEAR


Changes = dict[str, Change]  # by metric
