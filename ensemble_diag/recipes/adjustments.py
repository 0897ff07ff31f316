"""Adjusting a recipe to a cost matrix or a new class mix, and estimating that mix, with NumPy and no labels.

A new mix assumes label shift: the shares of the classes have changed, but the examples of each class have
not. Probabilities q that are calibrated under the mix s then become `q * prior / s`, normalised.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from ensemble_diag._messages import advice_for, check_name, counted, listing, warn
from ensemble_diag.poolings import softmax
from ensemble_diag.recipes.arithmetic import RULED_OUT, log_of_shares
from ensemble_diag.recipes.base import FITTED_BY, BaseRecipe, call_name
from ensemble_diag.recipes.thresholds import precision_at

_Recipe = TypeVar("_Recipe", bound=BaseRecipe)

_MAX_STEPS = 2000  # EM takes tens of steps for a strong classifier, and hundreds for a weak one.
_TOLERANCE = 1e-7  # EM stops once no share moves by more than this.
_MAX_RELATIVE_ERROR = 1 / 3  # This is the standard error of a count of nine examples.
_MAX_MISCALIBRATION = 2  # A cost matrix causes a warning if the odds are off by more than this factor.
_LEAST_GAP = 1e-12  # Closer to 1 than this, rounding would move examples across a threshold.
_MOVED = "It was then moved to another class mix, which the table of scores does not reflect."
_OUTDATED = "The cascade's costs and held-out scores are for the earlier mix."


def with_cost_matrix(recipe: _Recipe, matrix: Any) -> _Recipe:
    """Return the recipe with a cost matrix as its decision rule."""
    recipe._check_one_rule("operating_point")
    costs = _checked_cost_matrix(recipe, matrix)
    if (factor := np.exp(np.ptp(_recalibration(recipe)[1]))) > _MAX_MISCALIBRATION:
        remedy = advice_for(
            python="recipe.with_prior(recipe.class_mix)", command="--prior, giving it the class mix to expect"
        )
        warn(
            f"The recipe's odds between some classes are off by a factor of {factor:,.1f}, as after tuning "
            f"for a metric, so its expected costs are too. Correct them with {remedy}."
        )
    return recipe._with_rule(cost_matrix=costs.tolist())


def with_prior(recipe: _Recipe, prior: Any) -> _Recipe:
    """Return the recipe adjusted to a new class mix, and void the guarantees that no longer hold."""
    moved, point = _moved(recipe, _checked_mix(recipe, prior)), recipe.operating_point
    # Guarantees of recall and the false positive rate hold under any mix, except in a cascade, where the new
    # mix changes which examples exit early.
    point_holds = point and point["target"] != "precision" and not recipe.cascade
    broken = [name for name in FITTED_BY if name != "operating_point" or not point_holds]
    moved = moved._voided(broken, "The recipe was moved to another class mix after the fit.")
    if moved.cascade and _OUTDATED not in (void := moved.cascade["void"]):
        moved = moved._replace(cascade=moved.cascade | {"void": f"{void} {_OUTDATED}"})
    return moved


def _moved(recipe: _Recipe, prior: np.ndarray) -> _Recipe:
    """Recalibrate a recipe if it needs that, and move it to the class mix `prior`."""
    source = _class_mix(recipe, "with_prior")
    if unknown := np.array(recipe.classes)[(source == 0) & (prior > 0)].tolist():
        cause = "rules out" if recipe.class_mix_examples is None else "was chosen without any example of"
        raise ValueError(
            f"The recipe {cause} {listing(unknown)}, so it cannot be moved to a mix that includes them. Give "
            "them a share of 0, start from a recipe that has them, or select again with a target prior."
        )
    power, bias = _recalibration(recipe)
    shift = bias + log_of_shares(prior) - np.log(np.where(source > 0, source, 1))
    if point := recipe.operating_point:
        point = point | {
            "threshold": _moved_threshold(recipe, point["threshold"], prior, power, shift),
            "precision": precision_at(point, prior[recipe._positive_or_second]),
        }
    return recipe._replace(
        temperature=float(np.clip(recipe.temperature / power, 1e-6, 1e6)),
        offsets=np.maximum(power * np.array(recipe.offsets) + shift, RULED_OUT).tolist(),
        class_mix=prior.tolist(),
        class_mix_examples=None,
        recalibration=None,
        operating_point=point,
        note=recipe.note if _MOVED in recipe.note else f"{recipe.note} {_MOVED}".strip(),
    )


def _moved_threshold(
    recipe: BaseRecipe, threshold: float, prior: np.ndarray, power: float, shift: np.ndarray
) -> float:
    """Move a decision threshold with the probabilities, so that every example keeps its prediction."""
    sides = [recipe._positive_or_second, 1 - recipe._positive_or_second]
    if prior.all():
        above, below = np.array([threshold, 1 - threshold]) ** power * np.exp(shift[sides])
        if below / (above + below) >= min(_LEAST_GAP, (1 - threshold) / 2):
            return float(above / (above + below))
    raise ValueError(
        "A threshold decides between two classes, but the prior leaves "
        f"{listing([recipe._labels[prior.argmin()]])} a share of {prior.min():.2g}. Give it a larger share, "
        f"or start from the recipe as it was before {call_name('with_threshold')}."
    )


def estimated_prior(recipe: BaseRecipe, probabilities: np.ndarray) -> np.ndarray:
    """Estimate a batch's class mix from the recipe's probabilities, as `Recipe.estimate_prior` describes."""
    source = _class_mix(recipe, "estimate_prior")
    known = source > 0
    if not known.all() and recipe.class_mix_examples is not None:
        warn(
            f"The recipe was chosen without any example of {listing(np.array(recipe.classes)[~known])}, so "
            "their share cannot be estimated. It is given as 0."
        )
    power, bias = _recalibration(recipe)
    current = source[known]
    likelihoods = softmax(power * np.log(np.maximum(probabilities[:, known], 1e-300)) + bias[known]) / current
    fitted = _maximum_likelihood_mix(likelihoods, current)
    # Without a shift, this likelihood ratio statistic is about equal to its degrees of freedom.
    statistic, freedom = 2 * np.log(likelihoods @ fitted / (likelihoods @ current)).sum(), len(current) - 1
    estimate = fitted + (current - fitted) * (freedom / statistic if statistic > freedom else 1)

    errors = _standard_errors(likelihoods, estimate) / np.maximum(estimate, current)
    if (typical := np.sort(errors)[len(errors) // 2]) > _MAX_RELATIVE_ERROR and freedom:
        warn(
            f"A batch of {counted(len(likelihoods), 'example')} is too small to tell its class mix: a "
            f"class's share is uncertain by about {typical:.0%} of itself. The estimate leans on the "
            "recipe's own mix. Pool several batches."
        )
    prior = np.zeros(len(source))
    prior[known] = estimate / estimate.sum()
    return prior


def _class_mix(recipe: BaseRecipe, call: str) -> np.ndarray:
    if recipe.class_mix is None:
        raise ValueError(
            f"{call_name(call)} needs the class mix that the recipe is for, which a recipe from an earlier "
            "release does not record. Run select again."
        )
    return np.array(recipe.class_mix, float)


def _recalibration(recipe: BaseRecipe) -> tuple[float, np.ndarray]:
    """Return the power and the biases with which `softmax(power * log q + bias)` is calibrated."""
    if recipe.recalibration is None:
        return 1.0, np.zeros(len(recipe.classes))
    return recipe.recalibration["power"], np.array(recipe.recalibration["bias"], float)


def _maximum_likelihood_mix(likelihoods: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Run EM from `mix`. Each step replaces the mix by the mean of the probabilities under it."""
    for _ in range(_MAX_STEPS):
        previous, mix = mix, mix * (1 / (likelihoods @ mix) @ likelihoods) / len(likelihoods)
        if np.abs(mix - previous).max() < _TOLERANCE:
            break
    return mix


def _standard_errors(likelihoods: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Approximate the standard error of each class's share, from its Fisher information against the rest.

    One pseudo-example of the class keeps the information positive. The error is at least one example's share.
    """
    posteriors = likelihoods * mix / (likelihoods @ mix)[:, None]
    spread = np.square(posteriors - mix).sum(axis=0) + np.square(1 - mix)
    return np.hypot(mix * (1 - mix) / np.sqrt(np.maximum(spread, 1e-300)), 1 / len(likelihoods))


# Reading the numbers that users give for each class.


def _checked_cost_matrix(recipe: BaseRecipe, matrix: Any) -> np.ndarray:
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


def _checked_mix(recipe: BaseRecipe, prior: Any) -> np.ndarray:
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
    """Find each class among `keys`, which may be either the class names or the original labels."""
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
