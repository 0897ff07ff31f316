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
from ensemble_diag.analysis.core.fitting import HIGHEST, LOWEST
from ensemble_diag.analysis.core.long_tail import class_mix
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.recipes.blending import Blend
from ensemble_diag.recipes.stacking import Part, Stack
from ensemble_diag.scores.reading import LOG_FLOOR

MOST_OWN_FOLDS = 10  # the fits grow with the square of their number

# From the simplest up: a name, its weights among `Pools`, and its pooling. Each gets a temperature.
_SIMPLE = (
    ("best single model", "single", "prob"),
    ("plain average", "equal", "prob"),
    ("average of logits", "equal", "logit"),
    ("greedy", "greedy", "prob"),
)
_RIVALS = (0, 1, 3)
# Corrections to the plain average. Which of them the examples can support, the held-out ones decide.
_FREE = tuple(
    Form("prob", 1e-6, 1, 1, *spreads)
    for spreads in ((0.06, 0.4, 0.2, 0.12), (0.2, 1, 0.5, 0.4), (0.6, 2, 0.5, 2))
)
_PSEUDO_COUNT = 0.4  # examples that each part is credited with
_LEAST_SHARE = 0.005
_TIE_ERRORS, _TIE_SHARE = (
    0.5,
    0.002,
)  # a stack must lower the NLL by so many standard errors, and by so much of it
_TIE_DOUBT = 0.02  # with a larger standard error the folds cannot tell, and the mixture is the safer bet
_LEAST_UNITS = 4


class _Choice(NamedTuple):
    shares: np.ndarray  # by candidate
    simple: int | None  # the candidate that was kept alone
    gains: np.ndarray  # of the stack over each simple candidate, as shares of its NLL


@dataclass(frozen=True)
class _Candidates:
    parts: list[list[Part]]  # by candidate and mask
    true_log_probs: np.ndarray  # (candidate, mask, example)
    rows: np.ndarray  # of the split: those examples
    design: Design  # of them, weighted as they are scored

    def choose(self, round_: Round) -> _Choice:
        inner = round_.inner[self.rows]
        places = np.flatnonzero(inner >= 0)
        logs, design = self.true_log_probs[:, inner[places], places].astype(float), self.design.take(places)
        shares = _mixture(np.exp(logs - logs.max(0)), design.shares * design.effective_size)
        with np.errstate(divide="ignore"):
            stacked = np.logaddexp.reduce(logs + np.log(shares)[:, None], axis=0)
        simple = logs[: len(_SIMPLE)]
        gains, variances = value_and_variance(design.samples_of_mean(stacked - simple))
        losses = np.maximum(-simple @ design.shares, 1e-6)
        errors = np.sqrt(variances)
        is_slight = gains <= np.maximum(_TIE_ERRORS * errors, _TIE_SHARE * losses)
        ties = np.flatnonzero(is_slight & (errors < _TIE_DOUBT * losses))
        if len(ties):
            return _Choice(np.eye(len(logs))[ties[0]], int(ties[0]), gains / losses)
        return _Choice(shares, None, gains / losses)

    def fitted(
        self, models: np.ndarray, shares: np.ndarray, mask: int, offsets: np.ndarray | float = 0
    ) -> Fitted:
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
        return Fitted(models[used], blend)


def stack(problem: Problem) -> Selection:
    if (design := Design.of(problem.split)).n_units < _LEAST_UNITS:
        units = counted(design.n_units, "example" if design.groups is None else "group")
        raise ValueError(
            f"A stack is scored on folds within folds, and split {problem.split.name!r} has only "
            f"{units}. Add "
            f"more, or use {option('method', 'greedy')}."
        )
    nesting, models = Nesting.of(problem), problem.models
    candidates = _candidates(problem, nesting.masks)
    choices, made = [candidates.choose(each) for each in nesting.rounds], []
    for choice, round_ in zip(choices, nesting.rounds, strict=True):
        offsets = np.zeros(problem.split.n_classes)
        if needs_tuning(problem.goal):
            rows = np.flatnonzero((round_.inner >= 0) & (problem.weights > 0))
            masks, place_of = np.unique(round_.inner.clip(round_.inner[rows].min()), return_inverse=True)
            inner = [candidates.fitted(models, choice.shares, mask) for mask in masks]
            offsets = tuned_offsets(problem, CrossFitted(problem.split, inner, place_of), rows)
        made.append((candidates.fitted(models, choice.shares, round_.mask, offsets), offsets))

    held_out = {"recipe": CrossFitted(problem.split, [fitted for fitted, _ in made[1:]], problem.fold_of)}
    for rival in _RIVALS:
        by_fold = [
            candidates.fitted(models, np.eye(len(candidates.parts))[rival], each.mask)
            for each in nesting.rounds[1:]
        ]
        held_out[_SIMPLE[rival][0]] = CrossFitted(problem.split, by_fold, problem.fold_of)
    gains = dict(zip((name for name, *_ in _SIMPLE), choices[0].gains, strict=True))
    kept = None if choices[0].simple is None else _SIMPLE[choices[0].simple][0]
    note = explaining.note(problem, *made[0], kept, gains, len(candidates.rows))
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
        pools = list(enumerate(pools_of(problem, features, masks)))
        progress.update()
        forms = [
            (Form(pooling, 1e-30, 2, 2 * (problem.prior is not None)), weights)
            for _, weights, pooling in _SIMPLE
        ]
        parts, logs = [], []
        for lot in (forms, [(form, "equal") for form in _FREE]):
            heads = [Head(form, getattr(own, weights), mask) for form, weights in lot for mask, own in pools]
            regression = Regression(features, masks[:, features.rows], tilts, heads)
            parts += [replace(part, bias=part.bias + shift) for part in regression.parts()]
            logs.append(regression.true_log_probs(shift))
            progress.update()

    rows, groups = features.rows, Design.of(problem.split).groups
    weights = features.weights * np.exp(shift)[features.labels]
    by_candidate = [parts[start : start + len(masks)] for start in range(0, len(parts), len(masks))]
    design = Design.plainest(len(rows), weights, None if groups is None else groups[rows])
    return _Candidates(by_candidate, np.vstack(logs).reshape(-1, len(masks), len(rows)), rows, design)


def _steadied_mix(problem: Problem) -> np.ndarray:
    """The split's class mix, drawn towards the even one by as much of the difference as chance explains."""
    mix, size = class_mix(problem.split)
    uneven = mix - 1 / len(mix)
    noise = (1 - mix @ mix) / size
    mix = np.maximum(mix - uneven * min(noise / max(uneven @ uneven, 1e-300), 1), 0.5 / size)
    return mix / mix.sum()


def _mixture(likelihoods: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The parts' shares, by EM."""
    shares = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(300):
        shares = shares * (likelihoods @ (weights / (shares @ likelihoods))) + _PSEUDO_COUNT
        shares /= shares.sum()
    shares[shares < _LEAST_SHARE] = 0
    return shares / shares.sum()


def _of_members(part: Part, used: np.ndarray) -> Part:
    crossed = None if part.crossed is None else part.crossed[:, np.repeat(used, len(part.bias))]
    return replace(
        part, weights=part.weights[used], logs=part.logs[used], roots=part.roots[used], crossed=crossed
    )
