"""The arrays inside a container, each under a key such as "test/logits"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ensemble_diag.scores.arrays import as_array, is_ragged
from ensemble_diag.store.validation.limits import check_fits

_MOST_SPLITS = 3  # a list of so few (scores, labels) pairs is as likely train, validation and test


@dataclass(frozen=True, eq=False)
class Entry:
    """An array that is known by its header. `open` gives something to index, mapped if it can be."""

    shape: tuple[int, ...]
    kind: str  # NumPy's letter for the type
    open: Callable[[], Any]
    pieces: tuple["Entry", ...] = ()  # if it was saved as a list of arrays, which `open` joins end to end

    def read(self, where: str) -> np.ndarray:
        check_fits(where, self.shape)
        return as_array(self.open(), f"The values of {where}")

    @property
    def is_column(self) -> bool:
        return self.shape[1:] in ((), (1,))


def flattened(item: Any, *, as_pieces: bool = False) -> dict[str, Entry]:
    """The arrays in nested dicts, tuples and lists. Items without a name are numbered from 0."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return _nested({str(key): flattened(part, as_pieces=as_pieces) for key, part in item.items()})
    if isinstance(item, list | tuple) and item:
        if isinstance(item[0], list) and is_ragged(item) and all(isinstance(x, Real) for x in item[0]):
            return {"": Entry((len(item), max(map(len, item))), "f", lambda: item)}
        if _is_plain_array(item):
            array = np.array(item)  # a None makes it an array of objects, which is refused if it is read
            return {"": Entry(array.shape, array.dtype.kind.replace("O", "f"), lambda: array)}
        if isinstance(item[0], list) and any(isinstance(part, Mapping) for part in item[0]):
            return {}  # lists of records are tables, whose rows must not be joined as if they were batches
        parts = [flattened(part, as_pieces=as_pieces) for part in item]
        listed = isinstance(item, list) and (list(parts[0]) == [""] or len(parts) > _MOST_SPLITS)
        if (listed or as_pieces) and all(_form(part) == _form(parts[0]) for part in parts):
            return {key: _joined([part[key] for part in parts]) for key in parts[0]}
        return _nested({str(position): part for position, part in enumerate(parts)})
    if not len(getattr(item, "shape", ())):
        return {}
    if hasattr(item, "is_floating_point"):  # a tensor
        return {"": Entry(tuple(item.shape), "f" if item.is_floating_point() else "i", lambda: item)}
    array = np.asarray(item)
    return {"": Entry(array.shape, array.dtype.kind, lambda: array)}


def _is_plain_array(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are numbers, texts or rows of them, as from `tolist`."""
    first = items[0]
    if isinstance(first, list) and first:
        return _is_plain_array(first) and len({np.array(row, object).shape for row in items}) == 1
    return all(value is None or np.isscalar(value) for value in items)


def _nested(parts: dict[str, dict[str, Entry]]) -> dict[str, Entry]:
    return {f"{name}/{key}".rstrip("/"): entry for name, part in parts.items() for key, entry in part.items()}


def _form(part: dict[str, Entry]) -> dict[str, Any]:
    return {key: (entry.shape[1:], entry.kind) for key, entry in part.items()}


def _joined(pieces: list[Entry]) -> Entry:
    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return Entry(
        shape,
        pieces[0].kind,
        lambda: np.concatenate([each.read("a batch") for each in pieces]),
        tuple(pieces),
    )
