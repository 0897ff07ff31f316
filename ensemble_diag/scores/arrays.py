"""Convert users' arrays, lists and tensors to NumPy, with helpers that the checks of such arrays share."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def as_array(given: Any, what: str) -> np.ndarray:
    """Convert to an array of numbers or text. It may share the caller's memory, so never write to it."""
    if np.ma.is_masked(given):
        raise ValueError(f"{what} have masked entries. Fill them in, or leave those rows out.")
    try:
        array = np.asarray(_without_tensors(given))
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{what} do not form a rectangular NumPy array: {error}") from error
    if array.dtype.kind in "OT" and array.ndim:
        array = _without_objects(array, what)
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array


def is_ragged(given: Any) -> bool:
    """Return whether `given` is a list of vectors of different lengths."""
    listed = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object)
    if not listed or getattr(given, "ndim", 1) != 1 or not all(hasattr(row, "__len__") for row in given):
        return False
    if any(isinstance(row, str | Mapping) or getattr(row, "ndim", 1) != 1 for row in given):
        return False
    return len(set(map(len, given))) > 1


def padded(rows: Any, what: str, n_columns: int = 0) -> np.ma.MaskedArray:
    """Stack vectors of different lengths into at least `n_columns` columns, and mask the cells left over."""
    vectors = [as_array(row, f"{what}, in row {at:,},") for at, row in enumerate(rows)]
    for at, vector in enumerate(vectors):
        if vector.ndim != 1 or not vector.size or vector.dtype.kind not in "fiub":
            raise ValueError(f"{what} need a list of numbers in every row, but row {at:,} is {rows[at]!r}.")
    lengths = np.array([len(vector) for vector in vectors])
    padding = np.arange(max(lengths.max(), n_columns)) >= lengths[:, None]
    values = np.zeros(padding.shape)
    values[~padding] = np.concatenate(vectors)
    return np.ma.MaskedArray(values, padding)


def _without_tensors(given: Any) -> Any:
    """Convert a torch tensor, or a list of them, to NumPy without importing torch."""
    if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
        return [_without_tensors(part) for part in given]
    if not hasattr(given, "detach"):
        return given
    tensor = given.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _without_objects(array: np.ndarray, what: str) -> np.ndarray:
    """Convert an array of objects to numbers or to text, and refuse a mixture."""
    values = array.ravel().tolist()
    expected = str if values and isinstance(values[0], str) else (int, float, bytes, np.number, np.bool_)
    for position, value in enumerate(values):
        if not isinstance(value, expected):
            row = np.unravel_index(position, array.shape)[0]
            raise ValueError(f"{what} must be all numbers or all text, but row {row:,} holds {value!r}.")
    return np.array(values).reshape(array.shape)


def is_whole(values: np.ndarray) -> np.ndarray:
    """Mark the numbers that are finite and whole."""
    return np.isfinite(values) & (values == np.round(values))


def count_rows(faulty: np.ndarray) -> str:
    """Say how many rows a mask marks and which is the first, for a message."""
    return f"{faulty.sum():,} of {len(faulty):,} rows (first: row {faulty.argmax():,})"


def frozen(array: np.ndarray) -> np.ndarray:
    """Make an array read-only, so that the store can hand it out without a copy."""
    array.flags.writeable = False
    return array
