"""What a summary's columns and rows mean, and so which of its cells are marked."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

UNMARKED, TIED, BEST = range(3)
SCORE = "score"


@dataclass(frozen=True)
class Meaning:
    """Columns and row labels go by the names that `summary` gave them, which `origins` traces back."""

    higher_is_better: Mapping[Hashable, bool] = field(default_factory=dict)  # for each metric
    rivals: tuple[Hashable, ...] = ()  # the row labels along which the best is sought
    labels: tuple[Hashable, ...] = ()  # all the row labels
    board: pd.DataFrame | None = None  # of a leaderboard: each row's `score` and `mark`
    has_interval: bool = False  # `ci_low` and `ci_high` are written as one cell
    origins: Mapping[Hashable, Hashable] = field(default_factory=dict)
    decimals: Mapping[Hashable, int] = field(default_factory=dict)  # of the columns that were rounded
    is_derived: bool = False

    def origin(self, name: Hashable) -> Hashable:
        return self.origins.get(name, name)

    def columns(self, table: pd.DataFrame) -> dict[Hashable, Hashable]:
        """Today's name of each column, by its first."""
        return {self.origin(name): name for name in table.columns}

    def renamed(self, before: list[Hashable], after: list[Hashable]) -> "Meaning":
        return replace(self, origins={new: self.origin(old) for old, new in zip(before, after, strict=True)})

    def rounded(self, table: pd.DataFrame, decimals: Any = 0) -> "Meaning":
        each = dict(decimals) if hasattr(decimals, "keys") else dict.fromkeys(table.columns, decimals)
        now = {self.origin(name): max(int(count), 0) for name, count in each.items()}
        return replace(self, decimals={**self.decimals, **now})

    def digits(self, name: Hashable, asked: int) -> int:
        """Zeros after a rounded number would claim a precision that it has lost."""
        return min(asked, self.decimals.get(self.origin(name), asked))

    def blocks(self, table: pd.DataFrame) -> pd.DataFrame:
        """The row labels, such as the split, across which no rows are compared."""
        labels = self._row_labels(table)
        return labels[[name for name in labels if name not in self.rivals]]

    def marks(self, table: pd.DataFrame, name: Hashable, digits: int) -> np.ndarray:
        origin = self.origin(name)
        if origin not in self.higher_is_better or table[name].dtype.kind != "f":
            return np.full(len(table), UNMARKED)
        if self.board is not None:
            return self._standings(table, table[name].to_numpy(), self.board)
        printed = pd.Series([float(f"{value:.{digits}f}") for value in table[name]], dtype=float)
        keys = [pd.factorize(values.to_numpy())[0] for _, values in self.blocks(table).items()]
        rivals = printed.groupby(keys or np.zeros(len(table)))
        best = rivals.transform("max" if self.higher_is_better[origin] else "min")
        return np.where((printed == best) & (rivals.transform("count") > 1), BEST, UNMARKED)

    def _row_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        """From the index, or from the columns that `reset_index` made of it."""
        labels = {self.origin(name): table[name].array for name in table if self.origin(name) in self.labels}
        for level, name in enumerate(table.index.names):
            if name is not None:
                labels[self.origin(name)] = table.index.get_level_values(level).array
        return pd.DataFrame(labels, index=range(len(table)))

    def _standings(self, table: pd.DataFrame, scores: np.ndarray, board: pd.DataFrame) -> np.ndarray:
        """A leaderboard's marks come from its tests, so a row keeps its own whatever others are shown."""
        columns = self.columns(table)
        if "rank" in columns and "tied" in columns:
            return standings(table[columns["rank"]], table[columns["tied"]])
        labels, found = self._row_labels(table), np.full(len(table), UNMARKED)
        known: dict[Any, Any] = {name: board.index.get_level_values(name) for name in board.index.names}
        for row, score in enumerate(scores):
            fits = [known[name] == labels[name].iloc[row] for name in labels if name in known]
            same = board[np.all([np.ones(len(board), bool), *(fit for fit in fits if fit.any())], axis=0)]
            # Where labels were dropped or renamed, the score tells the rest apart, unless it is rounded.
            if same["mark"].nunique() > 1:
                same = same[same[SCORE] == score]
            if same["mark"].nunique() == 1:
                found[row] = same["mark"].iloc[0]
        return found


def standings(rank: pd.Series, tied: pd.Series) -> np.ndarray:
    return np.select([(rank == 1).to_numpy(), (tied == 1).to_numpy()], [BEST, TIED], UNMARKED)
