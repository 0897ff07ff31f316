"""Long tables, in which key columns say which model or split each row belongs to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.scores.kinds import ENOUGH_ROWS
from ensemble_diag.store.readers.descriptions import as_columns, rows_of
from ensemble_diag.store.readers.layout import (
    MODEL_KEYS,
    SPLIT_NAMES,
    FileLayout,
    listed_columns,
    plain,
    role_of,
)
from ensemble_diag.store.readers.tables.columns import Table, only
from ensemble_diag.store.records import MODEL_KEY, SPLIT_KEY, Description, Predictions, TablePart
from ensemble_diag.store.validation.alignment import OtherRowsError
from ensemble_diag.store.validation.limits import check_limits
from ensemble_diag.store.validation.meta import RESERVED


def with_keys_as_columns(frame: pd.DataFrame, layout: FileLayout) -> pd.DataFrame:
    """Move the levels of the index that are keys into columns, after the others."""
    names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    named = (layout.split_column, *listed_columns(layout.model_column))
    levels = [name for name in names if role_of(name) in (*MODEL_KEYS, "split") or name in named]
    columns = {str(name): frame.index.get_level_values(name) for name in levels}
    return frame.assign(**columns).reset_index(levels, drop=True) if levels else frame


def split_key(table: Table, layout: FileLayout, free: list[int]) -> int | None:
    """Return the column that tells splits apart: one headed "split", or one of words such as "train"."""
    if layout.split_column is not None:
        return None if layout.split_column == "" else table.position(layout.split_column)
    headed = [at for at in table.with_role("split") if at in free]
    texts = (at for at in free if not table.numeric[at] and not table.roles[at] and not table.holds_lists(at))
    worded = (at for at in texts if all(_is_split_name(each) for each in table.cells(at).unique()))
    found = [at for at in headed or worded if names_splits(table.cells(at), layout)]
    return only(
        found, f"The splits of {table.where}", table.show(found), f"Choose with {option('split_column')}."
    )


def names_splits(cells: pd.Series, layout: FileLayout) -> bool:
    """Return whether a split column is a key. One with a single value only names an unnamed split."""
    return cells.nunique(dropna=False) > 1 or (layout.split is None and _is_split_name(cells.iloc[0]))


def _split_name(key: Description, value: object) -> str:
    """Return the name of the split that a value stands for. `is_test` gives "test" and "not_test"."""
    if flag := re.fullmatch(r"is_(\w+)", plain(key.heading)):
        return flag[1] if value else f"not_{flag[1]}"
    return str(value).lower() if _is_split_name(value) else str(value)


def _is_split_name(value: object) -> bool:
    return str(value).lower() in SPLIT_NAMES


def model_keys(table: Table, layout: FileLayout, free: list[int]) -> list[int]:
    """Return the columns that tell models apart, in the order in which they make up a name."""
    if layout.model_column is not None:
        return [table.position(column) for column in listed_columns(layout.model_column)]
    headed = [at for at in table.with_role(*MODEL_KEYS) if at in free and not table.holds_lists(at)]
    # A class may be called "run", and a tree's probabilities of it may all be 0.0 or 1.0.
    headed = [
        at for at in headed if not (table.has_decimals(at) and np.isin(table.values[:, at], (0, 1)).all())
    ]
    named_folds = [] if layout.fold_column in (None, "") else [table.position(str(layout.fold_column))]
    folds = (named_folds or table.with_role("fold"))[:1]
    # This leaves out a column that is constant, and one such as the best epoch of each fold.
    keys = [at for at in headed if not _is_determined(table, at, folds)]
    for at in reversed([at for at in keys if table.roles[at] in ("run", "epoch")]):
        if len(keys) > 1 and _is_determined(table, at, [*folds, *(key for key in keys if key != at)]):
            keys.remove(at)
    return [
        at
        for at in headed
        if at in keys or (keys and table.roles[at] == "model" and _is_determined(table, at, []))
    ]


def _is_determined(table: Table, at: int, others: list[int]) -> bool:
    """Return whether a column has one value within each combination of the values of other columns."""
    columns = [table.cells(each) for each in (at, *others)]
    return bool(_group_numbers(columns).max() == (_group_numbers(columns[1:]).max() if others else 0))


def _group_numbers(columns: list[pd.Series]) -> np.ndarray:
    """Number the combinations of values in the order of their first rows."""
    first, *others = (cells.cat.codes if cells.dtype == "category" else cells for cells in columns)
    numbers = pd.factorize(first, use_na_sentinel=False)[0]
    for cells in others:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        numbers = pd.factorize(numbers * len(distinct) + codes)[0]
    return numbers


def key_of(table: Table, at: int, role: str) -> Description:
    table.check_filled(at)
    return Description(
        role, table.names[at] if table.has_header else f"column_{at}", table.cells(at), table.where
    )


def keys_of_arrays(
    file: object, arrays: dict[str, Any], layout: FileLayout, n_rows: int
) -> tuple[Description, ...]:
    """Return the keys among the named arrays of a file, which are read as the columns of a table."""
    named = (layout.split_column, *listed_columns(layout.model_column))
    described = [column for _, column in layout.describing]
    columns = {
        name: entry.read(str(file))
        for name, entry in arrays.items()
        if (role_of(name) in (*MODEL_KEYS, "split") or name in named)
        and name not in described
        and entry.shape == (n_rows,)
    }
    if not columns:
        return ()
    table = Table(pd.DataFrame(columns), str(file))
    free = list(range(len(columns)))
    keys = [key_of(table, at, MODEL_KEY) for at in model_keys(table, replace(layout, fold_column=None), free)]
    return (
        *keys,
        *([] if (at := split_key(table, layout, free)) is None else [key_of(table, at, SPLIT_KEY)]),
    )


def _split_names(key: Description) -> pd.Series:
    """Return the name of each row's split."""
    codes, values = pd.factorize(key.cells)
    renumbered, names = pd.factorize(
        pd.Index([_split_name(key, each) for each in _typed(key, pd.Series(values))])
    )
    return pd.Series(pd.Categorical.from_codes(renumbered[codes], names))


def rows_of_split(key: Description, split: str) -> np.ndarray:
    """Return the positions of the rows of one split, whose name may be in any letter case."""
    of_rows = _split_names(key)
    names = of_rows.cat.categories.tolist()
    matching = [name for name in names if name.lower() == split.lower()]
    if not matching:
        raise ValueError(
            f"{key.file} has no rows of the split {split!r}: its column {key.heading!r} has "
            f"{listing(names)}. Give one of those as {option('split')}, or leave that option out to read "
            f"them all. If the column holds folds, pass {option('fold_column', key.heading)}; to ignore it, "
            f"{option('split_column', '')}."
        )
    return np.flatnonzero(of_rows.isin(matching))


def _typed(key: Description, cells: pd.Series) -> list[Any]:
    """Return a key's values as whole numbers, fractions, booleans or text."""
    values = as_columns(replace(key, role=None, cells=cells))[key.heading]
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)
    return list((values.astype(str) if values.dtype.kind == "M" else values).tolist())


def pivoted(whole: Predictions, split: str | None) -> list[Predictions]:
    """Cut predictions into a part for each model and split that their keys name.

    With `split`, only the rows of that split are kept.
    """
    keys = [each for each in whole.descriptions if each.role in (MODEL_KEY, SPLIT_KEY)]
    if not keys:
        return [whole]
    whole = replace(whole, descriptions=tuple(each for each in whole.descriptions if each not in keys))
    rows = np.arange(len(whole.scores))
    if split is not None and keys[-1].role == SPLIT_KEY:
        rows = rows_of_split(keys[-1], split)
        keys[-1] = replace(keys[-1], cells=pd.Series(pd.Categorical([split])).repeat(len(whole.scores)))
    elif keys[-1].role == SPLIT_KEY:
        keys[-1] = replace(keys[-1], cells=_split_names(keys[-1]))
    numbers = _group_numbers(
        [key.cells.iloc[rows] if len(rows) < len(key.cells) else key.cells for key in keys]
    )
    headings = listing(key.heading for key in keys)
    check_limits(f"With a model for each value of {headings}, {keys[0].file}", models=numbers.max() + 1)
    groups = np.split(rows[np.argsort(numbers, kind="stable")], np.cumsum(np.bincount(numbers))[:-1])
    values = [_typed(key, key.cells.iloc[[each[0] for each in groups]]) for key in keys]
    return [
        _part(whole, each, dict(zip(keys, own, strict=True)), split)
        for each, *own in zip(groups, *values, strict=True)
    ]


def _part(
    whole: Predictions, rows: np.ndarray, values: dict[Description, Any], split: str | None
) -> Predictions:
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
    return replace(whole, descriptions=rows_of(whole.descriptions, rows), **taken)


def take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.iloc[rows]
    return values[rows] if hasattr(values, "shape") else [values[row] for row in rows.tolist()]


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
        labels = _group_numbers([table.cells(label)])[np.argsort(numbers, kind="stable")].reshape(
            len(sizes), -1
        )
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
