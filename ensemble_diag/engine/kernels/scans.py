"""`batch.Scans` on the tuned path: keys with weights and keys without have kernels of their own."""

import numpy as np

from ensemble_diag.engine import numpy_scans as general
from ensemble_diag.engine.kernels import counting, weighted_counting
from ensemble_diag.engine.tallies import carry_weights

count_mistakes = counting.count_mistakes


def scan_ranks(keys: np.ndarray, bounds: np.ndarray, with_risk: bool, out: np.ndarray) -> None:
    (weighted_counting if carry_weights(keys) else counting).scan_ranks(keys, bounds, with_risk, out)


def fill_bins(keys: np.ndarray, bounds: np.ndarray, last_keys: np.ndarray, out: np.ndarray) -> None:
    (weighted_counting if carry_weights(keys) else counting).fill_bins(keys, bounds, last_keys, out)


def errors_among_surest(keys: np.ndarray, size: int, counts: np.ndarray, out: np.ndarray) -> None:
    (general if carry_weights(keys) else counting).errors_among_surest(keys, size, counts, out)
