"""Format numbers, differences and names for the report's sentences and table cells.

The modules for the report's questions import this one as `say`.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple

from ensemble_diag._messages import counted
from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting.answers import Cell
from ensemble_diag.reporting.estimates import Change, ReportedValue, Verdict
from ensemble_diag.reporting.scope import MOST_FAMILIES, Scope

METRICS = {"accuracy": "accuracy", "nll": "NLL", "brier": "Brier score"}
AVERAGED = {"logit": "logits", "prob": "probabilities"}
MINUS = "\N{MINUS SIGN}"


def quoted(name: str) -> str:
    return f"“{name}”"


def series(parts: Iterable[str], *, most: int = 4) -> str:
    """Join words as in "a, b and c". Beyond `most`, the last ones are only counted."""
    *others, last = parts
    if len(others) >= most:
        others, last = others[: most - 1], f"{len(others) - most + 2:,} more"
    return f"{', '.join(others)} and {last}" if others else last


def names(given: Iterable[str], *, most: int = 4) -> str:
    return series(map(quoted, given), most=most)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def noun(scope: Scope, metric: str) -> str:
    """Name a metric, which is either the report's goal or one that it always shows."""
    return METRICS.get(metric) or scope.goal.label


def whole(scope: Scope) -> str:
    """Name the ensemble of all models, as the subject of a sentence."""
    return "the model" if scope.n_models == 1 else "the ensemble"


def everyone(count: int) -> str:
    return {1: "the one model", 2: "both models"}.get(count, f"all {count:,} models")


def recipe(scope: Scope, blend: Recipe) -> str:
    """Describe a recipe, as in "a stack of 4 of the 17 models"."""
    count = len(blend.members)
    members = everyone(count) if count == scope.n_models else f"{count:,} of the {scope.n_models:,} models"
    if count <= 3:
        members = names(blend.members)
    if count == 1:
        return f"{members} alone, recalibrated"
    if blend.parts:
        return f"a stack of {members}"
    average = "an equal" if len(set(blend.weights)) == 1 else "a weighted"
    return f"{average} average of the {AVERAGED[str(blend.pooling)]} of {members}"


def families_shown(scope: Scope) -> str:
    """Return a sentence for a caption if some families are left out, and otherwise nothing."""
    count = len(scope.groups) - 1
    return f" The {MOST_FAMILIES} largest of {count:,} families are shown." if count > MOST_FAMILIES else ""


def halves(scope: Scope, how_to_add: str) -> str:
    """Explain thresholds that were fitted on one half of the reference split and measured on the other."""
    start = (
        f"Thresholds were fitted on {scope.first_half.sum():,} examples of {quoted(scope.reference.name)}, "
        f"and measured on the rest. The file holds none, but {how_to_add}."
    )
    if not scope.design.is_simple:
        return f"{start} With groups, clusters or weights they are measurements, not guarantees."
    if not scope.has_own_fit:
        return f"{start} For a guarantee, fit them on examples that the recipe never saw."
    return f"{start} They hold for examples like these, not under shift, and one trial varies by chance."


# Scores.


def target(share: float) -> str:
    return f"{100 * share:g}%"


def number(metric: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return percent(value) if metric == "accuracy" else f"{value:z.3f}".replace("-", MINUS)


def percent(rate: float) -> str:
    return f"{round(rate, 9):z.1%}"  # Rounding first makes two sums of the same rate print alike.


def level(metric: str, estimate: ReportedValue) -> str:
    """Format a score with its interval, as in "0.312 (0.290 to 0.334)"."""
    value, low, high = (number(metric, each) for each in (estimate.value, estimate.low, estimate.high))
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def rate(estimate: ReportedValue) -> str:
    return level("accuracy", estimate)


def loss(estimate: ReportedValue) -> str:
    return level("nll", ReportedValue(*(max(each, 0) for each in astuple(estimate))))


# Differences. They are called better or worse, so that the reader needs no sign and no direction.


def differs(change: Change, what: str = "") -> str:
    """Complete a sentence such as "It is ...", as in "better in accuracy by 1.37 points (1.10 to 1.64)"."""
    what = what or METRICS[change.metric]
    if math.isnan(change.value):
        return f"not comparable in {what}, which is undefined"
    clear = f"{_side(change, change.value)} in {what} by {amount(change)}"
    if math.isnan(change.low):
        return f"{clear}, which could be chance" if change.value else f"equal in {what}"
    if change.is_clear:
        return f"{clear} ({_interval(change)})"
    opening = "about equal" if change.verdict == Verdict.NEGLIGIBLE else "not clearly different"
    return f"{opening} in {what} ({_interval(change)})"


def than(change: Change, rival: str) -> str:
    """Compare with a rival without giving the interval, as in "better than the average by 0.016"."""
    if change.is_clear:
        return f"{_side(change, change.value)} than {rival} by {amount(change)}"
    if change.verdict == Verdict.NEGLIGIBLE:
        return f"about equal to {rival}"
    return f"not clearly {'worse' if change.is_behind else 'better'} than {rival}"


def gap(change: Change) -> str:
    """Format a difference without a verdict, as in "0.0012 worse"."""
    return f"{amount(change)} {_side(change, change.value)}"


def amount(change: Change) -> str:
    """Format the size of a difference, without its direction."""
    return _size(change, change.value) + (" points" if change.metric == "accuracy" else "")


def _interval(change: Change) -> str:
    near, far = sorted((change.low, change.high), key=abs)
    if change.low < 0 < change.high:
        ends = (change.high, change.low) if change.higher_is_better else (change.low, change.high)
        return " to ".join(f"{_size(change, end)} {_side(change, end)}" for end in ends)
    sizes = f"{_size(change, near)} to {_size(change, far)}"
    return sizes if change.is_clear or not far else f"{sizes} {_side(change, far)}"


def _side(change: Change, value: float) -> str:
    return "better" if (value > 0) == change.higher_is_better else "worse"


def _size(change: Change, value: float) -> str:
    if change.metric == "accuracy":
        return f"{100 * abs(value):.2f}"
    return f"{abs(value):.{4 if abs(change.value) < 0.01 else 3}f}"


# Cells of tables.


def change_cell(change: Change) -> Cell:
    if math.isnan(change.low):
        return Cell("unclear")
    if change.is_clear:
        return Cell(f"{_size(change, change.value)} {_side(change, change.value)}", _interval(change))
    return Cell("about equal" if change.verdict == Verdict.NEGLIGIBLE else "unclear", _interval(change))


def rate_cell(estimate: ReportedValue) -> Cell:
    ends = "" if math.isnan(estimate.low) else f"{100 * estimate.low:z.1f} to {100 * estimate.high:.1f}"
    return Cell(percent(estimate.value), ends)


def group_cell(scope: Scope, name: str, detail: str = "") -> Cell:
    return Cell(name, detail or counted(len(scope.groups[name]), "model"))
