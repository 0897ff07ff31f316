"""Reading numbers that users give for each class, namely a cost matrix or a class mix, with NumPy alone."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ensemble_diag._messages import check_name, listing, warn
from ensemble_diag.recipes.base import BaseRecipe


def checked_cost_matrix(recipe: BaseRecipe, matrix: Any) -> np.ndarray:
    """Return (true, predicted) costs in the recipe's order of classes."""
    what, count = "The cost matrix", len(recipe.classes)
    if hasattr(matrix, "to_pandas"):  # A DataArray's coordinates name its classes.
        matrix = matrix.transpose(..., *{"predicted"} & set(getattr(matrix, "dims", ()))).to_pandas()
    if isinstance(matrix, Mapping):
        rows = _in_class_order(recipe, matrix, f"{what}'s rows")
        matrix = [_in_class_order(recipe, row, f"{what}'s columns") for row in rows]
    costs = _as_numbers(matrix, what)
    if costs.shape != (count, count):
        raise ValueError(
            f"{what} has shape {costs.shape}, but the recipe has the {count:,} classes "
            f"{listing(recipe.classes)}. Give shape {(count, count)}, with a row for each true class and a "
            "column for each predicted class."
        )
    if hasattr(matrix, "columns") and hasattr(matrix, "index"):
        costs = costs[_positions(recipe, matrix.index, f"{what}'s rows")]
        costs = costs[:, _positions(recipe, matrix.columns, f"{what}'s columns")]
    if (costs == costs[:, :1]).all():
        raise ValueError(
            f"{what} gives every prediction the same cost, so it cannot choose one. Give a row for each true "
            "class and a column for each predicted class."
        )
    if (costs.diagonal() >= costs.max(axis=1)).all():
        warn(f"{what} charges most for correct predictions. If it holds gains, pass its negative.")
    return costs


def checked_mix(recipe: BaseRecipe, prior: Any) -> np.ndarray:
    """Return shares that sum to 1, in the recipe's order of classes."""
    count = len(recipe.classes)
    if isinstance(prior, str):
        check_name("prior", prior, ["uniform"])
        prior = np.ones(count)
    if hasattr(prior, "to_pandas"):
        prior = prior.to_pandas()
    shares = _as_numbers(_in_class_order(recipe, prior, "The prior's shares"), "The prior")
    if shares.shape != (count,) or shares.min() < 0 or shares.max() == 0:
        raise ValueError(
            f"The prior must be 'uniform', or a share of 0 or more for each of the {count:,} classes "
            f"{listing(recipe.classes)}, not all of them 0. It is {prior!r:.80}."
        )
    shares /= shares.max()
    return shares / shares.sum()


def _in_class_order(recipe: BaseRecipe, given: Any, what: str) -> Any:
    """List the values of a dict or a Series in the order of the classes. Other inputs are left unchanged."""
    if not hasattr(given, "items"):
        return given
    values = [value for _, value in given.items()]
    return [values[position] for position in _positions(recipe, given.keys(), what)]


def _positions(recipe: BaseRecipe, keys: Iterable[Any], what: str) -> list[int]:
    """Find each class among `keys`, which may spell the classes as their names or as the labels did."""
    names = [str(key) for key in keys]
    for classes in (recipe._labels.astype(str).tolist(), recipe.classes):
        if sorted(names) == sorted(classes):
            positions = {name: position for position, name in enumerate(names)}
            return [positions[name] for name in classes]
    if type(keys).__name__ == "RangeIndex" and names == [*map(str, range(len(recipe.classes)))]:
        return list(range(len(names)))  # This is the default index of pandas, which names nothing.
    raise ValueError(
        f"{what} are named {listing(names)}, but the recipe's classes are {listing(recipe._labels)}. Name "
        "each class exactly once, or give an array in that order."
    )


def _as_numbers(given: Any, what: str) -> np.ndarray:
    try:
        values = np.array(given, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be an array or a table of numbers, but is {given!r:.80}.") from None
    if not np.isfinite(values).all():
        raise ValueError(
            f"{what} holds {values[~np.isfinite(values)][0]}. Give a finite number in its place."
        )
    return values
