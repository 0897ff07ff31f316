"""The report's numbers with their intervals, and the verdict on whether a difference is clear and matters."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import xarray as xr

from ensemble_diag.analysis import inference
from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.metrics import METRICS, MetricSpec
from ensemble_diag.analysis.sampling import Spread, step_of
from ensemble_diag.store import SplitData

FEW = 30  # With fewer examples than this, nothing is fitted and a mean gets no interval.
# A difference in accuracy is negligible if it is below both MOST_ACCURACY and SHARE_OF_ERRORS times the error
# rate. A difference in a loss is negligible if it is below SHARE_OF_LOSS times that loss.
MOST_ACCURACY, SHARE_OF_ERRORS, SHARE_OF_LOSS = 0.005, 0.05, 0.02
_LEAST_MARGIN = 0.001  # This keeps the margin above rounding error when the predictions are almost perfect.


class Verdict(Enum):
    BETTER = auto()
    WORSE = auto()
    NEGLIGIBLE = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class ReportedValue:
    """A number with its 95% interval, whose ends are NaN if there are too few examples."""

    value: float
    low: float
    high: float

    @classmethod
    def of_mean(cls, values: np.ndarray, design: Design) -> "ReportedValue":
        evidence = inference.Estimate.of(design.samples_of_mean(values), design)
        return cls(*_shown(inference.interval(evidence, False, design.effective_size), len(values)))

    @classmethod
    def of_samples(cls, metric: MetricSpec, samples: np.ndarray, design: Design) -> "ReportedValue":
        evidence = inference.Estimate.of(samples, design)
        low, high = inference.score_interval(evidence, metric.is_rate, metric.range, design.effective_size)
        return cls(
            *_shown({"difference": np.array(samples[0]), "ci_low": low, "ci_high": high}, design.n_examples)
        )

    @classmethod
    def of_rate(cls, right: np.ndarray, design: Design) -> "ReportedValue":
        evidence = inference.Estimate.of(design.samples_of_mean(right), design)
        if design.groups is None:  # One example is enough for Wilson's interval.
            evidence = evidence._replace(variance=np.nan_to_num(evidence.variance))
        low, high = inference.rate_interval(evidence, design.effective_size)
        return cls(float(evidence.difference), float(low), float(high))


@dataclass(frozen=True)
class Change(ReportedValue):
    """The difference in a metric between two predictors. `before` is the score that is subtracted."""

    metric: str
    before: float
    rises: bool | None = None  # Whether higher is better, for a metric that is not built in.

    @classmethod
    def of_pair(cls, metric: MetricSpec, after: np.ndarray, before: np.ndarray, split: SplitData) -> "Change":
        """Compare two predictors by their samples, as `Sampler` gives them."""
        design = Design.for_intervals(split)
        evidence = inference.Estimate.of(after - before, design, is_rate=metric.is_rate)
        found = inference.interval(evidence, step_of(metric, split), design.effective_size)
        return cls(*_shown(found, design.n_examples), metric.name, float(before[0]), metric.higher_is_better)

    @classmethod
    def paired(
        cls, metric: str, after: np.ndarray, before: np.ndarray, design: Design, drawn: Spread | None = None
    ) -> "Change":
        """Compare two predictors by their values on each example.

        `drawn` adds the variance that comes from drawing ensembles at random.
        """
        is_rate = METRICS[metric].is_rate
        evidence = inference.Estimate.of(design.samples_of_mean(after - before), design, is_rate=is_rate)
        if drawn:
            evidence = evidence.plus(drawn.variance, drawn.freedom)
        found = inference.interval(evidence, is_rate, design.effective_size)
        return cls(*_shown(found, len(after)), metric, float(np.average(before, weights=design.weights)))

    @classmethod
    def compared(cls, cell: xr.Dataset, before: float, n_examples: int) -> "Change":
        """Read one cell of the result of `compare`."""
        return cls(*_shown(cell, n_examples), cell["metric"].item(), before)

    @classmethod
    def between(cls, after: ReportedValue, before: ReportedValue) -> "Change":
        """Compare accuracies on different examples, by the method of Newcombe (1998)."""
        value = after.value - before.value
        low = value - np.hypot(after.value - after.low, before.high - before.value)
        high = value + np.hypot(after.high - after.value, before.value - before.low)
        return cls(value, low, high, "accuracy", before.value)

    @property
    def after(self) -> float:
        return self.before + self.value

    @property
    def margin(self) -> float:
        """The largest difference that is too small to matter."""
        if self.metric in METRICS and METRICS[self.metric].higher_is_better:  # These all have a maximum of 1.
            return max(min(MOST_ACCURACY, SHARE_OF_ERRORS * (1 - self.before)), _LEAST_MARGIN)
        return max(SHARE_OF_LOSS * abs(self.before), _LEAST_MARGIN)

    @property
    def higher_is_better(self) -> bool:
        return bool(METRICS[self.metric].higher_is_better) if self.rises is None else self.rises

    @property
    def verdict(self) -> Verdict:
        if -self.margin < self.low and self.high < self.margin:
            return Verdict.NEGLIGIBLE
        words = Verdict.BETTER, Verdict.WORSE, Verdict.UNCLEAR
        return inference.verdict(self.low, self.high, self.higher_is_better, words).item()

    @property
    def is_clear(self) -> bool:
        return self.verdict in (Verdict.BETTER, Verdict.WORSE)

    @property
    def is_slight(self) -> bool:
        """Whether the estimate is too small to matter, although its interval may not be."""
        return abs(self.value) < self.margin

    @property
    def is_behind(self) -> bool:
        """Whether the estimate is worse, however slightly."""
        return self.value < 0 if self.higher_is_better else self.value > 0


Changes = dict[str, Change]  # The keys are metrics, or the names of rivals.


def _shown(found: xr.Dataset | dict[str, np.ndarray], n_examples: int) -> tuple[float, float, float]:
    value, low, high = (found[name].item() for name in ("difference", "ci_low", "ci_high"))
    return (value, low, high) if n_examples >= FEW else (value, np.nan, np.nan)
