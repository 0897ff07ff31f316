"""What the layers above ask of a store."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import checked_names
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.records import SplitData

StoreLike: TypeAlias = LogitStore | str | os.PathLike[str] | xr.Dataset


def as_store(given: StoreLike) -> LogitStore:
    """A store, from itself, its path or an xarray Dataset."""
    if isinstance(given, LogitStore):
        return given
    if isinstance(given, str | os.PathLike):
        return open_store(given)
    if isinstance(given, xr.Dataset | xr.DataArray):
        return LogitStore.from_xarray(given)
    raise ValueError(
        f"Expected a LogitStore, the path of one, or an xarray Dataset, but got {type(given).__name__}. "
        "Make a store with LogitStore.from_arrays or LogitStore.from_files."
    )


def split_data(store: LogitStore, split: str) -> SplitData:
    """One split's labels and sizes, and the means to read its logits in blocks."""
    return store._split_data(split)


def family_ids(store: LogitStore, family: str | Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """Each model's family number, in order of first appearance, and the meta columns that define a family.

    None stands for every column but `seed`, and an empty list makes one family of all the models.
    """
    rows = [store._backend.models[name] for name in store._names]
    known = list(dict.fromkeys(column for row in rows for column in row))
    if family is None:
        columns = [column for column in known if column != "seed"]
    elif isinstance(family, list | tuple) and not family:
        columns = []
    else:
        columns = checked_names("meta column", family, known)
    numbers: dict[tuple[object, ...], int] = {}
    ids = [numbers.setdefault(tuple(map(row.get, columns)), len(numbers)) for row in rows]
    return np.array(ids, dtype=np.intp), columns
