"""The collection that builders return and analyses take."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias, overload

import numpy as np

from ensemble_diag._messages import check_name
from ensemble_diag.ensembles.members import MemberTable, distinct, offsets_of, read_members

Members: TypeAlias = tuple[str, ...] | dict[str, float]

_MOST_SHOWN = 6


class Ensembles:
    """Named ensembles of models. They hold model names, so they suit any store that has those models.

    Parameters
    ----------
    ensembles
        A list of ensembles, or a dict of name to ensemble. An ensemble is a list of model names, in
        which a repeat counts twice, or a dict of model name to weight.

    Examples
    --------
    >>> mine = Ensembles({"pair": ["a", "b"], "blend": {"a": 0.7, "b": 0.3}})
    >>> mine.names, mine["pair"], mine[-1]
    (['pair', 'blend'], ('a', 'b'), {'a': 0.7, 'b': 0.3})

    Iteration gives each ensemble's members in that same form, a slice gives a smaller collection, and
    `+` joins two. A name that is already taken gains a suffix such as ``#2``.
    """

    def __init__(self, ensembles: Iterable[Iterable[str]] | Mapping[str, Iterable[str]]) -> None:
        self._table: MemberTable = member_table(ensembles, None)

    @property
    def names(self) -> list[str]:
        """The ensembles' names, in order."""
        return list(self._table.names)

    @property
    def sizes(self) -> np.ndarray:
        """Each ensemble's number of members. A repeat counts, and a member of weight zero does not."""
        return np.add.reduceat(self._table.weights > 0, self._table.offsets[:-1], dtype=np.int64)

    def items(self) -> Iterator[tuple[str, Members]]:
        """Each name with its members."""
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
                offsets=offsets_of(np.concatenate([np.diff(first.offsets), np.diff(second.offsets)])),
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


def wrap(table: MemberTable) -> Ensembles:
    """A collection around arrays that are already checked."""
    ensembles = Ensembles.__new__(Ensembles)
    ensembles._table = table
    return ensembles


def member_table(ensembles: Any, known: list[str] | None) -> MemberTable:
    """The arrays behind ensembles in any of the accepted forms."""
    return ensembles._table if isinstance(ensembles, Ensembles) else read_members(ensembles, known)


def _brief(members: Members) -> str:
    parts = (
        [f"{model} ({weight:g})" for model, weight in members.items()]
        if isinstance(members, dict)
        else members
    )
    hidden = len(parts) - _MOST_SHOWN
    return ", ".join(parts[:_MOST_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
