"""What a job is told of the examples, besides the models' logits."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

_MOST_REPEATS = 2**24  # float32 holds whole numbers up to this


@dataclass(frozen=True, eq=False)
class Examples:
    """A breakdown puts each example in a *cell*: that of its class, its value in a column, or its own."""

    labels: np.ndarray
    n_classes: int
    weights: np.ndarray | None = None
    per: str | None = None  # "class", "column" or "example"
    column: np.ndarray | None = None  # by example, counting from 0
    n_values: int = 0  # of the column

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """Some of them, with no breakdown."""
        return Examples(
            self.labels[rows], self.n_classes, None if self.weights is None else self.weights[rows]
        )

    def each_alone(self) -> "Examples":
        return replace(self, per="example")

    @property
    def n_cells(self) -> int:
        return {None: 1, "class": self.n_classes, "column": self.n_values, "example": len(self)}[self.per]

    @property
    def cell_of(self) -> np.ndarray:
        """By example. It is empty where there is one cell."""
        if self.per == "example":
            return np.arange(len(self), dtype=np.int32)
        cells = self.labels if self.per == "class" else self.column if self.per == "column" else None
        return np.empty(0, np.int32) if cells is None else cells.astype(np.int32)

    @property
    def weights_in_cells(self) -> np.ndarray | None:
        """An example that has a cell to itself keeps its own value, whatever its weight."""
        return None if self.per == "example" else self.weights

    @cached_property
    def mass(self) -> np.ndarray:
        """The weight in each cell."""
        return self.sums(np.ones(len(self)))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Of a value for each example, weighted, in each cell."""
        cells, weights = self.cell_of if self.per else np.zeros(len(self), np.int32), self.weights_in_cells
        return np.bincount(cells, values if weights is None else values * weights, self.n_cells)

    @cached_property
    def support(self) -> np.ndarray:
        """The weight of each class."""
        return np.bincount(self.labels, self.weights, self.n_classes)

    @cached_property
    def unit(self) -> float:
        """The weight that takes one place in a ranking: 1 if weights count repeats, or else their mean."""
        if self.weights is None or (not (self.weights % 1).any() and self.weights.max() <= _MOST_REPEATS):
            return 1.0
        return float(self.weights.mean())

    @cached_property
    def places(self) -> np.ndarray | None:
        """The weights in those units, whose products cannot overflow."""
        return None if self.weights is None else self.weights / self.unit

    @property
    def n_places(self) -> float:
        """In a ranking of them all."""
        return float(self.support.sum()) / self.unit
