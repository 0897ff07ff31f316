"""The search for the temperatures at which the NLL's slope is zero, from its derivatives at each step."""

import numpy as np

STATUSES = ("converged", "at_bound", "separable", "flat", "missing")  # from the best to the worst
CONVERGED, AT_BOUND, SEPARABLE, FLAT, MISSING = range(5)

LOWEST, HIGHEST = 0.01, 100.0  # for T, and so for beta = 1 / T
GRID = np.geomspace(LOWEST, HIGHEST, 25)
LAST_STEP = 3e-4  # Newton's next error is about its square
_FREE_STEPS = 6  # after these, each step must be shorter than the last
_NARROWEST = 5e-6  # of the bracket, relative
_LAST_TERM = 1e-6  # of a series. It is only estimated, so it has a tenth of the tolerance
_SERIES_REACH = 0.5  # a step times the rate at which the terms grow


class Search:
    """Newton's method on the slope, inside a bracket that shrinks with each step."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.beta, self.low, self.high = np.ones(shape), np.full(shape, LOWEST), np.full(shape, HIGHEST)
        self.low_tried, self.high_tried = np.zeros(shape, bool), np.zeros(shape, bool)
        self.last_step, self.was_newton = np.full(shape, np.inf), np.zeros(shape, bool)
        self.steps = 0
        self.status, self.open = np.full(shape, CONVERGED), np.ones(shape, bool)

    def confine(self, rows: np.ndarray, points: np.ndarray) -> None:
        """Start at points of the grid, between their neighbours."""
        self.beta[rows] = GRID[points]
        self.low[rows] = GRID.take(points - 1, mode="clip")
        self.high[rows] = GRID.take(points + 1, mode="clip")

    def step(self, found: dict[str, np.ndarray]) -> None:
        """From the `tallies.MOMENTS` at each beta."""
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
        is_small = self.was_newton & (step < 10 * LAST_STEP * self.beta)
        settles = is_small & (
            np.where(is_small, step, 0) ** 3 < _NARROWEST / 2 * self.beta * self.last_step**2
        )
        self._close(
            sound & (settles | (miss < _LAST_TERM) | (step < LAST_STEP * self.beta)), CONVERGED, newton
        )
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


def _step_in_logs(
    beta: np.ndarray, slope: np.ndarray, curvature: np.ndarray, third: np.ndarray, fourth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The step in log beta, where the slope is straighter, and what it may miss by.

    Near the root it solves the slope's cubic series, `t + a t^2 + b t^3 = newton`. Elsewhere it is Newton's.
    """
    newton = -slope / curvature / beta
    skew, kurtosis = beta * third / curvature, beta**2 * fourth / curvature
    a, b = (1 + skew) / 2, (1 + 3 * skew + kurtosis) / 6
    rate, t = np.maximum(np.maximum(np.abs(a), np.sqrt(np.abs(b))), 1), newton
    for _ in range(4):
        t = t - (t * (1 + t * (a + t * b)) - newton) / (1 + t * (2 * a + 3 * t * b))
    is_near = (rate * np.abs(newton) < _SERIES_REACH) & (np.abs(t - newton) <= np.abs(newton))
    return np.where(is_near, t, newton), np.where(is_near, rate**3 * t**4, np.inf)
