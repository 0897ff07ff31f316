"""Which models and which rows `sel` and `hold_out` mean."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import (
    advice_for,
    check_name,
    checked_count,
    counted,
    listing,
    option,
    suggestion,
)
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.backends.parts import Parts
from ensemble_diag.store.backends.view import RowView
from ensemble_diag.store.readers.example_columns import as_text, is_missing, one_for_each, typed
from ensemble_diag.store.records import SplitData
from ensemble_diag.store.row_order import cutting_order
from ensemble_diag.store.validation.alignment import positions_of, show_ids

FIT_PART, HELD_PART = "-fit", "-held"  # what `hold_out` adds to the name of a split


def example_columns(backend: Backend, splits: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for split in splits for name in backend.columns(split)))


def refuse_example_columns(given: Any, meta: Collection[str], backend: Backend, splits: list[str]) -> None:
    """Where meta columns are wanted, say what to do with one that describes examples."""
    for name in _listed(given):
        if isinstance(name, str) and name not in meta and name in example_columns(backend, splits):
            choosing = advice_for(
                python=f"store.sel(example={{{name!r}: ...}})", command=f"--where {name}=VALUE"
            )
            raise ValueError(
                f"There is no meta column {name!r}: that column describes examples, not models. Choose "
                f"examples with {choosing}, or break a result down with {option('per', name)}."
            )


def models_with(models: pd.DataFrame, column: str, wanted: Any) -> set[str]:
    check_name("meta column", column, list(models.columns))
    values, found = models[column], set()
    for value in _listed(wanted):
        matches = values.isna() if pd.isna(value) else values == value
        if not matches.any():
            known = values.dropna().unique().tolist()
            spelled = {str(other): other for other in known}
            advice = (
                f"Did you mean {spelled[str(value)]!r}?"
                if str(value) in spelled
                else suggestion(value, spelled)
            )
            raise ValueError(f"No model has {column}={value!r}. {advice}")
        found.update(models.index[matches])
    return found


def chosen_rows(
    backend: Backend, splits: list[str], example: Any, label_names: list[Any] | None
) -> dict[str, np.ndarray]:
    """Row positions, for each split that has any of those examples."""
    if isinstance(example, Mapping):
        rows = _by_columns(backend, splits, example, label_names)
    else:
        given = sorted(example, key=str) if isinstance(example, set | frozenset) else example
        values = typed(given if np.ndim(given) else _listed(given), option("example"))
        if values.dtype == bool:
            rows = _by_mask(backend, splits, example)
        else:
            rows = _by_ids(backend, splits, as_text(values) if values.dtype.kind == "f" else values)
    if not any(map(len, rows.values())):
        raise ValueError(f"{option('example')} leaves no example of {listing(splits)}. Choose at least one.")
    return {split: some for split, some in rows.items() if len(some)}


def cut_in_two(backend: Backend, splits: list[str], split: SplitData, share: float, seed: int) -> Parts:
    """Hold out a random share of the groups, or else a contiguous block of each class's rows."""
    if not isinstance(share, Real) or not 0 < share < 1:
        raise ValueError(f"{option('share')} must be above 0 and below 1, not {share!r}.")
    names = split.name + FIT_PART, split.name + HELD_PART
    if taken := [name for name in names if name in splits]:
        raise ValueError(f"The store has {listing(taken)} already. Leave that out first, with sel.")
    units, unit = (
        (np.arange(split.n_examples), "example") if split.groups is None else (split.groups, "group")
    )
    count = int(units.max()) + 1
    if not 0 < round(share * count) < count:
        raise ValueError(
            f"Split {split.name!r} has {counted(count, unit)}, so {option('share', share)} leaves one part "
            "empty. Each needs at least one."
        )
    seed, size = checked_count("seed", seed, 0), round(share * count)
    if split.groups is None:
        held = np.isin(units, cutting_order(split, units, seed)[-size:])
    else:
        held = np.random.default_rng(seed).permutation(count)[units] < size
    parts: dict[str, tuple[Backend, str]] = {}
    for name in splits:
        if name != split.name:
            parts[name] = backend, name
            continue
        for part, rows in zip(names, (~held, held), strict=True):
            parts[part] = RowView(backend, {name: np.flatnonzero(rows)}), name
    return Parts(backend, parts)


def share_examples(split: str, other: str) -> bool:
    """By their names: whether they are one split, or one was cut from the other."""
    whole, part = sorted((split, other), key=len)
    return whole == part or part.startswith((whole + FIT_PART, whole + HELD_PART))


def _listed(wanted: Any) -> list[Any]:
    return list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]


def _by_mask(backend: Backend, splits: list[str], mask: Any) -> dict[str, np.ndarray]:
    if len(splits) > 1:
        raise ValueError(
            f"A mask is for one split, but there are {listing(splits)}. Add {option('split')} to say which."
        )
    chosen = one_for_each(mask, backend.axes(splits[0]), f"The mask for split {splits[0]!r}")
    return {splits[0]: np.flatnonzero(chosen)}


def _by_ids(backend: Backend, splits: list[str], wanted: np.ndarray) -> dict[str, np.ndarray]:
    wanted = wanted[~pd.Index(wanted).duplicated()]
    ids = {split: backend.axes(split).example_ids for split in splits}
    known = {split: each for split, each in ids.items() if each is not None}
    if not known:
        if len(splits) > 1:
            raise ValueError(
                f"The splits {listing(splits)} have no ids, and row numbers are for one split. "
                f"Add {option('split')} to say which."
            )
        n_examples = backend.axes(splits[0]).shape[0]
        known = {splits[0]: np.arange(n_examples)}
    places = {split: positions_of(wanted, each) for split, each in known.items()}
    if (unknown := np.max(list(places.values()), axis=0) < 0).any():
        raise ValueError(
            f"No example of {listing(known)} has {show_ids(wanted[unknown])}. store.examples(split) lists "
            "the ids; to choose by a column, give a dict such as {'site': 'north'}."
        )
    return {split: found[found >= 0] for split, found in places.items()}


def _by_columns(
    backend: Backend, splits: list[str], wanted: Mapping[str, Any], label_names: list[Any] | None
) -> dict[str, np.ndarray]:
    tables = {split: dict(backend.columns(split)) for split in splits}
    for split, table in tables.items():
        if (labels := backend.axes(split).labels) is not None:
            table["label"] = labels if label_names is None else np.array(label_names)[labels]
    kept = {split: np.ones(backend.axes(split).shape[0], bool) for split in splits}
    for name, values in wanted.items():
        check_name("example column", name, dict.fromkeys(key for table in tables.values() for key in table))
        if lacking := [split for split in splits if name not in tables[split]]:
            raise ValueError(
                f"The column {name!r} is not on {counted(len(lacking), 'split')}: {listing(lacking)}. "
                f"Add {option('split', [split for split in splits if split not in lacking])}."
            )
        values = _listed(values)
        found = np.zeros(len(values), bool)
        for split, table in tables.items():
            rows, used = _matches(table[name], values)
            kept[split] &= rows
            found |= used
        if not found.all():
            value = values[found.argmin()]
            known = np.unique(np.concatenate([as_text(table[name]) for table in tables.values()]))
            raise ValueError(f"No example has {name}={value!r}. {suggestion(value, known.tolist())}")
    return {split: np.flatnonzero(rows) for split, rows in kept.items()}


def _matches(column: np.ndarray, values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Which rows hold one of the values, and which values some row holds. None is a missing value."""
    wanted = typed(values, option("example"))
    if column.dtype.kind == "M":
        dates = pd.to_datetime(wanted, errors="coerce", format="mixed").to_numpy()
        rows, used = np.isin(column, dates), np.isin(dates, column)
    else:
        alike = column.dtype.kind == wanted.dtype.kind or "U" not in (column.dtype.kind, wanted.dtype.kind)
        held, asked = map(pd.Index, (column, wanted) if alike else (as_text(column), as_text(wanted)))
        rows, used = held.isin(asked), asked.isin(held)
    absent, asks_absent = is_missing(column), is_missing(wanted)
    return np.where(absent, asks_absent.any(), rows), np.where(asks_absent, absent.any(), used)
