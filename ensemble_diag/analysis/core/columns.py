"""A breakdown by the values of an annotated column."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.store import SplitData

BREAKDOWNS = ("class", "example", "frequency")  # that every split has
_MISSING = "(missing)"


@dataclass(frozen=True)
class Column:
    name: str
    values: np.ndarray  # those of all the splits, in order
    cells: dict[str, np.ndarray]  # for each split that has the column, each example's place among them

    @classmethod
    def of(cls, splits: Sequence[SplitData], name: str) -> "Column":
        known = dict.fromkeys(column for split in splits for column in split.columns)
        check_name(f"breakdown {option('per')}", name, [*BREAKDOWNS, *known])
        own = {split.name: split.columns[name] for split in splits if name in split.columns}
        if lacking := [split.name for split in splits if split.name not in own]:
            warn(f"The column {name!r} is not on {listing(lacking)}, so the results there are NaN.")
        joined = pd.concat(map(pd.Series, own.values()), ignore_index=True)
        if joined.dtype.kind not in "biuf":  # text, or numbers on one split and text on another
            joined = joined.astype(object).where(joined.isna(), joined.astype(str)).replace("", None)
        cells, found = pd.factorize(joined, sort=True)
        values = found.to_numpy()
        if (cells < 0).any():
            texts = [
                str(value).removesuffix(".0") if joined.dtype.kind == "f" else str(value) for value in values
            ]
            cells, values = np.where(cells < 0, len(values), cells), np.array([*texts, _MISSING], object)
        ends = np.cumsum([len(each) for each in own.values()])[:-1]
        return cls(name, values, dict(zip(own, np.split(cells, ends), strict=True)))
