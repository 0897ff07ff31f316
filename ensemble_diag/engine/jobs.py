"""The jobs that a sweep runs on each batch."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from ensemble_diag.engine.kernels.exact import write_log_probs
from ensemble_diag.engine.kernels.rescoring import rescore
from ensemble_diag.engine.kernels.routes import BALLOT
from ensemble_diag.engine.kernels.scoring import score_narrow, score_wide
from ensemble_diag.engine.kernels.scratch import Tallies
from ensemble_diag.engine.kernels.tiles import Block, TileLayout
from ensemble_diag.engine.kernels.voting import top_classes, vote
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.schedule import Arrays, Batch, SweepJob
from ensemble_diag.engine.simd.lanes import aligned, pad_examples
from ensemble_diag.engine.workers import Workers

_SHARE = 2**24  # bytes


@dataclass(frozen=True)
class Score(SweepJob):
    """Score each predictor on every example, and let `finish` reduce the outcomes to results."""

    labels: np.ndarray
    n_classes: int
    needs: Needs
    per: str | None
    finish: Callable[[Outcomes], Arrays]
    run_length: int = 1  # predictors that `finish` reduces to one row
    masks: np.ndarray | None = None  # (cell, example): weights, for weighted sums in place of `per`
    copies: int = 1  # of the outcomes, that `finish` holds at once

    @property
    def cells(self) -> int:
        if self.masks is not None:
            return len(self.masks)
        return self.n_classes if self.per == "class" else 1

    def bytes_each(self, layout: TileLayout, n_examples: int, threads: int) -> int:
        size = 200 + 8 * self.needs.losses * self.cells * (2 * threads + 2)
        if Needs.PREDICTIONS in self.needs:
            size += layout.class_type.itemsize * n_examples + 40 * self.n_classes
        if Needs.RANKS in self.needs:
            size += 4 * n_examples + 8 * 6 * BINS * self.cells
        if self.per == "example":
            size += 8 * (2 * self.needs.losses + 2) * n_examples
        return size * self.copies

    def __call__(self, batch: Batch) -> Arrays:
        tallies = _allocate(batch, self.labels, self.needs, self.per, self.cells, self.masks)
        _touch(batch.workers, tallies.sort_keys, tallies.predictions)
        if self.per == "example":
            batch.visit(lambda blocks: _score_span(batch, blocks, tallies))
        else:  # spans share the cells, so each keeps sums of its own
            batch.add_up(
                lambda blocks, sums: _score_span(batch, blocks, tallies._replace(sums=sums)), tallies.sums
            )
        with np.errstate(invalid="ignore", divide="ignore"):  # what is undefined is 0/0
            return self.finish(
                Outcomes(tallies, len(self.labels), self.n_classes, self.per, self.needs, batch.workers)
            )


def _allocate(
    batch: Batch,
    labels: np.ndarray,
    needs: Needs,
    per: str | None,
    cells: int = 1,
    masks: np.ndarray | None = None,
) -> Tallies:
    count, padded = len(batch), pad_examples(labels.astype(np.int32))
    width = len(padded)
    if per == "example":
        cells, cell_of = len(labels), np.arange(len(labels), dtype=np.int32)
    else:
        cell_of = padded if per == "class" else padded[:0]
    return Tallies(
        padded,
        cell_of,
        np.empty((0, width)) if masks is None else pad_examples(masks.astype(np.float64)),
        np.zeros((count, needs.losses, cells)),
        aligned((count if Needs.RANKS in needs else 0, width), np.int32),
        aligned((count if Needs.PREDICTIONS in needs else 0, width), batch.layout.class_type),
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


def _score_span(batch: Batch, blocks: Iterator[Block], tallies: Tallies) -> None:
    for block in blocks:
        _score_block(batch, block, tallies)


def _score_block(batch: Batch, block: Block, tallies: Tallies) -> None:
    layout, adjustment, scratch = batch.layout, batch.adjustment, batch.scratch()
    for group in batch.turns(block):
        if group.route != BALLOT:
            if inexact := (score_wide if layout.wide else score_narrow)(
                layout, block, group, adjustment, scratch, tallies
            ):
                rescore(block, group, adjustment, scratch.inexact[:inexact], scratch.row, tallies)
        elif len(
            tallies.predictions
        ):  # a vote has predictions and nothing else; those of one sweep share a tau
            bias = None if adjustment is None else adjustment.taus[group.rows[0], 0] * adjustment.tilt
            ballots = top_classes(block, layout.classes, group.models, bias)
            vote(ballots, block.start, block.size, group, np.zeros(layout.classes), tallies.predictions)


@dataclass(frozen=True)
class Contrast(SweepJob):
    """Linear combinations of the predictors' losses, for each example. No predictor's own are kept.

    It gives `losses` as (combination, loss, example). A vote has none.
    """

    labels: np.ndarray
    needs: Needs
    coefficients: Any  # sparse, (combination, predictor)

    def bytes_each(self, layout: TileLayout, n_examples: int, threads: int) -> int:
        return 200 + 8 * self.needs.losses * layout.rows * threads

    def __call__(self, batch: Batch) -> Arrays:
        layout, losses = batch.layout, self.needs.losses
        coefficients = self.coefficients[:, batch.rows].tocsc()  # each predictor's losses are read once
        out = np.empty((coefficients.shape[0], losses, len(self.labels)))
        labels = pad_examples(self.labels.astype(np.int32))

        def combine(blocks: Iterator[Block]) -> None:
            tallies = _allocate(batch, labels[: layout.rows], self.needs, "example")
            for block in blocks:
                tallies.sums.fill(0)
                _score_block(batch, block._replace(start=0), tallies._replace(labels=labels[block.start :]))
                combined = (coefficients @ tallies.sums.reshape(len(batch), -1)).reshape(*out.shape[:2], -1)
                out[..., block.start : block.start + block.size] = combined[..., : block.size]

        batch.visit(combine)
        return {"losses": out}

    def joined(self, results: Iterable[Arrays]) -> Arrays:
        return {"losses": reduce(iadd, (result["losses"] for result in results))}


@dataclass(frozen=True)
class Predict(SweepJob):
    """Each predictor's log-probabilities, in float64."""

    def bytes_each(self, layout: TileLayout, n_examples: int, threads: int) -> int:
        return 1  # all that it holds is the result

    def __call__(self, batch: Batch) -> Arrays:
        out = np.empty((len(batch), batch.source.n_examples, batch.source.n_classes))

        def write(blocks: Iterator[Block]) -> None:
            for block in blocks:
                for group in batch.turns(block):
                    write_log_probs(block, group, batch.scratch().row, out)

        batch.visit(write)
        return {"log_probs": out}
