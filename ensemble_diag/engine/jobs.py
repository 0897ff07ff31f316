"""The jobs that a sweep can run on each batch of predictors. Each works on both paths."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag.engine.batch import Batch, BlockShape, Examples, LogitBlock
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.resources import Workers
from ensemble_diag.engine.tallies import COVERED, IN_BETA, MOMENTS, SET_SIZE, Tallies, aligned, pad_examples

Arrays = dict[str, np.ndarray]

_TOUCH_BYTES = 2**24  # The bytes of a new array that one thread touches at a time.


class SweepJob(ABC):
    """The work that a sweep does on each batch, and the memory that it needs."""

    run_length = 1  # Each run of this many consecutive predictors stays in one batch.
    adds_up = False  # Whether the batches' results are summed rather than concatenated.

    @property
    def cells(self) -> int:
        """The number of sums of each kind that a task keeps for one predictor."""
        return 1

    @property
    def passes(self) -> int:
        """The number of passes over each pooled block."""
        return 1

    @property
    def kernel(self) -> str | None:
        """The name of the job's main kernel, or None if only the NumPy path can run the job."""
        return "score"

    def block_shape(self, path: type[Batch], models: int, examples: int, classes: int) -> BlockShape:
        return path.block_shape(models, examples, classes)

    @abstractmethod
    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        """Estimate the working memory for one predictor."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Arrays:
        """Return arrays with a row for each predictor of the batch, or for each run of predictors."""

    def keep(self, result: Arrays, results: list[Arrays]) -> None:
        """Append a batch's result to `results`, or add it to their running total."""
        if self.adds_up and results:
            for name, values in result.items():
                results[0][name] += values
        else:
            results.append(result)


@dataclass(frozen=True)
class Score(SweepJob):
    """Score each predictor on every example, and let `finish` reduce the outcomes to results."""

    examples: Examples
    needs: Needs
    finish: Callable[[Outcomes], Arrays]
    run_length: int = 1  # The number of predictors that `finish` reduces to one row.
    masks: np.ndarray | None = None  # (cell, example) weights that replace the examples' own.
    copies: int = 1  # The number of copies of the outcomes that `finish` holds at once.
    adds_up: bool = False

    @property
    def cells(self) -> int:
        if self.masks is not None:
            return len(self.masks)
        return 1 if self.examples.per == "example" else self.examples.n_cells

    @property
    def kernel(self) -> str | None:
        return None if Needs.PROBABILITIES in self.needs else "score"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        size = 200 + 8 * self.needs.losses * self.cells * (2 * threads + 2)
        if Needs.PREDICTIONS in self.needs:
            size += block.class_type.itemsize * n_examples + 100 * self.examples.n_classes
        if Needs.RANKS in self.needs:
            size += 4 * n_examples + 8 * 6 * BINS * self.cells
        if Needs.PROBABILITIES in self.needs:  # A metric's function is also given a copy.
            size += 2 * 8 * n_examples * self.examples.n_classes
        if self.examples.per == "example":
            size += 8 * (2 * self.needs.losses + 2) * n_examples
        return size * self.copies

    def __call__(self, batch: Batch) -> Arrays:
        tallies = _allocate(batch, self.examples, self.needs, self.masks)
        _touch_pages(batch.workers, tallies.sort_keys, tallies.predictions)
        walk = batch.visit if self.examples.per == "example" else batch.add_up
        walk(partial(batch.score, tallies), tallies.sums)
        outcomes = Outcomes(tallies, batch.rows, self.examples, self.needs, batch.scans, batch.workers)
        with np.errstate(invalid="ignore", divide="ignore"):  # An undefined metric is 0/0.
            return self.finish(outcomes)


@dataclass(frozen=True)
class Contrast(SweepJob):
    """Compute linear combinations of the predictors' per-example losses, without keeping the losses.

    The result `losses` has shape (combination, loss, example). Votes have no losses.
    """

    examples: Examples
    needs: Needs
    coefficients: Any  # A sparse (combination, predictor) matrix.

    adds_up = True

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * self.needs.losses * block.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        coefficients = self.coefficients[:, batch.rows].tocsc()  # Each predictor's losses are then read once.

        def combine(block: LogitBlock, out: np.ndarray) -> None:
            tallies = _allocate(batch, self.examples.take(block.examples).each_alone(), self.needs)
            batch.score(tallies, block._replace(start=0), tallies.sums)
            combined = coefficients @ tallies.sums.reshape(len(batch), -1)
            out[..., block.examples] = combined.reshape(*out.shape[:2], -1)

        losses = np.empty((coefficients.shape[0], self.needs.losses, len(self.examples)))
        batch.visit(combine, losses)
        return {"losses": losses}


@dataclass(frozen=True)
class Differentiate(SweepJob):
    """Compute the NLL of `softmax(beta * l + tau * class_offsets)` and its derivatives, for Newton fits.

    Here l holds the pooled log-probabilities. The result has a (predictor, fit) array for each of `MOMENTS`.
    Each fit has its own column of the `Adjustment` and its own example weights, and a predictor is pooled
    once for all its fits.
    """

    labels: np.ndarray
    masks: np.ndarray  # (fit, example)
    in_tau: bool = False

    kernel = "moments"

    @property
    def cells(self) -> int:
        return len(self.masks)

    @property
    def passes(self) -> int:
        return len(self.masks)

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * len(MOMENTS) * self.cells * (2 * threads + 3)

    def __call__(self, batch: Batch) -> Arrays:
        labels, masks = (
            pad_examples(self.labels.astype(np.int32)),
            pad_examples(self.masks.astype(np.float32)),
        )
        names = MOMENTS if self.in_tau else MOMENTS[:IN_BETA]
        sums = np.zeros((len(batch), self.cells, len(names)))
        batch.add_up(partial(batch.add_moments, labels, masks), sums)
        return dict(zip(names, np.moveaxis(sums, -1, 0), strict=True))


@dataclass(frozen=True)
class CountPairs(SweepJob):
    """Count how pairs of models agree and err. The result `counts` has shape (pair, count, cell)."""

    examples: Examples

    kernel = "pairs"

    @property
    def cells(self) -> int:
        return self.examples.n_cells

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 32 * self.cells * (2 * threads + 2)

    def __call__(self, batch: Batch) -> Arrays:
        counts = np.zeros((len(batch), 4, self.cells))
        batch.add_up(partial(batch.count_pairs, _allocate(batch, self.examples, Needs(0))), counts)
        return {"counts": counts}


@dataclass(frozen=True)
class CountSets(SweepJob):
    """Measure the prediction sets that hold each class whose probability reaches its threshold.

    The results `coverage` and `set_size` have shape (predictor, cell).
    """

    examples: Examples
    thresholds: np.ndarray  # Probabilities below 1, of shape (predictor, class) or (predictor, 1).

    kernel = "sets"

    @property
    def cells(self) -> int:
        return 1 if self.examples.per == "example" else self.examples.n_cells

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        sums = self.cells * 2 * threads + 2 * self.examples.n_cells
        return 300 + 16 * sums + 32 * self.examples.n_classes

    def __call__(self, batch: Batch) -> Arrays:
        thresholds = self.thresholds[batch.rows] * np.ones(self.examples.n_classes)
        sums = np.zeros((len(batch), 2, self.examples.n_cells))
        walk = batch.visit if self.examples.per == "example" else batch.add_up
        walk(batch.set_counter(_allocate(batch, self.examples, Needs(0)), thresholds), sums)
        with np.errstate(invalid="ignore"):  # An empty cell gives NaN.
            sums /= self.examples.mass
        return {"coverage": sums[:, COVERED], "set_size": sums[:, SET_SIZE]}


@dataclass(frozen=True)
class Predict(SweepJob):
    """Compute each predictor's log-probabilities in float64."""

    kernel = "log_probs"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 1  # The job holds nothing but its result.

    def __call__(self, batch: Batch) -> Arrays:
        out = np.empty((len(batch), batch.source.n_examples, batch.source.n_classes))
        batch.visit(batch.write_log_probs, out)
        return {"log_probs": out}


def _allocate(batch: Batch, examples: Examples, needs: Needs, masks: np.ndarray | None = None) -> Tallies:
    """Allocate the tallies that `needs` asks for. The others get no rows."""
    count, labels = len(batch), pad_examples(examples.labels.astype(np.int32))
    width, cells = len(labels), examples.n_cells if masks is None else len(masks)
    if masks is None and examples.weights_in_cells is not None:
        masks = examples.weights_in_cells[None]
    return Tallies(
        labels,
        examples.cell_of,
        np.empty((0, width)) if masks is None else pad_examples(masks.astype(np.float64)),
        np.zeros((count, needs.losses, cells)),
        aligned((count if Needs.RANKS in needs else 0, width), np.int32),
        aligned((count if Needs.PREDICTIONS in needs else 0, width), batch.block.class_type),
        np.empty((count if Needs.PROBABILITIES in needs else 0, len(examples), examples.n_classes)),
    )


def _touch_pages(workers: Workers, *arrays: np.ndarray) -> None:
    """Fault in the pages of large new arrays in parallel. Otherwise all threads contend for each page."""
    flat = (array.reshape(-1).view(np.uint8) for array in arrays if array.nbytes > _TOUCH_BYTES)
    parts = [
        whole[start : start + _TOUCH_BYTES : mmap.PAGESIZE]
        for whole in flat
        for start in range(0, len(whole), _TOUCH_BYTES)
    ]
    workers.run(lambda part: part.fill(0), parts)
