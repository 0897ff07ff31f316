"""Fit and evaluate thresholds that come with a guarantee: conformal prediction sets, and abstention.

The formulas are in `recipes.thresholds`, which recipes use too. This module applies them to many ensembles at
once: it fits thresholds on one split, and measures what they achieve on every split.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag._messages import listing, warn
from ensemble_diag.analysis.context import AnalysisContext, Names, Variable, check_room
from ensemble_diag.analysis.inference import described
from ensemble_diag.analysis.masks import masking_models, with_masks
from ensemble_diag.analysis.recipe_scoring import EnsemblesLike
from ensemble_diag.analysis.scoring import ScoringPlan, SplitScores
from ensemble_diag.engine.batch import Examples
from ensemble_diag.engine.jobs import Arrays, CountSets, Score, SweepJob
from ensemble_diag.engine.outcomes import Needs, Outcomes
from ensemble_diag.engine.resources import DEFAULT_MEMORY, Resources
from ensemble_diag.engine.running import on_one_path, sweep
from ensemble_diag.engine.tallies import NLL, last_keys, uncertainties_of
from ensemble_diag.poolings import SINGLE, Poolings
from ensemble_diag.recipes import Recipe, thresholds
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.store import StoreLike
from ensemble_diag.store.selecting import share_examples

_MOST_ASKED = 20  # If predictors answer nothing, the examples needed are estimated for the best this many.
_CHUNK = 150_000  # This many values are processed together, so that they stay in the processor's cache.
_LEAST_THRESHOLD = 1e-300  # A masked class has probability 0, so this keeps it out of every set.


def conformal(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    alpha: float = 0.1,
    by_class: bool = False,
    fit: str | None = None,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    one_per_group: bool = False,
    seed: int = 0,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit prediction sets that hold the true class with probability `1 - alpha`, and evaluate them.

    A set holds the classes whose probability q reaches a threshold, so it may be empty. The threshold is the
    `floor(alpha (n + 1))`-th smallest q of the true class among the n examples of the fit split. For a recipe
    with a target prior, the examples are reweighted so that the guarantee holds under that class mix.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles or recipes, in any form that `evaluate` accepts.
    splits
        The splits to score. The default is all of them.
    alpha
        The largest acceptable probability that a set misses the true class.
    by_class
        Whether to fit a threshold for each class, so that each class is covered. A class with too few
        examples is in every set.
    fit
        The split to fit on, which must have had no part in choosing the ensembles. The default is what
        `LogitStore.hold_out` held back, or else the first of ``val`` and ``test`` that no recipe saw.
    poolings
        The poolings, as in `evaluate`, except ``vote``. Under ``single``, each member has its own
        threshold, and the values are means over the members.
    one_per_group
        Whether to fit on one example from each group. The guarantee is then for an example of a new group.
    seed
        The random seed for drawing those examples.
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
        The ``threshold``, the ``coverage`` and mean ``set_size`` on each split, ``guaranteed`` by ensemble,
        and ``in_sample`` by split. The attribute ``guarantee`` states the guarantee, or why there is none.

    Notes
    -----
    With fewer than `1 / alpha - 1` examples the threshold is 0, and a warning says so; with `by_class` it
    names the classes. ``set_size`` needs no labels.

    Each threshold is lowered by at most one part in 10,000 (in `abstain`, of its distance from 1), so that
    examples which tie with it, as a forest's do, pass however they were rounded. The thresholds ignore sample
    weights other than 0, but the coverage and set size use them.

    References
    ----------
    Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers With Bounded Error Levels.

    Examples
    --------
    >>> result = ed.conformal(ed.demo_store(), [[0, 1, 2]], alpha=0.1, fit="test", poolings="prob")
    >>> round(result["coverage"].sel(split="test").item(), 2)
    0.9
    """
    alpha = thresholds.checked_share("alpha", alpha)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency, tau
    )
    study = _ThresholdStudy(
        context, poolings, fit, one_per_group, seed, partial(FitExamples.for_sets, by_class=by_class)
    )
    width = context.n_classes if by_class else 1
    check_room(8 * len(study.everyone) * width, "Ask for fewer ensembles at a time.")
    # For the NLL alone, the kernels take a short cut that loses the digits of a probability near 1.
    needs = Needs.NLL | Needs.PREDICTIONS
    found = study.fit(
        needs, lambda chosen: partial(_set_thresholds, chosen.rows, chosen.prior, alpha, by_class), width
    )
    reached = study.reached(found, _adjusted_sets_job if tau else CountSets, ("coverage", "set_size"))
    shortages = (chosen.shortage_for_sets(alpha, by_class) for chosen, _ in study.batches)
    shortage = " ".join(dict.fromkeys(filter(None, shortages)))
    settings = {"alpha": alpha, "by_class": int(bool(by_class))}
    return study.result(found, reached, settings, thresholds.of_sets, shortage)


def _set_thresholds(
    rows: np.ndarray, prior: np.ndarray | None, alpha: float, by_class: bool, outcomes: Outcomes
) -> Arrays:
    """Compute the thresholds of a batch of predictors from these rows of the fit split."""
    examples, losses = outcomes.examples, outcomes.tallies.sums[:, NLL]
    labels = examples.labels[rows]

    def fit(some: slice) -> np.ndarray:
        own = _columns(losses[some], rows)
        return thresholds.thresholds_for_sets(own, labels, examples.n_classes, alpha, by_class, prior)

    return {"fit": _in_chunks(outcomes, fit)}


def _adjusted_sets_job(examples: Examples, found: np.ndarray) -> Score:
    """Make a job that does what `CountSets` does, but allows for a logit adjustment."""
    return Score(examples, Needs.PROBABILITIES, partial(_set_rates, found))


def _set_rates(found: np.ndarray, outcomes: Outcomes) -> Arrays:
    examples, summed = outcomes.examples, _cell_summer(outcomes.examples)
    sets = outcomes.tallies.probabilities >= found[outcomes.rows, None]
    covered = sets[:, np.arange(len(examples)), examples.labels]
    return {"coverage": summed(covered) / examples.mass, "set_size": summed(sets.sum(2)) / examples.mass}


def abstain(
    store: StoreLike,
    ensembles: EnsemblesLike = None,
    *,
    max_error: float,
    fit: str | None = None,
    splits: Names | None = None,
    poolings: Poolings | None = None,
    one_per_group: bool = False,
    seed: int = 0,
    per: str | None = None,
    frequency: str = "thirds",
    tau: float = 0,
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit the confidence above which the error rate is at most `max_error`, and evaluate it.

    Twenty thresholds are tried, which answer 5%, 10%, ... 100% of the fit split. The one that answers most is
    chosen among those whose Clopper-Pearson bound on the error, at level 0.05 / 20, is within `max_error`.
    The guarantee therefore holds with 95% confidence. If no threshold qualifies, the threshold is infinite
    and nothing is answered. For a recipe with a target prior, the fit uses the largest stratified sample of
    the fit split that has that class mix.

    Parameters
    ----------
    store
        A `LogitStore`, its path, or an xarray Dataset.
    ensembles
        The ensembles or recipes, in any form that `evaluate` accepts.
    splits
        The splits to score. The default is all of them.
    max_error
        The largest acceptable error rate among the examples that are answered.
    fit
        The split to fit on, which must have had no part in choosing the ensembles. The default is what
        `LogitStore.hold_out` held back, or else the first of ``val`` and ``test`` that no recipe saw.
    poolings
        The poolings, as in `evaluate`, except ``vote``. Under ``single``, each member has its own
        threshold, and the values are means over the members.
    one_per_group
        Whether to fit on one example from each group. The guarantee is then for an example of a new group.
    seed
        The random seed for drawing those examples.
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
        The ``threshold``, and for each split the share that is ``answered`` and the ``error`` among those
        examples, which is NaN if there are none. ``guaranteed``, ``in_sample`` and the attribute
        ``guarantee`` are as in `conformal`.

    References
    ----------
    Geifman and El-Yaniv (2017), Selective Classification for Deep Neural Networks.

    Examples
    --------
    >>> result = ed.abstain(ed.demo_store(), [[0, 1, 2]], max_error=0.2, fit="test", poolings="prob")
    >>> result["error"].sel(split="test").item() < 0.2
    True
    """
    max_error = thresholds.checked_share("max_error", max_error)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency, tau
    )
    if any(recipe._has_rule for recipe in context.served.recipes.values()):
        raise ValueError(
            "abstain studies the most probable class, so it cannot follow a recipe's threshold or cost "
            "matrix. Use recipe.with_abstention, which does."
        )
    study = _ThresholdStudy(context, poolings, fit, one_per_group, seed, FitExamples.for_abstention)
    tried = study.fit(
        Needs.RANKS, lambda chosen: partial(_abstention_candidates, chosen.rows), 3 * thresholds.CANDIDATES
    )
    candidates, answered, errors = np.split(tried, 3, axis=1)
    found = thresholds.safest_threshold(candidates, answered, errors, max_error)
    found[np.isnan(candidates[:, 0])] = np.nan
    reached = study.reached(found[:, None], _abstention_job, ("error", "answered"))

    shortage, silent = "", np.flatnonzero(found == thresholds.NEVER)
    if len(silent):
        best = silent[np.argsort((errors / answered)[silent].mean(axis=1))[:_MOST_ASKED]]
        needed = thresholds.examples_for_abstention(answered[best], errors[best], max_error)
        chosen = next(each for each, rows in study.batches if best[needed.argmin()] in rows)
        whose = f" by {len(silent):,} of {len(found):,} predictors. For the best of them" * (len(found) > 1)
        reason = chosen.shortage_for_abstention(max_error, needed.min())
        shortage = f"Nothing is answered{whose}: {reason[0].lower()}{reason[1:]}"
    return study.result(found[:, None], reached, {"max_error": max_error}, thresholds.of_abstention, shortage)


def _abstention_candidates(rows: np.ndarray, outcomes: Outcomes) -> Arrays:
    """Return the candidate thresholds, the examples that each answers, and its errors, side by side."""
    places = thresholds.candidate_places(len(rows))

    def count(some: slice) -> np.ndarray:
        keys = np.sort(_columns(outcomes.tallies.sort_keys[some], rows), axis=1)
        candidates = thresholds.confidence_thresholds(uncertainties_of(keys[:, places]))
        answered, errors = np.empty((2, *candidates.shape))
        for row, (own, limits) in enumerate(zip(keys, last_keys(1 - candidates), strict=True)):
            answered[row] = own.searchsorted(limits, "right")
            errors[row] = own[(own & 1).astype(bool)].searchsorted(limits, "right")
        return np.hstack([candidates, answered, errors])

    return {"fit": _in_chunks(outcomes, count)}


def _abstention_job(examples: Examples, found: np.ndarray) -> Score:
    """Make the job that measures what these confidence thresholds achieve."""
    limits = np.where(found == thresholds.NEVER, np.iinfo(np.int32).min, last_keys(1 - np.minimum(found, 1)))
    finish = partial(_abstention_rates, limits.astype(np.int32))
    return Score(examples, Needs.RANKS, finish, copies=1 + (examples.per is not None))


def _abstention_rates(limits: np.ndarray, outcomes: Outcomes) -> Arrays:
    """Compute the share that is answered and its error rate, given each predictor's last key to answer."""
    examples, count = outcomes.examples, len(outcomes.examples)
    summed = _cell_summer(examples)

    def sums(some: slice) -> np.ndarray:
        keys = outcomes.tallies.sort_keys[some, :count]
        passed = keys <= limits[outcomes.rows[some]]
        return np.stack([summed(passed), summed(passed & (keys & 1).astype(bool))], axis=1)

    answered, errors = _in_chunks(outcomes, sums).swapaxes(0, 1)
    return {"error": errors / answered, "answered": answered / examples.mass}


class _ThresholdStudy:
    """The steps that `conformal` and `abstain` share.

    An array of thresholds has a row for each of `plan.everyone`, which is NaN if it could not be fitted.
    """

    def __init__(
        self,
        context: AnalysisContext,
        poolings: Poolings | None,
        fit: str | None,
        one_per_group: bool,
        seed: int,
        aim: Callable[[FitExamples, Recipe], FitExamples],
    ) -> None:
        """`aim` adapts the examples to the class mix that a recipe is for."""
        self.context, served = context, context.served
        self.plan = ScoringPlan.of(context.ensembles, context.poolings(poolings, also=[SINGLE]), served)
        self.everyone = context.logit_adjustment.applied_to(self.plan.everyone)
        context.check_size(len(self.plan.poolings), [context.per] * 2, model_values=2 * len(self.plan.models))
        self.examples = FitExamples.of(context.store, fit, served.recipes.values(), one_per_group, seed)
        context.try_out([], self.plan.poolings)
        stored, scored = self.examples.split, {split.name: split for split in context.splits}
        self.by_recipe = {row: aim(self.examples, recipe) for row, recipe in served.recipes.items()}
        models = context.ensembles.distinct_models
        self._masking = masking_models(stored, models)
        fitted = scored.get(stored.name) or served.added_to(stored, context.resources)
        self._fitted = with_masks(fitted, self._masking)
        self._resources = on_one_path(context.resources, [self._fitted, *context.splits], self.everyone)
        lacking = context.resolved.meta.index[models[~stored.present[models]]]
        if len(lacking):
            warn(f"The fit split {stored.name!r} lacks {listing(lacking)}, so their ensembles are NaN.")

    @cached_property
    def batches(self) -> list[tuple[FitExamples, np.ndarray]]:
        """The predictors that can be fitted, grouped by the examples that they are fitted on."""
        everyone, found = self.everyone, []
        rest = everyone.within(self._fitted.present)
        for place, examples in enumerate(self.by_recipe.values()):
            if examples.prior is not None:
                is_own = everyone.models[everyone.offsets[rest]] == self.context.served.first_model + place
                found.append((examples, rest[is_own]))
                rest = rest[~is_own]
        return [(examples, rows) for examples, rows in [(self.examples, rest), *found] if len(rows)]

    def fit(
        self, needs: Needs, finish: Callable[[FitExamples], Callable[[Outcomes], Arrays]], width: int
    ) -> np.ndarray:
        """Compute (predictor, width) values from the outcome of each example of the fit split."""
        split, found = self._fitted, np.full((len(self.everyone), width), np.nan)
        assert split.labels is not None
        examples = Examples(split.labels, split.n_classes, per="example" if needs.losses else None)
        for chosen, rows in self.batches:
            job = Score(examples, needs, finish(chosen))
            found[rows] = sweep(split, self.everyone.take(rows), job, self._resources, "fit")["fit"]
        return found

    def reached(
        self, thresholds: np.ndarray, job: Callable[[Examples, np.ndarray], SweepJob], names: tuple[str, str]
    ) -> dict[str, Variable]:
        """Run `job` on every split. The first of its two results needs labels, and the second does not."""
        context, by_split = self.context, []
        for split in context.splits:
            shape = len(self.everyone), context.cells(split, context.per)
            found: Arrays = {name: np.full(shape, np.nan) for name in names}
            rows = self.everyone.within(split.present)
            rows = rows[~np.isnan(thresholds[rows, 0])]
            has_labels = split.labels is not None
            labels = np.zeros(split.n_examples, np.int32) if split.labels is None else split.labels
            examples = context.examples(split, labels, context.per)
            if examples is not None and len(rows) and (has_labels or context.per != "class"):
                masked, limits = with_masks(split, self._masking), thresholds[rows]
                own = job(examples, limits if masked is split else np.maximum(limits, _LEAST_THRESHOLD))
                scores = sweep(masked, self.everyone.take(rows), own, self._resources, split.name)
                for name in names if has_labels else names[1:]:
                    found[name][rows] = scores.pop(name)
            by_split.append(self.plan.arrange(SplitScores.parted(found, self.plan.models)))
        return {
            name: context.variable(
                [each.pop(name) for each in by_split], ("ensemble", "pooling"), context.per
            )
            for name in names
        }

    def result(
        self,
        thresholds: np.ndarray,
        reached: Mapping[str, Variable],
        settings: Mapping[str, Any],
        in_words: Callable[[Mapping[str, Any]], str],
        shortage: str,
    ) -> xr.Dataset:
        """Assemble the Dataset, and state the guarantee or warn that there is none."""
        context, examples, by_class = self.context, self.examples, bool(settings.get("by_class"))
        recipes, name = context.served.recipes, examples.split.name
        shared = examples.flaws()
        own = {row: self.by_recipe[row].flaws(recipe, by_class=by_class) for row, recipe in recipes.items()}
        guaranteed = np.full(len(context.resolved), not shared)
        guaranteed[list(own)] = [not flaws for flaws in own.values()]
        void = " ".join(dict.fromkeys([*shared, *(flaw for flaws in own.values() for flaw in flaws)]))
        attrs = {**settings, "fit": name, "n_examples": len(examples.rows)}
        attrs["one_per_group"] = int(examples.one_per_group)
        aimed = {row: each for row, each in self.by_recipe.items() if each.prior is not None}
        is_aimed = len(aimed) == len(guaranteed) == 1
        if is_aimed:
            attrs["n_examples"] = len(aimed[0].rows)
        guarantee = in_words({**attrs, "reweighted": is_aimed, "void": "" if guaranteed.any() else void})
        if aimed and not is_aimed and guaranteed[list(aimed)].any():
            whose = listing(context.served.names[row] for row in aimed if guaranteed[row])
            guarantee += f" For {whose}, this holds under the class mix of the recipe's target prior."
        if aimed:
            guarantee += " The values reached on each split are under that split's own class mix."
        if void:
            whose = f" for {listing(np.array(context.served.names)[~guaranteed])}" if guaranteed.any() else ""
            warn(lack := f"There is no guarantee{whose}. {void}")
            guarantee += f" {lack}" if whose else ""
        if shortage:
            warn(shortage)
        attrs["guarantee"] = f"{guarantee} {shortage}".strip()
        attrs |= described([*context.splits, examples.split])

        [arranged] = self.plan.arrange(SplitScores.parted({"": thresholds}, self.plan.models)).values()
        in_sample = [
            share_examples(split.name, name) or context.served.was_fitted_on(split)
            for split in context.splits
        ]
        dims = "ensemble", "pooling"
        variables: dict[str, Variable] = {
            "threshold": ((*dims, "class"), arranged) if by_class else (dims, arranged[..., 0]),
            **reached,
            "guaranteed": (("ensemble",), guaranteed),
            "in_sample": (("split",), np.array(in_sample)),
        }
        return context.result(variables, attrs, pooling=self.plan.names)


def _cell_summer(examples: Examples) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from (predictor, example) values to their weighted (predictor, cell) sums."""
    from scipy.sparse import csr_array

    count, weights = len(examples), examples.weights_in_cells
    cells = examples.cell_of if examples.per else np.zeros(count, int)
    to_cells = csr_array(
        (np.ones(count) if weights is None else weights, (cells, np.arange(count))), (examples.n_cells, count)
    )

    def summed(values: np.ndarray) -> np.ndarray:
        if values.dtype == bool and weights is None and not examples.per:
            return np.array([[np.count_nonzero(row)] for row in values], float)
        return (to_cells @ values.T).T

    return summed


def _in_chunks(outcomes: Outcomes, work: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Call `work` on a few predictors at a time, on the sweep's threads, and join the results."""
    step = max(_CHUNK // len(outcomes.examples), 1)
    chunks: Sequence[slice] = [slice(start, start + step) for start in range(0, len(outcomes), step)]
    return np.concatenate(list(outcomes.workers.map(work, chunks)))


def _columns(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Take these sorted columns, without a copy if they are the first ones."""
    return values[:, : len(rows)] if rows[-1] == len(rows) - 1 else values.take(rows, axis=1)
