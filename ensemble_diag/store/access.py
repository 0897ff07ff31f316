"""What the layers above use of a store: its splits as arrays, families of models, and the default splits."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from ensemble_diag._messages import advice_for, checked_names, listing, option, warn
from ensemble_diag.readers.layout import FileLayout
from ensemble_diag.records import Axes, PathLike, Predictions, Provenance, SplitData
from ensemble_diag.store import disk
from ensemble_diag.store.admission import admit
from ensemble_diag.store.logit_store import LogitStore, open_store
from ensemble_diag.store.saving import absolute, names_single_file, open_backend
from ensemble_diag.store.selecting import FIT_PART, annotate_from_file, refuse_example_columns
from ensemble_diag.validation.alignment import aligned
from ensemble_diag.validation.labels import PositiveClass, positive_of

StoreLike: TypeAlias = LogitStore | str | os.PathLike[str] | xr.Dataset

_VALUES_PER_READ = 1 << 22


def as_store(given: StoreLike) -> LogitStore:
    """Return the store itself, or open one from a path or an xarray Dataset."""
    if isinstance(given, LogitStore):
        return given
    if isinstance(given, str | os.PathLike):
        return open_store(given)
    if isinstance(given, xr.Dataset | xr.DataArray):
        return LogitStore.from_xarray(given)
    raise ValueError(
        f"Expected a LogitStore, the path of one, or an xarray Dataset, but got {type(given).__name__}. "
        "Make a store with LogitStore.from_arrays or LogitStore.from_files."
    )


def split_data(store: LogitStore, split: str) -> SplitData:
    """Return one split's labels and sizes, and the means to read its logits in blocks."""
    return store._split_data(split)


def annotate_from(store: LogitStore, split: str, file: Path, layout: FileLayout) -> None:
    """Annotate a split with the columns of a file."""
    annotate_from_file(store._writable_backend(), split_data(store, split), file, layout)


def class_labels(store: LogitStore) -> list[str] | None:
    """Return how the labels spelled classes that have no names, or None if they were 0, 1, 2, ..."""
    spelled = None if names_its_classes(store) else store._label_names()
    return spelled and list(map(str, spelled))


def label_type_of(store: LogitStore, split: SplitData) -> str | None:
    """Return "int", "float" or "bool" if the split's labels had that type and the class names spell it."""
    names = class_labels(store) or store.classes
    recorded = (each["label_type"] for each in split.provenances() if each.get("label_type"))
    given = next(recorded, "text" if names_its_classes(store) else "number")
    if given == "text":
        return None
    if given == "bool" and set(names) in ({"0", "1"}, {"False", "True"}):
        return "bool"
    for number in (int, float):
        with suppress(ValueError):
            if all(str(number(name)) == name for name in names):
                return number.__name__
    return None


def positive_class_of(store: LogitStore) -> PositiveClass:
    """Return the position of the positive class of a two-class store, and what decided it."""
    return positive_of(store._backend.axes(None))


def names_its_classes(store: LogitStore) -> bool:
    """Return whether the classes have names, rather than only column numbers."""
    return store._backend.axes(None).class_names is not None


def accuracies(data: SplitData, models: np.ndarray) -> np.ndarray:
    """Compute the accuracy of some models without compiling a kernel. It is NaN without labels."""
    if data.labels is None:
        return np.full(len(models), np.nan)
    step = min(data.n_examples, max(1, _VALUES_PER_READ // data.n_classes))
    block = np.empty((1, step, data.n_classes), np.float32)
    right = np.zeros(len(models))
    weights = np.ones(data.n_examples) if data.weights is None else data.weights
    for row in range(len(models)):
        for start in range(0, data.n_examples, step):
            stop = min(start + step, data.n_examples)
            data.read(models[row : row + 1], start, stop, block)
            right[row] += weights[start:stop] @ (
                block[0, : stop - start].argmax(axis=1) == data.labels[start:stop]
            )
    return np.asarray(right / weights.sum())


# What `collect` and `train` need from a store


def refresh(store: LogitStore) -> None:
    """Take in the models that other writers have added since the store was opened."""
    backend = store._writable_backend()
    if backend.path is not None:
        store._backend, store._table = open_backend(backend.path, writable=True), None


def holds(store: LogitStore, split: str, model: str) -> bool:
    """Return whether the split has the model, even if another writer has only just added it."""
    return store._writable_backend().has(split, model)


def splits_of(store: LogitStore, model: str) -> list[str]:
    """List the splits that this store object knows the model to have."""
    return [split for split, models in store._backend.splits.items() if model in models]


def axes_of(store: LogitStore, split: str) -> Axes:
    """Return what is known so far about the split's rows and columns."""
    return store._writable_backend().axes(split)


def check_examples(store: LogitStore, split: str, given: Predictions, n_rows: int, n_columns: int) -> None:
    """Refuse labels, ids and classes that do not fit the split, before any logits are computed."""
    blank = np.zeros((n_rows, n_columns), np.int8)
    aligned(blank, given, axes_of(store, split), f"{given.name} on split {split!r}")


def provenance_of(store: LogitStore, split: str, model: str) -> Provenance:
    return store._backend.logits(split, model).provenance


def first_provenances(store: LogitStore, split: str) -> list[Provenance]:
    """Return the provenance of a few of a split's models, which shows what data it holds."""
    return [provenance_of(store, split, model) for model in islice(store._backend.splits.get(split, ()), 5)]


def add_predictions(store: LogitStore, split: str, given: Predictions, *, overwrite: bool) -> None:
    """Add one model, as `store.add` does, with its provenance."""
    admit(store._writable_backend(), split, [given], overwrite=overwrite)


def filled_store(path: PathLike, fill: Callable[[LogitStore], None]) -> LogitStore:
    """Open or create the folder store at `path`, and let `fill` add to it.

    A new store is filled under a hidden name, so that bad input leaves no empty store behind. Creating it and
    deleting it again could take it away from another job.
    """
    place = absolute(path)
    if not names_single_file(place) and disk.can_write_in(place) and not disk.names_in(place, r"[^.].*"):
        with disk.draft_of(place) as draft:
            fill(open_store(draft, mode="a"))
            if disk.install_store(draft, place, joinable=True):
                return open_store(place, mode="a")
    store = open_store(place, mode="a")  # it was there, or another job has created it since
    disk.clear_abandoned(place)
    fill(store)
    return store


# Which models are one family.

_Rows: TypeAlias = Sequence[Mapping[str, Any]]

_SEED = "seed"
_DISTINCT = 0.75  # of a column's numbers, if it is a measurement: a few rounded ones coincide


def family_ids(store: LogitStore, family: str | Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    """Number each model's family in order of first appearance, and list the meta columns that define one.

    With `family=None`, those are all columns but `seed` and the ones that differ between the seeds of a
    family, such as a latency. An empty list makes one family of all the models.
    """
    rows = [store._backend.models[name] for name in store._names]
    known = list(dict.fromkeys(column for row in rows for column in row))
    if family is None:
        columns = _usual_columns(rows, [column for column in known if column != _SEED])
    elif isinstance(family, list | tuple) and not family:
        columns = []
    else:
        check_not_of_examples(store, family, known)
        columns = checked_names("meta column", family, known)
    return np.array(_numbered(rows, columns), dtype=np.intp), columns


def check_not_of_examples(store: LogitStore, columns: Any, meta: Sequence[str]) -> None:
    """Refuse a column that describes examples where a meta column is needed."""
    if isinstance(columns, str | list | tuple):  # an iterator would be used up
        refuse_example_columns(columns, meta, store._backend, store.splits)


def _numbered(rows: _Rows, columns: Sequence[str]) -> list[int]:
    numbers: dict[tuple[object, ...], int] = {}
    return [numbers.setdefault(tuple(map(row.get, columns)), len(numbers)) for row in rows]


def _usual_columns(rows: _Rows, columns: list[str]) -> list[str]:
    """Leave out the meta columns that are measurements of each model, and not how it was made."""
    shared = [column for column in columns if not _differs_for_each(rows, column)]
    ids = _numbered(rows, shared)
    own = [name for name in columns if name not in shared and _numbered(rows, [*shared, name]) != ids]
    if not own:
        return columns
    sizes = Counter(ids)
    seeds = [(number, row.get(_SEED)) for number, row in zip(ids, rows, strict=True) if sizes[number] > 1]
    if len(set(seeds)) == len(seeds) and all(seed is not None for _, seed in seeds):
        warn(
            f"Families are made without the meta in {listing(own)}, which differs from model to model where "
            f"all else but the seed is equal. To choose their columns yourself, give {option('family')}."
        )
        return [column for column in columns if column not in own]
    if sum(size > 1 for size in sizes.values()) > 1 and all(_is_cost_or_path(rows, name) for name in own):
        warn(
            f"The meta in {listing(own)} differs from model to model, so it splits up the models that are "
            f"equal in {listing(shared)}. If those are families, give {option('family', shared)}."
        )
    return columns


def _values(rows: _Rows, column: str) -> list[Any]:
    return [row[column] for row in rows if row.get(column) is not None]


def _differs_for_each(rows: _Rows, column: str) -> bool:
    """Return whether nearly every model has its own value in a meta column."""
    values = _values(rows, column)
    if len(values) <= len(rows) / 2:
        return False
    if all(isinstance(value, Real) for value in values):
        return len(set(values)) > _DISTINCT * len(values)
    return len(set(values)) == len(values)


def _is_cost_or_path(rows: _Rows, column: str) -> bool:
    """Return whether a column holds numbers or paths. Other text usually names an architecture."""
    return all(isinstance(value, Real) or {"/", "\\"} & set(str(value)) for value in _values(rows, column))


# Which split is meant when none is named: the one to score, the one to fit on, and the reference.

TEST, VAL = "test", "val"
VALIDATION = (VAL, "valid", "validation", "dev", "oof")  # the usual names of the split to fit on
GIVE_LABELS = (  # for commands
    "Give --labels with the predictions; a store takes them through `ensemble-diag import`, with --overwrite."
)


def _give_labels() -> str:
    python = (
        "Give labels= with the predictions; a store takes them through add or add_files, with overwrite=True."
    )
    return advice_for(python=python, command=GIVE_LABELS)


def first_to_score(names: Iterable[str]) -> str:
    """Choose the split to score by default: `test`, or else the first."""
    return min(names, key=lambda name: name != TEST, default=TEST)


def is_for_fitting(name: str) -> bool:
    """Return whether a split is a validation split by its name, or what `hold_out` left of a split."""
    return name in VALIDATION or name.endswith(FIT_PART)


def first_to_fit(names: Iterable[str]) -> str:
    """Choose the split to fit on by default: a validation split, or else `test`, or else the first."""
    return min(names, key=lambda name: (not is_for_fitting(name), name != VAL, name != TEST))


def first_shifted(names: Iterable[str], reference: str) -> str:
    """Choose the split to compare with the reference by default."""
    return min(names, key=lambda name: (name == reference, is_for_fitting(name)), default="")


def first_to_report(store: LogitStore, fit: str | None) -> str:
    """Choose the split that a report scores: a labelled one, with `test` first and the fit split last."""
    names = labelled_splits(store) or store.splits
    return first_to_score(
        [name for name in names if name != fit and (fit or not is_for_fitting(name))] or names
    )


def chosen_split(store: LogitStore, split: str | None) -> SplitData:
    """Return the named split, or else the only one, or else `test`."""
    if split is None:
        if len(store.splits) > 1 and TEST not in store.splits:
            raise ValueError(
                f"Name one of the store's splits with {option('split')}: {listing(store.splits)}."
            )
        split = first_to_score(store.splits)
    return split_data(store, split)


def default_reference(store: LogitStore, *, needs_labels: bool) -> str:
    """Choose the in-distribution split: `test`, or else the only labelled or the only validation split."""
    labelled = labelled_splits(store)
    usable = labelled if needs_labels else store.splits
    for names in ([TEST], labelled, VALIDATION):
        if len(found := [name for name in usable if name in names]) == 1:
            return found[0]
    if not usable:
        raise ValueError(f"The reference split needs labels, and no split has any. {_give_labels()}")
    raise ValueError(
        f"It is not clear which split is the reference. Name one of {listing(usable)} with "
        f"{option('reference')}."
    )


def reference_split(store: LogitStore, name: str | None) -> SplitData:
    """Return the labelled split from which a shift is measured."""
    reference = split_data(store, default_reference(store, needs_labels=True) if name is None else name)
    if reference.labels is None:
        raise ValueError(f"The reference split {name!r} has no labels. {another_split(store, 'reference')}")
    return reference


def labelled_splits(store: LogitStore) -> list[str]:
    return [name for name in store.splits if split_data(store, name).labels is not None]


def another_split(store: LogitStore, chooser: str) -> str:
    """Advise what to do when the option `chooser` names a split without labels."""
    labelled = labelled_splits(store)
    return f"Name one of {listing(labelled)} with {option(chooser)}." if labelled else _give_labels()


def fit_split(store: LogitStore, fit: str | None) -> tuple[SplitData, np.ndarray]:
    """Return the split to fit on, and its labels. The default is `val`, `test` or the only labelled one."""
    split = split_data(store, _default_fit(store) if fit is None else fit)
    if split.labels is None:
        raise ValueError(f"Split {split.name!r} has no labels to fit on. {another_split(store, 'fit')}")
    return split, split.labels


def _default_fit(store: LogitStore) -> str:
    labelled = labelled_splits(store)
    if any(map(is_for_fitting, store.splits)):
        return first_to_fit(store.splits)
    if TEST in labelled or len(labelled) == 1:
        return first_to_score(labelled)
    if labelled:
        raise ValueError(f"There is no split 'val' to fit on. {another_split(store, 'fit')}")
    raise ValueError(f"Fitting needs a split with labels, and the store has none. {_give_labels()}")
