"""`compare`: is a difference real?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import check_name, checked_count, checked_names, listing, option, warn
from ensemble_diag.analysis.core.context import AnalysisContext, Names, check_room, set_apart
from ensemble_diag.analysis.core.inference import Evidence, interval, verdict
from ensemble_diag.analysis.core.metric_names import Metrics, checked_metrics
from ensemble_diag.analysis.core.metrics import MetricSpec
from ensemble_diag.analysis.core.resampling import Bootstrap
from ensemble_diag.analysis.core.scoring import member_shares
from ensemble_diag.analysis.core.seed_noise import Group
from ensemble_diag.analysis.paired_test import only_one_right
from ensemble_diag.engine.jobs import Arrays
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.resolved import EnsemblesLike, resolve
from ensemble_diag.poolings import VOTE, Pooling, PoolingLike, Poolings, checked_pooling, checked_poolings
from ensemble_diag.store import SplitData, StoreLike

Baseline: TypeAlias = str | Iterable[str | int] | Mapping[str, float]

_COPIES = 4  # of a sweep's samples, at most, while batches are added up and a variance is taken


def compare(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    by: Names | None = None,
    metrics: Metrics = ("accuracy", "nll", "brier"),
    baseline: Baseline | None = None,
    pooling: PoolingLike | None = None,
    poolings: Poolings | None = None,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Logit pooling minus prob pooling, or ensembles minus a baseline, with a 95% interval and a verdict.

    Parameters
    ----------
    store, ensembles, splits, metrics, n_jobs, memory, client
        As for :func:`evaluate`.
    by
        By default each ensemble is a group. With meta columns, a group is the ensembles of one size that
        share them, and its difference is their mean; ``[]`` gives one group for each size.
    baseline, pooling
        Compare the ensembles, under `pooling` (by default ``logit``), with this one: the name of one of
        them or of a model, members, or weights. ``"single"`` compares each with the mean of its members.
    poolings
        Without a baseline, the two that are compared: by default ``logit`` minus ``prob``.
    n_boot, seed
        Resamples of the examples. A metric that is a mean over examples needs none: its bootstrap
        variance is computed exactly.

    Returns
    -------
    ``difference``, ``ci_low``, ``ci_high``, ``p_value`` and ``verdict`` by split, group and metric. The
    verdict is the better pooling (with a baseline, ``better`` or ``worse``) or ``inconclusive``.
    ``seed_noise`` is true where the interval also covers retraining the group's models, which needs several
    ensembles and no model that is in them all. A named baseline is held fixed.
    """
    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    used = _poolings(baseline, pooling, poolings)
    chosen = _metrics(metrics, used, context.n_classes)
    context.try_out(chosen, used)
    predictors, differences = _differences(context, baseline, used)
    groups, coords = _groups(context, by)

    bootstraps = {
        place: Bootstrap(split, split.labels, chosen, n_boot, seed, context.resources)
        for place, split in enumerate(context.splits)
        if split.labels is not None
    }
    most_sums = max(group.n_sums for group in groups)  # a group is never cut in parts
    for bootstrap in bootstraps.values():
        size = most_sums * bootstrap.bytes_each
        check_room(size, "Ask for fewer metrics, or groups of fewer models.", copies=_COPIES)

    names = [metric.name for metric in chosen]
    estimates = np.full((len(context.splits), len(groups), len(chosen), len(Evidence._fields)), np.nan)
    for place, bootstrap in bootstraps.items():
        found = estimates[place]
        for number, sums in _sums_by_group(bootstrap, predictors, differences, groups):
            found[number] = [groups[number].estimate(metric, sums[metric.name]) for metric in chosen]
        if VOTE in used and "accuracy" in names:
            counts = _discordant_votes(context, bootstrap.split, predictors, differences, groups)
            found[:, names.index("accuracy"), -1] = counts
        if bootstrap.split.n_examples == 1:  # every resample is the same, which is no sign of certainty
            found[..., 1] = np.nan

    sizes = np.array([split.n_examples for split in context.splits])[:, None, None]
    rates = ["" if metric.own else metric.name for metric in chosen]
    variables = interval(Evidence(*np.moveaxis(estimates, -1, 0)), rates, sizes)
    sides = (used[0].name, used[1].name) if baseline is None else ("better", "worse")
    rising = np.array([metric.higher_is_better for metric in chosen])
    verdicts = verdict(variables["ci_low"], variables["ci_high"], rising, (*sides, "inconclusive"))
    variables["verdict"] = verdicts.astype(object)
    over_seeds = np.array([[group.holds is not None] for group in groups])
    variables["seed_noise"] = over_seeds & np.isfinite(variables["ci_low"])

    coords = set_apart(coords, [*variables, "ensembles", "higher_is_better"])
    coords["ensembles"] = "group", np.array([len(group.ensembles) for group in groups])
    coords |= {
        "split": [split.name for split in context.splits],
        "metric": names,
        "higher_is_better": ("metric", rising.astype(np.int8)),
    }
    attrs: dict[str, Any] = {
        "comparison": f"{used[0].name} minus {used[1].name if baseline is None else 'baseline'}"
    }
    if baseline is None:
        attrs["poolings"] = list(sides)
    dims = ("split", "group", "metric")
    return xr.Dataset({name: (dims, values) for name, values in variables.items()}, coords, attrs)


def _poolings(
    baseline: Baseline | None, pooling: PoolingLike | None, poolings: Poolings | None
) -> list[Pooling]:
    """The two that are compared, or the one under which ensembles meet a baseline."""
    if baseline is not None:
        if poolings is not None:
            raise ValueError(f"With {option('baseline')}, name one pooling, as {option('pooling')}.")
        return [checked_pooling(pooling or "logit", also=[VOTE])]
    if pooling is not None:
        raise ValueError(
            f"{option('pooling')} goes with {option('baseline')}. Leave it out to compare logit with "
            f"prob, or "
            "name two poolings."
        )
    pair = checked_poolings(("logit", "prob") if poolings is None else poolings, also=[VOTE])
    if len(pair) != 2:
        raise ValueError(
            f"Name two different poolings to compare, not {listing(each.name for each in pair)}."
        )
    return pair


def _metrics(names: Metrics, poolings: list[Pooling], n_classes: int) -> list[MetricSpec]:
    metrics = checked_metrics(names, n_classes)
    if VOTE not in poolings:
        return metrics
    if lacking := [metric.name for metric in metrics if not metric.defined_for_votes]:
        raise ValueError(
            f"A vote has no probabilities, so no {listing(lacking)}. Ask for {option('metrics', 'accuracy')}."
        )
    # The kernel keeps no value by example for a vote, so even its accuracy is resampled.
    return [replace(metric, mean_of=None) for metric in metrics]


def _differences(
    context: AnalysisContext, baseline: Baseline | None, poolings: list[Pooling]
) -> tuple[Predictors, Any]:
    """What to score, and a sparse (ensemble, predictor) that makes each ensemble's difference of it."""
    from scipy import sparse

    ensembles, each = context.ensembles, sparse.eye_array(len(context.ensembles), format="csr")
    if baseline is None:
        return ensembles.under(poolings[:1]) + ensembles.under(poolings[1:]), sparse.hstack(
            [each, -each], "csr"
        )
    if isinstance(baseline, str) and baseline == "single":
        models = ensembles.distinct_models
        others, shares = Predictors.alone(models), member_shares(ensembles, models)
    else:
        others, shares = (
            _baseline(context, baseline).under(poolings),
            sparse.csr_array(np.ones((len(ensembles), 1))),
        )
        if gaps := [split.name for split in context.splits if not split.present[others.models].all()]:
            warn(f"The baseline has no predictions on {listing(gaps)}, so every difference there is NaN.")
    return ensembles.under(poolings) + others, sparse.hstack([each, -shares], "csr")


def _baseline(context: AnalysisContext, baseline: Baseline) -> Predictors:
    if isinstance(baseline, str):
        names = context.resolved.names
        check_name(
            f"ensemble or model for {option('baseline')}",
            baseline,
            ["single", *names, *context.resolved.meta.index],
        )
        if baseline in names:
            return context.ensembles.take(np.array([names.index(baseline)]))
        baseline = [baseline]
    return resolve(context.store, {"baseline": baseline}).predictors


def _groups(context: AnalysisContext, by: Names | None) -> tuple[list[Group], dict[str, Any]]:
    """The groups, and the coordinates of their dimension."""
    table = pd.DataFrame({name: values for name, (_, values) in context.resolved.coords().items()})
    if by is None:
        table = table.rename(columns={"ensemble": "group"})
        members = list(np.arange(len(table))[:, None])
    else:
        known = [*map(str, context.resolved.meta.columns), "size"]
        chosen = [] if isinstance(by, list | tuple) and not by else checked_names("meta column", by, known)
        columns = [*(column for column in chosen if column != "size"), "size"]
        number = pd.factorize(pd.MultiIndex.from_frame(table[columns]).to_numpy())[0]
        members = np.split(np.argsort(number, kind="stable"), np.cumsum(np.bincount(number))[:-1])
        table = table.iloc[[rows[0] for rows in members]][columns]
        table["group"] = ["/".join([*row[:-1], f"size{row[-1]}"]) for row in table.itertuples(index=False)]
    coords = {str(name): ("group", values.to_numpy()) for name, values in table.items()}
    return [Group.of(context.ensembles, rows) for rows in members], coords


def _discordant_votes(
    context: AnalysisContext, split: SplitData, predictors: Predictors, differences: Any, groups: list[Group]
) -> np.ndarray:
    """For each group that is one pair of votes, what its resamples do not tell. NaN for the others."""
    counts, scorable = np.full(len(groups), np.nan), predictors.within(split.present)
    sides = {number: differences[group.ensembles].indices for number, group in enumerate(groups)}
    if pairs := {
        number: two for number, two in sides.items() if len(two) == 2 == np.isin(two, scorable).sum()
    }:
        both = predictors.take(np.concatenate([*pairs.values()]))
        counts[[*pairs]] = only_one_right(context, split, both).sum(0)
    return counts


def _sums_by_group(
    bootstrap: Bootstrap, predictors: Predictors, differences: Any, groups: list[Group]
) -> Iterator[tuple[int, Arrays]]:
    """Each group that the split can score, with the samples of its sums. A sweep takes as many as fit."""
    from scipy import sparse

    absent = np.ones(len(predictors))
    absent[predictors.within(bootstrap.split.present)] = 0
    lacks = abs(differences) @ absent
    numbers = np.flatnonzero([not lacks[group.ensembles].any() for group in groups])
    room = max(bootstrap.resources.memory // (_COPIES * bootstrap.bytes_each), 1)
    chunk_of = np.cumsum([groups[number].n_sums for number in numbers]) // room
    for chunk in (numbers[chunk_of == each] for each in np.unique(chunk_of)):
        summands = sparse.block_diag([groups[number].summands() for number in chunk], "csr")
        own = differences[np.concatenate([groups[number].ensembles for number in chunk])]
        used = np.unique(own.indices)
        samples = bootstrap.samples(predictors.take(used), summands @ own[:, used])
        stop = 0
        for number in chunk:
            start, stop = stop, stop + groups[number].n_sums
            yield number, {name: values[start:stop] for name, values in samples.items()}
