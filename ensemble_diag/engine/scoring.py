"""The sweep's kernel: score every predictor of a crew on one block of examples."""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.elementary import log
from ensemble_diag.engine.exact import Row, judge, pool_exactly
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
    store,
    total,
    where,
)
from ensemble_diag.engine.pooling import Peak, pool
from ensemble_diag.engine.routes import LOG_SUM, PRODUCT, SUM, Crew
from ensemble_diag.engine.tiles import Block, Layout, at_label, row_sum, tile_count

NLL, BRIER, TOP5 = range(3)  # the losses that are summed over examples

# A row goes to the exact path when float32 cannot vouch for it.
_NEAR_TIE = 2.0**-14  # ten times the error of a pooled value
_LEAST_TOP, _LEAST_REST, _LEAST_TRUE = 1e-12, 1e-25, 1e-14

_TOP, _GUESS, _SECOND, _REST, _SQUARES, _TRUE, _SURELY_AHEAD, _MAYBE_AHEAD = range(8)
_NOTES = 8
_WIDE_CHUNK = 512  # predictors that take their turn on a wide tile while it is in cache


class Tallies(NamedTuple):
    """Where scores go. An array with no rows is not wanted."""

    labels: np.ndarray  # by example, padded
    cells: np.ndarray  # by example: the cell that its losses are added to; empty for a single cell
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
            aligned(layout.width, np.float64),
            aligned(layout.width, np.float32),
            aligned((_WIDE_CHUNK if layout.wide else 1, _NOTES, layout.rows), np.float32),
            aligned((3, layout.rows), np.float64),
            Row.allocate(layout.classes, models),
        )


@kernel
def score(layout: Layout, block: Block, crew: Crew, tiles: np.ndarray, desk: Desk, tallies: Tallies) -> None:
    chunk = len(desk.notes)
    for first in range(0, len(crew.rows), chunk):
        last = min(first + chunk, len(crew.rows))
        for tile in range(tile_count(layout, block)):
            for index in range(first, last):
                # Each call has a constant route, and so becomes a loop of its own with no test inside.
                if crew.route == SUM:
                    peak = pool(SUM, layout, crew, index, tiles, tile, desk.carry, desk.pooled)
                elif crew.route == PRODUCT:
                    peak = pool(PRODUCT, layout, crew, index, tiles, tile, desk.carry, desk.pooled)
                else:
                    peak = pool(LOG_SUM, layout, crew, index, tiles, tile, desk.carry, desk.pooled)
                _take_notes(layout, block, tile, peak, desk, index - first, tallies)
        for index in range(first, last):
            _score_notes(block, crew, index, desk, index - first, tallies)
            _add_losses(block, desk.losses, crew.rows[index], tallies)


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
    true = at_label(layout, desk.pooled, tallies.labels, block.start, tile)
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


@inline
def _score_notes(block: Block, crew: Crew, index: int, desk: Desk, page: int, tallies: Tallies) -> None:
    """Turn one predictor's notes into its keys, guesses and losses, sixteen examples at a time."""
    notes, losses, row = desk.notes, desk.losses, crew.rows[index]
    for i in range(0, block.size, LANES):
        top, rest, true = (
            _noted(notes, page, _TOP, i),
            _noted(notes, page, _REST, i),
            _noted(notes, page, _TRUE, i),
        )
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

        near_tie = _noted(notes, page, _SECOND, i) > top * (1 - _NEAR_TIE)
        shaky_rank = near_tie | (top < _LEAST_TOP) | (rest < _LEAST_REST)
        shaky = shaky_rank | (true < _LEAST_TRUE)
        if tallies.sums.shape[1] > TOP5:
            inside = _noted(notes, page, _MAYBE_AHEAD, i) < 5
            store(losses, TOP5 * losses.shape[1] + i, real & inside)
            shaky = shaky | (inside ^ (_noted(notes, page, _SURELY_AHEAD, i) < 5))
        if flags(shaky & real):
            _redo(flags(shaky & real), flags(shaky_rank), i, block, crew, index, desk, tallies)


@helper
def _redo(
    lanes: int, ranks: int, first: int, block: Block, crew: Crew, index: int, desk: Desk, tallies: Tallies
) -> None:
    """Score the flagged lanes exactly. A key changes only if flagged in `ranks`, which knows no label,
    so that equal rows keep equal codes."""
    while lanes:
        lane = first_flag(lanes)
        lanes &= lanes - 1
        i, example = first + lane, block.start + first + lane
        label = tallies.labels[example]
        verdict = judge(
            desk.row.logs, pool_exactly(block.logits, block.first + i, crew, index, desk.row), label
        )
        desk.losses[NLL, i], desk.losses[BRIER, i], desk.losses[TOP5, i] = (
            verdict.nll,
            verdict.brier,
            verdict.ahead < 5,
        )
        if ranks >> lane & 1:
            if len(tallies.keys):
                tallies.keys[crew.rows[index], example] = key_of_sureness(
                    verdict.sureness, verdict.guess != label
                )
            if len(tallies.guesses):
                tallies.guesses[crew.rows[index], example] = verdict.guess


@inline
def _add_losses(block: Block, losses: np.ndarray, row: int, tallies: Tallies) -> None:
    sums = tallies.sums
    for loss in range(sums.shape[1]):
        if len(tallies.cells):
            for i in range(block.size):
                sums[row, loss, tallies.cells[block.start + i]] += losses[loss, i]
        else:
            some = doubles(0.0)
            for i in range(0, block.size, LANES):
                some += load(losses, loss * losses.shape[1] + i)
            sums[row, loss, 0] += total(some)
