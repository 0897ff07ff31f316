"""The order of the classes: what sets it, and signs that it is not the one meant."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ensemble_diag._messages import listing, option, warn

_MOST_SHOWN = 12


def category_order(labels: Any) -> tuple[str, ...]:
    """The categories of labels that are an ordered Categorical, and nothing for any others."""
    dtype = getattr(labels, "dtype", None)
    return (
        tuple(map(str, dtype.categories)) if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else ()
    )


def in_category_order(classes: list[str] | None, categories: Sequence[str]) -> list[str] | None:
    """The classes in another order, if the categories rank them all and rank them otherwise."""
    ranked = _among(categories, classes or ())
    return ranked if classes and len(ranked) == len(classes) and ranked != classes else None


def warn_of_categories(classes: list[str], categories: Sequence[str]) -> None:
    if _among(categories, classes) != _among(classes, categories):
        warn(
            f"The labels are categories in the order {listing(categories)}, but the classes stay in the "
            f"order {listing(classes)}, which quadratic_kappa follows. To set it, give {option('classes')} "
            "with a new store's first model."
        )


def warn_of_renaming(own: Sequence[str], new: Sequence[str], advice: str) -> None:
    """New names go by position, which is a guess unless the old ones only number the columns."""
    only_numbered = len({re.sub(r"\d+", "0", name) for name in own}) == 1
    if len(own) != len(new) or only_numbered or list(own) == list(new):
        return
    pairs = [f"{old!r} as {name!r}" for old, name in zip(own, new, strict=True)]
    more = f" and {len(pairs) - _MOST_SHOWN:,} more" if len(pairs) > _MOST_SHOWN else ""
    warn(
        f"{option('classes')} renames the columns from the left, and moves none: "
        f"{', '.join(pairs[:_MOST_SHOWN])}{more}. If a pair is wrong, list the new names in the columns' "
        f"order. {advice}"
    )


def _among(names: Sequence[str], others: Sequence[str]) -> list[str]:
    known = set(others)
    return [name for name in names if name in known]
