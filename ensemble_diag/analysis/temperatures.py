"""Fit the temperature T that minimises the NLL, alone or together with a logit adjustment tau.

The fits use Newton's method on beta = 1 / T, in which the NLL is convex. One sweep over the data computes the
derivatives for every predictor and fold, so the aim of this module is to need few sweeps: it chooses good
starting points, and takes steps of higher order near the optimum.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ensemble_diag.analysis.long_tail import LogitAdjustment
from ensemble_diag.engine.jobs import Arrays, Differentiate
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import JOINT, code_of
from ensemble_diag.store import SplitData

STATUSES = ("converged", "at_bound", "separable", "flat", "missing")  # From the best to the worst.
CONVERGED, AT_BOUND, SEPARABLE, FLAT, MISSING = range(5)

LOWEST, HIGHEST = 0.01, 100.0  # The limits of T, and so also of beta.
_GRID = np.geomspace(LOWEST, HIGHEST, 25)  # The starting points that are tried if the NLL is not convex.

# Choosing a starting point.
_WORTH_A_TRIAL = 2_000  # With this many examples, it pays to fit on a few of them first.
_MOST_IN_TRIAL = 4_000  # That first fit uses at most this many examples.
_PILOTS = 8  # This many predictors of each pooling are fitted first, to give the rest a start.
_WORTH_PILOTS = 4  # That pays if there are this many times more predictors than models and pilots.

# Stopping. The tolerances are relative to beta.
_LAST_STEP = 3e-4  # After a Newton step this small, the error is about its square.
_FREE_STEPS = 6  # After this many steps, each must be shorter than the last.
_NARROWEST = 5e-6  # A bracket this narrow counts as converged.
_LAST_TERM = 1e-6  # The limit on the series' first omitted term, which is strict because it is an estimate.
_SERIES_REACH = 0.5  # The series is used only if a step times its terms' growth rate is below this.

# Fitting tau as well.
_MOST_TAU = 10.0
_MOST_SHIFT = 60.0  # Tau may move two classes' logits this far apart. Much more would underflow in float32.
_ROUNDING = 1e-6  # The relative rounding error of an NLL.
_MOST_STEPS = 60


@dataclass(frozen=True)
class FitData:
    """A labelled split to fit on. Each row of `masks` gives the examples' weights in one fit."""

    split: SplitData
    labels: np.ndarray
    masks: np.ndarray
    resources: Resources
    logit_adjustment: LogitAdjustment = field(default_factory=LogitAdjustment)  # It is fixed during the fit.

    def moments(self, predictors: Predictors, adjustment: Adjustment, *, in_tau: bool = False) -> Arrays:
        """Compute the mean NLL and its derivatives, by predictor and column of the adjustment.

        The columns cycle through the masks.
        """
        in_tau = in_tau or bool(self.logit_adjustment.tau)  # Otherwise the engine leaves tau out.
        masks = self.masks / self.masks.mean(1, keepdims=True)
        job = Differentiate(self.labels, np.tile(masks, (adjustment.betas.shape[1] // len(masks), 1)), in_tau)
        adjusted = self.logit_adjustment.applied_to(predictors.adjusted(adjustment))
        sums = sweep(self.split, adjusted, job, self.resources, "fitting")
        return {name: values / len(self.labels) for name, values in sums.items()}

    def scaled(self, predictors: Predictors, betas: np.ndarray) -> Arrays:
        """Compute `moments` at these inverse temperatures."""
        return self.moments(predictors, Adjustment.scaling(betas, self.split.n_classes))


def fit_temperatures(data: FitData, predictors: Predictors) -> tuple[np.ndarray, np.ndarray]:
    """Return beta and a status, each as (predictor, fit). Beta is NaN if a member lacks the split."""
    shape = len(predictors), len(data.masks)
    betas, statuses = np.full(shape, np.nan), np.full(shape, MISSING)
    rows = predictors.within(data.split.present)
    if len(rows):
        betas[rows], statuses[rows] = _fit(data, predictors.take(rows))
    return betas, statuses


def _fit(data: FitData, predictors: Predictors) -> tuple[np.ndarray, np.ndarray]:
    search = _TemperatureSearch((len(predictors), len(data.masks)))
    joint = np.flatnonzero((predictors.codes == code_of(JOINT)) & (predictors.sizes > 1))
    convex = np.setdiff1d(np.arange(len(predictors)), joint)
    if len(convex):
        search.beta[convex] = _start(data, predictors.take(convex))
    if len(joint):  # This NLL is not convex, so a grid chooses among its local minima.
        grid = np.tile(np.repeat(_GRID, len(data.masks)), (len(joint), 1))
        nll = data.scaled(predictors.take(joint), grid)["nll"]
        search.confine(joint, nll.reshape(len(joint), len(_GRID), -1).argmin(1))
    while len(rows := np.flatnonzero(search.open.any(1))):
        latest = data.scaled(predictors.take(rows), search.beta[rows])
        found = {name: np.zeros(search.beta.shape) for name in latest}
        for name, values in found.items():
            values[rows] = latest[name]
        search.step(found)
    return search.beta, search.status


def _start(data: FitData, predictors: Predictors) -> np.ndarray | float:
    """Choose each predictor's starting beta. All its folds share it, and so share their first sweep."""
    fitted_first = len(predictors.distinct_models) + _PILOTS * len(np.unique(predictors.codes))
    if len(predictors) >= _WORTH_PILOTS * fitted_first:
        return _from_members(replace(data, masks=data.masks[:1]), predictors)
    return _trial(data, predictors) if len(data.labels) >= _WORTH_A_TRIAL else 1.0


def _from_members(data: FitData, predictors: Predictors) -> np.ndarray:
    """Start at the members' mean log beta, corrected by how far pooling moves it in a few pilot fits."""

    def log_betas(some: Predictors) -> np.ndarray:
        betas, statuses = _fit(data, some)
        return np.where(statuses == CONVERGED, np.log(betas), np.nan)[:, 0]

    models, shares = predictors.distinct_models, predictors.shares
    own = np.nan_to_num(log_betas(Predictors.alone(models)))
    start = predictors.over_members(np.add, shares * own[np.searchsorted(models, predictors.models)])
    pooled = 1 - predictors.over_members(np.add, shares**2)  # The share of variance that pooling removes.
    for code in np.unique(predictors.codes[pooled > 0]):
        rows = np.flatnonzero((predictors.codes == code) & (pooled > 0))
        pilots = rows[:: -(-len(rows) // _PILOTS)]
        moved = (log_betas(predictors.take(pilots)) - start[pilots]) / pooled[pilots]
        if np.isfinite(moved).any():
            start[rows] += np.nanmedian(moved) * pooled[rows]
    return np.clip(np.exp(start), LOWEST, HIGHEST)[:, None]


def _trial(data: FitData, predictors: Predictors) -> np.ndarray:
    """Start from a fit on the first few examples, which saves several sweeps over all of them."""
    count = min(len(data.labels) // 8, _MOST_IN_TRIAL)
    split = replace(data.split, n_examples=count)
    few = replace(data, split=split, labels=data.labels[:count], masks=np.ones((1, count)))
    betas, statuses = _fit(few, predictors)
    return np.where(statuses == CONVERGED, betas, 1.0)


class _TemperatureSearch:
    """The state of many searches for a zero of the NLL's slope, by Newton's method within a bracket."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.beta, self.low, self.high = np.ones(shape), np.full(shape, LOWEST), np.full(shape, HIGHEST)
        self.low_tried, self.high_tried = np.zeros(shape, bool), np.zeros(shape, bool)
        self.last_step, self.was_newton = np.full(shape, np.inf), np.zeros(shape, bool)
        self.steps = 0
        self.status, self.open = np.full(shape, CONVERGED), np.ones(shape, bool)

    def confine(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Start these rows at points of the grid, bracketed by the neighbouring points."""
        self.beta[rows] = _GRID[points]
        self.low[rows] = _GRID.take(points - 1, mode="clip")
        self.high[rows] = _GRID.take(points + 1, mode="clip")

    def step(self, found: dict[str, np.ndarray]) -> None:
        """Take one step, given the `tallies.MOMENTS` at each current beta."""
        slope, curvature = found["slope"], found["curvature"]
        self._close(found["uneven"] == 0, FLAT, 1.0)
        self._close(found["beaten"] == 0, SEPARABLE, HIGHEST)
        pushes_out = ((self.beta == HIGHEST) & (slope <= 0)) | ((self.beta == LOWEST) & (slope >= 0))
        self._close(pushes_out, AT_BOUND, self.beta)

        rises = slope > 0
        self.low, self.high = np.where(rises, self.low, self.beta), np.where(rises, self.beta, self.high)
        self.low_tried, self.high_tried = self.low_tried | ~rises, self.high_tried | rises
        with np.errstate(all="ignore"):
            in_logs, miss = _step_in_logs(self.beta, slope, curvature, found["third"], found["fourth"])
            newton = self.beta * np.exp(in_logs)
        step = np.abs(newton - self.beta)
        sound = (curvature > 0) & (newton >= self.low) & (newton <= self.high)
        # Two Newton steps in a row tell how fast the error is squared, and so what will be left of it.
        is_small = self.was_newton & (step < 10 * _LAST_STEP * self.beta)
        settles = is_small & (
            np.where(is_small, step, 0) ** 3 < _NARROWEST / 2 * self.beta * self.last_step**2
        )
        self._close(
            sound & (settles | (miss < _LAST_TERM) | (step < _LAST_STEP * self.beta)), CONVERGED, newton
        )
        self._close(self.high < self.low * (1 + _NARROWEST), CONVERGED, self.beta)

        # If a step leaves the bracket or is slow, try the bracket's far end, and after that bisect.
        far_end = np.where(rises, self.low, self.high)
        tried = np.where(rises, self.low_tried, self.high_tried)
        fallback = np.where(tried, np.sqrt(self.low * self.high), far_end)
        self.steps += 1
        self.was_newton = sound & ((step < 0.75 * self.last_step) | (self.steps < _FREE_STEPS))
        beta = np.where(self.was_newton, newton, fallback)
        self.last_step, self.beta = np.abs(beta - self.beta), np.where(self.open, beta, self.beta)

    def _close(self, done: np.ndarray, status: int, beta: np.ndarray | float) -> None:
        """End the searches in `done` that are still open, with this status and beta."""
        done = done & self.open
        self.status[done], self.beta = status, np.where(done, beta, self.beta)
        self.open &= ~done


def _step_in_logs(
    beta: np.ndarray, slope: np.ndarray, curvature: np.ndarray, third: np.ndarray, fourth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step in log beta, in which the slope is closer to linear, and an estimate of its error.

    Near the root the step solves the slope's cubic series, `t + a t^2 + b t^3 = newton`. Elsewhere it is
    Newton's step.
    """
    newton = -slope / curvature / beta
    skew, kurtosis = beta * third / curvature, beta**2 * fourth / curvature
    a, b = (1 + skew) / 2, (1 + 3 * skew + kurtosis) / 6
    rate, t = np.maximum(np.maximum(np.abs(a), np.sqrt(np.abs(b))), 1), newton
    for _ in range(4):
        t = t - (t * (1 + t * (a + t * b)) - newton) / (1 + t * (2 * a + 3 * t * b))
    is_near = (rate * np.abs(newton) < _SERIES_REACH) & (np.abs(t - newton) <= np.abs(newton))
    return np.where(is_near, t, newton), np.where(is_near, rate**3 * t**4, np.inf)


def fit_with_tau(
    data: FitData, predictors: Predictors, start: np.ndarray, class_offsets: np.ndarray
) -> Adjustment:
    """Fit beta and tau together, starting from `start` and 0. A step that raises the NLL is halved."""
    most_tau = min(_MOST_TAU, _MOST_SHIFT / np.ptp(class_offsets))
    limits = np.array([LOWEST, -most_tau]), np.array([HIGHEST, most_tau])
    point = np.stack([start, np.zeros_like(start)], -1)
    best, best_nll, rows = point.copy(), np.full(start.shape, np.inf), np.arange(len(predictors))
    for _ in range(_MOST_STEPS):
        here = point[rows]
        trial = Adjustment(here[..., 0], here[..., 1], class_offsets)
        found = data.moments(predictors.take(rows), trial, in_tau=True)
        better = (found["nll"] <= best_nll[rows] + _ROUNDING * (1 + best_nll[rows]))[..., None]
        best[rows] = np.where(better, here, best[rows])
        best_nll[rows] = np.minimum(found["nll"], best_nll[rows])
        onward = np.clip(here + _newton_step(found, here, *limits), *limits)
        point[rows] = np.where(better, onward, (best[rows] + here) / 2)
        moving = (np.abs(point - best) > _LAST_STEP * np.maximum(np.abs(best), [0, 0.1])).any((1, 2))
        if not len(rows := np.flatnonzero(moving)):
            break
    point[rows] = best[rows]  # These ran out of steps, so their next point is untested.
    return Adjustment(point[..., 0], point[..., 1], class_offsets)


def _newton_step(found: Arrays, point: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Compute the step in (beta, tau). A parameter at a limit stays there if the slope points outwards."""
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
