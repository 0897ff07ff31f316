"""The layout of the arrays that both paths write: the meaning of each index, the sort keys and the padding.

These constants are compiled into the kernels, so any edit of this file makes the kernels compile again.
"""

import math
from typing import Any, NamedTuple

import numpy as np


def codes(count: int) -> list[Any]:
    """Make enumeration constants as NumPy integers. numba compiles a helper anew for each Python int."""
    return list(np.arange(count))


LOSSES = 5
# The losses that are summed over examples. A job computes the first few of them.
NLL, BRIER, RIGHT, TOP5, ENTROPY = codes(LOSSES)
COVERED, SET_SIZE = codes(2)  # The sums that take their place for prediction sets.

# The sums over the ranked examples, from which the areas under curves are computed.
RIGHTS, MISTAKES, ORDERED_PAIRS, LOST_PRECISION, ERROR_PRECISION, RISK = range(6)
EXAMPLES, WRONG, UNCERTAINTY = range(3)  # The contents of a confidence bin.
# The sums over mistakes: by label, by prediction, and by label again.
MISSED, MISTAKEN, SQUARED_DISTANCE = range(3)
DIFFER, FIRST_WRONG, SECOND_WRONG, BOTH_WRONG = range(4)  # The counts for a pair of models.

# The NLL of softmax(beta * l + tau * class_offsets) and its derivatives. The `third` and `fourth` derivatives
# in beta are NaN for a mixture. `beaten` is 1 if some class outscores the true one, `uneven` is 1 if the
# classes' scores differ at all, and `cross` is the mixed second derivative.
MOMENTS = (
    *("nll", "slope", "curvature", "third", "fourth", "beaten", "uneven"),
    *("tau_slope", "tau_curvature", "cross"),
)
IN_BETA = MOMENTS.index("tau_slope")  # The number of moments that do not involve tau.

PROBABILITY_TIE = 4e-15  # Sums of probabilities this close differ only by the order of summation.
VOTE_TIE = 1e-12  # Votes tie within this, so that weights of 0.1 + 0.2 and 0.3 are equal.


class Tallies(NamedTuple):
    """The inputs and outputs of scoring a batch. An output that is not needed has no rows."""

    labels: np.ndarray  # The padded label of each example.
    cells: np.ndarray  # The cell that each example's losses are added to.
    masks: np.ndarray  # Padded (mask, example) weights. If `cells` is empty, each mask is a cell.
    sums: np.ndarray  # (predictor, loss, cell)
    sort_keys: np.ndarray  # (predictor, example), padded
    predictions: np.ndarray  # (predictor, example), padded
    probabilities: np.ndarray  # (predictor, example, class). Only the NumPy path fills it.


# A sort key packs an example's uncertainty, `1 - confidence`, and its correctness into one int32, so that one
# integer sort ranks the examples. A positive float32 has the same order as its bits, so these bits form the
# high part of the key, which is called its *code*. The lowest bit is set for a mistake. An uncertainty below
# TINY gets a lower code, made from the bits of its *surprisal*, `-log(uncertainty)`, so that even logit
# margins of 900 and 901 are ranked correctly.
TINY = 2.0**-100
TINY_CODE = int(np.float32(TINY).view(np.int32))
TINY_SURPRISAL = -math.log(TINY)
TINY_SURPRISAL_BITS = int(np.float32(TINY_SURPRISAL).view(np.int32))


def weighted_keys(keys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pack each key above the bits of its example's float32 weight, so that sorting moves both."""
    packed = np.left_shift(keys, 32, dtype=np.int64)
    packed |= weights.view(np.int32).astype(np.int64)
    return packed


def carry_weights(keys: np.ndarray) -> bool:
    """Return whether the keys were made by `weighted_keys`."""
    return keys.dtype == np.int64


def unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the plain keys and their weights, which are 1 if the keys carry none."""
    if not carry_weights(keys):
        return keys, np.ones(keys.shape)
    return (keys >> 32).astype(np.int32), keys.astype(np.int32).view(np.float32).astype(float)


def last_keys(uncertainties: np.ndarray) -> np.ndarray:
    """Return the largest key that an example can have without exceeding each uncertainty."""
    rounded = uncertainties.astype(np.float32)
    return 2 * (rounded.view(np.int32) - (rounded > uncertainties)) + 1


def uncertainties_of(keys: np.ndarray) -> np.ndarray:
    """Decode the keys' float32 uncertainties. Those below `TINY` become 0."""
    codes = keys >> 1
    return np.where(codes > TINY_CODE, codes, 0).view(np.float32)


# Padding and alignment, which let kernels load whole SIMD vectors.

LANES = 16  # The number of values in a SIMD vector.
_ALIGNMENT = 64  # The bytes in a cache line. A vector that straddles two lines costs two loads.


def padded(count: int) -> int:
    """Round `count` up to a whole number of vectors."""
    return -(-count // LANES) * LANES


def pad_examples(values: np.ndarray) -> np.ndarray:
    """Append zeros to the last axis, so that a vector can be loaded at any example or just past the last."""
    count = values.shape[-1]
    longer = np.zeros((*values.shape[:-1], padded(count) + LANES), values.dtype)
    longer[..., :count] = values
    return longer


def aligned(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Allocate an array of zeros that starts on a cache line."""
    size = math.prod((shape,) if isinstance(shape, int) else shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size].view(dtype).reshape(shape)
