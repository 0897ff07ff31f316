"""The jobs that a sweep runs on each batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble_diag.engine.exact import Row, write_log_probs
from ensemble_diag.engine.lanes import aligned, pad_examples, padded
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.routes import BALLOT, Crew
from ensemble_diag.engine.schedule import Arrays, Batch, Source
from ensemble_diag.engine.scoring import Desk, Tallies, score
from ensemble_diag.engine.tiles import MOST_ROWS, Block
from ensemble_diag.engine.tuning import Tuning
from ensemble_diag.engine.voting import vote


@dataclass(frozen=True)
class Score:
    """Score each predictor on every example, and let `finish` reduce the outcomes to results."""

    labels: np.ndarray
    n_classes: int
    needs: Needs
    per: str | None
    finish: Callable[[Outcomes], Arrays]
    together: int = 1
    masks: np.ndarray | None = None  # (cell, example): weights, for weighted sums in place of `per`
    copies: int = 1  # of the outcomes, that `finish` holds at once

    @property
    def cells(self) -> int:
        if self.masks is not None:
            return len(self.masks)
        return self.n_classes if self.per == "class" else 1

    @property
    def _guess_type(self) -> np.dtype:
        return np.dtype(np.uint16 if self.n_classes <= 2**16 else np.int32)

    def bytes_each(self, source: Source, threads: int) -> int:
        size = 200 + 8 * self.needs.losses * self.cells * (2 * threads + 2)
        if Needs.GUESSES in self.needs:
            size += self._guess_type.itemsize * source.n_examples + 40 * self.n_classes
        if Needs.RANKS in self.needs:
            size += 4 * source.n_examples + 8 * 6 * BINS * self.cells
        if self.per == "example":
            size += 8 * (2 * self.needs.losses + 2) * source.n_examples
        return size * self.copies

    def __call__(self, batch: Batch) -> Arrays:
        tallies = self.allocate(len(batch))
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

    def allocate(self, count: int) -> Tallies:
        examples, labels = len(self.labels), pad_examples(self.labels.astype(np.int32))
        width = len(labels)
        cells = {None: labels[:0], "class": labels, "example": np.arange(examples, dtype=np.int32)}[self.per]
        return Tallies(
            labels,
            cells,
            np.empty((0, width)) if self.masks is None else pad_examples(self.masks.astype(np.float64)),
            np.zeros((count, self.needs.losses, examples if self.per == "example" else self.cells)),
            aligned((count if Needs.RANKS in self.needs else 0, width), np.int32),
            aligned((count if Needs.GUESSES in self.needs else 0, width), self._guess_type),
        )


def _score_span(batch: Batch, blocks: Iterator[Block], tallies: Tallies) -> None:
    desk = Desk.allocate(batch.layout, len(batch.models))
    for block, crew, tiles in batch.prepared(blocks):
        if crew.route != BALLOT:
            score(batch.layout, block, crew, tiles, batch.tuning, desk, tallies)
        elif len(tallies.guesses):
            _hold_vote(block, crew, batch.tuning, tallies)


def _hold_vote(block: Block, crew: Crew, tuning: Tuning | None, tallies: Tallies) -> None:
    """A vote has guesses and nothing else: its keys and losses stay 0."""
    logits = block.logits[crew.models, block.first : block.first + block.size]
    if tuning is not None:  # the votes of one sweep share a tau
        logits = logits + tuning.taus[crew.rows[0], 0] * tuning.tilt
    ballots = np.zeros((len(crew.models) + 1, padded(block.size)), np.int32)
    ballots[:-1, : block.size] = logits.argmax(-1)
    vote(ballots, block.start, block.size, crew, np.zeros(logits.shape[-1]), tallies.guesses)


@dataclass(frozen=True)
class Contrast:
    """Linear combinations of the predictors' losses, for each example. No predictor's own are kept.

    Each batch gives its share as (1, combination, loss, example), for the caller to add up.
    """

    labels: np.ndarray
    needs: Needs
    coefficients: Any  # sparse, (combination, predictor)
    together: int = 1
    cells: int = 1

    def bytes_each(self, source: Source, threads: int) -> int:
        return 200 + 8 * self.needs.losses * MOST_ROWS * threads

    def __call__(self, batch: Batch) -> Arrays:
        layout, losses = batch.layout, self.needs.losses
        coefficients = self.coefficients[
            :, batch.rows
        ].tocsc()  # so that each predictor's losses are read once
        out = np.empty((1, coefficients.shape[0], losses, len(self.labels)))
        labels = pad_examples(self.labels.astype(np.int32))

        def combine(blocks: Iterator[Block]) -> None:
            desk = Desk.allocate(layout, len(batch.models))
            one_block = Score(labels[: layout.rows], layout.classes, self.needs, "example", lambda _: {})
            tallies = one_block.allocate(len(batch))
            for block, crew, tiles in batch.prepared(blocks):
                if crew is batch.crews[0]:
                    tallies.sums.fill(0)
                here = tallies._replace(labels=labels[block.start :])
                score(layout, block._replace(start=0), crew, tiles, None, desk, here)
                if crew is batch.crews[-1]:
                    combined = (coefficients @ tallies.sums.reshape(len(batch), -1)).reshape(
                        *out.shape[1:3], -1
                    )
                    out[0, :, :, block.start : block.start + block.size] = combined[..., : block.size]

        batch.visit(combine)
        return {"shares": out}


@dataclass(frozen=True)
class Predict:
    """Each predictor's log-probabilities, in float64."""

    together: int = 1
    cells: int = 1

    def bytes_each(self, source: Source, threads: int) -> int:
        return 1  # all that it holds is the result

    def __call__(self, batch: Batch) -> Arrays:
        out = np.empty((len(batch), batch.source.n_examples, batch.source.n_classes))

        def write(blocks: Iterator[Block]) -> None:
            row = Row.allocate(batch.source.n_classes, len(batch.models))
            for block in blocks:
                for crew in batch.crews:
                    write_log_probs(block, crew, row, out)

        batch.visit(write)
        return {"log_probs": out}
