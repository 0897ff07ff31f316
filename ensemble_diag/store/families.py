"""Decide which models form a family, which means that they differ only in their seed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ensemble_diag._messages import checked_names, listing, option, warn
from ensemble_diag.store.logit_store import LogitStore
from ensemble_diag.store.selecting import refuse_example_columns

_Rows: TypeAlias = Sequence[Mapping[str, Any]]

_SEED = "seed"
# A numeric column is taken for a measurement if more than this share of its values are distinct. The share is
# below 1 because a few rounded values may coincide.
_DISTINCT = 0.75


def family_ids(store: LogitStore, family: str | Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """Number each model's family in order of first appearance, and list the meta columns that define one.

    With `family=None`, those are all columns but `seed` and the ones that differ between the seeds of a
    family, such as a latency. An empty list makes one family of all the models.
    """
    rows = [store._backend.models[name] for name in store._names]
    known = list(dict.fromkeys(column for row in rows for column in row))
    if family is None:
        columns = _usual_columns(rows, [column for column in known if column != _SEED])
    elif isinstance(family, list | tuple) and not family:
        columns = []
    else:
        check_not_of_examples(store, family, known)
        columns = checked_names("meta column", family, known)
    return np.array(_numbered(rows, columns), dtype=np.intp), columns


def check_not_of_examples(store: LogitStore, columns: Any, meta: Sequence[str]) -> None:
    """Refuse a column that describes examples where a meta column is needed."""
    if isinstance(columns, str | list | tuple):  # Checking an iterator would consume it.
        refuse_example_columns(columns, meta, store._backend, store.splits)


def _numbered(rows: _Rows, columns: Sequence[str]) -> list[int]:
    numbers: dict[tuple[object, ...], int] = {}
    return [numbers.setdefault(tuple(map(row.get, columns)), len(numbers)) for row in rows]


def _usual_columns(rows: _Rows, columns: list[str]) -> list[str]:
    """Leave out the meta columns that are measurements of each model, and not how it was made."""
    shared = [column for column in columns if not _differs_for_each(rows, column)]
    ids = _numbered(rows, shared)
    own = [name for name in columns if name not in shared and _numbered(rows, [*shared, name]) != ids]
    if not own:
        return columns
    sizes = Counter(ids)
    seeds = [(number, row.get(_SEED)) for number, row in zip(ids, rows, strict=True) if sizes[number] > 1]
    if len(set(seeds)) == len(seeds) and all(seed is not None for _, seed in seeds):
        warn(
            f"Families are made without the meta in {listing(own)}, which differs from model to model where "
            f"all else but the seed is equal. To choose their columns yourself, give {option('family')}."
        )
        return [column for column in columns if column not in own]
    if sum(size > 1 for size in sizes.values()) > 1 and all(_is_cost_or_path(rows, name) for name in own):
        warn(
            f"The meta in {listing(own)} differs from model to model, so it splits up the models that are "
            f"equal in {listing(shared)}. If those are families, give {option('family', shared)}."
        )
    return columns


def _values(rows: _Rows, column: str) -> list[Any]:
    return [row[column] for row in rows if row.get(column) is not None]


def _differs_for_each(rows: _Rows, column: str) -> bool:
    """Return whether nearly every model has its own value in a meta column."""
    values = _values(rows, column)
    if len(values) <= len(rows) / 2:
        return False
    if all(isinstance(value, Real) for value in values):
        return len(set(values)) > _DISTINCT * len(values)
    return len(set(values)) == len(values)


def _is_cost_or_path(rows: _Rows, column: str) -> bool:
    """Return whether a column holds numbers or paths. Other text usually names an architecture."""
    return all(isinstance(value, Real) or {"/", "\\"} & set(str(value)) for value in _values(rows, column))
