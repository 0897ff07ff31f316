"""The files that go with the scores: labels, example ids, class names and training counts."""

import re
from collections.abc import Sized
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
from ensemble_diag.readers.roles import key_of, keys_of_arrays, names_splits, split_key, take
from ensemble_diag.readers.tables import (
    MISSING,
    Table,
    as_numbers,
    as_table,
    cell_array,
    id_name,
    only,
    only_counts,
    with_ids,
)
from ensemble_diag.readers.text import read_lines
from ensemble_diag.records import GIVEN_LABELS, SPLIT_KEY, UNSCORED, ExampleColumn, Predictions
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.validation.alignment import positions_of
from ensemble_diag.validation.labels import category_order, warn_of_renaming


@dataclass(frozen=True, eq=False)
class LabelsFile:
    """Labels as a file spells them, with their ids if it has any."""

    file: Path | str
    values: np.ndarray
    ids: pd.Index | None = None
    may_have_header: bool = False
    left_out: str = ""  # a line that was not taken for a label, though it may stand for one
    descriptions: tuple[ExampleColumn, ...] = ()
    columns: tuple[Column | None, ...] = ()  # how the options name each of those

    def of_rows(self, rows: np.ndarray) -> "LabelsFile":
        ids = None if self.ids is None else self.ids[rows]
        return replace(self, values=self.values[rows], ids=ids, descriptions=rows_of(self.descriptions, rows))

    def described(self, model: Predictions, where: str) -> tuple[ExampleColumn, ...]:
        """Its other columns, in the order of the rows of a model to which the labels have been attached."""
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
        wanted, ids = (np.asarray(each).astype(str).ravel() for each in (model.example_ids, self.ids))
        if not pd.Index(ids).is_unique or (rows := positions_of(wanted, ids)).min() < 0:
            raise ValueError(
                f"The ids of {self.file} do not name each row of {where} once, so its "
                f"{found[0].heading!r} cannot be matched. Check that the two belong together."
            )
        return rows_of(found, rows)

    def attached(self, model: Predictions, layout: FileLayout, where: str) -> Any:
        """The labels in the order of a model's rows, or as a Series to be matched by id."""
        values, ids = self.values, self.ids
        if ids is not None and model.example_ids is not None:
            scored = ids.astype(str).isin(np.asarray(model.example_ids).astype(str))
            self._check_numbers(model.classes, scored)
            labels = pd.Series(list(values), index=ids)
            is_header = self.may_have_header and not scored[0] and values[0] not in values[1:]
            return labels.iloc[1:].rename_axis(ids[0]) if is_header else labels
        if ids is not None and not np.array_equal(ids, np.arange(len(values))):
            remedy = (
                option("example_ids", str(self.file))
                if isinstance(self.file, Path)
                else "only the column of labels"
            )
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
        """One bad cell makes text of all the numbers, and the first of them would be blamed."""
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


def with_companions(model: Predictions, given: Predictions, layout: FileLayout, where: str) -> Predictions:
    """Join what a file or table holds with the labels, ids and class names that were given apart from it."""
    given = replace(
        given, labels=_of_part(given.labels, model), example_ids=_of_part(given.example_ids, model)
    )
    labels = given.labels
    if isinstance(labels, LabelsFile):
        unlabelled = combined(model, replace(given, labels=None), where)
        origin = given.provenance | {"labels_from": Path(labels.file).name}
        whole = combined(
            model, replace(given, labels=labels.attached(unlabelled, layout, where), provenance=origin), where
        )
        whole = replace(whole, descriptions=whole.descriptions + labels.described(unlabelled, where))
    else:
        origin = given.provenance | ({} if labels is None else {"labels_from": GIVEN_LABELS})
        whole = combined(
            model, replace(given, labels=_by_saved_index(labels, model), provenance=origin), where
        )
    keys = [each for each in whole.descriptions if each.role == SPLIT_KEY]
    if keys and UNSCORED in whole.provenance:  # Only the labels of these splits should have had scores.
        whole.provenance[UNSCORED] = int(
            labels.descriptions[-1].cells.isin(keys[0].cells.unique()).sum()
        ) - len(model.scores)
    elif model.part.split:
        whole.provenance.pop(UNSCORED, None)
    unused = [
        key
        for key in keys
        if model.part.split or not (layout.split_column or names_splits(key.cells, layout))
    ]
    return replace(whole, descriptions=tuple(each for each in whole.descriptions if each not in unused))


def _of_part(given: Any, model: Predictions) -> Any:
    """Narrow labels or ids that were given for a whole long table to the rows of one of its parts."""
    part = model.part
    if given is None or part.rows is None:
        return given
    index = (
        given.ids if isinstance(given, LabelsFile) else given.index if isinstance(given, pd.Series) else None
    )
    if index is not None and model.example_ids is not None and index.is_unique and not only_counts(index):
        has_labels = part.split is None or index.astype(str).isin(model.example_ids.astype(str)).any()
        return given if has_labels else None
    if isinstance(given, LabelsFile):
        return given.of_rows(part.rows) if len(given.values) == part.n_table_rows else given
    if not isinstance(given, Sized) or len(given) != part.n_table_rows:
        return given
    rows = take(given, part.rows)
    return rows.array if isinstance(rows, pd.Series) else rows


def _by_saved_index(labels: Any, model: Predictions) -> Any:
    """Have a Series with the default index matched to a table's saved index, as pandas would match it."""
    ids = model.example_ids
    if not isinstance(labels, pd.Series) or not isinstance(ids, pd.Index) or not only_counts(labels.index):
        return labels
    if ids.dtype.kind not in "iu" or ids.is_monotonic_increasing or not ids.isin(labels.index).all():
        return labels
    return labels.rename_axis("row") if role_of(ids.name or "") == "row number" else labels


def read_labels(file: Path, layout: FileLayout) -> LabelsFile:
    with opened(file, _for_companion(layout), scores=False) as contents:
        return _labels_of(file, contents, layout)


def labels_in_memory(given: Any, layout: FileLayout) -> Any:
    """Read a table with headings such as `id,label` as its file would be read. Leave other labels alone."""
    table = as_table(given)
    if table is None or table.shape[1] < 2 or not {"label", *ID_ROLES} & set(map(role_of, table.columns)):
        return given
    return _labels_of("the table of labels", table, layout)


def _labels_of(file: Path | str, contents: Contents, layout: FileLayout) -> LabelsFile:
    layout = _named_in(contents, layout)
    descriptions, rest = parted(file, contents, layout)
    if isinstance(rest, pd.DataFrame):
        labels = _labels_of_table(file, Table(rest, str(file)), layout, descriptions)
    else:
        has_ids = any(plain(key) in ID_KEYS for key in rest)
        ids = pd.Index(_array(file, rest, ID_KEYS).ravel(), name="") if has_ids else None
        values = _array(file, rest, (plain(layout.label_column),), LABEL_NAMES)
        labels = LabelsFile(
            file,
            values,
            ids,
            descriptions=descriptions
            + keys_of_arrays(file, rest, replace(layout, model_column=""), len(values)),
        )
    return replace(labels, columns=(layout.split_column, *(each for _, each in layout.describing)))


def _for_companion(layout: FileLayout) -> FileLayout:
    return FileLayout(
        allow_pickle=layout.allow_pickle,
        encoding=layout.encoding,
        example_columns=[each for _, each in layout.describing],
    )


def _named_in(contents: Contents, layout: FileLayout) -> FileLayout:
    """With only the describing columns that this file has by name. Positions are for tables of scores."""
    return layout.only_describing(lambda column: not is_position(column) and has_column(contents, column))


def parted(
    file: Path | str, contents: Contents, layout: FileLayout
) -> tuple[tuple[ExampleColumn, ...], Contents]:
    """The columns that describe examples, and the others. Named ids and labels are among the others too."""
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
        others, descriptions = (
            [at for at in others if at != split],
            (*descriptions, key_of(table, split, SPLIT_KEY)),
        )
    found = _if_there(table, layout.label_column) or table.label_columns() or others
    hot = table.values[:, found]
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


def read_ids(file: Path, layout: FileLayout) -> Any:
    with opened(file, _for_companion(layout), scores=False) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, ID_KEYS)
    _, rest = parted(file, contents, _named_in(contents, layout))
    table = Table(rest if isinstance(rest, pd.DataFrame) and rest.shape[1] else contents, str(file))
    ids = table.ids(_id_column(table, layout))
    return table.ids(0) if ids is None else ids


def read_descriptions(
    file: Path, layout: FileLayout, id_heading: str
) -> tuple[tuple[ExampleColumn, ...], Any]:
    """A file of nothing but descriptions, and its ids if it has any. `id_heading` is where they may be."""
    with opened(file, layout, scores=False) as contents:
        named = layout.id_column
        if named is None and id_heading and has_column(contents, id_heading):
            named = id_heading
        found, _ = parted(file, contents, layout)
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
    """Class names or counts: an array, or text with one to a line."""
    if file.suffix.lower() == ".txt":  # a name may hold spaces and commas
        return np.array([line.strip() for line in read_lines(file, layout.encoding) if line.strip()])
    with opened(file, replace(_for_companion(layout), header=False), scores=False) as contents:
        if not isinstance(contents, pd.DataFrame):
            return _array(file, contents, CLASS_NAMES)
    if min(shape := contents.shape) != 1:
        raise ValueError(f"{file} has shape {shape}. Give one row or column, with a cell for each class.")
    return np.array(contents.to_numpy().ravel().tolist())


def _array(file: Path | str, entries: dict[str, Any], *ranks: tuple[str, ...]) -> np.ndarray:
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


def _id_column(table: Table, layout: FileLayout) -> int | None:
    if len(table.names) == 1:
        return None
    found = _if_there(table, layout.id_column) or next(filter(None, table.id_columns()), [])
    if not found and len(table.names) == 2 and table.cells(0).is_unique and not table.fractional.all():
        found = [] if 0 in table.label_columns() else [0]
    return only(found, f"The example ids of {table.where}", table.show(found), "Keep one of them.")


# Joining what a file holds with what the caller gave. Where both speak, they must agree.


def combined(found: Predictions, given: Predictions, where: str) -> Predictions:
    """`given`, with the scores of `found` and whatever else only `found` has."""
    if found.classes is not None and np.size(found.classes) == 1:
        found = replace(found, classes=None, column_name=str(np.ravel(found.classes)[0]))
    scores, classes = _in_given_order(found, given.classes, where)
    given = replace(given, part=found.part, predicted=found.predicted)
    if given.classes is None:
        given = replace(
            given, categories=category_order(given.labels) or given.categories or found.categories
        )
    ids = _one_set_of_ids(found.example_ids, given.example_ids, where)
    provenance = id_name(given.example_ids) | found.provenance | given.provenance
    joined = with_ids(replace(given, scores=scores, classes=classes, example_ids=ids, provenance=provenance))
    labels = _unmatched(joined.labels, ids, where) if isinstance(joined.labels, pd.Series) else joined.labels
    if labels is not None and found.labels is not None:
        _check_labels_agree(found, labels, where)
    column_name = found.column_name or given.column_name
    labels, descriptions = found.labels if labels is None else labels, found.descriptions + given.descriptions
    return replace(joined, labels=labels, column_name=column_name, descriptions=descriptions)


def typed_labels(labels: Any, classes: Any, base: int | None) -> Any:
    """Labels read as text: class names if they all are, or else numbers or booleans if they can be."""
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "U" or not labels.size:
        return labels
    codes, texts = pd.factorize(labels.ravel())
    return _typed_texts(texts.astype(str), None if base is not None else classes)[codes].reshape(labels.shape)


def _typed_texts(texts: np.ndarray, classes: Any) -> np.ndarray:
    if classes is not None and (positions := _positions(texts, names := _texts(classes))) is not None:
        return names[positions]
    if np.isin(lower := np.strings.lower(texts), ["true", "false"]).all():
        return np.asarray(lower == "true")
    try:
        return np.strings.replace(texts, ",", ".").astype(np.float64)
    except ValueError:
        return texts


def _unmatched(labels: pd.Series, ids: Any, where: str) -> np.ndarray:
    """Labels are taken in order only if either side has no ids."""
    if ids is None or only_counts(labels.index):
        return cell_array(labels)
    known = labels.index.map(str)
    if not known.is_unique:
        repeated = listing(known[known.duplicated()], most=5)
        raise ValueError(f"The labels of {where} repeat the ids {repeated}. Keep one of each.")
    wanted = pd.Index(_texts(ids, f"The example ids of {where}"))
    raise ValueError(
        f"{where} has ids with no label: {listing(wanted[~wanted.isin(known)], most=5)}. The labels' ids are "
        f"{listing(known, most=3)}. Check that the two belong together, and spell their ids alike."
    )


def _texts(given: Any, what: str = "The class names") -> np.ndarray:
    return as_array(given, what).astype(str).ravel()


def _positions(wanted: np.ndarray, names: np.ndarray) -> np.ndarray | None:
    """Where each is among the names, as spelled or else in any letter case. None if one is missing."""
    for spell in (np.asarray, np.strings.lower):
        index = pd.Index(spell(names))
        if index.is_unique and (positions := index.get_indexer(spell(wanted))).min(initial=0) >= 0:
            return positions
    return None


def _in_given_order(found: Predictions, given: Any, where: str) -> tuple[Any, Any]:
    """`classes=` puts columns of those names in its order, and renames columns of quite other names."""
    if given is None or found.classes is None:
        return found.scores, found.classes if given is None else given
    own, wanted = _texts(found.classes), _texts(given)
    numbers = np.array([re.sub(r"^\D+(?=\d+$)", "", name) for name in own])  # class_10 is the class 10
    for names in (own, numbers):
        if len(names) == len(wanted) and (order := _positions(wanted, names)) is not None:
            return as_array(found.scores, f"The scores of {where}")[:, order], given
    if np.isin(np.strings.lower(own), np.strings.lower(wanted)).any():
        raise ValueError(
            f"{where} names its classes {listing(own)}, but {option('classes')} has {listing(wanted)}. Give "
            "the same names in any order, or a new name for every column."
        )
    warn_of_renaming(own.tolist(), wanted.tolist(), "To reorder the columns, give their own names.")
    return found.scores, given


def _one_set_of_ids(own: Any, given: Any, where: str) -> Any:
    if own is None or given is None:
        return own if given is None else given
    texts = [_texts(ids, f"The example ids of {where}") for ids in (own, given)]
    if not np.array_equal(np.sort(texts[0]), np.sort(texts[1])):
        raise ValueError(
            f"{where} has ids of its own ({listing(texts[0], most=3)}), which are not those of "
            f"{option('example_ids')}. Leave that option out, or drop its own ids (for files, with "
            f"{option('id_column', '')})."
        )
    return own


def _check_labels_agree(found: Predictions, given: Any, where: str) -> None:
    """One may hold names and the other numbers, so compare only which rows share a label."""
    arrays = [as_array(labels, f"The labels of {where}") for labels in (found.labels, given)]
    flat = [each.argmax(axis=1) if each.ndim == 2 and each.shape[1] > 1 else each.ravel() for each in arrays]
    own, other = (pd.factorize(labels)[0] for labels in flat)
    if len(own) == len(other) and (own != other).any():
        raise ValueError(
            f"{where} has labels of its own, in {found.provenance['labels_from']}, which disagree with "
            f"{option('labels')} in {count_rows(own != other)}. Its rows may be in another order. Leave out "
            f"{option('labels')}, or drop its own (for files, with {option('label_column', '')})."
        )
