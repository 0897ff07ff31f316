"""The sweep's kernels: score every predictor of a crew on one block of examples.

Both return how many rows of `desk.doubts` they filled. Those examples are left to `rescoring`.
numba compiles each apart for calls with and without `tuning`, and drops the branch that cannot be taken.
"""

import numpy as np

from ensemble_diag.engine import desk as on
from ensemble_diag.engine.desk import BRIER, ENTROPY, NLL, NOTES, RIGHT, TOP5, Desk, Tallies
from ensemble_diag.engine.elementary import log
from ensemble_diag.engine.jit import NO, ONE, YES, ZERO, helper, inline, kernel
from ensemble_diag.engine.keys import key_of
from ensemble_diag.engine.lanes import (
    LANES,
    Lanes,
    doubles,
    first_lane,
    flags,
    floats,
    fma,
    gather,
    ints,
    item,
    lane_numbers,
    load,
    maximum,
    prefetch,
    store,
    total,
    where,
)
from ensemble_diag.engine.pooling import READY, Peak, Quad, carry_over, find_peak, last_quad, pooled_value
from ensemble_diag.engine.routes import LOG_SUM, PRODUCT, SUM, Crew
from ensemble_diag.engine.tiles import Block, Layout, at_label, origin_of, prepare, row_sum, tile_count
from ensemble_diag.engine.tuning import Tuning, adjust

# A row is in doubt when float32 cannot vouch for it.
_NEAR_TIE = 2.0**-14  # ten times the error of a pooled value
_LEAST_TOP, _LEAST_REST, _LEAST_TRUE = 1e-12, 1e-25, 1e-14


@kernel
def score_narrow(
    layout: Layout, block: Block, crew: Crew, tuning: Tuning | None, desk: Desk, tallies: Tallies
) -> int:
    layout = Layout(NO, layout.classes, layout.width, layout.rows)  # a constant, so tests of it fold
    doubts, tiles = ZERO, tile_count(layout, block)
    for tile in range(tiles):
        prepare(layout, block, tile, crew.models, crew.form, crew.power, tallies.labels, desk.tiles)
    for index in range(len(crew.rows)):
        _fetch_outputs(block, item(crew.rows, index), tallies.keys, tallies.guesses)
        _take_notes(layout, block, crew, index, ZERO, tiles, tuning, desk, tallies)
        doubts = _score_notes(layout, block, crew.rows, index, desk, tallies, doubts)
    return doubts


@kernel
def score_wide(
    layout: Layout, block: Block, crew: Crew, tuning: Tuning | None, desk: Desk, tallies: Tallies
) -> int:
    layout = Layout(YES, layout.classes, layout.width, layout.rows)
    doubts = ZERO
    for tile in range(block.size):
        prepare(layout, block, tile, crew.models, crew.form, crew.power, tallies.labels, desk.tiles)
        for index in range(len(crew.rows)):
            _take_notes(layout, block, crew, index, tile, tile + 1, tuning, desk, tallies)
    for index in range(len(crew.rows)):
        doubts = _score_notes(layout, block, crew.rows, index, desk, tallies, doubts)
    return doubts


@inline
def _fetch_outputs(block: Block, row: int, keys: np.ndarray, guesses: np.ndarray) -> None:
    """They lie far out in memory, and can arrive while the predictor is pooled."""
    for i in range(block.start, block.start + block.size, LANES):
        if len(keys):
            prefetch(keys, row * keys.shape[1] + i)
        if len(guesses):
            prefetch(guesses, row * guesses.shape[1] + i)


@inline
def _take_notes(
    layout: Layout,
    block: Block,
    crew: Crew,
    index: int,
    first: int,
    last: int,
    tuning: Tuning | None,
    desk: Desk,
    tallies: Tallies,
) -> None:
    """Pool some tiles of one predictor, and note their peaks."""
    tiles, carry, pooled, losses = desk.tiles, desk.carry, desk.pooled, tallies.sums.shape[1]
    route, quad = crew.route, last_quad(layout, crew, index)
    only_nll = losses == 1 and len(tallies.keys) + len(tallies.guesses) == 0
    for tile in range(first, last):
        if tuning is None and quad.carried and not crew.resumes[index]:
            carry_over(layout, crew, index, tiles, tile, carry)
        at, carried_at = origin_of(layout, len(crew.models) + 1, tile), origin_of(layout, ONE, tile)
        # Each call of find_peak has a constant route, and so becomes a loop of its own with no test inside.
        if tuning is not None:
            adjust(layout, block, crew, index, tiles, tile, tuning, carry, pooled)
            store(pooled, layout.width, at_label(layout, pooled, ZERO, tallies.labels, block.start, tile))
            peak = find_peak(READY, layout, quad, pooled, ZERO, carry, carried_at)
        elif route == SUM and only_nll:  # the probabilities sum to 1, so the true class tells all
            true, zero = (
                pooled_value(SUM, quad, tiles, at + layout.width, carry, carried_at + layout.width),
                floats(0.0),
            )
            peak = Peak(true, zero, zero, maximum(1.0 - true, 2 * _LEAST_REST), zero, true)
        elif route == SUM:
            peak = find_peak(SUM, layout, quad, tiles, at, carry, carried_at)
        elif route == PRODUCT:
            peak = find_peak(PRODUCT, layout, quad, tiles, at, carry, carried_at)
        else:
            peak = find_peak(LOG_SUM, layout, quad, tiles, at, carry, carried_at)

        place = (tile * len(crew.rows) + index) * NOTES if layout.wide else tile * NOTES * LANES
        for note in range(len(peak)):
            _note(layout, desk.notes, place, note, peak[note])
        if losses > TOP5:
            source, start = (tiles, at) if tuning is None else (pooled, 0)
            route_of_source = route if tuning is None else READY
            _look_again(
                route_of_source,
                layout,
                quad,
                source,
                start,
                carry,
                carried_at,
                peak.true,
                losses,
                desk.notes,
                place,
            )


@inline
def _note(layout: Layout, notes: np.ndarray, place: int, note: int, lanes: Lanes) -> None:
    if layout.wide:
        notes[np.uint64(place + note)] = first_lane(lanes)
    else:
        store(notes, place + note * LANES, lanes)


@helper
def _look_again(
    route: int,
    layout: Layout,
    quad: Quad,
    tiles: np.ndarray,
    at: int,
    carry: np.ndarray,
    carried_at: int,
    true: Lanes,
    losses: int,
    notes: np.ndarray,
    place: int,
) -> None:
    """A second pass over a tile, for what few metrics need: the true class's rank, and the entropy."""
    above, below = true * (1 + _NEAR_TIE), true * (1 - _NEAR_TIE)
    surely, maybe, some = floats(0.0), floats(0.0), doubles(0.0)
    for i in range(0, layout.width, LANES):
        value = pooled_value(route, quad, tiles, at + i, carry, carried_at + i)
        surely, maybe = where(value > above, surely + 1.0, surely), where(value >= below, maybe + 1.0, maybe)
        if losses > ENTROPY:
            some += doubles(value * log(maximum(value, _LEAST_REST)))
    _note(layout, notes, place, on.SURELY_AHEAD, row_sum(layout, doubles(surely)))
    _note(layout, notes, place, on.MAYBE_AHEAD, row_sum(layout, doubles(maybe)) - 1.0)
    _note(layout, notes, place, on.SUM_OF_V_LOG_V, row_sum(layout, some))


@inline
def _noted(layout: Layout, notes: np.ndarray, predictors: int, index: int, example: int, note: int) -> Lanes:
    if layout.wide:
        return gather(notes, index * NOTES + note, (lane_numbers() + example) * (predictors * NOTES))
    return load(notes, example * NOTES + note * LANES)


@inline
def _score_notes(
    layout: Layout, block: Block, rows: np.ndarray, index: int, desk: Desk, tallies: Tallies, doubts: int
) -> int:
    """Turn one predictor's notes into its keys, guesses and losses, sixteen examples at a time."""
    losses, row, wanted = desk.losses, item(rows, index), tallies.sums.shape[1]
    for i in range(0, block.size, LANES):
        page = layout, desk.notes, len(rows), index, i
        top, rest, true = _noted(*page, on.TOP), _noted(*page, on.REST), _noted(*page, on.TRUE)
        guess = ints(_noted(*page, on.GUESS))
        wrong = guess != load(tallies.labels, block.start + i)
        scale = 1.0 / (top + rest)
        doubt, chance = rest * scale, true * scale
        if len(tallies.keys):
            store(tallies.keys, row * tallies.keys.shape[1] + block.start + i, key_of(doubt, wrong))
        if len(tallies.guesses):
            store(tallies.guesses, row * tallies.guesses.shape[1] + block.start + i, guess)

        # The doubt about a rank knows no label, so that equal rows keep equal codes.
        unranked = (
            (_noted(*page, on.SECOND) > top * (1 - _NEAR_TIE)) | (top < _LEAST_TOP) | (rest < _LEAST_REST)
        )
        unscored, real = unranked | (true < _LEAST_TRUE), lane_numbers() < block.size - i
        if wanted > TOP5:
            in_top5 = _noted(*page, on.MAYBE_AHEAD) < 5
            unscored = unscored | (in_top5 ^ (_noted(*page, on.SURELY_AHEAD) < 5))
            store(losses, TOP5 * layout.rows + i, in_top5 & real & ~unscored)
        if flags(unscored & real):
            entry = desk.doubts[doubts]
            entry[0], entry[1], entry[2], entry[3] = index, i, flags(unscored & real), flags(unranked)
            doubts += 1

        # Right and sure, both losses are tiny, and are taken from the doubt to keep their digits.
        counted = real & ~unscored
        nll = where(chance > 0.999, fma(doubt * 0.5, doubt, doubt), 0.0 - log(chance))
        last = where(wrong, top, rest)
        brier = fma(last, last, _noted(*page, on.SQUARES)) * scale * scale
        store(losses, NLL * layout.rows + i, where(counted, nll, 0.0))
        store(
            losses,
            BRIER * layout.rows + i,
            where(counted, where(wrong, brier + fma(chance, -2.0, 1.0), brier), 0.0),
        )
        if wanted > RIGHT:
            store(losses, RIGHT * layout.rows + i, counted & ~wrong)
        if wanted > ENTROPY:
            entropy = log(top + rest) - _noted(*page, on.SUM_OF_V_LOG_V) * scale
            store(losses, ENTROPY * layout.rows + i, where(counted, entropy, 0.0))
    _add_losses(block.start, block.size, losses, tallies.cells, tallies.masks, tallies.sums[row])
    return doubts


@inline
def _add_losses(
    start: int, size: int, losses: np.ndarray, cells: np.ndarray, masks: np.ndarray, sums: np.ndarray
) -> None:
    for loss in range(len(sums)):
        if len(cells):
            for i in range(size):
                sums[loss, item(cells, start + i)] += losses[loss, i]
            continue
        for cell in range(sums.shape[1]):
            some = doubles(0.0)
            for i in range(0, size, LANES):
                value = load(losses, loss * losses.shape[1] + i)
                some += value * load(masks, cell * masks.shape[1] + start + i) if len(masks) else value
            sums[loss, cell] += total(some)
