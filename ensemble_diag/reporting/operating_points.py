"""Where should the threshold be? For two classes, this lists operating points of the recipe."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from ensemble_diag._messages import warnings_to
from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope
from ensemble_diag.store.access import positive_class_of

QUESTION = "Where should the threshold be?"

_TARGETS = (
    ("recall", 0.8),
    ("recall", 0.9),
    ("recall", 0.99),
    ("precision", 0.9),
    ("false_positive_rate", 0.05),
)
_GOALS = {
    "recall": "recall of at least",
    "precision": "precision of at least",
    "false_positive_rate": "false alarms of at most",
}
_TERMS = {
    "Threshold": "The probability of the positive class from which that class is predicted. "
    "As it stands, the recipe predicts the likelier class, which is a threshold of 0.5.",
    "Recall": "The share of the positive examples that are found.",
    "Precision": "The share of the predicted positives that are right.",
    "False alarms": "The share of the negative examples that are called positive: the false positive rate.",
}


class _Rates(NamedTuple):
    recall: float
    precision: float
    false_positive_rate: float


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Fit a threshold for each target on half of the reference split, and measure it on the rest."""
    if isinstance(blend, MissingInput):
        return blend
    if lack := scope.lack(MissingInput.HALVES):
        return lack
    assert scope.reference.labels is not None
    positive = positive_class_of(scope.store).position
    is_positive, rest = scope.reference.labels == positive, scope.design.shares * ~scope.first_half
    if not (rest @ is_positive and rest @ ~is_positive):
        return MissingInput.BOTH_CLASSES
    probabilities = softmax(blend.logits.astype(float), axis=1)[:, positive]

    def measure(predicted: np.ndarray, shares: np.ndarray) -> _Rates:
        rates = (predicted, is_positive), (is_positive, predicted), (predicted, ~is_positive)
        return _Rates(*(shares @ (hit & of) / (shares @ of) if shares @ of else np.nan for hit, of in rates))

    default = measure(blend.logits.argmax(1) == positive, scope.design.shares)
    name, thresholds = say.quoted(scope.store.classes[positive]), _thresholds(scope, blend, positive)
    points = {target: measure(probabilities >= threshold, rest) for target, threshold in thresholds.items()}
    sentences = []
    if recalls := [level for kind, level in points if kind == "recall" and level <= 0.9]:
        sentences.append(
            f"To be sure of finding {say.target(recalls[-1])}, call recipe.with_threshold(store, "
            f"recall={recalls[-1]}) on held-out examples. In the trial below, that gives "
            f"{say.percent(points['recall', recalls[-1]].false_positive_rate)} false alarms."
        )
    if missed := [_goal(*target) for target in _TARGETS if target not in points]:
        sentences.append(
            f"These examples cannot guarantee {say.series(missed, most=5).replace(' and ', ' or ')}."
        )
    table = ReportTable(
        f"Operating points for the positive class {name}. Each threshold has a safety margin, so it usually "
        "does better than its goal.",
        ["Goal", "Threshold", "Recall", "Precision", "False alarms"],
        [_row(_goal(*target), thresholds[target], rates) for target, rates in points.items()],
    )
    return Answer(
        f"As it stands, it finds {say.percent(default.recall)} of the class {name}, with "
        f"{say.percent(default.false_positive_rate)} false alarms.",
        sentences,
        say.halves(scope, "with_threshold adds one") if points else "",
        main_table=table if points else None,
        terms=_TERMS,
    )


def _thresholds(scope: Scope, blend: Recommendation, positive: int) -> dict[tuple[str, float], float]:
    """Fit a threshold with `Recipe.with_threshold` for each target that the examples can guarantee."""
    classes = blend.halves.classes
    # This recipe passes the held-out predictions through unchanged.
    unchanged = Recipe(
        members=["recipe"],
        weights=[1.0],
        pooling="logit",
        temperature=1.0,
        offsets=[0.0, 0.0],
        classes=classes,
        positive_class=classes[positive],
        positive_source="option",
        fit="",
        scores={},
    )
    found = {}
    for kind, level in _TARGETS:
        target: dict[str, Any] = {kind: level}
        with suppress(ValueError), warnings_to(lambda _: None):  # The page states the limits itself.
            point = unchanged.with_threshold(blend.halves, fit="val", **target).operating_point
            assert point is not None
            found[kind, level] = point["threshold"]
    return found


def _goal(kind: str, level: float) -> str:
    return f"{_GOALS[kind]} {say.target(level)}"


def _row(goal: str, threshold: float, rates: _Rates) -> list[Cell]:
    return [Cell(goal), Cell(f"{threshold:.3g}"), *(Cell(say.number("accuracy", rate)) for rate in rates)]
