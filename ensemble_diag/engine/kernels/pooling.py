"""The inner loop: pool one tile of an ensemble's members, in float32.

Pooled values are proportional to the probabilities, and at most 1.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.kernels.routes import LOG_SUM, PRODUCT, QUAD, KernelGroup
from ensemble_diag.engine.kernels.tiles import STRETCH, TileLayout, origin_of, stretch_end, stretches
from ensemble_diag.engine.simd.elementary import exp
from ensemble_diag.engine.simd.jit import NO, ONE, helper, inline
from ensemble_diag.engine.simd.lanes import (
    LANES,
    Lanes,
    doubles,
    floats,
    fma,
    ints,
    item,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    store,
    total,
    where,
)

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
