"""Find the models whose predictions on the fit split seem to have been made with knowledge of the labels.

There are two signs. A model that has memorised the labels has a far lower NLL than all the others. A model
that has only partly fitted them, such as a random forest on its training rows, predicts what an honest model
would plus a push towards the true class. Subtracting an honest model leaves that push, so the difference of
the two predicts the labels much better than the model itself does. A stack would find and exploit it.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag._messages import listing
from ensemble_diag.blending.features import Features
from ensemble_diag.blending.problem import Problem
from ensemble_diag.poolings import log_softmax

# A model is a likely leak if its NLL is below this share of the best of the rest. Each further model that
# does as well makes an honest lead more plausible, so k models must be below the k-th power of it.
_LEAD_RATIO = 0.5
_LEAD_RATIO_IN_A_PAIR = 0.1  # A single other model may simply be weak.
# It is also a likely leak if subtracting another model brings its NLL below this share of what it was.
_SUBTRACTION_RATIO = 0.7
_MIN_GAIN = 30  # Either gain must also add up to this many nats, which a few lucky examples do not give.

_MAX_TESTED = 8  # Subtraction is tested on at most this many models, best first.
_MAX_HONEST = 2  # The testing stops once this many models have passed.
_SCORES, _MIN_ROWS = 8_000, 1_000  # The test samples about this many scores, and at least this many rows.
_FLOOR = 0.02  # This is added to the probabilities, so that the zeros of forests do not sway the fits.
_RIDGE = 0.01  # This penalty keeps the coefficients finite when the examples can be separated.
_NEWTON_STEPS = 30


class Leaks(NamedTuple):
    """The names of the suspected models, and a warning about them. Both are empty if there are none."""

    models: list[str]
    warning: str


def likely_leaks(problem: Problem, features: Features, summed_losses: np.ndarray) -> Leaks:
    """Return the models that show either sign of a leak, with a warning about them.

    `summed_losses` holds each model's total NLL at its best temperature.
    """
    order, size = np.argsort(summed_losses, kind="stable"), features.weights.sum()
    ahead = _count_far_ahead(summed_losses[order])
    subtracted = _revealed_by_subtraction(features, order[ahead:])
    names = problem.store.models.index[problem.models[[*order[:ahead], *subtracted]]].tolist()
    reasons = []
    if ahead:
        last, best_other = summed_losses[order[ahead - 1 : ahead + 1]] / size
        reasons.append(
            f"There is a likely leak in {listing(names[:ahead])}: an NLL of {last:.3g} on split "
            f"{problem.split.name!r} is implausibly good beside the {best_other:.3g} of the best other model."
        )
    if subtracted:
        reasons.append(
            f"There is a likely leak in {listing(names[ahead:])}: on split {problem.split.name!r}, the "
            "difference from other models reveals the labels, as it does for predictions on training rows."
        )
    advice = (
        "If training saw these examples, the recipe's scores are too good: use out-of-fold predictions, or "
        "leave that model out."
    )
    return Leaks(names, " ".join([*reasons, advice]) if names else "")


def _count_far_ahead(sorted_losses: np.ndarray) -> int:
    """Count the models that are implausibly better than the majority."""
    losses = sorted_losses[: max((len(sorted_losses) + 1) // 2, 2)]
    ratio = _LEAD_RATIO if len(sorted_losses) > 2 else _LEAD_RATIO_IN_A_PAIR
    limits = ratio ** np.arange(1, len(losses)) * losses[1:]
    gaps = np.flatnonzero((losses[:-1] < limits) & (np.diff(losses) > _MIN_GAIN))
    return int(gaps[-1]) + 1 if len(gaps) else 0


def _revealed_by_subtraction(features: Features, order: np.ndarray) -> list[int]:
    """Return the models whose NLL falls implausibly when the most similar model or the mean is subtracted.

    `order` lists the models to consider, best first.
    """
    if len(order) < 2:
        return []
    stride = max(len(features.rows) // max(_SCORES // features.n_slots, _MIN_ROWS), 1)
    tested, true_probs = order[:_MAX_TESTED], features.true_probs[order, ::stride]
    distances = np.array([np.square(true_probs - own).sum(1) for own in true_probs[: len(tested)]])
    distances[distances < 1e-6] = np.inf  # The model itself and its copies reveal nothing.
    wanted, pieces = [*tested, *order[distances.argmin(1)]], []
    log_mix = np.log1p(np.bincount(features.labels, minlength=features.n_classes))
    for slots, roots in features:
        probs = np.square(roots[:, :, ::stride])
        by_slot = np.broadcast_arrays(slots.one_hot, slots.log_counts, log_mix[slots.classes])
        logs = np.log(np.concatenate([probs[wanted], probs[order].mean(0, keepdims=True)]) + _FLOOR)
        pieces.append(np.concatenate([np.array(by_slot)[:, :, ::stride], logs]))
    one_hot, log_counts, log_mix, *logs_of, log_mean = np.concatenate(pieces, -1)

    found, lowest = list[int](), np.inf
    for place, model in enumerate(tested):
        own = [log_mix, logs_of[place]]
        loss = min(_fit(np.array(own), one_hot, log_counts)[0], lowest)
        fits = (
            _fit(np.array([*own, other]), one_hot, log_counts)
            for other in (logs_of[len(tested) + place], log_mean)
        )
        limit = min(_SUBTRACTION_RATIO * loss, loss - _MIN_GAIN)
        if any(paired < limit and slopes[-1] < 0 < slopes[-2] for paired, slopes in fits):
            found.append(int(model))
        elif place + 1 - len(found) == _MAX_HONEST:
            break
        else:
            lowest = loss
    return found


def _fit(inputs: np.ndarray, one_hot: np.ndarray, log_counts: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit a softmax regression with one slope for each input, and return its total NLL and the slopes."""
    flat, penalty = inputs.reshape(len(inputs), -1), _RIDGE * np.eye(len(inputs))
    slopes, step, lowest = np.zeros(len(inputs)), np.zeros(len(inputs)), np.inf
    for _ in range(_NEWTON_STEPS):
        scores = ((slopes - step) @ flat).reshape(one_hot.shape) + log_counts
        log_probs = log_softmax(scores.T).T
        loss = -np.sum(log_probs * one_hot) + _RIDGE / 2 * np.sum((slopes - step) ** 2)
        if loss > lowest:
            step /= 2
            continue
        slopes, lowest, probs = slopes - step, loss, np.exp(log_probs)
        means = (inputs * probs).sum(1)
        gradient = flat @ (probs - one_hot).ravel() + _RIDGE * slopes
        step = np.linalg.solve((flat * probs.ravel()) @ flat.T - means @ means.T + penalty, gradient)
        if gradient @ step < 1:  # Less than a nat remains to be gained.
            break
    return float(lowest), slopes
