"""`compare`: is a difference real?"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import check_name, checked_count, counted, listing, option, warn
from ensemble_diag.analysis import long_tail, temperatures
from ensemble_diag.analysis.context import AnalysisContext, Names, examples_of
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
from ensemble_diag.analysis.metric_names import Metrics, checked_metric, checked_metrics, under_poolings
from ensemble_diag.analysis.metrics import METRICS, MetricSpec, positive_attrs
from ensemble_diag.analysis.recipe_scoring import RECIPE, EnsemblesLike, Served
from ensemble_diag.analysis.sampling import Mean, Sampler, check_sums, grouped, step_of, sums_of_means
from ensemble_diag.analysis.scoring import member_shares, score
from ensemble_diag.analysis.temperatures import CONVERGED
from ensemble_diag.engine.jobs import Arrays, Score
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.predictors import Adjustment, Predictors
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
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.recipes.recipe import Recipe
from ensemble_diag.records import SAMPLE_WEIGHT
from ensemble_diag.store import LogitStore, SplitData, StoreLike, split_data
from ensemble_diag.store.floors import default_pooling
from ensemble_diag.store.ingestion import reading_of

Baseline: TypeAlias = str | Iterable[str | int] | Mapping[str, float] | Recipe

INCONCLUSIVE = "inconclusive"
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
        Compare the ensembles, under `pooling` (by default as for `predict`), with this one: the name of one
        of them or of a model, members, weights or a `Recipe`. ``"single"`` compares each with the mean of its
        members. Where some ensembles are recipes, which keep their own pooling, there are two baselines by
        default: the best single model, and the plain average of all models' probabilities.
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
        several ensembles and no model that is in them all. A named baseline is held fixed. The attribute
        ``baseline`` names it. With the two default baselines of a recipe, the variables also have the
        dimension ``baseline``, with the labels ``best single model`` and ``plain average``.

    Notes
    -----
    As in a recipe's own table of scores, both default baselines get a temperature, and a shift to the
    recipe's target prior if it has one. These are fitted, and the best model is chosen by the recipe's
    metric, on the recipe's fit split. Ensembles that are not recipes meet the baselines of the first recipe.

    Where members give probabilities of exactly zero, two poolings are also compared with the zeros raised to
    floors of 1e-16 and 1e-3 (less for over ten classes). A verdict that does not hold at both is
    ``inconclusive``, the variable ``floor_decides`` is true, and the interval spans those of all the floors.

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
    if correction is not None:
        check_name("correction", correction, ["holm"])
    means, coords = grouped(context, by, [*_NAMES, "baseline"] if against_rivals else _NAMES)
    for split in context.splits:
        check_sums(Sampler(split, chosen, context.resources, n_boot, seed), means)
    context.try_out(chosen, used)

    if of_poolings:
        plan = _between_poolings(context, used)
    else:
        plan = _against(context, named, used[0]) if named else _against_rivals(context, used[0])
    # The differences have a block of rows for each baseline, and each block has all the groups.
    starts = range(0, plan.differences.shape[0], len(context.ensembles))
    means = [replace(mean, ensembles=mean.ensembles + start) for mean in means for start in starts]

    def tested(split: SplitData) -> Arrays:
        return _tested(Sampler(split, chosen, context.resources, n_boot, seed), plan, means, correction)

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
    dims = ["split", "group", "metric"]
    if against_rivals:
        dims.insert(2, "baseline")
        coords["baseline"] = list(RIVALS)
        shape = len(context.splits), -1, len(RIVALS), len(chosen)
        variables = {name: values.reshape(shape) for name, values in variables.items()}
    attrs = plan.attrs | context.served.described(context.splits, plan.recipes) | positive_attrs(chosen)
    attrs |= context.floor_attrs(variables["floor_decides"]) if any(floored) else {}
    attrs |= ({"correction": correction} if correction else {}) | described(context.splits, intervals=True)
    return xr.Dataset({name: (dims, values) for name, values in variables.items()}, coords, attrs)


@dataclass(frozen=True)
class _Plan:
    """What to score, and how the differences are made of those scores."""

    predictors: Predictors
    differences: Any  # sparse (difference, predictor), with a row for each baseline and ensemble
    recipes: Served  # baselines that are recipes, which are scored as further models of each split
    attrs: dict[str, Any]
    sides: tuple[str, str] = ("better", "worse")


@dataclass(frozen=True)
class _NamedBaseline:
    """A recipe, one of the compared ensembles, or other members. With none of these it is ``single``."""

    name: str
    recipe: Recipe | None = None
    row: int | None = None
    members: Predictors | None = None


def _tested(sampler: Sampler, plan: _Plan, means: list[Mean], correction: str | None) -> Arrays:
    """The result's variables on one split, as (mean, metric)."""
    evidence = _evidence(sampler, plan.predictors, plan.differences, means)
    steps = [step_of(metric, sampler.split) for metric in sampler.metrics]
    found = interval(Estimate(*np.moveaxis(evidence, -1, 0)), steps, sampler.design.effective_size)
    rising = np.array([metric.higher_is_better for metric in sampler.metrics])
    verdicts = verdict(found["ci_low"], found["ci_high"], rising, (*plan.sides, INCONCLUSIVE)).astype(object)
    if correction:
        found["p_value"] = holm(found["p_value"])
        verdicts[found["p_value"] >= LEVEL] = INCONCLUSIVE
    over_seeds = np.array([[mean.holds is not None] for mean in means])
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


def _evidence(sampler: Sampler, predictors: Predictors, differences: Any, means: list[Mean]) -> np.ndarray:
    """As (mean, metric, field of `Evidence`)."""
    found = np.full((len(means), len(sampler.metrics), len(Estimate._fields)), np.nan)
    if sampler.split.labels is None:
        return found
    for number, sums in sums_of_means(sampler, predictors, differences, means):
        for place, metric in enumerate(sampler.metrics):
            mean, own = means[number], sums[metric.name]
            evidence = Estimate.of(mean.samples(own), sampler.design, is_rate=metric.is_rate)
            if mean.holds is not None:  # the spread holds the examples' noise, which is counted already
                spread = mean.spread(own)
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
    """Each recipe meets its own rivals, and any other ensemble meets those of the first recipe."""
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
    return _Plan(context.served.pooled(context.ensembles, [pooling]) + others, differences, served, attrs)


def _as_models(context: AnalysisContext, recipes: list[Recipe]) -> Served:
    """Recipes that are only baselines become further models, after those that the splits have so far."""
    names = ["baseline"] * len(recipes)
    return Served(context.store, names, dict(enumerate(recipes)), len(context.splits[0].present))


def _pooled_as(context: AnalysisContext, pooling: Pooling) -> str:
    return RECIPE.name if context.served.is_all else pooling.name


def _warn_of_gaps(context: AnalysisContext, models: np.ndarray) -> None:
    if gaps := [split.name for split in context.splits if not split.present[models].all()]:
        warn(f"The baseline has no predictions on {listing(gaps)}, so every difference there is NaN.")


# What one would ship in place of a recipe: the best single model, and the plain average.

RIVALS = ("best single model", "plain average")


@dataclass(frozen=True)
class Rivals:
    """A recipe for each of `RIVALS`, and a sentence that says how they were made."""

    recipes: tuple[Recipe, Recipe]
    description: str


def rivals_of(context: AnalysisContext, recipe: Recipe) -> Rivals:
    """Choose and calibrate the rivals on the recipe's fit split, for its metric and its target prior.

    They are made of the models that have every split that the recipe's members have. If the store lacks the
    fit split, nothing is fitted, and the member with the largest weight stands for the best model.
    """
    store = context.store
    splits = {name: split_data(store, name) for name in store.splits}
    members = store.models.index.get_indexer(recipe.members)
    complete = {name: split for name, split in splits.items() if split.present[members].all()}
    is_usable = np.ones(len(store.models), bool)
    for split in complete.values():
        is_usable &= split.present
    models = np.flatnonzero(is_usable)
    predictors = Predictors.alone(models) + Predictors.unweighted([models]).under([PROB])

    fit = complete.get(recipe.fit)
    if fit is None or fit.labels is None:
        adjustment = Adjustment.scaling(np.ones((len(predictors), 1)), context.n_classes)
        best = int(np.searchsorted(models, members[np.argmax(recipe.weights)]))
        how = (
            f"The store lacks the recipe's fit split {recipe.fit!r}, so neither is calibrated, and the best "
            "model is taken to be the member with the largest weight."
        )
    else:
        prior, goal = _target_prior(store, recipe, fit), _goal(store, recipe)
        weights = long_tail.example_weights(fit, prior, store.classes)
        adjustment = _calibration(context, fit, predictors, weights, prior)
        weighted = fit if prior is None else replace(fit, columns={**fit.columns, SAMPLE_WEIGHT: weights})
        found = score(context, weighted, fit.labels, models[:0], predictors, [goal], adjustment)
        costs = found.by_predictor[goal.name][:-1, 0] * (-1 if goal.higher_is_better else 1)
        best = int(np.where(np.isnan(costs), np.inf, costs).argmin())
        how = f"The model was chosen by {goal.name}, and each got a temperature, on split {fit.name!r}."
        if prior is not None:
            how += " Like the recipe, both aim at its target prior; the scores are not weighted to it."

    def rival(row: int, used: np.ndarray) -> Recipe:
        names = store.models.index[used].tolist()
        sources = [] if fit is None else zip(names, map(fit.provenance, used), strict=True)
        return Recipe(
            members=names,
            weights=[1 / len(used)] * len(used),
            pooling=PROB.name,
            temperature=float(1 / adjustment.betas[row, 0]),
            offsets=(adjustment.taus[row, 0] * adjustment.tilt).tolist(),
            classes=store.classes,
            fit=recipe.fit,
            scores={},
            readings={name: reading_of(provenance) for name, provenance in sources},
        )

    single, average = rival(best, models[best : best + 1]), rival(-1, models)
    return Rivals(
        (single, average),
        f"The best single model is {single.members[0]!r}, and the plain average is the mean probability of "
        f"{counted(len(models), 'model')}. {how}",
    )


def _goal(store: LogitStore, recipe: Recipe) -> MetricSpec:
    """The metric that the recipe was chosen by. A recipe does not keep a user's own, so NLL stands in."""
    name = next(iter(recipe.scores.columns), None)
    return checked_metric(name if name in METRICS else "nll", store)


def _target_prior(store: LogitStore, recipe: Recipe, fit: SplitData) -> np.ndarray | None:
    """The class mix that the recipe was declared to be for, in the store's order of classes."""
    if recipe.class_mix is None or recipe.class_mix_examples is not None:
        return None
    prior = np.empty(fit.n_classes)
    prior[BoundRecipe.of(recipe, store, fit).columns] = recipe.class_mix
    return prior


def _calibration(
    context: AnalysisContext,
    fit: SplitData,
    predictors: Predictors,
    weights: np.ndarray,
    prior: np.ndarray | None,
) -> Adjustment:
    """Each predictor's temperature and, under a target prior, its logit adjustment towards that prior."""
    assert fit.labels is not None
    evidence = temperatures.FitData(fit, fit.labels, weights[None], context.resources)
    betas, statuses = temperatures.fit_temperatures(evidence, predictors)
    # A temperature at its limit, as on a split without mistakes, would make the rival a straw man.
    betas = np.where(statuses == CONVERGED, betas, 1.0)
    if prior is not None:
        counts = context.store.train_counts
        seen = np.maximum(np.bincount(fit.labels, minlength=len(prior)) if counts is None else counts, 0.5)
        tilt = np.log(np.maximum(prior, 1e-12) * seen.sum() / seen)
        if np.ptp(tilt) > 1e-6:
            found = temperatures.fit_with_tau(evidence, predictors, betas, tilt)
            fitted = statuses == CONVERGED
            return Adjustment(np.where(fitted, found.betas, 1.0), np.where(fitted, found.taus, 1.0), tilt)
    return Adjustment.scaling(betas, fit.n_classes)


# `mcnemar`: the exact test of logit against prob accuracy.


def mcnemar(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    splits: Names | None = None,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Count the examples that only one pooling gets right, and test the counts against a fair coin.

    The arguments are those of `evaluate`. The result has ``logit_only``, ``prob_only`` and the exact
    two-sided ``p_value``, by split and ensemble. It covers the choice of examples, not retraining.

    The exact test needs independent examples. If the examples turn out to be clustered, the p-value is that
    of a t-test over the clusters wherever this is larger, and the attribute ``clusters`` names them. For a
    recipe, or a split with groups or weights, use `compare` with `metrics="accuracy"`.

    Where members have exact zeros and a significant result depends on the floor under them, as in `compare`,
    ``floor_decides`` is true and ``p_value`` is the largest at any of the floors.
    """
    context = AnalysisContext(store, ensembles, splits, Resources.checked(n_jobs, memory, client))
    if context.served:
        raise ValueError(
            f"mcnemar tests logit against prob pooling, and a recipe ({context.served.listed}) has a "
            f"pooling of its own. Use compare with {option('baseline')} and {option('metrics', 'accuracy')}."
        )
    if unfit := [
        split.name for split in context.splits if split.weights is not None or not Design.of(split).is_simple
    ]:
        raise ValueError(
            f"McNemar's test needs independent examples that count alike, and {listing(unfit)} has groups or "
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
    """The two counts and the p-value, each by ensemble."""
    found, rows = np.full((3, len(context.ensembles)), np.nan), context.ensembles.within(split.present)
    if split.labels is not None and len(rows):
        pairs = context.ensembles.take(rows).under([LOGIT, PROB])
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
