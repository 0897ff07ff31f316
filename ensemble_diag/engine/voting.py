"""Votes among the members' own predictions."""

import numpy as np

from ensemble_diag.engine.jit import helper, kernel
from ensemble_diag.engine.lanes import LANES, doubles, first_flag, flags, lane_numbers, load, store, where
from ensemble_diag.engine.routes import Crew

_TIE = 1e-12  # weights such as 0.1 + 0.2 and 0.3 tie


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
