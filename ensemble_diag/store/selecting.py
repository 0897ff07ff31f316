"""Working with a split's examples: selecting models and rows, holding rows out, and annotating them."""

from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import (
    advice_for,
    check_name,
    checked_count,
    counted,
    listing,
    option,
    suggestion,
)
from ensemble_diag.poolings import softmax
from ensemble_diag.readers.companions import read_example_columns
from ensemble_diag.readers.example_columns import (
    as_columns,
    checked_column,
    fold_order_note,
    is_missing,
    per_example_values,
    typed_array,
    warn_of_columns,
)
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.records import (
    ID_NAME,
    Provenance,
    SplitData,
    id_attributes,
)
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.views import RowView, SplitView
from ensemble_diag.validation.ids import as_text, positions_of, show_ids

FIT_PART, HELD_PART = "-fit", "-held"  # The suffixes that `hold_out` adds to a split's name.


def example_columns(backend: Backend, splits: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for split in splits for name in backend.columns(split)))


def refuse_example_columns(given: Any, meta: Collection[str], backend: Backend, splits: list[str]) -> None:
    """Refuse a column of examples where a meta column is needed, and say what to use instead."""
    for name in _listed(given):
        if isinstance(name, str) and name not in meta and name in example_columns(backend, splits):
            choosing = advice_for(
                python=f"store.sel(example={{{name!r}: ...}})", command=f"--where {name}=VALUE"
            )
            raise ValueError(
                f"There is no meta column {name!r}: that column describes examples, not models. Choose "
                f"examples with {choosing}, or break a result down with {option('per', name)}."
            )


def models_with(models: pd.DataFrame, column: str, wanted: Any) -> set[str]:
    """Return the models whose meta column has one of the wanted values."""
    check_name("meta column", column, list(models.columns))
    values, found = models[column], set()
    for value in _listed(wanted):
        matches = values.isna() if pd.isna(value) else values == value
        if not matches.any():
            known = values.dropna().unique().tolist()
            spelled = {str(other): other for other in known}
            advice = (
                f"Did you mean {spelled[str(value)]!r}?"
                if str(value) in spelled
                else suggestion(value, spelled)
            )
            raise ValueError(f"No model has {column}={value!r}. {advice}")
        found.update(models.index[matches])
    return found


def chosen_rows(
    backend: Backend, splits: list[str], example: Any, label_names: list[Any] | None
) -> dict[str, np.ndarray]:
    """Return the positions of the chosen examples, for each split that has any of them."""
    if isinstance(example, Mapping):
        rows = _by_columns(backend, splits, example, label_names)
    else:
        given = sorted(example, key=str) if isinstance(example, set | frozenset) else example
        values = typed_array(given if np.ndim(given) else _listed(given), option("example"))
        if values.dtype == bool:
            rows = _by_mask(backend, splits, example)
        else:
            rows = _by_ids(backend, splits, as_text(values) if values.dtype.kind == "f" else values)
    if not any(map(len, rows.values())):
        raise ValueError(f"{option('example')} leaves no example of {listing(splits)}. Choose at least one.")
    return {split: some for split, some in rows.items() if len(some)}


def cut_in_two(backend: Backend, splits: list[str], split: SplitData, share: float, seed: int) -> SplitView:
    """Hold out a random share of the groups, or else a contiguous block of each class's rows."""
    if not isinstance(share, Real) or not 0 < share < 1:
        raise ValueError(f"{option('share')} must be above 0 and below 1, not {share!r}.")
    names = split.name + FIT_PART, split.name + HELD_PART
    if taken := [name for name in names if name in splits]:
        raise ValueError(f"The store has {listing(taken)} already. Leave that out first, with sel.")
    units, unit = (
        (np.arange(split.n_examples), "example") if split.groups is None else (split.groups, "group")
    )
    count = int(units.max()) + 1
    if not 0 < round(share * count) < count:
        raise ValueError(
            f"Split {split.name!r} has {counted(count, unit)}, so {option('share', share)} leaves one part "
            "empty. Each needs at least one."
        )
    seed, size = checked_count("seed", seed, 0), round(share * count)
    if split.groups is None:
        held = np.isin(units, cutting_order(split, units, seed)[-size:])
    else:
        held = np.random.default_rng(seed).permutation(count)[units] < size
    parts: dict[str, tuple[Backend, str]] = {}
    for name in splits:
        if name != split.name:
            parts[name] = backend, name
            continue
        for part, rows in zip(names, (~held, held), strict=True):
            parts[part] = RowView(backend, {name: np.flatnonzero(rows)}), name
    return SplitView(backend, parts)


def share_examples(split: str, other: str) -> bool:
    """Return whether two names are the same split, or one was cut from the other by `hold_out`."""
    whole, part = sorted((split, other), key=len)
    return whole == part or part.startswith((whole + FIT_PART, whole + HELD_PART))


def _listed(wanted: Any) -> list[Any]:
    return list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]


def _by_mask(backend: Backend, splits: list[str], mask: Any) -> dict[str, np.ndarray]:
    if len(splits) > 1:
        raise ValueError(
            f"A mask is for one split, but there are {listing(splits)}. Add {option('split')} to say which."
        )
    chosen = per_example_values(mask, backend.axes(splits[0]), f"The mask for split {splits[0]!r}")
    return {splits[0]: np.flatnonzero(chosen)}


def _by_ids(backend: Backend, splits: list[str], wanted: np.ndarray) -> dict[str, np.ndarray]:
    wanted = wanted[~pd.Index(wanted).duplicated()]
    ids = {split: backend.axes(split).example_ids for split in splits}
    known = {split: each for split, each in ids.items() if each is not None}
    if not known:
        if len(splits) > 1:
            raise ValueError(
                f"The splits {listing(splits)} have no ids, and row numbers are for one split. "
                f"Add {option('split')} to say which."
            )
        n_examples = backend.axes(splits[0]).shape[0]
        known = {splits[0]: np.arange(n_examples)}
    places = {split: positions_of(wanted, each) for split, each in known.items()}
    if (unknown := np.max(list(places.values()), axis=0) < 0).any():
        raise ValueError(
            f"No example of {listing(known)} has {show_ids(wanted[unknown])}. store.examples(split) lists "
            "the ids; to choose by a column, give a dict such as {'site': 'north'}."
        )
    return {split: found[found >= 0] for split, found in places.items()}


def _by_columns(
    backend: Backend, splits: list[str], wanted: Mapping[str, Any], label_names: list[Any] | None
) -> dict[str, np.ndarray]:
    tables = {split: dict(backend.columns(split)) for split in splits}
    for split, table in tables.items():
        if (labels := backend.axes(split).labels) is not None:
            table["label"] = labels if label_names is None else np.array(label_names)[labels]
    kept = {split: np.ones(backend.axes(split).shape[0], bool) for split in splits}
    for name, values in wanted.items():
        check_name("example column", name, dict.fromkeys(key for table in tables.values() for key in table))
        if lacking := [split for split in splits if name not in tables[split]]:
            raise ValueError(
                f"The column {name!r} is not on {counted(len(lacking), 'split')}: {listing(lacking)}. "
                f"Add {option('split', [split for split in splits if split not in lacking])}."
            )
        values = _listed(values)
        found = np.zeros(len(values), bool)
        for split, table in tables.items():
            rows, used = _matches(table[name], values)
            kept[split] &= rows
            found |= used
        if not found.all():
            value = values[found.argmin()]
            known = np.unique(np.concatenate([as_text(table[name]) for table in tables.values()]))
            raise ValueError(f"No example has {name}={value!r}. {suggestion(value, known.tolist())}")
    return {split: np.flatnonzero(rows) for split, rows in kept.items()}


def _matches(column: np.ndarray, values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows hold one of the values, and which values occur. None stands for a missing value."""
    wanted = typed_array(values, option("example"))
    if column.dtype.kind == "M":
        dates = pd.to_datetime(wanted, errors="coerce", format="mixed").to_numpy()
        rows, used = np.isin(column, dates), np.isin(dates, column)
    else:
        alike = column.dtype.kind == wanted.dtype.kind or "U" not in (column.dtype.kind, wanted.dtype.kind)
        held, asked = map(pd.Index, (column, wanted) if alike else (as_text(column), as_text(wanted)))
        rows, used = held.isin(asked), asked.isin(held)
    absent, asks_absent = is_missing(column), is_missing(wanted)
    return np.where(absent, asks_absent.any(), rows), np.where(asks_absent, absent.any(), used)


# Cutting a split into parts that respect the order of its rows
#
# Files often come site by site or in time order, with no column that says so. A random cut then puts each
# site on both sides, and the held-out score is too good. So each class's rows are cut into contiguous blocks,
# as scikit-learn's unshuffled `StratifiedKFold` does. On shuffled rows that is the same as a random cut.

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples, modulo 1, are spread evenly.
# The check for sorted rows reads this many short runs of rows, of a few models, so its cost is fixed.
_RUNS, _ROWS_PER_RUN, _MOST_MODELS, _MOST_CLASSES = 32, 16, 24, 20
# Rows count as sorted if a score moves one way in this share of the pairs, and there are enough pairs.
_SORTED_SHARE, _LEAST_PAIRS = 0.9, 30


def cutting_order(split: SplitData, rows: np.ndarray, seed: int) -> np.ndarray:
    """Arrange the ascending `rows` so that any slice of them is a contiguous block of each class.

    Every slice has about the split's class mix. With a seed of 0 the blocks start at the first row; another
    seed moves the start, and wraps around. Rows that are sorted by a score are shuffled first, because
    their blocks would hold only easy or only hard examples.
    """
    if _is_sorted_by_a_score(split):
        rows = np.random.default_rng(seed).permutation(rows)
    labels = np.zeros(len(rows), int) if split.labels is None else split.labels[rows]
    sizes = np.bincount(labels)[labels]
    # Each class starts at its mean position in the file, so that tiny classes do not all share one block.
    phases = np.bincount(labels, np.arange(len(rows)) + 0.5)[labels] / (sizes * len(rows))
    ordered = rows[np.argsort((_ranks_within_class(labels) + phases) / sizes, kind="stable")]
    return np.roll(ordered, round(seed * _GOLDEN_RATIO % 1 * len(rows)))


def _ranks_within_class(labels: np.ndarray) -> np.ndarray:
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _is_sorted_by_a_score(split: SplitData) -> bool:
    """Test for a steep trend within classes, with the sign test of Cox and Stuart (1955).

    Each sampled row is paired with the row of its class that comes half of that class's sample later.
    """
    if not split.present.any():
        return False
    labels, scores = _sampled_scores(split)
    order = np.argsort(labels, kind="stable")
    halves = (np.bincount(labels)[labels] // 2)[order]
    first = np.flatnonzero(_ranks_within_class(labels)[order] < halves)
    changes = scores[order[first + halves[first]]] - scores[order[first]]
    rises, falls = (changes > 0).sum(0), (changes < 0).sum(0)
    pairs = rises + falls
    return bool(((pairs >= _LEAST_PAIRS) & (np.maximum(rises, falls) >= _SORTED_SHARE * pairs)).any())


def _sampled_scores(split: SplitData) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of a sample of rows, and the (row, score) values that people sort files by.

    The scores are the confidence, the predicted class, and the probabilities of the true class and of each
    class, for some of the models and for their average.
    """
    models = np.flatnonzero(split.present)
    models = models[:: -(-len(models) // _MOST_MODELS)]
    stride = max(-(-split.n_examples // _RUNS), _ROWS_PER_RUN)
    all_labels, all_scores = [], []
    for start in range(0, split.n_examples, stride):
        stop = min(start + _ROWS_PER_RUN, split.n_examples)
        logits = np.empty((len(models), stop - start, split.n_classes), np.float32)
        split.read(models, start, stop, logits)
        probs = softmax(logits)
        probs = np.concatenate([probs, probs.mean(0, keepdims=True)])
        labels = np.zeros(stop - start, int) if split.labels is None else split.labels[start:stop]
        of_true_class = probs[:, np.arange(len(labels)), labels]
        scores = np.dstack([probs.max(2), probs.argmax(2), of_true_class, probs[..., :_MOST_CLASSES]])
        all_labels.append(labels)
        all_scores.append(np.hstack(list(scores)).astype(np.float32))
    return np.concatenate(all_labels), np.concatenate(all_scores)


# The columns that describe a split's examples


def annotate(backend: Backend, split: str, given: Mapping[str, Any]) -> None:
    """Add or replace columns, skipping any that are None. If one is bad, none is added."""
    if not (given := {name: each for name, each in given.items() if each is not None}):
        return
    axes, where, origin = backend.axes(split), f"split {split!r}", _origin(backend, split)
    new = {name: checked_column(name, each, axes, where, origin=origin) for name, each in given.items()}
    warn_of_columns(new, backend.columns(split), split)
    backend.set_columns(split, new)


def _origin(backend: Backend, split: str) -> Provenance:
    """Return the provenance of the split's first model, which fixed the order of its rows."""
    first = next(name for name in backend.models if name in backend.splits[split])
    return backend.logits(split, first).provenance


def annotate_from_file(backend: Backend, data: SplitData, file: Path, layout: FileLayout) -> None:
    """Add a file's columns. Rows are matched by id, or by position if there are none or `id_column` is ""."""
    found, ids = read_example_columns(file, layout, id_attributes(data.provenances())[ID_NAME])
    in_order = fold_order_note(_origin(backend, data.name))
    in_order += f"If its rows are in the order of the examples, pass {option('id_column', '')}."
    if ids is None and data.example_ids is not None and layout.id_column != "":
        raise ValueError(
            f"The examples of split {data.name!r} have ids, but none were found in {file}. Name them with "
            f"{option('id_column')}. {in_order}"
        )
    if ids is not None and data.example_ids is None:
        if not np.array_equal(ids, np.arange(len(ids))):
            raise ValueError(f"{file} has ids, but split {data.name!r} has none to match. {in_order}")
        ids = None
    axes, new = backend.axes(data.name), {}
    for each in found:
        if ids is not None and len(ids) != len(each.cells):
            raise ValueError(f"{file} has {len(ids):,} ids, but {len(each.cells):,} of {each.heading!r}.")
        for name, values in as_columns(each).items():
            given = values if ids is None else pd.Series(values, pd.Index(ids, name="id"))
            new[name] = checked_column(name, given, axes, each.file, each.heading)
    annotate(backend, data.name, new)


def example_table(data: SplitData, classes: list[Any] | None) -> pd.DataFrame:
    """Build the DataFrame that `store.examples` returns."""
    heading = id_attributes(data.provenances())[ID_NAME] or "example"
    ids = range(data.n_examples) if data.example_ids is None else data.example_ids
    table = pd.DataFrame(index=pd.Index(ids, name=heading, copy=True))
    if data.labels is not None:
        table["label"] = data.labels.copy() if classes is None else pd.Index(classes)[data.labels]
    for name, values in data.columns.items():
        column = pd.Series(values, table.index, copy=True)
        table[name] = column.mask(values == "") if values.dtype.kind == "U" else column
    return table
