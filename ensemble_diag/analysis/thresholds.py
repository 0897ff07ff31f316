"""`conformal`: sets of classes that hold the true one as often as is asked."""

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
from ensemble_diag.recipes import thresholds as promises
from ensemble_diag.recipes.guarantees import FitExamples
from ensemble_diag.store import StoreLike
from ensemble_diag.store.selecting import share_examples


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
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit prediction sets that hold the true class with probability `1 - alpha`, and try them on every split.

    A set is the classes whose probability q reaches the threshold: the `floor(alpha (n + 1))`-th smallest
    q of the true class, among the n examples of the fit split. It may be empty. For a recipe with a target
    prior the examples are reweighted, so that the guarantee holds under that class mix.

    Parameters
    ----------
    store, ensembles, splits, poolings, per, frequency, n_jobs, memory, client
        As for `calibrate`. Under ``single``, each member has its own threshold, and values are means.
    by_class
        Fit a threshold for each class, so that each is covered. One with too few examples is in every set.
    fit
        The split to fit on, which must have had no part in choosing the ensembles. By default what
        `LogitStore.hold_out` held back, or else ``val`` or ``test``: the first that no recipe saw.
    one_per_group, seed
        Fit on one example drawn from each group. The guarantee is then for an example of a new group.

    Returns
    -------
    xarray.Dataset
        ``threshold``; the ``coverage`` and mean ``set_size`` on each split; ``guaranteed``, by ensemble; and
        ``in_sample``, by split. The attribute ``guarantee`` says what is promised, or why nothing is.

    Notes
    -----
    With fewer than `1 / alpha - 1` examples the threshold is 0, and a warning says so; with `by_class` it
    names the classes. ``set_size`` needs no labels.

    Each threshold is lowered by at most one part in 10,000 (in `abstain`, of its distance from 1). Rows that
    tie with it, as a forest's do, then pass however they were rounded. Thresholds ignore sample weights,
    except 0; what is reached uses them.

    References
    ----------
    Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers With Bounded Error Levels.
    """
    alpha = thresholds.checked_share("alpha", alpha)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    study = ThresholdStudy(
        context, poolings, fit, one_per_group, seed, partial(FitExamples.for_sets, by_class=by_class)
    )
    width = context.n_classes if by_class else 1
    check_room(8 * len(study.everyone) * width, "Ask for fewer ensembles at a time.")
    # For the NLL alone, the kernels take a short cut that loses the digits of a probability near 1.
    needs = Needs.NLL | Needs.PREDICTIONS
    found = study.fit(
        needs, lambda chosen: partial(_fitted, chosen.rows, chosen.prior, alpha, by_class), width
    )
    reached = study.reached(found, CountSets, ("coverage", "set_size"))
    shortages = (chosen.shortage_for_sets(alpha, by_class) for chosen, _ in study.batches)
    shortage = " ".join(dict.fromkeys(filter(None, shortages)))
    settings = {"alpha": alpha, "by_class": int(bool(by_class))}
    return study.result(found, reached, settings, promises.of_sets, shortage)


def _fitted(
    rows: np.ndarray, prior: np.ndarray | None, alpha: float, by_class: bool, outcomes: Outcomes
) -> np.ndarray:
    examples, losses = outcomes.examples, outcomes.tallies.sums[:, NLL]
    labels = examples.labels[rows]

    def fit(some: slice) -> np.ndarray:
        own = of_rows(losses[some], rows)
        return thresholds.thresholds_for_sets(own, labels, examples.n_classes, alpha, by_class, prior)

    return in_chunks(outcomes, fit)


# `abstain`: the confidence below which to refuse, so that the answers seldom err.

_MOST_ASKED = 20  # of the predictors that answer nothing, how many are asked what they would need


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
    n_jobs: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    client: Any = None,
) -> xr.Dataset:
    """Fit the confidence from which answers err at most `max_error` of the time, and try it on every split.

    Of the 20 thresholds that answer 5%, 10%, ... 100% of the fit split, it takes the one that answers most
    with a Clopper-Pearson bound on its error, at level 0.05 / 20, within `max_error`. The promise thus holds
    with 95% confidence. If there is none, the threshold is infinite, and nothing is answered. For a recipe
    with a target prior, it uses the largest stratified sample of the fit split that has that class mix.

    Parameters
    ----------
    store, ensembles, fit, splits, poolings, one_per_group, seed, per, frequency, n_jobs, memory, client
        As for `conformal`.

    Returns
    -------
    xarray.Dataset
        ``threshold``; on each split, the share that is ``answered`` and the ``error`` among those, which is
        NaN if there are none; and ``guaranteed``, ``in_sample`` and the attribute ``guarantee``, as for
        `conformal`.

    References
    ----------
    Geifman and El-Yaniv (2017), Selective Classification for Deep Neural Networks.
    """
    max_error = thresholds.checked_share("max_error", max_error)
    context = AnalysisContext(
        store, ensembles, splits, Resources.checked(n_jobs, memory, client), per, frequency
    )
    study = ThresholdStudy(context, poolings, fit, one_per_group, seed, FitExamples.for_abstention)
    tried = study.fit(Needs.RANKS, lambda chosen: partial(_tried, chosen.rows), 3 * thresholds.CANDIDATES)
    candidates, answered, errors = np.split(tried, 3, axis=1)
    found = thresholds.safest_threshold(candidates, answered, errors, max_error)
    found[np.isnan(candidates[:, 0])] = np.nan
    reached = study.reached(found[:, None], _job, ("error", "answered"))

    shortage, silent = "", np.flatnonzero(found == thresholds.NEVER)
    if len(silent):
        best = silent[np.argsort((errors / answered)[silent].mean(axis=1))[:_MOST_ASKED]]
        needed = thresholds.examples_for_abstention(answered[best], errors[best], max_error)
        chosen = next(each for each, rows in study.batches if best[needed.argmin()] in rows)
        whose = f" by {len(silent):,} of {len(found):,} predictors. For the best of them" * (len(found) > 1)
        reason = chosen.shortage_for_abstention(max_error, needed.min())
        shortage = f"Nothing is answered{whose}: {reason[0].lower()}{reason[1:]}"
    return study.result(found[:, None], reached, {"max_error": max_error}, promises.of_abstention, shortage)


def _tried(rows: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """The candidates, how many examples each answers, and how many of those wrongly, side by side."""
    places = thresholds.candidate_places(len(rows))

    def count(some: slice) -> np.ndarray:
        keys = np.sort(of_rows(outcomes.tallies.sort_keys[some], rows), axis=1)
        candidates = thresholds.confidence_thresholds(uncertainties_of(keys[:, places]))
        answered, errors = np.empty((2, *candidates.shape))
        for row, (own, limits) in enumerate(zip(keys, last_keys(1 - candidates), strict=True)):
            answered[row] = own.searchsorted(limits, "right")
            errors[row] = own[(own & 1).astype(bool)].searchsorted(limits, "right")
        return np.hstack([candidates, answered, errors])

    return in_chunks(outcomes, count)


def _job(examples: Examples, found: np.ndarray) -> Score:
    limits = np.where(found == thresholds.NEVER, np.iinfo(np.int32).min, last_keys(1 - np.minimum(found, 1)))
    finish = partial(_reached, limits.astype(np.int32))
    return Score(examples, Needs.RANKS, finish, copies=1 + (examples.per is not None))


def _reached(limits: np.ndarray, outcomes: Outcomes) -> Arrays:
    from scipy.sparse import csr_array

    examples, count = outcomes.examples, len(outcomes.examples)
    weights, cells = examples.weights_in_cells, examples.cell_of if examples.per else np.zeros(count, int)
    to_cells = csr_array(
        (np.ones(count) if weights is None else weights, (cells, np.arange(count))), (examples.n_cells, count)
    )

    def summed(chosen: np.ndarray) -> np.ndarray:
        if weights is None and not examples.per:
            return np.array([[np.count_nonzero(row)] for row in chosen], float)
        return (to_cells @ chosen.T).T

    def sums(some: slice) -> np.ndarray:
        keys = outcomes.tallies.sort_keys[some, :count]
        passed = keys <= limits[outcomes.rows[some]]
        return np.stack([summed(passed), summed(passed & (keys & 1).astype(bool))], axis=1)

    answered, errors = in_chunks(outcomes, sums).swapaxes(0, 1)
    return {"error": errors / answered, "answered": answered / examples.mass}


# What `conformal` and `abstain` share: thresholds are fitted on one split, and tried on every split.

_CHUNK = 150_000  # values that are worked on in one go, while they are in cache
_LEAST_THRESHOLD = 1e-300


class ThresholdStudy:
    """Arrays of thresholds have a row for each of `plan.everyone`, NaN for one that could not be fitted."""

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
        self.everyone = self.plan.everyone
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
            warn(f"Split {stored.name!r}, which is fitted on, lacks {listing(lacking)}: no thresholds there.")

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
        self, needs: Needs, finish: Callable[[FitExamples], Callable[[Outcomes], np.ndarray]], width: int
    ) -> np.ndarray:
        """Compute (predictor, width) values from the outcome of each example of the fit split."""
        split, found = self._fitted, np.full((len(self.everyone), width), np.nan)
        assert split.labels is not None
        examples = Examples(split.labels, split.n_classes, per="example" if needs.losses else None)
        for chosen, rows in self.batches:
            job = Score(examples, needs, _NamedFormula(finish(chosen)))
            found[rows] = sweep(split, self.everyone.take(rows), job, self._resources, "fit")["fit"]
        return found

    def reached(
        self, thresholds: np.ndarray, job: Callable[[Examples, np.ndarray], SweepJob], names: tuple[str, str]
    ) -> dict[str, Variable]:
        """The two results of `job` on every split. The first needs labels, and the second does not."""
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
                # Even a threshold of 0 lets no masked class into a set.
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
        attrs |= {"guarantee": f"{guarantee} {shortage}".strip()} | described(
            [*context.splits, examples.split]
        )

        arranged = self.plan.arrange(SplitScores.parted({"threshold": thresholds}, self.plan.models))[
            "threshold"
        ]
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


class _NamedFormula:
    """A closure could not travel to a cluster."""

    def __init__(self, finish: Callable[[Outcomes], np.ndarray]) -> None:
        self._finish = finish

    def __call__(self, outcomes: Outcomes) -> Arrays:
        return {"fit": self._finish(outcomes)}


def in_chunks(outcomes: Outcomes, work: Callable[[slice], np.ndarray]) -> np.ndarray:
    """What `work` makes of a few predictors at a time, on the sweep's threads, joined."""
    step = max(_CHUNK // len(outcomes.examples), 1)
    chunks: Sequence[slice] = [slice(start, start + step) for start in range(0, len(outcomes), step)]
    return np.concatenate(list(outcomes.workers.map(work, chunks)))


def of_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Some ascending columns, which need no copy if they are the first ones."""
    return values[:, : len(rows)] if rows[-1] == len(rows) - 1 else values.take(rows, axis=1)
