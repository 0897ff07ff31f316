"""Some of a store's models and examples, picked by --only and --where."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

import ensemble_diag as ed
from ensemble_diag._messages import check_name, listing, warn
from ensemble_diag.store import split_data


def picked(
    store: ed.LogitStore, only: list[str], where: list[str], splits: list[str] | None
) -> ed.LogitStore:
    """The view of the models that `only` names, if it is given, and that meet `where`."""
    meta = store.models
    store, where = _of_examples(store, where, splits)
    named = [name for text in only for name in _parts(text, meta.index) if name]
    kept = store.sel(named).models.index if only else meta.index
    for column, values in _wanted(meta, where).items():
        matching = store.sel(**{column: values}).models.index
        if not kept.isin(matching).any():
            raise ValueError(
                f"No model is left: --where {column} keeps {listing(matching, most=4)}, and the other "
                f"choices keep {listing(kept, most=4)}. A model must meet them all, so leave one out."
            )
        kept = kept[kept.isin(matching)]
    return store.sel(kept.tolist())


def _of_examples(
    store: ed.LogitStore, where: list[str], splits: list[str] | None
) -> tuple[ed.LogitStore, list[str]]:
    """The view of the examples that meet the conditions on their columns, and the other conditions."""
    columns = {split: split_data(store, split).columns for split in store.splits}
    wanted: dict[str, list[Any]] = {}
    others = []
    for condition in where:
        column, equals, text = condition.partition("=")
        column = column.strip()
        held = [own[column] for own in columns.values() if column in own]
        if not equals or not held or column in store.models.columns:
            others.append(condition)
            continue
        values = np.unique(np.concatenate(held))
        known = {str(value): value for value in (values if values.dtype.kind == "M" else values.tolist())}
        wanted.setdefault(column, []).extend(_value(part, known) for part in _parts(text, known))
    if not wanted:
        return store, others
    # A split that was not asked for, such as the one to fit on, stays if it can be narrowed too.
    kept = [
        name for name, own in columns.items() if not splits or name in splits or own.keys() >= set(wanted)
    ]
    view = store.sel(split=kept, example=wanted)
    if lost := [name for name in splits or store.splits if name in kept and name not in view.splits]:
        warn(f"--where leaves no example of {listing(lost)}.")
    return view, others


def _wanted(meta: pd.DataFrame, where: list[str]) -> dict[str, list[Any]]:
    wanted: dict[str, list[Any]] = {}
    for condition in where:
        column, equals, text = condition.partition("=")
        column = column.strip()
        if not column or not equals:
            raise ValueError(f"--where {condition!r} must be COLUMN=VALUE, as in seed=0 or loss=erm,focal.")
        if column in ("model", "split"):
            flag = "--only" if column == "model" else "--split"
            raise ValueError(f"--where takes a meta column, which {column!r} is not. Use {flag}.")
        if meta.columns.empty:
            raise ValueError(
                f"--where {condition!r} needs meta columns, and these models have none. Read them out of "
                "the files' names with --pattern, or name the models with --only."
            )
        check_name("meta column", column, list(meta.columns))
        known = {str(value): value for value in meta[column].dropna().tolist()}
        wanted.setdefault(column, []).extend(_value(part, known) for part in _parts(text, known))
    return wanted


def _parts(text: str, known: Container[str]) -> list[str]:
    """Commas separate values, unless one value is spelled with them."""
    return [text] if text in known else [part.strip() for part in text.split(",")]


def _value(text: str, known: dict[str, Any]) -> Any:
    """The column's own value that `text` spells: 1e-3 is 0.001, true is True, and nothing is no value."""
    if text in known or not text:
        return known.get(text)
    for spelling, value in known.items():
        if isinstance(value, bool) and text.lower() == spelling.lower():
            return value
        with suppress(ValueError):
            if float(text) == value:
                return value
    return text
