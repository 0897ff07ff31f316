"""What both paths write, and what each position in it means. Kernels compile these constants in."""

import math
from typing import Any, NamedTuple

import numpy as np


def codes(count: int) -> list[Any]:
    """Constants to tell cases apart. For each plain int, numba would compile a helper anew."""
    return list(np.arange(count))


LOSSES = 5
NLL, BRIER, RIGHT, TOP5, ENTROPY = codes(LOSSES)  # what is summed over examples; a job takes the first few
COVERED, SET_SIZE = codes(2)  # what is summed in their place for prediction sets

# Sums over the ranked examples, from which the areas follow.
RIGHTS, MISTAKES, ORDERED_PAIRS, LOST_PRECISION, ERROR_PRECISION, RISK = range(6)
EXAMPLES, WRONG, UNCERTAINTY = range(3)  # what a confidence bin holds
MISSED, MISTAKEN, SQUARED_DISTANCE = range(3)  # sums over mistakes: by label, by prediction, and by label
DIFFER, FIRST_WRONG, SECOND_WRONG, BOTH_WRONG = range(4)  # what is counted for a pair of models

# Of the NLL of softmax(beta * l + tau * tilt). The `third` and `fourth` derivatives in beta are NaN for a
# mixture. `beaten` is 1 if a class is ahead of the true one, `uneven` is 1 if the classes differ at all, and
# `cross` is the mixed second derivative.
MOMENTS = (
    *("nll", "slope", "curvature", "third", "fourth", "beaten", "uneven"),
    *("tau_slope", "tau_curvature", "cross"),
)
IN_BETA = MOMENTS.index("tau_slope")

PROBABILITY_TIE = 4e-15  # sums of probabilities this close are one sum taken in two orders
VOTE_TIE = 1e-12  # weights such as 0.1 + 0.2 and 0.3 tie


class Tallies(NamedTuple):
    """Where scores go. An array with no rows is not wanted."""

    labels: np.ndarray  # by example, padded
    cells: np.ndarray  # by example: the cell that its losses are added to
    masks: np.ndarray  # (mask, example), padded: its weight there. With no `cells`, each mask has a cell
    sums: np.ndarray  # (predictor, loss, cell)
    sort_keys: np.ndarray  # (predictor, example), padded
    predictions: np.ndarray  # the same
    probabilities: np.ndarray  # (predictor, example, class), which only the general path fills


# A sort key packs uncertainty, `1 - confidence`, and correctness into one int32, so that one integer sort
# ranks the examples. A positive float32 orders as its bits do, so those bits are the key's high part, its
# *code*; the lowest bit is set for a mistake. Values too small for a float32 get the codes below, from the
# bits of `-log(uncertainty)`: margins of 900 and 901 still come out in order.
TINY = 2.0**-100
TINY_CODE = int(np.float32(TINY).view(np.int32))
TINY_SURENESS = -math.log(TINY)
TINY_SURENESS_BITS = int(np.float32(TINY_SURENESS).view(np.int32))


def weighted_keys(keys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each key above the bits of its example's float32 weight, so that a sort takes the weights along."""
    packed = np.left_shift(keys, 32, dtype=np.int64)
    packed |= weights.view(np.int32).astype(np.int64)
    return packed


def carry_weights(keys: np.ndarray) -> bool:
    return keys.dtype == np.int64


def unpacked(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Plain keys and their weights, from keys of either kind."""
    if not carry_weights(keys):
        return keys, np.ones(keys.shape)
    return (keys >> 32).astype(np.int32), keys.astype(np.int32).view(np.float32).astype(float)


def last_keys(uncertainties: np.ndarray) -> np.ndarray:
    """For each uncertainty, the largest key of an example that has no more."""
    rounded = uncertainties.astype(np.float32)
    return 2 * (rounded.view(np.int32) - (rounded > uncertainties)) + 1


def uncertainties_of(keys: np.ndarray) -> np.ndarray:
    """As float32, in which those below `TINY` are 0."""
    codes = keys >> 1
    return np.where(codes > TINY_CODE, codes, 0).view(np.float32)


# Arrays that whole vectors can be loaded from.

LANES = 16
_ALIGNMENT = 64  # bytes; a vector that straddles two cache lines costs two loads


def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return -(-count // LANES) * LANES


def pad_examples(values: np.ndarray) -> np.ndarray:
    """Zeros after the last axis, so that a vector can start at any example, or just past the last."""
    count = values.shape[-1]
    longer = np.zeros((*values.shape[:-1], padded(count) + LANES), values.dtype)
    longer[..., :count] = values
    return longer


def aligned(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array of zeros that starts on a cache line."""
    size = math.prod((shape,) if isinstance(shape, int) else shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + size].view(dtype).reshape(shape)
