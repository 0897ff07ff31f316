"""The jobs that a sweep runs on each batch, whichever path the batch is on."""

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

_SHARE = 2**24  # bytes


class SweepJob(ABC):
    """What is done with each batch."""

    run_length = 1  # runs of this many predictors, counted from the first, stay in one batch
    adds_up = False  # whether the batches' results are added, not joined

    @property
    def cells(self) -> int:
        """How many sums of each kind a task keeps for a predictor."""
        return 1

    @property
    def passes(self) -> int:
        """How often a pooled block is gone over."""
        return 1

    @property
    def kernel(self) -> str | None:
        """The one that does most of its work on the tuned path, or None if that path cannot serve it."""
        return "score"

    def block_shape(self, path: type[Batch], models: int, examples: int, classes: int) -> BlockShape:
        return path.block_shape(models, examples, classes)

    @abstractmethod
    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        """The working memory for one predictor."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Arrays:
        """Results with a row for each predictor, or for each run of them."""

    def keep(self, result: Arrays, results: list[Arrays]) -> None:
        """Put a batch's result with the others."""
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
    run_length: int = 1  # predictors that `finish` reduces to one row
    masks: np.ndarray | None = None  # (cell, example): for sums with these weights, in place of the examples'
    copies: int = 1  # of the outcomes, that `finish` holds at once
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
        if Needs.PROBABILITIES in self.needs:  # and the copy that a metric's function is given
            size += 2 * 8 * n_examples * self.examples.n_classes
        if self.examples.per == "example":
            size += 8 * (2 * self.needs.losses + 2) * n_examples
        return size * self.copies

    def __call__(self, batch: Batch) -> Arrays:
        tallies = _allocate(batch, self.examples, self.needs, self.masks)
        _touch(batch.workers, tallies.sort_keys, tallies.predictions)
        walk = batch.visit if self.examples.per == "example" else batch.add_up  # or spans share the cells
        walk(partial(batch.score, tallies), tallies.sums)
        outcomes = Outcomes(tallies, batch.rows, self.examples, self.needs, batch.scans, batch.workers)
        with np.errstate(invalid="ignore", divide="ignore"):  # what is undefined is 0/0
            return self.finish(outcomes)


def _allocate(batch: Batch, examples: Examples, needs: Needs, masks: np.ndarray | None = None) -> Tallies:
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


def _touch(workers: Workers, *arrays: np.ndarray) -> None:
    """Share out the first touch of fresh memory. In the sweep, all threads would race for every page."""
    flat = (array.reshape(-1).view(np.uint8) for array in arrays if array.nbytes > _SHARE)
    shares = [
        whole[start : start + _SHARE : mmap.PAGESIZE]
        for whole in flat
        for start in range(0, len(whole), _SHARE)
    ]
    workers.run(lambda share: share.fill(0), shares)


@dataclass(frozen=True)
class Contrast(SweepJob):
    """Linear combinations of the predictors' losses, for each example. No predictor's own are kept.

    It gives `losses` as (combination, loss, example). A vote has none.
    """

    examples: Examples
    needs: Needs
    coefficients: Any  # sparse, (combination, predictor)

    adds_up = True

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 200 + 8 * self.needs.losses * block.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        coefficients = self.coefficients[:, batch.rows].tocsc()  # each predictor's losses are read once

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
    """The NLL of `softmax(beta * l + tau * tilt)` with its derivatives: one step of many Newton fits at once.

    It gives (predictor, fit) for each of `MOMENTS`. A fit has its own column of the adjustment, and its own
    weights on the examples; a predictor is pooled once for all its fits.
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
    """Each predictor is a pair of models. Gives `counts` as (pair, count, cell)."""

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
    """The classes that reach their thresholds. Gives `coverage` and `set_size` as (predictor, cell)."""

    examples: Examples
    thresholds: np.ndarray  # probabilities below 1, as (predictor, class) or (predictor, 1)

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
        with np.errstate(invalid="ignore"):  # a cell with no examples
            sums /= self.examples.mass
        return {"coverage": sums[:, COVERED], "set_size": sums[:, SET_SIZE]}


@dataclass(frozen=True)
class Predict(SweepJob):
    """Each predictor's log-probabilities, in float64."""

    kernel = "log_probs"

    def bytes_each(self, block: BlockShape, n_examples: int, threads: int) -> int:
        return 1  # all that it holds is the result

    def __call__(self, batch: Batch) -> Arrays:
        out = np.empty((len(batch), batch.source.n_examples, batch.source.n_classes))
        batch.visit(batch.write_log_probs, out)
        return {"log_probs": out}
