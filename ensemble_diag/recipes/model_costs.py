"""Checking the option `cost`, which gives the cost of running each model."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.store import LogitStore

Cost: TypeAlias = str | Mapping[str, float] | pd.Series | None


def checked_costs(store: LogitStore, cost: Cost, models: np.ndarray) -> np.ndarray:
    """Return the cost of each of `models`, given as a mask or positions. Other models need no cost."""
    names = store.models.index[models]
    if cost is None:
        return np.ones(len(names))
    if isinstance(cost, str):
        check_name(f"meta column for {option('cost')}", cost, list(store.models.columns))
        cost = store.models[cost]
    if not isinstance(cost, Mapping | pd.Series):
        raise ValueError(
            f"{option('cost')} must name a meta column, or give a number for each model by its name."
        )
    given = {str(name): value for name, value in cost.items()}
    if len(given) < len(cost):
        raise ValueError(f"{option('cost')} names some model twice. Give one number for each.")
    if lacking := [name for name in names if not _is_cost(given.get(name))]:
        found = repr(given[lacking[0]]) if lacking[0] in given else "no entry"
        raise ValueError(
            f"{option('cost')} must give each model a number of 0 or more, but does not for "
            f"{listing(lacking, most=4)}: the first has {found}."
        )
    return np.array([given[name] for name in names], float)


def _is_cost(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < np.inf
