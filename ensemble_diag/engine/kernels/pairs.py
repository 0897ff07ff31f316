"""How pairs of models agree, and err together."""

import numpy as np

from ensemble_diag.engine.simd.jit import inline, kernel
from ensemble_diag.engine.simd.lanes import (
    LANES,
    count_flags,
    first_flag,
    flags,
    lane_numbers,
    load,
)
from ensemble_diag.engine.tallies import BOTH_WRONG, DIFFER, FIRST_WRONG, SECOND_WRONG


@kernel
def count_pairs(
    predictions: np.ndarray,
    start: int,
    size: int,
    pairs: np.ndarray,
    labels: np.ndarray,
    cells: np.ndarray,
    masks: np.ndarray,
    counts: np.ndarray,
) -> None:
    for pair in range(len(pairs)):
        for i in range(0, size, LANES):
            first = load(predictions, pairs[pair, 0] * predictions.shape[1] + i)
            second = load(predictions, pairs[pair, 1] * predictions.shape[1] + i)
            label, real = load(labels, start + i), flags(lane_numbers() < size - i)
            first_wrong, second_wrong = flags(first != label) & real, flags(second != label) & real
            _add(flags(first != second) & real, cells, masks, start + i, counts[pair, DIFFER])
            _add(first_wrong, cells, masks, start + i, counts[pair, FIRST_WRONG])
            _add(second_wrong, cells, masks, start + i, counts[pair, SECOND_WRONG])
            _add(first_wrong & second_wrong, cells, masks, start + i, counts[pair, BOTH_WRONG])


@inline
def _add(lanes: int, cells: np.ndarray, masks: np.ndarray, first: int, counts: np.ndarray) -> None:
    if not len(cells) and not len(masks):
        counts[0] += count_flags(lanes)
        return
    while lanes:
        example = first + first_flag(lanes)
        counts[cells[example] if len(cells) else 0] += masks[0, example] if len(masks) else 1.0
        lanes &= lanes - 1
