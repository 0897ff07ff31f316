"""What the template lays out. Everything here is plain text, which the template escapes."""

from dataclasses import dataclass, field

from ensemble_diag.analysis.findings.estimates import FEW
from ensemble_diag.analysis.findings.scope import FEW_GROUPS, SKEWED, Lack


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    strong: bool = False


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[str]
    rows: list[list[Cell]]  # each starts with its heading
    has_names: bool = False  # in other columns than the first, which must then be able to wrap


@dataclass(frozen=True)
class Answer:
    headline: str
    sentences: list[str]
    basis: str = ""  # what was fitted or chosen, and where
    lead: Table | None = None  # which is never folded away
    tables: list[Table] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    is_given: bool = True


_NEEDS = {
    Lack.LABELS: (
        "This needs labels.",
        "Give the true class of each example on one split, with labels= or --labels.",
    ),
    Lack.SECOND_MODEL: (
        "This needs a second model.",
        "Add the predictions of another on the same examples; a new seed will do.",
    ),
    Lack.THIRD_MODEL: (
        "This needs at least three models.",
        "With fewer there is no size between one model and all of them.",
    ),
    Lack.EXAMPLES: (
        "This needs more examples.",
        f"A fit needs at least {FEW} with labels, and is steady only with hundreds.",
    ),
    Lack.GROUPS: (
        "This needs more groups.",
        f"A fit is scored on groups that it never saw, which takes at least {FEW_GROUPS}.",
    ),
    Lack.HALVES: (
        "This needs more examples to score.",
        f"It is fitted on some of the scored split and tried on the rest, which takes {2 * FEW} examples and "
        f"two groups.",
    ),
    Lack.MISTAKES: (
        "This needs some mistakes.",
        "The prediction makes no mistake on the split to fit on, so the best fit would be total certainty. "
        "Add more examples, or harder ones.",
    ),
    Lack.TRAIN_COUNTS: (
        "This needs the training counts.",
        "Give the number of training examples in each class: set store.train_counts, or pass "
        "--train-counts with the files, to the command report or import.",
    ),
    Lack.SKEW: (
        "There is no tail.",
        f"That would need training counts that differ by a factor of {SKEWED} or more.",
    ),
    Lack.TAIL_EXAMPLES: (
        "This needs examples of both rare and common classes.",
        "The scored split has none from the rarest third of the classes, or none from the commonest.",
    ),
    Lack.SECOND_SPLIT: (
        "This needs another split.",
        "Add the same models' predictions on shifted data: another source, a later date, added noise. "
        "With four models or more, accuracy there can be estimated even without labels.",
    ),
}


def unanswered(lack: Lack) -> Answer:
    headline, advice = _NEEDS[lack]
    return Answer(headline, [advice], is_given=False)
