"""The one way into a store: check every model of a call, and only then let them all in."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ensemble_diag._messages import option, warnings_once
from ensemble_diag.scores.zeros import floored
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.ingest.columns import ColumnsOfCall
from ensemble_diag.store.ingest.model import Ingested, ingested, whose
from ensemble_diag.store.ingest.plausibility import Findings, examined
from ensemble_diag.store.ingest.positive import ingested_as_positive, with_positive_class
from ensemble_diag.store.ingest.provenance import provenance_of_reading
from ensemble_diag.store.ingest.review import review, warn_of_other_names
from ensemble_diag.store.readers.tables.long import advice_on_keys
from ensemble_diag.store.records import Axes, Meta, Predictions
from ensemble_diag.store.validation.class_order import in_category_order, warn_of_categories
from ensemble_diag.store.validation.limits import check_limits
from ensemble_diag.store.validation.meta import checked_meta, checked_name, checked_train_counts


@dataclass(frozen=True, eq=False)
class _Entry:
    """A model that has passed its checks and waits to be published."""

    staged: Any
    meta: Meta | None
    findings: Findings


@dataclass(eq=False)
class _NewInSplit:
    """What one call adds to one split."""

    axes: Axes
    columns: ColumnsOfCall
    names: set[str] = field(default_factory=set)
    entries: dict[str, _Entry] = field(default_factory=dict)  # without the models that are stored already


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
    """Add models, reading one at a time. Bad input adds none. `models` may be gone through again.

    A part of a long table goes to the split that its key names, and any other model to `split`, which is
    "test" by default. With `resume`, a model that is stored already, with the same scores and meta, is
    passed over.
    """
    split = "test" if split is None else checked_name("split", split)
    may_reorder = train_counts is None or isinstance(train_counts, Mapping)  # a list counts the columns
    while True:  # it repeats only when another writer fixes a field of `Axes` or a column first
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
            last = with_positive_class(backend, last, added, positive_class)
            counts = backend.train_counts if train_counts is None else train_counts
            if counts is not None:
                counts = checked_train_counts(counts, last.classes)
            for name, new in splits.items():
                new.axes = replace(new.axes, **last.of_classes)
                review(backend, name, new.axes, {model: each.findings for model, each in new.entries.items()})
                warn_of_other_names(backend, name, {model: each.meta for model, each in new.entries.items()})
            # Columns go in before logits, so that a crash leaves no model without its groups.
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
            splits[split] = _NewInSplit(backend.axes(split), ColumnsOfCall(backend, split))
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
            findings = examined(found, logits, provenance, whose(given, split))
            staged = staging.enter_context(backend.stage(split, name, logits, findings.provenance))
            new.entries[name] = _Entry(staged, meta, findings)
        elif not _is_stored(backend, split, name, logits, meta):
            raise _name_taken(name, split)
        del given, found, logits  # make room before the next model is read
    if axes is None:
        raise ValueError("The input is empty: give the scores of at least one model.")
    return splits, axes


def _in_order_of_labels(
    given: Predictions, axes: Axes, split: str, positive_class: Any, *, may_reorder: bool
) -> Ingested:
    """Ordered categories set the order of a new store's classes, if the columns have names to go by."""
    found = ingested_as_positive(given, axes, split, positive_class)
    order = in_category_order(found.axes.class_names, found.given.categories)
    if order and may_reorder and axes.n_classes is None and not found.reading.is_one_column:
        found = ingested(given, Axes(len(order), order), split)
    warn_of_categories(found.axes.classes, found.given.categories)
    return found


def _is_stored(backend: Backend, split: str, name: str, logits: np.ndarray, meta: Meta | None) -> bool:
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
