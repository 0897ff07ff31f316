"""Describe the arrays in nested containers without reading them, under keys such as "test/logits"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ensemble_diag.scores.arrays import as_array, is_ragged
from ensemble_diag.validation.meta import check_fits

_MAX_SPLITS = 3  # So few (scores, labels) pairs may be train, validation and test rather than batches.


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array of which only the shape and type are known so far.

    `open` returns something that can be indexed, which is memory-mapped where the format allows.
    """

    shape: tuple[int, ...]
    kind: str  # This is NumPy's `dtype.kind`.
    open: Callable[[], Any]
    pieces: tuple["LazyArray", ...] = ()  # The parts of a list of arrays, which `open` concatenates.

    def read(self, where: str) -> np.ndarray:
        """Load the array, after checking that it fits in memory."""
        check_fits(where, self.shape)
        return as_array(self.open(), f"The values of {where}")

    @property
    def is_column(self) -> bool:
        return self.shape[1:] in ((), (1,))


def find_arrays(item: Any, *, as_pieces: bool = False) -> dict[str, LazyArray]:
    """Find the arrays in nested dicts, tuples and lists. Items without a name are numbered from 0.

    A list of similar items is joined into one array with `pieces`. With `as_pieces`, so is a tuple or a short
    list.
    """
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return _nested({str(key): find_arrays(part, as_pieces=as_pieces) for key, part in item.items()})
    if isinstance(item, list | tuple) and item:
        if isinstance(item[0], list) and is_ragged(item) and all(isinstance(x, Real) for x in item[0]):
            return {"": LazyArray((len(item), max(map(len, item))), "f", lambda: item)}
        if _is_plain_array(item):
            array = np.array(item)  # A None gives an array of objects, which is refused when it is read.
            return {"": LazyArray(array.shape, array.dtype.kind.replace("O", "f"), lambda: array)}
        if isinstance(item[0], list) and any(isinstance(part, Mapping) for part in item[0]):
            return {}  # Lists of records are tables, whose rows must not be joined like batches.
        parts = [find_arrays(part, as_pieces=as_pieces) for part in item]
        listed = isinstance(item, list) and (list(parts[0]) == [""] or len(parts) > _MAX_SPLITS)
        if (listed or as_pieces) and all(_signature(part) == _signature(parts[0]) for part in parts):
            return {key: _concatenated([part[key] for part in parts]) for key in parts[0]}
        return _nested({str(position): part for position, part in enumerate(parts)})
    if not len(getattr(item, "shape", ())):
        return {}
    if hasattr(item, "is_floating_point"):  # It is a torch tensor.
        return {"": LazyArray(tuple(item.shape), "f" if item.is_floating_point() else "i", lambda: item)}
    array = np.asarray(item)
    return {"": LazyArray(array.shape, array.dtype.kind, lambda: array)}


def _is_plain_array(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether the items are numbers, texts or equal rows of them, as `tolist` gives."""
    first = items[0]
    if isinstance(first, list) and first:
        return _is_plain_array(first) and len({np.array(row, object).shape for row in items}) == 1
    return all(value is None or np.isscalar(value) for value in items)


def _nested(parts: dict[str, dict[str, LazyArray]]) -> dict[str, LazyArray]:
    return {f"{name}/{key}".rstrip("/"): entry for name, part in parts.items() for key, entry in part.items()}


def _signature(part: dict[str, LazyArray]) -> dict[str, Any]:
    """Return what the items of a list must have in common to be joined."""
    return {key: (entry.shape[1:], entry.kind) for key, entry in part.items()}


def _concatenated(pieces: list[LazyArray]) -> LazyArray:
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return LazyArray(
        shape,
        pieces[0].kind,
        lambda: np.concatenate([each.read("a batch") for each in pieces]),
        tuple(pieces),
    )
