"""Which models are one family."""

from collections.abc import Sequence

import numpy as np

from ensemble_diag._messages import checked_names
from ensemble_diag.store.logit_store import LogitStore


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
