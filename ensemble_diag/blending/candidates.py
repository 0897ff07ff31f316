"""Fit the blends that `select` chooses among, each on every mask of the examples.

There are three kinds of candidate:

- *Simple blends* get a temperature and nothing more. Three of them are the rivals of every recipe.
- *Regressions* correct an average with a ridge penalty. Only a stack uses them.
- *Greedy blends* under the poolings that were asked for. Only ``method="greedy"`` uses them.

All are fitted to the fit split's own class mix, and then moved to the target prior by Bayes' rule.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ensemble_diag._progress import Progress
from ensemble_diag.analysis.inference import Design
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.temperatures import HIGHEST, LOWEST, FitData
from ensemble_diag.blending.greedy import as_cost, masked_scores, select_pooled, select_probabilities
from ensemble_diag.blending.held_out import CrossFitted, Fitted, gathered, with_only
from ensemble_diag.blending.problem import PROPER_LOSSES, Problem
from ensemble_diag.blending.regression import Features, Head, Priors, Regression, in_examples
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.poolings import LOGIT, PROB, Pooling
from ensemble_diag.recipes.arithmetic import Stack, StackPart, log_of_shares

SINGLE, AVERAGE, LOGIT_AVERAGE, GREEDY = "best single model", "plain average", "average of logits", "greedy"
RIVALS = (SINGLE, AVERAGE, GREEDY)
REGRESSION = "regression"

# Each has weaker priors than the last. Held-out examples decide how much each counts.
REGRESSIONS = (
    Priors("prob", 1e-6, power=1, tilts=1, logs=0.06, roots=0.4, bias=0.2, crossed=0.12),
    Priors("logit", 1e-3, power=1, tilts=1, logs=0.15, roots=0.3, bias=0.4, crossed=0.2),
    Priors("prob", 1e-6, power=1, tilts=1, logs=0.2, roots=1, bias=0.5, crossed=0.4),
    Priors("prob", 1e-6, power=1, tilts=1, logs=0.6, roots=2, bias=0.5, crossed=2),
)
_WEAK_PRIOR = 2  # The standard deviation of a simple blend's inverse temperature, and of its class tilts.
_INVERSE_TEMPERATURES = 2 ** np.arange(-4, 3.1, 0.75)  # The grid on which single models are compared.
_NO_FLOOR = 1e-30  # A simple blend is served without a floor; this one only keeps its fit finite.
_LARGE_MARGIN = 12  # With a typical margin above this, in nats, many scores would reach that floor.
_SLOPE_OF_ROOT = 0.35  # The slope of sqrt(p) against log(p), at p = 1/2.


class Candidate(NamedTuple):
    """One blend, fitted on each mask."""

    name: str
    pooling: Pooling | None  # None for a regression
    parts: list[StackPart]  # by mask
    true_log_probs: np.ndarray  # (mask, example), on the examples that the fits use


@dataclass(frozen=True, eq=False)
class Candidates:
    """Every candidate, and the examples that they were fitted on."""

    problem: Problem
    blends: list[Candidate]
    models: np.ndarray  # The store positions of the models that the parts' weights refer to.
    rows: np.ndarray  # The rows of the split that the fits use.
    counts: np.ndarray  # How many examples each of those rows stands for.
    design: Design  # Their groups, and their weights under the target prior.
    model_losses: np.ndarray  # The NLL of each of the problem's models, at its best temperature.

    def position(self, name: str) -> int:
        return [each.name for each in self.blends].index(name)

    def alone(self, position: int) -> np.ndarray:
        """Return the shares that give one candidate all the weight."""
        return np.eye(len(self.blends))[position]

    def mixed(self, shares: np.ndarray, mask: int, offsets: np.ndarray | float = 0) -> Fitted:
        """Mix the candidates that were fitted on one mask, and add `offsets` to the classes' scores."""
        chosen = [self.blends[position] for position in np.flatnonzero(shares)]
        parts = [
            replace(each.parts[mask], share=share)
            for each, share in zip(chosen, shares[shares > 0].tolist(), strict=True)
        ]
        used = np.any([part.weights > 0 for part in parts], axis=0)
        parts, models = [_restricted(part, used) for part in parts], self.models[used]
        if len(chosen) == 1 and chosen[0].pooling is not None:
            [part] = parts
            temperature = 1 / float(np.clip(part.power, LOWEST, HIGHEST))
            blend = self.problem.blend(
                models, chosen[0].pooling, part.weights, temperature, part.bias + offsets
            )
        else:
            blend = self.problem.blend(models, Stack(parts), _importances(parts), 1.0, offsets)
        return Fitted(models, blend)


def fit_candidates(problem: Problem, masks: np.ndarray) -> Candidates:
    """Fit the candidates of the problem's method on each of the boolean (mask, example) `masks`."""
    with ExitStack() as cleanup, Progress("selecting", 4) as progress:
        features = Features(problem, cleanup)
        progress.update()
        fit_weights = (masks[:, features.rows] * features.weights).astype(np.float32)
        losses = _calibrated_losses(features, fit_weights)
        single, equal, greedy = _member_weights(problem, features, masks, fit_weights, losses)
        evidence = FitData(
            problem.split, problem.labels, masks * Design.of(problem.split).shares, problem.resources
        )
        searched = {
            pooling: _shares(select_pooled(evidence, pooling, problem.limit, problem.steps), problem)
            for pooling in problem.poolings
            if problem.method == "greedy" and pooling is not PROB
        }
        used = np.flatnonzero(np.any([equal, *searched.values()], axis=(0, 1)))
        features.keep(used)
        progress.update()

        fitter = _Fitter(problem, masks, features, used)
        simple = [(SINGLE, PROB, single), (AVERAGE, PROB, equal), (GREEDY, PROB, greedy)]
        if problem.method == "stack" and LOGIT in problem.poolings:
            simple.insert(2, (LOGIT_AVERAGE, LOGIT, equal))
        blends = fitter.simple_blends([*simple, *((GREEDY, *each) for each in searched.items())])
        progress.update()
        if problem.method == "stack":
            blends += fitter.regressions(equal)
        progress.update()

    rows, groups = features.rows, Design.of(problem.split).groups
    weights = features.weights * np.exp(fitter.shift)[features.labels]
    design = Design.plainest(len(rows), weights, None if groups is None else groups[rows])
    model_losses = losses[0] / fit_weights[0].sum()
    return Candidates(problem, blends, problem.models[used], rows, features.weights, design, model_losses)


class _Fitter:
    """Fits candidates to one set of features. Weights are given by (mask, model), for all the models."""

    def __init__(self, problem: Problem, masks: np.ndarray, features: Features, used: np.ndarray) -> None:
        self._problem, self._masks, self._features, self._used = problem, masks, features, used
        log_mix, counts = _log_class_mix(problem), problem.store.train_counts
        self.shift = (
            np.zeros(len(log_mix)) if problem.prior is None else log_of_shares(problem.prior) - log_mix
        )
        tilts = np.array([log_mix] if counts is None else [log_mix, np.log(np.maximum(counts, 1))])
        self._tilts = tilts - tilts.mean(1, keepdims=True)
        margin = _typical_margin(problem)
        # Scores on a tiny scale, such as cosine similarities, need a large inverse temperature.
        self._power_prior = float(np.clip(1 / margin, _WEAK_PRIOR, HIGHEST))
        # Scores on a huge scale, such as summed log-likelihoods, would underflow as features.
        self._first_temperature = min(margin, 1 / LOWEST) if margin > _LARGE_MARGIN else 1.0

    def simple_blends(self, blends: Sequence[tuple[str, Pooling, np.ndarray]]) -> list[Candidate]:
        if self._first_temperature == 1 and all(pooling in (LOGIT, PROB) for _, pooling, _ in blends):
            forms = [(self._simple_form(pooling), weights[:, self._used]) for _, pooling, weights in blends]
            fits = self._fit(self._features, forms)
        else:
            fits = [self._fit_after_pooling(pooling, weights) for _, pooling, weights in blends]
        return [Candidate(name, pooling, *fit) for (name, pooling, _), fit in zip(blends, fits, strict=True)]

    def regressions(self, equal: np.ndarray) -> list[Candidate]:
        fits = self._fit(self._features, [(form, equal[:, self._used]) for form in REGRESSIONS])
        return [Candidate(REGRESSION, None, *fit) for fit in fits]

    def _fit_after_pooling(self, pooling: Pooling, weights: np.ndarray) -> tuple[list[StackPart], np.ndarray]:
        """Fit a blend that the features cannot give, by pooling it first and treating it as one model."""
        problem, one_fold, sources = self._problem, np.zeros(len(self._problem.labels), int), []
        for own in weights:
            models = problem.models[own > 0]
            blend = problem.blend(models, pooling, own[own > 0], self._first_temperature, 0)
            sources.append(CrossFitted(problem.split, [Fitted(models, blend)], one_fold))
        with ExitStack() as cleanup:
            pooled = replace(problem, split=with_only(problem.split, sources))
            features = Features(pooled, cleanup, same_rows=self._features)
            [(fits, true_log_probs)] = self._fit(features, [(self._simple_form(PROB), np.eye(len(sources)))])
        parts = [
            StackPart(
                1,
                pooling.name,
                own,
                1e-300,
                fit.power / self._first_temperature,
                0 * own,
                0 * own,
                fit.bias,
                None,
            )
            for fit, own in zip(fits, weights[:, self._used], strict=True)
        ]
        return parts, true_log_probs

    def _simple_form(self, pooling: Pooling) -> Priors:
        tilts = 0 if self._problem.prior is None else _WEAK_PRIOR
        return Priors(pooling.name, _NO_FLOOR, self._power_prior, tilts)

    def _fit(
        self, features: Features, forms: Sequence[tuple[Priors, np.ndarray]]
    ) -> list[tuple[list[StackPart], np.ndarray]]:
        """Return each form's parts by mask, and its (mask, example) log-probabilities of the true class."""
        heads = [Head(form, own, mask) for form, weights in forms for mask, own in enumerate(weights)]
        regression = Regression(features, self._masks[:, features.rows], self._tilts, heads)
        parts = [replace(part, bias=part.bias + self.shift) for part in regression.parts()]
        logs, count = regression.true_log_probs(self.shift), len(self._masks)
        return [
            (parts[start : start + count], logs[start : start + count])
            for start in range(0, len(heads), count)
        ]


def _member_weights(
    problem: Problem, features: Features, masks: np.ndarray, fit_weights: np.ndarray, losses: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (mask, model) weights of the best single model, the plain average and greedy selection.

    Under a limit, the average takes the greedy picks and then the best of the other models that still fit.
    """
    limit, costs = problem.limit, losses
    if problem.goal.name not in PROPER_LOSSES or problem.prior is not None:
        evidence = FitData(problem.aimed, problem.labels, masks * problem.weights, problem.resources)
        costs = as_cost(
            problem.goal, masked_scores(evidence, Predictors.alone(problem.models), problem.goal).T
        )
    greedy = [select_probabilities(features.true_probs, own, limit, problem.steps) for own in fit_weights]
    equal = [
        limit.filled(np.unique(picks), np.argsort(own, kind="stable"))
        for picks, own in zip(greedy, losses, strict=True)
    ]
    single = [members[[own[members].argmin()]] for members, own in zip(equal, costs, strict=True)]
    return _shares(single, problem), _shares(equal, problem), _shares(greedy, problem)


def _shares(picks_by_mask: Sequence[np.ndarray], problem: Problem) -> np.ndarray:
    return np.array(
        [np.bincount(picks, minlength=len(problem.models)) / len(picks) for picks in picks_by_mask]
    )


def _calibrated_losses(features: Features, weights: np.ndarray) -> np.ndarray:
    """Return each model's summed NLL at its best temperature, by (mask, model).

    The minimum is that of a parabola through the best point of a grid and its two neighbours.
    """
    losses = np.zeros((len(_INVERSE_TEMPERATURES), len(weights), features.n_models))
    for block in features:
        logs = 2 * np.log(block.roots)
        logs -= logs.max(1, keepdims=True)
        for total, power in zip(losses, _INVERSE_TEMPERATURES.tolist(), strict=True):
            mass = np.exp(np.maximum(power * logs, -30) + block.log_counts).sum(1)
            total += weights[:, block.rows] @ (np.log(mass) - power * block.at_true(logs)).T
    best, last = losses.argmin(0), len(losses) - 1
    low, middle, high = (
        np.take_along_axis(losses, best.clip(1, last - 1)[None] + side, 0)[0] for side in (-1, 0, 1)
    )
    dip = (high - low) ** 2 / (8 * np.maximum(low + high - 2 * middle, 1e-12))
    return losses.min(0) - np.where((best > 0) & (best < last), dip, 0)


def _typical_margin(problem: Problem) -> float:
    """Return how many nats lie between the two likeliest classes, in the median of the first rows."""
    _, logits = next(gathered(problem.split, problem.models, np.arange(problem.split.n_examples)))
    second, first = np.moveaxis(np.partition(logits, -2)[..., -2:], -1, 0)
    return max(float(np.median(first - second)), 1e-9)


def _log_class_mix(problem: Problem) -> np.ndarray:
    """Estimate the logarithm of the fit split's class mix.

    The mix is shrunk towards the uniform one by as much of the difference as chance explains. A class that
    the split lacks is treated like the others: it gets their mean, or what its training count suggests.
    """
    mix, size = class_mix(problem.split)[0], in_examples(problem).sum()
    seen, counts = mix > 0, problem.store.train_counts
    uneven, noise = mix - 1 / len(mix), (1 - mix @ mix) / size
    shrunk = np.maximum(mix - uneven * min(noise / max(uneven @ uneven, 1e-300), 1), 0.5 / size)
    logs = np.log(shrunk / shrunk.sum())
    trained = np.zeros(len(mix)) if counts is None else np.log(np.maximum(counts, 1))
    trained -= trained[seen].mean()
    slope = np.clip(trained[seen] @ logs[seen] / max(trained[seen] @ trained[seen], 1e-9), 0, 1)
    return np.where(seen, logs, logs[seen].mean() + slope * trained)


def _restricted(part: StackPart, used: np.ndarray) -> StackPart:
    """Drop the terms of the models that are not `used`."""
    crossed = None if part.crossed is None else part.crossed[:, np.repeat(used, len(part.bias))]
    return replace(
        part, weights=part.weights[used], logs=part.logs[used], roots=part.roots[used], crossed=crossed
    )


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
