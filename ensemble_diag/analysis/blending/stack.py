"""`select(method="stack")`: blends of rising freedom, mixed by how they do on held-out examples."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ensemble_diag._messages import counted, option
from ensemble_diag._progress import Progress
from ensemble_diag.analysis.blending import explaining
from ensemble_diag.analysis.blending.decision import needs_tuning, tuned_offsets
from ensemble_diag.analysis.blending.features import Features
from ensemble_diag.analysis.blending.held_out import CrossFitted, Fitted, Selection
from ensemble_diag.analysis.blending.members import pools_of
from ensemble_diag.analysis.blending.nesting import Nesting, Round
from ensemble_diag.analysis.blending.problem import Problem
from ensemble_diag.analysis.blending.regression import Form, Head, Regression
from ensemble_diag.analysis.core.design import Design, value_and_variance
from ensemble_diag.analysis.core.long_tail import class_mix
from ensemble_diag.analysis.core.temperature_search import HIGHEST, LOWEST
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.recipes.blending import Blend
from ensemble_diag.recipes.stacking import Part, Stack
from ensemble_diag.scores.reading import LOG_FLOOR

MOST_OWN_FOLDS = 10  # the fits grow with the square of their number


class _Simple(NamedTuple):
    """A blend that gets a temperature and no more."""

    name: str
    weights: str  # its field of `Pools`
    pooling: str
    credit: float  # examples that it is given in the mixture beforehand. With none it only stands alone
    slight: float = 0.001  # a share of its NLL that is not worth a stack


_SIMPLE = (  # from the simplest up
    _Simple("best single model", "single", "prob", 0.1, slight=0.0025),
    _Simple("plain average", "equal", "prob", 0.7),
    _Simple("average of logits", "equal", "logit", 0),
    _Simple("greedy", "greedy", "prob", 2),
)
_AVERAGE, _RIVALS = 1, (0, 1, 3)
# Corrections to an average, each with weaker priors than the last. Held-out examples decide how far to go.
_FREE = (
    Form("prob", 1e-6, power=1, tilts=1, logs=0.06, roots=0.4, bias=0.2, crossed=0.12),
    Form("logit", 1e-3, power=1, tilts=1, logs=0.15, roots=0.3, bias=0.4, crossed=0.2),
    Form("prob", 1e-6, power=1, tilts=1, logs=0.2, roots=1, bias=0.5, crossed=0.4),
    Form("prob", 1e-6, power=1, tilts=1, logs=0.6, roots=2, bias=0.5, crossed=2),
)
# Under a target prior a few rare examples weigh much, and would sway the mixture. It then leans on the free
# parts, which alone can mend a class.
_FREE_CREDIT, _CREDIT_UNDER_PRIOR = 0.3, 5
_LEAST_SHARE = 0.005
_SURE = 0.01  # of the NLL: a standard error that is small enough to call a tie
_LEAST_UNITS = 4


class _Choice(NamedTuple):
    shares: np.ndarray  # by candidate
    simple: int | None  # the candidate that was kept alone
    gains: np.ndarray  # of the stack over each simple candidate, as shares of its NLL


@dataclass(frozen=True)
class _Candidates:
    models: np.ndarray  # that any of them uses
    parts: list[list[Part]]  # by candidate and mask
    true_log_probs: np.ndarray  # (candidate, mask, example)
    rows: np.ndarray  # of the split: those examples
    weights: np.ndarray  # of them, in whole examples
    design: Design  # of them, weighted as they are scored
    credits: np.ndarray  # by candidate

    def choose(self, round_: Round) -> _Choice:
        inner = round_.inner[self.rows]
        places = np.flatnonzero(inner >= 0)
        logs, design = self.true_log_probs[:, inner[places], places].astype(float), self.design.take(places)
        shares = _mixture(
            np.exp(logs - logs.max(0)) + 1e-300, design.shares * self.weights[places].sum(), self.credits
        )
        with np.errstate(divide="ignore"):
            stacked = np.logaddexp.reduce(logs + np.log(shares)[:, None], axis=0)
        simple = logs[: len(_SIMPLE)]
        gains, variances = value_and_variance(design.samples_of_mean(stacked - simple))
        losses = np.maximum(-simple @ design.shares, 1e-6)
        # Where the folds cannot tell, the mixture is safer than a blend that may have been lucky on them.
        # The plain average has no weights to be lucky with.
        is_known = np.sqrt(variances) < np.maximum(_SURE * losses, -gains)
        is_known[_AVERAGE] = True
        ties = np.flatnonzero(is_known & (gains <= np.array([each.slight for each in _SIMPLE]) * losses))
        ties = ties[losses[ties] <= (1 + _SURE) * losses[ties].min(initial=np.inf)]
        if len(ties):
            return _Choice(np.eye(len(logs))[ties[0]], int(ties[0]), gains / losses)
        return _Choice(shares, None, gains / losses)

    def fitted(self, shares: np.ndarray, mask: int, offsets: np.ndarray | float = 0) -> Fitted:
        parts = [
            replace(own[mask], share=share)
            for own, share in zip(self.parts, shares.tolist(), strict=True)
            if share
        ]
        used, classes = np.any([part.weights > 0 for part in parts], axis=0), len(parts[0].bias)
        parts, floors = [_of_members(part, used) for part in parts], np.full((used.sum(), 1, 1), LOG_FLOOR)
        if shares[: len(_SIMPLE)].max() == 1:
            [part] = parts
            temperature = 1 / float(np.clip(part.power, LOWEST, HIGHEST))
            blend = Blend(
                POOLINGS[part.pooling], part.weights[:, None, None], floors, temperature, part.bias + offsets
            )
        else:
            blend = Blend(
                Stack(parts), explaining.pulls(parts)[:, None, None], floors, 1.0, np.zeros(classes) + offsets
            )
        return Fitted(self.models[used], blend)


def stack(problem: Problem) -> Selection:
    if (design := Design.of(problem.split)).n_units < _LEAST_UNITS:
        units = counted(design.n_units, "example" if design.groups is None else "group")
        raise ValueError(
            f"A stack is scored on folds within folds, and split {problem.split.name!r} has only "
            f"{units}. Add "
            f"more, or use {option('method', 'greedy')}."
        )
    nesting = Nesting.of(problem)
    candidates = _candidates(problem, nesting.masks)
    choices, made = [candidates.choose(each) for each in nesting.rounds], []
    for choice, round_ in zip(choices, nesting.rounds, strict=True):
        offsets = np.zeros(problem.split.n_classes)
        if needs_tuning(problem.goal):
            rows = np.flatnonzero((round_.inner >= 0) & (problem.weights > 0))
            masks, place_of = np.unique(round_.inner.clip(round_.inner[rows].min()), return_inverse=True)
            inner = [candidates.fitted(choice.shares, mask) for mask in masks]
            offsets = tuned_offsets(problem, CrossFitted(problem.split, inner, place_of), rows)
        made.append((candidates.fitted(choice.shares, round_.mask, offsets), offsets))

    held_out = {"recipe": CrossFitted(problem.split, [fitted for fitted, _ in made[1:]], problem.fold_of)}
    for rival in _RIVALS:
        by_fold = [
            candidates.fitted(np.eye(len(candidates.parts))[rival], each.mask) for each in nesting.rounds[1:]
        ]
        held_out[_SIMPLE[rival].name] = CrossFitted(problem.split, by_fold, problem.fold_of)
    kept = None if choices[0].simple is None else _SIMPLE[choices[0].simple].name
    note = explaining.note(problem, *made[0], kept, choices[0].gains, len(candidates.rows))
    return Selection(
        explaining.recipe(problem, made[0][0], explaining.scores(problem, held_out), note), held_out["recipe"]
    )


def _candidates(problem: Problem, masks: np.ndarray) -> _Candidates:
    """All are fitted to the split's own class mix, and then moved to the prior by Bayes' rule."""
    mix, counts = _steadied_mix(problem), problem.store.train_counts
    shift = np.zeros(len(mix)) if problem.prior is None else np.log(problem.prior / mix)
    tilts = np.log([mix] if counts is None else [mix, np.maximum(counts, 1)])
    tilts -= tilts.mean(1, keepdims=True)
    with ExitStack() as cleanup, Progress("stacking", 4) as progress:
        features = Features(problem, cleanup)
        progress.update()
        pools = pools_of(problem, features, masks)
        features.keep(used := np.flatnonzero(np.any([own.equal for own in pools], axis=0)))
        progress.update()
        tilted = 2 * (problem.prior is not None)
        forms = [(Form(each.pooling, 1e-30, 2, tilted), each.weights) for each in _SIMPLE]
        parts, logs = [], []
        for lot in (forms, [(form, "equal") for form in _FREE]):
            heads = [
                Head(form, getattr(own, weights)[used], mask)
                for form, weights in lot
                for mask, own in enumerate(pools)
            ]
            regression = Regression(features, masks[:, features.rows], tilts, heads)
            parts += [replace(part, bias=part.bias + shift) for part in regression.parts()]
            logs.append(regression.true_log_probs(shift))
            progress.update()

    rows, groups = features.rows, Design.of(problem.split).groups
    weights = features.weights * np.exp(shift)[features.labels]
    free = _FREE_CREDIT if problem.prior is None else _CREDIT_UNDER_PRIOR
    credits = np.array([*(each.credit for each in _SIMPLE), *[free] * len(_FREE)])
    by_candidate = [parts[start : start + len(masks)] for start in range(0, len(parts), len(masks))]
    design = Design.plainest(len(rows), weights, None if groups is None else groups[rows])
    return _Candidates(
        problem.models[used],
        by_candidate,
        np.vstack(logs).reshape(-1, len(masks), len(rows)),
        rows,
        features.weights,
        design,
        credits,
    )


def _steadied_mix(problem: Problem) -> np.ndarray:
    """The split's class mix, drawn towards the even one by as much of the difference as chance explains."""
    mix, size = class_mix(problem.split)
    uneven = mix - 1 / len(mix)
    noise = (1 - mix @ mix) / size
    mix = np.maximum(mix - uneven * min(noise / max(uneven @ uneven, 1e-300), 1), 0.5 / size)
    return mix / mix.sum()


def _mixture(likelihoods: np.ndarray, weights: np.ndarray, credits: np.ndarray) -> np.ndarray:
    """The parts' shares, by EM."""
    shares = credits / credits.sum()
    for _ in range(300):
        shares = shares * (likelihoods @ (weights / (shares @ likelihoods))) + credits
        shares /= shares.sum()
    shares[shares < _LEAST_SHARE] = 0
    return shares / shares.sum()


def _of_members(part: Part, used: np.ndarray) -> Part:
    crossed = None if part.crossed is None else part.crossed[:, np.repeat(used, len(part.bias))]
    return replace(
        part, weights=part.weights[used], logs=part.logs[used], roots=part.roots[used], crossed=crossed
    )
