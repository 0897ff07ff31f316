"""`batch.Scans` in NumPy, a predictor at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ensemble_diag.engine import tallies


def count_mistakes(predictions: np.ndarray, labels: np.ndarray, size: int, out: np.ndarray) -> None:
    for own, sums in zip(predictions[:, :size], out, strict=True):
        wrong = np.flatnonzero(own != labels[:size])
        true, taken = labels[wrong], own[wrong]
        sums[tallies.MISSED] = np.bincount(true, minlength=out.shape[2])
        sums[tallies.MISTAKEN] = np.bincount(taken, minlength=out.shape[2])
        sums[tallies.SQUARED_DISTANCE] = np.bincount(true, (true - 1.0 * taken) ** 2, out.shape[2])


def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    for ranked, sums in _cells(keys, bounds, out):
        seen, wrong = _steps(ranked)
        errors, before = np.diff(wrong), wrong[:-1]
        rights, error_rate = np.diff(seen) - errors, wrong / np.maximum(seen, 1)
        sums[tallies.MISTAKES] = wrong[-1]
        sums[tallies.ORDERED_PAIRS] = np.sum(errors * (seen[:-1] - before + rights / 2))
        sums[tallies.LOST_PRECISION] = np.sum(rights * (error_rate[:-1] + error_rate[1:])) / 2
        if with_risk:
            ranks = np.arange(1, len(ranked) + 1)
            sums[tallies.ERROR_PRECISION] = np.sum(errors * (wrong[-1] - before) / (len(ranked) - seen[:-1]))
            sums[tallies.RISK] = np.sum(np.interp(ranks, seen, wrong) / ranks)


def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
    for ranked, bins in _cells(keys, bounds, out):
        bin_of, codes = np.searchsorted(last_keys, ranked), ranked >> 1
        uncertainty = np.where(codes > tallies.TINY_CODE, codes, 0).view(np.float32)
        contents = {tallies.EXAMPLES: None, tallies.WRONG: ranked & 1, tallies.UNCERTAINTY: uncertainty}
        for content, values in contents.items():
            bins[:, content] = np.bincount(bin_of, values, len(last_keys))


def errors_among_surest(keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
    for row, ranked in enumerate(keys[:, :size]):
        out[row] = np.interp(counts, *_steps(ranked))


def _cells(keys: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for row, own in enumerate(keys):
        for cell, (start, stop) in enumerate(pairwise(bounds)):
            yield own[start:stop], out[row, cell]


def _steps(ranked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many examples and mistakes have been seen at the start, and after each group of tied examples."""
    codes = ranked >> 1
    ends = np.flatnonzero(np.append(codes[1:] != codes[:-1], len(ranked) > 0))
    return np.append(0, ends + 1), np.append(0, np.cumsum(ranked & 1)[ends])
