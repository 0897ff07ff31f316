"""Rank models with paired tests (`leaderboard`), and measure what each member adds (`contributions`)."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_count, counted, option
from ensemble_diag.analysis.context import AnalysisContext, ColumnBreakdown, Names, check_room
from ensemble_diag.analysis.inference import (
    LEVEL,
    Estimate,
    described,
    holm_among,
    interval,
    score_interval,
    value_and_variance,
)
from ensemble_diag.analysis.long_tail import FREQUENCIES, LogitAdjustment, frequency_groups
from ensemble_diag.analysis.metric_names import MetricLike, checked_metric, under_poolings
from ensemble_diag.analysis.metrics import MetricSpec, positive_attrs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, Members, Served, weights_of
from ensemble_diag.analysis.sampling import (
    COPIES,
    Mean,
    Sampler,
    Spread,
    grouped,
    samples_of_means,
    step_of,
)
from ensemble_diag.analysis.scoring import score
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.resolved import one_ensemble
from ensemble_diag.poolings import LOGIT, VOTE, PoolingLike
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.records import SAMPLE_WEIGHT, Provenance
from ensemble_diag.store import SplitData, StoreLike, as_store
from ensemble_diag.store.access import positive_class_of

_NUMBERS = ("score", "ci_low", "ci_high", "rank", "difference", "p_value")
_BYTES_PER_PAIR = 250  # Working memory while a pair of rows is tested. Only its p-value is kept.


def leaderboard(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    by: Names | None = None,
    metric: MetricLike = "nll",
    pooling: PoolingLike | None = None,
    splits: Names | None = None,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Rank models or ensembles, and mark those that are not significantly worse than the leader.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    ensembles : Ensembles, list, dict or Recipe, optional
        What to rank, as for `evaluate`. The default is each model alone. A `Recipe` has its own row.
    by : str or list of str, optional
        Meta columns. Ensembles that share their values, such as the seeds of a method, are averaged.
    metric : str or Metric
        The metric to rank by.
    pooling : str or Pooling, optional
        How members are pooled, with the default of `predict`. A `Recipe` keeps its own pooling.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    per : str, optional
        Repeat the analysis for each ``"class"``, each ``"frequency"`` group of classes, or each value of an
        annotated column, which adds that dimension. The first two need a metric that is a mean over examples.
    frequency : {"thirds", "thresholds"}
        How ``per="frequency"`` groups the classes by training count. A group's classes count equally.
    tau : float
        The strength of a logit adjustment for the training class mix, as for `evaluate`.
    n_boot : int
        The number of bootstrap resamples, for metrics whose variance has no formula.
    seed : int
        The seed of the random draws.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        The variables are over split and group. ``score`` has a 95% interval from ``ci_low`` to ``ci_high``,
        and ``rank`` counts from 1. ``difference`` is the score minus the leader's, and ``p_value`` is that
        of the paired test. ``tied`` is true unless the p-value is below 0.05. ``seed_noise`` is true where
        the intervals and tests also cover retraining.

    Notes
    -----
    The same data choose the leader, so p-values are adjusted by Holm's method over all pairs of rows. For
    means over seeds, the variance is ``between seeds + max(0, between examples - what both count)``.

    One number is kept for each row and example, in a temporary file if they need over a quarter of
    `memory`. Another 8 bytes for each pair of rows are not bounded by `memory`.

    References
    ----------
    Hillis (2007), A comparison of denominator degrees of freedom methods for multiple observer ROC analysis.

    Examples
    --------
    >>> board = ed.leaderboard(ed.demo_store(), by="loss", splits="test")
    >>> board["rank"].sel(split="test").idxmin("group").item()
    'balanced-softmax'
    """
    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    store = as_store(store)
    if ensembles is None and store.splits:
        ensembles = {name: [name] for name in store.models.index}
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    used = context.pooling(pooling, also=[VOTE])
    [spec] = under_poolings([checked_metric(metric, context.store)], [used])
    names = [*_NUMBERS, "tied", "seed_noise"]
    means, coords = grouped(context, by, names, always_size=False)
    subgroups = _Subgroups(context, per, frequency, spec, [*names, *coords])
    predictors = LogitAdjustment.of(store, tau).applied_to(context.served.pooled(context.ensembles, [used]))
    check_room(4 * len(means) ** 2, "Rank fewer models, or their families.", copies=1)
    context.try_out([spec], [used])

    boards = [
        _rank_split(Sampler(each, [spec], context.resources, n_boot, seed), predictors, means)
        for each in subgroups
    ]
    found = {name: np.reshape([board[name] for board in boards], (*subgroups.shape, -1)) for name in _NUMBERS}
    found["tied"] = ~np.isnan(found["score"]) & ~(found["p_value"] < LEVEL)
    found["seed_noise"] = np.isfinite(found["ci_low"]) & [mean.holds is not None for mean in means]
    attrs: dict[str, Any] = {"metric": spec.name, "pooling": used.name}
    attrs |= described(context.splits, intervals=True)
    attrs |= (
        context.served.described(context.splits)
        | positive_attrs([spec])
        | LogitAdjustment.of(context.store, tau).attrs
    )
    if per is None and (
        leaders := [
            f"{str(coords['group'][1][np.nanargmin(ranks)])!r} on {split.name}"
            for ranks, split in zip(found["rank"], context.splits, strict=True)
            if np.isfinite(ranks).any()
        ]
    ):
        attrs["baseline"] = ", ".join(leaders)
    variables = {
        name: ((*subgroups.coords, "group"), values, spec.attrs if name == "score" else {})
        for name, values in found.items()
    }
    return xr.Dataset(variables, coords | subgroups.coords, attrs)


def _rank_split(sampler: Sampler, predictors: Predictors, means: Sequence[Mean]) -> Arrays:
    """Return each row's score, interval, rank and test on one split, or NaN if it cannot be scored."""
    from scipy import sparse

    [metric], board = sampler.metrics, {name: np.full(len(means), np.nan) for name in _NUMBERS}
    if sampler.split.labels is None:
        return board
    rows, spreads = list[int](), list[Spread]()
    quarter = sampler.resources.memory // 4
    leaner = replace(sampler, resources=replace(sampler.resources, memory=3 * quarter))
    identity = sparse.eye_array(len(predictors), format="csr")
    with tempfile.SpooledTemporaryFile(quarter) as file:
        samples = _SampleFile(file, quarter)
        for number, by_metric in samples_of_means(leaner, predictors, identity, means):
            own, spread = by_metric[metric.name]
            if not np.isnan(own[0]):
                samples.append(own)
                rows.append(number)
                spreads.append(spread)
        if rows:
            alone = np.array([len(means[row].ensembles) == 1 for row in rows])
            with np.errstate(invalid="ignore"):  # A score may be infinite.
                found = _rank_samples(sampler, samples, np.array(spreads, float), alone)
            for name, values in found.items():
                board[name][rows] = values
    return board


class _SampleFile:
    """The samples of a leaderboard's rows, kept in a file because together they may exceed the memory."""

    def __init__(self, file: IO[bytes], block_bytes: int) -> None:
        self._file, self._block_bytes, self._length = file, block_bytes, 0
        self.estimates: list[tuple[float, float]] = []  # The score and variance of each row.

    def append(self, samples: np.ndarray) -> None:
        score, variance = value_and_variance(samples)
        self.estimates.append((float(score), float(variance)))
        self._length = len(samples) - 1
        self._file.write(samples[1:].tobytes())

    def deviations(self, leader: int) -> Iterator[np.ndarray]:
        """Yield blocks of columns of the rows' deviations, minus the leader's.

        The subtraction avoids cancellation in the covariances of similar models.
        """
        width = max(self._block_bytes // (16 * len(self.estimates)), 1)  # Two blocks exist at a time.
        for start in range(0, self._length, width):
            block = np.empty((len(self.estimates), min(width, self._length - start)))
            for row, values in enumerate(block):
                self._file.seek(8 * (row * self._length + start))
                values[:] = np.frombuffer(self._file.read(values.nbytes))
            block -= np.nan_to_num(block[leader])
            yield block


def _rank_samples(sampler: Sampler, samples: _SampleFile, spreads: np.ndarray, alone: np.ndarray) -> Arrays:
    """Rank the rows of `samples`, and test each against the leader.

    Each row of `spreads` holds the variance between seeds. `alone` marks the rows that are a single predictor
    rather than a mean.
    """
    [metric], design = sampler.metrics, sampler.design
    scores, variances = np.transpose(samples.estimates)
    own = _with_seed_variance(Estimate(scores, variances, design.freedom), Spread(*spreads.T))
    low, high = score_interval(own, metric.is_rate, metric.range, design.effective_size)
    costs = -scores if metric.higher_is_better else scores
    leader = int(costs.argmin())
    return {
        "score": scores,
        "ci_low": low,
        "ci_high": high,
        "rank": 1 + np.searchsorted(np.sort(costs), costs - 1e-12),
        "difference": scores - scores[leader],
        "p_value": _p_values(sampler, samples, spreads, alone, leader),
    }


def _p_values(
    sampler: Sampler, samples: _SampleFile, spreads: np.ndarray, alone: np.ndarray, leader: int
) -> np.ndarray:
    """Test each row against the leader, and adjust the p-values for all pairs of rows.

    The pairs are tested one block of rows at a time, to bound the memory.
    """
    [metric], design, count = sampler.metrics, sampler.design, len(samples.estimates)
    scores, squares = np.array(samples.estimates)[:, 0], np.zeros(count)
    for block in samples.deviations(leader):
        squares += np.einsum("ij,ij->i", block, block)
    all_p, leader_p, done = np.empty(count * (count - 1) // 2), np.ones(count), 0
    step = max(sampler.resources.memory // (2 * _BYTES_PER_PAIR * count), 1)
    for start in range(0, count - 1, step):
        products = np.zeros((min(step, count - start), count - start))
        for block in samples.deviations(leader):
            products += block[start : start + step] @ block[start:].T
        rows, columns = np.triu_indices(len(products), 1, count - start)
        first, second = rows + start, columns + start
        variance = np.maximum(squares[first] + squares[second] - 2 * products[rows, columns], 0)
        pairs = Estimate(scores[first] - scores[second], variance, design.freedom)
        if metric.is_rate and design.is_simple:
            discordant = np.rint(design.n_examples * (design.n_examples * variance + pairs.difference**2))
            pairs = pairs._replace(discordant=np.where(alone[first] & alone[second], discordant, np.nan))
        pairs = _with_seed_variance(pairs, Spread(*spreads[first].T), Spread(*spreads[second].T))
        found = interval(pairs, step_of(metric, sampler.split), design.effective_size)["p_value"]
        all_p[done : (done := done + len(found))] = found
        leader_p[second[first == leader]] = found[first == leader]
        leader_p[first[second == leader]] = found[second == leader]
    return np.where(np.arange(count) == leader, 1, holm_among(leader_p, all_p))


def _with_seed_variance(estimate: Estimate, *spreads: Spread) -> Estimate:
    """Add the variance between seeds to an estimate, in the form of Hillis (2007).

    The sampling noise that both variances contain is taken from the examples' term. A variance between seeds
    that is low by chance therefore gains no degrees of freedom.
    """
    estimate = estimate._replace(
        variance=np.maximum(estimate.variance - sum(each.noise for each in spreads), 0)
    )
    for spread in spreads:
        estimate = estimate.plus(spread.variance, spread.freedom)
    return estimate


class _Subgroups:
    """The parts of each split that `per` names. Iterating gives each part as a reweighted copy of its split.

    Examples outside a part get a weight of zero, so groups and clusters still shape its intervals. A part
    with no examples has no labels, and so scores NaN. Without `per`, the parts are the splits themselves.

    Attributes
    ----------
    coords : dict
        The result's leading dimensions with their labels. A column with a `taken` name gets a prefix.
    shape : tuple of int
        The lengths of those dimensions.
    """

    def __init__(
        self, context: AnalysisContext, per: str | None, frequency: str, metric: MetricSpec, taken: list[str]
    ) -> None:
        if frequency != "thirds" and per != "frequency":
            raise ValueError(
                f"{option('frequency')} groups the classes, so it needs {option('per', 'frequency')}."
            )
        if per == "example":
            raise ValueError(
                f"{option('per', per)} would leave one example, which gives no interval. Use evaluate."
            )
        self._splits, self._per = context.splits, per
        self.coords: dict[str, Any] = {"split": [split.name for split in context.splits]}
        if per in ("class", "frequency"):
            if metric.mean_of is None:
                raise ValueError(
                    f"{option('per', per)} needs a metric that is a mean over examples, such as accuracy, "
                    f"nll or brier, and {metric.name!r} is not one."
                )
            self.coords[per] = context.store.classes if per == "class" else list(FREQUENCIES)
            each_class = list(np.arange(context.n_classes)[:, None])
            self._classes = each_class if per == "class" else frequency_groups(context.store, frequency)
        elif per is not None:
            self._column = ColumnBreakdown.of(context.splits, per)
            self.coords[f"example_{per}" if per in ("split", *taken) else per] = self._column.values
        self.shape = tuple(map(len, self.coords.values()))

    def __iter__(self) -> Iterator[SplitData]:
        for split in self._splits:
            if self._per is None:
                yield split
                continue
            for part in range(self.shape[1]):
                weights = self._weights(split, part)
                weighted = replace(split, columns={**split.columns, SAMPLE_WEIGHT: weights})
                yield weighted if weights.any() else replace(split, labels=None)

    def _weights(self, split: SplitData, part: int) -> np.ndarray:
        weights = np.ones(split.n_examples) if split.weights is None else split.weights
        if self._per not in ("class", "frequency"):
            return weights * (self._column.cells.get(split.name, -1) == part)
        if split.labels is None:
            return 0 * weights
        weights = weights * np.isin(split.labels, self._classes[part])
        if self._per == "class" or not weights.any():
            return weights
        # Each class of the group gets the same total weight, which keeps the group's own total.
        totals = np.bincount(split.labels, weights)
        return weights * totals[totals > 0].mean() / np.where(totals > 0, totals, 1)[split.labels]


# What each member adds to an ensemble.

_VARIABLES = ("leave_one_out", "ci_low", "ci_high", "shapley")
_MAX_EXACT_MEMBERS = 12  # Up to this many members, every subset is scored.
_MIN_SAMPLED_SUBSETS = 2**_MAX_EXACT_MEMBERS  # With more members, at least this many subsets are sampled.
_TIE_BREAK = 1e-4  # A logit that is negligible but survives float32 rounding.
_MAX_SHAPLEY_MEMBERS = 200  # The cost of Shapley values grows with the cube of the number of members.
_MEMBERS_PER_SWEEP = 500_000  # This bounds the memory that the member lists of sampled subsets take.


def contributions(
    store: StoreLike,
    members: Members = None,
    *,
    metric: MetricLike = "nll",
    pooling: PoolingLike | None = None,
    splits: Names | None = None,
    shapley: bool = True,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Measure what each member adds to the score of one ensemble.

    A positive value means that the member helps, whether the metric is better high or low.

    Parameters
    ----------
    store : LogitStore, path or xarray.Dataset
        The saved predictions.
    members : list, dict or Recipe, optional
        The ensemble, as for `predict`. The default is all the models. A `Recipe` gives its members and
        weights. Its other terms were fitted for all the members together, so they are left out.
    metric : str or Metric
        The metric that defines the score.
    pooling : str or Pooling, optional
        How members are pooled. The default is that of `predict`, or a recipe's own unless it is a stack.
    splits : str or list of str, optional
        The splits to use. The default is all of them.
    shapley : bool
        Whether to compute Shapley values. They are exact up to 12 members, sampled up to 200, and refused
        for more.
    per : str, optional
        Repeat the analysis for each ``"class"``, each ``"frequency"`` group of classes, or each value of an
        annotated column, which adds that dimension. The first two need a metric that is a mean over examples.
    frequency : {"thirds", "thresholds"}
        How ``per="frequency"`` groups the classes by training count. A group's classes count equally.
    tau : float
        The strength of a logit adjustment for the training class mix, as for `evaluate`.
    n_boot : int
        The number of bootstrap resamples, for metrics whose variance has no formula.
    seed : int
        The seed of the random draws.
    n_jobs : int, optional
        The number of threads. The default is one for each core.
    memory : int or str
        The limit on working memory, such as ``"2GB"``.
    client : dask.distributed.Client, optional
        A Dask cluster to do the work.

    Returns
    -------
    xarray.Dataset
        The variables are over split and model. ``leave_one_out`` is what the ensemble would lose without
        the model, with a 95% interval from ``ci_low`` to ``ci_high``. ``shapley`` is the Shapley value.

    Notes
    -----
    Let ``v(S)`` be the score of the subset S, signed so that higher is better. The empty subset predicts the
    uniform distribution. The leave-one-out value of member m is ``v(all) - v(all without m)``. Its Shapley
    value is the mean of ``v(S with m) - v(S)`` over all orders of the members, where S holds those before m.
    The Shapley values add up to the ensemble's gain over the uniform prediction.

    References
    ----------
    Shapley (1953), A Value for n-Person Games.

    Examples
    --------
    >>> members = ["erm-seed0", "balanced-softmax-seed0", "weighted-seed0"]
    >>> result = ed.contributions(ed.demo_store(), members, splits="test")
    >>> result["shapley"].sel(split="test").idxmax("model").item()
    'balanced-softmax-seed0'
    """
    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    recipe = members if isinstance(members, Recipe) else None
    if pooling is None and recipe and recipe.pooling != "stack":
        pooling = recipe.pooling
    store = as_store(store)
    plain = weights_of(members) if isinstance(members, Recipe) else members
    context = AnalysisContext(
        store, one_ensemble(store, plain), splits, Resources.checked(n_jobs, memory, client)
    )
    used = context.pooling(pooling, also=[VOTE])
    [spec] = under_poolings([checked_metric(metric, context.store)], [used])
    whole = LogitAdjustment.of(store, tau).applied_to(context.ensembles.under([used]))
    subgroups = _Subgroups(context, per, frequency, spec, [*_VARIABLES, "model"])
    if shapley and len(whole.models) > _MAX_SHAPLEY_MEMBERS:
        raise ValueError(
            f"Shapley values can be computed for at most {_MAX_SHAPLEY_MEMBERS} members, and there are "
            f"{len(whole.models):,}. Name fewer members, or skip the values with {option('shapley', False)}."
        )
    check_room(200 * len(whole.models) ** 2, "Name fewer members.", copies=1)
    context.try_out([spec], [used])

    negative = 0 if spec.positive_class is None else 1 - positive_class_of(context.store).position
    found = np.full((len(_VARIABLES), np.prod(subgroups.shape), len(whole.models)), np.nan)
    for place, split in enumerate(subgroups):
        if split.labels is not None and split.present[whole.models].all():
            sources = [*split.sources, _UniformLogits(negative)]
            split = replace(split, present=np.append(split.present, True), sources=sources)
            subsets = _Subsets(context, split, whole, spec)
            found[:3, place] = _leave_one_out(
                subsets, Sampler(split, [spec], context.resources, n_boot, seed)
            )
            if shapley:
                is_exact = subsets.size <= _MAX_EXACT_MEMBERS
                found[3, place] = _exact_shapley(subsets) if is_exact else _sampled_shapley(subsets, seed)
    attrs: dict[str, Any] = {"metric": spec.name, "label": spec.label, "pooling": used.name}
    attrs |= positive_attrs([spec])
    attrs["baseline"] = f"the ensemble of {counted(len(whole.models), 'model')}"
    attrs |= described(context.splits, intervals=True) | LogitAdjustment.of(context.store, tau).attrs
    if recipe:
        attrs["members"] = "a recipe's members and weights, without its temperature or other fitted terms"
        attrs |= Served(store, ["members"], {0: recipe}).described(context.splits)
    if shapley:
        size = len(whole.models)
        attrs["shapley"] = (
            "exact" if size <= _MAX_EXACT_MEMBERS else f"the mean of {_n_latin_squares(size) * size:,} orders"
        )
    named = zip(_VARIABLES if shapley else _VARIABLES[:3], found, strict=False)
    variables = {
        name: ((*subgroups.coords, "model"), values.reshape(*subgroups.shape, -1)) for name, values in named
    }
    return xr.Dataset(variables, subgroups.coords | {"model": list(store.models.index[whole.models])}, attrs)


@dataclass(frozen=True)
class _UniformLogits:
    """The logits of the uniform prediction, which is appended to a split as the empty subset."""

    predicted: int  # The class that wins the tie. For a metric of the positive class, it is the negative one.

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = 0
        if self.predicted:
            out[:, self.predicted] = _TIE_BREAK


@dataclass(frozen=True)
class _Subsets:
    """The subsets of one ensemble. A subset is given as a row of booleans, one for each member."""

    context: AnalysisContext
    split: SplitData
    whole: Predictors
    metric: MetricSpec

    @property
    def size(self) -> int:
        return len(self.whole.models)

    @property
    def sign(self) -> int:
        return 1 if self.metric.higher_is_better else -1

    def predictors(self, flags: np.ndarray) -> Predictors:
        """Build a predictor for each subset. The empty subset uses the split's last model."""
        flags = np.column_stack([flags, ~flags.any(1)])
        models = np.append(self.whole.models, len(self.split.present) - 1)
        weights = np.append(self.whole.weights, 1)
        places = np.nonzero(flags)[1]
        subsets = Predictors.of(np.append(0, flags.sum(1).cumsum()), models[places], weights[places])
        subsets = subsets.under(list(self.whole.poolings))
        if self.whole.adjustment is None:
            return subsets
        # The empty subset stays uniform. It cannot be a vote, because all the votes of a sweep share one tau.
        adjustment, is_empty = self.whole.adjustment.take(np.zeros(len(flags), int)), flags[:, -1]
        adjustment.taus[is_empty], subsets.poolings[is_empty] = 0, LOGIT
        return subsets.adjusted(adjustment)

    def gains(self, flags: np.ndarray) -> np.ndarray:
        """Score the subsets, with a sign such that higher is better."""
        split, subsets = self.split, self.predictors(flags)
        no_models = self.whole.models[:0]
        scores = score(
            self.context, split, split.labels, no_models, subsets, [self.metric], subsets.adjustment
        )
        return self.sign * scores.by_predictor[self.metric.name][:, 0]

    def empty_gain(self) -> float:
        """Score the empty subset. It has its own sweep, so that the others need not copy logits."""
        return self.gains(np.zeros((1, self.size), bool)).item()


def _leave_one_out(subsets: _Subsets, sampler: Sampler) -> list[np.ndarray]:
    """Return each member's leave-one-out value, and the two ends of its interval."""
    from scipy import sparse

    metric, estimates = subsets.metric, []
    step = max(sampler.resources.memory // (COPIES * sampler.bytes_each), 1)
    for left_out in np.split(np.arange(subsets.size), range(step, subsets.size, step)):
        predictors = subsets.predictors(np.append(-1, left_out)[:, None] != np.arange(subsets.size))
        changes = sparse.hstack([np.ones((len(left_out), 1)), -sparse.eye_array(len(left_out))], "csr")
        samples = sampler.samples(predictors, sparse.csr_array(subsets.sign * changes))[metric.name]
        estimates += [Estimate.of(each, sampler.design, is_rate=metric.is_rate) for each in samples]
    found = interval(
        Estimate(*np.transpose(estimates)), step_of(metric, sampler.split), sampler.design.effective_size
    )
    return [found[name] for name in ("difference", "ci_low", "ci_high")]


def _exact_shapley(subsets: _Subsets) -> np.ndarray:
    """Compute Shapley values from the scores of all subsets."""
    from scipy.special import comb

    codes, bits = np.arange(2**subsets.size), 1 << np.arange(subsets.size)
    flags = codes[:, None] & bits > 0
    gains = np.append(subsets.empty_gain(), subsets.gains(flags[1:]))
    probabilities = 1 / subsets.size / comb(subsets.size - 1, flags.sum(1).clip(max=subsets.size - 1))
    return probabilities @ (gains[codes[:, None] | bits] - gains[:, None])  # A present member adds 0.


def _sampled_shapley(subsets: _Subsets, seed: int) -> np.ndarray:
    """Estimate Shapley values from a sample of the orders in which members join."""
    size, none = subsets.size, subsets.empty_gain()
    totals, count = np.zeros(size), 0
    for orders in _joining_orders(size, np.random.default_rng(seed)):
        flags = orders.argsort(1)[:, None, :] <= np.arange(size)[:, None]  # (order, turn, member)
        gains = subsets.gains(flags.reshape(-1, size)).reshape(orders.shape)
        totals += np.bincount(orders.ravel(), np.diff(gains, prepend=none).ravel())
        count += len(orders)
    return totals / count


def _n_latin_squares(size: int) -> int:
    """Return how many Latin squares of orders give the minimum number of subsets."""
    return -(-_MIN_SAMPLED_SUBSETS // size**2)


def _joining_orders(size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield random orders of the members, a few at a time.

    The first member to join gains the most, so the orders form Latin squares, in which each member takes each
    position equally often.
    """
    turns = np.arange(size)[:, None]
    squares = [
        rng.permutation(size)[(turns + rng.permutation(size)) % size] for _ in range(_n_latin_squares(size))
    ]
    orders, step = np.vstack(squares), max(2 * _MEMBERS_PER_SWEEP // size**2, 1)
    for start in range(0, len(orders), step):
        yield orders[start : start + step]
