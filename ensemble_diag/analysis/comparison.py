"""`compare`: is a difference real?"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_count, listing, option, warn
from ensemble_diag.analysis.core.context import AnalysisContext, Names
from ensemble_diag.analysis.core.design import described
from ensemble_diag.analysis.core.grouping import grouped
from ensemble_diag.analysis.core.inference import LEVEL, Evidence, holm, interval, verdict
from ensemble_diag.analysis.core.metric_names import Metrics, checked_metrics, under_poolings
from ensemble_diag.analysis.core.sampling import Sampler, step_of
from ensemble_diag.analysis.core.scoring import member_shares
from ensemble_diag.analysis.core.seed_noise import Mean, check_sums, sums_of_means
from ensemble_diag.analysis.core.served import RECIPE, EnsemblesLike, Served
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.ensembles.resolved import resolve
from ensemble_diag.poolings import VOTE, Pooling, PoolingLike, Poolings, checked_pooling, checked_poolings
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import StoreLike

Baseline: TypeAlias = str | Iterable[str | int] | Mapping[str, float] | Recipe

_NAMES = ["difference", "ci_low", "ci_high", "p_value", "verdict", "seed_noise", "higher_is_better"]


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
    correction: str | None = None,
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
        As for `evaluate`.
    by
        By default each ensemble is a group. With meta columns, a group is the ensembles of one size that
        share them, and its difference is their mean; ``[]`` gives one group for each size.
    baseline, pooling
        Compare the ensembles, under `pooling` (by default ``logit``), with this one: the name of one of
        them or of a model, members, weights or a `Recipe`. ``"single"`` compares each with the mean of its
        members, and is the default where some are recipes, which keep their own pooling.
    poolings
        Without a baseline, the two that are compared: by default ``logit`` minus ``prob``.
    correction
        ``"holm"`` adjusts the p-values, and so the verdicts, for all of a split's groups and metrics. The
        intervals stay those of one comparison.
    n_boot, seed
        Resamples of the examples, or of their groups, for the few metrics whose variance has no formula.

    Returns
    -------
    xarray.Dataset
        ``difference``, ``ci_low``, ``ci_high``, ``p_value`` and ``verdict`` by split, group and metric. The
        verdict is the better pooling (with a baseline, ``better`` or ``worse``) or ``inconclusive``.
        ``seed_noise`` is true where the interval also covers retraining the group's models, which needs
        several ensembles and no model that is in them all. A named baseline is held fixed.

    Notes
    -----
    The default metrics are `accuracy`, `nll` and `brier`. A difference below 1e-6 is rounding, and is given
    as 0. An interval excludes zero exactly where the uncorrected p-value is below 0.05. A split without
    labels gives NaN, as does a group with a model that lacks the split, and one example or one group of
    examples gives no interval. With `by`, a recipe keeps a row of its own.

    A difference in `top5_accuracy`, or in a metric of the confusion matrix, on N examples is given at least
    3/N either side, since seeing none is no proof of none; the latter get more where a class is rare. Where
    McNemar's exact test overrules a verdict on accuracy, the interval's near end moves back past zero, to the
    end of the exact (Clopper-Pearson) interval.
    """
    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    by_default = baseline is None and bool(context.served)
    if by_default and poolings is not None:
        raise ValueError(
            f"A recipe ({context.served.listed}) has a pooling of its own, so there are no two to compare. "
            f"Leave out {option('poolings')}, and name what to compare it with as {option('baseline')}."
        )
    baseline = "single" if by_default else baseline
    used = _poolings(baseline, pooling, poolings)
    # A recipe that is only the baseline is one more model again, after those of the others.
    rival = Served(
        context.store,
        ["baseline"],
        {0: baseline} if isinstance(baseline, Recipe) else {},
        len(context.splits[0].present),
    )
    context.splits = [rival.added_to(split, context.resources) for split in context.splits]
    chosen = under_poolings(checked_metrics(metrics, context.store.classes), used)
    if correction is not None:
        check_name("correction", correction, ["holm"])
    predictors, differences = _differences(context, baseline, rival, used)
    means, coords = grouped(context, by, _NAMES)
    samplers = [Sampler(split, chosen, context.resources, n_boot, seed) for split in context.splits]
    for sampler in samplers:
        check_sums(sampler, means)
    context.try_out(chosen, used)

    evidence = np.array([_evidence(sampler, predictors, differences, means) for sampler in samplers])
    sizes = np.array([sampler.design.effective_size for sampler in samplers])[:, None, None]
    steps = np.array([[[step_of(metric, split) for metric in chosen]] for split in context.splits])
    variables = interval(Evidence(*np.moveaxis(evidence, -1, 0)), steps, sizes)
    sides = (used[0].name, used[1].name) if baseline is None else ("better", "worse")
    rising = np.array([metric.higher_is_better for metric in chosen])
    verdicts = verdict(variables["ci_low"], variables["ci_high"], rising, (*sides, "inconclusive")).astype(
        object
    )
    if correction:
        variables["p_value"] = np.array([holm(of_split) for of_split in variables["p_value"]])
        verdicts[variables["p_value"] >= LEVEL] = "inconclusive"
    over_seeds = np.array([[mean.holds is not None] for mean in means])
    variables |= {"verdict": verdicts, "seed_noise": over_seeds & np.isfinite(variables["ci_low"])}

    coords |= {
        "split": [split.name for split in context.splits],
        "metric": [metric.name for metric in chosen],
        "higher_is_better": ("metric", rising.astype(np.int8)),
    }
    first = RECIPE.name if context.served.is_all else used[0].name
    second = "single (the mean of the members)" if by_default else "baseline"
    attrs: dict[str, Any] = {"comparison": f"{first} minus {used[1].name if baseline is None else second}"}
    attrs |= ({"baseline": "single"} if by_default else {}) | context.served.described(context.splits, rival)
    attrs |= {"poolings": list(sides)} if baseline is None else {}
    attrs |= ({"correction": correction} if correction else {}) | described(context.splits)
    dims = ("split", "group", "metric")
    return xr.Dataset({name: (dims, values) for name, values in variables.items()}, coords, attrs)


def _evidence(sampler: Sampler, predictors: Predictors, differences: Any, means: list[Mean]) -> np.ndarray:
    """As (mean, metric, field of `Evidence`)."""
    found = np.full((len(means), len(sampler.metrics), len(Evidence._fields)), np.nan)
    if sampler.split.labels is None:
        return found
    for number, sums in sums_of_means(sampler, predictors, differences, means):
        for place, metric in enumerate(sampler.metrics):
            mean, own = means[number], sums[metric.name]
            evidence = Evidence.of(mean.samples(own), sampler.design, is_rate=metric.is_rate)
            if mean.holds is not None:  # the spread holds the examples' noise, which is counted already
                spread = mean.spread(own)
                evidence = evidence.plus(np.maximum(spread.variance - spread.noise, 0), spread.freedom)
            found[number, place] = evidence
    return found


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


def _differences(
    context: AnalysisContext, baseline: Baseline | None, rival: Served, poolings: list[Pooling]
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
            _baseline(context, baseline, rival, poolings),
            sparse.csr_array(np.ones((len(ensembles), 1))),
        )
        if gaps := [split.name for split in context.splits if not split.present[others.models].all()]:
            warn(f"The baseline has no predictions on {listing(gaps)}, so every difference there is NaN.")
    return context.served.pooled(ensembles, poolings) + others, sparse.hstack([each, -shares], "csr")


def _baseline(
    context: AnalysisContext, baseline: Baseline, rival: Served, poolings: list[Pooling]
) -> Predictors:
    if isinstance(baseline, Recipe):
        return Predictors.alone(np.array([rival.first_model]))
    if isinstance(baseline, str):
        names = context.resolved.names
        check_name(
            f"ensemble or model for {option('baseline')}",
            baseline,
            ["single", *names, *context.resolved.meta.index],
        )
        if baseline in names:
            return context.served.pooled(context.ensembles, poolings).take(np.array([names.index(baseline)]))
        baseline = [baseline]
    return resolve(context.store, {"baseline": baseline}).predictors.under(poolings)
