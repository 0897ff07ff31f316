"""Read the files that accompany the scores: labels, example ids, example columns, class names and counts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.containers import ID_KEYS, Keys
from ensemble_diag.readers.example_columns import has_column, is_position, of_array, of_table, rows_of
from ensemble_diag.readers.formats import Contents, opened
from ensemble_diag.readers.layout import (
    CLASS_NAMES,
    ID_ROLES,
    LABEL_NAMES,
    Column,
    FileLayout,
    plain,
    role_of,
)
from ensemble_diag.readers.long_tables import key_of, keys_of_arrays, split_key
from ensemble_diag.readers.tables import (
    MISSING,
    Table,
    as_numbers,
    as_table,
    only,
)
from ensemble_diag.readers.text import read_lines
from ensemble_diag.records import SPLIT_KEY, ExampleColumn, Predictions
from ensemble_diag.validation.ids import rows_by_id

SPELL_ALIKE = "Check that the labels and the scores belong together, and spell their ids alike."


@dataclass(frozen=True, eq=False)
class LabelsFile:
    """The labels of a file or table, as it spells them, with any ids and example columns."""

    file: Path | str
    values: np.ndarray
    ids: pd.Index | None = None
    may_have_header: bool = False
    left_out: str = ""  # This describes a skipped line, which may have been meant as a label.
    descriptions: tuple[ExampleColumn, ...] = ()
    columns: tuple[Column | None, ...] = ()  # The options name the example columns in this way.

    def of_rows(self, rows: np.ndarray) -> "LabelsFile":
        ids = None if self.ids is None else self.ids[rows]
        return replace(self, values=self.values[rows], ids=ids, descriptions=rows_of(self.descriptions, rows))

    def described(self, model: Predictions) -> tuple[ExampleColumn, ...]:
        """Return the example columns in the order of a model's rows."""
        found = self.descriptions
        for each in found:
            if len(each.cells) != len(self.values):
                raise ValueError(
                    f"{self.file} has {len(self.values):,} labels, but {len(each.cells):,} values of "
                    f"{each.heading!r}. Give one of each for every example."
                )
        if not found or self.ids is None or model.example_ids is None:
            has_header = self.may_have_header and len(self.values) == len(model.scores) + 1
            return rows_of(found, slice(int(has_header), None))
        return rows_of(found, rows_by_id(model.example_ids, self.ids, f"The ids of {self.file}", SPELL_ALIKE))

    def attached(self, model: Predictions, layout: FileLayout, where: str) -> Any:
        """Return the labels in the order of a model's rows, or as a Series to be matched by id."""
        values, ids = self.values, self.ids
        if ids is not None and model.example_ids is not None:
            scored = ids.astype(str).isin(np.asarray(model.example_ids).astype(str))
            self._check_numbers(model.classes, scored)
            labels = pd.Series(list(values), index=ids)
            is_header = self.may_have_header and not scored[0] and values[0] not in values[1:]
            return labels.iloc[1:].rename_axis(ids[0]) if is_header else labels
        if ids is not None and not np.array_equal(ids, np.arange(len(values))):
            is_file = isinstance(self.file, Path)
            remedy = option("example_ids", str(self.file)) if is_file else "only the column of labels"
            raise ValueError(
                f"The labels in {self.file} have ids, but the rows of {where} have none to match. If the "
                f"rows are in the same order, pass {remedy}."
            )
        surplus = len(values) - len(model.scores)
        if surplus < 0 and self.left_out:
            raise ValueError(
                f"{self.file} has {len(values):,} labels, but {where} has {len(model.scores):,} rows. "
                f"{self.left_out}. If a label belongs there, put it in."
            )
        has_header = self.may_have_header and surplus == 1
        if has_header and not layout.header:
            raise ValueError(
                f"{self.file} has {len(values):,} labels, one more than {where} has rows. If its first line, "
                f"{str(values[0])!r}, is a header, change it to 'label'. Unless the scores are text with no "
                f"header, {option('header', True)} does too."
            )
        self._check_numbers(model.classes, np.arange(len(values)) >= has_header)
        return values[int(has_header) :]

    def _check_numbers(self, classes: Any, used: np.ndarray) -> None:
        """Report a word among numeric labels, which would otherwise turn them all into text."""
        if self.values.dtype.kind != "U" or self.values.ndim > 1:
            return
        words = np.isnan(as_numbers(self.values))
        lower, names = (np.strings.lower(np.asarray(each).astype(str)) for each in (self.values, classes))
        bad = words & used & (np.isin(self.values, MISSING) if classes is None else ~np.isin(lower, names))
        if bad.any() and words.mean() < 0.5:
            raise ValueError(
                f"{self.file} has {str(self.values[bad][0])!r} in row {bad.argmax():,} (counted from 0), "
                "among numbers. Fix it, or leave that example out of the labels and the scores."
            )


def read_labels(file: Path, layout: FileLayout) -> LabelsFile:
    """Read a file of labels."""
    with opened(file, _for_companion(layout), scores=False) as contents:
        return _labels_of(file, contents, layout)


def labels_in_memory(given: Any, layout: FileLayout) -> Any:
    """Read a table with headings such as `id,label` as its file would be read. Leave other labels alone."""
    table = as_table(given)
    if table is None or table.shape[1] < 2 or not {"label", *ID_ROLES} & set(map(role_of, table.columns)):
        return given
    return _labels_of("the table of labels", table, layout)


def read_ids(file: Path, layout: FileLayout) -> Any:
    """Read a file of example ids."""
    with opened(file, _for_companion(layout), scores=False) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, ID_KEYS)
    _, rest = _separate_columns(file, contents, _named_in(contents, layout))
    table = Table(rest if isinstance(rest, pd.DataFrame) and rest.shape[1] else contents, str(file))
    ids = table.ids(_id_column(table, layout))
    return table.ids(0) if ids is None else ids


def read_descriptions(
    file: Path, layout: FileLayout, id_heading: str
) -> tuple[tuple[ExampleColumn, ...], Any]:
    """Read a file of example columns, and its ids if it has any.

    `id_heading` is the heading of the store's ids, which is used unless an option names another.
    """
    with opened(file, layout, scores=False) as contents:
        named = layout.id_column
        if named is None and id_heading and has_column(contents, id_heading):
            named = id_heading
        found, _ = _separate_columns(file, contents, layout)
        if named == "":
            return found, None
        if not isinstance(contents, pd.DataFrame):
            key = Keys(file, contents, layout).ids("-", named)
            return found, None if key is None else contents[key].read(str(file)).ravel()
    table = Table(contents, str(file))
    if named is not None:
        return found, table.ids(table.position(named))
    places = of_table(table, layout)[1] - set(table.id_columns()[0])
    likely = next(filter(None, ([at for at in rank if at not in places] for rank in table.id_columns())), [])
    advice = f"Choose with {option('id_column')}."
    return found, table.ids(only(likely, f"The example ids of {file}", table.show(likely), advice))


def read_list(file: Path, layout: FileLayout) -> np.ndarray:
    """Read class names or training counts from an array, one row or column, or text with one on each line."""
    if file.suffix.lower() == ".txt":  # A name may hold spaces and commas.
        return np.array([line.strip() for line in read_lines(file, layout.encoding) if line.strip()])
    with opened(file, replace(_for_companion(layout), header=False), scores=False) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, CLASS_NAMES)
    if min(shape := contents.shape) != 1:
        raise ValueError(f"{file} has shape {shape}. Give one row or column, with a cell for each class.")
    return np.array(contents.to_numpy().ravel().tolist())


def _labels_of(file: Path | str, contents: Contents, layout: FileLayout) -> LabelsFile:
    """Find the labels, ids and example columns in a table or among named arrays."""
    layout = _named_in(contents, layout)
    descriptions, rest = _separate_columns(file, contents, layout)
    if isinstance(rest, pd.DataFrame):
        labels = _labels_of_table(file, Table(rest, str(file)), layout, descriptions)
    else:
        has_ids = any(plain(key) in ID_KEYS for key in rest)
        ids = pd.Index(_array(file, rest, ID_KEYS).ravel(), name="") if has_ids else None
        values = _array(file, rest, (plain(layout.label_column),), LABEL_NAMES)
        keys = keys_of_arrays(file, rest, replace(layout, model_column=""), len(values))
        labels = LabelsFile(file, values, ids, descriptions=descriptions + keys)
    return replace(labels, columns=(layout.split_column, *(each for _, each in layout.describing)))


def _for_companion(layout: FileLayout) -> FileLayout:
    """Keep the options that apply to a file without scores."""
    return FileLayout(
        allow_pickle=layout.allow_pickle,
        encoding=layout.encoding,
        example_columns=[each for _, each in layout.describing],
    )


def _named_in(contents: Contents, layout: FileLayout) -> FileLayout:
    """Keep the example columns that this file has by name. Positions refer only to tables of scores."""
    return layout.only_describing(lambda column: not is_position(column) and has_column(contents, column))


def _separate_columns(
    file: Path | str, contents: Contents, layout: FileLayout
) -> tuple[tuple[ExampleColumn, ...], Contents]:
    """Separate the example columns from the rest of a file. Ids and labels always remain in the rest."""
    if not isinstance(contents, pd.DataFrame):
        keys = [
            (role, str(Keys(file, contents, layout).chosen("", each))) for role, each in layout.describing
        ]
        found = tuple(of_array(role, key, contents[key].read(str(file)), file) for role, key in keys)
        taken = {key for _, key in keys if plain(key) not in ID_KEYS}
        return found, {key: entry for key, entry in contents.items() if key not in taken}
    if not layout.describing:
        return (), contents
    table = Table(contents, str(file))
    found, places = of_table(table, layout)
    places -= {
        *table.id_columns()[0],
        *_if_there(table, layout.id_column),
        *_if_there(table, layout.label_column),
    }
    return found, contents.iloc[:, [at for at in range(len(table.names)) if at not in places]]


def _labels_of_table(
    file: Path | str, table: Table, layout: FileLayout, descriptions: tuple[ExampleColumn, ...]
) -> LabelsFile:
    ids_at = _id_column(table, layout)
    others = sorted(set(range(len(table.names))) - {ids_at, *table.id_columns()[-1]})
    free = [at for at in others if at not in _if_there(table, layout.label_column)]
    if (split := split_key(table, layout, free) if len(others) > 1 else None) is not None:
        others.remove(split)
        descriptions += (key_of(table, split, SPLIT_KEY),)
    found = _if_there(table, layout.label_column) or table.label_columns() or others
    hot = table.numbers(found)
    if len(found) > 1 and np.isin(hot, (0, 1)).all() and (hot.sum(axis=1) == 1).all():
        values = np.array(table.names)[found][hot.argmax(axis=1)] if table.has_header else hot
        return LabelsFile(file, values, table.ids(ids_at), descriptions=descriptions)
    if len(found) != 1:
        raise ValueError(
            f"The labels of {file} {f'could be in {table.show(found)}' if found else 'are missing'}. Give it "
            f"a header, and head the true classes 'label' or choose them with {option('label_column')}. "
            "Multi-label data and regression are not supported."
        )
    left_out = [
        f"Its row {row:,} (counted from 0) is blank or a title" for row in table.frame.attrs.get("blank", [])
    ]
    if table.has_header and len(table.names) == 1 and not table.label_columns():
        left_out.insert(0, f"Its row 0, {table.names[0]!r}, was taken for a header")
    ids, unlabelled = table.ids(ids_at), table.unlabelled_rows(found[0], None if ids_at is None else split)
    values = table.filled(found[0], unlabelled)
    labels = LabelsFile(file, values, ids, not table.has_header, "".join(left_out[:1]), descriptions)
    return labels.of_rows(np.flatnonzero(~unlabelled)) if unlabelled.any() else labels


def _array(file: Path | str, entries: dict[str, Any], *ranks: tuple[str, ...]) -> np.ndarray:
    """Read the only array that has a name from the first matching group of names, or else the only array."""
    named = ([key for key in entries if plain(key.rpartition("/")[2]) in names] for names in ranks)
    found = next(filter(None, named), list(entries))
    if len(found) != 1:
        raise ValueError(
            f"{file} holds the arrays {listing(found) or 'none'}, where one is needed. "
            f"Save it alone, or under the name {ranks[-1][0]!r}."
        )
    return np.array(entries[found[0]].read(str(file)))


def _if_there(table: Table, column: Column | None) -> list[int]:
    """Return a list with the position of a column, or an empty list if the table lacks it.

    The column options are meant mainly for the files of scores, so a missing column is not an error here.
    """
    return [table.position(str(column))] if column not in (None, "") and str(column) in table.names else []


def _id_column(table: Table, layout: FileLayout) -> int | None:
    """Return the column of ids. Of two columns, a first one with unique values is taken for them."""
    if len(table.names) == 1:
        return None
    found = _if_there(table, layout.id_column) or next(filter(None, table.id_columns()), [])
    if not found and len(table.names) == 2 and table.cells(0).is_unique and not table.fractional.all():
        found = [] if 0 in table.label_columns() else [0]
    return only(found, f"The example ids of {table.where}", table.show(found), "Keep one of them.")
