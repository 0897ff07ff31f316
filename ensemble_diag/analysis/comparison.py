"""Test whether a difference is real: between two poolings, or between ensembles and a baseline."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_count, listing, option, warn
from ensemble_diag.analysis import long_tail
from ensemble_diag.analysis.context import AnalysisContext, Names, examples_of, with_weights
from ensemble_diag.analysis.inference import (
    LEVEL,
    Design,
    Estimate,
    described,
    exact_p_value,
    holm,
    interval,
    value_and_variance,
    verdict,
)
from ensemble_diag.analysis.metric_names import Metrics, checked_metrics, under_poolings
from ensemble_diag.analysis.metrics import METRICS, MetricSpec, positive_attrs
from ensemble_diag.analysis.recipe_scoring import RECIPE, EnsemblesLike, Served
from ensemble_diag.analysis.rivals import RIVALS, rivals_of
from ensemble_diag.analysis.sampling import Mean, Sampler, grouped, samples_of_means, step_of
from ensemble_diag.analysis.scoring import member_shares
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.ensembles.resolved import resolve
from ensemble_diag.poolings import (
    LOGIT,
    PROB,
    VOTE,
    Pooling,
    PoolingLike,
    Poolings,
    checked_pooling,
    checked_poolings,
)
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.store import SplitData, StoreLike
from ensemble_diag.store.floors import default_pooling

Baseline: TypeAlias = str | Iterable[str | int] | Mapping[str, float] | Recipe

INCONCLUSIVE = "inconclusive"
# The names that a result uses, which a meta column must not take.
_NAMES = [
    *("difference", "ci_low", "ci_high", "p_value", "verdict"),
    *("seed_noise", "floor_decides", "higher_is_better"),
]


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
    per: str | None = None,
    frequency: str = "thirds",
    n_boot: int = 1000,
    seed: int = 0,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Compare two poolings, or ensembles with a baseline, with a 95% interval and a verdict.

    By default the difference is logit pooling minus prob pooling. It is paired, since both sides are scored
    on the same examples, and its interval is `difference +- t * standard error`.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles or recipes, in any form that `evaluate` accepts.
    splits
        The splits to score. The default is all of them.
    by
        Meta columns by which to group the ensembles. A group is the ensembles of one size that share
        them, and its difference is their mean. ``[]`` gives one group for each size. By default each
        ensemble is a group.
    metrics
        Names of metrics, or `Metric` objects.
    baseline
        What to compare the ensembles with: the name of one of them or of a model, members, weights or a
        `Recipe`. ``"single"`` compares each with the mean of its members. If some ensembles are recipes,
        there are two baselines by default: the best single model, and the plain average of the models'
        probabilities.
    pooling
        The pooling of the ensembles and the baseline. The default is that of `predict`. A recipe keeps
        its own.
    poolings
        The two poolings to compare if there is no baseline. The default is ``logit`` and ``prob``.
    correction
        ``"holm"`` adjusts the p-values, and so the verdicts, for all the comparisons on a split. The
        intervals remain those of a single comparison.
    per, frequency
        Compare within each ``"class"``, each ``"frequency"`` group or each value of an annotated column, as
        in `evaluate`. The first two are for ``accuracy``, ``top5_accuracy``, ``nll`` and ``brier``.
    n_boot, seed
        The number of bootstrap resamples and their random seed, for metrics whose variance has no formula.
    tau
        The strength of the logit adjustment for the training class mix, as in `evaluate`.
    n_jobs, memory
        The number of threads and the working memory. Neither changes the result.
    client
        A `dask.distributed.Client` whose workers do the work, as in `evaluate`.

    Returns
    -------
    xarray.Dataset
        ``difference``, ``ci_low``, ``ci_high``, ``p_value`` and ``verdict`` by split, group and metric. The
        verdict is the better pooling (with a baseline, ``better`` or ``worse``) or ``inconclusive``.
        ``seed_noise`` is true if the interval also covers retraining the group's models, which needs
        several ensembles and no model that is in all of them. A named baseline is held fixed, and the
        attribute ``baseline`` names it. With the two default baselines of a recipe, the variables also
        have the dimension ``baseline``, labelled ``best single model`` and ``plain average``.

    Notes
    -----
    The default baselines of a recipe are those of its own table of scores, fitted in the same way on its fit
    split: each has a temperature, any offsets for its metric, and the same limit on cost. They also get the
    recipe's class mix, and its cost matrix or a threshold for the same target. If the recipe has a target
    prior, the examples are weighted to it. Ensembles that are not recipes meet the first recipe's baselines.

    If members give probabilities of exactly zero, two poolings are also compared with the zeros raised to
    floors of 1e-16 and 1e-3 (less for over ten classes). If a verdict does not hold at both, it becomes
    ``inconclusive``, the variable ``floor_decides`` is true, and the interval spans those of all the floors.

    A difference below 1e-6 is rounding error, and is given as 0. An interval excludes zero exactly when the
    uncorrected p-value is below 0.05. A split without labels gives NaN, as does a group with a model that
    lacks the split. One example, or one group of examples, gives no interval. With `by`, each recipe keeps a
    row of its own.

    On N examples, the interval of `top5_accuracy` or of a metric of the confusion matrix reaches at least 3/N
    to either side, because observing no difference does not prove that there is none. It is wider still if
    the metric depends on a rare class. If McNemar's exact test overrules a verdict on accuracy, the
    interval's near end is that of the exact (Clopper-Pearson) interval, which includes zero.

    References
    ----------
    DeLong, DeLong and Clarke-Pearson (1988), Comparing the Areas under Two or More Correlated Receiver
    Operating Characteristic Curves.
    Holm (1979), A Simple Sequentially Rejective Multiple Test Procedure.

    Examples
    --------
    >>> result = ed.compare(ed.demo_store(), [[0, 1, 2]], baseline="single", splits="test", metrics="nll")
    >>> result["verdict"].item()
    'better'
    """
    checked_count("n_boot", n_boot, 2)
    checked_count("seed", seed, 0)
    resources = Resources.checked(n_jobs, memory, client)
    context = AnalysisContext(store, ensembles, splits, resources, per, frequency, tau)
    if context.served and baseline is None and poolings is not None:
        raise ValueError(
            f"A recipe ({context.served.listed}) has a pooling of its own, so there are no two to compare. "
            f"Leave out {option('poolings')}, and name what to compare it with as {option('baseline')}."
        )
    of_poolings = baseline is None and not context.served
    against_rivals = baseline is None and not of_poolings
    if of_poolings:
        used = _two_poolings(pooling, poolings)
    elif poolings is not None:
        raise ValueError(f"With {option('baseline')}, name one pooling, as {option('pooling')}.")
    else:
        named = None if baseline is None else _named_baseline(context, baseline)
        members = context.ensembles + named.members if named and named.members else context.ensembles
        used = [checked_pooling(pooling or default_pooling(context.store, members.distinct_models), [VOTE])]
    chosen = under_poolings(checked_metrics(metrics, context.store, for_votes=VOTE in used), used)
    _check_breakdown(context, per, chosen)
    if correction is not None:
        check_name("correction", correction, ["holm"])
    means, coords = grouped(context, by, [*_NAMES, "baseline"] if against_rivals else _NAMES)
    context.try_out(chosen, used)

    if of_poolings:
        plan = _between_poolings(context, used)
    else:
        plan = _against(context, named, used[0]) if named else _against_rivals(context, used[0])
    # The differences have a block of rows for each baseline, and each block has all the groups.
    starts = range(0, plan.differences.shape[0], len(context.ensembles))
    means = [replace(mean, ensembles=mean.ensembles + start) for mean in means for start in starts]

    def tested(split: SplitData) -> Arrays:
        return _tested(context, Sampler(split, chosen, resources, n_boot, seed), plan, means, correction)

    by_split = [tested(plan.recipes.added_to(split, context.resources)) for split in context.splits]
    floored = [context.under_other_floors(split) if of_poolings else [] for split in context.splits]
    if any(floored):
        by_split = [
            _across_floors(found, map(tested, splits))
            for found, splits in zip(by_split, floored, strict=True)
        ]
    variables = {name: np.array([found[name] for found in by_split]) for name in by_split[0]}

    coords |= {
        "split": [split.name for split in context.splits],
        "metric": [metric.name for metric in chosen],
        "higher_is_better": ("metric", np.array([metric.higher_is_better for metric in chosen], np.int8)),
    }
    inner = ({"baseline": list(RIVALS)} if against_rivals else {}) | context.cell_coords([*coords, *_NAMES])
    dims, coords = ["split", "group", *inner, "metric"], coords | inner
    shape = len(context.splits), -1, *map(len, inner.values()), len(chosen)
    variables = {name: values.reshape(shape) for name, values in variables.items()}
    attrs = plan.attrs | context.served.described(context.splits, plan.recipes) | positive_attrs(chosen)
    attrs |= context.floor_attrs(variables["floor_decides"]) if any(floored) else {}
    attrs |= context.logit_adjustment.attrs
    attrs |= ({"correction": correction} if correction else {}) | described(context.splits, intervals=True)
    return xr.Dataset({name: (dims, values) for name, values in variables.items()}, coords, attrs)


@dataclass(frozen=True)
class _Plan:
    """The predictors to score, and the linear combinations of their scores that are the differences."""

    predictors: Predictors
    differences: Any  # Sparse (difference, predictor), with a row for each baseline and ensemble.
    recipes: Served  # The baselines that are recipes, which are appended to each split as models.
    attrs: dict[str, Any]
    sides: tuple[str, str] = ("better", "worse")
    priors: Sequence[np.ndarray | None] = (None,)  # The class mixes to which differences are weighted.
    prior_of: np.ndarray | None = None  # For each difference, its position in `priors`. By default it is 0.


@dataclass(frozen=True)
class _NamedBaseline:
    """A baseline: a recipe, one of the compared ensembles, other members, or else ``single``."""

    name: str
    recipe: Recipe | None = None
    row: int | None = None
    members: Predictors | None = None


def _check_breakdown(context: AnalysisContext, per: str | None, metrics: list[MetricSpec]) -> None:
    if per == "example":
        raise ValueError(f"One example gives no interval. Use evaluate for {option('per', per)}.")
    means = [name for name, metric in METRICS.items() if metric.mean_of is not None]
    others = [metric.name for metric in metrics if metric.own or metric.name not in means]
    if context.per == "class" and others:
        raise ValueError(
            f"{option('per', per)} can compare {listing(means)}, but not {listing(others)}. "
            f"Choose among those with {option('metrics')}."
        )


def _tested(
    context: AnalysisContext, sampler: Sampler, plan: _Plan, means: list[Mean], correction: str | None
) -> Arrays:
    """Compute the result's variables on one split, each as (mean, cell, metric)."""
    predictors, found = context.logit_adjustment.applied_to(plan.predictors), dict[str, np.ndarray]()
    prior_of = np.array([0 if plan.prior_of is None else plan.prior_of[mean.ensembles[0]] for mean in means])
    n_cells = math.prod(map(len, context.cell_coords(()).values()))
    for position, prior in enumerate(plan.priors):
        split, rows = sampler.split, np.flatnonzero(prior_of == position)
        if prior is not None and split.labels is not None:
            split = with_weights(split, long_tail.example_weights(split, prior, context.store.classes))
        for column, cell in enumerate(context.cell_splits(split)):
            own = replace(sampler, split=cell or replace(sampler.split, labels=None))
            estimates = _estimates(own, predictors, plan.differences, [means[row] for row in rows])
            steps, size = [step_of(metric, own.split) for metric in own.metrics], own.design.effective_size
            for name, values in interval(Estimate(*np.moveaxis(estimates, -1, 0)), steps, size).items():
                found.setdefault(name, np.empty((len(means), n_cells, len(steps))))[rows, column] = values
    rising = np.array([metric.higher_is_better for metric in sampler.metrics])
    verdicts = verdict(found["ci_low"], found["ci_high"], rising, (*plan.sides, INCONCLUSIVE)).astype(object)
    if correction:
        found["p_value"] = holm(found["p_value"])
        verdicts[found["p_value"] >= LEVEL] = INCONCLUSIVE
    over_seeds = np.array([[[mean.holds is not None]] for mean in means])
    return found | {"verdict": verdicts, "seed_noise": over_seeds & np.isfinite(found["ci_low"])}


def _across_floors(found: Arrays, at_other_floors: Iterable[Arrays]) -> Arrays:
    """Withdraw each verdict that another floor does not support, and widen its interval to span them all."""
    is_clear = found["verdict"] != INCONCLUSIVE
    decided, low, high, p_value = np.zeros_like(is_clear), found["ci_low"], found["ci_high"], found["p_value"]
    for other in at_other_floors if is_clear.any() else []:
        decided |= is_clear & (other["verdict"] != found["verdict"])
        low, high = np.fmin(low, other["ci_low"]), np.fmax(high, other["ci_high"])
        agrees = other["difference"] * found["difference"] > 0
        p_value = np.fmax(p_value, np.where(agrees, other["p_value"], 1))
    changed: dict[str, Any] = {"ci_low": low, "ci_high": high, "p_value": p_value, "verdict": INCONCLUSIVE}
    withdrawn = {name: np.where(decided, values, found[name]) for name, values in changed.items()}
    return found | withdrawn | {"floor_decides": decided}


def _estimates(sampler: Sampler, predictors: Predictors, differences: Any, means: list[Mean]) -> np.ndarray:
    """Estimate each mean's difference in each metric, as (mean, metric, field of `Estimate`)."""
    found = np.full((len(means), len(sampler.metrics), len(Estimate._fields)), np.nan)
    if sampler.split.labels is None:
        return found
    for number, by_metric in samples_of_means(sampler, predictors, differences, means):
        for place, metric in enumerate(sampler.metrics):
            samples, spread = by_metric[metric.name]
            evidence = Estimate.of(samples, sampler.design, is_rate=metric.is_rate)
            # The spread includes the examples' noise, which is already counted.
            if means[number].holds is not None:
                evidence = evidence.plus(np.maximum(spread.variance - spread.noise, 0), spread.freedom)
            found[number, place] = evidence
    return found


def _two_poolings(pooling: PoolingLike | None, poolings: Poolings | None) -> list[Pooling]:
    if pooling is not None:
        raise ValueError(
            f"{option('pooling')} goes with {option('baseline')}. Leave it out to compare logit with prob, "
            "or name two poolings."
        )
    pair = checked_poolings(("logit", "prob") if poolings is None else poolings, also=[VOTE])
    if len(pair) != 2:
        raise ValueError(
            f"Name two different poolings to compare, not {listing(each.name for each in pair)}."
        )
    return pair


def _between_poolings(context: AnalysisContext, pair: list[Pooling]) -> _Plan:
    from scipy import sparse

    each, first, second = sparse.eye_array(len(context.ensembles)), pair[0].name, pair[1].name
    return _Plan(
        context.ensembles.under(pair[:1]) + context.ensembles.under(pair[1:]),
        sparse.hstack([each, -each], "csr"),
        _as_models(context, []),
        {"comparison": f"{first} minus {second}", "poolings": [first, second]},
        (first, second),
    )


def _named_baseline(context: AnalysisContext, baseline: Baseline) -> _NamedBaseline:
    """Work out what kind of baseline the user gave, and how the result should name it."""
    if isinstance(baseline, Recipe):
        return _NamedBaseline(f"a recipe of {listing(baseline.members, most=3)}", recipe=baseline)
    if not isinstance(baseline, str):
        members = resolve(context.store, {"baseline": baseline}).predictors
        names = context.resolved.meta.index[members.models]
        if len(names) == 1:
            return _NamedBaseline(names[0], members=members)
        kind = "weighted ensemble" if np.ptp(members.weights) else "ensemble"
        return _NamedBaseline(f"the {kind} of {listing(names, most=3)}", members=members)
    ensembles = context.resolved.names
    known = ["single", *ensembles, *context.resolved.meta.index]
    check_name(f"ensemble or model for {option('baseline')}", baseline, known)
    if baseline == "single":
        return _NamedBaseline(baseline)
    if baseline in ensembles:
        return _NamedBaseline(baseline, row=ensembles.index(baseline))
    return _named_baseline(context, [baseline])


def _against(context: AnalysisContext, baseline: _NamedBaseline, pooling: Pooling) -> _Plan:
    """Plan the comparison of every ensemble with one baseline."""
    from scipy import sparse

    ensembles, name = context.ensembles, baseline.name
    pooled = context.served.pooled(ensembles, [pooling])
    recipes = _as_models(context, [baseline.recipe] if baseline.recipe else [])
    shares = sparse.csr_array(np.ones((len(ensembles), 1)))
    if baseline.recipe:
        others = Predictors.alone(np.array([recipes.first_model]))
        _warn_of_gaps(context, context.resolved.meta.index.get_indexer(baseline.recipe.members))
    elif baseline.row is not None:
        others = pooled.take(np.array([baseline.row]))
        _warn_of_gaps(context, others.models)
    elif baseline.members:
        others = baseline.members.under([pooling])
        _warn_of_gaps(context, others.models)
        if context.served.is_all and len(others.models) > 1:
            name += f", under {pooling.name} pooling"
    else:
        others = Predictors.alone(ensembles.distinct_models)
        shares, name = member_shares(ensembles, others.models), "single, the mean of the members"
    differences = sparse.hstack([sparse.eye_array(len(ensembles)), -shares], "csr")
    comparison = f"{_pooled_as(context, pooling)} minus baseline ({name})"
    return _Plan(pooled + others, differences, recipes, {"comparison": comparison, "baseline": baseline.name})


def _against_rivals(context: AnalysisContext, pooling: Pooling) -> _Plan:
    """Plan the comparison of each recipe with its rivals. Other ensembles get the first recipe's."""
    from scipy import sparse

    recipes, n_ensembles = context.served.recipes, len(context.ensembles)
    rivals = [rivals_of(context, recipe) for recipe in recipes.values()]
    served = _as_models(context, [recipe for each in rivals for recipe in each.recipes])
    whose = np.zeros(n_ensembles, int)
    whose[list(recipes)] = np.arange(len(recipes))
    each, of_rivals = sparse.eye_array(n_ensembles), sparse.eye_array(len(served.recipes), format="csr")
    differences = sparse.block_array(
        [[each, -of_rivals[len(RIVALS) * whose + kind]] for kind in range(len(RIVALS))], format="csr"
    )
    others = Predictors.alone(served.first_model + np.arange(len(served.recipes)))
    descriptions = [each.description for each in rivals]
    if len(set(descriptions)) > 1:
        names = (context.served.names[row] for row in recipes)
        descriptions = [f"For {name!r}: {text}" for name, text in zip(names, descriptions, strict=True)]
    attrs = {
        "comparison": f"{_pooled_as(context, pooling)} minus the {' or the '.join(RIVALS)}",
        "baseline": ", ".join(RIVALS),
        "rivals": " ".join(dict.fromkeys(descriptions)),
    }
    plan = _Plan(context.served.pooled(context.ensembles, [pooling]) + others, differences, served, attrs)
    if all(each.prior is None for each in rivals):
        return plan
    return replace(plan, priors=[each.prior for each in rivals], prior_of=np.tile(whose, len(RIVALS)))


def _as_models(context: AnalysisContext, recipes: list[Recipe]) -> Served:
    """Number the recipes that are baselines as models, after those that the splits already have."""
    names = ["baseline"] * len(recipes)
    return Served(context.store, names, dict(enumerate(recipes)), len(context.splits[0].present))


def _pooled_as(context: AnalysisContext, pooling: Pooling) -> str:
    return RECIPE.name if context.served.is_all else pooling.name


def _warn_of_gaps(context: AnalysisContext, models: np.ndarray) -> None:
    if gaps := [split.name for split in context.splits if not split.present[models].all()]:
        warn(f"The baseline has no predictions on {listing(gaps)}, so every difference there is NaN.")


def mcnemar(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Test whether logit and prob pooling differ in accuracy, by McNemar's exact test.

    If b examples are correct only under logit pooling and c only under prob pooling, the two-sided p-value is
    `min(1, 2 * BinomialCDF(min(b, c); b + c, 1/2))`. It covers the sampling of examples, not retraining.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles, in any form that `evaluate` accepts, except recipes.
    splits
        The splits to test on. The default is all of them.
    tau
        The strength of the logit adjustment for the training class mix, as in `evaluate`.
    n_jobs, memory
        The number of threads and the working memory. Neither changes the result.
    client
        A `dask.distributed.Client` whose workers do the work, as in `evaluate`.

    Returns
    -------
    xarray.Dataset
        The counts ``logit_only`` and ``prob_only``, and the ``p_value``, by split and ensemble.

    Notes
    -----
    The exact test needs independent examples. If the examples turn out to be clustered, the p-value is that
    of a t-test over the clusters wherever this is larger, and the attribute ``clusters`` names them. For a
    recipe, or a split with groups or weights, use `compare` with `metrics="accuracy"`.

    If members have exact zeros and a significant result depends on the floor under them, as in `compare`,
    ``floor_decides`` is true and ``p_value`` is the largest at any of the floors.

    References
    ----------
    McNemar (1947), Note on the Sampling Error of the Difference between Correlated Proportions or
    Percentages.

    Examples
    --------
    >>> list(ed.mcnemar(ed.demo_store(), [[0, 1, 2]], splits="test"))
    ['logit_only', 'prob_only', 'p_value']
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client), tau=tau)
    if context.served:
        raise ValueError(
            f"mcnemar tests logit against prob pooling, and a recipe ({context.served.listed}) has a "
            f"pooling of its own. Use compare with {option('baseline')} and {option('metrics', 'accuracy')}."
        )
    if unfit := [
        split.name for split in context.splits if split.weights is not None or not Design.of(split).is_simple
    ]:
        raise ValueError(
            f"McNemar's test needs independent examples of equal weight, and {listing(unfit)} has groups or "
            f"sample weights. Use compare with {option('metrics', 'accuracy')}, which allows for both."
        )
    counts = np.array([_discordant_pairs(context, split) for split in context.splits]).swapaxes(0, 1)
    found = dict(zip(("logit_only", "prob_only", "p_value"), counts, strict=True))
    attrs = described(context.splits, intervals=True)
    if any(floored := [context.under_other_floors(split) for split in context.splits]):
        logit, prob, p_value = counts
        highest = p_value.copy()
        for place, versions in enumerate(floored):
            for other in (_discordant_pairs(context, split) for split in versions):
                agrees = (other[0] - other[1]) * (logit[place] - prob[place]) > 0
                highest[place] = np.maximum(highest[place], np.where(agrees, other[2], 1))
        decided = (p_value < LEVEL) & (highest >= LEVEL)
        found |= {"p_value": np.where(decided, highest, p_value), "floor_decides": decided}
        attrs |= context.floor_attrs(decided)
    return context.result({name: (("split", "ensemble"), values) for name, values in found.items()}, attrs)


def _discordant_pairs(context: AnalysisContext, split: SplitData) -> np.ndarray:
    """Return the two counts and the p-value, each by ensemble."""
    found, rows = np.full((3, len(context.ensembles)), np.nan), context.ensembles.within(split.present)
    if split.labels is not None and len(rows):
        pairs = context.logit_adjustment.applied_to(context.ensembles.take(rows).under([LOGIT, PROB]))
        finish = partial(_test_pairs, Design.for_intervals(split))
        job = Score(examples_of(split), Needs.PREDICTIONS, finish, run_length=2, copies=2)
        found[:, rows] = sweep(split, pairs, job, context.resources, split.name)["counts"].T
    return found


def _test_pairs(design: Design, outcomes: Outcomes) -> Arrays:
    """Return both counts and the p-value for each pair of consecutive predictors."""
    right = outcomes.predictions == outcomes.examples.labels
    first, second = right[0::2], right[1::2]
    counts = (first > second).sum(1), (second > first).sum(1)
    p_values = exact_p_value(*counts)
    if design.groups is not None:
        samples = np.array([design.samples_of_mean(1.0 * a - b) for a, b in zip(first, second, strict=True)])
        evidence = Estimate(*value_and_variance(samples), design.freedom)
        p_values = np.maximum(p_values, interval(evidence, True, design.effective_size)["p_value"])
    return {"counts": np.column_stack([*counts, p_values])}
