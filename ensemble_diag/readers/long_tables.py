"""Read long tables, in which key columns say which model and which split each row belongs to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.example_columns import as_columns, take_rows
from ensemble_diag.readers.layout import (
    MODEL_KEYS,
    SPLIT_NAMES,
    FileLayout,
    listed_columns,
    plain_name,
    role_of,
)
from ensemble_diag.readers.tables import Table
from ensemble_diag.records import MODEL_KEY, SPLIT_KEY, ExampleColumn, Predictions, TablePart
from ensemble_diag.scores.detection import ENOUGH_ROWS
from ensemble_diag.validation.ids import OtherRowsError
from ensemble_diag.validation.meta import RESERVED, check_limits


def pivot(whole: Predictions, split: str | None) -> list[Predictions]:
    """Divide predictions into a part for each model and split that their keys name.

    With `split`, only the rows of that split are kept.
    """
    keys = [each for each in whole.extra_columns if each.role in (MODEL_KEY, SPLIT_KEY)]
    if not keys:
        return [whole]
    whole = replace(whole, extra_columns=tuple(each for each in whole.extra_columns if each not in keys))
    rows = None
    if split is not None and keys[-1].role == SPLIT_KEY:
        rows = rows_of_split(keys[-1], split)
        keys[-1] = replace(keys[-1], cells=pd.Series(pd.Categorical([split])).repeat(len(whole.scores)))
    elif keys[-1].role == SPLIT_KEY:
        keys[-1] = replace(keys[-1], cells=_split_names(keys[-1]))
    numbers = _group_numbers([key.cells if rows is None else take(key.cells, rows) for key in keys])
    headings = listing(key.heading for key in keys)
    check_limits(f"With a model for each value of {headings}, {keys[0].file}", models=numbers.max() + 1)
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order if rows is None else rows[order], np.cumsum(np.bincount(numbers))[:-1])
    values = [_key_values(key, key.cells.iloc[[each[0] for each in groups]]) for key in keys]
    return [
        _part(whole, each, dict(zip(keys, own, strict=True)), split)
        for each, *own in zip(groups, *values, strict=True)
    ]


def _part(
    whole: Predictions, rows: np.ndarray, values: dict[ExampleColumn, Any], split: str | None
) -> Predictions:
    """Build the predictions of the rows that have these key values, and name their model and split."""
    part = replace(whole.part, rows=rows, n_table_rows=len(whole.scores))
    of_model = {key.heading: value for key, value in values.items() if key.role == MODEL_KEY}
    if of_model:
        words = [
            f"{heading}{value}" if isinstance(value, Real) else value for heading, value in of_model.items()
        ]
        meta = {_meta_name(heading, of_model): value for heading, value in of_model.items()}
        names_itself = any(isinstance(value, str) for value in of_model.values())
        is_only_name = names_itself and len(of_model) == 1 and role_of(*of_model) in ("model", "run")
        part = replace(
            part, name="-".join(words), names_itself=names_itself, meta={} if is_only_name else meta
        )
    for key, value in values.items():
        if key.role == SPLIT_KEY:
            part = replace(part, split=split or str(value))
    return replace(select_rows(whole, rows), part=replace(part, keys=tuple(key.heading for key in values)))


def _meta_name(heading: str, headings: dict[str, Any]) -> str:
    """Return the meta column of a key. Results already use the name "model"."""
    if heading.lower() in RESERVED:
        return "method" if heading.lower() == "model" and "method" not in headings else f"{heading}_key"
    return "seed" if role_of(heading) == "seed" else heading


def select_rows(whole: Predictions, rows: np.ndarray) -> Predictions:
    """Return the predictions of some of the rows."""
    fields = {name: getattr(whole, name) for name in ("scores", "labels", "example_ids", "predicted")}
    taken = {name: take(values, rows) for name, values in fields.items() if values is not None}
    return replace(whole, extra_columns=take_rows(whole.extra_columns, rows), **taken)


def take(values: Any, rows: Any) -> Any:
    """Select rows of a table, an array or a list. Consecutive rows are sliced, which avoids a copy."""
    if not hasattr(values, "shape"):
        return [values[row] for row in rows.tolist()]
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        rows = slice(rows[0], rows[-1] + 1)
    return values.iloc[rows] if isinstance(values, pd.Series | pd.DataFrame) else values[rows]


def _split_names(key: ExampleColumn) -> pd.Series:
    """Return the name of each row's split."""
    codes, values = pd.factorize(key.cells)
    spelled = [_split_name(key, each) for each in _key_values(key, pd.Series(values))]
    renumbered, names = pd.factorize(pd.Index(spelled))
    return pd.Series(pd.Categorical.from_codes(renumbered[codes], names))


def rows_of_split(key: ExampleColumn, split: str) -> np.ndarray:
    """Return the positions of the rows of one split, whose name may be in any letter case."""
    select_rows = _split_names(key)
    names = select_rows.cat.categories.tolist()
    matching = [name for name in names if name.lower() == split.lower()]
    if not matching:
        raise ValueError(
            f"{key.file} has no rows of the split {split!r}: its column {key.heading!r} has "
            f"{listing(names)}. Give one of those as {option('split')}, or leave that option out to read "
            f"them all. If the column holds folds, pass {option('fold_column', key.heading)}; to ignore it, "
            f"{option('split_column', '')}."
        )
    return np.flatnonzero(select_rows.isin(matching))


def _key_values(key: ExampleColumn, cells: pd.Series) -> list[Any]:
    """Return a key's values as whole numbers, fractions, booleans or text."""
    values = as_columns(replace(key, role=None, cells=cells))[key.heading]
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)
    return list((values.astype(str) if values.dtype.kind == "M" else values).tolist())


def _split_name(key: ExampleColumn, value: object) -> str:
    """Return the name of the split that a value stands for. `is_test` gives "test" and "not_test"."""
    if flag := re.fullmatch(r"is_(\w+)", plain_name(key.heading)):
        return flag[1] if value else f"not_{flag[1]}"
    return str(value).lower() if _is_split_name(value) else str(value)


def _is_split_name(value: object) -> bool:
    return str(value).lower() in SPLIT_NAMES


# Finding the key columns of a table.


def with_keys_as_columns(frame: pd.DataFrame, layout: FileLayout) -> pd.DataFrame:
    """Move the levels of the index that are keys into columns, after the others."""
    names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    levels = list(filter(layout.may_be_key, names))
    columns = {str(name): frame.index.get_level_values(name) for name in levels}
    return frame.assign(**columns).reset_index(levels, drop=True) if levels else frame


def split_key(table: Table, layout: FileLayout, free: list[int]) -> int | None:
    """Return the column that tells splits apart: one headed "split", or one of words such as "train"."""
    if layout.split_column is not None:
        return None if layout.split_column == "" else table.position(layout.split_column)
    headed = [at for at in table.with_role("split") if at in free]
    texts = (at for at in free if not table.numeric[at] and not table.roles[at] and not table.holds_lists(at))
    worded = (at for at in texts if all(_is_split_name(each) for each in table.cells(at).unique()))
    found = [at for at in headed or worded if is_split_key(table.cells(at), layout)]
    return table.choose(None, found, "splits", "split_column")


def is_split_key(cells: pd.Series, layout: FileLayout) -> bool:
    """Return whether a split column is a key. One with a single value only names an unnamed split."""
    return cells.nunique(dropna=False) > 1 or (layout.split is None and _is_split_name(cells.iloc[0]))


def model_keys(table: Table, layout: FileLayout, free: list[int]) -> list[int]:
    """Return the columns that tell models apart, in the order in which they make up a name."""
    if layout.model_column is not None:
        return [table.position(column) for column in listed_columns(layout.model_column)]
    headed = [at for at in table.with_role(*MODEL_KEYS) if at in free and not table.holds_lists(at)]
    # A class may be called "run", and a tree's probabilities of it may all be 0.0 or 1.0.
    headed = [
        at for at in headed if not (table.has_decimals(at) and np.isin(table.numbers([at]), (0, 1)).all())
    ]
    named_folds = [] if layout.fold_column in (None, "") else [table.position(str(layout.fold_column))]
    folds = (named_folds or table.with_role("fold"))[:1]
    # This leaves out a column that is constant, and one such as the best epoch of each fold.
    keys = [at for at in headed if not _is_determined(table, at, folds)]
    for at in reversed([at for at in keys if table.roles[at] in ("run", "epoch")]):
        if len(keys) > 1 and _is_determined(table, at, [*folds, *(key for key in keys if key != at)]):
            keys.remove(at)
    # A constant model column is still part of the name, as in "resnet-seed0".
    constant = [at for at in headed if keys and table.roles[at] == "model" and _is_determined(table, at, [])]
    return [at for at in headed if at in keys or at in constant]


def _is_determined(table: Table, at: int, others: list[int]) -> bool:
    """Return whether a column has one value within each combination of the values of other columns."""
    cells, *by = (table.cells(each) for each in (at, *others))
    if not by:
        return bool(cells.isna().all() or ((cells == cells.iloc[0]).all() and not cells.hasnans))
    return bool(_group_numbers([cells, *by]).max() == _group_numbers(by).max())


def _group_numbers(columns: list[pd.Series]) -> np.ndarray:
    """Number the combinations of values in the order of their first rows."""
    first, *others = (cells.cat.codes if cells.dtype == "category" else cells for cells in columns)
    numbers = pd.factorize(first, use_na_sentinel=False)[0]
    for cells in others:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    return numbers


def key_column(table: Table, at: int, role: str) -> ExampleColumn:
    """Return a column as a key, and refuse it if a cell is empty."""
    table.check_filled(at)
    return ExampleColumn(role, table.heading(at), table.cells(at), table.where)


def keys_of_arrays(
    file: object, arrays: dict[str, Any], layout: FileLayout, n_rows: int
) -> tuple[ExampleColumn, ...]:
    """Return the keys among the named arrays of a file, which are read as the columns of a table."""
    described = [column for _, column in layout.column_options]
    columns = {
        name: entry.read(str(file))
        for name, entry in arrays.items()
        if layout.may_be_key(name) and name not in described and entry.shape == (n_rows,)
    }
    if not columns:
        return ()
    table = Table(pd.DataFrame(columns), str(file))
    free = list(range(len(columns)))
    keys = [
        key_column(table, at, MODEL_KEY) for at in model_keys(table, replace(layout, fold_column=None), free)
    ]
    if (split := split_key(table, layout, free)) is not None:
        keys.append(key_column(table, split, SPLIT_KEY))
    return tuple(keys)


@contextmanager
def advice_on_keys(part: TablePart) -> Iterator[None]:
    """Add to an error about rows that do not match that the rows were told apart by keys."""
    try:
        yield
    except OtherRowsError as error:
        if not part.keys:
            raise
        raise OtherRowsError(
            f"{error} The rows of the table were divided by {listing(part.keys)}. If the keys are other "
            f"columns, name them with {option('model_column')} and {option('split_column')} ('' for none). "
            f"If the ids only number the rows of the table, pass {option('id_column', '')}."
        ) from None


def check_not_stacked(table: Table, ignored: list[int], label: int) -> None:
    """Refuse a table in which an ignored column separates copies of the same examples."""
    columns = {
        table.show([at]): table.cells(at)
        for at in ignored
        if not table.fractional[at] and not table.holds_lists(at)
    }
    if table.frame.index.nlevels > 1:
        columns["the first level of its index"] = table.frame.index.get_level_values(0).to_series()
    for shown, cells in columns.items():
        numbers = _group_numbers([cells])
        sizes = np.bincount(numbers)
        if len(sizes) == 1 or sizes.min() < max(sizes.max(), ENOUGH_ROWS):
            continue
        order = np.argsort(numbers, kind="stable")
        labels = _group_numbers([table.cells(label)])[order].reshape(len(sizes), -1)
        first, n_classes = labels[0], labels.max() + 1
        # Stratified folds of sorted or alternating labels also match one another.
        is_irregular = (
            np.count_nonzero(np.diff(first)) > n_classes and (first[n_classes:] != first[:-n_classes]).any()
        )
        if is_irregular and (labels == first).all():
            raise ValueError(
                f"{table.where} has the same {len(first):,} labels, in the same order, for each value of "
                f"{shown}, so it seems to hold {len(sizes):,} models of the same examples. Name that column "
                f"with {option('model_column')}, or pass {option('model_column', '')} if every row is "
                "another example."
            )
