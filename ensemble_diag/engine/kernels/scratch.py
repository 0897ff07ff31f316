"""The arrays that kernels write to: a sweep's tallies, and each thread's scratch space."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.kernels.exact import Row
from ensemble_diag.engine.kernels.tiles import TileLayout
from ensemble_diag.engine.simd.jit import codes
from ensemble_diag.engine.simd.lanes import LANES, aligned

LOSSES = 5
NLL, BRIER, RIGHT, TOP5, ENTROPY = codes(LOSSES)  # what is summed over examples; a job takes the first few

NOTES = 9
TOP, PREDICTION, SECOND, REST, SQUARES, TRUE, SURELY_AHEAD, MAYBE_AHEAD, SUM_OF_V_LOG_V = codes(NOTES)


class Tallies(NamedTuple):
    """Where scores go. An array with no rows is not wanted."""

    labels: np.ndarray  # by example, padded
    cells: np.ndarray  # by example: the cell that its losses are added to
    masks: (
        np.ndarray
    )  # (cell, example), padded: instead, its weight in each cell. With neither, there is one cell
    sums: np.ndarray  # (predictor, loss, cell)
    sort_keys: np.ndarray  # (predictor, example), padded
    predictions: np.ndarray  # the same


class Scratch(NamedTuple):
    tiles: np.ndarray
    carry: np.ndarray  # a sum or product over all but the last four members, for each tile
    pooled: np.ndarray
    notes: np.ndarray  # what pooling found: (note, example) if narrow, (example, predictor, note) if wide
    losses: np.ndarray  # (loss, example)
    inexact: np.ndarray  # rows of predictor, first example, lanes to score again, and lanes to rank again
    row: Row

    @classmethod
    def allocate(cls, layout: TileLayout, models: int, predictors: int) -> "Scratch":
        tiles = layout.tiles * (layout.width + LANES)
        return cls(
            aligned(tiles * (models + 1) + LANES * LANES, np.float32),
            aligned(tiles, np.float64),
            aligned(layout.width + LANES, np.float32),
            aligned(NOTES * layout.rows * (predictors if layout.wide else 1), np.float32),
            aligned((LOSSES, layout.rows), np.float64),
            np.empty((predictors * layout.rows // LANES, 4), np.int64),
            Row.allocate(layout.classes, models),
        )
