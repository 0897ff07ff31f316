"""A batch of predictors, its walk through the examples, and the interface of the two paths that score it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.read_ahead import Block, ReadAhead, Source
from ensemble_diag.engine.tallies import Tallies
from ensemble_diag.engine.workers import Workers


class BlockShape(NamedTuple):
    """How a path takes the examples. It follows from the shape of the sweep alone."""

    models: int  # of the whole sweep
    rows: int  # examples in a block
    scratch_bytes: int  # that a thread needs for one
    class_type: np.dtype


class Walk(NamedTuple):
    source: Source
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
    def score(self, tallies: Tallies, block: Block, sums: np.ndarray) -> None:
        """Write the block's part of the tallies, and add its losses to `sums` in place of theirs."""

    @abstractmethod
    def add_moments(self, labels: np.ndarray, masks: np.ndarray, block: Block, sums: np.ndarray) -> None:
        """Add to `sums` (predictor, fit, moment). `masks` is (fit, example), and both inputs are padded."""

    @abstractmethod
    def count_pairs(self, tallies: Tallies, block: Block, counts: np.ndarray) -> None:
        """Each predictor is a pair of models. Add to `counts` (pair, count, cell), by the tallies' cells."""

    @abstractmethod
    def set_counter(self, tallies: Tallies, thresholds: np.ndarray) -> Callable[[Block, np.ndarray], None]:
        """What adds a block's `COVERED` and `SET_SIZE` to sums. `thresholds` is (predictor, class)."""

    @abstractmethod
    def write_log_probs(self, block: Block, out: np.ndarray) -> None:
        """Fill the block's part of `out` (predictor, example, class), with no adjustment."""

    def visit(self, work: Callable[[Block, np.ndarray], None], out: np.ndarray) -> None:
        """Give `work` every block, on some thread. Each block has a part of `out` to itself."""
        self.workers.run(partial(self._span, work, lambda: out), self._spans)

    def add_up(self, work: Callable[[Block, np.ndarray], None], sums: np.ndarray) -> None:
        """Like `visit`, but each span fills an array of zeros, and these are added to `sums` in order."""
        for some in self.workers.map(partial(self._span, work, partial(np.zeros_like, sums)), self._spans):
            sums += some

    def advance(self, predictors: int, block: Block) -> None:
        """Report progress. This is also where a sweep is stopped."""
        self.workers.advance(predictors * block.size / self.source.n_examples)

    def _span(
        self, work: Callable[[Block, np.ndarray], None], output: Callable[[], np.ndarray], start: int
    ) -> np.ndarray:
        out = output()
        for block in self._blocks(start):
            work(block, out)
        return out

    def _blocks(self, start: int) -> Iterator[Block]:
        for chunk in self._reader.over(start, min(start + self._spans.step, self._spans.stop)):
            yield from chunk.parts(self.block.rows)
