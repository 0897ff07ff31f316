"""What the template lays out. Everything here is plain text, which the template escapes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ensemble_diag._messages import counted
from ensemble_diag.reporting.estimates import FEW, Change, ReportedValue, Verdict
from ensemble_diag.reporting.scope import FEW_GROUPS, MOST_FAMILIES, SKEWED, MissingInput, Scope


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    strong: bool = False


@dataclass(frozen=True)
class ReportTable:
    caption: str
    columns: list[str]
    rows: list[list[Cell]]  # each starts with its heading
    has_names: bool = False  # in other columns than the first, which must then be able to wrap


@dataclass(frozen=True)
class Answer:
    headline: str
    sentences: list[str]
    basis: str = ""  # what was fitted or chosen, and where
    lead: ReportTable | None = None  # which is never folded away
    tables: list[ReportTable] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    is_given: bool = True


_NEEDS = {
    MissingInput.LABELS: (
        "This needs labels.",
        "Give the true class of each example on one split, with labels= or --labels.",
    ),
    MissingInput.SECOND_MODEL: (
        "This needs a second model.",
        "Add the predictions of another on the same examples; a new seed will do.",
    ),
    MissingInput.THIRD_MODEL: (
        "This needs at least three models.",
        "With fewer there is no size between one model and all of them.",
    ),
    MissingInput.EXAMPLES: (
        "This needs more examples.",
        f"A fit needs at least {FEW} with labels, and is steady only with hundreds.",
    ),
    MissingInput.GROUPS: (
        "This needs more groups.",
        f"A fit is scored on groups that it never saw, which takes at least {FEW_GROUPS}.",
    ),
    MissingInput.HALVES: (
        "This needs more examples to score.",
        f"It is fitted on some of the scored split and tried on the rest, which takes {2 * FEW} examples and "
        f"two groups.",
    ),
    MissingInput.MISTAKES: (
        "This needs some mistakes.",
        "The prediction makes no mistake on the split to fit on, so the best fit would be total certainty. "
        "Add more examples, or harder ones.",
    ),
    MissingInput.TRAIN_COUNTS: (
        "This needs the training counts.",
        "Give the number of training examples in each class: set store.train_counts, or pass "
        "--train-counts with the files, to the command report or import.",
    ),
    MissingInput.SKEW: (
        "There is no tail.",
        f"That would need training counts that differ by a factor of {SKEWED} or more.",
    ),
    MissingInput.TAIL_EXAMPLES: (
        "This needs examples of both rare and common classes.",
        "The scored split has none from the rarest third of the classes, or none from the commonest.",
    ),
    MissingInput.SECOND_SPLIT: (
        "This needs another split.",
        "Add the same models' predictions on shifted data: another source, a later date, added noise. "
        "With four models or more, accuracy there can be estimated even without labels.",
    ),
}


def unanswered(lack: MissingInput) -> Answer:
    headline, advice = _NEEDS[lack]
    return Answer(headline, [advice], is_given=False)


# Numbers and names as they stand in sentences and in cells.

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
