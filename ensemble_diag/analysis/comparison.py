"""`compare`: is a difference real?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ensemble_diag._messages import check_name, checked_names, listing
from ensemble_diag.analysis.folds import check_count
from ensemble_diag.analysis.metrics import Metric, checked_metrics
from ensemble_diag.analysis.resampling import Bootstrap, value_and_variance
from ensemble_diag.analysis.scores import POOLING_CODES, member_shares
from ensemble_diag.analysis.study import Names, Study
from ensemble_diag.engine.predictors import LOGIT, PROB, Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.roster import EnsemblesLike, resolve
from ensemble_diag.store import SplitData, StoreLike

_ROUNDING = 1e-6  # a smaller difference is the kernels' own, and is given as 0


@dataclass(frozen=True)
class _Group:
    ensembles: np.ndarray
    holds: Any  # sparse (model, ensemble), for the models that can be left out in turn; or None

    @property
    def rows(self) -> int:
        return 1 if self.holds is None else 1 + self.holds.shape[0]


def compare(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    by: Names | None = None,
    metrics: Names = ("accuracy", "nll", "brier"),
    baseline: str | Iterable[str | int] | Mapping[str, float] | None = None,
    pooling: str | None = None,
    n_boot: int = 1000,
    seed: int = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
) -> xr.Dataset:
    """Logit pooling minus prob pooling, or ensembles minus a baseline, with a 95% interval and a verdict.

    Parameters
    ----------
    store, ensembles, splits, metrics, n_jobs, memory
        As for :func:`evaluate`.
    by
        By default each ensemble is a group. With meta columns, a group is the ensembles of one size that
        share them, and its difference is their mean; ``[]`` gives one group for each size.
    baseline, pooling
        Compare the ensembles, under `pooling` (by default ``logit``), with this one: the name of one of
        them or of a model, members, or weights. ``"single"`` compares each with the mean of its members.
    n_boot, seed
        Resamples of the examples. A metric that is a mean over examples needs none: its bootstrap
        variance is computed exactly.

    Returns
    -------
    ``difference``, ``ci_low``, ``ci_high``, ``p_value`` and ``verdict`` (``logit`` or ``prob``; ``better`` or
    ``worse``; or ``inconclusive``) by split, group and metric. ``seed_noise`` is true where the interval also
    covers retraining the group's models, which needs several ensembles and no model that is in them all.
    """
    check_count("n_boot", n_boot, 2)
    check_count("seed", seed, 0)
    study = Study(store, ensembles, splits, Resources.checked(n_jobs, memory))
    chosen = checked_metrics(metrics, study.n_classes)
    predictors, differences = _differences(study, baseline, pooling, chosen)
    groups, coords = _groups(study, by)

    found = np.full((4, len(study.splits), len(groups), len(chosen)), np.nan)
    for place, split in enumerate(study.splits):
        if split.labels is not None:
            bootstrap = Bootstrap(split, split.labels, chosen, n_boot, seed, study.resources)
            for number, samples in _samples_by_group(bootstrap, split, predictors, differences, groups):
                found[:, place, number] = np.transpose(
                    [_estimate(m, samples[m.name], groups[number]) for m in chosen]
                )

    variables = _intervals(*found, chosen, ("logit", "prob") if baseline is None else ("better", "worse"))
    variables["seed_noise"] = (
        np.isfinite(found[0]) & np.array([group.holds is not None for group in groups])[:, None]
    )
    coords |= {"split": [split.name for split in study.splits], "metric": [metric.name for metric in chosen]}
    comparison = "logit minus prob" if baseline is None else f"{pooling or 'logit'} minus baseline"
    dims = ("split", "group", "metric")
    return xr.Dataset(
        {name: (dims, values) for name, values in variables.items()}, coords, {"comparison": comparison}
    )


def _differences(
    study: Study, baseline: Any, pooling: str | None, metrics: list[Metric]
) -> tuple[Predictors, Any]:
    """What to score, and a sparse (ensemble, predictor) that makes each ensemble's difference of it."""
    from scipy import sparse

    ensembles, each = study.ensembles, sparse.eye_array(len(study.ensembles), format="csr")
    if baseline is None:
        if pooling is not None:
            raise ValueError("pooling= goes with baseline=. Without one, logit is compared with prob.")
        return ensembles.under([LOGIT]) + ensembles.under([PROB]), sparse.hstack([each, -each], "csr")
    check_name("pooling", pooling := pooling or "logit", POOLING_CODES)
    if pooling == "vote" and (lacking := [metric.name for metric in metrics if not metric.defined_for_votes]):
        raise ValueError(
            f"A vote has no probabilities, so no {listing(lacking)}. Ask for metrics='accuracy'."
        )
    models, code = study.roster.meta.index, [POOLING_CODES[pooling]]
    less = np.ones((len(ensembles), 1))
    if not isinstance(baseline, str):
        roster = resolve(study.store, {"baseline": baseline})
        other = Predictors.of(roster.offsets, roster.models, roster.weights)
    elif baseline in study.roster.names:
        other = ensembles.take(np.array([study.roster.names.index(baseline)]))
    elif baseline in models:
        other = Predictors.alone(np.array([models.get_loc(baseline)]))
    else:
        check_name("ensemble or model for baseline=", baseline, ["single", *study.roster.names, *models])
        other, less = Predictors.alone(np.arange(len(models))), member_shares(ensembles, len(models))
    return (ensembles + other).under(code), sparse.hstack([each, -sparse.csr_array(less)], "csr")


def _groups(study: Study, by: Names | None) -> tuple[list[_Group], dict[str, Any]]:
    table = pd.DataFrame({name: values for name, (_, values) in study.roster.coords().items()})
    if by is None:
        table = table.rename(columns={"ensemble": "group"})
        members = list(np.arange(len(table))[:, None])
    else:
        known = [*map(str, study.roster.meta.columns), "size"]
        chosen = [] if isinstance(by, list | tuple) and not by else checked_names("meta column", by, known)
        columns = [*(column for column in chosen if column != "size"), "size"]
        number = table.groupby(columns, sort=False).ngroup().to_numpy()
        members = np.split(np.argsort(number, kind="stable"), np.cumsum(np.bincount(number))[:-1])
        table = table.iloc[[rows[0] for rows in members]][columns]
        table["group"] = ["/".join([*row[:-1], f"size{row[-1]}"]) for row in table.itertuples(index=False)]
    coords = {str(name): ("group", values.to_numpy()) for name, values in table.items()}
    coords["ensembles"] = "group", np.array([len(rows) for rows in members])
    return [_Group(rows, _holds(study, rows)) for rows in members], coords


def _holds(study: Study, rows: np.ndarray) -> Any:
    if len(rows) == 1:
        return None
    holds = (member_shares(study.ensembles.take(rows), len(study.roster.meta)).T > 0).astype(float).tocsr()
    counts = holds.sum(1)
    return holds[np.flatnonzero(counts)] if counts.max() < len(rows) else None


def _samples_by_group(
    bootstrap: Bootstrap, split: SplitData, predictors: Predictors, differences: Any, groups: list[_Group]
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """For each group that the split can score: the sum of its differences, then of those that hold each model."""
    from scipy import sparse

    absent = np.ones(len(predictors))
    absent[predictors.within(split.present)] = 0
    lacks = abs(differences) @ absent
    numbers = np.array(
        [number for number, group in enumerate(groups) if not lacks[group.ensembles].any()], int
    )
    room = max(bootstrap.resources.memory // (4 * bootstrap.bytes_each), 1)
    chunk_of = np.cumsum([groups[number].rows for number in numbers]) // room
    for chunk in (numbers[chunk_of == each] for each in np.unique(chunk_of)):
        blocks = [_sums_of(groups[number]) for number in chunk]
        own = differences[np.concatenate([groups[number].ensembles for number in chunk])]
        coefficients, used = sparse.block_diag(blocks, "csr") @ own, np.unique(own.indices)
        samples = bootstrap.samples(predictors.take(used), coefficients[:, used])
        ends = np.cumsum([groups[number].rows for number in chunk])
        for number, end in zip(chunk, ends, strict=True):
            yield number, {name: values[end - groups[number].rows : end] for name, values in samples.items()}


def _sums_of(group: _Group) -> Any:
    from scipy import sparse

    everyone = sparse.coo_array(np.ones((1, len(group.ensembles))))
    return everyone if group.holds is None else sparse.vstack([everyone, group.holds])


def _estimate(metric: Metric, sums: np.ndarray, group: _Group) -> tuple[float, float, float, int]:
    """The difference, its variance over examples and over seeds, and the number of models."""
    difference, over_examples = value_and_variance(metric, sums[:1] / len(group.ensembles))
    if group.holds is None:
        return difference[0], over_examples[0], 0.0, 1
    without = (sums[0] - sums[1:]) / (len(group.ensembles) - group.holds.sum(1))[:, None]
    spread, noise = value_and_variance(metric, without - without.mean(0))
    # The plain jackknife would count the examples' noise a second time.
    over_seeds = (len(without) - 1) / len(without) * np.sum(spread**2 - noise)
    return difference[0], over_examples[0], np.maximum(over_seeds, 0), len(without)


def _intervals(
    difference: np.ndarray,
    over_examples: np.ndarray,
    over_seeds: np.ndarray,
    models: np.ndarray,
    metrics: list[Metric],
    verdicts: tuple[str, str],
) -> dict[str, np.ndarray]:
    from scipy.special import stdtr, stdtrit

    difference = np.where(np.abs(difference) < _ROUNDING, 0, difference)
    variance = over_examples + over_seeds
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        freedom = np.minimum(
            np.where(over_seeds > 0, (models - 1) * (variance / over_seeds) ** 2, np.inf), 1e9
        )
        p_value = np.where(difference == 0, 1, 2 * stdtr(freedom, -np.abs(difference) / np.sqrt(variance)))
    margin = stdtrit(freedom, 0.975) * np.sqrt(variance)
    first_wins = (difference > 0) == np.array([metric.higher_is_better for metric in metrics])
    return {
        "difference": difference,
        "ci_low": difference - margin,
        "ci_high": difference + margin,
        "p_value": p_value,
        "verdict": np.where(p_value < 0.05, np.where(first_wins, *verdicts), "inconclusive").astype(object),
    }
