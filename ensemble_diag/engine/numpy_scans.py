"""`batch.Scans` in NumPy, a predictor at a time. Keys may carry weights."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ensemble_diag.engine import tallies


def count_mistakes(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, size: int, out: np.ndarray
) -> None:
    for own, sums in zip(predictions[:, :size], out, strict=True):
        wrong = np.flatnonzero(own != labels[:size])
        true, taken, mass = labels[wrong], own[wrong], weights[wrong] if len(weights) else np.ones(len(wrong))
        sums[tallies.MISSED] = np.bincount(true, mass, out.shape[2])
        sums[tallies.MISTAKEN] = np.bincount(taken, mass, out.shape[2])
        sums[tallies.SQUARED_DISTANCE] = np.bincount(true, mass * (true - 1.0 * taken) ** 2, out.shape[2])


def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    for ranked, sums in _cells(keys, bounds, out):
        hits, errors = _steps(ranked)
        right, wrong = _so_far(hits), _so_far(errors)
        seen = right + wrong
        error_rate = np.append(0, wrong[1:] / seen[1:])
        sums[tallies.RIGHTS], sums[tallies.MISTAKES] = right[-1], wrong[-1]
        sums[tallies.ORDERED_PAIRS] = np.sum(errors * (right[:-1] + hits / 2))
        sums[tallies.LOST_PRECISION] = np.sum(hits * (error_rate[:-1] + error_rate[1:])) / 2
        if with_risk:
            from scipy.special import digamma

            steps, backwards = hits + errors, errors[::-1]
            sums[tallies.ERROR_PRECISION] = np.sum(backwards * backwards.cumsum() / steps[::-1].cumsum())
            inverses = np.diff(digamma(seen + 1))  # the sum of 1 / rank over each step
            sums[tallies.RISK] = np.sum(errors + (wrong[:-1] - errors * seen[:-1] / steps) * inverses)


def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
    for packed, bins in _cells(keys, bounds, out):
        ranked, weights = tallies.unpacked(packed)
        bin_of, uncertainty = np.searchsorted(last_keys, ranked), tallies.uncertainties_of(ranked)
        contents = {tallies.EXAMPLES: 1, tallies.WRONG: ranked & 1, tallies.UNCERTAINTY: uncertainty}
        for content, values in contents.items():
            bins[:, content] = np.bincount(bin_of, weights * values, len(last_keys))


def errors_among_surest(keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
    for row, ranked in enumerate(keys[:, :size]):
        hits, errors = _steps(ranked)
        out[row] = np.interp(counts, _so_far(hits + errors), _so_far(errors))


def _cells(keys: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for row, own in enumerate(keys):
        for cell, (start, stop) in enumerate(pairwise(bounds)):
            yield own[start:stop], out[row, cell]


def _steps(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the right and of the wrong examples in each group of tied ones that has any."""
    ranked, weights = tallies.unpacked(packed)
    starts = np.flatnonzero(np.diff(ranked >> 1, prepend=(ranked[:1] >> 1) - 1))
    hits, errors = (np.add.reduceat(weights * (ranked & 1 == wrong), starts) for wrong in (0, 1))
    return hits[hits + errors > 0], errors[hits + errors > 0]


def _so_far(steps: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(steps))
