"""Some of a store's models, picked by --only and --where."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import pandas as pd

import ensemble_diag as ed
from ensemble_diag._messages import check_name, listing


def picked(store: ed.LogitStore, only: list[str], where: list[str]) -> ed.LogitStore:
    """The view of the models that `only` names, if it is given, and that meet `where`."""
    meta = store.models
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
