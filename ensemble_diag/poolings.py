"""Every pooling, declared once. This needs NumPy alone, since a served recipe pools too.

To add one, write its function and put a `Pooling` in `POOLINGS`.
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

_HALF = 0.5 - 1e-12  # weights such as 0.1 + 0.4 reach one half
_POWER = re.compile(r"power\(([-+]?[\d.]+(?:e[-+]?\d+)?)\)")


@dataclass(frozen=True, eq=False)
class Pooling:
    """A way to combine the members' predictions, for use wherever a pooling's name is taken.

    Parameters
    ----------
    function
        Takes (member, example, class) log-probabilities and the members' weights, which sum to 1. Gives
        (example, class) log-scores, which are then normalised. It must treat each example alone, since it
        is called on blocks of them, from several threads. A repeated member comes once, with more weight.
    name
        Its name in results. By default the function's own.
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
        """The power mean of the probabilities, `q ∝ (avg p^alpha)^(1/alpha)`: logit at 0, and prob at 1.

        Its name, such as "power(0.5)", can be given in its place.
        """
        if isinstance(alpha, bool) or not isinstance(alpha, Real) or not -1e3 <= float(alpha) <= 1e3:
            raise ValueError(f"The power must be a number from -1,000 to 1,000, not {alpha!r}.")
        return _power(round(float(alpha), 12) + 0.0)

    def __repr__(self) -> str:
        return f"<Pooling {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class _Special(Pooling):
    """One that the engine computes in a way of its own."""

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
    shares = weights[:, None, None]
    if alpha == 0:
        return (shares * log_probs).sum(0)
    largest = log_probs.max(0) if alpha > 0 else log_probs.min(0)
    if abs(alpha) > 1e-3:
        return largest + np.log((shares * np.exp(alpha * (log_probs - largest))).sum(0)) / alpha
    # The mean is near 1, and dividing by alpha would magnify its rounding.
    excess = (shares * np.expm1(alpha * (log_probs - largest))).sum(0)
    return largest + np.log1p(np.maximum(excess, weights.min() - 1)) / alpha


def _median(log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each class's probabilities. Where the weights part evenly, it is the mean of the middle two."""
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


LOGIT = _Special(partial(_power_mean, 0), LOGIT_CODE, name="logit")
PROB = _Special(partial(_power_mean, 1), PROB_CODE, name="prob")
VOTE = _Special(_no_scores, VOTE_CODE, name="vote")
JOINT = _Special(_no_scores, JOINT_CODE, name="prob")  # with the temperature applied to each member
SINGLE = _Special(_no_scores, name="single")  # the mean of the members' own metrics

DEFAULT_POOLINGS = ("single", "logit", "prob")

# Those that give probabilities.
POOLINGS: dict[str, Pooling] = {
    pooling.name: pooling
    for pooling in (
        LOGIT,
        PROB,
        Pooling(_median, name="median"),
    )
}


@cache
def _power(alpha: float) -> Pooling:
    code = {0.0: LOGIT_CODE, 1.0: PROB_CODE}.get(alpha, NO_KERNEL)
    return _Special(partial(_power_mean, alpha), code, name=f"power({alpha:.15g})")


def alpha_of(name: str) -> float | None:
    """Where the pooling of this name lies among the power means, if it is one."""
    try:
        return float(match[1]) if (match := _POWER.fullmatch(name)) else {"logit": 0.0, "prob": 1.0}.get(name)
    except ValueError:
        return None


def code_of(pooling: Pooling) -> int:
    """The number by which the engine knows it."""
    return pooling._code if isinstance(pooling, _Special) else NO_KERNEL


def is_built_in(pooling: Pooling) -> bool:
    """Whether its name is enough to make it again."""
    return isinstance(pooling, _Special) or POOLINGS.get(pooling.name) is pooling


def checked_pooling(given: Any, also: Collection[Pooling] = ()) -> Pooling:
    """From a name or a `Pooling`. `also` holds those without probabilities that the caller takes."""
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
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        choices = listing([*(pooling.name for pooling in also), *POOLINGS])
        raise ValueError(f"Name at least one pooling. The choices are {choices}.")
    return chosen_once("pooling", [checked_pooling(each, also) for each in listed])


def pooled_by(pooling: Pooling, log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The function's log-scores, once they are known to be fit to normalise."""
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
