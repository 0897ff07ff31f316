"""What a blend may cost, and how many models it may have."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, listing, option
from ensemble_diag.store import LogitStore

Cost: TypeAlias = str | Mapping[str, float] | pd.Series | None

_ROUNDING = 1 + 1e-9  # costs of 0.1 and 0.2 fit a budget of 0.3


@dataclass(frozen=True, eq=False)
class Limit:
    """Models are given by their position in `costs`."""

    costs: np.ndarray
    budget: float = np.inf
    most: float = np.inf  # The largest number of different models.

    def allows(self, members: np.ndarray) -> bool:
        return len(members) <= self.most and self.costs[members].sum() <= self.budget * _ROUNDING

    def can_add(self, picks: np.ndarray) -> np.ndarray:
        """Say for each model whether it can join `picks`, either again or for the first time."""
        is_member = np.bincount(picks, minlength=len(self.costs)) > 0
        fits = self.costs[is_member].sum() + self.costs <= self.budget * _ROUNDING
        return is_member | (fits & (is_member.sum() < self.most))

    def affordable(self, cap: float) -> np.ndarray:
        return self.costs <= cap * _ROUNDING

    def filled(self, members: np.ndarray, ranked: np.ndarray) -> np.ndarray:
        """Add to `members` each of `ranked` in turn for which there is still room."""
        if self.allows(everyone := np.union1d(members, ranked)):
            return everyone
        for model in ranked:
            if self.allows(more := np.union1d(members, model)):
                members = more
        return members


def checked_costs(store: LogitStore, cost: Cost, present: np.ndarray) -> np.ndarray:
    """Return the cost of each model that is `present`. The others need none."""
    names = store.models.index[present]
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
            f"{listing(lacking, most=4)}: "
            f"the first has {found}."
        )
    return np.array([given[name] for name in names], float)


def checked_budget(budget: Any, costs: np.ndarray) -> float:
    if budget is None:
        return np.inf
    if (
        not isinstance(budget, Real)
        or isinstance(budget, bool)
        or not costs.min() <= float(budget) * _ROUNDING
    ):
        raise ValueError(
            f"{option('budget')} must be a number that pays for some model, not {budget!r}. The "
            f"cheapest costs "
            f"{costs.min():g}."
        )
    return float(budget)


def _is_cost(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < np.inf
