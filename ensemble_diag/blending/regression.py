"""Ridge logistic regression on the members' probabilities, fitted on many training sets at once.

Every part of a stack, from a temperature to the most flexible regression, gives class c the score

    power * log(pool of p)[c] + sum over members m of (logs[m] * log p[m, c] + roots[m] * sqrt p[m, c])
    + bias[c] + sum over members m and classes k of crossed[c, m, k] * sqrt p[m, k]

and takes a softmax. Gaussian priors pull `power` towards 1 and everything else towards 0, so with few
examples the part stays close to its pool. `Priors` says which terms a part has.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ensemble_diag.blending.features import Features, Slots, Spool
from ensemble_diag.recipes.arithmetic import StackPart, smoothed_logs

_MAX_CROSSED_HESSIAN = 1_300_000  # If the crossed terms' Hessian has more entries, the terms are left out.
MIN_EXPONENT = -30  # Products of smaller exponentials would be subnormal numbers, which are slow.

_HISTORY = 6  # L-BFGS remembers this many steps.
_MAX_PASSES = 100  # A fit usually takes from 3 to 30 passes over the features.
# A fit stops when a step would gain less than these together, which is far below the noise of any score.
_TOLERANCE_IN_NATS, _RELATIVE_TOLERANCE = 0.02, 1e-5
_SUFFICIENT_GAIN = 1e-4  # A step must achieve this share of its expected gain (Armijo's condition).


class Priors(NamedTuple):
    """A part's pool, and the standard deviation of the prior on each of its terms. Zero leaves a term out."""

    pooling: str
    floor: float  # The least probability of the pool or, under logit pooling, of each member.
    power: float
    class_mix: float = 0  # Biases along a few given directions, such as the logarithm of the class mix.
    logs: float = 0
    roots: float = 0
    bias: float = 0
    crossed: float = 0

    def tightened(self, factor: float) -> "Priors":
        """Multiply by `factor` the prior variances of the terms that belong to one member or one class."""
        return self._replace(
            **{term: getattr(self, term) * factor**0.5 for term in ("logs", "roots", "bias", "crossed")}
        )


@dataclass(frozen=True, eq=False)
class Fit:
    """One part, fitted on each training set. The first axis of each array is the training set."""

    pooling: str
    floor: float
    weights: np.ndarray  # The pool's weight for each of the problem's models.
    power: np.ndarray
    bias: np.ndarray
    used: np.ndarray  # The models that the three arrays below refer to.
    logs: np.ndarray | None
    roots: np.ndarray | None
    crossed: np.ndarray | None  # (training set, class, model, class)
    true_log_probs: np.ndarray  # The log-probability of the true class, for every example of the features.

    def part(self, mask: int, models: np.ndarray, share: float) -> StackPart:
        """Return one training set's part for the ascending `models`, which must include its members."""
        places, own = np.isin(models, self.used), np.isin(self.used, models)
        logs, roots = np.zeros((2, len(models)))
        for values, fitted in ((logs, self.logs), (roots, self.roots)):
            if fitted is not None:
                values[places] = fitted[mask, own]
        crossed, n_classes = None, self.bias.shape[1]
        if self.crossed is not None:
            by_model = np.zeros((n_classes, len(models), n_classes))
            by_model[:, places] = self.crossed[mask][:, own]
            crossed = by_model.reshape(n_classes, -1)
        weights, power = self.weights[mask, models], float(self.power[mask])
        return StackPart(
            share, self.pooling, weights, self.floor, power, logs, roots, self.bias[mask], crossed
        )


class Regression:
    """The penalised NLL of one kind of part, on each training set.

    A row of parameters holds the power, the class mix terms, the logs and the roots, which all classes share,
    and then each class's bias and crossed terms. The optimiser works in units of their priors' standard
    deviations.

    Parameters
    ----------
    features
        The models' probabilities.
    priors
        The kind of part.
    weights
        The (training set, model) weights of the pool. A model with no weight gets no other term either.
    counts
        How many examples each row counts for, by (training set, example). It is 0 for a held-out row.
    directions
        The (direction, class) directions in which the biases may move together.
    """

    def __init__(
        self,
        features: Features,
        priors: Priors,
        weights: np.ndarray,
        counts: np.ndarray,
        directions: np.ndarray,
    ) -> None:
        self._features, self._priors, self._weights, self._counts = features, priors, weights, counts
        self._directions = directions[: len(directions) if priors.class_mix else 0].astype(np.float32)
        self._used = np.flatnonzero(weights.any(0))
        is_member, n_classes = weights[:, self._used] > 0, features.n_classes
        self._n_logs, self._n_roots = (len(self._used) if each else 0 for each in (priors.logs, priors.roots))

        def same(deviation: float, count: int) -> np.ndarray:
            return np.full((len(weights), count), deviation)

        shared = [same(priors.power, 1), same(priors.class_mix, len(self._directions))]
        shared += [each * is_member for each in (priors.logs, priors.roots) if each]
        of_class = [same(priors.bias, 1 if priors.bias and features.has_all_classes else 0)]
        fits = n_classes * (1 + self._n_roots * n_classes) ** 2 <= _MAX_CROSSED_HESSIAN
        if priors.crossed and features.has_all_classes and fits:
            of_class.append(
                priors.crossed * (is_member[:, :, None] & features.seen).reshape(len(weights), -1)
            )
        self._n_shared, self._n_of_class = (
            sum(each.shape[1] for each in some) for some in (shared, of_class)
        )
        self._deviations = np.hstack(shared + of_class * n_classes).astype(np.float32)

    def fit(self, shift: np.ndarray) -> Fit:
        """Fit the part, and then add `shift` to its biases."""
        n_sets, everyone = len(self._weights), np.arange(len(self._weights))
        with self._design() as design:
            points = minimise(
                lambda sets, points: self._objective(design, sets, points),
                self._preconditioner(design),
                self._deviations.shape,
            )
            parameters, true_log_probs = self._unscaled(everyone, points), np.empty_like(self._counts)
            for slots, values in zip(self._features.slots, design, strict=True):
                scores = self._scores(parameters, values[:n_sets], values[n_sets:], slots)
                scores += shift.astype(np.float32)[slots.classes]
                true_log_probs[:, slots.rows] = _softmax_in_place(scores, slots)

        shared, of_class = self._split(parameters.astype(float))
        power, mix, logs, roots = np.split(
            shared, np.cumsum([1, len(self._directions), self._n_logs]), axis=1
        )
        crossed = of_class[..., 1:].reshape(n_sets, len(shift), len(self._used), -1)
        return Fit(
            pooling=self._priors.pooling,
            floor=self._priors.floor,
            weights=self._weights,
            power=power[:, 0],
            bias=mix @ self._directions + of_class[..., :1].sum(2) + shift,
            used=self._used,
            logs=logs if logs.size else None,
            roots=roots if roots.size else None,
            crossed=crossed if crossed.size else None,
            true_log_probs=true_log_probs,
        )

    def _design(self) -> Spool:
        """Compute each block's design: every training set's log pool, and then the other shared terms."""
        priors, weights = self._priors, self._weights[:, self._used].astype(np.float32)
        design = self._features.spool(len(weights) + self._n_shared - 1)
        for slots, all_roots in self._features:
            roots = all_roots[self._used]
            probs = np.square(roots)
            if priors.pooling == "logit":
                pools = _combine(weights, np.log(np.maximum(probs, priors.floor)))
            else:
                pools = np.log(np.maximum(_combine(weights, probs), priors.floor))
            directions = np.broadcast_to(
                self._directions[:, slots.classes], (len(self._directions), *roots.shape[1:])
            )
            logs = smoothed_logs(probs[: self._n_logs], self._features.n_classes)
            design.append(np.concatenate([pools, directions, logs, roots[: self._n_roots]]))
        return design

    def _split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split rows of parameters into the shared ones and those of each class."""
        shape = len(rows), self._features.n_classes, self._n_of_class
        return rows[:, : self._n_shared], rows[:, self._n_shared :].reshape(shape)

    def _unscaled(self, sets: np.ndarray, points: np.ndarray) -> np.ndarray:
        parameters = points * self._deviations[sets]
        parameters[:, 0] += 1
        return parameters

    def _crossed_terms(self, terms: np.ndarray) -> np.ndarray:
        """View the roots as (model and class, example), which is what the crossed terms multiply."""
        return terms[len(terms) - self._n_roots :].reshape(-1, terms.shape[2])

    def _scores(
        self, parameters: np.ndarray, pools: np.ndarray, terms: np.ndarray, slots: Slots
    ) -> np.ndarray:
        """Return one block's (training set, slot, example) scores."""
        shared, of_class = self._split(parameters)
        scores = pools * shared[:, :1, None]
        if len(terms):
            scores += _combine(shared[:, 1:], terms)
        if self._n_of_class > 1:
            crossed = of_class[..., 1:].reshape(-1, self._n_of_class - 1)
            scores += (crossed @ self._crossed_terms(terms)).reshape(scores.shape)
        scores += slots.log_counts + of_class[..., :1] if self._n_of_class else slots.log_counts
        return scores

    def _objective(
        self, design: Spool, sets: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the penalised NLL of some training sets, and its gradient."""
        parameters, n_sets = self._unscaled(sets, points), len(self._weights)
        losses, gradients = np.square(points).sum(1, dtype=float) / 2, np.zeros_like(points)
        shared, of_class = self._split(gradients)
        for slots, values in zip(self._features.slots, design, strict=True):
            counts, pools, terms = self._counts[sets, slots.rows], values[sets], values[n_sets:]
            errors = self._scores(parameters, pools, terms, slots)
            losses -= (_softmax_in_place(errors, slots) * counts).sum(1)
            errors -= slots.one_hot
            errors *= counts[:, None]
            flat = errors.reshape(len(sets), -1)
            shared[:, 0] += np.einsum("ij,ij->i", flat, pools.reshape(flat.shape))
            shared[:, 1:] += flat @ terms.reshape(len(terms), flat.shape[1]).T
            if self._n_of_class:
                of_class[..., 0] += errors.sum(2)
            if self._n_of_class > 1:
                products = errors.reshape(-1, errors.shape[2]) @ self._crossed_terms(terms).T
                of_class[..., 1:] += products.reshape(of_class[..., 1:].shape)
        return losses, gradients * self._deviations[sets] + points

    def _preconditioner(self, design: Spool) -> Callable[[np.ndarray], np.ndarray]:
        """Invert the Hessian at the first training set's pool, for the shared terms and for each class's own.

        Similar members make the terms nearly collinear. Without this, a fit would take hundreds of passes.
        """
        n_sets, width = len(self._weights), self._n_of_class
        shared = np.zeros((self._n_shared, self._n_shared))
        by_class = np.zeros((self._features.n_classes if width else 0, width, width), np.float32)
        for slots, values in zip(self._features.slots, design, strict=True):
            counts, terms = self._counts[0, slots.rows], values[n_sets:]
            probs = slots.softmax(values[0])
            shared += hessian(np.concatenate([values[:1], terms]), probs, counts)
            if width:
                own_terms = np.vstack([np.ones_like(counts), self._crossed_terms(terms)[: width - 1]])
                for total, own in zip(by_class, probs, strict=True):
                    weighted = own_terms * np.sqrt(own * (1 - own) * counts)
                    total += weighted @ weighted.T
        shared_deviations, class_deviations = self._split(self._deviations.max(0, keepdims=True))
        shared = _penalised_inverse(shared, shared_deviations[0])
        by_class = np.array([_penalised_inverse(each, class_deviations[0, 0]) for each in by_class])

        def precondition(vectors: np.ndarray) -> np.ndarray:
            first, rest = self._split(vectors)
            if width:
                rest = (rest.transpose(1, 0, 2) @ by_class).transpose(1, 0, 2)
            return np.hstack([first @ shared, rest.reshape(len(vectors), self._features.n_classes * width)])

        return precondition


def hessian(terms: np.ndarray, probs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the Hessian of the NLL in the coefficients of (term, slot, example) `terms`, at `probs`."""
    centred = terms - (terms * probs).sum(1, keepdims=True)
    centred *= np.sqrt(probs * counts)
    flat = centred.reshape(len(terms), -1)
    return flat @ flat.T


def _combine(coefficients: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return (coefficients @ terms.reshape(len(terms), -1)).reshape(-1, *terms.shape[1:])


def _softmax_in_place(scores: np.ndarray, slots: Slots) -> np.ndarray:
    """Turn (training set, slot, example) scores into probabilities, and return the true class's logarithm."""
    scores -= scores.max(1, keepdims=True)
    true = slots.at_true(scores)
    np.exp(np.maximum(scores, MIN_EXPONENT, out=scores), out=scores)
    mass = scores.sum(1, keepdims=True)
    scores /= mass
    return true - np.log(mass[:, 0])


def _penalised_inverse(curvature: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    scaled = curvature * np.outer(deviations, deviations).astype(float)
    # The ridge must outweigh the rounding of float32 sums.
    return np.linalg.inv(scaled + np.diag(1 + 1e-5 * np.diag(scaled))).astype(np.float32)


def minimise(
    objective: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    precondition: Callable[[np.ndarray], np.ndarray],
    shape: tuple[int, int],
) -> np.ndarray:
    """Minimise several convex functions by L-BFGS from zero, so that one pass over the data serves them all.

    `objective` takes the numbers of the unfinished problems and a point for each, and returns their values
    and gradients. A step that does not lower the value is halved and tried again, so stopping early is
    harmless. The result is a (problem, parameter) array.
    """
    found = np.zeros(shape, np.float32)
    active: np.ndarray = np.arange(shape[0])
    point: np.ndarray = found.copy()
    scale, length = np.ones((2, shape[0], 1), np.float32)
    value, gradient = objective(active, point)
    history: deque[tuple[np.ndarray, ...]] = deque(maxlen=_HISTORY)
    for _ in range(_MAX_PASSES):
        # This is the two-loop recursion (Nocedal and Wright, algorithm 7.4), with their s, y, rho and alpha.
        step, alphas = -gradient, []
        for s, y, rho in reversed(history):
            alphas.append(rho * _dot(s, step))
            step -= alphas[-1] * y
        step = scale * precondition(step)
        for (s, y, rho), alpha in zip(history, reversed(alphas), strict=True):
            step += (alpha - rho * _dot(y, step)) * s
        step *= length
        expected_gain = -_dot(gradient, step)[:, 0]
        if not (going := expected_gain > _TOLERANCE_IN_NATS + _RELATIVE_TOLERANCE * value).all():
            found[active] = point
            active, point, value, gradient, step, expected_gain, scale, length = (
                each[going] for each in (active, point, value, gradient, step, expected_gain, scale, length)
            )
            history = deque((tuple(each[going] for each in entry) for entry in history), _HISTORY)
            if not len(active):
                break

        new_value, new_gradient = objective(active, point + step)
        better = (new_value <= value - _SUFFICIENT_GAIN * expected_gain)[:, None]
        change = new_gradient - gradient
        curvature = _dot(step, change)  # A step that went too far still measures the curvature.
        history.append((step, change, np.divide(1, curvature, out=0 * curvature, where=curvature > 0)))
        np.divide(curvature, _dot(change, precondition(change)), out=scale, where=curvature > 0)
        point, gradient = np.where(better, point + step, point), np.where(better, new_gradient, gradient)
        value, length = np.where(better[:, 0], new_value, value), np.where(better, np.float32(1), length / 2)
    found[active] = point
    return found


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)[:, None]
