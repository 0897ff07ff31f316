"""Each model: its score, what it adds, and what is amiss with it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import xarray as xr

from ensemble_diag.analysis.contribution import contributions
from ensemble_diag.analysis.core.long_tail import class_mix
from ensemble_diag.analysis.disagreement import pairwise
from ensemble_diag.analysis.findings.blend import Blend
from ensemble_diag.analysis.findings.estimates import Estimate
from ensemble_diag.analysis.findings.scope import RESAMPLES, Lack, Scope
from ensemble_diag.analysis.ranking import leaderboard
from ensemble_diag.store import accuracies

MOST_COMPARED = 300  # models, since pairs and leaving one out grow with the square
MOST_MAPPED = 20
_SAME_LOGITS = 1e-3
_LEAKED = 0.25  # of its usual error rate, against the other models, that a model has on one split


class Fault(Enum):
    LEAKED = auto()  # far better on one split than its place on another suggests
    CHANCE = auto()
    COPY = auto()
    HURTS = auto()


@dataclass(frozen=True)
class Model:
    name: str
    score: Estimate
    is_tied: bool
    weight: float | None  # in the recipe, if there is one
    adds: Estimate | None  # to the equal ensemble
    faults: dict[Fault, str]  # each with the model or the split that it is about, if any


@dataclass(frozen=True)
class Models:
    ranked: list[Model]
    likeness: xr.Dataset  # the disagreement of the best few, with like models side by side


def find(scope: Scope, blend: Blend | Lack) -> Models | Lack:
    if lack := scope.lack(Lack.SECOND_MODEL, Lack.LABELS):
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
            map(Estimate, *(table[name].values for name in ("leave_one_out", "ci_low", "ci_high"))),
            strict=True,
        )
    )
    pairs = pairwise(best, **scope.options)

    faults = _faults(scope, compared, pairs["disagreement"].values[0])
    weights = (
        dict(zip(blend.recipe.members, blend.recipe.weights, strict=True))
        if isinstance(blend, Blend)
        else None
    )
    scores = [*map(Estimate, *(board[name].values for name in ("score", "ci_low", "ci_high")))]
    ranked = []
    for model in order:
        own = adds.get(model)
        hurts = {Fault.HURTS: ""} if own and own.high < 0 and not board["tied"].values[model] else {}
        weight = None if weights is None else weights.get(names[model], 0.0)
        ranked.append(
            Model(
                names[model],
                scores[model],
                bool(board["tied"].values[model]),
                weight,
                own,
                faults[model] | hurts,
            )
        )
    return Models(ranked, by_likeness(pairs, names[np.sort(order[:MOST_MAPPED])].tolist()))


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
    standing = {name: (own + few) / (np.median(own) + few) for name, own in errors.items()}
    for name, other in zip(standing, reversed(standing), strict=True):
        for model in np.flatnonzero(standing[name] < _LEAKED * (standing[other] if name != other else 0.5)):
            found[model][Fault.LEAKED] = name

    mix, size = class_mix(reference)
    blind = 1 - mix @ mix  # the error of guessing by the classes' shares
    if errors[reference.name].min() < 0.75 * blind:
        for model in np.flatnonzero(
            errors[reference.name] >= blind - 2 * np.sqrt(blind * (1 - blind) / size)
        ):
            found[model][Fault.CHANCE] = ""

    logits = np.empty((2, min(reference.n_examples, 200), reference.n_classes), np.float32)
    for later, earlier in compared[np.argwhere(np.tril(disagreement == 0, -1))]:
        if Fault.COPY not in found[later]:
            reference.read(np.array([later, earlier]), 0, logits.shape[1], logits)
            if np.ptp(logits[0] - logits[1], axis=1).max() < _SAME_LOGITS:
                found[later][Fault.COPY] = names[earlier]
    return found
