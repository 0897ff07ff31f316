"""Each model: its score, what it adds, and what is amiss with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag import plot
from ensemble_diag.analysis.disagreement import pairwise
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.ranking import contributions, leaderboard
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.estimates import ReportedValue
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import RESAMPLES, MissingInput, Scope
from ensemble_diag.store import SplitData, accuracies
from ensemble_diag.store.review import agreement

QUESTION = "Which models are best?"

MOST_COMPARED = 300  # models, since pairs and leaving one out grow with the square
MOST_MAPPED = 20
_SAME_LOGITS = 1e-3
_NO_BETTER, _PLAINLY_BETTER = 2.5, 5  # standard errors above chance
_ENOUGH_TO_TELL = 200  # examples times the Gini impurity of the labels, which is small if classes are rare
_LEAKED = 0.25  # of its usual error rate, against the other models, that a model has on one split


class Fault(Enum):
    LEAKED = auto()  # far better on one split than its place on another suggests
    CHANCE = auto()
    PERMUTED = auto()
    COPY = auto()
    HURTS = auto()


@dataclass(frozen=True)
class ModelRow:
    name: str
    score: ReportedValue
    is_tied: bool
    weight: float | None  # in the recipe, if there is one
    adds: ReportedValue | None  # to the equal ensemble
    faults: dict[Fault, str]  # each with the model or the split that it is about, if any


@dataclass(frozen=True)
class ModelFindings:
    ranked: list[ModelRow]
    likeness: xr.Dataset  # the disagreement of the best few, with like models side by side


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    found = find(scope, blend)
    if isinstance(found, MissingInput):
        return found
    return replace(write(scope, found), figures=list(_figures(scope, found)))


def find(scope: Scope, blend: Recommendation | MissingInput) -> ModelFindings | MissingInput:
    if lack := scope.lack(MissingInput.SECOND_MODEL, MissingInput.LABELS):
        return lack
    names = scope.store.models.index
    board = leaderboard(scope.store, metric=scope.metric, n_boot=RESAMPLES, **scope.options).isel(split=0)
    order = np.argsort(board["rank"].values, kind="stable")
    compared = np.sort(order[:MOST_COMPARED])
    best = scope.store.sel(model=names[compared])
    options: dict[str, Any] = {
        "metric": scope.metric,
        "pooling": scope.pooling,
        "n_boot": RESAMPLES,
    } | scope.options
    table = contributions(best, shapley=False, **options).isel(split=0)
    adds = dict(
        zip(
            compared,
            map(ReportedValue, *(table[name].values for name in ("leave_one_out", "ci_low", "ci_high"))),
            strict=True,
        )
    )
    pairs = pairwise(best, **scope.options)

    faults = _faults(scope, compared, pairs["disagreement"].values[0])
    weights = (
        dict(zip(blend.recipe.members, blend.recipe.weights, strict=True))
        if isinstance(blend, Recommendation)
        else None
    )
    scores = [*map(ReportedValue, *(board[name].values for name in ("score", "ci_low", "ci_high")))]
    ranked = []
    for model in order:
        own = adds.get(model)
        hurts = {Fault.HURTS: ""} if own and own.high < 0 and not board["tied"].values[model] else {}
        weight = None if weights is None else weights.get(names[model], 0.0)
        ranked.append(
            ModelRow(
                names[model],
                scores[model],
                bool(board["tied"].values[model]),
                weight,
                own,
                faults[model] | hurts,
            )
        )
    return ModelFindings(ranked, by_likeness(pairs, names[np.sort(order[:MOST_MAPPED])].tolist()))


def unlabelled_likeness(scope: Scope) -> xr.Dataset:
    some = scope.store.models.index[:: -(-scope.n_models // MOST_MAPPED)].tolist()
    return by_likeness(pairwise(scope.store.sel(model=some), **scope.options), some)


def by_likeness(pairs: xr.Dataset, models: list[str]) -> xr.Dataset:
    from scipy.cluster import hierarchy

    distances = pairs["disagreement"].sel(model=models, other_model=models).values[0]
    tree = hierarchy.linkage(distances[np.triu_indices(len(models), 1)], "average", optimal_ordering=True)
    ordered = [models[place] for place in hierarchy.leaves_list(tree)]
    return pairs.sel(model=ordered, other_model=ordered)


def _faults(scope: Scope, compared: np.ndarray, disagreement: np.ndarray) -> list[dict[Fault, str]]:
    names, everyone, reference = scope.store.models.index, np.arange(scope.n_models), scope.reference
    found: list[dict[Fault, str]] = [{} for _ in everyone]
    errors = {split.name: 1 - accuracies(split, everyone) for split in (scope.fit, reference)}

    # A model's errors against the median model's, with a few added so that small counts raise no alarm.
    few = 10 / min(scope.fit.n_examples, reference.n_examples)
    # On unbalanced classes, the median model may err more often than always guessing the commonest one.
    usual = {
        split.name: min(np.median(errors[split.name]), 1 - class_mix(split)[0].max())
        for split in (scope.fit, reference)
    }
    standing = {name: (own + few) / (usual[name] + few) for name, own in errors.items()}
    for name, other in zip(standing, reversed(standing), strict=True):
        for model in np.flatnonzero(standing[name] < _LEAKED * (standing[other] if name != other else 0.5)):
            found[model][Fault.LEAKED] = name

    for place, fault in _at_chance(reference, 1 - errors[reference.name]).items():
        found[place][fault] = ""

    logits = np.empty((2, min(reference.n_examples, 200), reference.n_classes), np.float32)
    for later, earlier in compared[np.argwhere(np.tril(disagreement == 0, -1))]:
        if Fault.COPY not in found[later]:
            reference.read(np.array([later, earlier]), 0, logits.shape[1], logits)
            if np.ptp(logits[0] - logits[1], axis=1).max() < _SAME_LOGITS:
                found[later][Fault.COPY] = names[earlier]
    return found


def _at_chance(split: SplitData, accuracy: np.ndarray) -> dict[int, Fault]:
    """The models whose scores say nothing about the labels, or whose classes are out of order."""
    mix, size = class_mix(split)
    assert split.labels is not None

    def read(model: int, start: int, stop: int) -> np.ndarray:
        block = np.empty((1, stop - start, split.n_classes), np.float32)
        split.read(np.array([model]), start, stop, block)
        return block[0]

    # No guess is more accurate than the commonest class, so a model that clearly beats it needs no test.
    error = np.sqrt(max(mix.max() * (1 - mix.max()), 1 / size) / size)
    leads = (accuracy - mix.max()) / error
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


_MARKS = {
    Fault.LEAKED: "suspiciously good",
    Fault.CHANCE: "at chance",
    Fault.PERMUTED: "classes mixed up",
    Fault.COPY: "a copy",
    Fault.HURTS: "weak",
}
_TERMS = {
    "Weight": "Its share of the recipe. In a stack, this sums up how far the output moves with the model's.",
    "Adds": "What the equal ensemble of the models would lose without it: above zero it helps, and below "
    "zero it hurts. A model with a close twin adds little.",
    "Bold": "The leader, and the models that cannot be told from it, after Holm's correction over all pairs.",
}


def write(scope: Scope, found: ModelFindings) -> Answer:
    leader, tied = found.ranked[0], sum(model.is_tied for model in found.ranked) - 1
    others = {0: "", 1: ", and one other ties with it"}.get(tied, f", and {tied:,} others tie with it")
    sentences = [text for fault in Fault for text in _describe_faults(found, fault)] or [
        "No model looks weak, copied or suspicious."
    ]
    if any(Fault.HURTS in model.faults and model.weight for model in found.ranked):
        sentences.append("The recipe can still use a weak model, with a weight or a correction of its own.")
    picked = scope.store.models.index[scope.best_model]
    basis = (
        f"On {say.quoted(scope.fit.name)}, where choices are made, {say.quoted(picked)} leads."
        if picked != leader.name
        else ""
    )
    headline = f"{say.quoted(leader.name)} leads in {say.noun(scope, scope.goal.name)}{others}."
    return Answer(headline, sentences, basis, tables=[_table(scope, found)], terms=_TERMS)


def _describe_faults(found: ModelFindings, fault: Fault) -> list[str]:
    if not (models := [model for model in found.ranked if fault in model.faults]):
        return []
    names, is_one = say.series(say.quoted(model.name) for model in models), len(models) == 1
    is_, about = (
        "is" if is_one else "are",
        say.series(dict.fromkeys(say.quoted(model.faults[fault]) for model in models)),
    )
    return [
        {
            Fault.LEAKED: f"{names} {is_} suspiciously good on {about}: did training see it?",
            Fault.CHANCE: f"{names} {is_} no more accurate than guessing: check the rows and classes.",
            Fault.PERMUTED: f"{names} {is_} worse than guessing on some classes: check the order of classes.",
            Fault.COPY: f"{names} {'is a copy' if is_one else 'are copies'} of {about}.",
            Fault.HURTS: f"{names} {is_} weak: {'it' if is_one else 'each'} makes an equal average worse.",
        }[fault]
    ]


def _table(scope: Scope, found: ModelFindings) -> ReportTable:
    def row(model: ModelRow) -> list[Cell]:
        name = Cell(model.name, ", ".join(_MARKS[fault] for fault in model.faults), model.is_tied)
        weight = [] if model.weight is None else [Cell(f"{model.weight:.3f}" if model.weight else "unused")]
        adds = Cell("") if model.adds is None else say.estimate_cell(model.adds, "+z.4f")
        return [name, say.estimate_cell(model.score, "z.3f"), *weight, adds]

    weight = [] if found.ranked[0].weight is None else ["Weight"]
    some = (
        f" What a model adds is found among the best {MOST_COMPARED}."
        if scope.n_models > MOST_COMPARED
        else ""
    )
    columns = ["Model", say.capital(say.noun(scope, scope.goal.name)), *weight, "Adds"]
    return ReportTable(
        f"Every model on {say.quoted(scope.reference.name)}, from the best down.{some}",
        columns,
        [*map(row, found.ranked)],
    )


def _figures(scope: Scope, found: ModelFindings) -> Iterator[Figure]:
    yield heat_map(scope, found.likeness, "the best")


def heat_map(scope: Scope, pairs: xr.Dataset, which: str) -> Figure:
    count = pairs.sizes["model"]
    some = f" These are {which} {count} of the {scope.n_models:,} models." if count < scope.n_models else ""
    return Figure(
        "How often two models predict different classes",
        f"Like models stand side by side. Pooling can only mend an example on which the members "
        f"differ.{some}",
        plot.heat_map,
        pairs,
        lines=count,
    )
