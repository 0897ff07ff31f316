"""Arrays that whole vectors can be loaded from."""

import math
from typing import Any

import numpy as np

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
