"""Predictions in the shape of a competition's sample file: its header, its ids and its order of rows."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, warn
from ensemble_diag.store.readers.files.formats import opened
from ensemble_diag.store.readers.layout import FileLayout
from ensemble_diag.store.readers.tables.columns import Table
from ensemble_diag.store.validation.lone_column import named_class


class Sample:
    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise ValueError(f"--like {str(file)!r} is not a file. Name the sample submission.")
        with opened(file, FileLayout(header=True), scores=False) as contents:
            if not isinstance(contents, pd.DataFrame) or contents.shape[1] < 2:
                raise ValueError(
                    f"--like takes a table with a column of ids and one for predictions, unlike {file}."
                )
        self.file, self.table = file, Table(contents, str(file))

    def filled(
        self, probabilities: pd.DataFrame, *, has_ids: bool, top_class: str | None
    ) -> tuple[pd.DataFrame, str]:
        """The table to write, and what its predictions are, in words."""
        id_at = self._id_column(probabilities.index if has_ids else None)
        ids = pd.Index(np.asarray(self.table.ids(id_at)).astype(str))
        rows = probabilities.iloc[self._rows(ids, probabilities.index, has_ids)]
        others = [at for at in range(len(self.table.names)) if at != id_at]
        headings = [self.table.names[at] for at in others]
        if top_class is not None and headings != [top_class]:
            raise ValueError(
                f"--top-class {top_class!r} must be the one column beside the ids of {self.file}, "
                f"which has {listing(headings)}."
            )
        if len(others) > 1:
            values, words = (
                [rows[name] for name in self._classes(headings, rows.columns)],
                "each class's probability",
            )
        else:
            column, words = self._one_column(others[0], rows, top_class is not None)
            values = [column]
        by_position = {id_at: ids} | dict(zip(others, values, strict=True))
        table = pd.DataFrame({at: by_position[at].to_numpy() for at in sorted(by_position)})
        return table.set_axis(self.table.names, axis=1), words

    def _id_column(self, ids: pd.Index | None) -> int:
        """The column with the heading of the predictions' ids, or with a usual one, or else the first."""
        own = [at for at, name in enumerate(self.table.names) if ids is not None and name == ids.name]
        return next(filter(None, [own, *self.table.id_columns()]), [0])[0]

    def _rows(self, wanted: pd.Index, ids: pd.Index, has_ids: bool) -> np.ndarray:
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
        known = ids.astype(str)
        rows = known.get_indexer(wanted)
        if len(wanted) != len(known) or rows.min() < 0:
            raise ValueError(
                f"The ids of {self.file} are not those of the predictions. "
                f"Without a prediction: {listing(wanted[rows < 0], most=5) or 'none'}. "
                f"Not in that file: {listing(known[~known.isin(wanted)], most=5) or 'none'}. "
                "Check that the two are of the same split, and spell their ids alike."
            )
        return rows

    def _one_column(self, at: int, rows: pd.DataFrame, wants_class: bool) -> tuple[pd.Series, str]:
        classes, heading = rows.columns.tolist(), self.table.names[at]
        shown = set(self.table.cells(at).dropna().astype(str))
        holds_names = not self.table.numeric[at] or (shown <= {"True", "False"} and bool(shown))
        if len(classes) == 2 and not wants_class and not holds_names:
            name = classes[1 if (position := named_class(heading, classes)) is None else position]
            return rows[name], f"the probability of class {name}"
        if classes == ["0", "1"] and shown and shown <= {"True", "False"}:
            return rows.idxmax(axis=1) == "1", "the likeliest class"
        if holds_names and (stray := shown - set(classes)):
            warn(
                f"{self.file} has {listing(sorted(stray), most=3)} in {heading!r}, but the classes that are "
                f"written there are {listing(classes)}. --classes names them."
            )
        return rows.idxmax(axis=1), "the likeliest class"

    def _classes(self, headings: list[str], columns: pd.Index) -> list[str]:
        """The class of each heading."""
        classes = columns.tolist()
        if sorted(headings) == sorted(classes):
            return headings
        positions = [named_class(heading, classes) for heading in headings]
        if len(headings) == len(classes) and set(positions) == set(range(len(classes))):
            return columns[positions].tolist()
        first = int(classes[0]) if classes[0] in ("0", "1") else 0
        if classes != [str(first + position) for position in range(len(headings))]:
            raise ValueError(
                f"{self.file} has the columns {listing(headings)}, but the classes are {listing(classes)}. "
                "Give a sample with a column for each class, or with one column."
            )
        numbers = [int(match[0]) for heading in headings if (match := re.search(r"\d{1,9}$", heading))]
        if len(set(numbers)) == len(headings):
            return columns[np.argsort(np.argsort(numbers))].tolist()
        warn(f"The classes have no names, so they are taken to be {listing(headings)}, in that order.")
        return classes
