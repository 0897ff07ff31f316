"""How one model's scores are read: what a store records of it, and what a recipe remembers."""

import math
from dataclasses import dataclass, replace

KINDS = ("auto", "logits", "probs", "log_probs", "percent")
COLUMNS = ("all", "first", "second")
PADDED = "padded"  # in provenance: the zeros are exactly the padding of rows of different lengths
LOG_FLOOR = math.log(1e-12)
SUM_TOLERANCE = 0.02  # rounded text and float16 are probabilities only roughly
TOTAL_TOLERANCE = 0.05  # of a row total; wider than the sums of rows that count as having one


@dataclass(frozen=True)
class Reading:
    kind: str
    columns: str | None = None  # "all" the classes, or only the "first" or "second" of two; None if unknown
    rescaled: bool = False  # probabilities whose rows need not sum to 1
    log_floor: float = LOG_FLOOR  # what a zero is raised to
    row_total: float | None = None  # what rescaled rows sum to, if they share one sum
    normalized: bool | None = None  # whether logits for every class were log-probabilities; None if unknown
    masks: bool = (
        False  # whether a zero rules its class out, as padding does; decided when a recipe is fitted
    )

    @property
    def is_one_column(self) -> bool:
        return self.columns in ("first", "second")

    @property
    def is_probability(self) -> bool:
        return self.kind in ("probs", "percent")

    def turned(self) -> "Reading":
        """Of a lone column, when the two classes change places."""
        return replace(self, columns="second" if self.columns == "first" else "first")

    def agrees_with(self, other: "Reading") -> bool:
        """Log-probabilities of every class are logits too, and percentages are probabilities."""
        if self.is_one_column and other.is_one_column and not self.is_probability:
            return self.kind == other.kind
        return self.is_probability == other.is_probability


def in_words(kind: str) -> str:
    return {"probs": "probabilities", "log_probs": "log-probabilities", "percent": "percentages"}.get(
        kind, kind
    )
