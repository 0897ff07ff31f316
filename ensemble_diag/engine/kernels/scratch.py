"""Each thread's scratch space."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.kernels.exact import Row
from ensemble_diag.engine.kernels.tiles import TileLayout
from ensemble_diag.engine.simd.lanes import LANES, aligned
from ensemble_diag.engine.tallies import LOSSES, codes

NOTES = 9
TOP, PREDICTION, SECOND, REST, SQUARES, TRUE, SURELY_AHEAD, MAYBE_AHEAD, SUM_OF_V_LOG_V = codes(NOTES)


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
