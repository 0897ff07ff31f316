"""The one way into a store: check every model of a call, and only then let them all in."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ensemble_diag._messages import listing, warn
from ensemble_diag.store.alignment import aligned
from ensemble_diag.store.backend import Backend
from ensemble_diag.store.limits import check_limits
from ensemble_diag.store.meta import checked_meta, checked_name, checked_train_counts
from ensemble_diag.store.objects import unwrapped
from ensemble_diag.store.plausibility import Record, checked_record, warn_of_chance
from ensemble_diag.store.records import Axes, Meta, Predictions
from ensemble_diag.store.scores import checked_scores


@dataclass(frozen=True, eq=False)
class _Entry:
    """A model that has passed its checks and waits to be published."""

    staged: Any
    meta: Meta | None
    floor: float | None
    unnormalised: bool
    record: Record | None  # None without labels, or where the order of the rows is beyond doubt


def admit(
    backend: Backend,
    split: str,
    models: Iterable[Predictions],
    *,
    overwrite: bool = False,
    train_counts: Any = None,
) -> None:
    """Add models, reading one at a time. Bad input adds none. `models` may be gone through again."""
    split = checked_name("split", split)
    while True:  # it repeats only when another writer fixes one of the five fields of `Axes` first
        with ExitStack() as staging:
            entries, axes = _stage_all(backend, split, models, overwrite, staging)
            counts = backend.train_counts if train_counts is None else train_counts
            if counts is not None:
                counts = checked_train_counts(counts, axes.classes)
            _warn_of_repairs(entries, split)
            records = {name: entry.record for name, entry in entries.items() if entry.record}
            warn_of_chance(backend, split, records, axes.shape[0])
            if not backend.settle(split, axes):
                continue
            for name, entry in entries.items():
                if not backend.publish(split, name, entry.staged, entry.meta, overwrite):
                    raise _name_taken(name, split)
            if train_counts is not None:
                backend.set_train_counts(counts)
            return


def _stage_all(
    backend: Backend, split: str, models: Iterable[Predictions], overwrite: bool, staging: ExitStack
) -> tuple[dict[str, _Entry], Axes]:
    axes = backend.axes(split)
    entries: dict[str, _Entry] = {}
    n_models = len(backend.models)
    for given in models:
        name = checked_name("model", given.name)
        n_models += name not in backend.models
        check_limits(f"With {name!r}, the store", models=n_models)
        if name in entries:
            raise ValueError(f"Two models are named {name!r}. Give each a name of its own.")
        if not overwrite and backend.has(split, name):
            raise _name_taken(name, split)
        meta = None if given.meta is None else checked_meta(given.meta, name)
        source = f" (from {given.provenance['source']})" if "source" in given.provenance else ""
        whose = f"{name!r}{source} on split {split!r}"
        given = unwrapped(given, whose)
        scores = checked_scores(given.scores, given.kind, whose)
        logits, axes = aligned(scores.logits, given, axes, whose)
        record = None if axes.labels is None else checked_record(logits, axes.labels, whose)
        provenance = {**given.provenance, "kind": scores.kind, "floor": scores.floor, **(record or {})}
        staged = staging.enter_context(backend.stage(split, name, logits, provenance))
        entries[name] = _Entry(
            staged, meta, scores.floor, scores.unnormalised, None if given.trained_here else record
        )
        del given, scores, logits  # make room before the next model is read
    if not entries:
        raise ValueError("The input is empty: give the scores of at least one model.")
    return entries, axes


def _name_taken(name: str, split: str) -> ValueError:
    return ValueError(
        f"The store already has the model {name!r} on split {split!r}. "
        "Choose another name or split, or pass overwrite=True to replace it."
    )


def _warn_of_repairs(entries: dict[str, _Entry], split: str) -> None:
    floors = {name: entry.floor for name, entry in entries.items() if entry.floor is not None}
    if floors:
        lowest, highest = f"{min(floors.values()):.3g}", f"{max(floors.values()):.3g}"
        level = lowest if lowest == highest else f"{lowest} to {highest}"
        warn(
            f"Zero probabilities (logits of -inf) of {listing(floors)} on split {split!r} were raised to "
            f"a floor of {level}. NLL and logit pooling depend on that floor; save logits if you can."
        )
    if rescaled := [name for name, entry in entries.items() if entry.unnormalised]:
        warn(
            f"The probabilities of {listing(rescaled)} on split {split!r} have rows far from summing to 1. "
            "Each row was divided by its sum."
        )
