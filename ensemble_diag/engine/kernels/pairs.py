"""How pairs of models agree, and err together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ensemble_diag.engine.kernels.tiles import Block, TileLayout
from ensemble_diag.engine.kernels.voting import top_classes
from ensemble_diag.engine.schedule import Arrays, Batch, SweepJob
from ensemble_diag.engine.simd.jit import inline, kernel
from ensemble_diag.engine.simd.lanes import (
    LANES,
    count_flags,
    first_flag,
    flags,
    lane_numbers,
    load,
    pad_examples,
)

DIFFER, FIRST_WRONG, SECOND_WRONG, BOTH_WRONG = range(4)


@dataclass(frozen=True)
class CountPairs(SweepJob):
    """Each predictor is a pair of models. Gives `counts` as (pair, count, cell)."""

    labels: np.ndarray
    cell_of: np.ndarray | None  # by example
    n_cells: int

    @property
    def cells(self) -> int:
        return self.n_cells

    def bytes_each(self, layout: TileLayout, n_examples: int, threads: int) -> int:
        return 200 + 16 * self.cells * (2 * threads + 2)

    def __call__(self, batch: Batch) -> Arrays:
        pairs = np.searchsorted(batch.models, batch.predictors.models).reshape(-1, 2)
        labels = pad_examples(self.labels.astype(np.int32))
        cells = labels[:0] if self.cell_of is None else self.cell_of.astype(np.int32)
        counts = np.zeros((len(pairs), 4, self.cells), np.int32)

        def add(blocks: Iterator[Block], some: np.ndarray) -> None:
            for block in blocks:
                predictions = top_classes(block, batch.layout.classes, np.arange(len(batch.models)))
                count_pairs(predictions, block.start, block.size, pairs, labels, cells, some)
                batch.workers.advance(len(pairs) * block.size / len(self.labels))

        batch.add_up(add, counts)
        return {"counts": counts}


@kernel
def count_pairs(
    predictions: np.ndarray,
    start: int,
    size: int,
    pairs: np.ndarray,
    labels: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
) -> None:
    for pair in range(len(pairs)):
        for i in range(0, size, LANES):
            first = load(predictions, pairs[pair, 0] * predictions.shape[1] + i)
            second = load(predictions, pairs[pair, 1] * predictions.shape[1] + i)
            label, real = load(labels, start + i), flags(lane_numbers() < size - i)
            first_wrong, second_wrong = flags(first != label) & real, flags(second != label) & real
            _add(flags(first != second) & real, cells, start + i, counts[pair, DIFFER])
            _add(first_wrong, cells, start + i, counts[pair, FIRST_WRONG])
            _add(second_wrong, cells, start + i, counts[pair, SECOND_WRONG])
            _add(first_wrong & second_wrong, cells, start + i, counts[pair, BOTH_WRONG])


@inline
def _add(lanes: int, cells: np.ndarray, first: int, counts: np.ndarray) -> None:
    if not len(cells):
        counts[0] += count_flags(lanes)
        return
    while lanes:
        counts[cells[first + first_flag(lanes)]] += 1
        lanes &= lanes - 1
