"""Newton fits of a temperature, alone or with a logit adjustment. One sweep steps all predictors."""

from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag.engine.jobs import Arrays, Differentiate
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import JOINT
from ensemble_diag.store import SplitData

STATUSES = ("converged", "at_bound", "separable", "flat", "missing")  # from the best to the worst
CONVERGED, AT_BOUND, SEPARABLE, FLAT, MISSING = range(5)

LOWEST, HIGHEST = 0.01, 100.0  # for T, and so for beta = 1 / T
_MOST_TAU = 10.0
_MOST_SHIFT = 60.0  # between two classes' logits, by tau; much more would underflow in float32
_GRID = np.geomspace(LOWEST, HIGHEST, 25)
_LAST_STEP = 3e-4  # Newton's next error is about its square
_FREE_STEPS = 6  # after these, each step must be shorter than the last
_WORTH_A_TRIAL, _MOST_IN_TRIAL = 2_000, 4_000  # examples
_NARROWEST = 5e-6  # of the bracket, relative
_ROUNDING = 1e-6  # of an NLL, relative
_MOST_STEPS = 60  # of a fit with tau


@dataclass(frozen=True)
class Evidence:
    """What fits are made on: a split, with a row of weights on its examples for each fit."""

    split: SplitData
    labels: np.ndarray
    masks: np.ndarray
    resources: Resources

    def moments(self, predictors: Predictors, adjustment: Adjustment, *, in_tau: bool = False) -> Arrays:
        """Weighted means by (predictor, column of the adjustment). Columns cycle through the masks."""
        masks = self.masks / self.masks.mean(1, keepdims=True)
        job = Differentiate(self.labels, np.tile(masks, (adjustment.betas.shape[1] // len(masks), 1)), in_tau)
        sums = sweep(self.split, predictors.adjusted(adjustment), job, self.resources, "fitting")
        return {name: values / len(self.labels) for name, values in sums.items()}

    def scaled(self, predictors: Predictors, betas: np.ndarray) -> Arrays:
        return self.moments(predictors, Adjustment.scaling(betas, self.split.n_classes))


def fit_temperatures(evidence: Evidence, predictors: Predictors) -> tuple[np.ndarray, np.ndarray]:
    """beta and a status, by (predictor, fit). A predictor that lacks the split has NaN."""
    shape = len(predictors), len(evidence.masks)
    betas, statuses = np.full(shape, np.nan), np.full(shape, MISSING)
    rows = predictors.within(evidence.split.present)
    if len(rows):
        betas[rows], statuses[rows] = _fit(evidence, predictors.take(rows))
    return betas, statuses


def _fit(evidence: Evidence, predictors: Predictors) -> tuple[np.ndarray, np.ndarray]:
    search = _Search((len(predictors), len(evidence.masks)))
    joint = np.flatnonzero((predictors.codes == JOINT.code) & (predictors.sizes > 1))
    convex = np.setdiff1d(np.arange(len(predictors)), joint)
    if len(evidence.labels) >= _WORTH_A_TRIAL and len(convex):
        search.beta[convex] = _trial(evidence, predictors.take(convex))
    if len(joint):  # not convex, so a grid picks the valley
        grid = np.tile(np.repeat(_GRID, len(evidence.masks)), (len(joint), 1))
        nll = evidence.scaled(predictors.take(joint), grid)["nll"]
        search.confine(joint, nll.reshape(len(joint), len(_GRID), -1).argmin(1))
    while len(rows := np.flatnonzero(search.open.any(1))):
        found = {name: np.zeros(search.beta.shape) for name in ("slope", "curvature", "beaten", "uneven")}
        latest = evidence.scaled(predictors.take(rows), search.beta[rows])
        for name, values in found.items():
            values[rows] = latest[name]
        search.step(**found)
    return search.beta, search.status


def _trial(evidence: Evidence, predictors: Predictors) -> np.ndarray:
    """A fit on the first examples gives a start that saves several passes over them all."""
    count = min(len(evidence.labels) // 8, _MOST_IN_TRIAL)
    few = Evidence(
        replace(evidence.split, n_examples=count),
        evidence.labels[:count],
        np.ones((1, count)),
        evidence.resources,
    )
    betas, statuses = _fit(few, predictors)
    return np.where(statuses == CONVERGED, betas, 1.0)


class _Search:
    """Newton's method on the slope, inside a bracket that shrinks with each step."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.beta, self.low, self.high = np.ones(shape), np.full(shape, LOWEST), np.full(shape, HIGHEST)
        self.low_tried, self.high_tried = np.zeros(shape, bool), np.zeros(shape, bool)
        self.last_step, self.was_newton = np.full(shape, np.inf), np.zeros(shape, bool)
        self.steps = 0
        self.status, self.open = np.full(shape, CONVERGED), np.ones(shape, bool)

    def confine(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Start at points of the grid, between their neighbours."""
        self.beta[rows] = _GRID[points]
        self.low[rows] = _GRID.take(points - 1, mode="clip")
        self.high[rows] = _GRID.take(points + 1, mode="clip")

    def step(self, slope: np.ndarray, curvature: np.ndarray, beaten: np.ndarray, uneven: np.ndarray) -> None:
        self._close(uneven == 0, FLAT, 1.0)
        self._close(beaten == 0, SEPARABLE, HIGHEST)
        pushes_out = ((self.beta == HIGHEST) & (slope <= 0)) | ((self.beta == LOWEST) & (slope >= 0))
        self._close(pushes_out, AT_BOUND, self.beta)

        rises = slope > 0
        self.low, self.high = np.where(rises, self.low, self.beta), np.where(rises, self.beta, self.high)
        self.low_tried, self.high_tried = self.low_tried | ~rises, self.high_tried | rises
        with np.errstate(all="ignore"):  # the step is taken in log beta, where the slope is straighter
            newton = self.beta * np.exp(-slope / curvature / self.beta)
        step = np.abs(newton - self.beta)
        sound = (curvature > 0) & (newton >= self.low) & (newton <= self.high)
        # Two Newton steps in a row tell how fast the error is squared, and so what will be left of it.
        is_small = self.was_newton & (step < 10 * _LAST_STEP * self.beta)
        settles = is_small & (
            np.where(is_small, step, 0) ** 3 < _NARROWEST / 2 * self.beta * self.last_step**2
        )
        self._close(sound & (settles | (step < _LAST_STEP * self.beta)), CONVERGED, newton)
        self._close(self.high < self.low * (1 + _NARROWEST), CONVERGED, self.beta)

        # A step that leaves the bracket or crawls gives way to the far end or, after that, the middle.
        far_end = np.where(rises, self.low, self.high)
        tried = np.where(rises, self.low_tried, self.high_tried)
        fallback = np.where(tried, np.sqrt(self.low * self.high), far_end)
        self.steps += 1
        self.was_newton = sound & ((step < 0.75 * self.last_step) | (self.steps < _FREE_STEPS))
        beta = np.where(self.was_newton, newton, fallback)
        self.last_step, self.beta = np.abs(beta - self.beta), np.where(self.open, beta, self.beta)

    def _close(self, done: np.ndarray, status: int, beta: np.ndarray | float) -> None:
        done = done & self.open
        self.status[done], self.beta = status, np.where(done, beta, self.beta)
        self.open &= ~done


def fit_with_tau(
    evidence: Evidence, predictors: Predictors, start: np.ndarray, tilt: np.ndarray
) -> Adjustment:
    """Fit beta and tau, from `start` and 0. The NLL is convex in them; a step that raises it is halved."""
    most_tau = min(_MOST_TAU, _MOST_SHIFT / np.ptp(tilt))
    limits = np.array([LOWEST, -most_tau]), np.array([HIGHEST, most_tau])
    point = np.stack([start, np.zeros_like(start)], -1)
    best, best_nll, rows = point.copy(), np.full(start.shape, np.inf), np.arange(len(predictors))
    for _ in range(_MOST_STEPS):
        here = point[rows]
        trial = Adjustment(here[..., 0], here[..., 1], tilt)
        found = evidence.moments(predictors.take(rows), trial, in_tau=True)
        better = (found["nll"] <= best_nll[rows] + _ROUNDING * (1 + best_nll[rows]))[..., None]
        best[rows] = np.where(better, here, best[rows])
        best_nll[rows] = np.minimum(found["nll"], best_nll[rows])
        onward = np.clip(here + _newton_step(found, here, *limits), *limits)
        point[rows] = np.where(better, onward, (best[rows] + here) / 2)
        moving = (np.abs(point - best) > _LAST_STEP * np.maximum(np.abs(best), [0, 0.1])).any((1, 2))
        if not len(rows := np.flatnonzero(moving)):
            break
    point[rows] = best[rows]  # out of steps, so their next point is untried
    return Adjustment(point[..., 0], point[..., 1], tilt)


def _newton_step(found: Arrays, point: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """The step in (beta, tau). One of them that presses on its limit stays there."""
    slopes = np.stack([found["slope"], found["tau_slope"]], -1)
    free = ~(((point <= lowest) & (slopes > 0)) | ((point >= highest) & (slopes < 0)))
    cross = found["cross"] * free.all(-1)
    # Rounding must not leave the Hessian singular or indefinite.
    in_beta, in_tau = (np.abs(found[name]) * (1 + 1e-5) + 1e-9 for name in ("curvature", "tau_curvature"))
    most_cross = (1 - 1e-6) * np.sqrt(in_beta * in_tau)
    cross = np.clip(cross, -most_cross, most_cross)
    hessian = np.stack([in_beta, cross, cross, in_tau], -1).reshape(*cross.shape, 2, 2)
    step = -np.linalg.solve(hessian, (slopes * free)[..., None])[..., 0]
    # Far from the optimum the quadratic is a poor guide, so a step at most doubles beta, or moves tau by 1.
    reach = np.stack([point[..., 0], np.ones_like(cross)], -1)
    return step / np.maximum(np.abs(step / reach).max(-1, keepdims=True), 1)
