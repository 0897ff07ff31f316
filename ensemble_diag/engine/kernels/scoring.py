"""The sweep's kernels: score every predictor of a group on one block of examples.

Both return how many rows of `scratch.inexact` they filled. Those examples are left to `rescoring`.
numba compiles each apart for calls with and without `adjustment`, and drops the branch that cannot be taken.
"""

import numpy as np

from ensemble_diag.engine.kernels import pooling as on
from ensemble_diag.engine.kernels.counting import key_of, key_of_sureness
from ensemble_diag.engine.kernels.jit import NO, ONE, YES, ZERO, helper, inline, kernel
from ensemble_diag.engine.kernels.pooling import (
    NOTES,
    READY,
    KernelAdjustment,
    Peak,
    Quad,
    Row,
    Scratch,
    adjust,
    adjust_exactly,
    carry_over,
    find_peak,
    judge,
    last_quad,
    pooled_value,
)
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    doubles,
    first_flag,
    first_lane,
    flags,
    floats,
    fma,
    gather,
    ints,
    item,
    lane_numbers,
    load,
    log,
    maximum,
    minimum,
    prefetch,
    store,
    total,
    where,
)
from ensemble_diag.engine.kernels.tiles import (
    LOG_SUM,
    PRODUCT,
    SUM,
    KernelGroup,
    TiledBlock,
    TileLayout,
    at_label,
    logits_of,
    origin_of,
    prepare,
    row_sum,
    tile_count,
)
from ensemble_diag.engine.tallies import BRIER, ENTROPY, LANES, NLL, RIGHT, TOP5, VOTE_TIE, Tallies, padded

# Past these limits float32 cannot vouch for a row, which then needs float64.
_NEAR_TIE = 2.0**-14  # ten times the error of a pooled value
_LEAST_TOP, _LEAST_REST, _LEAST_TRUE = 1e-12, 1e-25, 1e-14


@kernel
def score_narrow(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    scratch: Scratch,
    tallies: Tallies,
) -> int:
    layout = TileLayout(NO, layout.classes, layout.width, layout.rows)  # a constant, so tests of it fold
    inexact, tiles = ZERO, tile_count(layout, block)
    for tile in range(tiles):
        prepare(layout, block, tile, group.models, group.form, group.power, tallies.labels, scratch.tiles)
    for index in range(len(group.rows)):
        _fetch_outputs(block, item(group.rows, index), tallies.sort_keys, tallies.predictions)
        _take_notes(layout, block, group, index, ZERO, tiles, adjustment, scratch, tallies)
        inexact = _score_notes(layout, block, group.rows, index, scratch, tallies, inexact)
    return inexact


@kernel
def score_wide(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    scratch: Scratch,
    tallies: Tallies,
) -> int:
    layout = TileLayout(YES, layout.classes, layout.width, layout.rows)
    inexact = ZERO
    for tile in range(block.size):
        prepare(layout, block, tile, group.models, group.form, group.power, tallies.labels, scratch.tiles)
        for index in range(len(group.rows)):
            _take_notes(layout, block, group, index, tile, tile + 1, adjustment, scratch, tallies)
    for index in range(len(group.rows)):
        inexact = _score_notes(layout, block, group.rows, index, scratch, tallies, inexact)
    return inexact


@inline
def _fetch_outputs(block: TiledBlock, row: int, keys: np.ndarray, predictions: np.ndarray) -> None:
    """They lie far out in memory, and can arrive while the predictor is pooled."""
    for i in range(block.start, block.start + block.size, LANES):
        if len(keys):
            prefetch(keys, row * keys.shape[1] + i)
        if len(predictions):
            prefetch(predictions, row * predictions.shape[1] + i)


@inline
def _take_notes(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    first: int,
    last: int,
    adjustment: KernelAdjustment | None,
    scratch: Scratch,
    tallies: Tallies,
) -> None:
    """Pool some tiles of one predictor, and note their peaks."""
    tiles, carry, pooled, losses = scratch.tiles, scratch.carry, scratch.pooled, tallies.sums.shape[1]
    route, quad = group.route, last_quad(layout, group, index)
    only_nll = losses == 1 and len(tallies.sort_keys) + len(tallies.predictions) == 0
    for tile in range(first, last):
        if adjustment is None and quad.carried and not group.resumes[index]:
            carry_over(layout, group, index, tiles, tile, carry)
        at, carried_at = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
        # Each call of find_peak has a constant route, and so becomes a loop of its own with no test inside.
        if adjustment is not None:
            adjust(layout, block, group, index, tiles, tile, adjustment, carry, pooled)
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

        place = (tile * len(group.rows) + index) * NOTES if layout.wide else tile * NOTES * LANES
        for note in range(len(peak)):
            put_note(layout, scratch.notes, place, note, peak[note])
        if losses > TOP5:
            source, start = (tiles, at) if adjustment is None else (pooled, 0)
            route_of_source = route if adjustment is None else READY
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
                scratch.notes,
                place,
            )


@inline
def put_note(layout: TileLayout, notes: np.ndarray, place: int, note: int, lanes: Lanes) -> None:
    if layout.wide:
        notes[np.uint64(place + note)] = first_lane(lanes)
    else:
        store(notes, place + note * LANES, lanes)


@helper
def _look_again(
    route: int,
    layout: TileLayout,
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
    put_note(layout, notes, place, on.SURELY_AHEAD, row_sum(layout, doubles(surely)))
    put_note(layout, notes, place, on.MAYBE_AHEAD, row_sum(layout, doubles(maybe)) - 1.0)
    put_note(layout, notes, place, on.SUM_OF_V_LOG_V, row_sum(layout, some))


@inline
def noted(
    layout: TileLayout, notes: np.ndarray, predictors: int, index: int, example: int, note: int
) -> Lanes:
    if layout.wide:
        return gather(notes, index * NOTES + note, (lane_numbers() + example) * (predictors * NOTES))
    return load(notes, example * NOTES + note * LANES)


@inline
def _score_notes(
    layout: TileLayout,
    block: TiledBlock,
    rows: np.ndarray,
    index: int,
    scratch: Scratch,
    tallies: Tallies,
    inexact: int,
) -> int:
    """Turn one predictor's notes into its keys, predictions and losses, sixteen examples at a time."""
    losses, row, wanted = scratch.losses, item(rows, index), tallies.sums.shape[1]
    for i in range(0, block.size, LANES):
        page = layout, scratch.notes, len(rows), index, i
        top, rest, true = noted(*page, on.TOP), noted(*page, on.REST), noted(*page, on.TRUE)
        prediction = ints(noted(*page, on.PREDICTION))
        wrong = prediction != load(tallies.labels, block.start + i)
        scale = 1.0 / (top + rest)
        uncertainty, chance = rest * scale, true * scale
        if len(tallies.sort_keys):
            store(
                tallies.sort_keys,
                row * tallies.sort_keys.shape[1] + block.start + i,
                key_of(uncertainty, wrong),
            )
        if len(tallies.predictions):
            store(tallies.predictions, row * tallies.predictions.shape[1] + block.start + i, prediction)

        # Whether a rank needs float64 does not depend on the label, so that equal rows keep equal codes.
        unranked = (
            (noted(*page, on.SECOND) > top * (1 - _NEAR_TIE)) | (top < _LEAST_TOP) | (rest < _LEAST_REST)
        )
        unscored, real = unranked | (true < _LEAST_TRUE), lane_numbers() < block.size - i
        if wanted > TOP5:
            in_top5 = noted(*page, on.MAYBE_AHEAD) < 5
            unscored = unscored | (in_top5 ^ (noted(*page, on.SURELY_AHEAD) < 5))
            store(losses, TOP5 * layout.rows + i, in_top5 & real & ~unscored)
        if flags(unscored & real):
            entry = scratch.inexact[inexact]
            entry[0], entry[1], entry[2], entry[3] = index, i, flags(unscored & real), flags(unranked)
            inexact += 1

        # Right and sure, both losses are tiny, and are taken from the uncertainty to keep their digits.
        counted = real & ~unscored
        nll = where(chance > 0.999, fma(uncertainty * 0.5, uncertainty, uncertainty), 0.0 - log(chance))
        last = where(wrong, top, rest)
        brier = fma(last, last, noted(*page, on.SQUARES)) * scale * scale
        store(losses, NLL * layout.rows + i, where(counted, nll, 0.0))
        store(
            losses,
            BRIER * layout.rows + i,
            where(counted, where(wrong, brier + fma(chance, -2.0, 1.0), brier), 0.0),
        )
        if wanted > RIGHT:
            store(losses, RIGHT * layout.rows + i, counted & ~wrong)
        if wanted > ENTROPY:
            entropy = log(top + rest) - noted(*page, on.SUM_OF_V_LOG_V) * scale
            store(losses, ENTROPY * layout.rows + i, where(counted, entropy, 0.0))
    add_losses(block.start, block.size, losses, tallies.cells, tallies.masks, tallies.sums[row])
    return inexact


@inline
def add_losses(
    start: int, size: int, losses: np.ndarray, cells: np.ndarray, masks: np.ndarray, sums: np.ndarray
) -> None:
    for loss in range(len(sums)):
        if len(cells):
            for i in range(size):
                weight = item(masks, start + i) if len(masks) else 1.0
                sums[loss, item(cells, start + i)] += losses[loss, i] * weight
            continue
        for cell in range(sums.shape[1]):
            some = doubles(0.0)
            for i in range(0, size, LANES):
                value = load(losses, loss * losses.shape[1] + i)
                some += value * load(masks, cell * masks.shape[1] + start + i) if len(masks) else value
            sums[loss, cell] += total(some)


# Score exactly the examples that the float32 kernels could not vouch for.


@kernel
def rescore(
    block: TiledBlock,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    inexact: np.ndarray,
    room: Row,
    tallies: Tallies,
) -> None:
    cells, masks, sums = tallies.cells, tallies.masks, tallies.sums
    for entry in range(len(inexact) * LANES):
        flagged, lane = inexact[entry // LANES], entry % LANES
        if not flagged[2] >> lane & 1:
            continue
        index, i = flagged[0], flagged[1] + lane
        row, example = group.rows[index], block.start + i
        label = tallies.labels[example]
        verdict = judge(room.logs, adjust_exactly(block, i, group, index, adjustment, room), label)
        wrong = verdict.prediction != label
        losses = verdict.nll, verdict.brier, 1.0 - wrong, 1.0 * (verdict.ahead < 5), verdict.entropy
        for loss in range(sums.shape[1]):
            for mask in range(max(len(masks), 1)):
                weight = masks[mask, example] if len(masks) else 1.0
                sums[row, loss, cells[example] if len(cells) else mask] += losses[loss] * weight
        if flagged[3] >> lane & 1 and len(tallies.sort_keys):
            tallies.sort_keys[row, example] = key_of_sureness(verdict.sureness, wrong)
        if len(tallies.predictions):
            tallies.predictions[row, example] = verdict.prediction


# Votes among the members' own predictions.


def top_classes(
    block: TiledBlock, classes: int, models: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """Each model's own prediction, padded; and a last row of zeros, for the slot that pads a quad."""
    predictions = np.zeros((len(models) + 1, padded(block.size)), np.int32)
    _find_top_classes(block, models, np.zeros(classes) if bias is None else bias, predictions)
    return predictions


@kernel
def _find_top_classes(
    block: TiledBlock, models: np.ndarray, bias: np.ndarray, predictions: np.ndarray
) -> None:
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
