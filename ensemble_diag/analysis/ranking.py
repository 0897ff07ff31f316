"""`leaderboard`: which models really differ."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_count, counted, option
from ensemble_diag.analysis.context import AnalysisContext, Names, check_room
from ensemble_diag.analysis.inference import (
    LEVEL,
    Estimate,
    described,
    holm_among,
    interval,
    score_interval,
    value_and_variance,
)
from ensemble_diag.analysis.metric_names import MetricLike, checked_metric, under_poolings
from ensemble_diag.analysis.metrics import MetricSpec, positive_attrs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike, Members, Served, weights_of
from ensemble_diag.analysis.sampling import (
    COPIES,
    Mean,
    Sampler,
    Spread,
    check_sums,
    grouped,
    step_of,
    sums_of_means,
)
from ensemble_diag.analysis.scoring import score
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.resolved import one_ensemble
from ensemble_diag.poolings import VOTE, PoolingLike
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.records import Provenance
from ensemble_diag.store import SplitData, StoreLike, as_store
from ensemble_diag.store.access import positive_class_of

_NUMBERS = ("score", "ci_low", "ci_high", "rank", "difference", "p_value")
_BYTES_PER_PAIR = 250  # while it is tested; after that it keeps only its p-value


def leaderboard(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    by: Names | None = None,
    metric: MetricLike = "nll",
    pooling: PoolingLike | None = None,
    splits: Names | None = None,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Rank models, or ensembles, and mark those that cannot be told from the leader.

    Parameters
    ----------
    store, splits, n_boot, seed, n_jobs, memory, client
        As for `compare`.
    ensembles, pooling
        What is ranked, and how it is pooled: by default each model alone, and as for `predict`. A `Recipe`
        keeps its own pooling, and a row of its own.
    by
        Meta columns. A row is then the mean of those that share them, such as the seeds of a method.
    metric
        A name, or a `Metric`.

    Returns
    -------
    xarray.Dataset
        By split and group: ``score`` with its 95% interval, ``ci_low`` to ``ci_high``; ``rank``, from 1;
        ``difference``, the score minus the leader's; its paired ``p_value``, adjusted by Holm's method over
        all pairs of rows, since the same data picked the leader; and ``tied``, true unless that is below
        0.05. ``seed_noise`` is true where these also cover retraining.

    Notes
    -----
    It keeps a number for each row and example, in a temporary file if they take over a quarter of `memory`.
    Beside `memory`, it holds 8 bytes for each pair of rows.

    References
    ----------
    Hillis (2007), A comparison of denominator degrees of freedom methods for multiple observer ROC analysis.
    """
    from scipy import sparse

    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    store = as_store(store)
    if ensembles is None and store.splits:
        ensembles = {name: [name] for name in store.models.index}
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    used = context.pooling(pooling, also=[VOTE])
    [goal] = under_poolings([checked_metric(metric, context.store)], [used])
    means, coords = grouped(context, by, [*_NUMBERS, "tied", "seed_noise"], always_size=False)
    samplers = [Sampler(split, [goal], context.resources, n_boot, seed) for split in context.splits]
    for sampler in samplers:
        check_sums(sampler, means)
    check_room(4 * len(means) ** 2, "Rank fewer models, or their families.", copies=1)
    context.try_out([goal], [used])

    predictors = context.served.pooled(context.ensembles, [used])
    each = sparse.eye_array(len(context.ensembles), format="csr")
    by_split = [_board(sampler, predictors, each, means) for sampler in samplers]
    found = {name: np.array([board[name] for board in by_split]) for name in _NUMBERS}
    found["tied"] = ~np.isnan(found["score"]) & ~(found["p_value"] < LEVEL)
    found["seed_noise"] = np.isfinite(found["ci_low"]) & [mean.holds is not None for mean in means]
    attrs = {"metric": goal.name, "pooling": used.name} | described(context.splits, intervals=True)
    attrs |= context.served.described(context.splits) | positive_attrs([goal])
    if leaders := [
        f"{str(coords['group'][1][np.nanargmin(ranks)])!r} on {split.name}"
        for ranks, split in zip(found["rank"], context.splits, strict=True)
        if np.isfinite(ranks).any()
    ]:
        attrs["baseline"] = ", ".join(leaders)
    variables = {
        name: (("split", "group"), values, goal.attrs if name == "score" else {})
        for name, values in found.items()
    }
    return xr.Dataset(variables, coords | {"split": [split.name for split in context.splits]}, attrs)


def _board(sampler: Sampler, predictors: Predictors, each: Any, means: Sequence[Mean]) -> Arrays:
    [metric], board = sampler.metrics, {name: np.full(len(means), np.nan) for name in _NUMBERS}
    if sampler.split.labels is None:
        return board
    rows, spreads, samples = list[int](), list[Spread](), np.empty((0, 0))
    leaner = replace(sampler, resources=replace(sampler.resources, memory=sampler.resources.memory * 3 // 4))
    for number, sums in sums_of_means(leaner, predictors, each, means):
        if not np.isnan(sums[metric.name][0, 0]):
            own = means[number].samples(sums[metric.name])
            samples = samples if rows else _table(len(means), len(own), sampler.resources.memory // 4)
            samples[len(rows)] = own
            rows.append(number)
            spreads.append(means[number].spread(sums[metric.name]))
    if rows:
        alone = np.array([len(means[row].ensembles) == 1 for row in rows])
        with np.errstate(invalid="ignore"):  # a score may be infinite
            found = _ranked(sampler, samples[: len(rows)], np.array(spreads, float), alone)
        for name, values in found.items():
            board[name][rows] = values
    return board


def _table(rows: int, columns: int, memory: int) -> np.ndarray:
    """In a temporary file, if it does not fit in `memory`."""
    if 8 * rows * columns <= memory:
        return np.empty((rows, columns))
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, float, "w+", shape=(rows, columns)))


def _ranked(sampler: Sampler, samples: np.ndarray, spreads: np.ndarray, alone: np.ndarray) -> Arrays:
    """`spreads` has a `Spread` in each row. `alone` marks the rows that are one predictor, not a mean."""
    [metric], design = sampler.metrics, sampler.design
    scores, variances = value_and_variance(samples)
    own = _over_seeds(Estimate(scores, variances, design.freedom), Spread(*spreads.T))
    low, high = score_interval(own, metric.is_rate, metric.range, design.effective_size)
    costs = -scores if metric.higher_is_better else scores
    leader = int(costs.argmin())
    # Measured from the leader's, the deviations of like models lose no digits to what they share.
    samples[:, 1:] -= np.nan_to_num(samples[leader, 1:])
    return {
        "score": scores,
        "ci_low": low,
        "ci_high": high,
        "rank": 1 + np.searchsorted(np.sort(costs), costs - 1e-12),
        "difference": scores - scores[leader],
        "p_value": _p_values(sampler, samples, spreads, alone, leader),
    }


def _p_values(
    sampler: Sampler, samples: np.ndarray, spreads: np.ndarray, alone: np.ndarray, leader: int
) -> np.ndarray:
    """Of each row against the leader, adjusted over all pairs, which are tested a band of rows at a time."""
    [metric], design, count = sampler.metrics, sampler.design, len(samples)
    (scores, squares), deviations = value_and_variance(samples), samples[:, 1:]
    everyone, leaders, done = np.empty(count * (count - 1) // 2), np.ones(count), 0
    step = max(sampler.resources.memory // (2 * _BYTES_PER_PAIR * count), 1)
    for start in range(0, count - 1, step):
        products = deviations[start : start + step] @ deviations[start:].T
        rows, columns = np.triu_indices(len(products), 1, count - start)
        first, second = rows + start, columns + start
        variance = np.maximum(squares[first] + squares[second] - 2 * products[rows, columns], 0)
        pairs = Estimate(scores[first] - scores[second], variance, design.freedom)
        if metric.is_rate and design.is_simple:
            discordant = np.rint(design.n_examples * (design.n_examples * variance + pairs.difference**2))
            pairs = pairs._replace(discordant=np.where(alone[first] & alone[second], discordant, np.nan))
        pairs = _over_seeds(pairs, Spread(*spreads[first].T), Spread(*spreads[second].T))
        found = interval(pairs, step_of(metric, sampler.split), design.effective_size)["p_value"]
        everyone[done : (done := done + len(found))] = found
        leaders[second[first == leader]] = found[first == leader]
        leaders[first[second == leader]] = found[second == leader]
    return np.where(np.arange(count) == leader, 1, holm_among(leaders, everyone))


def _over_seeds(evidence: Estimate, *spreads: Spread) -> Estimate:
    """Hillis's form. The spreads count whole, so one that is low by chance claims no more freedom for it."""
    evidence = evidence._replace(
        variance=np.maximum(evidence.variance - sum(each.noise for each in spreads), 0)
    )
    for spread in spreads:
        evidence = evidence.plus(spread.variance, spread.freedom)
    return evidence


# `contributions`: what each member adds to an ensemble.

_VARIABLES = ("leave_one_out", "ci_low", "ci_high", "shapley")
_MOST_EXACT = 12  # members, for which every subset is scored
_SUBSETS = 2**_MOST_EXACT  # that are scored, at least, for more
_TIE_BREAK = 1e-4  # a logit that survives float32 rounding
_MOST_MEMBERS = 200  # the work of Shapley values grows with the cube of their number
_MEMBERS_PER_SWEEP = 500_000


def contributions(
    store: StoreLike,
    members: Members = None,
    *,
    metric: MetricLike = "nll",
    pooling: PoolingLike | None = None,
    splits: Names | None = None,
    shapley: bool = True,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """What each member of one ensemble adds to its score. Positive helps, whichever way the metric points.

    Parameters
    ----------
    store, splits, n_boot, seed, n_jobs, memory, client
        As for `compare`.
    members, pooling
        As for `predict`: by default all the store's models. A `Recipe` gives its members, weights and
        pooling; a stack's members take the default pooling. Its other terms, which were fitted for all
        the members together, are left out.
    metric
        A name, or a `Metric`.
    shapley
        Whether to compute Shapley values. They are exact up to 12 members, sampled up to 200, and refused
        for more.

    Returns
    -------
    xarray.Dataset
        By split and model: ``leave_one_out``, what the ensemble would lose without it, with a 95% interval
        from ``ci_low`` to ``ci_high``; and ``shapley``, its mean gain over all orders of joining. The Shapley
        values add up to the ensemble's gain over the uniform prediction.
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
    [goal] = under_poolings([checked_metric(metric, context.store)], [used])
    whole = context.ensembles.under([used])
    if shapley and len(whole.models) > _MOST_MEMBERS:
        raise ValueError(
            f"Shapley values are for at most {_MOST_MEMBERS} members, and there are "
            f"{len(whole.models):,}. Name "
            f"fewer, or leave the values out with {option('shapley', False)}."
        )
    check_room(200 * len(whole.models) ** 2, "Name fewer members.", copies=1)
    context.try_out([goal], [used])

    negative = 0 if goal.positive_class is None else 1 - positive_class_of(context.store).position
    found = np.full((len(_VARIABLES), len(context.splits), len(whole.models)), np.nan)
    for place, split in enumerate(context.splits):
        if split.labels is not None and split.present[whole.models].all():
            split = replace(
                split, present=np.append(split.present, True), sources=[*split.sources, _Uniform(negative)]
            )
            subsets = _Subsets(context, split, whole, goal)
            found[:3, place] = _leave_one_out(
                subsets, Sampler(split, [goal], context.resources, n_boot, seed)
            )
            if shapley:
                found[3, place] = _exact(subsets) if subsets.size <= _MOST_EXACT else _sampled(subsets, seed)
    attrs = {"metric": goal.name, "label": goal.label, "pooling": used.name} | positive_attrs([goal])
    attrs["baseline"] = f"the ensemble of {counted(len(whole.models), 'model')}"
    attrs |= described(context.splits, intervals=True)
    if recipe:
        attrs["members"] = "a recipe's members and weights, without its temperature or other fitted terms"
        attrs |= Served(store, ["members"], {0: recipe}).described(context.splits)
    if shapley:
        size = len(whole.models)
        attrs["shapley"] = "exact" if size <= _MOST_EXACT else f"the mean of {_squares(size) * size:,} orders"
    named = zip(_VARIABLES if shapley else _VARIABLES[:3], found, strict=False)
    variables = {name: (("split", "model"), values) for name, values in named}
    return context.result(variables, attrs, model=context.resolved.meta.index[whole.models])


@dataclass(frozen=True)
class _Uniform:
    """The logits of a model that knows nothing. It is the last of the split's, and stands for no members."""

    predicted: int  # the class that wins its tie: the negative one, for a metric of the positive class

    @property
    def provenance(self) -> Provenance:
        return {}

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[:] = 0
        if self.predicted:
            out[:, self.predicted] = _TIE_BREAK


@dataclass(frozen=True)
class _Subsets:
    """Of one ensemble. A subset is a row of flags, one for each member."""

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
        flags = np.column_stack([flags, ~flags.any(1)])
        models, weights = (
            np.append(self.whole.models, len(self.split.present) - 1),
            np.append(self.whole.weights, 1),
        )
        places = np.nonzero(flags)[1]
        subsets = Predictors.of(np.append(0, flags.sum(1).cumsum()), models[places], weights[places])
        return subsets.under(list(self.whole.poolings))

    def gains(self, flags: np.ndarray) -> np.ndarray:
        """Their scores, signed so that higher is better."""
        nobody = self.whole.models[:0]
        scores = score(
            self.context, self.split, self.split.labels, nobody, self.predictors(flags), [self.metric]
        )
        return self.sign * scores.by_predictor[self.metric.name][:, 0]

    def gain_of_none(self) -> float:
        """In a sweep of its own, since only stored models' logits are used where they lie."""
        return self.gains(np.zeros((1, self.size), bool)).item()


def _leave_one_out(subsets: _Subsets, sampler: Sampler) -> list[np.ndarray]:
    from scipy import sparse

    metric, evidence = subsets.metric, []
    step = max(sampler.resources.memory // (COPIES * sampler.bytes_each), 1)
    for left_out in np.split(np.arange(subsets.size), range(step, subsets.size, step)):
        predictors = subsets.predictors(np.append(-1, left_out)[:, None] != np.arange(subsets.size))
        changes = sparse.hstack([np.ones((len(left_out), 1)), -sparse.eye_array(len(left_out))], "csr")
        samples = sampler.samples(predictors, sparse.csr_array(subsets.sign * changes))[metric.name]
        evidence += [Estimate.of(each, sampler.design, is_rate=metric.is_rate) for each in samples]
    found = interval(
        Estimate(*np.transpose(evidence)), step_of(metric, sampler.split), sampler.design.effective_size
    )
    return [found[name] for name in ("difference", "ci_low", "ci_high")]


def _exact(subsets: _Subsets) -> np.ndarray:
    from scipy.special import comb

    codes, bits = np.arange(2**subsets.size), 1 << np.arange(subsets.size)
    flags = codes[:, None] & bits > 0
    gains = np.append(subsets.gain_of_none(), subsets.gains(flags[1:]))
    chances = 1 / subsets.size / comb(subsets.size - 1, flags.sum(1).clip(max=subsets.size - 1))
    return chances @ (gains[codes[:, None] | bits] - gains[:, None])  # a member that is in already adds 0


def _sampled(subsets: _Subsets, seed: int) -> np.ndarray:
    size, none = subsets.size, subsets.gain_of_none()
    totals, count = np.zeros(size), 0
    for orders in _orders(size, np.random.default_rng(seed)):
        flags = orders.argsort(1)[:, None, :] <= np.arange(size)[:, None]  # (order, turn, member)
        gains = subsets.gains(flags.reshape(-1, size)).reshape(orders.shape)
        totals += np.bincount(orders.ravel(), np.diff(gains, prepend=none).ravel())
        count += len(orders)
    return totals / count


def _squares(size: int) -> int:
    return -(-_SUBSETS // size**2)


def _orders(size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Latin squares, a few rows at a time. The first to join gains the most, and each is first as often."""
    turns = np.arange(size)[:, None]
    squares = [rng.permutation(size)[(turns + rng.permutation(size)) % size] for _ in range(_squares(size))]
    orders, step = np.vstack(squares), max(2 * _MEMBERS_PER_SWEEP // size**2, 1)
    for start in range(0, len(orders), step):
        yield orders[start : start + step]
