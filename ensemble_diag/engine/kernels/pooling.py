"""The inner loop: pool one tile of an ensemble's members, in float32.

Pooled values are proportional to the probabilities, and at most 1.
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
    MIXTURE,
    NEVER,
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

READY = -ONE  # in place of a route: the tile holds the pooled values already
_NORMAL = 1e-37  # a sum that starts here never passes through subnormal numbers, which are slow


class Peak(NamedTuple):
    """What the metrics need of a pooled row. The top stands apart, so `1 - confidence` never cancels."""

    top: Lanes
    prediction: Lanes
    second: Lanes
    rest: Lanes  # the sum of all but the top
    squares: Lanes  # and the sum of their squares
    true: Lanes


class Quad(NamedTuple):
    """Four members, and whether others were pooled before them."""

    starts: tuple  # of their tiles, from the origin
    shares: tuple
    carried: bool


@inline
def quad_at(layout: TileLayout, group: KernelGroup, member: int, carried: bool) -> Quad:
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
    return quad_at(layout, group, last, last > item(group.offsets, index))


@inline
def combined(
    multiply: bool, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Lanes:
    """One vector of the product or the weighted sum."""
    starts, shares = quad.starts, quad.shares
    a, b = load(tiles, at + starts[0]), load(tiles, at + starts[1])
    c, d = load(tiles, at + starts[2]), load(tiles, at + starts[3])
    value = (
        a * b * c * d if multiply else fma(a, shares[0], fma(b, shares[1], fma(c, shares[2], d * shares[3])))
    )
    if quad.carried:
        return (
            value * floats(load(carry, carried_at)) if multiply else value + floats(load(carry, carried_at))
        )
    return value


@helper
def carry_over(
    layout: TileLayout, group: KernelGroup, index: int, tiles: np.ndarray, tile: int, carry: np.ndarray
) -> None:
    """Pool every quad but the last into `carry`, in float64."""
    origin, to = origin_of(layout, len(group.models) + 1, tile), origin_of(layout, ONE, tile)
    first, multiply = group.offsets[index], group.route == PRODUCT
    for member in range(first, group.offsets[index + 1] - QUAD, QUAD):
        quad = quad_at(layout, group, member, NO)
        for i in range(0, layout.width + LANES, LANES):
            value = doubles(combined(multiply, quad, tiles, origin + i, carry, i))
            if member > first:
                value = value * load(carry, to + i) if multiply else value + load(carry, to + i)
            store(carry, to + i, value)


@inline
def pooled_value(
    route: int, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Lanes:
    if route == READY:
        return load(tiles, at)
    value = combined(route == PRODUCT, quad, tiles, at, carry, carried_at)
    return exp(value) if route == LOG_SUM else value


@inline
def find_peak(
    route: int, layout: TileLayout, quad: Quad, tiles: np.ndarray, at: int, carry: np.ndarray, carried_at: int
) -> Peak:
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


# One example in float64 and log space, for the rare row where float32 underflows or nearly ties.

_SMALLEST = 1e-290


class Row(NamedTuple):
    """Room to work on one example."""

    logs: np.ndarray  # by class: the pooled log-probabilities, up to a constant
    member: np.ndarray  # by class
    normalisers: np.ndarray  # by slot

    @classmethod
    def allocate(cls, classes: int, models: int) -> "Row":
        return cls(np.empty(classes), np.empty(classes), np.empty(models + 1))


class ExactScore(NamedTuple):
    prediction: int
    sureness: float  # -log(1 - confidence)
    nll: float
    brier: float
    ahead: int  # classes ranked before the true one
    entropy: float


@helper
def _pool_logits(block: TiledBlock, example: int, group: KernelGroup, index: int, row: Row) -> None:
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
    block: TiledBlock, example: int, group: KernelGroup, index: int, beta: float, row: Row
) -> None:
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
    block: TiledBlock, example: int, group: KernelGroup, index: int, beta: float, row: Row
) -> float:
    """Fill `row.logs` at the temperature 1 / beta, and return the distance within which two of them tie."""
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
    """The top class, and the log of the other classes' odds against it."""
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
def judge(logs: np.ndarray, tie: float, label: int) -> ExactScore:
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
def write_log_probs(block: TiledBlock, group: KernelGroup, row: Row, out: np.ndarray) -> None:
    """Fill the block's part of `out` (predictor, example, class) with pooled log-probabilities."""
    for index in range(len(group.rows)):
        for example in range(block.size):
            tie = pool_exactly(block, example, group, index, 1.0, row)
            prediction, log_odds = _peak(row.logs, tie)
            log_mass = math.log1p(math.exp(log_odds))
            for c in range(len(row.logs)):
                out[group.rows[index], block.start + example, c] = (
                    row.logs[c] - row.logs[prediction] - log_mass
                )


# Pooling with a temperature and a logit adjustment, which both act on log-probabilities.

_LEAST_NORMAL = 1.2e-38
_LEAST_TRUSTED = 1e-32  # below this, a sum of probabilities may have lost terms to underflow


class KernelAdjustment(NamedTuple):
    """An `Adjustment` as kernels take it."""

    betas: np.ndarray
    taus: np.ndarray
    folds: np.ndarray
    tilt: np.ndarray  # shifted to end at 0
    tilt_tile: np.ndarray
    lowest_tilt: float

    @classmethod
    def of(
        cls, adjustment: Adjustment | None, layout: TileLayout, n_examples: int
    ) -> "KernelAdjustment | None":
        if adjustment is None:
            return None
        folds = np.zeros(n_examples) if adjustment.folds is None else adjustment.folds
        tilt = adjustment.tilt - adjustment.tilt.max()
        betas, taus = (
            np.array(values, np.float64, order="C") for values in (adjustment.betas, adjustment.taus)
        )
        return cls(
            betas, taus, pad_examples(folds.astype(np.int32)), tilt, layout.spread(tilt, 0), tilt.min()
        )


@inline
def tilted(adjustment: KernelAdjustment, tau: Lanes, tilt: Lanes) -> Lanes:
    """`tau * tilt`, less its largest value, so that exp cannot overflow."""
    return fma(tau, tilt, minimum(tau * -adjustment.lowest_tilt, 0.0))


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
            store(logs, i, combined(adding, quad, tiles, at + i, carry, carried_at + i))
        return floats(0.0)
    least, filled = floats(1.0), layout.classes if layout.wide else layout.width
    for i in range(0, layout.width, LANES):
        prob, real = combined(adding, quad, tiles, at + i, carry, carried_at + i), lane_numbers() < filled - i
        least = where(real, minimum(prob, least), least)
        store(logs, i, where(real, log(maximum(prob, _LEAST_NORMAL)), NEVER))
    return row_max(layout, floats(least < _LEAST_TRUSTED))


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
    """Fill `pooled` in proportion to the adjusted probabilities, or with 0 to ask for the exact path."""
    first, folds = (
        group.rows[index] * adjustment.betas.shape[1],
        by_example(layout, adjustment.folds, block.start, tile),
    )
    beta, tau = floats(gather(adjustment.betas, first, folds)), floats(gather(adjustment.taus, first, folds))
    if group.route == MIXTURE:
        _mix(layout, group, index, tiles, tile, beta, carry, pooled)
        return
    # What underflowed stays negligible, unless a high temperature lifts it.
    lost = (pool_logs(layout, group, index, tiles, tile, carry, pooled) > 0.0) & (beta < 1.0)
    for i in range(0, layout.width, LANES):
        value = exp(fma(load(pooled, i), beta, tilted(adjustment, tau, load(adjustment.tilt_tile, i))))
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
    row: Row,
) -> float:
    """As `pool_exactly`, with the adjustment of the example's fold."""
    if adjustment is None:
        return pool_exactly(block, example, group, index, 1.0, row)
    place = group.rows[index], adjustment.folds[block.start + example]
    tie = pool_exactly(block, example, group, index, adjustment.betas[place], row)
    for c in range(len(row.logs)):
        row.logs[c] += adjustment.taus[place] * adjustment.tilt[c]
    return tie


# Each thread's scratch space.

NOTES = 9
TOP, PREDICTION, SECOND, REST, SQUARES, TRUE, SURELY_AHEAD, MAYBE_AHEAD, SUM_OF_V_LOG_V = codes(NOTES)


class Scratch(NamedTuple):
    tiles: np.ndarray
    carry: np.ndarray  # a sum or product over all but the last four members, for each tile
    pooled: np.ndarray
    notes: np.ndarray  # what pooling found: (note, example) if narrow, (example, predictor, note) if wide
    losses: np.ndarray  # (loss, example)
    inexact: np.ndarray  # rows of predictor, first example, lanes to score again, and lanes to rank again
    row: Row

    @classmethod
    def allocate(cls, layout: TileLayout, models: int, predictors: int) -> "Scratch":
        tiles = layout.tiles * (layout.width + LANES)
        return cls(
            aligned(tiles * (models + 1) + LANES * LANES, np.float32),
            aligned(tiles, np.float64),
            aligned(layout.width + LANES, np.float32),
            aligned(NOTES * layout.rows * (predictors if layout.wide else 1), np.float32),
            aligned((LOSSES, layout.rows), np.float64),
            np.empty((predictors * layout.rows // LANES, 4), np.int64),
            Row.allocate(layout.classes, models),
        )
