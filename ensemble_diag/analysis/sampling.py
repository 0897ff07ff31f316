"""Estimate the variance of metrics and of their differences, over examples and over training seeds.

`Sampler` computes the *samples* (see `inference`) of linear combinations of predictors' metrics. It uses
per-example losses or influence functions where a metric has them, and otherwise the jackknife or the
bootstrap. `Mean` adds the variance between seeds to a mean over several ensembles.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import checked_names
from ensemble_diag._progress import Progress
from ensemble_diag.analysis.context import AnalysisContext, Names, examples_of, set_apart
from ensemble_diag.analysis.inference import Design, value_and_variance
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.metrics import MetricSpec, by_path, needs_of
from ensemble_diag.analysis.recipe_scoring import by_rule
from ensemble_diag.analysis.scoring import member_shares
from ensemble_diag.engine.jobs import Arrays, Contrast, Score
from ensemble_diag.engine.outcomes import Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.builders import group_names
from ensemble_diag.ensembles.collection import distinct
from ensemble_diag.store import SplitData
from ensemble_diag.store.families import check_not_of_examples

COPIES = 4  # At most this many copies of a sweep's samples exist while a variance is computed.
_FEW_GROUPS = 100  # With at most this many groups, the jackknife replaces the other methods.
_LEAST_FREEDOM = 10  # Model effects are fitted only if this many degrees of freedom remain.


@dataclass(frozen=True)
class Sampler:
    """Computes the samples of some metrics on one labelled split."""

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
        """The memory that the samples of one linear combination take."""
        means = [metric for metric in self.metrics if metric.mean_of is not None]
        losses = needs_of(means, for_sums=True).losses if means else 0
        drawn = sum(self._method(metric) is _bootstrap for metric in self.metrics if metric.mean_of is None)
        linear = len(self.metrics) - drawn
        return 8 * (losses * self.split.n_examples + linear * self.design.n_units + drawn * self.n_boot)

    def samples(self, predictors: Predictors, coefficients: Any) -> Arrays:
        """Return (combination, sample) arrays by metric. `coefficients` is (combination, predictor)."""
        found = {
            name: self.design.samples_of_mean(values)
            for name, values in self.by_example(predictors, coefficients).items()
        }
        others = [metric for metric in self.metrics if metric.mean_of is None]
        for source, batch in by_rule(self.split, by_path(others)):
            methods = [(metric, self._method(metric)) for metric in batch]
            finish = partial(
                _combined, methods, _Draws(self.design, self.n_boot, self.seed), coefficients.tocsc()
            )
            job = Score(examples_of(self.split), needs_of(batch), finish, copies=3, adds_up=True)
            found |= sweep(source, predictors, job, self.resources, self.split.name)
        return found

    def by_example(self, predictors: Predictors, coefficients: Any) -> Arrays:
        """Return (combination, example) arrays for the metrics that are means over examples."""
        means = [metric for metric in self.metrics if metric.mean_of is not None]
        found: Arrays = {}
        for source, batch in by_rule(self.split, [means]):
            contrast = Contrast(examples_of(self.split), needs_of(batch, for_sums=True), coefficients)
            losses = sweep(source, predictors, contrast, self.resources, self.split.name)["losses"]
            found |= {metric.name: losses[:, metric.mean_of] for metric in batch}
        return found

    def _method(self, metric: MetricSpec) -> "_Method":
        if self.design.groups is not None and self.design.n_units <= _FEW_GROUPS:
            return _jackknife
        return _bootstrap if metric.influence is None else _linearised


def step_of(metric: MetricSpec, split: SplitData) -> float:
    """Estimate how far one changed prediction can move the metric, relative to its effect on accuracy.

    The result is 0 for a metric that does not count predictions. For a metric that weighs all classes
    equally, it depends on the rarest class.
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


# A method yields the positions of some of the batch's predictors with their samples, until all are done.
_Method = Callable[[MetricSpec, _Draws, Outcomes], Iterator[tuple[np.ndarray, np.ndarray]]]


def _combined(
    methods: Sequence[tuple[MetricSpec, _Method]], draws: _Draws, coefficients: Any, outcomes: Outcomes
) -> Arrays:
    """Compute the samples of a batch's predictors, and add them into the linear combinations."""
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
    """Compute samples from the metric's influence function."""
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
    """Leave out each group in turn. A metric that is undefined without some group gets no interval."""
    unit_of, count = draws.design.unit_of, draws.design.n_units
    without = np.full((len(outcomes), count), np.nan)
    for unit in range(count if count > 1 else 0):
        without[:, unit] = metric.formula(outcomes.of_examples(np.flatnonzero(unit_of != unit)))[:, 0]
    deviations = (without.mean(1, keepdims=True) - without) * np.sqrt(1 - 1 / count)
    yield np.arange(len(outcomes)), np.hstack([metric.formula(outcomes), deviations])


def _bootstrap(
    metric: MetricSpec, draws: _Draws, outcomes: Outcomes
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Resample whole units. Every batch makes the same draws, so that comparisons are paired."""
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
    defined = np.isfinite(drawn)  # A resample with no mistake, for example, has no ROC area.
    sizes = defined.sum(1, keepdims=True)
    means = drawn.sum(1, keepdims=True, where=defined) / sizes
    deviations = np.where(defined, drawn - means, 0) / np.sqrt(sizes - 1)
    yield np.arange(len(outcomes)), np.hstack([metric.formula(outcomes), deviations])


class Spread(NamedTuple):
    """The variance of a mean over ensembles, as estimated from the differences between seeds."""

    variance: Any = 0.0
    noise: Any = 0.0  # The part of `variance` that is due to the sampling of examples.
    freedom: Any = 1


@dataclass(frozen=True)
class Mean:
    """A set of ensembles whose scores are averaged.

    Its variance over seeds comes from leaving out one *unit* at a time. A unit is a model, or a set of models
    that always appear together.
    """

    ensembles: np.ndarray
    holds: Any = None  # Sparse (unit, ensemble) membership, if each unit can be left out in turn.

    @classmethod
    def of(cls, everyone: Predictors, rows: np.ndarray) -> "Mean":
        """Describe the mean over these rows. It has no units if some model is in every ensemble."""
        if len(rows) == 1:
            return cls(rows)
        own = everyone.take(rows)
        holds = (member_shares(own, own.distinct_models).T > 0).astype(float).tocsr()
        if holds.sum(1).max() == len(rows):
            return cls(rows)
        holds.sort_indices()
        units = {
            holds.indices[start:stop].tobytes(): row
            for row, (start, stop) in enumerate(pairwise(holds.indptr))
        }
        return cls(rows, holds[sorted(units.values())])

    def summands(self) -> Any:
        """Return the sparse (sum, ensemble) array that sums all ensembles, and then one side of each unit."""
        from scipy import sparse

        everyone = sparse.coo_array(np.ones((1, len(self.ensembles))))
        return everyone if self.holds is None else sparse.vstack([everyone, self._sides])

    def summarise(self, sums: Iterator[Arrays]) -> dict[str, tuple[np.ndarray, Spread]]:
        """Return the samples of the mean and its variance over seeds, by metric.

        `sums` yields the samples of each sum that `summands` defines. They are taken one at a time, because
        together they may exceed the memory.
        """
        means = {name: total / len(self.ensembles) for name, total in next(sums).items()}
        if self.holds is None:
            return {name: (mean, Spread()) for name, mean in means.items()}
        totals = {name: np.zeros_like(mean) for name, mean in means.items()}
        moves: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in means}
        for size, factor in zip(self._sides.sum(1), self._factors, strict=True):
            for name, side in next(sums).items():
                move = factor * (side / size - means[name])
                totals[name] += move
                moves[name].append(value_and_variance(move))
        found, freedom = {}, min(self.holds.shape) - 1
        for name, mean in means.items():
            values, noises = np.transpose(moves[name])
            variance = np.sum((values - values.mean()) ** 2)
            noise = np.maximum(noises.sum() - value_and_variance(totals[name])[1] / len(values), 0)
            found[name] = mean, Spread(self._scale * variance, self._scale * noise, freedom)
        return found

    @cached_property
    def _is_in_most(self) -> np.ndarray:
        return 2 * self.holds.sum(1) > len(self.ensembles)

    @cached_property
    def _sides(self) -> Any:
        """For each unit, the ensembles that hold it or those that lack it, whichever are fewer to score."""
        from scipy import sparse

        flips = sparse.csr_array(self._is_in_most[:, None]) @ sparse.csr_array(
            np.ones((1, len(self.ensembles)))
        )
        return abs(flips - self.holds)

    @cached_property
    def _factors(self) -> np.ndarray:
        """How far the mean moves when a unit is left out, relative to its side's distance from the mean."""
        held = self.holds.sum(1)
        return np.where(self._is_in_most, 1, held / (held - len(self.ensembles)))

    @cached_property
    def _scale(self) -> float:
        """The factor that makes the variance unbiased if each unit adds its own effect to its ensembles.

        For all subsets of S models, or for S ensembles with no model in common, it is the jackknife's (S - 1)
        / S. In other designs that factor would count an ensemble once for each of its members.
        """
        count, held = len(self.ensembles), self.holds.sum(1)
        without = (held - (self.holds @ self.holds.T).toarray()) / (count - held)[:, None]
        return float(np.sum((held / count) ** 2) / np.sum((without - without.mean(0)) ** 2))


def of_sampled_subsets(subsets: Sequence[np.ndarray], scores: np.ndarray, n_models: int) -> Spread:
    """Estimate how far the mean score of some subsets may be from the mean over all subsets of that size.

    Each model must be in equally many subsets. The models' additive effects then cancel, so only the
    residuals of a regression on membership count.
    """
    unseen = max(1 - len(subsets) / math.comb(n_models, len(subsets[0])), 0)
    holds = np.zeros((len(subsets), n_models))
    np.put_along_axis(holds, np.array(subsets), 1, axis=1)
    if len(subsets) < n_models + _LEAST_FREEDOM:
        holds = np.ones((len(subsets), 1))
    effects, _, rank, _ = np.linalg.lstsq(holds, scores, rcond=None)
    freedom = max(len(subsets) - int(rank), 1)
    return Spread(unseen * np.sum((scores - holds @ effects) ** 2) / freedom / len(subsets), 0.0, freedom)


def samples_of_means(
    sampler: Sampler, predictors: Predictors, scores: Any, means: Sequence[Mean]
) -> Iterator[tuple[int, dict[str, tuple[np.ndarray, Spread]]]]:
    """Yield the position of each mean that the split can score, with its samples and spread by metric.

    `scores` is a sparse (ensemble, predictor) array that defines each ensemble's score or difference.
    """
    from scipy import sparse

    absent = np.ones(len(predictors))
    absent[predictors.within(sampler.split.present)] = 0
    lacks = abs(scores) @ absent
    scored = {number: mean for number, mean in enumerate(means) if not lacks[mean.ensembles].any()}
    if not scored:
        return
    summands = sparse.block_diag([mean.summands() for mean in scored.values()], "csr")
    own = scores[np.concatenate([mean.ensembles for mean in scored.values()])]
    sums = _one_by_one(sampler, predictors, summands @ own)
    for number, mean in scored.items():
        yield number, mean.summarise(sums)


def _one_by_one(sampler: Sampler, predictors: Predictors, coefficients: Any) -> Iterator[Arrays]:
    """Yield the samples of each linear combination. Each sweep takes as many as fit in memory."""
    room = max(sampler.resources.memory // (COPIES * sampler.bytes_each), 1)
    for start in range(0, coefficients.shape[0], room):
        chunk = coefficients[start : start + room]
        used = np.unique(chunk.indices)
        samples = sampler.samples(predictors.take(used), chunk[:, used])
        for row in range(chunk.shape[0]):
            yield {name: values[row] for name, values in samples.items()}
        del samples  # This makes room for the next sweep.


def grouped(
    context: AnalysisContext, by: Names | None, taken: list[str], *, always_size: bool = True
) -> tuple[list[Mean], dict[str, Any]]:
    """Group the ensembles, and return each group's `Mean` and the coordinates of the dimension ``group``.

    Without `by`, each ensemble is its own group. Otherwise a group is the ensembles of one size that share
    the meta columns `by`. `taken` lists the names that the result already uses. A group's name includes its
    size if `always_size` is set or the sizes differ.
    """
    table = pd.DataFrame({name: values for name, (_, values) in context.resolved.coords().items()})
    if by is None:
        table = table.rename(columns={"ensemble": "group"})
        members = list(np.arange(len(table))[:, None])
    else:
        known = [*map(str, context.resolved.meta.columns), "size"]
        check_not_of_examples(context.store, by, known)
        chosen = [] if isinstance(by, list | tuple) and not by else checked_names("meta column", by, known)
        columns = [*(column for column in chosen if column != "size"), "size"]
        keys, is_recipe = pd.MultiIndex.from_frame(table[columns]).to_numpy().copy(), context.served.flags
        keys[is_recipe] = np.flatnonzero(is_recipe)  # Each recipe is a group of its own.
        number = pd.factorize(keys)[0]
        members = np.split(np.argsort(number, kind="stable"), np.cumsum(np.bincount(number))[:-1])
        firsts = [rows[0] for rows in members]
        own_names, table = table["ensemble"].to_numpy()[firsts], table.iloc[firsts][columns]
        with_size = always_size or len(columns) == 1 or table["size"].nunique() > 1
        values = [
            [*row[:-1], f"size{row[-1]}"] if with_size else row[:-1] for row in table.itertuples(index=False)
        ]
        for place in np.flatnonzero(is_recipe[firsts]):
            values[place] = [own_names[place]]
        table["group"] = distinct(group_names(values))
    coords = {str(name): ("group", values.to_numpy()) for name, values in table.items()}
    coords = set_apart(coords, [*taken, "ensembles"])
    coords["ensembles"] = "group", np.array([len(rows) for rows in members])
    return [Mean.of(context.ensembles, rows) for rows in members], coords
