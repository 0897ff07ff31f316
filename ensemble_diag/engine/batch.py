"""A batch of predictors, the examples that it is scored on, and how it iterates over their logits.

`Batch` is the base class of the engine's two paths: `numpy_path.GeneralBatch` and `kernels.batch.TunedBatch`.
It cuts the examples into spans, which are the threads' tasks, and each span into blocks that fit in cache.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import Tallies

_MOST_REPEATS = 2**24  # Weights are ranked in float32, which holds whole numbers exactly up to this.


class LogitSource(Protocol):
    """The logits of one split, in memory or on disk."""

    @property
    def n_examples(self) -> int: ...
    @property
    def n_classes(self) -> int: ...
    @property
    def on_disk(self) -> bool: ...
    def resident(self, models: np.ndarray) -> list[np.ndarray] | None:
        """Return each model's (example, class) array if all are in memory, or else None."""

    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
        """Copy a range of examples into `out`, which has shape (model, example, class)."""


class LogitBlock(NamedTuple):
    """A range of consecutive examples. It refers to their logits without copying them."""

    arrays: list[np.ndarray] | np.ndarray  # Each model's (example, class) float32 array.
    addresses: np.ndarray  # The memory addresses of those arrays.
    first: int  # The block's first row in those arrays.
    start: int  # The block's first row in the split.
    size: int

    @property
    def examples(self) -> slice:
        return slice(self.start, self.start + self.size)

    def parts(self, rows: int) -> Iterator["LogitBlock"]:
        """Split the block into blocks of at most `rows` examples."""
        for done in range(0, self.size, rows):
            yield LogitBlock(
                self.arrays, self.addresses, self.first + done, self.start + done, min(rows, self.size - done)
            )


class BlockShape(NamedTuple):
    """The size of a path's blocks. It depends only on the shape of the sweep, never on its resources."""

    models: int  # The number of distinct models in the whole sweep.
    rows: int  # The number of examples in a block.
    scratch_bytes: int  # The working memory that a thread needs for one block.
    class_type: np.dtype


class Walk(NamedTuple):
    """How a batch divides the examples of a split into tasks, reads and blocks."""

    source: LogitSource
    block: BlockShape
    span: int  # The number of examples in one thread's task.
    chunk: int  # The number of examples in one read from disk.
    passes: int  # The number of passes over each pooled block.


class Scans(Protocol):
    """Reductions over all of a predictor's examples, which each path implements.

    `keys` holds a row of sort keys for each predictor (see `tallies`). Each row is sorted within each cell,
    and the cells lie between consecutive `bounds`.
    """

    def count_mistakes(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, out: np.ndarray
    ) -> None:
        """Add sums over the mistakes to `out` (predictor, sum, class). `weights` may be empty."""

    def scan_ranks(self, keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
        """Fill `out` (predictor, cell, sum) with the sums that the ranking metrics are computed from."""

    def fill_bins(self, keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
        """Fill the confidence bins `out` (predictor, cell, bin, content), which end at `last_keys`."""

    def errors_among_most_confident(
        self, keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray
    ) -> None:
        """Count the mistakes among the k most confident examples, for each k in the increasing `counts`.

        Examples that tie in confidence share their mistakes equally.
        """


class Batch(ABC):
    """As many predictors of a sweep as fit in memory. Each path's subclass implements the work on a block."""

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        self.rows = rows  # The predictors' indices in the whole sweep.
        self.source, self.block, self.predictors, self.workers = walk.source, walk.block, predictors, workers
        self.models = predictors.distinct_models
        self._reader = _BlockReader(walk.source, self.models, walk.chunk, workers)
        self._spans = range(0, walk.source.n_examples, walk.span)

    def __len__(self) -> int:
        return len(self.predictors)

    @cached_property
    def pairs(self) -> np.ndarray:
        """The (predictor, 2) indices into `models`, for a batch whose predictors all have two members."""
        return np.searchsorted(self.models, self.predictors.models).reshape(-1, 2)

    @property
    @abstractmethod
    def scans(self) -> Scans:
        """The path's implementation of the reductions over examples."""

    @staticmethod
    @abstractmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape:
        """Choose the size of the blocks for a sweep of this shape."""

    @staticmethod
    def choose_routes(predictors: Predictors) -> np.ndarray:
        """Choose each predictor's arithmetic. This is done once per sweep, so batching changes no result."""
        return predictors.codes

    @abstractmethod
    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        """Write the block's sort keys and predictions to `tallies`, and add its losses to `sums`."""

    @abstractmethod
    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        """Add the block's `MOMENTS` to `sums` (predictor, fit, moment).

        `masks` has shape (fit, example). Both it and `labels` are padded by `pad_examples`.
        """

    @abstractmethod
    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        """Add how each pair of models agrees and errs on the block to `counts` (pair, count, cell)."""

    @abstractmethod
    def set_counter(
        self, tallies: Tallies, thresholds: np.ndarray
    ) -> Callable[[LogitBlock, np.ndarray], None]:
        """Return a function that adds a block's `COVERED` and `SET_SIZE` to an array of sums.

        `thresholds` has shape (predictor, class).
        """

    @abstractmethod
    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        """Write the block's unadjusted log-probabilities to `out` (predictor, example, class)."""

    def visit(self, work: Callable[[LogitBlock, np.ndarray], None], out: np.ndarray) -> None:
        """Call `work(block, out)` for every block, in parallel. Each must write its own part of `out`."""
        self.workers.run(partial(self._run, work, lambda: out), self._spans)

    def add_up(self, work: Callable[[LogitBlock, np.ndarray], None], sums: np.ndarray) -> None:
        """Call `work` for every block with one accumulator per span, and add these to `sums` in order."""
        for some in self.workers.map(partial(self._run, work, partial(np.zeros_like, sums)), self._spans):
            sums += some

    def advance(self, predictors: int, block: LogitBlock) -> None:
        """Report that some predictors are done with a block. This raises if the sweep has been cancelled."""
        self.workers.advance(predictors * block.size / self.source.n_examples)

    def _run(
        self, work: Callable[[LogitBlock, np.ndarray], None], output: Callable[[], np.ndarray], start: int
    ) -> np.ndarray:
        out = output()
        for block in self._blocks(start):
            work(block, out)
        return out

    def _blocks(self, start: int) -> Iterator[LogitBlock]:
        for chunk in self._reader.chunks(start, min(start + self._spans.step, self._spans.stop)):
            yield from chunk.parts(self.block.rows)


class _BlockReader:
    """Supplies logits in place if they are in memory, and otherwise in chunks that are read ahead."""

    def __init__(self, source: LogitSource, models: np.ndarray, rows: int, workers: Workers) -> None:
        self._source, self._models, self._rows, self._workers = source, models, rows, workers
        self._resident = source.resident(models)
        self._addresses = np.array([array.ctypes.data for array in self._resident or ()], np.int64)
        self._local = threading.local()

    def chunks(self, start: int, stop: int) -> Iterator[LogitBlock]:
        """Yield chunks that cover a range of examples. Each is valid until the next is requested."""
        if self._resident is not None:
            yield LogitBlock(self._resident, self._addresses, start, start, stop - start)
            return
        if not hasattr(self._local, "buffers"):
            self._local.buffers = np.empty(
                (2, len(self._models), self._rows, self._source.n_classes), np.float32
            )
        buffers = self._local.buffers
        chunk = self._read(start, stop, buffers[0])
        for number, following in enumerate(range(start + self._rows, stop, self._rows), 1):
            ahead = self._workers.read_ahead(self._read, following, stop, buffers[number % 2])
            yield chunk
            chunk = ahead.result()
        yield chunk

    def _read(self, start: int, limit: int, buffer: np.ndarray) -> LogitBlock:
        stop = min(start + self._rows, limit)
        self._source.read(self._models, start, stop, buffer)
        return LogitBlock(
            buffer, buffer.ctypes.data + buffer.strides[0] * np.arange(len(buffer)), 0, start, stop - start
        )


@dataclass(frozen=True, eq=False)
class Examples:
    """The labels, weights and breakdown of a split's examples.

    A breakdown assigns each example to a *cell*, within which metrics are computed: the cell of its class, of
    its value in a column, or one of its own. Without a breakdown there is one cell.
    """

    labels: np.ndarray
    n_classes: int
    weights: np.ndarray | None = None
    per: str | None = None  # The breakdown: "class", "column" or "example".
    column: np.ndarray | None = None  # Each example's value in the column, coded from 0.
    n_values: int = 0  # The number of distinct values in the column.

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray | slice) -> "Examples":
        """Select some examples, and drop the breakdown."""
        return Examples(
            self.labels[rows], self.n_classes, None if self.weights is None else self.weights[rows]
        )

    def each_alone(self) -> "Examples":
        """Give every example a cell of its own."""
        return replace(self, per="example")

    @property
    def n_cells(self) -> int:
        return {None: 1, "class": self.n_classes, "column": self.n_values, "example": len(self)}[self.per]

    @property
    def cell_of(self) -> np.ndarray:
        """The cell of each example, or an empty array if there is no breakdown."""
        if self.per == "example":
            return np.arange(len(self), dtype=np.int32)
        cells = self.labels if self.per == "class" else self.column if self.per == "column" else None
        return np.empty(0, np.int32) if cells is None else cells.astype(np.int32)

    @property
    def weights_in_cells(self) -> np.ndarray | None:
        """The weights to apply within cells. A per-example result is not weighted."""
        return None if self.per == "example" else self.weights

    @cached_property
    def mass(self) -> np.ndarray:
        """The total weight of each cell."""
        return self.sums(np.ones(len(self)))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum a value for each example within each cell, with the examples' weights."""
        cells, weights = self.cell_of if self.per else np.zeros(len(self), np.int32), self.weights_in_cells
        return np.bincount(cells, values if weights is None else values * weights, self.n_cells)

    @cached_property
    def support(self) -> np.ndarray:
        """The total weight of each class."""
        return np.bincount(self.labels, self.weights, self.n_classes)

    @cached_property
    def unit(self) -> float:
        """The weight that occupies one rank: 1 if the weights are repeat counts, or else their mean."""
        if self.weights is None or (not (self.weights % 1).any() and self.weights.max() <= _MOST_REPEATS):
            return 1.0
        return float(self.weights.mean())

    @cached_property
    def places(self) -> np.ndarray | None:
        """The weights divided by `unit`, so that their products cannot overflow."""
        return None if self.weights is None else self.weights / self.unit

    @property
    def n_places(self) -> float:
        """The total number of ranks that the examples occupy."""
        return float(self.support.sum()) / self.unit
