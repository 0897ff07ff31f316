"""Choose among the candidates, and score that whole procedure by cross-validation.

A stack mixes all the candidates by their likelihood on inner folds, and keeps a simple blend if that does as
well. Greedy selection is the same pipeline, with the greedy blend as the only choice.
"""

from typing import NamedTuple

import numpy as np

from ensemble_diag.analysis.blending import explaining
from ensemble_diag.analysis.blending.candidates import (
    AVERAGE,
    GREEDY,
    LOGIT_AVERAGE,
    REGRESSION,
    RIVALS,
    SINGLE,
    Candidates,
    fit_candidates,
)
from ensemble_diag.analysis.blending.decision import needs_tuning, tuned_offsets
from ensemble_diag.analysis.blending.held_out import CrossFitted, Selection
from ensemble_diag.analysis.blending.nesting import Nesting, Round
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.core.design import value_and_variance

# The Dirichlet prior of the mixture, in examples. A candidate with none can only be kept alone.
_PRIOR_COUNTS = {SINGLE: 0.1, AVERAGE: 0.7, LOGIT_AVERAGE: 0, GREEDY: 2, REGRESSION: 0.3}
# Under a target prior, a few rare examples weigh much and would sway the mixture. It then leans on the
# regressions, since only they can correct a single class.
_REGRESSION_COUNT_UNDER_PRIOR = 5
_LEAST_SHARE = 0.005  # A smaller part is not worth serving.
# The relative gain in NLL that a stack must exceed: more against one model, which is far cheaper to serve.
_LEAST_GAIN, _LEAST_GAIN_OVER_SINGLE = 0.001, 0.0025
_PRECISE = 0.01  # A standard error below this share of the NLL is small enough to call a tie.


class _Choice(NamedTuple):
    shares: np.ndarray  # by candidate
    kept: str | None  # The name of the simple blend that was kept alone, if any.
    gain: float = np.nan  # The stack's relative gain in NLL over the best simple blend.


def fit_recipe(problem: Problem) -> Selection:
    """Make a recipe on the whole split, and again without each fold to score it."""
    nesting = Nesting.nested(problem) if problem.method == "stack" else Nesting.flat(problem)
    candidates = fit_candidates(problem, nesting.masks)
    choose = _choose_mixture if problem.method == "stack" else _choose_greedy
    choices = [choose(candidates, each) for each in nesting.rounds]
    offsets = [_offsets(candidates, *each) for each in zip(choices, nesting.rounds, strict=True)]
    whole, *by_fold = (
        candidates.mixed(choice.shares, each.mask, own)
        for choice, each, own in zip(choices, nesting.rounds, offsets, strict=True)
    )

    held_out = {"recipe": CrossFitted(problem.split, by_fold, problem.fold_of)}
    for name in RIVALS:
        shares = candidates.alone(candidates.position(name))
        rival = [candidates.mixed(shares, each.mask) for each in nesting.rounds[1:]]
        held_out[name] = CrossFitted(problem.split, rival, problem.fold_of)
    scores = explaining.scores(problem, held_out)
    note = explaining.note(candidates, whole, choices[0].kept, choices[0].gain, bool(offsets[0].any()))
    return Selection(problem.recipe(whole.models, whole.blend, scores, note), held_out["recipe"])


def _choose_mixture(candidates: Candidates, round_: Round) -> _Choice:
    if len(candidates.problem.unseen) == candidates.problem.split.n_classes - 1:
        return _Choice(candidates.alone(candidates.position(AVERAGE)), AVERAGE)  # One class teaches nothing.
    rows, logs = _inner_log_probs(candidates, round_)
    design, names = candidates.design.take(rows), [each.name for each in candidates.blends]
    counts = dict(_PRIOR_COUNTS)
    if candidates.problem.prior is not None:
        counts[REGRESSION] = _REGRESSION_COUNT_UNDER_PRIOR
    shares = _mixture_shares(
        np.exp(logs - logs.max(0)) + 1e-300,
        design.shares * candidates.counts[rows].sum(),
        np.array([counts[name] for name in names]),
    )
    with np.errstate(divide="ignore"):
        stacked = np.logaddexp.reduce(logs + np.log(shares)[:, None], axis=0)

    simple_names = np.array(names[: names.index(REGRESSION)])  # They are listed from the simplest up.
    simple = logs[: len(simple_names)]
    gains, variances = value_and_variance(design.samples_of_mean(stacked - simple))
    losses = np.maximum(-simple @ design.shares, 1e-6)
    # Where the folds cannot tell, the mixture is safer than a blend that may have been lucky on them.
    # The plain average has no weights to be lucky with.
    is_known = (np.sqrt(variances) < np.maximum(_PRECISE * losses, -gains)) | (simple_names == AVERAGE)
    least_gains = np.where(simple_names == SINGLE, _LEAST_GAIN_OVER_SINGLE, _LEAST_GAIN)
    ties = np.flatnonzero(is_known & (gains <= least_gains * losses))
    ties = ties[losses[ties] <= (1 + _PRECISE) * losses[ties].min(initial=np.inf)]
    if len(ties):
        return _Choice(candidates.alone(ties[0]), names[ties[0]])
    return _Choice(shares, None, (gains / losses).min())


def _choose_greedy(candidates: Candidates, round_: Round) -> _Choice:
    """Choose the greedy blend of the pooling that has the lowest NLL, once it has a temperature."""
    rows, logs = _inner_log_probs(candidates, round_)
    poolings = candidates.problem.poolings
    allowed = [each.name == GREEDY and each.pooling in poolings for each in candidates.blends]
    losses = np.where(allowed, -logs @ candidates.design.shares[rows], np.inf)
    return _Choice(candidates.alone(int(losses.argmin())), GREEDY)


def _inner_log_probs(candidates: Candidates, round_: Round) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples that a round may use, and each candidate's log-probability of their labels."""
    inner = round_.inner[candidates.rows]
    rows = np.flatnonzero(inner >= 0)
    return rows, np.array([each.true_log_probs[inner[rows], rows] for each in candidates.blends], float)


def _mixture_shares(likelihoods: np.ndarray, weights: np.ndarray, prior_counts: np.ndarray) -> np.ndarray:
    """Fit the shares of a mixture by EM, from the (candidate, example) likelihoods."""
    shares = prior_counts / prior_counts.sum()
    for _ in range(300):
        shares = shares * (likelihoods @ (weights / (shares @ likelihoods))) + prior_counts
        shares /= shares.sum()
    shares[shares < _LEAST_SHARE] = 0
    return shares / shares.sum()


def _offsets(candidates: Candidates, choice: _Choice, round_: Round) -> np.ndarray:
    """Tune class offsets for a metric of decisions, on the examples that the round may use."""
    problem = candidates.problem
    if not needs_tuning(problem.goal):
        return np.zeros(problem.split.n_classes)
    rows = np.flatnonzero((round_.inner >= 0) & (problem.weights > 0))
    masks, place_of = np.unique(round_.inner.clip(round_.inner[rows].min()), return_inverse=True)
    inner = [candidates.mixed(choice.shares, mask) for mask in masks]
    return tuned_offsets(problem, CrossFitted(problem.split, inner, place_of), rows)
