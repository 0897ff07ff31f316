"""`counting`'s scans for keys that carry a weight, as `tallies.weighted_keys` makes them."""

import math

import numpy as np

from ensemble_diag.engine.kernels.counting import uncertainty_of
from ensemble_diag.engine.kernels.jit import inline, kernel
from ensemble_diag.engine.kernels.simd import (
    count_flags,
    doubles,
    first_lane,
    flags,
    floats,
    from_bits,
    ints,
    lane_numbers,
    load,
    maximum,
    running_total,
    total,
    where,
)
from ensemble_diag.engine.tallies import (
    ERROR_PRECISION,
    EXAMPLES,
    LANES,
    LOST_PRECISION,
    MISTAKES,
    ORDERED_PAIRS,
    RIGHTS,
    RISK,
    UNCERTAINTY,
    WRONG,
)

_LEAST = 1e-30  # of a divisor; what is divided by less is 0


@kernel
def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    for row in range(len(keys)):
        for cell in range(len(bounds) - 1):
            ranked = keys[row, bounds[cell] : bounds[cell + 1]]
            _scan(ranked, with_risk, out[row, cell])
            if with_risk:
                _scan_from_least_sure(ranked, out[row, cell])


@inline
def _scan(keys: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    size, at, right, wrong = len(keys), 0, 0.0, 0.0  # the weights of the `at` surest examples
    pairs = lost = doubles(0.0)
    while at < size:
        if with_risk or at + LANES >= size or flags(load(keys, at) >> 33 == load(keys, at + 1) >> 33):
            at, right, wrong = _scan_tie_group(keys, at, right, wrong, with_risk, out)
            continue
        some = load(keys, at)
        weights = doubles(from_bits(ints(some)))
        errors = where(some >> 32 & 1 == 1, weights, 0.0)
        hits = weights - errors
        rights, wrongs = running_total(hits) + right, running_total(errors) + wrong
        seen, so_far = rights + wrongs, floats(wrongs)
        rates = so_far / maximum(floats(seen), _LEAST) + so_far / maximum(floats(seen - weights), _LEAST)
        pairs += errors * rights
        lost += where(hits > 0.0, hits * doubles(rates), 0.0)
        at, right, wrong = at + LANES, right + total(hits), wrong + total(errors)
    out[RIGHTS], out[MISTAKES] = right, wrong
    out[ORDERED_PAIRS] += total(pairs)
    out[LOST_PRECISION] += total(lost) / 2


@inline
def _scan_tie_group(
    keys: np.ndarray, at: int, right: float, wrong: float, with_risk: bool, out: np.ndarray
) -> tuple[int, float, float]:
    """Take the examples that share the next code, as one step."""
    end, hits, errors = _tie_group(keys, at, 1)
    before, step = right + wrong, hits + errors
    if step > 0:
        out[ORDERED_PAIRS] += errors * (right + hits / 2)
        out[LOST_PRECISION] += hits * (wrong / max(before, _LEAST) + (wrong + errors) / (before + step)) / 2
        if with_risk:
            out[RISK] += errors + (wrong - errors * before / step) * _sum_of_inverses(before, step)
    return end, right + hits, wrong + errors


@inline
def _scan_from_least_sure(keys: np.ndarray, out: np.ndarray) -> None:
    at, seen, wrong = len(keys) - 1, 0.0, 0.0
    while at >= 0:
        at, hits, errors = _tie_group(keys, at, -1)
        seen, wrong = seen + hits + errors, wrong + errors
        out[ERROR_PRECISION] += errors * wrong / max(seen, _LEAST)


@inline
def _tie_group(keys: np.ndarray, at: int, direction: int) -> tuple[int, float, float]:
    """The place past those that tie with the key `at`, and the weights of the right and the wrong ones."""
    code, hits, errors = keys[at] >> 33, 0.0, 0.0
    while 0 <= at < len(keys) and keys[at] >> 33 == code:
        weight = first_lane(from_bits(ints(keys[at] & 0x7FFFFFFF)))
        if keys[at] >> 32 & 1:
            errors += weight
        else:
            hits += weight
        at += direction
    return at, hits, errors


@inline
def _sum_of_inverses(before: float, step: float) -> float:
    """Of the ranks after `before`: a difference of digammas, by their recurrence and then their series."""
    low, found = before + 1, 0.0
    while low < 20:
        found, low = found + step / (low * (low + step)), low + 1
    high = low + step
    return found + math.log1p(step / low) + step / (2 * low * high) * (1 + (1 / low + 1 / high) / 6)


@kernel
def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(keys)):
        for cell in range(len(bounds) - 1):
            position, stop = bounds[cell], bounds[cell + 1]
            for place in range(len(last_keys)):
                mass = wrong = uncertainty = doubles(0.0)
                taken = LANES
                while taken == LANES:
                    packed = load(keys, row * keys.shape[1] + position)
                    some = ints(packed >> 32)
                    inside = (some <= last_keys[place]) & (lane_numbers() < stop - position)
                    weights = where(inside, from_bits(ints(packed)), 0.0)
                    mass += doubles(weights)
                    wrong += doubles(where(some & 1 == 1, weights, 0.0))
                    uncertainty += doubles(where(inside, weights * uncertainty_of(some), 0.0))
                    taken = count_flags(flags(inside))
                    position = position + LANES if taken == LANES else position + taken
                out[row, cell, place, EXAMPLES] = total(mass)
                out[row, cell, place, WRONG] = total(wrong)
                out[row, cell, place, UNCERTAINTY] = total(uncertainty)
