"""Choose a blend, and score that whole procedure by nested cross-validation.

A stack is made in four steps.

1. `members` drops the models that add nothing.
2. `candidates` fits four parts on the rest: greedy selection under prob and under logit pooling, a cautious
   ridge regression and a flexible one.
3. The parts' probabilities are averaged, with the shares that maximise their likelihood on held-out folds
   (stacking; Wolpert, 1992). When the examples are few, a prior pulls the shares towards the simpler parts.
4. A simple blend replaces the stack if the folds show, with enough precision, that it does as well. The plain
   average also does if the examples come in so few groups that the stack's lead may be chance. If it is ahead
   on folds that are too noisy to decide, it joins the stack as a fifth part.

These steps are run once on the whole split, which gives the recipe, and once without each fold, which gives
its scores. If a rival is significantly better by those scores, it becomes the recipe. ``method="greedy"`` is
the same procedure with greedy selection as the only candidate.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ensemble_diag._messages import warn
from ensemble_diag._progress import Progress
from ensemble_diag.analysis.folds import cut, held_out
from ensemble_diag.analysis.inference import Design, value_and_variance
from ensemble_diag.analysis.rivals import RIVALS, with_rivals
from ensemble_diag.blending.candidates import AVERAGE, LOGIT_AVERAGE, Candidate, Candidates, Fitter, Mixture
from ensemble_diag.blending.features import Features
from ensemble_diag.blending.held_out import (
    CrossFitted,
    Fitted,
    HeldOutScores,
    Selection,
    clearly_better,
    score_held_out,
    score_table,
)
from ensemble_diag.blending.leaks import likely_leaks
from ensemble_diag.blending.notes import describe_dropped, describe_fit, explain_choice
from ensemble_diag.blending.offsets import needs_tuning, recalibration, tuned_offsets
from ensemble_diag.blending.problem import Limit, Problem
from ensemble_diag.blending.regression import Fit
from ensemble_diag.records import OWN_FOLDS, SAMPLE_WEIGHT

_INNER_FOLDS = 4  # Each training set is cut into this many folds if there are too few outer ones to reuse.
# The Dirichlet prior on a stack's shares credits each part with one example, and the flexible one with half.
_PRIOR_COUNTS = np.array([1, 1, 1, 0.5])
_MIN_LOG_RATIO = -100  # A part's likelihood of an example, relative to the best part's, is kept above zero.
_MIN_SHARE = 0.005  # A smaller part is not worth serving.
_MIN_GAIN = 0.001  # Lowering the NLL by a smaller fraction is worth neither a stack nor more members.
_MARGIN = 0.01  # To replace a stack, a blend must be shown not to have an NLL that is this fraction higher.


class Round(NamedTuple):
    """One run of the procedure: on all the examples, or without one fold."""

    mask: int  # The training set that it may use.
    inner: np.ndarray  # For each example of that set, the inner training set that leaves it out; else -1.


@dataclass(frozen=True)
class Nesting:
    """The training sets of a cross-validation, and the rounds that use them."""

    masks: np.ndarray  # (training set, example): all examples, then all but each fold, then the inner sets.
    rounds: list[Round]  # The round on all examples, then the one without each fold.

    @classmethod
    def flat(cls, problem: Problem) -> "Nesting":
        """Use no inner folds. A choice among a few simple blends can be made on their training examples."""
        masks = np.vstack([np.ones(len(problem.fold_of), bool), ~held_out(problem.fold_of)])
        return cls(
            masks, [Round(place, np.where(mask, np.int16(place), -1)) for place, mask in enumerate(masks)]
        )

    @classmethod
    def nested(cls, problem: Problem) -> "Nesting":
        """Use inner folds, so that the examples which score a blend take no part in fitting it."""
        fold_of, split = problem.fold_of, problem.split
        count = int(fold_of.max()) + 1
        masks, rounds = [np.ones(len(fold_of), bool), *~held_out(fold_of)], [Round(0, 1 + fold_of)]
        if count >= _INNER_FOLDS:  # A fit without two folds is an inner fit for both of their rounds.
            without = np.full((count, count), -1, np.int16)
            for first, second in combinations(range(count), 2):
                without[first, second] = without[second, first] = len(masks)
                masks.append(masks[1 + first] & masks[1 + second])
            rounds += [Round(1 + fold, without[fold, fold_of]) for fold in range(count)]
            return cls(np.array(masks), rounds)

        columns = {name: values for name, values in split.columns.items() if name != OWN_FOLDS}
        for fold in range(count):
            seen = fold_of != fold
            weighted = replace(split, columns=columns | {SAMPLE_WEIGHT: Design.of(split).shares * seen})
            inner = cut(weighted, _INNER_FOLDS, problem.seed)
            rounds.append(Round(1 + fold, np.where(seen, len(masks) + inner, -1)))
            masks += [seen & (inner != each) for each in range(inner.max() + 1)]
        return cls(np.array(masks), rounds)


class Scored(NamedTuple):
    """A blend that was fitted on the whole split, and how it did when it was fitted without each fold."""

    whole: Fitted
    is_tuned: bool  # Whether its class offsets were tuned for the metric.
    held_out: CrossFitted
    scores: HeldOutScores


@contextmanager
def selector_for(problem: Problem, n_selections: int = 1) -> Iterator["Selector"]:
    """Read the features, and yield a `Selector` whose progress bar expects `n_selections` calls."""
    with Progress("selecting", 1 + 2 * n_selections) as progress, Features(problem) as features:
        yield Selector(problem, features, progress)


class Selector:
    """Makes a recipe for each of several limits, from shared folds, features and fits."""

    def __init__(self, problem: Problem, features: Features, progress: Progress) -> None:
        nesting = Nesting.nested(problem) if problem.method == "stack" else Nesting.flat(problem)
        self._problem, self._rounds, self._progress = problem, nesting.rounds, progress
        self._fitter = Fitter(problem, features, nesting.masks)
        self._scored_fits: WeakKeyDictionary[Fit, Scored] = WeakKeyDictionary()
        self._suspects, self._leak = likely_leaks(problem, features, self._fitter.members.losses[0])
        if self._leak:
            warn(self._leak)
        progress.update()

    def select(self, limit: Limit) -> Selection:
        """Make a recipe on the whole split, and again without each fold to score it."""
        problem, candidates = replace(self._problem, limit=limit), self._fitter.fit(limit, self._progress)
        choose = self._choose_stack if problem.method == "stack" else self._choose_pooling
        mixtures = [choose(candidates, each) for each in self._rounds]
        mixture, own = mixtures[0], self._scored(mixtures)
        self._progress.update(0.5)
        rivals = {each.name: self._scored_alone(each) for each in candidates.rivals}
        rival_scores = {name: each.scores for name, each in rivals.items()}
        table = score_table(problem, own.scores, rival_scores)

        # The inner folds can mislead, so a rival that the outer folds show to be better is preferred.
        if problem.method == "stack" and (better := clearly_better(problem, table)):
            simple = candidates.named(better)
            mixture, own = Mixture([simple]), self._scored_alone(simple)
            table = score_table(problem, own.scores, rival_scores)

        sentences = [
            self._leak,
            explain_choice(problem, mixture, own.whole, table),
            describe_dropped(problem, own.whole, *self._fitter.members.dropped()),
            describe_fit(problem, own.whole, len(self._fitter.features.rows), is_tuned=own.is_tuned),
        ]
        recipe = problem.recipe(*own.whole, table, " ".join(filter(None, sentences)))
        recipe = replace(recipe, recalibration=recalibration(problem, own.whole, np.array(recipe.class_mix)))
        recipe = with_rivals(recipe, problem.store, [rivals[name].whole for name in RIVALS])
        self._progress.update(0.5)
        cost = problem.cost_of(own.whole.models)
        return Selection(recipe, own.held_out, own.scores.samples, cost, self._suspects)

    def _choose_stack(self, candidates: Candidates, round_: Round) -> Mixture:
        """Mix the parts by their likelihood on the inner folds, unless a simple blend does as well."""
        problem, parts, simple = self._problem, candidates.stack_parts, candidates.simple
        if len(problem.unseen) == problem.split.n_classes - 1:  # Nothing can be learnt from a single class.
            return Mixture([candidates.named(AVERAGE)])
        rows, logs = self._inner_log_probs([*parts, *simple], round_)
        logs, simple_logs = logs[: len(parts)], logs[len(parts) :]
        design, repeats = self._fitter.design.take(rows), self._fitter.features.weights[rows]
        size = repeats.sum()
        counts = design.shares * size * self._fitter.information
        stack, stacked = _mixed(parts, logs, counts, _PRIOR_COUNTS)

        # All the parts choose among the models, so the question remains whether that pays.
        is_average = [each.name in (AVERAGE, LOGIT_AVERAGE) for each in simple]
        average = np.where(is_average, simple_logs @ counts, -np.inf).argmax()
        gains = stacked - simple_logs[average]
        if (error := _error_from_groups(gains, design, repeats)) and gains @ design.shares < error:
            return Mixture([simple[average]])  # A few sites can favour any choice of models by chance.

        sizes = np.array([each.members(round_.mask).sum() for each in simple])
        extra_members = sizes - len(stack.members(round_.mask))
        if (tie := _cheapest_tie(stacked, simple_logs, extra_members, design, size)) is not None:
            return Mixture([simple[tie]])
        if gains @ design.shares < 0:
            parts, logs = [simple[average], *parts], np.vstack([simple_logs[average], logs])
            stack, _ = _mixed(parts, logs, counts, np.append(1, _PRIOR_COUNTS))
        return stack

    def _choose_pooling(self, candidates: Candidates, round_: Round) -> Mixture:
        """Choose the greedy blend of the pooling that has the lowest NLL, once it has a temperature."""
        rows, logs = self._inner_log_probs(candidates.simple, round_)
        return Mixture([candidates.simple[np.argmax(logs @ self._fitter.design.shares[rows])]])

    def _inner_log_probs(self, blends: Sequence[Candidate], round_: Round) -> tuple[np.ndarray, np.ndarray]:
        """Return the sampled rows that a round may use, and each blend's log-probability of their labels."""
        inner = round_.inner[self._fitter.features.rows].astype(int)
        rows = np.flatnonzero(inner >= 0)
        places = inner[rows] * len(inner) + rows
        return rows, np.array([each.fit.true_log_probs.take(places) for each in blends], float)

    def _offsets(self, mixture: Mixture, round_: Round) -> np.ndarray:
        """Tune class offsets for a metric of decisions, on the examples that the round may use."""
        problem = self._problem
        if not needs_tuning(problem.goal):
            return np.zeros(problem.split.n_classes)
        rows = np.flatnonzero((round_.inner >= 0) & (problem.weights > 0))
        masks, place_of = np.unique(round_.inner.clip(round_.inner[rows].min()), return_inverse=True)
        inner = [mixture.fitted(problem, mask) for mask in masks]
        return tuned_offsets(problem, CrossFitted(problem.split, inner, place_of), rows)

    def _scored(self, mixtures: Sequence[Mixture]) -> Scored:
        """Build each round's mixture, and score each fold with that of the round that left it out."""
        problem, by_round = self._problem, list(zip(mixtures, self._rounds, strict=True))
        offsets = [self._offsets(*each) for each in by_round]
        whole, *by_fold = (
            mixture.fitted(problem, round_.mask, own)
            for (mixture, round_), own in zip(by_round, offsets, strict=True)
        )
        predictions = CrossFitted(problem.split, by_fold, problem.fold_of)
        return Scored(whole, bool(offsets[0].any()), predictions, score_held_out(problem, predictions))

    def _scored_alone(self, blend: Candidate) -> Scored:
        """Score a simple blend, unless it was scored under an earlier limit."""
        if blend.fit not in self._scored_fits:
            self._scored_fits[blend.fit] = self._scored([Mixture([blend])] * len(self._rounds))
        return self._scored_fits[blend.fit]


def _mixed(
    parts: Sequence[Candidate], logs: np.ndarray, counts: np.ndarray, prior_counts: np.ndarray
) -> tuple[Mixture, np.ndarray]:
    """Mix the parts, given their log-probabilities of some labels. Return the mixture, and its own."""
    best = logs.max(0)
    likelihoods = np.exp(np.maximum(logs - best, _MIN_LOG_RATIO))
    shares = mixture_shares(likelihoods, counts, prior_counts)
    mixture = Mixture(list(compress(parts, shares > 0)), shares[shares > 0].tolist())
    return mixture, np.log(shares @ likelihoods) + best


def _error_from_groups(values: np.ndarray, design: Design, repeats: np.ndarray) -> float:
    """Return the part of the standard error of a mean that is due to dependence within groups.

    `repeats` is the number of examples that each value stands for.
    """
    if design.groups is None:
        return 0.0
    mean, variance = value_and_variance(design.samples_of_mean(values[None]))
    return float(np.sqrt(max(variance[0] - design.shares**2 / repeats @ (values - mean[0]) ** 2, 0)))


def _cheapest_tie(
    stacked: np.ndarray, simple: np.ndarray, extra_members: np.ndarray, design: Design, size: float
) -> int | None:
    """Return the simple blend that should replace a stack, if any, by a test of non-inferiority.

    `stacked` and `simple` are held-out log-probabilities of the labels of `size` examples. Where those cannot
    tell, the stack is kept, because it is safer than a blend that may have been lucky on them.
    """
    loss = -stacked @ design.shares
    gains, variances = value_and_variance(design.samples_of_mean(stacked - simple))
    errors = np.sqrt(variances + 1 / size**2)  # A mistake that the folds happen to lack would cost a nat.
    allowed_gains = np.where(extra_members > 0, -_MIN_GAIN, _MIN_GAIN) * loss
    ties = np.flatnonzero((gains <= allowed_gains) & (gains + 2 * errors < _MARGIN * loss))
    if not len(ties):
        return None
    ties = ties[gains[ties] <= gains[ties].min() + _MIN_GAIN * loss]
    return int(ties[extra_members[ties].argmin()])


def mixture_shares(likelihoods: np.ndarray, counts: np.ndarray, prior_counts: np.ndarray) -> np.ndarray:
    """Find the shares s that maximise ``counts @ log(s @ likelihoods) + prior_counts @ log(s)``.

    `likelihoods` is (part, example). Subtracting the sum of s, times the total count, makes the problem
    unconstrained, so Newton's method applies. EM would need thousands of passes when the parts are alike.
    """
    shares, total = prior_counts / prior_counts.sum(), counts.sum() + prior_counts.sum()
    for _ in range(50):  # Fewer than ten steps are usual.
        ratios = likelihoods / (shares @ likelihoods)
        gradient = ratios @ counts + prior_counts / shares - total
        step = np.linalg.solve((ratios * counts) @ ratios.T + np.diag(prior_counts / shares**2), gradient)
        if gradient @ step < 1e-3:  # This is twice the number of nats that are left to gain.
            break
        # No share may lose more than four fifths in one step, so all stay positive.
        shares = shares + step * min(1, 0.8 / max(np.max(-step / shares), 1e-9))
    shares[shares < _MIN_SHARE] = 0
    return shares / shares.sum()
