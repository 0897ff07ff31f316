"""Which models are best, and which are weak, duplicated or broken?"""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import softmax

from ensemble_diag import plot
from ensemble_diag._messages import counted
from ensemble_diag.analysis.disagreement import pairwise
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.ranking import contributions
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import Change, Verdict
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import RESAMPLES, MissingInput, Scope
from ensemble_diag.store import SplitData, accuracies
from ensemble_diag.store.review import agreement

QUESTION = "Which models are best?"

MOST_MAPPED = 20  # The heat map has room for this many models.
_MOST_COMPARED = 300  # Only the best models are paired and left out in turn, which takes quadratic time.
# A model is far behind if its loss, or its shortfall from a perfect score, is this many times the leader's.
_FAR_BEHIND = 1.5
_LEAST_GAP = 0.01  # It must also trail by this much, since ratios of tiny losses mean little.
# Two models are copies, or near-duplicates, if their squared distance is below these shares of both their
# squared error and their own variance. A share of 0.01 means a correlation of about 0.995.
_COPY, _NEAR_COPY = 1e-7, 0.01
_SAMPLED_VALUES, _SAMPLED_BLOCKS = 2**21, 8  # Distances are measured on a sample of this many probabilities.
_NO_BETTER, _PLAINLY_BETTER = 2.5, 5  # These limits are in standard errors above chance.
# The test against chance is trusted if the number of examples times the Gini impurity of the labels reaches
# this. The impurity is small if all but one class are rare.
_ENOUGH_TO_TELL = 200
_ENOUGH_GROUPS = 10  # With fewer groups, the page says that the test has little power.
_TIED = "not clearly worse"
_TERMS = {
    "Weight": "The model's share of the recipe. In a stack, it summarises how far the output follows it.",
    "Average with it": "The plain average of all the models, compared with the average without this one.",
    "Not clearly worse": "A paired test, with Holm's correction over all pairs, does not separate the model "
    "from the leader. It may still be worse, if the examples or their groups are few.",
    "Far behind": "The model is weak. Its losses are too erratic, or the groups too few, for the test to "
    "separate it from the leader. ed.leaderboard therefore marks it as tied, which does not mean as good.",
    "Weak": f"Its loss is at least {_FAR_BEHIND} times the leader's, or it is clearly worse than the leader "
    "and also makes the plain average clearly worse.",
    "Near-duplicate": "Its probabilities and its errors both have a correlation of about 0.995 or more with "
    "another model's, so blending the two gains almost nothing.",
}


class Fault(Enum):
    """What is wrong with a model. The value is its mark in the table."""

    CHANCE = "at chance"
    PERMUTED = "classes mixed up"
    COPY = "a copy"
    NEAR_COPY = "a near-duplicate"
    WEAK = "weak"


@dataclass(frozen=True)
class _Model:
    name: str
    score: float
    is_tied: bool  # Whether the leaderboard's test fails to separate it from the leader.
    weight: float | None  # Its weight in the recipe, if there is one.
    adds: Change | None  # The plain average with this model, compared with the average without it.
    faults: dict[Fault, str]  # A duplicate maps to the model that it repeats.

    @property
    def standing(self) -> str:
        if not self.is_tied:
            return "worse"
        return "far behind" if Fault.WEAK in self.faults else _TIED


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Rank the models, name the weakest and the faulty ones, and say which can be dropped."""
    if lack := scope.lack(MissingInput.SECOND_MODEL, MissingInput.LABELS):
        return lack
    names, order = scope.store.models.index, np.argsort(scope.leaderboard["rank"].values, kind="stable")
    ranked = _ranked(scope, blend, order)
    leader, goal = ranked[0], say.noun(scope, scope.goal.name)
    sentences = [*_ties(scope, ranked), _weakest(scope, ranked), *_describe_faults(ranked)]
    basis = "These are the models as they stand, without a temperature."
    if isinstance(blend, Recommendation) and blend.best_model != leader.name:
        basis += (
            f" The best single model in the first table, {say.quoted(blend.best_model)}, was chosen on "
            f"{say.quoted(scope.fit.name)} after recalibration."
        )
    elif isinstance(blend, Recommendation) and not scope.has_own_fit:
        basis += " The first table differs, because it also picks the best model without each fold."
    mapped = names[np.sort(order[:MOST_MAPPED])].tolist()
    pairs = pairwise(scope.store.sel(model=mapped), **scope.options)
    return Answer(
        f"{say.quoted(leader.name)} leads in {goal}, and {say.quoted(ranked[-1].name)} is last.",
        sentences,
        basis,
        tables=[_table(scope, ranked)],
        figures=[heat_map(scope, pairs, "the best")],
        terms=_TERMS,
    )


def heat_map(scope: Scope, pairs: xr.Dataset, which: str) -> Figure:
    """Plot the disagreement of pairs, with similar models side by side.

    `which` describes the models in the caption, if only some of them are shown.
    """
    from scipy.cluster import hierarchy

    count = pairs.sizes["model"]
    distances = pairs["disagreement"].values[0][np.triu_indices(count, 1)]
    order = hierarchy.leaves_list(hierarchy.linkage(distances, "average", optimal_ordering=True))
    some = f" These are {which} {count} of the {scope.n_models:,} models." if count < scope.n_models else ""
    return Figure(
        "How often two models predict different classes",
        f"Similar models are side by side. Pooling can only fix an example on which members differ.{some}",
        plot.heat_map,
        pairs.isel(model=order, other_model=order),
        lines=count,
    )


def _ranked(scope: Scope, blend: Recommendation | MissingInput, order: np.ndarray) -> list[_Model]:
    """Examine each model. `order` lists their positions from the best to the worst."""
    names, goal, compared = scope.store.models.index, scope.goal, order[:_MOST_COMPARED]
    scores, tied = scope.leaderboard["score"].values, scope.leaderboard["tied"].values
    weights = np.zeros(scope.n_models)
    if has_recipe := isinstance(blend, Recommendation):
        weights[names.get_indexer(blend.recipe.members)] = blend.recipe.weights

    options: dict[str, Any] = {"metric": scope.metric, "pooling": scope.pooling, "n_boot": RESAMPLES}
    table = contributions(scope.store, names[compared], shapley=False, **options, **scope.options).isel(
        split=0
    )
    adds = {
        name: Change(row.leave_one_out, row.ci_low, row.ci_high, goal.name, scores[order[0]], True)
        for name, row in table.to_dataframe().iterrows()
    }

    faults: list[dict[Fault, str]] = [{} for _ in names]
    for model, fault in at_chance(scope.reference).items():
        faults[model][fault] = ""
    # Of two duplicates, the one that the recipe uses counts as the original.
    by_use = compared[np.argsort(weights[compared] == 0, kind="stable")]
    for model, (fault, original) in _duplicates(scope.reference, by_use).items():
        faults[model][fault] = names[original]
    losses = goal.range[1] - scores if goal.higher_is_better else scores
    least = losses[order[0]]
    for model, name in enumerate(names):
        is_far_behind = 0 <= least < np.inf and losses[model] >= max(_FAR_BEHIND * least, least + _LEAST_GAP)
        if is_far_behind or (name in adds and adds[name].verdict == Verdict.WORSE and not tied[model]):
            faults[model][Fault.WEAK] = ""
    return [
        _Model(
            names[at],
            scores[at],
            bool(tied[at]),
            float(weights[at]) if has_recipe else None,
            adds.get(names[at]),
            faults[at],
        )
        for at in order
    ]


def _duplicates(split: SplitData, models: np.ndarray) -> dict[int, tuple[Fault, int]]:
    """Find each of `models` that repeats an earlier one, with the kind of duplicate and the original."""
    assert split.labels is not None
    size = max(_SAMPLED_VALUES // (_SAMPLED_BLOCKS * len(models) * split.n_classes), 8)
    products, variances = np.zeros((len(models), len(models))), np.zeros(len(models))
    for start in range(0, split.n_examples, max(size, split.n_examples // _SAMPLED_BLOCKS)):
        labels = split.labels[start : start + size]
        logits = np.empty((len(models), len(labels), split.n_classes), np.float32)
        split.read(models, start, start + len(labels), logits)
        probs = softmax(logits.astype(float), axis=2)
        variances += len(labels) * probs.var(1).sum(1)
        probs[:, np.arange(len(labels)), labels] -= 1
        residuals = probs.reshape(len(models), -1)
        products += residuals @ residuals.T
    errors = np.diag(products)
    distances, scales = errors[:, None] + errors - 2 * products, np.minimum(errors, variances)
    found: dict[int, tuple[Fault, int]] = {}
    for later in range(1, len(models)):
        nearest = distances[later, :later].argmin()
        ratio = distances[later, nearest] / max(min(scales[later], scales[nearest]), 1e-9)
        if ratio < _NEAR_COPY:
            found[models[later]] = Fault.COPY if ratio < _COPY else Fault.NEAR_COPY, models[nearest]
    return found


def at_chance(split: SplitData) -> dict[int, Fault]:
    """Find the models whose scores say nothing about the labels, or whose classes are out of order."""
    mix, size = class_mix(split)
    assert split.labels is not None

    def read(model: int, start: int, stop: int) -> np.ndarray:
        block = np.empty((1, stop - start, split.n_classes), np.float32)
        split.read(np.array([model]), start, stop, block)
        return block[0]

    # Guessing cannot beat always predicting the majority class, so a model that clearly does needs no test.
    error = np.sqrt(max(mix.max() * (1 - mix.max()), 1 / size) / size)
    leads = (accuracies(split, np.arange(len(split.present))) - mix.max()) / error
    tested = {
        model: agreement(partial(read, model), split.labels, split.n_classes, split.weights)
        for model in np.flatnonzero(leads < _PLAINLY_BETTER).tolist()
    }
    best = max([leads.max(), *(each.z_score for each in tested.values())])
    can_tell = best >= _PLAINLY_BETTER or size * (1 - mix @ mix) >= _ENOUGH_TO_TELL
    faults = {}
    for model, found in tested.items():
        if can_tell and max(found.z_score, leads[model]) < _NO_BETTER:
            faults[model] = Fault.CHANCE
        elif found.is_permuted:
            faults[model] = Fault.PERMUTED
    return faults


def _ties(scope: Scope, ranked: list[_Model]) -> list[str]:
    """Describe the models that tie with the leader, excluding weak ones that the test cannot separate."""
    if tied := [model for model in ranked[1:] if model.standing == _TIED]:
        goal, count = scope.goal.name, len(tied)
        sentences = [
            f"{counted(count, 'other model is', 'other models are')} not clearly worse than the leader, "
            f"which does not prove {'it' if count == 1 else 'them'} as good."
        ]
        worst, best = (say.number(goal, model.score) for model in (tied[-1], ranked[0]))
        if worst != best and tied[-1] is not ranked[-1]:  # The weakest has its own sentence.
            sentences.append(
                f"{'That one' if count == 1 else 'The last of them'}, {say.quoted(tied[-1].name)}, has "
                f"{say.noun(scope, goal)} {worst} against the leader's {best}."
            )
        if scope.design.groups is not None and scope.design.n_units < _ENOUGH_GROUPS:
            groups = counted(scope.design.n_units, "group")
            sentences.append(f"With only {groups} to compare them on, the test can miss even a large gap.")
        return sentences
    return ["Every other model is worse than the leader."] if ranked[0].is_tied else []


def _weakest(scope: Scope, ranked: list[_Model]) -> str:
    last, goal = ranked[-1], scope.goal.name
    start = (
        f"The weakest, {say.quoted(last.name)}, has {say.noun(scope, goal)} {say.number(goal, last.score)} "
        f"against the leader's {say.number(goal, ranked[0].score)}."
    )
    if last.weight:
        return f"{start} Keep it, because the recipe uses it, with a weight of {last.weight:.3f}."
    if last.weight is not None:
        return f"{start} You can drop it, because the recipe does not use it."
    if last.adds and last.adds.verdict == Verdict.WORSE:
        return f"{start} Drop it, because it makes the plain average worse."
    return f"{start} These data are too few to say whether to drop it."


def _describe_faults(ranked: list[_Model]) -> list[str]:
    sentences = []
    for fault in Fault:
        if not (models := [model for model in ranked[::-1] if fault in model.faults]):
            continue
        names, is_one = say.names(model.name for model in models), len(models) == 1
        are = "is" if is_one else "are"
        if fault == Fault.CHANCE:
            sentences.append(f"{names} {are} no more accurate than guessing, so check the rows and classes.")
        elif fault == Fault.PERMUTED:
            sentences.append(f"{names} {are} worse than guessing on some classes, so check their order.")
        elif fault == Fault.WEAK:
            used = [model.name for model in models if model.weight]
            if models != ranked[-1:]:  # The weakest has its own sentence.
                sentences.append(f"{names} {are} weak.")
            if used and used != [ranked[-1].name]:
                sentences.append(
                    f"The recipe still uses {say.names(used)}, since a model that is weak alone can add to a "
                    "blend."
                )
        else:
            pairs = [
                f"{say.quoted(model.name)} is {fault.value} of {say.quoted(model.faults[fault])}"
                for model in models
            ]
            more = f", and {len(pairs) - 3:,} more are marked in the table" if len(pairs) > 3 else ""
            is_unused = all(model.weight == 0 for model in models)
            advice = f", so you can drop {'it' if is_one else 'them'}" if is_unused else ""
            sentences.append(f"{say.series(pairs[:3])}{more}{advice}.")
    return sentences


def _table(scope: Scope, ranked: list[_Model]) -> ReportTable:
    def row(model: _Model) -> list[Cell]:
        standing = "leader" if model is ranked[0] else model.standing
        weight = [] if model.weight is None else [Cell(f"{model.weight:.3f}" if model.weight else "unused")]
        return [
            Cell(model.name, ", ".join(fault.value for fault in model.faults)),
            Cell(say.number(scope.goal.name, model.score), standing),
            *weight,
            say.change_cell(model.adds) if model.adds else Cell(""),
        ]

    caption = f"Every model on {say.quoted(scope.reference.name)}, with the best first."
    if scope.n_models > _MOST_COMPARED:
        caption += f" Duplicates and the last column are found among the best {_MOST_COMPARED}."
    weight = [] if ranked[0].weight is None else ["Weight"]
    columns = ["Model", say.capital(say.noun(scope, scope.goal.name)), *weight, "Average with it"]
    return ReportTable(caption, columns, [*map(row, ranked)])
