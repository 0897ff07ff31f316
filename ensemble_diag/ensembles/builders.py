"""Functions that build ensembles from a store's models. Each is reproducible, and gives no ensemble twice."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, check_name, checked_count, listing, option, warn
from ensemble_diag.ensembles.collection import Ensembles, from_blocks, wrap
from ensemble_diag.store import LogitStore, StoreLike, accuracies, as_store, family_ids, split_data

# One call makes no more than this, so that a mistaken size fails at once and does not exhaust memory.
_MAX_ENSEMBLES = 2_000_000
_MAX_MEMBERS = 50_000_000


class _Group(NamedTuple):
    """A named set of models from which ensembles are drawn."""

    name: str  # It is empty if the group is the whole store.
    models: np.ndarray  # Positions in the store, in ascending order.


def families(
    store: StoreLike, *, by: str | Sequence[str] | None = None, family: str | Sequence[str] | None = None
) -> Ensembles:
    """Make an ensemble of each family of two or more models, and one of all the models.

    These are the default ensembles of every analysis.

    Parameters
    ----------
    store
        A `LogitStore`, or the path of one.
    by
        Meta columns in which the models of a family are equal. The default is all except ``seed``.
    family
        The same as `by`, under the name that `decompose` and `heterogeneous` use. Give only one of the two.

    Returns
    -------
    Ensembles
        The families, named for their values as in ``resnet18/erm``, and then ``all``. If there is only one
        family, the result is ``all`` alone.

    Notes
    -----
    The default also ignores, with a warning, a column that differs for each seed, such as a latency. In such
    a column most models have a value, all its texts or over three quarters of its numbers are distinct, and
    the models that are equal in the other columns all have different seeds.

    A family's name omits the values that it lacks. They are written as ``none`` if the name would otherwise
    be that of another family, of a model, or ``all``.

    Examples
    --------
    >>> ed.ensembles.families(ed.demo_store()).sizes.tolist()
    [5, 5, 5, 15]
    """
    if by is not None and family is not None:
        raise ValueError(f"{option('by')} and {option('family')} mean the same here. Give only one of them.")
    store = as_store(store)
    groups = _meta_groups(store, family if by is None else by)
    chosen = [group for group in groups if len(group.models) > 1] if len(groups) > 1 else []
    everything = _Group("all", np.arange(len(store.models)))
    return _one_each(store, [*chosen, everything])


def subsets(
    store: StoreLike, size: int | Iterable[int], *, by: str | Sequence[str] | None = None
) -> Ensembles:
    """Make an ensemble of every subset of `size` models.

    Parameters
    ----------
    store
        A `LogitStore`, or the path of one.
    size
        Number of members, or several numbers, such as a range.
    by
        Meta columns that the members of an ensemble must share.

    Returns
    -------
    Ensembles
        The subsets, with names such as ``erm/size4/0``.

    Notes
    -----
    A group with too few models gives no ensemble of that size, and a warning names it. One call of `subsets`,
    `sample` or `binned` makes at most 2,000,000 ensembles, with 50,000,000 members in all.

    Examples
    --------
    >>> fours = ed.ensembles.subsets(ed.demo_store(), 4, by="loss")
    >>> len(fours), fours.names[0]
    (15, 'erm/size4/0')
    """
    store = as_store(store)
    draws = _draws(_meta_groups(store, [] if by is None else by), _checked_sizes(store, size))
    sampling = advice_for(python="sample(store, size, n)", command="--sample N")
    _check_count(
        draws, math.inf, f"Draw some of them with {sampling}, or group the models with {option('by')}."
    )
    return _drawn(store, draws, _every_subset)


def sample(
    store: StoreLike,
    size: int | Iterable[int],
    n: int,
    *,
    by: str | Sequence[str] | None = None,
    seed: int = 0,
) -> Ensembles:
    """Draw distinct random subsets of the models.

    Parameters
    ----------
    store
        A `LogitStore`, or the path of one.
    size
        Number of members, or several numbers, such as a range.
    n
        Number of subsets for each size and group. If there are no more than `n`, all are used.
    by
        Meta columns that the members of an ensemble must share.
    seed
        Seed of the random draws.

    Returns
    -------
    Ensembles
        The subsets, with names such as ``erm/size4/0``.

    Examples
    --------
    >>> len(ed.ensembles.sample(ed.demo_store(), [2, 4], 10))
    20
    """
    store = as_store(store)
    groups = _meta_groups(store, [] if by is None else by)
    return _sampled(store, groups, _checked_sizes(store, size), checked_count("n", n), _generator(seed))


def heterogeneous(
    store: StoreLike, *, shuffles: int = 10, seed: int = 0, family: str | Sequence[str] | None = None
) -> Ensembles:
    """Shuffle the models of all the families, and cut them into ensembles of the families' sizes.

    These are the mixed counterparts of `families`, with the same models and sizes. Families of one model
    take no part.

    Parameters
    ----------
    store
        A `LogitStore`, or the path of one.
    shuffles
        Number of shuffles. An ensemble that an earlier shuffle gave is not repeated.
    seed
        Seed of the random draws.
    family
        Meta columns in which the models of a family are equal. The default is all except ``seed``.

    Returns
    -------
    Ensembles
        The mixed ensembles, with names such as ``shuffle0/2``.

    Examples
    --------
    >>> ed.ensembles.heterogeneous(ed.demo_store(), shuffles=1).names
    ['shuffle0/0', 'shuffle0/1', 'shuffle0/2']
    """
    store = as_store(store)
    rng = _generator(seed)
    groups = [group.models for group in _meta_groups(store, family) if len(group.models) > 1]
    if len(groups) < 2:
        raise ValueError(
            f"Mixing needs at least two families of two or more models, and the store has {len(groups)}. "
            + family_advice(store, "family")
        )
    models, cuts = np.concatenate(groups), np.cumsum([len(group) for group in groups])[:-1]
    mixed: dict[bytes, _Group] = {}
    for shuffle in range(checked_count("shuffles", shuffles)):
        for number, members in enumerate(map(np.sort, np.split(rng.permutation(models), cuts))):
            mixed.setdefault(members.tobytes(), _Group(f"shuffle{shuffle}/{number}", members))
    return _one_each(store, list(mixed.values()))


def binned(
    store: StoreLike,
    size: int | Iterable[int],
    *,
    bins: int,
    n: int,
    split: str,
    seed: int = 0,
    spacing: str = "quantile",
) -> Ensembles:
    """Draw distinct random subsets from bins of models that have similar accuracy.

    Parameters
    ----------
    store
        A `LogitStore`, or the path of one.
    size
        Number of members, or several numbers, such as a range.
    bins
        Number of bins.
    n
        Largest number of subsets for each size and bin.
    split
        The labelled split on which accuracy is measured.
    seed
        Seed of the random draws.
    spacing
        ``"quantile"`` puts equally many models in each bin. ``"width"`` gives equal ranges of accuracy.

    Returns
    -------
    Ensembles
        The subsets, with names such as ``bin0/size4/0``. Bin 0 is the least accurate.

    Examples
    --------
    >>> ed.ensembles.binned(ed.demo_store(), 4, bins=2, n=1, split="val").names
    ['bin0/size4/0', 'bin1/size4/0']
    """
    store = as_store(store)
    sizes, n, rng = _checked_sizes(store, size), checked_count("n", n), _generator(seed)
    return _sampled(
        store, _accuracy_groups(store, split, checked_count("bins", bins), spacing), sizes, n, rng
    )


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checked_count("seed", seed, least=0))


def _checked_sizes(store: LogitStore, size: int | Iterable[int]) -> list[int]:
    n_models = len(model_table(store))
    sizes = []
    for value in size if isinstance(size, Iterable) and not isinstance(size, str) else [size]:
        sizes.append(checked_count("size", value))
        if sizes[-1] > n_models:
            raise ValueError(
                f"{option('size', sizes[-1])} is more than the store's {n_models:,} models. Choose a smaller "
                "size."
            )
    if not sizes:
        raise ValueError(f"{option('size', size)} holds no sizes. Give at least one.")
    return list(dict.fromkeys(sizes))


def _draws(groups: list[_Group], sizes: list[int]) -> list[tuple[_Group, int]]:
    """Pair each group with each size for which it has enough models."""
    draws = [(group, size) for group in groups for size in sizes if size <= len(group.models)]
    if not draws:
        largest = max(groups, key=lambda group: len(group.models))
        raise ValueError(
            f"No group has {min(sizes)} models: the largest, {largest.name!r}, has {len(largest.models)}. "
            "Choose a smaller size, or fewer groups."
        )
    if small := [group.name for group in groups if len(group.models) < max(sizes)]:
        warn(f"No ensemble of {max(sizes)} comes from groups with fewer models: {listing(small)}.")
    return draws


def _check_count(draws: list[tuple[_Group, int]], most_each: float, advice: str) -> None:
    """Refuse draws that would make too many ensembles, given at most `most_each` from each."""
    ensembles = members = 0.0
    for group, size in draws:
        count = min(math.comb(len(group.models), size), most_each, _MAX_ENSEMBLES + 1)
        ensembles, members = ensembles + count, members + count * size
        if ensembles > _MAX_ENSEMBLES or members > _MAX_MEMBERS:
            raise ValueError(
                f"The subsets of {size} among {len(group.models):,} models are too many to hold: "
                f"the limit is {_MAX_ENSEMBLES:,} ensembles, with {_MAX_MEMBERS:,} members in all. {advice}"
            )


def _one_each(store: LogitStore, groups: list[_Group]) -> Ensembles:
    """Make one ensemble of all the models in each group."""
    blocks = [group.models[np.newaxis] for group in groups]
    return wrap(from_blocks([group.name for group in groups], blocks, store.models.index.tolist()))


def _drawn(
    store: LogitStore, draws: list[tuple[_Group, int]], pick: Callable[[int, int], np.ndarray]
) -> Ensembles:
    """Make the ensembles of each draw. `pick(n_models, size)` gives rows of positions within a group."""
    names, blocks = [], []
    for group, size in draws:
        blocks.append(group.models[pick(len(group.models), size)])
        prefix = f"{group.name}/size{size}" if group.name else f"size{size}"
        names += [f"{prefix}/{number}" for number in range(len(blocks[-1]))]
    return wrap(from_blocks(names, blocks, store.models.index.tolist()))


def _sampled(
    store: LogitStore, groups: list[_Group], sizes: list[int], n: int, rng: np.random.Generator
) -> Ensembles:
    draws = _draws(groups, sizes)
    _check_count(draws, n, "Draw fewer.")
    return _drawn(store, draws, lambda n_models, size: _random_subsets(n_models, size, n, rng))


def _every_subset(n_models: int, size: int) -> np.ndarray:
    return np.fromiter(chain.from_iterable(combinations(range(n_models), size)), np.int64).reshape(-1, size)


def _random_subsets(n_models: int, size: int, n: int, rng: np.random.Generator) -> np.ndarray:
    total = math.comb(n_models, size)
    if total <= 2 * n:  # Most random draws would be repeats.
        return _every_subset(n_models, size)[np.sort(rng.permutation(total)[:n])]
    rows = np.empty((0, size), np.int64)
    while len(rows) < n:
        rows = np.concatenate([rows, _floyd(n_models, size, 2 * (n - len(rows)), rng)])
        rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
    return rows[:n]


def _floyd(n_models: int, size: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `n` independent uniform subsets, by running Floyd's algorithm on all of them at once."""
    rows = np.empty((n, size), np.int64)
    for column, top in enumerate(range(n_models - size, n_models)):
        drawn = rng.integers(top + 1, size=n)
        rows[:, column] = np.where((rows[:, :column] == drawn[:, np.newaxis]).any(axis=1), top, drawn)
    return np.sort(rows, axis=1)


# The groups of models that the builders draw from, formed by meta columns or by accuracy.


def model_table(store: LogitStore) -> pd.DataFrame:
    """Return the store's table of models, refusing an empty store."""
    table = store.models
    if not len(table):
        raise ValueError("The store has no models. Add some before making ensembles of them.")
    return table


def as_text(column: pd.Series) -> np.ndarray:
    """Convert a meta column to strings, which are empty where a model has no value."""
    return np.array(["" if pd.isna(value) else str(value) for value in column.tolist()], dtype=object)


def _meta_groups(store: LogitStore, columns: str | Sequence[str] | None) -> list[_Group]:
    """Group the models that are equal in `columns`, or the families if that is None, in store order."""
    table = model_table(store)
    numbers, used = family_ids(store, [columns] if isinstance(columns, str) else columns)
    texts = [as_text(table[column]) for column in used]
    positions = [np.flatnonzero(numbers == number) for number in pd.unique(np.asarray(numbers))]
    values = [[text[models[0]] for text in texts] for models in positions]
    return list(map(_Group, group_names(values, taken=["all", *table.index]), positions))


def group_names(values: Sequence[Sequence[str]], taken: Iterable[str] = ()) -> list[str]:
    """Name each group by joining its values. Missing values are omitted, unless the name would clash."""
    full = ["/".join(value or "none" for value in row) for row in values]
    short = ["/".join(filter(None, row)) for row in values]
    uses = Counter([*short, *taken, *(name for name, own in zip(full, short, strict=True) if name != own)])
    return [own if own and uses[own] == 1 else name for name, own in zip(full, short, strict=True)]


def family_advice(store: LogitStore, name: str) -> str:
    """Advise on how to get two families of several models, using the option called `name`."""
    usable = [
        column
        for column in model_table(store).columns
        if sum(len(group.models) > 1 for group in _meta_groups(store, column)) > 1
    ]
    if usable:
        return f"Name the meta columns that make a family with {option(name)}, such as {usable[0]!r}."
    return (
        f"No meta column makes two families. Add models, or give them meta columns, which "
        f"{option('pattern')} reads from file names."
    )


def _accuracy_groups(store: LogitStore, split: str, bins: int, spacing: str) -> list[_Group]:
    """Bin the models by their accuracy on a split, from the lowest up, omitting empty bins."""
    check_name("spacing", spacing, ["quantile", "width"])
    models, accuracy = _accuracies(store, split)
    if spacing == "quantile":
        bin_of = np.empty(len(models), np.int64)
        bin_of[np.argsort(accuracy, kind="stable")] = np.arange(len(models)) * bins // len(models)
    else:
        bin_of = np.digitize(accuracy, np.histogram_bin_edges(accuracy, bins)[1:-1])
    return [_Group(f"bin{number}", models[bin_of == number]) for number in np.unique(bin_of)]


def _accuracies(store: LogitStore, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the models that have the split, and the accuracy of each."""
    check_name("split", split, store.splits)
    data = split_data(store, split)
    if data.labels is None:
        raise ValueError(
            f"Split {split!r} has no labels, so it gives no accuracies. Bin on a labelled split."
        )
    if not data.present.all():
        lacking = listing(store.models.index[~data.present])
        warn(f"These models lack split {split!r}, so they are in no bin: {lacking}.")
    models = np.flatnonzero(data.present)
    return models, accuracies(data, models)
