"""Read the files that accompany the scores: labels, example ids, example columns, class names and counts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.containers import ID_KEYS, ArrayRoles
from ensemble_diag.readers.example_columns import (
    array_column,
    has_column,
    is_position,
    table_columns,
    take_rows,
)
from ensemble_diag.readers.formats import Contents, opened
from ensemble_diag.readers.layout import (
    CLASS_NAMES,
    ID_ROLES,
    LABEL_NAMES,
    Column,
    FileLayout,
    plain_name,
    role_of,
)
from ensemble_diag.readers.long_tables import key_column, keys_of_arrays, split_key
from ensemble_diag.readers.tables import MISSING, Table, as_numbers, as_table, at_most_one, id_name
from ensemble_diag.readers.text import read_lines
from ensemble_diag.records import SPLIT_KEY, UNSCORED, UNUSED_COLUMNS, ExampleColumn, Predictions, Provenance
from ensemble_diag.validation.ids import is_among, rows_by_id

ID_ADVICE = "Check that the labels and the scores belong together, and spell their ids the same way."


@dataclass(frozen=True, eq=False)
class LabelsFile:
    """The labels of a file or table, as it spells them, with any ids and example columns."""

    file: Path | str
    values: np.ndarray
    ids: pd.Index | None = None
    may_have_header: bool = False
    skipped_line: str = ""  # A sentence about a skipped line, which may have been meant as a label.
    extra_columns: tuple[ExampleColumn, ...] = ()
    columns: tuple[Column | None, ...] = ()  # The example columns and split key, as the options name them.
    unused: tuple[str, ...] = ()  # The headings of columns that could group the examples, but were not read.

    def select_rows(self, rows: np.ndarray | slice) -> "LabelsFile":
        ids = None if self.ids is None else self.ids[rows]
        columns = take_rows(self.extra_columns, rows)
        return replace(self, values=self.values[rows], ids=ids, extra_columns=columns)

    def add_to(self, model: Predictions, layout: FileLayout, where: str) -> Predictions:
        """Add the labels and example columns to a model's predictions, in the order of its rows."""
        provenance: Provenance = {}
        if self.ids is None or model.example_ids is None:
            matched = self._match_by_position(model, layout, where)
        else:
            matched, provenance = self._match_by_id(self.ids, model, where)
        provenance |= model.provenance | {"labels_from": Path(self.file).name}
        if self.unused:
            provenance[UNUSED_COLUMNS] = [*provenance.get(UNUSED_COLUMNS, ()), *self.unused]
        return replace(
            model,
            labels=matched.values,
            extra_columns=model.extra_columns + matched.extra_columns,
            provenance=provenance,
        )

    def _match_by_id(self, ids: pd.Index, model: Predictions, where: str) -> tuple["LabelsFile", Provenance]:
        """Select the rows with a model's ids. The provenance counts the labels that have no scores."""
        scored = is_among(ids, model.example_ids)
        self._check_numbers(model.classes, scored)
        expected = np.ones(len(ids), bool)
        if self.may_have_header and not scored[0] and self.values[0] not in self.values[1:]:
            ids, expected[0] = ids.rename(ids[0]), False
        for key in self.extra_columns:
            if key.role == SPLIT_KEY:  # The labels of other splits are not expected to have scores.
                expected &= key.cells.isin(key.cells[scored].unique()).to_numpy()
        rows = rows_by_id(model.example_ids, ids, f"The ids of the labels of {where}", ID_ADVICE)
        n_unscored = int((expected & ~scored).sum())
        return self.select_rows(rows), id_name(ids) | ({UNSCORED: n_unscored} if n_unscored else {})

    def _match_by_position(self, model: Predictions, layout: FileLayout, where: str) -> "LabelsFile":
        """Drop any header, and refuse ids that the model's rows cannot be matched with."""
        values = self.values
        if self.ids is not None and not np.array_equal(self.ids, np.arange(len(values))):
            is_file = isinstance(self.file, Path)
            remedy = option("example_ids", str(self.file)) if is_file else "only the column of labels"
            raise ValueError(
                f"The labels in {self.file} have ids, but the rows of {where} have none to match. If the "
                f"rows are in the same order, pass {remedy}."
            )
        surplus = len(values) - len(model.scores)
        if surplus < 0 and self.skipped_line:
            raise ValueError(
                f"{self.file} has {len(values):,} labels, but {where} has {len(model.scores):,} rows. "
                f"{self.skipped_line}. If a label belongs there, put it in."
            )
        has_header = self.may_have_header and surplus == 1
        if has_header and not layout.header:
            raise ValueError(
                f"{self.file} has {len(values):,} labels, one more than {where} has rows. If its first line, "
                f"{str(values[0])!r}, is a header, change it to 'label'. You can instead pass "
                f"{option('header', True)}, unless the scores are in a text file with no header."
            )
        self._check_numbers(model.classes, np.arange(len(values)) >= has_header)
        return self.select_rows(slice(int(has_header), None))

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
    _, rest = _separate_columns(file, contents, _with_own_columns(contents, layout))
    table = Table(rest if isinstance(rest, pd.DataFrame) and rest.shape[1] else contents, str(file))
    ids = table.ids(_id_column(table, layout))
    return table.ids(0) if ids is None else ids


def read_example_columns(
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
        if not isinstance(contents, pd.DataFrame):
            key = ArrayRoles(file, contents, layout).ids("-", named)
            return found, None if key is None else contents[key].read(str(file)).ravel()
    table = Table(contents, str(file))
    likely = table.likeliest_ids(table_columns(table, layout)[1] - set(table.id_columns()[0]))
    return found, None if named == "" else table.ids(table.choose(named, likely, "example ids", "id_column"))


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
    layout = _with_own_columns(contents, layout)
    extra_columns, rest = _separate_columns(file, contents, layout)
    if isinstance(rest, pd.DataFrame):
        labels = _labels_of_table(file, Table(rest, str(file)), layout, extra_columns)
    else:
        has_ids = any(plain_name(key) in ID_KEYS for key in rest)
        ids = pd.Index(_array(file, rest, ID_KEYS).ravel(), name="") if has_ids else None
        values = _array(file, rest, (plain_name(layout.label_column),), LABEL_NAMES)
        keys = keys_of_arrays(file, rest, replace(layout, model_column=""), len(values))
        for name, cells in {"id": ids, **{each.heading: each.cells for each in extra_columns}}.items():
            if cells is not None and len(cells) != len(values):
                raise ValueError(
                    f"{file} has {len(values):,} labels, but {len(cells):,} values of {name!r}. Give one of "
                    "each for every example."
                )
        labels = LabelsFile(file, values, ids, extra_columns=extra_columns + keys)
    return replace(labels, columns=(layout.split_column, *(each for _, each in layout.column_options)))


def _for_companion(layout: FileLayout) -> FileLayout:
    """Keep the options that apply to a file without scores."""
    columns = [each for _, each in layout.column_options]
    return FileLayout(allow_pickle=layout.allow_pickle, encoding=layout.encoding, example_columns=columns)


def _with_own_columns(contents: Contents, layout: FileLayout) -> FileLayout:
    """Keep the example columns that this file has by name. Positions refer only to tables of scores."""
    return layout.keeping_columns(lambda column: not is_position(column) and has_column(contents, column))


def _separate_columns(
    file: Path | str, contents: Contents, layout: FileLayout
) -> tuple[tuple[ExampleColumn, ...], Contents]:
    """Separate the example columns from the rest of a file. Ids and labels always remain in the rest."""
    if not isinstance(contents, pd.DataFrame):
        keys = [
            (role, str(ArrayRoles(file, contents, layout).chosen("", each)))
            for role, each in layout.column_options
        ]
        found = tuple(array_column(role, key, contents[key].read(str(file)), file) for role, key in keys)
        taken = {key for _, key in keys if plain_name(key) not in ID_KEYS}
        return found, {key: entry for key, entry in contents.items() if key not in taken}
    if not layout.column_options:
        return (), contents
    table = Table(contents, str(file))
    found, places = table_columns(table, layout)
    named = _find_optional(table, layout.id_column) + _find_optional(table, layout.label_column)
    places -= {*table.id_columns()[0], *named}
    return found, contents.iloc[:, [at for at in range(len(table.names)) if at not in places]]


def _labels_of_table(
    file: Path | str, table: Table, layout: FileLayout, extra_columns: tuple[ExampleColumn, ...]
) -> LabelsFile:
    ids_at = _id_column(table, layout)
    others = sorted(set(range(len(table.names))) - {ids_at, *table.id_columns()[-1]})
    free = [at for at in others if at not in _find_optional(table, layout.label_column)]
    if (split := split_key(table, layout, free) if len(others) > 1 else None) is not None:
        others.remove(split)
        extra_columns += (key_column(table, split, SPLIT_KEY),)
    found = _find_optional(table, layout.label_column) or table.label_columns() or others
    cells = table.numbers(found)
    if len(found) > 1 and np.isin(cells, (0, 1)).all() and (cells.sum(axis=1) == 1).all():  # One-hot rows
        values = np.array(table.names)[found][cells.argmax(axis=1)] if table.has_header else cells
        return LabelsFile(file, values, table.ids(ids_at), extra_columns=extra_columns)
    if len(found) != 1:
        raise ValueError(
            f"The labels of {file} {f'could be in {table.show(found)}' if found else 'are missing'}. Give it "
            "a header, and name the column of true classes 'label' or choose it with "
            f"{option('label_column')}. Multi-label data and regression are not supported."
        )
    skipped = [
        f"Its row {row:,} (counted from 0) is blank or a title" for row in table.frame.attrs.get("blank", [])
    ]
    if table.has_header and len(table.names) == 1 and not table.label_columns():
        skipped.insert(0, f"Its row 0, {table.names[0]!r}, was taken for a header")
    ids, unlabelled = table.ids(ids_at), table.unlabelled_rows(found[0], None if ids_at is None else split)
    values = table.filled(found[0], unlabelled)
    labels = LabelsFile(file, values, ids, not table.has_header, "".join(skipped[:1]), extra_columns)
    labels = replace(labels, unused=tuple(table.unused_headings(at for at in others if at not in found)))
    return labels.select_rows(np.flatnonzero(~unlabelled)) if unlabelled.any() else labels


def _array(file: Path | str, entries: dict[str, Any], *ranks: tuple[str, ...]) -> np.ndarray:
    """Read the only array that has a name from the first matching group of names, or else the only array."""
    named = ([key for key in entries if plain_name(key.rpartition("/")[2]) in names] for names in ranks)
    found = next(filter(None, named), list(entries))
    if len(found) != 1:
        raise ValueError(
            f"{file} holds the arrays {listing(found) or 'none'}, where one is needed. "
            f"Save it alone, or under the name {ranks[-1][0]!r}."
        )
    return np.array(entries[found[0]].read(str(file)))


def _find_optional(table: Table, column: Column | None) -> list[int]:
    """Return a list with the position of a column, or an empty list if the table lacks it.

    The column options are meant mainly for the files of scores, so a missing column is not an error here.
    """
    return [table.position(str(column))] if column not in (None, "") and str(column) in table.names else []


def _id_column(table: Table, layout: FileLayout) -> int | None:
    """Return the column of ids. Of two columns, a first one with unique values is taken for them."""
    if len(table.names) == 1:
        return None
    found = _find_optional(table, layout.id_column) or table.likeliest_ids()
    if not found and len(table.names) == 2 and table.cells(0).is_unique and not table.fractional.all():
        found = [] if 0 in table.label_columns() else [0]
    return at_most_one(found, f"The example ids of {table.where}", table.show(found), "Keep one of them.")
