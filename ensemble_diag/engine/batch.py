"""A batch of predictors, its walk through the examples, and the interface of the two paths that score it."""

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

# Getting logits to a batch: in place if they are in memory, else a chunk at a time, read ahead.


class LogitSource(Protocol):
    """One split's logits."""

    @property
    def n_examples(self) -> int: ...
    @property
    def n_classes(self) -> int: ...
    @property
    def on_disk(self) -> bool: ...
    def resident(self, models: np.ndarray) -> list[np.ndarray] | None: ...
    def read(self, models: np.ndarray, start: int, stop: int, out: np.ndarray) -> None: ...


class LogitBlock(NamedTuple):
    """Some neighbouring examples. Their logits stay where they are, in the store or in a buffer."""

    arrays: list[np.ndarray] | np.ndarray  # each model's (example, class) float32 array
    addresses: np.ndarray  # of those arrays
    first: int  # the block's first row in them
    start: int  # and in the split
    size: int

    @property
    def examples(self) -> slice:
        return slice(self.start, self.start + self.size)

    def parts(self, rows: int) -> Iterator["LogitBlock"]:
        for done in range(0, self.size, rows):
            yield LogitBlock(
                self.arrays, self.addresses, self.first + done, self.start + done, min(rows, self.size - done)
            )


class ReadAhead:
    def __init__(self, source: LogitSource, models: np.ndarray, rows: int, workers: Workers) -> None:
        self._source, self._models, self._rows, self._workers = source, models, rows, workers
        self._resident = source.resident(models)
        self._addresses = np.array([array.ctypes.data for array in self._resident or ()], np.int64)
        self._local = threading.local()

    def over(self, start: int, stop: int) -> Iterator[LogitBlock]:
        """Each chunk is good until the next is asked for, which is being read meanwhile."""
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


# A batch of predictors, its walk through the examples, and the interface of the two paths that score it.


class BlockShape(NamedTuple):
    """How a path takes the examples. It follows from the shape of the sweep alone."""

    models: int  # of the whole sweep
    rows: int  # examples in a block
    scratch_bytes: int  # that a thread needs for one
    class_type: np.dtype


class Walk(NamedTuple):
    source: LogitSource
    block: BlockShape
    span: int  # examples in a task
    chunk: int  # and in a read
    passes: int  # over each pooled block


class Scans(Protocol):
    """Counts over all of a predictor's examples. `keys` are sorted between neighbouring `bounds`."""

    def count_mistakes(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, out: np.ndarray
    ) -> None:
        """Add to `out` (predictor, sum, class). `weights` is empty if there are none."""

    def scan_ranks(self, keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
        """Fill `out` (predictor, cell, sum)."""

    def fill_bins(self, keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (predictor, cell, bin, content). `last_keys` ends the bins, in turn."""

    def errors_among_surest(self, keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
        """For rising `counts`, the mistakes among that many surest examples. Tied examples share theirs."""


class Batch(ABC):
    """Some predictors of a sweep. A path is a subclass, which says what is done with one block."""

    scans: Scans

    def __init__(
        self, walk: Walk, rows: np.ndarray, predictors: Predictors, routes: np.ndarray, workers: Workers
    ) -> None:
        self.rows = rows  # the predictors' places in the whole sweep
        self.source, self.block, self.predictors, self.workers = walk.source, walk.block, predictors, workers
        self.models = predictors.distinct_models
        self._reader = ReadAhead(walk.source, self.models, walk.chunk, workers)
        self._spans = range(0, walk.source.n_examples, walk.span)

    def __len__(self) -> int:
        return len(self.predictors)

    @cached_property
    def pairs(self) -> np.ndarray:
        """For predictors of two members each: their places in `models`."""
        return np.searchsorted(self.models, self.predictors.models).reshape(-1, 2)

    @staticmethod
    @abstractmethod
    def block_shape(models: int, examples: int, classes: int) -> BlockShape: ...

    @staticmethod
    def choose_routes(predictors: Predictors) -> np.ndarray:
        """What a path settles for each predictor once for a whole sweep, so that batches change no result."""
        return predictors.codes

    @abstractmethod
    def score(self, tallies: Tallies, block: LogitBlock, sums: np.ndarray) -> None:
        """Write the block's part of the tallies, and add its losses to `sums` in place of theirs."""

    @abstractmethod
    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: LogitBlock, sums: np.ndarray) -> None:
        """Add to `sums` (predictor, fit, moment). `masks` is (fit, example), and both inputs are padded."""

    @abstractmethod
    def count_pairs(self, tallies: Tallies, block: LogitBlock, counts: np.ndarray) -> None:
        """Each predictor is a pair of models. Add to `counts` (pair, count, cell), by the tallies' cells."""

    @abstractmethod
    def set_counter(
        self, tallies: Tallies, thresholds: np.ndarray
    ) -> Callable[[LogitBlock, np.ndarray], None]:
        """What adds a block's `COVERED` and `SET_SIZE` to sums. `thresholds` is (predictor, class)."""

    @abstractmethod
    def write_log_probs(self, block: LogitBlock, out: np.ndarray) -> None:
        """Fill the block's part of `out` (predictor, example, class), with no adjustment."""

    def visit(self, work: Callable[[LogitBlock, np.ndarray], None], out: np.ndarray) -> None:
        """Give `work` every block, on some thread. Each block has a part of `out` to itself."""
        self.workers.run(partial(self._span, work, lambda: out), self._spans)

    def add_up(self, work: Callable[[LogitBlock, np.ndarray], None], sums: np.ndarray) -> None:
        """Like `visit`, but each span fills an array of zeros, and these are added to `sums` in order."""
        for some in self.workers.map(partial(self._span, work, partial(np.zeros_like, sums)), self._spans):
            sums += some

    def advance(self, predictors: int, block: LogitBlock) -> None:
        """Report progress. This is also where a sweep is stopped."""
        self.workers.advance(predictors * block.size / self.source.n_examples)

    def _span(
        self, work: Callable[[LogitBlock, np.ndarray], None], output: Callable[[], np.ndarray], start: int
    ) -> np.ndarray:
        out = output()
        for block in self._blocks(start):
            work(block, out)
        return out

    def _blocks(self, start: int) -> Iterator[LogitBlock]:
        for chunk in self._reader.over(start, min(start + self._spans.step, self._spans.stop)):
            yield from chunk.parts(self.block.rows)


# What a job is told of the examples, besides the models' logits.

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
