"""The usual ways to make ensembles of a store's models. Each is repeatable and gives no ensemble twice."""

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

# The groups of models that builders draw from: by meta columns, or by accuracy.


class Group(NamedTuple):
    name: str  # empty for the whole store
    models: np.ndarray  # ascending positions in the store


def model_table(store: LogitStore) -> pd.DataFrame:
    table = store.models
    if not len(table):
        raise ValueError("The store has no models. Add some before making ensembles of them.")
    return table


def as_text(column: pd.Series) -> np.ndarray:
    """A meta column as strings, empty where a model has no value."""
    return np.array(["" if pd.isna(value) else str(value) for value in column.tolist()], dtype=object)


def meta_groups(store: LogitStore, columns: str | Sequence[str] | None) -> list[Group]:
    """Models equal in `columns`, or families if that is None, in the order of the store."""
    table = model_table(store)
    numbers, used = family_ids(store, [columns] if isinstance(columns, str) else columns)
    texts = [as_text(table[column]) for column in used]
    positions = [np.flatnonzero(numbers == number) for number in pd.unique(np.asarray(numbers))]
    values = [[text[models[0]] for text in texts] for models in positions]
    return list(map(Group, group_names(values, taken=["all", *table.index]), positions))


def group_names(values: Sequence[Sequence[str]], taken: Iterable[str] = ()) -> list[str]:
    """Each group's values, joined. One that it lacks is left out, unless the name would then be another's."""
    full = ["/".join(value or "none" for value in row) for row in values]
    short = ["/".join(filter(None, row)) for row in values]
    uses = Counter([*short, *taken, *(name for name, own in zip(full, short, strict=True) if name != own)])
    return [own if own and uses[own] == 1 else name for name, own in zip(full, short, strict=True)]


def family_advice(store: LogitStore, name: str) -> str:
    """How to come by two families of several models, through the option that names their meta columns."""
    usable = [
        column
        for column in model_table(store).columns
        if sum(len(group.models) > 1 for group in meta_groups(store, column)) > 1
    ]
    if usable:
        return f"Name the meta columns that make a family with {option(name)}, such as {usable[0]!r}."
    return (
        f"No meta column makes two. Add models, or give them meta, which {option('pattern')} reads from file "
        "names."
    )


def accuracy_groups(store: LogitStore, split: str, bins: int, spacing: str) -> list[Group]:
    """Models of like accuracy on a split, the least accurate first. Empty bins are left out."""
    check_name("spacing", spacing, ["quantile", "width"])
    models, accuracy = _accuracies(store, split)
    if spacing == "quantile":
        bin_of = np.empty(len(models), np.int64)
        bin_of[np.argsort(accuracy, kind="stable")] = np.arange(len(models)) * bins // len(models)
    else:
        bin_of = np.digitize(accuracy, np.histogram_bin_edges(accuracy, bins)[1:-1])
    return [Group(f"bin{number}", models[bin_of == number]) for number in np.unique(bin_of)]


def _accuracies(store: LogitStore, split: str) -> tuple[np.ndarray, np.ndarray]:
    """The models that have the split, and the accuracy of each."""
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


# The usual ways to make ensembles of a store's models. Each is repeatable and gives no ensemble twice.

MAX_ENSEMBLES = 2_000_000
MAX_MEMBERS = 50_000_000


def families(store: StoreLike, *, family: str | Sequence[str] | None = None) -> Ensembles:
    """Each family of two or more models, and `all`; `all` alone when there is one family.

    This is the default of every analysis. A family is the models that are equal in the meta columns
    `family`, by default all but `seed`, and is named for its values, as in ``resnet18/erm``.
    The default also leaves out, with a warning, a column that differs for each seed, such as a latency.

    Such a column is one in which most models have a value, and all its texts or over three quarters of its
    numbers are distinct, where the models that are equal in the others all have different seeds. A name
    leaves out the values that the family lacks, or writes them as ``none`` if it would otherwise be that of
    another family, of a model, or ``all``.
    """
    store = as_store(store)
    groups = meta_groups(store, family)
    chosen = [group for group in groups if len(group.models) > 1] if len(groups) > 1 else []
    everything = Group("all", np.arange(len(store.models)))
    return _one_each(store, [*chosen, everything])


def subsets(
    store: StoreLike, size: int | Iterable[int], *, by: str | Sequence[str] | None = None
) -> Ensembles:
    """Every subset of `size` models, where `size` is one number or several, such as a range.

    With `by`, the members of a subset share those meta columns. Names are like ``erm/size4/0``.

    A group with too few models gives no ensemble of that size, and a warning names it. No builder gives an
    ensemble twice. One call of `subsets`, `sample` or `binned` makes at most 2,000,000 ensembles, with
    50,000,000 members in all.
    """
    store = as_store(store)
    draws = _draws(meta_groups(store, [] if by is None else by), _checked_sizes(store, size))
    sampling = advice_for(python="sample(store, size, n)", command="--sample N")
    _check_room(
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
    """Up to `n` distinct random subsets for each size and group; all of them where there are no more.

    `size` and `by` are as in `subsets`.
    """
    store = as_store(store)
    groups = meta_groups(store, [] if by is None else by)
    return _sampled(store, groups, _checked_sizes(store, size), checked_count("n", n), _generator(seed))


def heterogeneous(
    store: StoreLike, *, shuffles: int = 10, seed: int = 0, family: str | Sequence[str] | None = None
) -> Ensembles:
    """The models of the families, shuffled and cut into groups of the families' sizes.

    These are the mixed counterparts of `families`: the same models and sizes, so families of one take
    no part. A group that an earlier shuffle gave is dropped. Names are like ``shuffle0/2``.
    """
    store = as_store(store)
    rng = _generator(seed)
    groups = [group.models for group in meta_groups(store, family) if len(group.models) > 1]
    if len(groups) < 2:
        raise ValueError(
            f"Mixing needs at least two families of two or more models, and the store has {len(groups)}. "
            + family_advice(store, "family")
        )
    models, cuts = np.concatenate(groups), np.cumsum([len(group) for group in groups])[:-1]
    mixed: dict[bytes, Group] = {}
    for shuffle in range(checked_count("shuffles", shuffles)):
        for number, members in enumerate(map(np.sort, np.split(rng.permutation(models), cuts))):
            mixed.setdefault(members.tobytes(), Group(f"shuffle{shuffle}/{number}", members))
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
    """Up to `n` distinct random subsets from each of `bins` bins of models of like accuracy on `split`.

    With `spacing="quantile"` the bins hold equally many models; with `"width"` they span equal ranges
    of accuracy. Names are like ``bin0/size4/0``, and bin 0 is the least accurate.
    """
    store = as_store(store)
    sizes, n, rng = _checked_sizes(store, size), checked_count("n", n), _generator(seed)
    return _sampled(store, accuracy_groups(store, split, checked_count("bins", bins), spacing), sizes, n, rng)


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


def _draws(groups: list[Group], sizes: list[int]) -> list[tuple[Group, int]]:
    """Each group with each size that it has enough models for."""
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


def _check_room(draws: list[tuple[Group, int]], most_each: float, advice: str) -> None:
    ensembles = members = 0.0
    for group, size in draws:
        count = min(math.comb(len(group.models), size), most_each, MAX_ENSEMBLES + 1)
        ensembles, members = ensembles + count, members + count * size
        if ensembles > MAX_ENSEMBLES or members > MAX_MEMBERS:
            raise ValueError(
                f"The subsets of {size} among {len(group.models):,} models make too many to hold: "
                f"the limit is {MAX_ENSEMBLES:,} ensembles, with {MAX_MEMBERS:,} members in all. {advice}"
            )


def _one_each(store: LogitStore, groups: list[Group]) -> Ensembles:
    blocks = [group.models[np.newaxis] for group in groups]
    return wrap(from_blocks([group.name for group in groups], blocks, store.models.index.tolist()))


def _drawn(
    store: LogitStore, draws: list[tuple[Group, int]], pick: Callable[[int, int], np.ndarray]
) -> Ensembles:
    """Ensembles from `pick(n_models, size)`, which gives rows of positions within a group."""
    names, blocks = [], []
    for group, size in draws:
        blocks.append(group.models[pick(len(group.models), size)])
        prefix = f"{group.name}/size{size}" if group.name else f"size{size}"
        names += [f"{prefix}/{number}" for number in range(len(blocks[-1]))]
    return wrap(from_blocks(names, blocks, store.models.index.tolist()))


def _sampled(
    store: LogitStore, groups: list[Group], sizes: list[int], n: int, rng: np.random.Generator
) -> Ensembles:
    draws = _draws(groups, sizes)
    _check_room(draws, n, "Draw fewer.")
    return _drawn(store, draws, lambda n_models, size: _random_subsets(n_models, size, n, rng))


def _every_subset(n_models: int, size: int) -> np.ndarray:
    return np.fromiter(chain.from_iterable(combinations(range(n_models), size)), np.int64).reshape(-1, size)


def _random_subsets(n_models: int, size: int, n: int, rng: np.random.Generator) -> np.ndarray:
    total = math.comb(n_models, size)
    if total <= 2 * n:  # most draws would be repeats
        return _every_subset(n_models, size)[np.sort(rng.permutation(total)[:n])]
    rows = np.empty((0, size), np.int64)
    while len(rows) < n:
        rows = np.concatenate([rows, _floyd(n_models, size, 2 * (n - len(rows)), rng)])
        rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]
    return rows[:n]


def _floyd(n_models: int, size: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """`n` independent uniform subsets, by Floyd's algorithm run on all of them at once."""
    rows = np.empty((n, size), np.int64)
    for column, top in enumerate(range(n_models - size, n_models)):
        drawn = rng.integers(top + 1, size=n)
        rows[:, column] = np.where((rows[:, :column] == drawn[:, np.newaxis]).any(axis=1), top, drawn)
    return np.sort(rows, axis=1)
