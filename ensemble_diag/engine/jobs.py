"""The jobs that a sweep runs on each batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ensemble_diag.engine.exact import Row, write_log_probs
from ensemble_diag.engine.lanes import LANES, aligned, padded
from ensemble_diag.engine.outcomes import BINS, Needs, Outcomes
from ensemble_diag.engine.routes import BALLOT, Crew
from ensemble_diag.engine.schedule import Arrays, Batch, Source
from ensemble_diag.engine.scoring import BRIER, TOP5, Desk, Tallies, score
from ensemble_diag.engine.tiles import Block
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

    @property
    def cells(self) -> int:
        return self.n_classes if self.per == "class" else 1

    @property
    def _losses(self) -> int:
        return TOP5 + 1 if Needs.TOP5 in self.needs else BRIER + 1 if Needs.LOSSES in self.needs else 0

    @property
    def _guess_type(self) -> np.dtype:
        return np.dtype(np.uint16 if self.n_classes <= 2**16 else np.int32)

    def bytes_each(self, source: Source, threads: int) -> int:
        size = 200 + 8 * self._losses * self.cells * (2 * threads + 2)
        if Needs.GUESSES in self.needs:
            size += self._guess_type.itemsize * source.n_examples + 40 * self.n_classes
        if Needs.RANKS in self.needs:
            size += 4 * source.n_examples + 8 * 6 * BINS * self.cells
        if self.per == "example":
            size += 8 * (2 * self._losses + 2) * source.n_examples
        return size

    def __call__(self, batch: Batch) -> Arrays:
        tallies = self._allocate(len(batch))
        for sums in batch.walk(lambda blocks: self._score_span(batch, blocks, tallies)):
            if sums is not tallies.sums:
                np.add(tallies.sums, sums, out=tallies.sums)
        with np.errstate(invalid="ignore", divide="ignore"):  # what is undefined is 0/0
            return self.finish(
                Outcomes(tallies, len(self.labels), self.n_classes, self.per, self.needs, batch.workers)
            )

    def _allocate(self, count: int) -> Tallies:
        examples = len(self.labels)
        width = padded(examples) + LANES  # vectors may run past the last example
        labels = np.pad(self.labels.astype(np.int32), (0, width - examples))
        cells = {None: labels[:0], "class": labels, "example": np.arange(examples, dtype=np.int32)}[self.per]
        return Tallies(
            labels,
            cells,
            np.zeros((count, self._losses, examples if self.per == "example" else self.cells)),
            aligned((count if Needs.RANKS in self.needs else 0, width), np.int32),
            aligned((count if Needs.GUESSES in self.needs else 0, width), self._guess_type),
        )

    def _score_span(self, batch: Batch, blocks: Iterator[Block], tallies: Tallies) -> np.ndarray:
        if self.per != "example":  # spans share these cells, so each keeps its own sums
            tallies = tallies._replace(sums=np.zeros_like(tallies.sums))
        desk = Desk.allocate(batch.layout, len(batch.models))
        for block, crew, tiles in batch.prepared(blocks):
            if crew.route != BALLOT:
                score(batch.layout, block, crew, tiles, desk, tallies)
            elif len(tallies.guesses):
                _hold_vote(block, crew, tallies)
        return tallies.sums


def _hold_vote(block: Block, crew: Crew, tallies: Tallies) -> None:
    """A vote has guesses and nothing else: its keys and losses stay 0."""
    logits = block.logits[crew.models, block.first : block.first + block.size]
    ballots = np.zeros((len(crew.models) + 1, padded(block.size)), np.int32)
    ballots[:-1, : block.size] = logits.argmax(-1)
    vote(ballots, block.start, block.size, crew, np.zeros(logits.shape[-1]), tallies.guesses)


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

        for _ in batch.walk(write):
            pass
        return {"log_probs": out}
