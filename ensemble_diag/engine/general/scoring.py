"""What follows from (example, class) log-scores: predictions, losses, sort keys, and moments for a fit."""

from functools import cached_property

import numpy as np

from ensemble_diag.engine.tallies import TINY_CODE, TINY_SURENESS, TINY_SURENESS_BITS

_NEVER = -1e100  # stands for -inf, so that a probability of 0 can multiply it, and its square
_FARTHEST = 1e70  # its fourth power is finite


class Scored:
    """Everything is taken relative to the top class, so that a confidence near 1 keeps its digits."""

    def __init__(self, scores: np.ndarray, labels: np.ndarray, tie: np.ndarray | float) -> None:
        self._gaps = np.maximum(scores - scores.max(axis=1, keepdims=True), _NEVER)
        self._labels, self._tie, self._rows = labels, tie, np.arange(len(labels))
        self.predictions = (self._gaps >= -tie).argmax(axis=1)

    def losses(self, count: int) -> list[np.ndarray]:
        """The first few, in the order of `tallies.NLL` and those after it."""
        return [loss() for loss in (self._nll, self._brier, self._right, self._top5, self._entropy)[:count]]

    def sort_keys(self) -> np.ndarray:
        sureness = np.minimum(self._log_mass - self._log_odds, np.finfo(np.float32).max)
        codes = np.where(
            sureness < TINY_SURENESS,
            np.exp(-sureness).astype(np.float32).view(np.int32),
            TINY_CODE + TINY_SURENESS_BITS - sureness.astype(np.float32).view(np.int32),
        )
        return 2 * codes + (self.predictions != self._labels)

    @cached_property
    def _log_odds(self) -> np.ndarray:
        """Of all the other classes against the predicted one."""
        others = self._gaps.copy(order="K")
        others[self._rows, self.predictions] = -np.inf
        second = others.max(axis=1)
        return second + np.log(np.exp(others - second[:, None]).sum(axis=1))

    @cached_property
    def _log_mass(self) -> np.ndarray:
        return np.log1p(np.exp(self._log_odds))

    def _nll(self) -> np.ndarray:
        true = self._gaps[self._rows, self._labels]
        return np.where(true > _NEVER, self._log_mass - true, np.inf)

    def _brier(self) -> np.ndarray:
        errors = np.exp(self._gaps - self._log_mass[:, None])
        errors[self._rows, self._labels] = np.expm1(-self._nll())
        return np.square(errors, out=errors).sum(axis=1)

    def _right(self) -> np.ndarray:
        return self.predictions == self._labels

    def _top5(self) -> np.ndarray:
        lead = self._gaps - self._gaps[self._rows, self._labels, None]
        earlier = np.arange(lead.shape[1]) < self._labels[:, None]
        return np.where(earlier, lead >= -self._tie, lead > self._tie).sum(axis=1) < 5

    def _entropy(self) -> np.ndarray:
        log_probs = self._gaps - self._log_mass[:, None]
        return -(np.exp(log_probs) * log_probs).sum(axis=1)


def moments(
    scores: np.ndarray, labels: np.ndarray, betas: np.ndarray, taus: np.ndarray, tilt: np.ndarray | None
) -> list[np.ndarray]:
    """`tallies.MOMENTS` for each row; without a `tilt`, those in beta. The last axis is the class."""
    scores = np.maximum(scores, _NEVER)
    leads = scores - scores[..., np.arange(len(labels)), labels, None]
    tilts = None if tilt is None else tilt - tilt[labels, None]
    adjusted = leads * betas if tilts is None else leads * betas + tilts * taus
    top = adjusted.max(axis=-1, keepdims=True)
    odds = np.exp(adjusted - top)
    mass = odds.sum(axis=-1, keepdims=True)

    def mean(values: np.ndarray) -> np.ndarray:
        return (odds * values).sum(axis=-1, keepdims=True) / mass

    slope = mean(leads)
    beaten, behind = (np.max(side, axis=-1, keepdims=True) > 0 for side in (leads, -leads))
    centred = np.clip(leads - slope, -_FARTHEST, _FARTHEST)
    squares = centred * centred
    curvature, third, fourth = mean(squares), mean(squares * centred), mean(squares * squares)
    found = [top + np.log(mass), slope, curvature, third, fourth - 3 * curvature**2, beaten, beaten | behind]
    if tilts is not None:
        tau_slope = mean(tilts)
        found += [tau_slope, mean((tilts - tau_slope) ** 2), mean((tilts - tau_slope) * centred)]
    return [values[..., 0] for values in found]


def mixture_moments(members: list[np.ndarray], shares: np.ndarray) -> list[np.ndarray]:
    """From the members' own moments in beta. Each counts by the probability that it gives the true class."""
    nll, slope, curvature, _, _, beaten, uneven = members
    best = nll.min(axis=0)
    weights = shares[:, None] * np.exp(best - nll)
    mass = weights.sum(axis=0)
    mean = (weights * slope).sum(axis=0) / mass
    bend = (weights * (curvature - (slope - mean) ** 2)).sum(axis=0) / mass
    unknown = np.full_like(mean, np.nan)
    return [best - np.log(mass), mean, bend, unknown, unknown, beaten.max(axis=0), uneven.max(axis=0)]
