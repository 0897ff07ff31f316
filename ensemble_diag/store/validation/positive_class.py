"""Which of two classes is the positive one."""

from collections.abc import Sequence
from typing import Any

from ensemble_diag._messages import listing, option
from ensemble_diag.store.records import Axes
from ensemble_diag.store.validation.lone_column import conventional_positive, find_class


def positive_position(axes: Axes) -> int:
    """Return the position of the positive class. It has a meaning only if there are two classes."""
    called_one = axes.classes.index("1") if "1" in axes.classes[:2] else None
    choices = axes.positive_given, axes.positive_scored, conventional_positive(axes.classes), called_one, 1
    return next(position for position in choices if position is not None)


def positive_name(axes: Axes) -> str | None:
    """Return the name of the positive class, or None unless there are two classes."""
    return axes.classes[positive_position(axes)] if axes.n_classes == 2 else None


def is_positive_assumed(axes: Axes) -> bool:
    """Tell whether the positive class is a guess, because nothing indicates it or the signs disagree."""
    signs = {axes.positive_scored, conventional_positive(axes.classes)} - {None}
    return axes.n_classes == 2 and axes.positive_given is None and len(signs) != 1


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
