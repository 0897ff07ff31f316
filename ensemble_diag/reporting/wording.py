"""Format numbers, differences and names for the report's sentences and table cells.

The questions import this module as `say`.
"""

import math
from collections.abc import Iterable

from ensemble_diag._messages import counted
from ensemble_diag.reporting.answers import Cell
from ensemble_diag.reporting.estimates import Change, ReportedValue, Verdict
from ensemble_diag.reporting.scope import MOST_FAMILIES, Scope

METRICS = {"accuracy": "accuracy", "nll": "NLL", "brier": "Brier score"}
_NOUNS = METRICS | {"brier": "the Brier score"}
AVERAGED = {"logit": "logits", "prob": "probabilities"}
MINUS = "\N{MINUS SIGN}"
_REMARKS = {Verdict.NEGLIGIBLE: ", too little to matter", Verdict.UNCLEAR: ", too uncertain to call"}


def quoted(name: str) -> str:
    return f"“{name}”"


def series(parts: Iterable[str], *, most: int = 4) -> str:
    *others, last = parts
    if len(others) >= most:
        others, last = others[: most - 1], f"{len(others) - most + 2:,} more"
    return f"{', '.join(others)} and {last}" if others else last


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def noun(scope: Scope, metric: str) -> str:
    return METRICS.get(metric) or scope.goal.label


def number(metric: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return percent(value) if metric == "accuracy" else f"{value:z.3f}".replace("-", MINUS)


def level(metric: str, estimate: ReportedValue) -> str:
    value, low, high = (number(metric, each) for each in (estimate.value, estimate.low, estimate.high))
    return value + _bracketed(estimate, low, high)


def whole(scope: Scope) -> str:
    """The ensemble of all models, as the subject of a sentence."""
    return "the model" if scope.n_models == 1 else "the ensemble"


def everyone(count: int) -> str:
    return {1: "the one model", 2: "both models"}.get(count, f"all {count:,} models")


def percent(rate: float) -> str:
    return f"{round(rate, 9):z.1%}"  # so that one rate, reached by two sums, is rounded one way


def rate(estimate: ReportedValue) -> str:
    return percent(estimate.value) + _bracketed(estimate, percent(estimate.low), percent(estimate.high))


def loss(estimate: ReportedValue) -> str:
    value, low, high = (f"{max(each, 0):.3f}" for each in (estimate.value, estimate.low, estimate.high))
    return value + _bracketed(estimate, low, high)


def signed(change: Change) -> str:
    """As in "+0.11 points (-0.02 to +0.24)"."""
    value, low, high = (_number(change, each, "+") for each in (change.value, change.low, change.high))
    return value + _unit(change) + _bracketed(change, low, high)


def amount(change: Change) -> str:
    """The size of a change whose direction the sentence gives."""
    ends = (change.low, change.high) if change.value >= 0 else (-change.high, -change.low)
    value, low, high = (_number(change, each, "-") for each in (abs(change.value), *ends))
    return value + _unit(change) + _bracketed(change, low, high)


def moves(change: Change, what: str = "") -> str:
    """As in "raises accuracy by 1.37 points (1.10 to 1.64)"."""
    what = what or _NOUNS[change.metric]
    if math.isnan(change.value):
        return f"cannot be compared, since {what} is undefined"
    if math.isnan(change.low):
        return f"changes {what} by {signed(change)}"
    if change.verdict in _REMARKS:
        return f"changes {what} by {signed(change)}{_REMARKS[change.verdict]}"
    return f"{'raises' if change.value > 0 else 'lowers'} {what} by {amount(change)}"


def all_move(*changes: Change) -> str:
    """The clear changes first, and then the others, with one remark for those that share it."""
    clear = [moves(change) for change in changes if change.verdict not in _REMARKS]
    clauses = [series(clear)] if clear else []
    for verdict, remark in _REMARKS.items():
        if alike := [change for change in changes if change.verdict == verdict]:
            each = series(f"{_NOUNS[change.metric]} by {signed(change)}" for change in alike)
            clauses.append(f"changes {each}{'' if math.isnan(alike[0].low) else remark}")
    return "; it ".join(clauses)


def is_slight(change: Change) -> bool:
    """Of a clear change: it may matter, but probably does not."""
    return abs(change.value) < change.margin


def change_cell(change: Change) -> Cell:
    value, low, high = (_number(change, each, "+") for each in (change.value, change.low, change.high))
    is_clear = change.verdict not in _REMARKS
    return Cell(value, "" if math.isnan(change.low) else f"{low} to {high}", is_clear)


def rate_cell(estimate: ReportedValue) -> Cell:
    ends = "" if math.isnan(estimate.low) else f"{100 * estimate.low:z.1f} to {100 * estimate.high:.1f}"
    return Cell(percent(estimate.value), ends)


def estimate_cell(estimate: ReportedValue, form: str) -> Cell:
    value, low, high = (
        format(each, form).replace("-", MINUS) for each in (estimate.value, estimate.low, estimate.high)
    )
    return Cell(
        "undefined" if math.isnan(estimate.value) else value,
        "" if math.isnan(estimate.low) else f"{low} to {high}",
    )


def group_cell(scope: Scope, name: str, detail: str = "") -> Cell:
    return Cell(name, detail or counted(len(scope.groups[name]), "model"))


def families_shown(scope: Scope) -> str:
    """For a caption."""
    count = len(scope.groups) - 1
    return f" The {MOST_FAMILIES} largest of {count:,} families are shown." if count > MOST_FAMILIES else ""


def _number(change: Change, value: float, sign: str) -> str:
    if change.metric == "accuracy":
        text = f"{100 * value:{sign}z.2f}"
    else:
        text = f"{value:{sign}z.{4 if abs(change.value) < 0.01 else 3}f}"
    return text.replace("-", MINUS) if float(text) else text.lstrip("+")


def _unit(change: Change) -> str:
    return " points" if change.metric == "accuracy" else ""


def _bracketed(estimate: ReportedValue, low: str, high: str) -> str:
    return "" if math.isnan(estimate.low) else f" ({low} to {high})"
