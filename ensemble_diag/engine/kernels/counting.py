"""Kernels that reduce the predictions and sorted keys of all examples to counts, ranks and bins.

Most implement a method of `engine.batch.Scans`, which documents their arguments.
"""

import math

import numpy as np

from ensemble_diag.engine.kernels.jit import inline, kernel
from ensemble_diag.engine.kernels.simd import (
    Lanes,
    bits_of,
    count_flags,
    doubles,
    first_flag,
    first_lane,
    flags,
    floats,
    from_bits,
    ints,
    item,
    lane_numbers,
    load,
    maximum,
    running_total,
    total,
    where,
)
from ensemble_diag.engine.tallies import (
    BOTH_WRONG,
    DIFFER,
    ERROR_PRECISION,
    EXAMPLES,
    FIRST_WRONG,
    LANES,
    LOST_PRECISION,
    MISSED,
    MISTAKEN,
    MISTAKES,
    ORDERED_PAIRS,
    RIGHTS,
    RISK,
    SECOND_WRONG,
    SQUARED_DISTANCE,
    TINY_CODE,
    TINY_SURPRISAL,
    TINY_SURPRISAL_BITS,
    UNCERTAINTY,
    WRONG,
)

_FLAGS = 64  # The number of examples whose flags fit in one integer.


@kernel
def count_mistakes(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, out: np.ndarray
) -> None:
    for row in range(len(predictions)):
        # The end of the loop over mistakes is hard to predict, so it covers as many examples as possible.
        for i in range(0, size, _FLAGS):
            lanes = 0
            for at in range(i, min(i + _FLAGS, size), LANES):
                wrong = ints(load(predictions, row * predictions.shape[1] + at)) != load(labels, at)
                lanes |= flags(wrong & (lane_numbers() < size - at)) << (at - i)
            while lanes:
                example = i + first_flag(lanes)
                lanes &= lanes - 1
                true = np.uint64(item(labels, example))
                taken = np.uint64(predictions[row, np.uint64(example)])
                weight = item(weights, example) if len(weights) else 1.0
                out[row, MISSED, true] += weight
                out[row, MISTAKEN, taken] += weight
                out[row, SQUARED_DISTANCE, true] += weight * (float(true) - float(taken)) ** 2


@kernel
def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    for row in range(len(keys)):
        for cell in range(len(bounds) - 1):
            _scan(keys[row, bounds[cell] : bounds[cell + 1]], with_risk, out[row, cell])


@inline
def _scan(keys: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    """Accumulate the rank sums of sorted keys, a vector at a time wherever there are no ties."""
    size, seen, wrong = len(keys), 0, 0  # `wrong` counts the mistakes among the `seen` most confident.
    if with_risk:
        for key in keys:
            out[MISTAKES] += key & 1
    pairs = lost = precision = risk = doubles(0.0)
    while seen < size:
        if seen + LANES >= size or flags(load(keys, seen) >> 1 == load(keys, seen + 1) >> 1):
            seen, wrong = _scan_tie_group(keys, seen, wrong, with_risk, out)
            continue
        errors = load(keys, seen) & 1
        is_error = errors == 1
        ranks, wrongs = lane_numbers() + (seen + 1), ints(wrong)
        rank = floats(ranks)
        if flags(is_error):  # Most vectors of a good predictor hold no mistake.
            wrongs += running_total(errors)
            pairs += doubles(where(is_error, ranks - wrongs, 0))
            if with_risk:
                from_here = floats(int(out[MISTAKES]) + 1 - wrongs) / floats(size + 1 - ranks)
                precision += doubles(where(is_error, from_here, 0.0))
            wrong += count_flags(flags(is_error))
        so_far, before = floats(wrongs), maximum(rank - 1.0, 1.0)
        lost += doubles(where(is_error, 0.0, so_far * (rank + before) / (rank * before)))
        if with_risk:
            risk += doubles(so_far / rank)
        seen += LANES
    out[RIGHTS], out[MISTAKES] = size - wrong, wrong
    out[ORDERED_PAIRS] += total(pairs)
    out[LOST_PRECISION] += total(lost) / 2
    out[ERROR_PRECISION] += total(precision)
    out[RISK] += total(risk)


@inline
def _scan_tie_group(
    keys: np.ndarray, seen: int, wrong: int, with_risk: bool, out: np.ndarray
) -> tuple[int, int]:
    """Process the next group of equally confident examples, and return the new `seen` and `wrong`."""
    end, errors = seen, 0
    while end < len(keys) and keys[end] >> 1 == keys[seen] >> 1:
        errors += keys[end] & 1
        end += 1
    rights = end - seen - errors
    out[ORDERED_PAIRS] += errors * (seen - wrong + rights / 2)
    out[LOST_PRECISION] += rights * (wrong / max(seen, 1) + (wrong + errors) / end) / 2
    if with_risk:
        out[ERROR_PRECISION] += errors * (out[MISTAKES] - wrong) / (len(keys) - seen)
        for rank in range(seen + 1, end + 1):
            out[RISK] += (wrong + errors * (rank - seen) / (end - seen)) / rank
    return end, wrong + errors


@kernel
def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(keys)):
        for cell in range(len(bounds) - 1):
            position, stop = bounds[cell], bounds[cell + 1]
            for place in range(len(last_keys)):
                start, wrong, uncertainty, taken = position, 0, doubles(0.0), LANES
                while taken == LANES:
                    some = load(keys, row * keys.shape[1] + position)
                    inside = (some <= last_keys[place]) & (lane_numbers() < stop - position)
                    wrong += count_flags(flags(inside & (some & 1 == 1)))
                    uncertainty += doubles(where(inside, _uncertainty_of(some), 0.0))
                    taken = count_flags(flags(inside))
                    position = position + LANES if taken == LANES else position + taken
                out[row, cell, place, EXAMPLES] = position - start
                out[row, cell, place, WRONG] = wrong
                out[row, cell, place, UNCERTAINTY] = total(uncertainty)


@kernel
def errors_among_most_confident(keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(keys)):
        start = end = before = errors = 0
        for place, count in enumerate(counts):
            while end < count:
                start, before, errors = end, before + errors, 0
                while end < size and keys[row, end] >> 1 == keys[row, start] >> 1:
                    errors += keys[row, end] & 1
                    end += 1
            out[row, place] = before + errors * (count - start) / max(end - start, 1)


# The same scans for keys that carry weights, as `tallies.weighted_keys` makes them.

_MIN_DIVISOR = 1e-30  # Divisors are clipped to this. Where one is smaller, the numerator is 0.


@kernel
def scan_weighted_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    for row in range(len(keys)):
        for cell in range(len(bounds) - 1):
            ranked = keys[row, bounds[cell] : bounds[cell + 1]]
            _scan_weighted(ranked, with_risk, out[row, cell])
            if with_risk:
                _scan_from_least_confident(ranked, out[row, cell])


@inline
def _scan_weighted(keys: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    size, at, right, wrong = len(keys), 0, 0.0, 0.0  # These are the weights of the first `at` examples.
    pairs = lost = doubles(0.0)
    while at < size:
        if with_risk or at + LANES >= size or flags(load(keys, at) >> 33 == load(keys, at + 1) >> 33):
            at, right, wrong = _scan_weighted_ties(keys, at, right, wrong, with_risk, out)
            continue
        some = load(keys, at)
        weights = doubles(from_bits(ints(some)))
        errors = where(some >> 32 & 1 == 1, weights, 0.0)
        hits = weights - errors
        rights, wrongs = running_total(hits) + right, running_total(errors) + wrong
        seen, so_far = rights + wrongs, floats(wrongs)
        rates = so_far / maximum(floats(seen), _MIN_DIVISOR) + so_far / maximum(
            floats(seen - weights), _MIN_DIVISOR
        )
        pairs += errors * rights
        lost += where(hits > 0.0, hits * doubles(rates), 0.0)
        at, right, wrong = at + LANES, right + total(hits), wrong + total(errors)
    out[RIGHTS], out[MISTAKES] = right, wrong
    out[ORDERED_PAIRS] += total(pairs)
    out[LOST_PRECISION] += total(lost) / 2


@inline
def _scan_weighted_ties(
    keys: np.ndarray, at: int, right: float, wrong: float, with_risk: bool, out: np.ndarray
) -> tuple[int, float, float]:
    """Process the next group of equally confident examples, and return the new position and weights."""
    end, hits, errors = _tie_group(keys, at, 1)
    before, step = right + wrong, hits + errors
    if step > 0:
        out[ORDERED_PAIRS] += errors * (right + hits / 2)
        out[LOST_PRECISION] += (
            hits * (wrong / max(before, _MIN_DIVISOR) + (wrong + errors) / (before + step)) / 2
        )
        if with_risk:
            out[RISK] += errors + (wrong - errors * before / step) * _sum_of_inverses(before, step)
    return end, right + hits, wrong + errors


@inline
def _scan_from_least_confident(keys: np.ndarray, out: np.ndarray) -> None:
    """Accumulate the average precision of detecting mistakes by low confidence."""
    at, seen, wrong = len(keys) - 1, 0.0, 0.0
    while at >= 0:
        at, hits, errors = _tie_group(keys, at, -1)
        seen, wrong = seen + hits + errors, wrong + errors
        out[ERROR_PRECISION] += errors * wrong / max(seen, _MIN_DIVISOR)


@inline
def _tie_group(keys: np.ndarray, at: int, direction: int) -> tuple[int, float, float]:
    """Return the position past the keys that tie with `keys[at]`, and their right and wrong weights."""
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
    """Sum 1 / rank over the `step` ranks after `before`, where both may be fractional.

    This is a difference of digamma functions, computed by their recurrence and then their asymptotic series.
    """
    low, found = before + 1, 0.0
    while low < 20:
        found, low = found + step / (low * (low + step)), low + 1
    high = low + step
    return found + math.log1p(step / low) + step / (2 * low * high) * (1 + (1 / low + 1 / high) / 6)


@kernel
def fill_weighted_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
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
                    uncertainty += doubles(where(inside, weights * _uncertainty_of(some), 0.0))
                    taken = count_flags(flags(inside))
                    position = position + LANES if taken == LANES else position + taken
                out[row, cell, place, EXAMPLES] = total(mass)
                out[row, cell, place, WRONG] = total(wrong)
                out[row, cell, place, UNCERTAINTY] = total(uncertainty)


# Encoding and decoding the sort keys that `tallies` describes.


@inline
def key_of(uncertainty: Lanes, wrong: Lanes) -> Lanes:
    return (bits_of(uncertainty) << 1) | ints(wrong)


@inline
def key_of_surprisal(surprisal: float, wrong: bool) -> int:
    """Return the sort key of one example from `-log(uncertainty)`."""
    if surprisal < TINY_SURPRISAL:
        code = first_lane(bits_of(floats(math.exp(-surprisal))))
    else:
        code = TINY_CODE + TINY_SURPRISAL_BITS - first_lane(bits_of(floats(surprisal)))
    return 2 * code + wrong


@inline
def _uncertainty_of(keys: Lanes) -> Lanes:
    codes = keys >> 1
    return where(codes > TINY_CODE, from_bits(maximum(codes, TINY_CODE)), 0.0)


# Counting how pairs of models agree and err together.


@kernel
def count_pairs(
    predictions: np.ndarray, start: int, size: int, pairs: np.ndarray, examples: tuple, counts: np.ndarray
) -> None:
    """Add to `counts` (pair, count, cell). `examples` holds the labels, cells and masks of `Tallies`."""
    labels, cells, masks = examples
    for pair in range(len(pairs)):
        for i in range(0, size, LANES):
            first = load(predictions, pairs[pair, 0] * predictions.shape[1] + i)
            second = load(predictions, pairs[pair, 1] * predictions.shape[1] + i)
            label, real = load(labels, start + i), flags(lane_numbers() < size - i)
            first_wrong, second_wrong = flags(first != label) & real, flags(second != label) & real
            _add(flags(first != second) & real, cells, masks, start + i, counts[pair, DIFFER])
            _add(first_wrong, cells, masks, start + i, counts[pair, FIRST_WRONG])
            _add(second_wrong, cells, masks, start + i, counts[pair, SECOND_WRONG])
            _add(first_wrong & second_wrong, cells, masks, start + i, counts[pair, BOTH_WRONG])


@inline
def _add(lanes: int, cells: np.ndarray, masks: np.ndarray, first: int, counts: np.ndarray) -> None:
    """Add the examples whose bits are set in `lanes` to the counts of their cells."""
    if not len(cells) and not len(masks):
        counts[0] += count_flags(lanes)
        return
    while lanes:
        example = first + first_flag(lanes)
        counts[cells[example] if len(cells) else 0] += masks[0, example] if len(masks) else 1.0
        lanes &= lanes - 1
