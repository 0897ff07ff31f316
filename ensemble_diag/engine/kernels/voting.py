"""Votes among the members' own predictions."""

import numpy as np

from ensemble_diag.engine.kernels.routes import KernelGroup
from ensemble_diag.engine.kernels.tiles import Block, logits_of
from ensemble_diag.engine.simd.jit import helper, kernel
from ensemble_diag.engine.simd.lanes import (
    LANES,
    doubles,
    first_flag,
    flags,
    gather,
    ints,
    lane_numbers,
    load,
    maximum,
    minimum,
    padded,
    store,
    where,
)
from ensemble_diag.engine.tallies import VOTE_TIE


def top_classes(block: Block, classes: int, models: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """Each model's own prediction, padded; and a last row of zeros, for the slot that pads a quad."""
    predictions = np.zeros((len(models) + 1, padded(block.size)), np.int32)
    _find_top_classes(block, models, np.zeros(classes) if bias is None else bias, predictions)
    return predictions


@kernel
def _find_top_classes(block: Block, models: np.ndarray, bias: np.ndarray, predictions: np.ndarray) -> None:
    for slot in range(len(models)):
        for i in range(0, block.size, LANES):
            logits = logits_of(block, len(bias), models[slot], i)
            rows = minimum(lane_numbers(), block.size - i - 1) * len(bias)
            top, prediction = doubles(-np.inf), ints(0)
            for c in range(len(bias)):
                value = doubles(gather(logits, c, rows)) + bias[c]
                prediction, top = where(value > top, c, prediction), maximum(value, top)
            store(predictions, slot * predictions.shape[1] + i, prediction)


@kernel
def vote(
    ballots: np.ndarray,
    start: int,
    size: int,
    group: KernelGroup,
    support: np.ndarray,
    predictions: np.ndarray,
) -> None:
    """Fill `size` columns of `predictions` from `ballots` (slot, example). `support` is all zeros."""
    for index in range(len(group.rows)):
        first, last, row = group.offsets[index], group.offsets[index + 1], group.rows[index]
        for i in range(0, size, LANES):
            # Mostly the first member's class has an outright majority, and nothing need be counted.
            favourite = load(ballots, group.slots[first] * ballots.shape[1] + i)
            lead = doubles(0.0)
            for member in range(first, last):
                agrees = load(ballots, group.slots[member] * ballots.shape[1] + i) == favourite
                lead += where(agrees, doubles(group.weights[member]), -group.weights[member])
            store(predictions, row * predictions.shape[1] + start + i, favourite)
            contested = flags((lead < 1e-6) & (lane_numbers() < size - i))
            while contested:
                example = i + first_flag(contested)
                contested &= contested - 1
                predictions[row, start + example] = _count(ballots, example, group, first, last, support)


@helper
def _count(
    ballots: np.ndarray, example: int, group: KernelGroup, first: int, last: int, support: np.ndarray
) -> int:
    most, winner = 0.0, len(support)
    for member in range(first, last):
        choice = ballots[group.slots[member], example]
        support[choice] += group.weights[member]
        most = max(most, support[choice])
    for member in range(first, last):
        choice = ballots[group.slots[member], example]
        if support[choice] >= most * (1 - VOTE_TIE):
            winner = min(winner, choice)
        support[choice] = 0.0
    return winner
