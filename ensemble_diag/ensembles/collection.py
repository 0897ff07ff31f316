"""`Ensembles`, the collection that builders return and analyses accept, and the flat arrays behind it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, TypeAlias, overload

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, suggestion

Members: TypeAlias = tuple[str, ...] | dict[str, float]

_MOST_SHOWN = 6  # The repr lists at most this many ensembles, and this many members of each.


class Ensembles:
    """A collection of named ensembles. It holds model names, so it suits any store that has those models.

    Indexing by name or position gives an ensemble's members, as iteration does. A slice gives a smaller
    collection, and ``+`` joins two. A name that is already taken gains a suffix such as ``#2``.

    Parameters
    ----------
    ensembles
        A list of ensembles, or a dict from name to ensemble. An ensemble is a list of model names, in
        which a repeated name counts twice, or a dict from model name to weight.

    Examples
    --------
    >>> mine = ed.Ensembles({"pair": ["a", "b"], "blend": {"a": 0.7, "b": 0.3}})
    >>> mine.names, mine["pair"], mine[-1]
    (['pair', 'blend'], ('a', 'b'), {'a': 0.7, 'b': 0.3})
    """

    def __init__(self, ensembles: Iterable[Iterable[str]] | Mapping[str, Iterable[str]]) -> None:
        self._table: MemberTable = member_table(ensembles, None)

    @property
    def names(self) -> list[str]:
        """The ensembles' names, in order."""
        return list(self._table.names)

    @property
    def sizes(self) -> np.ndarray:
        """The number of members in each ensemble. Repeats count, and members of weight zero do not."""
        return np.add.reduceat(self._table.weights > 0, self._table.offsets[:-1], dtype=np.int64)

    def items(self) -> Iterator[tuple[str, Members]]:
        """Iterate over the ensembles with their names.

        Returns
        -------
        iterator of tuple
            Each name, with a tuple of model names or a dict of weights.

        Examples
        --------
        >>> dict(ed.Ensembles({"pair": ["a", "b"]}).items())
        {'pair': ('a', 'b')}
        """
        return zip(self._table.names, self, strict=True)

    def __len__(self) -> int:
        return len(self._table.names)

    def __iter__(self) -> Iterator[Members]:
        return map(self._members_at, range(len(self)))

    def __contains__(self, item: object) -> bool:
        return item in self._positions if isinstance(item, str) else any(item == members for members in self)

    @overload
    def __getitem__(self, key: int | str) -> Members: ...
    @overload
    def __getitem__(self, key: slice) -> "Ensembles": ...
    def __getitem__(self, key: int | str | slice) -> "Members | Ensembles":
        if isinstance(key, slice):
            return Ensembles({self._table.names[row]: self._members_at(row) for row in range(len(self))[key]})
        if isinstance(key, str):
            check_name("ensemble", key, self._positions)
            return self._members_at(self._positions[key])
        return self._members_at(range(len(self))[key])

    def __add__(self, other: "Ensembles") -> "Ensembles":
        if not isinstance(other, Ensembles):
            return NotImplemented
        first, second = self._table, other._table
        model_names = list(dict.fromkeys(first.model_names + second.model_names))
        return wrap(
            MemberTable(
                names=distinct(first.names + second.names),
                offsets=_offsets(np.concatenate([np.diff(first.offsets), np.diff(second.offsets)])),
                model_names=model_names,
                members=np.concatenate([first.members, second.positions_in(model_names)]),
                weights=np.concatenate([first.weights, second.weights]),
            )
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ensembles) and list(self.items()) == list(other.items())

    def __repr__(self) -> str:
        smallest, largest = self.sizes.min(), self.sizes.max()
        sizes = f"{smallest}" if smallest == largest else f"{smallest} to {largest}"
        names = self._table.names[:_MOST_SHOWN]
        width = max(map(len, names))
        lines = [f"<Ensembles: {len(self):,} of size {sizes}>"]
        lines += [f"  {name:{width}}  {_brief(self[row])}" for row, name in enumerate(names)]
        if len(self) > len(names):
            lines.append(f"  and {len(self) - len(names):,} more")
        return "\n".join(lines)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self._table.names)}

    def _members_at(self, row: int) -> Members:
        table = self._table
        span = slice(table.offsets[row], table.offsets[row + 1])
        models = tuple(table.model_names[member] for member in table.members[span])
        weights = table.weights[span].tolist()
        return models if set(weights) == {1.0} else dict(zip(models, weights, strict=True))


@dataclass(frozen=True, eq=False)
class MemberTable:
    """Ensembles as flat arrays. The members of ensemble e lie at `offsets[e]:offsets[e + 1]`."""

    names: list[str]
    offsets: np.ndarray
    model_names: list[str]
    members: np.ndarray  # Positions in `model_names`.
    weights: np.ndarray  # The members of a plain list have weight 1.

    def owner(self, entry: int) -> str:
        """Return the name of the ensemble to which an entry of `members` belongs."""
        return self.names[np.searchsorted(self.offsets, entry, side="right") - 1]

    def positions_in(self, known: list[str]) -> np.ndarray:
        """Return each member's position in `known`, refusing a model that is not there."""
        if self.model_names == known:
            return self.members
        position = {name: number for number, name in enumerate(known)}
        found = np.array([position.get(name, -1) for name in self.model_names], np.int64)[self.members]
        if found.min() < 0:
            entry = int(found.argmin())
            model = self.model_names[self.members[entry]]
            raise ValueError(
                f"Ensemble {self.owner(entry)!r} names the model {model!r}, which is not in the store. "
                + suggestion(model, known)
            )
        return found


def wrap(table: MemberTable) -> Ensembles:
    """Make a collection from a table that is already validated."""
    ensembles = Ensembles.__new__(Ensembles)
    ensembles._table = table
    return ensembles


def member_table(ensembles: Any, known: list[str] | None) -> MemberTable:
    """Convert ensembles in any accepted form to flat arrays."""
    return ensembles._table if isinstance(ensembles, Ensembles) else _read_members(ensembles, known)


def _brief(members: Members) -> str:
    parts = (
        [f"{model} ({weight:g})" for model, weight in members.items()]
        if isinstance(members, dict)
        else members
    )
    hidden = len(parts) - _MOST_SHOWN
    return ", ".join(parts[:_MOST_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")


# Reading lists, arrays and dicts of ensembles into a `MemberTable`.

_FORMS = (
    "Give a list of lists such as [['a', 'b'], ['a', 'c']], an (ensemble, member) integer array, "
    "or a dict such as {'pair': ['a', 'b'], 'blend': {'a': 0.7, 'b': 0.3}}."
)


def _offsets(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def distinct(names: list[str]) -> list[str]:
    """Make names unique by adding '#2', '#3' and so on to repeats."""
    taken = set(names)
    if len(taken) == len(names):
        return names
    uses: dict[str, int] = {}
    result = []
    for name in names:
        fresh = name
        while name in uses and fresh in taken:
            uses[name] += 1
            fresh = f"{name}#{uses[name]}"
        uses.setdefault(name, 1)
        taken.add(fresh)
        result.append(fresh)
    return result


def from_blocks(names: list[str], blocks: Sequence[np.ndarray], model_names: list[str]) -> MemberTable:
    """Make equally weighted ensembles from (ensemble, member) arrays of positions in `model_names`."""
    sizes = np.repeat([block.shape[1] for block in blocks], [len(block) for block in blocks])
    members = np.concatenate([block.ravel() for block in blocks]).astype(np.int64, copy=False)
    return MemberTable(distinct(names), _offsets(sizes), model_names, members, np.ones(len(members)))


def _read_members(given: Any, known: list[str] | None) -> MemberTable:
    """Validate the user's ensembles. Integers are positions in `known`, and are refused if it is None."""
    if isinstance(given, np.ndarray):
        if given.ndim == 2 and given.size and given.dtype.kind in "iu" and known is not None:
            return _read_positions(given, known)
        given = given.tolist()
    if not _is_collection(given):
        raise ValueError(f"{given!r} is not a collection of ensembles. {_FORMS}")
    entries = list(given.values() if isinstance(given, Mapping) else given)
    if not entries:
        raise ValueError(f"There are no ensembles. {_FORMS}")
    names = distinct([str(name) for name in given]) if isinstance(given, Mapping) else numbered(len(entries))

    numbers = {model: number for number, model in enumerate(known or [])}
    sizes, members, weights = [], [], []
    for name, entry in zip(names, entries, strict=True):
        models, shares = _read_ensemble(name, entry)
        sizes.append(len(models))
        members += [numbers.setdefault(_model_name(name, model, known), len(numbers)) for model in models]
        weights += shares
    return MemberTable(names, _offsets(sizes), list(numbers), np.array(members, np.int64), np.array(weights))


def numbered(count: int) -> list[str]:
    """Make the default names of ensembles that were given without any."""
    return [f"ensemble{number}" for number in range(count)]


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _read_positions(positions: np.ndarray, known: list[str]) -> MemberTable:
    names = numbered(len(positions))
    if positions.min() < 0 or positions.max() >= len(known):
        row, column = np.argwhere((positions < 0) | (positions >= len(known)))[0]
        raise _out_of_range(names[row], positions[row, column], known)
    return from_blocks(names, [positions], known)


def _read_ensemble(name: str, entry: Any) -> tuple[list[Any], list[float]]:
    """Return the members of one ensemble, and their weights."""
    if isinstance(entry, pd.Series) and entry.index.inferred_type == "string" and entry.dtype.kind in "iuf":
        entry = entry.groupby(level=0, sort=False).agg(lambda weights: weights.sum(skipna=False)).to_dict()
    if hasattr(entry, "predict_proba") and hasattr(entry, "members"):
        raise ValueError(
            f"Ensemble {name!r} is a recipe, which an Ensembles cannot hold. Give the analysis a plain dict, "
            "such as {'ship': recipe, **dict(ensembles.items())}."
        )
    if not _is_collection(entry):
        raise ValueError(f"Ensemble {name!r} is {entry!r}, not a list of members. {_FORMS}")
    models = list(entry)
    if not models:
        raise ValueError(f"Ensemble {name!r} has no members. Name at least one model.")
    return models, _checked_weights(name, entry) if isinstance(entry, Mapping) else [1.0] * len(models)


def _checked_weights(name: str, weights: Mapping[Any, Any]) -> list[float]:
    for model, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"Ensemble {name!r} gives the model {model!r} the weight {weight}. "
                "A weight must be a finite number, and not negative."
            )
    shares = [float(weight) for weight in weights.values()]
    if not 0 < sum(shares) < math.inf:
        raise ValueError(
            f"The weights of ensemble {name!r} add up to {sum(shares):g}. Give them a positive, finite sum."
        )
    return shares


def _model_name(ensemble: str, model: Any, known: list[str] | None) -> str:
    if isinstance(model, str):
        return str(model)
    if not isinstance(model, Integral) or isinstance(model, bool):
        raise ValueError(
            f"Ensemble {ensemble!r} holds {model}, which is neither a model's name nor its position. {_FORMS}"
        )
    if known is None:
        raise ValueError(
            f"Ensemble {ensemble!r} holds the position {model}, which means nothing without a store. "
            "Name the models, or pass the positions straight to the analysis."
        )
    if not 0 <= int(model) < len(known):
        raise _out_of_range(ensemble, int(model), known)
    return known[int(model)]


def _out_of_range(ensemble: str, position: int, known: list[str]) -> ValueError:
    return ValueError(
        f"Ensemble {ensemble!r} holds the position {position}, but the store's {len(known):,} models "
        f"are at positions 0 to {len(known) - 1}."
    )
