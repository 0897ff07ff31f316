"""Filling a competition's sample submission with predictions, for `predict --like`.

The sample's header, ids and row order are kept. Its placeholder values show whether a column is for a class
or a probability. Where they leave that unclear, the user is asked for an option.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, listing, warn
from ensemble_diag.analysis.table_text import inert, looks_like_formula
from ensemble_diag.readers.formats import opened
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.readers.tables import MISSING, Table, as_numbers
from ensemble_diag.validation.ids import rows_by_id
from ensemble_diag.validation.labels import (
    PositiveClass,
    conventional_positive,
    named_class,
)

# Words in a heading that suggest a probability, or a prediction of any kind.
_PROBABILITY = re.compile(r"(?<![a-z])(p|prob|probs|probas?|probability|probabilities)(?![a-z])")
_PREDICTION = re.compile(r"(?<![a-z])(y|target|label|class|category|score|expected|pred[a-z]*)(?![a-z])")
_WORD_PAIRS = ("0 1", "-1 1", "-1 +1", "false true", "no yes", "n y", "f t", "neg pos", "negative positive")
# The ways in which a sample may spell the negative and the positive class.
_SPELLINGS = [case(pair).split() for pair in _WORD_PAIRS for case in (str.lower, str.title, str.upper)]

_Filling = tuple[pd.Series, str]  # A column's values, and a description of them.


@dataclass(frozen=True)
class SampleRoles:
    """The headings that `--top-class`, `--probability` and `--keep` name."""

    top_class: str | None
    probability: Sequence[str]
    keep: Sequence[str]

    @property
    def headings(self) -> list[str]:
        return [*([] if self.top_class is None else [self.top_class]), *self.probability, *self.keep]


@dataclass(frozen=True)
class _SampleColumn:
    """A column of the sample, with the distinct placeholder values that it shows."""

    position: int
    heading: str
    shown: frozenset[str]

    @property
    def numbers(self) -> np.ndarray:
        """The values as numbers, with NaN for text."""
        return as_numbers(np.array(sorted(self.shown)))

    @property
    def could_be_probability(self) -> bool:
        return bool(((self.numbers >= 0) & (self.numbers <= 1)).all())

    @property
    def shows_probability(self) -> bool:
        """Whether the column has fractions, or a single value with decimals, such as 0.0."""
        is_decimal = len(self.shown) == 1 and not min(self.shown).isdigit()
        return self.could_be_probability and (is_decimal or bool((self.numbers % 1).any()))

    def shows_only(self, names: Sequence[str]) -> bool:
        """Tell whether every placeholder is one of `names`, counting 1.0 as 1."""
        return all(value in names or value.removesuffix(".0") in names for value in self.shown)


class SampleSubmission:
    """A sample submission file, checked against the roles that the user gave its columns."""

    def __init__(self, file: Path, roles: SampleRoles) -> None:
        if not file.is_file():
            raise ValueError(f"--like {str(file)!r} is not a file. Name the sample submission.")
        with opened(file, FileLayout(header=True), scores=False) as contents:
            if not isinstance(contents, pd.DataFrame) or contents.shape[1] < 2:
                raise ValueError(
                    f"--like takes a table with a column of ids and one for predictions, unlike {file}."
                )
        self.file, self.table, self.roles = file, Table(contents, str(file)), roles
        headings = pd.Index(self.table.names)
        if headings.has_duplicates:
            raise ValueError(
                f"{file} repeats the headings {listing(headings[headings.duplicated()])}. Keep one of each."
            )
        for heading in roles.headings:
            check_name(f"column in {file} named", heading, self.table.names)
        if len(set(roles.headings)) < len(roles.headings):
            raise ValueError("Name each column only once among --top-class, --probability and --keep.")

    def filled(
        self, probabilities: pd.DataFrame, predicted: np.ndarray, positive: PositiveClass, *, has_ids: bool
    ) -> tuple[pd.DataFrame, str]:
        """Return the sample with predictions in place of its placeholders, and a description of them.

        `predicted` holds the position of each row's predicted class.
        """
        id_at = self._id_column(probabilities.index if has_ids else None)
        if self.table.names[id_at] in set(self.roles.headings) - set(self.roles.keep):
            raise ValueError(
                f"Column {self.table.names[id_at]!r} of {self.file} holds the ids. Name another column with "
                "--top-class or --probability."
            )
        ids = pd.Index(self.table.filled(id_at).astype(str))
        order = self._rows(ids, probabilities.index, has_ids)
        rows = probabilities.iloc[order]
        placeholders = set(MISSING) - set(rows.columns)
        columns = [
            _SampleColumn(
                at, heading, frozenset(self.table.cells(at).dropna().astype(str).unique()) - placeholders
            )
            for at, heading in enumerate(self.table.names)
            if at != id_at and heading not in self.roles.keep
        ]
        fillings = _ColumnFiller(rows, predicted[order], positive, self.file).fill(columns, self.roles)
        table = self.table.frame.set_axis(self.table.names, axis=1).copy()
        for column, (values, _) in fillings.items():
            table[column.heading] = values.to_numpy()
        return table, " and ".join(dict.fromkeys(words for _, words in fillings.values()))

    def _id_column(self, ids: pd.Index | None) -> int:
        """Find the column with the predictions' ids. Headings break a tie, and decide if there are no ids."""
        own = [at for at, name in enumerate(self.table.names) if ids is not None and name == ids.name]
        usual = [at for rank in self.table.id_columns() for at in rank]
        ranked = list(dict.fromkeys([*own, *usual, *range(len(self.table.names))]))
        known = None if ids is None else set(ids.astype(str))
        for at in ranked[:1] if own or usual else ranked:
            cells = self.table.cells(at).astype(str)
            if cells.is_unique and (known is None or set(cells) == known):
                return at
        return ranked[0]

    def _rows(self, wanted: pd.Index, ids: pd.Index, has_ids: bool) -> np.ndarray:
        """Find the row of the predictions for each id of the sample."""
        if not wanted.is_unique:
            raise ValueError(
                f"{self.file} repeats the ids {listing(wanted[wanted.duplicated()], most=5)}. Keep one of "
                "each."
            )
        if not has_ids:
            if len(wanted) != len(ids):
                raise ValueError(
                    f"{self.file} has {len(wanted):,} rows, but the predictions have {len(ids):,}, and no "
                    "ids. Check that the two belong together."
                )
            warn(f"The predictions have no ids, so their rows are taken to be in the order of {self.file}.")
            return np.arange(len(ids))
        advice = "Check that it is for the split that was predicted, and spells the ids the same way."
        return np.argsort(rows_by_id(ids, wanted, f"The ids of {self.file}", advice, allow_extra=False))


class _ColumnFiller:
    """Decides which of a sample's columns are for predictions, and what kind of value each gets."""

    def __init__(
        self, probabilities: pd.DataFrame, predicted: np.ndarray, positive: PositiveClass, file: Path
    ) -> None:
        self.probabilities, self.predicted, self.positive, self.file = (
            probabilities,
            predicted,
            positive,
            file,
        )
        self.classes: list[str] = probabilities.columns.tolist()

    def fill(self, columns: list[_SampleColumn], roles: SampleRoles) -> dict[_SampleColumn, _Filling]:
        """Return the values of the columns that are for predictions. The others are to be copied."""
        by_heading = {column.heading: column for column in columns}
        fillings = self._requested_probabilities([by_heading[heading] for heading in roles.probability])
        if roles.top_class is not None:
            fillings[by_heading[roles.top_class]] = self._top_class(by_heading[roles.top_class])
        undecided = [each for each in columns if each not in fillings and self._may_be_predicted(each)]
        if not roles.probability:
            named = self._class_columns(undecided)
            fillings |= self._probabilities(named)
            undecided = [each for each in undecided if each not in named]
        if roles.probability or roles.top_class is not None:
            return fillings
        if len(undecided) == 1 and (self._shows_classes(undecided[0]) or not fillings):
            return fillings | {undecided[0]: self._fill_like_sample(undecided[0])}
        if undecided or not fillings:
            raise self._ambiguity_error(undecided or columns)
        return fillings

    def _ambiguity_error(self, columns: list[_SampleColumn]) -> ValueError:
        shown = sorted({value for column in columns for value in column.shown})
        one = "the positive class's probability, or for " if len(self.classes) == 2 else ""
        return ValueError(
            f"It is unclear what to write under {listing(column.heading for column in columns)} in "
            f"{self.file}. The sample shows {listing(shown, most=3) or 'nothing'} there, but the classes are "
            f"{listing(self.classes)}. Pass --top-class COLUMN for the predicted class, --probability "
            f"COLUMNS for {one}each class's probability in that order, or --keep COLUMNS to copy a column."
        )

    def _may_be_predicted(self, column: _SampleColumn) -> bool:
        heading = column.heading.lower()
        return (
            column.could_be_probability
            or column.heading in self.classes
            or self._shows_classes(column)
            or bool(_PREDICTION.search(heading) or _PROBABILITY.search(heading))
        )

    def _spelling(self, column: _SampleColumn) -> list[str] | None:
        """Return the words for the negative and the positive class, if the column shows such a pair."""
        return next(filter(column.shows_only, _SPELLINGS), None) if len(self.classes) == 2 else None

    def _shows_classes(self, column: _SampleColumn) -> bool:
        """Tell whether the values are classes. A constant 0 or 1 may also stand for a probability."""
        if column.could_be_probability and (len(column.shown) < 2 or not column.shows_only(["0", "1"])):
            return False
        return column.shows_only(self.classes) or self._spelling(column) is not None

    def _fill_like_sample(self, column: _SampleColumn) -> _Filling:
        """Fill the one column for predictions with the kind of value that it shows."""
        if len(self.classes) > 2:
            if column.shows_only(self.classes) and not _PROBABILITY.search(column.heading.lower()):
                return self._top_class(column)
        elif column.could_be_probability and _PROBABILITY.search(column.heading.lower()):
            return self._one_probability(column)
        elif self._shows_classes(column):
            return self._top_class(column)
        elif column.shows_probability:
            return self._one_probability(column)
        raise self._ambiguity_error([column])

    def _class_columns(self, columns: list[_SampleColumn]) -> dict[_SampleColumn, int]:
        """Find the columns that hold a probability for each class, and return the position of each class."""
        columns = [column for column in columns if column.could_be_probability]
        every = list(range(len(self.classes)))
        by_name = {
            each: position
            for each in columns
            if (position := self._class_in_heading(each.heading)) is not None
        }
        if sorted(by_name.values()) == every:
            return by_name
        # Headings such as class_1, class_2, ... count the classes, unless those have names of their own.
        first = 1 if self.classes[0] == "1" else 0
        numbered = {
            each: match for each in columns if (match := re.fullmatch(r"(\D*)(\d{1,9})", each.heading))
        }
        numbers = {each: int(match[2]) for each, match in numbered.items()}
        stems, lowest = {match[1] for match in numbered.values()}, min(numbers.values(), default=0)
        if len(stems) != 1 or lowest > 1 or sorted(number - lowest for number in numbers.values()) != every:
            return {}
        if len(every) == 2 and named_class(f"{min(stems)}1", None) is None:  # For example, fold1 and fold2.
            return {}
        if self.classes == [str(first + position) for position in every]:
            return {column: number - lowest for column, number in numbers.items()}
        if len(every) == 2 and lowest == 0:
            return {
                each: self._positive_position() if number else 1 - self._positive_position()
                for each, number in numbers.items()
            }
        return {}

    def _class_in_heading(self, heading: str) -> int | None:
        """Return the position of the class whose name a heading holds, as prob_cat does."""
        if heading in self.classes:
            return self.classes.index(heading)
        position = named_class(heading, self.classes)
        if position is None:
            return None
        # Rotating the classes moves a match by name, but not a match by number, such as prob_1.
        is_by_name = named_class(heading, self.classes[-1:] + self.classes[:-1]) != position
        return position if is_by_name or self.classes == ["0", "1"] else None

    def _requested_probabilities(self, columns: list[_SampleColumn]) -> dict[_SampleColumn, _Filling]:
        if len(columns) == 1 and len(self.classes) == 2:
            return {columns[0]: self._one_probability(columns[0])}
        if len(columns) not in (0, len(self.classes)):
            raise ValueError(
                f"--probability names {len(columns):,} of the sample's columns, but the classes are "
                f"{listing(self.classes)}. Name a column for each, in that order."
            )
        named = {column: self._class_in_heading(column.heading) for column in columns}
        if set(named.values()) == set(range(len(self.classes))):
            return self._probabilities({each: at for each, at in named.items() if at is not None})
        return self._probabilities({column: position for position, column in enumerate(columns)})

    def _probabilities(self, positions: dict[_SampleColumn, int]) -> dict[_SampleColumn, _Filling]:
        words = "each class's probability"
        return {column: (self.probabilities.iloc[:, at], words) for column, at in positions.items()}

    def _one_probability(self, column: _SampleColumn) -> _Filling:
        if (position := self._class_in_heading(column.heading)) is None:
            position = (
                1 - self._positive_position()
                if named_class(column.heading, None) == 0
                else self._positive_position()
            )
        return self.probabilities.iloc[:, position], f"the probability of class {self.classes[position]}"

    def _top_class(self, column: _SampleColumn) -> _Filling:
        """Return the predicted class, spelled as the sample spells classes."""
        names, words = self.classes, "the predicted class"
        if not column.shows_only(names) and (spelling := self._spelling(column)):
            signs = self._class_in_heading(column.heading), conventional_positive(names)
            side = next((each for each in signs if each is not None), None)
            side = self._positive_position() if side is None else side
            names = spelling if side else spelling[::-1]
            words += f" ({names[side]} for {self.classes[side]})"
        elif new := [name for name in names if looks_like_formula(name) and not _is_safe(name, column)]:
            warn(f"A spreadsheet would run {listing(new, most=3)}, so each is written after an apostrophe.")
            names = [str(inert(name)) if name in new else name for name in names]
        return pd.Series(np.array(names)[self.predicted]), words

    def _positive_position(self) -> int:
        """Return the position of the class that a column such as `target` refers to, or refuse to guess.

        Class names such as 0 and 1 take precedence over a single column of scores, which may be the
        complement, `prob_0`.
        """
        (position, source), by_name = self.positive, conventional_positive(self.classes)
        if source == "option" or by_name == position:
            return position
        if by_name is not None and source is not None:
            return by_name
        if by_name is None and source == "column":
            return position
        if by_name is None and source is None:
            warn(
                f"The store or recipe records no positive class, so {self.classes[position]!r} is taken for "
                "it. Pass --positive-class to confirm that, or to name the other."
            )
            return position
        raise ValueError(
            f"{self.file} does not say which of the classes {listing(self.classes)} it asks about. Name that "
            "class with --positive-class."
        )


def _is_safe(name: str, column: _SampleColumn) -> bool:
    """Tell whether the sample holds this class name already, or it is only a number or a sign."""
    return name in column.shown or re.fullmatch(r"[-+]\d*(\.\d+)?", name) is not None
