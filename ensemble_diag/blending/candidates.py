"""Fit the blends that `select` chooses among, each on every training set of the cross-validation.

- *Simple blends* are a weighted average with a temperature. Any of them can be a recipe by itself, and three
  are the rivals that every recipe is compared with.
- A *stack* mixes four parts: two greedy blends and two ridge regressions.

All are fitted to the fit split's own class mix, and then moved to the target prior by Bayes' rule.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ensemble_diag._progress import Progress
from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.temperatures import HIGHEST, LOWEST
from ensemble_diag.blending.features import Features, example_counts
from ensemble_diag.blending.held_out import CrossFitted, Fitted, read_rows, with_only
from ensemble_diag.blending.members import MemberChooser, logit_floor
from ensemble_diag.blending.problem import Limit, Problem
from ensemble_diag.blending.regression import Fit, Priors, Regression
from ensemble_diag.poolings import LOGIT, PROB, Pooling
from ensemble_diag.recipes.arithmetic import Stack, StackPart, log_of_shares

SINGLE, AVERAGE, LOGIT_AVERAGE, GREEDY = "best single model", "plain average", "average of logits", "greedy"

# The two regressions of a stack, each of which corrects an average of its members. The numbers are the
# standard deviations of the priors on their terms. The first allows only small corrections, so it is nearly
# the plain average when examples are few. The second is ridge logistic regression on log-probabilities, with
# enough freedom to combine specialists, and to learn that belief in one class is evidence for another.
CAUTIOUS = Priors("prob", floor=1e-6, power=1, class_mix=1, logs=0.06, roots=0.4, bias=0.2, crossed=0.12)
FLEXIBLE = Priors("logit", floor=1e-6, power=1, class_mix=1, logs=0.6, roots=2, bias=0.5, crossed=2)

# The prior on a simple blend's inverse temperature only keeps it finite on a split without mistakes.
_POWER_PRIOR = 5
_MIX_PRIOR = 2  # Under a target prior, a simple blend also learns which class mix its members assume.
_NO_FLOOR = 1e-30  # A simple blend is served without a floor; this one only keeps its fit finite.
_NO_FLOOR_IN_FLOAT64 = 1e-300  # A blend that is pooled before its fit can go this low.
_LARGE_MARGIN = 12  # With a typical margin above this, in nats, many scores would reach that floor.
_SLOPE_OF_ROOT = 0.35  # The slope of sqrt(p) against log(p), at p = 1/2.


class Candidate(NamedTuple):
    """One blend, fitted on each training set."""

    name: str
    pooling: Pooling | None  # None unless it is a simple blend.
    fit: Fit

    def members(self, mask: int) -> np.ndarray:
        """Say for each model whether the blend uses it on one training set."""
        return self.fit.weights[mask] > 0


class Candidates(NamedTuple):
    """The blends that were fitted under one limit."""

    rivals: list[Candidate]
    simple: list[Candidate]  # Those that may be the recipe by themselves, so none has a useless model.
    stack_parts: list[Candidate]  # The most flexible comes last. There are none under ``method="greedy"``.

    def named(self, name: str) -> Candidate:
        """Return the simple blend of this name."""
        return next(each for each in self.simple if each.name == name)


class Fitter:
    """Fits the candidates for one limit after another, on the training sets that the boolean `masks` mark.

    The features and the screening of the models are shared by all limits, and so is any fit whose weights
    did not change from the previous limit.
    """

    def __init__(self, problem: Problem, features: Features, masks: np.ndarray) -> None:
        self.problem, self.features = problem, features
        self._counts = (masks[:, features.rows] * features.weights).astype(np.float32)
        self.members = MemberChooser(problem, features, masks, self._counts)
        self._fits: dict[tuple[Priors | Pooling, bytes], Fit] = {}
        self._earlier_fits = self._fits

        log_mix, trained = _log_class_mix(problem), problem.store.train_counts
        self._shift = (
            np.zeros(len(log_mix)) if problem.prior is None else log_of_shares(problem.prior) - log_mix
        )
        # A member's bias usually follows the class mix that it was trained on, so one term can undo it.
        directions = np.array([log_mix] if trained is None else [log_mix, np.log(np.maximum(trained, 1))])
        self._directions = directions - directions.mean(1, keepdims=True)
        margin = _typical_margin(problem)
        # Scores on a tiny scale, such as cosine similarities, need a large inverse temperature.
        self._power_prior = float(np.clip(1 / margin, _POWER_PRIOR, HIGHEST))
        # Scores on a huge scale, such as summed log-likelihoods, would underflow as features.
        self._first_temperature = min(margin, 1 / LOWEST) if margin > _LARGE_MARGIN else 1.0

        # The features' rows, as they count when blends are compared: under the target prior, and in clusters.
        groups = Design.for_intervals(problem.split).groups
        weights = features.weights * np.exp(self._shift)[features.labels]
        self.design = Design.plainest(
            len(weights), weights, None if groups is None else groups[features.rows]
        )
        # A target prior that stresses rare classes leaves fewer effective examples. The regressions are then
        # held as tightly as they would be on so few.
        self.information = min(_effective_size(weights) / _effective_size(features.weights), 1)

    def fit(self, limit: Limit, progress: Progress) -> Candidates:
        """Fit the candidates of the problem's method, which advances `progress` by 1 in all."""
        problem, (self._earlier_fits, self._fits) = self.problem, (self._fits, {})
        weights = self.members.simple(limit)
        single, _, greedy = rivals = [
            self._simple(name, PROB, own)
            for name, own in zip((SINGLE, AVERAGE, GREEDY), weights, strict=True)
        ]
        progress.update(0.25)
        if problem.method == "greedy":
            simple = [
                greedy if each is PROB else self._simple(GREEDY, each, self.members.pooled(limit, each))
                for each in problem.poolings
            ]
            progress.update(0.75)
            return Candidates(rivals, simple, [])

        average, equal, logit_greedy = self.members.stacked(limit, weights.greedy)
        simple = [single, greedy, self._simple(AVERAGE, PROB, average)]
        if LOGIT in problem.poolings:
            simple.append(self._simple(LOGIT_AVERAGE, LOGIT, average))
        floored = self._temperature_only(LOGIT)._replace(floor=logit_floor(self.features.n_classes))
        parts = [greedy]
        for name, priors, own in (
            ("greedy on logits", floored, logit_greedy),
            ("cautious regression", CAUTIOUS.tightened(self.information), equal),
            ("flexible regression", FLEXIBLE.tightened(self.information), equal),
        ):
            parts.append(Candidate(name, None, self._fit(priors, own)))
            progress.update(0.25)
        return Candidates(rivals, simple, parts)

    def _simple(self, name: str, pooling: Pooling, weights: np.ndarray) -> Candidate:
        from_features = self._first_temperature == 1 and pooling in (LOGIT, PROB)
        kind = self._temperature_only(pooling) if from_features else pooling
        return Candidate(name, pooling, self._fit(kind, weights))

    def _temperature_only(self, pooling: Pooling) -> Priors:
        mix_prior = 0 if self.problem.prior is None else _MIX_PRIOR
        return Priors(pooling.name, _NO_FLOOR, self._power_prior, mix_prior)

    def _fit(self, kind: Priors | Pooling, weights: np.ndarray) -> Fit:
        """Fit a blend, unless it was fitted for this limit or the previous one."""
        key = kind, weights.tobytes()
        if fit := self._fits.get(key) or self._earlier_fits.get(key):
            self._fits[key] = fit
        elif isinstance(kind, Priors):
            self._fits[key] = Regression(self.features, kind, weights, self._counts, self._directions).fit(
                self._shift
            )
        else:
            self._fits[key] = self._fit_after_pooling(kind, weights)
        return self._fits[key]

    def _fit_after_pooling(self, pooling: Pooling, weights: np.ndarray) -> Fit:
        """Fit a simple blend that the features cannot give: pool it first, and treat it as a model."""
        problem, sources = self.problem, []
        for own in weights:
            models = problem.models[own > 0]
            blend = problem.blend(models, pooling, own[own > 0], self._first_temperature, 0)
            sources.append(CrossFitted.of_one(problem.split, Fitted(models, blend)))
        with Features(replace(problem, split=with_only(problem.split, sources)), self.features) as pooled:
            priors, alone = self._temperature_only(PROB), np.eye(len(sources))
            fit = Regression(pooled, priors, alone, self._counts, self._directions).fit(self._shift)
        power = fit.power / self._first_temperature
        return replace(fit, pooling=pooling.name, floor=_NO_FLOOR_IN_FLOAT64, weights=weights, power=power)


class Mixture(NamedTuple):
    """Some candidates and their shares, which are positive and sum to 1."""

    candidates: Sequence[Candidate]
    shares: Sequence[float] = (1.0,)

    @property
    def is_simple(self) -> bool:
        return len(self.candidates) == 1 and self.candidates[0].pooling is not None

    def members(self, mask: int) -> np.ndarray:
        """Return the models that any of the candidates uses on one training set."""
        return np.flatnonzero(np.any([each.members(mask) for each in self.candidates], axis=0))

    def fitted(self, problem: Problem, mask: int, offsets: np.ndarray | float = 0) -> Fitted:
        """Build the blend that was fitted on one training set, and add `offsets` to the classes' scores."""
        members = self.members(mask)
        parts = [
            each.fit.part(mask, members, share)
            for each, share in zip(self.candidates, self.shares, strict=True)
        ]
        models, pooling = problem.models[members], self.candidates[0].pooling
        if len(parts) > 1 or pooling is None:
            return Fitted(models, problem.blend(models, Stack(parts), _importances(parts), 1.0, offsets))
        [part] = parts
        temperature = 1 / float(np.clip(part.power, LOWEST, HIGHEST))
        return Fitted(models, problem.blend(models, pooling, part.weights, temperature, part.bias + offsets))


def _effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def _typical_margin(problem: Problem) -> float:
    """Return how many nats lie between the two likeliest classes, in the median of the first rows."""
    _, logits = next(read_rows(problem.split, problem.models, np.arange(problem.split.n_examples)))
    second, first = np.moveaxis(np.partition(logits, -2)[..., -2:], -1, 0)
    return max(float(np.median(first - second)), 1e-9)


def _log_class_mix(problem: Problem) -> np.ndarray:
    """Estimate the logarithm of the fit split's class mix.

    The mix is shrunk towards the uniform one by as much of the difference as chance explains. A class that
    the split lacks is treated like the others: it gets their mean, or what its training count suggests.
    """
    mix, size = class_mix(problem.split)[0], example_counts(problem).sum()
    seen, counts = mix > 0, problem.store.train_counts
    uneven, noise = mix - 1 / len(mix), (1 - mix @ mix) / size
    # This is James-Stein shrinkage, and no class gets less than half an example.
    shrunk = np.maximum(mix - uneven * min(noise / max(uneven @ uneven, 1e-300), 1), 0.5 / size)
    logs = np.log(shrunk / shrunk.sum())
    trained = np.zeros(len(mix)) if counts is None else np.log(np.maximum(counts, 1))
    trained -= trained[seen].mean()
    slope = np.clip(trained[seen] @ logs[seen] / max(trained[seen] @ trained[seen], 1e-9), 0, 1)
    return np.where(seen, logs, logs[seen].mean() + slope * trained)


def _importances(parts: Sequence[StackPart]) -> np.ndarray:
    """Summarise a stack by each member's share of its sensitivity, at a probability of one half."""
    total = np.zeros(len(parts[0].weights))
    for part in parts:
        roots = part.roots
        if part.crossed is not None:
            matrices = part.crossed.reshape(len(part.bias), len(roots), -1)
            roots = roots + np.einsum("cmc->m", matrices) / len(part.bias) - matrices.mean((0, 2))
        total += part.share * (part.power * part.weights + part.logs + _SLOPE_OF_ROOT * roots)
    total = np.maximum(np.abs(total), 1e-9)
    return total / total.sum()
