"""Votes among the members' own predictions."""

import numpy as np

from ensemble_diag.engine.jit import helper, kernel
from ensemble_diag.engine.lanes import (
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
from ensemble_diag.engine.routes import Crew
from ensemble_diag.engine.tiles import Block, logits_of

_TIE = 1e-12  # weights such as 0.1 + 0.2 and 0.3 tie


def top_classes(block: Block, classes: int, models: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """Each model's own guess, padded; and a last row of zeros, for the slot that pads a quad."""
    guesses = np.zeros((len(models) + 1, padded(block.size)), np.int32)
    _find_top_classes(block, models, np.zeros(classes) if bias is None else bias, guesses)
    return guesses


@kernel
def _find_top_classes(block: Block, models: np.ndarray, bias: np.ndarray, guesses: np.ndarray) -> None:
    for slot in range(len(models)):
        for i in range(0, block.size, LANES):
            logits = logits_of(block, len(bias), models[slot], i)
            rows = minimum(lane_numbers(), block.size - i - 1) * len(bias)
            top, guess = doubles(-np.inf), ints(0)
            for c in range(len(bias)):
                value = doubles(gather(logits, c, rows)) + bias[c]
                guess, top = where(value > top, c, guess), maximum(value, top)
            store(guesses, slot * guesses.shape[1] + i, guess)


@kernel
def vote(
    ballots: np.ndarray, start: int, size: int, crew: Crew, support: np.ndarray, guesses: np.ndarray
) -> None:
    """Fill `size` columns of `guesses` from `ballots` (slot, example). `support` is a zero for each class."""
    for index in range(len(crew.rows)):
        first, last, row = crew.offsets[index], crew.offsets[index + 1], crew.rows[index]
        for i in range(0, size, LANES):
            # Mostly the first member's class has an outright majority, and nothing need be counted.
            favourite = load(ballots, crew.slots[first] * ballots.shape[1] + i)
            lead = doubles(0.0)
            for member in range(first, last):
                agrees = load(ballots, crew.slots[member] * ballots.shape[1] + i) == favourite
                lead += where(agrees, doubles(crew.weights[member]), -crew.weights[member])
            store(guesses, row * guesses.shape[1] + start + i, favourite)
            contested = flags((lead < 1e-6) & (lane_numbers() < size - i))
            while contested:
                example = i + first_flag(contested)
                contested &= contested - 1
                guesses[row, start + example] = _count(ballots, example, crew, first, last, support)


@helper
def _count(ballots: np.ndarray, example: int, crew: Crew, first: int, last: int, support: np.ndarray) -> int:
    most, winner = 0.0, len(support)
    for member in range(first, last):
        choice = ballots[crew.slots[member], example]
        support[choice] += crew.weights[member]
        most = max(most, support[choice])
    for member in range(first, last):
        choice = ballots[crew.slots[member], example]
        if support[choice] >= most * (1 - _TIE):
            winner = min(winner, choice)
        support[choice] = 0.0
    return winner
