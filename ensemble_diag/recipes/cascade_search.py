"""Choosing a cascade's order of members and its exit rules, on plain arrays and without labels.

In a cascade, the members run in stages, and an example exits as soon as its prediction is unlikely to change.
An example is *open* until it exits. `CascadePlan.fit` builds one stage at a time:

1. It adds the members that let the most open examples exit, per unit of cost.
2. It fits a multinomial regression that estimates the full recipe's probabilities from the members so far.
3. It fits a logistic model of the *risk*, the probability that this estimate and the full recipe predict
   different classes, as a function of the estimate's margin (see `cascade.margins`).

One number, the *level*, then sets every stage's threshold: an example exits once the log-odds of its risk are
below the level. Later stages have more information, so they need a smaller margin. `safe_levels` raises the
level for as long as a binomial test on held-out examples shows that few enough predictions change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import betainc, expit, logit

from ensemble_diag.poolings import log_softmax
from ensemble_diag.recipes.arithmetic import StackPart, smoothed_logs
from ensemble_diag.recipes.base import BaseRecipe
from ensemble_diag.recipes.cascade import Cascade, margins, stage_blend
from ensemble_diag.recipes.thresholds import RISK
from ensemble_diag.scores.conversion import floored_by_row

# The levels in the order in which they are tested, from a risk of nearly 0 to one of 95%.
LEVELS = np.concatenate([-np.geomspace(300, 10, 30), np.arange(-199, 61) / 20])

_MOST_EXAMPLES, _MOST_VALUES = 20_000, 2**22  # The limits on the sample from which stages are chosen.
_LEAST_EXAMPLES = 300  # The minimum size of that sample, however many members and classes there are.
_FLOOR = 1e-6  # The lower bound on a stage's mean probability, as in a stack.
_RIDGE = 0.05  # The penalty on standardised coefficients, which is just enough to make the fit unique.
_STEPS, _TRIAL_STEPS = 60, 15  # The iteration limits for fitting a stage, and for ranking a candidate.
_LEAST_SLOPE = 0.01  # A larger margin must always mean a lower risk.
# Most examples that exit have almost no risk, so the riskiest can have about this many times `max_change`.
# The order of the members is chosen at the level that corresponds to that risk.
_TYPICAL_RISK = 10


class EarlyStage(NamedTuple):
    """A stage before the last. The log-odds of its risk are `intercept - slope * margin`."""

    members: np.ndarray  # All the members so far, in the order in which they run.
    part: StackPart
    intercept: float
    slope: float

    def margin_at(self, level: float) -> float:
        return max((self.intercept - level) / self.slope, 0.0)


class Trace(NamedTuple):
    """The margin and the predicted class of each example at each early stage, as (stage, example) arrays."""

    margins: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True, eq=False)
class CascadePlan:
    """The stages of a cascade whose level has yet to be set."""

    recipe: BaseRecipe
    costs: np.ndarray  # The cost of each member.
    stages: Sequence[EarlyStage]

    @classmethod
    def fit(
        cls, recipe: BaseRecipe, logits: np.ndarray, costs: np.ndarray, max_change: float
    ) -> "CascadePlan":
        """Choose the stages for a recipe without a cascade, from (member, example, class) logits."""
        target = recipe._probabilities(logits)
        search, stages = _CascadeSearch(recipe, logits, target), []
        level = float(logit(min(_TYPICAL_RISK * max_change, 0.3)))
        members, is_open, scores = np.empty(0, int), np.ones(len(target), bool), np.zeros(target.shape)
        # Later stages add several members at once, so that a large recipe has few stages.
        while len(members) + (size := max(len(members) // 2, 1)) < len(costs):
            candidates = search.candidates(members)
            settled = [search.settled(members, each, scores, is_open, level) for each in candidates]
            value = (np.array(settled) + 1e-9) / (costs[candidates] + 1e-9 * costs.max() + 1e-300)
            members = np.append(members, candidates[np.argsort(-value, kind="stable")[:size]])
            stage, scores, own_margins = search.stage(members)
            stages.append(stage)
            is_open &= own_margins < stage.margin_at(level)
        return cls(recipe, costs, stages)

    def estimates(self, logits: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each early stage's probabilities for all of these examples."""
        for stage in self.stages:
            blend = stage_blend(self.recipe._blend, self.recipe._masking, stage.members, stage.part)
            yield blend.probabilities(logits[stage.members])

    def trace(self, blocks: Iterator[np.ndarray]) -> Trace:
        """Run every early stage on every example, given blocks of (member, example, class) logits."""
        regrets, found = regrets_of(self.recipe), []
        for logits in blocks:
            pairs = [
                (margins(each, regrets), self.recipe._predicted(each)) for each in self.estimates(logits)
            ]
            found.append(np.reshape(pairs, (len(self.stages), 2, logits.shape[1])))
        return Trace(*np.concatenate(found, axis=2).swapaxes(0, 1))

    def exits(self, trace: Trace, level: float) -> np.ndarray:
        """Return the stage at which each example exits."""
        leaves = trace.margins >= np.array([stage.margin_at(level) for stage in self.stages])[:, None]
        return np.vstack([leaves, np.ones(leaves.shape[1], bool)]).argmax(axis=0)

    def changed(self, trace: Trace, whole: np.ndarray, level: float) -> np.ndarray:
        """Return whether each example's prediction differs from `whole`, the full recipe's prediction."""
        return np.vstack([trace.predicted, whole])[self.exits(trace, level), np.arange(len(whole))] != whole

    def safe_levels(self, trace: Trace, whole: np.ndarray, max_change: float) -> np.ndarray:
        """Test `LEVELS` in order with `is_safe`, and return those before the first failure.

        `whole` holds the full recipe's predictions. The order of the tests is fixed in advance, so they need
        no correction for multiple testing.
        """
        for count, level in enumerate(LEVELS):
            if not self.stages or not is_safe(self.changed(trace, whole, level), whole, max_change):
                return LEVELS[:count]
        return LEVELS

    def cascade(self, level: float) -> Cascade:
        """Build the `Cascade` whose thresholds correspond to this level."""
        recipe = self.recipe
        fields = {"stages": self.stage_fields(level, np.zeros(1, int)), "regrets": regrets_of(recipe)}
        return Cascade.of(fields, recipe.members, recipe._blend, recipe._masking)

    @property
    def stage_costs(self) -> np.ndarray:
        """The cumulative cost of an example that exits at each stage."""
        return np.array([*(self.costs[stage.members].sum() for stage in self.stages), self.costs.sum()])

    def stage_fields(self, level: float, exits: np.ndarray) -> list[dict[str, Any]]:
        """Return the stages' entries for a recipe's file. `exits` holds each example's exit stage."""
        names, done, found = np.array(self.recipe.members), np.empty(0, int), []
        for stage in self.stages:
            added, done = names[stage.members[len(done) :]].tolist(), stage.members
            found.append({"members": added, "margin": stage.margin_at(level), "part": stage.part.fields()})
        found.append({"members": np.delete(names, done).tolist(), "margin": None, "part": None})
        shares = np.bincount(exits, minlength=len(found)) / len(exits)
        return [
            {"share": share, "cost": cost} | stage
            for stage, share, cost in zip(found, shares.tolist(), self.stage_costs.tolist(), strict=True)
        ]


def is_safe(
    changed: np.ndarray, whole: np.ndarray, max_change: float, weights: np.ndarray | None = None
) -> bool:
    """Test whether the rate of changed predictions is at most `max_change`, with 95% confidence.

    `whole` holds the full recipe's predictions. Weights are rescaled to sum to their effective sample size.
    """
    weights = np.ones(len(changed)) if weights is None else weights * weights.sum() / (weights @ weights)
    size, count = weights.sum(), weights @ changed
    if count >= size * max_change or betainc(size - count, count + 1, 1 - max_change) > RISK:
        return False
    # All predictions of a rare class could change within that rate, so the mean over the predicted classes
    # must be within it too.
    totals = np.bincount(whole, weights)
    by_class = np.bincount(whole, weights * changed)[totals > 0] / totals[totals > 0]
    return bool(by_class.mean() <= max_change)


def regrets_of(recipe: BaseRecipe) -> np.ndarray | None:
    """Convert the recipe's decision rule to a matrix of regrets for `margins`, or None if it has no rule.

    A decision threshold is equivalent to a 2 x 2 cost matrix.
    """
    if recipe.operating_point:
        threshold = recipe.operating_point["threshold"]
        regrets = np.array([[0, threshold], [1 - threshold, 0]])
        return regrets if recipe._positive_or_second else regrets[::-1, ::-1]
    if recipe.cost_matrix is None:
        return None
    regrets = recipe._costs - recipe._costs.min(axis=1, keepdims=True)
    return regrets / max(regrets.max(), 1e-300)


def sample_for_search(recipe: BaseRecipe, rows: np.ndarray, seed: int, n_fits: int = 1) -> np.ndarray:
    """Draw a sorted sample of `rows` for `CascadePlan.fit`, dividing the size limit among `n_fits` fits."""
    affordable = min(_MOST_VALUES // (len(recipe.members) * len(recipe.classes)), _MOST_EXAMPLES)
    size = max(affordable // n_fits, _LEAST_EXAMPLES)
    return np.sort(np.random.default_rng(seed).permutation(rows)[:size])


class _CascadeSearch:
    """The examples on which stages are chosen, and the fits that are made on them."""

    def __init__(self, recipe: BaseRecipe, logits: np.ndarray, target: np.ndarray) -> None:
        self._recipe, self._logits, self._target = recipe, logits, target
        self._probs = np.exp(log_softmax(floored_by_row(logits.astype(float), recipe._blend.log_floors)))
        self._whole, self._regrets = recipe._predicted(target), regrets_of(recipe)
        self._has_masks = recipe._blend.masks and (logits == -np.inf).all(axis=0).any()
        # A stage's scores are added to the recipe's offsets. Classes that the recipe rules out stay so.
        self._base = np.where(target > 0, recipe._blend.offsets.clip(-1e3), -1e3)

    def candidates(self, members: np.ndarray) -> np.ndarray:
        """List the members that may run next. If classes are masked, the first member must have masks."""
        if self._has_masks and not len(members):
            return np.flatnonzero(self._recipe._masking)
        return np.setdiff1d(np.arange(len(self._logits)), members)

    def settled(
        self, members: np.ndarray, candidate: int, scores: np.ndarray, is_open: np.ndarray, level: float
    ) -> float:
        """Estimate how many open examples would exit if `candidate` ran next, given the `scores` so far."""
        if not len(rows := np.flatnonzero(is_open)):
            return 0.0
        probs = self._probs[np.append(members, candidate)[:, None], rows]
        features = np.concatenate([scores[None, rows], _features(probs, probs[-1:])])
        *_, added = _regression(features, self._base[rows], self._target[rows], _TRIAL_STEPS)
        own, intercept, slope = self._risk(np.exp(log_softmax(self._base[rows] + added)), rows)
        # A soft count is less noisy than a hard one, and can rank members that let almost no example exit.
        return float(expit(2 * (level - intercept + slope * own)).sum())

    def stage(self, members: np.ndarray) -> tuple[EarlyStage, np.ndarray, np.ndarray]:
        """Fit a stage that uses these members, and return it with its scores and margins on the examples."""
        probs, count = self._probs[members], len(members)
        terms, bias, scores = _regression(_features(probs, probs), self._base, self._target, _STEPS)
        # The blend will divide by the temperature, so multiply by it here. Clip to the file format's bounds.
        terms, bias = (np.clip(each * self._recipe.temperature, -1e6, 1e6) for each in (terms, bias))
        logs, roots = np.split(terms[1:], 2)
        part = StackPart(
            1.0, "prob", np.full(count, 1 / count), _FLOOR, float(terms[0]), logs, roots, bias, None
        )
        estimate = np.exp(log_softmax(self._base + scores))
        own, intercept, slope = self._risk(estimate, np.arange(len(scores)))
        return EarlyStage(members, part, intercept, slope), scores, own

    def _risk(self, estimate: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, float, float]:
        """Return the margins of an estimate, and the intercept and slope of the model of its risk."""
        own, changed = (
            margins(estimate, self._regrets),
            self._recipe._predicted(estimate) != self._whole[rows],
        )

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            odds = point[0] - point[1] * own
            errors = expit(odds) - changed
            value = np.logaddexp(0, odds).sum() - odds @ changed + 0.005 * point @ point
            return value, np.array([errors.sum(), -errors @ own]) + 0.01 * point

        found = minimize(
            loss, [0, 1], jac=True, method="L-BFGS-B", bounds=[(None, None), (_LEAST_SLOPE, None)]
        )
        return own, float(found.x[0]), float(found.x[1])


def _features(pooled: np.ndarray, separate: np.ndarray) -> np.ndarray:
    """Stack the terms of a `StackPart`.

    They are the log of the mean of `pooled`, then the smoothed logs and the square roots of `separate`.
    """
    mean = np.log(np.maximum(pooled.mean(axis=0, keepdims=True), _FLOOR))
    return np.concatenate([mean, smoothed_logs(separate, separate.shape[2]), np.sqrt(separate)])


def _regression(
    features: np.ndarray, base: np.ndarray, target: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit `softmax(base + terms @ features + bias)` to `target` by cross-entropy.

    `features` is (term, example, class). Return the coefficients `terms`, the `bias`, and the scores that
    they add to `base`.
    """
    # Examples become the last axis in memory, which makes sums over a few classes much faster.
    features, base, target = (each.swapaxes(-1, -2).copy() for each in (features, base, target))
    count = len(features)
    design = (features - features.mean(axis=1, keepdims=True)).reshape(count, -1)
    scales = design.std(axis=1) + 1e-4
    design /= scales[:, None]

    def scores(point: np.ndarray) -> np.ndarray:
        return (point[:count] @ design).reshape(target.shape) + point[count:, None]

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax((base + scores(point)).T).T
        errors = np.exp(logs) - target
        gradient = np.append(design @ errors.ravel(), errors.sum(axis=1))
        return _RIDGE * point @ point - np.vdot(target, logs), gradient + 2 * _RIDGE * point

    start = np.zeros(count + len(target))
    point = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": steps}).x
    return point[:count] / scales, point[count:], scores(point).T
