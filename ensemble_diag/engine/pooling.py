"""The inner loop: pool one tile of an ensemble's members, in float32.

Pooled values are proportional to the probabilities, and at most 1.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag.engine.elementary import exp
from ensemble_diag.engine.jit import inline
from ensemble_diag.engine.lanes import (
    LANES,
    Lanes,
    aligned,
    doubles,
    floats,
    fma,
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
from ensemble_diag.engine.routes import LOG_SUM, PRODUCT, QUAD, Crew
from ensemble_diag.engine.tiles import STRETCH, Layout

READY = -1  # in place of a route: the pooled values are already there
_NORMAL = 1e-37  # a sum that starts here never passes through subnormal numbers, which are slow


class Peak(NamedTuple):
    """What the metrics need of a pooled row. The top stands apart, so `1 - confidence` never cancels."""

    top: Lanes
    guess: Lanes
    second: Lanes
    rest: Lanes  # the sum of all but the top
    squares: Lanes  # and the sum of their squares


class Pending(NamedTuple):
    """The last quad of a predictor, and whether and where the others are carried."""

    quad: tuple
    carried: bool
    at: int


def carry_for(layout: Layout) -> np.ndarray:
    """Room for `carry_over`. Narrow tiles take turns within a predictor, so each has its own."""
    return aligned(layout.width * (1 if layout.wide else layout.tiles), np.float64)


@inline
def _quad(crew: Crew, member: int, origin: int, width: int) -> tuple:
    """Where the tiles of four members start, and their shares."""
    slots, shares = crew.slots, crew.shares
    return (
        (
            origin + slots[member] * width,
            origin + slots[member + 1] * width,
            origin + slots[member + 2] * width,
            origin + slots[member + 3] * width,
        ),
        (shares[member], shares[member + 1], shares[member + 2], shares[member + 3]),
    )


@inline
def _combine(route: int, tiles: np.ndarray, quad: tuple, i: int) -> Lanes:
    at, share = quad
    a, b, c, d = (
        load(tiles, at[0] + i),
        load(tiles, at[1] + i),
        load(tiles, at[2] + i),
        load(tiles, at[3] + i),
    )
    if route == PRODUCT:
        return (a * b) * (c * d)
    return fma(a, share[0], fma(b, share[1], fma(c, share[2], d * share[3])))


@inline
def _join(route: int, left: Lanes, right: Lanes) -> Lanes:
    return left * right if route == PRODUCT else left + right


@inline
def carry_over(
    route: int, layout: Layout, crew: Crew, index: int, tiles: np.ndarray, tile: int, carry: np.ndarray
) -> Pending:
    """Pool every quad but the last into `carry`, in float64, unless the predictor before has done so."""
    origin, at = tile * (len(crew.models) + 1) * layout.width, 0 if layout.wide else tile * layout.width
    first, last = crew.offsets[index], crew.offsets[index + 1] - QUAD
    for member in range(last if crew.resumes[index] else first, last, QUAD):
        quad = _quad(crew, member, origin, layout.width)
        for i in range(0, layout.width, LANES):
            value = doubles(_combine(route, tiles, quad, i))
            store(carry, at + i, value if member == first else _join(route, value, load(carry, at + i)))
    return Pending(_quad(crew, last, origin, layout.width), last > first, at)


@inline
def combined(route: int, pending: Pending, tiles: np.ndarray, carry: np.ndarray, i: int) -> Lanes:
    """One vector of the sum or product over all members."""
    value = _combine(route, tiles, pending.quad, i)
    return _join(route, value, floats(load(carry, pending.at + i))) if pending.carried else value


@inline
def pool(
    route: int,
    layout: Layout,
    crew: Crew,
    index: int,
    tiles: np.ndarray,
    tile: int,
    carry: np.ndarray,
    pooled: np.ndarray,
) -> Peak:
    """Pool a tile of the crew's predictor `index` into `pooled`, finding its peak on the way."""
    if route != READY:
        pending = carry_over(route, layout, crew, index, tiles, tile, carry)
    top = guess = second = rest = squares = step = floats(0.0)
    for stretch in range(0, layout.width, STRETCH):
        some_rest, some_squares = floats(0.0), floats(_NORMAL)
        for i in range(stretch, min(stretch + STRETCH, layout.width), LANES):
            value = load(pooled, i) if route == READY else combined(route, pending, tiles, carry, i)
            if route == LOG_SUM:
                value = exp(value)
            store(pooled, i, value)
            beaten = minimum(value, top)
            guess = where(value > top, step, guess)
            top = maximum(value, top)
            second = maximum(beaten, second)
            some_rest += beaten
            some_squares = fma(beaten, beaten, some_squares)
            step += 1.0
        rest += some_rest
        squares += some_squares
    peak = Peak(top, guess, second, rest, squares)
    return _across_lanes(peak) if layout.wide else peak


@inline
def _across_lanes(peak: Peak) -> Peak:
    """Merge the peaks of lanes that hold different classes of one example."""
    top = floats(largest(peak.top))
    classes = fma(peak.guess, LANES, floats(lane_numbers()))
    guess = floats(smallest(where(peak.top == top, classes, np.inf)))
    beaten = where(classes == guess, 0.0, peak.top)
    return Peak(
        top,
        guess,
        floats(largest(maximum(beaten, peak.second))),
        floats(total(beaten + peak.rest)),
        floats(total(fma(beaten, beaten, peak.squares))),
    )
