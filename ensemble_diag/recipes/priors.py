"""Moving a recipe to a new class mix, and estimating that mix from unlabelled scores, with NumPy alone.

Both assume label shift: the shares of the classes have changed, but the examples of each class have not.
Probabilities q that are calibrated under the mix s then become `q * prior / s`, normalised.
"""

from typing import TypeVar

import numpy as np

from ensemble_diag._messages import counted, listing, warn
from ensemble_diag.poolings import softmax
from ensemble_diag.recipes.arithmetic import RULED_OUT, log_of_shares
from ensemble_diag.recipes.base import BaseRecipe

_Recipe = TypeVar("_Recipe", bound=BaseRecipe)

_MAX_STEPS = 2000  # EM takes tens of steps for a strong classifier, and hundreds for a weak one.
_TOLERANCE = 1e-7  # EM stops once no share moves by more than this.
_MAX_RELATIVE_ERROR = 1 / 3  # This is the standard error of a count of nine examples.
_MAX_MISCALIBRATION = 2  # A class's odds may be off by this factor before expected costs are questioned.
_MOVED = "It was then moved to another class mix by with_prior, which the table of scores does not reflect."


def moved(recipe: _Recipe, prior: np.ndarray) -> _Recipe:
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
        if not prior.all():
            raise ValueError(
                "A recipe with a threshold needs both of its classes, but the prior gives one of them a "
                "share of 0. Give each a positive share, or start from the recipe as it was before "
                "with_threshold."
            )
        # The threshold moves with the probabilities, so every example keeps its prediction.
        sides = [recipe._positive_or_second, 1 - recipe._positive_or_second]
        above, below = np.array([point["threshold"], 1 - point["threshold"]]) ** power * np.exp(shift[sides])
        point = point | {"threshold": float(above / (above + below))}
    return recipe._replace(
        temperature=float(np.clip(recipe.temperature / power, 1e-6, 1e6)),
        offsets=np.maximum(power * np.array(recipe.offsets) + shift, RULED_OUT).tolist(),
        class_mix=prior.tolist(),
        class_mix_examples=None,
        recalibration=None,
        operating_point=point,
        note=recipe.note if _MOVED in recipe.note else f"{recipe.note} {_MOVED}".strip(),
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
    # Without a shift, this likelihood ratio statistic is about its degrees of freedom.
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


def warn_if_miscalibrated(recipe: BaseRecipe) -> None:
    """Warn if expected costs would be computed from probabilities that plainly favour some classes."""
    if (factor := np.exp(np.ptp(_recalibration(recipe)[1]))) > _MAX_MISCALIBRATION:
        warn(
            f"The recipe's odds between some classes are off by a factor of {factor:,.1f}, as after tuning "
            "for a metric, so its expected costs are too. Correct them with "
            "recipe.with_prior(recipe.class_mix)."
        )


def _class_mix(recipe: BaseRecipe, call: str) -> np.ndarray:
    if recipe.class_mix is None:
        raise ValueError(
            f"{call} needs the class mix that the recipe is for, which a recipe from an earlier release does "
            "not record. Run select again."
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

    One imagined example of the class keeps the information positive. No share is known to within one example.
    """
    posteriors = likelihoods * mix / (likelihoods @ mix)[:, None]
    spread = np.square(posteriors - mix).sum(axis=0) + np.square(1 - mix)
    return np.hypot(mix * (1 - mix) / np.sqrt(np.maximum(spread, 1e-300)), 1 / len(likelihoods))
