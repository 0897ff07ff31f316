"""The files that go with the scores: labels, example ids, class names and training counts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing
from ensemble_diag.store.readers.columns import Table
from ensemble_diag.store.readers.entries import Entry
from ensemble_diag.store.readers.formats import opened
from ensemble_diag.store.readers.keys import ID_KEYS
from ensemble_diag.store.readers.layout import CLASS_NAMES, LABEL_NAMES, Column, Layout, plain
from ensemble_diag.store.records import Predictions


@dataclass(frozen=True, eq=False)
class LabelsFile:
    """Labels as a file spells them, with their ids if it has any."""

    file: Path
    values: np.ndarray
    ids: Any = None
    may_have_header: bool = False

    def attached(self, model: Predictions, layout: Layout) -> Any:
        """The labels in the order of a model's rows."""
        where, values = model.provenance["source"], self.values
        if self.ids is not None and model.example_ids is not None:
            index = pd.Index(self.ids, name=getattr(self.ids, "name", None) or "")
            return pd.Series(values if values.ndim == 1 else list(values), index=index)
        if self.ids is not None and not np.array_equal(self.ids, np.arange(len(values))):
            raise ValueError(
                f"The labels in {self.file} have ids, but the rows of {where} have none to match. "
                f"If its rows are in the order of that file, pass example_ids={str(self.file)!r}."
            )
        if self.may_have_header and len(values) == len(model.scores) + 1:
            if not layout.header:
                raise ValueError(
                    f"{self.file} has {len(values):,} labels, one more than {where} has rows. "
                    f"If its first line, {str(values[0])!r}, is a header, pass header=True."
                )
            values = values[1:]
        return values


def read_labels(file: Path, layout: Layout) -> LabelsFile:
    with opened(file, Layout(allow_pickle=layout.allow_pickle)) as contents:
        if not isinstance(contents, pd.DataFrame):
            has_ids = any(plain(key) in ID_KEYS for key in contents)
            ids = _array(file, contents, ID_KEYS) if has_ids else None
            return LabelsFile(file, _array(file, contents, (plain(layout.label_column),), LABEL_NAMES), ids)
    table = Table(contents, str(file))
    ids_at = _id_column(table, layout)
    others = [at for at in range(len(table.names)) if at != ids_at and at not in table.id_columns()[-1]]
    found = _if_there(table, layout.label_column) or table.label_columns() or others
    if len(found) > 1 and _is_one_hot(table, found):
        hot = table.matrix(found)
        values = np.array([table.names[at] for at in found])[hot.argmax(axis=1)] if table.has_header else hot
        return LabelsFile(file, values, _named_ids(table, ids_at))
    labels_at = table.choose(None, found, "labels", "label_column")
    if labels_at is None:
        raise ValueError(f"{file} has ids, but no column of labels.")
    return LabelsFile(file, table.filled(labels_at), _named_ids(table, ids_at), not table.has_header)


def read_ids(file: Path, layout: Layout) -> Any:
    with opened(file, Layout(allow_pickle=layout.allow_pickle)) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, ID_KEYS)
    table = Table(contents, str(file))
    return _named_ids(table, _id_column(table, layout) or 0)


def _named_ids(table: Table, at: int | None) -> pd.Index | None:
    ids = table.ids(at)
    return None if ids is None else pd.Index(ids, name=next(iter(table.id_name(at).values()), None))


def read_list(file: Path, layout: Layout) -> np.ndarray:
    """Class names or counts: an array, or text with one to a line."""
    if file.suffix.lower() == ".txt":  # a name may hold spaces and commas
        try:
            lines = file.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text ({error}). Save it again in UTF-8.") from error
        return np.array([line.strip() for line in lines if line.strip()])
    with opened(file, replace(layout, header=False, axes=None)) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, CLASS_NAMES)
    if min(contents.shape) != 1:
        raise ValueError(
            f"{file} has shape {contents.shape}. Give one row or column, with a cell for each class."
        )
    return np.array(contents.to_numpy().ravel().tolist())


def _array(file: Path, entries: dict[str, Entry], *ranks: tuple[str, ...]) -> np.ndarray:
    named = ([key for key in entries if plain(key.rpartition("/")[2]) in names] for names in ranks)
    found = next(filter(None, named), list(entries))
    if len(found) != 1:
        raise ValueError(
            f"{file} holds the arrays {listing(found) or 'none'}, where one is needed. "
            f"Save it alone, or under the name {ranks[-1][0]!r}."
        )
    return np.array(entries[found[0]].read(str(file)))


def _if_there(table: Table, column: Column | None) -> list[int]:
    """The column options are first of all for the scores' files, so this file need not have the column."""
    return [table.position(str(column))] if column not in (None, "") and str(column) in table.names else []


def _id_column(table: Table, layout: Layout) -> int | None:
    if len(table.names) == 1:
        return None
    found = _if_there(table, layout.id_column) or next(filter(None, table.id_columns()), [])
    if not found and len(table.names) == 2 and table.cells[0].is_unique and 0 not in table.label_columns():
        return 0
    return table.choose(None, found, "example ids", "id_column")


def _is_one_hot(table: Table, positions: list[int]) -> bool:
    if any(table.numbers[at] is None for at in positions):
        return False
    values = table.matrix(positions)
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())
