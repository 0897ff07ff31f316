"""`leaderboard`: which models really differ."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_count
from ensemble_diag.analysis.core.context import AnalysisContext, Names, check_room
from ensemble_diag.analysis.core.design import described, value_and_variance
from ensemble_diag.analysis.core.grouping import grouped
from ensemble_diag.analysis.core.inference import LEVEL, Evidence, holm_among, interval, score_interval
from ensemble_diag.analysis.core.metric_names import MetricLike, checked_metric, under_poolings
from ensemble_diag.analysis.core.metrics import positive_attrs
from ensemble_diag.analysis.core.sampling import Sampler, step_of
from ensemble_diag.analysis.core.seed_noise import Mean, Spread, check_sums, sums_of_means
from ensemble_diag.analysis.core.served import EnsemblesLike
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.poolings import VOTE, PoolingLike
from ensemble_diag.store import StoreLike, as_store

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
    own = _over_seeds(Evidence(scores, variances, design.freedom), Spread(*spreads.T))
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
        pairs = Evidence(scores[first] - scores[second], variance, design.freedom)
        if metric.is_rate and design.is_simple:
            discordant = np.rint(design.n_examples * (design.n_examples * variance + pairs.difference**2))
            pairs = pairs._replace(discordant=np.where(alone[first] & alone[second], discordant, np.nan))
        pairs = _over_seeds(pairs, Spread(*spreads[first].T), Spread(*spreads[second].T))
        found = interval(pairs, step_of(metric, sampler.split), design.effective_size)["p_value"]
        everyone[done : (done := done + len(found))] = found
        leaders[second[first == leader]] = found[first == leader]
        leaders[first[second == leader]] = found[second == leader]
    return np.where(np.arange(count) == leader, 1, holm_among(leaders, everyone))


def _over_seeds(evidence: Evidence, *spreads: Spread) -> Evidence:
    """Hillis's form. The spreads count whole, so one that is low by chance claims no more freedom for it."""
    evidence = evidence._replace(
        variance=np.maximum(evidence.variance - sum(each.noise for each in spreads), 0)
    )
    for spread in spreads:
        evidence = evidence.plus(spread.variance, spread.freedom)
    return evidence
