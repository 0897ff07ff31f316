"""Calibrate ensembles by temperature scaling, and compute their reliability and risk curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_count, listing, option, warn
from ensemble_diag.analysis import folds as folding
from ensemble_diag.analysis import long_tail
from ensemble_diag.analysis.context import AnalysisContext, Names, Variable, examples_of
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.masks import masking_models, with_masks
from ensemble_diag.analysis.metric_names import Metrics, checked_metrics
from ensemble_diag.analysis.metrics import DEFAULT_METRICS, MetricSpec, positive_attrs
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike
from ensemble_diag.analysis.scoring import ScoringPlan, SplitScores, member_shares, metric_variables, score
from ensemble_diag.analysis.temperatures import STATUSES, FitData, fit_temperatures
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.engine.tallies import EXAMPLES, UNCERTAINTY, WRONG
from ensemble_diag.poolings import JOINT, LOGIT, PROB, SINGLE, Pooling, Poolings, code_of
from ensemble_diag.records import Logits, Provenance
from ensemble_diag.store import SplitData, StoreLike
from ensemble_diag.store.default_splits import VALIDATION, fit_split

ORDERS = ("pool-then-calibrate", "calibrate-then-pool", "joint")
_BY_BIN = ("bin_count", "bin_confidence", "bin_accuracy")  # The variables of `curves`, by dimension.
_BY_FRACTION = ("risk", "oracle_accuracy")


def calibrate(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    fit: str | None = None,
    order: str = "pool-then-calibrate",
    metrics: Metrics = DEFAULT_METRICS,
    poolings: Poolings | None = None,
    target_prior: long_tail.Prior | None = None,
    cross_fit: bool | None = None,
    folds: int = 5,
    repeats: int = 1,
    seed: int = 0,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit the temperature T that minimises the NLL on one split, and score every split with it.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles or recipes, in any form that `evaluate` accepts.
    splits
        The splits to score. The default is all of them.
    fit
        The split to fit on. Its temperatures are applied unchanged to the others. The default is ``val``.
        If there is none, ``test`` or the only labelled split is used, and is cross-fitted.
    order
        ``pool-then-calibrate`` scales the pooled log-probabilities, ``calibrate-then-pool`` first gives
        each member its own T, and ``joint`` fits one T for all the members inside the pool.
    metrics
        Names of metrics, or `Metric` objects.
    poolings
        The poolings, as in `evaluate`, except ``vote``, which no temperature changes.
    target_prior
        The class mix to which the fit split is reweighted: ``"uniform"``, a share for each class, or a
        dict by class name.
    cross_fit
        Whether to score each fold of the fit split at the T that was fitted on its other folds.
    folds, repeats, seed
        The number of folds, the number of divisions into folds to average over, and their random seed.
        A split that has folds of its own is divided by those.
    per, frequency
        Break the results down by class, example, frequency group or an annotated column, as in `evaluate`.
    tau
        The strength of the logit adjustment for the training class mix, as in `evaluate`.
    n_jobs, memory
        The number of threads and the working memory. Neither changes the result.
    client
        A `dask.distributed.Client` whose workers do the work, as in `evaluate`.

    Returns
    -------
    xarray.Dataset
        The metrics after scaling, with ``temperature`` and ``status`` by ensemble and pooling, and
        ``model_temperature`` and ``model_status`` by model. These come from the whole fit split. If each
        member has its own T, ``temperature`` is their mean and ``status`` is their worst. ``in_sample`` is
        true for a split that was fitted and scored on the same examples, or that a recipe was fitted on.

    Notes
    -----
    T lies between 0.01 and 100. A recipe's T is applied on top of its own temperature. The adjustment of
    `tau` follows the scaling, as in `softmax(l / T - tau * log(frequency))`, also while T is fitted.

    | `order` | `logit` | `prob` |
    |---|---|---|
    | `pool-then-calibrate` | `softmax(mean(z) / T)` | `softmax(log(mean(p)) / T)` |
    | `calibrate-then-pool` | `softmax(mean(z_m / T_m))` | `mean(softmax(z_m / T_m))` |
    | `joint` | as the first | `mean(softmax(z_m / T))` |

    The `joint` NLL under `prob` is not convex, so its fit refines the best of 25 temperatures. A recipe takes
    only the first order, and only these two poolings have a `joint` order.

    | `status` | meaning | T |
    |---|---|---|
    | `converged` | The NLL has its minimum at T. | fitted |
    | `at_bound` | The NLL still falls at a limit, as for a model that is worse than chance. | 0.01 or 100 |
    | `separable` | There is no mistake, so the NLL falls without end. Fit on more examples. | 0.01 |
    | `flat` | All classes always have the same score. | 1 |
    | `missing` | A member has no predictions on the fit split. | NaN |

    The fit split is scored in sample if it is `val` or is named by `fit`, unless `cross_fit=True`.
    Cross-fitting cuts each class's rows into contiguous blocks, unless the split has folds or groups. On
    shuffled rows, `folds=2, repeats=5` corresponds to the calibrated log-likelihood of Ashukha et al. (2020).

    A masked class, such as the padding of a multiple-choice question, gets no probability at any temperature.

    `target_prior` weights each example by its class's share divided by that class's frequency in the fit
    split. A class with no example is left out, with a warning. The metrics that are returned are not
    reweighted. Without `target_prior`, a warning says if the fit split's mix is far from another split's.

    References
    ----------
    Guo et al. (2017), On Calibration of Modern Neural Networks.
    Rahaman and Thiery (2021), Uncertainty Quantification and Deep Ensembles.

    Examples
    --------
    >>> result = ed.calibrate(ed.demo_store(), [[0, 1, 2]], metrics="nll", poolings="logit")
    >>> result["status"].item()
    'converged'
    """
    check_name("order", order, ORDERS)
    for name, value, least in (("folds", folds, 2), ("repeats", repeats, 1), ("seed", seed, 0)):
        checked_count(name, value, least)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency, tau
    )
    chosen = checked_metrics(metrics, context.store)
    plan = _plan(context, context.poolings(poolings, also=[SINGLE]), order)
    plan.check_size(context, chosen)
    context.try_out(chosen, plan.poolings)

    fitted, labels = fit_split(context.store, fit)
    scored = {split.name: split for split in context.splits}
    fitted = scored.get(fitted.name) or context.served.added_to(fitted, context.resources)
    masking = masking_models(fitted, plan.models)
    fitted = with_masks(fitted, masking)
    cross_fit = (fit is None and fitted.name not in VALIDATION) if cross_fit is None else cross_fit
    is_scored = fitted.name in scored
    folded = folding.folds_of(fitted, folds, repeats, seed) if cross_fit and is_scored else None
    cuts = folded.cuts if folded else []
    masks = np.vstack([np.ones(len(labels)), *(~folding.held_out(cut) for cut in cuts)])
    masks *= _weights(context, fitted, target_prior, is_scored)

    own_first = order == "calibrate-then-pool"
    to_fit = Predictors.alone(plan.models) if own_first else plan.everyone
    data = FitData(fitted, labels, masks, context.resources, context.logit_adjustment)
    betas, statuses = fit_temperatures(data, to_fit)

    whole = [_FittedTemperatures(betas[:, :1], None, own_first)]
    by_cut = np.split(betas[:, 1:], len(cuts), 1) if cuts else []
    crossed = [
        _FittedTemperatures(own, cut, own_first) for own, cut in zip(by_cut, cuts, strict=True)
    ] or whole
    by_split = [
        _mean_scores(
            context, with_masks(split, masking), plan, chosen, crossed if split.name == fitted.name else whole
        )
        for split in context.splits
    ]

    in_sample = [
        (split.name == fitted.name and not cross_fit) or context.served.was_fitted_on(split)
        for split in context.splits
    ]
    variables = _fit_variables(plan, 1 / betas[:, 0], statuses[:, 0], own_first)
    variables["in_sample"] = ("split",), np.array(in_sample)
    variables |= metric_variables(context, chosen, by_split)
    attrs = {"fit": fitted.name, "order": order, "cross_fit_folds": int(cuts[0].max()) + 1 if cuts else 0}
    attrs |= described([*context.splits, fitted]) | ({"folds": folded.described} if folded else {})
    attrs |= long_tail.prior_attrs(target_prior, context.store.classes) | positive_attrs(chosen)
    return context.result(
        variables, attrs, pooling=plan.names, model=context.resolved.meta.index[plan.models]
    )


def _plan(context: AnalysisContext, poolings: list[Pooling], order: str) -> ScoringPlan:
    """Plan the scoring for one order of calibration, and refuse what that order does not apply to."""
    if context.served and order != ORDERS[0]:
        raise ValueError(
            f"{option('order', order)} scales members before they are pooled, and a recipe "
            f"({context.served.listed}) pools them as it is served. Leave the order out to scale its output."
        )
    plan = ScoringPlan.of(context.ensembles, poolings, context.served, with_models=True)
    if order != "joint":
        return plan
    if context.logit_adjustment.tau:
        raise ValueError(
            f"{option('tau')} cannot be combined with {option('order', 'joint')}. Use another order."
        )
    if others := [
        each.name
        for each in poolings
        if each is not SINGLE and code_of(each) not in (code_of(LOGIT), code_of(PROB))
    ]:
        raise ValueError(
            f"{option('order', 'joint')} is for logit and prob pooling, not {listing(others)}. "
            f"Use {option('order', 'calibrate-then-pool')}, or leave the order out."
        )
    joint = np.where(plan.pooled.codes == code_of(PROB), np.array(JOINT), plan.pooled.poolings)
    return replace(plan, pooled=replace(plan.pooled, poolings=joint))


def _weights(
    context: AnalysisContext, fitted: SplitData, target_prior: long_tail.Prior | None, is_scored: bool
) -> np.ndarray:
    """Return each example's weight in the fit, and warn of any model or class that the fit split lacks."""
    models = context.ensembles.distinct_models
    lacking = context.resolved.meta.index[models[~fitted.present[models]]]
    if len(lacking) and not is_scored:  # For a scored split, the context has already warned.
        warn(f"The fit split {fitted.name!r} lacks {listing(lacking)}, so their ensembles are NaN.")
    if target_prior is None:
        long_tail.warn_of_other_mixes(fitted, context.splits)
    prior = None if target_prior is None else long_tail.checked_prior(target_prior, context.store.classes)
    return long_tail.example_weights(fitted, prior, context.store.classes)


@dataclass(frozen=True, eq=False)
class _FittedTemperatures:
    """Fitted temperatures, ready to apply."""

    betas: np.ndarray  # (predictor, fold), with the single models first.
    fold_of: np.ndarray | None
    own_first: bool  # Whether each model is scaled before pooling.

    def scores(
        self, context: AnalysisContext, split: SplitData, plan: ScoringPlan, metrics: Sequence[MetricSpec]
    ) -> Arrays:
        """Score a split at these temperatures."""
        present, sources, adjustment = split.present.copy(), list(split.sources), None
        present[plan.models] &= np.isfinite(self.betas[: len(plan.models), 0])
        # Every model has a temperature, but only the pooling `single` needs the models' own scores.
        alone = plan.models if SINGLE in plan.poolings else plan.models[:0]
        if self.own_first:
            for model, betas in zip(plan.models, self.betas.astype(np.float32), strict=True):
                if (source := sources[model]) is not None:
                    sources[model] = _Scaled(source, betas, self.fold_of)
        else:
            betas = self.betas[len(plan.models) - len(alone) :]
            adjustment = Adjustment.scaling(betas, context.n_classes, self.fold_of)
        split = replace(split, present=present, sources=sources)
        found = score(context, split, split.labels, alone, plan.pooled, metrics, adjustment)
        return plan.arrange(found)


def _mean_scores(
    context: AnalysisContext,
    split: SplitData,
    plan: ScoringPlan,
    metrics: Sequence[MetricSpec],
    scalings: Sequence[_FittedTemperatures],
) -> Arrays:
    """Average the scores over several sets of temperatures, one for each division into folds."""
    totals: Arrays = {}
    for scaling in scalings:
        for name, values in scaling.scores(context, split, plan, metrics).items():
            totals[name] = totals.get(name, 0) + values
    return {name: totals.pop(name) / len(scalings) for name in list(totals)}


@dataclass(frozen=True, eq=False)
class _Scaled:
    """A model's logits at its own temperature."""

    source: Logits
    betas: np.ndarray  # By fold.
    fold_of: np.ndarray | None

    @property
    def provenance(self) -> Provenance:
        return self.source.provenance

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self.source.read_into(start, stop, out)
        np.clip(out, -1e36, 1e36, out=out)  # The largest beta must leave them finite.
        out *= self.betas[0] if self.fold_of is None else self.betas[self.fold_of[start:stop], None]


def _fit_variables(
    plan: ScoringPlan, temperatures: np.ndarray, statuses: np.ndarray, own_first: bool
) -> dict[str, Variable]:
    """Make the result's variables for the fitted temperatures and their statuses."""
    count, ensembles = len(plan.models), plan.ensembles
    mean = member_shares(ensembles, plan.models) @ temperatures[:count]
    worst = ensembles.over_members(np.maximum, statuses[np.searchsorted(plan.models, ensembles.models)])
    temperature = np.repeat(mean[:, None], len(plan.poolings), 1)
    status = np.repeat(worst[:, None], len(plan.poolings), 1)
    if not own_first:
        pooled = np.not_equal(plan.names, SINGLE.name)
        for into, fitted in ((temperature, temperatures), (status, statuses)):
            into[:, pooled] = fitted[count:].reshape(len(ensembles), pooled.sum())
    names = np.array(STATUSES, dtype=object)
    return {
        "temperature": (("ensemble", "pooling"), temperature),
        "status": (("ensemble", "pooling"), names[status]),
        "model_temperature": (("model",), temperatures[:count]),
        "model_status": (("model",), names[statuses[:count]]),
    }


def curves(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    fractions: Sequence[float] | np.ndarray | None = None,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Compute reliability bins, risk against coverage, and oracle-collaborative accuracy.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles or recipes, in any form that `evaluate` accepts.
    splits
        The splits to score. The default is all of them.
    poolings
        The poolings, as in `evaluate`, except ``vote``, which has no confidence.
    fractions
        The shares of the examples at which to evaluate the curves. A share a stands for `floor(a N)` of
        the N examples. The default is 0, 0.01, ... 1.
    tau
        The strength of the logit adjustment for the training class mix, as in `evaluate`.
    n_jobs, memory
        The number of threads and the working memory. Neither changes the result.
    client
        A `dask.distributed.Client` whose workers do the work, as in `evaluate`.

    Returns
    -------
    xarray.Dataset
        ``bin_count``, ``bin_confidence`` and ``bin_accuracy`` have the dimension ``bin``: the 15 bins of
        ``ece``, each from ``bin_low`` to ``bin_high``. Two variables have the dimension ``fraction``.
        ``risk`` is the error rate on that share of the most confident examples, and ``oracle_accuracy``
        is the accuracy if that share of the least confident examples counts as correct.

    Notes
    -----
    The curves need labels. Examples of equal confidence share their mistakes, so their order does not matter.
    An empty bin has a count of 0 and NaN for the rest, and the risk at a fraction of 0 is NaN. Under
    ``single``, a bin pools the members' examples, and ``risk``, ``oracle_accuracy`` and ``bin_count`` are
    means over the members. These curves and ``aurc`` count positions in a ranking, so sample weights that are
    not whole numbers are scaled to a mean of 1.

    References
    ----------
    Kivlichan et al. (2021), Measuring and Improving Model-Moderator Collaboration using Uncertainty
    Estimation.

    Examples
    --------
    >>> result = ed.curves(ed.demo_store(), [[0, 1, 2]], splits="test", poolings="prob", fractions=[0.5, 1])
    >>> confident_half, everything = result["risk"].values.ravel()
    >>> bool(confident_half < everything)
    True
    """
    shares = np.arange(101) / 100 if fractions is None else np.unique(fractions)
    if shares.dtype.kind not in "fiu" or not len(shares) or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"{option('fractions')} must be numbers from 0 to 1, not {fractions!r}.")
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client), tau=tau)
    plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=[SINGLE]), context.served)
    context.try_out([], plan.poolings)
    points = len(_BY_BIN) * BINS + len(_BY_FRACTION) * len(shares)
    context.check_size(len(plan.poolings) * points, [None], model_values=len(plan.models) * points)
    by_split = [_curves_of_split(context, split, plan, shares) for split in context.splits]
    variables = {
        name: context.variable([found[name] for found in by_split], ("ensemble", "pooling"), dim)
        for dim, names in (("bin", _BY_BIN), ("fraction", _BY_FRACTION))
        for name in names
    }
    edges = np.arange(BINS + 1) / BINS
    result = context.result(variables, {}, pooling=plan.names, bin=range(BINS), fraction=shares.astype(float))
    return result.assign_coords(bin_low=("bin", edges[:-1]), bin_high=("bin", edges[1:]))


def _curves_of_split(
    context: AnalysisContext, split: SplitData, plan: ScoringPlan, shares: np.ndarray
) -> Arrays:
    everyone = context.logit_adjustment.applied_to(plan.everyone)
    lengths = dict.fromkeys(_BY_BIN, BINS) | dict.fromkeys(_BY_FRACTION, len(shares))
    found = {name: np.full((len(everyone), length), np.nan) for name, length in lengths.items()}
    rows = everyone.within(split.present)
    if split.labels is not None and len(rows):
        examples = examples_of(split)
        # The slack is for a product such as 0.29 * 100, which falls just short of 29.
        counts = np.floor(shares * examples.n_places + 1e-9).astype(np.int64)
        job = Score(examples, Needs.RANKS, partial(_sums, counts))
        for name, values in sweep(split, everyone.take(rows), job, context.resources, split.name).items():
            found[name][rows] = values
    found = plan.arrange(SplitScores.parted(found, plan.models))
    with np.errstate(invalid="ignore"):
        return found | {name: found[name] / found["bin_count"] for name in ("bin_confidence", "bin_accuracy")}


def _sums(counts: np.ndarray, outcomes: Outcomes) -> Arrays:
    """Compute the curves of a batch, leaving each bin's confidence and accuracy as sums."""
    examples = outcomes.examples
    size, bins = round(examples.n_places), outcomes.bins[:, :, 0] * examples.unit
    kept, places = np.unique(np.concatenate([counts, size - counts]), return_inverse=True)
    errors = np.empty((len(bins[0]), len(kept)))
    outcomes.for_sorted_keys(
        lambda rows, keys, _: outcomes.scans.errors_among_most_confident(
            keys, len(examples), kept, errors[rows]
        )
    )
    covered, unreviewed = np.split(errors[:, places], 2, axis=1)
    return {
        "bin_count": bins[EXAMPLES],
        "bin_confidence": bins[EXAMPLES] - bins[UNCERTAINTY],
        "bin_accuracy": bins[EXAMPLES] - bins[WRONG],
        "risk": covered / counts,
        "oracle_accuracy": 1 - unreviewed / size,
    }
