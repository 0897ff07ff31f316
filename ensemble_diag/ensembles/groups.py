"""The groups of models that builders draw from: by meta columns, or by accuracy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import check_name, listing, option, warn
from ensemble_diag.store import LogitStore, accuracies, family_ids, split_data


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
