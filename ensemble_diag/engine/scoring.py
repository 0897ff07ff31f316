"""The sweep's kernel: score every predictor of a crew on one block of examples."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.elementary import log
from ensemble_diag.engine.exact import Row, judge
from ensemble_diag.engine.jit import helper, inline, kernel
from ensemble_diag.engine.keys import key_of, key_of_sureness
from ensemble_diag.engine.lanes import (
    LANES,
    Lanes,
    aligned,
    doubles,
    first_flag,
    first_lane,
    flags,
    floats,
    fma,
    ints,
    lane_numbers,
    load,
    maximum,
    store,
    total,
    where,
)
from ensemble_diag.engine.pooling import READY, Peak, carry_for, pool
from ensemble_diag.engine.routes import CHUNK, LOG_SUM, PRODUCT, SUM, Crew
from ensemble_diag.engine.tiles import Block, Layout, at_label, row_sum, tile_count
from ensemble_diag.engine.tuning import Tuning, adjust, adjust_exactly

NLL, BRIER, RIGHT, TOP5, ENTROPY = range(5)  # what is summed over examples; a job takes the first few
_LOSSES = 5

# A row goes to the exact path when float32 cannot vouch for it.
_NEAR_TIE = 2.0**-14  # ten times the error of a pooled value
_LEAST_TOP, _LEAST_REST, _LEAST_TRUE = 1e-12, 1e-25, 1e-14

_TOP, _GUESS, _SECOND, _REST, _SQUARES, _TRUE, _SURELY_AHEAD, _MAYBE_AHEAD, _SUM_OF_V_LOG_V = range(9)
_NOTES = 9


class Tallies(NamedTuple):
    """Where scores go. An array with no rows is not wanted."""

    labels: np.ndarray  # by example, padded
    cells: np.ndarray  # by example: the cell that its losses are added to; empty for a single cell
    masks: np.ndarray  # (cell, example), padded: instead, its weight in each cell
    sums: np.ndarray  # (predictor, loss, cell)
    keys: np.ndarray  # (predictor, example), padded
    guesses: np.ndarray  # the same


class Desk(NamedTuple):
    """One thread's scratch space."""

    carry: np.ndarray
    pooled: np.ndarray
    notes: np.ndarray  # (predictor, note, example): what pooling found
    losses: np.ndarray  # (loss, example)
    row: Row

    @classmethod
    def allocate(cls, layout: Layout, models: int) -> "Desk":
        return cls(
            carry_for(layout),
            aligned(layout.width, np.float32),
            aligned((CHUNK if layout.wide else 1, _NOTES, layout.rows), np.float32),
            aligned((_LOSSES, layout.rows), np.float64),
            Row.allocate(layout.classes, models),
        )


@kernel
def score(
    layout: Layout,
    block: Block,
    crew: Crew,
    tiles: np.ndarray,
    tuning: Tuning | None,
    desk: Desk,
    tallies: Tallies,
) -> None:
    """numba compiles this twice, with and without `tuning`, and drops the branches that cannot be taken."""
    chunk = len(desk.notes)
    for first in range(0, len(crew.rows), chunk):
        last = min(first + chunk, len(crew.rows))
        for tile in range(tile_count(layout, block)):
            for index in range(first, last):
                peak = _pool_tile(layout, block, crew, index, tiles, tile, tuning, desk)
                _take_notes(layout, block, tile, peak, desk, index - first, tallies)
        for index in range(first, last):
            _score_notes(block, crew, index, tuning, desk, index - first, tallies)
            _add_losses(block, desk.losses, crew.rows[index], tallies)


@inline
def _pool_tile(
    layout: Layout,
    block: Block,
    crew: Crew,
    index: int,
    tiles: np.ndarray,
    tile: int,
    tuning: Tuning | None,
    desk: Desk,
) -> Peak:
    carry, pooled = desk.carry, desk.pooled
    if tuning is not None:
        adjust(layout, block, crew, index, tiles, tile, tuning, carry, pooled)
        return pool(READY, layout, crew, index, tiles, tile, carry, pooled)
    # Each call has a constant route, and so becomes a loop of its own with no test inside.
    if crew.route == SUM:
        return pool(SUM, layout, crew, index, tiles, tile, carry, pooled)
    if crew.route == PRODUCT:
        return pool(PRODUCT, layout, crew, index, tiles, tile, carry, pooled)
    return pool(LOG_SUM, layout, crew, index, tiles, tile, carry, pooled)


@inline
def _note(layout: Layout, notes: np.ndarray, page: int, note: int, tile: int, lanes: Lanes) -> None:
    if layout.wide:
        notes[page, note, tile] = first_lane(lanes)
    else:
        store(notes, (page * _NOTES + note) * layout.rows + tile * LANES, lanes)


@inline
def _noted(notes: np.ndarray, page: int, note: int, example: int) -> Lanes:
    return load(notes, (page * _NOTES + note) * notes.shape[2] + example)


@inline
def _take_notes(
    layout: Layout, block: Block, tile: int, peak: Peak, desk: Desk, page: int, tallies: Tallies
) -> None:
    notes = desk.notes
    true = at_label(layout, desk.pooled, 0, tallies.labels, block.start, tile)
    _note(layout, notes, page, _TOP, tile, peak.top)
    _note(layout, notes, page, _GUESS, tile, peak.guess)
    _note(layout, notes, page, _SECOND, tile, peak.second)
    _note(layout, notes, page, _REST, tile, peak.rest)
    _note(layout, notes, page, _SQUARES, tile, peak.squares)
    _note(layout, notes, page, _TRUE, tile, true)
    if tallies.sums.shape[1] > TOP5:
        above, below = true * (1 + _NEAR_TIE), true * (1 - _NEAR_TIE)
        surely = maybe = floats(0.0)
        for i in range(0, layout.width, LANES):
            value = load(desk.pooled, i)
            surely = where(value > above, surely + 1.0, surely)
            maybe = where(value >= below, maybe + 1.0, maybe)
        _note(layout, notes, page, _SURELY_AHEAD, tile, row_sum(layout, surely))
        _note(layout, notes, page, _MAYBE_AHEAD, tile, row_sum(layout, maybe) - 1.0)
    if tallies.sums.shape[1] > ENTROPY:
        some = doubles(0.0)
        for i in range(0, layout.width, LANES):
            value = load(desk.pooled, i)
            some += doubles(value * log(maximum(value, _LEAST_REST)))
        _note(layout, notes, page, _SUM_OF_V_LOG_V, tile, row_sum(layout, some))


@inline
def _score_notes(
    block: Block, crew: Crew, index: int, tuning: Tuning | None, desk: Desk, page: int, tallies: Tallies
) -> None:
    """Turn one predictor's notes into its keys, guesses and losses, sixteen examples at a time."""
    notes, losses, row = desk.notes, desk.losses, crew.rows[index]
    for i in range(0, block.size, LANES):
        top, rest = _noted(notes, page, _TOP, i), _noted(notes, page, _REST, i)
        true = _noted(notes, page, _TRUE, i)
        guess = ints(_noted(notes, page, _GUESS, i))
        wrong = guess != load(tallies.labels, block.start + i)
        scale = 1.0 / (top + rest)
        doubt, chance = rest * scale, true * scale
        if len(tallies.keys):
            store(tallies.keys, row * tallies.keys.shape[1] + block.start + i, key_of(doubt, wrong))
        if len(tallies.guesses):
            store(tallies.guesses, row * tallies.guesses.shape[1] + block.start + i, guess)

        real = lane_numbers() < block.size - i
        # Right and sure, both losses are tiny, and are taken from the doubt to keep their digits.
        nll = where(chance > 0.999, fma(doubt * 0.5, doubt, doubt), 0.0 - log(chance))
        last = where(wrong, top, rest)
        brier = fma(last, last, _noted(notes, page, _SQUARES, i)) * scale * scale
        brier = where(wrong, brier + fma(chance, -2.0, 1.0), brier)
        store(losses, NLL * losses.shape[1] + i, where(real, nll, 0.0))
        store(losses, BRIER * losses.shape[1] + i, where(real, brier, 0.0))
        if tallies.sums.shape[1] > RIGHT:
            store(losses, RIGHT * losses.shape[1] + i, real ^ (real & wrong))
        if tallies.sums.shape[1] > ENTROPY:
            entropy = log(top + rest) - _noted(notes, page, _SUM_OF_V_LOG_V, i) * scale
            store(losses, ENTROPY * losses.shape[1] + i, where(real, entropy, 0.0))

        near_tie = _noted(notes, page, _SECOND, i) > top * (1 - _NEAR_TIE)
        shaky_rank = near_tie | (top < _LEAST_TOP) | (rest < _LEAST_REST)
        shaky = shaky_rank | (true < _LEAST_TRUE)
        if tallies.sums.shape[1] > TOP5:
            inside = _noted(notes, page, _MAYBE_AHEAD, i) < 5
            store(losses, TOP5 * losses.shape[1] + i, real & inside)
            shaky = shaky | (inside ^ (_noted(notes, page, _SURELY_AHEAD, i) < 5))
        if flags(shaky & real):
            _redo(flags(shaky & real), flags(shaky_rank), i, block, crew, index, tuning, desk, tallies)


@helper
def _redo(
    lanes: int,
    ranks: int,
    first: int,
    block: Block,
    crew: Crew,
    index: int,
    tuning: Tuning | None,
    desk: Desk,
    tallies: Tallies,
) -> None:
    """Score the flagged lanes exactly. A key changes only if flagged in `ranks`, which knows no label,
    so that equal rows keep equal codes."""
    while lanes:
        lane = first_flag(lanes)
        lanes &= lanes - 1
        i, example = first + lane, block.start + first + lane
        label = tallies.labels[example]
        verdict = judge(desk.row.logs, adjust_exactly(block, i, crew, index, tuning, desk.row), label)
        desk.losses[NLL, i], desk.losses[BRIER, i] = verdict.nll, verdict.brier
        desk.losses[TOP5, i], desk.losses[ENTROPY, i] = verdict.ahead < 5, verdict.entropy
        if ranks >> lane & 1:
            row, wrong = crew.rows[index], verdict.guess != label
            desk.losses[RIGHT, i] = not wrong
            if len(tallies.keys):
                tallies.keys[row, example] = key_of_sureness(verdict.sureness, wrong)
            if len(tallies.guesses):
                tallies.guesses[row, example] = verdict.guess


@inline
def _add_losses(block: Block, losses: np.ndarray, row: int, tallies: Tallies) -> None:
    sums, masks = tallies.sums, tallies.masks
    for loss in range(sums.shape[1]):
        if len(tallies.cells):
            for i in range(block.size):
                sums[row, loss, tallies.cells[block.start + i]] += losses[loss, i]
            continue
        for cell in range(sums.shape[2]):
            some = doubles(0.0)
            for i in range(0, block.size, LANES):
                value = load(losses, loss * losses.shape[1] + i)
                some += value * load(masks, cell * masks.shape[1] + block.start + i) if len(masks) else value
            sums[row, loss, cell] += total(some)
