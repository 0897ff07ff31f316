"""Which of two classes is the positive one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ensemble_diag._messages import listing, option
from ensemble_diag.store.records import Axes
from ensemble_diag.store.validation.lone_column import conventional_positive, find_class


class PositiveClass(NamedTuple):
    """The position of the positive one of two classes, and what decided it.

    The source is "option" for `positive_class=`, "column" for a lone column of scores, "name" for the class
    names, and "position" if nothing did. It is None for a store or recipe that was made without a record.
    """

    position: int
    source: str | None


def positive_of(axes: Axes) -> PositiveClass:
    """Decide the positive class. The result has a meaning only if there are two classes."""
    if axes.positive_given is not None:
        return PositiveClass(axes.positive_given, "option")
    if axes.positive_scored is not None:
        return PositiveClass(axes.positive_scored, "column")
    if axes.class_names is None:
        return PositiveClass(1, "position")
    if not axes.positive_by_name:
        return PositiveClass(1, None)
    if (position := conventional_positive(axes.classes)) is not None:
        return PositiveClass(position, "name")
    return PositiveClass(0, "name") if axes.classes[0] == "1" else PositiveClass(1, "position")


def positive_name(axes: Axes) -> str | None:
    """Return the name of the positive class, or None unless there are two classes."""
    return axes.classes[positive_of(axes).position] if axes.n_classes == 2 else None


def checked_positive(given: Any, classes: Sequence[str], first_label: int | None = None) -> int:
    """Return the position of the class that `positive_class=` names."""
    if len(classes) != 2:
        raise ValueError(
            f"{option('positive_class')} is for two classes, but there are {len(classes):,}. Leave it out."
        )
    if (position := find_class(str(given), classes, first_label)) is None:
        raise ValueError(
            f"{option('positive_class', str(given))} is not one of the classes {listing(classes)}. "
            f"Give one of those, or name the classes with {option('classes')}."
        )
    return position
