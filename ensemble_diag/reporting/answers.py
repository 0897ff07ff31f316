"""The parts of an answer that the template lays out, and the answers to questions that lack an input.

All text here is plain text, which the template escapes.
"""

from dataclasses import dataclass, field

from ensemble_diag.recipes import Recipe
from ensemble_diag.reporting.estimates import FEW
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.scope import FEW_GROUPS, SKEWED, MissingInput


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""  # This is set in small type under the text.


@dataclass(frozen=True)
class ReportTable:
    caption: str
    columns: list[str]
    rows: list[list[Cell]]  # The first cell of a row is its heading.
    has_names: bool = False  # Whether users' names appear beyond the first column, and must be able to wrap.


@dataclass(frozen=True)
class Answer:
    """The answer to one question. Its tables, figures and terms are collapsed by default."""

    headline: str
    sentences: list[str]
    basis: str = ""  # This says what was fitted or chosen, and on which examples.
    caveats: list[str] = field(default_factory=list)  # These are set apart, as warnings.
    main_table: ReportTable | None = None  # The main table and figure are always visible.
    main_figure: Figure | None = None
    tables: list[ReportTable] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    downloads: dict[str, Recipe] = field(default_factory=dict)  # The keys are file names.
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
        f"A fit needs at least {FEW} with labels, and is stable only with hundreds.",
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
    MissingInput.BOTH_CLASSES: (
        "This needs more examples of both classes.",
        "A threshold is measured on half of the scored split, and that half has only one class.",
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
    """Say what a question would need in order to be answered."""
    headline, advice = _NEEDS[lack]
    return Answer(headline, [advice], is_given=False)
