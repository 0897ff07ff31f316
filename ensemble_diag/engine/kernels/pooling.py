"""Pooling an ensemble's members inside the kernels: in float32 for a tile, and in float64 for a single row.

The float32 loop is the inner loop of a sweep. It combines the members four at a time (a *quad*), and its
pooled values are proportional to the probabilities and at most 1.
"""

import math
from typing import NamedTuple

import numpy as np

from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE
from ensemble_diag.engine.kernels.jit import NO, ONE, helper, inline, kernel
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    doubles,
    exp,
    floats,
    fma,
    gather,
    ints,
    item,
    lane_numbers,
    largest,
    load,
    log,
    maximum,
    minimum,
    smallest,
    store,
    total,
    where,
)
from ensemble_diag.engine.kernels.tiles import (
    LOG_SUM,
    LOG_ZERO,
    MIXTURE,
    PRODUCT,
    QUAD,
    STRETCH,
    KernelGroup,
    TiledBlock,
    TileLayout,
    by_example,
    exponentiate,
    logits_of,
    origin_of,
    row_max,
    stretch_end,
    stretches,
)
from ensemble_diag.engine.predictors import Adjustment
from ensemble_diag.engine.tallies import LANES, LOSSES, PROBABILITY_TIE, aligned, codes, pad_examples

READY = -ONE  # This replaces a route when the tile already holds the pooled values.
_NORMAL = 1e-37  # A sum that starts here never passes through subnormal numbers, which are slow.


class Peak(NamedTuple):
    """The summary of a pooled row. The top value is kept apart, so `1 - confidence` stays accurate."""

    top: Lanes
    prediction: Lanes
    second: Lanes
    rest: Lanes  # The sum of all values but the top one.
    squares: Lanes  # The sum of the squares of those values.
    true: Lanes


class Quad(NamedTuple):
    """Four members of an ensemble. `carried` says whether earlier members were pooled into the carry."""

    starts: tuple  # The offsets of the members' tiles from the first tile.
    shares: tuple
    carried: bool


@inline
def _quad_at(layout: TileLayout, group: KernelGroup, member: int, carried: bool) -> Quad:
    slots, shares, stride = group.slots, group.shares, layout.width + LANES
    a, b, c, d = member, member + 1, member + 2, member + 3
    starts = (
        item(slots, a) * stride,
        item(slots, b) * stride,
        item(slots, c) * stride,
        item(slots, d) * stride,
    )
    return Quad(starts, (item(shares, a), item(shares, b), item(shares, c), item(shares, d)), carried)


@inline
def last_quad(layout: TileLayout, group: KernelGroup, index: int) -> Quad:
    last = item(group.offsets, index + 1) - QUAD
    return _quad_at(layout, group, last, last > item(group.offsets, index))


@inline
def _combine_quad(
    multiply: bool, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Lanes:
    """Return one vector of the product or weighted sum of a quad's members and the carry."""
    starts, shares = quad.starts, quad.shares
    a, b = load(tiles, at + starts[0]), load(tiles, at + starts[1])
    c, d = load(tiles, at + starts[2]), load(tiles, at + starts[3])
    value = (
        a * b * c * d if multiply else fma(a, shares[0], fma(b, shares[1], fma(c, shares[2], d * shares[3])))
    )
    if not quad.carried:
        return value
    earlier = floats(load(carry, carried_at))
    return value * earlier if multiply else value + earlier


@helper
def carry_over(
    layout: TileLayout, group: KernelGroup, index: int, tiles: np.ndarray, tile: int, carry: np.ndarray
) -> None:
    """Pool every quad but the last into `carry`, in float64."""
    origin, to = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
    first, multiply = group.offsets[index], group.route == PRODUCT
    for member in range(first, group.offsets[index + 1] - QUAD, QUAD):
        quad = _quad_at(layout, group, member, NO)
        for i in range(0, layout.width + LANES, LANES):
            value = doubles(_combine_quad(multiply, quad, tiles, origin + i, carry, i))
            if member > first:
                value = value * load(carry, to + i) if multiply else value + load(carry, to + i)
            store(carry, to + i, value)


@inline
def pooled_value(
    route: int, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Lanes:
    """Return one vector of pooled values, computed by the given route."""
    if route == READY:
        return load(tiles, at)
    value = _combine_quad(route == PRODUCT, quad, tiles, at, carry, carried_at)
    return exp(value) if route == LOG_SUM else value


@inline
def find_peak(
    route: int, layout: TileLayout, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Peak:
    """Pool one tile and summarise its rows in a single pass over the classes."""
    top = second = rest = squares = floats(0.0)
    place = ints(0)
    for stretch in range(stretches(layout)):
        some_rest, some_squares = floats(0.0), floats(_NORMAL)
        for i in range(stretch * STRETCH, stretch_end(layout, stretch), LANES):
            value = pooled_value(route, quad, tiles, at + i, carry, carried_at + i)
            beaten = minimum(value, top)
            place = where(value > top, i, place)
            top = maximum(value, top)
            second = maximum(beaten, second)
            some_rest += beaten
            some_squares = fma(beaten, beaten, some_squares)
        rest += some_rest
        squares += some_squares
    true = pooled_value(route, quad, tiles, at + layout.width, carry, carried_at + layout.width)
    if not layout.wide:
        return Peak(top, floats(place) * (1 / LANES), second, rest, squares, true)

    # The lanes hold different classes of one example, so their peaks are merged.
    classes, highest = place + lane_numbers(), largest(top)
    prediction = smallest(where(top == highest, classes, layout.width))
    beaten = where(classes == prediction, 0.0, top)
    second, rest = floats(largest(maximum(beaten, second))), floats(total(beaten + rest))
    return Peak(
        floats(highest), floats(prediction), second, rest, floats(total(fma(beaten, beaten, squares))), true
    )


# Pooling one example in float64 and in log space, for the rare row where float32 underflows or nearly ties.

_SMALLEST = 1e-290  # Below this, a float64 sum of probabilities may have lost terms to underflow.


class RowBuffers(NamedTuple):
    """Working arrays for pooling one example in float64."""

    logs: np.ndarray  # The pooled log-probability of each class, up to a constant.
    member: np.ndarray  # One member's unnormalised probability of each class.
    normalisers: np.ndarray  # The log-sum-exp of each member's logits, indexed by slot.

    @classmethod
    def allocate(cls, classes: int, models: int) -> "RowBuffers":
        return cls(np.empty(classes), np.empty(classes), np.empty(models + 1))


class ExactScore(NamedTuple):
    prediction: int
    surprisal: float  # -log(1 - confidence)
    nll: float
    brier: float
    ahead: int  # The number of classes that rank above the true one.
    entropy: float


@helper
def _pool_logits(block: TiledBlock, example: int, group: KernelGroup, index: int, row: RowBuffers) -> None:
    """Fill `row.logs` with the weighted mean of the members' logits."""
    logs, weight = row.logs, 0.0
    for c in range(len(logs)):
        logs[c] = 0.0
    for member in range(group.offsets[index], group.offsets[index + 1]):
        if group.weights[member] > 0:
            weight += group.weights[member]
            z = logits_of(block, len(logs), group.models[group.slots[member]], example)
            for c in range(len(logs)):
                logs[c] += group.weights[member] * z[c]
    for c in range(len(logs)):
        logs[c] /= weight


@helper
def _pool_probs(
    block: TiledBlock, example: int, group: KernelGroup, index: int, beta: float, row: RowBuffers
) -> None:
    """Fill `row.logs` with the log of the weighted sum of the members' `softmax(beta * logits)`."""
    logs, members = row.logs, range(group.offsets[index], group.offsets[index + 1])
    for c in range(len(logs)):
        logs[c] = 0.0
    for member in members:
        if group.weights[member] > 0:
            z = logits_of(block, len(logs), group.models[group.slots[member]], example)
            top, mass = -math.inf, 0.0
            for c in range(len(logs)):
                top = max(top, z[c])
            for c in range(len(logs)):
                row.member[c] = math.exp(beta * (z[c] - top))
                mass += row.member[c]
            for c in range(len(logs)):
                logs[c] += row.member[c] * (group.weights[member] / mass)
            row.normalisers[group.slots[member]] = beta * top + math.log(mass)
    for c in range(len(logs)):
        if logs[c] > _SMALLEST:
            logs[c] = math.log(logs[c])
            continue
        logs[c] = -math.inf
        for member in members:
            if group.weights[member] > 0:
                slot = group.slots[member]
                log_prob = (
                    beta * logits_of(block, len(logs), group.models[slot], example)[c] - row.normalisers[slot]
                )
                logs[c] = np.logaddexp(logs[c], log_prob + math.log(group.weights[member]))


@helper
def pool_exactly(
    block: TiledBlock, example: int, group: KernelGroup, index: int, beta: float, row: RowBuffers
) -> float:
    """Fill `row.logs` at the temperature 1 / beta, and return the tolerance within which two of them tie."""
    tie = 0.0
    if group.poolings[index] == LOGIT_CODE or group.weights[group.offsets[index] + 1] == 0:
        _pool_logits(block, example, group, index, row)
    elif group.poolings[index] == JOINT_CODE:
        _pool_probs(block, example, group, index, beta, row)
        return PROBABILITY_TIE
    else:
        _pool_probs(block, example, group, index, 1.0, row)
        tie = PROBABILITY_TIE
    for c in range(len(row.logs)):
        row.logs[c] *= beta
    return tie * beta


@helper
def _peak(logs: np.ndarray, tie: float) -> tuple[int, float]:
    """Return the top class, and the log-odds of all the other classes against it."""
    prediction, second = 0, -math.inf
    for c in range(1, len(logs)):
        second = max(second, min(logs[c], logs[prediction]))
        if logs[c] > logs[prediction] + tie:
            prediction = c
    rest = 0.0
    for c in range(len(logs)):
        if c != prediction:
            rest += math.exp(logs[c] - second)
    return prediction, second - logs[prediction] + math.log(rest)


@helper
def score_exactly(logs: np.ndarray, tie: float, label: int) -> ExactScore:
    """Score one row of float64 log-scores."""
    prediction, log_odds = _peak(logs, tie)
    log_mass = math.log1p(math.exp(log_odds))
    brier, ahead, entropy = 0.0, 0, 0.0
    for c in range(len(logs)):
        log_prob = logs[c] - logs[prediction] - log_mass
        prob = math.exp(log_prob)
        brier += (math.expm1(log_prob) if c == label else prob) ** 2
        entropy -= prob * log_prob
        ahead += logs[c] >= logs[label] - tie if c < label else logs[c] > logs[label] + tie
    return ExactScore(
        prediction, log_mass - log_odds, logs[prediction] - logs[label] + log_mass, brier, ahead, entropy
    )


@kernel
def write_log_probs(block: TiledBlock, group: KernelGroup, row: RowBuffers, out: np.ndarray) -> None:
    """Fill the block's part of `out` (predictor, example, class) with pooled log-probabilities."""
    for index in range(len(group.rows)):
        for example in range(block.size):
            tie = pool_exactly(block, example, group, index, 1.0, row)
            prediction, log_odds = _peak(row.logs, tie)
            log_mass = math.log1p(math.exp(log_odds))
            log_probs = out[group.rows[index], block.start + example]
            for c in range(len(row.logs)):
                log_probs[c] = row.logs[c] - row.logs[prediction] - log_mass


# Pooling with a temperature and a logit adjustment, which both act on log-probabilities.

_MIN_NORMAL = 1.2e-38  # The smallest normal float32, rounded up.
_MIN_ACCURATE = 1e-32  # Below this, a sum of probabilities may have lost terms to underflow.


class KernelAdjustment(NamedTuple):
    """An `Adjustment` in the form that kernels take."""

    betas: np.ndarray
    taus: np.ndarray
    folds: np.ndarray
    class_offsets: np.ndarray  # The class offsets, shifted so that the largest is 0.
    offset_tile: np.ndarray
    lowest_offset: float

    @classmethod
    def of(
        cls, adjustment: Adjustment | None, layout: TileLayout, n_examples: int
    ) -> "KernelAdjustment | None":
        if adjustment is None:
            return None
        folds = np.zeros(n_examples) if adjustment.folds is None else adjustment.folds
        class_offsets = adjustment.class_offsets - adjustment.class_offsets.max()
        betas, taus = (
            np.array(values, np.float64, order="C") for values in (adjustment.betas, adjustment.taus)
        )
        return cls(
            betas,
            taus,
            pad_examples(folds.astype(np.int32)),
            class_offsets,
            layout.spread(class_offsets, 0),
            class_offsets.min(),
        )


@inline
def scaled_offset(adjustment: KernelAdjustment, tau: Lanes, class_offsets: Lanes) -> Lanes:
    """Return `tau * class_offsets` minus its largest value, so that its exp cannot overflow."""
    return fma(tau, class_offsets, minimum(tau * -adjustment.lowest_offset, 0.0))


@helper
def pool_logs(
    layout: TileLayout,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    carry: np.ndarray,
    logs: np.ndarray,
) -> Lanes:
    """Fill `logs` with pooled log-probabilities, none above 0. Return 1 where a row underflowed, else 0."""
    quad, adding = last_quad(layout, group, index), NO
    at, carried_at = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
    if quad.carried and not group.resumes[index]:
        carry_over(layout, group, index, tiles, tile, carry)
    if group.route == LOG_SUM:
        for i in range(0, layout.width, LANES):
            store(logs, i, _combine_quad(adding, quad, tiles, at + i, carry, carried_at + i))
        return floats(0.0)
    least, filled = floats(1.0), layout.classes if layout.wide else layout.width
    for i in range(0, layout.width, LANES):
        prob = _combine_quad(adding, quad, tiles, at + i, carry, carried_at + i)
        real = lane_numbers() < filled - i
        least = where(real, minimum(prob, least), least)
        store(logs, i, where(real, log(maximum(prob, _MIN_NORMAL)), LOG_ZERO))
    return row_max(layout, floats(least < _MIN_ACCURATE))


@helper
def adjust(
    layout: TileLayout,
    block: TiledBlock,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    adjustment: KernelAdjustment,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Fill `pooled` in proportion to the adjusted probabilities. A row of zeros asks for float64."""
    first = group.rows[index] * adjustment.betas.shape[1]
    folds = by_example(layout, adjustment.folds, block.start, tile)
    beta, tau = floats(gather(adjustment.betas, first, folds)), floats(gather(adjustment.taus, first, folds))
    if group.route == MIXTURE:
        _mix(layout, group, index, tiles, tile, beta, carry, pooled)
        return
    # A probability that underflowed stays negligible, unless a temperature above 1 raises it.
    lost = (pool_logs(layout, group, index, tiles, tile, carry, pooled) > 0.0) & (beta < 1.0)
    for i in range(0, layout.width, LANES):
        value = exp(
            fma(load(pooled, i), beta, scaled_offset(adjustment, tau, load(adjustment.offset_tile, i)))
        )
        store(pooled, i, where(lost, 0.0, value))


@helper
def _mix(
    layout: TileLayout,
    group: KernelGroup,
    index: int,
    tiles: np.ndarray,
    tile: int,
    beta: Lanes,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Fill `pooled` with the mean of the members' probabilities, each at the temperature 1 / beta."""
    for i in range(0, layout.width, LANES):
        store(carry, i, 0.0)
    origin = origin_of(layout, len(group.models) + 1, tile)
    for member in range(group.offsets[index], group.offsets[index + 1]):
        if group.weights[member] > 0:
            at = origin + group.slots[member] * (layout.width + LANES)
            scale = group.shares[member] / exponentiate(
                layout, tiles, at, floats(0.0), beta, pooled, 0, pooled
            )
            for i in range(0, layout.width, LANES):
                store(carry, i, load(carry, i) + doubles(load(pooled, i) * scale))
    for i in range(0, layout.width, LANES):
        store(pooled, i, load(carry, i))


@helper
def adjust_exactly(
    block: TiledBlock,
    example: int,
    group: KernelGroup,
    index: int,
    adjustment: KernelAdjustment | None,
    row: RowBuffers,
) -> float:
    """Do as `pool_exactly` does, with the adjustment of the example's fold."""
    if adjustment is None:
        return pool_exactly(block, example, group, index, 1.0, row)
    place = group.rows[index], adjustment.folds[block.start + example]
    tie = pool_exactly(block, example, group, index, adjustment.betas[place], row)
    for c in range(len(row.logs)):
        row.logs[c] += adjustment.taus[place] * adjustment.class_offsets[c]
    return tie


# Scratch space. Pooling leaves a *summary* of each row, with the fields below, from which it is then scored.

FIELDS = 9
TOP, PREDICTION, SECOND, REST, SQUARES, TRUE, SURELY_AHEAD, MAYBE_AHEAD, SUM_OF_V_LOG_V = codes(FIELDS)


class Scratch(NamedTuple):
    """The working arrays of one thread."""

    tiles: np.ndarray
    carry: np.ndarray  # For each tile, the sum or product over all members but the last four.
    pooled: np.ndarray
    # (tile, field, lane) in the narrow layout; (example, predictor, field) in the wide.
    summaries: np.ndarray
    losses: np.ndarray  # (loss, example)
    # Each row holds a predictor, a first example, the lanes to score again in float64, and the lanes to rank
    # again.
    inexact: np.ndarray
    row: RowBuffers

    @classmethod
    def allocate(cls, layout: TileLayout, models: int, predictors: int) -> "Scratch":
        tiles = layout.tiles * (layout.width + LANES)
        return cls(
            aligned(tiles * (models + 1) + LANES * LANES, np.float32),
            aligned(tiles, np.float64),
            aligned(layout.width + LANES, np.float32),
            aligned(FIELDS * layout.rows * (predictors if layout.wide else 1), np.float32),
            aligned((LOSSES, layout.rows), np.float64),
            np.empty((predictors * layout.rows // LANES, 4), np.int64),
            RowBuffers.allocate(layout.classes, models),
        )
