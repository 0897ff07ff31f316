"""The main kernels of a sweep, which score every predictor of a group on one block of examples.

`score_narrow` and `score_wide` serve the two layouts of `tiles`. Each returns the number of rows of
`scratch.inexact` that it filled, and `rescore` then scores those examples in float64. numba compiles each
kernel separately for calls with and without an `adjustment`, and removes the unused branch.
"""

import numpy as np

from ensemble_diag.engine.kernels import pooling
from ensemble_diag.engine.kernels.counting import key_of, key_of_surprisal
from ensemble_diag.engine.kernels.jit import NO, ONE, YES, ZERO, helper, inline, kernel
from ensemble_diag.engine.kernels.pooling import (
    FIELDS,
    READY,
    KernelAdjustment,
    Peak,
    Quad,
    RowBuffers,
    Scratch,
    adjust,
    adjust_exactly,
    carry_over,
    find_peak,
    last_quad,
    pooled_value,
    score_exactly,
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

# Beyond these limits float32 is not accurate enough, and a row is scored again in float64.
_NEAR_TIE = 2.0**-14  # This is ten times the rounding error of a pooled value.
_MIN_TOP, _MIN_REST, _MIN_TRUE = 1e-12, 1e-25, 1e-14


@kernel
def score_narrow(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    scratch: Scratch,
    tallies: Tallies,
) -> int:
    """Prepare all tiles of the block, and then pool and score one predictor at a time."""
    # With a constant `wide`, the compiler removes the other layout's branches.
    layout = TileLayout(NO, layout.classes, layout.width, layout.rows)
    inexact, tiles = ZERO, tile_count(layout, block)
    for tile in range(tiles):
        prepare(layout, block, tile, group.models, group.form, group.power, tallies.labels, scratch.tiles)
    for index in range(len(group.rows)):
        _prefetch_outputs(block, item(group.rows, index), tallies.sort_keys, tallies.predictions)
        _pool_tiles(layout, block, group, index, ZERO, tiles, adjustment, scratch, tallies)
        inexact = _score_summaries(layout, block, group.rows, index, scratch, tallies, inexact)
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
    """Prepare one example at a time and pool every predictor on it, and then score the summaries."""
    layout = TileLayout(YES, layout.classes, layout.width, layout.rows)
    inexact = ZERO
    for tile in range(block.size):
        prepare(layout, block, tile, group.models, group.form, group.power, tallies.labels, scratch.tiles)
        for index in range(len(group.rows)):
            _pool_tiles(layout, block, group, index, tile, tile + 1, adjustment, scratch, tallies)
    for index in range(len(group.rows)):
        inexact = _score_summaries(layout, block, group.rows, index, scratch, tallies, inexact)
    return inexact


@inline
def _prefetch_outputs(block: TiledBlock, row: int, keys: np.ndarray, predictions: np.ndarray) -> None:
    """Start to fetch a predictor's outputs from main memory while it is being pooled."""
    for i in range(block.start, block.start + block.size, LANES):
        if len(keys):
            prefetch(keys, row * keys.shape[1] + i)
        if len(predictions):
            prefetch(predictions, row * predictions.shape[1] + i)


@inline
def _pool_tiles(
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
    """Pool the tiles from `first` to `last` for one predictor, and store their summaries."""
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
        elif route == SUM and only_nll:  # The probabilities sum to 1, so only the true class is needed.
            true = pooled_value(SUM, quad, tiles, at + layout.width, carry, carried_at + layout.width)
            zero = floats(0.0)
            peak = Peak(true, zero, zero, maximum(1.0 - true, 2 * _MIN_REST), zero, true)
        elif route == SUM:
            peak = find_peak(SUM, layout, quad, tiles, at, carry, carried_at)
        elif route == PRODUCT:
            peak = find_peak(PRODUCT, layout, quad, tiles, at, carry, carried_at)
        else:
            peak = find_peak(LOG_SUM, layout, quad, tiles, at, carry, carried_at)

        place = (tile * len(group.rows) + index) * FIELDS if layout.wide else tile * FIELDS * LANES
        for field in range(len(peak)):
            store_summary(layout, scratch.summaries, place, field, peak[field])
        if losses > TOP5:
            values, start, how = (tiles, at, route) if adjustment is None else (pooled, ZERO, READY)
            extra = _rank_and_entropy(how, layout, quad, values, start, carry, carried_at, peak.true, losses)
            for field in range(len(extra)):
                store_summary(layout, scratch.summaries, place, len(peak) + field, extra[field])


@inline
def store_summary(layout: TileLayout, summaries: np.ndarray, place: int, field: int, lanes: Lanes) -> None:
    if layout.wide:
        summaries[np.uint64(place + field)] = first_lane(lanes)
    else:
        store(summaries, place + field * LANES, lanes)


@helper
def _rank_and_entropy(
    route: int,
    layout: TileLayout,
    quad: Quad,
    tiles: np.ndarray,
    at: int,
    carry: np.ndarray,
    carried_at: int,
    true: Lanes,
    losses: int,
) -> tuple[Lanes, Lanes, Lanes]:
    """Compute the summary fields for top-5 accuracy and entropy in a second pass over a tile.

    They are a lower and an upper bound on the number of classes above the true one, and the sum of v *
    log(v).
    """
    above, below = true * (1 + _NEAR_TIE), true * (1 - _NEAR_TIE)
    surely, maybe, some = floats(0.0), floats(0.0), doubles(0.0)
    for i in range(0, layout.width, LANES):
        value = pooled_value(route, quad, tiles, at + i, carry, carried_at + i)
        surely, maybe = where(value > above, surely + 1.0, surely), where(value >= below, maybe + 1.0, maybe)
        if losses > ENTROPY:
            some += doubles(value * log(maximum(value, _MIN_REST)))
    return row_sum(layout, doubles(surely)), row_sum(layout, doubles(maybe)) - 1.0, row_sum(layout, some)


@inline
def load_summary(
    layout: TileLayout, summaries: np.ndarray, predictors: int, index: int, example: int, field: int
) -> Lanes:
    if layout.wide:
        return gather(summaries, index * FIELDS + field, (lane_numbers() + example) * (predictors * FIELDS))
    return load(summaries, example * FIELDS + field * LANES)


@inline
def _score_summaries(
    layout: TileLayout,
    block: TiledBlock,
    rows: np.ndarray,
    index: int,
    scratch: Scratch,
    tallies: Tallies,
    inexact: int,
) -> int:
    """Turn one predictor's summaries into its keys, predictions and losses, a vector at a time."""
    losses, row, wanted = scratch.losses, item(rows, index), tallies.sums.shape[1]
    keys, predictions = tallies.sort_keys, tallies.predictions
    for i in range(0, block.size, LANES):
        source = layout, scratch.summaries, len(rows), index, i
        top, rest, true = (
            load_summary(*source, pooling.TOP),
            load_summary(*source, pooling.REST),
            load_summary(*source, pooling.TRUE),
        )
        prediction = ints(load_summary(*source, pooling.PREDICTION))
        wrong = prediction != load(tallies.labels, block.start + i)
        scale = 1.0 / (top + rest)
        uncertainty, true_prob = rest * scale, true * scale
        if len(keys):
            store(keys, row * keys.shape[1] + block.start + i, key_of(uncertainty, wrong))
        if len(predictions):
            store(predictions, row * predictions.shape[1] + block.start + i, prediction)

        # Whether a rank needs float64 does not depend on the label, so that equal rows keep equal codes.
        near_tie = load_summary(*source, pooling.SECOND) > top * (1 - _NEAR_TIE)
        unranked = near_tie | (top < _MIN_TOP) | (rest < _MIN_REST)
        unscored, real = unranked | (true < _MIN_TRUE), lane_numbers() < block.size - i
        if wanted > TOP5:
            in_top5 = load_summary(*source, pooling.MAYBE_AHEAD) < 5
            unscored = unscored | (in_top5 ^ (load_summary(*source, pooling.SURELY_AHEAD) < 5))
            store(losses, TOP5 * layout.rows + i, in_top5 & real & ~unscored)
        if flags(unscored & real):
            entry = scratch.inexact[inexact]
            entry[0], entry[1], entry[2], entry[3] = index, i, flags(unscored & real), flags(unranked)
            inexact += 1

        # For a confident, correct prediction both losses are tiny. Computing them from the uncertainty avoids
        # cancellation.
        counted = real & ~unscored
        nll = where(true_prob > 0.999, fma(uncertainty * 0.5, uncertainty, uncertainty), 0.0 - log(true_prob))
        last = where(wrong, top, rest)
        brier = fma(last, last, load_summary(*source, pooling.SQUARES)) * scale * scale
        store(losses, NLL * layout.rows + i, where(counted, nll, 0.0))
        brier = where(wrong, brier + fma(true_prob, -2.0, 1.0), brier)
        store(losses, BRIER * layout.rows + i, where(counted, brier, 0.0))
        if wanted > RIGHT:
            store(losses, RIGHT * layout.rows + i, counted & ~wrong)
        if wanted > ENTROPY:
            entropy = log(top + rest) - load_summary(*source, pooling.SUM_OF_V_LOG_V) * scale
            store(losses, ENTROPY * layout.rows + i, where(counted, entropy, 0.0))
    add_losses(block.start, block.size, losses, tallies.cells, tallies.masks, tallies.sums[row])
    return inexact


@inline
def add_losses(
    start: int, size: int, losses: np.ndarray, cells: np.ndarray, masks: np.ndarray, sums: np.ndarray
) -> None:
    """Add a block's (loss, example) values to one predictor's (loss, cell) sums."""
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


# Scoring in float64 the examples for which float32 was not accurate enough.


@kernel
def rescore(
    block: TiledBlock,
    group: KernelGroup,
    adjustment: KernelAdjustment | None,
    inexact: np.ndarray,
    buffers: RowBuffers,
    tallies: Tallies,
) -> None:
    """Score the examples that `inexact` lists in float64, and add them to the tallies."""
    cells, masks, sums = tallies.cells, tallies.masks, tallies.sums
    for entry in range(len(inexact) * LANES):
        flagged, lane = inexact[entry // LANES], entry % LANES
        if not flagged[2] >> lane & 1:
            continue
        index, i = flagged[0], flagged[1] + lane
        row, example = group.rows[index], block.start + i
        label = tallies.labels[example]
        exact = score_exactly(
            buffers.logs, adjust_exactly(block, i, group, index, adjustment, buffers), label
        )
        wrong = exact.prediction != label
        losses = exact.nll, exact.brier, 1.0 - wrong, 1.0 * (exact.ahead < 5), exact.entropy
        for loss in range(sums.shape[1]):
            for mask in range(max(len(masks), 1)):
                weight = masks[mask, example] if len(masks) else 1.0
                sums[row, loss, cells[example] if len(cells) else mask] += losses[loss] * weight
        if flagged[3] >> lane & 1 and len(tallies.sort_keys):
            tallies.sort_keys[row, example] = key_of_surprisal(exact.surprisal, wrong)
        if len(tallies.predictions):
            tallies.predictions[row, example] = exact.prediction


# Majority votes among the members' own predictions.


def top_classes(
    block: TiledBlock, classes: int, models: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    """Return each model's padded predictions, and a last row of zeros for the slot that pads a quad."""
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
            # Usually the first member's class has an outright majority, and no count is needed.
            first_choice = load(ballots, group.slots[first] * ballots.shape[1] + i)
            lead = doubles(0.0)
            for member in range(first, last):
                agrees = load(ballots, group.slots[member] * ballots.shape[1] + i) == first_choice
                lead += where(agrees, doubles(group.weights[member]), -group.weights[member])
            store(predictions, row * predictions.shape[1] + start + i, first_choice)
            contested = flags((lead < 1e-6) & (lane_numbers() < size - i))
            while contested:
                example = i + first_flag(contested)
                contested &= contested - 1
                predictions[row, start + example] = _count_votes(
                    ballots, example, group, first, last, support
                )


@helper
def _count_votes(
    ballots: np.ndarray, example: int, group: KernelGroup, first: int, last: int, support: np.ndarray
) -> int:
    """Return the class with the most weight on one example, and leave `support` zeroed."""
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


# The NLL of a prob pool with each model added to it, for greedy selection.


@kernel
def sum_log_mixtures(true_probs: np.ndarray, pool: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with `log(pool + true_probs) @ weights`. The examples must fill whole vectors."""
    for model in range(len(true_probs)):
        some = doubles(0.0)
        for i in range(0, len(pool), LANES):
            some += doubles(log(load(true_probs, model * len(pool) + i) + load(pool, i)) * load(weights, i))
        out[model] = total(some)
