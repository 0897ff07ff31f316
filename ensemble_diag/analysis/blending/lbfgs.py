"""Limited-memory BFGS on many convex problems at once, so that one pass over the data serves them all."""

from collections import deque
from collections.abc import Callable

import numpy as np

_HISTORY, _MOST_PASSES = 6, 100
_ENOUGH = 0.02  # nats over all the examples: a step that promises less is not taken

# Both take the numbers of some problems, and a row for each. The objective gives values and gradients.
Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
Preconditioner = Callable[[np.ndarray, np.ndarray], np.ndarray]


def minimise(objective: Objective, precondition: Preconditioner, shape: tuple[int, int]) -> np.ndarray:
    """(problem, parameter), from zeros. No step is kept that raises a value, so an early end is harmless."""
    found = np.zeros(shape, np.float32)
    open_: np.ndarray = np.arange(shape[0])
    point: np.ndarray
    point, scale, reach = found.copy(), np.ones((shape[0], 1), np.float32), np.ones((shape[0], 1), np.float32)
    value, gradient = objective(open_, point)
    history: deque[tuple[np.ndarray, ...]] = deque(maxlen=_HISTORY)
    for _ in range(_MOST_PASSES):
        step, pulls = -gradient, []
        for moved, turned, inverse in reversed(history):
            pulls.append(inverse * _dot(moved, step))
            step -= pulls[-1] * turned
        step = scale * precondition(open_, step)
        for (moved, turned, inverse), pull in zip(history, reversed(pulls), strict=True):
            step += (pull - inverse * _dot(turned, step)) * moved
        step *= reach
        promise = -_dot(gradient, step)[:, 0]
        if not (going := promise > _ENOUGH).all():
            found[open_] = point
            open_, point, value, gradient, step, promise, scale, reach = (
                each[going] for each in (open_, point, value, gradient, step, promise, scale, reach)
            )
            history = deque((tuple(each[going] for each in entry) for entry in history), _HISTORY)
            if not len(open_):
                break

        new_value, new_gradient = objective(open_, point + step)
        better, turned = (new_value <= value - 1e-4 * promise)[:, None], new_gradient - gradient
        bend = _dot(step, turned)  # a step that went too far still tells the curvature
        history.append((step, turned, np.divide(1, bend, out=np.zeros_like(bend), where=bend > 0)))
        np.divide(bend, _dot(turned, precondition(open_, turned)), out=scale, where=bend > 0)
        point, gradient = np.where(better, point + step, point), np.where(better, new_gradient, gradient)
        value, reach = np.where(better[:, 0], new_value, value), np.where(better, np.float32(1), reach / 2)
    found[open_] = point
    return found


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)[:, None]
