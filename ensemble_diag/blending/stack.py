"""Choose among the candidates, and score that whole procedure by cross-validation.

A stack mixes all the candidates by their likelihood on inner folds, and keeps a simple blend if that does as
well. Greedy selection is the same pipeline, with the greedy blend as the only choice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from ensemble_diag._messages import counted, listing, warn
from ensemble_diag.analysis.context import examples_of
from ensemble_diag.analysis.folds import cut, held_out
from ensemble_diag.analysis.inference import Design, Estimate, described, interval, value_and_variance
from ensemble_diag.analysis.long_tail import class_mix, prior_attrs
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas, positive_attrs
from ensemble_diag.analysis.rivals import with_rivals
from ensemble_diag.analysis.sampling import step_of
from ensemble_diag.analysis.table_text import design_notes
from ensemble_diag.blending.candidates import (
    AVERAGE,
    GREEDY,
    LOGIT_AVERAGE,
    REGRESSION,
    RIVALS,
    SINGLE,
    Candidates,
    fit_candidates,
)
from ensemble_diag.blending.held_out import CrossFitted, Fitted, Kept, Selection, sampled, with_only
from ensemble_diag.blending.problem import Problem
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.recipes.arithmetic import Stack
from ensemble_diag.records import OWN_FOLDS, SAMPLE_WEIGHT
from ensemble_diag.store import SplitData

# Folds within folds, so that the examples which score a recipe took no part in any of its choices.

_INNER = 4  # folds, where the outer ones are too few to serve


class Round(NamedTuple):
    """One making of a recipe: on all the examples, or without one fold."""

    mask: int  # the examples that it may use
    inner: np.ndarray  # for each of them, the mask of a fit that did without it as well; -1 for the others


@dataclass(frozen=True)
class Nesting:
    masks: np.ndarray  # (mask, example): all, then without each fold, then the inner ones
    rounds: list[Round]  # in the same order

    @classmethod
    def flat(cls, problem: Problem) -> "Nesting":
        """Use no inner folds. A choice among a few simple blends can be made on their own examples."""
        masks = np.vstack([np.ones(len(problem.fold_of), bool), ~held_out(problem.fold_of)])
        return cls(masks, [Round(place, np.where(mask, place, -1)) for place, mask in enumerate(masks)])

    @classmethod
    def nested(cls, problem: Problem) -> "Nesting":
        fold_of, count = problem.fold_of, int(problem.fold_of.max()) + 1
        masks = [np.ones(len(fold_of), bool), *(fold_of != fold for fold in range(count))]
        rounds = [Round(0, 1 + fold_of)]
        if count >= _INNER:  # a fit without two folds is an inner one for both
            shared = np.full((count, count), -1)
            for pair in combinations(range(count), 2):
                shared[pair] = shared[pair[::-1]] = len(masks)
                masks.append(~np.isin(fold_of, pair))
            return cls(
                np.array(masks), rounds + [Round(1 + fold, shared[fold, fold_of]) for fold in range(count)]
            )

        split = problem.split
        columns = {name: values for name, values in split.columns.items() if name != OWN_FOLDS}
        for fold in range(count):
            seen = fold_of != fold
            weighted = replace(split, columns=columns | {SAMPLE_WEIGHT: Design.of(split).shares * seen})
            inner = cut(weighted, _INNER, problem.seed)
            rounds.append(Round(1 + fold, np.where(seen, len(masks) + inner, -1)))
            masks += [seen & (inner != each) for each in range(inner.max() + 1)]
        return cls(np.array(masks), rounds)


# Choose among the candidates, and score that whole procedure by cross-validation.
#
# A stack mixes all the candidates by their likelihood on inner folds, and keeps a simple blend if that does
# as
# well. Greedy selection is the same pipeline, with the greedy blend as the only choice.

# The Dirichlet prior of the mixture, in examples. A candidate with none can only be kept alone.
_PRIOR_COUNTS = {SINGLE: 0.1, AVERAGE: 0.7, LOGIT_AVERAGE: 0, GREEDY: 2, REGRESSION: 0.3}
# Under a target prior, a few rare examples weigh much and would sway the mixture. It then leans on the
# regressions, since only they can correct a single class.
_REGRESSION_COUNT_UNDER_PRIOR = 5
_LEAST_SHARE = 0.005  # A smaller part is not worth serving.
# The relative gain in NLL that a stack must exceed: more against one model, which is far cheaper to serve.
_LEAST_GAIN, _LEAST_GAIN_OVER_SINGLE = 0.001, 0.0025
_PRECISE = 0.01  # A standard error below this share of the NLL is small enough to call a tie.


class _BlendChoice(NamedTuple):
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
    scores = score_table(problem, held_out)
    note = write_note(candidates, whole, choices[0].kept, choices[0].gain, bool(offsets[0].any()))
    recipe, first = problem.recipe(whole.models, whole.blend, scores, note), nesting.rounds[0]
    alone = [_BlendChoice(candidates.alone(candidates.position(name)), name) for name in (SINGLE, AVERAGE)]
    rivals = [candidates.mixed(each.shares, 0, _offsets(candidates, each, first)) for each in alone]
    return Selection(with_rivals(recipe, problem.store, rivals), held_out["recipe"])


def _choose_mixture(candidates: Candidates, round_: Round) -> _BlendChoice:
    if len(candidates.problem.unseen) == candidates.problem.split.n_classes - 1:
        return _BlendChoice(
            candidates.alone(candidates.position(AVERAGE)), AVERAGE
        )  # One class teaches nothing.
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
        return _BlendChoice(candidates.alone(ties[0]), names[ties[0]])
    return _BlendChoice(shares, None, (gains / losses).min())


def _choose_greedy(candidates: Candidates, round_: Round) -> _BlendChoice:
    """Choose the greedy blend of the pooling that has the lowest NLL, once it has a temperature."""
    rows, logs = _inner_log_probs(candidates, round_)
    poolings = candidates.problem.poolings
    allowed = [each.name == GREEDY and each.pooling in poolings for each in candidates.blends]
    losses = np.where(allowed, -logs @ candidates.design.shares[rows], np.inf)
    return _BlendChoice(candidates.alone(int(losses.argmin())), GREEDY)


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


def _offsets(candidates: Candidates, choice: _BlendChoice, round_: Round) -> np.ndarray:
    """Tune class offsets for a metric of decisions, on the examples that the round may use."""
    problem = candidates.problem
    if not needs_tuning(problem.goal):
        return np.zeros(problem.split.n_classes)
    rows = np.flatnonzero((round_.inner >= 0) & (problem.weights > 0))
    masks, place_of = np.unique(round_.inner.clip(round_.inner[rows].min()), return_inverse=True)
    inner = [candidates.mixed(choice.shares, mask) for mask in masks]
    return tuned_offsets(problem, CrossFitted(problem.split, inner, place_of), rows)


# Offsets to the classes' scores that suit a metric of decisions, tuned on held-out probabilities.

_MOST_SCORES = 2**22  # examples times classes
_MOST_CLASSES = 20  # that each get an offset of their own
_NEVER_PREDICTED = -1e3
_WIDTH = 1.5  # of the smoothing of a search's scores, in steps


def needs_tuning(goal: MetricSpec) -> bool:
    """Good probabilities already serve accuracy, the proper losses and the areas."""
    return goal.own is not None or (goal.defined_for_votes and not goal.is_rate)


def tuned_offsets(problem: Problem, held_out: CrossFitted, rows: np.ndarray) -> np.ndarray:
    """One search along each of a few directions in turn, on those rows."""
    split, classes = problem.aimed, problem.split.n_classes
    rows = np.sort(np.random.default_rng(problem.seed).permutation(rows)[: max(_MOST_SCORES // classes, 1)])
    columns = {name: values[rows] for name, values in split.columns.items()}
    split = replace(
        split, labels=problem.labels[rows], example_ids=None, n_examples=len(rows), columns=columns
    )
    log_probs, offsets = held_out.log_probs(rows), np.zeros(classes)
    seen = np.setdiff1d(np.arange(classes), problem.unseen)
    if len(seen) < 2:
        return offsets
    log_probs[:, problem.unseen] = _NEVER_PREDICTED  # or the search would learn to suppress them

    searches = [(np.array([-0.5, 0.5]), np.arange(-25, 26) / 5)]
    if classes > 2:
        mix, size = class_mix(split)
        searches = [(-np.log(classes * np.maximum(mix, 1 / size)), np.arange(-5, 16) / 10)]
        searches += [
            (np.arange(classes) == one, np.arange(-10, 11) / 2.5) for one in seen if classes <= _MOST_CLASSES
        ]
    for direction, steps in searches:
        moved = with_only(split, [Kept((log_probs + offsets).astype(np.float32))])
        offsets += direction * _shortest_good_step(steps, _gains(problem, moved, direction * 1.0, steps))
    offsets[problem.unseen] = offsets[seen].mean()
    return offsets


def _gains(problem: Problem, split: SplitData, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
    goal, adjustment = problem.goal, Adjustment(np.ones((len(steps), 1)), steps[:, None], direction)
    job = Score(examples_of(split), goal.needs, partial(apply_formulas, [goal]))
    predictors = Predictors.alone(np.zeros(len(steps), np.int64)).adjusted(adjustment)
    scores = sweep(split, predictors, job, replace(problem.resources, client=None))[goal.name][:, 0]
    return scores if goal.higher_is_better else -scores


def _shortest_good_step(steps: np.ndarray, gains: np.ndarray) -> float:
    """A metric of decisions is jagged. It is smoothed, and a longer step must gain more than its noise."""
    if not (defined := np.isfinite(gains)).any():
        return 0.0
    steps, gains, places = steps[defined], gains[defined], np.flatnonzero(defined)
    kernel = np.exp(-0.5 * ((places[:, None] - places) / _WIDTH) ** 2)
    kernel /= kernel.sum(1, keepdims=True)
    smooth = kernel @ gains
    best, start = smooth.argmax(), np.abs(steps).argmin()
    good = np.flatnonzero(smooth >= smooth[best] - np.sqrt(kernel[best] @ (gains - smooth) ** 2) / 2 - 1e-9)
    shortest = good[np.abs(steps[good]).argmin()]
    return float(steps[shortest] if gains[shortest] > gains[start] else steps[start])


# What a recipe tells its user: its scores beside its rivals', why it was chosen, and any likely leak.

# A model is a likely leak if its NLL is below this share of the best of the rest. Each further model that
# does as well makes an honest lead more plausible, so k models must be below the k-th power of it.
_LEAK_RATIO = 0.5
_LEAK_RATIO_IN_A_PAIR = 0.1  # A single other model may simply be weak.
_LEAST_LEAD = 30  # The lead must also add up to this many nats, which a few lucky examples do not give.


def score_table(problem: Problem, held_out: Mapping[str, CrossFitted]) -> pd.DataFrame:
    """Tabulate the held-out scores. The recipe comes first, and `gap` is its score minus each row's."""
    samples = sampled(problem, list(held_out.values()), problem.metrics)
    goal, design = problem.goal, Design.for_intervals(problem.aimed)
    table = pd.DataFrame(
        {metric.name: samples[metric.name][:, 0] for metric in problem.metrics}, list(held_out)
    )
    own, *rivals = samples[goal.name]
    evidence = np.transpose([Estimate.of(own - rival, design, is_rate=goal.is_rate) for rival in rivals])
    gaps = interval(Estimate(*evidence), step_of(goal, problem.aimed), design.effective_size)
    for column, name in {"gap": "difference", "ci_low": "ci_low", "ci_high": "ci_high"}.items():
        table[column] = [np.nan, *gaps[name]]
    return table.rename(columns={goal.name: problem.goal_name})


def write_note(candidates: Candidates, fitted: Fitted, kept: str | None, gain: float, is_tuned: bool) -> str:
    """Say what was chosen and why. `kept` names a simple blend, and `gain` is the stack's over the best."""
    problem, sentences = candidates.problem, []
    if leak := _likely_leak(candidates):
        warn(leak)
        sentences.append(leak)
    sentences.append(_reason(problem, fitted, kept, gain))
    if problem.prior is not None:
        target = prior_attrs(problem.prior, problem.store.classes)["target_prior"]
        sentences.append(
            f"It is adjusted to the target class mix ({target}), and all scores are weighted to that."
        )
    if len(problem.unseen):
        unseen = listing(np.array(problem.store.classes)[problem.unseen], most=4)
        sentences.append(f"The fit split has no example of {unseen}, where the members' own scores are kept.")
    if is_tuned:
        sentences.append(
            f"Its class offsets are tuned for {problem.goal_name}, so its output is not calibrated."
        )
    elif needs_tuning(problem.goal):
        sentences.append(f"No class offsets improved {problem.goal_name}.")
    if np.isfinite(problem.limit.budget):
        sentences.append(
            f"It costs {problem.cost_of(fitted.models):g} of a budget of {problem.limit.budget:g}."
        )
    if len(candidates.rows) < np.count_nonzero(problem.weights):
        sentences.append(f"It was fitted on {len(candidates.rows):,} of the examples, and scored on all.")
    weighted = "" if problem.split.weights is None else ", with sample weights"
    sentences.append(f"It was scored on {problem.folds.described}{weighted}.")
    sentences += design_notes(positive_attrs([problem.goal]))
    if clusters := described([problem.split], intervals=True).get("clusters"):
        sentences += design_notes({"clusters": clusters})
    return " ".join(sentences)


def _reason(problem: Problem, fitted: Fitted, kept: str | None, gain: float) -> str:
    models, pooling = counted(len(fitted.models), "model"), fitted.blend.pooling
    if kept is None or isinstance(pooling, Stack):
        return (
            f"A stack of {models} was chosen, since no simpler blend was known to do as well: on the folds "
            f"that chose it, its NLL was {abs(gain):.1%} {'lower' if gain >= 0 else 'higher'} than the best "
            "of them."
        )
    if problem.method == "greedy":
        return f"Greedy selection chose {models} under {pooling.name} pooling, with a temperature."
    blend = {
        SINGLE: f"The one model {problem.store.models.index[fitted.models[0]]!r}",
        GREEDY: f"A greedy blend of {models}",
    }.get(kept, f"The {kept} of {models}")
    return f"{blend} was kept, with a temperature, since a stack does no better on held-out folds."


def _likely_leak(candidates: Candidates) -> str:
    """Name the models that are implausibly better than the rest, which must be the larger part of the zoo."""
    problem, order = candidates.problem, np.argsort(candidates.model_losses, kind="stable")
    losses = candidates.model_losses[order[: max((len(order) + 1) // 2, 2)]]
    leads = np.diff(losses) * candidates.counts.sum()
    ratio = _LEAK_RATIO if len(order) > 2 else _LEAK_RATIO_IN_A_PAIR
    limits = ratio ** np.arange(1, len(losses)) * losses[1:]
    gaps = np.flatnonzero((losses[:-1] < limits) & (leads > _LEAST_LEAD))
    if not len(gaps):
        return ""
    count = gaps[-1] + 1
    names = listing(problem.store.models.index[problem.models[order[:count]]])
    return (
        f"There is a likely leak in {names}: an NLL of {losses[count - 1]:.3g} on split "
        f"{problem.split.name!r} is implausibly good beside the {losses[count]:.3g} of the best other model. "
        "If training saw these examples, the recipe's scores are too good: use out-of-fold predictions, or "
        "leave that model out."
    )
