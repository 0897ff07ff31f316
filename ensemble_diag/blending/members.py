"""Decide which models a blend may use, separately on each training set.

Duplicates are dropped, and so are models whose scores are unrelated to the labels. Of the others, a stack
uses a model for one of three reasons:

- Greedy selection picks it, under prob or logit pooling.
- A ridge regression on all the models needs it, given those picks.
- The data cannot tell it from the best model. With few examples this keeps most models, since averaging them
  is safer than choosing among them.

Models are identified by their position among the problem's models.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.temperatures import FitData
from ensemble_diag.blending.features import Features, Slots, subsample
from ensemble_diag.blending.greedy import (
    as_cost,
    masked_scores,
    select_logits,
    select_pooled,
    select_probabilities,
)
from ensemble_diag.blending.problem import PROPER_LOSSES, Limit, Problem
from ensemble_diag.blending.regression import MIN_EXPONENT, Priors, Regression, hessian
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.poolings import Pooling
from ensemble_diag.recipes.arithmetic import SMOOTHING, smoothed_logs
from ensemble_diag.store.ingestion import reading_of, zeros_below

# Single models are compared at their best inverse temperature on this grid, which runs from 1/16 to about 7.
_INVERSE_TEMPERATURES = 2 ** np.arange(-4, 3.1, 0.75)
# A model whose summed NLL is within this many nats of the best is as good as the best, as far as the data
# can tell (Occam's window, Madigan and Raftery, 1994).
_WINDOW = 10
_SIGNIFICANT = 3  # The z-score that shows a signal. It is above 2 because every model is tested.
_RIDGE = 0.5  # The standard deviation of the priors in the regression that tests whether a model is needed.
# Two models are duplicates if their log-probabilities differ by under this share of their standard deviation.
# That allows for a copy that was rounded, or saved in half precision.
_SAME = 0.01
# A step of greedy selection under logit pooling costs an exponential for each model, class and row. Its
# weights are coarse, so it is run on a sample of at most this many rows and this many values.
_MAX_SEARCH_ROWS, _MIN_SEARCH_ROWS, _MAX_SEARCH_VALUES = 4_000, 500, 2**20


class SimpleWeights(NamedTuple):
    """The (training set, model) weights of the three simple blends that every recipe is compared with."""

    single: np.ndarray
    average: np.ndarray
    greedy: np.ndarray


class StackWeights(NamedTuple):
    """The (training set, model) weights of the other blends that the default method fits."""

    average: np.ndarray  # The plain average, without the duplicates and the useless models.
    equal: np.ndarray  # Equal weights for the stack's members.
    logit_greedy: np.ndarray


class MemberChooser:
    """Chooses members under any limit. Whatever does not depend on the limit is computed once.

    `masks` marks the examples of each training set, and `counts` gives the weights of the features' rows in
    each.
    """

    def __init__(self, problem: Problem, features: Features, masks: np.ndarray, counts: np.ndarray) -> None:
        self._problem, self._features, self._masks, self._counts = problem, features, masks, counts
        self._floor, self._no_limit = logit_floor(features.n_classes), Limit(problem.limit.costs)
        self.losses = _calibrated_losses(features, counts)
        self._original = _originals(features.true_probs, problem.limit.costs)
        self._is_original = self._original == np.arange(features.n_models)
        self._near_best = self.losses <= self.losses.min(1, keepdims=True) + _WINDOW
        self._eligible = self._is_original & (self._near_best | _has_signal(features, counts))

    def simple(self, limit: Limit) -> SimpleWeights:
        """Choose the best single model, the plain average and the greedy blend."""
        greedy = self._as_weights(self._greedy_without_limit if limit.is_open else self._greedy(limit))
        average = self._average(limit, greedy, np.ones_like(self._eligible))
        single = np.where(limit.affordable(limit.budget), self._single_costs, np.inf).argmin(1)
        return SimpleWeights(self._as_weights(self._original[single, None]), average, greedy)

    def stacked(self, limit: Limit, greedy: np.ndarray) -> StackWeights:
        """Choose a stack's members, which start with those of the `greedy` weights for the same limit."""
        members, picks = [], []
        for mask, (ranked, open_picks) in enumerate(zip(self._useful, self._logit_picks, strict=True)):
            own = limit.filled(np.flatnonzero(greedy[mask]), ranked)
            members.append(own)
            picks.append(open_picks if np.isin(open_picks, own).all() else self._search_logits(mask, own))
        average = self._average(limit, greedy, self._eligible)
        return StackWeights(average, self._as_weights(members), self._as_weights(picks))

    def dropped(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the duplicates, and the other models that are unrelated to the labels on the whole split."""
        return np.flatnonzero(~self._is_original), np.flatnonzero(self._is_original & ~self._eligible[0])

    def pooled(self, limit: Limit, pooling: Pooling) -> np.ndarray:
        """Run greedy selection under any pooling on the whole of each training set, and return weights."""
        problem = self._problem
        shares = np.ones(len(problem.labels)) if problem.split.weights is None else problem.split.weights
        data = FitData(problem.split, problem.labels, self._masks * shares, problem.resources)
        searches = select_pooled(data, pooling, limit, problem.steps)
        return self._as_weights([self._original[picks] for picks in searches])

    def _average(self, limit: Limit, greedy: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Weigh equally the greedy blend's members, and the best other `allowed` models within the limit."""
        members, by_loss = [], self.losses.argsort(kind="stable")
        for picked, is_allowed, ranked in zip(greedy, allowed, by_loss, strict=True):
            members.append(limit.filled(np.flatnonzero(picked), ranked[is_allowed[ranked]]))
        return self._as_weights(members)

    def _as_weights(self, picks_by_mask: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        count = self._features.n_models
        return np.array([np.bincount(picks, minlength=count) / len(picks) for picks in picks_by_mask])

    @cached_property
    def _single_costs(self) -> np.ndarray:
        """The (training set, model) costs by which the best single model is chosen."""
        problem = self._problem
        if problem.goal.name not in PROPER_LOSSES or problem.prior is not None:
            data = FitData(problem.aimed, problem.labels, self._masks * problem.weights, problem.resources)
            return as_cost(
                problem.goal, masked_scores(data, Predictors.alone(problem.models), problem.goal).T
            )
        # A tree looks best on a training set in which none of its exact zeros falls on the true class, and
        # then loses heavily on new rows. A model with zeros is therefore charged for one such mistake.
        return self.losses + [
            0 if zeros_below(each) is None else -reading_of(each).log_floor
            for each in problem.split.provenances()
        ]

    @cached_property
    def _greedy_without_limit(self) -> list[np.ndarray]:
        return self._greedy(self._no_limit)

    def _greedy(self, limit: Limit) -> list[np.ndarray]:
        """Return each training set's picks under prob pooling."""
        found, affordable, true_probs = [], limit.affordable(limit.budget), self._features.true_probs
        for eligible, counts in zip(self._eligible & affordable, self._counts, strict=True):
            models = np.flatnonzero(eligible if eligible.any() else affordable & self._is_original)
            own = true_probs if len(models) == len(true_probs) else true_probs[models]
            own_limit = replace(limit, costs=limit.costs[models])
            found.append(models[select_probabilities(own, counts, own_limit, self._problem.steps)])
        return found

    @cached_property
    def _logit_picks(self) -> list[np.ndarray]:
        return [self._search_logits(mask, np.flatnonzero(own)) for mask, own in enumerate(self._eligible)]

    def _search_logits(self, mask: int, models: np.ndarray) -> np.ndarray:
        """Return the picks among `models` under logit pooling."""
        gaps, rows, weights = self._logit_gaps
        weights = weights * (self._counts[mask, rows] > 0)
        if len(models) == 1 or not weights.any():
            return models
        return models[select_logits(gaps[models], weights, self._problem.steps)]

    @cached_property
    def _logit_gaps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gaps that `select_logits` takes, for a sample of rows, with those rows and their weights."""
        features, pieces = self._features, []
        size = _MAX_SEARCH_VALUES // (features.n_models * (features.n_slots - 1))
        size = min(max(size, _MIN_SEARCH_ROWS), _MAX_SEARCH_ROWS)
        rng = np.random.default_rng(self._problem.seed)
        rows, weights = subsample(features.labels, features.weights, size, rng)
        is_sampled = np.isin(np.arange(len(features.rows)), rows)
        for slots, roots in features:
            logs = np.log(np.maximum(np.square(roots), self._floor))
            gaps = logs - slots.at_true(logs)[:, None] + slots.log_counts
            wrong = gaps.transpose(0, 2, 1)[:, ((slots.one_hot == 0) & is_sampled[slots.rows]).T]
            pieces.append(wrong.reshape(features.n_models, -1, features.n_slots - 1).transpose(0, 2, 1))
        return np.concatenate(pieces, axis=2), rows, weights

    @cached_property
    def _useful(self) -> list[np.ndarray]:
        """For each training set, the models that a stack has a reason to use, the most useful first."""
        features, found = self._features, []
        used, coefficients, curvature = self._fit_ridge()
        for mask, losses in enumerate(self.losses):
            picks = np.concatenate([self._greedy_without_limit[mask], self._logit_picks[mask]])
            times = np.bincount(picks, minlength=features.n_models)
            picked = np.argsort(-times, kind="stable")[: np.count_nonzero(times)]
            share = self._counts[mask].sum() / self._counts[0].sum()
            precision = share * curvature + np.eye(len(used)) / _RIDGE**2
            needed = used[_forward_selection(coefficients[mask], precision, np.searchsorted(used, picked))]
            by_loss = np.argsort(losses, kind="stable")
            ranked = np.concatenate([picked, needed, by_loss[self._near_best[mask, by_loss]]])
            found.append(ranked[self._eligible[mask, ranked]])
        return found

    def _fit_ridge(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Regress on all eligible models. Return them, each training set's coefficients, and the Hessian."""
        features, n_classes = self._features, self._features.n_classes
        equal = self._eligible / self._eligible.sum(1, keepdims=True)
        ridge = Priors("logit", self._floor, power=1, logs=_RIDGE, bias=_RIDGE)
        regression = Regression(features, ridge, equal, self._counts, np.zeros((0, n_classes)))
        fit = regression.fit(np.zeros(n_classes))
        assert fit.logs is not None
        coefficients = (fit.power[:, None] * equal[:, fit.used] + fit.logs).astype(np.float32)
        curvature = np.zeros((len(fit.used), len(fit.used)))
        for slots, roots in features:
            logs = smoothed_logs(np.square(roots[fit.used]), n_classes)
            scores = np.tensordot(coefficients[0], logs, 1) + fit.bias[0, slots.classes].astype(np.float32)
            curvature += hessian(logs, slots.softmax(scores), self._counts[0, slots.rows])
        return fit.used, coefficients, curvature


def logit_floor(n_classes: int) -> float:
    """Return the least probability under a stack's logit pooling, where a zero would veto its class."""
    return SMOOTHING / n_classes


def _forward_selection(coefficients: np.ndarray, precision: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Add terms to the `given` ones, one at a time, for as long as the best has a significant score test.

    The tests use the quadratic approximation of the loss around the `coefficients` of the full regression.
    """
    gradient, precision, added = precision @ coefficients, precision.copy(), list[int]()
    for turn in range(len(gradient)):
        statistics = gradient**2 / np.maximum(np.diag(precision), 1e-6)
        term = int(given[turn] if turn < len(given) else statistics.argmax())
        if turn >= len(given):
            if statistics[term] < _SIGNIFICANT**2:
                break
            added.append(term)
        slopes = precision[term] / precision[term, term]
        gradient -= slopes * gradient[term]
        precision -= np.outer(slopes, precision[term])
    return np.array(added, int)


def _originals(true_probs: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Map each model to the cheapest, and then the first, of the models that predict as it does."""
    logs = np.log(np.maximum(true_probs, np.finfo(np.float32).tiny), dtype=float)
    products = logs @ logs.T / logs.shape[1]
    squares = np.diag(products)
    distances, variances = squares + squares[:, None] - 2 * products, squares - logs.mean(1) ** 2
    is_same = distances <= _SAME**2 * np.minimum(variances, variances[:, None]) + 1e-12 * squares
    np.fill_diagonal(is_same, True)
    order, original = np.argsort(costs, kind="stable"), np.arange(len(costs))
    for model in order:
        original[model] = original[order[is_same[model, order].argmax()]]
    return original


def _has_signal(features: Features, counts: np.ndarray) -> np.ndarray:
    """Test, by (training set, model), whether the model's score for any class is correlated with that class.

    Unlike a test of accuracy or loss, this keeps a model that is informative but badly biased. Where classes
    are sampled there are too few examples of each, so every model passes.
    """
    if not features.has_all_classes:
        return np.ones((len(counts), features.n_models), bool)
    sums = np.zeros((3, len(counts), features.n_models, features.n_classes))
    for slots, roots in features:
        for total, values in zip(sums, (roots, np.square(roots), roots * slots.one_hot), strict=True):
            total += (counts[:, slots.rows] @ values.reshape(-1, values.shape[2]).T).reshape(total.shape)
    sizes = counts.sum(1, dtype=float)[:, None, None]
    mix = np.array([np.bincount(features.labels, own, features.n_classes) for own in counts])[:, None] / sizes
    means, squares, products = sums / sizes
    variances = np.maximum((squares - means**2) * mix * (1 - mix), 0) + 1e-12
    return (sizes * (products - means * mix) ** 2 / variances).max(2) > _SIGNIFICANT**2


def _calibrated_losses(features: Features, counts: np.ndarray) -> np.ndarray:
    """Return each model's summed NLL at its best temperature, by (training set, model).

    The minimum is that of a parabola through the best point of a grid and its two neighbours. The NLL is
    convex in the inverse temperature, so few points are needed: the search starts at the best point for the
    first block of rows, and walks downhill from there.
    """
    losses = np.full((len(_INVERSE_TEMPERATURES), len(counts), features.n_models), np.inf)
    points, last = np.arange(len(losses))[:, None, None], len(losses) - 1
    is_tried = np.zeros((len(losses), features.n_models), bool)
    best = _scaled_losses(islice(features, 1), counts[:1], ~is_tried).argmin(0)
    while (wanted := (np.abs(points - best) <= 1).any(1) & ~is_tried).any():
        losses = np.where(wanted[:, None], _scaled_losses(features, counts, wanted), losses)
        best, is_tried = losses.argmin(0), is_tried | wanted
    is_inside = (best > 0) & (best < last)
    low, middle, high = (
        np.take_along_axis(losses, (best + side * is_inside)[None], 0)[0] for side in (-1, 0, 1)
    )
    return middle - (high - low) ** 2 / (8 * np.maximum(low + high - 2 * middle, 1e-12))


def _scaled_losses(
    blocks: Iterable[tuple[Slots, np.ndarray]], counts: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Return the summed NLL by (grid point, training set, model), at the `wanted` (grid point, model)."""
    losses, models = np.zeros((len(wanted), len(counts), wanted.shape[1])), np.flatnonzero(wanted.any(0))
    places = {point: np.flatnonzero(own[models]) for point, own in enumerate(wanted) if own.any()}
    for slots, roots in blocks:
        half_logs = roots[models]
        np.log(half_logs, out=half_logs)
        half_logs -= half_logs.max(1, keepdims=True)
        for point, own in places.items():
            scores = half_logs[own]
            scores *= 2 * float(_INVERSE_TEMPERATURES[point])
            true = slots.at_true(scores)
            scores.clip(MIN_EXPONENT, 0, out=scores)
            if slots.log_counts.any():
                scores += slots.log_counts
            mass = np.exp(scores, out=scores).sum(1)
            losses[point][:, models[own]] += counts[:, slots.rows] @ (np.log(mass) - true).T
    return losses
