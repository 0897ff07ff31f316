"""The samples of linear combinations of predictors' metrics, each by the best method that the metric has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ensemble_diag._progress import Progress
from ensemble_diag.analysis.core.context import examples_of
from ensemble_diag.analysis.core.design import Design
from ensemble_diag.analysis.core.long_tail import class_mix
from ensemble_diag.analysis.core.metrics import MetricSpec, by_path, needs_of
from ensemble_diag.engine.jobs import Arrays, Contrast, Score
from ensemble_diag.engine.outcomes import Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.store import SplitData

COPIES = 4  # of a sweep's samples, at most, while batches are added up and a variance is taken
_FEW_GROUPS = 100  # up to this many, each is left out in turn


@dataclass(frozen=True)
class Sampler:
    """Of one labelled split."""

    split: SplitData
    metrics: Sequence[MetricSpec]
    resources: Resources
    n_boot: int = 1000
    seed: int = 0

    @cached_property
    def design(self) -> Design:
        return Design.for_intervals(self.split)

    @property
    def bytes_each(self) -> int:
        """Of one combination's samples."""
        means = [metric for metric in self.metrics if metric.mean_of is not None]
        losses = needs_of(means, for_sums=True).losses if means else 0
        drawn = sum(self._method(metric) is _bootstrap for metric in self.metrics if metric.mean_of is None)
        linear = len(self.metrics) - drawn
        return 8 * (losses * self.split.n_examples + linear * self.design.n_units + drawn * self.n_boot)

    def samples(self, predictors: Predictors, coefficients: Any) -> Arrays:
        """(combination, sample) for each metric. `coefficients` is sparse, (combination, predictor)."""
        by_example = self.by_example(predictors, coefficients)
        found = {name: self.design.samples_of_mean(values) for name, values in by_example.items()}
        for lot in by_path(metric for metric in self.metrics if metric.mean_of is None):
            methods = [(metric, self._method(metric)) for metric in lot]
            finish = partial(
                _combined, methods, _Draws(self.design, self.n_boot, self.seed), coefficients.tocsc()
            )
            job = Score(examples_of(self.split), needs_of(lot), finish, copies=3, adds_up=True)
            found |= sweep(self.split, predictors, job, self.resources, self.split.name)
        return found

    def by_example(self, predictors: Predictors, coefficients: Any) -> Arrays:
        """(combination, example) for each metric that is a mean over examples."""
        if not (means := [metric for metric in self.metrics if metric.mean_of is not None]):
            return {}
        contrast = Contrast(examples_of(self.split), needs_of(means, for_sums=True), coefficients)
        losses = sweep(self.split, predictors, contrast, self.resources, self.split.name)["losses"]
        return {metric.name: losses[:, metric.mean_of] for metric in means}

    def _method(self, metric: MetricSpec) -> "_Method":
        if self.design.groups is not None and self.design.n_units <= _FEW_GROUPS:
            return _jackknife
        return _bootstrap if metric.influence is None else _linearised


def step_of(metric: MetricSpec, split: SplitData) -> float:
    """About how far one changed decision can move the metric, against what it would do to accuracy.

    It is 0 for a metric that does not count decisions. One that weighs classes alike hangs on the rarest.
    """
    if metric.is_rate or not metric.defined_for_votes or split.labels is None:
        return float(metric.is_rate)
    mix, _ = class_mix(split)
    return max(0.5 / (np.count_nonzero(mix) * mix[mix > 0].min()), 1)


@dataclass(frozen=True)
class _Draws:
    design: Design
    n_boot: int
    seed: int


# Gives the places of some predictors of the batch, and their samples, until all have had their turn.
_Method = Callable[[MetricSpec, _Draws, Outcomes], Iterator[tuple[np.ndarray, np.ndarray]]]


def _combined(
    methods: Sequence[tuple[MetricSpec, _Method]], draws: _Draws, coefficients: Any, outcomes: Outcomes
) -> Arrays:
    found: Arrays = {}
    for metric, method in methods:
        for places, samples in method(metric, draws, outcomes):
            if metric.name not in found:
                found[metric.name] = np.zeros((coefficients.shape[0], samples.shape[1]))
            own = coefficients[:, outcomes.rows[places]].tocsr()
            touched = np.flatnonzero(np.diff(own.indptr))
            found[metric.name][touched] += own[touched] @ samples
    return found


def _linearised(
    metric: MetricSpec, draws: _Draws, outcomes: Outcomes
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    values, influence = metric.formula(outcomes)[:, 0], metric.influence
    assert influence is not None

    def of(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore", divide="ignore"):
            return places, draws.design.samples(
                values[places], np.array([influence(outcomes, row) for row in places])
            )

    step = max(2**18 // len(outcomes.examples), 1)
    return outcomes.workers.map(of, np.split(np.arange(len(outcomes)), range(step, len(outcomes), step)))


def _jackknife(
    metric: MetricSpec, draws: _Draws, outcomes: Outcomes
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A metric that is undefined without some group rests on that one alone, and gets no interval."""
    unit_of, count = draws.design.unit_of, draws.design.n_units
    without = np.full((len(outcomes), count), np.nan)
    for unit in range(count if count > 1 else 0):
        without[:, unit] = metric.formula(outcomes.of_examples(np.flatnonzero(unit_of != unit)))[:, 0]
    deviations = (without.mean(1, keepdims=True) - without) * np.sqrt(1 - 1 / count)
    yield np.arange(len(outcomes)), np.hstack([metric.formula(outcomes), deviations])


def _bootstrap(
    metric: MetricSpec, draws: _Draws, outcomes: Outcomes
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Whole units are drawn. Every batch makes the same draws, which is what pairs them."""
    rng, design = np.random.default_rng(draws.seed), draws.design
    drawn, count = np.full((len(outcomes), draws.n_boot), np.nan), design.n_units
    with Progress("resampling", draws.n_boot) as progress:
        for draw in range(draws.n_boot if count > 1 else 0):
            rows = rng.integers(count, size=count)
            if not design.is_simple:
                times = np.bincount(rows, minlength=count + 1)[design.unit_of]
                rows = np.repeat(np.arange(design.n_examples), times)
            drawn[:, draw] = metric.formula(outcomes.of_examples(rows))[:, 0]
            progress.update()
    defined = np.isfinite(drawn)  # a resample with no mistake has no area
    sizes = defined.sum(1, keepdims=True)
    deviations = np.where(defined, drawn - drawn.sum(1, keepdims=True, where=defined) / sizes, 0) / np.sqrt(
        sizes - 1
    )
    yield np.arange(len(outcomes)), np.hstack([metric.formula(outcomes), deviations])
