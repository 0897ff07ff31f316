"""Read a table by giving every column a role: scores, label, id, key, example column or ignored.

An option assigns a role, and otherwise the heading does (see `layout.HEADINGS`). The columns that are left
are the scores, unless their values cast doubt on that (see `score_columns`).
"""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.readers.example_columns import table_columns
from ensemble_diag.readers.layout import MODEL_KEYS, FileLayout
from ensemble_diag.readers.long_tables import (
    check_not_stacked,
    key_column,
    model_keys,
    pivot,
    rows_of_split,
    select_rows,
    split_key,
    take,
    with_keys_as_columns,
)
from ensemble_diag.readers.score_columns import detect_score_columns, expected_columns, with_scores
from ensemble_diag.readers.tables import Table, id_name
from ensemble_diag.records import (
    COLUMN_ROLES,
    COUNTING_HEADER,
    MODEL_KEY,
    SPLIT_KEY,
    UNUSED_COLUMNS,
    Predictions,
    Provenance,
)
from ensemble_diag.validation.labels import category_order


def table_predictions(
    frame: pd.DataFrame, where: str, layout: FileLayout, n_columns: int | None = None
) -> list[Predictions]:
    """Read a table, with a part for each model and split. `n_columns` is the number of scores, if known."""
    table = Table(with_keys_as_columns(frame, layout), where)
    named = {table.position(column) for column in layout.named_columns if column != ""}
    split = split_key(table, layout, [at for at in range(len(table.names)) if at not in named])
    rows = None  # The rows that are read, in order, unless they are the whole table.
    if split is not None and layout.split is not None:  # The rows of other splits may lack scores.
        rows = rows_of_split(key_column(table, split, SPLIT_KEY), layout.split)
        table = table.select_rows(rows, f"The split {layout.split!r} of {where}")
    extra_columns, described = table_columns(table, layout)
    roles = _assign_roles(table, layout, named, split, described, n_columns)
    keys = [key_column(table, at, SPLIT_KEY if at == split else MODEL_KEY) for at in roles.keys]
    ids = None if layout.id_column == "" else table.ids(roles.id)
    provenance: Provenance = {COLUMN_ROLES: roles.describe(table), **id_name(ids)}
    if unused := table.unused_headings(roles.ignored):
        provenance[UNUSED_COLUMNS] = unused
    found = Predictions(
        None, None, example_ids=ids, extra_columns=(*extra_columns, *keys), provenance=provenance
    )
    found = with_scores(found, table, roles.scores)
    if predicted := [at for at in table.with_role("predicted") if at in roles.ignored]:
        found = replace(found, predicted=table.cells(predicted[0]).to_numpy())
    unlabelled = table.unlabelled_rows(roles.label, split)
    if roles.label is not None and not unlabelled.all():
        if layout.model_column is None and all(key.role == SPLIT_KEY for key in keys):
            check_not_stacked(table, [*roles.ignored, *roles.described], roles.label)
        labels, categories = table.filled(roles.label, unlabelled), category_order(table.cells(roles.label))
        found = replace(found, labels=labels, categories=categories)
        found.provenance["labels_from"] = table.show([roles.label])
    if not keys:
        return [found]
    are_row_numbers = layout.id_column is None and (roles.id is None or table.roles[roles.id] == "row number")
    if ids is not None and are_row_numbers and keys[0].role == MODEL_KEY and ids.is_unique:
        order = ids.argsort()  # These ids number the stacked rows, and not the examples.
        found = replace(select_rows(found, order), example_ids=None)
        rows, unlabelled = order if rows is None else rows[order], unlabelled[order]
    parts = []
    for each in pivot(found, layout.split):
        own = each.part.rows
        part = replace(each.part, rows=own if rows is None else rows[own], n_table_rows=len(frame))
        parts.append(replace(each, labels=None if take(unlabelled, own).all() else each.labels, part=part))
    return parts


def column_models(table: Predictions) -> list[Predictions]:
    """Make a model of each column of scores, as `axes="example,model"` asks."""
    headings = range(table.scores.shape[1]) if table.classes is None else table.classes
    names = [table.column_name] if table.column_name else list(map(str, headings))
    names_itself = not all(map(str.isdigit, names))
    provenance = table.provenance | {COUNTING_HEADER: False}
    shared = replace(table, classes=None, column_name=None, predicted=None, provenance=provenance)
    names = ["-".join(filter(None, (name, table.part.name))) for name in names]
    parts = [replace(table.part, name=name, names_itself=names_itself) for name in names]
    return [replace(shared, scores=table.scores[:, at], part=part) for at, part in enumerate(parts)]


@dataclass(frozen=True)
class _ColumnRoles:
    """The positions of the columns in each role."""

    scores: list[int]
    label: int | None
    id: int | None
    keys: list[int]  # The model keys come first, and the split key last.
    described: list[int]
    ignored: list[int]

    def describe(self, table: Table) -> dict[str, str]:
        """Name the columns in each role, for the provenance and for the import command."""
        roles = ("scores", "label", "id", "keys", "example columns", "ignored")
        columns: list[Any] = [self.scores, [self.label], [self.id], self.keys, self.described, self.ignored]
        by_role = dict(zip(roles, columns, strict=True))
        return {role: table.show(found) for role, found in by_role.items() if found and None not in found}


def _assign_roles(
    table: Table,
    layout: FileLayout,
    named: set[int],
    split: int | None,
    described: set[int],
    n_columns: int | None,
) -> _ColumnRoles:
    """Assign the roles. `named` holds the columns that options name, and `described` the example columns."""
    scores = [] if layout.score_columns is None else table.positions(layout.score_columns)
    if both := [at for at in scores if at in named]:
        raise ValueError(
            f"{option('score_columns')} includes {table.show(both)} of {table.where}, which has another "
            "role. Give each column one role."
        )
    taken = {*scores, *named}
    label_like = [at for at in table.label_columns() if at not in taken]
    label = table.choose(layout.label_column, label_like, "labels", "label_column")
    free = [at for at in range(len(table.names)) if at not in {*taken, *label_like}]
    keys = model_keys(table, layout, free) + ([] if split is None else [split])

    taken -= described.intersection(table.id_columns()[0])  # An example column "id" also gives ids.
    first = [0] if 0 in free and 0 not in keys and _starts_with_ids(table) else []
    likeliest = table.likeliest_ids({*taken, *keys}) or first
    id_at = table.choose(layout.id_column, likeliest, "example ids", "id_column")

    bookkeeping = table.with_role("predicted", *MODEL_KEYS, "split", "fold", "ignored")
    known = {*likeliest, *keys, *bookkeeping}.union(*table.id_columns())
    spare = [at for at in free if at not in known]
    if not scores and n_columns:
        scores = expected_columns(table, layout, spare, n_columns)
        label = None if label in scores else label
    scores = scores or detect_score_columns(table, spare, of_models="model" in layout.axis_names)
    used = {*scores, label, id_at, *keys, *described}
    ignored = [at for at in range(len(table.names)) if at not in used]
    return _ColumnRoles(scores, label, id_at, keys, sorted(described), ignored)


def _starts_with_ids(table: Table) -> bool:
    """Return whether the first column holds unique text that cannot be scores."""
    cells = table.cells(0)
    if not isinstance(cells.iloc[0], str) or table.lists(0, rows=1):
        return False
    if table.numeric[0]:  # No score is written as 007.
        return bool(cells.is_unique and cells.str.isdigit().all() and cells.str.match(r"0\d").any())
    return bool(cells.is_unique and not cells.str.fullmatch(r"\W*\d*[.,]\d+(e.?\d+)?\W*", case=False).any())
