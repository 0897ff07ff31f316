"""Linear combinations of predictors' metrics, and how they vary when the examples are drawn again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag._progress import Progress
from ensemble_diag.analysis.core.metrics import MetricSpec, by_path, needs_of
from ensemble_diag.engine.jobs import Arrays, Contrast, Score
from ensemble_diag.engine.outcomes import Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.store import SplitData


@dataclass(frozen=True)
class Bootstrap:
    """The paired bootstrap of one split. It gives *samples*, which can be combined linearly.

    The samples of a metric that is a mean are its values for each example: its bootstrap variance is known
    exactly, and nothing is drawn. Those of another are its value, then its value on each resample.
    """

    split: SplitData
    labels: np.ndarray
    metrics: Sequence[MetricSpec]
    n_boot: int
    seed: int
    resources: Resources

    @property
    def bytes_each(self) -> int:
        """Of one combination's samples."""
        means = [metric for metric in self.metrics if metric.mean_of is not None]
        losses = needs_of(means, for_sums=True).losses if means else 0
        return 8 * (losses * len(self.labels) + (len(self.metrics) - len(means)) * (self.n_boot + 1))

    def samples(self, predictors: Predictors, coefficients: Any) -> Arrays:
        """(combination, sample) for each metric. `coefficients` is sparse, (combination, predictor)."""
        found: Arrays = {}
        if means := [metric for metric in self.metrics if metric.mean_of is not None]:
            contrast = Contrast(self.labels, needs_of(means, for_sums=True), coefficients)
            losses = sweep(self.split, predictors, contrast, self.resources, self.split.name)["losses"]
            found |= {metric.name: losses[:, metric.mean_of] for metric in means}
        for others in by_path(metric for metric in self.metrics if metric.mean_of is None):
            redraw = partial(_redraw, others, self.n_boot, self.seed)
            job = Score(self.labels, self.split.n_classes, needs_of(others), None, redraw, copies=2)
            drawn = sweep(self.split, predictors, job, self.resources, self.split.name)
            found |= {name: coefficients @ values for name, values in drawn.items()}
        return found


def value_and_variance(metric: MetricSpec, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along the last axis of what `Bootstrap.samples` gives, or of a linear combination of it."""
    if metric.mean_of is not None:
        return samples.mean(-1), samples.var(-1) / samples.shape[-1]
    drawn = np.ma.masked_invalid(samples[..., 1:])  # a resample with no mistake has no area
    return samples[..., 0], np.ma.filled(drawn.var(-1, ddof=1), np.nan)


def _redraw(metrics: Sequence[MetricSpec], n_boot: int, seed: int, outcomes: Outcomes) -> Arrays:
    """Every batch makes the same draws, which is what pairs them."""
    rng, size = np.random.default_rng(seed), outcomes.n_examples
    found = {metric.name: np.empty((len(outcomes), n_boot + 1)) for metric in metrics}
    with Progress("resampling", n_boot + 1) as progress:
        for draw in range(n_boot + 1):
            resample = outcomes.of_examples(rng.integers(size, size=size)) if draw else outcomes
            for metric in metrics:
                found[metric.name][:, draw] = metric.formula(resample)[:, 0]
            progress.update()
    return found
