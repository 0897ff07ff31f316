"""When can the recipe be trusted? This section measures it with abstention and with prediction sets."""

from typing import Any, NamedTuple

import numpy as np

from ensemble_diag import plot
from ensemble_diag._messages import warnings_to
from ensemble_diag.analysis.thresholds import abstain, conformal
from ensemble_diag.reporting import wording as say
from ensemble_diag.reporting.answers import Answer, Cell, ReportTable
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.recommendation import Recommendation
from ensemble_diag.reporting.scope import MissingInput, Scope

QUESTION = "When can you trust it?"

_LEVELS = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005)  # The error rates from which the limits are chosen.
_SHOWN = 3  # The number of limits that are tried.
_TERMS = {
    "Abstaining": "It answers only where it is confident enough, and leaves the rest to a person. The "
    "threshold is set with a margin, so the error is usually well under its limit.",
    "Prediction set": "All the classes that are likely enough, in place of one.",
}


class _Abstention(NamedTuple):
    max_error: float
    answered: float
    error: float


class _Sets(NamedTuple):
    alpha: float
    coverage: float
    size: float


def answer(scope: Scope, blend: Recommendation | MissingInput) -> Answer | MissingInput:
    """Fit abstention and prediction sets on half of the reference split, and measure them on the rest."""
    if isinstance(blend, MissingInput):
        return blend
    if lack := scope.lack(MissingInput.HALVES):
        return lack
    error = 1 - float(blend.held_out["accuracy"] @ scope.design.shares)
    abstentions, sets = _trials(scope, blend, error)
    sentences = [f"Answering every example, it errs on {say.percent(error)}."]
    if first := next((each for each in abstentions if each.answered > 0), None):
        answered = f"{first.answered:.0%} of examples"
        headline = f"It can answer {answered} with at most {say.target(first.max_error)} wrong."
        if not scope.design.is_simple or first.error > first.max_error:
            headline = f"In a trial it answered {answered}, with {say.percent(first.error)} wrong."
        sentences.append(f"On those that it answers, it errs on {say.percent(first.error)}.")
    else:
        headline = f"These data cannot guarantee an error rate under {say.target(abstentions[0].max_error)}."
        sentences.append("A limit on the error needs more examples, or a more accurate recipe.")
    if sets:
        sentences.append(
            f"Sets that aim to hold the true class {say.target(1 - sets[0].alpha)} of the time have "
            f"{sets[0].size:.2f} classes on average, and hold it {say.percent(sets[0].coverage)} of the time."
        )
    figure = Figure(
        "The recipe's error rate among its most confident predictions",
        "The curve is as measured, with no margin for chance.",
        plot.risk_coverage,
        blend.curves,
    )
    basis = say.halves(scope, "with_abstention and with_sets add them")
    return Answer(
        headline, sentences, basis, tables=_tables(abstentions, sets), figures=[figure], terms=_TERMS
    )


def _trials(scope: Scope, blend: Recommendation, error: float) -> tuple[list[_Abstention], list[_Sets]]:
    """Try a few target error rates that are clearly below `error`, the recipe's error rate."""
    levels = [level for level in _LEVELS if level < 0.8 * error][:_SHOWN] or [_LEVELS[-1]]
    options: dict[str, Any] = {"fit": "val", "splits": "test", "poolings": "logit"} | scope.local
    abstentions, sets = [], []
    with warnings_to(lambda _: None):  # They warn of too few examples, which the numbers already show.
        for level in levels:
            found = abstain(blend.halves, max_error=level, **options)
            abstentions.append(_Abstention(level, found["answered"].item(), found["error"].item()))
            if level * (np.count_nonzero(scope.first_half) + 1) >= 1:
                found = conformal(blend.halves, alpha=level, **options)
                sets.append(_Sets(level, found["coverage"].item(), found["set_size"].item()))
    return abstentions, sets


def _tables(abstentions: list[_Abstention], sets: list[_Sets]) -> list[ReportTable]:
    abstention_rows = [
        [
            Cell(say.target(each.max_error)),
            Cell(say.percent(each.answered)),
            Cell(say.percent(each.error) if each.answered else "none"),
        ]
        for each in abstentions
    ]
    set_rows = [
        [Cell(say.target(1 - each.alpha)), Cell(say.percent(each.coverage)), Cell(f"{each.size:.2f}")]
        for each in sets
    ]
    tables = [
        ReportTable("Abstaining.", ["Error allowed", "Answered", "Error reached"], abstention_rows),
        ReportTable("Prediction sets.", ["Aim", "True class held", "Classes in a set"], set_rows),
    ]
    return [table for table in tables if table.rows]
