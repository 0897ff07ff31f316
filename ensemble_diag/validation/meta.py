"""Check model names, meta columns and training counts, and enforce the limits on the size of an input."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._machine import usable_memory
from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.records import Meta
from ensemble_diag.scores.arrays import as_array, frozen, is_whole

RESERVED = (  # Results use these names for their dimensions and coordinates.
    *("split", "ensemble", "pooling", "size", "members", "model", "other_model"),
    *("example", "class", "frequency", "group", "metric", "bin", "fraction"),
)


def checked_name(what: str, name: Any) -> str:
    """Return the name of a model, split or meta column, which must be text and not blank."""
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise ValueError(f"A {what} needs a name that is text and not blank, but got {name!r}.")
    return str(name)


def model_names(given: Any, n_models: int) -> list[str]:
    """Convert the option `models=` to a list with one name for each model."""
    names = [checked_name("model", name) for name in (given if pd.api.types.is_list_like(given) else [given])]
    if len(names) != n_models:
        raise ValueError(
            f"There are {len(names):,} model names for {n_models:,} models. Give one name to each."
        )
    return names


def checked_meta(given: Any, model: str) -> Meta:
    """Convert one model's meta to plain Python values, and drop the missing ones."""
    if not isinstance(given, Mapping | pd.Series):
        raise ValueError(f"The meta of {model!r} must be a dict such as {{'seed': 0}}, not {given!r}.")
    meta: Meta = {}
    for column, value in given.items():
        if checked_name("meta column", column) in RESERVED:
            raise ValueError(
                f"The meta column {column!r} of {model!r} has a name that results use. "
                f"Choose a name other than {listing(RESERVED, most=len(RESERVED))}."
            )
        if pd.isna(value) is True or pd.isna(value) is np.True_:
            continue
        plain = value.item() if isinstance(value, np.generic) else value
        if not isinstance(plain, str | int | float):
            raise ValueError(
                f"The meta column {column!r} of {model!r} holds {value!r}. Give text, a number or a boolean."
            )
        meta[str(column)] = plain
    return meta


def meta_rows(table: Any, models: Sequence[str]) -> list[dict[str, Any] | None]:
    """Return each model's row of a DataFrame or dict of columns. Rows indexed by text are matched by name."""
    if table is None:
        return [None] * len(models)
    if not isinstance(table, Mapping | pd.DataFrame):
        raise ValueError("meta must be a DataFrame or a dict of columns, such as {'seed': [0, 1, 2]}.")
    columns = {name: _column(name, values, models) for name, values in table.items()}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(models))]


def _column(name: str, values: Any, models: Sequence[str]) -> list[Any]:
    if not pd.api.types.is_list_like(values):
        return [values] * len(models)
    if isinstance(values, Mapping) or (isinstance(values, pd.Series) and is_named(values)):
        by_model = dict(values.items())
        if missing := [model for model in models if model not in by_model]:
            raise ValueError(
                f"meta is indexed by name, but its column {name!r} has no row for {listing(missing)}."
            )
        return [by_model[model] for model in models]
    values = list(values)
    if len(values) != len(models):
        raise ValueError(
            f"The meta column {name!r} has {len(values):,} values, but there are {len(models):,} models. "
            "Give one value for each model."
        )
    return values


def is_named(table: pd.DataFrame | pd.Series) -> bool:
    """Return whether the rows are indexed by text."""
    return table.index.inferred_type == "string"


def model_table(models: Mapping[str, Meta]) -> pd.DataFrame:
    """Build a table with a row for each model and a column for each meta name."""
    index = pd.Index(list(models), name="model")
    names = dict.fromkeys(name for meta in models.values() for name in meta)
    columns = {}
    for name in names:
        values = [meta.get(name, np.nan) for meta in models.values()]
        has_gaps = any(name not in meta for meta in models.values())
        has_integers = any(isinstance(value, int) for value in values)
        # Left to itself, pandas would turn seed 3 into 3.0 beside a missing value.
        columns[name] = pd.Series(values, index=index, dtype=object if has_gaps and has_integers else None)
    return pd.DataFrame(columns, index=index)


def checked_train_counts(given: Any, classes: list[str]) -> np.ndarray:
    """Return the training examples of each class, from a list in class order or a dict by class name."""
    if isinstance(given, Mapping | pd.Series):
        given = in_class_order("train_counts", given, classes)
    counts = as_array(given, "train_counts")
    if counts.ndim != 1 or len(counts) < 2 or (classes and len(counts) != len(classes)):
        expected = f"each of the {len(classes):,} classes" if classes else "each class"
        raise ValueError(f"train_counts has shape {counts.shape}. Give one count for {expected}.")
    if counts.dtype.kind not in "fiu" or not is_whole(counts).all() or counts.min() < 0 or not counts.any():
        raise ValueError("train_counts must be whole numbers of examples, none negative and not all zero.")
    return frozen(counts.astype(np.int64))


def counts_by_name(counts: Any, classes: Any) -> Any:
    """Key a list of counts by the class names given with it, whose order need not be the store's."""
    if counts is None or classes is None or isinstance(counts, Mapping | pd.Series):
        return counts
    names = as_array(classes, "The class names").astype(str).ravel().tolist()
    return dict(zip(names, checked_train_counts(counts, names), strict=True))


def in_class_order(what: str, given: Mapping[Any, Any] | pd.Series, classes: Sequence[str]) -> list[Any]:
    """List the values of a dict by class name in the order of `classes`."""
    by_name, known = {str(name): value for name, value in given.items()}, dict.fromkeys(classes)
    for name in by_name:
        check_name("class", name, known)
    if missing := [name for name in classes if name not in by_name]:
        raise ValueError(f"{option(what)} has nothing for {listing(missing)}. Give a number for each class.")
    return [by_name[name] for name in classes]


# The largest input that a store accepts. A file that exceeds these limits is probably damaged.

MOST_MODELS = 100_000
MOST_EXAMPLES = 100_000_000
MOST_CLASSES = 1_000_000

_LIMITS = {"models": MOST_MODELS, "examples": MOST_EXAMPLES, "classes": MOST_CLASSES}
_WORKING_COPIES = 3  # The scores are copied as float32 to be checked, reordered and encoded.


def check_limits(where: str, **counts: int) -> None:
    """Refuse too many `models=`, `examples=` or `classes=`. `where` is the subject of the message."""
    for what, count in counts.items():
        if count > _LIMITS[what]:
            raise ValueError(
                f"{where} has {count:,} {what}, past the limit of {_LIMITS[what]:,}. "
                "Check that it is intact and that its axes are in the right order, or split it up."
            )


def check_fits(where: str, shape: Sequence[int], itemsize: int = 0) -> None:
    """Refuse an array that would not fit in memory. `itemsize` is 0 for one that is memory-mapped."""
    needed, memory = math.prod(shape) * (itemsize + 4 * _WORKING_COPIES), usable_memory()
    if needed > memory:
        raise ValueError(
            f"{where} has shape {tuple(shape)}, which takes {needed / 1e9:,.1f} GB to read, and this process "
            f"may use {memory / 1e9:,.1f} GB of memory. Check that it is intact, or make it several splits."
        )
