"""Adding models to a store. Every model of a call is checked and staged before any is published."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, option, warn, warnings_once
from ensemble_diag.readers.example_columns import as_columns, checked_column, differences, warn_of_columns
from ensemble_diag.readers.file_names import typed_fields
from ensemble_diag.readers.long_tables import advice_on_keys
from ensemble_diag.records import FOLDS, OWN_FOLDS, Axes, Columns, Meta, Predictions, Provenance
from ensemble_diag.scores.conversion import COLUMNS, ModelLabel, Reading, floored
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.ingestion import (
    Ingested,
    class_names,
    declared_or_detected,
    ingested,
    owner,
    provenance_of_reading,
)
from ensemble_diag.store.review import ModelSummary, examined, review, warn_of_other_names
from ensemble_diag.validation.alignment import rows_in_split_order
from ensemble_diag.validation.ids import show_ids
from ensemble_diag.validation.labels import (
    checked_positive,
    conventional_positive,
    find_class,
    in_category_order,
    named_class,
    positive_name,
    warn_of_categories,
)
from ensemble_diag.validation.meta import check_limits, checked_meta, checked_name, checked_train_counts


@dataclass(frozen=True, eq=False)
class _StagedModel:
    """A model that has passed its checks and is waiting to be published."""

    staged: Any
    meta: Meta | None
    findings: ModelSummary


@dataclass(eq=False)
class _NewInSplit:
    """What one call adds to one split."""

    axes: Axes
    columns: "_NewColumns"
    names: set[str] = field(default_factory=set)
    entries: dict[str, _StagedModel] = field(default_factory=dict)  # This omits models already stored.


def admit(
    backend: Backend,
    split: str | None,
    models: Iterable[Predictions],
    *,
    overwrite: bool = False,
    train_counts: Any = None,
    resume: bool = False,
    positive_class: Any = None,
) -> None:
    """Add models, reading one at a time. If any input is bad, no model is added.

    `models` must be iterable more than once, because a conflict with another writer causes a retry.

    A part of a long table goes to the split that its key names, and any other model to `split`, which is
    "test" by default. With `resume`, a model that is already stored with the same scores and meta is skipped.
    """
    split = "test" if split is None else checked_name("split", split)
    may_reorder = train_counts is None or isinstance(train_counts, Mapping)  # A list is in column order.
    while True:  # This repeats only if another writer sets a field of `Axes` or a column first.
        with warnings_once(), ExitStack() as staging:
            splits, last = _stage_all(
                backend,
                split,
                models,
                staging,
                overwrite=overwrite,
                resume=resume,
                may_reorder=may_reorder,
                positive_class=positive_class,
            )
            added = {
                name: entry.findings.provenance
                for new in splits.values()
                for name, entry in new.entries.items()
            }
            last = _with_positive_class(backend, last, added, positive_class)
            counts = backend.train_counts if train_counts is None else train_counts
            if counts is not None:
                counts = checked_train_counts(counts, last.classes)
            for name, new in splits.items():
                new.axes = replace(new.axes, **last.of_classes)
                review(backend, name, new.axes, {model: each.findings for model, each in new.entries.items()})
                warn_of_other_names(backend, name, {model: each.meta for model, each in new.entries.items()})
            # Columns are written before logits, so that a crash leaves no model without its groups.
            if not all(_settle(backend, name, new) for name, new in splits.items()):
                continue
            for name, new in splits.items():
                for model, entry in new.entries.items():
                    if not backend.publish(name, model, entry.staged, entry.meta, overwrite):
                        raise _name_taken(model, name)
            if train_counts is not None:
                backend.set_train_counts(counts)
            return


def _settle(backend: Backend, split: str, new: _NewInSplit) -> bool:
    changes = new.columns.changes()
    return backend.settle(split, new.axes) and (not changes or backend.change_columns(split, changes))


def _stage_all(
    backend: Backend,
    default_split: str,
    models: Iterable[Predictions],
    staging: ExitStack,
    *,
    overwrite: bool,
    resume: bool,
    may_reorder: bool,
    positive_class: Any,
) -> tuple[dict[str, _NewInSplit], Axes]:
    """Check and stage every model. Return what is new in each split, and the axes of the last model."""
    splits: dict[str, _NewInSplit] = {}
    axes, all_names = None, set(backend.models)
    for given in models:
        name, split = (
            checked_name("model", given.name),
            checked_name("split", given.part.split or default_split),
        )
        all_names.add(name)
        check_limits(f"With {name!r}, the store", models=len(all_names))
        if split not in splits:
            splits[split] = _NewInSplit(backend.axes(split), _NewColumns(backend, split))
        new = splits[split]
        if name in new.names:
            raise ValueError(f"Two models are named {name!r}. Give each a name of its own.")
        new.names.add(name)
        taken = not overwrite and backend.has(split, name)
        if taken and not resume:
            raise _name_taken(name, split)
        meta = None if given.meta is None else checked_meta(given.meta, name)
        axes = new.axes if axes is None else replace(new.axes, **axes.of_classes)
        with advice_on_keys(given.part):
            found = _in_order_of_labels(given, axes, split, positive_class, may_reorder=may_reorder)
        logits, log_floor = floored(found.logits)
        axes = new.axes = found.axes
        for part in (found.given, *found.others):
            new.columns.take(name, part, axes)
        if not taken:
            provenance = provenance_of_reading(found, log_floor)
            findings = examined(found, logits, provenance, owner(given, split))
            staged = staging.enter_context(backend.stage(split, name, logits, findings.provenance))
            new.entries[name] = _StagedModel(staged, meta, findings)
        elif not _is_stored(backend, split, name, logits, meta):
            raise _name_taken(name, split)
        del given, found, logits  # Free the memory before the next model is read.
    if axes is None:
        raise ValueError("The input is empty: give the scores of at least one model.")
    return splits, axes


def _in_order_of_labels(
    given: Predictions, axes: Axes, split: str, positive_class: Any, *, may_reorder: bool
) -> Ingested:
    """Read one model. Ordered categorical labels set the order of a new store's named classes."""
    found = _ingested_as_positive(given, axes, split, positive_class)
    order = in_category_order(found.axes.class_names, found.given.categories)
    if order and may_reorder and axes.n_classes is None and not found.reading.is_one_column:
        found = ingested(given, Axes(len(order), order), split)
    warn_of_categories(found.axes.classes, found.given.categories)
    return found


def _is_stored(backend: Backend, split: str, name: str, logits: np.ndarray, meta: Meta | None) -> bool:
    """Return whether the store already has exactly this model, as it does when a call is repeated."""
    if name not in backend.splits.get(split, ()) or meta not in (None, backend.models[name]):
        return False
    stored = np.empty_like(logits)
    backend.logits(split, name).read_into(0, len(stored), stored)
    return np.array_equal(stored, logits)


def _name_taken(name: str, split: str) -> ValueError:
    return ValueError(
        f"The store already has the model {name!r} on split {split!r}. Choose another name or split, or pass "
        f"{option('overwrite', True)} to replace it."
    )


# The example columns that come with a call's files


class _NewColumns:
    """The example columns in one call's files, which must agree with each other and with the store."""

    def __init__(self, backend: Backend, split: str) -> None:
        self._backend, self._split = backend, split
        self._stored = backend.columns(split)
        self._new: dict[str, np.ndarray] = {}
        self._origins: dict[str, str] = {}
        self._joined: dict[str, np.ndarray] = {}  # The folds of up to two models whose folds differ.
        self._models: set[str] = set()

    def take(self, model: str, given: Predictions, axes: Axes) -> None:
        """Collect the columns of predictions that have been aligned with `axes`."""
        self._models.add(model)
        if not given.extra_columns and FOLDS not in given.provenance:
            return
        rows = rows_in_split_order(given, axes)
        for each in given.extra_columns:
            for name, values in as_columns(each).items():
                ordered = values[rows] if len(values) == len(rows) else values  # A wrong length fails below.
                column = checked_column(name, ordered, axes, each.file, heading=each.heading)
                self._agree(name, each.heading, column, each.file, axes)
        if len(sizes := given.provenance.get(FOLDS, {})) > 1 and len(self._joined) < 2:
            folds = np.repeat(typed_fields(list(sizes)), list(sizes.values()))[rows]
            if not any(_are_same_partition(folds, other) for other in self._joined.values()):
                self._joined[model] = checked_column(OWN_FOLDS, folds, axes, repr(model))

    def _agree(self, name: str, heading: str, values: np.ndarray, file: str, axes: Axes) -> None:
        held = self._new.get(name, self._stored.get(name))
        if held is None:
            self._new[name], self._origins[name] = values, file
        elif (different := differences(held, values)).any():
            row = int(different.argmax())
            first = f"row {row:,}" if axes.example_ids is None else show_ids(axes.example_ids[row : row + 1])
            replacing = advice_for(python="store.annotate", command="`ensemble-diag annotate`")
            raise ValueError(
                f"The column {heading!r} of {file} disagrees with {self._origins.get(name, 'the store')} in "
                f"{different.sum():,} of {len(values):,} examples: for {first} it has {str(values[row])!r}, "
                f"not {str(held[row])!r}. Check the ids and the order of the rows; {replacing} replaces a "
                "stored column."
            )

    def changes(self) -> Columns:
        """Return the columns that the split lacks. This may warn, so call it once."""
        new = self._new | self._folds_of_join()
        warn_of_columns(new, self._stored, self._split)
        return new

    def _folds_of_join(self) -> dict[str, np.ndarray]:
        """Return the folds that joined files imply, unless the models disagree or the split has folds."""
        if not self._joined or OWN_FOLDS in self._new:
            return {}
        backend, split, names = self._backend, self._split, list(self._joined)
        if OWN_FOLDS in self._stored:
            if odd := [
                name for name in names if not _are_same_partition(self._joined[name], self._stored[OWN_FOLDS])
            ]:
                dropping = advice_for(python="store.drop_columns", command="`ensemble-diag annotate --drop`")
                warn(
                    f"{odd[0]!r} was joined from other folds than those of split {split!r}, which stay. To "
                    f"have fits cut their own, remove them with {dropping}."
                )
            return {}
        if len(names) > 1:
            warn(
                f"{names[0]!r} and {names[1]!r} were joined from different folds, so split {split!r} keeps "
                f"none, and fits cut their own. To choose some, give {option('fold_column')} or annotate it."
            )
            return {}
        earlier = backend.splits.get(split, set()) - self._models
        if any(FOLDS in backend.logits(split, name).provenance for name in earlier):
            return {}  # The earlier models' folds disagreed, or were removed.
        return {OWN_FOLDS: self._joined[names[0]]}


def _are_same_partition(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two columns divide the rows alike, whatever the folds are called."""
    return np.array_equal(pd.factorize(one)[0], pd.factorize(other)[0])


# The positive class, and lone columns of scores for it


def _ingested_as_positive(given: Predictions, axes: Axes, split: str, positive_class: Any) -> Ingested:
    """Read one model. A lone column whose heading names no class is the score of the positive class."""
    found = _for_its_class(replace(given, positive_class=positive_class), axes, split, positive_class)
    if found.doubt:  # Only now is it known which class a lone column is for.
        raise ValueError(found.doubt)
    return found


def _for_its_class(given: Predictions, axes: Axes, split: str, positive_class: Any) -> Ingested:
    found = ingested(given, axes, split)
    classes = found.axes.classes
    if not found.reading.is_one_column or _names_class(found):
        return found
    if positive_class is not None:
        side = find_class(str(positive_class), classes, provenance_of_reading(found, None).get("first_label"))
    elif axes.positive_given is not None:
        side = axes.positive_given
    elif axes.positive_scored is not None and class_names(found.given) != classes[::-1]:
        side = axes.positive_scored
    else:
        side = conventional_positive(classes)
    if side is None or found.reading.columns == COLUMNS[1 + side]:
        return found
    return ingested(given, axes, split, _for_first_class)


def _names_class(found: Ingested) -> bool:
    return named_class(found.given.column_name, found.axes.class_names, found.given.label_base) is not None


def _for_first_class(values: np.ndarray, given: Predictions, where: ModelLabel) -> Reading:
    return replace(declared_or_detected(values, given, where), columns="first")


def _with_positive_class(
    backend: Backend, axes: Axes, added: dict[str, Provenance], positive_class: Any
) -> Axes:
    """Record in `axes` what one call says about the positive class, and refuse a contradiction.

    `added` holds the provenance of the call's new models, by name.
    """
    before = backend.axes(None)
    if axes.n_classes == 2 and axes.class_names is not None and before.class_names is None:
        axes = replace(axes, positive_by_name=True)
    if positive_class is not None:
        known = chain(added.items(), islice(_stored(backend), 5))
        first_label = next((each["first_label"] for _, each in known if "first_label" in each), None)
        position = checked_positive(positive_class, axes.classes, first_label)
        if axes.positive_given not in (None, position):
            raise ValueError(
                f"The store was made with the positive class {positive_name(axes)!r}. Leave out "
                f"{option('positive_class')}, or make a new store."
            )
        axes = replace(axes, positive_given=position)
    sides = set(map(_side, added.values())) - {None}
    if before.n_classes is None and len(sides) == 1:
        axes = replace(axes, positive_scored=next(iter(sides)))
    if (declared := _declared(axes)) is None:
        return axes
    # A store that records nothing may hold lone columns that were taken for the second class.
    unchecked = declared != _declared(before) or (declared == 0 and sides and before.positive_scored is None)
    for name, provenance in chain(added.items(), _stored(backend) if unchecked else ()):
        named = named_class(provenance.get("column_name"), axes.class_names, provenance.get("first_label"))
        if _side(provenance) == 1 - declared and named is None:
            raise ValueError(
                f"The one column of scores of {name!r} does not name its class. It was taken for "
                f"{axes.classes[1 - declared]!r}, but may be for {axes.classes[declared]!r}. Say which class "
                f"it is for with {option('positive_class')} and {option('classes')}, in a new store if that "
                "model is stored already."
            )
    return axes


def _declared(axes: Axes) -> int | None:
    """Return the position of the class that the user, or else the class names, declare to be positive."""
    return conventional_positive(axes.classes) if axes.positive_given is None else axes.positive_given


def _side(provenance: Provenance) -> int | None:
    return {"first": 0, "second": 1}.get(provenance.get("columns", ""))


def _stored(backend: Backend) -> Iterator[tuple[str, Provenance]]:
    for split, names in backend.splits.items():
        for name in sorted(names):
            yield name, backend.logits(split, name).provenance
