"""How a store prints, in a terminal and in a notebook. Neither reads any logits."""

from html import escape

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted, listing
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.records import GROUPS, OWN_FOLDS, Columns
from ensemble_diag.store.validation.positive_class import positive_name

MOST_ROWS = 12


def as_text(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    if not splits:
        return _headline(backend, models, splits)
    tables = [
        table.reset_index().to_string(index=False, max_rows=MOST_ROWS)
        for table in (_split_table(backend, models, splits), models)
    ]
    return "\n\n".join([f"{_headline(backend, models, splits)}\n{_classes(backend)}", *tables])


def as_html(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    parts = [f"<p><strong>{escape(_headline(backend, models, splits))}</strong></p>"]
    if splits:
        parts.append(f"<p>{escape(_classes(backend))}</p>")
        for table in (_split_table(backend, models, splits), models):
            parts.append(table.reset_index().to_html(index=False, max_rows=MOST_ROWS, border=0, escape=True))
    return f"<div>{''.join(parts)}</div>"


def _headline(backend: Backend, models: pd.DataFrame, splits: list[str]) -> str:
    place = "in memory" if backend.path is None else f"at {backend.path}"
    if not splits:
        return f"LogitStore {place}: empty"
    counts = [counted(len(models), "model"), counted(len(splits), "split")]
    return f"LogitStore {place}: {', '.join(counts)}, {backend.axes(None).n_classes:,} classes"


def _classes(backend: Backend) -> str:
    axes, counts = backend.axes(None), backend.train_counts
    names = listing(axes.class_names) if axes.class_names else "unnamed"
    text = f"Classes: {names}{positive_clause(positive_name(axes))}"
    return text if counts is None else f"{text}; {counts.min():,} to {counts.max():,} training examples each"


def positive_clause(name: str | None) -> str:
    """Return the words that follow a list of classes to name the positive one."""
    return "" if name is None else f"; the positive class is {name!r}"


def _split_table(backend: Backend, models: pd.DataFrame, splits: list[str]) -> pd.DataFrame:
    rows = []
    for split in splits:
        axes = backend.axes(split)
        rows.append(
            {
                "examples": f"{axes.n_examples:,}",
                "models": len(backend.splits[split].intersection(models.index)),
                "labels": "no" if axes.labels is None else "yes",
                "ids": "no" if axes.example_ids is None else "yes",
                "columns": column_list(backend.columns(split)),
            }
        )
    table = pd.DataFrame(rows, index=pd.Index(splits, name="split"))
    return table if (table["columns"] != "").any() else table.drop(columns="columns")


def column_list(columns: Columns) -> str:
    """With the number of groups and of folds."""
    return ", ".join(
        f"{name} ({len(np.unique(values)):,})" if name in (GROUPS, OWN_FOLDS) else name
        for name, values in columns.items()
    )
