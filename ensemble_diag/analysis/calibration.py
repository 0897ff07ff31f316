"""`calibrate`: fit temperatures on one split, and score every split with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_names, listing, warn
from ensemble_diag.analysis import folds as folding
from ensemble_diag.analysis import long_tail
from ensemble_diag.analysis.fitting import MISSING, STATUSES, Evidence, fit_temperatures
from ensemble_diag.analysis.metrics import DEFAULT_METRICS, DEFAULT_POOLINGS, Metric, checked_metrics
from ensemble_diag.analysis.scores import Lineup, member_mean, metric_variables, score
from ensemble_diag.analysis.study import Names, Study
from ensemble_diag.engine.predictors import JOINT, PROB, Adjustment, Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.schedule import Arrays
from ensemble_diag.ensembles.roster import EnsemblesLike
from ensemble_diag.store import SplitData, StoreLike
from ensemble_diag.store.records import Logits, Provenance

ORDERS = ("pool-then-calibrate", "calibrate-then-pool", "joint")


def calibrate(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    fit: str | None = None,
    order: str = "pool-then-calibrate",
    metrics: Names = DEFAULT_METRICS,
    poolings: Names = DEFAULT_POOLINGS,
    target_prior: long_tail.Prior | None = None,
    cross_fit: bool | None = None,
    folds: int = 5,
    repeats: int = 1,
    seed: int = 0,
    per: str | None = None,
    frequency: str = "thirds",
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
) -> xr.Dataset:
    """Fit the temperature T, from 0.01 to 100, that minimises the NLL, and score with it.

    Parameters
    ----------
    store, ensembles, splits, metrics, poolings, per, frequency, n_jobs, memory
        As for :func:`evaluate`, but without ``vote``, which no temperature changes.
    fit
        The split to fit on; its temperatures are applied unchanged to the others. By default ``val``.
        Without one, ``test`` or the only labelled split, which is then cross-fitted.
    order
        ``pool-then-calibrate`` scales the pooled log-probabilities, ``calibrate-then-pool`` gives each
        member its own T first, and ``joint`` fits one T for all members inside the pool.
    target_prior
        ``"uniform"``, or a share for each class: the mix to which the fit split is reweighted for fitting.
    cross_fit, folds, repeats, seed
        Whether each fold of the fit split is scored at the T fitted on its other folds, and over how many
        random cuts that is averaged.

    Returns
    -------
    The metrics after scaling; ``temperature`` and ``status`` by ensemble and pooling, and
    ``model_temperature`` and ``model_status`` by model, all from the whole fit split; and ``in_sample``,
    true for a split that was fitted and scored on the same examples. Where each member has its own T,
    ``temperature`` is their mean and ``status`` their worst.

    References
    ----------
    Guo et al. (2017), On Calibration of Modern Neural Networks.
    Rahaman and Thiery (2021), Uncertainty Quantification and Deep Ensembles.
    """
    check_name("order", order, ORDERS)
    for option, value, least in (("folds", folds, 2), ("repeats", repeats, 1), ("seed", seed, 0)):
        folding.check_count(option, value, least)
    study = Study(store, ensembles, splits, Resources.checked(n_jobs, memory), per, frequency)
    chosen = checked_metrics(metrics, study.n_classes)
    lineup = Lineup.of(
        study.ensembles, checked_names("pooling", poolings, DEFAULT_POOLINGS), with_models=True
    )
    study.check_size(len(lineup.poolings), [metric.breakdown(study.per) for metric in chosen])
    if order == "joint":
        codes = lineup.pooled.poolings
        lineup = replace(
            lineup, pooled=replace(lineup.pooled, poolings=np.where(codes == PROB, JOINT, codes))
        )

    fitted, labels = folding.fit_split(study.store, fit)
    cross_fit = (fit is None and fitted.name != "val") if cross_fit is None else cross_fit
    is_scored = any(split.name == fitted.name for split in study.splits)
    rng = np.random.default_rng(seed)
    cuts = [folding.cut(labels, folds, rng) for _ in range(repeats if cross_fit and is_scored else 0)]
    masks = np.vstack([np.ones(len(labels)), *(~folding.held_out(cut) for cut in cuts)])
    masks *= _weights(study, fitted, labels, target_prior, is_scored)

    own_first = order == "calibrate-then-pool"
    to_fit = Predictors.alone(lineup.models) if own_first else lineup.everyone
    betas, statuses = fit_temperatures(Evidence(fitted, labels, masks, study.resources), to_fit)

    by_split = []
    for split in study.splits:
        crossed = cuts if split.name == fitted.name else []
        plans = (
            zip(np.split(betas[:, 1:], len(crossed), 1), crossed, strict=True)
            if crossed
            else [(betas[:, :1], None)]
        )
        runs = [_score_scaled(study, split, lineup, chosen, own_first, *plan) for plan in plans]
        by_split.append({name: sum(run[name] for run in runs) / len(runs) for name in runs[0]})

    in_sample = [split.name == fitted.name and not cross_fit for split in study.splits]
    variables = _fit_variables(study, lineup, 1 / betas[:, 0], statuses[:, 0], own_first)
    variables |= {"in_sample": (("split",), np.array(in_sample))} | metric_variables(study, chosen, by_split)
    attrs = {"fit": fitted.name, "order": order, "cross_fit_folds": int(cuts[0].max()) + 1 if cuts else 0}
    return study.result(
        variables, attrs, pooling=lineup.poolings, model=study.roster.meta.index[lineup.models]
    )


def _weights(
    study: Study, fitted: SplitData, labels: np.ndarray, target_prior: long_tail.Prior | None, is_scored: bool
) -> np.ndarray:
    models = study.ensembles.distinct_models
    lacking = study.roster.meta.index[models[~fitted.present[models]]]
    if len(lacking) and not is_scored:  # of a scored split, the study has warned
        warn(f"Split {fitted.name!r}, which is fitted on, lacks {listing(lacking)}: their ensembles are NaN.")
    if target_prior is None:
        long_tail.warn_of_other_mixes(fitted, study.splits)
    prior = None if target_prior is None else long_tail.checked_prior(target_prior, study.store.classes)
    return long_tail.example_weights(fitted, labels, prior, study.store.classes)


def _score_scaled(
    study: Study,
    split: SplitData,
    lineup: Lineup,
    metrics: Sequence[Metric],
    own_first: bool,
    betas: np.ndarray,
    fold_of: np.ndarray | None,
) -> Arrays:
    present, sources = split.present.copy(), list(split.sources)
    present[lineup.models] &= np.isfinite(betas[: len(lineup.models), 0])
    if own_first:
        for model, own in zip(lineup.models, betas, strict=True):
            sources[model] = (source := sources[model]) and _Scaled(source, own.astype(np.float32), fold_of)
    adjustment = None if own_first else Adjustment.scaling(betas, study.n_classes, fold_of)
    split = replace(split, present=present, sources=sources)
    return lineup.arrange(
        score(study, split, split.labels, lineup.models, lineup.pooled, metrics, adjustment)
    )


@dataclass(frozen=True, eq=False)
class _Scaled:
    """A model's logits at its own temperature."""

    source: Logits
    betas: np.ndarray  # by fold
    fold_of: np.ndarray | None

    @property
    def provenance(self) -> Provenance:
        return self.source.provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self.source.read_into(start, stop, out)
        np.clip(out, -1e36, 1e36, out=out)  # so that the largest beta leaves them finite
        out *= self.betas[0] if self.fold_of is None else self.betas[self.fold_of[start:stop], None]


def _fit_variables(
    study: Study, lineup: Lineup, temperatures: np.ndarray, statuses: np.ndarray, own_first: bool
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    count, ensembles = len(lineup.models), study.ensembles
    by_model, status_by_model = (
        np.full((len(study.roster.meta), 1), np.nan),
        np.full(len(study.roster.meta), MISSING),
    )
    by_model[lineup.models, 0], status_by_model[lineup.models] = temperatures[:count], statuses[:count]
    temperature = np.repeat(member_mean(ensembles, by_model), len(lineup.poolings), 1)
    status = np.repeat(
        ensembles.over_members(np.maximum, status_by_model[ensembles.models])[:, None],
        len(lineup.poolings),
        1,
    )
    if not own_first:
        pooled = np.not_equal(lineup.poolings, "single")
        for into, fitted in ((temperature, temperatures), (status, statuses)):
            into[:, pooled] = fitted[count:].reshape(len(ensembles), pooled.sum())
    names = np.array(STATUSES, dtype=object)
    return {
        "temperature": (("ensemble", "pooling"), temperature),
        "status": (("ensemble", "pooling"), names[status]),
        "model_temperature": (("model",), temperatures[:count]),
        "model_status": (("model",), names[statuses[:count]]),
    }
