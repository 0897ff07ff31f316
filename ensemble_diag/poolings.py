"""The poolings, which combine the predictions of an ensemble's members, and the validation of `poolings=`.

This module needs only NumPy, because a recipe also pools when it is served. To add a pooling, write its
function and put a `Pooling` in `POOLINGS`.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ensemble_diag._messages import check_name, listing
from ensemble_diag._pooling_codes import JOINT_CODE, LOGIT_CODE, NO_KERNEL, PROB_CODE, VOTE_CODE
from ensemble_diag._user_functions import called, checked_function_name, chosen_once

_HALF = 0.5 - 1e-12  # The tolerance lets weights such as 0.1 + 0.4 reach one half.
_POWER = re.compile(r"power\(([-+]?[\d.]+(?:e[-+]?\d+)?)\)")


@dataclass(frozen=True, eq=False)
class Pooling:
    """A rule for combining the members' predictions, accepted wherever the name of a pooling is.

    Parameters
    ----------
    function : callable
        Takes the (member, example, class) log-probabilities and the members' weights, which sum to 1, and
        returns (example, class) log-scores, which are then normalised. It must treat each example
        independently, because it is called on blocks of examples from several threads. A repeated member
        is passed once, with the sum of its weights.
    name : str, optional
        The pooling's name in results. The default is the function's name.

    Examples
    --------
    >>> highest = ed.Pooling(lambda log_probs, weights: log_probs.max(axis=0), name="max")
    >>> result = ed.evaluate(ed.demo_store(), [[0, 1]], metrics="nll", poolings=["prob", highest])
    >>> result.pooling.values.tolist()
    ['prob', 'max']
    """

    function: Callable[[np.ndarray, np.ndarray], Any]
    _: KW_ONLY
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checked_function_name("pooling", self.function, self.name))
        if type(self) is Pooling and self.name in ("single", "logit", "prob", "vote"):
            raise ValueError(f"A pooling of your own cannot be named {self.name!r}. Give it another name.")

    @staticmethod
    def power(alpha: float) -> "Pooling":
        """Make the pooling that takes a weighted power mean of the members' probabilities.

        The pooled probability of class c is proportional to `(sum_m w_m * p_mc^alpha)^(1/alpha)`. This is
        logit pooling in the limit `alpha = 0`, and prob pooling at `alpha = 1`.

        Parameters
        ----------
        alpha : float
            The exponent, from -1,000 to 1,000.

        Returns
        -------
        Pooling
            Its name, such as "power(0.5)", is also accepted in its place.

        References
        ----------
        Amari (2007), Integration of stochastic models by minimizing alpha-divergence.

        Examples
        --------
        >>> ed.Pooling.power(0.5)
        <Pooling power(0.5)>
        """
        if isinstance(alpha, bool) or not isinstance(alpha, Real) or not -1e3 <= float(alpha) <= 1e3:
            raise ValueError(f"The power must be a number from -1,000 to 1,000, not {alpha!r}.")
        return _power(round(float(alpha), 12) + 0.0)

    def __repr__(self) -> str:
        return f"<Pooling {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class _BuiltIn(Pooling):
    """A pooling that the library defines, with the code of its kernel if it has one."""

    _code: int = NO_KERNEL


PoolingLike: TypeAlias = str | Pooling
Poolings: TypeAlias = PoolingLike | Iterable[PoolingLike]


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = scores - scores.max(axis=-1, keepdims=True)
    np.exp(odds, out=odds)
    return np.divide(odds, odds.sum(axis=-1, keepdims=True), out=odds)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    gaps = scores - scores.max(axis=-1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True))


def _power_mean(alpha: float, log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the logarithm of the weighted power mean of the members' probabilities."""
    shares = weights[:, None, None]
    if alpha == 0:
        return (shares * log_probs).sum(0)
    largest = log_probs.max(0) if alpha > 0 else log_probs.min(0)
    if abs(alpha) > 1e-3:
        return largest + np.log((shares * np.exp(alpha * (log_probs - largest))).sum(0)) / alpha
    # Here the mean is near 1, and dividing its logarithm by alpha would magnify the rounding error.
    excess = (shares * np.expm1(alpha * (log_probs - largest))).sum(0)
    return largest + np.log1p(np.maximum(excess, weights.min() - 1)) / alpha


def _median(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the log of each class's weighted median probability. An even split averages the middle two."""
    if np.ptp(weights) == 0:
        ordered = np.sort(log_probs, axis=0)
        low, high = ordered[(len(weights) - 1) // 2], ordered[len(weights) // 2]
    else:
        order = log_probs.argsort(axis=0)
        ordered, so_far = np.take_along_axis(log_probs, order, 0), weights[order].cumsum(0)
        low, high = (
            np.take_along_axis(ordered, (so_far < level).sum(0, keepdims=True), 0)[0]
            for level in (_HALF, 1 - _HALF)
        )
    return np.logaddexp(low, high) - math.log(2)


def _no_scores(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    raise TypeError("This pooling gives no scores of its own.")


LOGIT = _BuiltIn(partial(_power_mean, 0), LOGIT_CODE, name="logit")
PROB = _BuiltIn(partial(_power_mean, 1), PROB_CODE, name="prob")
VOTE = _BuiltIn(_no_scores, VOTE_CODE, name="vote")
# Prob pooling with the temperature applied to each member.
JOINT = _BuiltIn(_no_scores, JOINT_CODE, name="prob")
SINGLE = _BuiltIn(_no_scores, name="single")  # The mean of the members' own metrics.

DEFAULT_POOLINGS = ("single", "logit", "prob")

# The named poolings that produce probabilities.
POOLINGS: dict[str, Pooling] = {each.name: each for each in (LOGIT, PROB, Pooling(_median, name="median"))}


@cache
def _power(alpha: float) -> Pooling:
    code = {0.0: LOGIT_CODE, 1.0: PROB_CODE}.get(alpha, NO_KERNEL)
    return _BuiltIn(partial(_power_mean, alpha), code, name=f"power({alpha:.15g})")


def alpha_of(name: str) -> float | None:
    """Return the exponent of the power mean with this name, or None if the name is not that of one."""
    try:
        return float(match[1]) if (match := _POWER.fullmatch(name)) else {"logit": 0.0, "prob": 1.0}.get(name)
    except ValueError:
        return None


def code_of(pooling: Pooling) -> int:
    """Return the code by which the engine recognises a pooling."""
    return pooling._code if isinstance(pooling, _BuiltIn) else NO_KERNEL


def is_built_in(pooling: Pooling) -> bool:
    """Return whether the pooling can be recreated from its name alone."""
    return isinstance(pooling, _BuiltIn) or POOLINGS.get(pooling.name) is pooling


def checked_pooling(given: Any, also: Collection[Pooling] = ()) -> Pooling:
    """Resolve a name or a `Pooling`. `also` lists other poolings that the caller accepts, such as `VOTE`."""
    if isinstance(given, Pooling):
        return given
    if callable(given):
        raise ValueError(f"Wrap the function {given!r} as ed.Pooling(function, name=...).")
    known = {pooling.name: pooling for pooling in also} | POOLINGS
    if isinstance(given, str) and given not in known and (alpha := alpha_of(given)) is not None:
        return Pooling.power(alpha)
    if not (isinstance(given, str) and given in known):
        check_name("pooling", given, [*known, "power(0.5)"])
    return known[given]


def checked_poolings(given: Poolings, also: Collection[Pooling] = ()) -> list[Pooling]:
    """Resolve one or several poolings into a list, as `checked_pooling` does."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        choices = listing([*(pooling.name for pooling in also), *POOLINGS])
        raise ValueError(f"Name at least one pooling. The choices are {choices}.")
    return chosen_once("pooling", [checked_pooling(each, also) for each in listed])


def pooled_by(pooling: Pooling, log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Call a pooling's function, and check that its log-scores have the right shape and can be normalised."""
    shape, subject = log_probs.shape[1:], f"The pooling {pooling.name!r}"
    scores = called(subject, pooling.function, log_probs, weights.copy())
    if scores.shape != shape:
        raise ValueError(
            f"{subject} gave shape {scores.shape} for log-probabilities of shape {log_probs.shape}. It must "
            f"pool over the first axis, the members, and give (example, class): {shape}."
        )
    if not np.isfinite(scores.max(axis=1)).all():
        raise ValueError(
            f"{subject} gave NaN, +inf, or -inf for every class of an example. It must give log-scores."
        )
    return scores
