"""Recording the positive class as models are added, and reading lone columns of scores for that class."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from ensemble_diag._messages import option
from ensemble_diag.scores.declaring import Whose
from ensemble_diag.scores.reading import COLUMNS, Reading
from ensemble_diag.store.backends.base import Backend
from ensemble_diag.store.ingest.model import Ingested, class_names, declared_or_detected, ingested
from ensemble_diag.store.ingest.provenance import provenance_of_reading
from ensemble_diag.store.records import Axes, Predictions, Provenance
from ensemble_diag.store.validation.lone_column import conventional_positive, find_class, named_class
from ensemble_diag.store.validation.positive_class import checked_positive, positive_name


def ingested_as_positive(given: Predictions, axes: Axes, split: str, positive_class: Any) -> Ingested:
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


def _for_first_class(values: np.ndarray, given: Predictions, where: Whose) -> Reading:
    return replace(declared_or_detected(values, given, where), columns="first")


def with_positive_class(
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
